"""Attention for many queries.

A task takes a tile of queries, one in each lane of a few vectors, through the keys block by block. So a softmax never
sums across lanes, and the keys and values are read one element at a time, where they lie, whatever their strides and
sizes. A running maximum and sum for each query stand in for the scores of the blocks that are done.

The rows of a tile are the heads of one group at a few positions, which share their keys. In scratch everything is
transposed: a *line* has one number for each row.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from pir.dialects.types import BOOL, I32, I64, DType
from pir.executor.abi import WORD
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.kernels.attention.problem import (
    BLOCK_KEYS,
    NEGLIGIBLE,
    Problem,
    Sums,
    Vectors,
    chains,
    finite_top,
    larger,
    merged,
    merging,
    scratch,
    weight,
)
from pir.executor.compile.cpu.kernels.functions import Real
from pir.executor.compile.cpu.kernels.loops import Stream, ceil_div, fold_span, unravel
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.kernels.scratch import routine
from pir.executor.compile.cpu.llvm.code import Function, Int, Tree, Val
from pir.executor.compile.cpu.support import team
from pir.executor.compile.cpu.target import target

Setting = TypeVar("Setting", bound=Hashable)


def _register_tile() -> tuple[int, int]:
    """The lines of sums that stay in registers, and the vectors in a line. Without FMA a product needs a register too."""
    return (8, 3) if target().vector_registers == 32 else (4, 3) if "fma" in target().features else (4, 2)


def _vectors(f: Function, dtype: DType) -> tuple[Vectors, int]:
    """The widest vectors, and the elements in a line."""
    lanes = target().vector_bytes // dtype.itemsize
    return Vectors(f, dtype, lanes), lanes * _register_tile()[1]


def _scratch_lines(p: Problem) -> list[Int]:
    """The lines for the queries, the weighted sums, the scores, the mask, and 16-bit keys or values as float32."""
    height, (_, pitch) = _register_tile()[0], _vectors(p.scale.f, p.dtype)
    widened = ceil_div(BLOCK_KEYS * p.scale.f.max(p.size, p.value_size), pitch) if p.k.dtype != p.dtype else 0
    return [p.size, ceil_div(p.value_size, height) * height, BLOCK_KEYS, BLOCK_KEYS if p.mask else 0, widened]


def launch(e: Emitter, p: Problem) -> None:
    f, (x, pitch) = e.f, _vectors(e.f, p.dtype)
    tasks = p.batch * p.groups * ceil_div(p.share * p.queries, pitch)
    cycles = e.product([tasks, p.keys + x.lanes, p.size + p.value_size + 16])
    seat_bytes = sum(_scratch_lines(p)) * pitch * p.dtype.itemsize
    memory = scratch(e, e.product([seat_bytes, team.threads_for(f, e.context, tasks, cycles)]))

    def kernel(f: Function, arguments: tuple[Problem, Val, Val], parameters: Sequence[Val]) -> None:
        (p, memory, seat_bytes), (first, end, seat) = arguments, parameters
        f.loop(first, end, _Tile(e, f, p, memory.at(seat * seat_bytes, 1)).run)

    general = p.general(f)._replace(share=f.value(p.share), size=f.value(p.size), value_size=f.value(p.value_size))
    name, block = e.outline("attention in tiles", (general, memory, f.value(seat_bytes)), [I64] * 3, kernel)
    e.shared.parallel = e.is_due = True
    team.share(f, e.context, f.symbol(name), block, tasks, cycles)


class _Seen(NamedTuple):
    """The range of the keys that some row of a tile sees, and that of those which all its rows see."""

    low: Int
    high: Int
    last_first: Int
    first_end: Int


class _Tile:
    def __init__(self, e: Emitter, f: Function, p: Problem, memory: Val) -> None:
        self.e, self.f, self.p = e, f, p
        self.x, self.pitch = _vectors(f, p.dtype)
        parts = []
        for lines in _scratch_lines(p):
            parts.append(memory)
            memory = self.x.at(memory, lines * self.pitch)
        self.queries, self.sums, self.scores, self.bias, self.widened = parts
        lines = f.alloca(max(1024, 4 * self.pitch * p.dtype.itemsize))
        self.tops, self.totals, self.factors = (self.x.at(lines, i * self.pitch) for i in range(3))
        """For each row: its largest score, the sum of its weights, and two lines with the factors that merge a block."""
        self.q_rows, self.out_rows, self.mask_rows, self.firsts, self.ends = (
            f.alloca(self.pitch * WORD) for _ in range(5)
        )
        self.rows: Int = 0
        """Rounded up to whole vectors. The lanes that are too many repeat the last row."""

    def each_vector(self, body: Callable[[Int], None]) -> None:
        self.f.loop(0, self.rows, body, step=self.x.lanes)

    def run(self, task: Val) -> None:
        f, p, x = self.f, self.p, self.x
        batch, group, tile = unravel(task, [p.batch, p.groups, ceil_div(p.share * p.queries, self.pitch)])
        low, high, self.last_first, self.first_end = self.locate(batch, group, tile * self.pitch)
        self.turn_in(self.queries, p.q.data, self.q_rows, p.size, p.q)

        def start(row: Int) -> None:
            scale = x(p.scale)
            self.each_line(self.queries, row, p.size, lambda q: q * scale)
            self.each_line(self.sums, row, _scratch_lines(p)[1], lambda _: x(0))
            x.store(self.tops, row, x(-math.inf))
            x.store(self.totals, row, x(0))

        def finish(row: Int) -> None:
            self.each_line(self.sums, row, p.value_size, p.normaliser(x.load(self.totals, row)))

        def block(edge: Int) -> None:
            key = f.max(edge, low)
            self.block(keys, values, key, f.min(edge + BLOCK_KEYS, high) - key)

        self.each_vector(start)
        keys, values = (stream.moved([batch, group]) for stream in (p.k, p.v))
        f.loop(f.select(low < high, low & -BLOCK_KEYS, high), high, block, step=BLOCK_KEYS)
        self.each_vector(finish)
        arguments = self.sums, p.out.data, self.out_rows, self.rows, p.value_size
        self.call(_turn_out, p.out.dtype, *arguments)

    def call(
        self, body: Callable[[Function, DType, Setting, Sequence[Val]], None], setting: Setting, *arguments: Int
    ) -> None:
        """As a function of its own, `body` has all the registers to itself. It is written once for each `setting`."""
        dtype, dtypes = self.p.dtype, [self.f.value(x).dtype for x in arguments]
        call = routine(self.e, (body, dtype, setting), dtypes, lambda f, values: body(f, dtype, setting, values))
        call(self.f, *arguments)

    def each_line(self, lines: Val, row: Int, count: Int, change: Callable[[Real], Real]) -> None:
        x = self.x
        self.f.loop(row, count * self.pitch, lambda i: x.store(lines, i, change(x.load(lines, i))), step=self.pitch)

    def locate(self, batch: Int, group: Int, start: Int) -> _Seen:
        """Fills the rows' tables."""
        f, p = self.f, self.p
        count = f.min(self.pitch, p.share * p.queries - start)
        self.rows = (count + self.x.lanes - 1) & -self.x.lanes

        def note(row: Int, state: tuple[Int, Int, _Seen]) -> tuple[Int, Int, _Seen]:
            position, head, (low, high, last_first, first_end) = state
            index = [batch, group * p.share + head, position]
            for table, stream in ((self.q_rows, p.q), (self.out_rows, p.out), (self.mask_rows, p.mask)):
                if stream:
                    table[row] = sum(i * stride for i, stride in zip(index, stream.strides, strict=False))
            self.firsts[row], self.ends[row] = first, end = p.bounds(f, index)
            head = head + f.select(row + 1 < count, 1, 0)
            low, high = f.select(first < end, f.min(low, first), low), f.select(first < end, f.max(high, end), high)
            ranges = _Seen(low, high, f.max(last_first, first), f.min(first_end, end))
            return position + f.select(head == p.share, 1, 0), f.select(head == p.share, 0, head), ranges

        return f.loop(0, self.rows, note, (start // p.share, start % p.share, _Seen(p.keys, 0, 0, p.keys)))[2]

    def turn_in(self, lines: Val, data: Val, table: Val, count: Int, like: Stream) -> None:
        self.call(_turn_in, like.dtype, lines, data, table, self.rows, count, like.strides[3])

    def block(self, keys: Stream, values: Stream, key: Int, count: Int) -> None:
        f, p = self.f, self.p
        keys, values = (stream._replace(data=stream.moved([key]).data) for stream in (keys, values))
        matters, has_bias = self.read_mask(keys, values, key, count) if p.mask else (True, False)
        with f.when(matters):
            keys = self.as_floats(keys, count, p.size)
            self.multiply(self.scores, self.queries, keys, count, p.size, None)
            self.each_vector(lambda row: self.weigh(row, key, count, has_bias))
            values = self.as_floats(values, count, p.value_size).along([1, 0])
            self.multiply(self.sums, self.scores, values, p.value_size, count, self.factors)

    def as_floats(self, block: Stream, count: Int, size: Int) -> Stream:
        if block.dtype == self.p.dtype:
            return block
        self.call(_widen, block.dtype, self.widened, block.data, *block.strides, count, size)
        return Stream(self.widened, self.p.dtype, (size, 1))

    def multiply(self, out: Val, lines: Val, matrix: Stream, count: Int, depth: Int, factors: Val | None) -> None:
        for vectors in range(1, _register_tile()[1] + 1):
            with self.f.when(self.rows == vectors * self.x.lanes):
                arguments = out, lines, matrix.data, *matrix.strides, count, depth
                self.call(_multiply, (vectors, factors is not None), *arguments, out if factors is None else factors)

    def read_mask(self, keys: Stream, values: Stream, key: Int, count: Int) -> tuple[Int, Int]:
        """Whether the block can change any row, and whether its mask does anything, which is then in `bias`."""
        f, p = self.f, self.p
        assert p.mask
        mask, one = p.mask, Vectors(f, p.dtype, 1)
        data = mask.data.at(key * mask.strides[3], mask.dtype.itemsize)

        def extremes(like: Stream, data: Val, table: Val | None, step: Int, lines: Int, length: Int) -> list[Real]:
            found, arguments = f.alloca(2 * WORD), (data, step if table is None else table, like.strides[-1])
            self.call(_extremes, (like.dtype, table is not None), found, *arguments, lines, length)
            return [one.load(found, i) for i in range(2)]

        low, high = extremes(mask, data, self.mask_rows, 0, self.rows, count)
        least = extremes(Stream(self.tops, p.dtype, (1,)), self.tops, None, 0, 1, self.rows)[0]

        def is_negligible(most: Real) -> Int:
            return most.equals(-math.inf).value | (most - least < NEGLIGIBLE[p.dtype.itemsize]).value

        def magnitude(block: Stream, step: Int, lines: Int, length: Int) -> Real:
            lowest, highest = extremes(block, block.data, None, step, lines, length)
            return larger(highest, lowest * -1)

        def despite_the_scores() -> Int:
            """No product is larger than its terms allow. The factor of 2 is for rounding."""
            bound = one(Lanes(f).cast(f.value(2 * p.size), p.dtype)) * magnitude(keys, keys.strides[0], count, p.size)
            bound = bound * magnitude(Stream(self.queries, p.dtype, (1,)), self.pitch, p.size, self.rows)
            return is_negligible(high + bound)

        def has_finite_values() -> Int:
            """A weight of 0 makes NaN of any other."""
            return (magnitude(values, values.strides[0], count, p.value_size) < math.inf).value

        if mask.dtype != BOOL:
            hidden = f.branch(is_negligible(high), despite_the_scores, lambda: False)
        else:
            hidden = high.equals(-math.inf).value & is_negligible(one(p.fill))
        matters = f.branch(hidden, has_finite_values, lambda: False) == 0
        has_bias = (low.equals(0).value & high.equals(0).value) == 0
        with f.when(matters & has_bias):
            self.turn_in(self.bias, data, self.mask_rows, count, mask)
        return matters, has_bias

    def weigh(self, row: Int, key: Int, count: Int, has_bias: Int) -> None:
        """Turns the scores of one vector of rows into weights."""
        f, p, x = self.f, self.p, self.x
        scores, pitch = x.at(self.scores, row), self.pitch

        def adjust(change: Callable[[Int, Real], Real]) -> None:
            f.loop(0, count, lambda j: x.store(scores, j * pitch, change(j, x.load(scores, j * pitch))))

        if p.softcap:
            adjust(lambda _, score: p.capped(score))
        if p.mask:
            with f.when(has_bias):
                adjust(lambda j, score: p.masked(score, x.load(self.bias, j * pitch + row)))
        with f.when((key < self.last_first) | (key + count > self.first_end)):
            first, end = (self.within_block(table, row, key) for table in (self.firsts, self.ends))

            def bounded(j: Int, score: Real) -> Real:
                here = f.splat(f.convert("trunc", f.value(j), I32), x.lanes)
                return score.unless(Real(x.s, (here < first) | (here >= end)), -math.inf)

            adjust(bounded)

        def raise_tops(j: Int, many: int, tops: Sequence[Val]) -> Sequence[Val]:
            return [larger(x(top), x.load(scores, (j + i) * pitch)).value for i, top in enumerate(tops)]

        tops: Sums = [x.filled(-math.inf, 4), x.filled(-math.inf, 1)]
        many, last = fold_span(f, 0, count, [4, 1], raise_tops, tops)
        top = functools.reduce(larger, map(x, (*many, *last)))
        shift = finite_top(top)

        def raise_to_power(j: Int, total: Val, many: int) -> Val:
            for i in range(many):
                x.store(scores, (j + i) * pitch, power := weight(x.load(scores, (j + i) * pitch) - shift))
                total = (x(total) + power).value
            return total

        total = f.loop(0, count & -2, functools.partial(raise_to_power, many=2), x(0).value, 2)
        total = f.loop(count & -2, count, functools.partial(raise_to_power, many=1), total)
        top, old, new = merging(x.load(self.tops, row), top)
        x.store(self.tops, row, top)
        x.store(self.factors, row, old)
        x.store(self.factors, pitch + row, new)
        x.store(self.totals, row, merged(x.load(self.totals, row), old, x(total), new))

    def within_block(self, table: Val, row: Int, key: Int) -> Val:
        f, s = self.f, self.x.s
        bound = f.load(table.at(row), I64, s.lanes) - f.splat(f.value(key), s.lanes)
        return s.cast(s.op("min", s.op("max", bound, s.constant(0, I64)), s.constant(BLOCK_KEYS, I64)), I32)


def _multiply(f: Function, dtype: DType, setting: tuple[int, bool], arguments: Sequence[Val]) -> None:
    """Line `i` of `out` gets the sum of `matrix[i, k]` times line `k`: as scores, or else merged by the `factors`.

    `out` has room for whole register tiles, whose extra lines repeat the last.
    """
    (vectors, merges), (out, lines, matrix, down, across, count, depth, factors) = setting, arguments
    (x, pitch), height = _vectors(f, dtype), _register_tile()[0]
    columns = [vector * x.lanes for vector in range(vectors)]
    step = 1 if merges else chains(dtype)
    jump = across * step

    def tile(first: Val) -> None:
        starts = [x.at(matrix, f.min(first + i, count - 1) * down) for i in range(height)]
        target = x.at(out, first * pitch)

        def term(k: Int, state: tuple[Sums, Int]) -> tuple[Sums, Int]:
            totals, offset = state
            line = [x.load(x.at(lines, k), column) for column in columns]
            numbers = (x.repeated(start, offset) for start in starts)
            return [
                [number.times_plus(y, x(total)).value for y, total in zip(line, row, strict=True)]
                for number, row in zip(numbers, totals, strict=True)
            ], offset + jump

        def sum_chain(chain: Int) -> Sums:
            zeros: tuple[Sums, Int] = [x.filled(0, vectors)] * height, chain * across
            return f.loop(chain * pitch, depth * pitch, term, zeros, step * pitch)[0]

        def put(totals: Sums, combine: Callable[[int, Real, Real], Real] | None) -> None:
            for vector, column in enumerate(columns):
                for i, row in enumerate(totals):
                    total, place = x(row[vector]), i * pitch + column
                    x.store(target, place, combine(column, x.load(target, place), total) if combine else total)

        def add_chain(chain: Int) -> None:
            totals = sum_chain(chain)
            f.branch(chain == 0, lambda: put(totals, None), lambda: put(totals, lambda _, so_far, more: so_far + more))

        if merges:
            totals = sum_chain(0)
            old, new = ({column: x.load(factors, line + column) for column in columns} for line in (0, pitch))
            put(totals, lambda column, so_far, more: merged(so_far, old[column], more, new[column]))
        else:
            f.loop(0, f.value(step), add_chain)

    f.loop(0, count, tile, step=height)


def _turn_in(f: Function, dtype: DType, stored: DType, arguments: Sequence[Val]) -> None:
    """Makes `count` lines of the rows that start at the offsets in `table`."""
    lines, data, table, rows, count, stride = arguments
    (x, pitch), one = _vectors(f, dtype), Vectors(f, dtype, 1)
    whole = f.select(stride == 1, count & -x.lanes, 0)

    def square(row: Int, i: Int) -> None:
        starts = (data.at(table[row + lane] + i, stored.itemsize) for lane in range(x.lanes))
        for lane, line in enumerate(x.transposed([x(f.load(start, stored, x.lanes)) for start in starts])):
            x.store(x.at(lines, i * pitch + row), lane * pitch, line)

    def element(row: Int, i: Int) -> None:
        one.store(lines, i * pitch + row, one(f.load(data.at(table[row] + i * stride, stored.itemsize), stored)))

    f.loop(0, rows, lambda row: f.loop(0, whole, lambda i: square(row, i), step=x.lanes), step=x.lanes)
    f.loop(whole, count, lambda i: f.loop(0, rows, lambda row: element(row, i)))


def _turn_out(f: Function, dtype: DType, stored: DType, arguments: Sequence[Val]) -> None:
    """The inverse of `_turn_in`, for rows of adjacent elements."""
    lines, data, table, rows, count = arguments
    (x, pitch), one = _vectors(f, dtype), Vectors(f, dtype, 1)
    whole = count & -x.lanes

    def store(row: Int, i: Int, y: Real) -> None:
        f.store(data.at(table[row] + i, stored.itemsize), y.s.cast(y.value, stored))

    def square(row: Int, i: Int) -> None:
        corner = x.at(lines, i * pitch + row)
        for lane, y in enumerate(x.transposed([x.load(corner, lane * pitch) for lane in range(x.lanes)])):
            store(row + lane, i, y)

    f.loop(0, rows, lambda row: f.loop(0, whole, lambda i: square(row, i), step=x.lanes), step=x.lanes)
    f.loop(whole, count, lambda i: f.loop(0, rows, lambda row: store(row, i, one.load(lines, i * pitch + row))))


def _each_element(
    f: Function,
    line: Stream,
    length: Val,
    lanes: int,
    body: Callable[[Int, Val, Tree], Tree],
    states: tuple[Tree, Tree],
) -> tuple[Tree, Tree]:
    """`span` over a line, with vectors only if its elements are adjacent: `body(i, elements, state)`."""
    whole = f.select(line.strides[0] == 1, length & -lanes, 0)
    adjacent, (wide, narrow) = line._replace(strides=(1,)), states
    wide = f.loop(0, whole, lambda i, state: body(i, adjacent.load(i, lanes), state), wide, lanes)
    return wide, f.loop(whole, length, lambda i, state: body(i, line.load(i), state), narrow)


def _widen(f: Function, dtype: DType, stored: DType, arguments: Sequence[Val]) -> None:
    out, data, down, across, count, size = arguments

    def convert(row: Val) -> None:
        def put(i: Int, elements: Val, state: tuple[()]) -> tuple[()]:
            x = Vectors(f, dtype, elements.lanes)
            x.store(out, row * size + i, x(elements))
            return state

        line = Stream(data, stored, (down, across)).moved([row])
        _each_element(f, line, size, _vectors(f, dtype)[0].lanes, put, ((), ()))

    f.loop(0, count, convert)


_Range = tuple[Val, Val]
_Scanned = tuple[Int, tuple[_Range, _Range]]
"""The offset of the last row, and the extremes so far of the vectors and of the single elements."""


def _extremes(f: Function, dtype: DType, setting: tuple[DType, bool], arguments: Sequence[Val]) -> None:
    """Stores the lowest and the highest element of some rows. The highest is NaN if any is.

    `where` is a table of the rows' offsets, or their stride. A row that repeats the one before is passed over.
    """
    (stored, has_table), (found, data, where, across, rows, length) = setting, arguments
    x, one = _vectors(f, dtype)[0], Vectors(f, dtype, 1)

    def extend(_: Int, elements: Val, state: _Range) -> _Range:
        y = Vectors(f, dtype, elements.lanes)
        low, number = y(state[0]), y(elements)
        return low.unless(number < low, number).value, y.s.op("max", state[1], number.value)

    def scan(row: Val, state: _Scanned) -> _Scanned:
        offset, (before, extremes) = where[row] if has_table else where * row, state
        line = Stream(data.at(offset, stored.itemsize), stored, (across,))
        is_new = (row == 0) | (offset != before)
        return offset, f.branch(
            is_new, lambda: _each_element(f, line, length, x.lanes, extend, extremes), lambda: extremes
        )

    wide, narrow = ((y(math.inf).value, y(-math.inf).value) for y in (x, one))
    nothing: _Scanned = 0, (wide, narrow)
    _, (wide, narrow) = f.loop(0, rows, scan, nothing)
    for i, primitive in enumerate(("min", "max")):
        one.store(found, i, one(one.s.op(primitive, x.s.across(primitive, wide[i]), narrow[i])))
