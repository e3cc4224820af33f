"""Puts elements into the columns of `Items` and takes them out. A list among them goes into a pool."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pir.capture import forms, layouts, origins, sized
from pir.capture.blends import Blend
from pir.capture.instances import Attributes, Blueprint, Record
from pir.capture.layouts import ROWS, Kind
from pir.capture.library import rows
from pir.capture.objects import (
    Array,
    Cell,
    Column,
    Container,
    Dict,
    Either,
    Elements,
    Items,
    List,
    Lost,
    Pool,
    Refusal,
    Row,
    Scalar,
    Stored,
    is_tuple,
)
from pir.dialects.building.value import Value
from pir.dialects.types import I64

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer

_FEW = 8
_TWICE = "a list that may be in another list twice"


# Columns


def built(t: Tracer, count: Any, entries: Callable[[Value], Sequence[Value]]) -> list[Value]:
    """Columns of `count` entries."""
    b, count = t.b, t.b.value(count)

    def trip(i: Value, *old: Value) -> list[Value]:
        return [i + 1 < count, i + 1, *map(b.append, old, entries(i))]

    like = entries(count - 1)  # for the types only: nothing reads them
    return b.loop(count > 0, [b.value(0), *(b.array(x.dtype, x.shape) for x in like)], trip)[1:]


def filled(t: Tracer, count: Any, x: Any) -> Value:
    return built(t, count, lambda _: [t.b.value(x)])[0]


def _column_of(t: Tracer, values: Sequence[Value]) -> Value:
    b, first = t.b, values[0]
    if len(values) <= _FEW or first.rank:
        return functools.reduce(b.append, values, b.array(first.dtype, first.shape))
    known = all(x.const is not None for x in values)
    vector = t.value(np.array([x.const for x in values])) if known else b.stack(values)
    return built(t, len(values), lambda i: [vector[i]])[0]


def of_numbers(column: Value) -> Items:
    """A list of Python's numbers."""
    return Items(("number", type(column.dtype.type().item())), (column,), Cell(None))


def widened(t: Tracer, items: Items, layout: Kind) -> Items:
    if items.layout == layout:
        return items
    fill = functools.partial(filled, t, t.b.length(items.columns[0]))
    return replace(items, layout=layout, columns=layouts.widened(items.columns, items.layout, layout, fill))


# Elements


def layout_for(t: Tracer, items: Items | None, elements: Sequence[Any]) -> Kind:
    """One that holds these too."""
    describe, layout = forms.Describer(t, -1, ()), None if items is None else items.layout
    for form in sized.alternatives(describe(Elements(elements))):
        if form.name == "lost":
            raise Refusal(f"the size of this container depends on the data, but {form.item.reason}")
        if (wider := layouts.merged(layout or form.kind[1], form.kind[1])) is None:
            assert layout is not None
            kinds = f"{forms.spelled(layout)} and {forms.spelled(form.kind[1])}"
            raise Refusal(f"the size of this container depends on the data, so it cannot hold both {kinds}")
        layout = wider
    assert layout is not None
    return layout


def new_pools(t: Tracer, layout: Kind) -> tuple[Pool, ...]:
    return tuple(Pool(None) for leaf in layouts.leaves(layout) if leaf == ROWS)


def to_layout(t: Tracer, layout: Kind, x: Any, enter: Callable[[List], Value], memory: Cell) -> list[Value]:
    """What an element puts in each column. `enter` takes each list in it, and gives the number of its row."""
    if layout == ROWS:
        return [enter(x)]
    if isinstance(x, Cell):
        origins.note_entry(t, memory, x)
        memory.pair(x.aliases)
    if layout[0] == "tuple":
        content = t.read(x) if isinstance(x, Cell) else x
        if isinstance(content, Attributes):
            content = content.entries
        parts = zip(layout[2], content.values() if isinstance(content, dict) else content, strict=True)
        return [value for part, item in parts for value in to_layout(t, part, item, enter, memory)]
    if layout[0] == "optional":
        for flag, item in x.options if isinstance(x, Either) else [(True, x)]:
            if item is not None:
                return [*to_layout(t, layout[1], item, enter, memory), t.value(flag)]
        return [t.value(blank) for blank in layouts.blanks(layout)]
    if layout[0] != "mixed":
        return [t.value(x)]
    options = [
        (flag, forms.kind_of(item), item) for flag, item in (x.options if isinstance(x, Either) else [(None, x)])
    ]
    values = []
    for dtype in layouts.dtypes_of(layout):
        own = [(flag, t.value(item)) for flag, kind, item in options if layouts.dtypes_of(kind) == [dtype]]
        values.append(selected(t, own) if own else t.value(dtype.type(0)))
    return [*values, selected(t, [(flag, t.value(layouts.tag_of(kind))) for flag, kind, _ in options])]


def selected(t: Tracer, options: Sequence[tuple[Any, Value]]) -> Value:
    """The value whose flag holds, or else the last."""
    value = options[-1][1]
    for flag, other in options[:-1]:
        if other.ssa is not value.ssa:
            value = t.b.where(flag, other, value)
    return value


def element(items: Items, values: Sequence[Value]) -> Any:
    return _from_layout(items.layout, iter(values), iter(items.pools), items.memory.aliases)


def _from_layout(layout: Kind, values: Iterator[Value], pools: Iterator[Pool], aliases: set[Cell]) -> Any:
    if layout[0] == "mixed":
        return _one_of(layout, {label: next(values) for label in layouts.labels_of(layout)})
    if layout[0] == "optional":
        item, flag = _from_layout(layout[1], values, pools, aliases), next(values)
        return Either(((flag, item), (~flag, None)))
    if layout[0] in ("number", "scalar"):
        return Scalar(next(values), layout[0] == "number")
    if layout == ROWS:
        return List(Row(next(pools), next(values)))
    if layout[0] == "array":
        cell: Cell = Array(next(values))
    elif isinstance(frame := layout[1], Blueprint):
        parts = [_from_layout(part, values, pools, aliases) for part in layout[2]]
        cell = Record(frame.cls, Attributes(dict(zip(frame.names, parts, strict=True))))
    elif is_tuple(row := layouts.framed(layout, [_from_layout(part, values, pools, aliases) for part in layout[2]])):
        return row
    else:
        cell = Dict(row) if isinstance(row, dict) else List(Elements(row))
    cell.pair(aliases)
    aliases.add(cell)
    return cell


def _one_of(layout: Kind, entries: dict[str, Value]) -> Any:
    def option(kind: Kind) -> Any:
        if kind[0] == "constant":
            return layouts.constant_of(kind)
        return Scalar(entries[str(np.dtype(kind[1]))], kind[0] == "number")

    if len(kinds := layout[1]) == 1:
        return option(kinds[0])
    options = tuple((entries[layouts.TAGS] == layouts.tag_of(kind), option(kind)) for kind in kinds)
    if layouts.is_uniform(layout):
        return Blend(options, next(iter(entries.values())))
    return Either(options)


def entries_for(t: Tracer, items: Items, x: Any) -> list[Value]:
    """What `x` puts in each column of a list whose layout holds it."""
    pools = iter(items.pools)
    return to_layout(t, items.layout, x, lambda row: _entered(t, next(pools), row), items.memory)


def as_items(t: Tracer, content: Any, layout: Kind) -> Items | None:
    items = content if isinstance(content, Items) else copied(t, content, layout)
    return items and widened(t, items, layout)


def copied(t: Tracer, content: Elements | Row, layout: Kind | None = None) -> Items | None:
    """The same elements as `Items`, or None if there can be none. It changes no list among them."""
    with quietly(t):
        if isinstance(content, Row):
            t.call(rows.copy_into, result := Column(Elements()), List(content))
            return result.content or None
        if not content:
            return None
        layout = layout or layout_for(t, None, content)
        if layout == ROWS and all(_is_flat(t, x) for x in content):
            return _all_entered(t, content)
        pools, memory = new_pools(t, layout), Cell(None)
        entered: dict[tuple[Pool, List], List] = {}

        def enter(pools: Iterator[Pool], x: List) -> Value:
            pool = next(pools)
            number = _entered(t, pool, entered.get((pool, x), x))
            entered[pool, x] = List(Row(pool, number))
            return number

        entries = [to_layout(t, layout, x, functools.partial(enter, iter(pools)), memory) for x in content]
        return Items(layout, tuple(_column_of(t, column) for column in zip(*entries, strict=True)), memory, pools)


@contextmanager
def quietly(t: Tracer) -> Iterator[None]:
    """For a change of representation, which cannot fail and writes to nothing."""
    outer, t.checks = (t.checks, t.could_unroll), Cell(True)
    t.could_unroll = False
    try:
        with t.sealed("a copy"):
            yield
    finally:
        t.checks, t.could_unroll = outer


def is_sealed(t: Tracer, cell: Cell) -> bool:
    try:
        t.check_seal(cell)
    except Refusal:
        return True
    return False


def forked(t: Tracer, content: Any) -> Any:
    """The content for a shallow copy. Its rows lie in pools of its own, so a write to either side loses the other."""
    if isinstance(content, Stored):
        return replace(content, parts=tuple(forked(t, part) for part in content.parts))
    if not isinstance(content, Items):
        return content
    pools, memory = [], Cell(content.memory.content)
    if not all(layouts.hold_numbers(content.layout)) or _has_records(content.layout):
        memory.pair(content.memory.aliases)
    for pool in content.pools:
        pools.append(Pool(forked(t, pool.content)))
        pools[-1].pair(pool.aliases)
    return Items(content.layout, content.columns, memory, tuple(pools))


def _has_records(layout: Kind) -> bool:
    return any(map(_has_records, layout[2])) if layouts.is_tuples(layout) else layout[0] == "tuple"


# Pools


def lists_of(stored: Stored) -> tuple[List, ...]:
    return tuple(Column(part) for part in stored.parts)


@contextmanager
def opened(t: Tracer, cell: Container, write: Callable[[Cell, Any], None]) -> Iterator[tuple[List, ...]]:
    """The lists of a pool or a hash table, for code that changes them."""
    stored = t.read(cell)
    lists = lists_of(stored)
    yield lists
    write(cell, replace(stored, parts=tuple(part.content for part in lists)))


def _entered(t: Tracer, pool: Pool, x: List) -> Value:
    """The number of the row that `x` is from now on. Where `x` cannot move into the pool, it gets a copy."""
    content = t.read(x)
    if isinstance(content, Row) and content.pool is pool:
        with opened(t, pool, t.set) as lists:
            t.call(rows.retain, lists, Scalar(content.number, True))
        return content.number
    places = sized.places_of(forms.Describer(t, -1, ())(content))
    if pool.content is None:
        empty = [of_numbers(t.b.array(I64, ())) for _ in range(4)]
        pool.content = Stored((*empty, Elements(), Elements()), places)
    held = None if t.recursion.is_inside else tuple(Scalar(number, True) for number in visible(t, pool.held))
    inner = as_items(t, content, ROWS) if _holds_lists(t, content) else None
    with opened(t, pool, t.set) as lists:
        items, numbers = (x, None) if inner is None else (List(inner), List(of_numbers(inner.columns[0])))
        number = t.value(t.call(rows.add, lists, items, held, numbers))
    if inner is not None and isinstance(data := lists[-1].content, Items):
        _relate(t, data.pools[0], *[_readable(inner.pools[0].aliases)] * 2)
    set_places(t, pool, _common(pool.content.places, places))
    _adopt(t, pool, x, number)
    return number


def _is_flat(t: Tracer, x: Any) -> bool:
    """Whether `x` is a list of known length with nothing in it that can change."""
    return (
        type(x) is List
        and isinstance(content := t.read(x), Elements)
        and not any(True for _ in forms.cells_in(t, content))
    )


def _all_entered(t: Tracer, lists: Sequence[List]) -> Items:
    """For flat lists, whose places in a new pool are known. `_entered` would add the code that finds one for each."""

    def numbers(values: Iterable[int]) -> Items:
        return of_numbers(_column_of(t, [t.value(value) for value in values]))

    holds = collections.Counter(lists)
    contents = [t.read(x) for x in holds]
    sizes = list(map(len, contents))
    starts = itertools.accumulate(sizes[:-1], initial=0)
    data = copied(t, Elements(itertools.chain.from_iterable(contents))) or Elements()
    places = functools.reduce(_common, (sized.places_of(forms.Describer(t, -1, ())(x)) for x in contents))
    counts = numbers(starts), numbers(sizes), numbers(sizes), numbers(2 * n for n in holds.values())
    pool = Pool(Stored((*counts, Elements(), data), places))
    rows_of = {x: number for number, x in enumerate(holds)}
    for x, number in rows_of.items():
        _adopt(t, pool, x, t.value(number))
    return Items(ROWS, numbers(rows_of[x] for x in lists).columns, Cell(None), (pool,))


def _common(old: tuple[Any, ...] | None, new: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
    """The `places` that hold for the rows of both."""
    if old is None or new is None or len(old) != len(new):
        return None
    return tuple(a if a == b else None for a, b in zip(old, new, strict=True))


def _adopt(t: Tracer, pool: Pool, x: List, number: Value) -> None:
    """The pool has the elements of `x` as the row with this number."""
    content = t.read(x)
    moves = not (isinstance(content, Row) or x.frozen or is_sealed(t, x))
    related = _readable(x.aliases)
    same = {cell for cell in related if not isinstance(cell, Pool) or cell is pool}
    if isinstance(content, Row) or (isinstance(content, Items) and may_be_row(content)):
        related = same = related | _readable((content.pool if isinstance(content, Row) else content.memory).aliases)
    _relate(t, pool, same, related - {x} if moves else related)
    if moves:
        t.set(x, Row(pool, number))


def _holds_lists(t: Tracer, content: Any) -> bool:
    return sized.growing([forms.Describer(t, -1, ())(content)], "").kind == ("items", ROWS)


def _relate(t: Tracer, pool: Pool, same: set[Cell], related: set[Cell]) -> None:
    """The pool has a copy of what may be one of `same`. If it has two such copies, a write to one would miss the other."""
    if not same.isdisjoint(pool.aliases):
        pool.pair([t.frozen(_TWICE, "put in a copy")])
    pool.pair(related)


def _readable(cells: set[Cell]) -> set[Cell]:
    return {cell for cell in cells if cell.frozen or not isinstance(cell.content, Lost)}


def visible(t: Tracer, values: Sequence[Value]) -> list[Value]:
    scopes = set(t.b.scopes)
    return list({x.ssa: x for x in values if (x.op.parent if x.op is not None else x.ssa.owner) in scopes}.values())


def may_be_row(items: Items) -> bool:
    """Whether this is the copy of a list that, on some path, lies in a pool."""
    return any(isinstance(partner, Pool) for partner in items.memory.partners)


def set_places(t: Tracer, pool: Pool, places: tuple[Any, ...] | None) -> None:
    t.set(pool, replace(pool.content, places=places))


def row_numbers(items: Items, entries: Sequence[Value]) -> Iterator[tuple[Pool, Value]]:
    """Each pool, with that one of the entries, or of the columns, which concerns it."""
    leaves = [leaf for leaf in layouts.leaves(items.layout) for _ in layouts.labels_of(leaf)]
    return zip(items.pools, [x for x, leaf in zip(entries, leaves, strict=True) if leaf == ROWS], strict=True)


def let_go(t: Tracer, items: Items, entries: Sequence[Value]) -> None:
    """An element has left its list."""
    for pool, number in row_numbers(items, entries):
        with opened(t, pool, t.set) as lists:
            t.call(rows.release, lists, Scalar(number, True))


def recount(t: Tracer, items: Items) -> None:
    """Any number of elements have left their list, or have been repeated."""
    for pool, column in row_numbers(items, items.columns):
        with opened(t, pool, t.set) as lists:
            t.call(rows.recount, lists, Column(of_numbers(column)))
