"""The commonest filters of `scipy.signal` and `scipy.ndimage`. Each adds up shifted views, one for each tap."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.capture.library.parts import along, axis_of, floating
from pir.capture.library.table import defines

SIGNAL, NDIMAGE = "scipy.signal", "scipy.ndimage"
_PADDINGS = ("reflect", "symmetric"), ("mirror", "reflect"), ("nearest", "edge"), ("wrap", "wrap")
"""What `scipy.ndimage` and `np.pad` call each."""


def _slid(x: Any, weights: Any) -> Any:
    """The sum of `weights` times each window of `x` of their shape."""
    shape = [n - m + 1 for n, m in zip(x.shape, weights.shape, strict=True)]
    total = np.zeros(shape, np.result_type(x, weights))
    for tap in np.ndindex(weights.shape):
        total += weights[tap] * x[tuple([slice(i, i + n) for i, n in zip(tap, shape, strict=True)])]
    return total


def _convolved(x: Any, kernel: Any, mode: str, padding: Any = "constant", fill: Any = 0, lean: int = 0) -> Any:
    """With a `lean` of 1, the middle of an even kernel is the later of the two."""
    x, kernel = np.asarray(x), np.asarray(kernel)
    if x.ndim != kernel.ndim or mode not in ("full", "same", "valid") or x.size == 0 or kernel.size == 0:
        raise ValueError("the arrays must have one rank and some elements, and the mode be 'full', 'same' or 'valid'")
    if mode == "valid":
        if any([n < m for n, m in zip(x.shape, kernel.shape, strict=True)]):
            x, kernel = kernel.astype(np.result_type(x, kernel)), x.astype(np.result_type(x, kernel))
        if any([n < m for n, m in zip(x.shape, kernel.shape, strict=True)]):
            raise ValueError("in the mode 'valid', one array must be as large as the other on every axis")
        return _slid(x, np.flip(kernel))
    widths = [(m - 1, m - 1) if mode == "full" else ((m - lean) // 2, (m - 1 + lean) // 2) for m in kernel.shape]
    x = x.astype(np.result_type(x, kernel))
    x = np.pad(x, widths, constant_values=fill) if padding == "constant" else np.pad(x, widths, padding)
    return _slid(x, np.flip(kernel))


def _turned(kernel: Any) -> Any:
    return np.flip(kernel).conj() if np.iscomplexobj(kernel) else np.flip(kernel)


@defines("convolve", home=SIGNAL)
def _convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    return _convolved(in1, in2, mode)


@defines("correlate", home=SIGNAL)
def _correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    return _convolved(in1, _turned(in2), mode)


@defines("fftconvolve", home=SIGNAL)
def _fftconvolve(in1: Any, in2: Any, mode: str = "full") -> Any:
    x, y = floating(in1), floating(in2)
    pairs, axes = list(zip(x.shape, y.shape, strict=True)), tuple(range(x.ndim))
    if mode not in ("full", "same", "valid") or x.size == 0 or y.size == 0:
        raise ValueError("the arrays must have some elements, and the mode be 'full', 'same' or 'valid'")
    if mode == "valid" and any([n < m for n, m in pairs]) and any([n > m for n, m in pairs]):
        raise ValueError("in the mode 'valid', one array must be as large as the other on every axis")
    sizes = [2 ** int(np.ceil(np.log2(n + m))) for n, m in pairs]
    if kind_of(x.dtype) == kind_of(y.dtype) == "f":
        full: Any = np.fft.irfftn(np.fft.rfftn(x, sizes, axes) * np.fft.rfftn(y, sizes, axes), sizes, axes)
    else:
        full = np.fft.ifftn(np.fft.fftn(x, sizes, axes) * np.fft.fftn(y, sizes, axes), sizes, axes)
    if mode == "same":
        return full[tuple([slice((m - 1) // 2, (m - 1) // 2 + n) for n, m in pairs])]
    return full[tuple([slice(n + m - 1) if mode == "full" else slice(min(n, m) - 1, max(n, m)) for n, m in pairs])]


def _padding_for(boundary: str) -> str:
    if boundary not in ("fill", "wrap", "symm"):
        raise ValueError("the boundary must be 'fill', 'wrap' or 'symm'")
    return {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}[boundary]


@defines("convolve2d", home=SIGNAL)
def _convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    return _convolved(in1, in2, mode, _padding_for(boundary), fillvalue)


@defines("correlate2d", home=SIGNAL)
def _correlate2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    return _convolved(in1, _turned(in2), mode, _padding_for(boundary), fillvalue, 1)


@defines("lfilter", home=SIGNAL)
def _lfilter(b: Any, a: Any, x: Any, axis: int = -1) -> Any:
    b, a, x = np.atleast_1d(b), np.atleast_1d(a), np.moveaxis(np.asarray(x), axis, 0)
    if a[0] == 0:
        raise ValueError("the first coefficient of `a` must not be 0")
    dtype = np.result_type(b, a, x, 1.0)
    b, a, x = b.astype(dtype) / a[0].astype(dtype), a.astype(dtype) / a[0].astype(dtype), x.astype(dtype)
    y = np.zeros_like(x)
    for k in range(min(len(b), len(x))):
        y[k:] += b[k] * x[: len(x) - k]
    for i in range(len(y) if len(a) > 1 else 0):
        for k in range(1, min(len(a), i + 1)):
            y[i] -= a[k] * y[i - k]
    return np.moveaxis(y, 0, axis)


def _filtered(x: Any, weights: Any, mode: str, cval: Any, lean: int = 0) -> Any:
    """A correlation, in float64 and then in the dtype of `x`. Integers would be truncated after each rounding."""
    x, weights = np.asarray(x), np.asarray(weights)
    if kind_of(x.dtype) != "f" and not (x.dtype.kind in "iu" and (weights == np.round(weights)).all()):
        raise TypeError("in a jit function, scipy.ndimage takes floats, or integers with whole weights")
    if np.iscomplexobj(weights):
        raise TypeError("in a jit function, scipy.ndimage takes real weights")
    padding = "constant" if mode == "constant" else dict(_PADDINGS)[mode]
    found = _convolved(x.astype(float), np.flip(weights).astype(float), "same", padding, cval, lean)
    return found.astype(x.dtype) if kind_of(x.dtype) == "f" else found.astype(int).astype(x.dtype)


@defines("correlate", home=NDIMAGE)
def _correlate_image(input: Any, weights: Any, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
    return _filtered(input, weights, mode, cval)


@defines("convolve", home=NDIMAGE)
def _convolve_image(input: Any, weights: Any, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
    return _filtered(input, np.flip(weights), mode, cval, 1)


def _along(x: Any, weights: Any, axis: int) -> Any:
    return along(np.asarray(weights), axis_of(axis, np.ndim(x)), np.ndim(x))


@defines("correlate1d", home=NDIMAGE)
def _correlate1d(input: Any, weights: Any, axis: int = -1, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
    return _filtered(input, _along(input, weights, axis), mode, cval)


@defines("convolve1d", home=NDIMAGE)
def _convolve1d(input: Any, weights: Any, axis: int = -1, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
    return _convolve_image(input, _along(input, weights, axis), mode=mode, cval=cval)


@defines("uniform_filter1d", home=NDIMAGE)
def _uniform_filter1d(input: Any, size: Any, axis: int = -1, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
    return _correlate1d(input, np.ones(size) / size, axis, mode=mode, cval=cval)


@defines("gaussian_filter1d", home=NDIMAGE)
def _gaussian_filter1d(
    input: Any, sigma: Any, axis: int = -1, *, mode: str = "reflect", cval: Any = 0.0, truncate: Any = 4.0
) -> Any:
    radius = int(truncate * float(sigma) + 0.5)
    bell = np.exp(-0.5 / float(sigma) ** 2 * np.arange(-radius, radius + 1) ** 2)
    return _correlate1d(input, bell / bell.sum(), axis, mode=mode, cval=cval)


@defines("uniform_filter", home=NDIMAGE)
def _uniform_filter(input: Any, size: Any = 3, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
    x = np.array(input)
    for axis in range(x.ndim):
        x = _uniform_filter1d(x, np.broadcast_to(size, x.ndim)[axis], axis, mode=mode, cval=cval)
    return x


@defines("gaussian_filter", home=NDIMAGE)
def _gaussian_filter(input: Any, sigma: Any, *, mode: str = "reflect", cval: Any = 0.0, truncate: Any = 4.0) -> Any:
    x = np.array(input)
    for axis in range(x.ndim):
        own = np.broadcast_to(sigma, x.ndim)[axis]
        if own > 1e-15:
            x = _gaussian_filter1d(x, own, axis, mode=mode, cval=cval, truncate=truncate)
    return x


@defines("laplace", home=NDIMAGE)
def _laplace(input: Any, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
    return sum([_correlate1d(input, (1, -2, 1), axis, mode=mode, cval=cval) for axis in range(np.ndim(input))])


@defines("sobel", home=NDIMAGE)
def _sobel(input: Any, axis: int = -1, *, mode: str = "reflect", cval: Any = 0.0) -> Any:
    x = _correlate1d(input, (-1, 0, 1), axis, mode=mode, cval=cval)
    for other in range(x.ndim):
        if other != axis_of(axis, x.ndim):
            x = _correlate1d(x, (1, 2, 1), other, mode=mode, cval=cval)
    return x
