"""The tangent of one op. A tangent has the very shape of its value, and that of a tensor array is an array of those.

| Family | Rule |
|---|---|
| Linear | the op itself, on the tangents |
| Bilinear | the op on each tangent in turn, and the sum of the two |
| Elementwise | its `vjp`, since a diagonal matrix is its own transpose |
| Composite, with no `vjp` | that of its definition, which `prepare` has put in its place |
| Any other | the transpose of its `vjp` |

So a new op needs no entry here, unless one makes its tangent cheaper.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import cast

from xdsl.ir import SSAValue

from pir.dialects import math
from pir.dialects.array import ArrayCreateOp, ArrayOp
from pir.dialects.base import Op, ViewOp
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.calls import is_smooth
from pir.dialects.conv import ConvolutionOp
from pir.dialects.elementwise import CastOp, ElementwiseOp, PowOp
from pir.dialects.encoded import EncodedMatMulOp
from pir.dialects.fourier import FourierOp
from pir.dialects.index import GatherOp, ScatterOp
from pir.dialects.internal import CopyOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.logic import SelectOp
from pir.dialects.pool import SumPoolOp
from pir.dialects.program import Module
from pir.dialects.reduce import CumSumOp, ReduceSumOp
from pir.dialects.shape import ReshapeToOp
from pir.dialects.sizes import Size
from pir.dialects.slicing import ConcatOp, PadOp, SetSliceOp, WriteOp
from pir.dialects.types import ArrayType, TensorType, type_of
from pir.passes.analysis.symbolic import Shapes, same_shape
from pir.passes.autodiff.backward import Backward
from pir.passes.autodiff.transposing import transposed

LINEAR = (
    *(ViewOp, ReshapeToOp, CastOp, CopyOp, SelectOp, ArrayOp),
    *(SetSliceOp, ConcatOp, PadOp, GatherOp),
    *(ReduceSumOp, CumSumOp, SumPoolOp, FourierOp),
)
"""In all their floating-point operands together."""
BILINEAR = (MatMulOp, ConvolutionOp)
"""In their first two operands."""
STEEP = (PowOp, math.SqrtOp, math.CbrtOp, math.LogOp, math.Log2Op, math.Log10Op, math.AsinOp, math.AcosOp, math.AcoshOp)
"""Their slope is infinite at an everyday number, such as the 0 that a loop starts from. A tangent of 0 stays 0 there."""


class _Shapes(Shapes):
    """Goes on to learn the shapes of new ops."""

    def learn(self, op: Op) -> None:
        if isinstance(op, ElementwiseOp):
            for shape in self._infer(op):
                self._define(op.result, shape)

    def equate(self, value: SSAValue, like: SSAValue) -> None:
        self._shapes[value] = self[like]


class Forward(Backward):
    """The builder of tangents. It is also the one that a `vjp` gets, where a tangent is made of that."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._shapes: _Shapes = _Shapes(module.op)

    def insert(self, op: Op) -> list[Value]:
        self._shapes.learn(op)
        return super().insert(op)

    def dim(self, x: Value, axis: int) -> Value:
        """Asks `x` itself, since another value of that size may come later."""
        return Builder.dim(self, x, axis)

    def sizes(self, x: Value) -> Sequence[Size]:
        return self._shapes[x.ssa]

    def as_tangent(self, t: Value, x: Value) -> Value:
        """`t`, which is known to have the shape of `x`, under the type of `x`."""
        if not isinstance(x.type, TensorType) or not x.ranked:
            return t
        t = self.narrowed(t, x.type)
        self._shapes.equate(t.ssa, x.ssa)
        return t

    def zero_tangent(self, x: Value) -> Value:
        if isinstance(x.type, ArrayType):
            empty = self.emit(ArrayCreateOp, type=x.type)
            if x.type.empty or isinstance(x.op, ArrayCreateOp):
                return empty
            return self.repeat(self.length(x), [empty], lambda i, to: [self.append(to, self.zero_tangent(x[i]))])[0]
        if not x.ranked:
            return self.as_output(self.zero_gradient(x), x)
        return self.as_tangent(self.zeros_like(x), x)


def is_linear(op: Op) -> bool:
    return isinstance(op, LINEAR) or (isinstance(op, ScatterOp) and op.mode in ("set", "add"))


def tangents_of(b: Forward, op: Op, given: Mapping[int, Value], wanted: Sequence[int]) -> list[Value]:
    """Those of the `wanted` results. `given` has those of the operands that have one, by their place."""
    with b.ahead_of(cast(Op, op.next_op)), b.located(op.place):
        if is_linear(op):
            with b.ahead_of(op):  # so that it reads no size of a tensor that `op` has taken over
                every = _linear(b, op, given)
            found = [every[i] for i in wanted]
        elif isinstance(op, BILINEAR):
            found = [_sum([_again(b, op, {place: t})[0] for place, t in given.items()])]
        elif isinstance(op, EncodedMatMulOp):  # its rounding counts as the identity
            found = [b.emit(EncodedMatMulOp, given[0], *b.wrap(op.operands[1:]), encoding=op.encoding, exact=True)]
        elif isinstance(op, ElementwiseOp):
            found = [_sum([_times_slope(b, op, place, t) for place, t in given.items()])]
        else:
            found = transposed(b, op, given, wanted)
        results = b.wrap([op.results[i] for i in wanted])
        if isinstance(op, ElementwiseOp) and len(op.operands) > 1:
            found = [_spread(b, found[0], results[0])]
        return [b.as_tangent(t, y) for t, y in zip(found, results, strict=True)]


def _sum(terms: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, terms)


def _again(b: Forward, op: Op, others: Mapping[int, Value]) -> list[Value]:
    """`op`, with other operands in some places."""
    operands = [others[place].ssa if place in others else x for place, x in enumerate(op.operands)]
    types = None if isinstance(op, SelectOp) else [*map(type_of, op.results)]
    return b.insert(op.make(operands, op.settings, op.place, types=types))


def _linear(b: Forward, op: Op, given: Mapping[int, Value]) -> list[Value]:
    tangents = dict(given)
    for place, x in enumerate(b.wrap(op.operands)):
        if is_smooth(x.ssa) and place not in given:
            broadcasts = place > 0 and isinstance(op, WriteOp | SelectOp)
            tangents[place] = b.constant(0, x.dtype) if broadcasts else b.zero_tangent(x)
    return _again(b, op, tangents)


def _times_slope(b: Forward, op: Op, place: int, t: Value) -> Value:
    term = op.vjp(b, t, *b.wrap([op.result, *op.operands]))[place]
    assert isinstance(term, Value)
    if isinstance(op, STEEP) and not _is_gentle_power(b, op):
        return b.where((t == 0) & (term != term), 0, term)
    return term


def _is_gentle_power(b: Forward, op: Op) -> bool:
    exponent = b.of(op.operands[-1]).const if isinstance(op, PowOp) else None
    return exponent is not None and bool((exponent >= 1).all())


def _spread(b: Forward, t: Value, result: Value) -> Value:
    """The tangent of `x + y` must have the shape of the sum, also where only `x` has one."""
    return t if same_shape(b.sizes(t), b.sizes(result)) else b.broadcast_to(t, b.dims(result))
