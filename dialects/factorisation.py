"""Factoring square matrices, and solving linear systems. The matrices are the last two axes.

Each op has a gradient in closed form, and stays whole until compilation. A small matrix of static size then becomes a
loop, which native code can hold, and any other a call of LAPACK.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from xdsl.irdl import irdl_op_definition, operand_def, var_operand_def

from pir.dialects import lapack
from pir.dialects.base import CompositeOp, Setting, TensorOp, common_dtype
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel
from pir.dialects.reduce import wide_dtype
from pir.dialects.sizes import Sizes, Spec
from pir.dialects.types import AnyTensor, tensor_type
from pir.dtypes import is_half
from pir.errors import RunError, VerifyError

if TYPE_CHECKING:
    from pir.dialects.builder import Builder
    from pir.dialects.gradient_builder import GradientBuilder
    from pir.dialects.value import Value

INLINE_ROWS = 16
"""The most rows of a matrix that is factored by a loop."""


def _result(s: Sizes, a: Spec, *sides: Spec) -> Spec:
    """The shape of `a`, or that of the right-hand side where there is one."""
    if a.rank < 2:
        raise VerifyError(f"needs a matrix, found rank {a.rank}")
    rows = s.same(a.shape[-2], a.shape[-1], "shape {} is not square", a.shape)
    dtype = common_dtype("f", a, *sides)
    if not sides:
        return Spec((*a.shape[:-2], rows, rows), dtype)
    (y,) = sides
    if y.rank != a.rank:
        raise VerifyError(f"needs operands of one rank, found ranks {a.rank} and {y.rank}")
    message = "a matrix of shape {} does not suit a right-hand side of shape {}"
    pairs = zip((*a.shape[:-2], rows), y.shape, strict=False)
    return Spec((*(s.same(own, other, message, a.shape, y.shape) for own, other in pairs), y.shape[-1]), dtype)


def _triangle(b: Builder, x: Value, lower: bool, diagonal: float = 1) -> Value:
    """A triangle of square matrices, with its diagonal scaled."""
    column = b.arange(b.dim(x, -1))
    row = column[:, None]
    return b.where(row == column, x * diagonal, b.where(row > column if lower else row < column, x, 0))


def _for_each_row(b: Builder, rows: int, x: Value, step: Callable[[Value, Value], Value]) -> Value:
    """`x` after `x = step(j, x)` for each row j."""

    def body(j: Value, x: Value) -> list[Value]:
        return [j + 1 < rows, j + 1, b.narrowed(step(j, x), x.type)]

    return b.loop(b.constant(True), [b.constant(0), x], body)[1]


class FactoringOp(CompositeOp):
    CHECKS_DATA = True

    def infer(self, s: Sizes, a: Spec, *sides: Spec) -> Spec:
        return _result(s, a, *sides)

    def expand(self, b: Builder, *operands: Value) -> Value:
        a, *sides = (x.astype(wide_dtype(x.dtype)) for x in operands)
        result, rows = tensor_type(self.result), a.shape[-1]
        if rows is None or rows != a.shape[-2] or not 0 < rows <= INLINE_ROWS:
            return b.emit(LapackOp, a, *sides, routine=self.routine()).astype(result.dtype)
        for y in sides:  # the loops would stretch a size of 1
            for own, other in zip(b.dims(a)[:-1], b.dims(y), strict=False):
                if (same := own == other) is not True:
                    a = b.check(a, same, "a matrix does not suit its right-hand side")
        a, *sides = (b.refine(x, [*result.shape[:-1], x.shape[-1]]) for x in (a, *sides))
        return self.inline(b, rows, a, *sides).astype(result.dtype)

    def routine(self) -> str:
        return self.name.removeprefix("pir.")

    def inline(self, b: Builder, rows: int, *operands: Any, **_: Any) -> Value:
        raise NotImplementedError


@irdl_op_definition
class CholeskyOp(FactoringOp):
    """The lower triangle `l` for which `l @ l.mT` is `a`, of which only the lower triangle is read.

    A matrix that is not positive definite fails the run.
    """

    name = "pir.cholesky"
    a = operand_def(AnyTensor)

    def inline(self, b: Builder, rows: int, a: Value) -> Value:
        index = b.arange(rows)

        def eliminate(j: Value, x: Value) -> Value:
            pivot = x[..., j, j]
            column = x[..., j] / b.sqrt(b.check(pivot, pivot > 0, lapack.NOT_POSITIVE))[..., None]
            down, across = column[..., None], column[..., None, :]
            return b.where(index < j, x, b.where(index == j, down, x - down * across))

        return _triangle(b, _for_each_row(b, rows, a, eliminate), True)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, a: Value) -> Gradients:
        """With T for the lower triangle at half its diagonal: `s = l⁻ᵀ T(lᵀ g) l⁻¹`, and the gradient is `T(s + sᵀ)`."""
        s = _triangle(b, out.mT @ _triangle(b, g, True), True, 0.5)
        for _ in range(2):
            s = b.emit(SolveTriangularOp, out.mT, s, lower=False).mT
        return [_triangle(b, s + s.mT, True, 0.5)]


def _substitute(b: Builder, rows: int, a: Value, y: Value, lower: bool) -> Value:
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

    def routine(self) -> str:
        return "solve_lower" if self.lower else "solve_upper"

    def inline(self, b: Builder, rows: int, a: Value, y: Value) -> Value:
        return _substitute(b, rows, a, y, self.lower)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, a: Value, y: Value) -> Gradients:
        of_y = b.emit(SolveTriangularOp, a.mT, g, lower=not self.lower)
        return [_triangle(b, -of_y @ out.mT, self.lower), of_y]


@irdl_op_definition
class SolveOp(FactoringOp):
    """The `x` for which `a @ x` is `y`. The operands' leading axes are the same. A singular matrix fails the run."""

    name = "pir.solve"
    a = operand_def(AnyTensor)
    y = operand_def(AnyTensor)

    def inline(self, b: Builder, rows: int, a: Value, y: Value) -> Value:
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


@irdl_op_definition
class LapackOp(TensorOp):
    """A factorisation or a solve, by the library: `routine` is a key of `lapack.ROUTINES`."""

    name = "pir.lapack"
    a = operand_def(AnyTensor)
    sides = var_operand_def(AnyTensor)
    INTERNAL = CHECKS_DATA = True
    routine: Setting[str] = Setting(str)

    def infer(self, s: Sizes, a: Spec, *sides: Spec) -> Spec:
        if self.routine not in lapack.ROUTINES or len(sides) != (self.routine != "cholesky") or is_half(a.dtype):
            raise VerifyError(f"there is no routine {self.routine!r} for {1 + len(sides)} operands of {a.dtype}")
        return _result(s, a, *sides)

    def compute(self, k: Kernel, out: Array, *operands: Array) -> None:
        if k.xp is not np:
            raise RunError(f"{self.routine} runs on a GPU only for matrices of a static size up to {INLINE_ROWS}")
        if out.size:
            lapack.ROUTINES[self.routine](k, out, *operands)
