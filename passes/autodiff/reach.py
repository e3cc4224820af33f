"""Whether the loss reaches a value on the path that a run took. One that it does not reach adds nothing to a gradient.

A gradient of zero would not do for that, since zero times an infinite slope is NaN. So a bool goes with each gradient,
the constant true in straight-line code. Ops pass it on and compute regardless; an If discards the outcome only where it
meets a gradient with another bool, goes round a loop, or is an output.

    %r = sqrt %x;  %y = if %c { %r } else { %x }
has the backward pass
    %gr, %reached, %gx = if %c { %gy, true, 0 } else { 0, false, %gy }
    if %reached { %gx + %gr / (2 * %r) } else { %gx }

The elements of a tensor array are reached one by one, so its gradient may go with an array that counts their reads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from xdsl.ir import SSAValue

from pir.dialects.building.value import Value
from pir.dialects.control import IfOp, add_result, terminator
from pir.dialects.gradient import Part
from pir.dialects.logic import AndOp, OrOp
from pir.dialects.types import I64, ArrayType
from pir.passes.autodiff.backward import Backward

Amount = TypeVar("Amount", bound=Value | Part, covariant=True)


@dataclass(frozen=True, eq=False)
class Gradient(Generic[Amount]):
    amount: Amount
    reached: Value
    stray: bool = False
    """Whether `amount` may be other than zero in a run where `reached` is false."""
    reads: Amount | None = None
    """For an array that is reached: how often each element is, unless all are. One that is not has zeros in `amount`."""

    @property
    def is_certain(self) -> bool:
        return always(self.reached) and self.reads is None

    def under(self, flag: Value) -> bool:
        """Whether `flag` is known to be the same as `reached`."""
        return flag.ssa is self.reached.ssa or (always(flag) and always(self.reached))


def always(flag: Value) -> bool:
    return flag.const is not None and bool(flag.const)


def never(flag: Value) -> bool:
    return flag.const is not None and not flag.const


def implies(first: Value, second: Value) -> bool:
    """Whether `second` is plainly true in every run where `first` is."""
    if first.ssa is second.ssa or never(first) or always(second):
        return True
    narrower = isinstance(first.op, AndOp) and second.ssa in first.op.operands
    return narrower or (isinstance(second.op, OrOp) and first.ssa in second.op.operands)


def cleaned(b: Backward, g: Gradient[Value], x: Value) -> Gradient[Value]:
    """The gradient of `x`, with zeros where the loss does not reach it."""
    if not g.stray:
        return g

    def zeros() -> list[Value]:
        if isinstance(x.type, ArrayType):
            return [b.filled(b.length(g.amount), b.no_gradients(x), b.blank(x))]
        return [b.zeros_like(g.amount)]

    return replace(g, amount=b.branch(g.reached, lambda: [g.amount], zeros)[0], stray=False)


def counted(b: Backward, g: Gradient[Value]) -> Value:
    """How often the loss reaches a tensor, or each element of an array; zero means never, and nothing else matters."""
    if not isinstance(g.amount.type, ArrayType):
        return g.reached.astype(I64)

    def each(count: Value) -> list[Value]:
        return [b.filled(b.length(g.amount), b.array(I64, []), count)]

    if (reads := g.reads) is None:
        return each(g.reached.astype(I64))[0]
    return b.branch(g.reached, lambda: [reads], lambda: each(b.constant(0)))[0]


def added(b: Backward, first: Gradient[Value], second: Gradient[Any], x: Value, reached: Value) -> Gradient[Value]:
    """The sum of two gradients of `x`. `reached` tells whether the loss reaches either."""

    def plus(whole: Value, more: Value | Part, masked: bool) -> Value:
        def total() -> list[Value]:
            return [more.add_to(whole) if isinstance(more, Part) else b.add_gradients(whole, more)]

        return (b.branch(second.reached, total, lambda: [whole]) if masked else total())[0]

    reads = None
    if not any(g.reads is None and g.under(reached) for g in (first, second)):
        if second.reads is not None:
            reads = plus(counted(b, first), second.reads, not second.under(reached))
        elif first.reads is not None:
            reads = plus(counted(b, first), counted(b, second), False)
    first = first if first.under(reached) else cleaned(b, first, x)
    masked = second.stray and not second.under(reached)
    return Gradient(plus(first.amount, second.amount, masked), reached, first.stray or second.stray != masked, reads)


def evidence(b: Backward, g: Gradient[Value]) -> Value:
    """One value that tells how far `g` is reached, for a loop to carry."""
    return counted(b, g) if isinstance(g.amount.type, ArrayType) else g.reached


def shown(b: Backward, amount: Value, sign: Value | None) -> Gradient[Value]:
    """The inverse of `evidence`. Without a `sign` the gradient is certain."""
    if sign is None or isinstance(sign.type, ArrayType):
        return Gradient(amount, b.constant(True), reads=sign)
    return Gradient(amount, sign)


def chosen(b: Backward, op: IfOp, *branches: Sequence[Gradient[Value]]) -> list[Gradient[Value]]:
    """The gradients that `op` gives, whose branches so far yield the amounts alone."""
    flags: dict[tuple[SSAValue, ...], Value] = {}
    gradients = []
    for amount, *pair in zip(b.wrap(op.results), *branches, strict=True):
        reached, reads = pair[0].reached, None
        if not pair[1].under(reached):
            if (yielded := tuple(g.reached.ssa for g in pair)) not in flags:
                flags[yielded] = b.of(add_result(op, reached.type, yielded))
            reached = flags[yielded]
        if any(g.reads is not None for g in pair):
            counts = []
            for block, g in zip(op.blocks, pair, strict=True):
                with b.ahead_of(terminator(block)):
                    counts.append(counted(b, g) if g.reads is None else g.reads)
            reads = b.of(add_result(op, counts[0].type, [x.ssa for x in counts]))
        gradients.append(Gradient(amount, reached, any(g.stray for g in pair), reads))
    return gradients


class Tally:
    """Stands for the builder in the `vjp` of an array op, which then moves counts of reads as it would gradients."""

    def __init__(self, b: Backward) -> None:
        self._b = b

    def __getattr__(self, name: str) -> Any:
        return getattr(self._b, name)

    def blank(self, array: Value) -> Value:
        return self._b.constant(0)

    def stored(self, count: Value, array: Value) -> Value:
        return count

    def fetched(self, count: Value, array: Value, x: Value) -> Value:
        return count
