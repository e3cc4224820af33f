"""Functions that write into an array that they are given."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.capture.library.parts import repeated
from pir.capture.library.table import defines


@defines("ndarray")
def _ndarray(shape: Any, dtype: Any = float) -> Any:
    return np.empty(shape, dtype)


@defines("ndarray.view")
def _view(a: Any) -> Any:
    return a[...]


def store_repeated(array: Any, key: Any, values: Any) -> None:
    """As `array.flat[key] = values` does, this repeats the values and does not broadcast them."""
    if np.ndim(values) == 0:
        array[key] = values
        return
    values, part = np.ravel(values), array[key]
    if np.ndim(part) == 0 and len(values) != 1:
        raise ValueError("one element cannot be set to several values")
    if len(values):
        array[key] = repeated(values, np.size(part)).reshape(np.shape(part))


@defines("put", "ndarray.put")
def _put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError("the mode must be 'raise', 'wrap' or 'clip'")
    ind = np.ravel(ind)
    if len(ind):
        if not a.size:
            raise IndexError("nothing can be put into an empty array")
        a.flat[ind % a.size if mode == "wrap" else np.clip(ind, 0, a.size - 1) if mode == "clip" else ind] = v


def _mask_for(a: Any, mask: Any) -> Any:
    if np.size(mask) != a.size:
        raise ValueError("the mask and the array must have the same size")
    return np.reshape(mask, a.shape).astype(bool)


def _refuse_unsafe_cast(values: Any, a: Any) -> None:
    if isinstance(values, np.ndarray) and not np.can_cast(values.dtype, a.dtype):
        raise TypeError("the values cannot be cast safely to the array's dtype")


@defines("putmask")
def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    mask = _mask_for(a, mask)
    _refuse_unsafe_cast(values, a)
    values = np.asarray(values, a.dtype)
    if values.ndim == 0:
        a[...] = np.where(mask, values, a)
    elif values.size:
        a[...] = np.where(mask, repeated(values.ravel(), a.size).reshape(a.shape), a)


@defines("place")
def _place(arr: Any, mask: Any, vals: Any) -> None:
    mask = _mask_for(arr, mask)
    _refuse_unsafe_cast(vals, arr)
    if mask.any() and not np.size(vals):
        raise ValueError("there are no values to place")
    arr.flat[mask.ravel()] = vals


@defines("fill_diagonal")
def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if a.ndim < 2:
        raise ValueError("the array must have at least two axes")
    if a.ndim > 2 and min(a.shape) != max(a.shape):
        raise ValueError("all axes must have the same length")
    if a.ndim == 2 and wrap:
        a.flat[:: a.shape[1] + 1] = val
    else:
        store_repeated(a, (np.arange(min(a.shape)),) * a.ndim, val)


@defines("put_along_axis")
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if indices.ndim != (1 if axis is None else arr.ndim):
        raise ValueError("the indices must have as many axes as the array")
    if indices.dtype.kind not in "iu":
        raise IndexError("the indices must be integers")
    if axis is None:
        arr.flat[indices] = np.broadcast_to(values, indices.shape)
        return
    key = [np.arange(size).reshape((size,) + (1,) * (arr.ndim - 1 - k)) for k, size in enumerate(arr.shape)]
    key[axis] = indices
    arr[tuple(key)] = values


def positions(a: Any, key: Any) -> Any:
    """Those in `a.flat` of the elements `a[key]`."""
    return np.asarray(np.arange(a.size).reshape(a.shape)[key])


def apply_at(ufunc: Any, a: Any, key: Any, *others: Any) -> None:
    """`ufunc.at`, one element after the other."""
    at = positions(a, key)
    columns = [np.broadcast_to(other, at.shape).ravel() for other in others]
    for k, position in enumerate(at.ravel()):
        a.flat[position] = ufunc(a.flat[position], *[column[k] for column in columns]).astype(a.dtype)
