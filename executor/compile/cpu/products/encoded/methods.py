"""The ways to sum the products of a run, for each kind of CPU and of codes.

With rounded activations every method gives the exact integer, and all scale it alike. So a row's result is the same
whichever of them the number of rows has chosen.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pir.dialects.quantised import I8
from pir.dialects.types import F32, I32, DType
from pir.executor.compile.cpu.kernels.scalar import Lanes, times_plus
from pir.executor.compile.cpu.llvm.code import Function, Int, Val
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
    signed_dots,
    vnni_dots,
)
from pir.executor.compile.cpu.products.encoded.cells import Cells, Scaling, shifted_down
from pir.executor.compile.cpu.products.encoded.rounding import Rounding
from pir.executor.compile.cpu.products.gemm import panel_width
from pir.executor.compile.cpu.target import target

HALVES = range(2)
"""The two vectors of a panel."""
Columns = Callable[[int, int], Sequence[Val]]
"""Gives one operand of one step, for each half of the panel."""


class Run(NamedTuple):
    """One row's activations for a run."""

    record: Val
    """That of its span."""
    number: int
    """Which run of the span it is."""


class Method:
    """Sums into 32-bit integers, unless a subclass says otherwise."""

    signed = False
    """How it reads the bytes of a step."""
    operands = 1
    """How many vectors it makes of a step."""
    has_column_origins = False
    dtype: DType = I32

    def __init__(self, cells: Cells, centre: int = 0, in_shorts: bool = False) -> None:
        self.cells, self.lanes = cells, panel_width(F32) // 2
        origin, order = centre - cells.codes.zero_as(self.signed), cells.codes.terms[: cells.run]
        has_sums = cells.has_zeros or cells.has_leasts
        self.form = Rounding(cells.span, cells.run, order, origin, centre, has_sums, in_shorts)
        self.step_order = sorted(range(cells.run_steps), key=cells.codes.steps.__getitem__)
        """Steps that read one word go together, so that it leaves its register soon."""

    @property
    def height(self) -> int:
        """The most rows of a tile."""
        return 6 if target().vector_registers > 16 else 4

    @property
    def span_bytes(self) -> int:
        return self.form.size

    def operand(self, step: Val, number: int, scaling: Callable[[], Scaling]) -> Val:
        return step

    def begin(self, f: Function, rows: Sequence[Run], column_origins: Callable[[], Sequence[Val]]) -> Tile:
        return [[self._origin(row) for _ in HALVES] for row in rows]

    def add(self, totals: Tile, rows: Sequence[Run], repeat: Int, columns: Columns) -> Tile:
        """Adds the run's steps in one stretch."""
        for step in self.step_order:
            totals = self._add_step(totals, rows, repeat, step, columns(step, 0))
        return totals

    def end(self, total: Val, row: Run, scaling: Scaling, sums: Callable[[], Val]) -> Val:
        """The row's sums, with those of this run added."""
        s = Lanes(total.f, self.lanes)
        x = s.cast(total, F32)
        if scaling.zero is not None:
            x = times_plus(scaling.zero, self._fact(row, "sum", F32), x)
        x = s.op("mul", x, scaling.scale)
        if scaling.least is not None:
            x = times_plus(scaling.least, self._fact(row, "sum", F32), x)
        return times_plus(x, self._spread(row.record.at(self.form.scale_at, 1), F32), sums())

    def _dot(self, total: Val, weights: Val, x: Val) -> Val:
        raise NotImplementedError

    def _add_step(self, totals: Tile, rows: Sequence[Run], repeat: Int, step: int, columns: Sequence[Val]) -> Tile:
        new = []
        for row, own in zip(rows, totals, strict=True):
            x = self._spread(self._codes(row, repeat, step), I32)
            new.append([in_turn(self._dot(total, w, x)) for total, w in zip(own, columns, strict=True)])
        return new

    def _spread(self, pointer: Val, dtype: DType) -> Val:
        return pointer.f.splat(pointer.f.load(pointer, dtype), self.lanes)

    def _codes(self, row: Run, repeat: Int, step: int) -> Val:
        cells, size = self.cells, self.form.code_bytes
        return row.record.at(repeat * len(cells.codes.terms), size).at(row.number * cells.run + 4 * step, size)

    def _fact(self, row: Run, name: str, dtype: DType) -> Val:
        if name not in self.form.facts:
            return row.record.f.constant(0, dtype, self.lanes)
        return self._spread(row.record.at(self.form.fact_at(row.number, name), 1), dtype)

    def _origin(self, row: Run) -> Val:
        return self._fact(row, "origin", I32)


class Vnni(Method):
    @property
    def height(self) -> int:
        return 6

    def _dot(self, total: Val, weights: Val, x: Val) -> Val:
        return vnni_dots(total, weights, x)


class Neon(Method):
    signed = True

    def _dot(self, total: Val, weights: Val, x: Val) -> Val:
        return signed_dots(total, weights, x)


def _pairs(weights: Val, x: Val, signed: bool) -> Val:
    """In each 16-bit lane, the sum of two products of bytes. No activation is -128, so it is within 2 * 128 * 127."""
    if not has_pairs():
        even, odd = (every_other_byte(weights, i, not signed) * every_other_byte(x, i, False) for i in range(2))
        return even + odd
    if not signed:
        return byte_pairs(weights, x)
    f, weights, x = x.f, as_lanes(weights, I8), as_lanes(x, I8)
    sizes = f.call(f"llvm.abs.v{x.lanes}i8", I8, weights, False, lanes=x.lanes)
    if x.lanes == 32:
        return byte_pairs(sizes, f.call("llvm.x86.avx2.psign.b", I8, x, weights, lanes=32))
    return byte_pairs(sizes, f.select(weights < 0, -x, x))


def _widened(shorts: Val) -> Val:
    """The sum of each two 16-bit lanes."""
    if has_pairs():
        return short_pairs(shorts, shorts.f.constant(1, I16, shorts.lanes))
    x = as_lanes(shorts, I32)
    return (x << 16 >> 16) + (x >> 16)


def _steps_in_a_short(largest: int) -> int:
    return ((1 << 15) - 1) // (2 * 127 * largest)


class Shorts(Method):
    """For codes of up to 7 bits, which add several steps in 16 bits before they are widened.

    The additions wrap around, so only the final sum has to fit. One that starts at the fact "centre" ends as if that had
    been taken from each code, which doubles the number of steps that are safe.
    """

    def __init__(self, cells: Cells) -> None:
        top = (1 << cells.codes.bits) - 1
        centre, self.steps = top // 2 + 1, _steps_in_a_short(top)
        if cells.repeats == 1 and self.steps < cells.run_steps <= _steps_in_a_short(centre):
            self.steps = cells.run_steps
        else:
            centre = 0
        super().__init__(cells, centre)

    def begin(self, f: Function, rows: Sequence[Run], column_origins: Callable[[], Sequence[Val]]) -> Tile:
        """The origin comes last, so that it takes no registers meanwhile."""
        return [[f.constant(0, I32, self.lanes) for _ in HALVES] for _ in rows]

    def add(self, totals: Tile, rows: Sequence[Run], repeat: Int, columns: Columns) -> Tile:
        for first in range(0, self.cells.run_steps, self.steps):
            shorts: Tile = [[as_lanes(self._fact(row, "centre", I32), I16)] * len(HALVES) for row in rows]
            for step in self.step_order[first : first + self.steps]:
                shorts = self._add_step(shorts, rows, repeat, step, columns(step, 0))
            pairs = (zip(*both, strict=True) for both in zip(totals, shorts, strict=True))
            totals = [[total + _widened(x) for total, x in row] for row in pairs]
        return totals

    def end(self, total: Val, row: Run, scaling: Scaling, sums: Callable[[], Val]) -> Val:
        return super().end(total + self._origin(row), row, scaling, sums)

    def _dot(self, total: Val, weights: Val, x: Val) -> Val:
        return total + _pairs(weights, x, False)


class Signs(Method):
    """For whole bytes. x86 multiplies the sizes of the weights by activations that have taken over their signs."""

    signed = True

    def _dot(self, total: Val, weights: Val, x: Val) -> Val:
        return total + _widened(_pairs(weights, x, True))


class Winograd(Method):
    """For whole bytes and many rows, on x86 without VNNI. It takes half the multiplications of `Signs`, since

        a0 * w0 + a1 * w1 = (a0 + w1) * (a1 + w0) - a0 * a1 - w0 * w1

    and the last two terms are summed once for each row and once for each column. The factors are within 16 bits.
    """

    operands = 2
    has_column_origins = True

    def __init__(self, cells: Cells) -> None:
        super().__init__(cells, in_shorts=True)

    def operand(self, step: Val, number: int, scaling: Callable[[], Scaling]) -> Val:
        shorts = as_lanes(step, I16)
        return as_lanes(shifted_down(shorts, 8) if number else shorts.masked(255), I32)

    def begin(self, f: Function, rows: Sequence[Run], column_origins: Callable[[], Sequence[Val]]) -> Tile:
        origins = column_origins()
        return [[in_turn(x - origin) for origin in origins] for x in map(self._origin, rows)]

    def add(self, totals: Tile, rows: Sequence[Run], repeat: Int, columns: Columns) -> Tile:
        for step in range(self.cells.run_steps):
            evens, odds = ([as_lanes(w, I16) for w in columns(step, i)] for i in range(2))
            new = []
            for row, own in zip(rows, totals, strict=True):
                even, odd = (
                    as_lanes(self._spread(self._codes(row, repeat, step).at(i, 4), I32), I16) for i in range(2)
                )
                new.append([in_turn(own[i] + short_pairs(even + odds[i], odd + evens[i])) for i in HALVES])
            totals = new
        return totals


class Floats(Method):
    """For activations that are not rounded. A run is summed term by term, in one order whatever the tile."""

    operands = 4
    dtype = F32

    @property
    def height(self) -> int:
        return 6

    @property
    def span_bytes(self) -> int:
        return 4 * self.cells.span

    def operand(self, step: Val, number: int, scaling: Callable[[], Scaling]) -> Val:
        s, cells = Lanes(step.f, self.lanes), self.cells
        zero = s.constant(cells.codes.zero_as(False), F32)
        if cells.has_zeros and (own := scaling().zero) is not None:
            zero = s.op("add", own, zero) if zero.number else own
        x = s.op("sub", s.cast(shifted_down(step, 8 * number).masked(255), F32), zero)
        if cells.has_leasts and (least := scaling().least) is not None:
            return times_plus(x, scaling().scale, s.op("neg", least))
        return x

    def begin(self, f: Function, rows: Sequence[Run], column_origins: Callable[[], Sequence[Val]]) -> Tile:
        return [[f.constant(0, F32, self.lanes) for _ in HALVES] for _ in rows]

    def add(self, totals: Tile, rows: Sequence[Run], repeat: Int, columns: Columns) -> Tile:
        terms, run = self.cells.codes.terms, self.cells.run
        for i in range(4 * self.cells.run_steps):
            weights, new = columns(*divmod(i, 4)), []
            for row, own in zip(rows, totals, strict=True):
                x = self._spread(row.record.at(repeat * len(terms), 4).at(row.number * run + terms[i], 4), F32)
                new.append([times_plus(x, w, total) for total, w in zip(own, weights, strict=True)])
            totals = new
        return totals

    def end(self, total: Val, row: Run, scaling: Scaling, sums: Callable[[], Val]) -> Val:
        if self.cells.has_leasts:
            return Lanes(total.f, self.lanes).op("add", total, sums())
        return times_plus(total, scaling.scale, sums())


def method_for(cells: Cells, rounded: bool, unpacked: bool) -> Method:
    """The best on the target, for tiles that read the cells themselves, or scratch into which those were `unpacked`."""
    if not rounded:
        return Floats(cells)
    if has_vnni():
        return Vnni(cells)
    if "dotprod" in target().features:
        return Neon(cells)
    if not cells.codes.is_wide:
        return Shorts(cells)
    return Winograd(cells) if unpacked and has_pairs() else Signs(cells)
