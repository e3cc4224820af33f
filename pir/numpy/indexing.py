"""Picking elements, sorting and searching."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.compose import selection
from pir.compose.indexing import sort
from pir.compose.layout import triangle
from pir.compose.searching import is_among, search_sorted
from pir.compose.sizes import at_least, at_most, positions
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.types import I64
from pir.numpy.elementwise import nonzero
from pir.numpy.operands import flat, of_rank, on_axis, promote, shape_of, size_of
from pir.numpy.reductions import total
from pir.numpy.shapes import move_axes
from pir.numpy.table import one_of, rule

_KINDS = (None, "stable", "quicksort", "mergesort", "heapsort")


@rule("take", "ndarray.take")
def _take(b: Builder, a: Value, indices: Value, axis: int | None = None, *, mode: str = "raise") -> Value:
    one_of(b, "mode", mode, "raise", "wrap", "clip")
    a, axis = on_axis(b, a, axis)
    if kind_of(indices.dtype) == "f":
        raise b.error(f"a {indices.type} cannot be an index")
    size, indices = b.dims(a)[axis], b.signed(indices)
    if mode != "raise":
        indices = indices % at_least(b, size, 1) if mode == "wrap" else b.clip(indices, 0, size - 1)
    return b.gather(a, [indices], axis)


@rule("take_along_axis")
def _take_along_axis(b: Builder, arr: Value, indices: Value, axis: int | None = -1) -> Value:
    arr, axis = on_axis(b, arr, axis)
    of_rank(b, indices, arr.rank, arr.rank)
    return b.gather(arr, [indices if i == axis else positions(b, n, i, arr.rank) for i, n in enumerate(b.dims(arr))])


@rule("flatnonzero")
def _flatnonzero(b: Builder, a: Value) -> Value:
    return nonzero(b, flat(b, a))[0]


@rule("argwhere")
def _argwhere(b: Builder, a: Value) -> Value:
    return b.stack(nonzero(b, a), 1)


@rule("unravel_index")
def _unravel_index(b: Builder, indices: Value, shape: Any) -> tuple[Value, ...]:
    if kind_of(indices.dtype) == "f":
        raise b.error(f"a {indices.type} cannot be an index")
    rest, coordinates = indices.astype(I64), list[Value]()
    for size in reversed(shape_of(b, shape)):
        rest, position = divmod(rest, size)
        coordinates.insert(0, position)
    return tuple(b.check(x, rest == 0, "an index is out of range for the shape") for x in coordinates)


# Diagonals and triangles


@rule("diagonal", "ndarray.diagonal", views=True)
def _diagonal(b: Builder, a: Value, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Value:
    a, offset = move_axes(b, of_rank(b, a, 2), (axis1, axis2), (-2, -1)), size_of(b, offset)
    (rows, columns), down, across = b.dims(a)[-2:], at_least(b, -offset, 0), at_least(b, offset, 0)
    steps = b.arange(at_least(b, at_most(b, rows - down, columns - across), 0))
    return b.gather(a, [steps + down, steps + across], -2)


@rule("diag", views=True)
def _diag(b: Builder, v: Value, k: Any = 0) -> Value:
    if of_rank(b, v, 1, 2).rank == 2:
        return _diagonal(b, v, k)
    k, (size,) = size_of(b, k), b.dims(v)
    steps = b.arange(size)
    return b.scatter(b.zeros([size + abs(k)] * 2, v.dtype), [steps + at_least(b, -k, 0), steps + at_least(b, k, 0)], v)


@rule("trace", "ndarray.trace")
def _trace(b: Builder, a: Value, offset: Any = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Value:
    return total(b, _diagonal(b, a, offset, axis1, axis2), -1, dtype)


def _enter_triangle(name: str, upper: bool) -> None:
    @rule(name)
    def part(b: Builder, m: Value, k: Any = 0) -> Value:
        m = b.broadcast_to(m, b.dims(m) * 2) if of_rank(b, m, 1).rank == 1 else m
        return triangle(b, m, size_of(b, k), upper)


_enter_triangle("triu", True)
_enter_triangle("tril", False)


# Sorting and searching


@rule("argsort", "ndarray.argsort")
def _argsort(b: Builder, a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    one_of(b, "kind", kind, *_KINDS)
    return a.argsort(axis)


@rule("sort")
def _sort(b: Builder, a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    one_of(b, "kind", kind, *_KINDS)
    return sort(b, *on_axis(b, a, axis))


@rule("searchsorted", "ndarray.searchsorted")
def _searchsorted(b: Builder, a: Value, v: Value, side: str = "left") -> Value:
    one_of(b, "side", side, "left", "right")
    table, wanted = promote(b, of_rank(b, a, 1, 1), v)
    return search_sorted(b, table, wanted, side == "right", nan_last=True)


@rule("isin")
def _isin(b: Builder, element: Value, test_elements: Value, *, invert: bool = False) -> Value:
    table = flat(b, test_elements)
    if {table.dtype.kind, element.dtype.kind} == {"i", "u"} and np.uint64 in (table.dtype, element.dtype):
        x = element.astype(I64)
        found = is_among(b, x, table.astype(I64)) & (x >= 0)  # only those numbers have the same bits in both dtypes
    else:
        found = is_among(b, *promote(b, element, table))
    return ~found if invert else found


@rule("unique")
def _unique(
    b: Builder, ar: Value, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    if not (return_index or return_inverse):
        values, counts = selection.distinct(b, ar)
        return (values, counts) if return_counts else values
    values, first, inverse, counts = selection.unique(b, ar)
    extras = (first, return_index), (inverse.reshape(b.dims(ar)), return_inverse), (counts, return_counts)
    return (values, *(x for x, wanted in extras if wanted))
