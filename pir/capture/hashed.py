"""The hash table of a set, or of a dict whose keys only the run knows. `library.tables` says what its lists are.

A key tries the slots in the order of CPython's sets, so that a set gives its keys in the same order.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from pir.capture import columns, keys, lists
from pir.capture.library.tables import EMPTY, FEWEST_SLOTS, FRESH, forget_given_order
from pir.capture.objects import (
    Column,
    Container,
    Elements,
    Items,
    List,
    Scalar,
    Set,
    Stored,
    identity,
    is_plain,
    is_tuple,
)
from pir.dialects.building.value import Value
from pir.dialects.types import I64

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer

_NEIGHBOURS = 9
"""After each jump, a key tries this many slots in a row."""


def empty(t: Tracer) -> Stored:
    return Stored((columns.of_numbers(columns.filled(t, FEWEST_SLOTS, EMPTY)), *[Elements()] * 3, Elements(FRESH)))


def table_of(t: Tracer, entries: dict[Any, Any]) -> Stored:
    if not entries:
        return empty(t)
    for key in entries:
        keys.check(t, key)
    own, values = (columns.copied(t, Elements(part)) for part in (entries, entries.values()))
    assert own is not None
    slots = _slots(t, own, len(entries), lambda i: i, t.value(2 * len(entries)))
    alive = columns.of_numbers(columns.filled(t, len(entries), True))
    return Stored((columns.of_numbers(slots), own, values, alive, Elements(FRESH)))


def stored(t: Tracer, x: Container) -> Stored:
    """The table of `x`, which is how `x` keeps its entries from now on."""
    content = t.read(x)
    if isinstance(content, dict):
        content = table_of(t, content)
        if not columns.is_sealed(t, x):
            t.set(x, content)
    return content


def table(t: Tracer, x: Container) -> tuple[List, ...]:
    return _lists(stored(t, x))


def _lists(content: Stored) -> tuple[List, ...]:
    return (*map(Column, content.parts[:-1]), List(content.parts[-1]))


def changed(t: Tracer, x: Container, function: Any, *args: Any) -> Any:
    t.write(x, t.read(x))
    parts = table(t, x)
    if isinstance(x, Set):
        t.call(forget_given_order, parts)
    result = t.call(function, parts, *args)
    t.set(x, Stored(tuple(part.content for part in parts)))
    return result


def _search(t: Tracer, slots: Value, code: Value, ends: Callable[[Value], Value]) -> tuple[Value, Value]:
    """The first slot of a hash whose content `ends` the search, and the last before it that a key has left, or -1."""
    b, mask = t.b, t.b.length(slots) - 1

    def trip(slot: Value, start: Value, rest: Value, spare: Value) -> list[Value]:
        spare = b.where(slots[slot] < EMPTY, slot, spare)
        stays = (start + _NEIGHBOURS <= mask) & (slot < start + _NEIGHBOURS)
        rest = b.where(stays, rest, rest >> 5)
        start = b.where(stays, start, (start * 5 + 1 + rest.astype(I64)) & mask)
        slot = b.where(stays, slot + 1, start)
        return [~ends(slots[slot]), slot, start, rest, spare]

    home = code.astype(I64) & mask
    slot, _, _, spare = b.loop(~ends(slots[home]), [home, home, code, b.value(-1)], trip)
    return slot, spare


def probe(t: Tracer, slots: List, own: List, key: Any) -> tuple[Scalar, Scalar]:
    """`if key in d: d[key] += 1` searches once."""
    items, has_keys = t.read(slots), bool(t.read(own))
    b, (column,) = t.b, items.columns
    mark = column.ssa, _signature(key)
    if mark in items.found and columns.visible(t, [items.found[mark][0].value]):
        return items.found[mark]
    keys.check(t, key)

    def ends(entry: Value) -> Value:
        if not has_keys:
            return entry == EMPTY
        return b.branch(entry < 0, lambda: [entry == EMPTY], lambda: [keys.same(t, lists.load(t, own, entry), key)])[0]

    slot, spare = _search(t, column, keys.hashed(t, key), ends)
    slot = b.where((column[slot] == EMPTY) & (spare >= 0), spare, slot)
    items.found[mark] = Scalar(slot, True), Scalar(column[slot], True)
    return items.found[mark]


def _signature(key: Any) -> Hashable:
    if is_tuple(key):
        return tuple(map(_signature, key))
    return key.value.ssa if isinstance(key, Scalar) else identity(key) if is_plain(key) else key


def is_at_home(t: Tracer, slots: List, key: Any, slot: Any) -> Scalar:
    mask = lists.length(t, t.read(slots)) - 1
    return Scalar(t.value(slot) == (keys.hashed(t, key).astype(I64) & mask), True)


def placed(t: Tracer, slots: List, own: List, count: Any, entry_at: Callable[[Any], Any], least: Any) -> None:
    content = t.read(own)
    t.write(slots, columns.of_numbers(_slots(t, content or None, count, entry_at, t.value(least))))


def _slots(t: Tracer, own: Items | None, count: Any, entry_at: Callable[[Any], Any], least: Value) -> Value:
    b, count = t.b, t.b.value(count)
    (size,) = b.loop(least >= FEWEST_SLOTS, [b.value(FEWEST_SLOTS)], lambda size: [least >= 2 * size, 2 * size])
    slots = columns.filled(t, size, EMPTY)
    if own is None:
        return slots

    def trip(i: Value, slots: Value) -> list[Value]:
        entry = b.value(entry_at(i))
        key = columns.element(own, [column[entry] for column in own.columns])
        slot, _ = _search(t, slots, keys.hashed(t, key), lambda other: other == EMPTY)
        return [i + 1 < count, i + 1, b.update(slots, slot, entry)]

    return b.loop(count > 0, [b.value(0), slots], trip)[1]
