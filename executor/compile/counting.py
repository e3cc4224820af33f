"""Finds the loops that count up to a limit and work on single elements, with no loop inside but for a very short one."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import SSAValue

from pir.dialects.base import Op, ViewOp, static_size
from pir.dialects.constant import constant_of, is_literal
from pir.dialects.control import IfOp, WhileOp, YieldOp, block_of, terminator
from pir.dialects.elementwise import AddOp, ElementwiseOp, SubOp
from pir.dialects.internal import UnpinOp
from pir.dialects.logic import AndOp, GreaterOp, LessOp
from pir.dialects.math import FloatOp
from pir.dialects.shape import DimOp, ReshapeOp
from pir.dialects.sizes import is_, known
from pir.dialects.slicing import SetSliceOp, WriteOp
from pir.dialects.types import SIZE, tensor_type, type_of
from pir.executor.compile.instructions import WhileInstruction

MOST_INSTRUCTIONS = 600
"""A longer body is not written twice."""
LARGEST_STEP = 1 << 10
FEW_TRIPS = 8
FUNCTION_CYCLES = 10


class Counting(NamedTuple):
    counter: int
    """The number of the loop value that grows by 1 on each trip."""
    limit: SSAValue
    """A value from outside the loop. There is no further trip once the counter has reached it."""
    may_leave_early: bool
    """Whether more than that decides on the next trip."""
    steps: dict[int, int]
    """For each loop value that grows by a constant, that constant."""
    few_trips: int
    """The most that it makes, if it counts from 0 to a small constant; and else 0."""
    instructions: int
    """About how many a trip runs."""


def is_all_on_elements(instruction: WhileInstruction) -> bool:
    """Of the loops inside it too."""
    return all(isinstance(x, WhileInstruction) or _is_on_elements(x.op) for x in instruction.body.walk())


def cycles_on_elements(instruction: WhileInstruction) -> int | None:
    """About how many a trip takes, if it works only on single elements."""
    count = 0
    for member in instruction.body.walk():
        if isinstance(member, WhileInstruction):
            if (inner := counting(member)) is None or not inner.few_trips:
                return None
            count += inner.few_trips * inner.instructions
        elif not _is_on_elements(member.op):
            return None
        count += FUNCTION_CYCLES if isinstance(member.op, FloatOp) else 1
    return count


def counting(instruction: WhileInstruction) -> Counting | None:
    loop = instruction.op
    assert isinstance(loop, WhileOp)
    if sum(1 for _ in instruction.body.walk()) > MOST_INSTRUCTIONS or not (count := cycles_on_elements(instruction)):
        return None
    condition, *yielded = terminator(loop.body).operands
    pairs = enumerate(zip(loop.body.args, yielded, strict=True))
    steps = {index: step for index, pair in pairs if (step := _step(*pair))}
    for test in _needed_for(condition):
        less, greater = _ordered(test)
        for index, step in steps.items():
            if step == 1 and less is yielded[index] and greater is not None and _is_from_outside(greater, loop):
                trips = static_size(greater)
                is_few = is_(static_size(loop.operands[1 + index]), 0) and known(trips) and 0 < trips <= FEW_TRIPS
                few = trips if is_few and trips * count <= MOST_INSTRUCTIONS else 0
                return Counting(index, greater, test is not condition, steps, few, count)
    return None


def _needed_for(condition: SSAValue, depth: int = 4) -> list[SSAValue]:
    """The conditions that must hold for this one to hold."""
    op, found = condition.owner, [condition]
    if isinstance(op, AndOp) and depth:
        found += [x for operand in op.operands for x in _needed_for(operand, depth - 1)]
    elif isinstance(op, IfOp) and depth:  # `a and b`, whose other branch gives `a` or False
        then, otherwise = (terminator(block).operands[op.results.index(condition)] for block in op.blocks)
        constant = constant_of(otherwise)
        if otherwise is op.operands[0] or (constant is not None and not constant.any()):
            found += [*_needed_for(op.operands[0], depth - 1), *_needed_for(then, depth - 1)]
    return found


def _ordered(test: SSAValue) -> tuple[SSAValue | None, SSAValue | None]:
    op = test.owner
    if isinstance(op, LessOp):
        return op.x, op.y
    return (op.y, op.x) if isinstance(op, GreaterOp) else (None, None)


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
