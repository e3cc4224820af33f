"""Raw memory. A device brings a `Memory`; the pool on top of it is the same everywhere."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir.dialects.kernel import Array, Kernel
from pir.dialects.types import DType
from pir.errors import MemoryLimitError

ALIGNMENT = 64
MOST_BYTES = 1 << 56
TOO_LARGE = "out of memory: shape {} is too large"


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
        start = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % ALIGNMENT
        return raw[start : start + size]

    def view(self, raw: Array, shape: Sequence[int], dtype: DType) -> Array:
        """The start of `raw` as a row-major tensor."""
        return np.ndarray(shape, dtype, raw)

    def address(self, array: Array) -> int:
        return int(array.__array_interface__["data"][0])

    def trim(self) -> None:
        """Asks the allocator to give its free pages back to the system. Only glibc needs to be asked."""
        try:
            ctypes.CDLL(None).malloc_trim(0)
        except (AttributeError, OSError, TypeError):
            pass


HOST = Memory()


def size_class(nbytes: int) -> int:
    """The size of the block for `nbytes`: a multiple of 64, with 32 steps to each doubling, so at most 3% over."""
    step = max(ALIGNMENT, 1 << max((nbytes - 1).bit_length() - 6, 0))
    return max(ALIGNMENT, -(-nbytes // step) * step)


def spare_length(length: int) -> int:
    """The length to make room for when a value grows: 4 steps to each doubling, so at most 25% over."""
    step = 1 << max((length - 1).bit_length() - 3, 0)
    return -(-length // step) * step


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
