"""A `pir.State` while a function is traced: a dict of weights, which are assigned once, at the program's end."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir.calls.state import State, Tie
from pir.capture import arrays, choices
from pir.capture.flow import Flow
from pir.capture.objects import Array, Refusal, Scalar, Stateful
from pir.dialects.building.value import Value
from pir.dialects.types import TensorType
from pir.numpy.operands import as_value, result_type


def _entry(flow: Flow, x: Value, key: str) -> Any:
    advice = f"assign a new one, as in state[{key!r}] = state[{key!r}] + 1"
    (array := Array(x)).pair([flow.frozen(f"the array of a State's entry {key!r}", advice)])
    return array if x.rank else Scalar(x, False)


def opened(flow: Flow, state: State, others: Sequence[Stateful]) -> Stateful:
    taken, weights = {tie.weight for other in others for tie, _ in other.weights}, []
    for key in state:
        names = (f"{state.prefix}{key}{f'_{n}' if n else ''}" for n in itertools.count())
        taken.add(name := next(name for name in names if name not in taken))
        weights.append((Tie(state, key, name, state._versions[key]), flow.b.state(name, state[key])))
    return Stateful(state, weights, {tie.key: _entry(flow, x, tie.key) for tie, x in weights})


def store(flow: Flow, x: Stateful, key: Any, item: Any) -> None:
    if choices.in_lists(flow, item):
        return choices.each(flow, lambda item: store(flow, x, key, item), item)
    b, (shape, dtype) = flow.b, x.state._shape_and_dtype(key)
    given = arrays.lowered(flow, item, lambda items: b.array_stack(arrays.column_of(items)))
    if not np.can_cast(found := result_type(b, np.zeros((), dtype), given), dtype, "same_kind"):
        raise Refusal(f"the entry {key!r} has dtype {dtype}, and cannot take {found}; cast it first")
    value = as_value(b, given, dtype)
    if value.rank > len(shape) or any(
        n not in (None, 1, m) for n, m in zip(value.shape[::-1], shape[::-1], strict=False)
    ):
        raise Refusal(f"the entry {key!r} has shape {list(shape)}, and cannot take a {value.type}")
    value = value if value.shape == shape else b.narrowed(b.broadcast_to(value, shape), TensorType(dtype, shape))
    flow.check_seal(x)
    flow.set(x, flow.read(x) | {key: _entry(flow, value, key)})


def closed(flow: Flow, x: Stateful, outputs: Sequence[Value]) -> list[Tie]:
    """Assigns the entries that have changed, and gives those that the program has."""
    ties = []
    for tie, weight in x.weights:
        if (value := flow.value(flow.read(x)[tie.key])).ssa is not weight.ssa:
            flow.b.assign(weight, value)
            tie.assigned = True
        if tie.assigned or weight.ssa.uses or any(output.ssa is weight.ssa for output in outputs):
            ties.append(tie)
        else:
            flow.b.root.erase_op(weight.op)
    return ties
