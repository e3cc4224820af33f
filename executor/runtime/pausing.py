"""Where a run stops between its forward and its backward pass. Nothing is copied that can be shared."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from pir.executor.artifact import Pause
from pir.executor.runtime.boundary import admit, can_leave, hand_over
from pir.executor.runtime.device import Device
from pir.executor.runtime.frame import Frame, Sender
from pir.executor.runtime.memory import HOST
from pir.executor.runtime.values import BORROWED


@dataclass
class Exchange:
    """The caller takes `outputs`, and fills in `gradients` before it lets the run go on."""

    outputs: list[Any]
    shared: list[int]
    """The places of the outputs that the backward pass will read, and which must not change until then."""
    borrowed: list[Any] | None
    """The views of the caller's memory that the backward pass may read. None stands for any."""
    gradients: list[Any] = field(default_factory=list)


def pause_sender(pause: Pause, device: Device) -> Sender:
    dying = [slot for slot in pause.releases if slot not in pause.outputs]
    unread = [slot for slot in pause.releases if slot in pause.outputs]

    def hand_out(frame: Frame) -> Exchange:
        arrays, owners, first = frame.arrays, frame.owners, len(frame.arrays)
        for slot in pause.inputs:
            arrays.append(arrays[slot])
            owners.append(owners[slot])
            owners[slot].count += 1
        frame.release(dying)
        slots = range(first, len(arrays))
        shared = [slot - first for slot in reversed(slots) if _borrow_back(frame, slot)]
        places = [(slot, origin, HOST) for slot, origin in zip(slots, pause.origins, strict=True)]
        outputs = hand_over(frame, places, device)
        frame.borrowed += [outputs[index].base for index in shared]
        if any(array is owner for array, owner in zip(arrays, owners, strict=True) if array is not None):  # a list
            return Exchange(outputs, shared, None)
        return Exchange(outputs, shared, [x for x, owner in zip(arrays, owners, strict=True) if owner is BORROWED])

    def take_in(frame: Frame, gradients: list[Any]) -> None:
        for slot, port, g in zip(pause.outputs, pause.ports, (0, *gradients), strict=True):
            frame.arrays[slot], frame.owners[slot] = admit(g, port, pause.origins[0], HOST, {}, device, frame)
        frame.release(unread)

    def sender(frame: Frame) -> Generator[Any, None, None]:
        yield (exchange := hand_out(frame))
        take_in(frame, exchange.gradients)

    return sender


def _borrow_back(frame: Frame, slot: int) -> bool:
    """Lets the block in `slot` leave with the caller though other slots hold it too: they borrow it from now on."""
    array, owner = frame.arrays[slot], frame.owners[slot]
    if owner.count == 1 or not can_leave(array, owner):
        return False
    holders = [other for other, holder in enumerate(frame.owners) if holder == owner]
    if len(holders) != owner.count:  # a tensor array has it too
        return False
    for other in holders:
        if other != slot:
            frame.owners[other] = BORROWED
            BORROWED.count += 1
    owner.count = 1
    return True
