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
from pir.executor.compile.cpu.products.encoded.cells import encoded_cells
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


def encoded_matmul(e: Emitter, op: EncodedMatMulOp, x: Tensor, weight: Tensor, matrix: Int, epilogue: Epilogue) -> None:
    """`matrix` picks one from a stack. A weight that is not packed is copied into cells for the length of the product."""
    *_, columns, nbytes = weight.shape
    with Scratch(e) as scratch:
        if weight.layouts:
            packed = e.packed(weight, Interleaved(weight.excerpt, op.encoding, panel_width(F32)))
            cells = packed.data.at(matrix * packed.strides[0], 1)
        else:
            chosen = weight.view(matrix * weight.strides[0], weight.shape[-2:], weight.strides[-2:])
            cells = interleaved(scratch, op.row, chosen).data
        multiply(e, Encoded(encoded_cells(op.row), not op.exact), x, cells, nbytes // op.row.size, columns, epilogue)


def multiply(e: Emitter, factors: Encoded, x: Tensor, cells: Val, count: Int, columns: Int, epilogue: Epilogue) -> None:
    """Each panel has `count` cells, which may reach past the end of `x`."""
    (*lead, depth), terms = x.shape, count * factors.cells.terms
    with Scratch(e) as scratch:
        if not (is_(x.strides[-1], 1) and is_(depth - terms, 0)):
            x = scratch.padded(x, [*lead, terms])
        if factors.rounded:
            few, many = (factors.method(unpacked).form for unpacked in (False, True))
            is_many = math.prod(lead) > factors.direct_rows
            x = scratch.own(round_rows(e, x, terms // factors.cells.span, few, many, is_many))
        rows = [Axis(size, x.strides[i], 0, epilogue.strides(i)) for i, size in enumerate(lead)]
        product = product_cell(e)
        product.a, product.b = x.data, cells
        across = Axis(columns, 0, 0, epilogue.strides(-1))
        run_product(e, factors, product, [], rows, [Axis(count, 0, 0, ())], across, epilogue)
