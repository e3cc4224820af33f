"""The loop of a function that `pir.spread` calls, where its trips can run in the lanes of vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.lanes.loops import Lane
from pir.executor.compile.cpu.lanes.machine import run_lanes
from pir.executor.compile.cpu.llvm.code import Int, Val
from pir.executor.compile.cpu.ops.values import ValueEmitter
from pir.executor.compile.cpu.region.loops import Loop, _State
from pir.executor.compile.instructions import InstructionList, WhileInstruction


class LaneLoop(Loop):
    """The ordinary loop follows. It has no trip left, unless a check has failed in a lane.

    Even one lane runs in a vector. A function of floats may round otherwise there, and the threads must not show in a result.
    """

    def __init__(
        self,
        e: ValueEmitter,
        instruction: WhileInstruction,
        block: Callable[[InstructionList], list[Operand]],
        first: Sequence[Operand],
        lane: Lane,
        end: Val,
    ) -> None:
        super().__init__(e, instruction, block, first)
        self.lane, self.end = lane, end

    def write(self) -> list[Operand]:
        e, state = self.e, self._pack(self.first)
        first, carried = state.number(0), self._unpack(state)
        unchanged = dict(zip(self.instruction.carried, carried, strict=True))
        outputs = [x for index in self.lane.outputs if isinstance(x := carried[index], Tensor) and x.is_alone]
        fits: Int = len(outputs) == len(self.lane.outputs) and (first >= 0) & (self.end > first)
        for out, row in zip(outputs, self.lane.rows, strict=False):
            fits = fits & out.is_row_major() & (self.end <= out.shape[0])
            for size, wanted in zip(out.shape[1:], row, strict=False):
                fits = fits & (size == (wanted or 0))

        def shared(value: SSAValue) -> Operand:
            return unchanged[value] if value in unchanged else e.get(value)

        def in_lanes() -> Val:
            return run_lanes(e, self.lane.body, shared, outputs, first, self.end)

        is_done = e.f.branch(fits, in_lanes, lambda: e.f.value(False))
        return self._unpack(self._plain(_State(e.f.value(state.goes_on & (is_done == 0)), state.carried)))
