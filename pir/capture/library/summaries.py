"""Statistics: NumPy's that skip NaN, and those of Python's `statistics`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pir.capture.library.parts import axes_of, floating
from pir.capture.library.table import defines


@defines("nanvar")
def _nanvar(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    a = floating(np.asarray(a, dtype))
    gaps = np.where(np.isnan(a), 0, a - np.nanmean(a, axis, keepdims=True))
    freedom = np.sum(~np.isnan(a), axis, keepdims=keepdims) - ddof
    squares = np.sum(abs(gaps) ** 2, axis, keepdims=keepdims)
    return np.where(freedom > 0, squares / freedom, np.nan).astype(squares.dtype)[()]


@defines("nanstd")
def _nanstd(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return np.sqrt(_nanvar(a, axis, dtype, ddof=ddof, keepdims=keepdims))


def _with(a: Any, stand_in: Any) -> Any:
    a = np.asarray(a)
    return np.where(np.isnan(a), stand_in, a) if a.dtype.kind in "fc" else a


@defines("nanprod")
def _nanprod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return np.prod(_with(a, 1), axis, dtype, keepdims=keepdims)


@defines("nancumsum")
def _nancumsum(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return np.cumsum(_with(a, 0), axis, dtype)


@defines("nancumprod")
def _nancumprod(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return np.cumprod(_with(a, 1), axis, dtype)


def _position(find: Any, a: Any, stand_in: float, axis: Any, keepdims: bool) -> Any:
    if np.isnan(a).all(axis).any():
        raise ValueError("a slice is all NaN")
    return find(_with(a, stand_in), axis, keepdims=keepdims)


@defines("nanargmax")
def _nanargmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _position(np.argmax, a, -np.inf, axis, keepdims)


@defines("nanargmin")
def _nanargmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _position(np.argmin, a, np.inf, axis, keepdims)


def _neighbours(a: Any, q: Any, axis: Any, keepdims: bool) -> Any:
    """The numbers just below and just above each quantile, and how far it is from the one to the other."""
    axes = axes_of(axis, a.ndim)
    others = [i for i in range(a.ndim) if i not in axes]
    kept = [1 if i in axes else a.shape[i] for i in (range(a.ndim) if keepdims else others)]
    rows = a.transpose([*axes, *others]).reshape([math.prod([a.shape[i] for i in axes]), *kept])
    rows = np.sort(rows, 0) if len(rows) else np.full([1, *kept], np.nan, a.dtype)
    last = np.maximum(np.sum(~np.isnan(rows), 0) - 1, 0)
    position = np.reshape(q, [np.size(q), *[1] * len(kept)]) * last
    below, shape = np.floor(position).astype(np.intp), (*np.shape(q), *kept)
    low, high = np.take_along_axis(rows, below, 0), np.take_along_axis(rows, np.ceil(position).astype(np.intp), 0)
    return low.reshape(shape), high.reshape(shape), (position - below).reshape(shape)


@defines("nanmedian")
def _nanmedian(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    low, high, share = _neighbours(floating(a), 0.5, axis, keepdims)
    return np.where(share == 0, low, (low + high) / 2)[()]


@defines("nanquantile")
def _nanquantile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a, shares = floating(a), np.asarray(q, float)
    if not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError("`q` is out of its range")
    low, high, share = _neighbours(a, shares, axis, keepdims)
    dtype = a.dtype if type(q) in (int, float) else np.result_type(a, floating(q))
    return np.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share)).astype(dtype)[()]


@defines("nanpercentile")
def _nanpercentile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _nanquantile(a, (q if type(q) in (int, float) else np.asarray(q)) / 100, axis, keepdims=keepdims)


# Python's own give the type of their items.


def _items(data: Any, fewest: int = 1) -> Any:
    items = list(data)
    if len(items) < fewest:
        raise ValueError("there are too few data points")
    return items


def _like(item: Any, x: float) -> Any:
    if isinstance(item, np.integer):
        raise TypeError("`statistics` truncates the results for NumPy's integers; use NumPy's own function")
    return type(item)(x) if isinstance(item, np.floating) else x


def _are_whole(items: Any) -> Any:
    return all(isinstance(x, int) for x in items)


@defines("fmean", home="statistics")
def _fmean(data: Any) -> Any:
    items = _items(data)
    return math.fsum(items) / len(items)


@defines("mean", home="statistics")
def _mean(data: Any) -> Any:
    items = _items(data)
    if _are_whole(items):
        total = sum(int(x) for x in items)
        return total / len(items) if total % len(items) else total // len(items)
    rough = _fmean(items)
    return _like(items[0], rough + _fmean(float(x) - rough for x in items) if math.isfinite(rough) else rough)


def _spread(items: Any, centre: Any, lost: int) -> Any:
    centre = _fmean(items) if centre is None else float(centre)
    return math.fsum((float(x) - centre) ** 2 for x in items) / (len(items) - lost)


def _variance(data: Any, centre: Any, lost: int) -> Any:
    items = _items(data, 1 + lost)
    if centre is None and _are_whole(items):
        count, gaps = len(items), [int(x) - int(items[0]) for x in items]
        top, bottom = count * sum(x * x for x in gaps) - sum(gaps) ** 2, count * (count - lost)
        return top / bottom if top % bottom else top // bottom
    return _like(items[0], _spread(items, centre, lost))


@defines("variance", home="statistics")
def _sample_variance(data: Any, xbar: Any = None) -> Any:
    return _variance(data, xbar, 1)


@defines("pvariance", home="statistics")
def _pvariance(data: Any, mu: Any = None) -> Any:
    return _variance(data, mu, 0)


@defines("stdev", home="statistics")
def _stdev(data: Any, xbar: Any = None) -> Any:
    return math.sqrt(_spread(_items(data, 2), xbar, 1))


@defines("pstdev", home="statistics")
def _pstdev(data: Any, mu: Any = None) -> Any:
    return math.sqrt(_spread(_items(data), mu, 0))


@defines("median", home="statistics")
def _median(data: Any) -> Any:
    items = sorted(_items(data))
    half = len(items) // 2
    return items[half] if len(items) % 2 else (items[half - 1] + items[half]) / 2


@defines("geometric_mean", home="statistics")
def _geometric_mean(data: Any) -> Any:
    return math.exp(_fmean(math.log(x) for x in data))
