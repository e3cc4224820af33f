"""How the elements of a list lie in columns, where only the run knows its length.

A layout is the kind of an element, with the kinds of all that is in it:

    ("number", cls), ("scalar", dtype), ("array", dtype, rank)   one column
    ("tuple", frame, parts)    the columns of its parts; the frame is its class, a dict's keys, or a Blueprint
    ("mixed", kinds)           numbers, scalars, None or strings: a column for each dtype, and then one of tags
    ("optional", layout)       None or a tuple of numbers: the tuple's columns, and then one of flags
    ("rows",)                  a list: one column, with the number of a row in a pool
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from pir.capture.instances import Blueprint
from pir.capture.objects import Refusal, retuple
from pir.dialects.types import I64

Kind = tuple[Any, ...]
T = TypeVar("T")
MOST_OPTIONS = 6
ROWS: Kind = ("rows",)
TAGS = "tags"
_FLAG: Kind = ("number", bool)


def is_option(kind: Kind) -> bool:
    """Whether a mixed layout can hold this kind."""
    if kind[0] == "constant":
        return isinstance(kind[1], tuple) and kind[1][0] in (str, type(None))
    return kind[0] in ("number", "scalar")


def constant_of(kind: Kind) -> Any:
    return kind[1][1]


def options_of(layout: Kind) -> tuple[Kind, ...]:
    return layout[1] if layout[0] == "mixed" else (layout,)


def mixed(kinds: Iterable[Kind]) -> Kind | None:
    """The layout for elements of any of these kinds."""
    options = sorted({tag_of(kind): kind for kind in kinds}.items())
    if len(options) > MOST_OPTIONS or not all(is_option(kind) for _, kind in options):
        return None
    first = options[0][1]
    return first if len(options) == 1 and first[0] != "constant" else ("mixed", tuple(kind for _, kind in options))


def tag_of(kind: Kind) -> int:
    """It is the same in every layout, so a list that takes a new kind keeps its tags."""
    return zlib.crc32(repr(kind).encode())


def merged(a: Kind, b: Kind) -> Kind | None:
    """The layout that holds the elements of both."""
    if a == b:
        return a
    if a[0] == b[0] == "tuple" and a[1] == b[1] and len(a[2]) == len(b[2]):
        parts = tuple(map(merged, a[2], b[2]))
        return None if None in parts else ("tuple", a[1], parts)
    rest = [x[1] if x[0] == "optional" else x for x in (a, b) if not _is_none(x)]
    if rest and all(_is_numbers(x) and x[0] == "tuple" for x in rest) and {a[0], b[0]} != {"tuple"}:
        inner = merged(rest[0], rest[-1])
        return inner and ("optional", inner)
    return mixed((*options_of(a), *options_of(b)))


def _is_none(layout: Kind) -> bool:
    return layout[0] == "mixed" and [kind[0] == "constant" and constant_of(kind) for kind in layout[1]] == [None]


def is_tuples(layout: Kind) -> bool:
    """Whether the elements are tuples or named tuples."""
    return layout[0] == "tuple" and isinstance(layout[1], type) and issubclass(layout[1], tuple)


def _is_numbers(layout: Kind) -> bool:
    return all(map(_is_numbers, layout[2])) if is_tuples(layout) else layout[0] in ("number", "scalar", "mixed")


def leaves(layout: Kind) -> list[Kind]:
    if layout[0] == "optional":
        return [*leaves(layout[1]), _FLAG]
    return [leaf for part in layout[2] for leaf in leaves(part)] if layout[0] == "tuple" else [layout]


def dtypes_of(leaf: Kind) -> list[np.dtype[Any]]:
    if leaf == ROWS:
        return [I64]
    return sorted({np.dtype(kind[1]) for kind in options_of(leaf) if kind[0] != "constant"}, key=str)


def labels_of(leaf: Kind) -> list[str]:
    """The name of each column's dtype, or TAGS."""
    labels = list(map(str, dtypes_of(leaf)))
    return [*labels, TAGS] if leaf[0] == "mixed" else labels


def blanks(layout: Kind) -> list[np.generic]:
    """What each column has for an element that does not use it."""
    return [np.dtype(I64 if label == TAGS else label).type(0) for leaf in leaves(layout) for label in labels_of(leaf)]


def widened(columns: Iterable[T], old: Kind, new: Kind, filled: Callable[[Any], T]) -> tuple[T, ...]:
    """The columns for a wider layout. `filled` makes a column that has one scalar for every element."""
    rest = iter(columns)
    if old == new:
        return tuple(next(rest) for _ in hold_numbers(old))
    if new[0] == "tuple":
        return tuple(column for pair in zip(old[2], new[2], strict=True) for column in widened(rest, *pair, filled))
    if new[0] == "optional" and _is_none(old):
        next(rest)
        return tuple(map(filled, blanks(new)))
    if new[0] == "optional":
        inner = widened(rest, old[1] if old[0] == "optional" else old, new[1], filled)
        return *inner, next(rest) if old[0] == "optional" else filled(np.True_)
    own = {label: next(rest) for label in labels_of(old)}
    others = dict(zip(labels_of(new), blanks(new), strict=True)) | {TAGS: np.int64(tag_of(old))}
    return tuple(own[label] if label in own else filled(others[label]) for label in labels_of(new))


def hold_numbers(layout: Kind) -> list[bool]:
    """For each column."""
    return [leaf[0] != "array" for leaf in leaves(layout) for _ in labels_of(leaf)]


def is_uniform(layout: Kind) -> bool:
    """Whether each number or array of an element lies in one column."""
    if layout[0] in ("tuple", "optional", "rows"):
        return layout[0] == "tuple" and all(map(is_uniform, layout[2]))
    return len(dtypes_of(layout)) == 1 and all(kind[0] != "constant" for kind in options_of(layout))


def framed(layout: Kind, parts: list[Any]) -> Any:
    """The plain container of a layout."""
    if isinstance(layout[1], Blueprint):
        return layout[1](*parts)
    return dict(zip(layout[1], parts, strict=True)) if isinstance(layout[1], tuple) else retuple(layout[1], parts)


def plain_row(layout: Kind, columns: Iterator[Any]) -> Any:
    """An element in plain containers, of one entry from each column."""
    if layout[0] == "tuple":
        return framed(layout, [plain_row(part, columns) for part in layout[2]])
    if not is_uniform(layout):
        raise Refusal("this needs a list whose elements all have one dtype and one length")
    return [next(columns) for _ in labels_of(layout)][0]
