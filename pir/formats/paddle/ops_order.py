"""Sorting, searching, medians and distinct elements."""

from __future__ import annotations

import math

from pir.compose import indexing, selection
from pir.compose.searching import search_sorted
from pir.compose.sizes import at_least, move_axis
from pir.dialects.building.value import Value
from pir.dialects.elementwise import DivOp
from pir.dialects.types import I32, I64, DType
from pir.formats.paddle.ops_reduce import reduced_axes
from pir.formats.paddle.rules import Ints, Node, Numbers, Size, one_of, rule


@rule("argsort")
def argsort(n: Node, x: Value, *, axis: int = -1, descending: bool = False) -> tuple[Value, Value]:
    if not x.rank:
        return x, n.b.constant(0)
    order = x.argsort(axis, descending)
    return indexing.take_along(n.b, x, order, axis), order


@rule("topk")
def topk(n: Node, x: Value, k: Size, *, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    return indexing.top_k(n.b, x, k, axis, largest) if x.rank else (x, n.b.constant(0))


@rule("kthvalue")
def kthvalue(n: Node, x: Value, *, k: int = 1, axis: int = -1, keepdim: bool = False) -> tuple[Value, ...]:
    parts = (n.b.index(part, -1, axis) for part in indexing.top_k(n.b, x, k, axis, largest=False))
    return tuple(n.b.unsqueeze(part, axis) if keepdim else part for part in parts)


@rule("median", "nanmedian", wide=True)
def median(n: Node, x: Value, axis: Numbers, *, keepdim: bool = True, mode: str = "avg") -> tuple[Value, Value]:
    """Of two middle elements, "min" gives the lower with its position, and "avg" their mean with both positions."""
    b, axes, averages = n.b, reduced_axes(n, x, axis), one_of({"avg": True, "min": False}, mode, "mode")
    others, count = [i for i in range(x.rank) if i not in axes], b.count(x, axes)
    rows = b.transpose(x, [*others, *axes]).reshape([*(b.dims(x)[i] for i in others), count])
    if not rows.shape[-1]:  # the median of nothing is NaN
        rows = b.pad(rows, [(0, 0)] * len(others) + [(0, at_least(b, 1 - count, 0))], n.like(math.nan, x.dtype))
    numbers = (rows == rows).sum(-1, keepdims=True)
    ranks = b.maximum(numbers - 1 + b.arange(1 + averages), 0) // 2
    if n.name == "median":  # NaNs sort last, and the first of them is the result
        ranks = b.where(numbers < count, numbers, ranks)
    places = indexing.take_along(b, rows.argsort(-1), ranks, -1)
    middle = indexing.take_along(b, rows, places, -1)
    low, high = middle[..., 0], middle[..., -1]
    value = b.where(ranks[..., 0] == ranks[..., -1], low, b.promoting(DivOp, low + high, 2)) if averages else low
    if n.name == "nanmedian":
        places = b.where((numbers == 0) & (count > 0), -1, places)
    kept = axes if keepdim else ()
    return b.unsqueeze(value, kept), b.unsqueeze(places if averages else places[..., 0], kept)


@rule("unique")
def unique(n: Node, x: Value, *, axis: Ints = (), dtype: DType = I64) -> tuple[Value, ...]:
    values, *rest = selection.unique(n.b, x, n.b.axis(axis[0], x.rank) if axis else None)
    return values, *(part.astype(dtype) for part in rest)


@rule("unique_consecutive")
def unique_consecutive(n: Node, x: Value, *, axis: Ints = (), dtype: DType = I64) -> tuple[Value, Value, Value]:
    """The first of each run of equal elements, or slices along `axis`; each element's run; and the runs' lengths."""
    b = n.b
    x, along = (x, axis[0]) if axis and x.rank else (x.reshape(-1), 0)
    rows, count = move_axis(b, x, along, 0), b.dim(x, along)
    each = b.arange(count)
    opens = (rows != rows[b.maximum(each - 1, 0)]).any(range(1, x.rank)) | (each == 0)
    (starts,) = b.nonzero(opens)
    lengths = b.concat([starts, b.vector([count])])[1:] - starts
    return b.gather(x, [starts], along), (opens.cumsum(0) - 1).astype(dtype), lengths.astype(dtype)


@rule("searchsorted")
def searchsorted(n: Node, table: Value, x: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    return search_sorted(n.b, table, x, right).astype(I32 if out_int32 else I64)
