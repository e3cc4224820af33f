"""RNN, GRU and LSTM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pir.compose import activations as functions
from pir.compose import recurrent
from pir.compose.codes import dynamically_quantised
from pir.compose.quantised import rescaled_matmul
from pir.compose.sizes import pick
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.errors import LoadError
from pir.formats.onnx.node import Node
from pir.formats.onnx.ops_quantised import described
from pir.formats.onnx.rules import MICROSOFT, Floats, Texts, choice, rule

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


def _directions(direction: str) -> int:
    return 2 if choice(direction, "direction", "forward", "reverse", "bidirectional") == "bidirectional" else 1


def _activations(
    b: Builder, kind: str, direction: str, names: Texts, alphas: Floats, betas: Floats, clip: float | None
) -> list[list[Any]]:
    """The functions of each direction."""
    count, usual = _directions(direction), _LAYERS[kind][1]
    per_cell, names = len(usual), names or usual * count
    if len(names) < count * per_cell:
        raise LoadError(f"it needs {count * per_cell} activations, and has {len(names)}")

    def apply(function: Callable[..., Value], settings: list[float], clipped: bool, x: Value) -> Value:
        return function(b, b.clip(x, -clip, clip) if clip is not None and clipped else x, *settings)

    given, result = (iter(alphas), iter(betas)), []
    for index, name in enumerate(names):
        function, defaults = _ACTIVATIONS[choice(name.lower(), "an activation", *_ACTIVATIONS)]
        settings = [next(numbers, default) for numbers, default in zip(given, defaults, strict=False)]
        result.append(functools.partial(apply, function, settings, index % per_cell < 2))  # only gates are clipped
    return [result[i * per_cell : (i + 1) * per_cell] for i in range(count)]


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
    b = n.b
    applied = _activations(b, n.op, direction, activations, activation_alpha, activation_beta, clip)

    def step(i: int, x: Value, weights: Value, hidden: Value, biases: list[Any]) -> tuple[Value, recurrent.Cell]:
        if n.op == "GRU":
            cell = recurrent.gru_cell(b, hidden, biases.pop(), "zrn", bool(linear_before_reset), applied[i])
        elif n.op == "LSTM":
            cell = recurrent.lstm_cell(b, hidden, "iofc", applied[i], _peepholes(b, peepholes, i), bool(input_forget))
        else:
            cell = recurrent.rnn_cell(hidden, *applied[i])
        return recurrent.project(x, weights, *biases), cell

    initial = (initial_h, initial_c) if n.op == "LSTM" else (initial_h,)
    return _run(b, n.op, step, x, weights, hidden, bias, lengths, initial, direction, hidden_size, layout)


@rule("DynamicQuantizeLSTM", domain=MICROSOFT)
def quantised_lstm(
    n: Node,
    x: Value,
    weights: Value,
    hidden: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    weights_scale: Value,
    weights_zero: Value,
    hidden_scale: Value,
    hidden_zero: Value,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Texts = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> list[Value]:
    """The input is rounded to bytes as a whole, and the state in each step."""
    b = n.b
    applied = _activations(b, "LSTM", direction, activations, activation_alpha, activation_beta, clip)

    def product(matrix: Value, scale: Value, zero: Value) -> recurrent.Activation:
        weight = described(n, matrix.T, scale, zero, 1)
        return lambda rows: rescaled_matmul(b, dynamically_quantised(b, rows), weight)

    def step(i: int, x: Value, weights: Value, hidden: Value, biases: list[Any]) -> tuple[Value, recurrent.Cell]:
        inputs = product(weights, weights_scale[i], weights_zero[i])(x)
        of_state = product(hidden, hidden_scale[i], hidden_zero[i])
        cell = recurrent.lstm_cell(b, of_state, "iofc", applied[i], _peepholes(b, peepholes, i), bool(input_forget))
        return inputs if bias is None else inputs + (biases[0] + biases[1]), cell

    return _run(
        b, "LSTM", step, x, weights.mT, hidden.mT, bias, lengths, (initial_h, initial_c), direction, hidden_size
    )


def _peepholes(b: Builder, peepholes: Value | None, direction: int) -> dict[str, Value] | None:
    return None if peepholes is None else recurrent.gates(b, peepholes[direction], "iof")


def _run(
    b: Builder,
    kind: str,
    step: Callable[[int, Value, Value, Value, list[Any]], tuple[Value, recurrent.Cell]],
    x: Value,
    weights: Value,
    hidden: Value,
    bias: Value | None,
    lengths: Value | None,
    given: Sequence[Value | None],
    direction: str,
    hidden_size: int | None,
    layout: int = 0,
) -> list[Value]:
    """`step` gives the projected inputs and the cell of one direction. `given` is the initial state."""
    gates, count = _LAYERS[kind][0], _directions(direction)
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
        for s in given
    ]
    # A sequence of length 0 ends in a state of zeros, and not in its initial one.
    some = b.dims(x)[0] > 0 if lengths is None else lengths[:, None] > 0
    outputs, states = [], []
    for i in range(count):
        biases: list[Any] = [None, None] if bias is None else list(recurrent.gates(b, bias[i], "xh").values())
        (inputs, cell), reverse = step(i, x, weights[i], hidden[i], biases), i == 1 or direction == "reverse"
        output, state = recurrent.run(b, cell, inputs, [s[i] for s in initial], lengths, reverse)
        outputs.append(output)
        states.append(state if all(s is None for s in given) else [pick(b, some, s, b.zeros_like(s)) for s in state])
    y = b.stack(outputs, 1)
    return [
        y.transpose(2, 0, 1, 3) if layout else y,
        *(b.stack(s, 1 if layout else 0) for s in zip(*states, strict=True)),
    ]
