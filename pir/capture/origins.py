"""Writes to the objects, dicts and arrays in a list or a dict whose size only the run knows: `for p in ps: p.x += 1`.

What is read from such a list is a copy, and a write to it loses the list and all else that was read from it. But a copy
knows its position, for as long as no element leaves or moves. Until then a write is made in the list too, and a copy that
is lost is read again. That would miss a second place with the same object, so it is not done where there may be one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pir.capture import columns, lists
from pir.capture.forms import cells_in
from pir.capture.instances import Attributes, Record
from pir.capture.objects import Array, Cell, Column, Dict, Items, List, Lost, Refusal, Stored, Walk, is_tuple
from pir.dialects.array import ArrayReadOp, ArrayWriteOp
from pir.dialects.building.value import Value

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer

Path = tuple[int, ...]
_VALUES = 2
"""Which of a hash table's parts they are."""


@dataclass(frozen=True, eq=False)
class Origin:
    home: List | Dict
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


def order_of(t: Tracer, home: Cell) -> Cell:
    if home not in t.orders or isinstance(t.orders[home].content, Lost):
        t.orders[home] = Cell(True)
    return t.orders[home]


def has_cells(t: Tracer, x: Any) -> bool:
    """Whether `x` is a list whose length only the run knows, with elements that can be written."""
    content = t.read(x) if type(x) is List else None
    return isinstance(content, Items) and content.layout[0] in ("array", "tuple")


def _content(home: Cell) -> Any:
    """A list's, or that of a hash table's values."""
    return home.content.parts[_VALUES] if isinstance(home.content, Stored) else home.content


def _with_content(home: Cell, items: Items) -> Any:
    if not isinstance(home.content, Stored):
        return items
    return replace(home.content, parts=tuple(items if i == _VALUES else x for i, x in enumerate(home.content.parts)))


def note(t: Tracer, home: List | Dict, at: int | Value, element: Any) -> None:
    """`element` has been read from `home[at]`, or is the value of a dict's entry with this number."""
    cells = list(_cells(element))
    if not cells or isinstance(home, Column) or not isinstance(_content(home), Items):
        return
    size, position = t.b.length(_content(home).columns[0]), t.b.value(at)
    origin = Origin(home, order_of(t, home), t.b.where(position < 0, position + size, position))
    for path, cell in cells:
        t.origins[cell] = replace(origin, path=path)


@contextmanager
def in_order(t: Tracer, home: Cell) -> Iterator[None]:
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
    items = _content(origin.home)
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
    if memory in x.aliases and x not in t.returning and not _has_entered_only_elsewhere(t, x):
        memory.pair([_mark(t, isinstance(x, Array))])
    for alias in x.aliases:
        if alias not in t.entries:  # one that has a list's memory for a partner may be in that list on any path
            t.entries[alias] = [{}] if any(type(partner) is Cell for partner in alias.partners) else []
        t.entries[alias].append(t.assumed)


def _has_entered_only_elsewhere(t: Tracer, x: Cell) -> bool:
    """Whether `x` has gone into lists only on other paths than this one."""
    if x not in t.entries or x.born < t.loop_began:
        return False
    return all(any(t.assumed.get(ssa, truth) != truth for ssa, truth in path.items()) for path in t.entries[x])


def visiting(t: Tracer, home: List, steps: Walk, cells: Iterable[Any]) -> Walk:
    """For a loop over `home`. Each list among `cells` that is empty may take each element once, and hold none twice."""
    order = order_of(t, home)
    empty = {x for x in cells if type(x) is List and x.unread is None and x.content == ()}

    def item(i: Any) -> Any:
        element = steps.item(i)
        if isinstance(element, Cell):
            t.visited[element] = order, set(empty)
        return element

    return Walk(steps.cls, steps.length, item, steps.uniform)


@contextmanager
def appending(t: Tracer, target: List, item: Any) -> Iterator[None]:
    outer = t.returning
    if isinstance(item, Cell) and item in t.visited and item.born > t.loop_began:
        order, takers = t.visited[item]
        if target in takers and not isinstance(order.content, Lost):
            takers.remove(target)
            t.returning = {item}
            t.returning.update(part for part in cells_in(t, item) if _is_within(t, part, item))
    try:
        with in_order(t, target):
            yield
    finally:
        t.returning = outer


def _is_within(t: Tracer, part: Cell, element: Cell) -> bool:
    """Whether `part` was read from the same position, as a part of it."""
    if part not in t.origins or element not in t.origins:
        return False
    return _is_at(t, part, replace(t.origins[element], path=t.origins[part].path))


def identical(t: Tracer, x: Cell, y: Any) -> Value | None:
    """`x is y`, if their positions tell."""
    if x not in t.origins or y not in t.origins:
        return None
    first, second = t.origins[x], t.origins[y]
    items = _items(first)
    if items is None or (first.order, first.path) != (second.order, second.path):
        return None
    if first.path or _mark(t, isinstance(x, Array)) in items.memory.partners:
        return None
    return first.at == second.at


def note_repetition(t: Tracer, items: Items) -> None:
    items.memory.pair([_mark(t, True), _mark(t, False)])


# Writing


def write(t: Tracer, cell: Cell, content: Any, plainly: Callable[[], None]) -> None:
    """`plainly` writes the cell itself, and loses its partners."""
    origin, items = t.origins[cell], _items(t.origins[cell])
    if items is None or origin.home.frozen or _mark(t, isinstance(cell, Array)) in items.memory.partners:
        return plainly()
    element, twin = _read(t, origin, items)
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
        lists.store(t, values := Column(items), origin.at, element)
    finally:
        t.returning = outer
    stored = values.content
    with in_order(t, origin.home):
        t.write(origin.home, origin.home.content)
    plainly()
    if not isinstance(cell, Array):
        t.set(cell, Lost("this was changed in a list whose elements have moved since; read it from the list again"))
    memory = Cell(None)
    memory.pair(stored.memory.aliases)
    kept = tuple(_unless_rewritten(column) for column in stored.columns)
    t.set(origin.home, _with_content(origin.home, replace(stored, columns=kept, memory=memory)))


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
