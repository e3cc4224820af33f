"""Small edits that many passes make."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op, ops_of
from pir.dialects.constant import is_literal


def erase(op: Op) -> None:
    assert op.parent is not None
    op.parent.erase_op(op)


def forward(old: SSAValue, new: SSAValue) -> None:
    """Makes every use of `old` a use of `new`, which takes over its name if it has none."""
    hint = new.name_hint or (None if is_literal(new) else old.name_hint)
    old._name = None  # xDSL would pass the name on through a setter that strips suffixes
    old.replace_all_uses_with(new)
    new._name = hint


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
