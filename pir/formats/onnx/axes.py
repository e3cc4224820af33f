"""Axes that arrive as inputs of the run. How many there are is known, and so is the rank of the result."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pir.compose.sizes import all_static, pick, require
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value


def _checked(b: Builder, axes: Sequence[Any], rank: int) -> list[Any]:
    """The axes counted from the front. The run fails if one is out of range, or if two are the same."""
    require(b, None, len(axes) <= rank, f"{len(axes)} axes are too many for rank {rank}")
    result: list[Any] = []
    for axis in axes:
        axis = require(b, axis, (axis >= -rank) & (axis < rank), f"an axis is out of range for rank {rank}") % rank
        for other in result:
            axis = require(b, axis, axis != other, "an axis is named twice")
        result.append(axis)
    return result


def marks(b: Builder, axes: Sequence[Any], rank: int) -> list[Value]:
    """For each axis of a tensor, whether it is among `axes`."""
    axes = _checked(b, axes, rank)
    return [b.value(functools.reduce(operator.or_, [axis == i for axis in axes])) for i in range(rank)]


def dropped(b: Builder, dims: Sequence[Any], marked: Sequence[Value], count: int) -> list[Any]:
    """`dims` without the `count` marked ones."""
    sizes: list[Any] = [1] * (len(dims) - count)
    position: Any = 0
    for dim, mark in zip(dims, marked, strict=True):
        sizes = [pick(b, ~mark & (position == i), dim, size) for i, size in enumerate(sizes)]
        position = position + (~mark).astype("int64")
    return sizes


def spread(b: Builder, dims: Sequence[Any], marked: Sequence[Value]) -> list[Any]:
    """A size of 1 at each marked position, and `dims` in order at the others."""
    sizes, source = [], b.vector([*dims, 1])
    position: Any = 0
    for mark in marked:
        sizes.append(b.where(mark, 1, source[position]))
        position = position + (~mark).astype("int64")
    return sizes


def per_axis(
    b: Builder, axes: Sequence[Any], entries: Sequence[tuple[Any, ...]], neutral: tuple[Any, ...], rank: int
) -> dict[int, Any]:
    """The entry of each axis that may have one: `neutral` in the runs where it has none."""
    pairs = list(zip(_checked(b, axes, rank), entries, strict=True))
    if all_static(axes):
        return dict(pairs)
    result = dict.fromkeys(range(rank), neutral)
    for i in result:
        for axis, entry in pairs:
            result[i] = tuple(pick(b, axis == i, new, old) for new, old in zip(entry, result[i], strict=True))
    return result


def switch(b: Builder, axis: Any, rank: int, build: Callable[[int], Value]) -> Value:
    """`build(axis)`, under an If for each axis that it may be."""
    (axis,) = _checked(b, [axis], rank)

    def starting(i: int) -> list[Value]:
        return [build(i)] if i == rank - 1 else b.branch(axis == i, lambda: [build(i)], lambda: starting(i + 1))

    return build(axis) if isinstance(axis, int) else starting(0)[0]
