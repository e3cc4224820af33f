"""Products of vectors and matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.capture.library.table import defines, is_known


@defines("kron")
def _kron(a: Any, b: Any) -> Any:
    rank = max(np.ndim(a), np.ndim(b))
    a, b = np.array(a, ndmin=rank), np.array(b, ndmin=rank)
    spread = np.expand_dims(a, tuple(range(1, 2 * rank, 2))) * np.expand_dims(b, tuple(range(0, 2 * rank, 2)))
    return spread.reshape([m * n for m, n in zip(a.shape, b.shape, strict=True)])


def _components(x: Any, axis: Any) -> Any:
    """Three, of which the last is None for vectors in the plane. Only the run may know that there are three."""
    x = np.moveaxis(np.asarray(x), axis, 0)
    if is_known(len(x)) and len(x) == 2:
        return x[0], x[1], None
    if len(x) != 3:
        raise ValueError("np.cross takes vectors of 3 elements here; for two in the plane, write a0 * b1 - a1 * b0")
    return x[0], x[1], x[2]


@defines("cross")
def _cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    (a0, a1, a2), (b0, b1, b2) = _components(a, axisa), _components(b, axisb)
    if a2 is None and b2 is None:
        return np.asarray(a0 * b1 - a1 * b0)
    a2, b2 = np.zeros_like(a0) if a2 is None else a2, np.zeros_like(b0) if b2 is None else b2
    return np.stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axisc)


@defines("linalg.cross")
def _cross_in_space(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    if np.shape(x1)[axis] != 3 or np.shape(x2)[axis] != 3:
        raise ValueError("np.linalg.cross takes vectors of 3 elements")
    return _cross(x1, x2, axis=axis)


@defines("vecdot", "linalg.vecdot")
def _vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    x1, x2 = np.moveaxis(np.asarray(x1), axis, -1), np.moveaxis(np.asarray(x2), axis, -1)
    if x1.shape[-1] != x2.shape[-1]:
        raise ValueError("the vectors differ in length")
    terms = (x1.conj() if x1.dtype.kind == "c" else x1) * x2
    return terms.any(-1) if terms.dtype == bool else terms.sum(-1, terms.dtype)


@defines("matvec")
def _matvec(x1: Any, x2: Any, /) -> Any:
    return (x1 @ np.asarray(x2)[..., None])[..., 0]


@defines("linalg.matmul")
def _matmul(x1: Any, x2: Any, /) -> Any:
    return np.matmul(x1, x2)


@defines("linalg.outer")
def _outer(x1: Any, x2: Any, /) -> Any:
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        raise ValueError("np.linalg.outer takes vectors")
    return np.outer(x1, x2)


@defines("linalg.multi_dot")
def _multi_dot(arrays: Any) -> Any:
    """From the end at which the result is narrower."""
    if len(arrays) < 2:
        raise ValueError("np.linalg.multi_dot needs two arrays or more")
    first, last = np.asarray(arrays[0]), np.asarray(arrays[-1])
    if last.ndim == 1 or (first.ndim == 2 and last.shape[1] < len(first)):
        for i in range(len(arrays) - 1):
            last = arrays[-2 - i] @ last
        return last
    for i in range(1, len(arrays)):
        first = first @ arrays[i]
    return first


@defines("linalg.matrix_power")
def _matrix_power(a: Any, n: Any) -> Any:
    a = np.asarray(a)
    if not isinstance(n, (int, np.integer)):
        raise TypeError("the exponent must be an integer")
    if a.shape[-2] != a.shape[-1]:
        raise np.linalg.LinAlgError("the matrix is not square")
    if n == 0:
        return np.zeros_like(a) + np.eye(a.shape[-1], dtype=a.dtype)
    if n == 1:
        return a
    square, rest = np.linalg.inv(a) if n < 0 else a, abs(int(n))
    while rest % 2 == 0:
        square, rest = square @ square, rest // 2
    result = square.copy()
    while rest > 1:
        square, rest = square @ square, rest // 2
        if rest % 2:
            result = result @ square
    return result
