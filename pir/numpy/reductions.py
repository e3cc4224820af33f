"""Reductions, running totals and statistics."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pir.base.dtypes import is_complex, is_inexact, kind_of, part_dtype
from pir.compose import floats
from pir.compose.indexing import sorted_part
from pir.compose.reductions import log_sum_exp, scan
from pir.compose.sizes import Size, along, at_least, is_number, require
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Axes, Value
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import BOOL, F64, I64, DType, as_dtype
from pir.numpy.operands import as_value, of_rank, on_axis, operand, promote, result_type, size_of, weak_type
from pir.numpy.table import one_of, rule
from pir.numpy.ufuncs import apply


def _count(b: Builder, a: Value, axis: Axes) -> Size:
    sizes = [b.dims(a)[i] for i in b.axes(axis, a.rank)]
    return math.prod(sizes[1:], start=sizes[0]) if sizes else 1


def _to_total(b: Builder, a: Value, dtype: Any) -> Value:
    """`a` in the dtype that its sums and products have."""
    if dtype is not None and as_dtype(dtype) == BOOL:
        raise b.error("`dtype=bool` is not supported for sums and products: use np.any or np.all")
    return a.astype({"b": I64, "i": I64, "u": np.uint64}.get(kind_of(a.dtype), a.dtype) if dtype is None else dtype)


@rule("sum", "ndarray.sum")
def total(b: Builder, a: Value, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return _to_total(b, a, dtype).sum(axis, keepdims)


@rule("prod", "ndarray.prod")
def _prod(b: Builder, a: Value, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return _to_total(b, a, dtype).prod(axis, keepdims)


def _extreme(how: str, ufunc: str) -> Callable[..., Value]:
    @rule(how, f"a{how}", f"ndarray.{how}")
    def extreme(b: Builder, a: Value, axis: Axes = None, *, keepdims: bool = False, initial: Any = None) -> Value:
        result = getattr(a, how)(axis, keepdims)
        if initial is not None:
            return apply(b, ufunc, result, of_rank(b, as_value(b, initial, a.dtype), 0, 0))
        return require(b, result, _count(b, a, axis) > 0, f"an empty array has no {ufunc}: give `initial`")

    @rule(f"arg{how}", f"ndarray.arg{how}")
    def position(b: Builder, a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
        result = getattr(a, f"arg{how}")(axis)
        return b.unsqueeze(result, b.axes(axis, a.rank)) if keepdims else result

    return extreme


largest, smallest = _extreme("max", "maximum"), _extreme("min", "minimum")


@rule("any", "ndarray.any")
def _any(b: Builder, a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return a.any(axis, keepdims)


@rule("all", "ndarray.all")
def _all(b: Builder, a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return a.all(axis, keepdims)


@rule("count_nonzero")
def _count_nonzero(b: Builder, a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return a.astype(BOOL).sum(axis, keepdims)


@rule("ptp")
def _ptp(b: Builder, a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return largest(b, a, axis, keepdims=keepdims) - a.min(axis, keepdims)


@rule("cumsum", "ndarray.cumsum")
def _cumsum(b: Builder, a: Value, axis: int | None = None, dtype: Any = None) -> Value:
    return _to_total(b, a, dtype).cumsum(axis)


@rule("cumprod", "ndarray.cumprod")
def _cumprod(b: Builder, a: Value, axis: int | None = None, dtype: Any = None) -> Value:
    return scan(b, *on_axis(b, _to_total(b, a, dtype), axis), "mul")


@rule("diff", views=True)
def _diff(b: Builder, a: Value, n: int = 1, axis: int = -1) -> Value:
    for _ in range(require(b, n, b.integer(n) >= 0, "the order of a difference is negative")):
        later, earlier = b.slice(a, {axis: slice(1, None)}), b.slice(a, {axis: slice(-1)})
        a = later != earlier if a.dtype == BOOL else later - earlier
    return a


# The methods of ufuncs, whose `axis` is 0 by default


def _log_sum_exp(b: Builder, a: Value, axis: Axes, keepdims: bool) -> Value:
    return log_sum_exp(b, a.astype(np.result_type(a.dtype, np.float16)), axis, keepdims)


def _enter_reduce(name: str, function: Callable[..., Value]) -> None:
    @rule(f"{name}.reduce")
    def reduce(b: Builder, array: Value, axis: Axes = 0, *, keepdims: bool = False) -> Value:
        return function(b, array, axis, keepdims=keepdims)


def _enter_accumulate(name: str, function: Callable[..., Value] | None = None) -> None:
    @rule(f"{name}.accumulate")
    def accumulate(b: Builder, array: Value, axis: int = 0) -> Value:
        axis = b.axis(axis, array.rank)
        return function(b, array, axis) if function else scan(b, array, axis, name.removesuffix("imum"))


_enter_reduce("add", total)
_enter_reduce("multiply", _prod)
_enter_reduce("maximum", largest)
_enter_reduce("minimum", smallest)
_enter_reduce("logical_or", _any)
_enter_reduce("logical_and", _all)
_enter_reduce("logaddexp", _log_sum_exp)
_enter_accumulate("add", _cumsum)
_enter_accumulate("multiply", _cumprod)
_enter_accumulate("maximum")
_enter_accumulate("minimum")


# Statistics


def _float_dtype(b: Builder, a: Value, dtype: Any) -> DType:
    if dtype is not None and not is_inexact(as_dtype(dtype)):
        raise b.error(f"`dtype={as_dtype(dtype)}` is not supported for statistics: they are floats")
    return as_dtype(dtype) if dtype is not None else a.dtype if is_inexact(a.dtype) else F64


@rule("mean", "ndarray.mean")
def _mean(b: Builder, a: Value, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return a.astype(_float_dtype(b, a, dtype)).mean(axis, keepdims)


@rule("var", "ndarray.var")
def _var(b: Builder, a: Value, axis: Axes = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Value:
    own = _float_dtype(b, a, dtype)
    x = a.astype(wide_dtype(own))
    centred = x - x.mean(axis, True)
    squares = floats.squared_size(centred)
    freedom = as_value(b, at_least(b, _count(b, a, axis) - ddof, 0), squares.dtype)
    return (squares.sum(axis, keepdims) / freedom).astype(own if dtype is not None else part_dtype(own))


@rule("std", "ndarray.std")
def _std(b: Builder, a: Value, axis: Axes = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Value:
    return floats.root(b, _var(b, a, axis, dtype, ddof=ddof, keepdims=keepdims))


@rule("average")
def _average(b: Builder, a: Value, axis: Axes = None, weights: Any = None, *, keepdims: bool = False) -> Value:
    if weights is None:
        return a.mean(axis, keepdims)
    a, weights, _ = promote(b, a, as_value(b, weights), 0.0 if is_inexact(a.dtype) else np.float64(0))
    axes = range(a.rank) if weights.rank == a.rank else [] if axis is None else b.axes(axis, a.rank)
    if weights.rank != a.rank and (weights.rank, len(axes)) != (1, 1):
        raise b.error("the weights must have the array's shape, or be a vector along `axis`")
    for size, i in zip(b.dims(weights), axes, strict=True):
        a = require(b, a, size == b.dims(a)[i], "the weights do not have the array's sizes")
    weights = weights if weights.rank == a.rank else along(b, weights, axes[0], a.rank)
    scale = weights.sum(axis, keepdims)
    return (a * weights).sum(axis, keepdims) / b.check(scale, scale != 0, "the weights sum to zero")


@rule("nansum")
def _nansum(b: Builder, a: Value, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return total(b, b.where(a == a, a, False), axis, dtype, keepdims=keepdims)


@rule("nanmean")
def _nanmean(b: Builder, a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    x = a.astype(wide_dtype(dtype := _float_dtype(b, a, None)))
    return (_nansum(b, x, axis, keepdims=keepdims) / (x == x).sum(axis, keepdims).astype(x.dtype)).astype(dtype)


def _enter_skipping(how: str, extreme: Callable[..., Value], neutral: float) -> None:
    @rule(f"nan{how}")
    def skipping(b: Builder, a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        if not is_inexact(a.dtype):
            return extreme(b, a, axis, keepdims=keepdims)
        result = extreme(b, b.where(a == a, a, neutral), axis, keepdims=keepdims)
        return b.where((a == a).any(axis, keepdims), result, math.nan)


_enter_skipping("max", largest, -math.inf)
_enter_skipping("min", smallest, math.inf)


@rule("cov")
def _cov(b: Builder, m: Value, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Value:
    def variables_of(x: Value) -> Value:
        if x.rank == 1 or rowvar:
            return x[None] if x.rank == 1 else x
        # NumPy's releases differ on whether to turn a single row.
        return require(b, x.T, b.dims(x)[0] != 1, "with `rowvar=False`, a matrix needs more than one row")

    given = promote(b, np.float64(0), *(as_value(b, x) for x in (m, y) if x is not None))[1:]
    x = b.concat([variables_of(of_rank(b, x, 1, 2)) for x in given])
    variables, count = b.dims(x)
    centred, lost = x - x.mean(1, True), int(not bias) if ddof is None else size_of(b, ddof)
    result = centred @ centred.T.conj() / as_value(b, at_least(b, count - lost, 0), F64)
    if is_number(variables, 1):
        return result[0, 0]
    return require(b, result, variables != 1, "one variable gives a scalar, but a rank cannot depend on the run")


@rule("corrcoef")
def _corrcoef(b: Builder, x: Value, y: Any = None, rowvar: bool = True) -> Value:
    if not (c := _cov(b, x, y, rowvar)).rank:
        return c / c
    deviations = b.sqrt(b.gather(c, [b.arange(b.dim(c, 0))] * 2).real)
    c = c / deviations[:, None] / deviations
    return b.complex(b.clip(c.real, -1, 1), b.clip(c.imag, -1, 1)) if is_complex(c.dtype) else b.clip(c, -1, 1)


def _order_statistic(b: Builder, a: Value, axis: Axes, keepdims: bool, read: Callable[[Value, Size], Value]) -> Value:
    """`read` gets the elements along `axis`, on the first axis, and their count. A NaN among them gives NaN."""
    axes, count = b.axes(axis, a.rank), _count(b, a, axis)
    x = b.transpose(a, [*axes, *(i for i in range(a.rank) if i not in axes)])
    if len(axes) != 1:
        x = x.reshape([count, *b.dims(x)[len(axes) :]])
    if keepdims:
        x = b.unsqueeze(x, [i + 1 for i in axes])
    x = require(b, x, count > 0, "an empty array has no median or quantile")
    result = read(x, count)
    return b.where((x == x).all(0), result, math.nan) if is_inexact(a.dtype) else result


@rule("median")
def _median(b: Builder, a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    def read(x: Value, count: Size) -> Value:
        return sorted_part(b, x, 0, (count - 1) // 2, 2 - count % 2).mean(0)

    return _order_statistic(b, a, axis, keepdims, read)


def _enter_quantile(name: str, whole: int) -> None:
    @rule(name)
    def quantile(
        b: Builder, a: Value, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
    ) -> Value:
        one_of(b, "method", method, "linear")
        if is_complex(a.dtype):
            raise b.error(f"np.{name} takes real numbers, not a {a.type}")
        q = operand(b, q)
        if whole == 1 and kind_of(as_value(b, q).dtype) != "f":  # NumPy's releases differ in the dtype that they give
            raise b.error("the `q` of np.quantile must be a float")
        dtype = result_type(b, a, q if weak_type(q) else q.floating(), 0.0)
        share = as_value(b, q, F64) / whole
        share = b.check(share, (share >= 0) & (share <= 1), f"the `q` of np.{name} is not between 0 and {whole}")

        def read(x: Value, count: Size) -> Value:
            position = share * (count - 1)
            below = b.floor(position).astype(I64)
            above = b.minimum(below + 1, count - 1)
            first = b.minimum(below.min(), count - 1)
            x = sorted_part(b, x, 0, first, b.maximum(above.max(), first) + 1 - first)
            low, high = x[below - first].floating(), x[above - first].floating()
            part = b.unsqueeze((position - below).astype(dtype), range(share.rank, low.rank))
            return floats.interpolate(b, low, high, part).astype(dtype)

        return _order_statistic(b, a, axis, keepdims, read)


_enter_quantile("quantile", 1)
_enter_quantile("percentile", 100)


@rule("bincount")
def _bincount(b: Builder, x: Value, /, weights: Any = None, minlength: Any = 0) -> Value:
    if kind_of(of_rank(b, x, 1, 1).dtype) == "f":
        raise b.error(f"np.bincount counts integers, not a {x.type}")
    x = b.check(x.astype(I64), x >= 0, "np.bincount found a negative element")
    amounts = b.constant(1) if weights is None else of_rank(b, as_value(b, weights, F64), 1, 1)
    if weights is not None:
        amounts = require(b, amounts, b.dims(amounts)[0] == b.dims(x)[0], "the weights do not have the array's size")
    return b.scatter(b.zeros([b.maximum(x.max() + 1, b.size_value(minlength))], amounts.dtype), [x], amounts, 0, "add")
