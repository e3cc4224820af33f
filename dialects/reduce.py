"""Ops that work along whole axes: reductions and running sums."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
)

from pir.base.dtypes import ALL_KINDS, is_half, kind_of
from pir.dialects.base import Ints, Setting, TensorOp, check_axes, check_axis, common_dtype
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel
from pir.dialects.sizes import Sizes, Spec
from pir.dialects.types import F32, F64, I64, AnyTensor, DType, tensor_type

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


def reduced_shape(shape: tuple[Any, ...], axes: Ints, keepdims: bool) -> tuple[Any, ...]:
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape) if keepdims or axis not in axes)


def extreme(dtype: DType, highest: bool) -> Any:
    """The highest or the lowest value of `dtype`."""
    if dtype.kind == "b":
        return highest
    if kind_of(dtype) == "c":
        return complex(math.inf, math.inf) if highest else complex(-math.inf, -math.inf)
    if kind_of(dtype) == "f":
        return math.inf if highest else -math.inf
    return int(np.iinfo(dtype).max if highest else np.iinfo(dtype).min)


def wide_dtype(dtype: DType) -> DType:
    """The dtype in which sums of `dtype` are kept."""
    return F32 if is_half(dtype) else dtype


class ReduceOp(TensorOp):
    """Combines the elements along `axes` with the scalar primitive `COMBINE`. No elements give its identity."""

    x = operand_def(AnyTensor)
    COMBINE: ClassVar[str]
    KINDS: ClassVar[str] = "iufc"
    axes: Setting[Ints] = Setting(Ints)
    keepdims: Setting[bool] = Setting(bool, False)

    @property
    def in_order(self) -> bool:
        """Whether a kernel must take the elements one after another, and not in lanes or shares."""
        return False

    def identity(self, dtype: DType) -> Any:
        raise NotImplementedError

    def infer(self, s: Sizes, x: Spec) -> Spec:
        return Spec(reduced_shape(x.shape, check_axes(self.axes, x.rank), self.keepdims), common_dtype(self.KINDS, x))

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        reduce = getattr(k.xp, self.name.removeprefix("pir.reduce_"))
        if x.size == 0:
            out.fill(self.identity(out.dtype))
        elif self.COMBINE in ("min", "max"):
            reduce(x, axis=self.axes, out=out, keepdims=self.keepdims)
        else:
            # NumPy sums pairwise only along the fastest axis; across the others, float32 would drift.
            wide = F64 if self.COMBINE == "add" and kind_of(x.dtype) == "f" else wide_dtype(x.dtype)
            total = out if wide == out.dtype else k.scratch(out.shape, wide)
            reduce(x, axis=self.axes, dtype=wide, out=total, keepdims=self.keepdims)
            if total is not out:
                k.xp.copyto(out, total, casting="same_kind")

    def simplify(self, b: Builder, x: Value) -> Value | None:
        if any(x.shape[axis] != 1 for axis in self.axes):
            return None
        if self.axes and self.COMBINE == "add" and kind_of(x.dtype) == "f":
            x = x + 0.0  # a sum starts from +0, so it is never -0
        return x if self.keepdims else b.squeeze(x, self.axes)

    def aligned(self, b: Builder, reduced: Value) -> Value:
        """The result, or its gradient, with the axes of the operand."""
        return reduced if self.keepdims else b.unsqueeze(reduced, self.axes)


@irdl_op_definition
class ReduceSumOp(ReduceOp):
    """The sum along `axes`, in the operand's dtype."""

    name = "pir.reduce_sum"
    COMBINE = "add"

    def identity(self, dtype: DType) -> Any:
        return 0

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [b.broadcast_to(self.aligned(b, g), b.dims(x))]


@irdl_op_definition
class ReduceProdOp(ReduceOp):
    """The product along `axes`. Floats are multiplied one after another, as in NumPy."""

    name = "pir.reduce_prod"
    COMBINE = "mul"

    @property
    def in_order(self) -> bool:
        """Of factors that are large and small in turn, one lane would overflow and another underflow."""
        return kind_of(tensor_type(self.x).dtype) == "f"

    def identity(self, dtype: DType) -> Any:
        return 1

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        """Each element's slope is the product of the others, which `out / x` would miss where `x` is 0."""
        safe = b.where(x == 0, 1, x)
        others = safe.prod(self.axes, keepdims=True) / safe
        return [times_other_zeros(b, self.aligned(b, g) * others, x, lambda y: y.sum(self.axes, keepdims=True))]


def times_other_zeros(b: Builder, slope: Value, x: Value, total: Callable[[Value], Value]) -> Value:
    """`slope` times the zeros among the other factors of each element's product. `total` sums over those of a product.

    A single such zero stays a factor, and is not just taken for 0, since the second derivative is its slope.
    """
    count, zeros = (x == 0).astype(I64), b.where(x == 0, x, 0)
    others = total(count) - count
    return b.where(others == 0, slope, b.where(others == 1, slope, 0) * (total(zeros) - zeros))


class ReduceExtremeOp(ReduceOp):
    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        """Elements that tie share the gradient evenly."""
        chosen = x == self.aligned(b, out)
        ties = chosen.astype(wide_dtype(x.dtype)).sum(self.axes, keepdims=True)
        return [b.where(chosen, (self.aligned(b, g) / ties).astype(x.dtype), 0)]


@irdl_op_definition
class ReduceMaxOp(ReduceExtremeOp):
    """The maximum along `axes`; for bools, "any". No elements give the dtype's lowest value."""

    name = "pir.reduce_max"
    COMBINE, KINDS = "max", ALL_KINDS

    def identity(self, dtype: DType) -> Any:
        return extreme(dtype, False)


@irdl_op_definition
class ReduceMinOp(ReduceExtremeOp):
    """The minimum along `axes`; for bools, "all". No elements give the dtype's highest value."""

    name = "pir.reduce_min"
    COMBINE, KINDS = "min", ALL_KINDS

    def identity(self, dtype: DType) -> Any:
        return extreme(dtype, True)


class AlongAxisOp(TensorOp):
    x = operand_def(AnyTensor)
    axis: Setting[int] = Setting(int)

    def rows(self, k: Kernel, x: Array) -> Array:
        """`x` with the axis last, in row-major order. NumPy would make this copy out of the pool's sight."""
        return k.contiguous(k.xp.moveaxis(x, self.axis, -1))


class ArgExtremeOp(AlongAxisOp):
    BEATS: ClassVar[str]
    """The comparison by which an element replaces the best so far."""

    def infer(self, s: Sizes, x: Spec) -> Spec:
        s.require(x.shape[check_axis(self.axis, x.rank)] > 0, "axis {} of shape {} is empty", self.axis, x.shape)
        return Spec(reduced_shape(x.shape, (self.axis,), False), I64)

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        rows = self.rows(k, x)
        if isinstance(rows, np.ndarray) and not rows.flags.writeable:
            k.charge(rows.nbytes)  # NumPy copies a read-only operand
        getattr(k.xp, self.name.removeprefix("pir."))(rows, axis=-1, out=out)


@irdl_op_definition
class ArgMaxOp(ArgExtremeOp):
    """The position of the first maximum, or of the first NaN, along `axis`."""

    name = "pir.argmax"
    BEATS = "gt"


@irdl_op_definition
class ArgMinOp(ArgExtremeOp):
    """The position of the first minimum, or of the first NaN, along `axis`."""

    name = "pir.argmin"
    BEATS = "lt"


@irdl_op_definition
class CumSumOp(AlongAxisOp):
    """The running sum along `axis`, each element included."""

    name = "pir.cumsum"

    def infer(self, s: Sizes, x: Spec) -> Spec:
        check_axis(self.axis, x.rank)
        return Spec(x.shape, common_dtype("iufc", x))

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        if (wide := wide_dtype(x.dtype)) == x.dtype:
            k.xp.cumsum(x, axis=self.axis, dtype=wide, out=out)
            return
        k.xp.cumsum(k.contiguous(x, wide), axis=self.axis, dtype=wide, out=(total := k.scratch(x.shape, wide)))
        k.xp.copyto(out, total, casting="same_kind")

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        backwards = {self.axis: slice(None, None, -1)}
        return [b.slice(b.slice(g, backwards).cumsum(self.axis), backwards)]
