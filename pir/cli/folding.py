"""An instruction list laid out on one axis, with each loop's body once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.ir import SSAValue

from pir.dialects.base import LiteralOp, Op
from pir.dialects.control import ReturnOp
from pir.dialects.internal import FusedOp
from pir.executor.compile.instructions import IfInstruction, Instruction, InstructionList, WhileInstruction


@dataclass(eq=False)
class Site:
    """An instruction's place on the axis, and what a trace saw there."""

    instruction: Instruction
    position: int
    parent: Site | None
    region: InstructionList
    end: int = 0
    """The last position under it."""
    calls: int = 0
    seconds: float = 0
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

    def outward(self) -> Iterator[Site]:
        site: Site | None = self
        while site:
            yield site
            site = site.parent


def members(op: Op) -> list[Op]:
    """The ops of the source that run as this one."""
    return [member for member in op.members if not isinstance(member, LiteralOp)] if isinstance(op, FusedOp) else [op]


def lay_out(body: InstructionList) -> list[Site]:
    sites: list[Site] = []

    def visit(region: InstructionList, parent: Site | None) -> None:
        for instruction in region.instructions:
            sites.append(site := Site(instruction, len(sites), parent, region))
            if site.is_control:
                for inner in instruction.regions:
                    visit(inner, site)
            site.end = len(sites) - 1

    visit(body, None)
    return sites


def next_use(sites: list[Site], now: Site, value: SSAValue) -> tuple[Site, bool] | None:
    """The first instruction from `now` on that reads `value`, and whether that is only in a loop's next trip."""

    def first_reader(start: int, stop: int) -> Site | None:
        return next((site for site in sites[start : stop + 1] if value in site.instruction.inputs), None)

    def last_in_region(site: Site) -> int:
        last = site.parent.end if site.parent else len(sites) - 1
        return next(other.end for other in reversed(sites[: last + 1]) if other.region is site.region)

    for site in now.outward():
        if reader := first_reader(site.position + 1 if site is now else site.end + 1, last_in_region(site)):
            return reader, False
        loop = site.parent
        if loop and loop.is_loop and not _is_made_in(loop, value):
            if reader := first_reader(loop.position + 1, loop.end):
                return reader, True
    return None


def _is_made_in(loop: Site, value: SSAValue) -> bool:
    return loop.instruction.op.is_ancestor(value.owner)


def is_return(site: Site) -> bool:
    return isinstance(site.instruction.op, ReturnOp)
