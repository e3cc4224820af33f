"""The accounting pool. Every tensor byte of a run comes from here, on either device."""

from __future__ import annotations

import bisect
import contextlib
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pir.base.kernel import Array, DType, Kernel
from pir.base.ownership import BLOCK_RECORD_BYTES
from pir.base.units import format_bytes
from pir.errors import MemoryLimitError
from pir.executor.artifact import Origin
from pir.executor.runtime.layout import Header
from pir.executor.runtime.leaks import list_buffers
from pir.executor.runtime.memory import HOST, Form, Memory
from pir.executor.runtime.stash import Stash
from pir.executor.runtime.values import Buffer

FREE_RECORDS = 1024
"""The Python objects of this many blocks are not counted."""


class Pool:
    """Hands out blocks by size class, and keeps freed ones for reuse. It serves one run at a time.

    Idle blocks never add much to the footprint: before the pool grows past the most that was ever live, plus
    `slack`, it frees idle blocks. So the cache stays bounded however shapes change.
    """

    poisons = False

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.live = 0
        self.peak = 0
        """The most that was live in this run."""
        self.reserved = 0
        self.highest = 0
        """The most that was live since the last shrink."""
        self.buffers: set[Buffer] = set()
        self.idle: defaultdict[int, list[Buffer]] = defaultdict(list)
        self.scratch: list[Buffer | None] = []
        """What the running kernel has taken. None stands for the bytes that it has been `charged`."""
        self.charged = 0
        self.origin: Origin | None = None
        """The value for which scratch is taken."""
        self.kernels = _Kernels(weakref.proxy(self))  # no cycle, so a dropped pool is freed at once
        self.stash = Stash(self)
        self.thread: int | None = None
        self.slots: Sequence[list[Any]] = ()
        """The thread of the run that is under way, and its frame's lists, which must not keep memory if it fails."""
        self._entries = 0
        self._memories: set[Memory] = set()
        self._untrimmed = self._most_lost = 0
        self._lost: dict[int, int] = {}
        """How many blocks of each size left with the last outputs."""

    @staticmethod
    def slack(highest: int) -> int:
        return max(24 << 10, highest >> 5)

    def take(self, form: Form, origin: Origin | None) -> Buffer:
        """A block with one reference, whose `array` has `form`."""
        bucket = self.idle[form.key]
        buffer = bucket.pop() if bucket else self._allocate(form)
        if buffer.form is not form:
            buffer.form, buffer.array = form, form.memory.view(buffer.raw, form.shape, form.dtype)
        buffer.count = 1
        buffer.origin = origin
        live = self.live = self.live + form.size
        self.peak = max(self.peak, live)
        return buffer

    def give(self, buffer: Buffer) -> None:
        """Takes back a block that no slot holds any more."""
        if buffer.lent:
            return self.stash.release(self.stash.lend(buffer))
        self.live -= buffer.size
        self.idle[buffer.key].append(buffer)

    @property
    def records(self) -> int:
        """The bytes of the Python objects that keep track of many blocks, as a long tensor array needs."""
        return max(0, max(len(self.buffers), self._entries) - FREE_RECORDS) * BLOCK_RECORD_BYTES

    def count_entries(self, change: int) -> None:
        """Notes a change in the number of elements that tensor arrays keep in Python lists."""
        self._entries += change
        if change > 0 and self._entries > FREE_RECORDS:
            self._make_room(0)

    def bound(self, size: int) -> int:
        """The most that may be reserved once `size` more bytes are live."""
        highest = max(self.highest, self.peak, self.live + size)
        bound = highest + self.slack(highest)
        return bound if self.limit is None else min(bound, self.limit - self.records)

    def _make_room(self, size: int) -> None:
        if self.limit is not None and self.live + self.records + size > self.limit:
            if self.records:
                self._evict(self.reserved)
            if self.live + self.records + size > self.limit:
                raise self._shortage(size, f"the memory limit of {format_bytes(self.limit)}")
        if (excess := self.reserved + self.charged + size - self.bound(size)) > 0:
            self._evict(excess)

    def _allocate(self, form: Form) -> Buffer:
        # Native code has looked in its stash before it asks; the interpreter has not.
        if self.stash.lent and self.stash.on_ask is None:
            self._flush_stash()
            if bucket := self.idle[form.key]:
                return bucket.pop()
        self._make_room(form.size)
        self._memories.add(form.memory)
        try:
            raw = form.memory.allocate(form.size)
        except MemoryError:
            self._evict(self.reserved)
            form.memory.trim()
            try:
                raw = form.memory.allocate(form.size)
            except MemoryError:
                raise self._shortage(form.size, "what the system can give") from None
        buffer = Buffer(raw, form)
        self.buffers.add(buffer)
        self.reserved += buffer.size
        return buffer

    def _evict(self, amount: int) -> None:
        """Frees at least `amount` idle bytes, if there are as many. The stash comes last: native code is reusing its blocks."""
        rest = self._free(amount)
        if rest > 0:
            self._flush_stash(small_too=False)
            rest = self._free(rest)
        # A loop's tapes go through thousands of small ones, and native code would have to ask for each again.
        while rest > 0 and self.stash.lent and (buffer := self.stash.surrender()) is not None:
            self._forget(buffer)
            rest -= buffer.size
            self._untrimmed += buffer.size
        # Freed blocks stay resident as holes in the C heap. Under a limit, that would defeat its purpose.
        if self.limit is not None and self._untrimmed > max(32 << 20, self.limit >> 4):
            HOST.trim()
            self._untrimmed = 0

    def _free(self, amount: int) -> int:
        """Takes the smallest idle block that is enough, or else the largest. Gives what is left of `amount`."""
        keys = sorted(key for key, bucket in self.idle.items() if bucket)
        self.idle = defaultdict(list, {key: self.idle[key] for key in keys})
        while amount > 0 and keys:
            key = keys[min(bisect.bisect_left(keys, amount), len(keys) - 1)]
            buffer = self.idle[key].pop()
            if not self.idle[key]:
                keys.remove(key)
            self._forget(buffer)
            amount -= buffer.size
            self._untrimmed += buffer.size
        return amount

    def _flush_stash(self, small_too: bool = True) -> None:
        for buffer in self.stash.flush(small_too) if self.stash.lent else ():
            self.idle[buffer.key].append(buffer)

    def _forget(self, buffer: Buffer) -> None:
        self.buffers.remove(buffer)
        self.reserved -= buffer.size
        buffer.raw = buffer.array = buffer.header = None

    def _shortage(self, size: int, what: str) -> MemoryLimitError:
        live = format_bytes(self.live + self.records)
        message = f"out of memory: {format_bytes(size)} more, with {live} live, is past {what}"
        if held := self.held():
            message += f". The largest live values:\n{list_buffers(held)}"
        return MemoryLimitError(message)

    def held(self) -> list[Buffer]:
        held = [buffer for buffer in self.buffers if buffer.count > 0 or (buffer.lent and buffer.header[Header.COUNT])]
        for buffer in held:
            buffer.origin = self.stash.origin_of(buffer)
        return held

    def detach(self, buffer: Buffer) -> None:
        """Lets a block with one reference leave the pool, as an output."""
        self.live -= buffer.size
        self._forget(buffer)

    def expect_to_lose(self, outputs: Sequence[Buffer]) -> None:
        """Notes the blocks that leave with a run's outputs, since the next run will have to allocate their like."""
        if self._memories != {HOST}:
            return
        self._lost = Counter(buffer.size for buffer in outputs if buffer.raw is None)
        nbytes = sum(size * count for size, count in self._lost.items())
        if nbytes > self._most_lost and self.limit is None:
            HOST.expect(nbytes)
            self._most_lost = nbytes

    def spares(self, form: Form) -> Iterator[Buffer]:
        """Free blocks for the other outputs of about this size, as far as the pool may hold idle ones.

        A decoder returns a cache for each layer. Coming back to Python for each, with the caches cold, is slow.
        """
        like = next((size for size in self._lost if abs(size - form.size) <= size // 8), 0)
        with contextlib.suppress(MemoryLimitError):
            for _ in range(self._lost.pop(like, 0) - 1 - len(self.idle[form.key])):
                if self.reserved + self.charged + form.size > self.bound(0):
                    break
                yield self._allocate(form)

    def start(self) -> None:
        self.highest = max(self.highest, self.peak)
        self.peak = self.live

    def reclaim(self) -> None:
        """Takes every block back. After an error, counts may be halfway through a change, so none is trusted."""
        for items in self.slots:
            items.clear()
        self.stash.reset()
        self.scratch.clear()
        self.idle.clear()
        for buffer in self.buffers:
            buffer.count, buffer.lent = 0, False
            self.idle[buffer.key].append(buffer)
        self.live = self.charged = self._entries = 0
        self.reserved = sum(buffer.size for buffer in self.buffers)

    def abandon(self) -> None:
        """Frees everything, in a forked child. The stack of the run's thread is still there, with arrays on it."""
        self.buffers = {buffer for buffer in self.buffers if buffer.raw is not None}
        for buffer in self.buffers:
            buffer.form.memory.discard(buffer.raw)
        self.reclaim()
        self.shrink()

    def free_idle(self) -> None:
        self._evict(self.reserved)

    def shrink(self) -> int:
        """Gives every idle block back to the system, and returns their size."""
        before = self.reserved + self.records
        self._evict(before)
        self.highest = self.peak = self.live
        for memory in self._memories:
            memory.trim()
        return before - self.reserved - self.records

    # Kernels' scratch

    def charge(self, nbytes: int) -> None:
        self._make_room(nbytes)
        self.scratch += [None] * (not self.charged)
        self.charged += nbytes
        self.live += nbytes
        self.peak = max(self.peak, self.live)

    def drop_scratch(self) -> None:
        for buffer in filter(None, self.scratch):
            buffer.release(self)
        self.live, self.charged = self.live - self.charged, 0
        self.scratch.clear()


class _Kernels(dict[Memory, Kernel]):
    """For each memory, the kernel services that draw on one pool."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def __missing__(self, memory: Memory) -> Kernel:
        kernel = self[memory] = memory.kernel()
        kernel.account = _Account(self._pool, memory)
        return kernel


class _Account:
    """Where a kernel's scratch comes from."""

    def __init__(self, pool: Pool, memory: Memory) -> None:
        self._pool, self._memory = pool, memory

    def scratch(self, shape: Sequence[int], dtype: DType) -> Array:
        buffer = self._pool.take(Form(shape, dtype, self._memory), self._pool.origin)
        self._pool.scratch.append(buffer)
        return buffer.array

    def charge(self, nbytes: int) -> None:
        self._pool.charge(nbytes)


class CheckedPool(Pool):
    """Poisons each block as it is freed, and refuses a second release, so that a wrong lifetime fails loudly."""

    POISON = 0xFF
    """As a float it is NaN, and as an integer -1."""
    poisons = True

    def give(self, buffer: Buffer) -> None:
        if buffer.lent:
            return super().give(buffer)
        if buffer.count != 0 or buffer in self.idle[buffer.key]:
            raise AssertionError(f"a buffer was released twice:\n{list_buffers([buffer])}")
        buffer.raw.fill(self.POISON)
        super().give(buffer)

    def _allocate(self, form: Form) -> Buffer:
        buffer = super()._allocate(form)
        buffer.raw.fill(self.POISON)
        return buffer
