"""The Fourier transform, and its tables."""

from __future__ import annotations

from collections.abc import Sequence

from pir.dialects.fourier import FourierByTablesOp, FourierSizeOp, FourierTablesOp, TransformOp
from pir.executor.compile.cpu.emit.tensor import Operand
from pir.executor.compile.cpu.kernels import fourier
from pir.executor.compile.cpu.ops.values import ValueEmitter
from pir.executor.compile.instructions import OpInstruction


def transform(e: ValueEmitter, op: TransformOp, instruction: OpInstruction) -> Sequence[Operand]:
    out = e.output(instruction, 0, e.result_spec(op))
    tables = e.tensor(op.tables, cell=1) if isinstance(op, FourierByTablesOp) else None
    fourier.transform(e, op, e.tensor(op.operands[0]), out, tables)
    return [out]


def size(e: ValueEmitter, op: FourierSizeOp, instruction: OpInstruction) -> Sequence[Operand]:
    e.result_spec(op)
    return [fourier.inner_size(e.f, e.f.value(e.size(op.length)))]


def tables(e: ValueEmitter, op: FourierTablesOp, instruction: OpInstruction) -> Sequence[Operand]:
    out = e.output(instruction, 0, e.result_spec(op))
    fourier.fill_tables(e, op.dtype, out.data, e.f.value(e.size(op.length)), e.f.value(e.size(op.size)))
    return [out]
