"""The layers that ONNX Runtime's optimisers fuse: norms, activations and products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pir.compose import activations, norms
from pir.compose.codes import as_stored
from pir.compose.sizes import require
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.types import F32, I32
from pir.errors import LoadError
from pir.formats.onnx import ops_layers
from pir.formats.onnx.node import Node
from pir.formats.onnx.rules import MICROSOFT, Floats, Ints, choice, rule


def biased(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


@rule("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu(n: Node, x: Value, bias: Value | None = None) -> Value:
    return activations.gelu(n.b, biased(x, bias), n.op == "FastGelu")


@rule("QuickGelu", domain=MICROSOFT)
def quick_gelu(n: Node, x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(n.b, x, alpha)


@rule("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(n: Node, x: Value, bias: Value) -> Value:
    half = n.b.dims(x)[-1] // 2
    return (x[..., :half] + bias[:half]) * activations.gelu(n.b, x[..., half:] + bias[half:])


@rule("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(n: Node, x: Value, y: Value, bias: Value | None = None) -> Value:
    return activations.gelu(n.b, biased(ops_layers.matmul(n, x, y), bias), True)


def _inverse_rms(b: Builder, x: Value, axes: range, epsilon: float) -> Value:
    return (1 / b.sqrt((x * x).mean(axes, keepdims=True) + epsilon)).astype(F32)


@rule("SimplifiedLayerNormalization", dtypes=(1, None))
def simplified_norm(
    n: Node, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    result = ops_layers.rms_norm(n, x, scale, axis=axis, epsilon=epsilon)
    return [result, _inverse_rms(n.b, x, range(n.b.axis(axis, x.rank), x.rank), epsilon)] if n.wants(1) else [result]


@rule("SkipLayerNormalization", domain=MICROSOFT, dtypes=(0, None, None, 0))
def skip_norm(
    n: Node,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    b, total = n.b, biased(x + skip, bias)
    mean, variance = norms.moments(b, total, [-1])
    result = norms.layer_norm(b, total, [-1], scale, shift, epsilon)
    return [result, mean.astype(F32), (1 / b.sqrt(variance + epsilon)).astype(F32), total]


@rule("SkipSimplifiedLayerNormalization", domain=MICROSOFT, dtypes=(0, None, None, 0))
def skip_simplified_norm(
    n: Node, x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    b, total = n.b, biased(x + skip, bias)
    result = norms.rms_norm(b, total, [-1], epsilon) * scale
    inverse = _inverse_rms(b, total, range(total.rank - 1, total.rank), epsilon)
    return [result, b.zeros_like(inverse), inverse, total]


@rule("EmbedLayerNormalization", domain=MICROSOFT, dtypes=(2, None, 2))
def embed_norm(
    n: Node,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    b, (batch, length) = n.b, n.b.dims(ids)
    if (segment_ids is None) != (segments is None):
        raise LoadError("segment ids and a segment embedding must be given together")

    def rows(table: Value, indices: Value) -> Value:
        indices = require(b, indices, indices >= 0, "an id is negative")
        return n.gathered(as_stored(table), indices).astype(table.dtype)

    total = rows(words, ids) + rows(positions, b.arange(length) if position_ids is None else position_ids)
    if segments is not None and segment_ids is not None:
        total = total + rows(segments, segment_ids)
    lengths = b.zeros([batch], I32) if mask is None else (mask == 1).sum(-1).astype(I32)
    return [norms.layer_norm(b, total, [-1], scale, shift, epsilon), lengths, total]


@rule("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    n: Node,
    x: Value,
    y: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(operand: Value, swap: int, rows_first: int) -> Value:
        operand = n.transposed(operand, [*range(1, operand.rank - 1), 0, -1]) if rows_first else operand
        return ops_layers.swapped(n, operand) if swap else operand

    result = ops_layers.matmul(n, arranged(x, transA, transBatchA), arranged(y, transB, transBatchB))
    return result if alpha == 1 else result * alpha


_ACTIVATIONS: dict[str, tuple[Callable[..., Value], int]] = {
    "Relu": (Builder.relu, 0),
    "Tanh": (Builder.tanh, 0),
    "Sigmoid": (Builder.sigmoid, 0),
    "Softplus": (activations.softplus, 0),
    "Softsign": (activations.softsign, 0),
    "HardSwish": (activations.hard_swish, 0),
    "LeakyRelu": (activations.leaky_relu, 1),
    "Elu": (activations.elu, 1),
    "ThresholdedRelu": (activations.thresholded_relu, 1),
    "Selu": (activations.selu, 2),
    "HardSigmoid": (activations.hard_sigmoid, 2),
    "Clip": (Builder.clip, 2),
    "ScaledTanh": (lambda b, x, alpha, beta: alpha * b.tanh(beta * x), 2),
    "ParametricSoftplus": (lambda b, x, alpha, beta: alpha * activations.softplus(b, beta * x), 2),
}
"""Each function, and how many numbers it takes."""


def _activated(b: Builder, x: Value, name: str, numbers: list[Any]) -> Value:
    if not name:
        return x
    function, count = _ACTIVATIONS[choice(name, "the activation", *_ACTIVATIONS)]
    if len(numbers) < count:
        raise LoadError(f"the activation {name} needs {count} parameters, and has {len(numbers)}")
    return function(b, x, *numbers[:count])


@rule("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    n: Node,
    x: Value,
    y: Value,
    bias: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    result = ops_layers.gemm(n, x, y, bias, alpha=alpha, beta=beta, transA=transA, transB=transB)
    numbers = [activation_alpha, activation_gamma if activation == "Selu" else activation_beta]
    return _activated(n.b, result, activation, [number for number in numbers if number is not None])


@rule("FusedConv", domain=MICROSOFT)
def fused_conv(
    n: Node,
    x: Value,
    filters: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window: dict[str, Any] = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    result = ops_layers.conv(n, x, filters, bias, auto_pad=auto_pad, group=group, **window)
    return _activated(n.b, biased(result, residual), activation, list(activation_params))
