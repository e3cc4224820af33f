"""`pir.block_matmul`, whose codes, scales and zero points are separate operands, on the tiles of encoded weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pir.dialects.quantised import I8, BlockMatMulOp, ChosenBlockMatMulOp
from pir.dialects.shape import broadcast_strides
from pir.dialects.sizes import known
from pir.dialects.types import F32, DType, tensor_type
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.llvm.code import Int, Val
from pir.executor.compile.cpu.products.encoded.cells import BlockCells, Tables, block_cells
from pir.executor.compile.cpu.products.gemm import panel_width
from pir.executor.compile.cpu.products.panels import Scratch, Stored, panels_for
from pir.executor.compile.cpu.products.statements import product_cell
from pir.weights.panels import Panels


def has_kernel(op: BlockMatMulOp | ChosenBlockMatMulOp) -> bool:
    """Each block must start at a word, and the first column at a panel."""
    if isinstance(op, ChosenBlockMatMulOp) and op.columns % panel_width(F32):
        return False
    _, blocks, nbytes = tensor_type(op.operands[1]).shape
    return nbytes is not None and (nbytes % 4 == 0 or blocks == 1)


def _common_zero(zero: np.ndarray[tuple[int, ...], DType] | None) -> int | None:
    """The zero point of every block, if they are known to have the same."""
    if zero is None or not zero.size or not (zero == zero.flat[0]).all() or zero.flat[0] not in range(-128, 256):
        return None
    return int(zero.flat[0])


def layouts(op: BlockMatMulOp | ChosenBlockMatMulOp, weights: Sequence[Stored | None]) -> dict[int, list[Panels]]:
    """Panels of the codes, the scales and the zero points. Their columns are on the first axis."""
    codes, scales, zeros = weights[1:4]
    excerpts = {number: x.excerpt for number, x in ((1, codes), (2, scales)) if x}
    shape = tensor_type(op.operands[2]).shape
    if zeros and all(map(known, shape)) and _common_zero(zeros.elements()) is None:
        excerpts[3] = zeros.excerpt.broadcast([size for size in shape if size is not None])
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


def cells_for(op: BlockMatMulOp | ChosenBlockMatMulOp, zero: np.ndarray[tuple[int, ...], DType] | None) -> BlockCells:
    """`zero` has the zero points, if they are known."""
    codes, scales, zeros = map(tensor_type, op.operands[1:4])
    nbytes, common = codes.shape[2], _common_zero(zero)
    assert nbytes is not None
    kind = zeros.dtype if common is None else common
    return block_cells(op.bits, codes.dtype == I8, (nbytes + 3) // 4, op.rounded, scales.dtype, kind)


def cells_of(scratch: Scratch, cells: BlockCells, codes: Tensor, scales: Tensor, zeros: Tensor, first: Int) -> Val:
    """The address of the codes' panels, from the column `first` on. The other two go into the product's record."""
    e, skipped = scratch.e, first * codes.shape[1]
    if not zeros.layouts:
        zeros = zeros.view(0, scales.shape, broadcast_strides(e, zeros.shape, zeros.strides, scales.shape))
    tables = product_cell(e).of_b.record(Tables)
    tables.scales = _in_panels(scratch, scales).data.at(skipped, scales.dtype.itemsize)
    if cells.has_zeros:
        tables.zeros = _in_panels(scratch, zeros).data.at(skipped, zeros.dtype.itemsize)
    return _in_panels(scratch, codes, 4).data.at(skipped * (cells.per_block * cells.nbytes // cells.width), 1)
