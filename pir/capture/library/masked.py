"""Reductions with `where=`. Each takes the function without it, and then that function's arguments."""

from __future__ import annotations

from typing import Any

import numpy as np


def _filled(a: Any, where: Any, neutral: Any) -> Any:
    a = np.asarray(a)
    return np.where(np.broadcast_to(where, a.shape), a, np.asarray(neutral, a.dtype))


def from_zero(function: Any, where: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    return function(_filled(a, where, 0), *args, **kwargs)


def from_one(function: Any, where: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    return function(_filled(a, where, 1), *args, **kwargs)


def extreme(function: Any, where: Any, a: Any, *args: Any, initial: Any = None, **kwargs: Any) -> Any:
    if initial is None:
        raise ValueError("a maximum or a minimum with `where` needs `initial`")
    return function(_filled(a, where, initial), *args, initial=initial, **kwargs)


def mean(function: Any, where: Any, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = np.asarray(a)
    dtype = a.dtype if a.dtype.kind in "fc" else np.dtype(np.float64)
    count = np.broadcast_to(where, a.shape).sum(axis, keepdims=keepdims)
    wide = _filled(a, where, 0).astype(np.float32 if dtype == np.float16 else dtype)
    return (wide.sum(axis, keepdims=keepdims) / count).astype(dtype)


def variance(function: Any, where: Any, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    squares = np.abs(_filled(a - mean(np.mean, where, a, axis, keepdims=True), where, 0)) ** 2
    count = np.broadcast_to(where, squares.shape).sum(axis, keepdims=keepdims)
    return (squares.sum(axis, keepdims=keepdims) / np.maximum(count - ddof, 0)).astype(squares.dtype)


def deviation(function: Any, where: Any, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return np.sqrt(variance(np.var, where, a, axis, ddof=ddof, keepdims=keepdims))
