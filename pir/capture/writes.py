"""What a traced function has written to the caller's arrays, lists and dicts, as further outputs of its program."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation

from pir.capture import boundary, results
from pir.capture.flow import Flow
from pir.capture.given import Given, Refilled, Retrace, Writes, Written, are_twins
from pir.capture.objects import Cell, Effect, Refusal, Scalar
from pir.dialects.building.value import Value
from pir.dialects.shape import MeasureOp
from pir.dialects.slicing import SetSliceOp


def _changed(flow: Flow, streams: bool) -> list[Given]:
    changed = [cell for cell in flow.given if cell.is_changed]
    if changed and streams:
        problem = f"this writes to {changed[0].frozen}, which a generator cannot change, since it runs on copies"
        advice = "make the array inside the generator, with any object that holds it, or work on a copy"
        raise Effect(f"{problem}; {advice}", changed[0].written_at)
    return changed


def _refilled(flow: Flow) -> list[Cell]:
    """A read may give a container another content with the same items."""
    return [cell for cell, given in flow.containers.items() if given.written_at and cell.content is not given.first]


def _refuse_refills(flow: Flow, who: str) -> None:
    for cell in _refilled(flow):
        problem = f"this changes {cell.frozen}, which {who} cannot do to a list or a dict"
        raise Effect(f"{problem}; work on a copy", flow.containers[cell].written_at)


def _new_value(flow: Flow, cell: Given) -> Value:
    try:
        return flow.value(cell)
    except Refusal as error:
        raise Refusal(f"the new elements of {cell.frozen} are not known: {error.message}", cell.written_at) from None


def new_values(flow: Flow, names: list[str], streams: bool) -> dict[str, Value]:
    """For a program of its own, by the outputs' names. `names` are those of the inputs."""
    _refuse_refills(flow, "a program")
    changed = _changed(flow, streams)
    return {f"new_{names[cell.number]}": _new_value(flow, cell) for cell in changed if cell.number is not None}


def add_outputs(flow: Flow, outputs: list[Value], streams: bool, arguments: int) -> Writes:
    """For a compilation, which writes them in place. So many of its inputs are `arguments`."""
    if streams:
        _refuse_refills(flow, "a generator")
    changed, written = _changed(flow, streams), []
    for cell in changed:
        assert cell.number is not None
        _keep_apart(flow, cell)
        flow.handed_back[cell] = len(outputs)
        outputs.append(_after_checks(flow, cell, _new_value(flow, cell)))
        written.append(Written(cell.number, flow.handed_back[cell], cell.frozen, cell.written_at))
    relied_on = [cell for cell in flow.given if cell.written_at or cell.is_asked_for_its_layout]
    layouts = {cell.number: cell.layout for cell in relied_on if cell.number is not None}
    return Writes(tuple(written), layouts, flow.twins, _add_contents(flow, outputs, arguments), flow.needs.sizes)


def _after_checks(flow: Flow, cell: Given, new: Value) -> Value:
    """Keeps the caller's elements as they are until the checks before the first write have passed.

    Nothing else ties a write to them. So what reads the array after the last of them reads it through that one.
    """
    b, checks = flow.b, cell.checks_before
    if not isinstance(checks, Scalar) or (last := checks.value.op) is None or last.parent is not b.root:
        return new
    end = b.root.last_op
    later = set(_ops_after(last))
    checked = b.check(cell.first, checks.value, "a check has failed")
    assert end is not None
    for op in reversed(list(_ops_after(end))):
        op.detach()
        b.root.insert_op_after(op, last)
    for use in list(cell.first.ssa.uses):
        if b.root.find_ancestor_op_in_block(use.operation) in later and not isinstance(use.operation, MeasureOp):
            use.operation.operands[use.index] = checked.ssa
    if any(not _replaces_all(use.operation) for use in checked.ssa.uses):
        return new
    return b.branch(checks.value, lambda: [new], lambda: [checked])[0]  # so that no earlier result takes its memory


def _replaces_all(op: Operation) -> bool:
    return isinstance(op, SetSliceOp) and len(op.operands) == 2


def _ops_after(op: Operation) -> Iterator[Operation]:
    while op.next_op is not None:
        yield (op := op.next_op)


def _add_contents(flow: Flow, outputs: list[Value], arguments: int) -> tuple[Refilled, ...]:
    """What stays in a list must stay the same object. So the caller's own are counted from the end of the outputs."""
    if not _refilled(flow):
        return ()
    numbers = {cell: number for number, cell in enumerate(flow.containers)}
    for array in flow.given:
        if array.number is not None and array.number < arguments:
            flow.handed_back.setdefault(array, -1 - array.number)
    flow.handed_back |= {cell: -1 - arguments - number for cell, number in numbers.items()}
    refilled = []
    for cell in _refilled(flow):
        place = flow.containers[cell].written_at
        try:
            refilled.append(Refilled(numbers[cell], boundary.add_content(flow, cell, outputs), cell.frozen, place))
        except Refusal as error:
            raise Refusal(f"the new items of {cell.frozen} are not known: {error.message}", place) from None
    return tuple(refilled)


def refill(writes: Writes, outputs: list[Any], inputs: Sequence[Any], containers: Sequence[Any]) -> None:
    """After a run. It adds the caller's own objects to `outputs`."""
    outputs += reversed([*inputs, *containers])
    for x in writes.containers:
        container, content = containers[x.number], results.built(x.content, outputs)
        container.clear()
        if isinstance(container, list | deque):
            container.extend(content)
        else:
            container.update(content)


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
