"""The reference kernels that call LAPACK, on one matrix of a batch at a time and in the pool's memory.

LAPACK reads columns, so it sees a row-major matrix as the transpose.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from pir.dialects.kernel import Array, Kernel
from pir.errors import RunError

SINGULAR = "a matrix is singular"
NOT_POSITIVE = "a matrix is not positive definite"


def _routine(name: str, x: Array) -> Any:
    from scipy.linalg import blas, lapack  # SciPy is slow to import, and few programs get here

    return getattr(blas if name == "trsm" else lapack, ("s" if x.dtype == np.float32 else "d") + name)


def _matrices(out: Array) -> Iterable[tuple[Any, ...]]:
    batch = out.shape[:-2]  # np.ndindex would hold an int for each position
    return (np.unravel_index(i, batch) for i in range(math.prod(batch) if out.size else 0))


def cholesky(k: Kernel, out: Array, a: Array) -> None:
    np.copyto(out, a)
    for i in _matrices(out):
        _, failure = _routine("potrf", out)(out[i].T, lower=False, clean=True, overwrite_a=True)
        if failure or not out[i].diagonal().min() > 0:  # a NaN may pass for a pivot
            raise RunError(NOT_POSITIVE)


def solve_triangular(k: Kernel, out: Array, a: Array, y: Array, lower: bool) -> None:
    if out.size and not a.diagonal(0, -2, -1).all():
        raise RunError(SINGULAR)
    np.copyto(out, y)
    by_columns = a.mT.flags.c_contiguous
    a = a if by_columns else k.contiguous(a).mT
    for i in _matrices(out):  # xᵀ aᵀ = yᵀ
        _routine("trsm", out)(
            1, a[i], out[i].T, side=1, lower=lower == by_columns, trans_a=by_columns, overwrite_b=True
        )


def solve(k: Kernel, out: Array, a: Array, y: Array) -> None:
    factors, solution = (k.scratch(x.shape[:-3:-1], x.dtype).T for x in (a, y))
    k.charge(len(factors) * np.dtype(np.int32).itemsize)  # the pivots
    for i in _matrices(out):
        np.copyto(factors, a[i])
        np.copyto(solution, y[i])
        *_, failure = _routine("gesv", out)(factors, solution, overwrite_a=True, overwrite_b=True)
        if failure:
            raise RunError(SINGULAR)
        np.copyto(out[i], solution)
