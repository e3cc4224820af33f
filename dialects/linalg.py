"""Matrix products."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
)

from pir.dialects.base import TensorOp, common_dtype
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel
from pir.dialects.reduce import wide_dtype
from pir.dialects.shape import TransposeOp
from pir.dialects.sizes import Size, Sizes, Spec
from pir.dialects.types import AnyTensor
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


def product_shape(s: Sizes, a: Spec, b: Spec) -> tuple[Size, ...]:
    if a.rank < 2 or b.rank < 2:
        raise VerifyError(f"needs operands of rank 2 or more, found ranks {a.rank} and {b.rank}")
    s.same(a.shape[-1], b.shape[-2], "cannot multiply shapes {} and {}", a.shape, b.shape)
    return (*s.broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


@irdl_op_definition
class MatMulOp(TensorOp):
    """The product of the last two axes of each operand. The axes before them broadcast."""

    name = "pir.matmul"
    a = operand_def(AnyTensor)
    b = operand_def(AnyTensor)

    def infer(self, s: Sizes, a: Spec, b: Spec) -> Spec:
        return Spec(product_shape(s, a, b), common_dtype("iufc", a, b))

    def operations(self, out: Spec, a: Spec, b: Spec) -> Size:
        return 2 * math.prod(out.shape) * a.shape[-1]

    def compute(self, k: Kernel, out: Array, a: Array, b: Array) -> None:
        wide = wide_dtype(out.dtype)
        product = out if wide == out.dtype else k.scratch(out.shape, wide)
        a, b = (x if x.dtype == wide and _suits_blas(x) else k.contiguous(x, wide) for x in (a, b))
        k.matmul(a, b, product)
        if product is not out:
            k.xp.copyto(out, product, casting="same_kind")

    def simplify(self, b: Builder, x: Value, y: Value) -> Value | None:
        if x.shape[-1] == y.shape[-2] == 1:  # an outer product, as gradients of vectors make, can then be fused
            return x * y + 0  # a sum starts from +0, so it is never -0
        if x.rank == 2 and y.shape == (x.shape[1], 1) and _is_small_constant(b, x):
            return (y.reshape(1, -1) @ x.T).reshape(-1, 1)  # on the right, it is packed once
        return None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        tall = y.rank == 2 and x.rank > 2  # one tall product, not a matrix for each of the batch and then their sum
        left, right = (v.reshape(b.count(g, range(g.rank - 1)), b.dim(v, -1)) if tall else v for v in (x, g))
        of_y = _laid_out_as(y, self, left.mT, right)
        of_x = _laid_out_as(x, self, g, y.mT)
        return [b.unbroadcast(of_x, x, out, skip=2), of_y if tall else b.unbroadcast(of_y, y, out, skip=2)]


def _is_small_constant(b: Builder, x: Value) -> bool:
    """A weight of several rows, small enough that it does not matter if it is held in two layouts."""
    source = x.source(0) if isinstance(x.op, TransposeOp) else x
    return x.shape[0] != 1 and 64 < (source.size or 0) <= 4096 and b.known(source) is not None


def _laid_out_as(operand: Value, user: MatMulOp, x: Value, y: Value) -> Value:
    """`x @ y`. For an operand such as `w.T`, it is made as a transpose too, so that the gradient of `w` is row-major."""
    op = operand.op
    flipped = isinstance(op, TransposeOp) and op.parent is user.parent and op.perm[-2] == operand.rank - 1
    return (y.mT @ x.mT).mT if flipped else x @ y


def _suits_blas(x: Array) -> bool:
    """Whether the matrices are rows or columns of adjacent elements. NumPy would copy any others unseen."""
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    by_rows = across == x.itemsize and down >= columns * x.itemsize
    return by_rows or (down == x.itemsize and across >= rows * x.itemsize)
