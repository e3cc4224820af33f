"""The steps on a list that all else is made of, for each thing that it may hold: `Elements`, `Items` or a `Row`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pir.capture import columns, forms, layouts, origins, sized
from pir.capture.library import rows
from pir.capture.objects import Cell, Column, Either, Elements, Items, List, Row, Scalar
from pir.dialects.array import ArrayInsertOp
from pir.dialects.building.value import Value

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer

Position = int | Value
SHORT = 8
"""A list of up to so many elements keeps its known length where that costs little."""
_MOST_REPEATED = 1024
_OUT_OF_RANGE = "IndexError: the index is out of range"


def number(x: Position) -> Any:
    return Scalar(x, True) if isinstance(x, Value) else x


def length(t: Tracer, content: Any) -> Position:
    if isinstance(content, Items):
        return t.b.length(content.columns[0])
    if not isinstance(content, Row):
        return len(content)
    stored = t.read(content.pool)
    return stored.parts[1].columns[0][content.number] if stored.places is None else len(stored.places)


def position(t: Tracer, at: Position, size: Position, message: str = _OUT_OF_RANGE) -> Position:
    """Counted from the start."""
    t.require(not isinstance(size, int) or size > 0, message)
    at = t.b.where(at < 0, at + size, at) if isinstance(at, Value) else at + size if at < 0 else at
    t.require((at >= 0) & (at < size), message)
    return at


def items_of(t: Tracer, x: List) -> Items | None:
    """The elements in columns, which is how `x` keeps them from now on. None if it can have none."""
    content = t.read(x)
    if isinstance(content, Items):
        return content
    items = columns.copied(t, content)
    if items is not None and isinstance(content, Elements) and not columns.is_sealed(t, x):
        t.set(x, items)
    return items


def fits_columns(t: Tracer, elements: Sequence[Any]) -> bool:
    return sized.growing([forms.Describer(t, -1, ())(Elements(elements))], "").name == "items"


def is_better_in_columns(t: Tracer, elements: Elements) -> bool:
    """For a position that only the run knows. The other way is a branch for each element, whose result is a copy."""
    form = sized.growing([forms.Describer(t, -1, ())(elements)], "")
    if form.name != "items" or not all(layouts.hold_numbers(form.kind[1])):
        return False
    return len(elements) > SHORT or layouts.ROWS in layouts.leaves(form.kind[1])


def repeat(t: Tracer, x: List, times: Position) -> None:
    """`x *= times`."""
    content = t.read(x)
    if isinstance(content, Elements) and (not content or isinstance(times, int)):
        count = 0 if isinstance(times, Value) else times
        if len(content) * count <= _MOST_REPEATED or not fits_columns(t, content):
            t.spend(len(content) * max(count, 0) // 64)
            return t.write(x, Elements(content * count))
    size = length(t, content)
    t.require(t.b.value(times) < 2**48 // t.b.maximum(size, 1), "MemoryError: this list is too long")
    keep(t, x, t.b.maximum(times, 0) * size, lambda i: 0 if isinstance(size, int) and size == 1 else i % size)
    if isinstance(x.content, Items):
        origins.note_repetition(t, x.content)


def in_columns(t: Tracer, x: List) -> None:
    if isinstance(content := t.read(x), Elements) and fits_columns(t, content):
        items_of(t, x)


def rolled(t: Tracer, x: Any) -> Any:
    content = t.read(x) if isinstance(x, List) else x
    if isinstance(content, tuple) and len(content) > 2 and fits_columns(t, content):
        return List(columns.copied(t, Elements(content)))
    return x


def load(t: Tracer, x: List, at: Position) -> Any:
    content = t.read(x)
    if isinstance(content, Row):
        stored = t.read(content.pool)
        item = load(t, Column(stored.parts[-1]), _in_data(t, content, at))
        if isinstance(item, Either) and isinstance(at, int) and stored.places and stored.places[at]:
            return item.where(lambda option: forms.kind_of(option) == stored.places[at])
        return item
    if isinstance(content, Elements) and isinstance(at, int):
        return content[at]
    if (items := items_of(t, x)) is None:
        raise IndexError("the index is out of range")
    element = columns.element(items, [column[at] for column in items.columns])
    origins.note(t, x, at, element)
    return element


def _in_data(t: Tracer, row: Row, at: Position) -> Value:
    return t.read(row.pool).parts[0].columns[0][row.number] + position(t, at, length(t, row))


def _write(t: Tracer, x: List, content: Any) -> None:
    old = x.content
    if isinstance(old, Items) and columns.may_be_row(old):
        t.write(old.memory, None)
    t.write(x, content)


def _put(t: Tracer, x: List, item: Any, edit: Callable[[Value, Value], Value]) -> None:
    """Puts an element into the columns, which widen to hold it."""

    def put(item: Any) -> None:
        items = items_of(t, x)
        layout = columns.layout_for(t, items, [item])
        if items is None:
            items = Items(layout, (), Cell(None), columns.new_pools(t, layout))
        else:
            items = columns.widened(t, items, layout)
        _write(t, x, x.content)  # a list that cannot be written must not take the element
        entries = columns.entries_for(t, items, item)
        old = items.columns or [t.b.array(entry.dtype, entry.shape) for entry in entries]
        t.set(x, replace(items, columns=tuple(map(edit, old, entries))))

    if isinstance(item, Either) and not fits_columns(t, [item]):
        return t.each(put, item)
    put(item)


def store(t: Tracer, x: List, at: Position, item: Any) -> None:
    content = t.read(x)
    if isinstance(content, Row):
        place, places = _in_data(t, content, at), t.read(content.pool).places
        with columns.opened(t, content.pool, t.write) as lists:
            store(t, lists[-1], place, item)
        return columns.set_places(t, content.pool, places and (None,) * len(places))
    if isinstance(content, Elements) and isinstance(at, int):
        elements = list(content)
        elements[at] = item
        return t.write(x, Elements(elements))
    if (items := items_of(t, x)) is None:
        raise IndexError("the index is out of range")
    if not isinstance(x, Column):
        size = t.b.length(items.columns[0])
        t.require((at < size) & (at >= -size), _OUT_OF_RANGE)
    old = [column[at] for column in items.columns] if items.pools else None  # first, so that the write is in place
    _put(t, x, item, lambda column, entry: t.b.update(column, at, entry))
    if old is not None:
        columns.let_go(t, items, old)


def append(t: Tracer, x: List, item: Any, /) -> None:
    content = t.read(x)
    if isinstance(content, Row):
        _resize(t, content, rows.append, item)
    elif isinstance(content, Elements) and not isinstance(x, Column) and not _takes_rows(t, x, item):
        t.write(x, Elements((*content, item)))
    else:
        with origins.appending(t, x, item):
            _put(t, x, item, t.b.append)


def _takes_rows(t: Tracer, x: List, item: Any) -> bool:
    """A list that a loop adds lists to has a pool from the first round on, so that they move there and are not copied."""
    return isinstance(item, List) and x.born < t.loop_began and is_better_in_columns(t, Elements((*x.content, item)))


def _resize(t: Tracer, row: Row, function: Any, *args: Any) -> Any:
    with columns.opened(t, row.pool, t.write) as lists:
        result = t.call(function, lists, Scalar(row.number, True), *args)
    columns.set_places(t, row.pool, None)
    return result


def insert(t: Tracer, x: List, at: Position, item: Any) -> None:
    content = t.read(x)
    if isinstance(content, Elements) and (isinstance(at, int) or not content):
        at = at if isinstance(at, int) else 0
        return t.write(x, Elements((*content[:at], item, *content[at:])))
    size = length(t, content)
    if isinstance(at, Value) or at:
        at = t.b.clip(t.b.where(at < 0, at + size, at), 0, size)
    if isinstance(content, Row):
        return t.call(rows.insert, x, number(at), item)
    _put(t, x, item, lambda column, entry: t.b.emit(ArrayInsertOp, column, entry, at))


def pop(t: Tracer, x: List, at: Position) -> Any:
    content = t.read(x)
    if isinstance(content, Elements) and isinstance(at, int):
        elements = list(content)
        item = elements.pop(at)
        t.write(x, Elements(elements))
        return item
    is_last = isinstance(at, int) and at == -1
    message = "IndexError: pop from an empty container, or past its end"
    at = position(t, at, length(t, content), message)
    if isinstance(content, Row):
        return _resize(t, content, rows.pop_last) if is_last else _resize(t, content, rows.pop, number(at))
    items = items_of(t, x)
    assert items is not None
    rest, entries = zip(*(t.b.pop(column, None if is_last else at) for column in items.columns), strict=True)
    _write(t, x, replace(items, columns=rest))
    columns.let_go(t, items, entries)
    return columns.element(items, entries)


def copy(t: Tracer, x: List, /) -> List:
    content = t.read(x)
    if not isinstance(content, Row):
        return List(columns.forked(t, content))
    size = length(t, content)
    if isinstance(size, int) and size <= SHORT:
        return List(Elements(load(t, x, at) for at in range(size)))
    return List(columns.copied(t, content) or Elements())


def clear(t: Tracer, x: List, /) -> None:
    content = t.read(x)
    if isinstance(content, Row) or (isinstance(content, Items) and content.pools):
        return keep(t, x, 0, lambda i: i)
    _write(t, x, Elements())


def keep(t: Tracer, x: List, count: Position, source: Callable[[Any], Any]) -> None:
    """Leaves `count` elements. Each is the one that was at the position which `source` gives for its own."""
    content = t.read(x)
    if isinstance(content, Elements) and isinstance(count, int):
        sources = [source(i) for i in range(count)]
        if not any(isinstance(at, Value) for at in sources):
            return t.write(x, Elements(content[at] for at in sources))
        if count <= SHORT:
            whole = List(columns.copied(t, content))
            return t.write(x, Elements(load(t, whole, at) for at in sources))
    if isinstance(content, Row):
        (positions,) = columns.built(t, count, lambda i: [t.b.value(source(i))])
        return t.call(rows.reorder, x, List(columns.of_numbers(positions)))
    if (items := items_of(t, x)) is None:
        return _write(t, x, Elements())

    old = items.columns

    def entries(i: Value) -> list[Value]:
        at = source(i)
        return [column[at] for column in old]

    items = replace(items, columns=tuple(columns.built(t, count, entries)))
    _write(t, x, items)
    columns.recount(t, items)


def sliced(t: Tracer, bounds: Sequence[Position | None], size: Position) -> tuple[Position, Position, Position]:
    """`slice(*bounds).indices(size)`."""
    if not any(isinstance(n, Value) for n in (*bounds, size)):
        return slice(*bounds).indices(size)
    b, (start, stop, step) = t.b, bounds
    step = 1 if step is None else step
    t.require(step != 0, "ValueError: slice step cannot be zero")

    def where(condition: Any, x: Any, y: Any) -> Any:
        return b.where(condition, x, y) if isinstance(condition, Value) else x if condition else y

    low, high = where(step < 0, -1, 0), where(step < 0, size - 1, size)

    def clamped(n: Any, forward: Any, backward: Any) -> Any:
        if n is None:
            return where(step < 0, backward, forward)
        n = n if isinstance(n, Value) else int(np.clip(n, -(2**62), 2**62))
        return b.clip(where(n < 0, n + size, n), low, high)

    return clamped(start, low, high), clamped(stop, high, low), step
