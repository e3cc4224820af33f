"""Python's own functions, written in the Python that pir.jit runs. They are never called directly."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

_NONE = object()


def _sum(items: Any, /, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def _prod(items: Any, /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def _reduce(function: Any, items: Any, result: Any = _NONE, /) -> Any:
    for item in items:
        result = item if result is _NONE else function(result, item)
    if result is _NONE:
        raise TypeError("reduce() of an empty iterable with no initial value")
    return result


def _best(better: Any, items: Any, key: Any, default: Any) -> Any:
    best = score = _NONE
    for item in items[0] if len(items) == 1 else items:
        own = item if key is None else key(item)
        if score is _NONE or better(own, score):
            best, score = item, own
    if best is _NONE:
        if default is _NONE:
            raise ValueError("min() or max() of an empty sequence")
        return default
    return best


def _min(*items: Any, key: Any = None, default: Any = _NONE) -> Any:
    return _best(operator.lt, items, key, default)


def _max(*items: Any, key: Any = None, default: Any = _NONE) -> Any:
    return _best(operator.gt, items, key, default)


def _any(items: Any, /) -> bool:
    for item in items:
        if item:
            return True
    return False


def _all(items: Any, /) -> bool:
    for item in items:
        if not item:
            return False
    return True


def _divmod(x: Any, y: Any, /) -> Any:
    return x // y, x % y


def _list(items: Any = (), /) -> Any:
    return [item for item in items]


def _map(function: Any, /, *columns: Any) -> Any:
    if len(columns) == 1:
        return (function(item) for item in columns[0])
    return (function(*row) for row in zip(*columns))  # noqa: B905


def _next(items: Any, default: Any = _NONE, /) -> Any:
    if not isinstance(items, Iterator):
        raise TypeError("next() takes an iterator")
    for item in items:
        return item
    if default is _NONE:
        raise StopIteration
    return default


def tolist(x: Any) -> Any:
    return [tolist(row) for row in x] if x.ndim else x.item()


def _dict(items: Any = (), /, **named: Any) -> Any:
    result: dict[Any, Any] = {}
    update(result, items, **named)
    return result


def update(entries: Any, items: Any = (), /, **named: Any) -> None:
    for key, item in items.items() if isinstance(items, Mapping) else items:
        entries[key] = item
    for key, item in named.items():
        entries[key] = item


def get(entries: Any, key: Any, default: Any = None, /) -> Any:
    return entries[key] if key in entries else default


def setdefault(entries: Any, key: Any, default: Any = None, /) -> Any:
    if key not in entries:
        entries[key] = default
    return entries[key]


def extend(items: Any, more: Any, /) -> None:
    for item in list(more) if isinstance(more, list) else more:
        items.append(item)


def numbered(items: Any, /, start: Any = 0) -> Any:
    for item in items:
        yield start, item
        start += 1


def joined(first: Any, second: Any) -> Any:
    items = first.copy()
    items.extend(second)
    return items


def repeated(items: Any, count: Any) -> Any:
    return [item for _ in range(count) for item in items]


def contains(items: Any, x: Any) -> bool:
    for item in items:
        if item == x:
            return True
    return False


FUNCTIONS: dict[Any, Any] = {
    builtins.sum: _sum,
    builtins.min: _min,
    builtins.max: _max,
    builtins.any: _any,
    builtins.all: _all,
    builtins.divmod: _divmod,
    builtins.list: _list,
    builtins.map: _map,
    builtins.next: _next,
    builtins.dict: _dict,
    math.prod: _prod,
    functools.reduce: _reduce,
}
