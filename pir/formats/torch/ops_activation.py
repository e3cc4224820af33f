"""Activation functions. At a corner, each has the slope that PyTorch gives it."""

from __future__ import annotations

import math

from pir.compose import activations
from pir.compose.sizes import per_channel
from pir.dialects.building.value import Value
from pir.formats.torch.ops_math import unary
from pir.formats.torch.rules import Call, Scalar, one_of, rule, scaled


def _limited(x: Value, low: Scalar, high: Scalar) -> Value:
    b = x.builder
    low, high = (b.value(end).astype(x.dtype) for end in (low, high))
    return b.where(x <= low, low, b.where(x >= high, high, x))


unary("relu", lambda b, x: b.relu(x))
unary("relu6", lambda b, x: _limited(x, 0, 6))
unary("silu", lambda b, x: x * b.sigmoid(x))
unary("selu", activations.selu)
unary("mish", activations.mish)
unary("log_sigmoid", activations.log_sigmoid)
unary("hardsigmoid", lambda b, x: _limited(x + 3, 0, 6) / 6)
unary("hardswish", lambda b, x: x * _limited(x + 3, 0, 6) / 6)
rule("hardtanh")(lambda n, x, /, min_val=-1, max_val=1: _limited(x, min_val, max_val))
rule("celu")(lambda n, x, /, alpha=1.0: activations.celu(n.b, x, alpha))
rule("leaky_relu")(lambda n, x, /, negative_slope=0.01: n.b.where(x > 0, x, x * negative_slope))
rule("threshold")(lambda n, x, threshold, value, /: n.b.where(x <= threshold, n.cast(value), x))
rule("hardshrink")(lambda n, x, /, lambd=0.5: n.b.where(abs(x) <= lambd, 0, x))
rule("softshrink")(lambda n, x, /, lambd=0.5: n.b.where(abs(x) <= lambd, 0, x - n.b.sign(x) * lambd))


@rule("gelu")
def gelu(n: Call, x: Value, /, approximate: str = "none") -> Value:
    return activations.gelu(n.b, x, one_of({"none": False, "tanh": True}, approximate, "approximate"))


@rule("elu")
def elu(n: Call, x: Value, /, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    negative = n.b.expm1(scaled(n.b.where(x > 0, 0, x), input_scale))
    return scaled(n.b.where(x > 0, x, scaled(negative, alpha)), scale)


@rule("softplus")
def softplus(n: Call, x: Value, /, beta: float = 1, threshold: float = 20) -> Value:
    return n.b.where(scaled(x, beta) > threshold, x, scaled(activations.softplus(n.b, scaled(x, beta)), 1 / beta))


@rule("prelu")
def prelu(n: Call, x: Value, weight: Value, /) -> Value:
    slope = weight.reshape(()) if weight.size == 1 else per_channel(n.b, weight, x.rank)
    return n.b.where(x > 0, x, x * slope)


@rule("glu")
def glu(n: Call, x: Value, /, dim: int = -1) -> Value:
    half = n.b.dims(x)[dim] // 2
    return n.b.slice(x, {dim: slice(half)}) * n.b.sigmoid(n.b.slice(x, {dim: slice(half, None)}))


@rule("softmax _softmax special_softmax")
def softmax(n: Call, x: Value, /, dim: int) -> Value:
    return n.b.softmax(n.cast(x), n.axes(x, dim))


@rule("log_softmax _log_softmax special_log_softmax")
def log_softmax(n: Call, x: Value, /, dim: int) -> Value:
    return n.b.log_softmax(n.cast(x), n.axes(x, dim))


@rule("_safe_softmax")
def safe_softmax(n: Call, x: Value, /, dim: int) -> Value:
    """A row of nothing but -inf gives zeros."""
    hidden = (x == -math.inf).all(n.axes(x, dim), keepdims=True)
    return n.b.where(hidden, 0, softmax(n, n.b.where(hidden, 0, x), dim))
