"""The accounting pool, as Python holds it. Every tensor byte of a run comes from here, on either device.

The host's blocks, the figures and the limit are the generated runtime's: see `compile/cpu/support/pool.py`.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pir.base.generators import Generators
from pir.base.kernel import Array, DType, Kernel
from pir.base.units import format_bytes
from pir.errors import MemoryLimitError
from pir.executor.abi import FOREVER, HEADER_BYTES, WORD, Context, Fault, Host
from pir.executor.artifact import Origin
from pir.executor.runtime.addresses import ALL_MEMORY
from pir.executor.runtime.cpu.native import runtime
from pir.executor.runtime.device_blocks import FREE_RECORDS, DeviceBlocks
from pir.executor.runtime.leaks import list_buffers
from pir.executor.runtime.memory import HOST, Form, Memory
from pir.executor.runtime.values import BORROWED, Buffer, DeviceBuffer, HostBuffer, Owner


class Pool:
    """It serves one run at a time."""

    poisons = False

    def __init__(self, limit: int | None = None, host: Host | None = None) -> None:
        """A `host` of its own must allocate as the runtime's does."""
        self.limit, self.runtime = limit, runtime()
        self._host = host or self.runtime.host
        self.address = self.runtime.create(ctypes.addressof(self._host))
        if not self.address:
            raise MemoryLimitError("out of memory: there is none left to start a run")
        self.context = context = Context.from_address(self.address)
        context.owner = self.runtime.owner_of(self.address)  # it goes with the last Python object that can reach it
        context.limit, context.is_checked = FOREVER if limit is None else min(limit, FOREVER - 1), self.poisons
        self.borrowed = self.address + Context.borrowed.offset
        """The header that stands for `BORROWED`."""
        self.on_device = DeviceBlocks(context)
        self.scratch: list[Buffer | None] = []
        """What the running kernel has taken. None stands for the bytes that it has been charged."""
        self.origin = 0
        """The value for which scratch is taken."""
        self.kernels = _Kernels(weakref.proxy(self))  # no cycle, so a dropped pool is freed at once
        self.origins: Sequence[Origin | None] = ()
        self.timeout: float | None = None
        self.generators: Generators | None = None
        self.slots: Sequence[list[Any]] = ()
        """These are of the run that is under way. Its frame's lists must not keep memory if it fails."""

    @property
    def live(self) -> int:
        return int(self.context.live)

    @property
    def peak(self) -> int:
        """The most that was live in this run."""
        return int(self.context.peak)

    @property
    def reserved(self) -> int:
        return int(self.context.reserved + self.context.outside)

    @property
    def records(self) -> int:
        """The bytes that keep track of many blocks, as a long tensor array needs."""
        return self.runtime.records(self.address)

    @property
    def bound(self) -> int:
        """The most that it may reserve, for what has been live."""
        return self.reserved - self.runtime.excess(self.address, 0)

    def start(self, program: int = 0) -> None:
        """`program` is the address of a `Program`, for a run that has native code."""
        if not self.runtime.begin(self.address, program):
            raise self.shortage()

    # Blocks

    def take(self, form: Form, origin: int) -> Buffer:
        """A block with one reference, whose `array` has `form`."""
        if form.memory is not HOST:
            return self._take_on_device(form, origin)
        address = self.runtime.take(self.address, form.nbytes, origin)
        if not address:
            raise self.shortage()
        buffer = HostBuffer.from_address(address)
        buffer.form, buffer.array = form, np.ndarray(form.shape, form.dtype, ALL_MEMORY, address + HEADER_BYTES - WORD)
        if self.on_device.buffers:
            self.on_device.evict(self.runtime.excess(self.address, 0))
        return buffer

    def _take_on_device(self, form: Form, origin: int) -> Buffer:
        context, bucket = self.context, self.on_device.idle[form.size]
        if bucket and context.live + form.size <= context.limit:
            buffer = bucket.pop()
        else:
            buffer = self._allocate_on_device(form)
        if buffer.form is not form:
            buffer.form, buffer.array = form, form.memory.view(buffer.raw, form.shape, form.dtype)
        buffer.count, buffer.origin = 1, origin
        live = context.live = context.live + form.size
        context.peak = max(context.peak, live)
        return buffer

    def _allocate_on_device(self, form: Form) -> DeviceBuffer:
        self._make_room(form.size)
        try:
            return self.on_device.allocate(form)
        except MemoryError:
            self.free_idle()
            form.memory.trim()
        try:
            return self.on_device.allocate(form)
        except MemoryError:
            raise self._shortage(form.size, self.live + self.records, Fault.NO_MEMORY) from None

    def _make_room(self, size: int) -> None:
        self.on_device.evict(self.runtime.excess(self.address, size))
        if not self.runtime.make_room(self.address, size):
            raise self.shortage()

    def give(self, buffer: Buffer) -> None:
        """Takes back a block whose last reference has gone."""
        if buffer.count:
            raise AssertionError(f"a buffer was released twice:\n{list_buffers([buffer], self.origins)}")
        if isinstance(buffer, DeviceBuffer):
            self.on_device.give(buffer)
        else:
            self.runtime.give(self.address, self.header_of(buffer))

    def owner_at(self, header: int) -> Owner:
        """For a reference that native code or a tensor array has given up."""
        if header != self.borrowed:
            return HostBuffer.from_address(header)
        BORROWED.count += 1
        return BORROWED

    def header_of(self, owner: Owner) -> int:
        return ctypes.addressof(owner) if isinstance(owner, HostBuffer) else self.borrowed

    def detach(self, buffer: Buffer, array: Array) -> Array:
        """Lets a block with one reference leave the pool. Gives the row-major `array` on it as one that keeps it alive."""
        if isinstance(buffer, DeviceBuffer):
            self.context.live -= buffer.size
            self.on_device.forget(buffer)
            return array
        sizes, header = (ctypes.c_int64 * array.ndim)(*array.shape), self.header_of(buffer)
        return self.runtime.take_out(self.address, header, array.dtype, array.ndim, sizes, HOST.address(array))

    def count_entries(self, change: int) -> None:
        """Notes a change in the number of elements that tensor arrays keep in Python lists."""
        self.on_device.entries += change
        self.on_device.count_records()
        if change > 0 and self.on_device.entries > FREE_RECORDS:
            self._make_room(0)

    def buffers(self) -> Iterator[Buffer]:
        """All of them, idle or not."""
        ring, address = self.address + Context.ring.offset, self.context.ring.after
        while address != ring:
            yield (buffer := HostBuffer.from_address(address))
            address = buffer.after
        yield from self.on_device.buffers

    def held(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers() if buffer.count > 0]

    # Failure

    def shortage(self) -> MemoryLimitError:
        """For a block that the runtime has just refused."""
        size, live = self.context.details[:2]
        return self._shortage(size, live, self.context.fault)

    def _shortage(self, size: int, live: int, fault: int) -> MemoryLimitError:
        what = "what the system can give"
        if fault == Fault.LIMIT:
            what = f"the memory limit of {format_bytes(self.context.limit)}"
        message = f"out of memory: {format_bytes(size)} more, with {format_bytes(live)} live, is past {what}"
        if held := self.held():
            message += f". The largest live values:\n{list_buffers(held, self.origins)}"
        return MemoryLimitError(message)

    def reclaim(self) -> None:
        """Takes every block back. After an error, counts may be halfway through a change, so none is trusted."""
        self.runtime.reclaim(self.address)
        self._forget_the_run()

    def _forget_the_run(self) -> None:
        for items in self.slots:
            items.clear()
        self.scratch.clear()
        self.on_device.reclaim()

    def abandon(self) -> None:
        """Frees everything, in a forked child."""
        self.runtime.clear(self.address)
        self._forget_the_run()
        self.free_idle()

    # Idle blocks

    def free_idle(self) -> None:
        self.on_device.evict(FOREVER)
        self.runtime.evict(self.address, FOREVER)

    def shrink(self) -> int:
        """Frees every idle block, and returns their size. The caller then trims the `memories`."""
        before = self.reserved + self.records
        self.on_device.evict(FOREVER)
        self.runtime.shrink(self.address)
        return before - self.reserved - self.records

    @property
    def memories(self) -> list[Memory]:
        return [HOST, self.on_device.memory] if self.on_device.memory else [HOST]

    # Kernels' scratch

    def charge(self, nbytes: int) -> None:
        self.on_device.evict(self.runtime.excess(self.address, nbytes))
        if not self.context.charged:
            self.scratch.append(None)
        if not self.runtime.charge(self.address, nbytes):
            raise self.shortage()

    def drop_scratch(self) -> None:
        for buffer in self.scratch:
            if buffer is not None:
                buffer.release(self)
        self.context.live -= self.context.charged
        self.context.charged = 0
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
    """Poisons each block as it is taken and as it is freed, so that a wrong lifetime fails loudly."""

    poisons = True
