"""Figures as Markdown."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

Cell = str | float | None


def number(value: Cell) -> str:
    """Three significant digits or the whole integer part, and a dash for a figure that was not taken."""
    if value is None or isinstance(value, str):
        return value or "-"
    digits = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(digits, 0)}f}"


def ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a is not None and b else None


def geometric_mean(values: Iterable[float | None]) -> float | None:
    """None unless every value is there: a mean over fewer would be another figure."""
    listed = list(values)
    logs = [math.log(value) for value in listed if value]
    return math.exp(sum(logs) / len(logs)) if logs and len(logs) == len(listed) else None


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    lines = [list(header), *([number(cell) for cell in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    print(f"\n### {title}\n")
    for first, *rest in lines:
        cells = [first.ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))]
        print(f"| {' | '.join(cells)} |", flush=True)
