"""The part of a pool that native code keeps: the blocks that it has freed, ready for its next allocation."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence

import numpy as np
from xdsl.ir import SSAValue

from pir.executor.compile.cpu.code import WORD
from pir.executor.runtime.cpu.layout import FULL_TANK, STASH_LISTS, Context, Header
from pir.executor.runtime.frame import Frame
from pir.executor.runtime.memory import HOST, Form
from pir.executor.runtime.pool import CheckedPool, Pool
from pir.executor.runtime.values import BORROWED, Buffer, Owner

_Header = ctypes.c_int64 * Header.WORDS
_BYTE = np.dtype(np.uint8)


class Stash:
    """A block is *lent* while native code has it, live or free. Its count is then in its header, not in `Buffer`."""

    def __init__(self, pool: Pool) -> None:
        self.pool: Pool = weakref.proxy(pool)
        self.words = (ctypes.c_int64 * Context.WORDS)()
        self.address = ctypes.addressof(self.words)
        self.borrowed = self.address + Context.BORROWED * WORD
        self.words[Context.BORROWED + Header.COUNT] = BORROWED.count
        self.words[Context.FUEL], self.words[Context.POISON] = FULL_TANK, isinstance(pool, CheckedPool)
        self.words[Context.CALLBACK] = id(self)
        self.lent: dict[int, Buffer] = {}
        self.frame: Frame | None = None
        self.dying: Sequence[int] = ()
        """The slots of the inputs that the call takes over."""
        self.origins: Sequence[SSAValue | None] = ()
        self._forms: dict[int, Form] = {}

    def __call__(self, size: int, origin: int) -> int:
        """Native code calls this for a block of `size`, and gets its header. A size of 0 only asks whether to stop."""
        assert self.frame is not None
        if not size:
            self.frame.check_time()
            return 1
        for slot in self.dying:  # their arrays would keep blocks in memory that the pool has freed
            self.frame.arrays[slot] = None
        pool, words, self.dying = self.pool, self.words, ()
        pool.live, pool.peak = words[Context.LIVE], words[Context.PEAK]
        if (form := self._forms.get(size)) is None:
            if len(self._forms) > 256:
                self._forms.clear()
            form = self._forms[size] = Form((size,), _BYTE, HOST)
        header = self.lend(pool.take(form, self.origins[origin]))
        words[Context.LIVE], words[Context.PEAK] = pool.live, pool.peak
        return header

    def lend(self, owner: Owner) -> int:
        """Gives the address of the header, to which the count has moved."""
        if not isinstance(owner, Buffer):
            return self.borrowed
        if (header := owner.header) is None:
            header = owner.header = _Header(0, owner.size, HOST.address(owner.raw))
        address = ctypes.addressof(header)
        if address not in self.lent:
            header[Header.COUNT], header[Header.ORIGIN] = owner.count, -1
            self.lent[address] = owner
        return address

    def recall(self, address: int) -> Owner:
        """Takes a live block back, with its count."""
        if address == self.borrowed:
            return BORROWED
        self._read_header(buffer := self.lent.pop(address))
        return buffer

    def _read_header(self, buffer: Buffer) -> None:
        buffer.count, origin = buffer.header[Header.COUNT], buffer.header[Header.ORIGIN]
        if buffer.count and 0 <= origin < len(self.origins):
            buffer.origin = self.origins[origin]

    def update_counts(self) -> None:
        for buffer in self.lent.values():
            self._read_header(buffer)

    def flush(self) -> list[Buffer]:
        """Gives up the free blocks."""
        buffers = []
        for index, address in enumerate(self.words[Context.STASH : Context.STASH + STASH_LISTS], Context.STASH):
            if address:
                self.words[index] = 0
            while address:
                buffers.append(buffer := self.lent.pop(address))
                buffer.count, address = 0, buffer.header[Header.NEXT]
        return buffers

    def reset(self) -> None:
        self.words[Context.STASH : Context.STASH + STASH_LISTS] = [0] * STASH_LISTS
        self.words[Context.SITE] = self.words[Context.FAULT] = 0
        self.lent.clear()
