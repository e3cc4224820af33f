"""Finds the innermost loops that count up to a limit, and work on single elements."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import SSAValue

from pir.dialects.base import Op, ViewOp, static_size
from pir.dialects.constant import is_literal
from pir.dialects.control import IfOp, WhileOp, YieldOp, block_of, terminator
from pir.dialects.elementwise import AddOp, ElementwiseOp, SubOp
from pir.dialects.internal import UnpinOp
from pir.dialects.logic import LessOp
from pir.dialects.shape import DimOp, ReshapeOp
from pir.dialects.sizes import known
from pir.dialects.slicing import SetSliceOp, WriteOp
from pir.dialects.types import SIZE, tensor_type, type_of
from pir.executor.compile.instructions import WhileInstruction

MOST_INSTRUCTIONS = 600
"""A longer body is not written twice."""
LARGEST_STEP = 1 << 10


class Counting(NamedTuple):
    counter: int
    """The number of the loop value that grows by 1 on each trip."""
    limit: SSAValue
    """A value from outside the loop, which the counter is compared with."""
    may_leave_early: bool
    """Whether more than that comparison decides on the next trip."""
    steps: dict[int, int]
    """For each loop value that grows by a constant, that constant."""
    instructions: int


def counting(instruction: WhileInstruction) -> Counting | None:
    loop, members = instruction.op, list(instruction.body.walk())
    assert isinstance(loop, WhileOp)
    if len(members) > MOST_INSTRUCTIONS or not all(_is_on_elements(member.op) for member in members):
        return None
    condition, *yielded = terminator(loop.body).operands
    steps = {
        index: step for index, pair in enumerate(zip(loop.body.args, yielded, strict=True)) if (step := _step(*pair))
    }
    found = []
    for index in (index for index, step in steps.items() if step == 1):
        for use in yielded[index].uses:
            if isinstance(test := use.operation, LessOp) and use.index == 0 and _is_from_outside(test.y, loop):
                found.append(Counting(index, test.y, test.result is not condition, steps, len(members)))
    return min(found, key=lambda counted: counted.may_leave_early, default=None)


def _is_from_outside(value: SSAValue, loop: WhileOp) -> bool:
    block = block_of(value)
    return type_of(value) == SIZE and (is_literal(value) or (block is not None and not loop.is_ancestor(block)))


def _step(before: SSAValue, after: SSAValue) -> int:
    op = after.owner
    if type_of(before) != SIZE or not isinstance(op, AddOp | SubOp) or op.x is not before or type_of(op.y) != SIZE:
        return 0
    step = static_size(op.y)
    if not known(step) or abs(step) > LARGEST_STEP:
        return 0
    return step if isinstance(op, AddOp) else -step


def _is_on_elements(op: Op) -> bool:
    """Whether the op takes a few cycles, whatever the sizes are."""
    if isinstance(op, IfOp | YieldOp | DimOp):
        return True
    if isinstance(op, SetSliceOp):
        return len(op.indexed) == len(tensor_type(op.x).shape)
    if isinstance(op, WriteOp):
        indices = op.operands[2:]
        return len(indices) == len(tensor_type(op.result).shape) and all(tensor_type(x).size == 1 for x in indices)
    if isinstance(op, ViewOp) and not isinstance(op, ReshapeOp):  # that one may copy
        return True
    return isinstance(op, ElementwiseOp | ViewOp | UnpinOp) and tensor_type(op.result).size == 1
