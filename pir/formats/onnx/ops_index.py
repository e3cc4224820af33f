"""Gathers and scatters."""

from __future__ import annotations

from pir.dialects.types import I64, MAX_RANK
from pir.dialects.value import Value
from pir.errors import LoadError
from pir.formats.compose import indexing, selection
from pir.formats.compose.sizes import positions
from pir.formats.onnx.rules import Node, choice, rule


@rule("Gather")
def gather(n: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return n.b.gather(x, [indices], axis)


@rule("GatherElements")
def gather_elements(n: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.take_along(n.b, x, indices, axis)


def _coordinates(n: Node, indices: Value) -> list[Value]:
    if (depth := indices.shape[-1]) is None:
        raise LoadError("the last size of the indices must be known before the run")
    if depth > MAX_RANK:
        raise LoadError(f"the indices have {depth} coordinates each")
    return [n.b.index(indices, i, -1) for i in range(depth)]


@rule("GatherND")
def gather_nd(n: Node, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    b, dims = n.b, n.b.dims(indices)[:-1]
    if not 0 <= batch_dims <= len(dims):
        raise LoadError(f"batch_dims is {batch_dims}, and the indices have rank {indices.rank}")
    batch = [positions(b, dims[axis], axis, len(dims)) for axis in range(batch_dims)]
    if coordinates := _coordinates(n, indices):
        return b.gather(x, [*batch, *coordinates])
    rest = b.dims(x)[batch_dims:]
    return b.broadcast_to(b.unsqueeze(x, range(batch_dims, len(dims))), [*dims, *rest])


def _mode(reduction: str) -> str:
    return "set" if choice(reduction, "reduction", "none", "add", "mul", "max", "min") == "none" else reduction


@rule("ScatterND")
def scatter_nd(n: Node, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    b, coordinates = n.b, _coordinates(n, indices)
    if not coordinates:  # each update covers the whole of `x`
        return b.scatter(x[None], [b.zeros(b.dims(indices)[:-1], I64)], updates, 0, _mode(reduction))[0]
    return b.scatter(x, coordinates, updates, 0, _mode(reduction))


@rule("ScatterElements", "Scatter")
def scatter_elements(
    n: Node, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return indexing.put_along(n.b, x, indices, updates, axis, _mode(reduction))


@rule("TensorScatter")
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


@rule("NonZero")
def non_zero(n: Node, x: Value) -> Value:
    return n.b.stack(n.b.nonzero(x)) if x.rank else n.b.zeros([0, x.astype(bool).astype(I64)], I64)


@rule("Compress")
def compress(n: Node, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    (kept,) = n.b.nonzero(condition)
    return n.b.gather(x.reshape(-1) if axis is None else x, [kept], axis or 0)


@rule("OneHot")
def one_hot(n: Node, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    b, axis, indices = n.b, n.b.axis(axis, indices.rank + 1), indices.astype(I64)
    count = n.size((depth if (fixed := b.known(depth)) is None else b.constant(fixed)).astype(I64))
    hot = b.unsqueeze(b.where(indices < 0, indices + count, indices), axis) == positions(
        b, count, axis, indices.rank + 1
    )
    return b.where(hot, values[1], values[0])


@rule("ReverseSequence")
def reverse_sequence(n: Node, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise LoadError("batch_axis and time_axis must be 0 and 1, in either order")
    return indexing.reverse_sequences(n.b, x, lengths, time_axis)


@rule("Unique")
def unique(n: Node, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    return selection.unique(n.b, x, axis, bool(sorted))
