"""The one matrix-product routine behind matmul and the three convolutions. It is compiled once for each dtype.

    out[batch, m, n] = sum over k of A[batch, m, k] * B[batch, k, n]

Each of batch, m and k may stand for several axes with strides of their own, so a convolution is such a product on
overlapping views of its input, with no column buffer. A is read where it lies, one element at a time, through
tables of offsets. B is read as vectors: from panels packed at compile time, where it lies, or from a small block
packed on the way. Sums collect in a block of scratch, and an epilogue of the caller's finishes and stores them.
"""

from __future__ import annotations

import functools
from typing import Any

from pir.dialects.types import I64, DType
from pir.executor.compile.cpu.code import PTR, SHARED, Function, Int, Unit, Val, tree_map
from pir.executor.compile.cpu.loops import ceil_div, span
from pir.executor.compile.cpu.scalar import Lanes
from pir.executor.compile.cpu.team import threads_for
from pir.executor.runtime.cpu.host import vector_bytes, vector_registers
from pir.executor.runtime.layout import WORD, Header
from pir.ownership import ALIGNMENT

MOST_AXES = 8
TILE_ROWS = 6
BLOCK_ROWS, BLOCK_DEPTH, BLOCK_PANELS = 96, 256, 4
"""A task's block has up to `BLOCK_ROWS` rows of `BLOCK_PANELS` panels. Its tiles sum `BLOCK_DEPTH` terms at a time."""
PACKING_ROWS = 192
"""Where B is packed on the way, taller blocks spread that cost."""
THIN = 4
"""Up to this many rows or columns, dot products beat packing B."""
STACK_BYTES = 8 << 10
"""Scratch of up to this size is on the thread's stack. More comes from the pool."""


class Axes:
    """The words that describe one of batch, m and k: their number, and then `STEP` words for each."""

    RANK, SIZE, A, B = range(4)
    STEP = 3


class Product:
    """The words that describe a product. The caller fills all before `ROWS`, and puts the axes from `AXES` on.

    They are kept close together, since a worker thread has to fetch each cache line from the caller's core.
    """

    A, B, PACKED, B_STRIDE, BATCHES, M, N, K, EPILOGUE, ARGUMENTS, M_AXES, BATCH_AXES = range(12)
    ROWS, COLUMNS, ROW_BLOCKS, COLUMN_BLOCKS, SCRATCH, SEAT_BYTES, SUMS_BYTES, AXES = range(12, 20)
    """The k axes come first; `M_AXES` and `BATCH_AXES` point at the others."""
    WORDS = AXES + 3 * (1 + Axes.STEP * MOST_AXES)


def panel_width(dtype: DType) -> int:
    """The columns of B in one panel: two vectors."""
    return 2 * vector_bytes() // dtype.itemsize


def _define_offsets(f: Function) -> None:
    """Fills a table with the offsets of `count` positions from `first` on, in row-major order of some axes."""
    table, first, count, axes, side = f.arguments
    last = axes[Axes.RANK] - 1
    length, step = axes[Axes.SIZE + last * Axes.STEP], axes[side + last * Axes.STEP]

    def peel(i: Val, state: tuple[Val, Val]) -> tuple[Val, Val]:
        (rest, offset), axis = state, axes.at((last - i) * Axes.STEP)
        size = axis[Axes.SIZE]
        return rest // size, offset + rest % size * axis[side]

    def run(done: Val) -> Val:
        rest, offset = f.loop(0, last, peel, (first + done, 0))
        start = f.branch(last > 0, lambda: (first + done) % length, lambda: first + done)
        end, stride = f.min(count, done + length - start), f.splat(4 * step, 4)

        def four(i: Val, offsets: Val) -> Val:  # the tables have room for the up to three that are too many
            f.store(table.at(i), offsets)
            return offsets + stride

        f.loop(done, end, four, f.pack([offset + rest * axes[side] + i * step for i in range(4)]), 4)
        return end

    f.repeat(0, lambda done: done < count, run)


def _define_tile(f: Function, dtype: DType, rows: int) -> None:
    """Adds `depth` terms to `rows` rows of sums, for `panels` panels, keeping a tile of them in registers."""
    sums, pitch, a, row_offsets, k_offsets, depth, b, b_step, panel_step, panels, fresh = f.arguments
    size, width = dtype.itemsize, panel_width(dtype)
    lanes = width // 2
    starts = [a.at(row_offsets[row], size) for row in range(rows)]

    def tile(panel: Val, count: int) -> None:
        vectors = [(p, half * lanes) for p in range(count) for half in range(2)]
        places = [
            [sums.at(row * pitch + (panel + p) * width + column, size) for p, column in vectors] for row in range(rows)
        ]

        def term(k: Int, state: Any) -> Any:
            totals, line = state
            factors = [f.load(line.at(p * panel_step, size).at(column, size), dtype, lanes) for p, column in vectors]
            offset, new = k_offsets[k], []
            for start, row in zip(starts, totals, strict=True):
                x = f.splat(f.load(start.at(offset, size), dtype), lanes)
                new.append([f.intrinsic("fmuladd", x, y, total) for y, total in zip(factors, row, strict=True)])
            return new, line.at(b_step, size)

        zeros = [[f.constant(0, dtype, lanes) for _ in row] for row in places]
        state = f.loop(0, depth - 1, lambda k, s: term(k + 1, term(k, s)), (zeros, b.at(panel * panel_step, size)), 2)
        totals = f.branch((depth & 1) != 0, lambda: term(depth - 1, state)[0], lambda: state[0])
        # Each block is summed on its own and then added, which loses less to rounding than one long sum.
        s = Lanes(f, lanes)
        totals = f.branch(
            fresh != 0,
            lambda: totals,
            lambda: tree_map(lambda place, total: s.op("add", f.load(place, dtype, lanes), total), places, totals),
        )
        tree_map(f.store, places, totals)

    done: Int = 0
    for count in (4, 2, 1):
        if count == 1 or 2 * count * rows <= vector_registers() * 3 // 4:
            end = panels - (panels - done) % count
            f.loop(done, end, functools.partial(tile, count=count), step=count)
            done = end


def _define_pack(f: Function, dtype: DType) -> None:
    """Copies `columns` columns of B into panels, and fills the last panel with zeros."""
    panels, b, k_offsets, depth, stride, columns = f.arguments
    size, width = dtype.itemsize, panel_width(dtype)
    whole = columns // width

    def place(panel: Int, k: Int) -> Val:
        return panels.at((panel * depth + k) * width, size)

    def adjacent(k: Val) -> None:
        line = b.at(k_offsets[k], size)
        f.loop(0, whole, lambda p: f.store(place(p, k), f.load(line.at(p * width, size), dtype, width)))

    def spread(panel: Val) -> None:
        def quarter(column: Val) -> None:
            lines = [b.at((panel * width + column + i) * stride, size) for i in range(4)]

            def gather(k: Val) -> None:
                offset = k_offsets[k]
                f.store(place(panel, k).at(column, size), f.pack([f.load(x.at(offset, size), dtype) for x in lines]))

            f.loop(0, depth, gather)

        f.loop(0, width, quarter, step=4)

    def ragged(k: Val) -> None:
        line, target = b.at(k_offsets[k] + whole * width * stride, size), place(whole, k)
        f.store(target, f.constant(0, dtype, width))
        f.loop(0, columns % width, lambda n: f.store(target.at(n, size), f.load(line.at(n * stride, size), dtype)))

    f.branch(stride == 1, lambda: f.loop(0, depth, adjacent), lambda: f.loop(0, whole, spread))
    with f.when(columns % width != 0):
        f.loop(0, depth, ragged)


def _define_dots(f: Function, dtype: DType) -> None:
    """`out[i * step]` is the dot product of `x` with the vector at `ys + offsets[i]`, for `count` values of `i`."""
    out, step, x, ys, offsets, count, depth = f.arguments
    size, lanes = dtype.itemsize, panel_width(dtype) // 2

    def group(first: Val, many: int) -> None:
        vectors = [ys.at(offsets[first + i], size) for i in range(many)]

        def term(k: Val, width: int, totals: Any) -> Any:
            factor = f.load(x.at(k, size), dtype, width)
            pairs = zip(vectors, totals, strict=True)
            return [f.intrinsic("fmuladd", factor, f.load(y.at(k, size), dtype, width), total) for y, total in pairs]

        zeros = [[f.constant(0, dtype, width)] * many for width in (lanes, 1)]
        s = Lanes(f)
        for i, (most, rest) in enumerate(zip(*span(f, 0, depth, [lanes, 1], term, zeros), strict=True)):
            f.store(out.at((first + i) * step, size), s.op("add", s.across("add", most), rest))

    span(f, 0, count, [4, 1], lambda first, many, _: group(first, many))


def _is_dots(product: Val) -> Int:
    """Whether the product is thin, with both operands adjacent along k. Vectors then lie along k, not n."""
    k_axes = product.at(Product.AXES)
    adjacent = (k_axes[Axes.RANK] == 1) & (k_axes[Axes.A] == 1) & (k_axes[Axes.B] == 1) & (product[Product.PACKED] == 0)
    return adjacent & ((product[Product.M] <= THIN) | (product[Product.N] <= THIN))


def _reads_in_place(product: Val) -> Int:
    """With few rows, packing B would cost as much as the product."""
    return (product[Product.M] <= 2 * TILE_ROWS) & (product[Product.B_STRIDE] == 1) & (product[Product.AXES] == 1)


def _define_tasks(f: Function, dtype: DType) -> None:
    product, first, end, seat = f.arguments
    size, width = dtype.itemsize, panel_width(dtype)
    own = product[Product.SEAT_BYTES]
    sums = f.select(own <= STACK_BYTES, f.alloca(STACK_BYTES), product.pointer(Product.SCRATCH).at(seat * own, 1))
    packing = sums.at(product[Product.SUMS_BYTES], 1)
    row_offsets, a_offsets, b_offsets = (f.alloca((n + 3) * WORD) for n in (PACKING_ROWS, BLOCK_DEPTH, BLOCK_DEPTH))
    pitch, total_depth, stride = product[Product.COLUMNS], product[Product.K], product[Product.B_STRIDE]

    def offsets(table: Val, start: Int, count: Int, which: int, side: int) -> Val:
        axes = product.at(which) if which == Product.AXES else product.pointer(which)
        f.call(f"pir_offsets_{dtype}", None, table, start, count, axes, side)
        return table

    def task(number: Val) -> None:
        rest, column = number // product[Product.COLUMN_BLOCKS], number % product[Product.COLUMN_BLOCKS] * pitch
        batch, row = rest // product[Product.ROW_BLOCKS], rest % product[Product.ROW_BLOCKS] * product[Product.ROWS]
        rows, columns = (
            f.min(product[Product.ROWS], product[Product.M] - row),
            f.min(pitch, product[Product.N] - column),
        )
        a = product.pointer(Product.A).at(offsets(a_offsets, batch, 1, Product.BATCH_AXES, Axes.A)[0], size)
        b = product.pointer(Product.B).at(offsets(b_offsets, batch, 1, Product.BATCH_AXES, Axes.B)[0], size)
        offsets(row_offsets, row, rows, Product.M_AXES, Axes.A)

        def block(k: Val) -> None:
            depth = f.min(BLOCK_DEPTH, total_depth - k)
            offsets(a_offsets, k, depth, Product.AXES, Axes.A)

            def multiply(done: Int, panels: Int, source: Val, step: Int, panel_step: Int) -> None:
                def tile(r: Val) -> None:
                    target, fresh = sums.at(r * pitch + done, size), f.select(k == 0, 1, 0)
                    for height in range(1, TILE_ROWS + 1):
                        with f.when(f.min(rows - r, TILE_ROWS) == height):
                            tables = row_offsets.at(r), a_offsets, depth
                            f.call(
                                f"pir_tile{height}_{dtype}",
                                None,
                                target,
                                pitch,
                                a,
                                *tables,
                                source,
                                step,
                                panel_step,
                                panels,
                                fresh,
                            )

                f.loop(0, rows, tile, step=TILE_ROWS)

            def packed() -> Int:
                multiply(
                    0,
                    ceil_div(columns, width),
                    b.at(column * total_depth + k * width, size),
                    width,
                    total_depth * width,
                )
                return columns

            def in_place() -> Int:
                step = product[Product.AXES + Axes.B]
                multiply(0, columns // width, b.at(k * step + column, size), step, width)
                return columns - columns % width

            done = f.branch(
                product[Product.PACKED] != 0, packed, lambda: f.branch(_reads_in_place(product), in_place, lambda: 0)
            )
            with f.when(done < columns):
                offsets(b_offsets, k, depth, Product.AXES, Axes.B)
                f.call(
                    f"pir_pack_{dtype}",
                    None,
                    packing,
                    b.at((column + done) * stride, size),
                    b_offsets,
                    depth,
                    stride,
                    columns - done,
                )
                multiply(done, ceil_div(columns - done, width), packing, width, depth * width)

        def dots(out: Val, step: Int, x: Val, ys: Val, table: Val, count: Int) -> None:
            f.call(f"pir_dots_{dtype}", None, out, step, x, ys, table, count, total_depth)

        def by_columns() -> None:
            f.loop(
                0,
                columns,
                lambda n: dots(sums.at(n, size), pitch, b.at((column + n) * stride, size), a, row_offsets, rows),
            )

        def by_rows() -> None:
            f.loop(0, columns, lambda n: b_offsets.__setitem__(n, (column + n) * stride))
            f.loop(
                0, rows, lambda r: dots(sums.at(r * pitch, size), 1, a.at(row_offsets[r], size), b, b_offsets, columns)
            )

        f.branch(
            _is_dots(product),
            lambda: f.branch(columns < rows, by_columns, by_rows),
            lambda: f.loop(0, f.max(total_depth, 1), block, step=BLOCK_DEPTH),  # with no terms, it zeroes the sums
        )
        f.call_address(
            product.pointer(Product.EPILOGUE),
            product.pointer(Product.ARGUMENTS),
            batch,
            row,
            rows,
            column,
            columns,
            sums,
            pitch,
        )

    f.loop(first, end, task)


def _define_product(f: Function, dtype: DType) -> None:
    """Chooses the blocks, and runs them. Gives 0 if there was no memory for their scratch."""
    context, product, threads = f.arguments
    width = panel_width(dtype)
    batches, m, n, k = (product[word] for word in (Product.BATCHES, Product.M, Product.N, Product.K))
    with f.when((batches == 0) | (m == 0) | (n == 0)):
        f.leave(1)
    packs = (product[Product.PACKED] == 0) & (_reads_in_place(product) == 0)
    narrow = BLOCK_PANELS * width
    wide = f.min(PACKING_ROWS // (2 * TILE_ROWS) * narrow, ceil_div(n, narrow * threads) * narrow)
    columns = f.select((m <= 2 * TILE_ROWS) & (packs == 0) & (_is_dots(product) == 0), wide, narrow)
    columns = f.min(columns, ceil_div(n, width) * width)
    column_blocks = ceil_div(n, columns)
    wanted = f.select(threads > 1, ceil_div(4 * threads, batches * column_blocks), 1)
    row_blocks = f.max(
        ceil_div(m, f.select(packs, PACKING_ROWS, BLOCK_ROWS)), f.min(wanted, ceil_div(m, 8 * TILE_ROWS))
    )
    product[Product.ROWS] = rows = ceil_div(m, row_blocks * TILE_ROWS) * TILE_ROWS
    product[Product.COLUMNS], product[Product.COLUMN_BLOCKS] = columns, column_blocks
    product[Product.ROW_BLOCKS] = row_blocks = ceil_div(m, rows)
    # A tile row takes a cycle; streaming B takes about three.
    cycles = batches * (m + 3) * ceil_div(n, width) * (k + 16)
    tasks = batches * row_blocks * column_blocks
    packed_columns = f.select(
        packs, columns, f.select(n % width == 0, 0, width)
    )  # read in place, all but the last panel
    packed_columns = f.select((product[Product.PACKED] != 0) | _is_dots(product), 0, packed_columns)
    product[Product.SUMS_BYTES] = sums = (f.min(rows, m) * columns * dtype.itemsize + ALIGNMENT - 1) & -ALIGNMENT
    packing = (f.min(k, BLOCK_DEPTH) * packed_columns * dtype.itemsize + ALIGNMENT - 1) & -ALIGNMENT
    product[Product.SEAT_BYTES] = own = sums + packing
    with f.when(own > STACK_BYTES):
        scratch = f.call("pir_scratch", PTR, context, own * threads_for(f, context, tasks, cycles))
        with f.when(scratch == 0, rare=True):
            f.leave(0)
        product[Product.SCRATCH] = scratch[Header.DATA]
    f.call("pir_parallel", None, context, f.symbol(f"pir_tasks_{dtype}"), product, tasks, cycles)
    f.leave(1)


def routine(dtype: DType) -> str:
    """The routine's name. It takes the context, a `Product`, and the number of threads."""
    return f"pir_product_{dtype}"


@functools.cache
def text(dtype: DType) -> str:
    unit = Unit()
    _define_offsets(Function(unit, f"pir_offsets_{dtype}", [PTR, I64, I64, PTR, I64]))
    for rows in range(1, TILE_ROWS + 1):
        parameters = [PTR, I64, PTR, PTR, PTR, I64, PTR, I64, I64, I64, I64]
        _define_tile(Function(unit, f"pir_tile{rows}_{dtype}", parameters), dtype, rows)
    _define_pack(Function(unit, f"pir_pack_{dtype}", [PTR, PTR, PTR, I64, I64, I64]), dtype)
    _define_dots(Function(unit, f"pir_dots_{dtype}", [PTR, I64, PTR, PTR, PTR, I64, I64]), dtype)
    _define_tasks(Function(unit, f"pir_tasks_{dtype}", [PTR, I64, I64, I64]), dtype)
    _define_product(Function(unit, routine(dtype), [PTR, PTR, I64], I64), dtype)
    return SHARED + unit.text()
