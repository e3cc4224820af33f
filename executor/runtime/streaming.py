"""Instructions as generators, for a program that sends items. Only what lies around a send is bound this way."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from pir.executor.artifact import Body, Branch, Loop, Pause, Record, Send
from pir.executor.runtime.boundary import copied_out
from pir.executor.runtime.device import Device
from pir.executor.runtime.frame import Frame, Sender, Step
from pir.executor.runtime.interpreter import FAILURES, Interpreter, Observer, located
from pir.executor.runtime.memory import Form, Memory
from pir.executor.runtime.pausing import pause_sender
from pir.executor.runtime.replies import Answer, item_maker


class StreamingInterpreter(Interpreter):
    """`native` gives the sender of a call that sends. As ordinary steps, which tools use, senders drop their items."""

    def __init__(
        self,
        kernel: Callable[[Record], Step],
        native: Callable[[Record], Sender | None],
        device: Device,
        memory_of: Callable[[int], Memory],
        observer: Observer | None,
    ) -> None:
        super().__init__(
            lambda record: _drained(sender) if (sender := self._leaf(record)) else kernel(record), observer
        )
        self.native, self.device, self.memory_of = native, device, memory_of
        self._steps: dict[Record, Step] = {}

    def bind(self, record: Record) -> Step:
        if record not in self._steps:
            self._steps[record] = super().bind(record)
        return self._steps[record]

    def sending_block(self, region: Body) -> Sender:
        return self._sending_block(region, [*map(self._sender, region.instructions)])

    def _sending_block(self, region: Body, senders: Sequence[Sender | None]) -> Sender:
        rows = [(record.label, self.bind(record), x) for record, x in zip(region.instructions, senders, strict=True)]
        on_entry = region.on_entry

        def run(frame: Frame) -> Generator[Any, Answer, None]:
            frame.release(on_entry)
            for label, step, sender in rows:
                try:
                    frame.check_time()
                    if sender:
                        yield from sender(frame)
                    else:
                        step(frame)
                except FAILURES as error:
                    raise located(error, label) from None

        return run

    def _sending_blocks(self, *regions: Body) -> list[Sender]:
        """None of them, unless one sends."""
        senders = [[*map(self._sender, region.instructions)] for region in regions]
        return [*map(self._sending_block, regions, senders)] if any(map(any, senders)) else []

    def _sender(self, record: Record) -> Sender | None:
        if isinstance(record, Branch):
            branches = self._sending_blocks(record.then, record.otherwise)
            return _branch(record, *branches) if branches else None
        if isinstance(record, Loop):
            bodies = self._sending_blocks(record.body)
            return _loop(record, self._move(record.enter), *bodies) if bodies else None
        return self._leaf(record)

    def _leaf(self, record: Record) -> Sender | None:
        if isinstance(record, Pause):
            return pause_sender(record, self.device)
        return _send(record, self.device, self.memory_of) if isinstance(record, Send) else self.native(record)


def _drained(sender: Sender) -> Step:
    def step(frame: Frame) -> None:
        with closing(sender(frame)) as items:
            for _ in items:
                pass

    return step


def _send(send: Send, device: Device, memory_of: Callable[[int], Memory]) -> Sender:
    nested = item_maker(send.form, len(send.inputs), send.reply)
    dying = [slot for slot in send.releases if slot not in send.outputs]
    unread = [slot for slot in send.releases if slot in send.outputs]

    def item(frame: Frame) -> Any:
        parts = copied_out([frame.arrays[slot] for slot in send.inputs], device, frame.pool)
        frame.release(dying)
        return nested(parts)

    def receive(frame: Frame, answer: Answer) -> None:
        if send.reply is None:
            return
        arrays = answer or [np.zeros([0] * len(port.shape or ()), port.dtype) for port in send.reply.ports]
        dtypes = [np.dtype(bool), *(port.dtype for port in send.reply.ports)]
        rows = zip(send.outputs, [np.array(answer is not None), *arrays], dtypes, (0, *send.reply.origins), strict=True)
        for slot, array, dtype, origin in rows:
            buffer = frame.owners[slot] = frame.pool.take(Form(array.shape, dtype, memory_of(slot)), origin)
            frame.arrays[slot] = buffer.array
            device.transfer(buffer.array, array)
        frame.release(unread)

    def sender(frame: Frame) -> Generator[Any, Answer, None]:
        receive(frame, (yield item(frame)))

    return sender


def _branch(branch: Branch, then: Sender, otherwise: Sender) -> Sender:
    def sender(frame: Frame) -> Generator[Any, Answer, None]:
        yield from (then if frame.arrays[branch.inputs[0]].item() else otherwise)(frame)
        frame.release(branch.releases)

    return sender


def _loop(loop: Loop, enter: Step, body: Sender) -> Sender:
    condition, *carried = loop.enter.outputs

    def sender(frame: Frame) -> Generator[Any, Answer, None]:
        enter(frame)
        while frame.take_condition(condition):
            yield from body(frame)
        frame.move(carried, loop.outputs)
        frame.release(loop.releases)

    return sender
