"""Normalisation, attention and recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pir.base.dtypes import finfo
from pir.compose import norms, recurrent
from pir.compose.attention import attention
from pir.compose.reductions import p_norm
from pir.compose.sizes import Size, is_number, require
from pir.dialects.building.value import Value
from pir.errors import LoadError
from pir.formats.torch.aliases import detached
from pir.formats.torch.ops_activation import safe_softmax
from pir.formats.torch.ops_random import dropped
from pir.formats.torch.rules import Call, rule

Maybe = Value | None


def _last_axes(x: Value, shape: Sequence[Size]) -> range:
    return range(x.rank - len(shape), x.rank)


def _statistics(n: Call, x: Value, axes: Sequence[int], eps: float) -> tuple[Value, Value]:
    """The mean, and the inverse of the standard deviation."""
    mean, variance = norms.moments(n.b, x, axes)
    return mean, 1 / n.b.sqrt(variance + eps)


@rule("layer_norm")
def layer_norm(
    n: Call, x: Value, shape: list[Size], /, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5
) -> Value:
    return norms.layer_norm(n.b, x, _last_axes(x, shape), weight, bias, eps)


@rule("native_layer_norm")
def native_layer_norm(n: Call, x: Value, shape: list[Size], weight: Maybe, bias: Maybe, eps: float, /) -> Any:
    return layer_norm(n, x, shape, weight, bias, eps), *_statistics(n, x, _last_axes(x, shape), eps)


@rule("rms_norm")
def rms_norm(n: Call, x: Value, shape: list[Size], /, weight: Maybe = None, eps: float | None = None) -> Value:
    x = norms.rms_norm(n.b, x, _last_axes(x, shape), float(finfo(x.dtype).eps) if eps is None else eps)
    return x if weight is None else x * weight


@rule("group_norm")
def group_norm(n: Call, x: Value, groups: int, /, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5) -> Value:
    return norms.group_norm(n.b, x, groups, weight, bias, eps)


@rule("native_group_norm")
def native_group_norm(
    n: Call, x: Value, weight: Maybe, bias: Maybe, batch: Size, channels: Size, area: Size, groups: int, eps: float, /
) -> Any:
    statistics = _statistics(n, x.reshape(batch, groups, channels // groups * area), [2], eps)
    return group_norm(n, x, groups, weight, bias, eps), *(y[..., 0] for y in statistics)


def _with_enough(n: Call, x: Value, axes: Sequence[int]) -> Value:
    count = math.prod(n.b.dims(x)[axis] for axis in axes)
    return require(n.b, x, count != 1, "the statistics of a norm need more than one value for each channel")


def _follow(n: Call, x: Value, axes: Sequence[int], momentum: float) -> list[Maybe]:
    """Moves the running statistics toward those of `x`, and gives them."""
    mean, variance = norms.moments(n.b, x, axes)
    count = n.cast(n.b.count(x, axes))
    moved: list[Maybe] = []
    for name, seen in ("running_mean", mean), ("running_var", variance * count / (count - 1)):
        if (running := n.arguments.get(name)) is None:
            moved.append(None)
            continue
        new = n.cast(running.value) * (1 - momentum) + seen.mean([0, *range(2, x.rank)]) * momentum
        moved.append(new := detached(n.b, new.astype(running.value.dtype)))
        if not n.node.op.endswith("_functional"):
            n.draft.writes.write(running, new)
    return moved


@rule("batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional")
@rule("_native_batch_norm_legit_no_training")
def batch_norm(
    n: Call,
    x: Value,
    weight: Maybe,
    bias: Maybe,
    /,
    running_mean: Maybe = None,
    running_var: Maybe = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    b, axes = n.b, [0, *range(2, x.rank)]
    if training:
        x = _with_enough(n, x, axes) if n.node.op == "batch_norm" and x.size is None else x
        result = norms.scale_channels(b, b.normalize(x, axes, eps), weight, bias)
        return result, *(y.reshape(-1) for y in _statistics(n, x, axes, eps)), *_follow(n, x, axes, momentum)
    if running_mean is None or running_var is None:
        raise LoadError("outside training, it needs running statistics")
    result = norms.batch_norm(b, x, weight, bias, running_mean, running_var, eps)
    return result, *[b.zeros([0], x.dtype)] * 2, running_mean, running_var


@rule("_batch_norm_with_update _batch_norm_with_update_functional _batch_norm_no_update")
def batch_norm_with_reserve(
    n: Call, x: Value, weight: Maybe, bias: Maybe, mean: Maybe, var: Maybe, momentum: float, eps: float, /
) -> Any:
    results = batch_norm(n, x, weight, bias, mean, var, "with_update" in n.node.op, momentum, eps)
    return *results[:3], n.b.zeros([0], "uint8"), *results[3:]


@rule("instance_norm")
def instance_norm(
    n: Call, x: Value, weight: Maybe, bias: Maybe, mean: Maybe, var: Maybe, own: bool, momentum: float, eps: float, /
) -> Value:
    if not own:
        return batch_norm(n, x, weight, bias, mean, var, eps=eps)[0]
    x = _with_enough(n, x, range(2, x.rank)) if x.size is None else x
    _follow(n, x, range(2, x.rank), momentum)
    return norms.instance_norm(n.b, x, weight, bias, eps)


@rule("_weight_norm")
def weight_norm(n: Call, v: Value, g: Value, /, dim: int = 0) -> Value:
    return v * (g / p_norm(n.b, v, 2, [axis for axis in range(v.rank) if axis != dim], True))


def _normalised_backward(g: Value, unit: Value, inverse: Value, axes: Sequence[int]) -> Value:
    return (g - g.mean(axes, keepdims=True) - unit * (g * unit).mean(axes, keepdims=True)) * inverse


@rule("native_layer_norm_backward")
def layer_norm_backward(
    n: Call, g: Value, x: Value, shape: list[Size], mean: Value, inverse: Value, weight: Maybe, bias: Maybe, _: Any, /
) -> Any:
    unit, rows = (x - mean) * inverse, range(x.rank - len(shape))
    inner = _normalised_backward(g if weight is None else g * weight, unit, inverse, _last_axes(x, shape))
    return inner, (g * unit).sum(rows), g.sum(rows)


@rule("native_group_norm_backward")
def group_norm_backward(
    n: Call,
    g: Value,
    x: Value,
    mean: Value,
    inverse: Value,
    weight: Maybe,
    /,
    N: Size,
    C: Size,
    HxW: Size,
    group: int,
    output_mask: Any,
) -> Any:
    sizes, inverse = [N, group, C // group, HxW], inverse[..., None, None]
    unit, g = (x.reshape(sizes) - mean[..., None, None]) * inverse, g.reshape(sizes)
    inner = _normalised_backward(g if weight is None else g * weight.reshape(group, -1, 1), unit, inverse, (2, 3))
    return inner.reshape(n.b.dims(x)), (g * unit).sum((0, 3)).reshape(-1), g.sum((0, 3)).reshape(-1)


# Attention


@rule("scaled_dot_product_attention")
def dot_product_attention(
    n: Call,
    q: Value,
    k: Value,
    v: Value,
    /,
    attn_mask: Maybe = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    b = n.b
    if is_number(dropout_p, 0):
        return attention(b, q, k, v, attn_mask, scale=scale, causal=is_causal)
    if enable_gqa:
        k, v = (n.numpy("repeat", x, b.dims(q)[-3] // b.dims(x)[-3], -3) for x in (k, v))
    scores = q @ k.mT * n.cast(1 / b.sqrt(b.dim(q, -1)) if scale is None else scale)
    if is_causal:
        attn_mask = b.arange(b.dims(k)[-2]) <= b.arange(b.dims(q)[-2])[:, None]
    if attn_mask is not None:
        scores = b.where(attn_mask, scores, -math.inf) if attn_mask.dtype == bool else scores + attn_mask
    return dropped(n, safe_softmax(n, scores, -1), dropout_p)[0] @ v


# Recurrent layers


def _cell(n: Call, kind: str, hidden: Value, bias: Maybe, projection: Maybe = None) -> recurrent.Cell:
    """Only the GRU needs the hidden bias apart from the input's."""
    b = n.b
    if kind == "gru":
        return recurrent.gru_cell(b, hidden, bias)
    if kind != "lstm":
        return recurrent.rnn_cell(hidden, b.tanh if kind == "rnn_tanh" else b.relu)
    plain = recurrent.lstm_cell(b, hidden)

    def projected(x: Value, h: Value, c: Value) -> list[Value]:
        h, c = plain(x, h, c)
        return [h if projection is None else h @ projection.T, c]

    return projected


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def step(n: Call, x: Value, state: Any, w_ih: Value, w_hh: Value, /, b_ih: Maybe = None, b_hh: Maybe = None) -> Any:
    kind = n.node.op.removesuffix("_cell")
    inputs = recurrent.project(x, w_ih, b_ih, None if kind == "gru" else b_hh)
    return _cell(n, kind, w_hh, b_hh)(inputs, *(state if kind == "lstm" else [state]))


@rule("lstm.input gru.input rnn_tanh.input rnn_relu.input")
def layers(
    n: Call,
    x: Value,
    state: Any,
    weights: list[Value],
    /,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    """Each layer and direction has an input and a hidden matrix, then their biases, then an LSTM's projection."""
    b, kind, directions = n.b, n.node.op, 1 + bidirectional
    states, each = state if kind == "lstm" else [state], len(weights) // (num_layers * directions)
    x, finals = x.transpose(1, 0, 2) if batch_first else x, []
    for layer in range(num_layers):
        x, outputs = dropped(n, x, dropout)[0] if layer and train and dropout else x, []
        for i in range(layer * directions, (layer + 1) * directions):
            w_ih, w_hh, *rest = weights[i * each : (i + 1) * each]
            b_ih, b_hh, *projection = rest if has_biases else [None, None, *rest]
            inputs = recurrent.project(x, w_ih, b_ih, None if kind == "gru" else b_hh)
            cell = _cell(n, kind, w_hh, b_hh, *projection)
            output, last = recurrent.run(b, cell, inputs, [s[i] for s in states], reverse=bool(i % directions))
            outputs.append(output)
            finals.append(last)
        x = b.concat(outputs, -1)
    return x.transpose(1, 0, 2) if batch_first else x, *map(b.stack, zip(*finals, strict=True))
