"""Normalisation, dropout, attention and recurrent layers."""

from __future__ import annotations

import math

from pir.compose import layout, norms, recurrent
from pir.dialects.building.value import Value
from pir.errors import LoadError
from pir.formats.paddle.channels import channels_back, channels_first
from pir.formats.paddle.rules import Node, Scalar, Unused, Vector, one_of, rule

_TRAINING = "it drops values at random, as in training: call the model's eval() before exporting it"


@rule("batch_norm", "sync_batch_norm_", wide=True)
def batch_norm(
    n: Node,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None,
    bias: Value | None,
    *,
    is_test: bool = False,
    epsilon: float = 1e-5,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> Value:
    b, x = n.b, channels_first(n, x)
    if use_global_stats or (is_test and not trainable_statistics):
        return channels_back(n, norms.batch_norm(b, x, scale, bias, mean, variance, epsilon))
    return channels_back(n, norms.scale_channels(b, b.normalize(x, [0, *range(2, x.rank)], epsilon), scale, bias))


@rule("layer_norm", wide=True)
def layer_norm(
    n: Node, x: Value, scale: Value | None, bias: Value | None, *, epsilon: float = 1e-5, begin_norm_axis: int = 1
) -> tuple[Value, ...]:
    """The scale and the bias are flat. The other results are the mean and the variance."""
    b, first = n.b, n.b.axis(begin_norm_axis, x.rank)
    axes = range(first, x.rank)
    scale, bias = (v if v is None or v.rank == len(axes) else v.reshape(b.dims(x)[first:]) for v in (scale, bias))
    moments = norms.moments(b, x, axes) if n.wants(1) or n.wants(2) else ()
    return norms.layer_norm(b, x, axes, scale, bias, epsilon), *(b.squeeze(moment, axes) for moment in moments)


@rule("group_norm", wide=True)
def group_norm(
    n: Node, x: Value, scale: Value | None, bias: Value | None, *, groups: int, epsilon: float = 1e-5
) -> Value:
    return channels_back(n, norms.group_norm(n.b, channels_first(n, x), groups, scale, bias, epsilon))


@rule("instance_norm", wide=True)
def instance_norm(n: Node, x: Value, scale: Value | None, bias: Value | None, *, epsilon: float = 1e-5) -> Value:
    return norms.instance_norm(n.b, x, scale, bias, epsilon)


@rule("affine_channel")
def affine_channel(n: Node, x: Value, scale: Value, bias: Value, *, data_layout: str = "NCHW") -> Value:
    return x * scale + bias if data_layout == "NHWC" else norms.scale_channels(n.b, x, scale, bias)


@rule("dropout")
def dropout(
    n: Node, x: Value, seed: Unused, p: Scalar, *, is_test: bool = False, mode: str = "downgrade_in_infer"
) -> Value:
    if not is_test and p.const != 0:
        raise LoadError(_TRAINING)
    return x if mode == "upscale_in_train" else x * (1 - p).astype(x.dtype)


@rule("flash_attn", wide=True)
def flash_attn(
    n: Node,
    q: Value,
    k: Value,
    v: Value,
    seed: Unused,
    mask: Value | None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    is_test: bool = False,
) -> Value:
    """Operands are [batch, time, heads, features]. The last query of a causal layer sees every key."""
    if dropout and not is_test:
        raise LoadError(_TRAINING)
    b, (q, k, v) = n.b, (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    (_, heads, queries, features), (_, shared, keys, _) = b.dims(q), b.dims(k)
    if q.shape[1] is None or q.shape[1] != k.shape[1]:
        k, v = (x[:, b.arange(heads) // (heads // shared)] for x in (k, v))
    scores = (q @ k.mT) / b.sqrt(b.value(features).astype(q.dtype))
    if mask is not None:
        scores = scores + mask.astype(q.dtype)
    if causal:
        scores = b.where(layout.triangle(b, b.ones([queries, keys], bool), keys - queries, False), scores, -math.inf)
    return (b.softmax(scores) @ v).transpose(0, 2, 1, 3)


@rule("rnn")
def rnn(
    n: Node,
    x: Value,
    states: Vector,
    weights: Vector,
    lengths: Value | None,
    dropout_state: Unused,
    *,
    mode: str = "RNN_TANH",
    num_layers: int = 1,
    is_bidirec: bool = False,
    dropout_prob: float = 0.0,
    is_test: bool = False,
) -> tuple[Value, None, Vector]:
    """The weights are the input and hidden matrices of each layer and direction, and then their biases likewise."""
    b, directions = n.b, 1 + is_bidirec
    if dropout_prob and not is_test and num_layers > 1:
        raise LoadError(_TRAINING)
    if len(weights) != 4 * num_layers * directions or len(states) != 1 + (mode == "LSTM"):
        raise LoadError(f"{len(weights)} weights and {len(states)} states do not suit {num_layers} layers of {mode}")
    make_cell = one_of(
        {
            "LSTM": lambda hidden, _: recurrent.lstm_cell(b, hidden),
            "GRU": lambda hidden, bias: recurrent.gru_cell(b, hidden, bias),
            "RNN_TANH": lambda hidden, _: recurrent.rnn_cell(hidden, b.tanh),
            "RNN_RELU": lambda hidden, _: recurrent.rnn_cell(hidden, b.relu),
        },
        mode,
        "mode",
    )
    matrices, biases, finals = weights[: len(weights) // 2], weights[len(weights) // 2 :], []
    for layer in range(num_layers):
        outputs = []
        for direction in range(directions):
            i = layer * directions + direction
            # A GRU's reset gate scales its hidden bias, which therefore stays inside the cell.
            inputs = recurrent.project(x, matrices[2 * i], biases[2 * i], None if mode == "GRU" else biases[2 * i + 1])
            cell = make_cell(matrices[2 * i + 1], biases[2 * i + 1])
            output, final = recurrent.run(b, cell, inputs, [state[i] for state in states], lengths, direction == 1)
            outputs.append(output)
            finals.append(final)
        x = b.concat(outputs, 2)
    return x, None, [b.stack(parts) for parts in zip(*finals, strict=True)]
