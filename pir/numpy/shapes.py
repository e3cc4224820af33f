"""Reading shapes, changing them, and joining and splitting arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.compose import layout
from pir.compose.sizes import Size, at_least, at_most, require
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Axes, Value
from pir.dialects.types import I64, TensorType
from pir.numpy.operands import as_value, broadcast_shape, flat, listed, of_rank, on_axis, shape_of, size_of
from pir.numpy.table import one_of, rule


@rule("shape")
def _shape(b: Builder, a: Value) -> tuple[Size, ...]:
    return tuple(b.dims(a))


@rule("ndim")
def _ndim(b: Builder, a: Value) -> int:
    return a.rank


@rule("size")
def _size(b: Builder, a: Value, axis: Axes = None) -> Size:
    return math.prod(b.dims(a)[i] for i in b.axes(axis, a.rank))


@rule("reshape", views=True)
def _reshape(b: Builder, a: Value, /, shape: Any) -> Value:
    return b.reshape(a, shape_of(b, shape))


@rule("ndarray.reshape", views=True)
def _reshape_method(b: Builder, a: Value, /, *shape: Any) -> Value:
    return _reshape(b, a, shape[0] if len(shape) == 1 else shape)


@rule("ndarray.flatten")
@rule("ravel", "ndarray.ravel", views=True)
def _ravel(b: Builder, a: Value) -> Value:
    return flat(b, a)


@rule("transpose", views=True)
def _transpose(b: Builder, a: Value, axes: Any = None) -> Value:
    return b.transpose(a, None if axes is None else _axis_list(axes))


@rule("ndarray.transpose", views=True)
def _transpose_method(b: Builder, a: Value, /, *axes: Any) -> Value:
    return _transpose(b, a, axes[0] if len(axes) == 1 else axes or None)


@rule("matrix_transpose", views=True)
def _matrix_transpose(b: Builder, x: Value, /) -> Value:
    return of_rank(b, x, 2).mT


def _axis_list(axes: Any) -> list[int]:
    return list(axes) if isinstance(axes, Sequence | np.ndarray) else [axes]


@rule("swapaxes", "ndarray.swapaxes", views=True)
def _swapaxes(b: Builder, a: Value, axis1: int, axis2: int) -> Value:
    first, second = b.axis(axis1, a.rank), b.axis(axis2, a.rank)
    return b.transpose(a, [{first: second, second: first}.get(i, i) for i in range(a.rank)])


@rule("moveaxis", views=True)
def move_axes(b: Builder, a: Value, source: Any, destination: Any) -> Value:
    sources, targets = ([b.axis(i, a.rank) for i in _axis_list(axes)] for axes in (source, destination))
    if not len(sources) == len(set(sources)) == len(targets) == len(set(targets)):
        raise b.error("the source and the destination must have as many axes, each once")
    order = [i for i in range(a.rank) if i not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return b.transpose(a, order)


@rule("expand_dims", views=True)
def _expand_dims(b: Builder, a: Value, axis: Any) -> Value:
    return b.unsqueeze(a, axis)


@rule("squeeze", "ndarray.squeeze", views=True)
def _squeeze(b: Builder, a: Value, axis: Any = None) -> Value:
    if axis is not None:
        return b.squeeze(a, axis)
    for size in b.dims(a):
        if isinstance(size, Value):
            a = b.check(a, size != 1, "a dynamic size is 1, but a rank cannot depend on the run: give squeeze its axis")
    return b.squeeze(a, [i for i, size in enumerate(a.shape) if size == 1])


def _of_rank_at_least(b: Builder, x: Value, rank: int) -> Value:
    return b.unsqueeze(x, range(rank - x.rank)) if x.rank < rank else x


@rule("atleast_1d", "ascontiguousarray", views=True)
def _atleast_1d(b: Builder, a: Value, /) -> Value:
    return _of_rank_at_least(b, a, 1)


@rule("atleast_2d", views=True)
def _atleast_2d(b: Builder, a: Value, /) -> Value:
    return _of_rank_at_least(b, a, 2)


@rule("broadcast_to", views=True)
def _broadcast_to(b: Builder, array: Value, shape: Any) -> Value:
    return b.broadcast_to(array, shape_of(b, shape))


@rule("broadcast_arrays", views=True)
def _broadcast_arrays(b: Builder, *args: Any) -> tuple[Value, ...]:
    arrays = listed(b, args)
    shape = broadcast_shape(b, *map(b.dims, arrays))
    return tuple(b.broadcast_to(x, shape) for x in arrays)


# Joining and splitting


def _rows(b: Builder, arrays: Value, lowest: int) -> Value:
    """An array that stands for the sequence of its rows, each of which must have this rank at least."""
    arrays = of_rank(b, as_value(b, arrays), lowest + 1)
    return require(b, arrays, b.dims(arrays)[0] > 0, "there must be at least one array to join")


def _is_tensor(arrays: Any) -> bool:
    return isinstance(arrays, Value) and isinstance(arrays.type, TensorType)


@rule("concatenate")
def _concatenate(b: Builder, arrays: Any, /, axis: int | None = 0) -> Value:
    if _is_tensor(arrays):
        if axis is None:
            return flat(b, _rows(b, arrays, 0))
        rows = _rows(b, arrays, 1)
        axis = b.axis(axis, rows.rank - 1)
        count, *sizes = b.dims(rows)
        return move_axes(b, rows, 0, axis).reshape([*sizes[:axis], count * sizes[axis], *sizes[axis + 1 :]])
    parts = listed(b, arrays)
    return b.concat([flat(b, x) for x in parts]) if axis is None else b.concat(parts, axis)


@rule("append")
def _append(b: Builder, arr: Value, values: Value, axis: int | None = None) -> Value:
    return _concatenate(b, [arr, values], axis)


@rule("stack")
def _stack(b: Builder, arrays: Any, axis: int = 0) -> Value:
    if _is_tensor(arrays):
        return move_axes(b, _rows(b, arrays, 0), 0, axis)
    return b.stack(listed(b, arrays), axis)


@rule("vstack")
def _vstack(b: Builder, tup: Any) -> Value:
    if _is_tensor(tup):
        rows = _rows(b, tup, 0)
        return _concatenate(b, b.unsqueeze(rows, range(1, 4 - rows.rank)) if rows.rank < 3 else rows)
    return b.concat([_atleast_2d(b, x) for x in listed(b, tup)])


@rule("hstack")
def _hstack(b: Builder, tup: Any) -> Value:
    if _is_tensor(tup):
        return _rows(b, tup, 0) if tup.rank < 2 else _concatenate(b, tup, int(tup.rank > 2))
    parts = [_atleast_1d(b, x) for x in listed(b, tup)]
    return b.concat(parts, int(parts[0].rank > 1))


@rule("column_stack")
def _column_stack(b: Builder, tup: Any) -> Value:
    if _is_tensor(tup):
        return _atleast_2d(b, _rows(b, tup, 0).T) if tup.rank < 3 else _concatenate(b, tup, 1)
    return b.concat([_atleast_2d(b, x).T if x.rank < 2 else x for x in listed(b, tup)], 1)


def _is_count(sections: Any) -> bool:
    return not isinstance(sections, Sequence) and not getattr(sections, "ndim", 0)


@rule("array_split", views=True)
def _array_split(b: Builder, ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    if _is_count(indices_or_sections):
        count = b.integer(indices_or_sections)
        each, extra = divmod(b.dims(ary)[b.axis(axis, ary.rank)], require(b, count, count > 0, "there are no sections"))
        cuts = [i * each + at_most(b, i, extra) for i in range(1, count)]
    else:
        cuts = shape_of(b, indices_or_sections)
    return [b.slice(ary, {axis: slice(*bounds)}) for bounds in itertools.pairwise([None, *cuts, None])]


@rule("split", views=True)
def _split(b: Builder, ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    if not _is_count(indices_or_sections):
        return _array_split(b, ary, indices_or_sections, axis)
    count, size = b.integer(indices_or_sections), b.dims(ary)[b.axis(axis, ary.rank)]
    ary = require(b, ary, count > 0 and size % count == 0, f"the axis does not split into {count} equal parts")
    return _array_split(b, ary, [size // count * i for i in range(1, count)], axis)


# Repeating and rearranging


@rule("tile")
def _tile(b: Builder, A: Value, reps: Any) -> Value:
    counts = shape_of(b, reps)
    return layout.tile(b, _of_rank_at_least(b, A, len(counts)), [1] * (A.rank - len(counts)) + counts)


@rule("repeat", "ndarray.repeat")
def _repeat(b: Builder, a: Value, repeats: Any, axis: int | None = None) -> Value:
    a, axis = on_axis(b, a, axis)
    sizes, counts = b.dims(a), of_rank(b, as_value(b, repeats), 0, 1)
    if not counts.rank:
        count = size_of(b, counts)
        copies = b.broadcast_to(b.unsqueeze(a, axis + 1), [*sizes[: axis + 1], count, *sizes[axis + 1 :]])
        return copies.reshape([size * count if i == axis else size for i, size in enumerate(sizes)])
    if kind_of(counts.dtype) == "f":
        raise b.error(f"the counts must be integers, not a {counts.type}")
    counts = b.broadcast_to(b.check(counts.astype(I64), counts >= 0, "a count is negative"), [sizes[axis]])
    ending = b.scatter(b.zeros([counts.sum() + 1], I64), [counts.cumsum(0)], 1, 0, "add")
    return b.gather(a, [ending.cumsum(0)[:-1]], axis)


@rule("flip", views=True)
def _flip(b: Builder, m: Value, axis: Axes = None) -> Value:
    return b.slice(m, dict.fromkeys(b.axes(axis, m.rank), slice(None, None, -1)))


@rule("flipud", views=True)
def _flipud(b: Builder, m: Value) -> Value:
    return _flip(b, m, 0)


@rule("fliplr", views=True)
def _fliplr(b: Builder, m: Value) -> Value:
    return _flip(b, m, 1)


@rule("roll")
def roll(b: Builder, a: Value, shift: Any, axis: Any = None) -> Value:
    if axis is None:
        return roll(b, flat(b, a), shift, 0).reshape(b.dims(a))
    shifts, axes = shape_of(b, shift), _axis_list(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise b.error(f"there are {len(shifts)} shifts for {len(axes)} axes")
    sizes = b.dims(a)
    for by, i in zip(shifts, axes, strict=True) if len(shifts) == len(axes) else itertools.product(shifts, axes):
        cut = -by % at_least(b, sizes[b.axis(i, a.rank)], 1)
        a = b.refine(b.concat([b.slice(a, {i: slice(cut, None)}), b.slice(a, {i: slice(cut)})], i), a.shape)
    return a


@rule("lib.stride_tricks.sliding_window_view", views=True)
def _sliding_window_view(b: Builder, x: Value, window_shape: Any, axis: Any = None) -> Value:
    widths, axes = shape_of(b, window_shape), range(x.rank) if axis is None else _axis_list(axis)
    if len(widths) != len(axes):
        raise b.error(f"there are {len(widths)} widths of a window for {len(axes)} axes")
    for width, i in zip(widths, [b.axis(i, x.rank) for i in axes], strict=True):
        size = b.dims(x)[i]
        width = require(b, width, (width >= 0) & (width <= size), "a window is larger than its axis, or negative")
        x = move_axes(b, b.gather(x, [b.arange(size - width + 1)[:, None] + b.arange(width)], i), i + 1, -1)
    return x


@rule("pad")
def _pad(b: Builder, array: Value, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Value:
    one_of(b, "mode", mode, *layout.PAD_MODES)
    nested = isinstance(pad_width, Sequence | np.ndarray) and len(pad_width) and not _is_count(pad_width[0])
    rows = [shape_of(b, row) for row in (pad_width if nested else [pad_width])]
    if len(rows) not in (1, array.rank) or any(len(row) not in (1, 2) for row in rows):
        raise b.error("`pad_width` must be a width, a (before, after) pair, or a pair for each axis")
    widths = [(row[0], row[-1]) for row in (rows * array.rank)[: array.rank]]
    if (fill := as_value(b, constant_values, array.dtype)).rank:
        raise b.error("`constant_values` must be one number on pir's values")
    if mode == "constant":
        return b.pad(array, widths, fill)
    for before, after in widths:
        array = require(b, array, (before >= 0) & (after >= 0), "a width is negative")
    return layout.pad(b, array, widths, mode)
