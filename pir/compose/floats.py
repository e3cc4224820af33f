"""Functions of single elements that the core lacks.

Where a function is smooth, each side of a `where` is the whole function, so that every derivative is right on the seam.
`abs` and `maximum` would not do there: their slopes at a tie are those of neither side.
"""

from __future__ import annotations

import math
from typing import Any

from pir.base.dtypes import is_complex, kind_of
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value


def sign_bit(x: Value) -> Value:
    """Whether `x` is negative, or is -0.0."""
    return (x < 0) | (1 / x < 0)


def copy_sign(b: Builder, x: Value, y: Value) -> Value:
    return b.where(sign_bit(y), -abs(x), abs(x))


def squared_size(x: Value) -> Value:
    """`abs(x) ** 2`, with no root to take."""
    return x.real * x.real + x.imag * x.imag if is_complex(x.dtype) else x * x


def step(b: Builder, x: Value, at_zero: Value) -> Value:
    """Heaviside's function. NaN gives 0."""
    return b.where(x == 0, at_zero, (x > 0).astype(x.dtype))


def larger_number(b: Builder, x: Value, y: Value) -> Value:
    """C's `fmax`: NaN only if both are."""
    return b.where((x >= y) | (y != y), x, y)


def smaller_number(b: Builder, x: Value, y: Value) -> Value:
    return b.where((x <= y) | (y != y), x, y)


def clamp(b: Builder, x: Value, low: Any, high: Any) -> Value:
    """`x` within the bounds, which may be None. On a bound, the whole gradient goes to `x`."""
    if low is not None:
        x = b.where((x >= low) | (x != x), x, low)
    if high is not None:
        x = b.where((x <= high) | (x != x), x, high)
    return x


def truncate(b: Builder, x: Value) -> Value:
    return b.where(x < 0, b.ceil(x), b.floor(x))


def round_to(b: Builder, x: Value, decimals: int) -> Value:
    scale = 10.0 ** min(abs(decimals), 308)
    return b.round(x * scale) / scale if decimals >= 0 else b.round(x / scale) * scale


def interpolate(b: Builder, start: Value, end: Value, weight: Value) -> Value:
    """It goes from the nearer end, and so is exact at both."""
    return b.where(abs(weight) < 0.5, start + (end - start) * weight, end - (end - start) * (1 - weight))


def power(b: Builder, x: Value, y: Value) -> Value:
    """An integer to a negative power is truncated, which leaves 0 unless the base is 1 or -1."""
    if kind_of(y.dtype) != "i" or (y.const is not None and (y.const >= 0).all()):
        return x**y
    return b.where((y >= 0) | (abs(x) == 1), x ** b.where(y < 0, y & 1, y), 0)


def root(b: Builder, x: Value, p: float = 2) -> Value:
    """`x ** (1 / p)`, with a slope of 0 at 0: the last step of a norm or a standard deviation."""
    safe = b.where(x == 0, 1, x)
    return b.where(x == 0, 0 if p > 0 else math.inf, b.sqrt(safe) if p == 2 else safe ** (1 / p))


def log_add_exp(b: Builder, x: Value, y: Value, base_two: bool = False) -> Value:
    high, low = b.where(x > y, x, y), b.where(x > y, y, x)
    endless = (x == y) & (abs(x) == math.inf)  # their gap would be NaN
    gap = b.where(endless, 0, low - high)
    rest = b.log1p(2**gap) / math.log(2) if base_two else b.log1p(b.exp(gap))
    return b.where(endless, b.maximum(x, y), high + rest)


def x_log_y(b: Builder, x: Value, y: Value) -> Value:
    """0 where `x` is, unless `y` is NaN."""
    unusable = (x == 0) & ((y <= 0) | (y == math.inf))
    return x * b.log(b.where(unusable, 1, y)) + 0.0  # never -0


def logit(b: Builder, x: Value, margin: float | None = None) -> Value:
    """`x` is first kept `margin` away from 0 and 1."""
    if margin is not None:
        x = clamp(b, x, margin, 1 - margin)
    return b.log(x / (1 - x))


def sinc(b: Builder, x: Value) -> Value:
    """`sin(pi x) / (pi x)`. Near 0 the slopes of that quotient cancel, so there it is a series."""
    angle = math.pi * x
    near = abs(angle) < 1
    small, large = b.where(near, angle, 0), b.where(near, 1, angle)
    series = b.constant(1, x.dtype)
    for n in range(18, 0, -2):
        series = 1 - series * (small * small) * (1 / (n * (n + 1)))
    return b.where(near, series, b.sin(large) / large)
