"""Finding values in sorted rows."""

from __future__ import annotations

from pir.compose.indexing import sort
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.searching import SearchOp, by_halving
from pir.dialects.types import BOOL, I64


def search_sorted(b: Builder, table: Value, x: Value, right: bool = False, nan_last: bool = False) -> Value:
    """How many entries on the last axis of `table` are below each element of `x`, or with `right` not above it.

    With `nan_last`, NaN is the largest number.
    """
    if table.rank == 1 and table.dtype.kind != "c":
        return b.emit(SearchOp, *b.promote(table, x), right=bool(right), nan_last=nan_last)
    return by_halving(b, table, x, right, nan_last)


def is_among(b: Builder, x: Value, members: Value) -> Value:
    """Whether each element of `x` is in a vector of its dtype. Integers that lie close together are marked in a table."""

    def by_search() -> list[Value]:
        table = sort(b, members, 0)
        place = search_sorted(b, table, x, nan_last=True)
        return [(place < b.dim(table, 0)) & (b.pad(table, [(0, 1)])[place] == x)]

    if x.dtype.kind not in "iu":
        return by_search()[0]
    x, members = x.astype(I64), members.astype(I64)
    low, high = members.min(), members.max()
    reach = high - low

    def by_table() -> list[Value]:
        marks = b.scatter(b.zeros([reach + 2], BOOL), [members - low], True)
        return [marks[b.where((x >= low) & (x <= high), x - low, -1)]]

    is_close = (low <= high) & (reach >= 0) & (reach <= 8 * (b.count(x) + b.count(members)))
    return b.branch(is_close, by_table, by_search)[0]
