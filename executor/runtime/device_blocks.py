"""The part of a pool that is in a device's memory. It keeps its figures in the pool's context, so one limit holds for both."""

from __future__ import annotations

import bisect
from collections import defaultdict

from pir.executor.abi import POISON, Context
from pir.executor.runtime.memory import Form, Memory
from pir.executor.runtime.values import DeviceBuffer

RECORD_BYTES, FREE_RECORDS = 1024, 1024
"""About what Python spends on the objects of one block; and for how many blocks that is not counted."""


class DeviceBlocks:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.memory: Memory | None = None
        self.buffers: set[DeviceBuffer] = set()
        self.idle: defaultdict[int, list[DeviceBuffer]] = defaultdict(list)
        self.entries = 0
        """The elements that tensor arrays keep in Python lists."""

    def count_records(self) -> None:
        self._context.outside_records = max(0, max(len(self.buffers), self.entries) - FREE_RECORDS) * RECORD_BYTES

    def allocate(self, form: Form) -> DeviceBuffer:
        """Raises `MemoryError`."""
        self.memory, buffer = form.memory, DeviceBuffer(form.memory.allocate(form.size), form)
        self.buffers.add(buffer)
        self._context.outside += buffer.size
        self.count_records()
        if self._context.is_checked:
            buffer.raw.fill(POISON)
        return buffer

    def give(self, buffer: DeviceBuffer) -> None:
        if self._context.is_checked:
            buffer.raw.fill(POISON)
        self._context.live -= buffer.size
        self.idle[buffer.size].append(buffer)

    def evict(self, amount: int) -> None:
        """Frees at least `amount` idle bytes, if there are as many: the smallest block that is enough, or else the largest."""
        if amount <= 0:
            return
        sizes = sorted(size for size, bucket in self.idle.items() if bucket)
        self.idle = defaultdict(list, {size: self.idle[size] for size in sizes})
        while amount > 0 and sizes:
            size = sizes[min(bisect.bisect_left(sizes, amount), len(sizes) - 1)]
            self.forget(self.idle[size].pop())
            if not self.idle[size]:
                sizes.remove(size)
            amount -= size

    def forget(self, buffer: DeviceBuffer) -> None:
        self.buffers.remove(buffer)
        self._context.outside -= buffer.size
        self.count_records()
        buffer.raw = buffer.array = None

    def reclaim(self) -> None:
        self.buffers = {buffer for buffer in self.buffers if buffer.raw is not None}
        self.idle.clear()
        for buffer in self.buffers:
            buffer.count = 0
            self.idle[buffer.size].append(buffer)
        self.entries = 0
        self._context.outside = sum(buffer.size for buffer in self.buffers)
        self.count_records()
