"""Binds an instruction list to steps, and runs them. All decisions that need no run are made here, once."""

from __future__ import annotations

from pir.dialects.array import ArrayOp
from pir.dialects.base import ViewOp
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.internal import UnpinOp
from pir.errors import MemoryLimitError, PirError, RunError, VerifyError
from pir.executor.compile.instructions import (
    IfInstruction,
    Instruction,
    InstructionList,
    OpInstruction,
    WhileInstruction,
    YieldInstruction,
)
from pir.executor.device import Device
from pir.executor.reference import array_steps, steps
from pir.executor.runtime.frame import Frame, Slots, Step


class Interpreter:
    def __init__(self, device: Device, slots: Slots) -> None:
        self.device, self.slots = device, slots

    def block(self, region: InstructionList) -> Step:
        on_entry = self.slots.of(region.on_entry)
        bound = [self.bind(instruction) for instruction in region.instructions]
        ops = {step: instruction.op for step, instruction in zip(bound, region.instructions, strict=True)}

        def run(frame: Frame) -> None:
            if on_entry:
                frame.release(on_entry)
            try:
                if frame.deadline is None:
                    for step in bound:
                        step(frame)
                else:
                    for step in bound:
                        frame.check_time()
                        step(frame)
            except PirError as error:
                if error.place:
                    raise
                op = ops[step]
                kind = RunError if isinstance(error, VerifyError) else type(error)
                raise kind(f"{op.name}: {error.message}", op.place) from None
            except MemoryError:
                raise MemoryLimitError(f"{ops[step].name}: out of memory", ops[step].place) from None

        return run

    def bind(self, instruction: Instruction) -> Step:
        step = self.device.bind(instruction, self.slots) or self._own_step(instruction)
        observer = self.device.options.observer
        return observer(instruction, step) if observer else step

    def _own_step(self, instruction: Instruction) -> Step:
        if isinstance(instruction, YieldInstruction):
            return self._yield(instruction)
        if isinstance(instruction, IfInstruction):
            return self._if(instruction)
        if isinstance(instruction, WhileInstruction):
            return self._while(instruction)
        assert isinstance(instruction, OpInstruction)
        op = instruction.op
        if isinstance(op, ArrayOp):
            bind = array_steps.array_step
        elif isinstance(op, UnpinOp):
            bind = steps.unpin_step
        elif isinstance(op, ViewOp):
            bind = steps.view_step
        elif isinstance(op, ElementwiseOp) and type(op).compute is ElementwiseOp.compute:
            bind = steps.ufunc_step
        else:
            bind = steps.growing_step if instruction.grows else steps.kernel_step
        return bind(instruction, self.slots, self.device.memory_of(instruction.outputs[0]))

    def _yield(self, instruction: YieldInstruction) -> Step:
        sources, targets, releases = map(self.slots.of, (instruction.inputs, instruction.outputs, instruction.releases))

        def step(frame: Frame) -> None:
            arrays, owners = frame.arrays, frame.owners
            handles = [(arrays[slot], owners[slot]) for slot in sources]  # read all first: the targets may be sources
            for _, owner in handles:
                owner.count += 1
            frame.release(releases)
            for slot, (array, owner) in zip(targets, handles, strict=True):
                arrays[slot], owners[slot] = array, owner

        return step

    def _if(self, instruction: IfInstruction) -> Step:
        condition, releases = self.slots[instruction.inputs[0]], self.slots.of(instruction.releases)
        then, otherwise = map(self.block, instruction.branches)

        def step(frame: Frame) -> None:
            (then if frame.arrays[condition].item() else otherwise)(frame)
            frame.release(releases)

        return step

    def _while(self, instruction: WhileInstruction) -> Step:
        slots = self.slots
        enter, body = self._yield(instruction.enter), self.block(instruction.body)
        condition, releases = slots[instruction.condition], slots.of(instruction.releases)
        moves = list(zip(slots.of(instruction.carried), slots.of(instruction.outputs), strict=True))

        def step(frame: Frame) -> None:
            arrays, owners = frame.arrays, frame.owners
            enter(frame)
            while True:
                again = arrays[condition].item()
                frame.release((condition,))
                if not again:
                    break
                body(frame)
            for source, target in moves:
                arrays[target], owners[target] = arrays[source], owners[source]
                arrays[source] = owners[source] = None
            frame.release(releases)

        return step
