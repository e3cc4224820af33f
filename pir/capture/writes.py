"""What a traced function has written to the caller's arrays, as further outputs of its program."""

from __future__ import annotations

import numpy as np

from pir.capture.flow import Flow
from pir.capture.given import Given, Retrace, Writes, Written, are_twins
from pir.capture.objects import Effect, Refusal
from pir.dialects.building.value import Value


def _changed(flow: Flow, streams: bool) -> list[Given]:
    changed = [cell for cell in flow.given if cell.is_changed]
    if changed and streams:
        problem = f"this writes to {changed[0].frozen}, which a generator cannot change, since it runs on copies"
        raise Effect(f"{problem}; yield the new value", changed[0].written_at)
    return changed


def _new_value(flow: Flow, cell: Given) -> Value:
    try:
        return flow.value(cell)
    except Refusal as error:
        raise Refusal(f"the new elements of {cell.frozen} are not known: {error.message}", cell.written_at) from None


def new_values(flow: Flow, names: list[str], streams: bool) -> dict[str, Value]:
    """For a program of its own, by the outputs' names. `names` are those of the inputs."""
    changed = _changed(flow, streams)
    return {f"new_{names[cell.number]}": _new_value(flow, cell) for cell in changed if cell.number is not None}


def add_outputs(flow: Flow, outputs: list[Value], streams: bool) -> Writes:
    """For a compilation, which writes them in place."""
    changed, written = _changed(flow, streams), []
    for cell in changed:
        assert cell.number is not None
        _keep_apart(flow, cell)
        cell.output = len(outputs)
        outputs.append(_new_value(flow, cell))
        written.append(Written(cell.number, cell.output, cell.frozen, cell.written_at))
    relied_on = [cell for cell in flow.given if cell.written_at or cell.is_asked_for_its_layout]
    layouts = {cell.number: cell.layout for cell in relied_on if cell.number is not None}
    return Writes(tuple(written), layouts, flow.twins)


def _keep_apart(flow: Flow, cell: Given) -> None:
    """Traces again where that can mend an overlap: of an array with itself, or with the gaps of a strided one."""
    needs = flow.needs
    for other in flow.given:
        if other is cell:
            continue
        if other.number is not None and are_twins(cell.array, other.array):
            needs = needs._replace(joins_twins=True)
        elif other.number is None and isinstance(other.first, Value) and _owner(other.array) is _owner(cell.array):
            needs = needs._replace(inputs=needs.inputs | {other.route})
    if needs != flow.needs:
        raise Retrace(needs)


def _owner(x: np.ndarray | None) -> object:
    return x if x is None or x.base is None else x.base
