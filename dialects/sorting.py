"""Ops that put elements in order, or that pick the best of them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from xdsl.irdl import irdl_op_definition, operand_def

from pir.dialects.base import CompositeOp, Setting, check_axis, common_dtype
from pir.dialects.kernel import Array, Kernel
from pir.dialects.reduce import AlongAxisOp
from pir.dialects.sizes import Size, Sizes, Spec
from pir.dialects.types import BOOL, I64, AnyTensor, SizeTensor
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value


class SortingOp(AlongAxisOp):
    descending: Setting[bool] = Setting(bool, False)

    def compute(self, k: Kernel, out: Array, x: Array, start: int = 0, count: int | None = None) -> None:
        xp, target = k.xp, k.xp.moveaxis(out, self.axis, -1)
        rows, part = (
            self.rows(k, xp.flip(x, self.axis) if self.descending else x),
            slice(start, start + target.shape[-1]),
        )
        k.charge((x.size + x.shape[self.axis]) * I64.itemsize)
        order = xp.argsort(rows, axis=-1, kind="stable")
        if self.descending:  # the ascending order of the reversed row, read backwards, keeps ties in order
            xp.subtract(x.shape[self.axis] - 1, order[..., ::-1][..., part], out=target)
        else:
            xp.copyto(target, order[..., part])


@irdl_op_definition
class ArgSortOp(SortingOp):
    """The positions that sort `axis`. Equal elements keep their order, and NaN counts as the largest."""

    name = "pir.argsort"

    def infer(self, s: Sizes, x: Spec) -> Spec:
        check_axis(self.axis, x.rank)
        return Spec(x.shape, I64)


@irdl_op_definition
class ArgSortPartOp(SortingOp):
    """`count` of the positions that `pir.argsort` gives, from `start` on. A few near either end need no full sort."""

    name = "pir.argsort_part"
    x = operand_def(AnyTensor)
    start = operand_def(SizeTensor)
    count = operand_def(SizeTensor)

    def infer(self, s: Sizes, x: Spec, start: Size, count: Size) -> Spec:
        return Spec(_part_shape(s, x, self.axis, start, count), I64)


def _part_shape(s: Sizes, x: Spec, axis: int, start: Size, count: Size) -> tuple[Size, ...]:
    size = x.shape[check_axis(axis, x.rank)]
    inside = (start >= 0) & (count >= 0) & (count <= size - start)
    s.require(inside, "{} positions from {} on are out of range for an axis of size {}", count, start, size)
    return (*x.shape[:axis], count, *x.shape[axis + 1 :])


def in_order(b: Builder, x: Value, order: Value, axis: int) -> Value:
    """The elements that `order` names in each row along `axis`."""
    others = [[i for i in range(x.rank) if i != own] for own in range(x.rank)]
    return b.gather(x, [order if i == axis else b.unsqueeze(b.arange(n), others[i]) for i, n in enumerate(b.dims(x))])


class ValueSortingOp(AlongAxisOp, CompositeOp):
    pass


@irdl_op_definition
class SortOp(ValueSortingOp):
    """The elements in the order of `pir.argsort`."""

    name = "pir.sort"

    def infer(self, s: Sizes, x: Spec) -> Spec:
        check_axis(self.axis, x.rank)
        return Spec(x.shape, common_dtype("biuf", x))

    def expand(self, b: Builder, x: Value) -> Value:
        return in_order(b, x, b.emit(ArgSortOp, x, axis=self.axis), self.axis)


@irdl_op_definition
class SortPartOp(ValueSortingOp):
    """`count` of the elements that `pir.sort` gives, from `start` on. The others are not sorted."""

    name = "pir.sort_part"
    x = operand_def(AnyTensor)
    start = operand_def(SizeTensor)
    count = operand_def(SizeTensor)

    def infer(self, s: Sizes, x: Spec, start: Size, count: Size) -> Spec:
        return Spec(_part_shape(s, x, self.axis, start, count), common_dtype("biuf", x))

    def expand(self, b: Builder, x: Value, start: Value, count: Value) -> Value:
        return in_order(b, x, b.emit(ArgSortPartOp, x, start, count, axis=self.axis), self.axis)


@irdl_op_definition
class SuppressOp(CompositeOp):
    """Greedy non-maximum suppression of boxes that come best first: true for those that are kept, `limit` at most.

    `low` and `high` are their [count, 2] corners. A box goes if its IoU with one that is kept exceeds the scalar `overlap`.
    """

    name = "pir.suppress"
    low = operand_def(AnyTensor)
    high = operand_def(AnyTensor)
    overlap = operand_def(AnyTensor)
    limit = operand_def(SizeTensor)

    def infer(self, s: Sizes, low: Spec, high: Spec, overlap: Spec, limit: Size) -> Spec:
        if (low.rank, high.rank, overlap.rank) != (2, 2, 0):
            raise VerifyError(f"needs ranks 2, 2 and 0, found {low.rank}, {high.rank} and {overlap.rank}")
        common_dtype("f", low, high, overlap)
        message = "corners of shapes {} and {} are not both [count, 2]"
        s.require((low.shape[1] == 2) & (high.shape[1] == 2), message, low.shape, high.shape)
        return Spec((s.same(low.shape[0], high.shape[0], message, low.shape, high.shape),), BOOL)

    def expand(self, b: Builder, low: Value, high: Value, overlap: Value, limit: Value) -> Value:
        """One trip for each box that is kept, which looks at all the others at once."""
        count = b.dim(low, 0)
        low, high = b.refine(low, [None, 2]), b.refine(high, [None, 2])
        high = b.check(high, b.dim(high, 0) == count, "the corners are not both [count, 2]")
        if 0 in (low.shape[0], high.shape[0]):  # a loop's body could not be built
            return high.any(1)
        area, each = (high - low).prod(1), b.arange(count)

        def keep_best(found: Value, alive: Value, kept: Value) -> list[Value]:
            best = alive.argmax(0)
            down, across = (
                b.relu(b.minimum(high[:, i], high[best, i]) - b.maximum(low[:, i], low[best, i])) for i in range(2)
            )
            shared = down * across
            alive = alive & (each != best) & ~(shared / (area + area[best] - shared) > overlap)
            return [alive.any() & (found + 1 < limit), found + 1, alive, b.update(kept, best, True)]

        state = [b.constant(0), b.full([count], True), b.zeros([count], BOOL)]
        return b.loop((count > 0) & (limit > 0), state, keep_best)[2]
