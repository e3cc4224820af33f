"""ONNX Runtime's mixtures of experts. Only the chosen experts run, each on all its tokens at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from pir.compose import activations, codes, indexing, quantised
from pir.dialects.building.builder import Builder
from pir.dialects.building.experts import Expert, routed
from pir.dialects.building.value import Value
from pir.dialects.quantised import U8
from pir.errors import LoadError
from pir.formats.onnx.node import Node
from pir.formats.onnx.rules import MICROSOFT, choice, refuse, rule

Maybe = Value | None


class _Gate(NamedTuple):
    """The activation between an expert's two layers."""

    kind: str
    fusion: int
    alpha: float
    beta: float
    limit: float

    def apply(self, b: Builder, x: Value) -> Value:
        if self.kind != "swiglu":
            plain: dict[str, Callable[[], Value]] = {
                "relu": lambda: b.relu(x),
                "gelu": lambda: activations.gelu(b, x, approximate=True),
                "silu": lambda: activations.swish(b, x),
                "identity": lambda: x,
            }
            return plain[choice(self.kind, "'activation_type'", *plain, "swiglu")]()
        refuse(swiglu_fusion=self.fusion not in (1, 2))
        half = b.dims(x)[1] // 2
        gate, linear = (x[:, 0::2], x[:, 1::2]) if self.fusion == 1 else (x[:, :half], x[:, half:])
        if self.limit < math.inf:
            gate, linear = b.minimum(gate, self.limit), b.clip(linear, -self.limit, self.limit)
        return activations.swish(b, gate, self.alpha) * (linear + self.beta)


def _mixed(b: Builder, x: Value, choices: Value, shares: Value, first: Expert, gate: _Gate, second: Expert) -> Value:
    """`choices` and `shares` have a row for each token."""
    (*lead, width), (count, k) = b.dims(x), b.dims(choices)
    tokens = b.check(x, math.prod(lead) == b.size_value(count), "'router_probs' must have one row for each token")

    def expert(rows: Value, number: Value) -> Value:
        return second(gate.apply(b, first(rows, number)), number)

    out = routed(b, tokens.reshape(count, width), choices.reshape(-1), expert, width, b.arange(count * k) // k)
    return (out.reshape(count, k, width) * shares[:, :, None]).sum(1).reshape(*lead, width)


def _top(b: Builder, scores: Value, k: int) -> tuple[Value, Value]:
    if scores.rank != 2 or k < 1:
        raise LoadError(f"cannot choose {k} experts for each token by a {scores.type}")
    return indexing.top_k(b, scores, k)


def _biased(product: Value, bias: Maybe, number: Value) -> Value:
    return product if bias is None else product + codes.as_stored(bias)[number].astype(product.dtype)


def _float_layer(weights: Value, bias: Maybe) -> Expert:
    stack = codes.as_stored(weights)
    if stack.rank != 3:
        raise LoadError(f"the experts' weights must have rank 3, and are a {stack.type}")
    return lambda rows, number: _biased(rows @ stack[number].T.astype(rows.dtype), bias, number)


@rule("MoE", domain=MICROSOFT)
def mixture(
    n: Node,
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_bias: Value | None = None,
    *,
    k: int = 1,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Value:
    """In spite of its name, `router_probs` holds logits."""
    refuse(fc3_weights=fc3_weights, fc3_bias=fc3_bias, use_sparse_mixer=use_sparse_mixer)
    refuse(swiglu_limit_after_activation=swiglu_limit_after_activation)
    b, gate = n.b, _Gate(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    logits, choices = _top(b, router_probs, k)
    shares = (
        b.softmax(logits) if normalize_routing_weights else indexing.take_along(b, b.softmax(router_probs), choices, 1)
    )
    return _mixed(b, x, choices, shares, _float_layer(fc1_weights, fc1_bias), gate, _float_layer(fc2_weights, fc2_bias))


def _block_layer(n: Node, weights: Value, scales: Maybe, bias: Maybe, zeros: Maybe, bits: int, level: int) -> Expert:
    """A block is as long as the number of scales makes it."""
    if bits not in (2, 4, 8):
        raise LoadError(f"the experts' weights have {bits} bits, which is not one of 2, 4, 8")
    if scales is None or not scales.size or weights.dtype != U8 or weights.rank != 3 or not weights.size:
        raise LoadError("the experts' weights must be uint8 of rank 3, with scales, and both of static shapes")
    b, (count, columns, nbytes) = n.b, n.b.dims(weights)
    blocks = scales.size // (count * columns)
    if not blocks or nbytes % blocks or scales.shape[:2] != (count, columns):
        raise LoadError(f"scales of {scales.type} do not suit weights of {weights.type}")
    stack, table = weights.reshape(count, columns, blocks, -1), codes.as_stored(scales).reshape(count, columns, blocks)
    if zeros is None:
        zeros = b.constant(1 << (bits - 1), U8)
    else:  # they are packed along their last axis, which is the blocks' if there is one
        unpacked = codes.Packed(zeros, bits, zeros.rank - 1).codes(b, blocks if zeros.rank == 3 else columns)
        zeros = codes.zero_point(b, unpacked.reshape(count, columns, blocks))

    rounded = scales.rank == 3 and (bits == 8 or (bits, level) == (4, 4))  # where ONNX Runtime rounds the activations

    def layer(rows: Value, number: Value) -> Value:
        own = zeros[number] if zeros is not None and zeros.rank else zeros
        rows = b.refine(rows, [None, nbytes * 8 // bits])
        return _biased(quantised.packed_matmul(b, rows, stack[number], table[number], own, bits, rounded), bias, number)

    return layer


@rule("QMoE", domain=MICROSOFT)
def quantised_mixture(
    n: Node,
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_scales: Value | None,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_scales: Value | None = None,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_scales: Value | None = None,
    fc3_bias: Value | None = None,
    fc1_zero_points: Value | None = None,
    fc2_zero_points: Value | None = None,
    fc3_zero_points: Value | None = None,
    router_weights: Value | None = None,
    *,
    k: int = 1,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    accuracy_level: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
) -> Value:
    refuse(fc3_weights=fc3_weights, fc3_scales=fc3_scales, fc3_bias=fc3_bias, fc3_zero_points=fc3_zero_points)
    refuse(use_sparse_mixer=use_sparse_mixer, swiglu_limit_after_activation=swiglu_limit_after_activation)
    refuse(quant_type=quant_type != "int", weights_prepacked=weights_prepacked == 1)
    b, gate = n.b, _Gate(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    logits, choices = _top(b, router_probs, k)
    if router_weights is None:
        shares = b.softmax(logits)
    else:
        shares = indexing.take_along(b, router_weights, choices, 1)
        if normalize_routing_weights:
            total = shares.sum(1, keepdims=True)
            shares = b.where(total == 0, 0, shares / total)
    first, second = (
        _block_layer(n, weights, scales, bias, zeros, bits or expert_weight_bits, accuracy_level)
        for weights, scales, bias, zeros, bits in (
            (fc1_weights, fc1_scales, fc1_bias, fc1_zero_points, fc1_expert_weight_bits),
            (fc2_weights, fc2_scales, fc2_bias, fc2_zero_points, fc2_expert_weight_bits),
        )
    )
    return _mixed(b, x, choices, shares, first, gate, second)
