"""How a result is made of a program's outputs, as plain records."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pir.capture import layouts
from pir.capture.layouts import Kind
from pir.capture.leaves import is_scalar
from pir.capture.objects import retuple
from pir.executor.shortcuts import Form


@dataclass(frozen=True, slots=True)
class Output:
    number: int
    form: Form = Form.ARRAY


@dataclass(frozen=True, slots=True, eq=False)
class Constant:
    item: Any


@dataclass(frozen=True, slots=True)
class Parts:
    """A list, a tuple or a named tuple."""

    cls: type
    parts: tuple[Result, ...]


@dataclass(frozen=True, slots=True)
class Entries:
    """A dict."""

    keys: tuple[Any, ...]
    parts: tuple[Result, ...]


@dataclass(frozen=True, slots=True)
class Choice:
    """The part whose flag, which is an output, holds."""

    flags: tuple[int, ...]
    parts: tuple[Result, ...]


@dataclass(frozen=True, slots=True)
class Rows:
    """A list whose length only the run knows. Each column is an output: a vector of numbers, or a list of arrays."""

    layout: Kind
    columns: tuple[int, ...]
    parts: tuple[Result, ...] = ()
    """For each list in an element: the starts, the sizes and the elements of its pool."""


@dataclass(frozen=True, slots=True)
class Collection:
    """What `make` gives for its parts: a deque, a set, or a dict of any class."""

    make: Callable[..., Any]
    parts: tuple[Result, ...]


Result = Output | Constant | Parts | Entries | Choice | Rows | Collection


def built(result: Result, outputs: Sequence[Any]) -> Any:
    if type(result) is Output:
        return converted(outputs[result.number], result.form)
    if type(result) is Parts:
        return retuple(result.cls, [built(part, outputs) for part in result.parts])
    if type(result) is Entries:
        return {key: built(part, outputs) for key, part in zip(result.keys, result.parts, strict=True)}
    if type(result) is Choice:
        taken = [bool(_on_host(outputs[flag])) for flag in result.flags].index(True)
        return built(result.parts[taken], outputs)
    if type(result) is Rows:
        pools = (built(part, outputs) for part in result.parts)
        return _rows(result.layout, (outputs[column] for column in result.columns), pools)
    if type(result) is Collection:
        return result.make(*[built(part, outputs) for part in result.parts])
    assert type(result) is Constant
    return result.item


def converted(x: Any, form: Form) -> Any:
    """An output in its form. Generated code may have seen to that."""
    if form is Form.ARRAY or (type(x) is not np.ndarray and is_scalar(x)):
        return x
    return _on_host(x).item() if form is Form.NUMBER else _on_host(x)[()]


def item_maker(result: Result, on_host: bool) -> Callable[[Any], Any] | None:
    """What makes a generator's item of the program's, which is one array or a tuple. None if it is that already."""
    if type(result) is not Output:
        is_plain = type(result) is Parts and result == Parts(tuple, tuple(map(Output, range(len(result.parts)))))
        return None if is_plain else functools.partial(built, result)
    if result.form is Form.ARRAY:
        return None
    if not on_host:
        return functools.partial(converted, form=result.form)
    return np.ndarray.item if result.form is Form.NUMBER else operator.itemgetter(())


def _on_host(x: Any) -> Any:
    """A run on a GPU gives CuPy's arrays."""
    return x if type(x) is np.ndarray else x.get()


def _rows(layout: Kind, columns: Iterator[Any], pools: Iterator[Any]) -> list[Any]:
    if layout[0] == "tuple":
        rows = zip(*[_rows(part, columns, pools) for part in layout[2]], strict=True)
        return list(rows) if layout[1] is tuple else [layouts.framed(layout, list(row)) for row in rows]
    if layout[0] == "optional":
        items = _rows(layout[1], columns, pools)
        return [item if is_there else None for item, is_there in zip(items, _on_host(next(columns)), strict=True)]
    if layout[0] == "array":
        return list(next(columns))
    if layout[0] == "mixed":
        return _mixed(layout, {label: _on_host(next(columns)) for label in layouts.labels_of(layout)})
    vector = _on_host(next(columns))
    if layout == layouts.ROWS:
        (starts, sizes, data), numbers = next(pools), vector.tolist()
        lists = {row: data[starts[row] : starts[row] + sizes[row]] for row in numbers}
        return [lists[row] for row in numbers]
    return vector.tolist() if layout[0] == "number" else list(vector)


def _mixed(layout: Kind, vectors: dict[str, Any]) -> list[Any]:
    items = np.empty(len(vectors[layouts.TAGS]), object)
    for kind in layout[1]:
        where = vectors[layouts.TAGS] == layouts.tag_of(kind)
        if kind[0] == "constant":
            items[where] = layouts.constant_of(kind)
        else:
            own = vectors[str(np.dtype(kind[1]))][where]
            items[where] = own if kind[0] == "number" else np.fromiter(own, object, len(own))
    return items.tolist()


def parts_of(result: Result) -> Iterator[Result]:
    """It, and all that is in it."""
    yield result
    for part in getattr(result, "parts", ()):
        yield from parts_of(part)


def constants_in(result: Result) -> Iterator[Any]:
    return (part.item for part in parts_of(result) if isinstance(part, Constant))
