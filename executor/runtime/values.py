"""What a slot holds in a run: an array, and a counted reference to the owner of its storage."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from xdsl.ir import SSAValue

from pir.dialects.kernel import Array

if TYPE_CHECKING:
    from pir.executor.runtime.memory import Form
    from pir.executor.runtime.pool import Pool


class Owner:
    """Something that is freed when its last reference is released."""

    __slots__ = ("count",)
    count: int

    def free(self, pool: Pool) -> None:
        raise AssertionError("borrowed storage was released more often than it was retained")

    def release(self, pool: Pool) -> None:
        self.count -= 1
        if self.count <= 0:
            self.free(pool)


BORROWED = Owner()
"""The owner of inputs, constants and weights. Its count is never 1, so they are never written."""
BORROWED.count = 1 << 62


class Buffer(Owner):
    """A block of the pool. `array` shows it in `form`; `origin` is the value for which it was last taken."""

    __slots__ = ("array", "form", "header", "key", "origin", "raw", "size")

    def __init__(self, raw: Array, form: Form) -> None:
        self.raw, self.size, self.key, self.count = raw, form.size, form.key, 0
        self.form, self.array = form, form.memory.view(raw, form.shape, form.dtype)
        self.origin: SSAValue | None = None
        self.header: Any = None
        """What native code knows of this block, once it has seen it."""

    def free(self, pool: Pool) -> None:
        pool.give(self)


class TensorArray(Owner):
    """A list of tensors, which holds a reference to each. A slot holds it as both its array and its owner."""

    __slots__ = ("items",)

    def __init__(self, items: list[tuple[Array, Owner]]) -> None:
        self.items, self.count = items, 1

    def copy(self) -> TensorArray:
        for _, owner in self.items:
            owner.count += 1
        return TensorArray(list(self.items))

    def free(self, pool: Pool) -> None:
        assert self.count == 0, "a tensor array was released twice"
        for _, owner in self.items:
            owner.release(pool)
        self.items = []
