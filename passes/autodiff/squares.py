"""Takes the corner out of the square of a magnitude.

    %y = pir.pow (pir.abs %x), 2        becomes        %y = pir.mul %x, %x

`abs`, `hypot` and a 2-norm have a slope of 0 at their corner. The chain rule would then give their squares, which are
smooth, a second derivative of 0 there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pir.base.dtypes import kind_of
from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.control import walk
from pir.dialects.elementwise import AbsOp, CastOp, DivOp, MulOp, PowOp
from pir.dialects.logic import EqualOp, SelectOp
from pir.dialects.math import HypotOp, SqrtOp
from pir.dialects.program import Module
from pir.dialects.shape import RefineOp, ReshapeOp, SqueezeOp, UnsqueezeOp
from pir.dialects.types import type_of
from pir.passes.rewrite import replace

MOST_STEPS = 6
"""How many ops may lie between a magnitude and its square."""


class _Step(NamedTuple):
    """An op that scales, reshapes or widens its operand at `place`."""

    op: Op
    place: int

    def applied(self, b: Builder, x: Value) -> Value:
        operands = b.wrap(self.op.operands)
        operands[self.place] = x
        return b.emit(type(self.op), *operands, **self.op.settings)


def smooth_squares(module: Module) -> None:
    b = Builder(module)
    for op in [op for op in walk(module.body) if isinstance(op, MulOp | PowOp)]:
        if kind_of(type_of(op.result).dtype) == "f":
            with b.ahead_of(op):
                square = _smooth(b, op, *b.wrap(op.operands))
                if square is not None:
                    replace(op, [b.narrowed(square, type_of(op.result)).ssa])


def _is(x: Value, number: float) -> bool:
    return x.const is not None and x.const.size == 1 and x.const.item() == number


def _smooth(b: Builder, op: Op, x: Value, y: Value) -> Value | None:
    if isinstance(op, PowOp):
        return _square(b, x, []) if _is(y, 2) and y.rank <= x.rank else None
    if x.ssa is y.ssa:
        return _square(b, x, [])
    if isinstance(x.op, MulOp) and x.source(1).ssa is y.ssa:  # as in `0.5 * n * n`
        square = _square(b, y, [])
        return None if square is None else x.source(0) * square
    return None


def _radicand(x: Value) -> Value | None:
    """`s`, if `x` is `where(s == 0, 0, sqrt(where(s == 0, 1, s)))`: the last step of a norm."""
    if not (isinstance(x.op, SelectOp) and _is(x.source(1), 0) and isinstance(x.source(2).op, SqrtOp)):
        return None
    safe = x.source(2).source(0)
    if not isinstance(safe.op, SelectOp):
        return None
    s = safe.source(2)
    tests = x.source(0), safe.source(0)
    if all(isinstance(t.op, EqualOp) and t.source(0).ssa is s.ssa and _is(t.source(1), 0) for t in tests):
        return s
    return None


def _square(b: Builder, x: Value, steps: Sequence[_Step]) -> Value | None:
    """The square of what `steps` make of `x`, if that comes from a magnitude."""

    def through(y: Value, is_squared: bool = False) -> Value:
        for step in steps:
            y = step.applied(b, y)
            if is_squared and _scales(step):
                y = step.applied(b, y)
        return y

    op = x.op
    if kind_of(x.dtype) != "f" or len(steps) > MOST_STEPS:
        return None
    if isinstance(op, AbsOp):
        signed = through(x.source(0))
        return signed * signed
    if isinstance(op, HypotOp) and all(_scales(step) for step in steps):
        first, second = through(x.source(0)), through(x.source(1))
        return first * first + second * second
    radicand = _radicand(x)
    if radicand is not None:
        return through(radicand, is_squared=True)
    widens = isinstance(op, CastOp) and x.dtype.itemsize > x.source(0).dtype.itemsize
    if op is not None and (widens or isinstance(op, MulOp | DivOp | ReshapeOp | SqueezeOp | UnsqueezeOp | RefineOp)):
        for place in (0, 1) if isinstance(op, MulOp) else (0,):
            square = _square(b, x.source(place), [_Step(op, place), *steps])
            if square is not None:
                return square
    return None


def _scales(step: _Step) -> bool:
    return isinstance(step.op, MulOp | DivOp)
