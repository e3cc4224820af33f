"""`heapq` and `bisect`. They make the comparisons that CPython's do, so equal elements end in the same places."""

from __future__ import annotations

from typing import Any

from pir.capture.library.primitives import in_columns, less
from pir.capture.library.table import defines


def _rise(heap: Any, top: int, at: int, item: Any) -> None:
    """Moves a hole from `at` towards `top` while `item` is less than its parent, and puts `item` there."""
    while at > top:
        above = (at - 1) >> 1
        parent = heap[above]
        if not less(item, parent):
            break
        heap[at], at = parent, above
    heap[at] = item


def _sink(heap: Any, top: int, item: Any) -> None:
    """Puts `item` in the place of `heap[top]`. The hole first goes down to a leaf, along the lesser children."""
    at, child, size = top, top + top + 1, len(heap)
    while child < size:
        if child + 1 < size:
            child += not less(heap[child], heap[child + 1])
        heap[at] = heap[child]
        at, child = child, child + child + 1
    _rise(heap, top, at, item)


@defines("heappush", home="heapq")
def _heappush(heap: Any, item: Any, /) -> None:
    heap.append(item)
    in_columns(heap)
    _rise(heap, 0, len(heap) - 1, item)


@defines("heappop", home="heapq")
def _heappop(heap: Any, /) -> Any:
    in_columns(heap)
    least, last = heap[0], heap.pop()
    if heap:
        _sink(heap, 0, last)
    return least


@defines("heapreplace", home="heapq")
def _heapreplace(heap: Any, item: Any, /) -> Any:
    in_columns(heap)
    least = heap[0]
    _sink(heap, 0, item)
    return least


@defines("heappushpop", home="heapq")
def _heappushpop(heap: Any, item: Any, /) -> Any:
    return _heapreplace(heap, item) if heap and less(heap[0], item) else item


@defines("heapify", home="heapq")
def _heapify(heap: Any, /) -> None:
    in_columns(heap)
    for top in range(len(heap) // 2 - 1, -1, -1):
        _sink(heap, top, heap[top])


@defines("nsmallest", home="heapq")
def _nsmallest(n: Any, iterable: Any, key: Any = None) -> Any:
    return sorted(iterable, key=key)[: max(n, 0)]


@defines("nlargest", home="heapq")
def _nlargest(n: Any, iterable: Any, key: Any = None) -> Any:
    return sorted(iterable, key=key, reverse=True)[: max(n, 0)]


def _bisect(a: Any, x: Any, low: Any, high: Any, key: Any, after_equals: bool) -> int:
    if low < 0:
        raise ValueError("lo must be non-negative")
    low, high = int(low), len(a) if high is None else int(high)
    while low < high:
        middle = (low + high) >> 1
        other = a[middle] if key is None else key(a[middle])
        if not less(x, other) if after_equals else less(other, x):
            low = middle + 1
        else:
            high = middle
    return low


@defines("bisect_left", home="bisect")
def _bisect_left(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> int:
    return _bisect(a, x, lo, hi, key, False)


@defines("bisect_right", home="bisect")
def _bisect_right(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> int:
    return _bisect(a, x, lo, hi, key, True)


@defines("insort_left", home="bisect")
def _insort_left(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> None:
    a.insert(_bisect(a, x if key is None else key(x), lo, hi, key, False), x)


@defines("insort_right", home="bisect")
def _insort_right(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> None:
    a.insert(_bisect(a, x if key is None else key(x), lo, hi, key, True), x)
