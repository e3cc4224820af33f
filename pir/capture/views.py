"""The keys of views that are not subscripts, and the array that is one of several."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pir.capture.objects import Array, Walk
from pir.dialects.building.value import Value


@dataclass(frozen=True)
class Axes:
    """The key of a transpose."""

    order: tuple[int, ...]

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(self.order.index(axis) for axis in range(len(self.order)))


@dataclass(frozen=True, eq=False)
class Shape:
    """The key of a view that has all the elements of its base, in row-major order."""

    sizes: tuple[Any, ...]


class Pick(Array):
    """One of several arrays of one dtype and rank. Each has a flag, and in a run just one flag holds.

    It has no content of its own: reads and writes go through to the one that it is.
    """

    def __init__(self, options: Sequence[tuple[Value, Array]]) -> None:
        super().__init__(None, like=options[0][1])
        self.options = tuple(options)
        self.pair([alias for _, option in options for alias in option.aliases])


class Flat(Walk):
    """`array.flat`. `vector` is a view of all its elements."""

    def __init__(self, vector: Array, length: Any, item: Any) -> None:
        super().__init__(np.flatiter, length, item, True)
        self.vector = vector


def like(dtype: np.dtype[Any], rank: int) -> np.ndarray:
    return np.empty((0,) * rank, dtype)


def under_transpose(axes: Axes, key: tuple[Any, ...]) -> tuple[tuple[Any, ...], Axes] | None:
    """For a key of integers and slices: `x.transpose(axes)[key]` as a subscript of `x`, and a transpose of that."""
    rank = len(axes.order)
    if len(key) > rank or not all(isinstance(entry, slice) or is_integer(entry) for entry in key):
        return None
    entries = [*key, *[slice(None)] * (rank - len(key))]
    kept = [axis for axis, entry in zip(axes.order, entries, strict=True) if isinstance(entry, slice)]
    return tuple(entries[axis] for axis in axes.inverse), Axes(tuple(sorted(kept).index(axis) for axis in kept))


def is_integer(entry: Any) -> bool:
    if isinstance(entry, Value):
        return not entry.rank and entry.dtype.kind in "iu"
    return isinstance(entry, int | np.integer) and not isinstance(entry, bool)


def leaves_no_gaps(key: Any) -> bool:
    """Whether it is integers, then perhaps a slice without a step, and then only whole axes."""
    if not isinstance(key, tuple):
        return False
    rest = [entry for entry in key if entry is not None]
    while rest and is_integer(rest[0]):
        del rest[0]
    if rest and isinstance(rest[0], slice) and rest[0].step is None:
        del rest[0]
    return all(entry is ... or (isinstance(entry, slice) and _is_whole(entry)) for entry in rest)


def _is_whole(entry: slice) -> bool:
    return entry.start is None and entry.stop is None and entry.step is None
