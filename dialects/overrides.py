"""Ops that change a gradient, and no value. Compiling begins by taking them out.

A gradient of the user's own is a branch that no run takes. Differentiating copies that branch into the backward pass.

    %never, %g, %out = pir.incoming %y
    %gx = pir.if %never { what the rule makes of %g, %out and %x } else { %x }
    %result = pir.custom_gradient %never, %y, %x, %gx {count = 1}

This is ordinary data flow, so the passes need to know nothing of it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from xdsl.ir import Operation, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, traits_def, var_operand_def, var_result_def

from pir.dialects.base import CompositeOp, Op, Setting, ops_of
from pir.dialects.control import IfOp, reads
from pir.dialects.gradient import Gradients
from pir.dialects.sizes import Sizes, Spec
from pir.dialects.traits import FreshResult
from pir.dialects.types import BOOL, AnyTensor
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


@irdl_op_definition
class StopGradientOp(CompositeOp):
    """The operand, with no gradient passing through."""

    name = "pir.stop_gradient"
    x = operand_def(AnyTensor)
    FLAT = True

    def infer(self, s: Sizes, x: Spec) -> Spec:
        return x

    def expand(self, b: Builder, x: Value) -> Value:
        return x


@irdl_op_definition
class IncomingOp(CompositeOp):
    """False, and then the operands twice. To the rule of a `pir.custom_gradient` it gives true, the gradients of that
    op's results, and those results."""

    name = "pir.incoming"
    values = var_operand_def(AnyTensor)
    res = var_result_def(AnyTensor)  # type: ignore[assignment]
    traits = traits_def(FreshResult())
    BARRIER = True
    FLAT = True

    def infer(self, s: Sizes, *values: Spec) -> list[Spec]:
        return [Spec((), BOOL), *values, *values]

    def expand(self, b: Builder, *values: Value) -> list[Value]:
        return [b.constant(False), *values, *values]


@irdl_op_definition
class CustomGradientOp(CompositeOp):
    """The first `count` of `values`. The others are arguments, and then the gradient of each, made from the results of
    the `pir.incoming` that gives `never`."""

    name = "pir.custom_gradient"
    never = operand_def(AnyTensor)
    values = var_operand_def(AnyTensor)
    res = var_result_def(AnyTensor)  # type: ignore[assignment]
    count: Setting[int] = Setting(int)

    def infer(self, s: Sizes, never: Spec, *values: Spec) -> list[Spec]:
        rest = values[self.count :]
        if not 0 < self.count <= len(values) or len(rest) % 2:
            raise VerifyError("takes `count` results, and then as many gradients as arguments")
        for x, g in zip(rest, rest[len(rest) // 2 :], strict=False):
            if (x.dtype, x.rank) != (g.dtype, g.rank):
                raise VerifyError(f"the gradient of a {x.type()} cannot be a {g.type()}")
        return list(values[: self.count])

    @property
    def differentiable(self) -> Sequence[SSAValue]:
        """The operands that get a gradient."""
        return self.values[: (len(self.values) + self.count) // 2]

    def expand(self, b: Builder, never: Value, *values: Value) -> Sequence[Value]:
        return values[: self.count]

    def vjp(self, b: GradientBuilder, *values: Value) -> Gradients:
        """The first operands get the gradients as they are, for what else than the arguments they are made from."""
        source = self.never.owner
        if (
            not isinstance(source, IncomingOp)
            or source.results[0] is not self.never
            or len(source.values) != self.count
        ):
            raise VerifyError(f"{self.name}: its first operand must come from its own {IncomingOp.name}", self.place)
        given = [b.constant(True), *values[: 2 * self.count]]
        twins: dict[SSAValue, SSAValue] = {old: x.ssa for old, x in zip(source.results, given, strict=True)}
        gradients = self.values[len(self.differentiable) :]
        for op in _between(source, self, gradients):
            if isinstance(op, IfOp) and op.condition is self.never:
                *members, end = ops_of(op.blocks[0])
                for member in members:
                    b.insert(member.clone(twins))
                twins.update(zip(op.results, [twins.get(value, value) for value in end.operands], strict=True))
            else:
                b.insert(op.clone(twins))
        return [None, *values[: self.count], *b.wrap([twins.get(value, value) for value in gradients])]


def _between(source: Op, user: Op, wanted: Sequence[SSAValue]) -> list[Op]:
    """The ops on the way from the results of `source` to the values `wanted` by `user`, each after those it reads."""
    after: set[Operation] = set()
    pending: list[Operation] = [source]
    while pending:
        op = pending.pop()
        users = [use.operation for result in op.results for use in result.uses]
        for other in [*users, *filter(None, [op.parent_op()])]:
            if other not in after and not other.is_ancestor(user):
                after.add(other)
                pending.append(other)
    found: dict[Op, None] = {}

    def visit(value: SSAValue) -> None:
        if (op := cast(Op, value.owner)) in after and op not in found:
            for read in reads(op):
                visit(read)
            found[op] = None

    for value in wanted:
        visit(value)
    return list(found)
