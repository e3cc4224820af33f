"""Small edits that many passes make."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from xdsl.ir import Block, Operation, SSAValue, SSAValues

from pir.dialects.base import Op, ViewOp, ops_of
from pir.dialects.constant import is_literal
from pir.dialects.control import WhileOp, terminator
from pir.dialects.names import set_name
from pir.dialects.types import TensorType, type_of


def erase(op: Op) -> None:
    """Removes an op. Whatever still uses its results must be removed too."""
    op.detach()
    op.drop_all_references()


def forward(old: SSAValue, new: SSAValue) -> None:
    """Makes every use of `old` a use of `new`, which takes over its name if it has none."""
    if old is new:
        return
    hint = new.name_hint or (None if is_literal(new) else old.name_hint)
    old.replace_all_uses_with(new)
    set_name(new, hint)


def replace(op: Op, values: Sequence[SSAValue]) -> None:
    for old, new in zip(op.results, values, strict=True):
        forward(old, new)
    erase(op)


def move_before(op: Op, anchor: Op) -> None:
    assert anchor.parent is not None
    op.detach()
    anchor.parent.insert_op_before(op, anchor)


def inline(op: Op, block: Block, arguments: Sequence[SSAValue] = ()) -> None:
    """Replaces `op` by one of its blocks, and its results by what that block yields."""
    for inner, outer in zip(block.args, arguments, strict=True):
        forward(inner, outer)
    *members, end = ops_of(block)
    for member in members:
        move_before(member, op)
    replace(op, list(end.operands))


def keep_results(op: Op, kept: Sequence[int]) -> None:
    """Drops all other results of an If, a function or a call, or loop values of a While. Nothing may use them but the op's own yields."""

    def narrow(user: Op, lead: int) -> None:
        user.operands = [*user.operands[:lead], *(user.operands[lead + index] for index in kept)]

    for block in op.blocks:
        narrow(terminator(block), lead=isinstance(op, WhileOp))
    if isinstance(op, WhileOp):
        narrow(op, lead=1)
        for index in sorted(set(range(len(op.results))).difference(kept), reverse=True):
            op.body.erase_arg(op.body.args[index], safe_erase=False)
    op.results = SSAValues([op.results[index] for index in kept])
    for index, result in enumerate(op.results):
        result.index = index


def ancestor_in(block: Block, op: Operation) -> Op:
    """`op` itself if it stands in `block`, or else the If or While of `block` that it is under."""
    while op.parent is not block:
        op = cast(Op, op.parent_op())
    return cast(Op, op)


def is_movable(op: Op) -> bool:
    """Whether `op` may be merged with its twin, or leave a loop: it has no regions, and gives only tensors."""
    plain = bool(op.results) and not op.regions and not op.BARRIER
    return plain and all(isinstance(type_of(result), TensorType) for result in op.results)


def base_of(value: SSAValue) -> SSAValue:
    """The value whose storage `value` shares through views: itself, if it is no view."""
    while isinstance(value.owner, ViewOp):
        value = value.owner.operands[0]
    return value
