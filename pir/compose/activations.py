"""Activation functions. At a corner, each has the slope that PyTorch gives it."""

from __future__ import annotations

import math
from typing import Any

from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def leaky_relu(b: Builder, x: Value, slope: Any) -> Value:
    """`slope` is a number, or a tensor that broadcasts, as in PReLU."""
    return b.where(x > 0, x, x * slope)


def threshold(b: Builder, x: Value, limit: Any, otherwise: Any) -> Value:
    return b.where(x <= limit, otherwise, x)


def thresholded_relu(b: Builder, x: Value, limit: float) -> Value:
    """Unlike `threshold`, it gives 0 for NaN."""
    return b.where(x > limit, x, 0)


def elu(b: Builder, x: Value, alpha: float, rate: float = 1) -> Value:
    negative = b.where(x > 0, 0, x)  # it keeps inf out of the gradient
    return b.where(x > 0, x, alpha * b.expm1(negative if rate == 1 else negative * rate))


def celu(b: Builder, x: Value, alpha: float) -> Value:
    if not alpha:
        raise b.error("the alpha of a CELU cannot be 0")
    return elu(b, x, alpha, 1 / alpha)


def selu(b: Builder, x: Value, alpha: float = SELU_ALPHA, scale: float = SELU_SCALE) -> Value:
    return scale * elu(b, x, alpha)


def softplus(b: Builder, x: Value) -> Value:
    """`log(1 + exp(x))`, without overflow."""
    positive = x > 0
    return b.where(positive, x, 0) + b.log1p(b.exp(b.where(positive, -x, x)))


def sharp_softplus(b: Builder, x: Value, beta: float, limit: float) -> Value:
    """`softplus(beta * x) / beta`, or `x` where that product is over `limit`."""
    return b.where(x * beta > limit, x, softplus(b, x * beta) / beta)


def log_sigmoid(b: Builder, x: Value) -> Value:
    return -softplus(b, -x)


def softsign(b: Builder, x: Value) -> Value:
    return x / (1 + abs(x))


def mish(b: Builder, x: Value) -> Value:
    return x * b.tanh(softplus(b, x))


def swish(b: Builder, x: Value, alpha: float = 1.0) -> Value:
    return x * b.sigmoid(x if alpha == 1 else x * alpha)


def hard_tanh(b: Builder, x: Value, low: Any, high: Any) -> Value:
    """`x` within the bounds, with a slope of 0 on them."""
    x = b.where(x <= low, low, x)
    return b.where(x >= high, high, x)


def relu6(b: Builder, x: Value) -> Value:
    return hard_tanh(b, x, 0, 6)


def hard_sigmoid(b: Builder, x: Value, slope: float, offset: float) -> Value:
    return hard_tanh(b, x * slope + offset, 0, 1)


def hard_gate(b: Builder, x: Value) -> Value:
    """The hard sigmoid with corners at exactly -3 and 3, which a rounded slope of 1/6 would move."""
    return relu6(b, x + 3) * (1 / 6)


def hard_swish(b: Builder, x: Value) -> Value:
    return x * hard_gate(b, x)


def gelu(b: Builder, x: Value, approximate: bool = False) -> Value:
    if approximate:
        return 0.5 * x * (1 + b.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + b.erf(x * math.sqrt(0.5)))


def shrink(b: Builder, x: Value, limit: float, bias: float) -> Value:
    """0 within `limit` of 0, and elsewhere `x` moved toward 0 by `bias`."""
    return b.where(x < -limit, x + bias, b.where(x <= limit, 0, x - bias))
