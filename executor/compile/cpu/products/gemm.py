"""The one routine behind all matrix products and convolutions. It is compiled once for each kind of `Factors`.

    out[batch, m, n] = sum over k of A[batch, m, k] * B[batch, k, n]

Each of batch, m and k may stand for several axes with strides of their own, so a convolution is such a product on
overlapping views of its input, with no column buffer. A is read where it lies, through tables of offsets. This part
cuts the result into blocks and shares them among threads. The factors sum one block into scratch, and an epilogue of
the caller's finishes and stores it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from ctypes import Structure, c_int64, c_void_p, sizeof
from typing import NamedTuple, Protocol

from pir.base.ownership import ALIGNMENT
from pir.dialects.types import I64, DType
from pir.executor.abi import WORD, Header
from pir.executor.compile.cpu.kernels.loops import ceil_div
from pir.executor.compile.cpu.llvm.code import PTR, SHARED, Fields, Function, Int, Unit, Val
from pir.executor.compile.cpu.support import pool, team
from pir.executor.compile.cpu.target import compiling_for, target
from pir.executor.targets import CpuTarget

MOST_AXES = 8
TILE_ROWS = 6
FEW_ROWS = 2 * TILE_ROWS
"""With more rows than this, it pays to copy B into the form that is quickest to read."""
BLOCK_ROWS, BLOCK_DEPTH, BLOCK_PANELS = 96, 256, 4
"""A task's block has up to `BLOCK_ROWS` rows of `BLOCK_PANELS` panels. Its tiles sum `BLOCK_DEPTH` terms at a time."""
PACKING_ROWS = 192
"""Where B is packed on the way, taller blocks spread that cost."""
SLIM_BYTES = 256
"""The most that one term of a block's packed panels should take."""
STACK_BYTES = 8 << 10
"""Scratch of up to this size is on the thread's stack. More comes from the pool."""


class AxisRow(Structure):
    """The size of an axis, and its stride in each factor."""

    _fields_ = [("size", c_int64), ("a", c_int64), ("b", c_int64)]


class Axes(Structure):
    """What one of batch, m and k stands for. It takes room only for the rows that it has."""

    _fields_ = [("rank", c_int64), ("rows", AxisRow * MOST_AXES)]


class Product(Structure):
    """Its words are kept close together, since a worker thread has to fetch each cache line from the caller's core."""

    _fields_ = [
        # What the caller gives
        ("a", c_void_p),
        ("b", c_void_p),
        ("of_b", c_int64 * 2),  # a record that the kind of `Factors` declares
        ("batches", c_int64),
        ("m", c_int64),
        ("n", c_int64),
        ("k", c_int64),
        ("epilogue", c_void_p),
        ("arguments", c_void_p),  # the epilogue's
        ("m_axes", c_void_p),
        ("batch_axes", c_void_p),
        # What the routine chooses
        ("rows", c_int64),  # this and the next are those of a block
        ("columns", c_int64),
        ("row_blocks", c_int64),
        ("column_blocks", c_int64),
        ("scratch", c_void_p),
        ("seat_bytes", c_int64),  # each thread's part of the scratch
        ("sums_bytes", c_int64),  # and where the sums end in it
        # The caller gives these too, and puts the other two `Axes` right after the last row of these.
        ("k_axes", Axes),
        ("room", Axes * 2),
    ]


def rank(axes: Val) -> Val:
    return axes.record(Axes).rank


def axis(axes: Val, number: Int = 0) -> Fields:
    return _row(axes, number).record(AxisRow)


def _row(axes: Val, number: Int) -> Val:
    return axes.record(Axes).rows.at(number * (sizeof(AxisRow) // WORD))


def write_axes(axes: Val, rows: Sequence[tuple[Int, Int, Int]]) -> Val:
    """Each row has the fields of an `AxisRow`. Gives the address after the last."""
    axes.record(Axes).rank = len(rows)
    for number, (size, a, b) in enumerate(rows):
        row = axis(axes, number)
        row.size, row.a, row.b = size, a, b
    return _row(axes, len(rows))


IN_A, IN_B = AxisRow.a.offset // WORD, AxisRow.b.offset // WORD
"""Tell `offsets` which strides to use."""


class Task(NamedTuple):
    """One block of the result. `a` and `b` are at its batch, and the scratch is this thread's own."""

    product: Fields
    a: Val
    b: Val
    row_offsets: Val
    rows: Val
    column: Val
    columns: Val
    sums: Val
    size: int
    """Of one sum."""
    pitch: Val
    packing: Val
    tables: tuple[Val, Val]
    """Each has room for `BLOCK_DEPTH` offsets, or as many as a block has columns."""


class Factors(Hashable, Protocol):
    """How A and B are stored, and so how they are multiplied. Equal ones share a routine."""

    @property
    def name(self) -> str: ...

    @property
    def sums(self) -> DType: ...

    @property
    def units(self) -> tuple[int, int]:
        """How many bytes a stride of 1 is in A, and in B."""

    def define(self, unit: Unit) -> None:
        """Writes the functions that `sum_block` calls."""

    def sum_block(self, f: Function, task: Task) -> None: ...

    def packs(self, product: Fields) -> Int:
        """Whether `sum_block` copies all its columns of B."""

    def is_thin(self, product: Fields) -> Int:
        """Whether `sum_block` needs narrow blocks, even for few rows."""

    def packed_terms(self, f: Function, product: Fields) -> Int:
        """How many elements of `packing` a task uses, once its columns are chosen."""

    def cycles(self, product: Fields) -> Int:
        """About how long one row of one panel takes."""


def panel_width(dtype: DType) -> int:
    """The columns of B in one panel: two vectors of sums."""
    return 2 * target().vector_bytes // dtype.itemsize


def offsets(f: Function, factors: Factors, table: Val, start: Int, count: Int, axes: Val, side: int) -> Val:
    f.call(f"pir_offsets_{factors.name}", None, table, start, count, axes, side)
    return table


def each_tile(f: Function, rows: Val, body: Callable[[Val, int], object]) -> None:
    """Calls `body(first, height)` for each tile of a block's rows."""

    def tile(first: Val) -> None:
        for height in range(1, TILE_ROWS + 1):
            with f.when(f.min(rows - first, TILE_ROWS) == height):
                body(first, height)

    f.loop(0, rows, tile, step=TILE_ROWS)


def each_panel_group(f: Function, panels: Val, rows: int, body: Callable[[Val, int], None], most: int = 4) -> None:
    """Calls `body(first, count)` on as many panels at a time as the registers have room for, with `rows` rows of sums."""

    def some(count: int, first: Val) -> None:
        body(first, count)

    done: Int = 0
    for count in (4, 2, 1):
        if count == 1 or (count <= most and 2 * count * rows <= target().vector_registers * 3 // 4):
            end = panels - (panels - done) % count
            f.loop(done, end, functools.partial(some, count), step=count)
            done = end


def _define_offsets(f: Function) -> None:
    """Fills a table with the offsets of `count` positions from `first` on, in row-major order of some axes."""
    table, first, count, axes, side = f.arguments
    last = rank(axes) - 1
    length, step = axis(axes, last).size, _row(axes, last)[side]

    def peel(i: Val, state: tuple[Val, Int]) -> tuple[Val, Int]:
        (rest, offset), size = state, axis(axes, last - i).size
        return rest // size, offset + rest % size * _row(axes, last - i)[side]

    def run(done: Val) -> Val:
        position: tuple[Val, Int] = first + done, 0
        rest, offset = f.loop(0, last, peel, position)
        start = f.branch(last > 0, lambda: (first + done) % length, lambda: first + done)
        end, stride = f.min(count, done + length - start), f.splat(f.value(4 * step), 4)

        def four(i: Val, offsets: Val) -> Val:  # the tables have room for the up to three that are too many
            f.store(table.at(i), offsets)
            return offsets + stride

        f.loop(done, end, four, f.pack([offset + rest * _row(axes, 0)[side] + i * step for i in range(4)]), 4)
        return end

    f.repeat(0, lambda done: done < count, run)


def _define_tasks(f: Function, factors: Factors) -> None:
    pointer, first, end, seat = f.arguments
    product = pointer.record(Product)
    own, pitch = product.seat_bytes, product.columns
    sums = f.select(own <= STACK_BYTES, f.alloca(STACK_BYTES), product.scratch.at(seat * own, 1))
    packing = sums.at(product.sums_bytes, 1)
    row_offsets, table, other = (f.alloca((n + 3) * WORD) for n in (PACKING_ROWS, BLOCK_DEPTH, BLOCK_DEPTH))

    def task(number: Val) -> None:
        rest, column = number // product.column_blocks, number % product.column_blocks * pitch
        batch, row = rest // product.row_blocks, rest % product.row_blocks * product.rows
        rows = f.min(product.rows, product.m - row)
        columns = f.min(pitch, product.n - column)
        a = product.a.at(offsets(f, factors, table, batch, 1, product.batch_axes, IN_A)[0], factors.units[0])
        b = product.b.at(offsets(f, factors, table, batch, 1, product.batch_axes, IN_B)[0], factors.units[1])
        offsets(f, factors, row_offsets, row, rows, product.m_axes, IN_A)
        factors.sum_block(
            f,
            Task(
                product,
                a,
                b,
                row_offsets,
                rows,
                column,
                columns,
                sums,
                factors.sums.itemsize,
                pitch,
                packing,
                (table, other),
            ),
        )
        epilogue, arguments = product.epilogue, product.arguments
        f.call_address(epilogue, None, arguments, batch, row, rows, column, columns, sums, pitch)

    f.loop(first, end, task)


def _define_product(f: Function, factors: Factors) -> None:
    """Chooses the blocks, and runs them. Gives 0 if there was no memory for their scratch."""
    context, pointer, threads = f.arguments
    product = pointer.record(Product)
    width, size = panel_width(factors.sums), factors.sums.itemsize
    batches, m, n = product.batches, product.m, product.n
    with f.when((batches == 0) | (m == 0) | (n == 0)):
        f.leave(1)
    packs, narrow, panels = f.value(factors.packs(product)), BLOCK_PANELS * width, ceil_div(n, width)
    # Few rows take few and wide blocks, as many for each thread.
    count = ceil_div(n, PACKING_ROWS // FEW_ROWS * narrow * threads) * threads
    wide = f.max(narrow, ceil_div(panels, count) * width)
    columns = f.select((m <= FEW_ROWS) & ((packs | f.value(factors.is_thin(product))) == 0), wide, narrow)
    # Panels that need no packing are reread for each tile of rows, so fewer of them are taken through more rows.
    slim = (m > FEW_ROWS) & (packs == 0) & (narrow * size > SLIM_BYTES)
    columns = f.min(f.select(slim, narrow // 2, columns), panels * width)
    column_blocks = ceil_div(n, columns)
    wanted = f.select(threads > 1, ceil_div(4 * threads, batches * column_blocks), 1)
    row_blocks = f.max(
        ceil_div(m, f.select(packs, PACKING_ROWS, f.select(slim, 2 * BLOCK_ROWS, BLOCK_ROWS))),
        f.min(wanted, ceil_div(m, 8 * TILE_ROWS)),
    )
    product.rows = rows = ceil_div(m, row_blocks * TILE_ROWS) * TILE_ROWS
    product.columns, product.column_blocks = columns, column_blocks
    product.row_blocks = row_blocks = ceil_div(m, rows)
    cycles = batches * (m + 3) * panels * factors.cycles(product)  # streaming B takes as long as three rows
    tasks = batches * row_blocks * column_blocks
    product.sums_bytes = sums = (f.min(rows, m) * columns * size + ALIGNMENT - 1) & -ALIGNMENT
    product.seat_bytes = own = sums + ((factors.packed_terms(f, product) * size + ALIGNMENT - 1) & -ALIGNMENT)
    with f.when(own > STACK_BYTES):
        scratch = pool.scratch(f, context, own * team.threads_for(f, context, tasks, cycles))
        with f.when(scratch == 0, rare=True):
            f.leave(0)
        product.scratch = scratch.record(Header).data
    team.share(f, context, f.symbol(f"pir_tasks_{factors.name}"), pointer, tasks, cycles)
    f.leave(1)


def routine(factors: Factors) -> str:
    """The routine's name. It takes the context, a `Product`, and the number of threads."""
    return f"pir_product_{factors.name}"


@functools.cache
def text(factors: Factors, chosen: CpuTarget) -> str:
    unit = Unit()
    with compiling_for(chosen):
        _define_offsets(Function(unit, f"pir_offsets_{factors.name}", [PTR, I64, I64, PTR, I64]))
        factors.define(unit)
        _define_tasks(Function(unit, f"pir_tasks_{factors.name}", [PTR, I64, I64, I64]), factors)
        _define_product(Function(unit, routine(factors), [PTR, PTR, I64], I64), factors)
    return SHARED + unit.text()
