"""What a slot holds in a run: an array, and a counted reference to the owner of its storage."""

from __future__ import annotations

from typing import Any, Protocol

from pir.base.kernel import Array
from pir.executor.artifact import Origin
from pir.executor.runtime.memory import Form


class Supplier(Protocol):
    """The pool."""

    def give(self, buffer: Buffer) -> None: ...


class Owner:
    """Something that is freed when its last reference is released."""

    __slots__ = ("count", "lent")
    count: int
    lent: bool
    """Whether native code or a tensor array may hold it too: see `Stash`."""

    def free(self, pool: Any) -> None:
        raise AssertionError("borrowed storage was released more often than it was retained")

    def release(self, pool: Supplier) -> None:
        self.count -= 1
        if self.count <= 0:
            self.free(pool)


BORROWED = Owner()
"""The owner of inputs, constants and weights. Its count is never 1, so they are never written."""
BORROWED.count, BORROWED.lent = 1 << 62, False


class Buffer(Owner):
    """A block of the pool. `array` shows it in `form`; `origin` is the value for which it was last taken."""

    __slots__ = ("array", "form", "header", "key", "origin", "raw", "size")

    def __init__(self, raw: Array, form: Form) -> None:
        self.raw, self.size, self.key, self.count, self.lent = raw, form.size, form.key, 0, False
        self.form, self.array = form, form.memory.view(raw, form.shape, form.dtype)
        self.origin: Origin | None = None
        self.header: Any = None
        """What native code knows of this block, once it has seen it."""

    def free(self, pool: Supplier) -> None:
        pool.give(self)
