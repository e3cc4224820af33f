"""The part of a pool that native code and tensor arrays see: blocks with headers, and the lists of those it has freed."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from pir.base.kernel import Array, DType
from pir.executor.artifact import Origin
from pir.executor.runtime.layout import SMALL_LISTS, STASH_LISTS, WORD, Context, Header, stash_list, view_at
from pir.executor.runtime.memory import HOST, Form, shared_form
from pir.executor.runtime.values import BORROWED, Buffer, Owner, Supplier

_Header = ctypes.c_int64 * Header.WORDS
_BYTE = np.dtype(np.uint8)


class Lender(Supplier, Protocol):
    """The pool."""

    live: int
    peak: int
    poisons: bool

    def take(self, form: Form, origin: Origin | None) -> Buffer: ...

    def spares(self, form: Form) -> Iterator[Buffer]: ...


class Stash:
    """A block is *lent* while native code or a tensor array has it, or while it lies in native code's free lists.

    Its header then counts their references, and one more for all that slots hold, which `Buffer.count` goes on counting.
    """

    def __init__(self, pool: Lender) -> None:
        self.pool: Lender = weakref.proxy(pool)
        self.words = (ctypes.c_int64 * Context.WORDS)()
        self.address = ctypes.addressof(self.words)
        self.borrowed = self.address + Context.BORROWED * WORD
        self.words[Context.BORROWED + Header.COUNT] = 1 << 62
        self.words[Context.POISON], self.words[Context.CALLBACK] = pool.poisons, id(self)
        self.lent: dict[int, Buffer] = {}
        self.on_ask: Callable[[], None] | None = None
        """While a native call is under way: what to do whenever it comes back to Python. It may raise."""
        self.on_write: Callable[[int, int], None] | None = None
        """And what to do before it overwrites a part of a weight, given the number of a site and a record's address."""
        self.origins: Sequence[Origin | None] = ()

    def __call__(self, size: int, origin: int) -> int:
        """Native code calls this for a block of `size`, and gets its header. A size of 0 only asks whether to stop.

        A negative one is for `on_write`.
        """
        assert self.on_ask is not None
        self.on_ask()
        if size < 0 and self.on_write:
            self.on_write(-1 - size, origin)
        if size <= 0:
            return 1
        pool, words = self.pool, self.words
        pool.live, pool.peak = words[Context.LIVE], words[Context.PEAK]
        header = self.hand_over(pool.take(form := shared_form((size,), _BYTE, HOST), self.origins[origin]))
        for spare in pool.spares(form):
            address, head = self.lend(spare), stash_list(size)
            spare.header[Header.COUNT], spare.header[Header.NEXT], words[head] = 0, words[head], address
        words[Context.LIVE], words[Context.PEAK] = pool.live, pool.peak
        return header

    def lend(self, owner: Owner) -> int:
        """The address of the header of a block that a slot holds."""
        if not isinstance(owner, Buffer):
            return self.borrowed
        if (header := owner.header) is None:
            header = owner.header = _Header(0, owner.size, HOST.address(owner.raw))
        address = ctypes.addressof(header)
        if not owner.lent:
            header[Header.COUNT], header[Header.ORIGIN], owner.lent = 1, -1, True
            self.lent[address] = owner
        return address

    def hand_over(self, owner: Owner) -> int:
        """Turns a slot's reference into one that the header counts."""
        address = self.lend(owner)
        owner.count -= 1
        if owner.count and isinstance(owner, Buffer):
            owner.header[Header.COUNT] += 1
        return address

    def adopt(
        self, header: int, address: int, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None
    ) -> tuple[Array, Owner]:
        """Turns a reference that a header counts into a slot's, to the tensor at `address`."""
        if header == self.borrowed:
            BORROWED.count += 1
            return np.empty(shape, dtype) if 0 in shape else view_at(address, shape, dtype, strides), BORROWED
        buffer = self.lent[header]
        if buffer.count:
            buffer.header[Header.COUNT] -= 1
        buffer.count += 1
        self.settle(buffer)
        if 0 in shape:
            return np.empty(shape, dtype), buffer
        return np.ndarray(shape, dtype, buffer.raw, address - buffer.header[Header.DATA], strides), buffer

    def settle(self, owner: Owner) -> None:
        """Ends the loan of a block that only slots still hold."""
        if owner.lent and isinstance(owner, Buffer) and owner.count and owner.header[Header.COUNT] == 1:
            self._recall(owner)

    def _recall(self, buffer: Buffer) -> None:
        buffer.origin, buffer.lent = self.origin_of(buffer), False
        del self.lent[ctypes.addressof(buffer.header)]

    def release(self, header: int) -> None:
        """Drops a reference that a header counts."""
        if header == self.borrowed:
            return
        words = (buffer := self.lent[header]).header
        words[Header.COUNT] = count = words[Header.COUNT] - 1
        if count == 0 or (count == 1 and buffer.count):
            self._recall(buffer)
            if count == 0:
                self.pool.give(buffer)

    def origin_of(self, buffer: Buffer) -> Origin | None:
        number = buffer.header[Header.ORIGIN] if buffer.lent else -1
        return self.origins[number] if 0 <= number < len(self.origins) else buffer.origin

    def flush(self, small_too: bool = True) -> list[Buffer]:
        """Gives up the free blocks."""
        buffers, first = [], Context.STASH + (0 if small_too else SMALL_LISTS)
        for index, address in enumerate(self.words[first : Context.STASH + STASH_LISTS], first):
            if address:
                self.words[index] = 0
            while address:
                buffers.append(buffer := self.lent.pop(address))
                buffer.lent, address = False, buffer.header[Header.NEXT]
        return buffers

    def surrender(self) -> Buffer | None:
        """Gives up one of the small free blocks: the largest."""
        for index in reversed(range(Context.STASH, Context.STASH + SMALL_LISTS)):
            if address := self.words[index]:
                buffer = self.lent.pop(address)
                buffer.lent, self.words[index] = False, buffer.header[Header.NEXT]
                return buffer
        return None

    def reset(self) -> None:
        self.words[Context.STASH : Context.STASH + STASH_LISTS] = [0] * STASH_LISTS
        self.words[Context.SITE] = self.words[Context.FAULT] = self.words[Context.SCRATCH] = 0
        self.lent.clear()
