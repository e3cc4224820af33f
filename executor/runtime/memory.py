"""The kinds of memory that a tensor can be in, and the form in which one is asked for."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir.base.kernel import Array, DType, Kernel
from pir.base.ownership import MOST_BYTES, TOO_LARGE, size_class
from pir.errors import MemoryLimitError
from pir.executor.runtime.addresses import address_of
from pir.executor.runtime.systems import system


class Memory:
    """The host's memory, and NumPy. A subclass stands for a device's memory and array library."""

    xp: Any = np
    kernel: type[Kernel] = Kernel
    """The services that reference kernels get for arrays in this memory."""

    def allocate(self, size: int) -> Array:
        """A device's block of `size` bytes, freed when its last view goes. Raises `MemoryError`."""
        raise NotImplementedError("the host's blocks are the generated runtime's")

    def view(self, raw: Array, shape: Sequence[int], dtype: DType) -> Array:
        """The start of `raw` as a row-major tensor."""
        return np.ndarray(shape, dtype, raw)

    def address(self, array: Array) -> int:
        return address_of(array)

    def trim(self) -> None:
        """Asks the allocator to give its free pages back to the system."""
        system.trim()


HOST = Memory()


def check_size(shape: Sequence[int], itemsize: int) -> None:
    """Refuses a tensor, even a view or an empty one, whose sizes could wrap around in a register."""
    if math.prod(size or 1 for size in shape) * itemsize > MOST_BYTES:
        raise MemoryLimitError(TOO_LARGE.format(list(shape)))


class Form:
    """The shape and dtype of a tensor to allocate, with what follows from them. Instructions keep theirs."""

    __slots__ = ("dtype", "memory", "nbytes", "shape", "size")

    def __init__(self, shape: Sequence[int], dtype: DType, memory: Memory) -> None:
        self.shape, self.dtype, self.memory = tuple(shape), dtype, memory
        self.nbytes = math.prod(shape) * dtype.itemsize
        if not 0 < self.nbytes <= MOST_BYTES:
            check_size(shape, dtype.itemsize)
        self.size = size_class(self.nbytes)


shared_form = functools.lru_cache(maxsize=512)(Form)
"""Instructions that share a `Form` object can pass a block on without making a new array for it."""
