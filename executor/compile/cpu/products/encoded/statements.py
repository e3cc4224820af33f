"""`pir.encoded_matmul`, stated as a product for `gemm`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pir.dialects.encoded import EncodedMatMulOp
from pir.dialects.sizes import is_
from pir.dialects.types import F32
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.kernels.nests import Epilogue
from pir.executor.compile.cpu.llvm.code import Int, Val
from pir.executor.compile.cpu.products.encoded.rounding import round_rows
from pir.executor.compile.cpu.products.encoded.rows import interleaved
from pir.executor.compile.cpu.products.encoded.tiles import Encoded
from pir.executor.compile.cpu.products.gemm import panel_width
from pir.executor.compile.cpu.products.panels import Scratch, Stored
from pir.executor.compile.cpu.products.statements import Axis, product_cell, run_product
from pir.weights.interleaved import Interleaved


def layouts(op: EncodedMatMulOp, weights: Sequence[Stored | None]) -> dict[int, list[Interleaved]]:
    weight = weights[1]
    return {1: [Interleaved(weight.excerpt, op.encoding, panel_width(F32))]} if weight else {}


def cells_of(scratch: Scratch, op: EncodedMatMulOp, weight: Tensor, matrix: Int) -> Val:
    """`matrix` picks one from a stack. A weight that is not packed is copied into cells for the length of the product."""
    if weight.layouts:
        packed = scratch.e.packed(weight, Interleaved(weight.excerpt, op.encoding, panel_width(F32)))
        return packed.data.at(matrix * packed.strides[0], 1)
    chosen = weight.view(matrix * weight.strides[0], weight.shape[-2:], weight.strides[-2:])
    return interleaved(scratch, op.row, chosen).data


def in_whole_cells(scratch: Scratch, factors: Encoded, x: Tensor, count: Int) -> Tensor:
    """`x` with adjacent terms, and with zeros up to the end of `count` cells."""
    (*lead, depth), terms = x.shape, count * factors.cells.terms
    return x if is_(x.strides[-1], 1) and is_(depth - terms, 0) else scratch.padded(x, [*lead, terms])


def rounded(e: Emitter, factors: Encoded, x: Tensor, count: Int) -> Tensor:
    """A new tensor, in the form that the tiles for its number of rows read."""
    few, many = (factors.method(unpacked).form for unpacked in (False, True))
    spans, is_many = count * (factors.cells.terms // few.span), math.prod(x.shape[:-1]) > factors.direct_rows
    with Scratch(e) as scratch:
        return round_rows(e, in_whole_cells(scratch, factors, x, count), spans, few, many, is_many)


def multiply(
    e: Emitter, factors: Encoded, a: Tensor, cells: Val, count: Int, shape: Sequence[Int], epilogue: Epilogue
) -> None:
    """Each panel has `count` cells. `a` is from `rounded`, or else from `in_whole_cells`."""
    rows = [Axis(size, a.strides[i], 0, epilogue.strides(i)) for i, size in enumerate(shape[:-1])]
    product = product_cell(e)
    product.a, product.b = a.data, cells
    columns = Axis(shape[-1], 0, 0, epilogue.strides(-1))
    run_product(e, factors, product, [], rows, [Axis(count, 0, 0, ())], columns, epilogue)
