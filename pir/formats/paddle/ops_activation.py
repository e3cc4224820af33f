"""Activation functions."""

from __future__ import annotations

from collections.abc import Callable

from pir.compose import activations
from pir.compose.sizes import per_channel
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.errors import LoadError
from pir.formats.paddle.rules import Node, rule

_PLAIN: dict[str, Callable[[Builder, Value], Value]] = {
    "relu": Builder.relu,
    "relu6": activations.relu6,
    "silu": activations.swish,
    "swish": activations.swish,
    "mish": activations.mish,
    "hardswish": activations.hard_swish,
    "softsign": activations.softsign,
    "logsigmoid": activations.log_sigmoid,
    "tanh_shrink": lambda b, x: x - b.tanh(x),
}


@rule(*_PLAIN, wide=True)
def plain(n: Node, x: Value) -> Value:
    return _PLAIN[n.name](n.b, x)


@rule("gelu", wide=True)
def gelu(n: Node, x: Value, *, approximate: bool = False) -> Value:
    return activations.gelu(n.b, x, approximate)


@rule("leaky_relu")
def leaky_relu(n: Node, x: Value, *, negative_slope: float = 0.02) -> Value:
    return activations.leaky_relu(n.b, x, negative_slope)


@rule("rrelu")
def rrelu(n: Node, x: Value, *, lower: float = 1 / 8, upper: float = 1 / 3, is_test: bool = False) -> Value:
    if not is_test:
        raise LoadError("it is random, as in training: call the model's eval() before exporting it")
    return activations.leaky_relu(n.b, x, (lower + upper) / 2)


@rule("prelu")
def prelu(n: Node, x: Value, alpha: Value, *, data_format: str = "NCHW", mode: str = "all") -> Value:
    if mode == "element":
        alpha = alpha.reshape(n.b.dims(x)[1:])
    elif mode == "channel":
        alpha = alpha.reshape(-1) if data_format.endswith("C") else per_channel(n.b, alpha.reshape(-1), x.rank)
    return activations.leaky_relu(n.b, x, alpha.reshape(()) if mode == "all" else alpha)


@rule("elu", "celu", wide=True)
def elu(n: Node, x: Value, *, alpha: float = 1.0) -> Value:
    return (activations.elu if n.name == "elu" else activations.celu)(n.b, x, alpha)


@rule("selu", wide=True)
def selu(n: Node, x: Value, *, scale: float = activations.SELU_SCALE, alpha: float = activations.SELU_ALPHA) -> Value:
    return activations.selu(n.b, x, alpha, scale)


@rule("hardsigmoid")
def hardsigmoid(n: Node, x: Value, *, slope: float = 0.2, offset: float = 0.5) -> Value:
    return activations.hard_sigmoid(n.b, x, slope, offset)


@rule("hardtanh")
def hardtanh(n: Node, x: Value, *, t_min: float = 0.0, t_max: float = 24.0) -> Value:
    return activations.hard_tanh(n.b, x, t_min, t_max)


@rule("hardshrink")
def hardshrink(n: Node, x: Value, *, threshold: float = 0.5) -> Value:
    return n.b.where(abs(x) < threshold, 0, x)


@rule("softshrink")
def softshrink(n: Node, x: Value, *, threshold: float = 0.5) -> Value:
    return activations.shrink(n.b, x, threshold, threshold)


@rule("softplus", wide=True)
def softplus(n: Node, x: Value, *, beta: float = 1.0, threshold: float = 20.0) -> Value:
    return activations.sharp_softplus(n.b, x, beta, threshold)


@rule("thresholded_relu")
def thresholded_relu(n: Node, x: Value, *, threshold: float = 1.0, value: float = 0.0) -> Value:
    return activations.threshold(n.b, x, threshold, value)


@rule("stanh", wide=True)
def stanh(n: Node, x: Value, *, scale_a: float = 0.67, scale_b: float = 1.7159) -> Value:
    return scale_b * n.b.tanh(scale_a * x)


@rule("swiglu", wide=True)
def swiglu(n: Node, x: Value, y: Value | None) -> Value:
    if y is None:
        half = n.b.dims(x)[-1] // 2
        x, y = x[..., :half], x[..., half:]
    return activations.swish(n.b, x) * y


@rule("maxout")
def maxout(n: Node, x: Value, *, groups: int, axis: int = 1) -> Value:
    axis, sizes = n.b.axis(axis, x.rank), n.b.dims(x)
    return x.reshape(*sizes[:axis], sizes[axis] // groups, groups, *sizes[axis + 1 :]).max(axis + 1)


@rule("softmax", "log_softmax")
def softmax(n: Node, x: Value, *, axis: int = -1) -> Value:
    return (n.b.softmax if n.name == "softmax" else n.b.log_softmax)(x, axis if x.rank else ())
