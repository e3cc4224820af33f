"""Constants, and ops that make, read or change a shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir.base.dtypes import is_half, kind_of
from pir.compose import layout
from pir.compose.sizes import all_static, at_least, is_dim, pick, require
from pir.dialects.building.value import Value
from pir.dialects.shape import DimOp, ReshapeToOp
from pir.dialects.slicing import END
from pir.dialects.types import F32, F64, I64, MAX_RANK
from pir.errors import LoadError, VerifyError
from pir.formats.onnx import proto
from pir.formats.onnx.axes import dropped, marks, per_axis, spread
from pir.formats.onnx.items import AnyRank
from pir.formats.onnx.node import Node
from pir.formats.onnx.precision import before_rounding, half_of, mark_of, marked
from pir.formats.onnx.rules import Floats, Ints, Texts, choice, rule
from pir.formats.onnx.tensors import dtype_of, read_tensor


@rule("Constant")
def constant(
    n: Node,
    *,
    value: proto.Tensor | None = None,
    sparse_value: proto.SparseTensor | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_string: str | None = None,
    value_strings: Texts | None = None,
) -> Value:
    if stored := value or sparse_value:
        return n.importer.stored(stored, n.source.outputs[0], False)
    for numbers, dtype in ((value_float, F32), (value_floats, F32), (value_int, I64), (value_ints, I64)):
        if numbers is not None:
            return n.b.constant(numbers, dtype)
    raise LoadError("it has no value" if value_string is value_strings else "the element type string is not supported")


@rule("ConstantOfShape")
def constant_of_shape(n: Node, shape: Value, *, value: proto.Tensor | None = None) -> Value:
    fill = np.float32(0) if value is None else read_tensor(value, n.importer.path).reshape(())
    return n.b.broadcast_to(n.b.constant(fill), n.sizes(shape))


@rule("Range")
def range_(n: Node, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    b, dtype = n.b, start.dtype
    wide = I64 if kind_of(dtype) != "f" else dtype_of(stash_type) if dtype.itemsize < 4 else dtype
    known = [b.known(x) for x in (start, limit, delta)]
    start, limit, delta = (
        n.scalar(x if array is None else b.constant(array)).astype(wide)
        for x, array in zip((start, limit, delta), known, strict=True)
    )
    if kind_of(dtype) == "f":
        delta = b.check(delta, delta != 0, "the step of a range must not be 0")
        count = b.ceil((limit.astype(F64) - start.astype(F64)) / delta.astype(F64)).astype(I64)
    else:
        count = limit - start if delta.const is not None and delta.const == 1 else -((start - limit) // delta)
    is_size = isinstance(count.op, DimOp)
    return (b.arange(count if is_size else b.maximum(count, 0)).astype(wide) * delta + start).astype(dtype)


@rule("EyeLike")
def eye_like(n: Node, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = map(n.b.arange, n.b.dims(x))
    return (rows[:, None] + k == columns).astype(x.dtype if dtype is None else dtype_of(dtype))


@rule("Shape", float16="own", sub_byte=True)
def shape_of(n: Node, x: AnyRank, *, start: int = 0, end: int | None = None) -> Value:
    return n.b.vector(n.b.dims(x)[start:end]) if x.ranked else n.b.shape(x)[start:end]


@rule("Size", float16="own", sub_byte=True)
def size_of(n: Node, x: AnyRank) -> Value:
    return n.b.count(x) if x.ranked else n.b.shape(x).prod()


@rule("Reshape", float16="exact", moves=True)
def reshape(n: Node, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    b = n.b
    if shape.size is None:
        if not allowzero and x.rank:
            own = b.pad(b.shape(x), [(0, MAX_RANK)])[: b.dim(shape, 0)]
            shape = b.where(shape == 0, own, shape)
        return b.emit(ReshapeToOp, x, shape)
    sizes, dims = n.sizes(shape), b.dims(x)
    for axis, (size, dim) in enumerate(zip(sizes, dims, strict=False)):
        if not allowzero and not is_dim(size, x, axis):
            sizes[axis] = pick(b, size == 0, dim, size)
    return b.reshape(x, _with_rest(x, sizes))


def _with_rest(x: Value, sizes: list[Any]) -> list[Any]:
    """Works out a size of -1 where the dynamic sizes are the operand's own, as in [batch, length, -1, 64]."""
    dynamic = [size for size in sizes if isinstance(size, Value)]
    axes = [axis for axis, size in enumerate(x.shape) if size is None]
    fixed = [size for size in sizes if isinstance(size, int)]
    if fixed.count(-1) != 1 or len(axes) != len(dynamic) or not all(map(is_dim, dynamic, [x] * len(axes), axes)):
        return sizes
    rest, remainder = divmod(math.prod(size for size in x.shape if size is not None), max(-math.prod(fixed), 1))
    return sizes if remainder or not rest else [rest if isinstance(s, int) and s == -1 else s for s in sizes]


@rule("Flatten", float16="exact", moves=True)
def flatten(n: Node, x: Value, *, axis: int = 1) -> Value:
    axis, dims = axis if axis == x.rank else n.b.axis(axis, x.rank), n.b.dims(x)
    return x.reshape(math.prod(dims[:axis]), math.prod(dims[axis:]))


@rule("Squeeze", float16="exact", moves=True)
def squeeze(n: Node, x: Value, which: Value | None = None, *, axes: Ints | None = None) -> Value | Sequence[Value]:
    b = n.b
    if not (listed := n.sizes(which, axes)):
        return _squeeze_all(n, x, x.rank)
    if all_static(listed):
        return b.squeeze(x, sorted(set(b.axes(listed, x.rank))))
    return b.reshape(x, dropped(b, b.dims(x), marks(b, listed, x.rank), len(listed)))


def _squeeze_all(n: Node, x: Value, rank: int) -> Sequence[Value]:
    """Drops the axes of size 1 among the first `rank`. Each dynamic one makes the rank of the result uncertain."""
    dynamic = [axis for axis in range(rank) if x.shape[axis] is None]
    if not dynamic:
        return [n.b.squeeze(x, [axis for axis in range(rank) if x.shape[axis] == 1])]
    if len(dynamic) > 6:
        raise LoadError("it needs axes, as its input has many sizes that are known only in the run")
    axis = dynamic[-1]
    x = n.b.squeeze(x, [i for i in range(axis + 1, rank) if x.shape[i] == 1])
    return n.branches.branch(
        n.b.dim(x, axis) == 1, lambda: _squeeze_all(n, n.b.squeeze(x, axis), axis), lambda: _squeeze_all(n, x, axis)
    )


@rule("Unsqueeze", float16="exact", moves=True)
def unsqueeze(n: Node, x: Value, which: Value | None = None, *, axes: Ints | None = None) -> Value:
    if which is None and axes is None:
        raise LoadError("the axes are missing")
    b, listed = n.b, n.sizes(which, axes)
    if all_static(listed):
        return b.unsqueeze(x, listed)
    return b.reshape(x, spread(b, b.dims(x), marks(b, listed, x.rank + len(listed))))


@rule("Transpose", float16="exact", sub_byte=True)
def transpose(n: Node, x: Value, *, perm: Ints | None = None) -> Value:
    return n.transposed(x, perm)


@rule("Expand", float16="exact")
def expand(n: Node, x: Value, shape: Value) -> Value:
    b, sizes = n.b, n.sizes(shape)
    sizes = [1] * (x.rank - len(sizes)) + sizes
    for axis, dim in enumerate(b.dims(x), len(sizes) - x.rank):
        if not (isinstance(dim, int) and dim == 1):
            sizes[axis] = pick(b, sizes[axis] == 1, dim, sizes[axis])
    return b.broadcast_to(x, sizes)


@rule("Tile", float16="exact")
def tile(n: Node, x: Value, repeats: Value) -> Value:
    return layout.tile(n.b, x, n.sizes(repeats if repeats.size is not None else n.b.refine(repeats, [x.rank])))


@rule("Concat", float16="own", one_rank=True)
def concat(n: Node, first: Value, *rest: Value, axis: int) -> Value:
    if declared := next(filter(None, map(mark_of, (first, *rest))), None):
        if is_half(first.dtype) and first.shape[axis] is None:  # a cache, which a step must not convert whole
            first = before_rounding(first)
            rest = tuple(x.astype(first.dtype) if half_of(x) else x for x in rest)
        else:
            first, rest = n.branches.widened(first), tuple(map(n.branches.widened, rest))
    if any(x.dtype != first.dtype for x in rest):
        raise VerifyError(f"its inputs differ in dtype: {', '.join(str(x.dtype) for x in (first, *rest))}")
    return marked(n.importer.empties.concat([first, *rest], axis), declared)


@rule("Split", float16="exact", moves=True)
def split_(
    n: Node, x: Value, lengths: Value | None = None, *, axis: int = 0, split: Ints = (), num_outputs: int | None = None
) -> list[Value]:
    b, axis = n.b, n.b.axis(axis, x.rank)
    length = b.dims(x)[axis]
    sizes = n.sizes(lengths if lengths is None or lengths.size is not None else b.refine(lengths, [n.outputs]), split)
    if num_outputs not in (None, n.outputs) or len(sizes) not in (0, n.outputs):
        raise LoadError(f"it has {n.outputs} outputs for {len(sizes) or num_outputs} parts")
    if sizes:
        fits = sum(sizes) == length
        for size in sizes:
            fits = fits & (size >= 0)
        x = require(b, x, fits, "the sizes of the parts do not add up to the axis")
    else:
        if num_outputs is None and n.opset < 18:
            x = require(b, x, length % n.outputs == 0, f"the axis does not split into {n.outputs} equal parts")
        sizes = [(length + n.outputs - 1) // n.outputs] * n.outputs
    parts, start = [], 0
    for size in sizes:
        parts.append(b.slice(x, {axis: slice(start, start := start + size)}))
    return parts


@rule("Slice", float16="exact", moves=True)
def slice_(
    n: Node,
    x: Value,
    first: Value | None = None,
    last: Value | None = None,
    which: Value | None = None,
    strides: Value | None = None,
    *,
    starts: Ints = (),
    ends: Ints = (),
    axes: Ints = (),
) -> Value:
    b, begins = n.b, n.sizes(first, starts)
    listed = n.sizes(which, axes or range(len(begins)))
    bounds = list(zip(begins, n.sizes(last, ends), n.sizes(strides, [1] * len(begins)), strict=True))
    slices = {}
    for axis, (start, stop, step) in per_axis(b, listed, bounds, (0, END, 1), x.rank).items():
        if not (isinstance(step, int) and step > 0) and not (isinstance(start, int) and start >= -1):
            start = at_least(b, start, -b.dims(x)[axis])  # backwards from before the start, ONNX takes one element
        if not (isinstance(step, int) and step > 0):  # the largest integer means the end in either direction
            stop = pick(b, (step < 0) & ((stop == END) | (stop == 2**31 - 1)), -END, stop)
        slices[axis] = slice(start, stop, step)
    return b.slice(x, slices)


@rule("Pad", float16="exact")
def pad(
    n: Node,
    x: Value,
    widths: Value | None = None,
    fill: Value | None = None,
    which: Value | None = None,
    *,
    mode: str = "constant",
    pads: Ints = (),
    value: float = 0.0,
) -> Value:
    b, listed = n.b, n.sizes(which, range(x.rank))
    sizes = n.sizes(widths if widths is None or widths.size is not None else b.refine(widths, [2 * len(listed)]), pads)
    pairs = per_axis(b, listed, list(zip(sizes[: len(listed)], sizes[len(listed) :], strict=True)), (0, 0), x.rank)
    border = value if fill is None or fill.size == 0 else n.scalar(fill)
    return layout.pad(
        b, x, [pairs.get(axis, (0, 0)) for axis in range(x.rank)], choice(mode, "mode", *layout.PAD_MODES), border
    )


@rule("Trilu", float16="exact")
def trilu(n: Node, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return layout.triangle(n.b, x, 0 if k is None else n.size(k), bool(upper))


@rule("DepthToSpace", float16="exact", moves=True)
def depth_to_space(n: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return layout.depth_to_space(n.b, x, blocksize, choice(mode, "mode", "DCR", "CRD") == "CRD")


@rule("SpaceToDepth", float16="exact", moves=True)
def space_to_depth(n: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return layout.space_to_depth(n.b, x, blocksize, choice(mode, "mode", "DCR", "CRD") == "CRD")


@rule("CenterCropPad", float16="exact")
def center_crop_pad(n: Node, x: Value, shape: Value, *, axes: Ints = ()) -> Value:
    b, widths = n.b, [(0, 0)] * x.rank
    for axis, size in zip(axes or range(x.rank), n.sizes(shape), strict=True):
        extra = size - b.dims(x)[axis]
        before = pick(b, extra < 0, -(-extra // 2), extra // 2)
        widths[axis] = (before, extra - before)
    return layout.pad(b, x, widths)
