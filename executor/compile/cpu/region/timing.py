"""Native code for a profile: the code of an ordinary run, with a reading of the clock around each kernel.

A reading charges the time since the last one to a timer, so the timers add up to the whole. Scalar ops and views take
less time than a reading does, so they are charged to the loop around them.
"""

from __future__ import annotations

import contextlib
from ctypes import sizeof
from typing import NamedTuple

from pir.dialects.base import TensorOp, ViewOp
from pir.dialects.shape import DimOp
from pir.dialects.sizes import Spec, is_
from pir.dialects.types import I64
from pir.errors import VerifyError
from pir.executor.abi import WORD, Context, Timer, Timers
from pir.executor.compile.cpu.emit.emitter import ArenaTakes
from pir.executor.compile.cpu.emit.shared import Shared
from pir.executor.compile.cpu.emit.tensor import Operand
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Unit, Val
from pir.executor.compile.cpu.llvm.routine import routine
from pir.executor.compile.cpu.ops.values import Write, in_register
from pir.executor.compile.cpu.region.control import Region
from pir.executor.compile.cpu.support import system
from pir.executor.compile.instructions import (
    Instruction,
    InstructionList,
    NativeInstruction,
    OpInstruction,
    WhileInstruction,
)
from pir.executor.compile.work import Work, is_counted, work


class TimerPlace(NamedTuple):
    offset: int
    ranks: tuple[int, ...]
    """Of the shapes that it keeps."""


class TimerTable:
    """Where each instruction's timer is. That of None has the scalars and views that are in no loop."""

    def __init__(self) -> None:
        self.places: dict[Instruction | None, TimerPlace] = {}
        self.words = sizeof(Timers) // WORD

    def offset(self, instruction: Instruction | None, ranks: tuple[int, ...] = ()) -> int:
        if instruction not in self.places:
            self.places[instruction] = TimerPlace(self.words, ranks)
            self.words += sizeof(Timer) // WORD + sum(ranks)
        return self.places[instruction].offset


@routine(PTR, I64)
def lap(f: Function, context: Val, offset: Val) -> None:
    """Charges a timer. With an offset of 0 it measures what a reading itself takes."""
    now, pointer = system.clock(f), context.record(Context).timers
    timers, timer = pointer.record(Timers), pointer.at(offset).record(Timer)
    passed = now - timers.last_reading
    timers.last_reading = now
    with f.when(offset == 0):
        timers.least_between_readings = f.min(timers.least_between_readings, passed)
        f.leave()
    timer.nanoseconds += passed
    timer.readings += 1


def lap_unit() -> Unit:
    return lap.define(Unit()).unit


class TimedRegion(Region):
    def __init__(
        self, table: TimerTable, shared: Shared, name: str, arena_takes: ArenaTakes, whole: NativeInstruction
    ) -> None:
        self.table, self.whole = table, whole
        self.around: WhileInstruction | None = None
        super().__init__(shared, name, arena_takes, whole)

    def _lap(self, offset: int) -> None:
        lap(self.f, self.context, offset)

    def _count(self, offset: int, done: Work) -> None:
        timer = self.state.timers.at(offset).record(Timer)
        timer.calls += 1
        if not is_(done.operations, 0):
            timer.operations += done.operations
        if not is_(done.nbytes, 0):
            timer.nbytes += done.nbytes
        for index, size in enumerate(size for shape in done.shapes for size in shape):
            timer.sizes[index] = size

    def block(self, region: InstructionList) -> list[Operand]:
        if region is self.whole.code:
            for _ in range(4):
                self._lap(0)
        elif self.around and region is self.around.body:
            self._count(self.table.offset(self.around), Work())
        results = super().block(region)
        if region is self.whole.code:
            self._lap(self.table.offset(None))
        return results

    def _while(self, instruction: WhileInstruction) -> list[Operand]:
        self._lap(self.table.offset(outer := self.around))
        self.around = instruction
        results = super()._while(instruction)
        self._lap(self.table.offset(instruction))
        self.around = outer
        return results

    def emit(self, instruction: OpInstruction, write: Write) -> None:
        op, lines = instruction.op, self.f.lines
        if isinstance(op, DimOp) or all(map(in_register, (*instruction.inputs, *instruction.outputs))):
            return super().emit(instruction, write)
        operands: list[Spec | Int] = []
        if isinstance(op, TensorOp) and is_counted(instruction):
            operands = [
                *map(self.spec, op.operands[: op.tensor_count]),
                *map(self.size, op.operands[op.tensor_count :]),
            ]
        self._lap(self.table.offset(self.around))
        start = len(lines)
        super().emit(instruction, write)
        if isinstance(op, ViewOp) and not any("@kernel_" in line for line in lines[start:]):
            lines[start - 1] = ""  # it never copies
            return
        done = Work()
        with contextlib.suppress(VerifyError):  # the instruction is sure to fail
            done = work(self, op, operands) if isinstance(op, TensorOp) and operands else done
        self._lap(offset := self.table.offset(instruction, tuple(map(len, done.shapes))))
        self._count(offset, done)
