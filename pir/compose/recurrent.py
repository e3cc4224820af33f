"""Recurrent layers as While loops. Sequences are [time, batch, features], and matrices [gates * hidden, features]."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pir.compose.sizes import flip, for_range
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.types import I64

Activation = Callable[[Value], Value]
Cell = Callable[..., Sequence[Value]]
"""From one step's projected input and the state to the next state, whose first value is the step's output."""


def project(x: Value, weights: Value, *biases: Value | None) -> Value:
    """`x @ weights.T` plus the biases. On a whole sequence it is one large product, outside the loop."""
    given = [bias for bias in biases if bias is not None]
    return x @ weights.T + sum(given[1:], given[0]) if given else x @ weights.T


def gates(b: Builder, x: Value, order: str, axis: int = -1) -> dict[str, Value]:
    """The equal parts of an axis, named by the letters of `order`."""
    size = b.dims(x)[axis] // len(order)
    return {name: b.slice(x, {axis: slice(i * size, (i + 1) * size)}) for i, name in enumerate(order)}


def rnn_cell(hidden: Value, activation: Activation) -> Cell:
    return lambda x, h: [activation(x + h @ hidden.T)]


def gru_cell(
    b: Builder,
    hidden: Value,
    bias: Value | None,
    order: str = "rzn",
    reset_last: bool = True,
    activations: Sequence[Activation] = (),
) -> Cell:
    """The gates are reset, update (z) and new, which comes last. `bias` is that of the hidden product.

    With `reset_last` the reset gate scales the hidden product, and otherwise the state that goes into it.
    """
    squash, candidate = activations or (b.sigmoid, b.tanh)
    split = b.dims(hidden)[0] // 3 * 2
    first, last = (
        (hidden[:split], bias if bias is None else bias[:split]),
        (hidden[split:], bias if bias is None else bias[split:]),
    )

    def cell(x: Value, h: Value) -> list[Value]:
        given = gates(b, x, order)
        own = gates(b, project(h, hidden, bias), order) if reset_last else gates(b, project(h, *first), order[:2])
        reset, update = squash(given["r"] + own["r"]), squash(given["z"] + own["z"])
        new = candidate(given["n"] + (reset * own["n"] if reset_last else project(reset * h, *last)))
        return [new + update * (h - new)]

    return cell


def lstm_cell(
    b: Builder,
    hidden: Value | Activation,
    order: str = "ifco",
    activations: Sequence[Activation] = (),
    peepholes: dict[str, Value] | None = None,
    coupled: bool = False,
) -> Cell:
    """The gates are input, forget, cell and output, and the state is (h, c). `coupled` makes forget 1 - input.

    `hidden` is the matrix of the state's product, or a function that gives that product.
    """
    squash, candidate, output = activations or (b.sigmoid, b.tanh, b.tanh)

    def cell(x: Value, h: Value, c: Value) -> list[Value]:
        parts = gates(b, x + (h @ hidden.T if isinstance(hidden, Value) else hidden(h)), order)

        def gate(name: str, seen: Value) -> Value:
            return squash(parts[name] + peepholes[name] * seen if peepholes else parts[name])

        write = gate("i", c)
        c = (1 - write if coupled else gate("f", c)) * c + write * candidate(parts["c"])
        return [gate("o", c) * output(c), c]

    return cell


def run(
    b: Builder, cell: Cell, inputs: Value, state: Sequence[Value], lengths: Value | None = None, reverse: bool = False
) -> tuple[Value, list[Value]]:
    """The outputs of all steps and the last state. Past a sequence's length its output is 0 and its state stays."""
    steps = b.dims(inputs)[0]
    limits = None if lengths is None else lengths.astype(I64)[:, None]

    def step(i: Value, outputs: Value, *old: Value) -> list[Value]:
        time = steps - 1 - i if reverse else i
        new = cell(inputs[time], *old)
        output = new[0]
        if limits is not None:
            output = b.where(time < limits, output, 0)
            new = [b.where(time < limits, x, y) for x, y in zip(new, old, strict=True)]
        return [b.append(outputs, output), *(b.refine(x, y.shape) for x, y in zip(new, old, strict=True))]

    outputs, *last = for_range(b, steps, [b.array(inputs.dtype, state[0].shape), *state], step)
    stacked = b.array_stack(outputs).reshape(steps, *b.dims(state[0]))
    return flip(b, stacked, 0) if reverse else stacked, last
