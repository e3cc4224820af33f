"""Names buffers for people: the ones that outlived a run, or that fill the memory."""

from __future__ import annotations

from collections.abc import Sequence

from pir.base.units import format_bytes
from pir.errors import LeakError
from pir.executor.artifact import Origin
from pir.executor.runtime.values import Buffer


def describe_value(value: Origin | None) -> str:
    if value is None:
        return "working memory"
    source = f"made by {value.maker.op} at {value.maker.place}" if value.maker else "a copy of an input or an output"
    return f"{f'%{value.name}' if value.name else 'a value'} ({value.type}), {source}"


def list_buffers(buffers: Sequence[Buffer], origins: Sequence[Origin | None], most: int = 8) -> str:
    """One line for each of the largest origins."""
    groups: dict[Origin | None, list[int]] = {}
    for buffer in buffers:
        origin = origins[buffer.origin] if buffer.origin < len(origins) else None
        groups.setdefault(origin, []).append(buffer.size)
    rows = sorted(((sum(sizes), len(sizes), describe_value(origin)) for origin, sizes in groups.items()), reverse=True)
    lines = [
        f"  {text}: {format_bytes(size)}" + f" ({size} bytes)" * (size >= 1024) + f" in {count} buffers" * (count > 1)
        for size, count, text in rows[:most]
    ]
    return "\n".join(lines + [f"  and {len(rows) - most} more"] * (len(rows) > most))


def leak_error(buffers: Sequence[Buffer], origins: Sequence[Origin | None]) -> LeakError:
    size = format_bytes(sum(buffer.size for buffer in buffers))
    return LeakError(f"leak: {size} outlived the run:\n{list_buffers(buffers, origins)}")
