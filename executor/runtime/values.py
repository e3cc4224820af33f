"""What a slot holds in a run: an array, and a counted reference to the owner of its storage."""

from __future__ import annotations

import ctypes
from typing import Any, Protocol

import numpy as np

from pir.base.kernel import Array
from pir.executor.abi import FOREVER, Header
from pir.executor.runtime.addresses import view_at
from pir.executor.runtime.memory import Form


class Supplier(Protocol):
    """The pool."""

    def give(self, buffer: Buffer) -> None: ...


class Owner:
    """Something that is freed when its last reference is released."""

    count: int

    def free(self, pool: Any) -> None:
        raise NotImplementedError

    def release(self, pool: Supplier) -> None:
        self.count -= 1
        if self.count <= 0:
            self.free(pool)


class _Borrowed(Owner):
    def __init__(self) -> None:
        self.count = FOREVER

    def free(self, pool: Any) -> None:
        raise AssertionError("borrowed storage was released more often than it was retained")


BORROWED = _Borrowed()
"""The owner of inputs, constants and weights. Its count is never 1, so they are never written."""


class Buffer(Owner):
    """A block of the pool. `origin` is the number of the value for which it was last taken."""

    size: int
    origin: int
    raw: Array
    form: Form
    array: Array = None
    """The block in `form`. Only an object that came from `Pool.take` has these two."""

    def free(self, pool: Supplier) -> None:
        pool.give(self)


class HostBuffer(Header, Buffer):
    """The header itself, so it has the count that native code and tensor arrays use. Its arrays do not keep it alive."""

    @property
    def address(self) -> int:
        return ctypes.addressof(self)

    @property
    def raw(self) -> Array:
        return view_at(self.data, (self.size,), np.dtype(np.uint8))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostBuffer) and self.address == other.address

    def __hash__(self) -> int:
        return self.address


class DeviceBuffer(Buffer):
    def __init__(self, raw: Array, form: Form) -> None:
        self.raw, self.size, self.count, self.origin = raw, form.size, 0, 0
        self.form, self.array = form, form.memory.view(raw, form.shape, form.dtype)
