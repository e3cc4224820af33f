"""The order of a stable sort. Keys that are numbers, or tuples of numbers, are sorted as vectors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.capture import arrays, columns, keys, layouts, lists, members, operators
from pir.capture.objects import Array, Elements, Items, List, is_tuple
from pir.dialects.building.value import Value
from pir.dialects.sorting import ArgSortOp

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer


def order_of(t: Tracer, own: List, reverse: Any) -> Any:
    """The positions, or None if the keys have to be compared one by one."""
    content = t.read(own)
    if isinstance(content, Elements) and (len(content) < 2 or arrays.is_known(t, (own, reverse))):
        members.refuse_overrides(t, own, members.COMPARISONS)
        known, backwards = arrays.known(t, (own, reverse)) if len(content) > 1 else (range(len(content)), False)
        return tuple(sorted(range(len(content)), key=known.__getitem__, reverse=backwards))
    if isinstance(content, Elements) and not lists.fits_columns(t, content):
        return None
    items = content if isinstance(content, Items) else columns.copied(t, content)
    if items is None:
        return ()
    if not _is_numbers(t, items.layout):
        return None
    vectors = _vectors(t, items)
    for vector in vectors:
        if kind_of(vector.dtype) == "f":
            t.require((vector == vector).all() | (t.b.dim(vector, 0) < 2), _NAN)
    order = t.branch(operators.truth(t, reverse), lambda: _sorted(t, vectors, True), lambda: _sorted(t, vectors, False))
    if isinstance(content, Elements) and len(content) <= lists.SHORT:  # so that its length stays known
        return tuple(lists.number(t.value(order)[i]) for i in range(len(content)))
    return order


_NAN = "the order in which Python's sort leaves a NaN is an accident, which a program cannot repeat; use np.sort"


def _is_numbers(t: Tracer, layout: layouts.Kind) -> bool:
    if layout[0] == "tuple":
        is_plain = layouts.is_tuples(layout) and t.outside.member(layout[1], "__lt__") is tuple.__lt__
        return is_plain and all(_is_numbers(t, part) for part in layout[2])
    if not all(
        kind[0] in ("number", "scalar") and kind_of(np.dtype(kind[1])) != "c" for kind in layouts.options_of(layout)
    ):
        return False
    return keys.common_dtype(set(layouts.dtypes_of(layout))) is not None


def _vectors(t: Tracer, items: Items) -> list[Value]:
    """One for each number in a key."""

    def numbers(x: Any) -> list[Any]:
        return [n for part in x for n in numbers(part)] if is_tuple(x) else [x]

    key = columns.element(items, [t.b.array_stack(column) for column in items.columns])
    dtypes = [keys.common_dtype(set(layouts.dtypes_of(leaf))) for leaf in layouts.leaves(items.layout)]
    return [keys.in_dtype(t, x, np.dtype(dtype)) for x, dtype in zip(numbers(key), dtypes, strict=True)]


def _sorted(t: Tracer, vectors: list[Value], descending: bool) -> Array:
    """From the last number of the keys to the first. Each sort keeps the order of the one before among its equals."""
    order = None
    for vector in reversed(vectors):
        step = t.b.emit(ArgSortOp, vector if order is None else vector[order], axis=0, descending=descending)
        order = step if order is None else order[step]
    return Array(order)
