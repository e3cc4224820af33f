"""`itertools`, `iter` and `filter`. Each gives a generator. The length of the tuples that one gives must be known."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from pir.capture.library.primitives import other_than, resumable
from pir.capture.library.table import defines

_NONE = object()


@defines("iter", home="builtins")
def _iter(items: Any, /) -> Any:
    if isinstance(items, (list, range, np.ndarray)) or type(items) is tuple:
        return resumable(_rest(items, [0]))
    return (item for item in items)


def _rest(items: Any, position: Any) -> Any:
    while 0 <= position[0] < len(items):
        position[0] += 1
        yield items[position[0] - 1]
    position[0] = -1


@defines("filter", home="builtins")
def _filter(function: Any, items: Any, /) -> Any:
    return (item for item in items if (item if function is None else function(item)))


@defines("filterfalse", home="itertools")
def _filterfalse(function: Any, items: Any, /) -> Any:
    return (item for item in items if not (item if function is None else function(item)))


@defines("product", home="itertools")
def _product(*iterables: Any, repeat: Any = 1) -> Any:
    return _rows((), tuple([_pool(items) for items in iterables]) * repeat)


def _pool(items: Any) -> Any:
    """What cannot change while the generator runs."""
    return items if isinstance(items, range | tuple) else list(items)


def _rows(first: Any, pools: Any) -> Any:
    if not pools:
        yield first
    else:
        for item in pools[0]:
            yield from _rows((*first, item), pools[1:])


def _choices(pool: Any, r: Any, chosen: Any, gap: int | None) -> Any:
    """Each position is at least `gap` past the one before. Without a gap, they only differ."""
    if r < 0:
        raise ValueError("r must be non-negative")
    if len(chosen) == len((None,) * r):
        yield tuple([pool[at] for at in chosen])
    else:
        for at in range(chosen[-1] + gap if chosen and gap is not None else 0, len(pool)):
            if gap is not None or at not in chosen:
                yield from _choices(pool, r, (*chosen, at), gap)


@defines("combinations", home="itertools")
def _combinations(iterable: Any, r: Any) -> Any:
    return _choices(_pool(iterable), r, (), 1)


@defines("combinations_with_replacement", home="itertools")
def _combinations_with_replacement(iterable: Any, r: Any) -> Any:
    return _choices(_pool(iterable), r, (), 0)


@defines("permutations", home="itertools")
def _permutations(iterable: Any, r: Any = None) -> Any:
    pool = _pool(iterable)
    return _choices(pool, len(pool) if r is None else r, (), None)


@defines("accumulate", home="itertools")
def _accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    total = _NONE if initial is None else initial
    if initial is not None:
        yield initial
    for item in iterable:
        total = item if total is _NONE else (operator.add if func is None else func)(total, item)
        yield total


@defines("chain", home="itertools")
def _chain(*iterables: Any) -> Any:
    return _from_iterable(iterables)


@defines("chain.from_iterable", home="itertools")
def _from_iterable(iterables: Any, /) -> Any:
    return (item for items in iterables for item in items)


@defines("pairwise", home="itertools")
def _pairwise(iterable: Any, /) -> Any:
    last = _NONE
    for item in iterable:
        if last is not _NONE:
            yield other_than(last, _NONE), item
        last = item


@defines("count", home="itertools")
def _count(start: Any = 0, step: Any = 1) -> Any:
    while True:
        yield start
        start = start + step


@defines("repeat", home="itertools")
def _repeat(object: Any, times: Any = None) -> Any:
    return (object for _ in (_count() if times is None else range(times)))


@defines("cycle", home="itertools")
def _cycle(iterable: Any, /) -> Any:
    pool = _pool(iterable)
    while len(pool):
        yield from pool


@defines("islice", home="itertools")
def _islice(iterable: Any, first: Any, stop: Any = _NONE, step: Any = None, /) -> Any:
    start, stop = (0, first) if stop is _NONE else (first or 0, stop)
    step, at = 1 if step is None else step, 0
    if start < 0 or step < 1 or (stop is not None and stop < 0):
        raise ValueError("islice() takes no negative position, and a positive step")
    if stop is None or max(start, stop) > 0:
        for item in iterable:
            if at >= start and (stop is None or at < stop) and (at - start) % step == 0:
                yield item
            at += 1
            if stop is not None and at >= max(start, stop):
                break


@defines("starmap", home="itertools")
def _starmap(function: Any, iterable: Any, /) -> Any:
    return (function(*row) for row in iterable)


@defines("compress", home="itertools")
def _compress(data: Any, selectors: Any) -> Any:
    return (item for item, wanted in zip(data, selectors, strict=False) if wanted)


@defines("takewhile", home="itertools")
def _takewhile(predicate: Any, iterable: Any, /) -> Any:
    for item in iterable:
        if not predicate(item):
            break
        yield item


@defines("dropwhile", home="itertools")
def _dropwhile(predicate: Any, iterable: Any, /) -> Any:
    drops = True
    for item in iterable:
        drops = drops and bool(predicate(item))
        if not drops:
            yield item


@defines("zip_longest", home="itertools")
def _zip_longest(*iterables: Any, fillvalue: Any = None) -> Any:
    pools = [_pool(items) for items in iterables]
    for at in range(max([len(pool) for pool in pools], default=0)):
        yield tuple([pool[at] if at < len(pool) else fillvalue for pool in pools])
