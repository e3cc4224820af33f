"""Reductions and running totals beyond the core's."""

from __future__ import annotations

import math
from collections.abc import Callable

from pir.compose.sizes import flip, for_range
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Axes, Value
from pir.dialects.reduce import wide_dtype


def log_sum_exp_by(b: Builder, x: Value, fold: Callable[[Value, str], Value]) -> Value:
    """`log(sum(exp(x)))` without overflow. `fold(x, "max")` and `fold(x, "sum")` reduce, and keep the axes."""
    x = x.floating()
    wide = x.astype(wide_dtype(x.dtype))
    peak = fold(wide, "max")
    peak = b.where(abs(peak) < math.inf, peak, 0)
    return (b.log(fold(b.exp(wide - peak), "sum")) + peak).astype(x.dtype)


def log_sum_exp(b: Builder, x: Value, axis: Axes, keepdims: bool = False) -> Value:
    result = log_sum_exp_by(b, x, lambda y, how: getattr(y, how)(axis, True))
    return result if keepdims else b.squeeze(result, b.axes(axis, x.rank))


def scan(b: Builder, x: Value, axis: int, combine: Callable[[Value, Value], Value]) -> Value:
    """The running `combine(total, element)` along `axis`, each element included."""
    axis = b.axis(axis, x.rank)

    def step(i: Value, totals: Value) -> list[Value]:
        total = combine(b.index(totals, i, axis), b.index(x, i + 1, axis))
        return [b.set_slice(totals, {axis: slice(i + 1, i + 2)}, b.unsqueeze(total, axis))]

    return for_range(b, b.dims(x)[axis] - 1, [x], step)[0]


def running(b: Builder, x: Value, axis: int, how: str = "sum", exclusive: bool = False, reverse: bool = False) -> Value:
    """The running "sum" or "prod" along `axis`. With `exclusive`, an element does not count toward its own total."""
    axis = b.axis(axis, x.rank)
    x = flip(b, x, axis) if reverse else x
    if exclusive:
        shifted = b.pad(x, [(int(i == axis), 0) for i in range(x.rank)], int(how == "prod"))
        x = b.slice(shifted, {axis: slice(-1)})
    x = x.cumsum(axis) if how == "sum" else scan(b, x, axis, lambda total, element: total * element)
    return flip(b, x, axis) if reverse else x
