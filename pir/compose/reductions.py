"""Reductions and running totals beyond the core's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from pir.base.dtypes import is_complex
from pir.compose.floats import root, squared_size
from pir.compose.indexing import take_along
from pir.compose.sizes import flip, positions
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Axes, Value
from pir.dialects.overrides import StopGradientOp
from pir.dialects.reduce import wide_dtype
from pir.dialects.scan import ScanOp, scan_by


def log_sum_exp_by(b: Builder, x: Value, fold: Callable[[Value, str], Value]) -> Value:
    """`log(sum(exp(x)))` without overflow. `fold(x, "max")` and `fold(x, "sum")` reduce, and keep the axes."""
    if is_complex(x.dtype):
        raise b.error(f"the logarithm of a sum of exponentials takes real numbers, not a {x.type}")
    x = x.floating()
    wide = x.astype(wide_dtype(x.dtype))
    largest = fold(wide, "max")
    peak = b.emit(StopGradientOp, largest)  # any shift gives the same function
    endless = abs(peak) == math.inf  # the gaps would be NaN, and so would every slope
    # The sum is taken less 1, or terms far below the largest would be lost in it.
    top = (wide == peak).astype(wide.dtype)
    rest = fold(b.exp(b.where(endless, 0, wide - peak)) - top, "sum") + (fold(top, "sum") - 1)
    return b.where(endless, largest, b.log1p(rest) + peak).astype(x.dtype)


def log_sum_exp(b: Builder, x: Value, axis: Axes, keepdims: bool = False) -> Value:
    result = log_sum_exp_by(b, x, lambda y, how: getattr(y, how)(axis, True))
    return result if keepdims else b.squeeze(result, b.axes(axis, x.rank))


def p_norm_by(b: Builder, x: Value, p: float, fold: Callable[[Value, str], Value]) -> Value:
    """The `p`-norm, with a slope of 0 where it is 0. `fold` reduces by "sum", "max" or "min"."""
    if is_complex(x.dtype):
        return root(b, fold(squared_size(x), "sum")) if p == 2 else p_norm_by(b, abs(x), p, fold)
    x = x.floating()
    wide = x.astype(wide_dtype(x.dtype))
    if p == math.inf:
        result = b.relu(fold(abs(wide), "max"))  # that of nothing is 0
    elif p == -math.inf:
        result = fold(abs(wide), "min")
    elif p == 0:
        result = fold((wide != 0).astype(wide.dtype), "sum")
    elif p == 1:
        result = fold(abs(wide), "sum")
    elif p == 2:
        result = root(b, fold(wide * wide, "sum"))
    else:
        powers = b.where(wide == 0, 0 if p > 0 else math.inf, abs(b.where(wide == 0, 1, wide)) ** p)
        result = root(b, fold(powers, "sum"), p)
    return result.astype(x.dtype)


def p_norm(b: Builder, x: Value, p: float, axis: Axes, keepdims: bool = False) -> Value:
    return p_norm_by(b, x, p, lambda y, how: getattr(y, how)(axis, keepdims))


def scan(b: Builder, x: Value, axis: int, combine: str) -> Value:
    """The running total along `axis` by "mul", "max" or "min", each element included."""
    if is_complex(x.dtype):
        return scan_by(b, x, axis, functools.partial(b.emit, ScanOp.COMBINERS[combine]))
    return b.emit(ScanOp, x, axis=b.axis(axis, x.rank), combine=combine)


def running(b: Builder, x: Value, axis: int, how: str = "sum", exclusive: bool = False, reverse: bool = False) -> Value:
    """The running "sum" or "prod" along `axis`. With `exclusive`, an element does not count toward its own total."""
    axis = b.axis(axis, x.rank)
    x = flip(b, x, axis) if reverse else x
    if exclusive:
        shifted = b.pad(x, [(int(i == axis), 0) for i in range(x.rank)], int(how == "prod"))
        x = b.slice(shifted, {axis: slice(-1)})
    x = x.cumsum(axis) if how == "sum" else scan(b, x, axis, "mul")
    return flip(b, x, axis) if reverse else x


def running_extreme(b: Builder, x: Value, axis: int, largest: bool) -> tuple[Value, Value]:
    """The running maximum or minimum, and its position. The later of equals wins, and a NaN beats every number."""
    extremes = scan(b, x, axis, "max" if largest else "min")
    records = b.where((x == extremes) | (x != x), positions(b, b.dims(x)[axis], axis, x.rank), 0)
    latest = scan(b, records, axis, "max")
    return take_along(b, x, latest, axis), latest
