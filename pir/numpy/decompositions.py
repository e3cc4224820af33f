"""NumPy's decompositions. It computes them in float64, whatever it returns."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg._linalg import EighResult, QRResult, SlogdetResult, SVDResult  # they have no public names

from pir.base.dtypes import is_complex, part_dtype
from pir.compose import complex_matrices
from pir.compose.floats import squared_size
from pir.compose.linalg import determinant
from pir.compose.sizes import at_least, pick
from pir.dialects import decomposition as ops
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.types import C128, F64, I32, DType
from pir.numpy.linalg import result_dtype
from pir.numpy.operands import as_value, of_rank, promote
from pir.numpy.table import one_of, rule

_EPSILON = float(np.finfo(F64).eps)


def _returned(x: Value, dtype: DType) -> Value:
    """In the precision of `dtype`. What is real stays real."""
    return x.astype(dtype if is_complex(x.dtype) else part_dtype(dtype))


def _wide(a: Value) -> Value:
    return a.astype(C128 if is_complex(a.dtype) else F64)


def _parts(b: Builder, cls: type[ops.DecomposingOp], a: Value, vectors: str, **settings: Any) -> list[Any]:
    dtype = result_dtype(b, of_rank(b, a, 2))
    if is_complex(dtype):
        parts = complex_matrices.DECOMPOSITIONS[cls](b, _wide(a), vectors, **settings)
    else:
        parts = b.emit_all(cls, _wide(a), vectors=vectors, **settings)
    return [_returned(x, dtype) for x in parts]


def _is_lower(b: Builder, half: str) -> bool:
    one_of(b, "UPLO", half, "L", "U", "l", "u")
    return half.upper() == "L"


@rule("linalg.eigh")
def _eigh(b: Builder, a: Value, UPLO: str = "L") -> Any:
    return EighResult(*_parts(b, ops.EighOp, a, "full", lower=_is_lower(b, UPLO)))


@rule("linalg.eigvalsh")
def _eigvalsh(b: Builder, a: Value, UPLO: str = "L") -> Value:
    return _parts(b, ops.EighOp, a, "none", lower=_is_lower(b, UPLO))[0]


@rule("linalg.svdvals")
def singular_values(b: Builder, x: Value, /) -> Value:
    return _parts(b, ops.SvdOp, x, "none")[1]


@rule("linalg.svd")
def _svd(b: Builder, a: Value, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    one_of(b, "hermitian", hermitian, False)
    if not compute_uv:
        return singular_values(b, a)
    return SVDResult(*_parts(b, ops.SvdOp, a, "full" if full_matrices else "reduced"))


@rule("linalg.qr")
def _qr(b: Builder, a: Value, mode: str = "reduced") -> Any:
    one_of(b, "mode", mode, "reduced", "complete", "r")
    q, r = _parts(b, ops.QrOp, a, {"reduced": "reduced", "complete": "full", "r": "none"}[mode])
    return r if mode == "r" else QRResult(q, r)


@rule("linalg.det")
def _det(b: Builder, a: Value) -> Value:
    dtype, a = result_dtype(b, of_rank(b, a, 2)), _wide(a)
    return (determinant(b, a) if is_complex(dtype) else b.emit(ops.DeterminantOp, a)).astype(dtype)


@rule("linalg.slogdet")
def _slogdet(b: Builder, a: Value) -> Any:
    dtype = result_dtype(b, of_rank(b, a, 2))
    parts = (complex_matrices if is_complex(dtype) else ops).signed_log_determinant(b, _wide(a))
    return SlogdetResult(*(_returned(x, dtype) for x in parts))


@rule("linalg.pinv")
def _pinv(b: Builder, a: Value, rcond: Any = None, hermitian: bool = False, *, rtol: Any = ...) -> Value:
    dtype, (rows, columns) = result_dtype(b, a), b.dims(of_rank(b, a, 2))[-2:]
    if rcond is not None and rtol is not ...:
        raise b.error("np.linalg.pinv takes `rcond` or `rtol`, and not both")
    if rtol is None:
        rcond = at_least(b, rows, columns) * float(np.finfo(dtype).eps)
    elif rcond is None:
        rcond = 1e-15 if rtol is ... else rtol
    if hermitian:
        a = complex_matrices.hermitian(b, a, lower=True)
    cutoff = of_rank(b, as_value(b, rcond, F64), 0, 0)
    if is_complex(dtype):
        return complex_matrices.pseudo_inverse(b, _wide(a), cutoff).astype(dtype)
    return b.emit(ops.PseudoInverseOp, _wide(a), cutoff).astype(dtype)


@rule("linalg.lstsq")
def _lstsq(builder: Builder, a: Value, b: Value, rcond: Any = None) -> tuple[Value, Value, Value, Value]:
    dtype, (m, n) = result_dtype(builder, a, b), builder.dims(of_rank(builder, a, 2, 2))
    a, y, _ = promote(builder, a, b if of_rank(builder, b, 1, 2).rank == 2 else b[:, None], np.float64(0))
    cutoff = as_value(builder, at_least(builder, m, n) * _EPSILON if rcond is None else rcond, F64)
    cutoff = builder.where((cutoff > 0) & (cutoff < 1), cutoff, _EPSILON / 2)  # as in LAPACK
    if is_complex(dtype):
        x, s = complex_matrices.least_squares(builder, a, y, cutoff)
    else:
        x, s = builder.emit_all(ops.LeastSquaresOp, a, y, cutoff)
    rank, misses = (s > cutoff * s[:1]).sum(), a @ x - y
    residuals = squared_size(misses).sum(0)[: pick(builder, (rank == n) & (m > n), builder.dims(y)[1], 0)]
    return (
        (x if b.rank == 2 else x[:, 0]).astype(dtype),
        _returned(residuals, dtype),
        rank.astype(I32),
        _returned(s, dtype),
    )
