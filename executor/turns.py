"""Lets the runs of a program that assigns its weights go one after another, so that no update is lost.

Python raises KeyboardInterrupt where a function starts, where a call returns and where a loop jumps back. So the lock is
taken and noted in one call of C, and is released by the first call of a `finally`. A context manager could not do that.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from pir.base import forks
from pir.errors import RunError, RunTimeoutError

T = TypeVar("T")
Item = TypeVar("Item")
LOOK_SECONDS = 0.05
"""How often a thread that waits looks whether it is in a circle of such threads."""


class Turns:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread: int | None = None
        """Whose turn it is. For a stream, that is the thread which last asked for an item."""
        forks.watch(self)

    def run(self, action: Callable[[float | None], T], timeout: float | None = None) -> T:
        """Calls `action` in its turn, with what is left of `timeout` after the wait."""
        lock, taken = self.lock, [False]
        try:
            return action(self._wait(lock, taken, timeout))
        finally:
            if taken[0]:
                self.thread = None
                lock.release()

    def stream(
        self, start: Callable[[float | None], Generator[Item, Any, T]], timeout: float | None
    ) -> Generator[Item, Any, T]:
        """The same for a generator, which keeps its turn until it ends."""
        lock, taken, items = self.lock, [False], None
        answer: list[Any] = [None]
        try:
            items = start(self._wait(lock, taken, timeout))
            while True:
                try:
                    ready = [items.send(answer.pop())]
                except StopIteration as end:
                    result: T = end.value
                    return result
                answer.append((yield ready.pop()))  # no name here keeps the item or the reply
                if lock is not self.lock:
                    raise RunError(
                        "this stream assigns the weights, and lost its turn at a fork: another thread was reading it"
                    )
                self.thread = threading.get_ident()
        finally:
            if taken[0] and lock is self.lock:
                self.thread = None
                lock.release()
            if items is not None:
                items.close()

    def _wait(self, lock: threading.Lock, taken: list[bool], timeout: float | None) -> float | None:
        me, started = threading.get_ident(), time.monotonic()
        taken[:] = map(lock.acquire, [False])
        try:
            while not taken[0]:
                _awaited[me] = self
                self._refuse_circle(me)
                left = LOOK_SECONDS if timeout is None else started + timeout - time.monotonic()
                if left <= 0:
                    raise RunTimeoutError(
                        f"the run timed out: it waited {timeout:g} seconds for another that assigns the weights"
                    )
                taken[:] = map(lock.acquire, [True], [min(left, LOOK_SECONDS)])
        finally:
            _awaited.pop(me, None)
        self.thread = me
        return None if timeout is None else max(0, started + timeout - time.monotonic())

    def _refuse_circle(self, me: int) -> None:
        """Follows who waits for whom. A circle that this thread is not in is for its own threads to find."""
        turns: Turns | None = self
        seen = set()
        while turns and (holder := turns.thread) is not None and holder not in seen:
            if holder == me:
                whom = "it" if turns is self else "a thread that waits for it"
                raise RunError(
                    f"this thread has an open stream that assigns the weights, and would wait for {whom} for ever: "
                    "finish that stream, or close it"
                )
            seen.add(holder)
            turns = _awaited.get(holder)

    def after_fork(self) -> None:
        """A run of another of the parent's threads will never end here."""
        _awaited.clear()
        if self.thread != threading.get_ident():
            self.lock, self.thread = threading.Lock(), None


_awaited: dict[int, Turns] = {}
"""What each waiting thread waits for."""
