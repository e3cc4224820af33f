"""The state of one run."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable
from typing import Any

from pir.errors import RunTimeoutError
from pir.executor.abi import FOREVER
from pir.executor.runtime.pool import Pool


class Frame:
    """Slot `i` holds the array `arrays[i]`, and one reference to `owners[i]`. An empty slot holds None."""

    __slots__ = ("arrays", "borrowed", "deadline", "owners", "pool", "timeout")

    def __init__(self, arrays: list[Any], owners: list[Any], pool: Pool, timeout: float | None) -> None:
        self.arrays, self.owners, self.pool, self.timeout = arrays, owners, pool, timeout
        self.deadline = None if timeout is None else time.monotonic() + timeout
        self.borrowed: list[Any] = []
        """The inputs. Native code knows them only by their addresses, so they must outlast their slots."""

    def release(self, slots: Iterable[int]) -> None:
        arrays, owners = self.arrays, self.owners
        for slot in slots:
            owner = owners[slot]
            arrays[slot] = owners[slot] = None
            owner.count -= 1
            if owner.count <= 0:
                owner.free(self.pool)

    def take_condition(self, slot: int) -> bool:
        holds: bool = self.arrays[slot].item()
        self.release((slot,))
        return holds

    def move(self, sources: Iterable[int], targets: Iterable[int]) -> None:
        arrays, owners = self.arrays, self.owners
        for source, target in zip(sources, targets, strict=True):
            arrays[target], owners[target] = arrays[source], owners[source]
            arrays[source] = owners[source] = None

    def check_time(self) -> None:
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise timed_out(self.timeout)


def timed_out(timeout: float | None) -> RunTimeoutError:
    return RunTimeoutError(f"the run timed out: it was stopped after {timeout:g} seconds")


def nanoseconds(seconds: float | None) -> int:
    """A time limit, as native code takes it."""
    return FOREVER if seconds is None else int(min(max(seconds, 0) * 1e9, FOREVER // 2))


Step = Callable[[Frame], None]
"""An instruction, bound to its slots and its kernel."""
Sender = Callable[[Frame], Generator[Any, Any, None]]
"""The same for an instruction that sends items. It is sent the arrays of each reply, or None."""
