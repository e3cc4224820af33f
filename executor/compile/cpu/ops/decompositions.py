"""The ops that decompose matrices, each of which has several results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from pir.dialects.decomposition import DecomposingOp
from pir.dialects.sizes import Spec
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.kernels import decompositions
from pir.executor.compile.cpu.ops.values import ValueEmitter
from pir.executor.compile.instructions import OpInstruction

Kind = TypeVar("Kind", bound=DecomposingOp)


def _writer(
    kernel: Callable[[Emitter, Kind, Tensor, Sequence[Tensor]], None],
) -> Callable[[ValueEmitter, Kind, OpInstruction], Sequence[Operand]]:
    def write(e: ValueEmitter, op: Kind, instruction: OpInstruction) -> Sequence[Operand]:
        results = []
        for i, (value, spec) in enumerate(zip(op.results, op.specs(e, [e.spec(op.a)]), strict=True)):
            results.append(e.output(instruction, i, Spec(e.canonical(value, spec.shape), spec.dtype)))
        kernel(e, op, e.tensor(op.a), results)
        return results

    return write


eig, eigh, svd = _writer(decompositions.eig), _writer(decompositions.eigh), _writer(decompositions.svd)
lu, qr = _writer(decompositions.lu), _writer(decompositions.qr)
