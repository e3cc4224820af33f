"""What profiles and reports call an op."""

from __future__ import annotations

from pir.dialects.base import LiteralOp, Op
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.internal import FusedOp, InterleaveOp
from pir.dialects.reduce import ReduceOp
from pir.dialects.slicing import PadOp
from pir.executor.artifact import Label
from pir.executor.compile.slots import label


def members(op: Op) -> list[Op]:
    """The ops of the source that run as this one."""
    inner = [member for member in op.members if not isinstance(member, LiteralOp)] if isinstance(op, FusedOp) else []
    return inner or [op]


def labels(op: Op) -> tuple[Label, ...]:
    return tuple(map(label, members(op)))


def op_name(op: Op) -> str:
    names = [member.name.removeprefix("pir.") for member in members(op)]
    if len(names) == 1:
        return names[0]
    return f"fused({', '.join(names[:6])}{f' and {len(names) - 6} more' * (len(names) > 6)})"


def op_kind(op: Op) -> str:
    ops = members(op)
    if heavy := [member for member in ops if not isinstance(member, ElementwiseOp | ReduceOp | PadOp | InterleaveOp)]:
        return op_name(heavy[0])
    if any(isinstance(member, ReduceOp) for member in ops):
        return "reduction"
    return "pad" if isinstance(ops[0], PadOp) else "elementwise"
