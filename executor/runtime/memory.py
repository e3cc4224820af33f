"""Raw memory. A device brings a `Memory`; the pool on top of it is the same everywhere."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir.base.kernel import Array, DType, Kernel
from pir.base.ownership import ALIGNMENT, MOST_BYTES, TOO_LARGE, size_class
from pir.errors import MemoryLimitError
from pir.executor.runtime.layout import address_of

LARGEST_HINT = 31 << 20


class Memory:
    """The host's memory, and NumPy. A subclass stands for a device's memory and array library."""

    xp: Any = np
    kernel: type[Kernel] = Kernel
    """The services that reference kernels get for arrays in this memory."""

    def allocate(self, size: int) -> Array:
        """An aligned array of `size` bytes, freed when its last view goes. Raises `MemoryError`."""
        try:
            raw = np.empty(size + ALIGNMENT, np.uint8)
        except ValueError:
            raise MemoryError from None
        start = -address_of(raw) % ALIGNMENT
        return raw[start : start + size]

    def view(self, raw: Array, shape: Sequence[int], dtype: DType) -> Array:
        """The start of `raw` as a row-major tensor."""
        return np.ndarray(shape, dtype, raw)

    def address(self, array: Array) -> int:
        return address_of(array)

    def discard(self, raw: Array) -> None:
        """Gives the pages of a block back to the system, though something that will never read it refers to it."""
        if isinstance(raw, np.ndarray) and sys.platform == "linux":
            start = -self.address(raw) % mmap.PAGESIZE
            length = max(0, len(raw) - start) // mmap.PAGESIZE * mmap.PAGESIZE
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(self.address(raw) + start), ctypes.c_size_t(length), mmap.MADV_DONTNEED
            )

    def expect(self, nbytes: int) -> None:
        """Tells the allocator that blocks of this many bytes in all are freed and taken again from run to run.

        glibc would give their pages back each time, and fault them in again. It keeps twice as much as the largest
        block that it has seen freed, up to `LARGEST_HINT`, so freeing an untouched one is all that it takes.
        """
        with contextlib.suppress(MemoryError):
            np.empty(min(nbytes, LARGEST_HINT), np.uint8)

    def trim(self) -> None:
        """Asks the allocator to give its free pages back to the system. Only glibc needs to be asked."""
        try:
            ctypes.CDLL(None).malloc_trim(0)
        except (AttributeError, OSError, TypeError):
            pass


HOST = Memory()


def check_size(shape: Sequence[int], itemsize: int) -> None:
    """Refuses a tensor, even a view or an empty one, whose sizes could wrap around in a register."""
    if math.prod(size or 1 for size in shape) * itemsize > MOST_BYTES:
        raise MemoryLimitError(TOO_LARGE.format(list(shape)))


class Form:
    """The shape and dtype of a tensor to allocate, with what follows from them. Instructions keep theirs."""

    __slots__ = ("dtype", "key", "memory", "nbytes", "shape", "size")

    def __init__(self, shape: Sequence[int], dtype: DType, memory: Memory) -> None:
        self.shape, self.dtype, self.memory = tuple(shape), dtype, memory
        self.nbytes = math.prod(shape) * dtype.itemsize
        if not 0 < self.nbytes <= MOST_BYTES:
            check_size(shape, dtype.itemsize)
        self.size = size_class(self.nbytes)
        self.key = self.size + (memory is not HOST)
        """Which idle blocks will do. Sizes are even, so the last bit can tell the two memories apart."""


shared_form = functools.lru_cache(maxsize=512)(Form)
"""Instructions that share a `Form` object can pass a block on without making a new array for it."""
