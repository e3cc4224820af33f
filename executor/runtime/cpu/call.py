"""The interpreter's step that calls a native function: it describes the inputs in the frame, and reads the outputs there."""

from __future__ import annotations

import struct
import time
from collections.abc import Generator, Sequence
from typing import Any

from pir.executor.abi import WORD, Outcome, descriptor_words
from pir.executor.artifact import Call, InFrame
from pir.executor.runtime.addresses import ALL_MEMORY, Address, address_of
from pir.executor.runtime.array_rules import retain
from pir.executor.runtime.arrays import HostArray
from pir.executor.runtime.boundary import copied_out
from pir.executor.runtime.cpu.program import NativeProgram, read_descriptor
from pir.executor.runtime.device import Device
from pir.executor.runtime.frame import Frame, nanoseconds
from pir.executor.runtime.interpreter import FAILURES, located
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.replies import Answer
from pir.executor.runtime.values import Owner


class NativeCall:
    """`run` is the step of a call, and `items` that of a call which sends."""

    def __init__(self, program: NativeProgram, call: Call, device: Device) -> None:
        self._program, self._call, self._device = program, call, device
        self._step, self._function = program.builtin("step"), program.image.address(call.function)
        self._arguments = [
            (slot, slot in call.releases, (x.descriptor - 1) * WORD, struct.Struct(f"{descriptor_words(x.rank)}q"))
            for slot, x in zip(call.inputs, call.arguments, strict=True)
        ]

    def run(self, frame: Frame) -> None:
        self._enter(frame)
        self._proceed(frame)
        self._leave(frame)

    def items(self, frame: Frame) -> Generator[Any, Answer, None]:
        self._enter(frame)
        while self._proceed(frame) == Outcome.PAUSED:
            try:
                self._program.answer(frame.pool, (yield self._item(frame.pool)))
            except GeneratorExit:
                if frame.pool.context.pause:  # else the pool has taken everything back
                    frame.pool.context.is_closing = True
                    self._proceed(frame)
                    self._drop_inputs(frame)
                raise
        self._leave(frame)

    def _enter(self, frame: Frame) -> None:
        """The function takes over the references of the inputs that die in it."""
        pool, arrays, owners = frame.pool, frame.arrays, frame.owners
        start = pool.context.frame
        for slot, dies, offset, words in self._arguments:
            array, owner = arrays[slot], owners[slot]
            if type(owner) is not HostArray:
                header = pool.header_of(owner)
                words.pack_into(ALL_MEMORY, start + offset, header, address_of(array), *array.shape, *array.strides)
                continue
            words.pack_into(ALL_MEMORY, start + offset, owner.header)
            if dies:
                retain(owner.header)
                owner.release(pool)

    def _proceed(self, frame: Frame) -> int:
        if frame.deadline is not None:
            frame.pool.context.time_left = nanoseconds(frame.deadline - time.monotonic())
        outcome: int = self._step(frame.pool, self._function)
        return outcome

    def _item(self, pool: Pool) -> Any:
        number = pool.context.send
        handles = _taken_over(pool, self._program.sends[number].parts)
        try:
            copies = copied_out([array for array, _ in handles], self._device, pool)
        except FAILURES as error:
            raise located(error, self._program.label_of_send(number)) from None
        for _, owner in handles:
            owner.release(pool)
        return self._program.nesters[number](copies)

    def _drop_inputs(self, frame: Frame) -> None:
        for slot in self._call.releases:
            frame.arrays[slot] = frame.owners[slot] = None

    def _leave(self, frame: Frame) -> None:
        self._drop_inputs(frame)
        for slot, handle in zip(self._call.outputs, _taken_over(frame.pool, self._call.results), strict=True):
            frame.arrays[slot], frame.owners[slot] = handle


def _taken_over(pool: Pool, values: Sequence[InFrame]) -> list[tuple[Any, Owner]]:
    start, handles = pool.context.frame, list[tuple[Any, Owner]]()
    for value in values:
        if value.rank is None:
            items = HostArray(pool, value.dtype, Address(start)[value.descriptor])
            handles.append((items, items))
        else:
            header, array = read_descriptor(start, value)
            handles.append((array, pool.owner_at(header)))
    return handles
