"""Ops along whole axes: reductions, norms, running totals, sorting and searching."""

from __future__ import annotations

import math

from pir.dialects.types import I32, I64, DType
from pir.dialects.value import Value
from pir.formats.compose import indexing, norms, reductions, selection
from pir.formats.compose.sizes import along, for_range
from pir.formats.paddle.rules import Ints, Node, Number, Numbers, Size, rule


def _axes(n: Node, x: Value, axis: Ints, reduce_all: bool = False) -> tuple[int, ...]:
    """No axes mean all. A scalar counts as having an axis 0."""
    return n.b.axes(None if reduce_all or not axis or not x.rank else axis, x.rank)


def _along(n: Node, x: Value, axis: int, flatten: bool = False) -> tuple[Value, int]:
    return (x.reshape(-1), 0) if flatten or not x.rank else (x, n.b.axis(axis, x.rank))


@rule("sum", "nansum")
def sum_(n: Node, x: Value, axis: Numbers, *, dtype: DType | None, keepdim: bool = False) -> Value:
    dtype = dtype or n.declared.dtype  # bools and narrow integers widen
    x = n.b.where(x != x, 0, x) if n.name == "nansum" else x
    return x.astype(dtype).sum(_axes(n, x, axis), keepdim).astype(dtype)


@rule("mean", "max", "min", "amax", "amin", "prod", "all", "any")
def reduction(n: Node, x: Value, axis: Numbers, *, keepdim: bool = False, reduce_all: bool = False) -> Value:
    how = {"amax": "max", "amin": "min"}.get(n.name, n.name)
    return getattr(x, how)(_axes(n, x, axis, reduce_all), keepdim).astype(n.declared.dtype)


@rule("mean_all")
def mean_all(n: Node, x: Value) -> Value:
    return x.mean()


@rule("logsumexp")
def logsumexp(n: Node, x: Value, *, axis: Ints = (), keepdim: bool = False, reduce_all: bool = False) -> Value:
    return reductions.log_sum_exp(n.b, x, _axes(n, x, axis, reduce_all), keepdim)


def _norm(n: Node, x: Value, axes: Ints, p: float, keepdim: bool) -> Value:
    if p == 0:
        return (x != 0).astype(x.dtype).sum(axes, keepdim)
    if math.isinf(p):
        return abs(x).max(axes, keepdim) if p > 0 else abs(x).min(axes, keepdim)
    result = norms.lp_norm(n.b, x, axes, p)
    return result if keepdim else n.b.squeeze(result, axes)


@rule("p_norm")
def p_norm(
    n: Node, x: Value, *, porder: float = 2.0, axis: int = -1, keepdim: bool = False, asvector: bool = False
) -> Value:
    return _norm(n, x, _axes(n, x, [axis], asvector), porder, keepdim)


@rule("frobenius_norm")
def frobenius_norm(n: Node, x: Value, axis: Numbers, *, keep_dim: bool = False, reduce_all: bool = False) -> Value:
    return _norm(n, x, _axes(n, x, axis, reduce_all), 2, keep_dim)


@rule("dist")
def dist(n: Node, x: Value, y: Value, *, p: float = 2.0) -> Value:
    return _norm(n, gap := x - y, range(gap.rank), p, False)


@rule("squared_l2_norm")
def squared_l2_norm(n: Node, x: Value) -> Value:
    return (x * x).sum().reshape(1)


@rule("norm")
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


@rule("cumsum")
def cumsum(
    n: Node, x: Value, axis: Number, *, flatten: bool = False, exclusive: bool = False, reverse: bool = False
) -> Value:
    result = reductions.running(n.b, *_along(n, x, axis, flatten), "sum", exclusive, reverse)
    return result if x.rank or flatten else result.reshape(())


@rule("cumprod")
def cumprod(n: Node, x: Value, *, dim: int, exclusive: bool = False, reverse: bool = False) -> Value:
    return reductions.running(n.b, *_along(n, x, dim), "prod", exclusive, reverse).reshape(n.b.dims(x))


@rule("argsort")
def argsort(n: Node, x: Value, *, axis: int = -1, descending: bool = False) -> tuple[Value, Value]:
    if not x.rank:
        return x, n.b.constant(0)
    order = x.argsort(axis, descending)
    return indexing.take_along(n.b, x, order, axis), order


@rule("topk")
def topk(n: Node, x: Value, k: Size, *, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    return indexing.top_k(n.b, x, k, axis, largest) if x.rank else (x, n.b.constant(0))


@rule("kthvalue")
def kthvalue(n: Node, x: Value, *, k: int = 1, axis: int = -1, keepdim: bool = False) -> tuple[Value, ...]:
    parts = (n.b.index(part, -1, axis) for part in indexing.top_k(n.b, x, k, axis, largest=False))
    return tuple(n.b.unsqueeze(part, axis) if keepdim else part for part in parts)


@rule("max_with_index", "min_with_index")
def with_index(n: Node, x: Value, dim: Number, *, keepdim: bool = False) -> tuple[Value, Value]:
    value, index = (x.max, x.argmax(dim)) if n.name == "max_with_index" else (x.min, x.argmin(dim))
    return value(dim, keepdim), n.b.unsqueeze(index, dim) if keepdim else index


@rule("unique")
def unique(n: Node, x: Value, *, axis: Ints = (), dtype: DType = I64) -> tuple[Value, ...]:
    values, *rest = selection.unique(n.b, x, n.b.axis(axis[0], x.rank) if axis else None)
    return values, *(part.astype(dtype) for part in rest)


@rule("searchsorted")
def searchsorted(n: Node, table: Value, x: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    """A binary search of all of `x` at once, in steps that halve."""
    b, length = n.b, n.b.dim(table, -1)
    rows = [along(b, b.arange(size), axis, x.rank) for axis, size in enumerate(b.dims(table)[:-1])]
    bits = ((length >> b.arange(63)) > 0).sum()

    def step(i: Value, passed: Value) -> list[Value]:
        further = passed + (1 << (bits - 1 - i))
        entry = b.gather(table, [*rows, b.minimum(further, length) - 1])
        return [b.where((further <= length) & ~(entry > x if right else entry >= x), further, passed)]

    return for_range(b, bits, [b.zeros(b.dims(x), I64)], step)[0].astype(I32 if out_int32 else I64)
