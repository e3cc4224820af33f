"""Brings a program down to ops that have kernels. Every level of optimisation runs these."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pir.dialects.base import CompositeOp, Op, TensorOp
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.calls import CallOp
from pir.dialects.control import walk
from pir.dialects.internal import FusedOp, TransferOp, UnpinOp
from pir.dialects.maps import SpreadOp
from pir.dialects.patterns import BuilderPattern
from pir.dialects.program import Module
from pir.dialects.shape import CheckOp
from pir.passes.base import DevicePass, ProgramPass
from pir.passes.rewrite import inline, replace


class UnfusePass(ProgramPass):
    """Undoes the kernels, copies and transfers that an earlier compilation chose, perhaps for another device."""

    name = "pir-unfuse"

    def run(self, module: Module) -> None:
        unfuse(module)


def unfuse(module: Module) -> None:
    for op in walk(module.body):
        if isinstance(op, FusedOp):
            inline(op, op.body, op.operands)
        elif isinstance(op, UnpinOp | TransferOp):
            replace(op, op.operands)
        elif isinstance(op, SpreadOp) and op.parent is not None:
            call = CallOp.make(op.operands, {"callee": op.callee}, op.place, types=op.types())
            op.parent.insert_op_before(call, op)
            replace(op, call.results)


class ExpandComposite(BuilderPattern):
    def __init__(self, module: Module, keeps: Callable[[Op], bool] | None) -> None:
        super().__init__(module)
        self.keeps = keeps

    def matches(self, op: Op) -> bool:
        return isinstance(op, CompositeOp) and not (self.keeps and self.keeps(op))

    def rewrite(self, b: Builder, op: CompositeOp) -> Sequence[Value]:
        built = op.expand(b, *b.wrap(op.operands))
        return [built] if isinstance(built, Value) else built


class ExpandPass(DevicePass):
    """Replaces each composite op that the device has no kernel for, such as softmax, by its definition."""

    name = "pir-expand"

    def run(self, module: Module) -> None:
        pattern = ExpandComposite(module, self.has_kernel)
        while pattern.apply(module.op):  # a definition may use another composite op
            pass


class GuardPrecondition(BuilderPattern):
    """`div %x, %y` becomes `div %x, (check %y, all(%y != 0))`."""

    def matches(self, op: Op) -> bool:
        return isinstance(op, TensorOp) and type(op).precondition is not TensorOp.precondition

    def rewrite(self, b: Builder, op: TensorOp) -> Sequence[Value] | None:
        operands = b.wrap(op.operands)
        if (needed := op.precondition(b, *operands)) is None:
            return None
        index, condition, message = needed
        if isinstance(checked := operands[index].op, CheckOp) and checked.message == message:
            return None
        operands[index] = b.check(operands[index], condition, message)
        return b.insert(op.make([x.ssa for x in operands], op.settings, op.place))


class GuardPass(ProgramPass):
    """Turns preconditions, such as a divisor that is not zero, into checks, so that no fused kernel can fail."""

    name = "pir-guard"

    def run(self, module: Module) -> None:
        GuardPrecondition(module).apply(module.op)
