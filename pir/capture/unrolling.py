"""Which loops of a known length become loops of the program, and which are unrolled.

A loop is unrolled if its copies are small, or if it cannot be a loop: it needs its counter before the run, or its items
are of many kinds. That a loop needs its counter shows only as a refusal, and the function is then traced again.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from pir.capture.flow import MOST_STEPS, TooLong
from pir.errors import PirError, Place

SHORT = 8
"""A loop over a range or an array is unrolled only up to this many trips, with those of the loops around it."""
SMALL_OPS, SMALL_STEPS = 256, 20_000
"""The most ops, and statements run by the tracer, that the copies may come to where a loop would do."""
MOST_TRIPS, MOST_ITEMS = 256, 1024
"""How far a loop over a range or an array, and one over a list, are unrolled if they have to be."""
MOST_OPS = 100_000
"""The limit for the copies of one loop."""


class Loop(NamedTuple):
    node: ast.AST
    place: Place
    """Tells apart the uses of a loop in pir's own code, such as that of `sum`."""


@dataclass
class Copies:
    """What the trips of an unrolled loop have cost."""

    loop: Loop
    size: int
    ops: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)

    def add(self, ops: int, steps: int) -> None:
        self.ops.append(ops)
        self.steps.append(steps)

    def are_large(self) -> bool:
        """Whether they would be, if the trips still to come were like the last."""
        left = self.size - len(self.ops)
        if not left:
            return False
        return sum(self.ops) + self.ops[-1] * left > SMALL_OPS or sum(self.steps) + self.steps[-1] * left > SMALL_STEPS

    def check_limits(self, steps_left: int) -> None:
        """Refuses as soon as it is plain that the trips to come will pass a limit."""
        is_sure = len(self.ops) > 2 and not self._may_end_early
        left = self.size - len(self.ops) if is_sure else 0
        if sum(self.ops) + min(self.ops[-2:]) * left > MOST_OPS:
            limit = f"{MOST_OPS:,} ops"
        elif min(self.steps[-2:]) * left > steps_left:
            limit = f"{MOST_STEPS:,} steps of tracing"
        else:
            return
        raise TooLong(
            f"the loop on line {self.loop.place.line} must be unrolled, and its {self.size:,} trips would take "
            f"more than {limit}, which is the limit; keep what it reads and writes in arrays"
        )

    @functools.cached_property
    def _may_end_early(self) -> bool:
        return any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(self.loop.node))


class Unrolling:
    """The choices of one tracing."""

    def __init__(self, forced: frozenset[Loop]) -> None:
        self.forced = forced
        self.rolled: dict[Loop, int] = {}
        """The loops that could have been unrolled, and their trips."""
        self.large: set[Loop] = set()
        """Those of them that are loops only because their copies would be large."""
        self.has_grown_list = False
        """Whether the length of a list is left to the run for that."""
        self.open: list[Loop] = []
        """Those of them that are being traced."""
        self._around: dict[PirError, list[Loop]] = {}

    @contextmanager
    def rolling(self, loop: Loop, trips: int) -> Iterator[None]:
        self.rolled[loop] = trips
        self.open.append(loop)
        try:
            yield
        except PirError as error:
            self._around.setdefault(error, list(self.open))
            raise
        finally:
            self.open.pop()

    def suspects(self, error: PirError) -> list[Loop]:
        """The loops around the code that has raised `error`, the shortest first."""
        return sorted(self._around.get(error, ()), key=self.rolled.__getitem__)

    def cheapest(self) -> Loop | None:
        """The next to unroll, where nothing tells which is to blame."""
        return min(self.rolled, key=lambda loop: (loop not in self.large, self.rolled[loop]), default=None)
