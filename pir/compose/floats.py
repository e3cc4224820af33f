"""Functions of floats that C's math library has, and the core lacks. Each has the right slope at its seams."""

from __future__ import annotations

import math

from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.math import AtanOp
from pir.dialects.types import F64


def sign_bit(x: Value) -> Value:
    """Whether `x` is negative, or is -0.0."""
    return (x < 0) | (1 / x < 0)


def logarithm(b: Builder, x: Value, base: int) -> Value:
    """It is exact at the powers of `base`, so that rounding it counts digits."""
    wide = x.astype(F64)
    near = b.log(wide) / math.log(base)
    whole = b.round(near)
    exact = (abs(whole) < math.inf) & (base**whole == wide)
    # What is added is flat: it moves the value to `whole`, and leaves the slope.
    error = b.round((whole - near) * 2.0**60) / 2.0**60
    return (near + b.where(exact, error, 0)).astype(x.dtype)


def log_add_exp(b: Builder, x: Value, y: Value) -> Value:
    gap = b.where(x == y, 0, x - y)  # equal infinities would give NaN
    return b.maximum(x, y) + b.log1p(b.exp(-abs(gap)))


def hypot(b: Builder, x: Value, y: Value) -> Value:
    """`sqrt(x * x + y * y)`, without overflow."""
    large, small = b.maximum(abs(x), abs(y)), b.minimum(abs(x), abs(y))
    ratio = small / b.where(large == 0, 1, large)
    return b.where((abs(x) == math.inf) | (abs(y) == math.inf), math.inf, large * b.sqrt(1 + ratio * ratio))


def angle(b: Builder, y: Value, x: Value) -> Value:
    """C's `atan2`. It divides the smaller by the larger, so that the slope is finite on both axes."""
    steep, left, below = abs(y) > abs(x), sign_bit(x), sign_bit(y)
    top, bottom = b.where(steep, x, y), b.where(steep, y, x)
    ratio = b.where(abs(top) == math.inf, b.sign(top) * b.sign(bottom), top / b.where(bottom == 0, 1, bottom))
    slope = b.emit(AtanOp, ratio)
    half_turn = b.where(below, b.constant(-math.pi, x.dtype), math.pi)
    return b.where(steep, half_turn / 2 - slope, b.where(left, half_turn + slope, slope))
