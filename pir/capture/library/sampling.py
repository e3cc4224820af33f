"""What random generators do with items, given the positions that they draw."""

from __future__ import annotations

from typing import Any

import numpy as np


def chosen(items: Any, axis: Any, choice: Any, options: Any) -> Any:
    return np.take(items, choice(items.shape[axis], **options), axis)


def weighted(p: Any, uniform: Any) -> Any:
    totals = np.cumsum(p)
    return np.searchsorted(totals / totals[-1], uniform, side="right")


def between(a: Any, b: Any, uniform: Any) -> Any:
    return a + (b - a) * uniform


def permuted(x: Any, order: Any, axis: Any) -> Any:
    return np.take(x, order(x.shape[axis]), axis)


def shuffled(x: Any, order: Any, axis: Any) -> None:
    x[...] = permuted(x, order, axis)


def reordered(items: Any, positions: Any) -> None:
    for place, x in enumerate(picked(items, positions)):
        items[place] = x


def item(items: Any, position: Any) -> Any:
    return items[position]


def picked(items: Any, positions: Any) -> Any:
    return [items[int(position)] for position in positions]


def filled(out: Any, draw: Any, options: Any) -> Any:
    if "size" in options and options["size"] is not None:
        raise ValueError("in a jit function, random numbers take `out` or `size`, and not both")
    numbers = draw(**(options | {"size": out.shape}))
    if numbers.dtype != out.dtype:
        raise TypeError("`out` must have the dtype of the random numbers")
    out[...] = numbers
    return out
