"""Tensors whose memory is not known yet, and the loops that walk them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pir.dialects.base import Ints
from pir.dialects.sizes import Spec
from pir.dialects.types import DTYPES, I64, DType

ZERO, MAILBOX, ARENA = range(3)
"""The bases that every list of calls has: the number 0, the run's mailbox, and one block for temporaries and scratch."""


class Layout(NamedTuple):
    """Element `i` lies at `bases[base] + offset + sum(i * strides)`, in bytes. Each replay gives the bases."""

    base: int
    offset: int
    shape: Ints
    strides: Ints
    dtype: DType
    by_value: bool = False
    """Whether the base is no address, but the bits of the one element, which the host holds."""

    @staticmethod
    def dense(base: int, shape: Sequence[int], dtype: DType, offset: int = 0) -> Layout:
        return Layout(base, offset, tuple(shape), row_major(shape, dtype.itemsize), dtype)

    @staticmethod
    def coordinate(start: int, steps: Sequence[int]) -> Layout:
        """No tensor, but a linear function of the loop counters."""
        return Layout(ZERO, start, (), tuple(steps), I64, True)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_number(self) -> bool:
        """Whether it comes by value and is no coordinate, so that `offset` may hold any bits."""
        return self.by_value and not any(self.strides)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def is_dense(self) -> bool:
        wanted = row_major(self.shape, self.dtype.itemsize)
        return 0 in self.shape or all(
            n == 1 or s == t for n, s, t in zip(self.shape, self.strides, wanted, strict=True)
        )

    def seen_as(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Layout:
        return Layout(self.base, self.offset + shift, tuple(shape), tuple(strides), self.dtype, self.by_value)

    def stepping(self, strides: Sequence[int], shift: int = 0) -> Layout:
        """As a kernel's operand, which needs a stride for each loop and no shape."""
        return self.seen_as((), strides, shift)

    def reshaped(self, shape: Sequence[int]) -> Layout:
        """Only for a dense tensor."""
        return self.seen_as(shape, row_major(shape, self.dtype.itemsize))

    def broadcast(self, shape: Sequence[int]) -> Layout:
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.seen_as(shape, [0] * (len(shape) - len(own)) + own)

    def transposed(self, *axes: int) -> Layout:
        return self.seen_as([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def with_last(self, axis: int) -> Layout:
        return self.transposed(*(other for other in range(len(self.shape)) if other != axis), axis)

    def part(self, axis: int, start: int, count: int) -> Layout:
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return self.seen_as(shape, self.strides, start * self.strides[axis])

    def split(self, axis: int, groups: int) -> Layout:
        """With `axis` as two: the group, and the position within it."""
        each, stride = self.shape[axis] // groups, self.strides[axis]
        return self.seen_as(
            (*self.shape[:axis], groups, each, *self.shape[axis + 1 :]),
            (*self.strides[:axis], each * stride, stride, *self.strides[axis + 1 :]),
        )

    def bits(self) -> Layout:
        """As unsigned integers, so that dtypes of one width share the kernels that only move them."""
        return Layout(self.base, self.offset, self.shape, self.strides, _UNSIGNED[self.dtype.itemsize], self.by_value)


_UNSIGNED = {bits // 8: DTYPES[f"ui{bits}"] for bits in (8, 16, 32, 64)}


def row_major(shape: Sequence[int], itemsize: int) -> Ints:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(strides[::-1])


Loop = tuple[int, Ints]
"""A trip count, and each operand's stride."""


def merged_loops(sizes: Sequence[int], strides: Sequence[Ints]) -> list[Loop]:
    """The fewest loops that visit the same elements in the same order, fastest first. `strides` goes by axis."""
    loops: list[Loop] = []
    for size, steps in zip(reversed(sizes), reversed(strides), strict=True):
        if size == 1:
            continue
        if loops and steps == tuple([loops[-1][0] * step for step in loops[-1][1]]):
            loops[-1] = (loops[-1][0] * size, loops[-1][1])
        else:
            loops.append((size, steps))
    return loops
