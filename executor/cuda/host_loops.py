"""Loops and calls that never touch the GPU go to the CPU's native compiler."""

from __future__ import annotations

from collections.abc import Collection

from xdsl.ir import SSAValue

from pir.executor.compile.cpu.region.segments import make_regions_native
from pir.executor.compile.instructions import CallInstruction, InstructionList, WhileInstruction


def make_host_loops_native(region: InstructionList, on_device: Collection[SSAValue]) -> None:
    for index, instruction in enumerate(region.instructions):
        alone = InstructionList([], [instruction])
        touched = (value for item in alone.walk() for value in (*item.inputs, *item.outputs))
        if isinstance(instruction, WhileInstruction | CallInstruction) and not any(
            value in on_device for value in touched
        ):
            make_regions_native(alone)
            (region.instructions[index],) = alone.instructions
        else:
            for inner in instruction.regions:
                make_host_loops_native(inner, on_device)
