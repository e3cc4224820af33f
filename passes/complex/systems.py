"""Complex linear systems, as real ones of twice the size.

Each element `a + bj` of a matrix becomes the block `[[a, -b], [b, a]]`. That keeps products, and turns the conjugate transpose
into the transpose. A triangle stays one if its diagonal is real.
"""

from __future__ import annotations

from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.factorisation import CholeskyOp, SolveOp, SolveTriangularOp
from pir.passes.complex import parts
from pir.passes.complex.parts import Parts


def _woven(b: Builder, even: Value, odd: Value, axis: int) -> Value:
    """`axis` is negative."""
    sizes = b.dims(even)
    sizes[axis] = 2 * sizes[axis]
    return b.stack([even, odd], axis).reshape(sizes)


def _column(b: Builder, y: Parts) -> Value:
    return _woven(b, y.re, y.im, -2)


def _matrix(b: Builder, a: Parts) -> Value:
    return _woven(b, _column(b, a), _column(b, Parts(-a.im, a.re)), -1)


def _of_column(x: Value) -> Parts:
    return Parts(x[..., 0::2, :], x[..., 1::2, :])


def _on_diagonal(b: Builder, a: Parts) -> Value:
    return b.arange(b.dim(a.re, -2))[:, None] == b.arange(b.dim(a.re, -1))


def _with_real_diagonal(b: Builder, a: Parts) -> Parts:
    return Parts(a.re, b.where(_on_diagonal(b, a), 0, a.im))


def solve(b: Builder, a: Parts, y: Parts) -> Parts:
    return _of_column(b.emit(SolveOp, _matrix(b, a), _column(b, y)))


def solve_triangular(b: Builder, a: Parts, y: Parts, lower: bool) -> Parts:
    """Each equation is first turned so that its element of the diagonal is real."""
    diagonal = a.each(lambda part: b.where(_on_diagonal(b, a), part, 0).sum(-1, keepdims=True))
    turn = parts.conjugate(parts.sign(diagonal))
    matrix = _matrix(b, _with_real_diagonal(b, turn * a))
    return _of_column(b.emit(SolveTriangularOp, matrix, _column(b, turn * y), lower=lower))


def cholesky(b: Builder, a: Parts) -> Parts:
    factor = b.emit(CholeskyOp, _matrix(b, _with_real_diagonal(b, a)))
    return _with_real_diagonal(b, _of_column(factor[..., 0::2]))
