"""Runs a small While as one kernel, and leaves it to the interpreter for the shapes with which it is not small."""

from __future__ import annotations

import math
import os
from collections.abc import Collection
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from pir.base.ownership import spare_length
from pir.dialects.types import DTYPES
from pir.errors import MemoryLimitError, PirError
from pir.executor.compile.instructions import Instruction, InstructionList, WhileInstruction
from pir.executor.compile.slots import Slots
from pir.executor.cuda import loop_source
from pir.executor.cuda.calls import Launch
from pir.executor.cuda.inline import DoesNotFit
from pir.executor.cuda.loop_form import LoopForm, loop_form
from pir.executor.cuda.loop_source import FIXED_WORDS, LoopSource, is_number, write_loop
from pir.executor.cuda.prelude import PRELUDE
from pir.executor.cuda.segments import GpuProgram
from pir.executor.reference.steps import may_overwrite
from pir.executor.runtime.frame import Frame, Step
from pir.executor.runtime.memory import HOST, Form
from pir.executor.runtime.values import Buffer

SWITCH = "PIR_CUDA_LOOP_KERNELS"
FUEL = 1 << 16
"""What one launch may do. An op costs 1, and 1 more for each element that a thread visits."""
MOST_KERNELS, MOST_REFUSALS = 8, 64
"""A loop is compiled for this many sets of shapes, and tried for that many more."""
FIRST_ROOM = 16 << 10
"""A value that grows has room for at least this many more bytes."""


def is_switched_on() -> bool:
    return os.environ.get(SWITCH) == "1"


def loop_forms(region: InstructionList, on_device: Collection[SSAValue]) -> dict[Instruction, LoopForm]:
    """Inner loops too, since the loop around them may prove too large. Empty unless the switch is on."""
    loops = [item for item in region.walk() if isinstance(item, WhileInstruction) and is_switched_on()]
    return {loop: form for loop in loops if (form := loop_form(loop, on_device))}


def stack_step(instruction: Instruction, slots: Slots, interpreted: Step) -> Step:
    """After a loop that has run as one kernel, the tensor array's slot holds the stack itself."""
    source, target = slots[instruction.inputs[0]], slots[instruction.outputs[0]]
    releases = slots.of(instruction.releases)

    def step(frame: Frame) -> None:
        if isinstance(owner := frame.owners[source], Buffer):
            frame.arrays[target], frame.owners[target] = frame.arrays[source], owner
            owner.count += 1
            frame.release(releases)
        else:
            interpreted(frame)

    return step


class LoopStep:
    def __init__(self, form: LoopForm, slots: Slots, program: GpuProgram, inplace: bool) -> None:
        self.form, self.program, self.gpu = form, program, program.gpu
        loop = self.loop = form.loop
        self.condition, *firsts = slots.of(loop.inputs)
        self.slots = dict(zip([*loop.carried, *form.captures], [*firsts, *slots.of(form.captures)], strict=True))
        """Where each loop value and capture is, before the loop."""
        self.outputs = list(zip(loop.carried, slots.of(loop.outputs), strict=True))
        self.origins = dict(zip(self.slots, map(slots.origin, [*loop.outputs, *form.captures]), strict=True))
        self.moved, self.releases = slots.of(loop.enter.releases), slots.of(loop.releases)
        self.reusable = {slot for slot in self.moved if inplace and firsts.count(slot) == 1}
        self.numbers = {value for value in self.slots if is_number(value, program.on_device)}
        self.kernels: dict[tuple[Any, ...], tuple[LoopSource, Launch]] = {}
        self.refused: set[tuple[Any, ...]] = set()

    def __call__(self, frame: Frame) -> bool:
        """Gives whether it has run the loop."""
        arrays = {value: frame.arrays[slot] for value, slot in self.slots.items()}
        kernel = self.kernel(arrays) if frame.arrays[self.condition].item() else None
        blocks = None
        if kernel:
            for value in self.form.stacks:
                shape, dtype = kernel[0].growth[value]
                arrays[value] = np.empty((0, *shape[1:]), dtype)
            blocks = self.take_blocks(frame, kernel[0], arrays)
        if kernel is None or blocks is None:
            return False
        self.run(frame, *kernel, arrays, blocks)
        return True

    def kernel(self, arrays: dict[SSAValue, Any]) -> tuple[LoopSource, Launch] | None:
        form, program, facts = self.form, self.program, list[Any]()
        for value, array in arrays.items():
            if value not in form.stacks:
                facts.append(array.shape[value in form.tables or value in form.appends :])
            if value not in self.loop.carried:
                facts.append(array.strides if value in program.on_device else value in form.sizing and array.tobytes())
        key = tuple(facts)
        may_try = len(self.kernels) < MOST_KERNELS and len(self.refused) < MOST_REFUSALS
        if may_try and key not in self.kernels and key not in self.refused:
            try:
                source = write_loop(form, arrays, program.on_device, program.recorders)
            except (DoesNotFit, PirError):  # the shapes that do not agree may be on a path that is never taken
                self.refused.add(key)
                return None
            words = [(word, 0) for word in range(source.words)]
            self.kernels[key] = source, Launch(words, self.gpu.load(PRELUDE + source.text), (1, 1), b"")
        return self.kernels.get(key)

    def take_blocks(self, frame: Frame, source: LoopSource, arrays: dict[SSAValue, Any]) -> dict[Any, Buffer] | None:
        """New memory for what the kernel cannot use as it lies, and under None for its state.

        None if that is more than the limit allows, since the interpreter may need less.
        """
        blocks: dict[Any, Buffer] = {}
        try:
            blocks[None] = frame.pool.take(Form((source.state_bytes,), DTYPES["ui8"], self.gpu), 0)
            for value, array in arrays.items():
                is_carried, slot = value in self.loop.carried, self.slots[value]
                if value in self.numbers or (value in self.program.on_device and not is_carried):
                    continue
                form = Form(array.shape, array.dtype, self.gpu)
                if value in source.growth:
                    form = self.roomy(form, source.growth[value].shape[0])
                elif value in self.program.on_device and slot in self.reusable:
                    if may_overwrite(array, frame.owners[slot], form):
                        continue
                blocks[value] = frame.pool.take(form, self.origins[value])
        except MemoryLimitError:
            for block in blocks.values():
                block.release(frame.pool)
            return None
        return blocks

    def roomy(self, form: Form, rows: int) -> Form:
        length, *rest = form.shape
        more = max(rows, length // 4, FIRST_ROOM // max(1, math.prod(rest) * form.dtype.itemsize))
        return Form((spare_length(length + more), *rest), form.dtype, self.gpu)

    def start_of(self, block: Buffer, length: int) -> Any:
        return self.gpu.view(block.raw, (length, *block.form.shape[1:]), block.form.dtype)

    def run(
        self, frame: Frame, source: LoopSource, launch: Launch, arrays: dict[SSAValue, Any], blocks: dict[Any, Buffer]
    ) -> None:
        gpu, pool, mailbox = self.gpu, frame.pool, self.gpu.mailbox(frame.pool)
        words, parcel = [0] * source.words, mailbox.parcel.view(np.int64)
        words[loop_source.MAILBOX_WORD], words[loop_source.PARCEL_WORD] = mailbox.address, mailbox.parcel_address
        words[loop_source.STATE_WORD], words[loop_source.FUEL_WORD] = blocks[None].raw.data.ptr, FUEL
        self.enter(frame, source, arrays, blocks, words)
        while True:
            gpu.issue([launch], words)
            gpu.wait()
            self.program.check(mailbox)
            for value in source.growth:
                if row := math.prod(blocks[value].form.shape[1:]) * blocks[value].form.dtype.itemsize:
                    length = (int(parcel[source.reported[value]]) - blocks[value].raw.data.ptr) // row
                    arrays[value] = self.start_of(blocks[value], length)
            if not (resume := int(parcel[0])):
                break
            frame.check_time()
            words[loop_source.RESUME_WORD] = resume
            self.make_room(frame, source, arrays, blocks, words)

        for value, slot in self.outputs:
            array = arrays[value]
            if value in self.program.on_device:
                block = blocks.pop(value)
            else:
                block = pool.take(Form(array.shape, array.dtype, HOST), self.origins[value])
                if value in self.numbers:
                    block.raw[: array.nbytes] = mailbox.parcel[8 * source.reported[value] :][: array.nbytes]
                else:
                    gpu.download(block.array, array)
                array = block.array
            frame.arrays[slot], frame.owners[slot] = array, block
        for block in blocks.values():
            block.release(pool)
        frame.release(self.releases)

    def enter(
        self,
        frame: Frame,
        source: LoopSource,
        arrays: dict[SSAValue, Any],
        blocks: dict[Any, Buffer],
        words: list[int],
    ) -> None:
        """Fills the new blocks, which `arrays` then shows, and takes over those of the other loop values."""
        for word, (value, array) in enumerate(arrays.items(), FIXED_WORDS):
            if value in self.numbers:
                words[word] = int.from_bytes(array.tobytes(), "little", signed=True)
                continue
            if value in blocks:
                home = self.start_of(blocks[value], array.shape[0]) if value in source.growth else blocks[value].array
                if value not in self.program.on_device:
                    self.gpu.upload(home, np.require(array, requirements="C"))
                elif array.size:
                    self.gpu.copy(home, array)
                array = arrays[value] = home
            elif value in self.loop.carried:
                blocks[value] = frame.owners[self.slots[value]]
                blocks[value].count += 1
            words[word] = array.data.ptr
            if value in self.form.tables:
                words[source.extra[value]] = array.shape[0]
        frame.release(self.moved)
        self.make_room(frame, source, arrays, blocks, words)

    def make_room(
        self,
        frame: Frame,
        source: LoopSource,
        arrays: dict[SSAValue, Any],
        blocks: dict[Any, Buffer],
        words: list[int],
    ) -> None:
        """For one more trip at least, in each value that grows."""
        for value, ((rows, *_), _) in source.growth.items():
            array, block = arrays[value], blocks[value]
            if array.shape[0] + rows > block.form.shape[0]:
                form = self.roomy(Form(array.shape, array.dtype, self.gpu), rows)
                larger = blocks[value] = frame.pool.take(form, self.origins[value])
                arrays[value] = self.start_of(larger, array.shape[0])
                self.gpu.copy(arrays[value], array)
                block.release(frame.pool)
            start = blocks[value].raw.data.ptr
            words[FIXED_WORDS + self.loop.carried.index(value)] = start + array.nbytes
            words[source.extra[value]] = start + blocks[value].form.nbytes
