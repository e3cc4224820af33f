"""Linear algebra that is made of the decompositions: the rest of NumPy's, and SciPy's forms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.linalg._linalg import EigResult  # it has no public name

from pir.base.dtypes import kind_of
from pir.capture.library.parts import floating
from pir.capture.library.table import build, defines
from pir.compose import complex_matrices
from pir.dialects import decomposition as ops
from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.functions import solve_triangular

SCIPY = "scipy.linalg"


def _decomposed(b: Builder, cls: type[Op], a: Value, settings: dict[str, Any]) -> tuple[Value, ...]:
    if a.dtype.kind != "c":
        return tuple(b.emit_all(cls, a.astype(float), **settings))
    if cls not in complex_matrices.DECOMPOSITIONS:
        raise b.error("this decomposition takes only real matrices in pir")
    return tuple(complex_matrices.DECOMPOSITIONS[cls](b, a.astype(complex), **settings))


@defines("linalg.matrix_rank")
def _matrix_rank(A: Any, tol: Any = None, *, rtol: Any = None) -> Any:
    A = np.asarray(A)
    if A.ndim < 2:
        return int(A.any())
    s = np.linalg.svdvals(A)
    if tol is None:
        tol = s.max(-1) * (max(A.shape[-2:]) * np.finfo(s.dtype).eps if rtol is None else rtol)
    return np.count_nonzero(s > np.asarray(tol)[..., None], axis=-1)


@defines("linalg.cond")
def _cond(x: Any, p: Any = None) -> Any:
    x = np.asarray(x)
    if p is None or p in (2, -2):
        s = np.linalg.svdvals(x)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
        return np.where(np.isnan(ratio), np.inf, ratio)[()]
    is_singular = np.linalg.slogdet(x).sign == 0
    inverse = np.linalg.inv(np.where(is_singular[..., None, None], np.eye(x.shape[-1], dtype=x.dtype), x))
    return np.where(is_singular, np.inf, np.linalg.norm(x, p, (-2, -1)) * np.linalg.norm(inverse, p, (-2, -1)))[()]


@defines("linalg.matrix_norm")
def _matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return np.linalg.norm(x, ord, (-2, -1), keepdims)


def _eigenpairs(a: Any, vectors: str) -> Any:
    """The eigenvalues, complex; and the eigenvectors, which are real if all eigenvalues are."""
    a = floating(a)
    real, imaginary, v = build(_decomposed, ops.EigOp, a, {"vectors": vectors})
    dtype = np.result_type(a, 1j)
    values = (real + 1j * imaginary).astype(dtype)
    if vectors == "none" or not imaginary.any():
        return values, v.astype(a.dtype)
    side = np.sign(imaginary)[..., None, :]
    partner = np.where(side > 0, np.roll(v, -1, -1), np.roll(v, 1, -1))
    return values, np.where(side < 0, partner - 1j * v, v + 1j * side * partner).astype(dtype)


@defines("linalg.eigvals")
def _eigvals(a: Any) -> Any:
    values = _eigenpairs(a, "none")[0]
    return values if values.imag.any() else values.real.copy()


@defines("linalg.eig")
def _eig(a: Any) -> Any:
    values, vectors = _eigenpairs(a, "full")
    return EigResult(values if values.imag.any() else values.real.copy(), vectors)


# SciPy's. With `overwrite_a` and its like it may use up an argument, and here it never does.


def _checked(x: Any, check_finite: Any = True) -> Any:
    x = floating(x)
    if check_finite and not np.isfinite(x).all():
        raise ValueError("an array has an inf or a NaN")
    return x


def _symmetric(a: Any, lower: Any) -> Any:
    half = np.tril(a) if lower else np.triu(a).mT.conj()
    below = np.tril(half, -1)
    return below + np.triu(half).real + below.mT.conj()


@defines("solve", home=SCIPY)
def _solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: Any = None,
    transposed: bool = False,
) -> Any:
    a, b = np.atleast_2d(_checked(a, check_finite)), np.atleast_1d(_checked(b, check_finite))
    if assume_a in ("pos", "positive definite"):
        factor = np.linalg.cholesky(_symmetric(a, lower))
        return solve_triangular(factor.mT.conj(), solve_triangular(factor, b, lower=True))
    if assume_a in ("sym", "symmetric", "her", "hermitian") and kind_of(a.dtype) == "f":
        a = _symmetric(a, lower)
    elif assume_a not in (None, "gen", "general"):
        raise ValueError("in a jit function, `assume_a` is general, symmetric or positive definite")
    return np.linalg.solve(a.mT if transposed else a, b)


@defines("inv", home=SCIPY)
def _inv(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return np.linalg.inv(_checked(a, check_finite))


@defines("det", home=SCIPY)
def _det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    a = _checked(a, check_finite)
    return np.linalg.det(a.astype(np.result_type(a, np.float64)))


@defines("norm", home=SCIPY)
def _norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True) -> Any:
    result = np.linalg.norm(_checked(a, check_finite), ord, axis, keepdims)
    by_blas = axis is None and not keepdims and np.ndim(a) == 1 and ord in (None, 2)
    by_lapack = axis is None and not keepdims and np.ndim(a) == 2 and ord in (1, math.inf)
    return float(result) if (by_blas or by_lapack) and np.asarray(a).dtype.kind in "fc" else result


@defines("cholesky", home=SCIPY)
def _cholesky(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return np.linalg.cholesky(_checked(a, check_finite), upper=not lower)


@defines("cho_factor", home=SCIPY)
def _cho_factor(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    a = _checked(a, check_finite)
    return _cholesky(a, lower, check_finite=False) + (np.triu(a, 1) if lower else np.tril(a, -1)), lower


@defines("lu_factor", home=SCIPY)
def _lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    a = _checked(a, check_finite)
    factors, swaps, _ = build(_decomposed, ops.LuOp, a, {})
    return factors.astype(a.dtype), swaps.astype(np.int32)


@defines("lu_solve", home=SCIPY)
def _lu_solve(lu_and_piv: Any, b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True) -> Any:
    (factors, swaps), b = lu_and_piv, _checked(b, check_finite)
    order, lower = np.arange(len(swaps)), np.where(np.eye(len(swaps), dtype=bool), 1, factors)
    if len(b) != len(factors) or factors.dtype.kind == "c":
        raise ValueError("the factors must be real, and suit the right-hand side")
    for i, other in enumerate(swaps):
        order[i], order[other] = order[other], order[i]
    if trans == 0:
        return solve_triangular(factors, solve_triangular(lower, b[order], lower=True))
    return solve_triangular(lower.T, solve_triangular(factors.T, b, lower=True))[np.argsort(order)]


@defines("lu", home=SCIPY)
def _lu(a: Any, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    a = _checked(a, check_finite)
    factors, _, order = build(_decomposed, ops.LuOp, a, {})
    factors, steps = factors.astype(a.dtype), np.arange(a.shape[-1])
    p, lower = (steps[:, None] == order[..., None, :]).astype(a.dtype), np.tril(factors, -1) + (steps[:, None] == steps)
    return (p @ lower, np.triu(factors)) if permute_l else (p, lower, np.triu(factors))


@defines("eigh", home=SCIPY)
def _eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    subset_by_index: Any = None,
) -> Any:
    a, settings = _checked(a, check_finite), {"vectors": "none" if eigvals_only else "full", "lower": bool(lower)}
    if b is None:
        dtype = a.dtype
        w, v = build(_decomposed, ops.EighOp, a, settings | {"mrrr": not eigvals_only})
    else:
        factor = np.linalg.cholesky(_symmetric(_checked(b, check_finite), lower))
        half = solve_triangular(factor, _symmetric(a, lower), lower=True)
        dtype = half.dtype
        w, v = build(_decomposed, ops.EighOp, solve_triangular(factor, half.mT.conj(), lower=True), settings)
        v = solve_triangular(factor.mT.conj(), v)
    if subset_by_index is not None:
        first, last = subset_by_index
        if not 0 <= first <= last < a.shape[-1]:
            raise ValueError("`subset_by_index` is out of range")
        w, v = w[..., first : last + 1], v[..., first : last + 1]
    w = w.astype(np.finfo(dtype).dtype)
    return w if eigvals_only else (w, v.astype(dtype))


@defines("eigvalsh", home=SCIPY)
def _eigvalsh(a: Any, b: Any = None, **options: Any) -> Any:
    return _eigh(a, b, eigvals_only=True, **options)


@defines("eigvals", home=SCIPY)
def _scipy_eigvals(a: Any, *, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return _eigenpairs(a, "none")[0]


@defines("eig", home=SCIPY)
def _scipy_eig(a: Any, *, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return _eigenpairs(a, "full")


@defines("svd", home=SCIPY)
def _svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    return tuple(np.linalg.svd(a, full_matrices)) if compute_uv else np.linalg.svdvals(a)


@defines("svdvals", home=SCIPY)
def _svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return np.linalg.svdvals(a)


@defines("qr", home=SCIPY)
def _qr(a: Any, overwrite_a: bool = False, *, mode: str = "full", check_finite: bool = True) -> Any:
    if mode not in ("full", "economic", "r"):
        raise ValueError("in a jit function, the mode is 'full', 'economic' or 'r'")
    q, r = np.linalg.qr(_checked(a, check_finite), "reduced" if mode == "economic" else "complete")
    return (r,) if mode == "r" else (q, r)


@defines("pinv", home=SCIPY)
def _pinv(a: Any, *, rtol: Any = None, check_finite: bool = True) -> Any:
    return np.linalg.pinv(a, rtol=rtol)


@defines("lstsq", home=SCIPY)
def _lstsq(
    a: Any, b: Any, cond: Any = None, overwrite_a: bool = False, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    a, b = floating(a), _checked(b, check_finite)
    x, residues, rank, s = np.linalg.lstsq(a, b, np.finfo(np.result_type(a, b)).eps if cond is None else cond)
    if not len(residues):
        return x, residues.astype(x.dtype), int(rank), s
    return x, residues[0] if b.ndim == 1 else residues, int(rank), s


def _numerical_rank(a: Any, s: Any, rcond: Any) -> Any:
    return np.sum(s > s.max(initial=0) * (max(a.shape) * np.finfo(s.dtype).eps if rcond is None else rcond))


@defines("null_space", home=SCIPY)
def _null_space(A: Any, rcond: Any = None) -> Any:
    _, s, vt = np.linalg.svd(A)
    return vt[_numerical_rank(np.asarray(A), s, rcond) :].T.conj()


@defines("orth", home=SCIPY)
def _orth(A: Any, rcond: Any = None) -> Any:
    u, s, _ = np.linalg.svd(A, full_matrices=False)
    return u[:, : _numerical_rank(np.asarray(A), s, rcond)]


_PADE = tuple(math.comb(13, k) / math.perm(26, k) for k in range(14))
"""The numerator of the rational function of degree 13 that is nearest to `exp`. It is exact for a norm of up to 5.37."""


@defines("expm", home=SCIPY)
def _expm(A: Any) -> Any:
    """By scaling and squaring. The norms of two powers tell how far to scale, as that of `A` may be far too large."""
    A = np.atleast_2d(floating(A))
    x = A.astype(np.result_type(A, np.float64))
    reach = abs(x).sum(-2).max(-1, initial=0, keepdims=True)[..., None]
    unit = x / np.maximum(reach, 1)
    fourth = (unit @ unit) @ (unit @ unit)
    norms = [abs(power).sum(-2).max(-1, initial=0, keepdims=True)[..., None] for power in (fourth, fourth @ unit)]
    reach = np.maximum(reach, 1) * np.maximum(norms[0] ** (1 / 4), norms[1] ** (1 / 5))
    halvings = np.ceil(np.log2(np.maximum(np.where(np.isfinite(reach), reach, 0) / 4.25, 1))).astype(int)
    x = x / 2.0**halvings
    one, second = np.eye(x.shape[-1]), x @ x
    fourth = second @ second
    sixth = fourth @ second

    def series(c: Any) -> Any:
        high = sixth @ (c[4] * second + c[5] * fourth + c[6] * sixth)
        return high + c[3] * sixth + c[2] * fourth + c[1] * second + c[0] * one

    even, odd = series(_PADE[::2]), x @ series(_PADE[1::2])
    result = np.linalg.solve(even - odd, even + odd)
    for done in range(halvings.max(initial=0)):
        result = np.where(done < halvings, result @ result, result)
    return result.astype(A.dtype)


@defines("solve_banded", home=SCIPY)
def _solve_banded(
    l_and_u: Any, ab: Any, b: Any, overwrite_ab: bool = False, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    """Elimination with partial pivoting, for which the band widens upwards. `a[i, j]` is `band[top + i - j, j]`."""
    (below, above), ab, b = l_and_u, _checked(ab, check_finite), _checked(b, check_finite)
    if ab.ndim != 2 or len(ab) != below + above + 1 or ab.shape[1] != len(b):
        raise ValueError("the band does not suit its widths or the right-hand side")
    n, top, x = len(b), below + above, b.astype(np.result_type(ab, b))
    band = np.concatenate([np.zeros((below, n), x.dtype), ab])
    for j in range(n):
        rows, stop, best = min(below, n - 1 - j), min(j + top + 1, n), 0
        for k in range(1, rows + 1):
            if abs(band[top + k, j]) > abs(band[top + best, j]):
                best = k
        if band[top + best, j] == 0:
            raise np.linalg.LinAlgError("a matrix is singular")
        if best:
            x[j], x[j + best] = x[j + best].copy(), x[j].copy()
            for c in range(j, stop):
                band[top + j - c, c], band[top + j - c + best, c] = band[top + j - c + best, c], band[top + j - c, c]
        for k in range(1, rows + 1):
            factor = band[top + k, j] / band[top, j]
            x[j + k] -= factor * x[j]
            for c in range(j + 1, stop):
                band[top + j - c + k, c] -= factor * band[top + j - c, c]
    for j in range(n - 1, -1, -1):
        for c in range(j + 1, min(j + top + 1, n)):
            x[j] -= band[top + j - c, c] * x[c]
        x[j] /= band[top, j]
    return x


@defines("block_diag", home=SCIPY)
def _block_diag(*arrs: Any) -> Any:
    blocks = [np.atleast_2d(x) for x in arrs]
    shape = sum([len(x) for x in blocks]), sum([x.shape[-1] for x in blocks])
    result, row, column = np.zeros(shape, np.result_type(*blocks)), 0, 0
    for x in blocks:
        rows, columns = x.shape
        result[row : row + rows, column : column + columns] = x
        row, column = row + rows, column + columns
    return result


def _vector(x: Any) -> Any:
    if np.ndim(x) > 1:
        raise ValueError("in a jit function, this takes a vector")
    return np.atleast_1d(x)


def _windows(line: Any, starts: Any, width: Any) -> Any:
    """A matrix whose rows are the parts of `line` at these starts."""
    rows = np.empty((len(starts), width), line.dtype)
    for i, start in enumerate(starts):
        rows[i] = line[start : start + width]
    return rows


@defines("toeplitz", home=SCIPY)
def _toeplitz(c: Any, r: Any = None) -> Any:
    c = _vector(c)
    r = c.conj() if r is None else _vector(r)
    return _windows(np.concatenate([c[::-1], r[1:]]), np.arange(len(c))[::-1], len(r))


@defines("hankel", home=SCIPY)
def _hankel(c: Any, r: Any = None) -> Any:
    c = _vector(c)
    r = np.zeros_like(c) if r is None else _vector(r)
    return _windows(np.concatenate([c, r[1:]]), np.arange(len(c)), len(r))


@defines("circulant", home=SCIPY)
def _circulant(c: Any) -> Any:
    c = _vector(c)
    return _windows(np.concatenate([c[::-1], c[:0:-1]]), np.arange(len(c))[::-1], len(c))
