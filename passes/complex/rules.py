"""What each op on complex values is in real ops.

A rule gets a `Split` for each complex operand, and a `Value` for any other. For a complex result it gives `Parts` or pairs.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from xdsl.ir import SSAValue

from pir.base.dtypes import as_pairs, part_dtype
from pir.dialects import array, complex, factorisation, index, logic, overrides, reduce, shape, slicing, sorting
from pir.dialects import elementwise as ew
from pir.dialects import math as real
from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.constant import ConstantOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.types import BOOL
from pir.passes.complex import parts, systems
from pir.passes.complex.forms import Split, part_type
from pir.passes.complex.parts import Parts

Made = Value | Parts
Rule = Callable[..., Made | Sequence[Made]]

RULES: dict[type[Op], Rule] = {}
"""A rule serves the subclasses too."""


def rule_for(op: Op) -> Rule | None:
    return next((RULES[base] for base in type(op).__mro__ if base in RULES), None)


def _rule(*kinds: type[Op]) -> Callable[[Rule], Rule]:
    def enter(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return enter


def _filler(x: Value) -> np.ndarray | None:
    """The one number that `x` repeats, if that is known."""
    while isinstance(x.op, shape.BroadcastOp):
        x = x.source(0)
    return x.const if x.const is not None and x.const.size == 1 else None


# Elementwise

_FORMULAS: dict[type[Op], Callable[..., Made]] = {
    ew.AddOp: operator.add,
    ew.SubOp: operator.sub,
    ew.NegOp: operator.neg,
    ew.AbsOp: abs,
    ew.SignOp: parts.sign,
    ew.PowOp: parts.power,
    ew.MaxOp: parts.maximum,
    ew.MinOp: parts.minimum,
    complex.RealOp: lambda z: z.re,
    complex.ImagOp: lambda z: z.im,
    complex.ConjugateOp: parts.conjugate,
    logic.SelectOp: parts.where,
    logic.EqualOp: parts.equal,
    logic.NotEqualOp: lambda x, y: ~parts.equal(x, y),
    logic.LessOp: parts.less,
    logic.LessEqualOp: parts.less_equal,
    logic.GreaterOp: lambda x, y: parts.less(y, x),
    logic.GreaterEqualOp: lambda x, y: parts.less_equal(y, x),
    real.SqrtOp: parts.sqrt,
    real.ExpOp: parts.exp,
    real.Expm1Op: parts.expm1,
    real.LogOp: parts.log,
    real.Log2Op: parts.log2,
    real.Log10Op: parts.log10,
    real.Log1pOp: parts.log1p,
    real.SinOp: parts.sin,
    real.CosOp: parts.cos,
    real.TanOp: parts.tan,
    real.SinhOp: parts.sinh,
    real.CoshOp: parts.cosh,
    real.TanhOp: parts.tanh,
    real.AsinOp: parts.asin,
    real.AcosOp: parts.acos,
    real.AtanOp: parts.atan,
    real.AsinhOp: parts.asinh,
    real.AcoshOp: parts.acosh,
    real.AtanhOp: parts.atanh,
}


@_rule(*_FORMULAS)
def _formula(b: Builder, op: Op, *operands: Split | Value) -> Made:
    return _FORMULAS[type(op)](*(x.parts if isinstance(x, Split) else x for x in operands))


def _factor(b: Builder, x: Split) -> Parts:
    """Each part of a product has the shape of both real parts, so the imaginary part of a real factor can be one 0."""
    z = x.parts
    filler = _filler(z.im)
    return z if filler is None else Parts(z.re, b.constant(filler.reshape(())))


def _is_real(z: Parts) -> bool:
    return _filler(z.im) == 0


@_rule(ew.MulOp)
def _multiply(b: Builder, op: Op, x: Split, y: Split) -> Parts:
    if _is_real(x.parts) and _is_real(y.parts):
        return x.parts * y.parts
    return _factor(b, x) * _factor(b, y)


@_rule(ew.DivOp)
def _divide(b: Builder, op: Op, x: Split, y: Split) -> Parts:
    if not _is_real(y.parts):
        return _factor(b, x) / y.parts
    z, size = x.parts, y.parts.re + 0.0  # what is left of Smith's way, down to its NaNs and the signs of its zeros
    zero = b.where(size < 0, b.constant(-0.0, size.dtype), 0.0)
    return Parts((z.re + z.im * zero) / size, (z.im - z.re * zero) / size)


@_rule(ew.CastOp)
def _cast(b: Builder, op: ew.CastOp, x: Split | Value) -> Made:
    if isinstance(x, Value):
        re = x.astype(part_dtype(op.to))
        return Parts(re, b.zeros_like(re))
    if op.to == BOOL:
        return ~parts.is_zero(x.parts)
    return x.parts.each(lambda part: part.astype(part_dtype(op.to)))


def _sources_of_shape(x: Value, depth: int = 4) -> set[tuple[SSAValue, bool]]:
    """Values whose shapes decide that of `x`. Most parts that are joined again were taken from one complex value."""
    op = x.op
    if not x.rank:
        return set()
    if depth and isinstance(op, ew.ElementwiseOp):
        return set().union(*(_sources_of_shape(x.source(i), depth - 1) for i in range(len(op.operands))))
    if depth and isinstance(op, index.ScatterOp | slicing.SetSliceOp):
        return _sources_of_shape(x.source(0), depth - 1)
    is_part = isinstance(op, slicing.IndexOp) and op.axis == x.rank and x.source(0).shape[-1] == 2
    return {(x.source(0).ssa, is_part) if is_part else (x.ssa, is_part)}


def _stretched(b: Builder, size: Value | int, other: Value | int) -> Value | int:
    """What the two broadcast to, if they do."""
    if isinstance(size, int):
        return other if size == 1 else size
    if isinstance(other, int):
        return size if other == 1 else other
    return b.where(size == 1, other, size)


@_rule(complex.ComplexOp)
def _complex(b: Builder, op: Op, re: Value, im: Value) -> Parts:
    if (re.size is not None and re.type == im.type) or _sources_of_shape(re) == _sources_of_shape(im):
        return Parts(re, im)
    rank = max(re.rank, im.rank)
    shapes = [[1] * (rank - part.rank) + b.dims(part) for part in (re, im)]
    sizes = [_stretched(b, *pair) for pair in zip(*shapes, strict=True)]
    return Parts(re, im).each(lambda part: b.broadcast_to(part, sizes))


@_rule(ConstantOp)
def _constant(b: Builder, op: ConstantOp) -> Parts:
    pairs = as_pairs(op.array)
    return Parts(b.constant(pairs[..., 0].copy()), b.constant(pairs[..., 1].copy()))


_rule(complex.ToPairsOp)(lambda b, op, x: x.pairs)
_rule(complex.FromPairsOp)(lambda b, op, x: x)


# Ops that treat the two parts alike


@_rule(real.RoundOp, index.GatherOp, slicing.PadOp, shape.ReshapeToOp, reduce.ReduceSumOp, reduce.CumSumOp)
@_rule(array.ArrayReadOp, array.ArrayEditOp, array.ArrayJoinOp)
def _on_parts(b: Builder, op: Op, *operands: Split | Value) -> list[Parts]:
    def apply(name: str) -> list[Value]:
        given = [getattr(x.parts, name) if isinstance(x, Split) else x for x in operands]
        return b.emit_all(type(op), *given, **op.settings)

    return list(map(Parts, apply("re"), apply("im")))


@_rule(overrides.IncomingOp, overrides.CustomGradientOp)
def _on_pairs(b: Builder, op: Op, *operands: Split | Value) -> list[Value]:
    """Axes count from the front, so most ops need not know of the last."""
    return b.emit_all(type(op), *(x.pairs if isinstance(x, Split) else x for x in operands), **op.settings)


@_rule(slicing.SliceOp, slicing.IndexOp, slicing.ConcatOp, shape.SqueezeOp, shape.UnsqueezeOp)
@_rule(shape.CheckOp, shape.BarrierOp, overrides.StopGradientOp)
def _on_either(b: Builder, op: Op, *operands: Split | Value) -> Made | Sequence[Made]:
    is_paired = all(x.is_paired for x in operands if isinstance(x, Split))
    return (_on_pairs if is_paired else _on_parts)(b, op, *operands)


@_rule(shape.ReshapeOp, shape.BroadcastOp)
def _sized(b: Builder, op: Op, x: Split, *sizes: Value) -> Made | Sequence[Made]:
    return b.emit(type(op), x.pairs, *sizes, 2) if x.is_paired else _on_parts(b, op, x, *sizes)


@_rule(shape.TransposeOp)
def _transpose(b: Builder, op: shape.TransposeOp, x: Split) -> Made | Sequence[Made]:
    return b.transpose(x.pairs, [*op.perm, len(op.perm)]) if x.is_paired else _on_parts(b, op, x)


@_rule(shape.RefineOp)
def _refine(b: Builder, op: shape.RefineOp, x: Split) -> Made:
    if x.is_paired:
        return b.narrowed(x.pairs, complex.pairs_type(op.type))
    return x.parts.each(lambda part: b.narrowed(part, part_type(op.type)))


@_rule(shape.DimOp)
def _dim(b: Builder, op: shape.DimOp, x: Split) -> Value:
    return b.dim(x.pairs if x.is_paired else x.parts.re, op.axis)


@_rule(shape.ShapeOp, array.ArrayLengthOp)
def _measure(b: Builder, op: Op, x: Split) -> Value:
    return b.emit(type(op), x.parts.re)


@_rule(array.ArrayCreateOp)
def _create(b: Builder, op: array.ArrayCreateOp) -> Parts:
    return Parts(*(b.emit(array.ArrayCreateOp, type=part_type(op.type)) for _ in range(2)))


# Updates. Those of pairs write each part straight to its place.


def _is_updated_in_pairs(op: Op, x: Split) -> bool:
    """A new array, such as `np.zeros` gives, has no memory yet. In pairs it can leave the program with no copy."""
    return x.is_paired or isinstance(op.operands[0].owner, shape.BroadcastOp)


@_rule(slicing.SetSliceOp)
def _set_slice(b: Builder, op: slicing.SetSliceOp, x: Split, update: Split, *bounds: Value) -> Made | Sequence[Made]:
    if not _is_updated_in_pairs(op, x):
        return _on_parts(b, op, x, update, *bounds)
    if update.is_paired and update.pairs.rank > 1:
        return _on_pairs(b, op, x, update, *bounds)
    pairs, path = x.pairs, op.path(bounds)
    last = pairs.rank - 1 - len(op.indexed)
    for place, part in enumerate((update.parts.re, update.parts.im)):
        pairs = slicing.with_part(b, pairs, [*path, slicing.Step(last, [b.constant(place)])], part)
    return pairs


@_rule(index.ScatterOp)
def _scatter(b: Builder, op: index.ScatterOp, x: Split, updates: Split, *indices: Value) -> Made | Sequence[Made]:
    if not _is_updated_in_pairs(op, x):
        return _on_parts(b, op, x, updates, *indices)
    if op.axis + len(indices) < x.pairs.rank - 1:
        return _on_pairs(b, op, x, updates, *indices)
    pairs = x.pairs
    for place, part in enumerate((updates.parts.re, updates.parts.im)):
        pairs = b.scatter(pairs, [*indices, place], part, op.axis, op.mode)
    return pairs


# Reductions and orders


@_rule(reduce.ReduceProdOp)
def _product(b: Builder, op: reduce.ReduceProdOp, x: Split) -> Parts:
    sizes = b.dims(x.parts.re)
    kept = [axis for axis in range(len(sizes)) if axis not in op.axes]
    count, rest = b.count(x.parts.re, op.axes), [sizes[axis] for axis in kept]
    rows = x.parts.each(lambda part: b.transpose(part, [*op.axes, *kept]).reshape([count, *rest]))

    def trip(i: Value, re: Value, im: Value) -> list[Value]:
        total = Parts(re, im) * rows.each(lambda part: part[i])
        return [i + 1 < count, i + 1, total.re, total.im]

    total = [b.ones(rest, rows.re.dtype), b.zeros(rest, rows.re.dtype)]
    if rows.re.shape[0] != 0:  # a loop's body could not be built
        total = b.loop(count > 0, [b.constant(0), *total], trip)[1:]
    return Parts(*total).each(lambda part: b.unsqueeze(part, op.axes) if op.keepdims else part)


def _at_extreme(b: Builder, z: Parts, axes: Sequence[int], highest: bool) -> tuple[Value, Parts]:
    """Whether each element is the extreme or a NaN, and the extreme, with its axes kept."""
    reduced = functools.partial(Value.max if highest else Value.min, axis=axes, keepdims=True)
    is_nan = parts.is_nan(z)
    re = reduced(b.where(is_nan, math.nan, z.re))
    im = reduced(b.where((z.re == re) | is_nan, z.im, -math.inf if highest else math.inf))
    return is_nan | parts.equal(z, Parts(re, im)), Parts(re, im)


@_rule(reduce.ReduceExtremeOp)
def _extreme(b: Builder, op: reduce.ReduceExtremeOp, x: Split) -> Parts:
    extreme = _at_extreme(b, x.parts, op.axes, op.COMBINE == "max")[1]
    return extreme if op.keepdims else extreme.each(lambda part: b.squeeze(part, op.axes))


@_rule(reduce.ArgExtremeOp)
def _position(b: Builder, op: reduce.ArgExtremeOp, x: Split) -> Value:
    return _at_extreme(b, x.parts, [op.axis], op.BEATS == "gt")[0].argmax(op.axis)


@_rule(sorting.ArgSortOp)
def _order(b: Builder, op: sorting.ArgSortOp, x: Split) -> Value:
    """One stable sort for each key, the least important first. NumPy puts a NaN in either part last."""
    z, sizes = x.parts, b.dims(x.parts.re)
    grid = [b.unsqueeze(b.arange(size), range(1, len(sizes) - axis)) for axis, size in enumerate(sizes)]
    order = z.im.argsort(op.axis, op.descending)
    for key in z.re, parts.is_nan(z):
        places = [*grid[: op.axis], order, *grid[op.axis + 1 :]]
        places[op.axis] = b.gather(key, places).argsort(op.axis, op.descending)
        order = b.gather(order, places)
    return order


# Linear algebra


@_rule(MatMulOp)
def _matmul(b: Builder, op: Op, left: Split, right: Split) -> Parts:
    x, y = left.parts, right.parts
    if _is_real(x):
        return y.each(lambda part: x.re @ part)
    if _is_real(y):
        return x.each(lambda part: part @ y.re)
    return Parts(x.re @ y.re - x.im @ y.im, x.re @ y.im + x.im @ y.re)


_rule(factorisation.SolveOp)(lambda b, op, a, y: systems.solve(b, a.parts, y.parts))
_rule(factorisation.SolveTriangularOp)(lambda b, op, a, y: systems.solve_triangular(b, a.parts, y.parts, op.lower))
_rule(factorisation.CholeskyOp)(lambda b, op, a: systems.cholesky(b, a.parts))
