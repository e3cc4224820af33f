"""Activation functions."""

from __future__ import annotations

import math
from typing import Any

from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def leaky_relu(b: Builder, x: Value, slope: Any) -> Value:
    """`slope` is a number, or a tensor that broadcasts, as in PReLU."""
    return b.where(x < 0, x * slope, x)


def thresholded_relu(b: Builder, x: Value, threshold: float, otherwise: float = 0) -> Value:
    return b.where(x > threshold, x, otherwise)


def elu(b: Builder, x: Value, alpha: float) -> Value:
    return b.where(x > 0, x, alpha * b.expm1(b.minimum(x, 0)))  # the minimum keeps inf out of the gradient


def celu(b: Builder, x: Value, alpha: float) -> Value:
    return b.where(x > 0, x, alpha * b.expm1(b.minimum(x, 0) / alpha))


def selu(b: Builder, x: Value, alpha: float = SELU_ALPHA, scale: float = SELU_SCALE) -> Value:
    return scale * elu(b, x, alpha)


def softplus(b: Builder, x: Value) -> Value:
    """`log(1 + exp(x))`, without overflow."""
    positive = x > 0
    return b.where(positive, x, 0) + b.log1p(b.exp(b.where(positive, -x, x)))


def log_sigmoid(b: Builder, x: Value) -> Value:
    return -softplus(b, -x)


def softsign(b: Builder, x: Value) -> Value:
    return x / (1 + abs(x))


def mish(b: Builder, x: Value) -> Value:
    return x * b.tanh(softplus(b, x))


def swish(b: Builder, x: Value, alpha: float = 1.0) -> Value:
    return x * b.sigmoid(x * alpha)


def hard_sigmoid(b: Builder, x: Value, slope: float, offset: float) -> Value:
    return b.clip(x * slope + offset, 0, 1)


def hard_swish(b: Builder, x: Value) -> Value:
    return x * hard_sigmoid(b, x, 1 / 6, 0.5)


def gelu(b: Builder, x: Value, approximate: bool = False) -> Value:
    if approximate:
        return 0.5 * x * (1 + b.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + b.erf(x * math.sqrt(0.5)))


def shrink(b: Builder, x: Value, threshold: float, bias: float) -> Value:
    """0 within `threshold` of 0, and elsewhere `x` moved toward 0 by `bias`."""
    return b.where(x < -threshold, x + bias, b.where(x > threshold, x - bias, 0))
