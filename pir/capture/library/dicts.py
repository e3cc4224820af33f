"""The methods of dicts, and `defaultdict` and `Counter`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from pir.capture.library.primitives import made, matches, value_for
from pir.capture.library.table import defines

_NONE = object()


def missing(key: Any) -> None:
    raise KeyError(key)


@defines("dict", home="builtins")
def _dict(items: Any = (), /, **named: Any) -> Any:
    result: dict[Any, Any] = {}
    update(result, items, **named)
    return result


@defines("dict.fromkeys", home="builtins")
def _fromkeys(keys: Any, value: Any = None, /) -> Any:
    return {key: value for key in keys}


@defines("dict.update", "dict.__ior__", home="builtins")
def update(entries: Any, items: Any = (), /, **named: Any) -> None:
    for key, item in items.items() if isinstance(items, Mapping) else items:
        entries[key] = item
    for key, item in named.items():
        entries[key] = item


@defines("dict.__or__", home="builtins")
@defines("defaultdict.__or__", home="collections")
def _union(first: Any, second: Any, /) -> Any:
    if not isinstance(second, dict) or (type(second) is defaultdict and type(first) is dict):
        raise TypeError("in a jit function, `|` joins a dict with another of its class")
    result = first.copy()
    update(result, second)
    return result


@defines("dict.get", home="builtins")
def _get(entries: Any, key: Any, default: Any = None, /) -> Any:
    return value_for(entries, key) if key in entries else default


@defines("dict.setdefault", home="builtins")
def _setdefault(entries: Any, key: Any, default: Any = None, /) -> Any:
    if key not in entries:
        entries[key] = default
    return value_for(entries, key)


@defines("dict.pop", home="builtins")
def _pop(entries: Any, key: Any, default: Any = _NONE, /) -> Any:
    if default is not _NONE and key not in entries:
        return default
    item = value_for(entries, key)
    del entries[key]
    return item


def are_equal(first: Any, second: Any) -> bool:
    if len(first) != len(second):
        return False
    for key, item in first.items():
        if key not in second or not matches(item, value_for(second, key)):
            return False
    return True


@defines("defaultdict", home="collections")
def _defaultdict(factory: Any = None, items: Any = (), /, **named: Any) -> Any:
    if factory is not None and not callable(factory):
        raise TypeError("first argument must be callable or None")
    result = made(defaultdict, factory)
    update(result, items, **named)
    return result


def value_or_new(entries: Any, key: Any) -> Any:
    if entries.default_factory is not None and key not in entries:
        entries[key] = entries.default_factory()
    return value_for(entries, key)


@defines("Counter", home="collections")
def _counter(iterable: Any = None, /, **named: Any) -> Any:
    result = made(Counter, None)
    _count(result, iterable, **named)
    return result


def count_of(counts: Any, key: Any) -> Any:
    return _get(counts, key, 0)


@defines("Counter.update", home="collections")
def _count(counts: Any, iterable: Any = None, /, **named: Any) -> None:
    if isinstance(iterable, Mapping):
        is_new = not counts
        for key, count in iterable.items():
            counts[key] = count if is_new else count + counts[key]
    elif iterable is not None:
        for key in iterable:
            counts[key] += 1
    if named:
        _count(counts, named)


@defines("Counter.subtract", home="collections")
def _subtract(counts: Any, iterable: Any, /) -> None:
    if isinstance(iterable, Mapping):
        for key, count in iterable.items():
            counts[key] -= count
    else:
        for key in iterable:
            counts[key] -= 1


@defines("Counter.total", home="collections")
def _total(counts: Any, /) -> Any:
    return sum(counts.values())


@defines("Counter.most_common", home="collections")
def _most_common(counts: Any, /, n: Any = None) -> Any:
    pairs = sorted(counts.items(), key=lambda pair: pair[1], reverse=True)
    return pairs if n is None else pairs[: max(n, 0)]


@defines("Counter.elements", home="collections")
def _elements(counts: Any, /) -> Any:
    return (key for key, count in counts.items() for _ in range(count))


def are_equal_counts(first: Any, second: Any, /) -> bool:
    return all(first[key] == second[key] for counts in (first, second) for key in counts)
