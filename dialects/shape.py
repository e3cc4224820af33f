"""Ops that read a shape, or give the same elements another one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    traits_def,
    var_operand_def,
)

from pir.dialects.base import Ints, Setting, TensorOp, ViewOp, check_axes, check_axis, static_size
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel
from pir.dialects.sizes import UNKNOWN, Size, Sizes, Spec, is_, known
from pir.dialects.traits import FreshResult
from pir.dialects.types import I64, AnyTensor, SizeTensor, TensorType, Type, accepts, tensor_type
from pir.errors import RunError, VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder

Strides = Sequence[Size]


class MeasureOp:
    """Marks an op that needs its operand's shape or length, but not its data."""


@irdl_op_definition
class DimOp(TensorOp, MeasureOp):
    """The size of `axis`."""

    name = "pir.dim"
    x = operand_def(AnyTensor)
    axis: Setting[int] = Setting(int)

    def infer(self, s: Sizes, x: Spec) -> Spec:
        check_axis(self.axis, x.rank)
        return Spec((), I64)

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        out.fill(x.shape[self.axis])

    def simplify(self, b: Builder, x: Value) -> Value | None:
        return None if x.shape[self.axis] is None else b.constant(x.shape[self.axis], I64)


@irdl_op_definition
class ShapeOp(TensorOp, MeasureOp):
    """All sizes, as a vector. The operand's rank may be unknown."""

    name = "pir.shape"
    x = operand_def(AnyTensor)

    def types(self) -> Sequence[Type]:
        return super().types() if tensor_type(self.operands[0]).ranked else [TensorType(I64, [None])]

    def infer(self, s: Sizes, x: Spec) -> Spec:
        return Spec((x.rank,), I64)

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        for axis, size in enumerate(x.shape):
            out[axis] = size

    def simplify(self, b: Builder, x: Value) -> Value | None:
        return b.vector(b.dims(x)) if x.ranked else None


@irdl_op_definition
class IotaOp(TensorOp):
    """The vector 0, 1, ... of `n` elements."""

    name = "pir.iota"
    n = operand_def(SizeTensor)

    def infer(self, s: Sizes, n: Size) -> Spec:
        s.require(n >= 0, "the length {} is negative", n)
        return Spec((n,), I64)

    def compute(self, k: Kernel, out: Array, n: int) -> None:
        count_up(k, out)


def count_up(k: Kernel, out: Array) -> None:
    """Fills a vector with 0, 1, ... `arange` has no `out`."""
    out[:1] = 0
    done = 1
    while done < len(out):
        count = min(done, len(out) - done)
        k.xp.add(out[:count], done, out=out[done : done + count])
        done += count


def _reshaped_spec(s: Sizes, x: Spec, sizes: Sequence[Size]) -> Spec:
    message, details = "cannot reshape {} to {}", (x.shape, sizes)
    for size in sizes:
        s.require(size >= -1, message, *details)
    s.require(sum(s.select(size == -1, 1, 0) for size in sizes) <= 1, message, *details)
    given, total = s.product(s.select(size == -1, 1, size) for size in sizes), s.product(x.shape)
    shape = tuple(
        size if known(size) and size >= 0 else s.select(size == -1, total // s.max(given, 1), size) for size in sizes
    )
    s.require(s.product(shape) == total, message, *details)
    return Spec(shape, x.dtype)


def reshaped_strides(old: Sequence[Size], strides: Strides, new: Sequence[Size]) -> Strides | None:
    """Strides that show the same elements in the shape `new`, where what is known proves that there are some."""
    runs: list[tuple[Size, Size]] = []  # the length and stride of each stretch of evenly spaced elements
    for size, stride in zip(old, strides, strict=True):
        if is_(size, 1):
            continue
        if runs and all(map(known, (size, stride, *runs[-1]))) and runs[-1][1] == size * stride:
            size *= runs.pop()[0]
        runs.append((size, stride))
    result: list[Size] = []
    for size in reversed(new):
        if is_(size, 1):
            result.append(0)
            continue
        if not runs:
            return None
        length, stride = runs.pop()
        result.append(stride)
        if length is size:
            continue
        if not (known(length) and known(size) and size and length % size == 0):
            return None
        if length != size:
            runs.append((length // size, stride * size))
    return None if runs else result[::-1]


@irdl_op_definition
class ReshapeOp(ViewOp):
    """The elements, in row-major order, in the shape that the sizes give. One size may be -1, for "the rest".

    It copies only where the operand's strides allow no view. The operand's rank may be unknown.
    """

    name = "pir.reshape"
    x = operand_def(AnyTensor)
    sizes = var_operand_def(SizeTensor)

    def static_operands(self) -> list[Any]:
        x = tensor_type(self.operands[0])
        return [Spec.of(x) if x.ranked else Spec((UNKNOWN,), x.dtype), *map(static_size, self.operands[1:])]

    def infer(self, s: Sizes, x: Spec, *sizes: Size) -> Spec:
        return _reshaped_spec(s, x, sizes)

    def view(self, k: Kernel, shape: Ints, x: Array, *sizes: int) -> Array | None:
        shares = x.flags.c_contiguous or x.size == 0 or reshaped_strides(x.shape, x.strides, shape) is not None
        return x.reshape(shape) if shares else None

    def restride(self, s: Sizes, x: Spec, strides: Strides, out: Spec, *sizes: Size) -> tuple[Size, Strides] | None:
        found = reshaped_strides(x.shape, strides, out.shape)
        return None if found is None else (0, found)

    def simplify(self, b: Builder, x: Value, *sizes: Value) -> Value | None:
        if x.size is not None and x.type == tensor_type(self.result):
            return x
        if isinstance(x.op, ReshapeOp | SqueezeOp | UnsqueezeOp):
            shape = tensor_type(self.result).shape
            return b.reshape(x.source(0), [size if n is None else n for n, size in zip(shape, sizes, strict=True)])
        return None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, *sizes: Value) -> Gradients:
        return [b.shaped_like(g, x)]


@irdl_op_definition
class ReshapeToOp(TensorOp):
    """A copy in the shape that a vector gives. The rank of the result is unknown until the run."""

    name = "pir.reshape_to"
    x = operand_def(AnyTensor)
    sizes = operand_def(AnyTensor)
    CHECKS_DATA = SIZED_BY_DATA = True

    def types(self) -> Sequence[Type]:
        x, shape = map(tensor_type, self.operands)
        if shape.dtype != I64 or len(shape.shape) != 1:
            raise VerifyError(f"the shape must be a vector of i64, found {shape}")
        return [TensorType(x.dtype, None)]

    def run_specs(self, k: Kernel, x: Array, shape: Array) -> list[Spec]:
        return [_reshaped_spec(Sizes(), Spec(x.shape, x.dtype), [k.read(size) for size in shape])]

    def compute(self, k: Kernel, out: Array, x: Array, shape: Array) -> None:
        k.xp.copyto(out.reshape(x.shape), x)

    def simplify(self, b: Builder, x: Value, shape: Value) -> Value | None:
        return None if shape.size is None else b.reshape(x, b.elements(shape))

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, shape: Value) -> Gradients:
        return [b.shaped_like(g, x)]


@irdl_op_definition
class SqueezeOp(ViewOp):
    """Drops `axes`, each of size 1."""

    name = "pir.squeeze"
    x = operand_def(AnyTensor)
    axes: Setting[Ints] = Setting(Ints)

    def kept(self, items: Sequence[Size]) -> tuple[Size, ...]:
        return tuple(item for axis, item in enumerate(items) if axis not in self.axes)

    def infer(self, s: Sizes, x: Spec) -> Spec:
        for axis in check_axes(self.axes, x.rank):
            s.require(x.shape[axis] == 1, "axis {} of shape {} is not of size 1", axis, x.shape)
        return Spec(self.kept(x.shape), x.dtype)

    def view(self, k: Kernel, shape: Ints, x: Array) -> Array:
        return x.squeeze(self.axes)

    def restride(self, s: Sizes, x: Spec, strides: Strides, out: Spec) -> tuple[Size, Strides]:
        return 0, self.kept(strides)

    def simplify(self, b: Builder, x: Value) -> Value | None:
        if isinstance(x.op, UnsqueezeOp) and x.op.axes == self.axes:
            return x.source(0)
        if x.shape == (1,) and self.axes:
            return x[0]
        return None if self.axes else x

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [b.unsqueeze(g, self.axes)]


@irdl_op_definition
class UnsqueezeOp(ViewOp):
    """Adds axes of size 1, at the positions `axes` of the result."""

    name = "pir.unsqueeze"
    x = operand_def(AnyTensor)
    axes: Setting[Ints] = Setting(Ints)

    def spread(self, items: Sequence[Size], filler: int) -> tuple[Size, ...]:
        rest = iter(items)
        return tuple(filler if axis in self.axes else next(rest) for axis in range(len(items) + len(self.axes)))

    def infer(self, s: Sizes, x: Spec) -> Spec:
        check_axes(self.axes, x.rank + len(self.axes))
        return Spec(self.spread(x.shape, 1), x.dtype)

    def view(self, k: Kernel, shape: Ints, x: Array) -> Array:
        return x.reshape(shape)

    def restride(self, s: Sizes, x: Spec, strides: Strides, out: Spec) -> tuple[Size, Strides]:
        return 0, self.spread(strides, 0)

    def simplify(self, b: Builder, x: Value) -> Value | None:
        return None if self.axes else x

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [b.squeeze(g, self.axes)]


@irdl_op_definition
class TransposeOp(ViewOp):
    """Axis `i` of the result is axis `perm[i]` of the operand."""

    name = "pir.transpose"
    x = operand_def(AnyTensor)
    perm: Setting[Ints] = Setting(Ints)

    def infer(self, s: Sizes, x: Spec) -> Spec:
        if sorted(self.perm) != list(range(x.rank)):
            raise VerifyError(f"{list(self.perm)} is not a permutation of {x.rank} axes")
        return Spec(tuple(x.shape[axis] for axis in self.perm), x.dtype)

    def view(self, k: Kernel, shape: Ints, x: Array) -> Array:
        return x.transpose(self.perm)

    def restride(self, s: Sizes, x: Spec, strides: Strides, out: Spec) -> tuple[Size, Strides]:
        return 0, [strides[axis] for axis in self.perm]

    def simplify(self, b: Builder, x: Value) -> Value | None:
        if isinstance(x.op, TransposeOp):
            return b.transpose(x.source(0), [x.op.perm[axis] for axis in self.perm])
        return x if self.perm == tuple(range(x.rank)) else None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [b.transpose(g, sorted(range(x.rank), key=self.perm.__getitem__))]


def broadcast_strides(s: Sizes, shape: Sequence[Size], strides: Strides, target: Sequence[Size]) -> Strides:
    """The strides with which a tensor repeats to fill the shape `target`."""
    lead = len(target) - len(shape)
    kept = zip(shape, strides, target[lead:], strict=True)
    return [0] * lead + [stride if n is m and not known(n) else s.select(n == 1, 0, stride) for n, stride, m in kept]


@irdl_op_definition
class BroadcastOp(ViewOp):
    """Repeats the operand, without copying it, to the shape that the sizes give."""

    name = "pir.broadcast"
    x = operand_def(AnyTensor)
    sizes = var_operand_def(SizeTensor)

    def infer(self, s: Sizes, x: Spec, *sizes: Size) -> Spec:
        for size in sizes:
            s.require(size >= 0, "shape {} has a negative size", sizes)
        s.fits(x.shape, sizes)
        own = (1,) * (len(sizes) - x.rank) + x.shape
        return Spec(tuple(n if known(n) and n != 1 else size for n, size in zip(own, sizes, strict=True)), x.dtype)

    def view(self, k: Kernel, shape: Ints, x: Array, *sizes: int) -> Array:
        if x.size and x.size == Sizes().product(shape):
            return x.reshape(shape)  # stays writable, unlike a broadcast
        try:
            return k.xp.broadcast_to(x, shape)
        except ValueError:
            raise RunError(f"shape {list(shape)} is too large") from None

    def restride(self, s: Sizes, x: Spec, strides: Strides, out: Spec, *sizes: Size) -> tuple[Size, Strides]:
        return 0, broadcast_strides(s, x.shape, strides, out.shape)

    def simplify(self, b: Builder, x: Value, *sizes: Value) -> Value | None:
        return x if x.size is not None and x.type == tensor_type(self.result) else None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, *sizes: Value) -> Gradients:
        return [b.unbroadcast(g, x, out)]


@irdl_op_definition
class RefineOp(ViewOp):
    """The operand as the narrower `type`, which is checked in the run. The operand's rank may be unknown."""

    name = "pir.refine"
    x = operand_def(AnyTensor)
    type: Setting[TensorType] = Setting(TensorType)

    def static_operands(self) -> list[Any]:
        x = tensor_type(self.operands[0])
        return [Spec.of(x) if x.ranked else Spec((UNKNOWN,) * len(self.type.shape), x.dtype)]

    def infer(self, s: Sizes, x: Spec) -> Spec:
        message = "a {} of shape {} is not a " + str(self.type)
        s.require(x.dtype == self.type.dtype and x.rank == len(self.type.shape), message, str(x.dtype), x.shape)
        pairs = zip(x.shape, self.type.shape, strict=True)
        return Spec(tuple(n if m is None else s.same(n, m, message, str(x.dtype), x.shape) for n, m in pairs), x.dtype)

    def view(self, k: Kernel, shape: Ints, x: Array) -> Array:
        return x

    def restride(self, s: Sizes, x: Spec, strides: Strides, out: Spec) -> tuple[Size, Strides]:
        return 0, strides

    def simplify(self, b: Builder, x: Value) -> Value | None:
        return x if accepts(self.type, x.type) else None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [b.conformed(g, out, x)]


@irdl_op_definition
class CheckOp(ViewOp):
    """The first operand, if the second, a `tensor<i64>`, is not 0. Otherwise the run fails with `message`."""

    name = "pir.check"
    x = operand_def(AnyTensor)
    holds = operand_def(SizeTensor)
    message: Setting[str] = Setting(str)

    def static_operands(self) -> list[Any]:
        static_size(self.operands[1])
        return [Spec.of(tensor_type(self.operands[0])), UNKNOWN]  # it may sit in a branch that never runs

    def infer(self, s: Sizes, x: Spec, holds: Size) -> Spec:
        s.require(holds != 0, "{}", self.message)
        return x

    def view(self, k: Kernel, shape: Ints, x: Array, holds: int) -> Array:
        return x

    def restride(self, s: Sizes, x: Spec, strides: Strides, out: Spec, holds: Size) -> tuple[Size, Strides]:
        return 0, strides

    def simplify(self, b: Builder, x: Value, holds: Value) -> Value | None:
        return x if holds.const else None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, holds: Value) -> Gradients:
        return [g]


@irdl_op_definition
class BarrierOp(ViewOp):
    """The operand. No pass looks through it, so what is computed from it is computed anew, and not kept from before."""

    name = "pir.barrier"
    x = operand_def(AnyTensor)
    traits = traits_def(FreshResult())
    BARRIER = True

    def infer(self, s: Sizes, x: Spec) -> Spec:
        return x

    def foldable(self, x: Array) -> bool:
        return False

    def view(self, k: Kernel, shape: Ints, x: Array) -> Array:
        return x

    def restride(self, s: Sizes, x: Spec, strides: Strides, out: Spec) -> tuple[Size, Strides]:
        return 0, strides

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g]
