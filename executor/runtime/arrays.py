"""Tensor arrays as the interpreter holds them. A slot has one as both its array and its owner.

Both kinds act as lists of handles. What is read from one comes with a reference of its own, and what is put in gets one.
"""

from __future__ import annotations

import builtins
import ctypes
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from pir.base.kernel import Array, DType
from pir.executor.runtime import array_rules as rules
from pir.executor.runtime.addresses import Address, view_at
from pir.executor.runtime.memory import HOST, Memory, shared_form
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.values import HostBuffer, Owner

Handle = tuple[Array, Owner]
State = TypeVar("State")


class TensorArray(Owner):
    dtype: DType
    origin: int
    """The value for which it takes blocks."""
    pool: Pool

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Handle:
        raise NotImplementedError

    def insert(self, index: int, item: Handle) -> None:
        raise NotImplementedError

    def pop(self, index: int) -> Handle:
        raise NotImplementedError

    def append(self, item: Handle) -> None:
        self.insert(len(self), item)

    def copy(self) -> TensorArray:
        """An array that can change without this one, and that shares its elements."""
        raise NotImplementedError

    def tensors(self) -> Iterator[Array]:
        """The elements, with no references: they last until the array changes."""
        raise NotImplementedError

    def owners(self, indices: range) -> list[Owner]:
        """What holds some of the elements, for a report."""
        raise NotImplementedError


def new_array(pool: Pool, dtype: DType, memory: Memory, origin: int) -> TensorArray:
    if memory is not HOST:
        return DeviceArray(pool, dtype, [])
    return HostArray(pool, dtype, 0, origin)


class DeviceArray(TensorArray):
    """A list on the host of tensors on a device."""

    def __init__(self, pool: Pool, dtype: DType, items: list[Handle]) -> None:
        self.pool, self.dtype, self.items, self.count = pool, dtype, items, 1
        pool.count_entries(len(items))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Handle:
        self.items[index][1].count += 1
        return self.items[index]

    def __setitem__(self, index: int, item: Handle) -> None:
        item[1].count += 1
        self.items[index][1].release(self.pool)
        self.items[index] = item

    def insert(self, index: int, item: Handle) -> None:
        self.pool.count_entries(1)
        item[1].count += 1
        self.items.insert(index, item)

    def pop(self, index: int) -> Handle:
        self.pool.count_entries(-1)
        return self.items.pop(index)

    def copy(self) -> TensorArray:
        return DeviceArray(self.pool, self.dtype, [self[index] for index in range(len(self))])

    def tensors(self) -> Iterator[Array]:
        return (array for array, _ in self.items)

    def owners(self, indices: range) -> list[Owner]:
        return [self.items[index][1] for index in indices]

    def free(self, pool: Pool) -> None:
        assert self.count == 0, "a tensor array was released twice"
        while self.items:
            self.pop(-1)[1].release(pool)


class _Direct:
    """Carries the rules out at once."""

    __slots__ = ("origin", "pool")
    min, max = staticmethod(builtins.min), staticmethod(builtins.max)

    def __init__(self, pool: Pool, origin: int) -> None:
        self.pool, self.origin = pool, origin

    def branch(self, condition: int, then: Callable[[], State], otherwise: Callable[[], State]) -> State:
        return then() if condition else otherwise()

    def pointer(self, field: int) -> Address:
        return Address(field or 0)  # ctypes reads a null pointer as None

    def loop(self, start: int, stop: int, body: Callable[[int, State], State], state: State) -> State:
        for index in range(start, stop):
            state = body(index, state)
        return state

    def repeat(self, state: State, holds: Callable[[State], int], body: Callable[[State], State]) -> State:
        while holds(state):
            state = body(state)
        return state

    def _checked(self, header: int) -> Address:
        if not header:
            raise self.pool.shortage()
        return Address(header)

    def take(self, nbytes: int) -> Address:
        return self._checked(self.pool.runtime.take(self.pool.address, nbytes, self.origin))

    def release(self, header: Address) -> None:
        self.pool.runtime.release(self.pool.address, header)

    def move(self, target: Address, source: Address, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def owned(self, array: Address, extra: int) -> Address:
        return self._checked(self.pool.runtime.array_owned(self.pool.address, self.origin, array, extra))

    def tidy(self, array: Address, itemsize: int) -> Address:
        return self._checked(self.pool.runtime.array_tidy(self.pool.address, self.origin, array, itemsize))


class HostArray(TensorArray):
    """Holds one reference to a table of `array_rules`, which native code can work on as it is."""

    def __init__(self, pool: Pool, dtype: DType, header: int, origin: int = 0) -> None:
        """With a `header` of 0, it is a new and empty array."""
        self.pool, self.dtype, self.origin, self.count = pool, dtype, origin, 1
        self.header = Address(header) if header else rules.create(self._machine)

    def __len__(self) -> int:
        return rules.table_of(self.header).length

    @property
    def _machine(self) -> _Direct:
        return _Direct(self.pool, self.origin)

    @property
    def _width(self) -> int:
        return rules.table_of(self.header).width

    def _tensor(self, entry: Address, width: int) -> Array:
        if width == 1:
            return view_at(entry, (), self.dtype)
        sizes = [rules.size_of(entry, axis) for axis in range(width - rules.ENTRY_WORDS)]
        return view_at(entry.record(rules.Entry).data or 0, [size for size in sizes if size >= 0], self.dtype)

    def _handle(self, entry: Address) -> Handle:
        """Takes over a reference to the entry's block."""
        tensor = self._tensor(entry, width := self._width)
        if width == 1:
            return self._copied(tensor)
        return tensor, self.pool.owner_at(entry.record(rules.Entry).block)

    def _copied(self, tensor: Array) -> Handle:
        buffer = self.pool.take(shared_form(tensor.shape, self.dtype, HOST), self.origin)
        np.copyto(buffer.array, tensor)
        return buffer.array, buffer

    def __getitem__(self, index: int) -> Handle:
        entry = rules.entry_of(self.header, index, width := self._width)
        if width > 1:
            rules.retain(Address(entry.record(rules.Entry).block))
        return self._handle(entry)

    def __setitem__(self, index: int, item: Handle) -> None:
        self._put(index, False, item)

    def insert(self, index: int, item: Handle) -> None:
        self._put(index, True, item)

    def _put(self, index: int, inserts: bool, item: Handle, least_width: int = 0) -> None:
        (tensor, owner), width = item, least_width or rules.entry_width(item[0].ndim, self.dtype)
        if width != self._width and len(self):  # ranks differ
            width = max(self._width, rules.ENTRY_WORDS + tensor.ndim)
            if width != self._width:
                self._widen(width)
        if width == 1:
            words = [int.from_bytes(tensor.tobytes(), "little", signed=True)]
        else:
            if tensor.flags.c_contiguous:
                rules.retain(Address(self.pool.header_of(owner)))
            else:
                tensor, owner = self._copied(tensor)
            words = [self.pool.header_of(owner), HOST.address(tensor), *tensor.shape]
            words += [-1] * (width - len(words))
        self.header = rules.put(self._machine, self.header, index, inserts, words, self.dtype.itemsize)

    def _widen(self, width: int) -> None:
        wider = HostArray(self.pool, self.dtype, 0, self.origin)
        for index in range(len(self)):
            wider._put(index, True, item := self[index], width)
            item[1].release(self.pool)
        self.pool.runtime.array_release(self.pool.address, self.header)
        self.header = wider.header

    def pop(self, index: int) -> Handle:
        self.header, item = rules.remove(self._machine, self.header, index, self._width, self._handle)
        return item

    def copy(self) -> TensorArray:
        rules.retain(self.header)  # the table itself is copied by the first change
        return HostArray(self.pool, self.dtype, self.header)

    def tensors(self) -> Iterator[Array]:
        width = self._width
        return (self._tensor(rules.entry_of(self.header, index, width), width) for index in range(len(self)))

    def owners(self, indices: range) -> list[Owner]:
        width = self._width
        entries = [rules.entry_of(self.header, index, width) for index in indices if width > 1]
        headers = [entry.record(rules.Entry).block for entry in entries]
        return [HostBuffer.from_address(header) for header in (self.header, *headers) if header != self.pool.borrowed]

    def free(self, pool: Pool) -> None:
        assert self.count == 0, "a tensor array was released twice"
        self.pool.runtime.array_release(self.pool.address, self.header)
