"""The pools of one executable. Each run that is under way has one to itself."""

from __future__ import annotations

import threading
from collections.abc import Callable

from pir.base import forks
from pir.executor.runtime.pool import Pool


class Pools:
    """Lists and their pop and append need no lock, so a fork cannot catch one held."""

    def __init__(self, make: Callable[[], Pool]) -> None:
        self._make = make
        self.all: list[Pool] = []
        self._idle: list[Pool] = []
        self.peak = 0
        """That of the run that ended last."""
        forks.watch(self)

    def claim(self) -> Pool:
        try:
            pool = self._idle.pop()
        except IndexError:
            self.all.append(pool := self._make())
        pool.thread = threading.get_ident()
        return pool

    def put_back(self, pool: Pool) -> None:
        self.peak, pool.thread = pool.peak, None
        self._idle.append(pool)

    def drop(self, pool: Pool) -> None:
        """In place of `put_back`: the pool and its memory are not kept."""
        self.peak = pool.peak
        self.all.remove(pool)
        pool.free_idle()

    @property
    def has_idle(self) -> bool:
        return bool(self._idle)

    def shrink(self) -> int:
        pools = []
        try:
            while True:
                pools.append(self._idle.pop())
        except IndexError:
            return sum(pool.shrink() for pool in pools)
        finally:
            self._idle += pools

    def after_fork(self) -> None:
        """The runs of the parent's other threads will never end here, so what they hold is freed.

        A stream that waits between items has no thread, and can go on.
        """
        for pool in self.all.copy():
            if pool.thread not in (None, threading.get_ident()):
                self.all.remove(pool)
                pool.abandon()
