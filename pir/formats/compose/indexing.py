"""Picking elements along one axis."""

from __future__ import annotations

from pir.dialects.builder import Builder
from pir.dialects.reduce import extreme
from pir.dialects.slicing import END
from pir.dialects.types import I64
from pir.dialects.value import Value
from pir.dtypes import kind_of
from pir.formats.compose.sizes import Size, is_number, move_axis, positions, require

_BLOCK = 32


def _grid(b: Builder, x: Value, indices: Value, axis: int) -> list[Value]:
    if indices.rank != x.rank:
        raise b.error(f"the indices, a {indices.type}, must have the rank of the {x.type} that they index")
    axis = b.axis(axis, x.rank)
    return [indices if i == axis else positions(b, size, i, x.rank) for i, size in enumerate(b.dims(indices))]


def take_along(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    """A tensor of the shape of `indices`, which give the position on `axis`."""
    return b.gather(x, _grid(b, x, indices, axis))


def put_along(b: Builder, x: Value, indices: Value, updates: Value, axis: int, mode: str = "set") -> Value:
    """`x` with the elements that `take_along` would pick updated. `mode` is as in `Builder.scatter`."""
    return b.scatter(x, _grid(b, x, indices, axis), updates, 0, mode)


def top_k(b: Builder, x: Value, k: Size, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """The `k` largest or smallest elements along `axis`, in order, and their positions. The earlier of equals wins."""
    axis = b.axis(axis, x.rank)
    x = require(b, x, (k >= 0) & (k <= b.dims(x)[axis]), "k is negative, or larger than the axis")
    if is_number(k, 1) and (largest or kind_of(x.dtype) != "f"):  # argmin would pick a NaN, which sorts last
        order = b.unsqueeze(x.argmax(axis) if largest else x.argmin(axis), axis)
    elif isinstance(k, int) and k and (largest or kind_of(x.dtype) != "f") and (x.shape[axis] or END) >= 8 * _BLOCK * k:
        order = move_axis(b, _top_by_blocks(b, move_axis(b, x, axis, -1), k, largest), -1, axis)
    else:
        order = x.argsort(axis, largest)
    order = b.slice(order, {axis: slice(k)})
    count = k if isinstance(k, int) else None
    order = b.refine(order, [count if i == axis else size for i, size in enumerate(x.shape)])
    return take_along(b, x, order, axis), order


def _top_by_blocks(b: Builder, x: Value, k: int, largest: bool) -> Value:
    """Positions on the last axis, of which the first `k` are the best. It sorts only a small part of a long axis.

    The best `k` elements all lie in the `k` blocks whose own best elements are the best.
    """
    *rows, size = b.dims(x)
    count = (size + _BLOCK - 1) // _BLOCK
    padded = b.pad(x, [(0, 0)] * len(rows) + [(0, count * _BLOCK - size)], extreme(x.dtype, not largest))
    blocks = padded.reshape(*rows, count, _BLOCK)
    best = (blocks.max(-1) if largest else blocks.min(-1)).argsort(-1, largest)[..., :k]
    best = take_along(b, best, best.argsort(-1), -1)  # back in their own order, so that the earlier of equals wins
    candidates = (best[..., None] * _BLOCK + b.arange(_BLOCK)).reshape(*rows, b.dims(best)[-1] * _BLOCK)
    return take_along(b, candidates, take_along(b, padded, candidates, -1).argsort(-1, largest)[..., :k], -1)


def reverse_sequences(b: Builder, x: Value, lengths: Value, time_axis: int = 0) -> Value:
    """Reverses the first `lengths[i]` steps of each sequence. The first two axes are time and batch, in either order."""
    time, batch = (positions(b, b.dim(x, axis), axis, 2) for axis in (time_axis, 1 - time_axis))
    lengths = b.unsqueeze(lengths.astype(I64), time_axis)
    source = b.where(time < lengths, lengths - 1 - time, time)
    return b.gather(x, [batch, source] if time_axis else [source, batch])
