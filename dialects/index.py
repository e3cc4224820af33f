"""Ops that address elements by tensors of indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    var_operand_def,
)

from pir.dialects.base import Setting, TensorOp, check_axis, common_dtype
from pir.dialects.gradient import Gradients, Part
from pir.dialects.kernel import Array, Kernel
from pir.dialects.reduce import times_other_zeros
from pir.dialects.shape import IotaOp
from pir.dialects.sizes import Size, Sizes, Spec
from pir.dialects.slicing import SHAPE_VECTOR, Path, Step, WriteOp
from pir.dialects.types import BOOL, I64, AnyTensor, SizeTensor
from pir.errors import RunError, VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


class IndexedOp(TensorOp):
    """An op on `x[:, ..., i, j, ...]`: one index tensor for each axis from `axis` on.

    The index tensors broadcast together. A negative index counts from the end, and one out of range fails the run.
    """

    CHECKS_DATA = True
    axis: Setting[int] = Setting(int, 0)

    def picked_shape(self, s: Sizes, x: Spec, indices: Sequence[Spec]) -> tuple[Size, ...]:
        check_axis(self.axis, x.rank)
        if self.axis + len(indices) > x.rank:
            raise VerifyError(f"{len(indices)} indices from axis {self.axis} are too many for rank {x.rank}")
        for index in indices:
            if index.dtype.kind != "i":
                raise VerifyError(f"indices must be signed integers, found {index.dtype}")
        picks = s.broadcast(*(index.shape for index in indices))
        return x.shape[: self.axis] + picks + x.shape[self.axis + len(indices) :]

    def flatten(self, k: Kernel, x: Array, indices: Sequence[Array]) -> tuple[Array, tuple[int, int, int]]:
        """Checks the indices. Gives them as one vector, and the three-axis shape of `x` whose middle it indexes."""
        xp, stop = k.xp, self.axis + len(indices)
        rows = k.scratch(np.broadcast_shapes(*(index.shape for index in indices)), I64)
        rows.fill(0)
        for index, size in zip(indices, x.shape[self.axis : stop], strict=True):
            if not rows.size:
                break
            lowest = k.read(index.min())
            for bound in (lowest, k.read(index.max())):
                Sizes().position(bound, size, "an axis of size")
            if lowest < 0:
                index, signed = k.scratch(index.shape, I64), index
                xp.remainder(signed, np.int64(size), out=index)
            xp.multiply(rows, size, out=rows)
            xp.add(rows, index, out=rows)
        return rows.reshape(-1), (
            math.prod(x.shape[: self.axis]),
            math.prod(x.shape[self.axis : stop]),
            math.prod(x.shape[stop:]),
        )


@irdl_op_definition
class GatherOp(IndexedOp):
    """`x[:, ..., i, j, ...]`, with one index tensor for each axis from `axis` on."""

    name = "pir.gather"
    x = operand_def(AnyTensor)
    indices = var_operand_def(AnyTensor)

    def infer(self, s: Sizes, x: Spec, *indices: Spec) -> Spec:
        return Spec(self.picked_shape(s, x, indices), x.dtype)

    def compute(self, k: Kernel, out: Array, x: Array, *indices: Array) -> None:
        rows, shape = self.flatten(k, x, indices)
        if out.size:
            k.take(k.contiguous(x).reshape(shape), rows, out.reshape(shape[0], rows.size, shape[2]))

    def simplify(self, b: Builder, x: Value, *indices: Value) -> Value | None:
        first, *rest = indices
        if first.rank == 0:
            row = b.index(x, first, self.axis)
            return b.gather(row, rest, self.axis) if rest else row
        is_shape = x.rank == 1 and x.dtype.kind == "i" and 0 < (x.size or 0) <= SHAPE_VECTOR and x.const is None
        if is_shape and first.rank == 1 and first.const is not None and 0 < len(first) <= SHAPE_VECTOR:
            return b.stack([x[int(i)] for i in first.const])
        return None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, *indices: Value) -> Gradients:
        return [Part(lambda whole: b.scatter(whole, indices, g, self.axis, "add"))]


@irdl_op_definition
class ScatterOp(IndexedOp, WriteOp):
    """`x` with `x[:, ..., i, j, ...]` updated from the second operand, which broadcasts.

    `mode` is "set", "add", "mul", "max" or "min". Where "set" names a position twice, the last update wins.
    """

    name = "pir.scatter"
    x = operand_def(AnyTensor)
    updates = operand_def(AnyTensor)
    indices = var_operand_def(AnyTensor)
    UFUNCS = {"set": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
    KINDS = {"set": "biufc", "add": "iufc", "mul": "iuf", "max": "biuf", "min": "biuf"}
    mode: Setting[str] = Setting(str, "set")

    def written_path(self, b: Builder, numbers: Sequence[Value]) -> Path | None:
        if self.mode != "set" or any(not index.ranked or index.rank for index in numbers):
            return None
        return [Step(self.axis, [b.size_value(index)]) for index in numbers]

    def infer(self, s: Sizes, x: Spec, updates: Spec, *indices: Spec) -> Spec:
        if self.mode not in self.UFUNCS:
            raise VerifyError(f"mode {self.mode!r} is not one of {', '.join(self.UFUNCS)}")
        s.fits(updates.shape, self.picked_shape(s, x, indices))
        return Spec(x.shape, common_dtype(self.KINDS[self.mode], x, updates))

    def compute(self, k: Kernel, out: Array, x: Array, updates: Array, *indices: Array) -> None:
        rows, shape = self.flatten(k, x, indices)
        if out is not x:
            k.xp.copyto(out, x)
        picked = self.picked_shape(Sizes(), Spec(x.shape, x.dtype), [Spec(i.shape, i.dtype) for i in indices])
        if math.prod(picked):
            updates = k.contiguous(k.xp.broadcast_to(updates, picked)).reshape(shape[0], rows.size, shape[2])
            k.put(out.reshape(shape), rows, updates, self.UFUNCS[self.mode])

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, updates: Value, *indices: Value) -> Gradients:
        def pick(whole: Value) -> Value:
            return b.gather(whole, indices, self.axis)

        def put(whole: Value, values: Any, mode: str) -> Value:
            return b.scatter(whole, indices, values, self.axis, mode)

        if self.mode == "add":
            part, rest = b.detached(pick(g)), g
        elif self.mode == "set":
            part, rest = b.detached(pick(g)), put(g, 0, "set")
            if not _are_distinct(indices):
                later_axes = range(self.axis + len(indices) - x.rank, 0)
                part = b.where(b.unsqueeze(_is_last(b, b.dims(x)[self.axis :], indices), later_axes), part, 0)
        elif self.mode == "mul":  # an update's slope is the product of the other factors, some of which may be 0
            safe = b.where(updates == 0, 1, updates)
            others = pick(g * put(x, safe, "mul")) / safe
            part = times_other_zeros(b, others, updates, lambda y: pick(put(b.zeros(b.dims(x), y.dtype), y, "add")))
            rest = put(g, updates, "mul")
        else:  # those that tie for the extreme share its gradient
            kept, chosen, own = pick(x) == pick(out), updates == pick(out), b.detached(pick(g))
            ties = put(put(g, kept.astype(g.dtype), "set"), chosen.astype(g.dtype), "add")  # counted in `g`'s memory
            share = own / pick(ties)
            part, rest = b.where(chosen, share, 0), put(ties, b.where(kept, share, 0), "set")
        return [rest, b.unbroadcast(part, updates)]


def _are_distinct(indices: Sequence[Value]) -> bool:
    """Whether the indices are known to name no position twice."""
    several = [index for index in indices if index.size != 1]
    if len(several) != 1:
        return not several
    if (numbers := several[0].const) is not None:
        return bool((numbers >= 0).all()) and np.unique(numbers).size == numbers.size
    return isinstance(several[0].op, IotaOp | NonZeroOp)


def _is_last(b: Builder, sizes: Sequence[Size], indices: Sequence[Value]) -> Value:
    """For each position that the indices name, whether they do not name it again later.

    It sorts them, since a table of the positions would cost as much as the whole tensor, however few they are.
    """
    places = b.constant(0)
    for index, size in zip(indices, sizes, strict=False):
        index = index.astype(I64)
        places = places * size + b.where(index < 0, index + size, index)
    flat = places.reshape([b.count(places)])
    order = flat.argsort()
    ranked = flat[order]
    last = ranked != b.pad(ranked, [(0, 1)], -1)[1:]
    return b.scatter(last, [order], last).reshape(b.dims(places))


@irdl_op_definition
class NonZeroOp(TensorOp):
    """The row-major positions of the true elements of a bool tensor. The size says how many there are."""

    name = "pir.nonzero"
    mask = operand_def(AnyTensor)
    count = operand_def(SizeTensor)
    CHECKS_DATA = True

    def infer(self, s: Sizes, mask: Spec, count: Size) -> Spec:
        if mask.dtype != BOOL:
            raise VerifyError(f"needs a bool operand, found {mask.dtype}")
        s.require(count >= 0, "the count {} is negative", count)
        return Spec((count,), I64)

    def compute(self, k: Kernel, out: Array, mask: Array, count: int) -> None:
        flat = k.contiguous(mask).reshape(-1)
        k.charge(out.nbytes)
        (positions,) = k.xp.nonzero(flat)
        if positions.size != count:
            raise RunError(f"the count is {count}, but {positions.size} elements are true")
        k.xp.copyto(out, positions)
