"""Factoring square matrices, and solving linear systems. The matrices are the last two axes.

Each op has a gradient in closed form. The CPU has kernels for them. Their definitions, which a GPU runs, are loops with
one trip for each row.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xdsl.irdl import irdl_op_definition, operand_def

from pir.dialects import lapack
from pir.dialects.base import CompositeOp, Op, Setting, common_dtype
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel
from pir.dialects.reduce import wide_dtype
from pir.dialects.sizes import Size, Sizes, Spec
from pir.dialects.types import F32, F64, AnyTensor, tensor_type
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


def _result(s: Sizes, a: Spec, *sides: Spec) -> Spec:
    """The shape of `a`, or that of the right-hand side where there is one."""
    if a.rank < 2:
        raise VerifyError(f"needs a matrix, found rank {a.rank}")
    rows = s.same(a.shape[-2], a.shape[-1], "shape {} is not square", a.shape)
    dtype = common_dtype("fc", a, *sides)
    if not sides:
        return Spec((*a.shape[:-2], rows, rows), dtype)
    (y,) = sides
    if y.rank != a.rank:
        raise VerifyError(f"needs operands of one rank, found ranks {a.rank} and {y.rank}")
    message = "a matrix of shape {} does not suit a right-hand side of shape {}"
    pairs = zip((*a.shape[:-2], rows), y.shape, strict=False)
    return Spec((*(s.same(own, other, message, a.shape, y.shape) for own, other in pairs), y.shape[-1]), dtype)


def triangle(b: Builder, x: Value, lower: bool, diagonal: float = 1) -> Value:
    """A triangle of square matrices, with its diagonal scaled."""
    column = b.arange(b.dim(x, -1))
    row = column[:, None]
    return b.where(row == column, x * diagonal, b.where(row > column if lower else row < column, x, 0))


def _for_each_row(b: Builder, rows: Size, x: Value, step: Callable[[Value, Value], Value]) -> Value:
    """`x` after `x = step(j, x)` for each row j."""

    def body(j: Value, x: Value) -> list[Value]:
        return [j + 1 < rows, j + 1, b.narrowed(step(j, x), x.type)]

    return b.loop(b.value(rows > 0), [b.constant(0), x], body)[1]


def has_reference_kernel(op: Op) -> bool:
    """Whether `op` is one of these, in a dtype that LAPACK has."""
    return isinstance(op, FactoringOp) and tensor_type(op.result).dtype in (F32, F64)


class FactoringOp(CompositeOp):
    CHECKS_DATA = True

    def infer(self, s: Sizes, a: Spec, *sides: Spec) -> Spec:
        return _result(s, a, *sides)

    def expand(self, b: Builder, *operands: Value) -> Value:
        result = tensor_type(self.result)
        if (wide := wide_dtype(result.dtype)) != result.dtype:
            return b.emit(type(self), *(x.astype(wide) for x in operands), **self.settings).astype(result.dtype)
        (a, *sides), rows = operands, b.dims(operands[0])[-1]
        pairs = [(b.dims(a)[-2], rows), *(pair for y in sides for pair in zip(b.dims(a)[:-1], b.dims(y), strict=False))]
        for own, other in pairs:  # the loops would stretch a size of 1
            if (same := own == other) is not True:
                a = b.check(a, same, "a matrix is not square, or does not suit its right-hand side")
        a, *sides = (b.refine(x, [*result.shape[:-1], x.shape[-1]]) for x in (a, *sides))
        if result.shape[-2] == 0:  # a loop's body could not be built
            return b.broadcast_to(a.sum(), b.dims(sides[0] if sides else a))
        return self.by_rows(b, rows, a, *sides)

    def by_rows(self, b: Builder, rows: Size, *operands: Any, **_: Any) -> Value:
        raise NotImplementedError


@irdl_op_definition
class CholeskyOp(FactoringOp):
    """The lower triangle `l` for which `l @ l.mT` is `a`, of which only the lower triangle is read.

    A matrix that is not positive definite fails the run.
    """

    name = "pir.cholesky"
    a = operand_def(AnyTensor)

    def compute(self, k: Kernel, out: Array, a: Array) -> None:
        lapack.cholesky(k, out, a)

    def by_rows(self, b: Builder, rows: Size, a: Value) -> Value:
        index = b.arange(rows)

        def eliminate(j: Value, x: Value) -> Value:
            pivot = x[..., j, j]
            column = x[..., j] / b.sqrt(b.check(pivot, pivot > 0, lapack.NOT_POSITIVE))[..., None]
            down, across = column[..., None], column[..., None, :]
            return b.where(index < j, x, b.where(index == j, down, x - down * across))

        return triangle(b, _for_each_row(b, rows, a, eliminate), True)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, a: Value) -> Gradients:
        """With T for the lower triangle at half its diagonal: `s = l⁻ᵀ T(lᵀ g) l⁻¹`, and the gradient is `T(s + sᵀ)`."""
        s = triangle(b, out.mT @ triangle(b, g, True), True, 0.5)
        for _ in range(2):
            s = b.emit(SolveTriangularOp, out.mT, s, lower=False).mT
        return [triangle(b, s + s.mT, True, 0.5)]


def _substitute(b: Builder, rows: Size, a: Value, y: Value, lower: bool) -> Value:
    index = b.arange(rows)[:, None]

    def eliminate(step: Value, x: Value) -> Value:
        j = step if lower else rows - 1 - step
        pivot = a[..., j, j]
        solved = (x[..., j, :] / b.check(pivot, pivot != 0, lapack.SINGULAR)[..., None])[..., None, :]
        rest = b.where(index > j if lower else index < j, x - a[..., j][..., None] * solved, x)
        return b.where(index == j, solved, rest)

    return _for_each_row(b, rows, y, eliminate)


@irdl_op_definition
class SolveTriangularOp(FactoringOp):
    """As `pir.solve`, with the upper or the `lower` triangle of `a`. The rest of `a` is not read."""

    name = "pir.solve_triangular"
    a = operand_def(AnyTensor)
    y = operand_def(AnyTensor)
    lower: Setting[bool] = Setting(bool, False)

    def compute(self, k: Kernel, out: Array, a: Array, y: Array) -> None:
        lapack.solve_triangular(k, out, a, y, self.lower)

    def by_rows(self, b: Builder, rows: Size, a: Value, y: Value) -> Value:
        return _substitute(b, rows, a, y, self.lower)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, a: Value, y: Value) -> Gradients:
        of_y = b.emit(SolveTriangularOp, a.mT, g, lower=not self.lower)
        return [triangle(b, -of_y @ out.mT, self.lower), of_y]


@irdl_op_definition
class SolveOp(FactoringOp):
    """The `x` for which `a @ x` is `y`. The operands' leading axes are the same. A singular matrix fails the run."""

    name = "pir.solve"
    a = operand_def(AnyTensor)
    y = operand_def(AnyTensor)

    def compute(self, k: Kernel, out: Array, a: Array, y: Array) -> None:
        lapack.solve(k, out, a, y)

    def by_rows(self, b: Builder, rows: Size, a: Value, y: Value) -> Value:
        """Gaussian elimination with partial pivoting, of `a` and `y` side by side."""
        index = b.arange(rows)[:, None]

        def eliminate(j: Value, x: Value) -> Value:
            best = b.where(index >= j, abs(x[..., j][..., None]), -1).argmax(-2)[..., None]
            top = b.where(index == best, x, 0).sum(-2, keepdims=True)
            x = b.where(index == j, top, b.where(index == best, x[..., j, :][..., None, :], x))
            return b.where(index > j, x - (x[..., j] / top[..., j])[..., None] * top, x)

        system = _for_each_row(b, rows, b.concat([a, y], -1), eliminate)
        return _substitute(b, rows, system[..., :rows], system[..., rows:], False)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, a: Value, y: Value) -> Gradients:
        of_y = b.emit(SolveOp, a.mT, g)
        return [-of_y @ out.mT, of_y]
