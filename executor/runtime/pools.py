"""The pools of one executable. Each run that is under way has one to itself."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable

from pir.base import forks
from pir.executor.runtime.cpu.cores import usable_cores
from pir.executor.runtime.pool import Pool


class Pools:
    """Deques and sets need no lock for a single change, so a fork cannot catch one held."""

    def __init__(self, make: Callable[[], Pool]) -> None:
        self._make = make
        self._all: set[weakref.ref[Pool]] = set()
        """Weak, so that a pool which Ctrl-C keeps from being put back is freed."""
        self.idle: deque[Pool] = deque()
        self._most_idle = max(4, 2 * usable_cores())
        """A burst of streams or of threads may make any number of pools. Only this many stay."""
        self.last_peak = ctypes.c_int64()
        """That of the run that ended last."""
        forks.watch(self)

    @property
    def all(self) -> list[Pool]:
        return [pool for reference in self._all.copy() if (pool := reference()) is not None]

    def claim(self) -> Pool:
        try:
            pool = self.idle.pop()
        except IndexError:
            pool = self._make()
            self._all.add(weakref.ref(pool, self._all.discard))
        pool.context.thread = threading.get_ident()
        return pool

    def put_back(self, pool: Pool) -> None:
        # Where the collector has closed a stream, it has first cleared the weak references to its pool.
        if len(self.idle) >= self._most_idle or weakref.ref(pool) not in self._all:
            return self.drop(pool)
        context = pool.context
        self.last_peak.value, context.thread = context.peak, 0
        self.idle.append(pool)

    def drop(self, pool: Pool) -> None:
        """In place of `put_back`: the pool and its memory are not kept."""
        self.last_peak.value = pool.peak
        self._all.discard(weakref.ref(pool))
        pool.free_idle()

    def shrink(self) -> int:
        pools = []
        try:
            while True:
                pools.append(self.idle.pop())
        except IndexError:
            freed = sum(pool.shrink() for pool in pools)
            for memory in {memory for pool in pools for memory in pool.memories}:
                memory.trim()
            return freed
        finally:
            self.idle += pools

    def after_fork(self) -> None:
        """The runs of the parent's other threads will never end here, so what they hold is freed.

        A stream that waits between items has no thread, and can go on.
        """
        for pool in self.all:
            if pool.context.thread not in (0, threading.get_ident()):
                self._all.discard(weakref.ref(pool))
                pool.abandon()
