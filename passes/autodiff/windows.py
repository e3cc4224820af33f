"""Adds the gradient of a part of a view straight to the gradient of what is viewed, at the cost of that part.

    %row = index %x, %i;  %y = slice %row, %a, %b
has the backward pass
    %gx[%i, %a:%b] += %gy                       and no gradient of %row

A chain of positions, slices and transposes is one write. Any other is a scatter, to the places that the elements came from.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeGuard

from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.gradient import Part
from pir.dialects.index import GatherOp
from pir.dialects.shape import BroadcastOp, CheckOp, RefineOp, ReshapeOp, SqueezeOp, TransposeOp, UnsqueezeOp
from pir.dialects.sizes import Size, Sizes
from pir.dialects.slicing import IndexOp, Path, SliceOp, Step, part_at, slice_range, with_part
from pir.dialects.types import I64, tensor_type

VIEWS = (IndexOp, SliceOp, TransposeOp, SqueezeOp, UnsqueezeOp, ReshapeOp, BroadcastOp, RefineOp, CheckOp)


def is_window(op: object) -> TypeGuard[Op]:
    """Whether a part of the result of `op` can be traced to its first operand."""
    return isinstance(op, VIEWS) and tensor_type(op.operands[0]).ranked


def through(b: Builder, op: Op, amount: Value | Part) -> Part:
    """A gradient of the result of `op`, as one of its first operand."""
    path, values = ((op, *amount.path), amount.values) if isinstance(amount, Part) else ((op,), amount)
    assert values is not None
    return Part(functools.partial(_add, b, path, values), None, path, values)


def _add(b: Builder, path: Sequence[Op], g: Value, whole: Value) -> Value:
    if not whole.rank:
        return whole + g.sum()
    if (found := _subscript(b, path, whole.rank)) is None:
        first, *rest = _places(b, path, g)
        return b.scatter(whole, [b.broadcast_to(first, b.dims(g)), *rest], g, mode="add")
    steps, axes = found
    kept = [axis for axis in axes if axis is not None]
    g = b.squeeze(g, [i for i, axis in enumerate(axes) if axis is None])
    g = b.transpose(g, [kept.index(axis) for axis in sorted(kept)])
    return with_part(b, whole, steps, part_at(b, whole, steps) + g) if steps else whole + g


def _subscript(b: Builder, path: Sequence[Op], rank: int) -> tuple[Path, list[int | None]] | None:
    """The views as positions and slices, if they are that; and for each axis of the last, the one that it was."""
    steps: Path = []
    axes: list[int | None] = [*range(rank)]
    for op in path:
        own: Path = []
        if isinstance(op, IndexOp | SliceOp):
            own = op.path(b.wrap(op.operands[1:]))
        elif isinstance(op, SqueezeOp):
            own = [Step(axis, [b.constant(0)]) for axis in reversed(op.axes)]
        elif isinstance(op, TransposeOp):
            axes = [axes[i] for i in op.perm]
        elif isinstance(op, UnsqueezeOp):
            for i in op.axes:
                axes.insert(i, None)
        elif not isinstance(op, RefineOp | CheckOp):
            return None
        for step in own:
            if (axis := axes[step.axis]) is None:
                return None
            steps.append(Step(sum(other is not None and other < axis for other in axes), step.numbers))
            if step.is_index:
                del axes[step.axis]
    return steps, axes


def _places(b: Builder, path: Sequence[Op], g: Value) -> list[Value]:
    """For each axis of what the views start from, where each element of `g` lies along it. These broadcast to `g`."""
    places = [b.unsqueeze(b.arange(size), range(1, g.rank - axis)) for axis, size in enumerate(b.dims(g))]
    for op in reversed(path):
        places = _sources(b, op, places)
    return places


def _sources(b: Builder, op: Op, places: list[Value]) -> list[Value]:
    """From places in the result of `op`, to those in its operand. A gather must be the last of its path."""
    x, *rest = b.wrap(op.operands)
    sizes, zero = b.dims(x), b.constant(0)
    if isinstance(op, IndexOp):
        return [*places[: op.axis], _position(b, rest[0], sizes[op.axis]), *places[op.axis :]]
    if isinstance(op, GatherOp):
        later = x.rank - op.axis - len(rest)
        picks = [_position(b, index.astype(I64), size) for index, size in zip(rest, sizes[op.axis :], strict=False)]
        picks = [b.unsqueeze(index, range(-later, 0)) for index in picks]
        return [*places[: op.axis], *picks, *places[len(places) - later :]]
    if isinstance(op, SliceOp):
        places = list(places)
        for axis, cut in op.slices([*map(_number, rest)]).items():
            first, _ = slice_range(_InRun(b), sizes[axis], cut.start, cut.stop, cut.step)
            places[axis] = first + cut.step * places[axis]
        return places
    if isinstance(op, TransposeOp):
        return [places[op.perm.index(axis)] for axis in range(x.rank)]
    if isinstance(op, SqueezeOp):
        remaining = iter(places)
        return [zero if axis in op.axes else next(remaining) for axis in range(x.rank)]
    if isinstance(op, UnsqueezeOp):
        return [place for axis, place in enumerate(places) if axis not in op.axes]
    if isinstance(op, BroadcastOp):
        own = places[len(places) - x.rank :]
        return [b.where(size == 1, zero, place) for size, place in zip(sizes, own, strict=True)]
    if isinstance(op, ReshapeOp):
        flat, found = zero, list[Value]()
        for size, place in zip(b.dims(*b.wrap(op.results)), places, strict=True):
            flat = flat * size + place
        for size in reversed(sizes[1:]):
            size = b.maximum(size, 1)
            found.append(flat % size)
            flat = flat // size
        return [flat, *reversed(found)] if sizes else []
    return places


def _position(b: Builder, index: Value, size: Size) -> Value:
    """An index from the start. It is checked here too, since the read itself may not be needed, and then does not run."""
    inside = ((index >= -size) & (index < size)).all()
    return b.check(b.where(index < 0, index + size, index), inside, "an index is out of range")


def _number(x: Value) -> Size:
    return x if x.const is None else int(x.const)


class _InRun(Sizes[Any]):
    """Has the program work out what is not known."""

    def __init__(self, b: Builder) -> None:
        super().__init__()
        self.b = b

    def choose(self, condition: Value, a: Size, b: Size) -> Value:
        return self.b.where(condition, a, b)
