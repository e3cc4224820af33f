"""Products of bytes with many rows, on an x86 CPU without VNNI. They are exact for all bytes.

A block of one panel is prepared in the first cache, and all rows of the task go through it. Most weights are small
enough for `safe_bytes`. For the others, both factors are widened to int16, and Winograd's inner product halves the
multiplications:

    a0 * w0 + a2 * w2  =  (a0 + w2) * (a2 + w0)  -  a0 * a2  -  w0 * w2

The last two terms are one sum for each row, and one for each column. Since the choice is made in the run, it does not
matter where the weights come from.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pir.dialects.quantised import I8, U8
from pir.dialects.types import I32, I64, DType
from pir.executor.compile.cpu.kernels.loops import ceil_div, span, vector_lanes
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import PTR, Fields, Function, Int, Unit, Val
from pir.executor.compile.cpu.products import gemm, safe_bytes
from pir.executor.compile.cpu.products.byte_dots import (
    I16,
    Tile,
    as_lanes,
    byte_pairs,
    every_other_byte,
    has_pairs,
    has_vnni,
    in_turn,
    short_pairs,
)
from pir.executor.compile.cpu.products.gemm import IN_A, Task, axis, rank
from pir.executor.compile.cpu.products.tiles import Storage
from pir.executor.compile.cpu.target import target
from pir.executor.runtime.cpu import host

STEP = 4
"""The terms, and so the bytes of A, in one step."""
LEAST_ROWS = 7
"""Fewer rows do not pay for preparing the weights."""
BLOCK_STEPS = 128
"""A block has up to this many steps."""
assert BLOCK_STEPS <= min(gemm.BLOCK_DEPTH, safe_bytes.MOST_STEPS)


class Tuning(NamedTuple):
    by_shifts: bool
    """Whether `safe_bytes` spares the multiplier, at the price of more instructions and registers."""
    most_multiplications: int
    """Where it would take more than this many for four steps of a row, the factors are widened."""


TWO_MULTIPLIERS, ONE_MULTIPLIER = Tuning(False, 19), Tuning(True, 11)
SAFE_ROWS, WIDE_ROWS = 3, 4
"""The heights of the two kinds of tile, which fill 16 registers."""


def factors_for(storage: Storage) -> gemm.Factors:
    if storage.group == 1 or has_vnni() or not has_pairs():
        return storage
    # Code for a named target is the same wherever it is made, even if this machine has just those features.
    is_early_zen = target() is host.host() and host.is_early_zen()
    return PairedBytes(storage, ONE_MULTIPLIER if is_early_zen else TWO_MULTIPLIERS)


class PairedBytes(NamedTuple):
    """Implements `gemm.Factors`."""

    plain: Storage
    """It takes the products of fewer than `LEAST_ROWS` rows."""
    tuning: Tuning

    @property
    def name(self) -> str:
        return self.plain.name

    @property
    def sums(self) -> DType:
        return I32

    @property
    def units(self) -> tuple[int, int]:
        return self.plain.units

    def define(self, unit: Unit) -> None:
        self.plain.define(unit)
        _define_safe(Function(unit, f"pir_safe_{self.name}", _BLOCK_PARAMETERS, I64), self.plain.b, self.tuning)
        _define_wide(Function(unit, f"pir_wide_{self.name}", _BLOCK_PARAMETERS), self.plain.b)

    def packs(self, product: Fields) -> Int:
        return product.m >= LEAST_ROWS

    def is_thin(self, product: Fields) -> Int:
        return False

    def packed_terms(self, f: Function, product: Fields) -> Int:
        steps = _block_steps(f, product)
        nbytes = _panel_bytes(steps) + f.min(product.rows, product.m) * (_copy_pitch(steps) + I32.itemsize)
        return f.select(self.packs(product), nbytes // I32.itemsize, 0)

    def cycles(self, product: Fields) -> Int:
        return 2 * product.k + 16

    def sum_block(self, f: Function, task: Task) -> None:
        depth = task.product.k

        def in_blocks() -> None:
            steps = _block_steps(f, task.product)
            f.loop(0, depth, lambda first: _add_block(f, self, task, first, steps), step=steps)

        f.branch(self.packs(task.product) & (depth > 0), in_blocks, lambda: self.plain.sum_block(f, task))


def _block_steps(f: Function, product: Fields) -> Int:
    """The blocks are about equal, and all but the last are whole vectors of A."""
    lanes = vector_lanes()
    return ceil_div(product.k, f.max(ceil_div(product.k, BLOCK_STEPS), 1) * lanes) * lanes


def _panel_bytes(steps: Int) -> Int:
    """The room for a prepared panel, of either kind."""
    return safe_bytes.room_for(steps)


def _copy_pitch(steps: Int) -> Int:
    """The bytes of a row in the copy of A."""
    return steps * STEP * I16.itemsize


class _Block(NamedTuple):
    """The arguments of the functions that add one panel's block to the sums."""

    sums: Val
    pitch: Val
    is_first: Val
    a: Val
    row_offsets: Val
    k_offsets: Val
    rows: Val
    row_terms: Val
    """What must be added to each row's sums, if A is a copy."""
    panel: Val
    steps: Val
    next_panel: Val
    room: Val


_BLOCK_PARAMETERS = [PTR, I64, I64, PTR, PTR, PTR, I64, PTR, PTR, I64, PTR, PTR]


def _add_block(f: Function, factors: PairedBytes, task: Task, first: Val, most: Int) -> None:
    """Goes through the panels with `safe_bytes` until one does not suit it, and widens that one and the rest."""
    product, storage, width = task.product, factors.plain, gemm.panel_width(I32)
    steps, panels, pitch = f.min(most, product.k - first), ceil_div(task.columns, width), _copy_pitch(most)
    k_offsets = gemm.offsets(f, factors, task.tables[0], first, steps, product.k_axes, IN_A)
    copy, copy_offsets = task.packing.at(_panel_bytes(most), 1), task.tables[1]
    row_terms = copy.at(task.rows * pitch, 1)

    def copy_a(form: _Form) -> None:
        last = axis(product.k_axes, rank(product.k_axes) - 1)
        length = f.select(last.a == STEP, last.size, 1)
        runs = _Runs(k_offsets, length - first % length, length, steps)

        def row(number: Val) -> None:
            line = copy.at(number * pitch, 1)
            _copy_row(f, line, task.a.at(task.row_offsets[number], 1), storage.a, runs, form)
            f.store(row_terms.at(number, I32.itemsize), _row_term(f, line, steps, form))
            copy_offsets[number] = number * pitch

        f.loop(0, task.rows, row)

    def block(panel: Int, is_copied: bool) -> _Block:
        a, row_offsets = (copy, copy_offsets) if is_copied else (task.a, task.row_offsets)
        weights = task.b.at((task.column + panel * width) * product.k + first * width, STEP)
        # After the last panel, the next block of the first one follows.
        ahead = f.select(panel + 1 < panels, product.k, steps - panel * product.k)
        of_sums = task.sums.at(panel * width, I32.itemsize), task.pitch, f.coerced(first == 0, I64)
        of_a = a, row_offsets, k_offsets, task.rows, row_terms
        return _Block(*of_sums, *of_a, weights, steps, weights.at(ahead * width, STEP), task.packing)

    def is_added_safely(panel: Val) -> Val:
        def attempt() -> Val:
            return f.call(f"pir_safe_{factors.name}", I64, *block(panel, storage.a == I8))

        return f.branch(panel < panels, attempt, lambda: f.constant(0)) != 0

    if storage.a == I8:
        copy_a(_UNSIGNED)
    done = f.repeat(0, is_added_safely, lambda panel: panel + 1)
    with f.when(done < panels):
        copy_a(_WIDE)
        f.loop(done, panels, lambda panel: f.call(f"pir_wide_{factors.name}", None, *block(panel, True)))


# The copy of A


class _Form(NamedTuple):
    """What a copy of A holds."""

    dtype: DType
    convert: Callable[[Val], Val]
    zero: int
    terms: Callable[[Val], Val]
    """Gives parts of a row's term, from a vector of the copy."""
    finish: Callable[[Val], Int]
    """Gives the term, from the sum of those parts."""


def _other_sign(x: Val) -> Val:
    """Moves bytes by 128, into the range of the other sign."""
    return as_lanes(x + (-128), U8 if x.dtype == I8 else I8)


def _sums_of_four(x: Val) -> Val:
    """Of the signed bytes in each 32-bit lane."""
    f = x.f
    return short_pairs(byte_pairs(f.constant(1, U8, x.lanes), x), f.constant(1, I16, x.lanes // 2))


def _picked(x: Val, order: Sequence[int]) -> Val:
    """Rearranges the terms of each step."""
    return x.f.picked(x, [start + i for start in range(0, x.lanes, STEP) for i in order])


_UNSIGNED = _Form(U8, _other_sign, 128, lambda x: _sums_of_four(_other_sign(x)), lambda total: total << 7)
"""For int8 `a` and uint8 `w`: a * w = (a + 128) * (w - 128) + 128 * a - 128 * (w - 128)."""
_WIDE = _Form(
    I16, lambda x: x.f.coerced(x, I16), 0, lambda x: short_pairs(x, _picked(x, (2, 3, 0, 1))), lambda x: -(x >> 1)
)
"""Each of Winograd's products is among its parts twice."""


class _Runs(NamedTuple):
    """A block's steps, as runs that are adjacent in A."""

    offsets: Val
    first_length: Int
    length: Int
    steps: Val


def _copy_row(f: Function, line: Val, row: Val, dtype: DType, runs: _Runs, form: _Form) -> None:
    """Zeros follow the steps, up to a whole vector."""
    step_bytes = STEP * form.dtype.itemsize
    per_vector = target().vector_bytes // step_bytes

    def run(ends: tuple[Int, Int]) -> tuple[Int, Int]:
        start, end = ends
        source = row.at(runs.offsets[start] - STEP * start, 1)

        def move(step: Int, count: int) -> None:
            f.store(line.at(step, step_bytes), form.convert(f.load(source.at(step, STEP), dtype, STEP * count)))

        span(f, start, f.min(end, runs.steps), [per_vector, 1], move)
        return end, end + runs.length

    last = line.at((runs.steps - 1).masked(-per_vector), step_bytes)
    f.store(last, f.constant(form.zero, form.dtype, STEP * per_vector))
    ends: tuple[Int, Int] = 0, runs.first_length
    f.repeat(ends, lambda ends: ends[0] < runs.steps, run)


def _row_term(f: Function, line: Val, steps: Val, form: _Form) -> Val:
    lanes = target().vector_bytes // form.dtype.itemsize

    def some(term: Val, total: Val) -> Val:
        return total + form.terms(f.load(line.at(term, form.dtype.itemsize), form.dtype, lanes))

    parts = f.loop(0, steps << 2, some, f.constant(0, I32, vector_lanes()), lanes)
    return f.value(form.finish(Lanes(f).across("add", parts)))


# One panel


def _weights(block: _Block, step: Int, dtype: DType) -> list[Val]:
    size = target().vector_bytes
    return [block.panel.f.load(block.panel.at((2 * step + half) * size, 1), dtype, size) for half in range(2)]


def _each_tile(
    f: Function,
    block: _Block,
    most_rows: int,
    column_terms: Sequence[Val] | None,
    add: Callable[[Tile, Sequence[Val]], Tile],
) -> None:
    """`add` takes a tile of zeros and its rows of A. With `column_terms`, those and the rows' terms are added too.

    Each tile fetches a part of the next panel, so that it has arrived by the end.
    """
    lanes, size = vector_lanes(), target().vector_bytes
    panel_bytes = block.steps * 2 * size
    share = ceil_div(panel_bytes, block.rows)

    def tile(first: Int, height: int) -> None:
        end = f.min((first + height) * share, panel_bytes)
        f.loop(first * share, end, lambda offset: f.prefetch(block.next_panel.at(offset, 1)), step=64)
        rows = [block.a.at(block.row_offsets.at(first)[row], 1) for row in range(height)]
        totals = add([[f.constant(0, I32, lanes)] * 2] * height, rows)
        places, sums = [], []
        for row, vectors in enumerate(totals):
            for half, total in enumerate(vectors):
                if column_terms:
                    row_term = f.load(block.row_terms.at(first + row, I32.itemsize), I32)
                    total = total + f.splat(row_term, lanes) + column_terms[half]
                places.append(block.sums.at((first + row) * block.pitch + half * lanes, I32.itemsize))
                sums.append(total)

        def added() -> list[Val]:
            return [f.load(place, I32, lanes) + total for place, total in zip(places, sums, strict=True)]

        for place, total in zip(places, f.branch(block.is_first != 0, lambda: sums, added), strict=True):
            f.store(place, total)

    whole = block.rows - block.rows % most_rows
    f.loop(0, whole, lambda first: tile(first, most_rows), step=most_rows)
    span(f, whole, block.rows, [2, 1], tile)


def _define_safe(f: Function, dtype: DType, tuning: Tuning) -> None:
    """Gives 0, and adds nothing, if too many of the weights are large."""
    block = _Block(*f.arguments)

    def signed(step: Int) -> list[Val]:
        return [x if dtype == I8 else _other_sign(x) for x in _weights(block, step, dtype)]

    def offset(step: Int) -> Int:
        return block.k_offsets[step] if dtype == I8 else step * STEP

    def add_step(step: Val, totals: Sequence[Val]) -> Sequence[Val]:
        return [total - (_sums_of_four(x) << 7) for total, x in zip(totals, signed(step), strict=True)]

    steps = safe_bytes.sort_steps(f, block.room, block.steps, signed, offset)
    f.leave_if(4 * steps.multiplications(tuning.by_shifts) > tuning.most_multiplications * block.steps, 0)
    zeros: Sequence[Val] = [f.constant(0, I32, vector_lanes())] * 2
    column_terms = None if dtype == I8 else f.loop(0, block.steps, add_step, zeros)

    def add(totals: Tile, rows: Sequence[Val]) -> Tile:
        return safe_bytes.add_steps(f, totals, rows, steps, tuning.by_shifts)

    _each_tile(f, block, SAFE_ROWS, column_terms, add)
    f.leave(1)


def _define_wide(f: Function, dtype: DType) -> None:
    """A prepared step has, for each of the panel's vectors, the first two terms of each column and then the last two."""
    block, size, lanes = _Block(*f.arguments), target().vector_bytes, vector_lanes()

    def place(step: Int, half: int, pair: int) -> Val:
        return block.room.at(step * 4 * size, 1).at((2 * half + pair) * size, 1)

    def widen(step: Val, terms: Sequence[Val]) -> Sequence[Val]:
        new = []
        for half, x in enumerate(_weights(block, step, dtype)):
            pairs = [every_other_byte(_picked(x, (0, 2, 1, 3)), pair, dtype == U8) for pair in range(2)]
            for pair, shorts in enumerate(pairs):
                f.store(place(step, half, pair), shorts)
            new.append(terms[half] - short_pairs(*pairs))
        return new

    def add(totals: Tile, rows: Sequence[Val]) -> Tile:
        def add_step(step: Val, totals: Tile) -> Tile:
            weights = [[f.load(place(step, half, pair), I16, 2 * lanes) for pair in range(2)] for half in range(2)]
            new = []
            for row, old in zip(rows, totals, strict=True):
                terms = row.at(step, STEP * I16.itemsize)
                a0, a2 = (as_lanes(f.splat(f.load(terms.at(pair, 4), I32), lanes), I16) for pair in range(2))
                pairs = zip(old, weights, strict=True)
                new.append([in_turn(total + short_pairs(a0 + w2, a2 + w0)) for total, (w0, w2) in pairs])
            return new

        return f.loop(0, block.steps, add_step, totals)

    zeros: Sequence[Val] = [f.constant(0, I32, lanes)] * 2
    _each_tile(f, block, WIDE_ROWS, f.loop(0, block.steps, widen, zeros), add)
