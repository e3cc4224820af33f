"""The layout in which the product routine reads its second factor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pir.weights.layout import Excerpt, Layout, aligned_empty
from pir.weights.paging import pieces


@dataclass(frozen=True)
class Panels(Layout):
    """An excerpt of the shape [*batch, *depth, column], stored as [*batch, panel, *depth, column within the panel].

    There are `batch_rank` batch axes, and `width` columns in each panel. With a `group` above 1, that many neighbours on
    the last axis of the depth lie together, on one more axis at the end. Zeros fill the last panel and the last group.
    """

    kind = "panels"

    batch_rank: int
    width: int
    group: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        *lead, depth, columns = self.excerpt.shape
        lead.insert(self.batch_rank, -(-columns // self.width))
        return (*lead, -(-depth // self.group), self.width, *[self.group] * (self.group > 1))

    def _parts(self, packed: np.ndarray, whole: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Views of the same elements in both layouts, as [..., panel, group, column, within the group]."""
        packed, source = packed if self.group > 1 else packed[..., None], self.excerpt.on(whole)
        packed = np.moveaxis(packed, self.batch_rank, -4)
        *strides, down, across = source.strides
        strides += [across * self.width, down * self.group, across, down]
        for (group, groups, terms), (panel, panels, columns) in itertools.product(
            _cut(source.shape[-2], self.group), _cut(source.shape[-1], self.width)
        ):
            target = packed[..., panel : panel + panels, group : group + groups, :columns, :terms]
            corner = source[..., group * self.group :, panel * self.width :]
            pair = target, np.lib.stride_tricks.as_strided(corner, target.shape, strides)
            yield (pair[0].view("u4"), pair[1].view("u4")) if (terms, down) == (4, 1) else pair

    def pack(self, whole: np.ndarray) -> np.ndarray:
        packed = aligned_empty(self.shape, whole.dtype)
        if packed.size != math.prod(self.excerpt.shape):
            packed[...] = 0
        for target, source in self._parts(packed, whole):
            _copy(target, source)
        return packed

    def unpack(self, packed: np.ndarray, whole: np.ndarray) -> None:
        for source, target in self._parts(packed, whole):
            _copy(target, source)

    def has_rows(self, table: Excerpt) -> bool:
        """They are its columns."""
        x = self.excerpt
        rows = x.transposed((-1, *range(len(x.shape) - 1)))
        same = (rows.offset, rows.shape[0], rows.size) == (table.offset, table.shape[0], table.size)
        return (
            same and not self.batch_rank and x.shape[-2] % self.group == 0 and table.is_row_major and rows.is_row_major
        )


def _cut(length: int, size: int) -> list[tuple[int, int, int]]:
    """The whole pieces of `size`, and the rest: the number of the first, how many there are, and their size."""
    full, rest = divmod(length, size)
    return [part for part in ((0, full, size), (full, 1, rest)) if all(part[1:])]


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """NumPy is slow on short rows, so the last axis is walked here."""
    for piece in pieces(source):
        for index in range(target.shape[-1]):
            target[piece][..., index] = source[piece][..., index]
