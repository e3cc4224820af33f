"""Gathers and scatters."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from pir.base.dtypes import kind_of
from pir.compose import indexing, selection
from pir.compose.sizes import positions
from pir.dialects.building.value import Value
from pir.dialects.types import F64, I64, MAX_RANK
from pir.errors import LoadError, VerifyError
from pir.formats.onnx.node import Node
from pir.formats.onnx.rules import choice, rule


@rule("Gather", float16="exact")
def gather(n: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return n.gathered(x, indices, axis)


@rule("GatherElements", float16="exact")
def gather_elements(n: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.take_along(n.b, x, indices, axis)


def _coordinates(n: Node, indices: Value, depth: int) -> list[Value]:
    if depth > MAX_RANK:
        raise VerifyError(f"the indices have {depth} coordinates each")
    indices = n.b.refine(indices, [*indices.shape[:-1], depth])
    return [n.b.index(indices, i, -1) for i in range(depth)]


@rule("GatherND", float16="exact")
def gather_nd(n: Node, x: Value, indices: Value, *, batch_dims: int = 0) -> Sequence[Value]:
    b, (*dims, depth) = n.b, n.b.dims(indices)
    if not 0 <= batch_dims <= len(dims):
        raise VerifyError(f"batch_dims is {batch_dims}, and the indices have rank {indices.rank}")
    batch = [positions(b, dims[axis], axis, len(dims)) for axis in range(batch_dims)]

    def gather(count: int) -> list[Value]:
        if coordinates := _coordinates(n, indices, count):
            return [b.gather(x, [*batch, *coordinates])]
        rest = b.dims(x)[batch_dims:]
        return [b.broadcast_to(b.unsqueeze(x, range(batch_dims, len(dims))), [*dims, *rest])]

    def at_most(count: int) -> Sequence[Value]:
        if count <= 1:
            return gather(count)
        return n.branches.branch(depth == count, lambda: gather(count), lambda: at_most(count - 1))

    return gather(depth) if isinstance(depth, int) else at_most(x.rank - batch_dims)


def _scatter(n: Node, x: Value, updates: Value, reduction: str, put: Callable[[Value, Value, str], Value]) -> Value:
    if choice(reduction, "reduction", "none", "add", "mul", "max", "min", "mean") != "mean":
        return put(x, updates, "set" if reduction == "none" else reduction)
    b, wide = n.b, F64 if kind_of(x.dtype) == "f" else np.dtype(f"{x.dtype.kind}8")
    total = put(x.astype(wide), updates.astype(wide), "add")
    count = put(b.ones(b.dims(x), wide), b.ones(b.dims(updates), wide), "add")
    return (total / count if wide == F64 else total // count).astype(x.dtype)


@rule("ScatterND")
def scatter_nd(n: Node, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    b, depth = n.b, x.rank + indices.rank - 1 - updates.rank
    if not 0 <= depth <= x.rank:
        raise VerifyError(f"updates of rank {updates.rank} do not suit a {x.type} and indices of rank {indices.rank}")
    coordinates = _coordinates(n, indices, depth)
    if not coordinates:  # each update covers the whole of `x`
        return scatter_nd(n, x[None], b.zeros([*b.dims(indices)[:-1], 1], I64), updates, reduction=reduction)[0]
    return _scatter(n, x, updates, reduction, lambda into, new, mode: b.scatter(into, coordinates, new, 0, mode))


@rule("ScatterElements", "Scatter")
def scatter_elements(
    n: Node, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scatter(
        n, x, updates, reduction, lambda into, new, mode: indexing.put_along(n.b, into, indices, new, axis, mode)
    )


@rule("TensorScatter", float16="exact")
def tensor_scatter(
    n: Node, cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    b, axis, dims = n.b, n.b.axis(axis, cache.rank), n.b.dims(update)
    grid = [positions(b, dims[i], i, axis + 1) for i in range(axis + 1)]
    if starts is not None:
        grid[axis] = grid[axis] + b.unsqueeze(starts, range(1, axis + 1))
    if choice(mode, "mode", "linear", "circular") == "circular":
        grid[axis] = grid[axis] % b.dim(cache, axis)
    return b.scatter(cache, grid, update)


@rule("NonZero", float16="exact")
def non_zero(n: Node, x: Value) -> Value:
    return n.b.stack(n.b.nonzero(x if x.rank else x[None]))


@rule("Compress", float16="exact")
def compress(n: Node, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x = x.reshape(-1) if axis is None else x
    (kept,) = n.b.nonzero(condition[: n.b.dims(x)[n.b.axis(axis or 0, x.rank)]])
    return n.b.gather(x, [kept], axis or 0)


@rule("OneHot", dtypes=(2,))
def one_hot(n: Node, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    b, axis, indices = n.b, n.b.axis(axis, indices.rank + 1), n.b.signed(indices)
    count = n.size((depth if (fixed := b.known(depth)) is None else b.constant(fixed)).astype(I64))
    hot = b.unsqueeze(b.where(indices < 0, indices + count, indices), axis) == positions(
        b, count, axis, indices.rank + 1
    )
    return b.where(hot, values[1], values[0])


@rule("ReverseSequence", float16="exact")
def reverse_sequence(n: Node, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise LoadError("batch_axis and time_axis must be 0 and 1, in either order")
    return indexing.reverse_sequences(n.b, x, lengths, time_axis)


@rule("Unique")
def unique(n: Node, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    return selection.unique(n.b, x, axis, bool(sorted))
