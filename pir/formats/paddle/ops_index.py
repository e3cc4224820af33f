"""Reading and writing parts of a tensor: by slices, by indices and by masks."""

from __future__ import annotations

import numpy as np

from pir.base.dtypes import kind_of
from pir.compose import indexing
from pir.compose.sizes import pick, require
from pir.dialects.building.value import Value
from pir.dialects.reduce import extreme
from pir.dialects.types import I64
from pir.formats.paddle.ops_shape import broadcast_tensors
from pir.formats.paddle.rules import Floats, Ints, Node, Number, Sizes, Vector, one_of, rule


@rule("slice")
def slice_(n: Node, x: Value, starts: Sizes, ends: Sizes, *, axes: Ints, decrease_axis: Ints = ()) -> Value:
    return x[tuple(_key(n, x, axes, starts, ends, [1] * len(axes), decrease_axis))]


@rule("strided_slice")
def strided_slice(n: Node, x: Value, starts: Sizes, ends: Sizes, strides: Sizes, *, axes: Ints) -> Value:
    return x[tuple(_key(n, x, axes, starts, ends, strides, ()))]


def _key(n: Node, x: Value, axes: Ints, starts: Sizes, ends: Sizes, steps: Sizes, dropped: Ints) -> list[object]:
    """A NumPy subscript, with an entry for each axis."""
    key: list[object] = [slice(None)] * x.rank
    indexed = n.b.axes(dropped, x.rank)
    for axis in indexed:
        key[axis] = 0
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = n.b.axis(axis, x.rank)
        is_open = isinstance(end, int) and abs(end) >= 2**31 - 1 and isinstance(step, int) and (end > 0) == (step > 0)
        key[axis] = start if axis in indexed else slice(start, None if is_open else end, step)
    return key


@rule("crop")
def crop(n: Node, x: Value, shape: Sizes, offsets: Sizes) -> Value:
    b, parts = n.b, {}
    for axis, (length, size, offset) in enumerate(zip(b.dims(x), shape, offsets, strict=True)):
        stop = pick(b, size < 0, length, offset + size)
        parts[axis] = slice(offset, require(b, stop, stop <= length, "the crop reaches past the tensor"))
    return b.slice(x, parts)


@rule("set_value_with_tensor")
def set_tensor(
    n: Node,
    x: Value,
    value: Value,
    starts: Sizes,
    ends: Sizes,
    steps: Sizes,
    *,
    axes: Ints,
    decrease_axes: Ints = (),
    none_axes: Ints = (),
) -> Value:
    key = _key(n, x, axes, starts, ends, steps, decrease_axes)
    for axis in sorted(none_axes, reverse=True):
        key.insert(axis, None)
    spare = value.rank - (len(key) - len(decrease_axes))
    return n.b.update(x, tuple(key), n.b.squeeze(value, range(spare)))


@rule("set_value")
def set_value(
    n: Node,
    x: Value,
    starts: Sizes,
    ends: Sizes,
    steps: Sizes,
    *,
    axes: Ints,
    shape: Ints,
    values: Floats,
    decrease_axes: Ints = (),
    none_axes: Ints = (),
) -> Value:
    value = n.literal(np.reshape(values, shape), x.dtype)
    return set_tensor(n, x, value, starts, ends, steps, axes=axes, decrease_axes=decrease_axes, none_axes=none_axes)


@rule("gather", "index_select")
def gather(n: Node, x: Value, index: Value, axis: Number = 0) -> Value:
    return n.b.gather(x, [n.b.squeeze(index, 1) if index.rank == 2 else index], axis)


def _coordinates(n: Node, index: Value) -> Vector:
    """One index tensor for each entry of the last axis."""
    if not index.rank or (count := index.shape[-1]) is None or count > 32:
        raise n.b.error(f"the last axis of the index, a {index.type}, must be short and of a static size")
    return [index[..., i] for i in range(count)]


@rule("gather_nd")
def gather_nd(n: Node, x: Value, index: Value) -> Value:
    coordinates = _coordinates(n, index)
    return n.b.gather(x, coordinates) if coordinates else n.b.broadcast_to(x, n.b.dims(index)[:-1] + n.b.dims(x))


@rule("embedding")
def embedding(n: Node, ids: Value, table: Value, *, padding_idx: int = -1) -> Value:
    rows = n.b.gather(table, [require(n.b, ids, ids >= 0, "an id is negative")])
    return rows if padding_idx == -1 else n.b.where((ids == padding_idx)[..., None], 0, rows)


@rule("take_along_axis", "index_sample")
def take_along_axis(n: Node, x: Value, indices: Value, *, axis: int = 1) -> Value:
    return indexing.take_along(n.b, x, indices, axis)


@rule("put_along_axis", wide=True)
def put_along_axis(
    n: Node, x: Value, indices: Value, values: Value, *, axis: int, reduce: str = "assign", include_self: bool = True
) -> Value:
    b = n.b
    modes = {
        "assign": "set",
        "add": "add",
        "mean": "add",
        "mul": "mul",
        "multiply": "mul",
        "amax": "max",
        "amin": "min",
    }
    mode = one_of(modes, reduce, "reduce")
    if values.rank == indices.rank:  # they may be larger than the indices
        values = b.slice(values, {i: slice(size) for i, size in enumerate(b.dims(indices))})
    if not include_self and mode != "set":
        identity = {"add": 0, "mul": 1}.get(mode, extreme(x.dtype, mode == "min"))
        x = indexing.put_along(b, x, indices, b.constant(identity, x.dtype), axis)
    result = indexing.put_along(b, x, indices, values, axis, mode)
    if reduce != "mean":
        return result
    counts = indexing.put_along(b, b.full(b.dims(x), int(include_self), I64), indices, b.constant(1), axis, "add")
    counts = b.maximum(counts, 1)
    return (result / counts if kind_of(x.dtype) == "f" else result // counts).astype(x.dtype)


@rule("scatter")
def scatter(n: Node, x: Value, index: Value, updates: Value, *, overwrite: bool = True) -> Value:
    """Without `overwrite`, a row becomes the sum of its updates."""
    b, rows = n.b, [index.reshape(-1) if index.rank else index]
    updates = updates[: b.dim(index, 0)] if index.rank else updates
    return b.scatter(x, rows, updates) if overwrite else b.scatter(b.scatter(x, rows, 0), rows, updates, mode="add")


@rule("scatter_nd_add")
def scatter_nd_add(n: Node, x: Value, index: Value, updates: Value) -> Value:
    coordinates = _coordinates(n, index)
    return n.b.scatter(x, coordinates, updates, mode="add") if coordinates else x + updates.sum(range(index.rank - 1))


@rule("index_add")
def index_add(n: Node, x: Value, index: Value, updates: Value, *, axis: int = 0) -> Value:
    return n.b.scatter(x, [index], updates, axis, "add")


@rule("index_put")
def index_put(n: Node, x: Value, indices: Vector, value: Value, *, accumulate: bool = False) -> Value:
    b, value = n.b, value.astype(x.dtype)
    if len(indices) == 1 and (mask := indices[0]).dtype.kind == "b" and value.size == 1:
        mask, value = b.unsqueeze(mask, range(mask.rank, x.rank)), value.reshape(())
        return b.where(b.broadcast_to(mask, b.dims(x)), x + value if accumulate else value, x)
    coordinates = [part for index in indices for part in (b.nonzero(index) if index.dtype.kind == "b" else [index])]
    spare = value.rank - (max(index.rank for index in coordinates) + x.rank - len(coordinates))
    return b.scatter(x, coordinates, b.squeeze(value, range(spare)), mode="add" if accumulate else "set")


@rule("nonzero")
def nonzero(n: Node, x: Value) -> Value:
    coordinates = n.b.stack(n.b.nonzero(x if x.rank else x[None]), 1)
    return coordinates if x.rank else coordinates[:, :0]


@rule("masked_select")
def masked_select(n: Node, x: Value, mask: Value) -> Value:
    x, mask = broadcast_tensors(n, [x, mask])
    return n.b.gather(x.reshape(-1), n.b.nonzero(mask.reshape(-1)))
