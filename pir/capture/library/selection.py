"""Choosing elements: by conditions, by their order, and as members of sets."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.capture.library.parts import axis_of, on_axis
from pir.capture.library.table import build, defines
from pir.compose.selection import unique
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value


@defines("select")
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist) or len(condlist) == 0:
        raise ValueError("np.select needs as many choices as conditions, and at least one")
    choices = [x if isinstance(x, (int, float, complex)) else np.asarray(x) for x in (*choicelist, default)]
    result = np.asarray(default, np.result_type(*choices))
    for condition, choice in zip(condlist[::-1], choices[-2::-1], strict=True):
        if np.asarray(condition).dtype != bool:
            raise TypeError("a condition of np.select must be of bools")
        result = np.where(condition, choice, result)
    return result


@defines("piecewise")
def _piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    x = np.asarray(x)
    if not isinstance(condlist, (list, tuple)):
        condlist = [condlist]
    conditions = [np.asarray(condition, bool) for condition in condlist]
    if len(funclist) == len(conditions) + 1:
        conditions.append(np.asarray(~np.any(conditions, 0)))
    result = np.zeros_like(x)
    for condition, piece in zip(conditions, funclist, strict=True):
        if not callable(piece):
            result[condition] = piece
        elif condition.any():
            result[condition] = piece(x[condition], *args, **kw)
    return result


@defines("choose", "ndarray.choose")
def _choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    a, count = np.asarray(a), len(choices)
    if a.dtype.kind not in "biu" or mode not in ("raise", "wrap", "clip"):
        raise TypeError("np.choose takes integers, and the mode 'raise', 'wrap' or 'clip'")
    a = a.astype(np.intp)
    if mode == "raise" and ((a < 0) | (a >= count)).any():
        raise ValueError("an entry of np.choose names no choice")
    a, result = a % count if mode == "wrap" else np.clip(a, 0, count - 1), choices[0]
    for i in range(count):
        result = np.where(a == i, choices[i], result)
    return result[()]


@defines("compress")
def _compress(condition: Any, a: Any, axis: Any = None) -> Any:
    if np.ndim(condition) != 1:
        raise ValueError("the condition must be a vector")
    return np.take(a, np.flatnonzero(condition), axis)


@defines("ndarray.compress")
def _compress_method(a: Any, condition: Any, axis: Any = None) -> Any:
    return _compress(condition, a, axis)


@defines("extract")
def _extract(condition: Any, arr: Any) -> Any:
    return np.take(arr, np.flatnonzero(condition))


# A sorted array is partitioned at every position, and a sort of which only a part is read does not sort the rest.


def _check_positions(kth: Any, size: Any) -> None:
    kth = np.asarray(kth)
    if kth.dtype.kind not in "iu":
        raise TypeError("`kth` must be of integers")
    if size and ((kth < -size) | (kth >= size)).any():
        raise ValueError("`kth` is out of bounds")


@defines("partition")
def _partition(a: Any, kth: Any, axis: Any = -1) -> Any:
    a, axis = on_axis(a, axis)
    _check_positions(kth, a.shape[axis])
    return np.sort(a, axis)


@defines("argpartition", "ndarray.argpartition")
def _argpartition(a: Any, kth: Any, axis: Any = -1) -> Any:
    a, axis = on_axis(a, axis)
    _check_positions(kth, a.shape[axis])
    return np.argsort(a, axis)


@defines("ndarray.partition")
def _partition_in_place(a: Any, kth: Any, axis: int = -1) -> None:
    a[...] = _partition(a, kth, axis)


@defines("lexsort")
def _lexsort(keys: Any, axis: int = -1) -> Any:
    order = np.argsort(keys[0], axis)
    for i in range(1, len(keys)):
        if np.shape(keys[i]) != order.shape:
            raise ValueError("all keys must have one shape")
        order = np.take_along_axis(order, np.argsort(np.take_along_axis(np.asarray(keys[i]), order, axis), axis), axis)
    return order


@defines("searchsorted", "ndarray.searchsorted")
def _searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    return np.searchsorted(a if sorter is None else np.asarray(a)[sorter], v, side)


def _unique_slices(b: Builder, x: Value, axis: int) -> tuple[Value, ...]:
    return tuple(unique(b, x, axis))


@defines("unique")
def _unique(
    ar: Any, return_index: Any = False, return_inverse: Any = False, return_counts: Any = False, axis: Any = None
) -> Any:
    ar = np.asarray(ar)
    if axis is None or (ar.ndim == 1 and axis_of(axis, 1) == 0):
        return np.unique(ar, return_index, return_inverse, return_counts)
    if (ar != ar).any():
        raise ValueError("in a jit function, np.unique along an axis takes no NaN")
    values, *extras = build(_unique_slices, ar, axis_of(axis, ar.ndim))
    asked = [x for x, wanted in zip(extras, (return_index, return_inverse, return_counts), strict=True) if wanted]
    return (values, *asked) if asked else values


@defines("isin")
def _isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    return np.isin(element, test_elements, invert=invert)


@defines("in1d")
def _in1d(ar1: Any, ar2: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    return np.isin(np.ravel(ar1), ar2, invert=invert)


@defines("union1d")
def _union1d(ar1: Any, ar2: Any) -> Any:
    return np.unique(np.concatenate([np.ravel(ar1), np.ravel(ar2)]))


@defines("setdiff1d")
def _setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    ar1 = np.ravel(ar1) if assume_unique else np.unique(ar1)
    return ar1[np.isin(ar1, ar2, invert=True)]


@defines("setxor1d")
def _setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    return np.sort(np.concatenate([_setdiff1d(ar1, ar2), _setdiff1d(ar2, ar1)]))


@defines("intersect1d")
def _intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Any:
    (first, in_first), (second, in_second) = np.unique(ar1, True), np.unique(ar2, True)
    shared = np.isin(first, second)
    values = first[shared].astype(np.result_type(first, second))
    return (values, in_first[shared], in_second[np.isin(second, first)]) if return_indices else values
