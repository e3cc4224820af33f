"""A slice of a slice of an array, as that array and the bounds of the part.

A recursion that writes to ever smaller parts, as in `sort(a[:p])`, passes these, and so writes the array where it lies.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from pir.capture.heap import Heap
from pir.capture.objects import Array, Scalar, View
from pir.capture.views import like
from pir.dialects.building.value import Value


class Bounded(NamedTuple):
    whole: Array
    starts: tuple[Scalar, ...]
    stops: tuple[Scalar, ...]


def is_slice(x: Any) -> bool:
    """Whether `x` is a view that keeps all axes, and takes no steps."""
    if not (isinstance(x, View) and type(x.key) is tuple):
        return False
    return all(isinstance(entry, slice) and entry.step is None for entry in x.key)


def bounded(heap: Heap, x: Any) -> Any:
    """Anything but an array stays as it is."""
    if not isinstance(x, Array):
        return x
    whole, bounds = _located(heap, x)
    starts, stops = (tuple(Scalar(pair[side], True) for pair in bounds) for side in (0, 1))
    return Bounded(whole, starts, stops)


def viewed(heap: Heap, x: Any) -> Any:
    """Undoes `bounded`."""
    if type(x) is not Bounded:
        return x
    key = tuple(slice(heap.value(start), heap.value(stop)) for start, stop in zip(x.starts, x.stops, strict=True))
    return View(x.whole, key, like(x.whole.dtype, x.whole.ndim))


def _located(heap: Heap, x: Array) -> tuple[Array, list[tuple[Value, Value]]]:
    b = heap.b
    if not (isinstance(x, View) and is_slice(x)):
        return x, [(b.value(0), b.size_value(size)) for size in heap.sizes(heap.read(x))]
    whole, bounds = _located(heap, x.base)

    def position(number: Any, low: Value, high: Value) -> Value:
        offset = b.size_value(Value(b, number.ssa) if isinstance(number, Value) else number)
        return b.where(offset < 0, b.maximum(high + offset, low), low + b.minimum(offset, high - low))

    for axis, entry in enumerate(x.key):
        low, high = bounds[axis]
        start = low if entry.start is None else position(entry.start, low, high)
        stop = high if entry.stop is None else b.maximum(position(entry.stop, low, high), start)
        bounds[axis] = start, stop
    return whole, bounds
