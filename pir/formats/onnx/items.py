"""What an ONNX name can stand for, while a model is converted."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pir.dialects.building.value import Value


@dataclass
class Maybe:
    """An optional value. `items` is its sequence, or else an array of its one tensor; it is empty if not `present`."""

    present: Value
    items: Value
    of_sequence: bool


AnyRank = Value
Items = Value
Item = Value | Maybe


def flatten(items: Iterable[Item | None]) -> list[Value]:
    """The values that carry `items` through a region's boundary."""
    return [v for x in items if x is not None for v in ((x.present, x.items) if isinstance(x, Maybe) else (x,))]


def unflatten(values: Iterable[Value], like: Iterable[Item | None]) -> list[Any]:
    rest = iter(values)
    return [
        Maybe(next(rest), next(rest), x.of_sequence) if isinstance(x, Maybe) else None if x is None else next(rest)
        for x in like
    ]
