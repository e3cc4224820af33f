"""The views between complex numbers and pairs of real ones. No other code reads the elements of a complex tensor."""

from __future__ import annotations

from collections.abc import Sequence

from pir.dialects.complex import FromPairsOp, ToPairsOp
from pir.dialects.sizes import Spec, dense_strides
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.kernels import moves
from pir.executor.compile.cpu.llvm.code import Int
from pir.executor.compile.cpu.ops.values import ValueEmitter
from pir.executor.compile.instructions import OpInstruction


def _seen_as(x: Tensor, spec: Spec, strides: Sequence[Int]) -> Tensor:
    return Tensor(x.data, spec.shape, tuple(strides), spec.dtype, x.owner, x.home, x.keeps)


def to_pairs(e: ValueEmitter, op: ToPairsOp, instruction: OpInstruction) -> Sequence[Operand]:
    spec, x = e.result_spec(op), e.reference(op.x, instruction.releases)
    assert isinstance(x, Tensor)
    is_dense = x.is_row_major() is True
    return [_seen_as(x, spec, dense_strides(spec.shape) if is_dense else [*(2 * step for step in x.strides), 1])]


def from_pairs(e: ValueEmitter, op: FromPairsOp, instruction: OpInstruction) -> Sequence[Operand]:
    spec, x = e.result_spec(op), e.reference(op.x, instruction.releases)
    x = e.boxed(x, op.x)
    if x.is_row_major() is True:
        return [_seen_as(x, spec, dense_strides(spec.shape))]
    fits: Int = x.strides[-1] == 1
    for step in x.strides[:-1]:
        fits = fits & (step % 2 == 0)
    x = moves.copy_unless(e, fits, x, op.result)
    return [_seen_as(x, spec, [step // 2 for step in x.strides[:-1]])]
