"""What every layout of a weight has. Each kind is in a file of its own, and `kinds.py` lists them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pir.base.ownership import ALIGNMENT


class Excerpt(NamedTuple):
    """Some elements of a weight. The offset and the strides count elements of its row-major order."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> Excerpt:
        return Excerpt(0, tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_row_major(self) -> bool:
        steps = zip(self.shape, self.strides, Excerpt.whole(self.shape).strides, strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in steps)

    def transposed(self, order: Sequence[int]) -> Excerpt:
        shape, strides = (tuple(numbers[axis] for axis in order) for numbers in (self.shape, self.strides))
        return Excerpt(self.offset, shape, strides)

    def broadcast(self, shape: Sequence[int]) -> Excerpt:
        strides = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return Excerpt(self.offset, tuple(shape), (*[0] * (len(shape) - len(strides)), *strides))

    def on(self, whole: np.ndarray) -> np.ndarray:
        if 0 in self.shape:
            return np.empty(self.shape, whole.dtype)
        size = whole.itemsize
        return np.ndarray(self.shape, whole.dtype, whole, self.offset * size, [n * size for n in self.strides])


@dataclass(frozen=True)
class Layout:
    """An arrangement of an excerpt that some kernel reads. Where a layout is expected, None is the weight in row-major order.

    A kind adds fields that are integers, bools or strings. Compiled files hold its name, its fields and its packed arrays,
    so their meaning must never change.
    """

    kind: ClassVar[str]
    is_derived: ClassVar[bool] = False
    """Whether it holds only what was computed from the elements, so that it cannot be unpacked."""

    excerpt: Excerpt

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the packed array."""
        raise NotImplementedError

    def dtype(self, of: np.dtype[Any]) -> np.dtype[Any]:
        """That of the packed array, for a weight of the dtype `of`."""
        return of

    def pack(self, whole: np.ndarray) -> np.ndarray:
        """A new array from `aligned_empty`. It should take no temporary of the weight's size to make."""
        raise NotImplementedError

    def unpack(self, packed: np.ndarray, whole: np.ndarray) -> None:
        """Writes the elements of the excerpt back into `whole`."""
        raise NotImplementedError

    def has_rows(self, table: Excerpt) -> bool:
        """Whether a lookup can read the rows of another excerpt of the weight from this layout."""
        return False

    def __str__(self) -> str:
        """As IR and compiled files spell it."""
        own = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        return (
            f"{self.kind}({', '.join(f'{name}={value!r}' for name, value in (own | self.excerpt._asdict()).items())})"
        )


def aligned_empty(shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
    raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw.data, -raw.__array_interface__["data"][0] % ALIGNMENT)
