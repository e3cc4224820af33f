"""Names buffers for people: the ones that outlived a run, or that fill the memory."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from pir.dialects.base import Op
from pir.dialects.control import terminator
from pir.dialects.internal import FusedOp
from pir.errors import LeakError
from pir.executor.runtime.values import Buffer
from pir.units import format_bytes


def maker(value: SSAValue) -> Op | None:
    """The op of the user's program that made `value`; None for an input."""
    if isinstance(value.owner, FusedOp):
        value = terminator(value.owner.body).operands[value.owner.results.index(value)]
    return value.owner if isinstance(value.owner, Op) else None


def describe_value(value: SSAValue | None) -> str:
    if value is None:
        return "working memory"
    name, op = f"%{value.name_hint}" if value.name_hint else "a value", maker(value)
    return f"{name} ({value.type}), " + (
        f"made by {op.name} at {op.place}" if op else "a copy of an input or an output"
    )


def list_buffers(buffers: Sequence[Buffer], most: int = 8) -> str:
    """One line for each of the largest origins."""
    groups: dict[SSAValue | None, list[int]] = {}
    for buffer in buffers:
        groups.setdefault(buffer.origin, []).append(buffer.size)
    rows = sorted(((sum(sizes), len(sizes), describe_value(origin)) for origin, sizes in groups.items()), reverse=True)
    lines = [
        f"  {text}: {format_bytes(size)}" + f" ({size} bytes)" * (size >= 1024) + f" in {count} buffers" * (count > 1)
        for size, count, text in rows[:most]
    ]
    return "\n".join(lines + [f"  and {len(rows) - most} more"] * (len(rows) > most))


def leak_error(buffers: Sequence[Buffer]) -> LeakError:
    return LeakError(f"leak: {format_bytes(sum(b.size for b in buffers))} outlived the run:\n{list_buffers(buffers)}")
