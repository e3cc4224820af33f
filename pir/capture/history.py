"""What a generator reads from outside after an item. A run has read it at its start, so it must not change until the end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from pir.capture import guards
from pir.capture.guards import ABSENT, Found, Guard, Read
from pir.capture.objects import identity
from pir.errors import Place, RunError


class History:
    """The order of a tracing's reads and yields."""

    def __init__(self) -> None:
        self._reads: list[range] = []
        """The guards of each read."""
        self._yields: list[int] = []
        """How many reads come before each in every run."""

    def note_read(self, numbers: range) -> None:
        self._reads.append(numbers)

    def note_yield(self) -> None:
        self._yields.append(len(self._reads))

    @contextmanager
    def repeated(self) -> Iterator[None]:
        """In a loop that yields, every read comes after an item."""
        reads, yields = len(self._reads), len(self._yields)
        yield
        if len(self._yields) > yields:
            self._yields.append(reads)

    def late(self) -> frozenset[int]:
        """The guards of all that may be read after an item."""
        first = min(self._yields, default=len(self._reads))
        return frozenset(number for numbers in set(self._reads[first:]) for number in numbers)


class Watch(NamedTuple):
    guard: Guard
    owner: Any
    value: Any

    def holds(self) -> bool:
        try:
            x = guards.fetch(self.guard.read, self.owner, self.guard.key)
        except Exception:  # it has been deleted
            return False
        return x is self.value or bool(identity(x) == identity(self.value))

    def error(self, place: Place) -> RunError:
        key = self.guard.key
        name = self.owner.__code__.co_freevars[key] if self.guard.read is Read.CELL else key
        advice = "a generator reads it only at its start, so make a new one"
        return RunError(f"{name!r} has been changed between this generator's items: {advice}", place)


def watches(guarded: Sequence[Guard], late: frozenset[int], objects: Sequence[Any]) -> list[Watch]:
    """For the data among the `late` guards, as it is now. What is made anew at each reading cannot be watched."""
    found: list[Any] = []
    kept = []
    for number, guard in enumerate(guarded[: max(late, default=-1) + 1]):
        owner = objects if guard.read is Read.GIVEN else guard.owner
        owner = found[owner.guard] if type(owner) is Found else owner
        found.append(x := guards.fetch(guard.read, owner, guard.key))
        is_code = callable(x) or isinstance(x, ModuleType) or str(guard.key).startswith("__")
        if number in late and not is_code and x is not ABSENT and (watch := Watch(guard, owner, x)).holds():
            kept.append(watch)
    return kept
