"""The methods of lists and deques, and `sorted`."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from pir.capture.library.primitives import (
    append,
    as_list,
    in_columns,
    insert,
    keep,
    less,
    made,
    matches,
    pop,
    sorting,
    unordered,
)
from pir.capture.library.table import defines

_END = 2**63 - 1


@defines("list.extend", "list.__iadd__", home="builtins")
@defines("deque.extend", "deque.__iadd__", home="collections")
def extend(items: Any, more: Any, /) -> None:
    for item in as_list(more) if isinstance(more, (list, deque)) else more:
        items.append(item)


def joined(first: Any, second: Any) -> Any:
    items = first.copy()
    items.extend(second)
    return items


@defines("list.index", home="builtins")
@defines("deque.index", home="collections")
def _index(items: Any, x: Any, start: Any = 0, stop: Any = _END, /) -> int:
    start = max(start + len(items), 0) if start < 0 else start
    stop = stop + len(items) if stop < 0 else stop
    for at, item in enumerate(items):
        if start <= at < stop and matches(item, x):
            return at
    raise ValueError("the element is not in the list")


@defines("list.count", home="builtins")
@defines("deque.count", home="collections")
def _count(items: Any, x: Any, /) -> int:
    count = 0
    for item in items:
        count += matches(item, x)
    return count


@defines("list.remove", home="builtins")
@defines("deque.remove", home="collections")
def _remove(items: Any, x: Any, /) -> None:
    pop(items, _index(items, x))


@defines("list.reverse", home="builtins")
@defines("deque.reverse", home="collections")
def _reverse(items: Any, /) -> None:
    keep(items, range(len(items) - 1, -1, -1))


def assign_slice(items: Any, where: Any, start: int, step: int, new: Any) -> None:
    """`where` is the range of the slice's positions."""
    new, size = list(new), len(items)
    if len(new) == len(where):
        for at, item in zip(where, new, strict=True):
            items[at] = item
    elif step != 1:
        raise ValueError("a slice with a step takes only as many elements as it has")
    else:
        extend(items, new)
        keep(
            items, np.concatenate([np.arange(start), np.arange(size, len(items)), np.arange(start + len(where), size)])
        )


def delete_slice(items: Any, where: Any) -> None:
    stays = np.ones(len(items), bool)
    for at in where:
        stays[at] = False
    keep(items, np.nonzero(stays)[0])


def compared(op: Any, first: Any, second: Any) -> Any:
    """An order of two lists or two tuples."""
    for x, y in zip(first, second, strict=False):
        if not matches(x, y):
            return op(x, y)
    return op(len(first), len(second))


def are_equal(first: Any, second: Any) -> bool:
    if len(first) != len(second):
        return False
    for x, y in zip(first, second, strict=False):
        if not matches(x, y):
            return False
    return True


# Sorting


@defines("sorted", home="builtins")
def _sorted(items: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
    result = list(unordered(items) if key is None else items)
    _sort(result, key=key, reverse=reverse)
    return result


@defines("list.sort", home="builtins")
def _sort(items: Any, /, *, key: Any = None, reverse: Any = False) -> None:
    keys = items if key is None else [key(item) for item in items]
    order = sorting(keys, reverse)
    keep(items, _merged_order(keys, reverse) if order is None else order)


def _merged_order(keys: Any, reverse: Any) -> Any:
    """Merges runs that double in length."""
    size, run = len(keys), 1
    order = np.arange(size)
    while run < size:
        merged = np.zeros(size, np.int64)
        for low in range(0, size, 2 * run):
            middle, high = min(low + run, size), min(low + 2 * run, size)
            left, right = low, middle
            for at in range(low, high):
                takes_right = left == middle
                if left < middle and right < high:
                    first, second = (left, right) if reverse else (right, left)
                    takes_right = less(keys[order[first]], keys[order[second]])
                merged[at] = order[right if takes_right else left]
                left, right = left + (not takes_right), right + takes_right
        order, run = merged, 2 * run
    return order


@defines("itemgetter", home="operator")
def _itemgetter(first: Any, /, *more: Any) -> Any:
    return lambda x: tuple([x[key] for key in (first, *more)]) if more else x[first]


# Deques


@defines("deque", home="collections")
def _deque(iterable: Any = (), maxlen: Any = None) -> Any:
    if maxlen is not None and not isinstance(maxlen, int):
        raise TypeError("maxlen must be an int")
    if maxlen is not None and maxlen < 0:
        raise ValueError("maxlen must be non-negative")
    items = made(deque, maxlen)
    extend(items, iterable)
    return items


@defines("deque.append", home="collections")
def _append(items: Any, x: Any, /) -> None:
    append(items, x)
    if items.maxlen is not None and len(items) > items.maxlen:
        pop(items, 0)


@defines("deque.appendleft", home="collections")
def _appendleft(items: Any, x: Any, /) -> None:
    insert(items, 0, x)
    if items.maxlen is not None and len(items) > items.maxlen:
        pop(items)


@defines("deque.extendleft", home="collections")
def _extendleft(items: Any, more: Any, /) -> None:
    for item in as_list(more) if isinstance(more, (list, deque)) else more:
        _appendleft(items, item)


@defines("deque.pop", home="collections")
def _pop(items: Any, /) -> Any:
    return pop(items)


@defines("deque.popleft", home="collections")
def _popleft(items: Any, /) -> Any:
    return pop(items, 0)


@defines("deque.insert", home="collections")
def _insert(items: Any, at: Any, x: Any, /) -> None:
    if items.maxlen is not None and len(items) == items.maxlen:
        raise IndexError("deque already at its maximum size")
    insert(items, at, x)


@defines("deque.rotate", home="collections")
def _rotate(items: Any, n: Any = 1, /) -> None:
    in_columns(items)
    size = len(items)
    if size > 1:
        right = int(n) % size
        if 2 * right <= size:
            for _ in range(right):
                insert(items, 0, pop(items))
        else:
            for _ in range(size - right):
                append(items, pop(items, 0))
