"""How an array passes through an If or a While by reference, in a tracing that follows views.

A `Place` says where an array lies: in a cell from before the region, under a chain of views. The region then carries the
numbers in the views' keys, and a flag for each place if there are several, and not the elements. So in

    last = a[0]
    for i in range(1, n):
        a[i] += last
        last = a[i]

the loop carries `a` and the number of the row. Two buffers that a loop swaps stay where they are, and the flags swap.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pir.capture.objects import Array, Cell, Lost, View
from pir.capture.views import Pick, Shape, is_integer, like
from pir.dialects.building.value import Value
from pir.dialects.types import BOOL, I64, TensorType

if TYPE_CHECKING:
    from pir.capture.heap import Heap

MOST_PLACES, MOST_STEPS = 16, 6
"""With more, as when each trip transposes the last trip's view, the array is carried by value."""
_NUMBER = "#"
"""Stands for a number in a key's pattern."""


@dataclass(frozen=True)
class Place:
    root: Cell | None
    """None for an array that the region has made, whose elements it must carry."""
    steps: tuple[tuple[Any, np.dtype[Any], int], ...] = ()
    """For each view: the pattern of its key, its dtype and its rank."""
    numbers: tuple[int | None, ...] = ()
    """Those in the keys. None is one that only the run knows."""

    @property
    def pattern(self) -> tuple[Any, ...]:
        return self.root, self.steps


INSIDE = Place(None)
Places = tuple[Place, ...]
"""Empty for an array that is carried by value wherever it comes from."""


@dataclass(frozen=True)
class _Way:
    """One thing that an array may be."""

    flags: tuple[Value, ...]
    """It is this if they all hold."""
    root: Cell
    views: tuple[View, ...]


def _ways(x: Cell) -> list[_Way]:
    if isinstance(x, View):
        return [replace(way, views=(*way.views, x)) for way in _ways(x.base)]
    if isinstance(x, Pick):
        return [replace(way, flags=(flag, *way.flags)) for flag, option in x.options for way in _ways(option)]
    return [_Way((), x, ())]


def _pattern(key: Any, numbers: list[Any]) -> Any:
    if is_integer(key):
        numbers.append(key)
        return _NUMBER
    if isinstance(key, slice):
        return slice, *(_pattern(part, numbers) for part in (key.start, key.stop, key.step))
    if isinstance(key, Shape | tuple):
        return type(key), *(_pattern(part, numbers) for part in (key.sizes if isinstance(key, Shape) else key))
    return key


def _key(pattern: Any, numbers: Iterator[Any]) -> Any:
    if not isinstance(pattern, tuple):
        return next(numbers) if pattern == _NUMBER else pattern
    cls, parts = pattern[0], [_key(part, numbers) for part in pattern[1:]]
    return slice(*parts) if cls is slice else Shape(tuple(parts)) if cls is Shape else tuple(parts)


def _is_stretch(key: Any) -> bool:
    return isinstance(key, tuple) and len(key) == 1 and isinstance(key[0], slice) and key[0].step is None


def _steps(heap: Heap, way: _Way) -> list[tuple[Any, View]]:
    """Each view with its key. A slice of a slice becomes one, so that a loop with `x = x[1:]` has one place."""
    steps: list[tuple[Any, View]] = []
    is_lost = any(isinstance(heap.peek(view), Lost) for view in way.views[:1])
    for view in way.views:
        if is_lost or not _is_stretch(view.key):
            steps.append((view.key, view))
            continue
        whole = heap.peek(view.base)
        start = _length(heap, whole) - _length(heap, heap.part(whole, (slice(view.key[0].start, None),)))
        if steps and _is_stretch(steps[-1][0]):
            start = start + steps.pop()[0][0].start
        steps.append(((slice(start, start + _length(heap, heap.peek(view))),), view))
    return steps


def _length(heap: Heap, content: Any) -> Any:
    return heap.sizes(content)[0]


def _place_of(heap: Heap, way: _Way) -> tuple[Place, list[Any]]:
    """With its numbers as they are."""
    numbers: list[Any] = []
    steps = tuple((_pattern(key, numbers), view.dtype, view.ndim) for key, view in _steps(heap, way))
    return Place(way.root, steps, tuple(None if isinstance(n, Value) else int(n) for n in numbers)), numbers


def places_of(heap: Heap, x: Array, since: int) -> Places:
    """For a region that began at the tick `since`."""
    return _merged([_place_of(heap, way)[0] if way.root.born < since else INSIDE for way in _ways(x)])


def joined(a: Places, b: Places) -> Places:
    return _merged([*a, *b]) if a and b else ()


def _merged(places: list[Place]) -> Places:
    found: dict[Any, Place] = {}
    for place in places:
        pairs = zip(found.get(place.pattern, place).numbers, place.numbers, strict=True)
        found[place.pattern] = replace(place, numbers=tuple(m if m == n else None for m, n in pairs))
    if len(found) > MOST_PLACES or any(len(place.steps) > MOST_STEPS for place in places):
        return ()
    return tuple(found.values())


def are_references(places: Places) -> bool:
    return any(place != INSIDE for place in places)


def types_of(places: Places) -> Iterator[TensorType]:
    """Of all that is carried, but for the elements."""
    for place in places:
        if len(places) > 1:
            yield TensorType(BOOL, ())
        yield from itertools.repeat(TensorType(I64, ()), place.numbers.count(None))


def packed(heap: Heap, places: Places, x: Array | None) -> tuple[list[Value], list[Cell]]:
    """The values of `types_of`, and the roots that the region has made. None is an array that nothing will read."""
    b, values = heap.b, []
    by_pattern: dict[Any, list[tuple[Value, list[Any]]]] = {place.pattern: [] for place in places}
    roots, made = {place.root for place in places}, []
    for way in [] if x is None else _ways(x):
        place, numbers = _place_of(heap, way) if way.root in roots else (INSIDE, [])
        if place == INSIDE:
            made.append(way.root)
        holds = b.value(True)
        for i, flag in enumerate(way.flags):
            holds = holds & flag if i else flag
        by_pattern[place.pattern].append((holds, numbers))
    for place in places:
        ways = by_pattern[place.pattern] or [(b.value(False), [0] * len(place.numbers))]
        holds, numbers = ways[0][0], [_carried(heap, n) for n in ways[0][1]]
        for flag, others in ways[1:]:
            holds = holds | flag
            numbers = [b.where(flag, _carried(heap, m), n) for m, n in zip(others, numbers, strict=True)]
        if len(places) > 1:
            values.append(holds)
        values += [n for n, fixed in zip(numbers, place.numbers, strict=True) if fixed is None]
    return values, made


def _carried(heap: Heap, number: Any) -> Value:
    return heap.b.signed(Value(heap.b, number.ssa)) if isinstance(number, Value) else heap.b.value(int(number))


def unpacked(places: Places, values: Iterator[Value], inside: Cell | None) -> Array:
    """`inside` is the cell with the carried elements, if there is one."""
    options: list[tuple[Any, Array]] = []
    for place in places:
        flag = next(values) if len(places) > 1 else None
        numbers = iter([next(values) if n is None else n for n in place.numbers])
        x = inside if place.root is None else place.root
        assert isinstance(x, Array)
        for pattern, dtype, rank in place.steps:
            x = View(x, _key(pattern, numbers), like(dtype, rank))
        options.append((flag, x))
    return options[0][1] if len(options) == 1 else Pick(options)
