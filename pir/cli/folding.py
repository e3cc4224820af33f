"""An instruction list laid out on one axis, with each loop's body once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.ir import SSAValue

from pir.dialects.control import ReturnOp
from pir.executor.compile.instructions import IfInstruction, Instruction, InstructionList, WhileInstruction


@dataclass(eq=False)
class Spot:
    """An instruction's place on the axis, and what a trace saw there."""

    instruction: Instruction
    position: int
    parent: Spot | None
    region: InstructionList
    end: int = 0
    """The last position under it."""
    calls: int = 0
    live: int = 0
    """The most bytes that were live while it ran."""
    trips: int = 0
    trip_began: int = 0

    @property
    def is_loop(self) -> bool:
        return isinstance(self.instruction, WhileInstruction)

    @property
    def is_control(self) -> bool:
        return isinstance(self.instruction, IfInstruction | WhileInstruction)

    def outward(self) -> Iterator[Spot]:
        spot: Spot | None = self
        while spot:
            yield spot
            spot = spot.parent


def lay_out(bodies: list[InstructionList]) -> list[Spot]:
    spots: list[Spot] = []

    def visit(region: InstructionList, parent: Spot | None) -> None:
        for instruction in region.instructions:
            spots.append(spot := Spot(instruction, len(spots), parent, region))
            if spot.is_control:
                for inner in instruction.regions:
                    visit(inner, spot)
            spot.end = len(spots) - 1

    for body in bodies:
        visit(body, None)
    return spots


def next_use(spots: list[Spot], now: Spot, value: SSAValue) -> tuple[Spot, bool] | None:
    """The first instruction from `now` on that reads `value`, and whether that is only in a loop's next trip."""

    def first_reader(start: int, stop: int) -> Spot | None:
        return next((spot for spot in spots[start : stop + 1] if value in spot.instruction.inputs), None)

    def last_in_region(spot: Spot) -> int:
        last = spot.parent.end if spot.parent else len(spots) - 1
        return next(other.end for other in reversed(spots[: last + 1]) if other.region is spot.region)

    for spot in now.outward():
        if reader := first_reader(spot.position + 1 if spot is now else spot.end + 1, last_in_region(spot)):
            return reader, False
        loop = spot.parent
        if loop and loop.is_loop and not _is_made_in(loop, value):
            if reader := first_reader(loop.position + 1, loop.end):
                return reader, True
    return None


def _is_made_in(loop: Spot, value: SSAValue) -> bool:
    return loop.instruction.op.is_ancestor(value.owner)


def is_return(spot: Spot) -> bool:
    return isinstance(spot.instruction.op, ReturnOp)
