"""Writes to the objects, dicts and arrays in a list whose length only the run knows: `for p in particles: p.x += 1`.

What is read from such a list is a copy, and a write to it loses the list and all else that was read from it. But a copy
knows its position, for as long as no element leaves or moves. Until then a write is made in the list too, and a copy that
is lost is read again. That would miss a second place with the same object, so it is not done where there may be one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pir.capture import columns, lists
from pir.capture.instances import Attributes, Record
from pir.capture.objects import Array, Cell, Column, Dict, Items, List, Lost, Refusal, is_tuple
from pir.dialects.array import ArrayReadOp, ArrayWriteOp
from pir.dialects.building.value import Value

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer

Path = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Origin:
    home: List
    order: Cell
    """It is lost once the positions in `home` have changed."""
    at: Value
    path: Path = ()
    """From the element down to the cell."""


def _parts(x: Any) -> list[Any]:
    """Of an element that has just been read."""
    content = x.content if isinstance(x, Record | Dict) else x
    entries = content.entries if isinstance(content, Attributes) else content
    return list(entries.values()) if isinstance(entries, dict) else list(x) if is_tuple(x) else []


def _cells(x: Any, path: Path = ()) -> Iterator[tuple[Path, Cell]]:
    if isinstance(x, Array | Record | Dict):
        yield path, x
    for i, part in enumerate(_parts(x)):
        yield from _cells(part, (*path, i))


def note(t: Tracer, home: List, at: int | Value, element: Any) -> None:
    """`element` has been read from `home[at]`."""
    cells = list(_cells(element))
    if not cells or isinstance(home, Column):
        return
    if home not in t.orders or isinstance(t.orders[home].content, Lost):
        t.orders[home] = Cell(True)
    size, position = t.b.length(home.content.columns[0]), t.b.value(at)
    origin = Origin(home, t.orders[home], t.b.where(position < 0, position + size, position))
    for path, cell in cells:
        t.origins[cell] = replace(origin, path=path)


@contextmanager
def in_order(t: Tracer, home: List) -> Iterator[None]:
    """For a change that leaves each element where it is."""
    order = t.orders.pop(home, None)
    try:
        yield
    finally:
        if order is not None:
            t.orders[home] = order


def forget_order(t: Tracer, home: Cell) -> None:
    if home in t.orders:
        t.set(t.orders[home], Lost("the elements have moved"))


def _items(origin: Origin) -> Items | None:
    """Those of its list, if the origin still holds."""
    if isinstance(origin.order.content, Lost):
        return None
    items = origin.home.content
    return items if isinstance(items, Items) and not isinstance(items.memory.content, Lost) else None


def _read(t: Tracer, origin: Origin, items: Items) -> tuple[Any, Cell]:
    """A new copy of the element, and the cell in it."""
    element = columns.element(items, [column[origin.at] for column in items.columns])
    cells = dict(_cells(element))
    for path, cell in cells.items():
        t.origins[cell] = replace(origin, path=path)
    return element, cells[origin.path]


def read_again(t: Tracer, cell: Cell) -> Any:
    """The content of a cell that is lost, which stays so if its origin does not hold."""
    items = _items(t.origins[cell])
    return cell.content if items is None else _read(t, t.origins[cell], items)[1].content


# One object in two places


def _mark(t: Tracer, of_arrays: bool) -> Cell:
    """A partner of the memory of each list that may hold one array twice, or one object or dict."""
    mark = t.marks.setdefault(of_arrays, Cell(None))
    mark.born = -1
    return mark


def note_entry(t: Tracer, memory: Cell, x: Cell) -> None:
    """Before `x` goes into the list that has this memory."""
    if memory in x.aliases and x not in t.returning:
        memory.pair([_mark(t, isinstance(x, Array))])


def note_repetition(t: Tracer, items: Items) -> None:
    items.memory.pair([_mark(t, True), _mark(t, False)])


# Writing


def write(t: Tracer, cell: Cell, content: Any, plainly: Callable[[], None]) -> None:
    """`plainly` writes the cell itself, and loses its partners."""
    origin, items = t.origins[cell], _items(t.origins[cell])
    if items is None or origin.home.frozen or _mark(t, isinstance(cell, Array)) in items.memory.partners:
        return plainly()
    element, twin = _read(t, origin, items)
    t.check_seal(origin.home)
    staying = {part for _, part in _cells(element)}
    old, twin.content = twin.content, content
    if not isinstance(cell, Array):
        if _names(old) != _names(content) or not _fits(t, items, element):
            return plainly()
        for i, part in enumerate(_parts(twin)):
            if _is_at(t, part, replace(origin, path=(*origin.path, i))):
                staying.update(inner for _, inner in _cells(part))
    outer, t.returning = t.returning, staying
    try:
        with in_order(t, origin.home):
            lists.store(t, origin.home, origin.at, element)
    finally:
        t.returning = outer
    stored = origin.home.content
    plainly()
    if not isinstance(cell, Array):
        t.set(cell, Lost("this was changed in a list whose elements have moved since; read it from the list again"))
    memory = Cell(None)
    memory.pair(stored.memory.aliases)
    kept = tuple(_unless_rewritten(column) for column in stored.columns)
    t.set(origin.home, replace(stored, columns=kept, memory=memory))


def _is_at(t: Tracer, x: Any, origin: Origin) -> bool:
    own = t.origins.get(x) if isinstance(x, Cell) else None
    return own is not None and (own.order, own.at.ssa, own.path) == (origin.order, origin.at.ssa, origin.path)


def _names(content: Any) -> list[Any] | None:
    entries = content.entries if isinstance(content, Attributes) else content
    return list(entries) if isinstance(entries, dict) else None


def _fits(t: Tracer, items: Items, element: Any) -> bool:
    try:
        columns.layout_for(t, items, [element])
    except Refusal:
        return False
    return True


def _unless_rewritten(column: Value) -> Value:
    """The column from before a write that has put back what was there."""
    if not isinstance(column.op, ArrayWriteOp):
        return column
    before, entry, at = (column.source(i) for i in range(3))
    is_same = isinstance(entry.op, ArrayReadOp) and tuple(entry.op.operands) == (before.ssa, at.ssa)
    return before if is_same else column
