"""Keeps the checks on the way to the loss in a program that gives the gradients alone.

A token passes a twin of each check, in and out of regions, and the first gradient waits for it. So only what the
conditions read is computed, and not the whole loss.

    %y = check %x, %holds                  %token = check 1, %holds
    return %y                  becomes     return check %gradient, %token
"""

from __future__ import annotations

from collections.abc import Collection

from xdsl.ir import Block, Operation, SSAValue

from pir.dialects.base import ops_of
from pir.dialects.building.value import Value
from pir.dialects.control import IfOp, WhileOp, add_result, terminator
from pir.dialects.shape import CheckOp
from pir.dialects.types import SIZE, ArrayType
from pir.passes.autodiff.backward import Counting
from pir.passes.autodiff.flow import advance, carry, reachable, sources


def checks_under(loss: SSAValue) -> set[Operation]:
    """The checks on which `loss` depends, and the ops whose regions hold them."""
    found: set[Operation] = set()
    for value in reachable([loss], sources):
        op: Operation | None = value.owner if isinstance(value.owner, CheckOp) else None
        while op is not None and op not in found:
            found.add(op)
            op = op.parent_op()
    return found


def after_checks(b: Counting, checks: Collection[Operation], gradient: SSAValue) -> SSAValue:
    """`gradient`, in a run that gets past `checks`."""
    token, g = _thread(b, b.root, checks, b.constant(1)), b.of(gradient)
    with b.ahead_of(terminator(b.root)):
        if isinstance(g.type, ArrayType):
            return b.branch(token == 1, lambda: [g], lambda: [b.array(g.dtype)])[0].ssa
        return b.emit(CheckOp, g, token, message="a check on the loss failed").ssa


def _thread(b: Counting, block: Block, checks: Collection[Operation], token: Value) -> Value:
    for op in ops_of(block):
        if op not in checks:
            continue
        if isinstance(op, WhileOp):
            (token,) = advance(op, [_thread(b, op.body, checks, *carry(op, [token]))])
        elif isinstance(op, IfOp):
            token = b.of(add_result(op, SIZE, [_thread(b, branch, checks, token).ssa for branch in op.blocks]))
        else:
            with b.ahead_of(op):
                token = b.emit(CheckOp, token, b.of(op.operands[1]), **op.settings)
    return token
