"""An outside array that is a transpose or a slice of another. A run would copy it, so it is given the other instead."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from pir.capture.leaves import ARRAYS
from pir.dialects.building.value import Value


class Window(NamedTuple):
    """Where an array lies in the memory that it is a part of. All is counted in elements."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    total: int


def _whole(x: np.ndarray) -> np.ndarray | None:
    """The nearest array without gaps that `x` is a view of. NumPy's stride tricks put an object of their own in between."""
    whole: Any = x
    while whole is not None and not (isinstance(whole, np.ndarray) and whole.flags.forc):
        whole = getattr(whole, "base", None)
    return whole


def memory_of(x: np.ndarray) -> np.ndarray:
    """What an array that has a window is a part of, as a vector."""
    memory = np.asarray(_whole(x)).ravel("K")
    if memory.dtype != x.dtype:
        memory = memory.view(np.uint8)[: memory.nbytes - memory.nbytes % x.itemsize].view(x.dtype)
    if not x.flags.writeable:
        memory.flags.writeable = False
    return memory


def window_of(x: Any) -> Window | None:
    """That of an array which is not row-major."""
    if type(x) not in ARRAYS or x.flags.c_contiguous or not x.flags.aligned or not x.dtype.isnative:
        return None
    whole = _whole(x)
    if whole is None or whole.dtype.hasobject:
        return None
    distances = x.ctypes.data - whole.ctypes.data, *x.strides
    if any(distance % x.itemsize for distance in distances):
        return None
    offset, *strides = (distance // x.itemsize for distance in distances)
    return Window(x.dtype, x.shape, tuple(strides), offset, whole.nbytes // x.itemsize)


class Cut(NamedTuple):
    """A window as `memory.reshape(box)[slices]`, whose axes are then those in `order`."""

    box: list[int]
    slices: list[slice]
    order: list[int]


def cut_of(window: Window) -> Cut | None:
    """None if no slice gives the window, as when its rows overlap."""
    shape, strides = window.shape, window.strides
    order = sorted((i for i in range(len(shape)) if shape[i] > 1 and strides[i]), key=lambda i: -abs(strides[i]))
    if not order:  # one element, broadcast
        is_inside = 0 <= window.offset < window.total
        return Cut([window.total], [slice(window.offset, window.offset + 1)], order) if is_inside else None
    cut, size = Cut([], [], order), window.total
    lowest = window.offset + sum(min(0, (shape[i] - 1) * strides[i]) for i in order)
    for axis in order:
        pitch = 1 if axis == order[-1] else math.gcd(strides[axis], size)
        step = abs(strides[axis]) // pitch
        first, lowest = divmod(lowest, pitch)
        last = first + (shape[axis] - 1) * step
        if first < 0 or last >= size // pitch:
            return None
        cut.box.append(size // pitch)
        if strides[axis] > 0:
            cut.slices.append(slice(first, last + 1, step))
        else:
            cut.slices.append(slice(last, first - 1 if first else None, -step))
        size = pitch
    return cut


def viewed(memory: Value, window: Window, cut: Cut) -> Value:
    b = memory.builder
    x = b.slice(memory.reshape(cut.box), dict(enumerate(cut.slices)))
    if not cut.order:
        return b.broadcast_to(x, window.shape)
    x = b.transpose(x, [cut.order.index(axis) for axis in sorted(cut.order)])
    others = [axis for axis in range(len(window.shape)) if axis not in cut.order]
    return b.broadcast_to(b.unsqueeze(x, others), window.shape) if others else x
