"""Picking elements along one axis."""

from __future__ import annotations

from pir.base.dtypes import is_complex, kind_of
from pir.compose.sizes import Size, is_number, positions, require
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.sorting import ArgSortPartOp, SortOp, SortPartOp
from pir.dialects.types import I64


def _grid(b: Builder, x: Value, indices: Value, axis: int) -> list[Value]:
    if indices.rank != x.rank:
        raise b.error(f"the indices, a {indices.type}, must have the rank of the {x.type} that they index")
    axis = b.axis(axis, x.rank)
    return [indices if i == axis else positions(b, size, i, x.rank) for i, size in enumerate(b.dims(indices))]


def take_along(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    """A tensor of the shape of `indices`, which give the position on `axis`."""
    return b.gather(x, _grid(b, x, indices, axis))


def put_along(b: Builder, x: Value, indices: Value, updates: Value, axis: int, mode: str = "set") -> Value:
    """`x` with the elements that `take_along` would pick updated. `mode` is as in `Builder.scatter`."""
    return b.scatter(x, _grid(b, x, indices, axis), updates, 0, mode)


def sort(b: Builder, x: Value, axis: int) -> Value:
    axis = b.axis(axis, x.rank)
    return take_along(b, x, x.argsort(axis), axis) if is_complex(x.dtype) else b.emit(SortOp, x, axis=axis)


def sorted_part(b: Builder, x: Value, axis: int, start: Size, count: Size) -> Value:
    """`count` of the sorted elements, from `start` on."""
    if is_complex(x.dtype):
        return b.slice(sort(b, x, axis), {axis: slice(start, start + count)})
    return b.emit(SortPartOp, x, b.size_value(start), b.size_value(count), axis=b.axis(axis, x.rank))


def top_k(b: Builder, x: Value, k: Size, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """The `k` largest or smallest elements along `axis`, in order, and their positions. The earlier of equals wins."""
    axis = b.axis(axis, x.rank)
    x = require(b, x, (k >= 0) & (k <= b.dims(x)[axis]), "k is negative, or larger than the axis")
    if is_number(k, 1) and (largest or kind_of(x.dtype) != "f"):  # argmin would pick a NaN, which sorts last
        order = b.unsqueeze(x.argmax(axis) if largest else x.argmin(axis), axis)
    else:
        order = b.emit(ArgSortPartOp, x, b.size_value(0), b.size_value(k), axis=axis, descending=largest)
    return take_along(b, x, order, axis), order


def reverse_sequences(b: Builder, x: Value, lengths: Value, time_axis: int = 0) -> Value:
    """Reverses the first `lengths[i]` steps of each sequence. The first two axes are time and batch, in either order."""
    time, batch = (positions(b, b.dim(x, axis), axis, 2) for axis in (time_axis, 1 - time_axis))
    lengths = b.unsqueeze(lengths.astype(I64), time_axis)
    source = b.where(time < lengths, lengths - 1 - time, time)
    return b.gather(x, [batch, source] if time_axis else [source, batch])
