"""Activation functions."""

from __future__ import annotations

import math

from pir.compose import activations
from pir.compose.sizes import per_channel
from pir.dialects.building.value import Value
from pir.formats.torch.ops_math import unary
from pir.formats.torch.rules import Call, one_of, rule, scaled

unary("relu", lambda b, x: b.relu(x))
unary("relu6", activations.relu6)
unary("silu", activations.swish)
unary("selu", activations.selu)
unary("mish", activations.mish)
unary("log_sigmoid", activations.log_sigmoid)
unary("hardsigmoid", activations.hard_gate)
unary("hardswish", activations.hard_swish)
rule("hardtanh")(lambda n, x, /, min_val=-1, max_val=1: activations.hard_tanh(n.b, x, n.cast(min_val), n.cast(max_val)))
rule("celu")(lambda n, x, /, alpha=1.0: activations.celu(n.b, x, alpha))
rule("leaky_relu")(lambda n, x, /, negative_slope=0.01: activations.leaky_relu(n.b, x, negative_slope))
rule("threshold")(lambda n, x, threshold, value, /: activations.threshold(n.b, x, threshold, n.cast(value)))
rule("hardshrink")(lambda n, x, /, lambd=0.5: activations.shrink(n.b, x, lambd, 0))
rule("softshrink")(lambda n, x, /, lambd=0.5: activations.shrink(n.b, x, lambd, lambd))


@rule("gelu")
def gelu(n: Call, x: Value, /, approximate: str = "none") -> Value:
    return activations.gelu(n.b, x, one_of({"none": False, "tanh": True}, approximate, "approximate"))


@rule("elu")
def elu(n: Call, x: Value, /, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return scaled(activations.elu(n.b, x, alpha, input_scale), scale)


@rule("softplus")
def softplus(n: Call, x: Value, /, beta: float = 1, threshold: float = 20) -> Value:
    return activations.sharp_softplus(n.b, x, beta, threshold)


@rule("prelu")
def prelu(n: Call, x: Value, weight: Value, /) -> Value:
    slope = weight.reshape(()) if weight.size == 1 else per_channel(n.b, weight, x.rank)
    return activations.leaky_relu(n.b, x, slope)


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
