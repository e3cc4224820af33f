"""Winograd's F(2x2, 3x3): a float32 convolution of 3 x 3 taps and stride 1, with 16 multiplications in place of 36.

A *patch* is 2 x 2 pixels of the result, and reads 4 x 4 pixels of the image. Along one axis, with pixels d and taps g:

    m0 = (d0 - d2) * g0               y0 = m0 + (m1 + m2) / 2
    m1 = (d1 + d2) * (g0 + g1 + g2)   y1 = (m1 - m2) / 2 - m3
    m2 = (d2 - d1) * (g0 - g1 + g2)
    m3 = (d1 - d3) * g2

Along both axes there are 16 such products, and each is a matrix product over the channels. A task takes them four at
a time. It transforms the filters as it reads their usual panels, so no weight is held in a second form.

An infinity among the operands would come out as NaN. So a result that is not finite is summed again, tap by tap.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from ctypes import Structure, c_int64, c_void_p, sizeof

from pir.base.ownership import ALIGNMENT
from pir.dialects.conv import ConvolutionOp
from pir.dialects.sizes import is_, known
from pir.dialects.types import F32, I32, I64
from pir.executor.abi import WORD, Header
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor, channels_last
from pir.executor.compile.cpu.kernels.functions import Real
from pir.executor.compile.cpu.kernels.loops import ceil_div, span, unravel, vector_lanes
from pir.executor.compile.cpu.kernels.moves import copied
from pir.executor.compile.cpu.kernels.nests import Epilogue
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import PTR, SHARED, Function, Int, Unit, Val
from pir.executor.compile.cpu.products import tiles
from pir.executor.compile.cpu.products.choices import filter_panels
from pir.executor.compile.cpu.products.gemm import TILE_ROWS, panel_width
from pir.executor.compile.cpu.products.panels import Scratch
from pir.executor.compile.cpu.products.statements import Axis, outline_epilogue
from pir.executor.compile.cpu.products.tiles import Storage
from pir.executor.compile.cpu.support import pool, team
from pir.executor.compile.cpu.target import compiling_for, target
from pir.executor.targets import CpuTarget

LEAST_SIDE = 10
"""A result that is lower or narrower than this is summed directly, since the filters' transforms would serve few patches.

The batch does not count, so an image gives the same bits in any batch.
"""
LEAST_CHANNELS = 32
"""With fewer channels than this, in the image or in the result, the transforms cost about as much as they save."""
MOST_PATCHES, FEWEST_PATCHES, BLOCK_COLUMNS, BLOCK_DEPTH = 60, 24, 64, 128
"""A task has up to `MOST_PATCHES` patches and `BLOCK_COLUMNS` filters, and transforms `BLOCK_DEPTH` channels at a time."""
SIZE = F32.itemsize
PADDING = 64 // SIZE
"""This keeps the rows of a tile out of each other's sets in the cache."""

_PIXELS = ((0, 2), (1, 2), (2, 1), (1, 3))
"""The two that each of the four products along an axis reads."""
_SHARES = ((1, 0), (0.5, 0.5), (0.5, -0.5), (0, -1))
"""How much of each of the four products is in each of the two results."""
_CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))
"""The results of a patch."""


def suits(e: Emitter, op: ConvolutionOp, image: Tensor, filters: Tensor, shape: Sequence[Int]) -> Int:
    window, counts = op.window(image, filters.shape[2:]), filters.shape[:2]
    if image.dtype != F32 or op.groups != 1 or window.kernel != (3, 3) or {*window.strides, *window.dilations} != {1}:
        return False
    if not all(known(count) and count >= LEAST_CHANNELS for count in counts):
        return False
    return e.f.min(shape[2], shape[3]) >= LEAST_SIDE


class Convolution(Structure):
    """The image's strides count elements, and its channels are adjacent."""

    _fields_ = [
        # What the caller gives
        ("image", c_void_p),
        ("image_sizes", c_int64 * 2),
        ("image_strides", c_int64 * 3),  # of the batch, then of the two sizes
        ("before", c_int64 * 2),  # the padding
        ("panels", c_void_p),  # [panel, tap, channel, filter within the panel]
        ("channels", c_int64),
        ("filters", c_int64),
        ("batch", c_int64),
        ("sizes", c_int64 * 2),  # of the result
        ("epilogue", c_void_p),
        ("arguments", c_void_p),  # the epilogue's
        # What the routine chooses
        ("patches", c_int64),  # this and the next two are those of a block
        ("columns", c_int64),
        ("depth", c_int64),
        ("scratch", c_void_p),
    ]


def convolve(
    e: Emitter, op: ConvolutionOp, image: Tensor, filters: Tensor, shape: Sequence[Int], epilogue: Epilogue
) -> None:
    f, storage = e.f, Storage(F32, filters.dtype, F32)
    before = op.window(image, filters.shape[2:]).before
    with Scratch(e) as scratch:
        if not is_(image.strides[1], 1):
            image = scratch.own(copied(e, image, None, channels_last(4)))
        if filters.layouts and filters.layouts[0] == filter_panels(op, filters.excerpt, taps_first=True):
            panels = e.packed(filters, filters.layouts[0])
        else:
            order = (2, 3, 1, 0)
            taps_first = filters.view(0, [filters.shape[i] for i in order], [filters.strides[i] for i in order])
            panels = scratch.in_panels(taps_first, 0, panel_width(F32))
        images, columns, *pixels = (Axis(size, 0, 0, epilogue.strides(axis)) for axis, size in enumerate(shape))
        c = e.cell("winograd", sizeof(Convolution)).record(Convolution)
        c.epilogue, c.arguments = outline_epilogue(e, epilogue, F32, [images, pixels[0]], [pixels[1]], columns)
        c.image, c.panels, c.channels, c.filters, c.batch = (
            image.data,
            panels.data,
            filters.shape[1],
            shape[1],
            shape[0],
        )
        c.image_strides[0] = image.strides[0]
        for axis in range(2):
            c.image_sizes[axis], c.image_strides[1 + axis] = image.shape[2 + axis], image.strides[2 + axis]
            c.before[axis], c.sizes[axis] = before[axis], shape[2 + axis]
        e.shared.parallel = e.is_due = True
        e.shared.routines[_name(storage)] = text(storage, target())
        e.fail_if(f.call(f"pir_{_name(storage)}", I64, e.context, c.address_of(), e.state.threads) == 0)


def _name(storage: Storage) -> str:
    return f"winograd_{storage.b}"


@functools.cache
def text(storage: Storage, chosen: CpuTarget) -> str:
    unit, name = Unit(), _name(storage)
    with compiling_for(chosen):
        tiles.define_tiles(unit, name, storage._replace(b=F32))
        _define_tasks(Function(unit, f"pir_tasks_{name}", [PTR, I64, I64, I64]), storage)
        _define_routine(Function(unit, f"pir_{name}", [PTR, PTR, I64], I64), name)
    return SHARED + unit.text()


class _Plan:
    """What follows from the record, once the blocks are chosen."""

    def __init__(self, pointer: Val) -> None:
        self.c = c = pointer.record(Convolution)
        self.grid = _grid(pointer)
        self.all_patches = self.grid[0] * self.grid[1] * self.grid[2]
        self.column_blocks = ceil_div(c.filters, c.columns)
        self.tasks = ceil_div(self.all_patches, c.patches) * self.column_blocks
        self.pixel_pitch = 4 * c.depth + PADDING
        sums = 4 * c.patches * c.columns
        counts = sums, sums, c.patches * self.pixel_pitch, 4 * c.depth * panel_width(F32), c.channels
        self.parts = [(count * SIZE + ALIGNMENT - 1) & -ALIGNMENT for count in counts]
        """The bytes of each part of a thread's scratch."""
        self.seat_bytes = sum(self.parts)


def _grid(pointer: Val) -> list[Int]:
    """The numbers of images, and of patches down and across each."""
    c = pointer.record(Convolution)
    return [c.batch, ceil_div(c.sizes[0], 2), ceil_div(c.sizes[1], 2)]


def _define_routine(f: Function, name: str) -> None:
    """Chooses the blocks, and runs them. Gives 0 if there was no memory for their scratch."""
    context, pointer, threads = f.arguments
    c, width, lanes = pointer.record(Convolution), panel_width(F32), vector_lanes()
    images, down, across = _grid(pointer)
    patches = images * down * across
    f.leave_if(patches == 0, 1)
    most_blocks = f.max(patches // FEWEST_PATCHES, 1)
    is_few = most_blocks * ceil_div(c.filters, BLOCK_COLUMNS) < threads
    c.columns = f.min(f.select(is_few, BLOCK_COLUMNS // 2, BLOCK_COLUMNS), ceil_div(c.filters, width) * width)
    wanted = f.min(ceil_div(2 * threads - 1, ceil_div(c.filters, c.columns)), most_blocks)
    c.patches = ceil_div(patches, f.max(ceil_div(patches, MOST_PATCHES), wanted))
    c.depth = ceil_div(c.channels, ceil_div(c.channels, BLOCK_DEPTH) * lanes) * lanes
    plan = _Plan(pointer)
    cycles = f.value(16 * patches * ceil_div(c.filters, width) * (c.channels + 16))
    scratch = pool.scratch(f, context, f.value(plan.seat_bytes * team.threads_for(f, context, plan.tasks, cycles)))
    f.leave_if(scratch == 0, 0, rare=True)
    c.scratch = scratch.record(Header).data
    team.share(f, context, f.symbol(f"pir_tasks_{name}"), pointer, f.value(plan.tasks), cycles)
    f.leave(1)


def _define_tasks(f: Function, storage: Storage) -> None:
    pointer, first, end, seat = f.arguments
    block = _Block(f, storage, _Plan(pointer), seat)
    f.loop(first, end, block.run)


def _pixel_term(number: int, d: Callable[[int], Real]) -> Real:
    """The first factor of one of the four products along an axis."""
    first, second = _PIXELS[number]
    return d(first) + d(second) if number == 1 else d(first) - d(second)


def _filter_term(number: int, g: Callable[[int], Real]) -> Real:
    """The second factor."""
    if number in (0, 3):
        return g(0 if number == 0 else 2)
    return g(0) + g(2) + g(1) if number == 1 else g(0) + g(2) - g(1)


class _Block:
    """Writes a task. Its parts of the scratch are, in order:

    - `results`, [row in the patch, patch, column in the patch, filter], so that each row of pixels is in one piece;
    - `sums`, [patch, one of four products, filter];
    - `pixels`, [patch, one of four products, channel];
    - `taps`, [one of four products, channel, filter within one panel];
    - `zeros`, which stands for each pixel of the padding.
    """

    first: Int
    patches: Int
    column: Int
    columns: Int

    def __init__(self, f: Function, storage: Storage, plan: _Plan, seat: Val) -> None:
        self.f, self.storage, self.plan, self.c = f, storage, plan, plan.c
        self.lanes, self.width, self.pitch = vector_lanes(), panel_width(F32), plan.c.columns
        own = plan.c.scratch.at(seat * plan.seat_bytes, 1)
        starts = (own.at(sum(plan.parts[:number]), 1) for number in range(len(plan.parts)))
        self.results, self.sums, self.pixels, self.taps, self.zeros = starts
        self.sources = f.alloca(16 * MOST_PATCHES * WORD)
        """For each of the 16 pixels and each patch, the elements from the image's start to that pixel."""
        self.pixel_rows, self.terms = f.alloca(MOST_PATCHES * WORD), f.alloca(BLOCK_DEPTH * WORD)
        f.loop(0, self.c.patches, lambda patch: self.pixel_rows.__setitem__(patch, patch * plan.pixel_pitch))
        f.loop(0, self.c.depth, lambda k: self.terms.__setitem__(k, k))
        f.loop(0, self.c.channels, lambda k: self.store(self.zeros, k, self.real(0, self.lanes)), step=self.lanes)

    def real(self, number: float, lanes: int) -> Real:
        return Real(Lanes(self.f, lanes), self.f.constant(number, F32, lanes))

    def load(self, data: Val, index: Int, lanes: int) -> Real:
        return Real(Lanes(self.f, lanes), self.f.load(data.at(index, SIZE), F32, lanes))

    def store(self, data: Val, index: Int, x: Real) -> None:
        self.f.store(data.at(index, SIZE), x.value)

    def run(self, number: Val) -> None:
        f, c, plan = self.f, self.c, self.plan
        self.first, self.column = number // plan.column_blocks * c.patches, number % plan.column_blocks * self.pitch
        self.patches = f.min(c.patches, plan.all_patches - self.first)
        self.columns = f.min(self.pitch, c.filters - self.column)
        self.each_run(self.find_sources)
        for row in range(4):
            self.each_depth(functools.partial(self.add_products, row))
            self.add_to_results(row)
        with f.when(self.has_special_results(), rare=True):
            self.mend()
        self.each_run(self.finish)

    def each_run(self, body: Callable[[Int, Int, Sequence[Int]], None]) -> None:
        """Calls `body(patch, count, place)` for the patches that lie side by side. `place` is the first one's in the grid."""

        def some(patch: Val) -> Int:
            place = unravel(self.first + patch, self.plan.grid)
            count = self.f.min(self.patches - patch, self.plan.grid[2] - place[2])
            body(patch, count, place)
            return patch + count

        self.f.repeat(0, lambda patch: patch < self.patches, some)

    def each_depth(self, body: Callable[[Val, Val], None]) -> None:
        """Calls `body(first, count)` for each block of channels."""
        channels, step = self.c.channels, self.c.depth
        self.f.loop(0, channels, lambda first: body(first, self.f.min(step, channels - first)), step=step)

    def each_vector(self, body: Callable[[Int, Int], None]) -> None:
        """Calls `body(patch, column)` for each vector of the block's filters."""
        f = self.f
        f.loop(0, self.patches, lambda patch: f.loop(0, self.columns, functools.partial(body, patch), step=self.lanes))

    def source_table(self, y: Int, x: Int) -> Val:
        return self.sources.at((4 * y + x) * MOST_PATCHES)

    def sums_of(self, patch: Int, product: Int) -> Val:
        return self.sums.at((4 * patch + product) * self.pitch, SIZE)

    def results_of(self, patch: Int, y: Int, x: Int) -> Val:
        return self.results.at((2 * (y * self.c.patches + patch) + x) * self.pitch, SIZE)

    def panel(self, column: Int, tap: Int, channel: Int) -> Val:
        """Where the block's filters from `column` on have this tap and channel."""
        channels = self.c.channels
        index = (self.column + column) * 9 * channels + (tap * channels + channel) * self.width
        return self.c.panels.at(index, self.storage.b.itemsize)

    def find_sources(self, first: Int, count: Int, place: Sequence[Int]) -> None:
        f, c = self.f, self.c
        to_zeros = (f.coerced(self.zeros, I64) - f.coerced(c.image, I64)) // SIZE
        top, left = 2 * place[1] - c.before[0], 2 * place[2] - c.before[1]
        start, down, across = place[0] * c.image_strides[0], c.image_strides[1], c.image_strides[2]
        height, width = c.image_sizes[0], c.image_sizes[1]

        def pixels(y: Int, patch: Int) -> None:
            for x in range(4):
                column = left + 2 * patch + x
                is_inside = f.is_below(top + y, height) & f.is_below(column, width)
                offset = start + (top + y) * down + column * across
                self.source_table(y, x)[first + patch] = f.select(is_inside, offset, to_zeros)

        f.loop(0, 4, lambda y: f.loop(0, count, functools.partial(pixels, y)))

    def add_products(self, row: int, first: Val, depth: Val) -> None:
        """Adds some channels to the sums of one row of the 4 x 4 products."""
        f, step, image = self.f, self.c.depth, self.c.image.at(first, SIZE)

        def transform_pixels(patch: Int) -> None:
            lines = {(y, x): image.at(self.source_table(y, x)[patch], SIZE) for y in _PIXELS[row] for x in range(4)}
            out = self.pixels.at(patch * self.plan.pixel_pitch, SIZE)

            def some(k: Int, lanes: int) -> None:
                def down(x: int) -> Real:
                    return _pixel_term(row, lambda y: self.load(lines[y, x], k, lanes))

                columns = [down(x) for x in range(4)]
                for product in range(4):
                    self.store(out.at(product * step, SIZE), k, _pixel_term(product, columns.__getitem__))

            span(f, 0, depth, [self.lanes, 1], some)

        def add_panel(column: Int) -> None:
            lines = [self.panel(column, tap, first) for tap in range(9)]

            def transform_taps(index: Int) -> None:
                def down(x: int) -> Real:
                    return _filter_term(row, lambda y: self.tap(lines[3 * y + x], index))

                columns = [down(x) for x in range(3)]
                for product in range(4):
                    self.store(self.taps_of(product), index, _filter_term(product, columns.__getitem__))

            def multiply(product: Int) -> None:
                a, sums = self.pixels.at(product * step, SIZE), self.sums_of(0, product).at(column, SIZE)
                self.multiply(sums, a, self.pixel_rows, self.taps_of(product), depth, first == 0)

            f.loop(0, depth * self.width, transform_taps, step=self.lanes)
            f.loop(0, 4, multiply)

        f.loop(0, self.patches, transform_pixels)
        f.loop(0, self.columns, add_panel, step=self.width)

    def tap(self, line: Val, index: Int) -> Real:
        return Real(Lanes(self.f, self.lanes), self.storage.load(line.at(index, self.storage.b.itemsize), self.lanes))

    def taps_of(self, product: Int) -> Val:
        return self.taps.at(product * self.c.depth * self.width, SIZE)

    def multiply(self, sums: Val, a: Val, row_offsets: Val, panel: Val, depth: Val, is_first: Int) -> None:
        """One panel, for all patches. The tiles are about equally high, since a low one takes nearly as long as a high one."""
        f, pitch = self.f, 4 * self.pitch

        def tile(patch: Val) -> Int:
            left = self.patches - patch
            height = f.select(left % TILE_ROWS == 0, TILE_ROWS, f.min(left, TILE_ROWS - 1))
            of_a = a, row_offsets.at(patch), self.terms, depth
            arguments = sums.at(patch * pitch, SIZE), pitch, *of_a, panel, self.width, 0, 1, f.select(is_first, 1, 0)
            for rows in range(1, TILE_ROWS + 1):
                with f.when(height == rows):
                    f.call(f"pir_tile{rows}_{_name(self.storage)}", None, *arguments)
            return patch + height

        f.repeat(0, lambda patch: patch < self.patches, tile)

    def add_to_results(self, row: int) -> None:
        def some(patch: Int, column: Int) -> None:
            m = [self.load(self.sums_of(patch, product), column, self.lanes) for product in range(4)]
            across = (m[1] + m[2]).times_plus(0.5, m[0]), (m[1] - m[2]).times_plus(0.5, -m[3])
            for y, share in enumerate(_SHARES[row]):
                for x, term in enumerate(across if share else ()):
                    results = self.results_of(patch, y, x)
                    total = self.real(0, self.lanes) if row == y else self.load(results, column, self.lanes)
                    self.store(results, column, term.times_plus(share, total))

        self.each_vector(some)

    def has_special_results(self) -> Val:
        """Whether any is an infinity or NaN. As integers, those have the largest magnitudes."""
        f, s = self.f, Lanes(self.f, self.lanes)

        def patch(number: Int, most: Val) -> Val:
            def some(column: Int, most: Val) -> Val:
                for y, x in _CORNERS:
                    most = s.op("max", most, abs(self.load(self.results_of(number, y, x), column, self.lanes)).bits())
                return most

            return f.loop(0, self.columns, some, most, self.lanes)

        most = Lanes(f).across("max", f.loop(0, self.patches, patch, s.constant(0, I32)))
        return most >= self.real(math.inf, 1).bits()

    def mend(self) -> None:
        """Finite results stay, so that none depends on which others share its block."""
        f = self.f

        def add_tap(column: Int, tap: Int, first: Val, depth: Val) -> None:
            line, image = self.panel(column, tap, first), self.c.image.at(first, SIZE)
            f.loop(0, depth * self.width, lambda i: self.store(self.taps, i, self.tap(line, i)), step=self.lanes)

            def add(corner: Int) -> None:
                sources = self.source_table(corner // 2 + tap // 3, corner % 2 + tap % 3)
                sums = self.sums_of(0, corner).at(column, SIZE)
                self.multiply(sums, image, sources, self.taps, depth, tap + first == 0)

            f.loop(0, 4, add)

        def add_panel(column: Int) -> None:
            f.loop(0, 9, lambda tap: self.each_depth(functools.partial(add_tap, column, tap)))

        def replace(patch: Int, column: Int) -> None:
            for corner, (y, x) in enumerate(_CORNERS):
                results = self.results_of(patch, y, x)
                old, direct = (self.load(data, column, self.lanes) for data in (results, self.sums_of(patch, corner)))
                self.store(results, column, direct.unless(abs(old) < math.inf, old))

        f.loop(0, self.columns, add_panel, step=self.width)
        self.each_vector(replace)

    def finish(self, first: Int, count: Int, place: Sequence[Int]) -> None:
        """To the epilogue, each row of each image is a batch. Half of a last patch may lie outside the result."""
        f, c = self.f, self.c
        height, top, left = c.sizes[0], 2 * place[1], 2 * place[2]
        pixels = f.min(2 * count, c.sizes[1] - left)

        def line(y: Int) -> None:
            where = place[0] * height + top + y, left, pixels, self.column, self.columns
            f.call_address(c.epilogue, None, c.arguments, *where, self.results_of(first, y, 0), self.pitch)

        f.loop(0, f.min(2, height - top), line)
