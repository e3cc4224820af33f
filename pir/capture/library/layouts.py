"""Joining, splitting and rearranging arrays, and the options for their order in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.capture.library.parts import at, axes_of, axis_of, on_axis, part, repeated, resized, shape_of
from pir.capture.library.table import build, defines, each_kind, is_known
from pir.numpy.table import RULES


def _with(keyword: str) -> Callable[..., bool]:
    return lambda *args, **kwargs: keyword in kwargs


def _depth(arrays: Any) -> int:
    if isinstance(arrays, tuple):
        raise TypeError("np.block takes lists, and not tuples")
    return 1 + _depth(arrays[0]) if isinstance(arrays, list) else 0


def _highest_rank(arrays: Any) -> Any:
    return max([_highest_rank(x) for x in arrays]) if isinstance(arrays, list) else np.ndim(arrays)


def _blocks(arrays: Any, depth: int, rank: int) -> Any:
    if _depth(arrays) != depth:
        raise ValueError("the lists of np.block must all be nested equally deep")
    if depth == 0:
        return np.array(arrays, ndmin=rank)
    return np.concatenate([_blocks(x, depth - 1, rank) for x in arrays], -depth)


@defines("block")
def _block(arrays: Any) -> Any:
    return _blocks(arrays, _depth(arrays), max(_depth(arrays), _highest_rank(arrays)))


def _each(function: Any, arrays: Any) -> Any:
    return function(arrays[0]) if len(arrays) == 1 else tuple([function(x) for x in arrays])


@defines("atleast_1d")
def _atleast_1d(*arys: Any) -> Any:
    return _each(np.atleast_1d, arys)


@defines("atleast_2d")
def _atleast_2d(*arys: Any) -> Any:
    return _each(np.atleast_2d, arys)


@defines("atleast_3d")
def _atleast_3d(*arys: Any) -> Any:
    return _each(lambda x: np.asarray(x) if np.ndim(x) > 2 else np.atleast_2d(x)[:, :, None], arys)


@defines("dstack")
def _dstack(tup: Any) -> Any:
    return np.concatenate([_atleast_3d(x) for x in tup], 2)


@defines("row_stack")
def _row_stack(tup: Any) -> Any:
    return np.vstack(tup)


@defines("hsplit")
def _hsplit(ary: Any, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections, int(np.ndim(ary) > 1))


@defines("vsplit")
def _vsplit(ary: Any, indices_or_sections: Any) -> Any:
    if np.ndim(ary) < 2:
        raise ValueError("np.vsplit needs two axes or more")
    return np.split(ary, indices_or_sections)


@defines("dsplit")
def _dsplit(ary: Any, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections, 2)


@defines("squeeze", "ndarray.squeeze", over=lambda *args, **kwargs: len(args) == 1 and not kwargs)
def _squeeze(a: Any) -> Any:
    """If no size is known to be 1, the run decides the rank, and all that follows is compiled for each."""
    a = np.asarray(a) if isinstance(a, (list, tuple, int, float, complex)) else a
    if a.ndim == 0 or any([is_known(size) and size == 1 for size in a.shape]):
        return np.squeeze(a, None)
    return _without_ones(a, a.ndim - 1)


def _without_ones(a: Any, axis: int) -> Any:
    if axis < 0:
        return a
    return each_kind(_without_ones, np.squeeze(a, axis) if a.shape[axis] == 1 else a, axis - 1)


@defines("rollaxis")
def _rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    axis, start = axis_of(axis, a.ndim), start + a.ndim if start < 0 else start
    return np.moveaxis(a, axis, start - 1 if axis < start else start)


@defines("rot90")
def _rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    m = np.asarray(m)
    first, second = axes_of(tuple(axes), m.ndim)
    if first == second:
        raise ValueError("the axes must differ")
    if k % 2:
        return np.swapaxes(np.flip(m, second) if k % 4 == 1 else np.flip(m, first), first, second)
    return np.flip(m, (first, second)) if k % 4 else m[:]


@defines("resize")
def _resize(a: Any, new_shape: Any) -> Any:
    a, result = np.ravel(a), np.zeros(new_shape, np.asarray(a).dtype)
    return repeated(a, result.size).reshape(result.shape) if len(a) else result


@defines("diagflat")
def _diagflat(v: Any, k: Any = 0) -> Any:
    return np.diag(np.ravel(v), k)


def _as_positions(obj: Any, size: Any) -> Any:
    if isinstance(obj, slice):
        return np.arange(size)[obj]
    positions = np.asarray(obj)
    if kind_of(positions.dtype) == "f" and (isinstance(obj, np.ndarray) or positions.size):
        raise IndexError("positions must be integers")
    return positions if positions.dtype == bool else positions.astype(np.intp)


@defines("delete")
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    arr, axis = on_axis(arr, axis)
    size = arr.shape[axis]
    if isinstance(obj, (int, np.integer)) and not isinstance(obj, bool):
        if not -size <= obj < size:
            raise IndexError("the position is out of bounds for the axis")
        position = int(obj) % size
        return np.concatenate([part(arr, axis, 0, position), part(arr, axis, position + 1, None)], axis)
    keeps = np.ones(size, bool)
    keeps[np.atleast_1d(_as_positions(obj, size))] = False
    return arr[at(axis, keeps)]


@defines("insert")
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    arr, axis = on_axis(arr, axis)
    size = arr.shape[axis]
    positions = _as_positions(obj, size)
    if positions.ndim > 1 or positions.dtype == bool or ((positions < -size) | (positions > size)).any():
        raise IndexError("np.insert takes one position or a vector of them, within the axis")
    positions, values = np.where(positions < 0, positions + size, positions), np.asarray(values).astype(arr.dtype)
    if positions.ndim == 0 or len(positions) == 1:
        new, position = np.array(values, ndmin=arr.ndim), positions.sum()
        new = new if positions.ndim else np.moveaxis(new, 0, axis)
        new = np.broadcast_to(new, resized(arr.shape, axis, new.shape[axis]))
        return np.concatenate([part(arr, axis, 0, position), new, part(arr, axis, position, None)], axis)
    whole = np.concatenate([np.broadcast_to(values, resized(arr.shape, axis, len(positions))), arr], axis)
    return np.take(whole, np.argsort(np.concatenate([positions, np.arange(size)])), axis)


@defines("trim_zeros")
def _trim_zeros(filt: Any, trim: str = "fb") -> Any:
    if not isinstance(filt, np.ndarray) or filt.ndim != 1:
        raise TypeError("in a jit function, np.trim_zeros takes a vector")
    found = np.flatnonzero(filt)
    start, stop = (int(found[0]), int(found[-1]) + 1) if len(found) else (len(filt), 0)
    return filt[start if "f" in trim.lower() else 0 : stop if "b" in trim.lower() else len(filt)]


_pad_with_one_value = RULES["numpy.pad"].build


@defines("pad", over=_with("constant_values"))
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    array = np.asarray(array)
    if mode != "constant":
        raise ValueError("only the mode 'constant' takes `constant_values`")
    if np.ndim(constant_values) == 0:
        return build(_pad_with_one_value, array, pad_width, constant_values=constant_values)
    widths, values = np.broadcast_to(pad_width, (array.ndim, 2)), np.broadcast_to(constant_values, (array.ndim, 2))
    for axis in range(array.ndim):
        ends = [np.full(resized(array.shape, axis, widths[axis, i]), values[axis, i], array.dtype) for i in (0, 1)]
        array = np.concatenate([ends[0], array, ends[1]], axis)
    return array


# An array in Fortran's order is the transpose of one in C's.


def _is_fortran(order: Any) -> bool:
    if order not in ("C", "F", None):
        raise ValueError("in a jit function, this takes the order 'C' or 'F'")
    return order == "F"


@defines("zeros", "empty")
def _zeros(shape: Any, dtype: Any = float, order: Any = "C") -> Any:
    return np.zeros(shape_of(shape)[::-1], dtype).T if _is_fortran(order) else np.zeros(shape, dtype)


@defines("ones")
def _ones(shape: Any, dtype: Any = None, order: Any = "C") -> Any:
    return np.ones(shape_of(shape)[::-1], dtype).T if _is_fortran(order) else np.ones(shape, dtype)


@defines("copy", "ndarray.copy")
def _copy(a: Any, order: Any = "K") -> Any:
    return np.copy(np.transpose(a)).T if order == "F" else np.copy(a)


@defines("array", over=_with("copy"))
def _array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", subok: Any = False, ndmin: int = 0
) -> Any:
    x = _copy(np.array(object, dtype), order) if copy else np.asarray(object, dtype)
    if not copy and order not in ("K", "A", None):
        raise ValueError("whether this copies depends on the array's layout, which a program cannot tell")
    return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x


@defines("astype", "ndarray.astype", over=_with("copy"))
def _astype(x: Any, /, dtype: Any, *, copy: Any = True) -> Any:
    return x.astype(dtype) if copy or x.dtype != dtype else x


@defines("ascontiguousarray")
def _ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return np.ascontiguousarray(np.asarray(a, dtype))


@defines("asfortranarray")
def _asfortranarray(a: Any, dtype: Any = None) -> Any:
    return np.ascontiguousarray(np.asarray(a, dtype).T).T


@defines("asarray_chkfinite")
def _asarray_chkfinite(a: Any, dtype: Any = None) -> Any:
    a = np.asarray(a, dtype)
    if not np.isfinite(a).all():
        raise ValueError("an array has an inf or a NaN")
    return a


@defines("ravel", "ndarray.ravel")
def _ravel(a: Any, order: Any = "C") -> Any:
    return np.ravel(np.transpose(a) if _is_fortran(order) else a)


@defines("ndarray.flatten")
def _flatten(a: Any, order: Any = "C") -> Any:
    return (a.T if _is_fortran(order) else a).flatten()


@defines("reshape")
def _reshape(a: Any, /, shape: Any = None, order: Any = "C", *, newshape: Any = None) -> Any:
    shape = newshape if shape is None else shape
    return np.transpose(a).reshape(shape_of(shape)[::-1]).T if _is_fortran(order) else np.reshape(a, shape)


@defines("ndarray.reshape")
def _reshape_method(a: Any, /, *shape: Any, order: Any = "C") -> Any:
    return _reshape(a, shape[0] if len(shape) == 1 else shape, order)


@defines("result_type")
def _result_type(*arrays_and_dtypes: Any) -> Any:
    def known(x: Any) -> Any:
        if isinstance(x, (np.ndarray, np.generic)):
            return x.dtype
        return type(x)(0) if isinstance(x, (int, float, complex)) else x

    return np.result_type(*[known(x) for x in arrays_and_dtypes])


@defines("iterable")
def _iterable(y: Any) -> Any:
    if isinstance(y, np.ndarray):
        return y.ndim > 0
    return isinstance(y, Iterable)


@defines("asarray", "asanyarray")
def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    if copy:
        return _array(a, dtype, order=order or "K")
    a = np.asarray(a, dtype)
    if order in (None, "K", "A") or a.ndim == 0:
        return a
    return _asfortranarray(a) if _is_fortran(order) else np.ascontiguousarray(a)
