"""What the interpreter runs at level 2, where everything is meant to be native code, and why."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pir.dialects.base import Op
from pir.dialects.control import FunctionOp
from pir.dialects.types import type_of
from pir.executor.compile.cpu import table
from pir.executor.compile.instructions import (
    CallInstruction,
    InstructionList,
    NativeInstruction,
    Plan,
    WhileInstruction,
    YieldInstruction,
)
from pir.executor.options import Options


class Fallback(NamedTuple):
    op: Op
    reason: str
    loop: Op | None
    """The innermost loop or function around it."""
    is_cause: bool
    """Whether it has no native form itself. The others are there because of such an op."""


def fallbacks(plan: Plan, options: Options) -> list[Fallback]:
    """The causes come first, and of them those in loops."""
    if not (options.device == "cpu" and options.opt_level == 2 and options.native_regions):
        return []
    rows = [*_outside(plan.body, None)]
    for function in plan.functions:
        rows += () if function.is_native else _outside(function.body, function.op)
    return sorted(rows, key=lambda row: (not row.is_cause, not row.op.regions, not row.loop))


def notes(plan: Plan, options: Options) -> list[str]:
    """One warning, if a loop is left to the interpreter."""
    causes = [row for row in fallbacks(plan, options) if row.is_cause and row.loop]
    if not causes:
        return []
    op, reason, loop, _ = causes[0]
    assert loop
    culprit = "it" if op is loop else f"{op.name} at {op.place}"
    others = f" A profile lists {len(causes) - 1} more such ops." if len(causes) > 1 else ""
    slow = "loop is not native code, so each trip"
    if isinstance(loop, FunctionOp):
        slow = "function is not native code, so each call"
    return [f"{loop.place}: this {slow} goes through Python, because {culprit} {reason}.{others}"]


def _outside(region: InstructionList, loop: Op | None) -> Iterator[Fallback]:
    for instruction in region.instructions:
        if isinstance(instruction, NativeInstruction | YieldInstruction):
            continue
        op = instruction.op
        inside = op if isinstance(instruction, WhileInstruction) else loop
        if not table.has_native_form(op):
            yield Fallback(op, _reason(op), inside, True)
        elif instruction.regions or isinstance(instruction, CallInstruction):
            yield Fallback(op, "holds an op that is not native", loop, False)
        else:
            yield Fallback(op, "takes less time than a native call would", loop, False)
        for inner in instruction.regions:
            yield from _outside(inner, inside)


def _reason(op: Op) -> str:
    for value in (*op.operands, *op.results):
        if not table.can_hold(value):
            why = "whose rank is unknown" if "*" in str(value.type) else "which this CPU cannot convert"
            return f"has a value of type {type_of(value)}, {why}"
    if table.kernel_for(type(op)):
        return f"has no native form for ({', '.join(str(type_of(value)) for value in op.operands[:3])})"
    return "has no native form"
