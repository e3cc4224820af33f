"""Ops on evenly spaced parts of a tensor: taking one, replacing one, joining and padding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    var_operand_def,
)

from pir.base.dtypes import ALL_KINDS, kind_of
from pir.dialects.base import Ints, Setting, TensorOp, ViewOp, check_axes, check_axis, common_dtype
from pir.dialects.elementwise import CastOp, ElementwiseOp
from pir.dialects.gradient import Gradients, Part, Tile
from pir.dialects.kernel import Array, Kernel
from pir.dialects.shape import BroadcastOp, DimOp, ReshapeOp, Strides, UnsqueezeOp
from pir.dialects.sizes import Size, Sizes, Spec, is_, known
from pir.dialects.types import I64, AnyTensor, SizeTensor
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder

END = 2**63 - 1
"""A bound past the end of any axis; `-END` lies before the start of any."""
SHAPE_VECTOR = 16
"""Integer vectors up to this length are taken for shape arithmetic, and split into scalars."""


def slice_range(s: Sizes, length: Size, start: Size, stop: Size, step: Size) -> tuple[Size, Size]:
    """The first position and the number of elements of a slice, by Python's rules."""
    s.require(step != 0, "the step of a slice must not be 0")
    if is_(start, 0) and is_(stop, END) and is_(step, 1):
        return 0, length
    forward = step > 0
    low, high = s.select(forward, 0, -1), s.select(forward, length, length - 1)
    first, last = (s.select(n < 0, s.max(n + length, low), s.min(n, high)) for n in (start, stop))
    span = s.select(forward, last - first, first - last)
    if known(step) and abs(step) == 1:
        return first, s.max(span, 0)
    stride = s.select(forward, step, -s.max(step, -END))
    return first, s.select(span > 0, (span - 1) // stride + 1, 0)


class Step(NamedTuple):
    """From a tensor to a part of it, on one axis: by a position, which drops the axis, or by a start, a stop and a step."""

    axis: int
    numbers: Sequence[Any]

    @property
    def is_index(self) -> bool:
        return len(self.numbers) == 1


Path = list[Step]
"""Any chain of subscripts that are positions and slices."""


class Located(NamedTuple):
    """Where a part lies, in elements."""

    offset: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


def located(s: Sizes, shape: Sequence[Size], strides: Strides, path: Path) -> Located:
    offset, sizes, steps = 0, list(shape), list(strides)
    for step in path:
        axis = check_axis(step.axis, len(sizes))
        if step.is_index:
            first = s.position(step.numbers[0], sizes.pop(axis), "an axis of size")
            offset = offset + first * steps.pop(axis)
        else:
            first, sizes[axis] = slice_range(s, sizes[axis], *step.numbers)
            offset = offset + first * steps[axis]
            steps[axis] = steps[axis] * step.numbers[2]
    return Located(offset, tuple(sizes), tuple(steps))


def viewed(x: Array, path: Path) -> Array:
    for step in path:
        entry = step.numbers[0] if step.is_index else slice(*step.numbers)
        x = x[(slice(None),) * step.axis + (entry, ...)]
    return x


def part_at(b: Builder, x: Value, path: Path) -> Value:
    for step in path:
        if step.is_index:
            x = b.emit(IndexOp, x, *step.numbers, axis=step.axis)
        else:
            x = b.emit(SliceOp, x, *step.numbers, axes=[step.axis])
    return x


def with_part(b: Builder, x: Value, path: Path, update: Value) -> Value:
    """`x` with `part_at(b, x, path)` replaced."""
    numbers = [number for step in path for number in step.numbers]
    indexed = [count for count, step in enumerate(path) if step.is_index]
    return b.emit(SetSliceOp, x, update, *numbers, axes=[step.axis for step in path], indexed=indexed)


def path_of(x: Value) -> tuple[Value, Path]:
    """The tensor that `x` is a part of, and how to get from there to `x`."""
    path: Path = []
    while isinstance(op := x.op, IndexOp | SliceOp):
        path[:0] = op.path([x.source(i) for i in range(1, len(op.operands))])
        x = x.source(0)
    return x, path


def is_part_at(part: Value, x: Value, path: Path) -> bool:
    """Whether `part` is `part_at(b, x, path)`."""
    (whole, found), (other, start) = path_of(part), path_of(x)
    if whole.ssa is not other.ssa or len(found) != len(start) + len(path):
        return False
    for a, b in zip(found, start + path, strict=True):
        if a.axis != b.axis or a.is_index != b.is_index or not all(map(_is_same_number, a.numbers, b.numbers)):
            return False
    return True


def _is_same_number(a: Value, b: Value) -> bool:
    """A position of a narrow dtype is cast anew for each subscript."""
    if a.ssa is b.ssa:
        return True
    if a.const is not None and b.const is not None:
        return bool(a.const == b.const)
    if isinstance(a.op, CastOp) and isinstance(b.op, CastOp):
        return a.dtype == b.dtype and _is_same_number(a.source(0), b.source(0))
    return any(isinstance(x.op, CastOp) and x.dtype == I64 and x.source(0).ssa is y.ssa for x, y in ((a, b), (b, a)))


class WriteOp(TensorOp):
    """An op that gives its first operand with a part replaced by the second. The others say which part."""

    REUSES = slice(1)

    def written_path(self, b: Builder, numbers: Sequence[Value]) -> Path | None:
        """None if the op does more than replace the part at a path."""
        raise NotImplementedError

    def simplify(self, b: Builder, x: Value, update: Value, *numbers: Value) -> Value | None:
        """A part that is changed and then put back is one write, which touches only what has changed.

            %row = index %a, %i;  %new = scatter %row, %v, %j;  scatter %a, %new, %i
        becomes
            set_slice %a, %v, %i, %j
        """
        if not isinstance(update.op, WriteOp | BroadcastOp) or (path := self.written_path(b, numbers)) is None:
            return None
        inner = [update.source(i) for i in range(len(update.op.operands))]
        if isinstance(update.op, BroadcastOp):
            is_needless = all(_is_size_of_part(size, axis, x, path) for axis, size in enumerate(inner[1:]))
            return with_part(b, x, path, inner[0]) if is_needless and update.rank == _rank_of_part(x, path) else None
        if not is_part_at(inner[0], x, path) or (rest := update.op.written_path(b, inner[2:])) is None:
            return None
        return with_part(b, x, path + rest, inner[1])


def _rank_of_part(x: Value, path: Path) -> int:
    return x.rank - sum(step.is_index for step in path)


def _is_size_of_part(size: Value, axis: int, x: Value, path: Path) -> bool:
    return isinstance(size.op, DimOp) and size.op.axis == axis and is_part_at(size.source(0), x, path)


@irdl_op_definition
class SliceOp(ViewOp):
    """`x[start:stop:step]` on each of `axes`, with Python's rules for bounds that are negative or too large."""

    name = "pir.slice"
    x = operand_def(AnyTensor)
    bounds = var_operand_def(SizeTensor)
    NARROWS = True
    axes: Setting[Ints] = Setting(Ints)

    def path(self, bounds: Sequence[Any]) -> Path:
        return [Step(axis, bounds[3 * i : 3 * i + 3]) for i, axis in enumerate(self.axes)]

    def slices(self, bounds: Sequence[Any]) -> dict[int, slice]:
        return {step.axis: slice(*step.numbers) for step in self.path(bounds)}

    def infer(self, s: Sizes, x: Spec, *bounds: Size) -> Spec:
        if len(bounds) != 3 * len(check_axes(self.axes, x.rank)):
            raise VerifyError(f"needs a start, a stop and a step for each of {len(self.axes)} axes")
        return Spec(located(s, x.shape, [0] * x.rank, self.path(bounds)).shape, x.dtype)

    def view(self, k: Kernel, shape: Ints, x: Array, *bounds: int) -> Array:
        return viewed(x, self.path(bounds))

    def restride(self, s: Sizes, x: Spec, strides: Strides, out: Spec, *bounds: Size) -> tuple[Size, Strides]:
        part = located(s, x.shape, strides, self.path(bounds))
        return part.offset, part.strides

    def simplify(self, b: Builder, x: Value, *bounds: Value) -> Value | None:
        spec, *numbers = self.static_operands()
        for i, axis in enumerate(self.axes):
            start, stop, step = numbers[3 * i : 3 * i + 3]
            length = spec.shape[axis] if known(spec.shape[axis]) else END
            if not (is_(start, 0) and is_(step, 1) and known(stop) and stop >= length):
                return None
        return x

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, *bounds: Value) -> Gradients:
        slices, tile = self.slices(bounds), None
        numbers = self.static_operands()[1:]
        if len(self.axes) == 1 and all(map(known, numbers)) and (length := x.shape[self.axes[0]]) is not None:
            start, stop, step = slice(*numbers).indices(length)
            tile = Tile(self.axes[0], start, stop, g) if step == 1 and start < stop else None
        return [Part(lambda whole: b.set_slice(whole, slices, b.slice(whole, slices) + g), tile)]


@irdl_op_definition
class IndexOp(ViewOp):
    """The elements at one position of `axis`, which is dropped. A negative position counts from the end."""

    name = "pir.index"
    x = operand_def(AnyTensor)
    position = operand_def(SizeTensor)
    NARROWS = True
    axis: Setting[int] = Setting(int, 0)

    def path(self, numbers: Sequence[Any]) -> Path:
        return [Step(self.axis, numbers)]

    def infer(self, s: Sizes, x: Spec, index: Size) -> Spec:
        return Spec(located(s, x.shape, [0] * x.rank, self.path([index])).shape, x.dtype)

    def view(self, k: Kernel, shape: Ints, x: Array, index: int) -> Array:
        return x[(slice(None),) * self.axis + (index, ...)]

    def restride(self, s: Sizes, x: Spec, strides: Strides, out: Spec, index: Size) -> tuple[Size, Strides]:
        part = located(s, x.shape, strides, self.path([index]))
        return part.offset, part.strides

    def simplify(self, b: Builder, x: Value, index: Value) -> Value | None:
        """Looks through the vectors in which exporters do their shape arithmetic."""
        if x.rank != 1 or x.size is None or x.size > SHAPE_VECTOR or index.const is None or x.op is None:
            return None
        i, op = int(index.const) % x.size, x.op
        sources = [x.source(n) for n in range(len(op.operands))]
        if isinstance(op, ConcatOp) and all(part.size is not None for part in sources):
            for part in sources:
                if i < len(part):
                    return part[i]
                i -= len(part)
        if isinstance(op, UnsqueezeOp | BroadcastOp | ReshapeOp) and sources[0].ranked and sources[0].rank == 0:
            return sources[0]
        if isinstance(op, SliceOp) and op.axes and all(map(known, numbers := op.static_operands()[1:])):
            if sources[0].size is not None:
                return sources[0][range(sources[0].size)[slice(*numbers)][i]]
        if isinstance(op, ElementwiseOp) and all(kind_of(v.dtype) != "f" and v.size is not None for v in sources):
            if _is_short_chain(x):
                return b.emit(type(op), *(v[i % len(v)] if v.rank else v for v in sources), **op.settings)
        return None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, index: Value) -> Gradients:
        tile = None
        if index.const is not None and (length := x.shape[self.axis]):
            start = int(index.const) % length
            tile = Tile(self.axis, start, start + 1, b.unsqueeze(g, self.axis))
        return [Part(lambda whole: b.scatter(whole, [index], g, self.axis, "add"), tile)]


def _is_short_chain(x: Value, budget: int = 24) -> bool:
    """Whether few elementwise ops lead to `x`, counted once per path: splitting it into scalars repeats them all."""
    pending = [x.ssa]
    while pending and budget:
        if isinstance(op := pending.pop().owner, ElementwiseOp):
            pending += op.operands
            budget -= 1
    return not pending


@irdl_op_definition
class SetSliceOp(WriteOp):
    """`x` with `x[start:stop:step]` on each of `axes` in turn replaced by the second operand, which broadcasts.

    The entries of `axes` that `indexed` lists take one position instead, and drop their axis, as `pir.index` does.
    """

    name = "pir.set_slice"
    x = operand_def(AnyTensor)
    update = operand_def(AnyTensor)
    bounds = var_operand_def(SizeTensor)
    axes: Setting[Ints] = Setting(Ints)
    indexed: Setting[Ints] = Setting(Ints, ())

    def path(self, numbers: Sequence[Any]) -> Path:
        indexed = check_axes(self.indexed, len(self.axes))
        counts = [1 if i in indexed else 3 for i in range(len(self.axes))]
        if len(numbers) != sum(counts):
            but = f", but a position for {len(indexed)} of them" if indexed else ""
            raise VerifyError(f"needs a start, a stop and a step for each of {len(self.axes)} axes{but}")
        edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
        return [Step(axis, numbers[start:end]) for axis, (start, end) in zip(self.axes, edges, strict=True)]

    def written_path(self, b: Builder, numbers: Sequence[Value]) -> Path:
        return self.path(numbers)

    def infer(self, s: Sizes, x: Spec, update: Spec, *bounds: Size) -> Spec:
        s.fits(update.shape, located(s, x.shape, [0] * x.rank, self.path(bounds)).shape)
        return Spec(x.shape, common_dtype(ALL_KINDS, x, update))

    def compute(self, k: Kernel, out: Array, x: Array, update: Array, *bounds: int) -> None:
        if out is not x:
            k.xp.copyto(out, x)
        k.xp.copyto(viewed(out, self.path(bounds)), update)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, update: Value, *bounds: Value) -> Gradients:
        path = self.path(bounds)
        part = b.unbroadcast(b.detached(part_at(b, g, path)), update)
        return [with_part(b, g, path, b.constant(0, g.dtype)), part]


@irdl_op_definition
class ConcatOp(TensorOp):
    """Joins the operands along `axis`."""

    name = "pir.concat"
    parts = var_operand_def(AnyTensor)
    axis: Setting[int] = Setting(int, 0)

    def infer(self, s: Sizes, *parts: Spec) -> Spec:
        return joined_spec(s, parts, self.axis)

    def compute(self, k: Kernel, out: Array, *parts: Array) -> None:
        join_into(k, out, parts, self.axis)

    def simplify(self, b: Builder, *parts: Value) -> Value | None:
        kept = [part for part in parts if part.shape[self.axis] != 0 or self.can_fail()] or [parts[0]]
        if len(kept) == 1:
            return kept[0]
        return b.concat(kept, self.axis) if len(kept) < len(parts) else None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, *parts: Value) -> Gradients:
        edges = itertools.accumulate((b.dims(part)[self.axis] for part in parts), initial=0)
        return [b.slice(g, {self.axis: slice(*pair)}) for pair in itertools.pairwise(edges)]


def joined_spec(s: Sizes, parts: Sequence[Spec], axis: int) -> Spec:
    shape = list(parts[0].shape)
    check_axis(axis, len(shape))
    for count, part in enumerate(parts[1:], 1):
        problem = ("cannot join shapes {} and {} along axis {}", parts[0].shape, part.shape, axis)
        s.require(part.rank == len(shape), *problem)
        for i, size in enumerate(part.shape):
            shape[i] = shape[i] + size if i == axis else s.same(shape[i], size, *problem)
        if count % 64 == 0:  # no run has a size past 2^56, so a register holds the sum of 64 more
            s.require(shape[axis] < 2**60, "joining along axis {} gives a tensor that is too large", axis)
    return Spec(tuple(shape), common_dtype(ALL_KINDS, *parts))


def join_into(k: Kernel, out: Array, parts: Sequence[Array], axis: int, start: int = 0) -> None:
    lead = (slice(None),) * axis
    for part in parts:
        stop = start + part.shape[axis]
        k.xp.copyto(out[(*lead, slice(start, stop))], part)
        start = stop


@irdl_op_definition
class PadOp(TensorOp):
    """`x` with a border of the scalar `fill`. The sizes are the widths before and after, for each axis in turn."""

    name = "pir.pad"
    x = operand_def(AnyTensor)
    fill = operand_def(AnyTensor)
    widths = var_operand_def(SizeTensor)

    def infer(self, s: Sizes, x: Spec, fill: Spec, *widths: Size) -> Spec:
        if fill.rank or len(widths) != 2 * x.rank:
            raise VerifyError(f"needs a scalar to fill with, and two widths for each of {x.rank} axes")
        for width in widths:
            s.require((width >= 0) & (width < 2**60), "the widths {} must not be negative or huge", widths)
        shape = tuple(widths[2 * axis] + size + widths[2 * axis + 1] for axis, size in enumerate(x.shape))
        return Spec(shape, common_dtype(ALL_KINDS, x, fill))

    def compute(self, k: Kernel, out: Array, x: Array, fill: Array, *widths: int) -> None:
        for axis, size in enumerate(x.shape):
            lead, before = (slice(None),) * axis, widths[2 * axis]
            k.xp.copyto(out[(*lead, slice(before))], fill)
            k.xp.copyto(out[(*lead, slice(before + size, None))], fill)
            out = out[(*lead, slice(before, before + size))]
        k.xp.copyto(out, x)

    def simplify(self, b: Builder, x: Value, fill: Value, *widths: Value) -> Value | None:
        return x if all(is_(width, 0) for width in self.static_operands()[2:]) else None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, fill: Value, *widths: Value) -> Gradients:
        inner = {axis: slice(widths[2 * axis], widths[2 * axis] + size) for axis, size in enumerate(b.dims(x))}
        return [b.slice(g, inner), b.set_slice(g, inner, b.constant(0, g.dtype)).sum()]
