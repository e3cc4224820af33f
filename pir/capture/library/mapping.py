"""Functions that call the user's function on each element or row."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pir.capture.library.parts import axis_of
from pir.capture.library.table import defines, each_kind


@defines("apply_along_axis")
def _apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    arr = np.asarray(arr)
    axis = axis_of(axis, arr.ndim)
    lines = np.moveaxis(arr, axis, -1)
    others = lines.shape[:-1]
    if math.prod(others) == 0:
        raise ValueError("np.apply_along_axis needs at least one line of the array")
    first = np.asarray(func1d(lines[(0,) * len(others)], *args, **kwargs))
    results = np.zeros((math.prod(others), *first.shape), first.dtype)
    results[0] = first
    for i in range(1, len(results)):
        results[i] = func1d(lines[np.unravel_index(i, others) if others else ()], *args, **kwargs)
    rank = len(others) + first.ndim
    return results.reshape(others + first.shape).transpose(
        [*range(axis), *range(len(others), rank), *range(axis, len(others))]
    )


def on_elements(function: Any, otypes: Any, args: Any, kwargs: Any) -> Any:
    """The function gets Python's numbers. Without `otypes`, the dtypes are those of its first result."""
    arrays = np.broadcast_arrays(*args, *kwargs.values())
    shape, lines = arrays[0].shape, [x.ravel() for x in arrays]

    def result(items: Any) -> Any:
        found = function(*items[: len(args)], **dict(zip(kwargs, items[len(args) :], strict=True)))
        return found if isinstance(found, tuple) else (found,)

    def filled(dtypes: Any) -> Any:
        outs = [np.zeros(len(lines[0]), dtype) for dtype in dtypes]
        for i in range(len(lines[0])):
            for out, x in zip(outs, result([line[i].item() for line in lines]), strict=True):
                out[i] = x
        return outs[0].reshape(shape) if len(outs) == 1 else tuple([out.reshape(shape) for out in outs])

    if otypes is not None:
        return filled(otypes)
    if len(lines[0]) == 0:
        raise ValueError("a vectorized function needs `otypes` for empty arrays")
    return each_kind(lambda *first: filled([np.asarray(x).dtype for x in first]), *result([x[0] for x in lines]))


@defines("vectorize")
def _vectorize(pyfunc: Any, otypes: Any = None, doc: Any = None, *, cache: bool = False) -> Any:
    return lambda *args, **kwargs: on_elements(pyfunc, otypes, args, kwargs)


def call_vectorized(vectorized: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call of what `np.vectorize` has made outside the jit function."""
    if vectorized.signature is not None:
        raise TypeError("in a jit function, np.vectorize takes no signature")
    return on_elements(vectorized.pyfunc, vectorized.otypes, args, kwargs)


def as_ufunc(function: Any, dtypes: Any, args: Any) -> Any:
    """For `numba.vectorize`. The last of `dtypes` is the result's, and each is None if it is not declared."""
    arrays = np.broadcast_arrays(*[np.asarray(x, dtype) for x, dtype in zip(args, dtypes[:-1], strict=True)])
    lines = [x.ravel() for x in arrays]
    results = [function(*[line[i] for line in lines]) for i in range(len(lines[0]))]
    return np.array(results, dtypes[-1]).reshape(arrays[0].shape)[()]


@defines("List", home="numba.typed")
def _typed_list(items: Any = ()) -> Any:
    return list(items)


@defines("List.empty_list", home="numba.typed")
def _empty_list(item_type: Any) -> Any:
    return []


@defines("Dict", "Dict.empty", home="numba.typed")
def _typed_dict(key_type: Any = None, value_type: Any = None) -> Any:
    return {}
