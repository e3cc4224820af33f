"""Brings a program down to ops that have kernels. Every level of optimisation runs these."""

from __future__ import annotations

from collections.abc import Callable

from pir.dialects.base import CompositeOp, Op, TensorOp
from pir.dialects.builder import Builder
from pir.dialects.control import walk
from pir.dialects.internal import FusedOp, UnpinOp
from pir.dialects.program import Module
from pir.dialects.shape import CheckOp
from pir.dialects.types import type_of
from pir.dialects.value import Value
from pir.passes.rewrite import inline, replace


def unfuse(module: Module) -> None:
    """Undoes the grouping and the copies that an earlier compilation chose, perhaps for another device."""
    for op in walk(module.body):
        if isinstance(op, FusedOp):
            inline(op, op.body, op.operands)
        elif isinstance(op, UnpinOp):
            replace(op, op.operands)


def expand(module: Module, keeps: Callable[[Op], bool] = lambda op: False) -> None:
    """Replaces each composite op, such as softmax, by its definition.

    `keeps` says which of them the device has a kernel for.
    """
    b = Builder(module, simplify=True)
    while composites := [op for op in walk(module.body) if isinstance(op, CompositeOp) and not keeps(op)]:
        for op in composites:
            with b.ahead_of(op):
                built = op.expand(b, *b.wrap(op.operands))
                values = [built] if isinstance(built, Value) else built
                replace(op, [b.narrowed(x, type_of(result)).ssa for x, result in zip(values, op.results, strict=True)])


def guard(module: Module) -> None:
    """Turns preconditions, such as a divisor that is not zero, into checks, so that no fused kernel can fail."""
    b = Builder(module, simplify=True)
    for op in walk(module.body):
        if not isinstance(op, TensorOp) or type(op).precondition is TensorOp.precondition:
            continue
        with b.ahead_of(op):
            if (needed := op.precondition(b, *b.wrap(op.operands))) is not None:
                index, condition, message = needed
                (operand,) = b.wrap([op.operands[index]])
                if not (isinstance(operand.op, CheckOp) and operand.op.message == message):
                    op.operands[index] = b.check(operand, condition, message).ssa
