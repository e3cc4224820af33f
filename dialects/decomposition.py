"""Decompositions of float64 matrices, which are the last two axes. Their signs and their order are LAPACK's.

The reference kernels call LAPACK, and a GPU leaves these ops to them. Where `vectors` is "none", the results that would
hold them are empty. With "reduced" there is one for each value, and with "full" they are completed to a square.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from xdsl.irdl import irdl_op_definition, operand_def, var_result_def

from pir.dialects.base import CompositeOp, Setting, TensorOp
from pir.dialects.factorisation import SolveOp, SolveTriangularOp, triangle
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel
from pir.dialects.sizes import Size, Sizes, Spec
from pir.dialects.types import F64, I64, AnyTensor
from pir.errors import RunError, VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder

NO_EIGENVALUES = "the eigenvalues did not converge"
NO_SINGULAR_VALUES = "the singular values did not converge, or a matrix has an inf or a NaN"


def _matrices(a: Spec) -> tuple[tuple[Size, ...], Size, Size]:
    """The leading sizes, the rows and the columns."""
    if a.rank < 2 or a.dtype != F64:
        raise VerifyError(f"needs float64 matrices, found {a.dtype} of rank {a.rank}")
    return a.shape[:-2], a.shape[-2], a.shape[-1]


def _squares(s: Sizes, a: Spec) -> tuple[tuple[Size, ...], Size]:
    batch, rows, columns = _matrices(a)
    return batch, s.same(rows, columns, "shape {} is not square", a.shape)


def _count_of(vectors: str, **counts: Size) -> Size:
    if vectors not in counts:
        raise VerifyError(f"`vectors` must be one of {', '.join(map(repr, counts))}, not {vectors!r}")
    return counts[vectors]


def _smaller_size(b: Builder, a: Value) -> Size:
    rows, columns = b.dims(a)[-2:]
    return min(rows, columns) if isinstance(rows, int) and isinstance(columns, int) else b.minimum(rows, columns)


def _identity(b: Builder, size: Size) -> Value:
    return b.arange(size)[:, None] == b.arange(size)


def _over(b: Builder, x: Value, divisor: Value, is_idle: Value) -> Value:
    """`x / divisor`, but for a 0 over a 0 where it `is_idle`. Any other shows that the vectors have no derivative."""
    return x / b.where(is_idle & (divisor == 0), 1, divisor)


def _idle_pairs(b: Builder, is_idle: Value) -> Value:
    """The pairs of vectors whose turning in their plane makes no difference, given those that have no gradient."""
    return (is_idle[..., None] & is_idle[..., None, :]) | _identity(b, b.dims(is_idle)[-1])


def _leading(b: Builder, g: Value, basis: Value, count: Size) -> tuple[Value, Value]:
    """The gradient and the first `count` columns of a square basis. The others move only to stay orthogonal to those."""
    first = basis[..., :count]
    return g[..., :count] - basis[..., count:] @ (g[..., count:].mT @ first), first


class DecomposingOp(TensorOp):
    CHECKS_DATA = ON_HOST = True
    res = var_result_def(AnyTensor)  # type: ignore[assignment]
    a = operand_def(AnyTensor)


def _fill(k: Kernel, outs: Sequence[Array], a: Array, failure: str, decompose: Callable[[Array], Any]) -> None:
    """One matrix at a time. `decompose` gives None for a result that is empty."""
    batch, (rows, columns) = a.shape[:-2], a.shape[-2:]
    count = math.prod(batch)
    if not count or not any(out.size for out in outs):
        return
    results = sum(out.size for out in outs) // count
    k.charge(F64.itemsize * (2 * results + rows * columns + 4 * min(rows, columns) ** 2))  # NumPy's and LAPACK's own
    for flat in range(count):
        i = np.unravel_index(flat, batch)
        try:
            parts = decompose(a[i])
        except np.linalg.LinAlgError:
            raise RunError(failure) from None
        for out, part in zip(outs, parts, strict=True):
            if part is not None:
                np.copyto(out[i], part)


@irdl_op_definition
class EighOp(DecomposingOp):
    """The rising eigenvalues of a symmetric matrix, and its eigenvectors. Only one triangle is read.

    The signs are those of LAPACK's `syevd`, which NumPy calls, or with `mrrr` those of `syevr`, which SciPy calls.
    """

    name = "pir.eigh"
    mrrr: Setting[bool] = Setting(bool, False)
    lower: Setting[bool] = Setting(bool, True)
    vectors: Setting[str] = Setting(str, "full")

    def infer(self, s: Sizes, a: Spec) -> list[Spec]:
        batch, n = _squares(s, a)
        return [Spec((*batch, n), F64), Spec((*batch, n, _count_of(self.vectors, none=0, full=n)), F64)]

    def compute(self, k: Kernel, w: Array, v: Array, a: Array) -> None:
        def decompose(x: Array) -> Any:
            if self.vectors == "none":
                return np.linalg.eigvalsh(x, "L" if self.lower else "U"), None
            if self.mrrr:
                from scipy.linalg import eigh  # SciPy is slow to import, and few programs get here

                return eigh(x, lower=self.lower, check_finite=False)
            return np.linalg.eigh(x, "L" if self.lower else "U")

        _fill(k, (w, v), a, NO_EIGENVALUES, decompose)

    def vjp(self, b: GradientBuilder, gw: Value, gv: Value, w: Value, v: Value, a: Value) -> Gradients:
        if self.vectors == "none":
            _, v = b.emit_all(EighOp, a, lower=self.lower)
            s = (v * gw[..., None, :]) @ v.mT
        else:
            inner = v.mT @ gv
            turns = _over(b, inner - inner.mT, 2 * (w[..., None, :] - w[..., None]), _idle_pairs(b, (gv == 0).all(-2)))
            s = v @ b.where(_identity(b, b.dims(w)[-1]), gw[..., None], turns) @ v.mT
        return [triangle(b, s + s.mT, self.lower, 0.5)]


@irdl_op_definition
class EigOp(DecomposingOp):
    """The real parts of the eigenvalues, their imaginary parts, and the eigenvectors.

    Conjugates are neighbours, and their two columns are the real and the imaginary part of the first one's vector.
    """

    name = "pir.eig"
    vectors: Setting[str] = Setting(str, "full")

    def infer(self, s: Sizes, a: Spec) -> list[Spec]:
        batch, n = _squares(s, a)
        values = Spec((*batch, n), F64)
        return [values, values, Spec((*batch, n, _count_of(self.vectors, none=0, full=n)), F64)]

    def compute(self, k: Kernel, real: Array, imaginary: Array, v: Array, a: Array) -> None:
        def decompose(x: Array) -> tuple[Array, Array, Array]:
            if not v.size:
                w = np.linalg.eigvals(x)
                return w.real, w.imag, None
            w, vectors = np.linalg.eig(x)
            return w.real, w.imag, np.where(w.imag < 0, -vectors.imag, vectors.real)

        _fill(k, (real, imaginary, v), a, NO_EIGENVALUES, decompose)

    def vjp(self, b: GradientBuilder, of_real: Value, of_imaginary: Value, gv: Value, *values: Value) -> Gradients:
        """In the basis `v`, the matrix has a block `[[x, y], [-y, x]]` for each pair of eigenvalues `x ± iy`."""
        real, imaginary, v, a = values
        if self.vectors == "none":
            _, imaginary, v = b.emit_all(EigOp, a)
        steps = b.arange(b.dims(imaginary)[-1])
        is_partner = ((steps + b.sign(imaginary).astype(I64))[..., None] == steps).astype(F64)
        means = (of_real + (is_partner @ of_real[..., None])[..., 0]) / 2
        turns = is_partner * (of_imaginary[..., None] - of_imaginary[..., None, :]) / 2
        blocks = b.where(steps[:, None] == steps, means[..., None], turns)
        if self.vectors != "none":
            message = "eigenvectors have a gradient in pir only where all eigenvalues are real"
            inner = v.mT @ b.check(gv, (gv == 0).all() | (imaginary == 0).all(), message)
            inner = b.where(steps[:, None] == steps, 0, inner - (v.mT @ v) * (v * gv).sum(-2, keepdims=True))
            is_idle = (gv == 0).all(-2)[..., None, :] | (steps[:, None] == steps)
            blocks = blocks + _over(b, inner, real[..., None, :] - real[..., None], is_idle)
        return [b.emit(SolveOp, v.mT, blocks @ v.mT)]


@irdl_op_definition
class SvdOp(DecomposingOp):
    """The orthonormal `u`, the falling singular values `s` and the orthonormal `vt`, for which `(u * s) @ vt` is `a`."""

    name = "pir.svd"
    vectors: Setting[str] = Setting(str, "reduced")

    def infer(self, s: Sizes, a: Spec) -> list[Spec]:
        batch, m, n = _matrices(a)
        count = s.min(m, n)
        left, right = (_count_of(self.vectors, none=0, reduced=count, full=size) for size in (m, n))
        return [Spec((*batch, m, left), F64), Spec((*batch, count), F64), Spec((*batch, right, n), F64)]

    def compute(self, k: Kernel, u: Array, s: Array, vt: Array, a: Array) -> None:
        def decompose(x: Array) -> Any:
            if not np.isfinite(x).all():  # LAPACK may never return
                raise np.linalg.LinAlgError
            if self.vectors == "none":
                return None, np.linalg.svd(x, compute_uv=False), None
            return np.linalg.svd(x, self.vectors == "full")

        _fill(k, (u, s, vt), a, NO_SINGULAR_VALUES, decompose)

    def vjp(
        self, b: GradientBuilder, gu: Value, gs: Value, gvt: Value, u: Value, s: Value, vt: Value, a: Value
    ) -> Gradients:
        if self.vectors == "none":
            u, _, vt = b.emit_all(SvdOp, a)
            return [(u * gs[..., None, :]) @ vt]
        count, gv, v = b.dims(s)[-1], gvt.mT, vt.mT
        if self.vectors == "full":
            (gu, u), (gv, v) = _leading(b, gu, u, count), _leading(b, gv, v, count)
        left, right = u.mT @ gu, v.mT @ gv
        j, k = left - left.mT, right - right.mT
        is_idle = (gu == 0).all(-2) & (gv == 0).all(-2)
        pairs, across, down = _idle_pairs(b, is_idle), s[..., None, :], s[..., None]
        turns = _over(b, j + k, 2 * (across - down), pairs) + _over(b, j - k, 2 * (across + down), pairs)

        def outside(g: Value, basis: Value, inside: Value) -> Value:
            is_tall = b.value(b.dims(basis)[-2] > count)
            return _over(b, b.where(is_tall, g - basis @ inside, 0), across, (g == 0).all(-2)[..., None, :] | ~is_tall)

        inner = b.where(_identity(b, count), gs[..., None], turns)
        return [(u @ inner + outside(gu, u, left)) @ v.mT + u @ outside(gv, v, right).mT]


@irdl_op_definition
class QrOp(DecomposingOp):
    """The orthonormal `q` and the upper triangle `r` for which `q @ r` is `a`."""

    name = "pir.qr"
    vectors: Setting[str] = Setting(str, "reduced")

    def infer(self, s: Sizes, a: Spec) -> list[Spec]:
        batch, m, n = _matrices(a)
        count = s.min(m, n)
        columns = _count_of(self.vectors, none=0, reduced=count, full=m)
        return [Spec((*batch, m, columns), F64), Spec((*batch, m if self.vectors == "full" else count, n), F64)]

    def compute(self, k: Kernel, q: Array, r: Array, a: Array) -> None:
        if self.vectors == "none":
            _fill(k, (q, r), a, "", lambda x: (None, np.linalg.qr(x, "r")))
        else:
            _fill(k, (q, r), a, "", lambda x: np.linalg.qr(x, "complete" if self.vectors == "full" else "reduced"))

    def vjp(self, b: GradientBuilder, gq: Value, gr: Value, q: Value, r: Value, a: Value) -> Gradients:
        """For a wide matrix, the columns past the square are `q @ r` and no more."""
        count = _smaller_size(b, a)
        if self.vectors == "none":
            q, _ = b.emit_all(QrOp, a)
            gq = b.zeros_like(q)
        elif self.vectors == "full":
            gq, q = _leading(b, gq, q, count)
        square, of_square, of_rest = r[..., :count, :count], gr[..., :count, :count], gr[..., :count, count:]
        gq = gq + a[..., count:] @ of_rest.mT
        half = triangle(b, square @ triangle(b, of_square, False).mT - gq.mT @ q, True, 0.5)
        first = b.emit(SolveTriangularOp, square, (gq + q @ (half + half.mT)).mT, lower=False).mT
        return [b.concat([first, q @ of_rest], -1)]


@irdl_op_definition
class LuOp(DecomposingOp):
    """The factors of a square matrix by partial pivoting, the row that each was swapped with, and the rows' order.

    `a[order]` is `l @ u`. The two triangles share a matrix, which lacks the diagonal of `l`: that is all ones.
    """

    name = "pir.lu"

    def infer(self, s: Sizes, a: Spec) -> list[Spec]:
        batch, n = _squares(s, a)
        return [Spec((*batch, n, n), F64), Spec((*batch, n), I64), Spec((*batch, n), I64)]

    def compute(self, k: Kernel, factors: Array, swaps: Array, order: Array, a: Array) -> None:
        from scipy.linalg.lapack import dgetrf  # SciPy is slow to import, and few programs get here

        def decompose(x: Array) -> tuple[Array, Array, Array]:
            lu, pivots, _ = dgetrf(x)
            rows = list(range(len(x)))
            for i, other in enumerate(pivots):
                rows[i], rows[other] = rows[other], rows[i]
            return lu, pivots, rows

        _fill(k, (factors, swaps, order), a, "", decompose)

    def vjp(self, b: GradientBuilder, g: Value, *values: Value) -> Gradients:
        *_, factors, _, order, _ = values
        size = b.dims(order)[-1]
        lower, upper = triangle(b, factors, True, 0) + _identity(b, size), triangle(b, factors, False)
        inner = triangle(b, lower.mT @ triangle(b, g, True, 0), True, 0)
        inner = inner + triangle(b, triangle(b, g, False) @ upper.mT, False)
        inner = b.emit(SolveTriangularOp, lower.mT, inner, lower=False)
        ordered = b.emit(SolveTriangularOp, upper, inner.mT, lower=False).mT
        return [(b.arange(size)[:, None] == order[..., None, :]).astype(F64) @ ordered]


def signed_log_determinant(b: Builder, a: Value) -> tuple[Value, Value]:
    factors, swaps, _ = b.emit_all(LuOp, a)
    steps = b.arange(b.dims(swaps)[-1])
    pivots = b.gather(factors, [steps, steps], -2)
    flips = ((swaps != steps) ^ (pivots < 0)).sum(-1)
    return b.where((pivots == 0).any(-1), 0.0, (1 - 2 * (flips & 1)).astype(F64)), b.log(abs(pivots)).sum(-1)


@irdl_op_definition
class DeterminantOp(CompositeOp):
    """The determinant. It has a gradient at a singular matrix too."""

    name = "pir.det"
    a = operand_def(AnyTensor)

    def infer(self, s: Sizes, a: Spec) -> Spec:
        return Spec(_squares(s, a)[0], F64)

    def expand(self, b: Builder, a: Value) -> Value:
        sign, size = signed_log_determinant(b, a)
        return sign * b.exp(size)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, a: Value) -> Gradients:
        identity = _identity(b, b.dims(a)[-1])

        def by_inverse() -> list[Value]:
            return [b.emit(SolveOp, a, out[..., None, None] * identity).mT]

        def by_singular_values() -> list[Value]:
            u, s, vt = b.emit_all(SvdOp, a)
            others = b.where(identity, 1, s[..., None, :]).prod(-1) * b.emit(DeterminantOp, u @ vt)[..., None]
            return [(u * others[..., None, :]) @ vt]

        (cofactors,) = b.branch((out == 0).any(), by_singular_values, by_inverse)
        return [g[..., None, None] * b.narrowed(cofactors, a.type)]


def _inverses(b: Builder, s: Value, cutoff: Value) -> Value:
    """Those of the singular values that are above `cutoff` times the largest, and else 0."""
    is_kept = s > cutoff * s[..., :1]
    return b.where(is_kept, 1 / b.where(is_kept, s, 1), 0)


def _through_inverse(b: Builder, u: Value, s: Value, vt: Value, inverses: Value, g: Value) -> Value:
    """The gradient of a matrix, from `g`, which is that of its pseudo-inverse's transpose."""
    inner = u.mT @ g @ vt.mT
    across, down, right, left = s[..., None, :], s[..., None], inverses[..., None, :], inverses[..., None]
    is_mixed, is_zero = (left == 0) ^ (right == 0), (left == 0) & (right == 0)
    of_even = b.where(is_mixed, (left - right) / b.where(is_mixed, down - across, 1), -left * right)
    of_odd = (left + right) / b.where(is_zero, 1, down + across)
    rates = inverses * inverses
    middle = (of_even * (inner + inner.mT) + of_odd * (inner - inner.mT)) / 2
    beside_u, beside_v = (g @ vt.mT - u @ inner) * rates[..., None, :], (u.mT @ g - inner @ vt) * rates[..., None]
    return (u @ middle + beside_u) @ vt + u @ beside_v


@irdl_op_definition
class PseudoInverseOp(CompositeOp):
    """The pseudo-inverse, for which singular values of up to `cutoff` times the largest count as 0."""

    name = "pir.pinv"
    CHECKS_DATA = True
    a = operand_def(AnyTensor)
    cutoff = operand_def(AnyTensor)

    def infer(self, s: Sizes, a: Spec, cutoff: Spec) -> Spec:
        batch, m, n = _matrices(a)
        _check_cutoff(cutoff)
        return Spec((*batch, n, m), F64)

    def expand(self, b: Builder, a: Value, cutoff: Value) -> Value:
        u, s, vt = b.emit_all(SvdOp, a)
        return (vt.mT * _inverses(b, s, cutoff)[..., None, :]) @ u.mT

    def vjp(self, b: GradientBuilder, g: Value, out: Value, a: Value, cutoff: Value) -> Gradients:
        u, s, vt = b.emit_all(SvdOp, a)
        return [_through_inverse(b, u, s, vt, _inverses(b, s, cutoff), g.mT)]


def _check_cutoff(cutoff: Spec) -> None:
    if cutoff.rank or cutoff.dtype != F64:
        raise VerifyError("the cutoff must be one float64")


@irdl_op_definition
class LeastSquaresOp(CompositeOp):
    """`pinv(a, cutoff) @ y` for two matrices, and the singular values of `a`."""

    name = "pir.lstsq"
    CHECKS_DATA = True
    res = var_result_def(AnyTensor)  # type: ignore[assignment]
    a = operand_def(AnyTensor)
    y = operand_def(AnyTensor)
    cutoff = operand_def(AnyTensor)

    def infer(self, s: Sizes, a: Spec, y: Spec, cutoff: Spec) -> list[Spec]:
        (batch, m, n), (others, rows, sides) = _matrices(a), _matrices(y)
        _check_cutoff(cutoff)
        if batch or others:
            raise VerifyError(f"needs two matrices, found ranks {a.rank} and {y.rank}")
        s.require(m == rows, "a matrix of shape {} does not suit a right-hand side of shape {}", a.shape, y.shape)
        return [Spec((n, sides), F64), Spec((s.min(m, n),), F64)]

    def expand(self, b: Builder, a: Value, y: Value, cutoff: Value) -> Sequence[Value]:
        """The triangle of `a` beside `y` holds a square problem with the same solution, and takes no vectors to find."""
        (m, n), (rows, sides) = b.dims(a), b.dims(y)
        if (same := m == rows) is not True:
            a = b.check(a, same, "a matrix does not suit its right-hand side")

        def shrunk() -> list[Value]:
            _, r = b.emit_all(QrOp, b.concat([a, y], 1), vectors="none")
            return [r[:n, :n], r[:n, n:]]

        has_few_sides = True if y.shape[1] == 1 else sides <= n
        if isinstance(has_few_sides, bool):
            square, side = shrunk() if has_few_sides else (a, y)
        else:
            square, side = b.branch(has_few_sides, shrunk, lambda: [a, y])
        u, s, vt = b.emit_all(SvdOp, square)
        x = vt.mT @ (_inverses(b, s, cutoff)[:, None] * (u.mT @ side))
        return [b.narrowed(part, result.type) for part, result in zip((x, s), b.wrap(self.results), strict=True)]

    def vjp(
        self, b: GradientBuilder, gx: Value, gs: Value, x: Value, _: Value, a: Value, y: Value, cutoff: Value
    ) -> Gradients:
        u, s, vt = b.emit_all(SvdOp, a)
        inverses = _inverses(b, s, cutoff)
        return [_through_inverse(b, u, s, vt, inverses, y @ gx.mT) + (u * gs) @ vt, (u * inverses) @ (vt @ gx)]
