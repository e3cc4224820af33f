"""The ops that run as a nest of loops: fused groups, elementwise ops, reductions, products and window ops."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from xdsl.ir import SSAValue

from pir.dialects.base import TensorOp, static_size
from pir.dialects.conv import ConvFiltersOp
from pir.dialects.internal import FusedOp
from pir.dialects.overflow import OverflowsOp
from pir.dialects.quantised import (
    BLOCK_PRODUCTS,
    MATMULS,
)
from pir.dialects.reduce import ReduceOp
from pir.dialects.sizes import Spec
from pir.executor.compile.cpu.emit.tensor import Operand, channels_last, row_major
from pir.executor.compile.cpu.kernels import moves
from pir.executor.compile.cpu.kernels.nests import Epilogue, preferred_order, run_nest, stream_of
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import Val
from pir.executor.compile.cpu.ops.anchors import Anchor, Anchored
from pir.executor.compile.cpu.ops.values import ValueEmitter, in_register
from pir.executor.compile.instructions import OpInstruction
from pir.executor.compile.nest import Nest


def write(e: ValueEmitter, nest: Nest, instruction: OpInstruction, anchor: Anchor | None) -> Sequence[Operand]:
    """`anchor` writes the op that starts the nest, if it has one."""
    op = instruction.op
    operands = dict(zip(nest.arguments, instruction.inputs, strict=True))
    specs: dict[SSAValue, Spec]
    if nest.anchor is op:
        assert isinstance(op, TensorOp)
        specs = {op.result: e.result_spec(op)}
    else:
        specs = nest.specs(e, [e.spec(value) for value in instruction.inputs])
    e.op = op
    inputs = [e.get(operands[value]) for value in nest.inputs]
    if not nest.anchor and not nest.pad and all(map(in_register, (*instruction.inputs, *instruction.outputs))):
        return _in_registers(e, nest, inputs)
    final = op.outputs if isinstance(op, FusedOp) else op.results
    for inner, outer in zip(final, instruction.outputs, strict=True):
        specs[inner] = Spec(e.canonical(outer, specs[inner].shape), specs[inner].dtype)
    e.require_size(domain := nest.domain(specs), 1)
    if nest.anchor is None or isinstance(nest.anchor, (*MATMULS, *BLOCK_PRODUCTS, ConvFiltersOp)):
        order = row_major(nest.rank) if nest.anchor or nest.pairs else preferred_order(nest, inputs, domain)
    else:
        order = channels_last(nest.rank)
    results = [
        e.output(instruction, index, specs[value], None if nest.pairs or nest.is_row(value) else order)
        for index, value in enumerate(final)
    ]
    if isinstance(nest.anchor, TensorOp):
        streams = [stream_of(e, x, domain) for x in (*inputs, *(dataclasses.replace(x, shape=domain) for x in results))]
        factors = [operands.get(value, value) for value in nest.anchor.operands[: nest.anchor.tensor_count]]
        assert anchor is not None
        anchor(e, nest.anchor, Anchored(factors, domain, Epilogue(nest, streams)))
    elif nest.pad:
        fill, widths = e.register(nest.pad.operands[1]), [*map(static_size, nest.pad.operands[2:])]
        run_nest(e, nest, domain, inputs, [moves.inside(e, results[0], domain, fill, widths[::2])])
    elif nest.pairs:
        *others, pairs = results
        halves = [pairs.view(half, pairs.shape[:-1], pairs.strides[:-1]) for half in range(2)]
        run_nest(e, nest, domain, inputs, others + halves)
    else:
        run_nest(e, nest, domain, inputs, results)
    return results


def _in_registers(e: ValueEmitter, nest: Nest, inputs: Sequence[Operand]) -> list[Val]:
    registers = [x for x in inputs if isinstance(x, Val)]
    if isinstance(alone := e.op, OverflowsOp):
        return [e.overflows(alone.of, e.register(alone.x), e.register(alone.y))]
    s, known_ = Lanes(e.f), dict(zip(nest.inputs, registers, strict=True))
    for op in nest.ops:
        known_[op.result] = known_[op.operands[0]] if isinstance(op, ReduceOp) else nest.scalar(s, op.result, known_)
    return [known_[value] for value in nest.outputs]
