"""Ops whose result has as many elements as the data decides: unique elements, and non-maximum suppression."""

from __future__ import annotations

import math
from typing import Any

from pir.compose.indexing import sort
from pir.compose.sizes import for_range, move_axis
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.sorting import SuppressOp
from pir.dialects.types import I64


def unique(b: Builder, x: Value, axis: int | None = None, ordered: bool = True) -> list[Value]:
    """The distinct elements, or slices along `axis`; where each first occurs; which one each is; and their counts.

    They are sorted if `ordered`, and otherwise come in the order of first occurrence. All NaNs count as one.
    """
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    count, *rest = b.dims(rows := move_axis(b, x, axis, 0))
    width = math.prod(rest)
    rows = rows.reshape(count, width)
    # Stable sorts from the last column to the first give the order of whole rows.
    (order,) = for_range(b, width, [b.arange(count)], lambda i, order: [order[rows[:, width - 1 - i][order].argsort()]])
    now, before = rows[order], rows[order[b.maximum(b.arange(count) - 1, 0)]]
    opens = ((now != before) & ((now == now) | (before == before))).any(1) | (b.arange(count) == 0)
    (starts,) = b.nonzero(opens)
    first, counts = order[starts], b.concat([starts, b.vector([count])])[1:] - starts
    inverse = b.scatter(b.zeros([count], I64), [order], opens.astype(I64).cumsum(0) - 1)
    if not ordered:
        arrival = first.argsort()
        first, counts, inverse = first[arrival], counts[arrival], arrival.argsort()[inverse]
    return [b.gather(x, [first], axis), first, inverse, counts]


def distinct(b: Builder, x: Value) -> tuple[Value, Value]:
    """The elements and the counts that `unique` gives, which take no sort of positions."""
    x = sort(b, x.reshape(-1), 0)
    now, before, count = x[1:], x[:-1], b.dim(x, 0)
    (starts,) = b.nonzero(b.pad((now != before) & (before == before), [(b.minimum(count, 1), 0)], True))
    return x[starts], b.concat([starts, b.vector([count])])[1:] - starts


def suppress(b: Builder, low: Value, high: Value, overlap: Any, limit: Any) -> Value:
    """Greedy non-maximum suppression of boxes that come best first. Gives the positions of at most `limit` of them.

    `low` and `high` are their [count, 2] corners. A box goes if its IoU with one that is kept exceeds `overlap`.
    """
    low, high = low.floating(), high.floating()
    return b.nonzero(b.emit(SuppressOp, low, high, b.value(overlap, low.dtype).astype(low.dtype), b.size_value(limit)))[
        0
    ]
