"""What the compiler knows of a tensor while it writes native code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from pir.dialects.sizes import Spec, dense_strides, is_
from pir.dialects.types import DType
from pir.executor.artifact import Literal
from pir.executor.compile.arena import Lifetime
from pir.executor.compile.cpu.llvm.code import Int, Val, magnitude, same
from pir.weights.layout import Excerpt, Layout

Order = tuple[int, ...]
"""Axes from the slowest to the fastest."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor in memory. One whose type has a single element is a plain `Val` instead, and lives in a register."""

    data: Val
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    """In elements."""
    dtype: DType
    owner: Val | None = None
    """The header of its block; None if it is known not to be the pool's."""
    home: Lifetime | None = None
    """Its place in the arena, if that is certain."""
    keeps: frozenset[Lifetime] = field(default=frozenset())
    """Every statically sized allocation that it may be a view of."""
    literal: Literal | None = None
    """Where its elements are, if it is a constant or a weight that never changes."""
    layouts: tuple[Layout, ...] = ()
    """Those in which the op that it is given to is to read that weight. To read `data` is to hold it plainly as well."""
    share: object = None
    """The live values that have the same one stand on one reference together. None for a reference of its own."""
    is_alone: bool = False
    """Whether its block is known to have a count of 1, and it may be written there."""

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def excerpt(self) -> Excerpt:
        """Where it lies in its weight."""
        assert self.literal and isinstance(self.literal.layout, Excerpt)
        return self.literal.layout

    def view(self, offset: Int, shape: Sequence[Int], strides: Sequence[Int]) -> Tensor:
        data = self.data.at(offset, self.dtype.itemsize)
        return Tensor(data, tuple(shape), tuple(strides), self.dtype, self.owner, self.home, self.keeps)

    def part(self, axis: int, start: Int, length: Int) -> Tensor:
        return self.view(
            start * self.strides[axis], (*self.shape[:axis], length, *self.shape[axis + 1 :]), self.strides
        )

    def transposed(self, order: Order) -> Tensor:
        return self.view(0, [self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def dense_order(self) -> Order | None:
        """The order in which the elements fill their memory without gaps, if one is proved."""
        rest = [axis for axis, size in enumerate(self.shape) if not is_(size, 1)]
        order: list[int] = []
        step: Int = 1
        while rest:
            axis = next((axis for axis in reversed(rest) if same(self.strides[axis], step)), None)
            if axis is None:
                return None
            rest.remove(axis)
            order.insert(0, axis)
            step = step * self.shape[axis] if rest else step
        slots = iter(order)
        return tuple(axis if is_(size, 1) else next(slots) for axis, size in enumerate(self.shape))

    def likely_order(self) -> Order:
        """The dense order, or else the one that the strides suggest, as those of a part of a dense tensor do."""
        order = self.dense_order()
        if order is None and all(
            is_(n, 1) or not is_(step, 0) for n, step in zip(self.shape, self.strides, strict=True)
        ):
            return tuple(sorted(range(len(self.shape)), key=lambda axis: -magnitude(self.strides[axis])))
        return row_major(len(self.shape)) if order is None else order

    def has_strides(self, wanted: Sequence[Int]) -> Int:
        """The condition that the strides which matter are `wanted`."""
        holds: Int = True
        for size, stride, other in zip(self.shape, self.strides, wanted, strict=True):
            if not is_(size, 1):
                holds = holds & ((stride == other) | (size <= 1))
        return holds

    def is_not_repeated(self) -> Int:
        """The condition that it is no broadcast."""
        holds: Int = True
        for size, stride in zip(self.shape, self.strides, strict=True):
            holds = holds & ((stride != 0) | (size <= 1))
        return holds

    def is_row_major(self) -> Int:
        return self.has_strides(dense_strides(self.shape))


Operand = Tensor | Val


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)
