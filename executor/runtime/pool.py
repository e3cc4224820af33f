"""The accounting pool. Every tensor byte of a run comes from here, on either device."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

from xdsl.ir import SSAValue

from pir.dialects.kernel import Array, Kernel
from pir.dialects.types import DType
from pir.errors import MemoryLimitError
from pir.executor.runtime.leaks import list_buffers
from pir.executor.runtime.memory import HOST, Form, Memory
from pir.executor.runtime.values import Buffer
from pir.units import format_bytes


class Stash(Protocol):
    """Blocks of a pool that native code has, live or free."""

    frame: Any
    """The run whose native call is under way, or None."""

    def flush(self) -> list[Buffer]: ...

    def update_counts(self) -> None: ...

    def reset(self) -> None: ...


class Pool:
    """Hands out blocks by size class, and keeps freed ones for reuse. It serves one run at a time.

    Idle blocks never add much to the footprint: before the pool grows past the most that was ever live, plus
    `slack`, it frees idle blocks. So the cache stays bounded however shapes change.
    """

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
        self.scratch: list[Buffer | int] = []
        """What the running kernel has taken, or been charged."""
        self.origin: SSAValue | None = None
        """The value for which scratch is taken."""
        self.kernels = _Kernels(weakref.proxy(self))  # no cycle, so a dropped pool is freed at once
        self.stash: Stash | None = None
        self._memories: set[Memory] = set()
        self._untrimmed = 0

    @staticmethod
    def slack(highest: int) -> int:
        return max(24 << 10, highest >> 5)

    def take(self, form: Form, origin: SSAValue | None) -> Buffer:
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
        self.live -= buffer.size
        self.idle[buffer.key].append(buffer)

    def bound(self, size: int) -> int:
        """The most that may be reserved once `size` more bytes are live."""
        highest = max(self.highest, self.peak, self.live + size)
        bound = highest + self.slack(highest)
        return bound if self.limit is None else min(bound, self.limit)

    def _make_room(self, size: int) -> None:
        if self.limit is not None and self.live + size > self.limit:
            raise self._shortage(size, f"the memory limit of {format_bytes(self.limit)}")
        charged = sum(item for item in self.scratch if isinstance(item, int))
        if (excess := self.reserved + charged + size - self.bound(size)) > 0:
            self._evict(excess)

    def _allocate(self, form: Form) -> Buffer:
        # Native code has looked in its stash before it asks; the interpreter has not.
        if self.stash and (self.stash.frame is None or self.reserved + form.size > self.bound(form.size)):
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
        """Frees at least `amount` idle bytes, if there are as many: the smallest block that is enough, or the largest."""
        self._flush_stash()
        keys = sorted(key for key, bucket in self.idle.items() if bucket)
        self.idle = defaultdict(list, {key: self.idle[key] for key in keys})
        while amount > 0 and keys:
            key = next((key for key in keys if key >= amount), keys[-1])
            buffer = self.idle[key].pop()
            if not self.idle[key]:
                keys.remove(key)
            self._forget(buffer)
            amount -= buffer.size
            self._untrimmed += buffer.size
        # Freed blocks stay resident as holes in the C heap. Under a limit, that would defeat its purpose.
        if self.limit is not None and self._untrimmed > max(32 << 20, self.limit >> 4):
            HOST.trim()
            self._untrimmed = 0

    def _flush_stash(self) -> None:
        for buffer in self.stash.flush() if self.stash else ():
            self.idle[buffer.key].append(buffer)

    def _forget(self, buffer: Buffer) -> None:
        self.buffers.remove(buffer)
        self.reserved -= buffer.size
        buffer.raw = buffer.array = buffer.header = None

    def _shortage(self, size: int, what: str) -> MemoryLimitError:
        message = f"out of memory: {format_bytes(size)} more, with {format_bytes(self.live)} live, is past {what}"
        if held := self.held():
            message += f". The largest live values:\n{list_buffers(held)}"
        return MemoryLimitError(message)

    def held(self) -> list[Buffer]:
        if self.stash:
            self.stash.update_counts()
        return [buffer for buffer in self.buffers if buffer.count > 0]

    def detach(self, buffer: Buffer) -> None:
        """Lets a block with one reference leave the pool, as an output."""
        self.live -= buffer.size
        self._forget(buffer)

    def start(self) -> None:
        self.highest = max(self.highest, self.peak)
        self.peak = self.live

    def reclaim(self) -> None:
        """Takes every block back. After an error, counts may be halfway through a change, so none is trusted."""
        if self.stash:
            self.stash.reset()
        self.scratch.clear()
        self.idle.clear()
        for buffer in self.buffers:
            buffer.count = 0
            self.idle[buffer.key].append(buffer)
        self.live, self.reserved = 0, sum(buffer.size for buffer in self.buffers)

    def shrink(self) -> int:
        """Gives every idle block back to the system, and returns their size."""
        before = self.reserved
        self._evict(before)
        self.highest = self.peak = self.live
        for memory in self._memories:
            memory.trim()
        return before - self.reserved

    # Kernels' scratch

    def charge(self, nbytes: int) -> None:
        self._make_room(nbytes)
        self.scratch.append(nbytes)
        self.live += nbytes
        self.peak = max(self.peak, self.live)

    def drop_scratch(self) -> None:
        for item in self.scratch:
            if isinstance(item, int):
                self.live -= item
            else:
                item.release(self)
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

    def give(self, buffer: Buffer) -> None:
        if buffer.count != 0 or buffer in self.idle[buffer.key]:
            raise AssertionError(f"a buffer was released twice:\n{list_buffers([buffer])}")
        buffer.raw.fill(self.POISON)
        super().give(buffer)

    def _allocate(self, form: Form) -> Buffer:
        buffer = super()._allocate(form)
        buffer.raw.fill(self.POISON)
        return buffer
