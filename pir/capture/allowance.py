"""Which arrays the tracer holds as known elements. The others are left to the run."""

from __future__ import annotations

import math
from typing import NamedTuple

MADE_BYTES = 64 << 10
"""An array of up to this size is computed while tracing, if its operands are known."""
_SMALL_BYTES, _LARGE_BYTES = 1 << 10, 1 << 20


class Limits(NamedTuple):
    """What the tracer takes from the options."""

    memory: float = math.inf
    on_host: bool = True


class Allowance:
    """At first no array from outside is known, and only small ones are made.

    A function may need more, for an axis or for one of NumPy's functions that has no rule. It is then traced again with
    an allowance that takes in the smallest array that was left to the run.
    """

    def __init__(self, limits: Limits, nbytes: int = -1) -> None:
        self.limits, self._nbytes = limits, nbytes
        self._declined: set[int] = set()
        self.wanted_by_numpy = False
        """Whether NumPy itself might take what a rule has not. Nothing else is worth a copy of a large array."""

    def may_read(self, nbytes: int) -> bool:
        if nbytes > self._nbytes:
            self._declined.add(nbytes)
        return nbytes <= self._nbytes

    def may_make(self, nbytes: int) -> bool:
        return nbytes <= MADE_BYTES or (nbytes <= self.limits.memory and self.may_read(nbytes))

    def wider(self) -> Allowance | None:
        if not self._declined or (min(self._declined) > _LARGE_BYTES and not self.wanted_by_numpy):
            return None
        return Allowance(self.limits, max(_SMALL_BYTES, 2 * min(self._declined)))
