"""The ops that only move elements, or that view them. Those that write a part of a tensor are in `writing`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pir.base.ownership import pins
from pir.dialects.base import ViewOp
from pir.dialects.bits import BitCastOp
from pir.dialects.index import GatherOp
from pir.dialects.internal import UnpinOp
from pir.dialects.shape import CheckOp, RefineOp, ReshapeOp
from pir.dialects.sizes import dense_strides, is_
from pir.dialects.slicing import ConcatOp, PadOp
from pir.executor.abi import Header
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.kernels import indexing, moves
from pir.executor.compile.cpu.llvm.code import Val
from pir.executor.compile.cpu.ops.values import ValueEmitter, in_register
from pir.executor.compile.cpu.products import panels
from pir.executor.compile.instructions import OpInstruction
from pir.passes.analysis.inplace import always_copies, grows
from pir.weights.panels import Panels


def view(e: ValueEmitter, op: ViewOp, instruction: OpInstruction) -> Sequence[Operand]:
    spec, source = e.result_spec(op), op.operands[0]
    sizes = [e.size(value) for value in op.operands[1:]]
    x = e.get(source)
    if isinstance(x, Tensor) and not isinstance(op, ReshapeOp):
        if (found := op.restride(e, x.spec, x.strides, spec, *sizes)) is not None:
            is_whole = isinstance(op, CheckOp | RefineOp)
            return [replace(x.view(found[0], spec.shape, found[1]), share=x.share, is_alone=x.is_alone and is_whole)]
    x = e.reference(source, instruction.releases)
    if isinstance(x, Val):
        if in_register(op.result):
            return [x]
        x = e.boxed(x, op.result)
    found = op.restride(e, x.spec, x.strides, spec, *sizes)
    if found is None and len(x.shape) == spec.rank and any(grows(use.operation) for use in op.result.uses):
        return [moves.reshaped_if_need_be(e, x, spec.shape, op.result)]
    if isinstance(op, ReshapeOp) and (found is None or x.is_row_major() is True):
        if x.is_row_major() is False and x.owner is None:
            x = moves.copied(e, x, op.result)
        found, x = (0, dense_strides(spec.shape)), moves.row_major(e, x, op.result)
    assert found is not None
    return [x.view(found[0], spec.shape, found[1])]


def bitcast(e: ValueEmitter, op: BitCastOp, instruction: OpInstruction) -> Sequence[Operand]:
    """Copies integers, since a NaN of 16 bits may not survive as a float."""
    x, words = e.tensor(op.x), np.dtype(f"int{8 * op.to.itemsize}")
    out = e.output(instruction, 0, e.result_spec(op), x.likely_order())
    moves.copy(e, replace(out, dtype=words), replace(x, dtype=words))
    return [out]


def unpin(e: ValueEmitter, op: UnpinOp, instruction: OpInstruction) -> Sequence[Operand]:
    x = e.get(op.x)
    if isinstance(x, Tensor) and always_copies(op):
        moves.copy(e, out := e.output(instruction, 0, x.spec), x)
        return [out]
    x = e.reference(op.x, instruction.releases)
    if isinstance(x, Val) or x.owner is None:
        return [x]
    nbytes, size = e.product([*x.shape, x.dtype.itemsize]), x.owner.record(Header).size
    return [moves.copy_unless(e, pins(size, nbytes) == 0, x, op.result)]


def concat(e: ValueEmitter, op: ConcatOp, instruction: OpInstruction) -> Sequence[Operand]:
    spec, parts = e.result_spec(op), [e.get(value) for value in op.operands]
    if instruction.grows:
        if isinstance(parts[0], Tensor) and len(e.sharers(parts[0])) > 1:  # the count must show the others
            e.define(op.operands[0], e.reference(op.operands[0], instruction.releases))
        return [moves.grown(e, spec, parts, op.axis, op.result)]
    order = (
        parts[0].likely_order()
        if isinstance(parts[0], Tensor) and not any(is_(n, 1) for n in parts[0].shape[1:])
        else None
    )
    moves.join(e, out := e.output(instruction, 0, spec, order), parts, op.axis)
    return [out]


def pad(e: ValueEmitter, op: PadOp, instruction: OpInstruction) -> Sequence[Operand]:
    x, fill = e.tensor(op.operands[0]), e.register(op.operands[1])
    out = e.output(instruction, 0, e.result_spec(op), x.likely_order())
    moves.padded(e, out, x, fill, [e.size(value) for value in op.operands[2::2]])
    return [out]


def gather(e: ValueEmitter, op: GatherOp, instruction: OpInstruction) -> Sequence[Operand]:
    spec, x, indices = e.result_spec(op), e.tensor(op.operands[0]), [*map(e.get, op.operands[1:])]
    if len(indices) == 1 and len(x.shape) > 2 and not x.literal and op.result not in e.shared.returned:
        # The result keeps the layout, so resizing a channels-last image moves whole pixels.
        order, extra = x.likely_order(), spec.rank - len(x.shape)
        stands_for = {axis: [axis + extra if axis > op.axis else axis] for axis in order}
        stands_for[op.axis] = [*range(op.axis, op.axis + extra + 1)]
        kept = tuple(new for axis in order for new in stands_for[axis])
        x, picked = x.transposed(order), (out := e.output(instruction, 0, spec, kept)).transposed(kept)
        indexing.gather_or_scatter(e, op, order.index(op.axis), x, picked, indices, picked.shape)
        return [out]
    picked = out = e.output(instruction, 0, spec)
    layout = next((layout for layout in x.layouts if isinstance(layout, Panels)), None)
    if layout:
        x, picked = panels.rows_of(e, x, layout, out)
    indexing.gather_or_scatter(e, op, op.axis, x, picked, indices, picked.shape, layout)
    return [out]
