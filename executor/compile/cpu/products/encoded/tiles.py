"""The tiles of a product with an encoded weight, and the loops that take them over a block of the result.

With few rows, a tile reads the cells and unpacks them in registers. With more, part of a panel is unpacked into scratch
once, and all rows meet it there. Both add each run to a row's sums in the same order, and so give the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pir.dialects.types import F32, I32, I64, DType
from pir.executor.compile.cpu.kernels.loops import ceil_div
from pir.executor.compile.cpu.llvm.code import PTR, Fields, Function, Int, Unit, Val
from pir.executor.compile.cpu.products.byte_dots import Tile, short_pairs
from pir.executor.compile.cpu.products.encoded.cells import Cells, Scaling
from pir.executor.compile.cpu.products.encoded.methods import HALVES, Method, Run, method_for
from pir.executor.compile.cpu.products.gemm import FEW_ROWS, Product, Task
from pir.executor.compile.cpu.target import target

AHEAD = 2 << 10
"""A tile that has all the rows fetches the weight this many bytes before it reads it."""
SCRATCH_BYTES = 21 << 10
"""How much of a panel is unpacked at a time. It should stay in the first cache while the activations pass through."""
DIRECT_ROWS = {"plain": 12, "awkward": 4, "long": 1}
"""Up to how many rows the tiles read the cells: if a step takes at most a shift and a mask, if it takes more, and if a
stretch has over `LONG_STRETCH` terms, which makes each tile much code."""
LONG_STRETCH = 64


class _Part(NamedTuple):
    """Some cells of one panel, with the sums that they add to and the activations that they meet."""

    sums: Val
    a: Val
    first: Int
    length: Val
    ahead: Int
    """The offset in the weight from which to prefetch meanwhile."""


class Encoded(NamedTuple):
    """Implements `gemm.Factors`. The product's K counts cells, and A has the rounded records or else float32."""

    cells: Cells
    rounded: bool

    @property
    def name(self) -> str:
        return f"{self.cells.name}_{'rounded' if self.rounded else 'exact'}"

    @property
    def sums(self) -> DType:
        return F32

    @property
    def units(self) -> tuple[int, int]:
        return 1 if self.rounded else 4, 1

    def method(self, unpacked: bool) -> Method:
        return method_for(self.cells, self.rounded, unpacked)

    @property
    def direct_rows(self) -> int:
        codes = self.cells.codes
        if len(codes.terms) > LONG_STRETCH:
            return DIRECT_ROWS["long"] if self.rounded else 0
        is_plain = len(codes.steps[0]) == 1 and codes.table is None and not self.method(True).has_column_origins
        return DIRECT_ROWS["plain" if is_plain else "awkward"]

    @property
    def scratch_cells(self) -> int:
        """How many cells are unpacked at a time."""
        return max(1, SCRATCH_BYTES // _Scratch(self.method(True)).cell_bytes)

    def packs(self, product: Fields) -> Int:
        return not self.rounded and product.m > FEW_ROWS

    def is_thin(self, product: Fields) -> Int:
        return False

    def packed_terms(self, f: Function, product: Fields) -> Int:
        nbytes = f.min(product.k, self.scratch_cells) * _Scratch(self.method(True)).cell_bytes
        return f.select(product.m > self.direct_rows, nbytes // 4, 0)

    def cycles(self, product: Fields) -> Int:
        return product.k * (self.cells.terms // (2 if self.rounded else 1) + 2) + 16

    def _heights(self, unpacked: bool) -> range:
        most = self.method(unpacked).height
        return range(1, 1 + (most if unpacked else min(most, self.direct_rows)))

    def _tile_name(self, height: int, unpacked: bool) -> str:
        return f"pir_tile{height}_{self.name}{'_unpacked' if unpacked else ''}"

    def define(self, unit: Unit) -> None:
        _define_unpack(Function(unit, f"pir_unpack_{self.name}", [PTR, PTR, PTR, I64, I64]), self.method(True))
        for unpacked in (False, True):
            for height in self._heights(unpacked):
                parameters = [PTR, PTR, I64, PTR, PTR, PTR, I64, I64, PTR, I64]
                f = Function(unit, self._tile_name(height, unpacked), parameters)
                _define_tile(f, self.method(unpacked), height, unpacked)

    def sum_block(self, f: Function, task: Task) -> None:
        cells, depth = self.cells, task.product.k
        panels, first = ceil_div(task.columns, cells.width), task.column // cells.width * depth
        zeros = f.constant(0, F32, cells.width)

        def sums_of(panel: Int) -> Val:
            return task.sums.at(panel * cells.width, 4)

        def direct(panel: Int) -> None:
            cell = first + panel * depth
            ahead = f.select(task.rows <= self._heights(False)[-1], AHEAD, depth * cells.nbytes)
            self._all_rows(f, task, _Part(sums_of(panel), task.a, cell, depth, cell * cells.nbytes + ahead), False)

        def through_scratch(done: Val, step: Int) -> None:
            """The same terms of each panel in turn, so that their activations stay in the cache."""
            count = f.min(step, depth - done)
            a = task.a.at(done * (cells.terms // cells.span * self.method(True).span_bytes), 1)
            afterwards = first + f.select(done + count < depth, done + count, panels * depth)

            def one_panel(panel: Int) -> None:
                cell = first + panel * depth + done
                source, ahead = (
                    task.b.at(cell * cells.nbytes, 1),
                    f.select(panel + 1 < panels, cell + depth, afterwards),
                )
                f.call(f"pir_unpack_{self.name}", None, task.product.address_of(), task.packing, source, cell, count)
                self._all_rows(f, task, _Part(sums_of(panel), a, cell, count, ahead * cells.nbytes), True)

            f.loop(0, panels, one_panel)

        def in_parts() -> None:
            step = ceil_div(depth, f.max(1, ceil_div(depth, self.scratch_cells)))
            f.loop(0, depth, lambda done: through_scratch(done, step), step=step)

        f.loop(
            0, task.rows, lambda row: f.loop(0, panels, lambda i: f.store(sums_of(i).at(row * task.pitch, 4), zeros))
        )
        f.branch(
            self.direct_rows > 0 and task.product.m <= self.direct_rows, lambda: f.loop(0, panels, direct), in_parts
        )

    def _all_rows(self, f: Function, task: Task, part: _Part, unpacked: bool) -> None:
        """Between them, the tiles prefetch as many bytes as the part has."""
        cells, heights = self.cells, self._heights(unpacked)
        start = task.packing if unpacked else task.b.at(part.first * cells.nbytes, 1)
        most, portions = heights[-1], _portions(cells)
        pace = f.value(ceil_div(cells.nbytes, ceil_div(task.rows, most) * portions))

        def tile(state: tuple[Int, Val]) -> tuple[Int, Val]:
            row, ahead = state
            left = task.rows - row
            height = f.select(left <= most, left, f.min(most, (left + 1) >> 1))  # the last two share what is left
            of_rows = part.sums.at(row * task.pitch, 4), task.pitch, part.a, task.row_offsets.at(row)
            of_cells = start, part.first, part.length, ahead, pace
            for n in heights:
                with f.when(height == n):
                    f.call(self._tile_name(n, unpacked), None, task.product.address_of(), *of_rows, *of_cells)
            return row + height, ahead.at(part.length * pace * portions, 1)

        begun: tuple[Int, Val] = 0, task.b.at(part.ahead, 1)
        f.repeat(begun, lambda state: state[0] < task.rows, tile)


def _portions(cells: Cells) -> int:
    """How often a tile prefetches in one cell."""
    return cells.terms // cells.run * cells.repeats


class _Scratch:
    """An unpacked span has a slot, which is a word of each column, for each operand of its steps and each of `extras`."""

    def __init__(self, method: Method) -> None:
        self.method, cells = method, method.cells
        self.extras = ["scale"]
        """What each run has."""
        if method.dtype == I32:
            wanted = {"zero": cells.has_zeros, "least": cells.has_leasts, "origin": method.has_column_origins}
            self.extras += [name for name, is_wanted in wanted.items() if is_wanted]
        self.slot_bytes, self.operand_slots = 4 * cells.width, cells.span // 4 * method.operands
        self.span_bytes = (self.operand_slots + cells.span // cells.run * len(self.extras)) * self.slot_bytes
        self.cell_bytes = cells.terms // cells.span * self.span_bytes

    def operand(self, span: Val, run: int, repeat: Int, step: int, number: int) -> Val:
        steps, each = self.method.cells.run_steps, self.method.operands
        stretch = span.at(repeat * (steps * each * self.slot_bytes), 1)
        return stretch.at(((run * steps + step) * each + number) * self.slot_bytes, 1)

    def extra(self, span: Val, run: int, name: str) -> Val:
        return span.at((self.operand_slots + run * len(self.extras) + self.extras.index(name)) * self.slot_bytes, 1)


class _Packed:
    """Reads one vector of columns of a run from its cell. With `keeps`, no word is loaded twice."""

    def __init__(self, method: Method, product: Fields, cell: Val, number: Int, run: int, column: Int, keeps: bool):
        self.method, self.cell, self.run, self.column, self.keeps = method, cell, run, column, keeps
        self.scaling = functools.cache(lambda: method.cells.scaling(product, cell, number, run, column, method.lanes))
        if method.dtype == F32 and (method.cells.has_zeros or method.cells.has_leasts):
            self.scaling()  # outside the loop over the stretches

    def stretch(self, repeat: Int) -> Callable[[int, int], Val]:
        """Gives each operand of each step."""
        method, cells = self.method, self.method.cells

        def word_at(word: int) -> Val:
            return cells.word(self.cell, repeat, word, self.column, method.lanes)

        read = functools.cache(word_at) if self.keeps else word_at
        step_of = functools.cache(lambda step: cells.codes.step(self.run * cells.run_steps + step, read, method.signed))
        return lambda step, number: method.operand(step_of(step), number, self.scaling)

    def origin(self) -> Val:
        raise AssertionError("only scratch has the origins of columns")


class _Unpacked(NamedTuple):
    """The same, from scratch. `span` is at the vector's first column."""

    scratch: _Scratch
    span: Val
    run: int

    def _load(self, place: Val, dtype: DType) -> Val:
        return place.f.load(place, dtype, self.scratch.method.lanes)

    def stretch(self, repeat: Int) -> Callable[[int, int], Val]:
        scratch, span, run = self
        return lambda step, number: self._load(scratch.operand(span, run, repeat, step, number), scratch.method.dtype)

    def scaling(self) -> Scaling:
        scratch, span, run = self
        names = [name for name in Scaling._fields if name in scratch.extras]
        return Scaling(**{name: self._load(scratch.extra(span, run, name), F32) for name in names})

    def origin(self) -> Val:
        return self._load(self.scratch.extra(self.span, self.run, "origin"), I32)


def _define_unpack(f: Function, method: Method) -> None:
    product, out, start, first, count = f.arguments
    cells, scratch = method.cells, _Scratch(method)

    def one_run(i: Val, column: Int, run: int) -> None:
        source = _Packed(method, product.record(Product), start.at(i * cells.nbytes, 1), first + i, run, column, True)
        number, run = divmod(run, cells.span // cells.run)
        span = out.at(i * scratch.cell_bytes + 4 * column, 1).at(number * scratch.span_bytes, 1)

        def one_stretch(repeat: Int, origin: Val) -> Val:
            operand = source.stretch(repeat)
            for step in range(cells.run_steps):
                operands = [operand(step, n) for n in range(method.operands)]
                for n, x in enumerate(operands):
                    f.store(scratch.operand(span, run, repeat, step, n), x)
                if method.has_column_origins:
                    origin = origin + short_pairs(*operands)
            return origin

        origin = f.loop(0, cells.repeats, one_stretch, f.constant(0, I32, method.lanes))
        extras = source.scaling()._asdict() | {"origin": origin}
        for name in scratch.extras:
            f.store(scratch.extra(span, run, name), extras[name])

    def one_vector(i: Val, column: Int) -> None:
        for run in range(cells.terms // cells.run):
            one_run(i, column, run)

    f.loop(0, count, lambda i: f.loop(0, 2 * method.lanes, lambda column: one_vector(i, column), step=method.lanes))


def _define_tile(f: Function, method: Method, height: int, unpacked: bool) -> None:
    """Adds `count` cells to `height` rows of one panel's sums. It prefetches from `ahead` on, `pace` bytes at a time."""
    pointer, sums, pitch, a, row_offsets, start, first, count, ahead, pace = f.arguments
    cells, lanes, scratch, product = method.cells, method.lanes, _Scratch(method), pointer.record(Product)
    starts = [a.at(row_offsets[row], 4 if method.dtype == F32 else 1) for row in range(height)]
    places = [[sums.at(row * pitch, 4).at(half * lanes, 4) for half in HALVES] for row in range(height)]
    has_room = 4 * height + 8 <= target().vector_registers
    """For the sums, and for words that later steps read again."""
    runs, spans = cells.span // cells.run, cells.terms // cells.span
    fetched = cells.nbytes // _portions(cells) // (2 if unpacked and height > 2 else 1)

    def one_run(
        sources: Sequence[_Packed | _Unpacked], rows: Sequence[Run], held: Tile, ahead: Val
    ) -> tuple[Tile, Val]:
        def one_stretch(repeat: Int, state: tuple[Tile, Val]) -> tuple[Tile, Val]:
            (totals, ahead), operands = state, [source.stretch(repeat) for source in sources]
            f.prefetch(ahead, fetched)
            totals = method.add(totals, rows, repeat, lambda step, n: [operand(step, n) for operand in operands])
            return totals, ahead.at(pace, 1)

        def added(row: int, half: int) -> Val:
            place = places[row][half]
            before = functools.partial(held[row].__getitem__, half) if held else lambda: f.load(place, F32, lanes)
            return method.end(totals[row][half], rows[row], scalings[half], before)

        totals = method.begin(f, rows, lambda: [source.origin() for source in sources])
        totals, ahead = f.loop(0, cells.repeats, one_stretch, (totals, ahead))
        scalings, new = [source.scaling() for source in sources], []
        for row in range(height):
            new.append([added(row, half) for half in HALVES])
            if not held:
                for place, x in zip(places[row], new[row], strict=True):
                    f.store(place, x)
        return new if held else (), ahead

    def one_span(i: Int, state: tuple[Tile, Val]) -> tuple[Tile, Val]:
        span, records = start.at(i * scratch.span_bytes, 1), [x.at(i * method.span_bytes, 1) for x in starts]
        for run in range(runs):
            sources = [_Unpacked(scratch, span.at(half * lanes, 4), run) for half in HALVES]
            state = one_run(sources, [Run(record, run) for record in records], *state)
        return state

    def one_cell(i: Int, state: tuple[Tile, Val]) -> tuple[Tile, Val]:
        cell, lines = start.at(i * cells.nbytes, 1), [x.at(i * (spans * method.span_bytes), 1) for x in starts]
        if height <= 2:
            cells.fetch_scales(product, first + i)
        for run in range(spans * runs):
            sources = [_Packed(method, product, cell, first + i, run, half * lanes, has_room) for half in HALVES]
            rows = [Run(line.at(run // runs * method.span_bytes, 1), run % runs) for line in lines]
            state = one_run(sources, rows, *state)
        return state

    held: Tile = [[f.load(place, F32, lanes) for place in row] for row in places] if has_room else ()
    held, _ = f.loop(0, count * spans if unpacked else count, one_span if unpacked else one_cell, (held, ahead))
    for row, own in zip(places, held, strict=False):
        for place, x in zip(row, own, strict=True):
            f.store(place, x)
