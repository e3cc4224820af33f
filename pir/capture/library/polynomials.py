"""Polynomials, as vectors of coefficients. The highest power comes first, but in `np.polynomial`."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.capture.library.parts import along, floating
from pir.capture.library.table import defines


@defines("polyval")
def _polyval(p: Any, x: Any) -> Any:
    x = np.asarray(x)
    y = np.zeros_like(x)
    for coefficient in np.asarray(p):
        y = y * x + coefficient
    return y


@defines("polyval", home="numpy.polynomial.polynomial")
def _rising_polyval(x: Any, c: Any) -> Any:
    c, x = floating(np.atleast_1d(c)), np.asarray(x) if isinstance(x, (tuple, list)) else x
    c = c[(..., *[None] * np.ndim(x))]
    y = c[-1] + x * 0
    for coefficient in c[-2::-1]:
        y = coefficient + y * x
    return y


@defines("vander")
def _vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    x = np.asarray(x)
    if x.ndim != 1:
        raise ValueError("np.vander takes a vector")
    count = len(x) if N is None else N
    powers = np.ones((count, len(x)), np.result_type(x, np.int64))
    for i in range(1, count):
        powers[i] = powers[i - 1] * x
    return (powers if increasing else powers[::-1]).T.copy()


@defines("polyfit")
def _polyfit(x: Any, y: Any, deg: Any, rcond: Any = None, *, w: Any = None) -> Any:
    """The columns are scaled to one length, so that the cutoff for singular values means the same for all."""
    x, y = floating(x), floating(y)
    if deg < 0 or len(x) == 0 or len(x) != len(y):
        raise ValueError("a fit needs a degree that is not negative, and as many values as points")
    design = _vander(x, int(deg) + 1)
    if w is not None:
        design, y = design * floating(w)[:, None], y * along(floating(w), 0, y.ndim)
    lengths = np.sqrt((design * design).sum(0))
    fit = np.linalg.lstsq(design / lengths, y, len(x) * np.finfo(x.dtype).eps if rcond is None else rcond)[0]
    return fit / along(lengths, 0, y.ndim)


@defines("polyfit", home="numpy.polynomial.polynomial")
def _rising_polyfit(x: Any, y: Any, deg: Any, rcond: Any = None, *, w: Any = None) -> Any:
    return _polyfit(x, y, deg, rcond, w=w)[::-1].copy()


@defines("polyder")
def _polyder(p: Any, m: int = 1) -> Any:
    p = np.asarray(p)
    if m < 0:
        raise ValueError("the order of a derivative is negative")
    for _ in range(m):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1)
    return p


@defines("polyint")
def _polyint(p: Any, m: int = 1) -> Any:
    p = np.asarray(p)
    if m < 0:
        raise ValueError("the order of an integral is negative")
    for _ in range(m):
        p = np.append(p / np.arange(len(p), 0, -1), 0.0)
    return p


def _aligned(a1: Any, a2: Any) -> Any:
    a1, a2 = np.atleast_1d(a1), np.atleast_1d(a2)
    count = max(len(a1), len(a2))
    return np.pad(a1, (count - len(a1), 0)), np.pad(a2, (count - len(a2), 0))


@defines("polyadd")
def _polyadd(a1: Any, a2: Any) -> Any:
    return np.add(*_aligned(a1, a2))


@defines("polysub")
def _polysub(a1: Any, a2: Any) -> Any:
    return np.subtract(*_aligned(a1, a2))


def _trimmed(p: Any) -> Any:
    p = np.trim_zeros(np.atleast_1d(p), "f")
    return p if len(p) else np.zeros(1, p.dtype)


@defines("polymul")
def _polymul(a1: Any, a2: Any) -> Any:
    return np.convolve(_trimmed(a1), _trimmed(a2))


@defines("roots")
def _roots(p: Any) -> Any:
    """The eigenvalues of the companion matrix, and then the zeros."""
    p = np.trim_zeros(floating(np.atleast_1d(p)), "f")
    kept = np.trim_zeros(p, "b")
    if len(kept) < 2:
        return np.zeros(len(p) - len(kept))
    companion = np.eye(len(kept) - 1, k=-1, dtype=p.dtype)
    companion[0] = -kept[1:] / kept[0]
    found = np.linalg.eigvals(companion)
    return np.concatenate([found, np.zeros(len(p) - len(kept), p.dtype)])


@defines("poly")
def _poly(seq_of_zeros: Any) -> Any:
    """Real, unless the roots are complex and do not come in conjugate pairs."""
    given = floating(seq_of_zeros)
    zeros = np.linalg.eigvals(given) + 0j if given.ndim == 2 else given
    if zeros.ndim != 1 or len(zeros) == 0:
        raise ValueError("np.poly takes a vector or a square matrix that is not empty")
    p = np.ones(1, zeros.dtype)
    for zero in zeros:
        p = np.pad(p, (0, 1)) - zero * np.pad(p, (1, 0))
    if given.dtype.kind == "c" and ((zeros[:, None] == zeros).sum(0) != (zeros[:, None] == zeros.conj()).sum(0)).any():
        return p
    return p.real.copy()
