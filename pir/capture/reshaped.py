"""Subscripts of a view that reshapes or adds axes, restated for what lies under it.

An element is then read or written where it lies. Through the view, all of it would be copied out and put back.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pir.building.builder import Builder
from pir.capture.given import Given
from pir.capture.objects import Array, View
from pir.capture.views import Shape, is_integer, leaves_no_gaps, like
from pir.dialects.building.value import Value
from pir.dialects.shape import TransposeOp

Subscript = tuple[Any, ...]
SizesOf = Callable[[Array], tuple[Any, ...]]


def for_reading(b: Builder, sizes_of: SizesOf, x: Array, key: Subscript) -> tuple[Array, Subscript] | None:
    """For an element. A reshape of what has no gaps costs nothing, and stays."""
    if isinstance(x, View) and isinstance(x.key, Shape) and _has_gaps(x.base):
        return _under_reshape(b, sizes_of, x, key)
    return None


def for_writing(b: Builder, sizes_of: SizesOf, x: Array, key: Subscript) -> tuple[Array, Subscript] | None:
    if not (isinstance(x, View) and all(is_integer(entry) or isinstance(entry, slice) for entry in key)):
        return None
    if len(key) > x.ndim:
        return None
    if _adds_axes(x):
        return _under_new_axes(b, x, key)
    if isinstance(x.key, Shape):
        is_part = isinstance(x.base, View) or _has_gaps(x.base)
        return _under_reshape(b, sizes_of, x, key) if is_part else None
    if isinstance(x.key, tuple) and all(map(is_integer, x.key)):  # as in `x[i][j]`
        return for_writing(b, sizes_of, x.base, (*x.key, *key))
    return None


def _has_gaps(x: Array) -> bool:
    while isinstance(x, View):
        if not (isinstance(x.key, Shape) or leaves_no_gaps(x.key)):
            return True
        x = x.base
    if isinstance(x.content, Value) and isinstance(x.content.op, TransposeOp):
        return True
    return isinstance(x, Given) and bool(x.written_at) and not x.layout.row_major


def _adds_axes(x: View) -> bool:
    return isinstance(x.key, tuple) and any(entry is None for entry in x.key)


def _position(b: Builder, index: Any, size: Any) -> Value:
    """The index, checked and counted from the start."""
    index = b.value(b.size_value(index))
    inside = (index >= -size) & (index < size)
    return b.check(b.where(index < 0, index + size, index), inside, "an index is out of range for an array")


def _under_reshape(b: Builder, sizes_of: SizesOf, x: View, key: Subscript) -> tuple[Array, Subscript] | None:
    """An element is one of the base. In a vector, the leading positions of any key pick a stretch."""
    sizes, base = x.key.sizes, x.base
    count = next((axis for axis, entry in enumerate(key) if not is_integer(entry)), len(key))
    if not count or not base.ndim or (count < x.ndim and base.ndim > 1):
        return None
    own = sizes_of(base)
    fits = b.value(math.prod(sizes)) == math.prod(own)  # the reshape itself does not run
    flat = b.check(_position(b, key[0], sizes[0]), fits, "ValueError: cannot reshape to another number of elements")
    for index, size in zip(key[1:count], sizes[1:count], strict=True):
        flat = flat * size + _position(b, index, size)
    if count < x.ndim:
        width = math.prod(sizes[count:])
        part = View(base, (slice(flat * width, (flat + 1) * width),), base)
        if x.ndim - count > 1:
            part = View(part, Shape(sizes[count:]), like(x.dtype, x.ndim - count))
        return part, key[count:] or (slice(None),)
    positions: list[Value] = []
    for size in reversed(own[1:]):
        size = b.maximum(size, 1)  # an empty array has failed the check
        positions.insert(0, flat % size)
        flat = flat // size
    return base, (flat, *positions)


def _under_new_axes(b: Builder, x: View, key: Subscript) -> tuple[Array, Subscript] | None:
    """The same, for the view without its new axes. The key must have a position for each of those."""
    spare = x.base.ndim - sum(entry is not None and entry is not ... for entry in x.key)
    is_new: list[bool] = []
    for entry in x.key:
        if entry is ...:
            is_new += [False] * spare
        elif not is_integer(entry):
            is_new.append(entry is None)
    added = [axis for axis, new in enumerate(is_new) if new]
    rest = [entry for axis, entry in enumerate(key) if axis not in added]
    first = next((axis for axis, entry in enumerate(rest) if is_integer(entry)), None)
    if first is None or not all(axis < len(key) and is_integer(key[axis]) for axis in added):
        return None
    for axis in added:  # adding the position, which is 0, keeps its check
        rest[first] = b.value(b.size_value(rest[first])) + _position(b, key[axis], 1)
    plain = tuple(entry for entry in x.key if entry is not None)
    return View(x.base, plain, like(x.dtype, x.ndim - len(added))), tuple(rest)
