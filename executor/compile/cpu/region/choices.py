"""Finds the branches that are better run both ways, as `n // 2 if n % 2 == 0 else 3 * n + 1` is.

LLVM turns such a branch into a select, which cannot be mispredicted; but not if it has a check on overflow.
"""

from __future__ import annotations

from pir.dialects.elementwise import CastOp, DivisionOp, ElementwiseOp, PowOp
from pir.dialects.logic import NotOp
from pir.dialects.math import FloatOp
from pir.dialects.overflow import OverflowsOp
from pir.dialects.shape import CheckOp
from pir.executor.compile.cpu.ops.values import in_register, is_fixed
from pir.executor.compile.instructions import IfInstruction

MOST_OPS = 4
"""Beside those that only serve a check."""


def is_cheap_choice(instruction: IfInstruction) -> bool:
    if not all(in_register(value) for branch in instruction.branches for value in branch.on_entry):
        return False
    members = [member for branch in instruction.branches for member in branch.instructions]
    if not all(in_register(value) for member in members for value in (*member.inputs, *member.outputs)):
        return False
    ops = [member.op for branch in instruction.branches for member in branch.instructions[:-1]]
    for op in ops:
        if not isinstance(op, ElementwiseOp | CheckOp) or isinstance(op, FloatOp | PowOp):
            return False
        if isinstance(op, DivisionOp) and not is_fixed(op.y):
            return False
    work = [op for op in ops if not isinstance(op, CheckOp | OverflowsOp | NotOp | CastOp)]
    return len(work) <= MOST_OPS and any(isinstance(op, OverflowsOp) for op in ops)
