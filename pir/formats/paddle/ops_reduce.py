"""Ops along whole axes: reductions, norms and running totals."""

from __future__ import annotations

from pir.compose import reductions
from pir.dialects.building.value import Value
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import I64, DType
from pir.formats.paddle.rules import Ints, Node, Number, Numbers, rule


def reduced_axes(n: Node, x: Value, axis: Ints, reduce_all: bool = False) -> tuple[int, ...]:
    """No axes mean all. A scalar counts as having an axis 0."""
    return n.b.axes(None if reduce_all or not axis or not x.rank else axis, x.rank)


def _along(n: Node, x: Value, axis: int, flatten: bool = False) -> tuple[Value, int]:
    return (x.reshape(-1), 0) if flatten or not x.rank else (x, n.b.axis(axis, x.rank))


@rule("sum", "nansum")
def sum_(n: Node, x: Value, axis: Numbers, *, dtype: DType | None, keepdim: bool = False) -> Value:
    dtype = dtype or n.declared.dtype  # bools and narrow integers widen
    x = n.b.where(x != x, 0, x) if n.name == "nansum" else x
    return x.astype(dtype).astype(wide_dtype(dtype)).sum(reduced_axes(n, x, axis), keepdim).astype(dtype)


@rule("mean", "max", "min", "amax", "amin", "prod", "all", "any", wide=True)
def reduction(n: Node, x: Value, axis: Numbers, *, keepdim: bool = False, reduce_all: bool = False) -> Value:
    how = {"amax": "max", "amin": "min"}.get(n.name, n.name)
    return getattr(x, how)(reduced_axes(n, x, axis, reduce_all), keepdim).astype(n.declared.dtype)


@rule("mean_all")
def mean_all(n: Node, x: Value) -> Value:
    return x.mean()


@rule("logsumexp")
def logsumexp(n: Node, x: Value, *, axis: Ints = (), keepdim: bool = False, reduce_all: bool = False) -> Value:
    return reductions.log_sum_exp(n.b, x, reduced_axes(n, x, axis, reduce_all), keepdim)


@rule("p_norm", wide=True)
def p_norm(
    n: Node, x: Value, *, porder: float = 2.0, axis: int = -1, keepdim: bool = False, asvector: bool = False
) -> Value:
    return reductions.p_norm(n.b, x, porder, reduced_axes(n, x, [axis], asvector), keepdim)


@rule("frobenius_norm", wide=True)
def frobenius_norm(n: Node, x: Value, axis: Numbers, *, keep_dim: bool = False, reduce_all: bool = False) -> Value:
    return reductions.p_norm(n.b, x, 2, reduced_axes(n, x, axis, reduce_all), keep_dim)


@rule("dist", wide=True)
def dist(n: Node, x: Value, y: Value, *, p: float = 2.0) -> Value:
    return reductions.p_norm(n.b, x - y, p, None)


@rule("squared_l2_norm", wide=True)
def squared_l2_norm(n: Node, x: Value) -> Value:
    return (x * x).sum().reshape(1)


@rule("norm", wide=True)
def l2_normalize(n: Node, x: Value, *, axis: int, epsilon: float = 1e-10) -> tuple[Value, Value]:
    length = n.b.sqrt((x * x).sum(axis, keepdims=True) + epsilon)
    return x / length, length


@rule("argmax", "argmin")
def argmax(
    n: Node, x: Value, axis: Number, *, keepdims: bool = False, flatten: bool = False, dtype: DType = I64
) -> Value:
    rows, axis = _along(n, x, axis, flatten)
    result = (rows.argmax(axis) if n.name == "argmax" else rows.argmin(axis)).astype(dtype)
    return n.b.unsqueeze(result, range(x.rank) if flatten or not x.rank else axis) if keepdims else result


@rule("cumsum", wide=True)
def cumsum(
    n: Node, x: Value, axis: Number, *, flatten: bool = False, exclusive: bool = False, reverse: bool = False
) -> Value:
    result = reductions.running(n.b, *_along(n, x, axis, flatten), "sum", exclusive, reverse)
    return result if x.rank or flatten else result.reshape(())


@rule("cumprod", wide=True)
def cumprod(n: Node, x: Value, *, dim: int, exclusive: bool = False, reverse: bool = False) -> Value:
    return reductions.running(n.b, *_along(n, x, dim), "prod", exclusive, reverse).reshape(n.b.dims(x))


@rule("max_with_index", "min_with_index")
def with_index(n: Node, x: Value, dim: Number, *, keepdim: bool = False) -> tuple[Value, Value]:
    value, index = (x.max, x.argmax(dim)) if n.name == "max_with_index" else (x.min, x.argmin(dim))
    return value(dim, keepdim), n.b.unsqueeze(index, dim) if keepdim else index


@rule("cummax", "cummin")
def cummax(n: Node, x: Value, *, axis: int = -1, dtype: DType = I64) -> tuple[Value, Value]:
    extremes, latest = reductions.running_extreme(n.b, *_along(n, x, axis), n.name == "cummax")
    return extremes.reshape(n.b.dims(x)), latest.astype(dtype).reshape(n.b.dims(x))
