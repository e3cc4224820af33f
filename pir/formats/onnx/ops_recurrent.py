"""RNN, GRU and LSTM."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pir.dialects.builder import Builder
from pir.dialects.value import Value
from pir.errors import LoadError
from pir.formats.compose import activations as functions
from pir.formats.compose import recurrent
from pir.formats.compose.sizes import pick
from pir.formats.onnx.node import Node
from pir.formats.onnx.rules import Floats, Texts, choice, rule

_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (Builder.relu, ()),
    "tanh": (Builder.tanh, ()),
    "sigmoid": (Builder.sigmoid, ()),
    "affine": (lambda b, x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (functions.leaky_relu, (0.01,)),
    "thresholdedrelu": (functions.thresholded_relu, (1.0,)),
    "scaledtanh": (lambda b, x, alpha, beta: alpha * b.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (functions.hard_sigmoid, (0.2, 0.5)),
    "elu": (functions.elu, (1.0,)),
    "softsign": (functions.softsign, ()),
    "softplus": (functions.softplus, ()),
}
"""Each function, and the defaults of the alpha and the beta that it takes."""
_LAYERS = {"RNN": (1, ["tanh"]), "GRU": (3, ["sigmoid", "tanh"]), "LSTM": (4, ["sigmoid", "tanh", "tanh"])}
"""Each layer's number of gates, and its usual activations."""


def _activations(
    b: Builder, names: Texts, alphas: Floats, betas: Floats, clip: float | None, per_cell: int
) -> list[Any]:
    def apply(function: Callable[..., Value], settings: list[float], clipped: bool, x: Value) -> Value:
        return function(b, b.clip(x, -clip, clip) if clip is not None and clipped else x, *settings)

    given, result = (iter(alphas), iter(betas)), []
    for index, name in enumerate(names):
        function, defaults = _ACTIVATIONS[choice(name.lower(), "an activation", *_ACTIVATIONS)]
        settings = [next(numbers, default) for numbers, default in zip(given, defaults, strict=False)]
        result.append(functools.partial(apply, function, settings, index % per_cell < 2))  # only gates are clipped
    return result


@rule(*_LAYERS)
def layer(
    n: Node,
    x: Value,
    weights: Value,
    hidden: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Texts = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    b, (gates, usual) = n.b, _LAYERS[n.op]
    count = 2 if choice(direction, "direction", "forward", "reverse", "bidirectional") == "bidirectional" else 1
    if activations and len(activations) < count * len(usual):
        raise LoadError(f"it needs {count * len(usual)} activations, and has {len(activations)}")
    applied = _activations(b, activations or usual * count, activation_alpha, activation_beta, clip, len(usual))
    size = hidden.shape[-1] if hidden_size is None else hidden_size
    rows = None if size is None else gates * size
    weights, hidden = b.refine(weights, [count, rows, None]), b.refine(hidden, [count, rows, size])
    x = b.refine(x, [None] * 3)
    x = x.transpose(1, 0, 2) if layout else x
    shape = [count, b.dims(x)[1], b.dims(hidden)[2]]
    initial = [
        b.zeros(shape, x.dtype)
        if s is None
        else b.refine(s.transpose(1, 0, 2) if layout else s, [count, x.shape[1], size])
        for s in ((initial_h, initial_c) if n.op == "LSTM" else (initial_h,))
    ]
    # A sequence of length 0 ends in a state of zeros, and not in its initial one.
    some = b.dims(x)[0] > 0 if lengths is None else lengths[:, None] > 0
    outputs, states = [], []
    for i in range(count):
        own = applied[i * len(usual) : (i + 1) * len(usual)]
        biases: list[Any] = [None, None] if bias is None else list(recurrent.gates(b, bias[i], "xh").values())
        if n.op == "GRU":
            cell = recurrent.gru_cell(b, hidden[i], biases.pop(), "zrn", bool(linear_before_reset), own)
        elif n.op == "LSTM":
            seen = None if peepholes is None else recurrent.gates(b, peepholes[i], "iof")
            cell = recurrent.lstm_cell(b, hidden[i], "iofc", own, seen, bool(input_forget))
        else:
            cell = recurrent.rnn_cell(hidden[i], *own)
        inputs, reverse = recurrent.project(x, weights[i], *biases), i == 1 or direction == "reverse"
        output, state = recurrent.run(b, cell, inputs, [s[i] for s in initial], lengths, reverse)
        outputs.append(output)
        states.append(state if initial_h is initial_c is None else [pick(b, some, s, b.zeros_like(s)) for s in state])
    y = b.stack(outputs, 1)
    return [
        y.transpose(2, 0, 1, 3) if layout else y,
        *(b.stack(s, 1 if layout else 0) for s in zip(*states, strict=True)),
    ]
