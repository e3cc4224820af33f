"""The ops that need no more than memory for their result, and their kernel."""

from __future__ import annotations

from collections.abc import Sequence

from pir.dialects.base import Op
from pir.dialects.encoded import DecodeOp
from pir.dialects.factorisation import CholeskyOp, SolveOp, SolveTriangularOp
from pir.dialects.index import NonZeroOp
from pir.dialects.pool import ArgMaxPoolOp
from pir.dialects.reduce import ArgExtremeOp, CumSumOp
from pir.dialects.scan import ScanOp
from pir.dialects.shape import DimOp, IotaOp
from pir.dialects.sorting import SortingOp, SuppressOp, ValueSortingOp
from pir.executor.abi import WORD
from pir.executor.compile.cpu.emit.tensor import Operand, channels_last
from pir.executor.compile.cpu.kernels import along, decoding, indexing, sorting, systems, windows
from pir.executor.compile.cpu.ops.values import ValueEmitter
from pir.executor.compile.cpu.support import system
from pir.executor.compile.instructions import OpInstruction


def dim(e: ValueEmitter, op: DimOp, instruction: OpInstruction) -> Sequence[Operand]:
    return [e.f.value(e.spec(op.operands[0]).shape[op.axis])]


def decode(e: ValueEmitter, op: DecodeOp, instruction: OpInstruction) -> Sequence[Operand]:
    decoding.decode(e, op.row, e.tensor(op.operands[0]), out := e.output(instruction, 0, e.result_spec(op)))
    return [out]


def iota(e: ValueEmitter, op: IotaOp, instruction: OpInstruction) -> Sequence[Operand]:
    indexing.iota(e, out := e.output(instruction, 0, e.result_spec(op)))
    return [out]


def nonzero(e: ValueEmitter, op: NonZeroOp, instruction: OpInstruction) -> Sequence[Operand]:
    out = e.output(instruction, 0, e.result_spec(op))
    indexing.nonzero(e, e.tensor(op.operands[0]), out)
    return [out]


def entropy(e: ValueEmitter, op: Op, instruction: OpInstruction) -> Sequence[Operand]:
    word = e.cell("entropy", WORD)
    e.fail_if(system.entropy(e.f, word) == 0, "the system gives no random bytes")
    return [word[0]]


def along_axis(e: ValueEmitter, op: ArgExtremeOp | CumSumOp | ScanOp, instruction: OpInstruction) -> Sequence[Operand]:
    out, x = e.output(instruction, 0, e.result_spec(op)), e.tensor(op.x)
    if isinstance(op, ArgExtremeOp):
        along.arg_extreme(e, op, x, out)
    else:
        along.scan(e, op.combine if isinstance(op, ScanOp) else "add", op.axis, x, out)
    return [out]


def argmax_pool(e: ValueEmitter, op: ArgMaxPoolOp, instruction: OpInstruction) -> Sequence[Operand]:
    spec = e.result_spec(op)
    out = e.output(instruction, 0, spec, channels_last(spec.rank))
    windows.argmax_pool(e, op, e.tensor(op.x), out)
    return [out]


def argsort(e: ValueEmitter, op: SortingOp, instruction: OpInstruction) -> Sequence[Operand]:
    out, start = e.output(instruction, 0, e.result_spec(op)), next(map(e.size, op.operands[1:]), 0)
    sorting.argsort(e, op, e.tensor(op.x), out, start)
    return [out]


def sort(e: ValueEmitter, op: ValueSortingOp, instruction: OpInstruction) -> Sequence[Operand]:
    out, start = e.output(instruction, 0, e.result_spec(op)), next(map(e.size, op.operands[1:]), 0)
    sorting.sort(e, op.axis, e.tensor(op.x), out, start)
    return [out]


def suppress(e: ValueEmitter, op: SuppressOp, instruction: OpInstruction) -> Sequence[Operand]:
    out, overlap = e.output(instruction, 0, e.result_spec(op)), e.register(op.overlap)
    sorting.suppress(e, e.tensor(op.low), e.tensor(op.high), overlap, e.size(op.limit), out)
    return [out]


def cholesky(e: ValueEmitter, op: CholeskyOp, instruction: OpInstruction) -> Sequence[Operand]:
    systems.cholesky(e, out := e.output(instruction, 0, e.result_spec(op), fill=e.get(op.a)))
    return [out]


def solve(e: ValueEmitter, op: SolveOp, instruction: OpInstruction) -> Sequence[Operand]:
    out = e.output(instruction, 0, e.result_spec(op))
    systems.solve(e, e.tensor(op.a), e.tensor(op.y, cell=1), out)
    return [out]


def solve_triangular(e: ValueEmitter, op: SolveTriangularOp, instruction: OpInstruction) -> Sequence[Operand]:
    out = e.output(instruction, 0, e.result_spec(op), fill=e.get(op.y))
    systems.solve_triangular(e, op, e.tensor(op.a), out)
    return [out]
