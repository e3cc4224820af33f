"""Recognises the ops between the two products of attention: scales, masks and a softmax."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.elementwise import AddOp, CastOp, DivOp, MulOp, SubOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.logic import NotEqualOp, SelectOp
from pir.dialects.math import ExpOp, TanhOp
from pir.dialects.nn import SoftmaxOp
from pir.dialects.reduce import ReduceMaxOp, ReduceOp, ReduceSumOp
from pir.dialects.shape import BroadcastOp, CheckOp, ReshapeOp, TransposeOp, UnsqueezeOp
from pir.dialects.types import F32, F64

MOST_MASKS = 4


class Mask(NamedTuple):
    value: Value
    at: Value
    """The scores that it makes."""
    fill: float | None = None
    """For a `select`: the score where `value` is `hides`."""
    hides: bool = False
    is_subtracted: bool = False


def _number(b: Builder, x: Value) -> float | None:
    return float(array.item()) if x.size == 1 and (array := b.known(x)) is not None else None


def scaled(x: Value) -> tuple[Value, Value, bool] | None:
    """What `x` is a multiple of, the factor, and whether that divides."""
    for side in (1, 0) if isinstance(x.op, MulOp) else (1,) if isinstance(x.op, DivOp) else ():
        factor, source = x.source(side), x.source(1 - side)
        if factor.size == 1 and factor.rank <= source.rank:
            return source, factor, isinstance(x.op, DivOp)
    return None


@dataclass
class Chain:
    """The ops between the two products, which are found from the second one backwards."""

    values: list[Value] = field(default_factory=list)
    """Their results. The last is the first product."""
    tests: list[Value] = field(default_factory=list)
    """What is computed from them on the side: the guard's test, and each row's maximum and sum."""
    masks: list[Mask] = field(default_factory=list)
    """The outermost first."""
    factors: list[tuple[Value, bool]] = field(default_factory=list)
    checks: list[CheckOp] = field(default_factory=list)
    """NumPy's `max` fails on an empty row."""
    quotient: Value | None = None
    """The result, if the division by each row's sum follows the second product."""
    softcap: float = 0.0
    guard: str = "none"

    @staticmethod
    def of(b: Builder, product: MatMulOp) -> Chain | None:
        chain, (x, _) = Chain(), b.wrap(product.operands)
        x = chain.reshapes(x)
        if isinstance(x.op, SelectOp):
            test, zero, weights = b.wrap(x.op.operands)
            if isinstance(test.op, NotEqualOp) and {*test.op.operands} == {weights.ssa} and _number(b, zero) == 0:
                chain.values, chain.tests, chain.guard, x = [*chain.values, x], [test], "nan", weights
        if x.dtype not in (F32, F64) or not x.ranked:
            return None
        if isinstance(x.op, ExpOp) and not chain.values:
            scores = chain.divided_later(b, x, product)
        else:
            scores = chain.softmax(b, x)
        return None if scores is None else next(chain.masked(b, scores, MOST_MASKS), None)

    def divided_later(self, b: Builder, powers: Value, product: MatMulOp) -> Value | None:
        """The scores of `(powers @ v) / powers.sum(-1, keepdims=True)`."""
        for use in product.result.uses:
            if isinstance(use.operation, DivOp) and use.index == 0 and use.operation.parent is product.parent:
                self.quotient, total = b.wrap([use.operation.result, use.operation.operands[1]])
                self.tests += b.wrap([product.result])
                return self.exponents(powers, total)
        return None

    def softmax(self, b: Builder, x: Value) -> Value | None:
        """What `x` is the softmax of, along the last axis."""
        self.values.append(x)
        if isinstance(x.op, SoftmaxOp):
            return x.source(0) if x.op.axes == (x.rank - 1,) else None
        if isinstance(x.op, DivOp):
            powers, total = b.wrap(x.op.operands)
        elif isinstance(x.op, MulOp) and isinstance(x.source(1).op, DivOp) and _number(b, x.source(1).source(0)) == 1:
            powers, total = x.source(0), x.source(1).source(1)
            self.tests.append(x.source(1))
        else:
            return None
        return self.exponents(powers, total)

    def exponents(self, powers: Value, total: Value) -> Value | None:
        """The scores, if `powers` is `exp(scores - scores.max(-1))`, and `total` has the sums of its rows."""
        exp = self.past(powers, BroadcastOp)
        if not isinstance(exp.op, ExpOp):
            return None
        self.values.append(exp)
        shifted = self.past(exp.source(0), BroadcastOp)
        if not isinstance(shifted.op, SubOp):
            return None
        scores, top = shifted.source(0), shifted.source(1)
        if not (self.is_of_rows(total, ReduceSumOp, powers) and self.is_of_rows(top, ReduceMaxOp, scores)):
            return None
        self.values.append(shifted)
        return scores

    def is_of_rows(self, x: Value, reduction: type[ReduceOp], source: Value) -> bool:
        """Whether `x` is that reduction of the last axis of `source`, which it keeps."""
        if not (x.ranked and source.ranked and x.rank == source.rank):
            return False
        self.tests.append(x)
        while isinstance(x.op, CheckOp) or (isinstance(x.op, UnsqueezeOp) and x.op.axes == (source.rank - 1,)):
            if isinstance(x.op, CheckOp):
                self.checks.append(x.op)
            x = x.source(0)
            self.tests.append(x)
        return isinstance(x.op, reduction) and x.op.axes == (source.rank - 1,) and x.source(0).ssa is source.ssa

    def reshapes(self, x: Value) -> Value:
        return self.past(x, ReshapeOp, TransposeOp, BroadcastOp)

    def past(self, x: Value, *views: type[Op]) -> Value:
        """An update in place, such as `scores += mask`, ends with a broadcast to the old shape."""
        while isinstance(x.op, views) and x.source(0).ranked:
            self.values.append(x)
            x = x.source(0)
        return x

    def then(self, x: Value, mask: Mask | None = None) -> Chain:
        masks = [*self.masks, mask] if mask else self.masks
        return replace(self, values=[*self.values, x], masks=masks, factors=[*self.factors])

    def masked(self, b: Builder, x: Value, steps: int) -> Iterator[Chain]:
        x = self.reshapes(x)
        if isinstance(x.op, AddOp) and steps:
            for side in (0, 1):
                yield from self.then(x, Mask(x.source(1 - side), x)).masked(b, x.source(side), steps - 1)
        elif isinstance(x.op, SubOp) and steps:
            yield from self.then(x, Mask(x.source(1), x, is_subtracted=True)).masked(b, x.source(0), steps - 1)
        elif isinstance(x.op, SelectOp) and steps:
            for side in (1, 2):
                if (fill := _number(b, x.source(3 - side))) is not None and fill < 0:
                    mask = Mask(x.source(0), x, fill, hides=side == 2)
                    yield from self.then(x, mask).masked(b, x.source(side), steps - 1)
        elif self.scales(b, x):
            yield self

    def scales(self, b: Builder, x: Value) -> bool:
        """Follows the rest, and says whether it ends at a product."""
        while not isinstance((x := self.reshapes(x)).op, MatMulOp):
            if isinstance(x.op, CastOp) and x.source(0).dtype in (F32, F64):  # `np.sqrt(size)` is a float64
                self.values.append(x)
                x = x.source(0)
                continue
            if (found := scaled(x)) is None:
                return False
            self.values.append(x)
            x, factor, divides = found
            if isinstance(x.op, TanhOp):  # c * tanh(s) is a softcap of c on c * s
                if self.factors or divides or not 0 < (cap := _number(b, factor) or 0) < math.inf:
                    return False
                self.values.append(x)
                self.softcap, x = cap, x.source(0)
            self.factors.append((factor, divides))
        self.values.append(x)
        return bool(x.dtype.itemsize <= self.values[0].dtype.itemsize)
