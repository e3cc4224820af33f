"""Python's own functions, written in the Python that pir.jit runs. They are never called directly."""

from __future__ import annotations

import builtins
import functools
import math
import operator
import sys
from collections.abc import Iterator
from typing import Any

from pir.capture import numbers
from pir.capture.library.primitives import as_list, matches, other_than, unordered

add_with_error: Any = numbers.add_with_error
corrected: Any = numbers.corrected
"""The tracer has rules for these two, and gives them their first arguments."""
_NONE = object()


def _sum(items: Any, /, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def _compensated_sum(items: Any, /, start: Any = 0) -> Any:
    error = 0.0
    for item in items:
        start, error = add_with_error(start, error, item)
    return corrected(start, error)


def power(base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return base**exp
    if not (isinstance(base, int) and isinstance(exp, int) and isinstance(mod, int)):
        raise TypeError("pow() takes a modulus only with Python's integers")
    if exp < 0:
        raise ValueError("in a jit function, pow() with a modulus takes no negative exponent")
    result, base = 1 % mod, base % mod
    while exp:
        if exp & 1:
            result = result * base % mod
        base, exp = base * base % mod, exp >> 1
    return result


def _prod(items: Any, /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def _reduce(function: Any, items: Any, result: Any = _NONE, /) -> Any:
    for item in items:
        result = item if result is _NONE else function(result, item)
    if result is _NONE:
        raise TypeError("reduce() of an empty iterable with no initial value")
    return other_than(result, _NONE)


def _reduce_from(function: Any, items: Any, /, initial: Any = _NONE) -> Any:
    return _reduce(function, items, initial)


def _best(better: Any, items: Any, key: Any, default: Any) -> Any:
    best = score = _NONE
    if len(items) == 1:
        items = unordered(items[0]) if key is None else items[0]
    for item in items:
        own = item if key is None else key(item)
        if score is _NONE or better(own, other_than(score, _NONE)):
            best, score = item, own
    if best is _NONE:
        if default is _NONE:
            raise ValueError("min() or max() of an empty sequence")
        return default
    return other_than(best, _NONE)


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
    return as_list(items) if isinstance(items, list) else [item for item in items]


def _map(function: Any, items: Any, /, *more: Any) -> Any:
    return _strict_map(function, items, *more)


def _strict_map(function: Any, items: Any, /, *more: Any, strict: bool = False) -> Any:
    if not more:
        return (function(item) for item in items)
    return (function(*row) for row in zip(items, *more, strict=strict))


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


def numbered(items: Any, /, start: Any = 0) -> Any:
    for item in items:
        yield start, item
        start += 1


def contains(items: Any, x: Any) -> bool:
    for item in items:
        if matches(item, x):
            return True
    return False


FUNCTIONS: dict[Any, Any] = {
    builtins.sum: _compensated_sum if sys.version_info >= (3, 12) else _sum,
    builtins.min: _min,
    builtins.max: _max,
    builtins.any: _any,
    builtins.all: _all,
    builtins.divmod: _divmod,
    builtins.list: _list,
    builtins.map: _strict_map if sys.version_info >= (3, 14) else _map,
    builtins.next: _next,
    math.prod: _prod,
    functools.reduce: _reduce_from if sys.version_info >= (3, 14) else _reduce,
}
