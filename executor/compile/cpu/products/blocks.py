"""Products with a weight in blocks: codes of a few bits, with a scale and a zero point for each block of a column.

A 32-bit lane of a panel holds consecutive codes of one column, so no sum crosses lanes. A shift and a mask leave one
*plane* of them, a code in each byte, which meets four rounded activations in one instruction.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from ctypes import Structure, c_void_p
from typing import NamedTuple

import numpy as np

from pir.dialects.quantised import I8, LEAST_TOP, U8, BlockMatMulOp
from pir.dialects.shape import broadcast_strides
from pir.dialects.sizes import Spec, is_, known
from pir.dialects.types import F32, I32, I64, DType, tensor_type
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.kernels.loops import Stream, ceil_div, each_index
from pir.executor.compile.cpu.kernels.nests import Epilogue
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import PTR, Fields, Function, Int, Unit, Val
from pir.executor.compile.cpu.products import gemm, tiles
from pir.executor.compile.cpu.products.byte_dots import Step, Tile, add_dots
from pir.executor.compile.cpu.products.gemm import BLOCK_DEPTH, FEW_ROWS, TILE_ROWS, Product, Task, panel_width
from pir.executor.compile.cpu.products.panels import Scratch, Stored, panels_for
from pir.executor.compile.cpu.products.statements import Axis, product_cell, run_product
from pir.weights.panels import Panels

FACTS = 8
"""A rounded block of activations is followed by this many bytes: its scale, and what the zero point needs of its sum."""


def has_kernel(op: BlockMatMulOp) -> bool:
    """Each block must start at a lane."""
    _, blocks, nbytes = tensor_type(op.operands[1]).shape
    return nbytes is not None and (nbytes % 4 == 0 or blocks == 1)


class Tables(Structure):
    """`Product.of_b` for a weight in blocks. Like its codes, both are in panels."""

    _fields_ = [("scales", c_void_p), ("zeros", c_void_p)]


class Blocks(NamedTuple):
    """Implements `gemm.Factors`. The product's K counts blocks."""

    bits: int
    signed: bool
    words: int
    """How many lanes a block of one column fills."""
    rounded: bool
    scales: DType
    zeros: DType | int
    """A number where all are the same."""

    @property
    def name(self) -> str:
        return "_".join(["blocks", *map(str, self)]).replace("-", "minus")

    @property
    def sums(self) -> DType:
        return F32

    @property
    def units(self) -> tuple[int, int]:
        return 1 if self.rounded else 4, 4

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def terms(self) -> int:
        return self.words * self.per_word

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    def packs(self, product: Fields) -> Int:
        return not self.rounded and product.m > FEW_ROWS

    def is_thin(self, product: Fields) -> Int:
        return False

    def packed_terms(self, f: Function, product: Fields) -> Int:
        return f.select(self.packs(product), BLOCK_DEPTH * product.columns, 0)

    def cycles(self, product: Fields) -> Int:
        return product.k * (self.terms // (3 if self.rounded else 1) + 2) + 16

    def define(self, unit: Unit) -> None:
        if not self.rounded:
            tiles.define_tiles(unit, f"{self.name}_decoded", tiles.storage_of(F32, F32))
        for rows in range(1, TILE_ROWS + 1):
            parameters = [PTR, PTR, I64, PTR, PTR, I64, I64]
            _define_tile(Function(unit, f"pir_tile{rows}_{self.name}", parameters), self, rows)

    def sum_block(self, f: Function, task: Task) -> None:
        width = panel_width(F32)
        first, panels = task.column // width, ceil_div(task.columns, width)

        def tile(row: Val, height: int) -> None:
            sums, offsets = task.sums.at(row * task.pitch, 4), task.row_offsets.at(row)
            product = task.product.address_of()
            f.call(f"pir_tile{height}_{self.name}", None, product, sums, task.pitch, task.a, offsets, first, panels)

        f.branch(
            self.packs(task.product),
            lambda: _by_float_tiles(f, self, task, first, panels),
            lambda: gemm.each_tile(f, task.rows, tile),
        )


class _Weight:
    """Reads the panels of a product. A *cell* is one block of one panel, and `half` picks one of its two vectors."""

    def __init__(self, f: Function, blocks: Blocks, product: Fields) -> None:
        self.f, self.blocks, self.width = f, blocks, panel_width(F32)
        self.lanes, self.count = self.width // 2, product.k
        self.s = Lanes(f, self.lanes)
        self.codes, tables = product.b, product.of_b.record(Tables)
        self.scales, self.zeros = tables.scales, tables.zeros

    def word(self, cell: Int, word: Int, half: int) -> Val:
        """Signed codes come out 128 higher, as their zero points do."""
        start = self.codes.at(cell * self.blocks.words * self.width, 4)
        x = self.f.load(start.at(word * self.width, 4).at(half * self.lanes, 4), I32, self.lanes)
        return self.s.op("xor", x, self.s.constant(-0x7F7F7F80, I32)) if self.blocks.signed else x

    def plane(self, cell: Int, word: Int, half: int, plane: int) -> Val:
        x, bits = self.word(cell, word, half), self.blocks.bits
        return x if bits == 8 else (x >> plane * bits).masked(self.blocks.top * 0x01010101)

    def centred(self, x: Val, term: int, zero: Val) -> Val:
        return self.s.op("sub", self.s.cast((x >> term * self.blocks.bits).masked(self.blocks.top), F32), zero)

    def scale(self, cell: Int, half: int) -> Val:
        return self._number(self.scales, self.blocks.scales, cell, half)

    def zero(self, cell: Int, half: int) -> Val:
        zeros, shift = self.blocks.zeros, 128 * self.blocks.signed
        if isinstance(zeros, int):
            return self.s.constant(zeros + shift, F32)
        zero = self._number(self.zeros, zeros, cell, half)
        return self.s.op("add", zero, self.s.constant(shift, F32)) if shift else zero

    def _number(self, table: Val, dtype: DType, cell: Int, half: int) -> Val:
        place = table.at(cell * self.width, dtype.itemsize).at(half * self.lanes, dtype.itemsize)
        return self.s.cast(self.f.load(place, dtype, self.lanes), F32)

    def fetch_codes(self, cell: Int, word: Int, count: int) -> None:
        start = self.codes.at((cell * self.blocks.words + word) * self.width, 4)
        self.f.prefetch(start.at(tiles.AHEAD, 1), 4 * count * self.width)

    def fetch_scales(self, cell: Int) -> None:
        size = self.blocks.scales.itemsize
        self.f.prefetch(self.scales.at(cell * self.width, size).at(tiles.AHEAD // 4, 1), size * self.width)


def _define_tile(f: Function, blocks: Blocks, rows: int) -> None:
    """Fills `rows` rows of sums for some panels. Those of one block are in registers, and are then scaled and added."""
    product, sums, pitch, a, row_offsets, first, panels = f.arguments
    w = _Weight(f, blocks, product.record(Product))
    s, lanes, planes, streams = w.s, w.lanes, 8 // blocks.bits, rows <= 2
    starts = [a.at(row_offsets[row], blocks.units[0]) for row in range(rows)]
    run = math.gcd(blocks.words, 8 // planes) if blocks.rounded else 1

    def tile(panel: Val, count: int) -> None:
        vectors = [(p, half) for p in range(count) for half in range(2)]
        places = [
            [sums.at(row * pitch + panel * w.width, 4).at(p * w.width + half * lanes, 4) for p, half in vectors]
            for row in range(rows)
        ]
        for place in (place for row in places for place in row):
            f.store(place, s.constant(0, F32))

        def one_block(block: Val) -> None:
            cells = [((first + panel + p) * w.count + block, half) for p, half in vectors]
            lines = [x.at(block * (blocks.terms + FACTS if blocks.rounded else 4 * blocks.terms), 1) for x in starts]

            def of_row(row: int, word: Int, extra: int, dtype: DType) -> Val:
                return f.splat(f.load(lines[row].at(word, 4).at(extra, 4), dtype), lanes)

            def in_bytes(word: Int, totals: Tile) -> Tile:
                def step(i: int, plane: int) -> Step:
                    return Step(
                        lambda: [w.plane(cell, word + i, half, plane) for cell, half in cells],
                        lambda row: of_row(row, word * planes, i * planes + plane, I32),
                    )

                steps = [step(i, plane) for i in range(run) for plane in range(planes)]
                return add_dots(f, totals, steps, True, blocks.top)

            def in_floats(word: Int, totals: Tile) -> Tile:
                words = [(w.word(cell, word, half), zero) for (cell, half), zero in zip(cells, zeros, strict=True)]

                def step(term: int) -> Step:
                    return Step(
                        lambda: [w.centred(x, term, zero) for x, zero in words],
                        lambda row: of_row(row, word * blocks.per_word, term, F32),
                    )

                for term in range(blocks.per_word):
                    totals = tiles.add_products(totals, step(term))
                return totals

            def some_words(word: Int, totals: Tile) -> Tile:
                if streams:
                    w.fetch_codes(cells[0][0], word, run)
                return (in_bytes if blocks.rounded else in_floats)(word, totals)

            if streams:
                w.fetch_scales(cells[0][0])
            facts, alike = blocks.terms // 4, isinstance(blocks.zeros, int)
            zeros = [] if blocks.rounded else [w.zero(*cell) for cell in cells]
            nothing = s.constant(0, I32 if blocks.rounded else F32)
            origins = [of_row(row, facts, 1, I32) if blocks.rounded and alike else nothing for row in range(rows)]
            totals: Tile = [[x] * len(cells) for x in origins]
            totals = f.loop(0, blocks.words, some_words, totals, run)
            for index, cell in enumerate(cells):
                scale, zero = w.scale(*cell), w.zero(*cell)
                for row in range(rows):
                    x, factor, place = s.cast(totals[row][index], F32), scale, places[row][index]
                    if blocks.rounded:
                        x = x if alike else f.intrinsic("fmuladd", zero, of_row(row, facts, 1, F32), x)
                        factor = s.op("mul", scale, of_row(row, facts, 0, F32))
                    f.store(place, f.intrinsic("fmuladd", x, factor, f.load(place, F32, lanes)))

        f.loop(0, w.count, one_block)

    # With few rows memory sets the pace, and it is quickest for one stream. Floats need two vectors more to hide latency.
    gemm.each_panel_group(f, panels, rows + (not blocks.rounded), tile, most=1 if streams else 2)


def _by_float_tiles(f: Function, blocks: Blocks, task: Task, first: Val, panels: Int) -> None:
    """For many rows of floats, each part of the weight is decoded once, into scratch."""
    w, per_word = _Weight(f, blocks, task.product), blocks.per_word
    total, step = w.count * blocks.words, BLOCK_DEPTH // per_word

    def some_words(start: Int) -> None:
        count = f.min(step, total - start)
        depth = count * per_word

        def decode(panel: Int, i: Int) -> None:
            cell = (first + panel) * w.count + (start + i) // blocks.words
            target = task.packing.at((panel * depth + i * per_word) * w.width, 4)
            for half in range(2):
                x, zero, scale = w.word(cell, (start + i) % blocks.words, half), w.zero(cell, half), w.scale(cell, half)
                for term in range(per_word):
                    place = target.at(term * w.width + half * w.lanes, 4)
                    f.store(place, w.s.op("mul", w.centred(x, term, zero), scale))

        f.loop(0, panels, lambda panel: f.loop(0, count, lambda i: decode(panel, i)))
        f.loop(0, depth, lambda k: task.tables[0].__setitem__(k, start * per_word + k))
        tiles.multiply(
            f,
            f"{blocks.name}_decoded",
            task,
            0,
            depth,
            tiles.Strip(task.packing, panels, w.width, depth * w.width),
            start == 0,
        )

    f.loop(0, f.max(total, 1), some_words, step=step)


def _round(e: Emitter, blocks: Blocks, x: Tensor, out: Tensor) -> None:
    """Writes each block of `x` as bytes, in the order in which the planes meet them, and then its `FACTS`."""
    lanes, planes = math.gcd(blocks.terms, 16), 8 // blocks.bits
    words = range(0, lanes, blocks.per_word)
    order = ", ".join(f"i32 {w + byte * planes + p}" for w in words for p in range(planes) for byte in range(4))

    def kernel(f: Function, arguments: tuple[Stream, Val, Sequence[Val]], first: Val, end: Val) -> None:
        source, out, sizes = arguments
        s, one = Lanes(f, lanes), Lanes(f)

        def over_block(body: Callable[[Int, Val], Val]) -> Val:
            state = s.constant(0, I32)
            if blocks.terms > 8 * lanes:
                return f.loop(0, blocks.terms, body, state, lanes)
            for i in range(0, blocks.terms, lanes):
                state = body(i, state)
            return state

        def one_block(index: list[Int], flat: Int) -> None:
            line, target = source.moved(index), out.at(flat * (blocks.terms + FACTS), 1)

            def higher(i: Int, top: Val) -> Val:  # as integers, magnitudes keep their order, and a NaN is the highest
                return f.intrinsic("smax", top, f.convert("bitcast", line.load(i, lanes), I32).masked(0x7FFFFFFF))

            def rounded(i: Int, total: Val) -> Val:
                whole = s.cast(s.op("round", s.op("mul", line.load(i, lanes), factor)), I32)
                narrow = s.cast(whole, I8)
                picked = f"shufflevector {narrow}, {narrow.type} poison, <{lanes} x i32> <{order}>"
                f.store(target.at(i, 1), f.emit(picked, I8, lanes))
                return total + whole

            top, most = f.convert("bitcast", one.across("max", over_block(higher)), F32), one.constant(127, F32)
            factor = f.select(
                one.op("gt", top, one.constant(LEAST_TOP, F32)), one.op("div", most, top), one.constant(0, F32)
            )
            total = -one.across("add", over_block(rounded))
            f.store(target.at(blocks.terms, 1), one.op("div", top, most))
            shift = (
                total * (blocks.zeros + 128 * blocks.signed) if isinstance(blocks.zeros, int) else one.cast(total, F32)
            )
            f.store(target.at(blocks.terms + 4, 1), shift if isinstance(shift, Val) else f.constant(0, I32))

        each_index(f, first, end, sizes, one_block)

    sizes = [e.f.value(size) for size in out.shape[:-1]]
    source = Stream(x.data, F32, (*x.strides[:-1], blocks.terms, 1)).general(len(sizes))
    count = e.product(out.shape[:-1])
    e.launch(("round", blocks), (source, out.data, sizes), kernel, count, count * (blocks.terms // 2 + 8))


def _common_zero(zero: np.ndarray | None) -> int | None:
    """The zero point of every block, if they are known to have the same."""
    if zero is None or not zero.size or not (zero == zero.flat[0]).all() or zero.flat[0] not in range(-128, 256):
        return None
    return int(zero.flat[0])


def layouts(op: BlockMatMulOp, weights: Sequence[Stored | None]) -> dict[int, list[Panels]]:
    """Panels of the codes, the scales and the zero points. Their columns are on the first axis."""
    _, codes, scales, zeros = weights
    excerpts = {number: x.excerpt for number, x in ((1, codes), (2, scales)) if x}
    shape = tensor_type(op.operands[2]).shape
    if zeros and all(map(known, shape)) and _common_zero(zeros.elements()) is None:
        excerpts[3] = zeros.excerpt.broadcast(shape)
    chosen = {}
    for number, x in excerpts.items():
        by_columns, itemsize = (
            x.transposed((*range(1, len(x.shape)), 0)),
            tensor_type(op.operands[number]).dtype.itemsize,
        )
        if panels := panels_for(by_columns, itemsize, 0, panel_width(F32), 4 if number == 1 else 1):
            chosen[number] = [panels]
    return chosen


def _in_panels(scratch: Scratch, x: Tensor, group: int = 1) -> Tensor:
    if x.layouts:
        return scratch.e.packed(x, x.layouts[0])
    return scratch.in_panels(x.transposed((*range(1, len(x.shape)), 0)), 0, panel_width(F32), group)


def block_matmul(
    e: Emitter,
    op: BlockMatMulOp,
    operands: Sequence[Tensor],
    zero: np.ndarray[tuple[int, ...], DType] | None,
    shape: Sequence[Int],
    epilogue: Epilogue,
) -> None:
    """`zero` has the zero points, if they are known."""
    (x, codes, scales, zeros), common = operands, _common_zero(zero)
    kind = zeros.dtype if common is None else common
    nbytes = codes.shape[2]
    assert known(nbytes)
    blocks = Blocks(op.bits, codes.dtype == I8, (nbytes + 3) // 4, op.rounded, scales.dtype, kind)
    *lead, depth = x.shape
    count = codes.shape[1]
    with Scratch(e) as scratch:
        if not (is_(x.strides[-1], 1) and is_(depth - count * blocks.terms, 0)):
            x = scratch.padded(x, [*lead, count * blocks.terms])
        if op.rounded:
            _round(e, blocks, x, x := scratch.own(e.allocate(Spec((*lead, count, blocks.terms + FACTS), U8), None)))
        if not zeros.layouts:
            zeros = zeros.view(0, scales.shape, broadcast_strides(e, zeros.shape, zeros.strides, scales.shape))
        scale_table = _in_panels(scratch, scales).data
        zero_table = _in_panels(scratch, zeros).data if common is None else scale_table
        rows = [Axis(size, x.strides[i], 0, epilogue.strides(i)) for i, size in enumerate(lead)]
        b = _in_panels(scratch, codes, 4)
        columns = Axis(shape[-1], 0, 0, epilogue.strides(-1))
        product = product_cell(e)
        tables = product.of_b.record(Tables)
        product.a, product.b, tables.scales, tables.zeros = x.data, b.data, scale_table, zero_table
        run_product(e, blocks, product, [], rows, [Axis(count, 0, 0, ())], columns, epilogue)
