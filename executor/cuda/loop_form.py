"""Which loops could be one kernel, as far as can be told without their shapes."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from xdsl.ir import SSAValue

from pir.dialects.array import ArrayAppendOp, ArrayCreateOp, ArrayStackOp
from pir.dialects.base import Op, TensorOp, ViewOp
from pir.dialects.complex import PairsOp
from pir.dialects.constant import ConstantOp
from pir.dialects.internal import TransferOp, UnpinOp
from pir.dialects.shape import CheckOp, DimOp
from pir.dialects.slicing import IndexOp
from pir.dialects.types import TensorType, tensor_type, type_of
from pir.executor.compile.instructions import (
    IfInstruction,
    Instruction,
    InstructionList,
    OpInstruction,
    WhileInstruction,
)
from pir.executor.cuda.kernels import has_kernel

MOST_INSTRUCTIONS = 512


def is_spelled_out(value: SSAValue) -> bool:
    return isinstance(value.owner, ConstantOp) and tensor_type(value).size == 1


@dataclasses.dataclass(eq=False)
class LoopForm:
    loop: WhileInstruction
    """A copy, whose instructions are not grouped afterwards."""
    captures: list[SSAValue]
    """What it reads from outside, but for the constants that the kernel spells out."""
    sizing: set[SSAValue]
    """The host's values from which shapes follow. None changes from trip to trip."""
    tables: set[SSAValue]
    """The captures of which it only takes rows, so that their number need not be in the kernel's text."""
    appends: dict[SSAValue, Instruction]
    """The loop values that it never reads, but only extends by rows, each with its concat or its append."""
    stacks: dict[SSAValue, Op]
    """Those of them that are tensor arrays, each with the op that stacks it afterwards. The kernel writes the stack."""


def loop_form(loop: WhileInstruction, on_device: Collection[SSAValue]) -> LoopForm | None:
    """None also for a loop that never touches the GPU."""
    loop = _copied(loop)
    members = [loop, *loop.body.walk()]
    values = [value for member in members for value in (*member.inputs, *member.outputs)]
    if len(members) > MOST_INSTRUCTIONS or not any(value in on_device for value in values):
        return None
    makers = {value: member for member in members for value in member.outputs}
    users: defaultdict[SSAValue, list[Instruction]] = defaultdict(list)
    for member in members[1:]:
        for value in member.inputs:
            users[value].append(member)
    captures = [value for value in users if value not in makers and not is_spelled_out(value)]

    appends = {
        value: users[value][0]
        for value, yielded in zip(loop.carried, loop.body.instructions[-1].inputs[1:], strict=True)
        if _only_appends(loop, value, yielded, users)
    }
    stacks = {
        value: stack
        for value, first, last in zip(loop.carried, loop.inputs[1:], loop.outputs, strict=True)
        if value in appends and value in on_device and (stack := _stack_of(first, last))
    }
    arrays = {*stacks, *(appends[value].outputs[0] for value in stacks)}
    if not all(value in arrays or _is_ranked(value) for member in members[1:] for value in member.inputs):
        return None
    if not all(value in stacks or _is_ranked(value) for value in loop.carried):
        return None
    if not all(member in appends.values() or _is_supported(member) for member in members):
        return None

    sizing: set[SSAValue] = set()
    pending = [value for member in members for value in _shaping(member)]
    while pending:
        if (value := pending.pop()) not in sizing:
            sizing.add(value)
            if (maker := makers.get(value)) and not isinstance(maker.op, DimOp):
                if not isinstance(maker.op, TensorOp):
                    return None
                pending += maker.inputs
    tables = {value for value in captures if value in on_device and all(map(_takes_row, users[value]))}
    return LoopForm(loop, captures, sizing, tables, appends, stacks)


def _copied(item: Any) -> Any:
    if isinstance(item, InstructionList):
        return InstructionList(item.on_entry, [*map(_copied, item.instructions)])
    if isinstance(item, IfInstruction):
        return dataclasses.replace(item, branches=[*map(_copied, item.branches)])
    return dataclasses.replace(item, body=_copied(item.body)) if isinstance(item, WhileInstruction) else item


def _is_ranked(value: SSAValue) -> bool:
    return isinstance(type_ := type_of(value), TensorType) and type_.ranked


def _is_supported(instruction: Instruction) -> bool:
    op = instruction.op
    if not isinstance(instruction, OpInstruction):
        return not op.EFFECT
    if isinstance(op, PairsOp):
        return False
    return not instruction.grows and (has_kernel(op) or isinstance(op, ViewOp | DimOp | TransferOp | UnpinOp))


def _shaping(instruction: Instruction) -> list[SSAValue]:
    """Its size operands. A position and the condition of a check may change, since no shape follows from them."""
    op = instruction.op
    is_shaped = isinstance(op, TensorOp) and not isinstance(op, IndexOp | CheckOp)
    return list(instruction.inputs[op.tensor_count :]) if is_shaped and isinstance(op, TensorOp) else []


def _takes_row(instruction: Instruction) -> bool:
    return isinstance(instruction.op, IndexOp) and instruction.op.axis == 0


def _only_appends(
    loop: WhileInstruction, value: SSAValue, yielded: SSAValue, users: dict[SSAValue, list[Instruction]]
) -> bool:
    if len(users[value]) != 1 or len(users[yielded]) != 1:
        return False
    (user,) = users[value]
    grows = isinstance(user, OpInstruction) and user.grows and user.op.settings["axis"] == 0
    in_each_trip = user in loop.body.instructions and (user.inputs[0], *user.outputs) == (value, yielded)
    return in_each_trip and (grows or isinstance(user.op, ArrayAppendOp))


def _stack_of(first: SSAValue, last: SSAValue) -> Op | None:
    """For a tensor array that starts empty, and of which only the stack is wanted."""
    user = last.get_user_of_unique_use()
    is_empty = isinstance(first.owner, ArrayCreateOp)
    return user if is_empty and isinstance(user, ArrayStackOp) and user.axis == 0 else None
