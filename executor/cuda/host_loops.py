"""Loops that never touch the GPU go to the CPU's native compiler."""

from __future__ import annotations

from collections.abc import Collection

from xdsl.ir import SSAValue

from pir.dialects.program import Module
from pir.executor.compile.instructions import Instruction, InstructionList, NativeInstruction, Plan, WhileInstruction
from pir.executor.device import Device
from pir.executor.options import Options


def compile_host_loops(
    module: Module, region: InstructionList, on_device: Collection[SSAValue], options: Options
) -> dict[Instruction, Device]:
    """Replaces them in `region`, and gives the device that binds each new instruction."""
    binders: dict[Instruction, Device] = {}
    for index, instruction in enumerate(region.instructions):
        alone = InstructionList([], [instruction])
        touched = (value for item in alone.walk() for value in (*item.inputs, *item.outputs))
        if isinstance(instruction, WhileInstruction) and not any(value in on_device for value in touched):
            from pir.executor.compile.cpu.device import CpuDevice  # llvmlite is slow to import

            (cpu := CpuDevice(options)).compile(module, Plan([], [], alone))
            (region.instructions[index],) = alone.instructions
            binders.update({item: cpu for item in alone.walk() if isinstance(item, NativeInstruction)})
        else:
            for inner in instruction.regions:
                binders.update(compile_host_loops(module, inner, on_device, options))
    return binders
