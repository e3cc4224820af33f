"""Lets the runs of a program that assigns its weights go one after another, so that no update is lost."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pir import forks
from pir.errors import RunError, RunTimeoutError


class Turns:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread: int | None = None
        """Whose turn it is. For a stream, that is the thread which last asked for an item."""
        forks.watch(self)

    @contextmanager
    def turn(self, timeout: float | None = None) -> Iterator[float | None]:
        """Gives what is left of `timeout` after the wait."""
        lock, started = self.lock, time.monotonic()
        if self.thread == threading.get_ident():
            raise RunError(
                "this thread has an open stream that assigns the weights, and would wait for it for ever: "
                "finish that stream, or close it"
            )
        if not lock.acquire(timeout=-1 if timeout is None else min(float(timeout), threading.TIMEOUT_MAX)):
            raise RunTimeoutError(
                f"the run timed out: it waited {timeout:g} seconds for another that assigns the weights"
            )
        try:
            self.thread = threading.get_ident()
            yield None if timeout is None else max(0, timeout - (time.monotonic() - started))
        finally:
            if lock is self.lock:
                self.thread = None
            lock.release()

    def take_up(self, lock: object) -> None:
        """A stream that got its turn from `lock` goes on, in this thread."""
        if lock is not self.lock:
            raise RunError(
                "this stream assigns the weights, and lost its turn at a fork: another thread was reading it"
            )
        self.thread = threading.get_ident()

    def after_fork(self) -> None:
        """A run of another of the parent's threads will never end here."""
        if self.thread != threading.get_ident():
            self.lock, self.thread = threading.Lock(), None
