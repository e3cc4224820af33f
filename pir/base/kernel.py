"""What an op's reference kernel is given to work with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

DType = np.dtype[Any]
Array = Any
"""A NumPy or CuPy array."""


class Account(Protocol):
    def scratch(self, shape: Sequence[int], dtype: DType) -> Array: ...

    def charge(self, nbytes: int) -> None: ...


class Kernel:
    """The services of a reference kernel. In a run, `account` draws on the pool; in constant folding there is none.

    A kernel takes all temporary memory from `scratch`. Methods stand in for calls on which NumPy and CuPy differ.
    """

    xp: Any = np
    account: Account | None = None
    chunk_bytes = 4 << 20
    """How much scratch a kernel that can work in pieces should take for one piece."""

    def scratch(self, shape: Sequence[int], dtype: DType) -> Array:
        """An uninitialised array that lasts until the kernel returns."""
        return self.account.scratch(shape, dtype) if self.account else self.xp.empty(shape, dtype)

    def charge(self, nbytes: int) -> None:
        """Counts memory that a library call is about to take for itself, until the kernel returns."""
        if self.account:
            self.account.charge(nbytes)

    def contiguous(self, x: Array, dtype: DType | None = None) -> Array:
        """`x` in row-major order, as `dtype`: itself where it already is, or else a copy in scratch."""
        if x.flags.c_contiguous and (dtype is None or dtype == x.dtype):
            return x
        copy = self.scratch(x.shape, x.dtype if dtype is None else dtype)
        self.xp.copyto(copy, x, casting="unsafe")
        return copy

    def read(self, x: Array) -> Any:
        """The Python number in a one-element array. On a GPU this waits for the device."""
        return x.item()

    def erf(self, x: Array, out: Array) -> None:
        from scipy.special import erf  # SciPy is slow to import, and few programs get here

        erf(x, out=out, casting="same_kind")

    def matmul(self, a: Array, b: Array, out: Array) -> None:
        np.matmul(a, b, out=out)

    def take(self, x: Array, rows: Array, out: Array) -> None:
        """`out[:] = x[:, rows, :]`, for rows that are in range."""
        np.take(x, rows, axis=1, out=out, mode="wrap")  # the default mode buffers its whole output

    def put(self, out: Array, rows: Array, updates: Array, combine: str | None) -> None:
        """`out[:, rows, :] = updates`, or the ufunc named `combine` of both, for each row in turn."""
        if combine is None:
            out[:, rows, :] = updates
        else:
            getattr(np, combine).at(out, (slice(None), rows), updates)
