"""A long list of numbers, or of short tuples of numbers, as the vectors that a run takes in its place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pir.capture import layouts
from pir.capture.layouts import Kind
from pir.capture.objects import NUMBERS
from pir.dialects.types import is_supported

LONG = 32
"""A longer list is data: its length is dynamic, and its items are no inputs of their own."""
WIDEST = 8


class Vectors(NamedTuple):
    layout: Kind
    columns: list[np.ndarray]


def vectors_of(x: Any) -> Vectors | None:
    return of_items(x) if type(x) is list and len(x) > LONG else None


def of_items(items: Sequence[Any]) -> Vectors | None:
    if type(items[0]) is not tuple:
        return _of_numbers(items)
    if set(map(type, items)) != {tuple} or len(set(map(len, items))) > 1 or not 0 < len(items[0]) <= WIDEST:
        return None
    parts = [of_items(column) for column in zip(*items, strict=True)]
    found = [part for part in parts if part is not None]
    if len(found) < len(parts):
        return None
    return Vectors(("tuple", tuple, tuple(n.layout for n in found)), [column for n in found for column in n.columns])


def _kind_of(cls: type) -> Kind | None:
    if cls in NUMBERS:
        return "number", cls
    if issubclass(cls, np.number | np.bool_) and np.dtype(cls).type is cls and is_supported(np.dtype(cls)):
        return "scalar", np.dtype(cls)
    return None


def _of_numbers(items: Sequence[Any]) -> Vectors | None:
    found = {cls: _kind_of(cls) for cls in set(map(type, items))}
    kinds = {cls: kind for cls, kind in found.items() if kind is not None}
    layout = layouts.mixed(kinds.values()) if len(kinds) == len(found) else None
    if layout is None:
        return None
    try:
        if layout[0] != "mixed":
            return Vectors(layout, [np.array(items, layout[1])])
        columns = []
        for dtype in layouts.dtypes_of(layout):
            classes = {cls for cls in kinds if np.dtype(cls) == dtype}
            columns.append(np.array([item if type(item) in classes else 0 for item in items], dtype))
    except OverflowError:
        return None
    tags = {cls: layouts.tag_of(kind) for cls, kind in kinds.items()}
    return Vectors(layout, [*columns, np.array([tags[type(item)] for item in items], np.int64)])


def columns_of(layout: Kind, x: Any) -> tuple[np.ndarray, ...] | None:
    """None unless `x` is a long list with this layout."""
    vectors = vectors_of(x)
    return tuple(vectors.columns) if vectors is not None and vectors.layout == layout else None
