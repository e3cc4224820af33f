"""Adds the gradient of a part of a view straight to the gradient of what is viewed, at the cost of that part.

    %row = index %x, %i;  %y = slice %row, %a, %b
has the backward pass
    %gx[%i, %a:%b] += %gy                       and no gradient of %row

A chain of positions, slices and transposes is one write. Any other is a scatter, to the places that the elements came from.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeGuard

from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.gradient import Part
from pir.dialects.shape import BroadcastOp, CheckOp, RefineOp, ReshapeOp, SqueezeOp, TransposeOp, UnsqueezeOp
from pir.dialects.slicing import IndexOp, Path, SliceOp, Step, part_at, with_part
from pir.dialects.types import tensor_type
from pir.passes.places import places_of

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
        return b.scatter(whole, places_of(b, path, b.dims(g)), g, mode="add")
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
