"""Gives temporaries offsets in one arena, so that those whose lifetimes do not meet share their bytes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(eq=False)
class Lifetime:
    """`size` bytes that are needed from `start` to `end`, both included.

    Times follow the order of the text, so the two branches of an If never meet.
    """

    size: int
    start: int
    end: int
    offset: int = 0


def most_live(lifetimes: Sequence[Lifetime]) -> int:
    """The most bytes that are live at once: the lower bound for an arena."""
    changes = sorted(change for life in lifetimes for change in ((life.start, life.size), (life.end + 1, -life.size)))
    return max(itertools.accumulate(size for _, size in changes), default=0)


def place(lifetimes: Sequence[Lifetime]) -> int:
    """Sets each offset, and gives the arena's size. The largest go first, each into the lowest gap that it fits."""
    meets: dict[Lifetime, list[Lifetime]] = {life: [] for life in lifetimes}
    live: list[Lifetime] = []
    for life in sorted(lifetimes, key=lambda life: life.start):
        live = [other for other in live if other.end >= life.start]
        for other in live:
            meets[other].append(life)
        meets[life] += live
        live.append(life)
    placed: set[Lifetime] = set()
    for life in sorted(lifetimes, key=lambda life: (-life.size, life.start)):
        life.offset = 0
        for other in sorted(placed.intersection(meets[life]), key=lambda other: other.offset):
            if other.offset >= life.offset + life.size:
                break
            life.offset = max(life.offset, other.offset + other.size)
        placed.add(life)
    return max((life.offset + life.size for life in lifetimes), default=0)
