"""What the definitions share."""

from __future__ import annotations

from typing import Any

import numpy as np


def floating(x: Any) -> Any:
    """As an array, in float64 unless it is of floats or complex numbers."""
    x = np.asarray(x)
    return x.astype(float) if x.dtype.kind in "biu" else x


def axis_of(axis: Any, rank: int) -> Any:
    if not -rank <= axis < rank:
        raise ValueError("the axis is out of bounds for the array's rank")
    return int(axis % rank)


def axes_of(axis: Any, rank: int) -> Any:
    """`axis` may be None, one axis or several."""
    if axis is None:
        return tuple(range(rank))
    return tuple([axis_of(i, rank) for i in (axis if isinstance(axis, (tuple, list)) else (axis,))])


def on_axis(x: Any, axis: Any) -> Any:
    """The array and the axis, for functions that work on the flattened array where `axis` is None."""
    x = np.asarray(x)
    return (x.ravel(), 0) if axis is None else (x, axis_of(axis, x.ndim))


def at(axis: int, key: Any) -> Any:
    """The subscript that has `key` on this axis."""
    return (slice(None),) * axis + (key,)


def part(x: Any, axis: int, start: Any, stop: Any) -> Any:
    return x[at(axis, slice(start, stop))]


def along(vector: Any, axis: int, rank: int) -> Any:
    """As an array of this rank that lies along `axis`."""
    return vector[(None,) * axis + (slice(None),) + (None,) * (rank - 1 - axis)]


def resized(shape: Any, axis: int, size: Any) -> Any:
    return (*shape[:axis], size, *shape[axis + 1 :])


def shape_of(shape: Any) -> Any:
    """A tuple, from a size or a sequence of them."""
    return (shape,) if isinstance(shape, (int, np.integer)) else tuple(shape)


def repeated(values: Any, count: Any) -> Any:
    """The first `count` of a vector's elements, over and over."""
    return np.tile(values[:count], -(-count // len(values)))[:count]
