"""Ops that read a shape, or rearrange, join, split, repeat or pad a tensor."""

from __future__ import annotations

import itertools

from pir.compose import layout
from pir.compose.sizes import along, at_least, at_most, flip, is_number, pick, require
from pir.dialects.building.value import Value
from pir.dialects.types import I32, I64, ArrayType
from pir.errors import LoadError
from pir.formats.paddle.rules import Ints, Node, Number, Numbers, Scalar, Size, Sizes, Vector, one_of, rule
from pir.formats.paddle.variables import Item

_MOST_PARTS = 65536


def _tensor(x: Item) -> Value:
    if isinstance(x, list) or isinstance(x.type, ArrayType):
        raise LoadError("its operand must be a tensor")
    return x


@rule("shape", "shape64")
def shape(n: Node, x: Value) -> Value:
    return n.b.shape(x).astype(I32 if n.name == "shape" else I64)


@rule("numel")
def numel(n: Node, x: Value) -> Value:
    return n.b.count(x)


@rule("is_empty")
def is_empty(n: Node, x: Value) -> Value:
    return n.b.count(x) == 0


@rule("reshape")
def reshape(n: Node, x: Item, shape: Sizes) -> Value:
    """A size of 0 copies the operand's, unless the operand is empty."""
    b, x, sizes = n.b, _tensor(x), list(shape)
    for axis, size in enumerate(shape):
        if is_number(size, 0) and axis < x.rank and x.size != 0:
            sizes[axis] = b.dims(x)[axis]
    return b.reshape(x, sizes)


@rule("view_shape")
def view_shape(n: Node, x: Value, *, dims: Ints) -> Value:
    return reshape(n, x, list(dims))


@rule("flatten")
def flatten(n: Node, x: Value, *, start_axis: int = 1, stop_axis: int = 1) -> Value:
    if not x.rank:
        return x.reshape(1)
    sizes, start, stop = n.b.dims(x), n.b.axis(start_axis, x.rank), n.b.axis(stop_axis, x.rank) + 1
    return x.reshape(*sizes[:start], n.b.count(x, range(start, stop)), *sizes[stop:])


@rule("squeeze")
def squeeze(n: Node, x: Value, axis: Numbers) -> Value:
    """An axis of another size than 1 stays. Of dynamic axes, the declared rank tells whether Paddle drops them."""
    axes = set(n.b.axes(axis or None, x.rank)) if x.rank else set()
    ones, unknown = ([i for i in axes if x.shape[i] == size] for size in (1, None))
    if len(n.declared.shape) < x.rank - len(ones):
        return n.b.squeeze(x, ones + unknown)
    for i in unknown:
        problem = f"axis {i} is of size 1 in this run, so the rank of the result is not the exported one"
        x = require(n.b, x, n.b.dim(x, i) != 1, problem)
    return n.b.squeeze(x, ones)


@rule("unsqueeze")
def unsqueeze(n: Node, x: Value, axis: Numbers) -> Value:
    """Each axis counts in the result of the one before."""
    added = [False] * x.rank
    for each in axis:
        added.insert(n.b.axis(each, len(added) + 1), True)
    return n.b.unsqueeze(x, [i for i, new in enumerate(added) if new])


@rule("transpose")
def transpose(n: Node, x: Value, *, perm: Ints) -> Value:
    return n.b.transpose(x, perm)


@rule("flip", "reverse")
def flip_axes(n: Node, x: Value, axis: Numbers) -> Value:
    for each in axis:
        x = flip(n.b, x, each)
    return x


@rule("roll")
def roll(n: Node, x: Value, shifts: Sizes, *, axis: Ints = ()) -> Value:
    b, result = n.b, x if axis else x.reshape(-1)
    for shift, each in zip(shifts, axis or [0], strict=True):
        size = b.dims(result)[b.axis(each, result.rank)]
        result = b.gather(result, [(b.arange(size) - shift) % at_least(b, size, 1)], each)
    return result if axis else result.reshape(b.dims(x))


@rule("expand")
def expand(n: Node, x: Value, shape: Sizes) -> Value:
    b = n.b
    if len(shape) < x.rank:
        raise LoadError(f"a {x.type} cannot be expanded to {len(shape)} axes")
    own = [1] * (len(shape) - x.rank) + b.dims(x)
    return b.broadcast_to(x, [pick(b, size == -1, old, size) for size, old in zip(shape, own, strict=True)])


@rule("expand_as")
def expand_as(n: Node, x: Value, y: Value | None, *, target_shape: Ints = ()) -> Value:
    return expand(n, x, list(target_shape)) if y is None else n.b.broadcast_to(x, n.b.dims(y))


@rule("broadcast_tensors")
def broadcast_tensors(n: Node, parts: Vector) -> Vector:
    b, sizes = n.b, []
    for column in itertools.zip_longest(*(b.dims(part)[::-1] for part in parts), fillvalue=1):
        sizes.append(column[0])
        for size in column[1:]:
            sizes[-1] = pick(b, size == 1, sizes[-1], size)
    return [b.broadcast_to(part, sizes[::-1]) for part in parts]


@rule("meshgrid")
def meshgrid(n: Node, parts: Vector) -> Vector:
    b, sizes = n.b, [n.b.count(part) for part in parts]
    return [b.broadcast_to(along(b, part.reshape(-1), axis, len(parts)), sizes) for axis, part in enumerate(parts)]


@rule("tile")
def tile(n: Node, x: Value, repeat_times: Sizes) -> Value:
    x = n.b.unsqueeze(x, range(len(repeat_times) - x.rank))
    return layout.tile(n.b, x, [1] * (x.rank - len(repeat_times)) + repeat_times)


@rule("repeat_interleave")
def repeat_interleave(n: Node, x: Value, *, repeats: int, axis: int) -> Value:
    b, axis = n.b, n.b.axis(axis, x.rank)
    before, (size, *after) = b.dims(x)[:axis], b.dims(x)[axis:]
    repeated = b.broadcast_to(b.unsqueeze(x, axis + 1), [*before, size, repeats, *after])
    return repeated.reshape(*before, size * repeats, *after)


@rule("repeat_interleave_with_tensor_index")
def repeat_each(n: Node, x: Value, repeats: Value, *, axis: int) -> Value:
    b = n.b
    counts = b.broadcast_to(require(b, repeats, repeats >= 0, "a count is negative"), [b.dim(x, axis)]).astype(I64)
    # The source of each position is the number of runs that have ended by then.
    ended = b.scatter(b.zeros([counts.sum() + 1], I64), [counts.cumsum(0)], 1, mode="add")
    return b.gather(x, [ended.cumsum(0)[:-1]], axis)


@rule("concat")
def concat(n: Node, parts: Vector, axis: Number) -> Value:
    """An empty part is left out whatever its shape, as in Paddle."""
    return n.b.concat([part for part in parts if part.size != 0] or parts, axis)


@rule("stack")
def stack(n: Node, parts: Vector, *, axis: int = 0) -> Value:
    return n.b.stack(parts, axis)


@rule("split")
def split(n: Node, x: Value, sections: Sizes, axis: Number) -> Vector:
    b, length = n.b, n.b.dims(x)[n.b.axis(axis, x.rank)]
    rest = length - sum(at_least(b, size, 0) for size in sections)
    bounds = [0, *itertools.accumulate(pick(b, size < 0, rest, size) for size in sections)]
    x = require(b, x, (bounds[-1] == length) & (rest >= 0), "the sections do not add up to the size of the axis")
    return [b.slice(x, {axis: slice(start, stop)}) for start, stop in itertools.pairwise(bounds)]


def _part_count(count: int | None) -> int:
    if count is None or not 0 < count <= _MOST_PARTS:
        raise LoadError(f"the number of parts must be known before the run, and lie between 1 and {_MOST_PARTS}")
    return count


@rule("split_with_num")
def split_with_num(n: Node, x: Value, axis: Number, *, num: int) -> Vector:
    return split(n, x, [n.b.dims(x)[n.b.axis(axis, x.rank)] // _part_count(num)] * num, axis)


@rule("unbind", "unstack")
def unbind(n: Node, x: Value, *, axis: int = 0, num: int = 0) -> Vector:
    axis = n.b.axis(axis, x.rank)
    count = _part_count(x.shape[axis] or num or n.draft.document.vector_lengths.get(n.op.results[0]))
    x = n.b.refine(x, [count if i == axis else None for i in range(x.rank)])
    return [n.b.index(x, i, axis) for i in range(count)]


@rule("pad")
def pad(n: Node, x: Value, pad_value: Scalar, *, paddings: Ints) -> Value:
    widths = list(zip(paddings[::2], paddings[1::2], strict=True))
    return layout.pad(n.b, x, widths, value=n.like(pad_value, x.dtype))


@rule("pad3d")
def pad3d(
    n: Node, x: Value, paddings: Sizes, *, mode: str = "constant", pad_value: float = 0.0, data_format: str = "NCDHW"
) -> Value:
    """The paddings run from the last spatial axis to the first. A negative one crops the padded tensor."""
    mode = one_of({"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}, mode, "mode")
    widths: list[tuple[Size, Size]] = [(0, 0), *reversed(list(zip(paddings[::2], paddings[1::2], strict=True)))]
    widths.insert(4 if data_format.endswith("C") else 1, (0, 0))
    borders, crops = ([(f(n.b, before, 0), f(n.b, after, 0)) for before, after in widths] for f in (at_least, at_most))
    return layout.pad(n.b, layout.pad(n.b, x, borders, mode, n.like(pad_value, x.dtype)), crops)
