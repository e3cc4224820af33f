"""Products, norms and linear systems."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir.base.dtypes import is_half, is_inexact, part_dtype
from pir.compose.linalg import einsum
from pir.compose.reductions import p_norm
from pir.compose.sizes import require
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Axes, Value
from pir.dialects.decomposition import SvdOp
from pir.dialects.factorisation import CholeskyOp, SolveOp, SolveTriangularOp
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import BOOL, F64, I64, DType
from pir.numpy.creation import eye
from pir.numpy.operands import broadcast_shape, flat, listed, of_rank, promote
from pir.numpy.reductions import largest, smallest
from pir.numpy.table import one_of, rule
from pir.numpy.ufuncs import matmul, single_or_double

# NumPy calls the second operand `b`, so here the builder often has another name.


@rule("tensordot")
def _tensordot(builder: Builder, a: Value, b: Value, axes: Any = 2) -> Value:
    if not isinstance(axes, Sequence):
        axes = range(-builder.integer(axes), 0), range(axes)
    summed = [
        [builder.axis(i, x.rank) for i in (own if isinstance(own, Sequence) else [own])]
        for x, own in zip((a, b), axes, strict=False)
    ]
    if len(axes) != 2 or len(summed[0]) != len(summed[1]):
        raise builder.error("`axes` must be a count, or as many axes for each of the two operands")
    for i, j in zip(*summed, strict=True):
        a = require(builder, a, builder.dims(a)[i] == builder.dims(b)[j], "the axes that are summed differ in size")
    matrices, shape = [], []
    for x, own in zip((a, b), summed, strict=True):
        sizes, kept = builder.dims(x), [i for i in range(x.rank) if i not in own]
        rows, columns = (math.prod(sizes[i] for i in group) for group in (kept, own))
        matrices.append(builder.transpose(x, kept + own).reshape(rows, columns))
        shape += [sizes[i] for i in kept]
    return matmul(builder, matrices[0], matrices[1].T).reshape(shape)


@rule("dot", "ndarray.dot")
def _dot(builder: Builder, a: Value, b: Value) -> Value:
    if not a.rank or not b.rank:
        return a * b
    return matmul(builder, a, b) if b.rank <= 2 else _tensordot(builder, a, b, (-1, -2))


@rule("inner")
def _inner(builder: Builder, a: Value, b: Value, /) -> Value:
    return _dot(builder, a, b.mT if a.rank and b.rank > 1 else b)


@rule("vdot")
def _vdot(builder: Builder, a: Value, b: Value, /) -> Value:
    return matmul(builder, flat(builder, a).conj(), flat(builder, b))


@rule("outer")
def _outer(builder: Builder, a: Value, b: Value) -> Value:
    return flat(builder, a)[:, None] * flat(builder, b)


@rule("einsum", views=True)
def _einsum(b: Builder, subscripts: str, /, *operands: Any, optimize: Any = False) -> Value:
    if not isinstance(subscripts, str):
        raise b.error("np.einsum takes its subscripts as a string on pir's values")
    values = promote(b, *listed(b, operands))
    if values[0].dtype == BOOL:
        return einsum(b, subscripts, [x.astype(I64) for x in values]) != 0
    return einsum(b, subscripts, values)


@rule("linalg.norm")
def _norm(b: Builder, x: Value, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Value:
    x = x.floating()
    wide, axes = x.astype(wide_dtype(x.dtype)), b.axes(axis, x.rank)
    if (ord is not None or axis is not None) and len(axes) not in (1, 2):
        raise b.error(f"a norm is of one axis or of two, not of {len(axes)}")
    if isinstance(ord, np.number):
        ord = ord.item()
    if not isinstance(ord, str | int | float | None) or (isinstance(ord, str) and len(axes) == 1):
        raise b.error(f"`ord={ord!r}` is not a norm that pir has; it must be known before the run")
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        result = p_norm(b, wide, 2, axes, True)
    elif len(axes) == 2 and ord in (2, -2, "nuc"):
        matrices = b.transpose(x, [*(i for i in range(x.rank) if i not in axes), *axes])
        _, s, _ = b.emit_all(SvdOp, matrices.astype(F64), vectors="none")
        result = b.unsqueeze(s.sum(-1) if ord == "nuc" else b.squeeze(_bound(b, s, -1, float(ord)), -1), axes)
    elif len(axes) == 2 or isinstance(ord, str):
        one_of(b, "ord", ord, None, "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
        ord = float(ord)
        rows, columns = axis if isinstance(axis, Sequence) else axes
        result = _bound(b, abs(wide).sum(rows if abs(ord) == 1 else columns, True), axes, ord)
    elif ord == -math.inf:  # an empty vector has none
        result = _bound(b, abs(wide), axes, ord)
    else:
        result = p_norm(b, wide, ord, axes, True)
    return (result if keepdims else b.squeeze(result, axes)).astype(part_dtype(x.dtype))


def _bound(b: Builder, x: Value, axes: Axes, sign: float) -> Value:
    return largest(b, x, axes, keepdims=True, initial=0) if sign > 0 else smallest(b, x, axes, keepdims=True)


# Linear systems. NumPy solves them in float64 whatever it returns, and SciPy in the dtype that it returns.


def result_dtype(b: Builder, *operands: Value) -> DType:
    if any(is_half(x.dtype) for x in operands):
        raise b.error("np.linalg takes no float16 arrays")
    return np.result_type(*(x.dtype if is_inexact(x.dtype) else F64 for x in operands))


def _solved(b: Builder, cls: type[SolveOp | SolveTriangularOp], a: Value, y: Value, **settings: Any) -> Value:
    """The op, on a vector or on matrices whose leading axes broadcast."""
    if of_rank(b, y, 1).rank == 1:
        return b.squeeze(_solved(b, cls, a, b.unsqueeze(y, 1), **settings), -1)
    if batch := broadcast_shape(b, b.dims(of_rank(b, a, 2))[:-2], b.dims(y)[:-2]):
        a, y = (b.broadcast_to(x, batch + b.dims(x)[-2:]) for x in (a, y))
    return b.emit(cls, a, y, **settings)


@rule("linalg.cholesky")
def _cholesky(b: Builder, a: Value, /, *, upper: bool = False) -> Value:
    if upper:
        return _cholesky(b, of_rank(b, a, 2).mT).mT
    return b.emit(CholeskyOp, a.astype(np.result_type(a.dtype, F64))).astype(result_dtype(b, a))


@rule("linalg.solve")
def _solve(builder: Builder, a: Value, b: Value) -> Value:
    wide_a, wide_b, _ = promote(builder, a, b, np.float64(0))
    return _solved(builder, SolveOp, wide_a, wide_b).astype(result_dtype(builder, a, b))


@rule("linalg.inv")
def _inv(b: Builder, a: Value) -> Value:
    return _solve(b, a, eye(b, b.dims(of_rank(b, a, 2))[-1], dtype=a.dtype))


@rule("solve_triangular", home="pir.functions")
def _triangular(builder: Builder, a: Value, b: Value, *, lower: bool = False) -> Value:
    a, b, _ = promote(builder, a, b, np.float32(0))
    return _solved(builder, SolveTriangularOp, a, b, lower=bool(lower))


@rule("solve_triangular", home="scipy.linalg")
def _scipy_triangular(
    builder: Builder, a: Value, b: Value, trans: Any = 0, lower: bool = False, *, check_finite: bool = True
) -> Value:
    one_of(builder, "trans", trans, 0, 1, 2, "N", "T", "C")
    a, b = promote(builder, of_rank(builder, a, 2), b)
    single_or_double(builder, a.real)
    if trans in (2, "C"):
        a = a.conj()
    if check_finite:
        b = builder.check(b, (abs(a) < math.inf).all() & (abs(b) < math.inf).all(), "an array has an inf or a NaN")
    return (
        _triangular(builder, a, b, lower=lower) if trans in (0, "N") else _triangular(builder, a.mT, b, lower=not lower)
    )


@rule("cho_solve", home="scipy.linalg")
def _cho_solve(builder: Builder, c_and_lower: Any, b: Value, *, check_finite: bool = True) -> Value:
    if not isinstance(c_and_lower, Sequence) or len(c_and_lower) != 2:
        raise builder.error("cho_solve takes a pair of a factor and whether it is the lower one")
    (factor,), lower = listed(builder, c_and_lower[:1]), bool(c_and_lower[1])
    of_rank(builder, factor, 2, 2)
    half = _scipy_triangular(builder, factor, b, 0 if lower else 2, lower, check_finite=check_finite)
    return _scipy_triangular(builder, factor, half, 2 if lower else 0, lower, check_finite=False)
