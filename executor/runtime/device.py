"""What a run needs of a device. The base class is the host."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from pir.base.kernel import Array
from pir.executor.runtime import blas
from pir.executor.runtime.foreign import host_array
from pir.executor.runtime.memory import HOST, Memory
from pir.executor.runtime.pool import Pool
from pir.weights.mapped import is_mapped
from pir.weights.paging import pieces


class Device:
    memory: Memory = HOST
    """Where the outputs are."""

    def __init__(self, threads: int | None = None, calls_blas: bool = False) -> None:
        """`calls_blas` says whether the program runs a product's reference kernel."""
        self.threads, self._limits_blas = threads, calls_blas and threads is not None

    def running(self, pool: Pool) -> AbstractContextManager[Any]:
        """Surrounds each run."""
        return self._with_limited_blas() if self._limits_blas else np.errstate(all="ignore")

    @contextmanager
    def _with_limited_blas(self) -> Iterator[None]:
        with blas.limited(self.threads or 1), np.errstate(all="ignore"):
            yield

    def place(self, array: np.ndarray, memory: Memory) -> Array:
        """A constant or a weight, in `memory`."""
        return np.require(array, requirements=["C", "A"])

    def accept(self, value: Any) -> Array | None:
        """An input that is an array, copied only if this device cannot reach it; None for anything else."""
        return host_array(value)

    def is_usable(self, array: Array, memory: Memory) -> bool:
        """Whether kernels in `memory` can read an accepted array as it is."""
        flags = array.flags
        return bool(flags.c_contiguous and flags.aligned and array.dtype.isnative)

    def copy(self, array: Array, memory: Memory) -> Array:
        """A row-major copy in `memory`, outside any pool."""
        copy = memory.xp.empty(array.shape, array.dtype.newbyteorder("="))
        if isinstance(array, np.ndarray) and array.ndim and is_mapped(array):
            for index in pieces(array):
                self.transfer(copy[index], array[index])
        else:
            self.transfer(copy, array)
        return copy

    def transfer(self, out: Array, array: Array) -> None:
        """Copies between any two arrays of one shape, on the device or the host."""
        np.copyto(out, array)
