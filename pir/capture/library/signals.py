"""Functions of sampled curves: their slopes, integrals, values between the samples, and convolutions."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.capture.library.parts import along, axes_of, axis_of, floating, part, resized
from pir.capture.library.table import defines


@defines("interp")
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    x, xp, fp = np.asarray(x, float), np.asarray(xp, float), np.asarray(fp)
    if fp.dtype.kind == "c" and left is None and right is None:
        return _interp(x, xp, fp.real, period=period) + 1j * _interp(x, xp, fp.imag, period=period)
    if xp.ndim != 1 or fp.ndim != 1 or fp.dtype.kind == "c" or len(xp) != len(fp) or len(xp) == 0:
        raise ValueError("`xp` and `fp` must be real vectors of one length, and not empty")
    fp = np.asarray(fp, float)
    if period is not None:
        if period == 0:
            raise ValueError("the period must not be 0")
        period, left, right = abs(period), None, None
        order = np.argsort(xp % period)
        x, xp, fp = x % period, xp[order] % period, fp[order]
        xp, fp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period]), np.concatenate([fp[-1:], fp, fp[:1]])
    passed = np.searchsorted(xp, x, "right")
    below, above = np.maximum(passed - 1, 0), np.minimum(passed, len(xp) - 1)
    x0, x1, y0, y1 = xp[below], xp[above], fp[below], fp[above]
    slope = (y1 - y0) / np.where(x0 == x1, 1.0, x1 - x0)
    y, from_above = slope * (x - x0) + y0, slope * (x - x1) + y1
    y = np.where(y == y, y, np.where(x == x0, y0, np.where((from_above != from_above) & (y0 == y1), y0, from_above)))
    y = np.where(x > x1, y1 if right is None else right, np.where(x < x0, y0 if left is None else left, y))
    return np.where((x == x) | (len(xp) == 1), y, x)[()]


def _convolved(a: Any, v: Any, start: Any, count: Any) -> Any:
    """`count` elements of the full convolution. The loop is over the taps or over the results, whichever are fewer."""
    if len(a) < len(v):
        a, v = v, a
    dtype, n, m = np.result_type(a.dtype, v.dtype), len(a), len(v)
    wide = np.dtype(np.float32) if dtype == np.float16 else dtype
    a, v, result = np.asarray(a, wide), np.asarray(v, wide), np.zeros(count, wide)
    if m <= count:
        for k in range(m):
            low, high = max(start, k), min(start + count, k + n)
            result[low - start : high - start] += v[k] * a[low - k : high - k]
    else:
        turned = v[::-1].copy()
        for i in range(start, start + count):
            low, high = max(i - m + 1, 0), min(i + 1, n)
            result[i - start] = a[low:high] @ turned[low + m - 1 - i : high + m - 1 - i]
    return np.asarray(result, dtype)


def _vectors(a: Any, v: Any, mode: str) -> Any:
    a, v = np.atleast_1d(a), np.atleast_1d(v)
    if a.ndim != 1 or v.ndim != 1 or len(a) == 0 or len(v) == 0:
        raise ValueError("a convolution or a correlation takes two vectors that are not empty")
    if mode not in ("full", "same", "valid"):
        raise ValueError("the mode must be 'full', 'same' or 'valid'")
    return a, v


def _window(a: Any, v: Any, mode: str, centre: Any) -> Any:
    short, long = min(len(a), len(v)), max(len(a), len(v))
    if mode == "full":
        return _convolved(a, v, 0, long + short - 1)
    return _convolved(a, v, centre, long) if mode == "same" else _convolved(a, v, short - 1, long - short + 1)


@defines("convolve")
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = _vectors(a, v, mode)
    return _window(a, v, mode, (min(len(a), len(v)) - 1) // 2)


@defines("correlate")
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = _vectors(a, v, mode)
    centre = (len(v) - 1) // 2 if len(a) >= len(v) else len(a) // 2
    return _window(a, (v.conj() if v.dtype.kind == "c" else v)[::-1], mode, centre)


@defines("diff")
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = np.asarray(a)
    if n == 0:
        return a
    edge = resized(a.shape, axis_of(axis, a.ndim), 1)
    parts = [np.broadcast_to(x, edge) if np.ndim(x) == 0 else x for x in (prepend, a, append) if x is not None]
    return np.diff(np.concatenate(parts, axis), n, axis)


@defines("ediff1d")
def _ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    ary = np.ravel(ary)
    parts = [np.ravel(x) for x in (to_begin, ary[1:] - ary[:-1], to_end) if x is not None]
    if not all([np.can_cast(x.dtype, ary.dtype, "same_kind") for x in parts]):
        raise TypeError("`to_begin` and `to_end` must suit the array's dtype")
    return np.concatenate(parts).astype(ary.dtype)


def _parabola(f: Any, axis: int, start: int, stop: Any, before: Any, after: Any, where: Any) -> Any:
    """The slopes of the parabolas through each three samples, at the distance `where` from the middle one."""
    three = part(f, axis, start, stop)
    first, middle, last = part(three, axis, 0, -2), part(three, axis, 1, -1), part(three, axis, 2, None)
    left, right = (middle - first) / before, (last - middle) / after
    return (left * (after - 2 * where) + right * (before + 2 * where)) / (before + after)


def _slopes(f: Any, spacing: Any, axis: int, edge_order: int) -> Any:
    if f.shape[axis] <= edge_order:
        raise ValueError("an axis is too short for np.gradient: it needs more elements than `edge_order`")
    if np.ndim(spacing) == 0:
        first = second = last_but_one = last = spacing
        inner = (part(f, axis, 2, None) - part(f, axis, 0, -2)) / (2.0 * spacing)
    else:
        if np.ndim(spacing) != 1 or len(spacing) != f.shape[axis]:
            raise ValueError("the coordinates must be a vector as long as their axis")
        gaps = np.diff(floating(spacing))
        first, second, last_but_one, last = gaps[0], gaps[:2][-1], gaps[-2:][0], gaps[-1]
        inner = _parabola(f, axis, 0, None, along(gaps[:-1], axis, f.ndim), along(gaps[1:], axis, f.ndim), 0)
    if edge_order == 1:
        low = (part(f, axis, 1, 2) - part(f, axis, 0, 1)) / first
        high = (part(f, axis, -1, None) - part(f, axis, -2, -1)) / last
    else:
        low = _parabola(f, axis, 0, 3, first, second, -first)
        high = _parabola(f, axis, -3, None, last_but_one, last, last)
    return np.asarray(np.concatenate([low, inner, high], axis), f.dtype)


@defines("gradient")
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = floating(f)
    axes = axes_of(axis, f.ndim)
    if len(varargs) == 0 or (len(varargs) == 1 and np.ndim(varargs[0]) == 0):
        varargs = (*varargs, 1.0)[:1] * len(axes)
    if len(varargs) != len(axes) or edge_order not in (1, 2):
        raise TypeError("np.gradient takes one spacing or one for each axis, and an `edge_order` of 1 or 2")
    slopes = [_slopes(f, spacing, i, edge_order) for spacing, i in zip(varargs, axes, strict=True)]
    return slopes[0] if len(axes) == 1 else tuple(slopes)


def _trapezoids(y: Any, x: Any, dx: Any, axis: int) -> Any:
    y = np.asarray(y)
    own = axis_of(axis, y.ndim)
    if x is not None:
        dx = along(np.diff(x), own, y.ndim) if np.ndim(x) == 1 else np.diff(x, axis=axis)
    return dx * (part(y, own, 1, None) + part(y, own, 0, -1)) / 2.0


@defines("trapezoid", "trapz")
@defines("trapezoid", home="scipy.integrate")
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    return _trapezoids(y, x, dx, axis).sum(axis)


@defines("cumulative_trapezoid", home="scipy.integrate")
def _cumulative_trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None) -> Any:
    totals = _trapezoids(y, x, dx, axis).cumsum(axis)
    if initial is None:
        return totals
    if initial != 0:
        raise ValueError("`initial` must be None or 0")
    return np.concatenate([np.zeros(resized(totals.shape, axis_of(axis, totals.ndim), 1), totals.dtype), totals], axis)


@defines("unwrap")
def _unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Any:
    p = np.asarray(p)
    if kind_of(p.dtype) != "f" and not isinstance(period, float):
        raise TypeError("in a jit function, np.unwrap takes floats or a period that is a float")
    axis, half = axis_of(axis, p.ndim), period / 2
    steps = np.diff(p, axis=axis)
    wrapped = (steps + half) % period - half
    wrapped = np.where((wrapped == -half) & (steps > 0), half, wrapped)
    turns = np.where(abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    return np.concatenate([part(p, axis, 0, 1), part(p, axis, 1, None) + turns.cumsum(axis)], axis)


def _tapered(count: Any, shape: Any) -> Any:
    """`shape` gets the positions, from -1 to 1."""
    return np.ones(max(count, 0)) if count < 2 else shape(np.arange(1 - count, count, 2) / (count - 1))


@defines("bartlett")
def _bartlett(M: Any) -> Any:
    return _tapered(M, lambda x: 1 - abs(x))


@defines("hanning")
def _hanning(M: Any) -> Any:
    return _tapered(M, lambda x: 0.5 + 0.5 * np.cos(np.pi * x))


@defines("hamming")
def _hamming(M: Any) -> Any:
    return _tapered(M, lambda x: 0.54 + 0.46 * np.cos(np.pi * x))


@defines("blackman")
def _blackman(M: Any) -> Any:
    return _tapered(M, lambda x: 0.42 + 0.5 * np.cos(np.pi * x) + 0.08 * np.cos(2 * np.pi * x))


@defines("kaiser")
def _kaiser(M: Any, beta: Any) -> Any:
    return _tapered(M, lambda x: np.i0(beta * np.sqrt(1 - x * x)) / np.i0(float(beta)))


@defines("simpson", home="scipy.integrate")
def _simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: int = -1) -> Any:
    """The integrals of the parabolas through each three samples. An interval that is left over takes the last three."""
    y = np.moveaxis(floating(y), axis, -1)
    count = y.shape[-1]
    if count == 0 or (x is not None and (np.ndim(x) != 1 or len(x) != count)):
        raise ValueError("in a jit function, simpson takes some samples, and `x` is a vector as long as their axis")
    if count < 3:
        return _trapezoid(y, x, dx)
    gaps = np.full(count - 1, dx, np.result_type(y.real, dx)) if x is None else np.diff(floating(x))
    left, right = gaps[:-1:2], gaps[1::2]
    both = left + right
    heights = y[..., :-2:2] * (2 - right / left) + y[..., 1:-1:2] * (both * both / (left * right))
    total = (both / 6 * (heights + y[..., 2::2] * (2 - left / right))).sum(-1)
    if count % 2:
        return total
    left, right = gaps[-2], gaps[-1]
    bend = ((y[..., -1] - y[..., -2]) / right - (y[..., -2] - y[..., -3]) / left) / (left + right)
    return total + right * (y[..., -1] + y[..., -2]) / 2 - bend * right**3 / 6


@defines("interp1d", home="scipy.interpolate")
def _interp1d(
    x: Any,
    y: Any,
    kind: str = "linear",
    *,
    bounds_error: Any = None,
    fill_value: Any = np.nan,
    assume_sorted: bool = False,
) -> Any:
    if kind != "linear" or np.ndim(x) != 1 or np.shape(y)[-1] != len(x) or len(x) < 2:
        raise ValueError("in a jit function, interp1d is linear, along a last axis of two samples or more")
    order = np.argsort(x)
    x, y, goes_on = np.asarray(x)[order], floating(y)[..., order], isinstance(fill_value, str)
    if goes_on and (fill_value != "extrapolate" or bounds_error):
        raise ValueError("`fill_value` must be a number, a pair, or 'extrapolate' without `bounds_error`")

    def interpolated(at: Any) -> Any:
        at = floating(at)
        above = np.clip(np.searchsorted(x, at), 1, len(x) - 1)
        slope = (y[..., above] - y[..., above - 1]) / (x[above] - x[above - 1])
        found = np.asarray(slope * (at - x[above - 1]) + y[..., above - 1])
        if goes_on:
            return found
        if (bounds_error is None or bounds_error) and ((at < x[0]) | (at > x[-1])).any():
            raise ValueError("a value is outside the range of the samples")
        low, high = fill_value if isinstance(fill_value, tuple) else (fill_value, fill_value)
        return np.where(at < x[0], low, np.where(at > x[-1], high, found)).astype(found.dtype)

    return interpolated
