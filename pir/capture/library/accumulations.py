"""The methods of ufuncs that have no op, as loops along the axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.capture.library.parts import axis_of, on_axis, resized
from pir.capture.library.table import defines

_REDUCED = "bitwise_and bitwise_or bitwise_xor divide fmax fmin gcd hypot lcm logical_xor subtract".split()
_ACCUMULATED = [*_REDUCED, "logaddexp", "logical_and", "logical_or"]


def _dtype_of(ufunc: np.ufunc, x: Any) -> Any:
    return ufunc(np.ones(1, x.dtype), np.ones(1, x.dtype)).dtype


def _enter_reduce(name: str, ufunc: np.ufunc) -> None:
    @defines(f"{name}.reduce")
    def reduce(array: Any, axis: Any = 0) -> Any:
        array, axis = on_axis(array, axis)
        rows = np.moveaxis(array, axis, 0)
        dtype = _dtype_of(ufunc, array)
        if len(rows) == 0:
            if ufunc.identity is None:
                raise ValueError("this ufunc has no result for an empty array")
            return np.full(rows.shape[1:], ufunc.identity).astype(dtype)[()]
        if name in ("fmax", "fmin") and np.issubdtype(dtype, np.floating):
            numbers = np.where(np.isnan(rows), -np.inf if name == "fmax" else np.inf, rows)
            extremes = numbers.max(0) if name == "fmax" else numbers.min(0)
            return np.where(np.isnan(rows).all(0), np.nan, extremes)[()]
        total = rows[0].astype(dtype)
        for row in rows[1:]:
            total = ufunc(total, row)
        return total


def _enter_accumulate(name: str, ufunc: np.ufunc) -> None:
    @defines(f"{name}.accumulate")
    def accumulate(array: Any, axis: int = 0) -> Any:
        rows = np.moveaxis(np.asarray(array), axis, 0)
        totals = rows.astype(_dtype_of(ufunc, rows))
        for i in range(1, len(rows)):
            totals[i] = ufunc(totals[i - 1], totals[i])
        return np.moveaxis(totals, 0, axis)


def _enter_reduceat(name: str, ufunc: np.ufunc) -> None:
    @defines(f"{name}.reduceat")
    def reduceat(array: Any, indices: Any, axis: int = 0) -> Any:
        rows, starts = np.moveaxis(np.asarray(array), axis, 0), np.asarray(indices)
        if ((starts < 0) | (starts >= len(rows))).any():
            raise IndexError("an index is out of bounds for the axis")
        totals = np.zeros((len(starts), *rows.shape[1:]), ufunc.reduce(np.ones(2, rows.dtype)).dtype)
        for i in range(len(starts)):
            start, stop = int(starts[i]), int(starts[i + 1]) if i + 1 < len(starts) else len(rows)
            totals[i] = ufunc.reduce(rows[start : max(stop, start + 1)])
        return np.moveaxis(totals, 0, axis)


for _name in _REDUCED:
    _enter_reduce(_name, getattr(np, _name))
for _name in _ACCUMULATED:
    _enter_accumulate(_name, getattr(np, _name))
for _name in ("add", "multiply", "maximum", "minimum"):
    _enter_reduceat(_name, getattr(np, _name))


@defines("cumulative_sum")
def _cumulative_sum(x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False) -> Any:
    if axis is None and np.ndim(x) > 1:
        raise ValueError("an array of several axes needs `axis`")
    totals = np.cumsum(x, axis, dtype)
    axis = axis_of(axis or 0, totals.ndim)
    start = np.zeros(resized(totals.shape, axis, 1), totals.dtype)
    return np.concatenate([start, totals], axis) if include_initial else totals
