"""The keys of dicts and sets. A dict is Python's own while its keys are known, and a hash table from then on."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pir.capture import hashed, keys, lists, origins, states
from pir.capture.library import dicts, sets, tables
from pir.capture.objects import (
    UNBOUND,
    Container,
    Counter,
    Dict,
    Either,
    Elements,
    List,
    Refusal,
    Scalar,
    Set,
    Stateful,
    Stored,
    Walk,
    is_plain,
)
from pir.dialects.building.value import Value

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer

Load = Callable[[Any, Any], Any]
"""Takes an item of a tuple, at a position that only the run may know."""


def _is_known(t: Tracer, x: Container, key: Any) -> bool:
    return is_plain(key) and isinstance(t.read(x), dict)


def _unread(x: Container, key: Any) -> Any:
    """The item of a dict from outside, of which nothing else need be read. None if it does not apply."""
    return (x.unread.item(key),) if x.unread is not None and type(key) in (int, str) else None


def _needs_table(t: Tracer, x: Container) -> bool:
    """Otherwise a key is compared with each of the known ones."""
    if isinstance(content := t.read(x), Stored):
        return True
    return lists.is_better_in_columns(t, Elements(content.values())) and lists.fits_columns(t, list(content))


def _entry(t: Tracer, x: Container, key: Any) -> Any:
    """The number of the key's entry, or a negative one."""
    content = t.read(x)
    if _needs_table(t, x):
        slots, own = hashed.table(t, x)[:2]
        return hashed.probe(t, slots, own, key)[1].value
    keys.check(t, (key, *content))
    entry: Any = -1
    for i, other in enumerate(content):
        same = keys.same(t, other, key)
        entry = t.b.where(same, i, entry) if isinstance(same, Value) else i if same else entry
    return entry


def keyed(x: Any) -> Container | None:
    """The dict or the set that `in` asks."""
    return x.keys_of if isinstance(x, Walk) else x if isinstance(x, Dict | Set) else None


def known_entries(t: Tracer, x: Dict) -> dict[Any, Any]:
    if isinstance(content := t.read(x), Stored):
        raise Refusal("this needs the keys of the dict, which only the run knows")
    return content


def displayed(t: Tracer, node: ast.Set, items: list[Any]) -> Any:
    """`{a, b, c}`."""
    is_folded = len(items) > 2 and not any(isinstance(part, ast.Name) for part in ast.walk(node))
    if is_folded and is_plain(tuple(items)):
        return t.call(sets.of_constants, tuple(dict.fromkeys(items)))
    return t.call(set, tuple(items))


def size(t: Tracer, x: Container) -> Any:
    content = t.read(x)
    if isinstance(content, dict):
        return len(content)
    count, dead = lists.length(t, content.parts[1]), content.parts[4][tables.DEAD]
    return count - dead.value if isinstance(dead, Scalar) else count - dead if dead else count


def has(t: Tracer, x: Container, key: Any) -> Any:
    if (found := _unread(x, key)) is not None:
        return found[0] is not UNBOUND
    return key in t.read(x) if _is_known(t, x, key) else lists.number(_entry(t, x, key) >= 0)


def _value(t: Tracer, x: Dict, entry: Any) -> Any:
    value = lists.load(t, hashed.table(t, x)[2], entry)
    origins.note(t, x, entry, value)
    return value


def value_for(t: Tracer, x: Dict, key: Any, load: Load) -> Any:
    if (found := _unread(x, key)) is not None and found[0] is not UNBOUND:
        return found[0]
    if _is_known(t, x, key):
        return t.read(x)[key]
    entry, content = _entry(t, x, key), t.read(x)
    t.branch(entry < 0, lambda: t.call(dicts.missing, key), lambda: None)
    if _needs_table(t, x):
        return _value(t, x, entry)
    return load(tuple(content.values()), lists.number(entry))


def store(t: Tracer, x: Dict, key: Any, item: Any) -> None:
    if isinstance(x, Stateful):
        if not is_plain(key):
            raise Refusal("the key of a State must not depend on the data")
        t.each(lambda item: states.store(t, x, key, item), item)
    elif _is_known(t, x, key):
        t.write(x, t.read(x) | {key: item})
    else:
        hashed.changed(t, x, tables.assign, key, item)


def delete(t: Tracer, x: Dict, key: Any) -> None:
    if _is_known(t, x, key):
        rest = dict(t.read(x))
        if key in rest or not isinstance(x, Counter):
            del rest[key]
        return t.write(x, rest)
    entry = t.value(hashed.changed(t, x, tables.remove, key))
    if not isinstance(x, Counter):
        t.branch(entry < 0, lambda: t.call(dicts.missing, key), lambda: None)


def popitem(t: Tracer, x: Dict, /) -> Any:
    if isinstance(t.read(x), Stored):
        t.require(size(t, x) > 0, "KeyError: 'popitem(): dictionary is empty'")
        return hashed.changed(t, x, tables.remove_last)
    rest = dict(t.read(x))
    pair = rest.popitem()
    t.write(x, rest)
    return pair


def _unchanged(t: Tracer, x: Container) -> Callable[[], Any]:
    """Gives what gives the size of `x`, and fails once that has changed."""
    start, count = t.read(x), size(t, x)

    def stamp(content: Any) -> Any:
        return len(content) if isinstance(content, dict) else lists.length(t, content.parts[1])

    entries = stamp(start)

    def checked() -> Any:
        now = t.read(x)
        if isinstance(now, dict) and list(now) != list(start):
            raise Refusal("this dict's keys have changed since the iteration over it was set up")
        if now is not start:
            message = f"RuntimeError: the keys of this {x.cls.__name__} have changed during the iteration over it"
            t.require(keys.both(size(t, x) == count, stamp(now) == entries), message)
        return count

    return checked


def view(t: Tracer, x: Dict, method: str, load: Load) -> Walk:
    """`x.keys()`, `x.values()` or `x.items()`."""
    start, count = t.read(x), _unchanged(t, x)
    order = None
    if isinstance(start, Stored) and start.parts[4][tables.DEAD] != 0:
        order = t.call(tables.entries, hashed.table(t, x))

    def item(i: Any) -> Any:
        if isinstance(content := t.read(x), dict):
            return load(tuple(getattr(content, method)()), i)
        entry = i if order is None else load(order, i)
        entry = entry.value if isinstance(entry, Scalar) else entry
        key = functools.partial(lists.load, t, hashed.table(t, x)[1], entry)
        value = functools.partial(_value, t, x, entry)
        return key() if method == "keys" else value() if method == "values" else (key(), value())

    steps = Walk(type(getattr({}, method)()), count, item, isinstance(start, Stored))
    steps.keys_of = x if method == "keys" else None
    return steps


def members(t: Tracer, x: Set, load: Load) -> Walk:
    """`iter(x)`."""
    count, own = _unchanged(t, x), t.call(sets.ordered_keys, hashed.table(t, x))
    return Walk(set, count, lambda i: load(own, i), True)


def unordered(t: Tracer, x: Any) -> Any:
    def of(x: Any) -> Any:
        if isinstance(x, Set):
            return t.call(sets.keys_of, hashed.table(t, x))
        return List(Elements(x)) if isinstance(x, frozenset) else x

    return t.each(of, x) if isinstance(x, Either) else of(x)
