"""Traces the elements of a view, or of a gather from one, back to their places in what is viewed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.index import GatherOp
from pir.dialects.shape import BroadcastOp, ReshapeOp, SqueezeOp, TransposeOp, UnsqueezeOp
from pir.dialects.sizes import Size, Sizes
from pir.dialects.slicing import IndexOp, SliceOp, slice_range
from pir.dialects.types import I64


def places_of(b: Builder, path: Sequence[Op], sizes: Sequence[Size]) -> list[Value]:
    """The indices by which one gather picks what the ops of `path` do in turn. That has these `sizes`."""
    places = [b.unsqueeze(b.arange(size), range(1, len(sizes) - axis)) for axis, size in enumerate(sizes)]
    for op in reversed(path):
        places = _sources(b, op, places)
    return [b.broadcast_to(places[0], sizes), *places[1:]]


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
