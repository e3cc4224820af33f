"""Making arrays of positions and coordinates, and walking over them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.capture.library.parts import along, axis_of, shape_of
from pir.capture.library.table import defines


def _spaced(key: Any) -> Any:
    """The numbers that a slice stands for. An imaginary step is their count, and then the stop is one of them."""
    start, step = 0 if key.start is None else key.start, 1 if key.step is None else key.step
    if isinstance(step, (complex, np.complexfloating)):
        return np.linspace(start, key.stop, int(abs(key.step)))
    return np.arange(start, key.stop, step)


def _grid_line(key: Any) -> Any:
    start, step = 0 if key.start is None else key.start, 1 if key.step is None else key.step
    if isinstance(step, (complex, np.complexfloating)):
        count = int(abs(key.step))
        return np.arange(count) * ((key.stop - start) / max(count - 1, 1)) + start
    dtype = np.result_type(0, start, key.stop, step)
    return np.arange(math.ceil((key.stop - start) / step), dtype=dtype) * step + start


@defines("ogrid")
def _ogrid(key: Any) -> Any:
    if isinstance(key, slice):
        return _grid_line(key) if isinstance(key.step, (complex, np.complexfloating)) else _spaced(key)
    lines = [_grid_line(own) for own in key]
    dtype = np.result_type(*lines)
    return tuple([along(line.astype(dtype), i, len(key)) for i, line in enumerate(lines)])


@defines("mgrid")
def _mgrid(key: Any) -> Any:
    return _ogrid(key) if isinstance(key, slice) else np.stack(np.broadcast_arrays(*_ogrid(key)))


def _joined(key: Any, shaped: Any, axis: int) -> Any:
    items = [_spaced(x) if isinstance(x, slice) else x for x in (key if isinstance(key, tuple) else (key,))]
    if isinstance(items[0], str):
        raise TypeError("in a jit function, np.r_ and np.c_ take no string; use np.concatenate")
    dtype = np.result_type(*[x if isinstance(x, (int, float, complex)) else np.asarray(x) for x in items])
    return np.concatenate([shaped(np.asarray(x, dtype)) for x in items], axis)


@defines("r_")
def _rows(key: Any) -> Any:
    return _joined(key, np.atleast_1d, 0)


@defines("c_")
def _columns(key: Any) -> Any:
    return _joined(key, lambda x: np.atleast_2d(x).T if x.ndim < 2 else x, -1)


@defines("indices")
def _indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    lines = tuple([along(np.arange(n, dtype=dtype), i, len(dimensions)) for i, n in enumerate(dimensions)])
    return lines if sparse else np.stack(np.broadcast_arrays(*lines))


@defines("fromfunction")
def _fromfunction(function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    return function(*[x.copy() for x in np.broadcast_arrays(*_indices(shape, dtype, True))], **kwargs)


@defines("ix_")
def _ix(*args: Any) -> Any:
    lines = [np.asarray(x) for x in args]
    if any([x.ndim != 1 for x in lines]):
        raise ValueError("np.ix_ takes vectors")
    return tuple([along(np.flatnonzero(x) if x.dtype == bool else x, i, len(args)) for i, x in enumerate(lines)])


@defines("meshgrid")
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    if not sparse:
        return np.meshgrid(*xi, indexing=indexing)
    axes = (1, 0, *range(2, len(xi))) if indexing == "xy" and len(xi) > 1 else range(len(xi))
    return tuple([along(np.ravel(x).copy(), axis, len(xi)) for x, axis in zip(xi, axes, strict=True)])


def _positions(shape: Any) -> Any:
    if len(shape) == 0:
        yield ()
    else:
        if shape[0] < 0:
            raise ValueError("a size is negative")
        for i in range(shape[0]):
            for rest in _positions(shape[1:]):
                yield (i, *rest)


@defines("ndindex")
def _ndindex(*shape: Any) -> Any:
    return _positions(shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape)


@defines("ndenumerate")
def _ndenumerate(arr: Any) -> Any:
    arr = np.asarray(arr)
    return ((position, arr[position]) for position in _positions(arr.shape))


@defines("triu_indices")
def _triu_indices(n: Any, k: Any = 0, m: Any = None) -> Any:
    return np.nonzero(~np.tri(n, m, k - 1, bool))


@defines("tril_indices")
def _tril_indices(n: Any, k: Any = 0, m: Any = None) -> Any:
    return np.nonzero(np.tri(n, m, k, bool))


@defines("triu_indices_from")
def _triu_indices_from(arr: Any, k: Any = 0) -> Any:
    rows, columns = arr.shape
    return _triu_indices(rows, k, columns)


@defines("tril_indices_from")
def _tril_indices_from(arr: Any, k: Any = 0) -> Any:
    rows, columns = arr.shape
    return _tril_indices(rows, k, columns)


@defines("diag_indices")
def _diag_indices(n: Any, ndim: int = 2) -> Any:
    return (np.arange(n),) * ndim


@defines("diag_indices_from")
def _diag_indices_from(arr: Any) -> Any:
    if arr.ndim < 2 or arr.shape != arr.shape[:1] * arr.ndim:
        raise ValueError("the array must have two axes or more, all of one size")
    return _diag_indices(len(arr), arr.ndim)


@defines("ravel_multi_index")
def _ravel_multi_index(multi_index: Any, dims: Any, mode: str = "raise", order: str = "C") -> Any:
    dims = shape_of(dims)
    if len(multi_index) != len(dims) or mode not in ("raise", "wrap", "clip") or order not in ("C", "F"):
        raise ValueError("np.ravel_multi_index takes an index for each size, and one mode")
    flat = np.intp(0)
    for axis in range(len(dims)) if order == "C" else reversed(range(len(dims))):
        i, size = np.asarray(multi_index[axis]), dims[axis]
        if kind_of(i.dtype) == "f":
            raise TypeError("an index must be an integer")
        i = i.astype(np.intp)
        if mode == "raise" and ((i < 0) | (i >= size)).any():
            raise ValueError("an index is out of range for the shape")
        flat = flat * size + (i % size if mode == "wrap" else np.clip(i, 0, size - 1))
    return flat


@defines("linspace")
def _linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    points = np.linspace(start, stop, num, endpoint, dtype=dtype)
    points = np.moveaxis(points, 0, axis_of(axis, points.ndim))
    if not retstep:
        return points
    gaps, span = num - 1 if endpoint else num, np.subtract(stop, start, dtype=np.result_type(start, stop, 1.0))
    return points, span / gaps if gaps > 0 else span * np.nan


@defines("logspace")
def _logspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None) -> Any:
    if np.ndim(base):
        raise TypeError("in a jit function, the base of np.logspace is one number")
    return np.asarray(np.power(base, np.linspace(start, stop, num, endpoint)), dtype)


@defines("geomspace")
def _geomspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None) -> Any:
    start, stop = np.asarray(start), np.asarray(stop)
    if (start == 0).any() or (stop == 0).any():
        raise ValueError("a geometric sequence cannot include zero")
    own = np.result_type(start, stop, 1.0, np.zeros((), dtype))
    start, stop = start.astype(own), stop.astype(own)
    sign = np.sign(start)
    points = _logspace(np.log10(start / sign), np.log10(stop / sign), num, endpoint) * sign
    steps = along(np.arange(num), 0, points.ndim)
    return np.asarray(np.where(steps == 0, start, np.where((steps == num - 1) & endpoint, stop, points)), dtype)


@defines("fromiter")
def _fromiter(iter: Any, dtype: Any, count: Any = -1) -> Any:
    items = []
    if count != 0:
        for item in iter:
            items.append(np.dtype(dtype).type(item))
            if len(items) == count:
                break
    if len(items) < count:
        raise ValueError("the iterator is too short")
    return np.array(items, dtype)
