"""A GPU's memory, from a stream-ordered pool of the driver: taking it never waits for the GPU.

The driver orders a free on our stream alone. But a block that has outlived the run which made it may be an output,
which the caller's work on any stream of any GPU may still be reading when its last reference goes. And that may be while
the caller captures a graph, which a wait or any use of our stream would spoil. So such a block is only set aside, with no
call of CUDA. When pir is next asked to use the GPU, they are freed together, after one wait for all of that work.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from typing import Any

import cupy
from cupy.cuda import runtime

from pir.executor.cuda.contexts import selected, wait_for_every_stream

KEPT_BYTES = 128 << 20
"""How much freed memory the driver may keep for us, until a shrink. Each run's outputs come out of it."""
ASIDE_BYTES, ASIDE_BLOCKS = 16 << 20, 64
"""The most that may stay aside when a run starts."""


class Visit(threading.local):
    """A thread's stay on the GPU, such as a run."""

    token: object | None = None
    """Stands for this stay. None outside one."""

    def __init__(self) -> None:
        self.uploads: list[Any] = []
        """The host arrays that copies in the queue may have yet to read."""


class Allocator:
    def __init__(self, number: int, visit: Visit) -> None:
        self.number, self.visit = number, visit
        kind, place = runtime.cudaMemAllocationTypePinned, runtime.cudaMemLocationTypeDevice
        self.pool = runtime.memPoolCreate(runtime.MemPoolProps(kind, runtime.cudaMemHandleTypeNone, place, number))
        runtime.memPoolSetAttribute(self.pool, runtime.cudaMemPoolAttrReleaseThreshold, KEPT_BYTES)
        # A finaliser can interrupt any code, so there is no lock: a deque's own methods are atomic.
        self._aside: collections.deque[tuple[int, int]] = collections.deque()

    def take(self, size: int) -> Any:
        owner = _Allocation(self, max(size, 1))
        return cupy.cuda.UnownedMemory(owner.address, size, owner, self.number)

    def give(self, address: int, size: int, token: object) -> None:
        if token is not None and token is self.visit.token:
            runtime.freeAsync(address, 0)
        else:
            self._aside.append((address, size))

    def flush_if_full(self) -> None:
        if len(self._aside) > ASIDE_BLOCKS or sum(size for _, size in self._aside.copy()) > ASIDE_BYTES:
            # CUDA refuses the wait while another thread captures a graph, so the next run tries again.
            with contextlib.suppress(runtime.CUDARuntimeError):
                self.flush()

    def flush(self) -> None:
        """Frees what was set aside."""
        blocks = []
        try:
            while True:
                blocks.append(self._aside.popleft())
        except IndexError:
            if not blocks:
                return
        try:
            with selected(self.number):
                wait_for_every_stream(self.number)
                while blocks:
                    runtime.freeAsync(blocks.pop()[0], 0)
        finally:
            self._aside.extend(blocks)


class _Allocation:
    __slots__ = ("address", "allocator", "size", "token")

    def __init__(self, allocator: Allocator, size: int) -> None:
        self.allocator, self.size, self.token, self.address = allocator, size, allocator.visit.token, 0
        self.address = runtime.mallocFromPoolAsync(size, allocator.pool, 0)

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:
        if self.address and not exiting():
            self.allocator.give(self.address, self.size, self.token)
