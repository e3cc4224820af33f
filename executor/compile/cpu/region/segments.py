"""Finds the stretches of an instruction list that run as native functions."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

from xdsl.ir import SSAValue

from pir.dialects.base import CompositeOp, Op, ViewOp
from pir.dialects.internal import FusedOp
from pir.dialects.sorting import ArgSortPartOp
from pir.executor.compile.cpu.ops.values import in_register, is_fixed
from pir.executor.compile.cpu.table import WITH_SCRATCH, can_hold, has_native_form
from pir.executor.compile.instructions import (
    CallInstruction,
    Instruction,
    InstructionList,
    NativeInstruction,
    Plan,
    WhileInstruction,
    YieldInstruction,
)

MOST_INSTRUCTIONS = 1000
"""Longer straight-line code is cut into several functions, which bounds their stack frames."""


def make_kernels_native(region: InstructionList) -> None:
    """Wraps each op whose reference kernel is missing or far slower, on its own.

    Products are among them, since leaving those to BLAS would set its threads against ours.
    """
    for index, instruction in enumerate(region.instructions):
        for inner in instruction.regions:
            make_kernels_native(inner)
        if is_kernel(instruction.op):
            region.instructions[index] = wrapped([instruction])


def is_kernel(op: Op) -> bool:
    return isinstance(op, (FusedOp, CompositeOp, ArgSortPartOp, *WITH_SCRATCH)) and has_native_form(op)


def make_regions_native(region: InstructionList, in_loop: bool = False) -> None:
    """Wraps each longest stretch that has a native form. An op without one leaves only the If and While ops around
    it to the interpreter."""
    instructions: list[Instruction] = []
    for native, group in itertools.groupby(region.instructions, _is_native):
        stretch = list(group)
        if native and (not in_loop or _is_worth_a_call(stretch)):
            instructions += [
                wrapped(stretch[i : i + MOST_INSTRUCTIONS]) for i in range(0, len(stretch), MOST_INSTRUCTIONS)
            ]
            continue
        for instruction in stretch:
            for inner in instruction.regions:
                make_regions_native(inner, in_loop or isinstance(instruction, WhileInstruction))
        instructions += stretch
    region.instructions = instructions


def make_functions_native(plan: Plan, elsewhere: Collection[SSAValue] = ()) -> None:
    """Marks each function that is native all through, with all that it calls. None of its values may be `elsewhere`."""
    calls = [item for item in plan.walk() if isinstance(item, CallInstruction)]
    for function in plan.functions:
        values = [*function.parameters, *(x for item in function.body.walk() for x in (*item.inputs, *item.outputs))]
        values += (x for call in calls if call.function is function for x in (*call.inputs, *call.outputs))
        function.is_native = all(can_hold(value) and value not in elsewhere for value in values)
    while mixed := [x for x in plan.functions if x.is_native and not all(map(_has_native_form, x.body.walk()))]:
        for function in mixed:
            function.is_native = False


def _all(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    return InstructionList((), list(instructions)).walk()


def _is_native(instruction: Instruction) -> bool:
    if isinstance(instruction, YieldInstruction):
        return False
    return all(map(_has_native_form, _all([instruction])))


def _has_native_form(item: Instruction) -> bool:
    if isinstance(item, CallInstruction):
        return item.function.is_native
    return has_native_form(item.op) and all(map(can_hold, item.outputs))


def _is_worth_a_call(stretch: Sequence[Instruction]) -> bool:
    """A native call costs as much as a few interpreted views or scalar ops, which matters in a loop."""
    return len(stretch) > 4 or not all(map(_is_trivial, stretch))


def _is_trivial(instruction: Instruction) -> bool:
    if instruction.op.regions or isinstance(instruction, CallInstruction):
        return False
    return isinstance(instruction.op, ViewOp) or all(map(in_register, (*instruction.inputs, *instruction.outputs)))


def wrapped(stretch: Sequence[Instruction]) -> NativeInstruction:
    defined: set[SSAValue] = set()
    released: set[SSAValue] = set()
    used: dict[SSAValue, None] = {}
    for item in _all(stretch):
        defined.update(item.outputs)
        used.update(dict.fromkeys(item.inputs))
        released.update(item.releases, *(region.on_entry for region in item.regions))
        if isinstance(item, WhileInstruction):
            released.update(item.enter.releases)
    inputs = [value for value in used if value not in defined and not is_fixed(value)]
    outputs = [value for item in stretch for value in item.outputs if value not in released]
    dying = [value for value in inputs if value in released]
    return NativeInstruction(stretch[0].op, inputs, outputs, dying, code=InstructionList((), list(stretch)))
