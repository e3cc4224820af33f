"""Factors that are stored element by element: floats, narrower numbers that are widened to floats, and bytes.

A is read one element at a time, and B as vectors: from panels that were packed at compile time, where it lies, or from a
small block that is packed on the way.
"""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import Structure, c_int64
from typing import NamedTuple

import numpy as np

from pir.dialects.types import I32, I64, DType
from pir.executor.compile.cpu.kernels.loops import ceil_div, fold_span, span
from pir.executor.compile.cpu.kernels.scalar import Lanes, times_plus
from pir.executor.compile.cpu.llvm.code import PTR, Fields, Function, Int, Unit, Val
from pir.executor.compile.cpu.products import gemm
from pir.executor.compile.cpu.products.byte_dots import Step, Tile, add_dots
from pir.executor.compile.cpu.products.gemm import (
    BLOCK_DEPTH,
    FEW_ROWS,
    IN_A,
    IN_B,
    TILE_ROWS,
    Task,
    axis,
    panel_width,
    rank,
)

THIN = 4
"""Up to this many rows or columns, dot products beat packing B."""
FAR_BYTES, NEAR_ELEMENTS = 1 << 10, 32 << 10
"""A transposed A is copied if its terms are this far apart, unless all of it is no larger than this."""
CACHED_BYTES, STREAMS = 1 << 20, 8
"""Of a larger B than this, one or two rows of A meet this many rows at a time, and a few more rows twice as many."""
AHEAD = 2 << 10
"""With one or two rows, a narrow B is fetched this many bytes before it is read."""


class Elements(Structure):
    """`Product.of_b` for these factors."""

    _fields_ = [("is_packed", c_int64), ("stride", c_int64)]  # from one column to the next, if it is not packed


def of_b(product: Fields) -> Fields:
    return product.of_b.record(Elements)


class Storage(NamedTuple):
    """Implements `gemm.Factors`."""

    a: DType
    b: DType
    sums: DType
    group: int = 1
    """How many neighbouring terms count as one, and lie together in A and in a panel. Then B is always in panels."""

    @property
    def name(self) -> str:
        return f"{self.a}_{self.b}"

    @property
    def units(self) -> tuple[int, int]:
        return self.a.itemsize, self.b.itemsize * self.group

    @property
    def widens(self) -> bool:
        return self.b.itemsize < self.a.itemsize

    @property
    def plain(self) -> str:
        """The name of the tiles that read B after it is packed on the way."""
        return f"{self.name}_widened" if self.widens else self.name

    def load(self, pointer: Val, lanes: int = 1) -> Val:
        """Elements of B, as the multiplications take them."""
        f = pointer.f
        return Lanes(f, lanes).cast(f.load(pointer, self.b if self.group == 1 else self.sums, lanes), self.sums)

    def define(self, unit: Unit) -> None:
        define_tiles(unit, self.name, self)
        if self.widens:
            define_tiles(unit, self.plain, self._replace(b=self.a))
        if self.group == 1:
            _define_pack(Function(unit, f"pir_pack_{self.name}", [PTR, PTR, PTR, I64, I64, I64, I64]), self)
            _define_dots(Function(unit, f"pir_dots_{self.name}", [PTR, I64, PTR, PTR, PTR, I64, I64]), self)

    def is_packed(self, product: Fields) -> Int:
        return self.group > 1 or of_b(product).is_packed != 0

    def is_thin(self, product: Fields) -> Int:
        """With both operands adjacent along k, the vectors of a thin product lie along k, not n."""
        if self.group > 1:
            return False
        k = product.k_axes
        adjacent = (rank(k) == 1) & (axis(k).a == 1) & (axis(k).b == 1) & (of_b(product).is_packed == 0)
        return adjacent & ((product.m <= THIN) | (product.n <= THIN))

    def packs(self, product: Fields) -> Int:
        many = product.m > FEW_ROWS
        apart = many | (of_b(product).stride != 1) | (rank(product.k_axes) != 1)
        return many.f.select(self.is_packed(product), self.widens and many, apart)

    def copies_a(self, product: Fields) -> Int:
        """The terms of a transposed A lie a row apart, and so in few sets of the cache and on many pages."""
        if self.group > 1:
            return False
        m, k = product.m_axes, product.k_axes
        transposed = (rank(m) == 1) & (axis(m).a == 1) & (axis(k).a * self.a.itemsize >= FAR_BYTES)
        return transposed & (product.m > FEW_ROWS) & (product.k * axis(k).a > NEAR_ELEMENTS)

    def copy_pitch(self, product: Fields) -> Int:
        """The elements from one term to the next in the copy of A: an odd number of cache lines."""
        line = 64 // self.a.itemsize
        return (ceil_div(product.rows, line) | 1) * line

    def packed_terms(self, f: Function, product: Fields) -> Int:
        of_a = f.select(self.copies_a(product), f.min(product.k, BLOCK_DEPTH) * self.copy_pitch(product), 0)
        return self.terms_of_b(f, product) + of_a

    def terms_of_b(self, f: Function, product: Fields) -> Int:
        width = panel_width(self.sums)
        last = f.select(self.is_packed(product), 0, f.select(product.n % width == 0, 0, width))
        columns = f.select(self.is_thin(product), 0, f.select(self.packs(product), product.columns, last))
        return f.min(product.k, BLOCK_DEPTH) * columns

    def cycles(self, product: Fields) -> Int:
        return product.k + 16

    def sum_block(self, f: Function, task: Task) -> None:
        depth = task.product.k
        f.branch(
            self.is_thin(task.product),
            lambda: _by_dots(f, self, task),
            # With no terms, this zeroes the sums.
            lambda: f.loop(0, f.max(depth, 1), lambda k: _by_tiles(f, self, task, k), step=BLOCK_DEPTH),
        )


def storage_of(a: DType, b: DType) -> Storage:
    return Storage(a, b, I32, 4) if a in (np.int8, np.uint8) else Storage(a, b, a)


class Strip(NamedTuple):
    """Some panels of B: where they start, and the elements from one term to the next and from one panel to the next."""

    data: Val
    panels: Int
    step: Int
    panel_step: Int


def multiply(f: Function, tiles: str, task: Task, column: Int, depth: Int, strip: Strip, fresh: Int) -> None:
    """Adds `depth` terms, whose offsets in A are in the task's first table, to its sums from `column` on."""

    def tile(row: Val, height: int) -> None:
        sums = task.sums.at(row * task.pitch + column, task.size)
        of_a = task.a, task.row_offsets.at(row), task.tables[0], depth
        of_b = strip.data, strip.step, strip.panel_step, strip.panels
        f.call(f"pir_tile{height}_{tiles}", None, sums, task.pitch, *of_a, *of_b, f.select(fresh, 1, 0))

    gemm.each_tile(f, task.rows, tile)


def _by_tiles(f: Function, storage: Storage, task: Task, k: Val) -> None:
    product, b, size, width = task.product, task.b, storage.units[1], panel_width(storage.sums)
    total, k_axes, (table, other) = product.k, product.k_axes, task.tables
    depth, panels, stride = f.min(BLOCK_DEPTH, total - k), ceil_div(task.columns, width), of_b(product).stride
    gemm.offsets(f, storage, table, k, depth, k_axes, IN_A)
    task = task._replace(
        a=f.branch(storage.copies_a(product), lambda: _copy_a(f, storage, task, depth), lambda: task.a)
    )

    def from_packing(done: Int) -> None:
        strip = Strip(task.packing, panels - done // width, width, depth * width)
        multiply(f, storage.plain, task, done, depth, strip, k == 0)

    def packed() -> None:
        strip = Strip(b.at(task.column * total + k * width, size), panels, width, total * width)

        def widen(panel: Int) -> None:
            source = strip.data.at(panel * strip.panel_step, size)
            target = task.packing.at(panel * depth * width, storage.sums.itemsize)
            f.loop(
                0,
                depth * width,
                lambda i: f.store(target.at(i, storage.sums.itemsize), storage.load(source.at(i, size), width)),
                step=width,
            )

        def widened() -> None:
            f.loop(0, panels, widen)
            from_packing(0)

        f.branch(
            storage.widens and storage.packs(product),
            widened,
            lambda: multiply(f, storage.name, task, 0, depth, strip, k == 0),
        )

    def in_place() -> Int:
        """With few rows, packing B would cost as much as the product.

        A tile walks down its columns. The CPU fetches ahead only along rows, so a large B is taken a few rows at a time.
        """
        step, whole = axis(k_axes).b, task.columns // width
        is_large = (product.n * size >= FAR_BYTES) & (product.n * total * size > CACHED_BYTES)
        terms = f.select(is_large, f.select(product.m <= 2, STREAMS, 2 * STREAMS), BLOCK_DEPTH)

        def some(first: Val) -> None:
            strip = Strip(b.at((k + first) * step + task.column, size), whole, step, width)
            part = task._replace(tables=(table.at(first), other))
            multiply(f, storage.name, part, 0, f.min(terms, depth - first), strip, (k + first) == 0)

        f.loop(0, f.max(depth, 1), some, step=terms)
        return whole * width

    def unpacked() -> None:
        done = f.branch(storage.packs(product), lambda: 0, in_place)
        with f.when(done < task.columns):
            gemm.offsets(f, storage, other, k, depth, k_axes, IN_B)
            source = b.at((task.column + done) * stride, size)
            runs = f.select((rank(k_axes) == 1) & (axis(k_axes).b == 1), depth, 0)
            sizes = depth, runs, stride, task.columns - done
            f.call(f"pir_pack_{storage.name}", None, task.packing, source, other, *sizes)
            from_packing(done)

    f.branch(storage.is_packed(product), packed, unpacked)


def _copy_a(f: Function, storage: Storage, task: Task, depth: Int) -> Val:
    """Copies the terms in the task's first table, and points the table at them. Gives what then stands for A."""
    size, pitch, table, first = (
        storage.a.itemsize,
        storage.copy_pitch(task.product),
        task.tables[0],
        task.row_offsets[0],
    )
    copy = task.packing.at(storage.terms_of_b(f, task.product), size)

    def term(k: Int) -> None:
        source, target = task.a.at(table[k] + first, size), copy.at(k * pitch, size)
        span(
            f,
            0,
            task.rows,
            [panel_width(storage.a) // 2, 1],
            lambda i, lanes: f.store(target.at(i, size), f.load(source.at(i, size), storage.a, lanes)),
        )
        table[k] = k * pitch

    f.loop(0, depth, term)
    return copy.at(-first, size)


def _by_dots(f: Function, storage: Storage, task: Task) -> None:
    (a_size, b_size), size, stride = storage.units, storage.sums.itemsize, of_b(task.product).stride

    def dots(out: Val, step: Int, x: Val, ys: Val, table: Val, count: Int) -> None:
        f.call(f"pir_dots_{storage.name}", None, out, step, x, ys, table, count, task.product.k)

    def one_column(n: Val) -> None:
        column = task.b.at((task.column + n) * stride, b_size)
        dots(task.sums.at(n, size), task.pitch, column, task.a, task.row_offsets, task.rows)

    def one_row(r: Val) -> None:
        row = task.a.at(task.row_offsets[r], a_size)
        dots(task.sums.at(r * task.pitch, size), 1, row, task.b, task.tables[1], task.columns)

    def by_rows() -> None:
        f.loop(0, task.columns, lambda n: task.tables[1].__setitem__(n, (task.column + n) * stride))
        f.loop(0, task.rows, one_row)

    f.branch(not storage.widens and task.columns < task.rows, lambda: f.loop(0, task.columns, one_column), by_rows)


def add_products(totals: Tile, step: Step) -> Tile:
    """One term."""
    columns, new = step.columns(), []
    for index, row in enumerate(totals):
        x = step.row(index)
        new.append([times_plus(x, y, total) for y, total in zip(columns, row, strict=True)])
    return new


def define_tiles(unit: Unit, name: str, storage: Storage) -> None:
    for rows in range(1, TILE_ROWS + 1):
        parameters = [PTR, I64, PTR, PTR, PTR, I64, PTR, I64, I64, I64, I64]
        _define_tile(Function(unit, f"pir_tile{rows}_{name}", parameters), storage, rows)


def _define_tile(f: Function, storage: Storage, rows: int) -> None:
    """Adds `depth` terms to `rows` rows of sums, for `panels` panels, keeping a tile of them in registers."""
    sums, pitch, a, row_offsets, k_offsets, depth, b, b_step, panel_step, panels, fresh = f.arguments
    (a_size, b_size), dtype, width = storage.units, storage.sums, panel_width(storage.sums)
    lanes = width // 2
    starts = [a.at(row_offsets[row], a_size) for row in range(rows)]

    def tile(panel: Val, count: int) -> None:
        vectors = [(p, half * lanes) for p in range(count) for half in range(2)]
        places = [
            sums.at(row * pitch + (panel + p) * width + column, dtype.itemsize)
            for row in range(rows)
            for p, column in vectors
        ]

        def term(k: Int, state: tuple[Tile, Val]) -> tuple[Tile, Val]:
            (totals, line), offset = state, k_offsets[k]
            if rows <= 2 and storage.a != storage.b:
                for p in range(count):
                    f.prefetch(line.at(p * panel_step, b_size).at(AHEAD, 1), width * b_size)
            step = Step(
                lambda: [storage.load(line.at(p * panel_step, b_size).at(at, b_size), lanes) for p, at in vectors],
                lambda row: f.splat(f.load(starts[row].at(offset, a_size), dtype), lanes),
            )
            new = add_products(totals, step) if storage.group == 1 else add_dots(totals, step, storage.b == np.uint8)
            return new, line.at(b_step, b_size)

        zeros: Tile = [[f.constant(0, dtype, lanes) for _ in vectors] for _ in range(rows)]
        state = f.loop(0, depth - 1, lambda k, s: term(k + 1, term(k, s)), (zeros, b.at(panel * panel_step, b_size)), 2)
        totals = f.branch((depth & 1) != 0, lambda: term(depth - 1, state)[0], lambda: state[0])
        # Each block is summed on its own and then added, which loses less to rounding than one long sum.
        s, own = Lanes(f, lanes), [total for row in totals for total in row]

        def added() -> list[Val]:
            return [s.op("add", f.load(place, dtype, lanes), total) for place, total in zip(places, own, strict=True)]

        for place, total in zip(places, f.branch(fresh != 0, lambda: own, added), strict=True):
            f.store(place, total)

    gemm.each_panel_group(f, panels, rows, tile)


def _define_pack(f: Function, storage: Storage) -> None:
    """Copies `columns` columns of B into panels, and fills the last panel with zeros. The first `runs` terms are adjacent."""
    panels, b, k_offsets, depth, runs, stride, columns = f.arguments
    size, dtype, width = storage.b.itemsize, storage.sums, panel_width(storage.sums)
    whole, lanes = columns // width, width // 2
    squared = runs & -lanes

    def place(panel: Int, k: Int, column: Int = 0) -> Val:
        return panels.at((panel * depth + k) * width + column, dtype.itemsize)

    def adjacent(k: Val) -> None:
        line = b.at(k_offsets[k], size)
        f.loop(0, whole, lambda p: f.store(place(p, k), storage.load(line.at(p * width, size), width)))

    def spread(panel: Val) -> None:
        def square(column: Int, k: Int) -> None:
            corner = b.at((panel * width + column) * stride + k_offsets[k], size)
            rows = [storage.load(corner.at(i * stride, size), lanes) for i in range(lanes)]
            for i, row in enumerate(Lanes(f, lanes).transposed(rows)):
                f.store(place(panel, k + i, column), row)

        def quarter(column: Int) -> None:
            lines = [b.at((panel * width + column + i) * stride, size) for i in range(4)]

            def gather(k: Val) -> None:
                offset = k_offsets[k]
                f.store(place(panel, k, column), f.pack([storage.load(x.at(offset, size)) for x in lines]))

            f.loop(squared, depth, gather)

        f.loop(0, width, lambda column: f.loop(0, squared, lambda k: square(column, k), step=lanes), step=lanes)
        f.loop(0, width, quarter, step=4)

    def ragged(k: Val) -> None:
        line = b.at(k_offsets[k] + whole * width * stride, size)
        f.store(place(whole, k), f.constant(0, dtype, width))
        f.loop(0, columns % width, lambda n: f.store(place(whole, k, n), storage.load(line.at(n * stride, size))))

    f.branch(stride == 1, lambda: f.loop(0, depth, adjacent), lambda: f.loop(0, whole, spread))
    with f.when(columns % width != 0):
        f.loop(0, depth, ragged)


def _define_dots(f: Function, storage: Storage) -> None:
    """`out[i * step]` is the dot product of `x` with the vector at `ys + offsets[i]`, which is stored as B is."""
    out, step, x, ys, offsets, count, depth = f.arguments
    dtype, size, lanes = storage.sums, storage.b.itemsize, panel_width(storage.sums) // 2

    def group(first: Int, many: int) -> None:
        vectors = [ys.at(offsets[first + i], size) for i in range(many)]

        def term(k: Int, width: int, totals: Sequence[Val]) -> Sequence[Val]:
            factor, pairs = f.load(x.at(k, dtype.itemsize), dtype, width), zip(vectors, totals, strict=True)
            return [times_plus(factor, storage.load(y.at(k, size), width), total) for y, total in pairs]

        zeros: Tile = [[f.constant(0, dtype, width)] * many for width in (lanes, 1)]
        s = Lanes(f)
        for i, (most, rest) in enumerate(zip(*fold_span(f, 0, depth, [lanes, 1], term, zeros), strict=True)):
            f.store(out.at((first + i) * step, dtype.itemsize), s.op("add", s.across("add", most), rest))

    span(f, 0, count, [4, 1], group)
