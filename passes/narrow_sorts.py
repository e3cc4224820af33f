"""Finds the sorts of which only a part is read, which is how NumPy's users write top-k.

    %order = pir.argsort %x
    %best = pir.slice %order, %zero, %k, %one
becomes
    %best = pir.argsort_part %x, %zero, %k

The part may be a slice or an index, of the order, of its reverse, or of the elements that it picks; or of `pir.sort`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue

from pir.dialects.base import Op, static_size
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.control import walk
from pir.dialects.index import GatherOp
from pir.dialects.patterns import BuilderPattern
from pir.dialects.program import Module
from pir.dialects.sizes import Size, Sizes, is_
from pir.dialects.slicing import END, IndexOp, SliceOp, slice_range
from pir.dialects.sorting import ArgSortOp, ArgSortPartOp, SortOp, SortPartOp, in_order
from pir.dialects.types import tensor_type
from pir.passes.analysis.symbolic import Shapes, same_size
from pir.passes.base import ProgramPass

MOST_PARTS = 2
"""Each part is found on its own, and a long one costs as much as the whole sort."""
NEAR_AN_END = 256
"""Within one part in so many of either end, one pass that keeps the best few beats partitioning."""


class NarrowSortsPass(ProgramPass):
    """Computes only the part of a sort that is read. It leaves the sort itself for `dce`."""

    name = "pir-narrow-sorts"

    def run(self, module: Module) -> None:
        sorts = [op for op in walk(module.body) if isinstance(op, ArgSortOp | SortOp) and _has_elements(op.result)]
        if not sorts:
            return
        shapes, parts = Shapes(module.op), {}
        for sort in sorts:
            readers = list(_readers(sort.result, sort.axis, shapes, isinstance(sort, ArgSortOp)))
            # A reader in a loop of its own would search again on every trip.
            if len(readers) <= MOST_PARTS and all(
                _is_part(op, sort.axis) and op.parent is sort.parent for op in readers
            ):
                parts.update(dict.fromkeys(readers, sort.axis))
        _ReadPart(module, parts).apply(module.op)


def _has_elements(value: SSAValue) -> bool:
    return tensor_type(value).ranked and 0 not in tensor_type(value).shape


def _bounds(op: SliceOp, axis: int) -> list[Size]:
    return [*map(static_size, op.bounds[3 * op.axes.index(axis) :][:3])]


def _is_part(op: Operation, axis: int) -> bool:
    if isinstance(op, SliceOp) and axis in op.axes:
        return any(is_(_bounds(op, axis)[2], step) for step in (1, -1))
    return isinstance(op, IndexOp) and op.axis == axis


def _reverses(op: Operation, axis: int) -> bool:
    return isinstance(op, SliceOp) and op.axes == (axis,) and all(map(is_, _bounds(op, axis), (END, -END, -1)))


def _picks(op: Operation, order: SSAValue, axis: int, shapes: Shapes) -> bool:
    """Whether `op` puts the rows of a tensor in this order, which then cannot be out of range."""
    if not isinstance(op, GatherOp) or op.axis or op.x is order or not axis < len(op.indices) == len(shapes[order]):
        return False
    others = [tensor_type(index) for i, index in enumerate(op.indices) if i != axis]
    if not all(x.ranked and len(x.shape) == len(op.indices) and x.shape[axis] == 1 for x in others):
        return False
    is_as_long = tensor_type(op.x).ranked and same_size(shapes[op.x][axis], shapes[order][axis])
    return is_as_long and op.indices[axis] is order and op.indices.count(order) == 1


def _readers(value: SSAValue, axis: int, shapes: Shapes, is_order: bool) -> Iterator[Operation]:
    for user in dict.fromkeys(use.operation for use in value.uses):
        if _reverses(user, axis):
            yield from _readers(user.results[0], axis, shapes, is_order)
        elif is_order and _picks(user, value, axis, shapes):
            yield from _readers(user.results[0], axis, shapes, False)
        else:
            yield user


class _BuiltSizes(Sizes):
    def __init__(self, b: Builder) -> None:
        super().__init__()
        self.b = b

    def choose(self, condition: Size, a: Size, b: Size) -> Size:
        return self.b.where(condition, a, b)


def _number(x: Value) -> Size:
    return x if x.const is None else int(x.const)


def _part(b: Builder, x: Value, axis: int, length: Size, start: Size, count: Size) -> Value:
    """`count` positions of `x` from `start` on, without `x` itself."""
    op = x.op
    assert op is not None
    source, *rest = b.wrap(op.operands)
    if isinstance(op, ArgSortOp):
        return b.emit(ArgSortPartOp, source, b.size_value(start), b.size_value(count), **op.settings)
    if isinstance(op, SortOp):
        bounds = b.size_value(start), b.size_value(count)
        return b.branch(
            b.value(b.minimum(start + count, length - start) <= length // NEAR_AN_END),
            lambda: [in_order(b, source, b.emit(ArgSortPartOp, source, *bounds, axis=axis), axis)],
            lambda: [b.emit(SortPartOp, source, *bounds, axis=axis)],
        )[0]
    if isinstance(op, SliceOp):
        return b.slice(_part(b, source, axis, length, length - start - count, count), {axis: slice(None, None, -1)})
    rest[axis] = _part(b, rest[axis], axis, length, start, count)
    return b.gather(source, rest)


def _length(b: Builder, value: SSAValue, axis: int) -> Size:
    """Measured on what is sorted, so that nothing needs the sort."""
    while not isinstance(op := value.owner, ArgSortOp | SortOp):
        assert isinstance(op, Op)
        value = op.indices[axis] if isinstance(op, GatherOp) else op.operands[0]
    return b.dims(b.wrap([op.x])[0])[axis]


class _ReadPart(BuilderPattern):
    def __init__(self, module: Module, axes: dict[Operation, int]) -> None:
        super().__init__(module)
        self.axes = axes

    def matches(self, op: Op) -> bool:
        return op in self.axes

    def rewrite(self, b: Builder, op: Any) -> Sequence[Value] | None:
        s, axis, (x, *bounds) = _BuiltSizes(b), self.axes[op], b.wrap(op.operands)
        length, numbers = _length(b, x.ssa, axis), [*map(_number, bounds)]
        if isinstance(op, IndexOp):
            (position,) = numbers
            inside, message = (position >= -length) & (position < length), "an index is out of range for its axis"
            start = b.check(b.value(s.select(position < 0, position + length, position)), inside, message)
            return [b.squeeze(_part(b, x, axis, length, start, 1), axis)]
        slices = op.slices(numbers)
        own = slices[axis]
        first, count = slice_range(s, length, own.start, own.stop, own.step)
        part = _part(b, x, axis, length, first if own.step > 0 else first + 1 - count, count)
        return [b.slice(part, slices | {axis: slice(None, None, own.step)})]
