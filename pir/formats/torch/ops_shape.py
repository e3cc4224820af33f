"""Joining, repeating, padding and other rearrangements that make a new tensor."""

from __future__ import annotations

import math
from typing import Any

from pir.compose import layout
from pir.compose.sizes import Size, at_least, flip, is_number, move_axis
from pir.dialects.building.value import Value
from pir.formats.torch.ops_view import at_least_rank, bounds, in_memory, strided_positions
from pir.formats.torch.rules import Call, Ints, Scalar, one_of, rule, view


def _alike(n: Call, parts: list[Value]) -> list[Value]:
    return [x.astype(n.declared.dtype) for x in parts]


@rule("cat concat concatenate", wide=False)
def cat(n: Call, parts: list[Value], /, dim: int = 0) -> Value:
    """An empty vector may stand among tensors of any rank."""
    kept = [x for x in parts if x.shape != (0,)]
    return n.b.concat(_alike(n, kept), dim) if kept else parts[0]


rule("stack", wide=False)(lambda n, parts, /, dim=0: n.b.stack(_alike(n, parts), dim))
rule("vstack row_stack", wide=False)(lambda n, parts, /: n.numpy("vstack", _alike(n, parts)))
rule("hstack column_stack", wide=False)(lambda n, parts, /: n.numpy(n.node.op, _alike(n, parts)))
rule("atleast_1d atleast_2d atleast_3d", wide=False)(lambda n, parts, /: [at_least_rank(n, x) for x in parts])
rule("broadcast_tensors", wide=False)(lambda n, parts, /: n.numpy("broadcast_arrays", *parts))
rule("meshgrid", wide=False)(lambda n, parts, /, indexing="ij": n.numpy("meshgrid", *parts, indexing=indexing))
rule("repeat tile", wide=False)(lambda n, x, counts, /: n.numpy("tile", x, counts))
rule("flip", wide=False)(lambda n, x, dims, /: n.numpy("flip", x, dims) if x.rank else x)
rule("fliplr", wide=False)(lambda n, x, /: flip(n.b, x, 1))
rule("flipud", wide=False)(lambda n, x, /: flip(n.b, x, 0))
rule("triu", wide=False)(lambda n, x, /, diagonal=0: layout.triangle(n.b, x, diagonal, upper=True))
rule("tril", wide=False)(lambda n, x, /, diagonal=0: layout.triangle(n.b, x, diagonal, upper=False))
rule("diag", wide=False)(lambda n, x, /, diagonal=0: n.numpy("diag", x, diagonal))
rule("diagflat", wide=False)(lambda n, x, /, offset=0: n.numpy("diag", x.reshape(-1), offset))


@rule("roll", wide=False)
def roll(n: Call, x: Value, shifts: list[Size], /, dims: Ints = ()) -> Value:
    return n.numpy("roll", x, shifts, dims) if dims else n.numpy("roll", x, shifts[0])


@rule("block_diag", wide=False)
def block_diagonal(n: Call, parts: list[Value], /) -> Value:
    blocks = [n.b.unsqueeze(x, range(2 - x.rank)) for x in _alike(n, parts)]
    widths = [n.b.dims(x)[1] for x in blocks]
    return n.b.concat([n.b.pad(x, [(0, 0), (sum(widths[:i]), sum(widths[i + 1 :]))]) for i, x in enumerate(blocks)])


@rule("cartesian_prod", wide=False)
def cartesian_product(n: Call, parts: list[Value], /) -> Value:
    columns = [x.reshape(-1) for x in n.numpy("meshgrid", *parts, indexing="ij")]
    return n.b.stack(columns, 1) if len(parts) > 1 else parts[0]


@rule("rot90", wide=False)
def rot90(n: Call, x: Value, /, k: int = 1, dims: Ints = (0, 1)) -> Value:
    for _ in range(k % 4):
        x = n.numpy("swapaxes", flip(n.b, x, dims[1]), *dims)
    return x


@rule("repeat_interleave", wide=False)
def repeat_interleave(
    n: Call, x: Value, /, repeats: Size = None, dim: int | None = None, output_size: Any = None
) -> Value:
    if repeats is None:
        x, repeats = n.b.arange(n.b.dims(x)[0]), x
    return n.numpy("repeat", x, repeats, dim)


@rule("diag_embed", wide=False)
def diag_embed(n: Call, x: Value, /, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    *batch, size = n.b.dims(x)
    steps, zeros = n.b.arange(size), n.b.zeros([*batch, size + abs(offset), size + abs(offset)], x.dtype)
    matrices = n.b.scatter(zeros, [steps + max(-offset, 0), steps + max(offset, 0)], x, -2)
    return n.numpy("moveaxis", matrices, (-2, -1), (dim1, dim2))


@view("resize", lambda x, y: False)
def resize(n: Call, x: Value, size: list[Size], /) -> Value:
    """In place too it gives a new tensor, which the graph goes on with."""
    flat, count = in_memory(n, x, n.first.declared)[0], math.prod(size)
    return n.b.pad(flat, [(0, at_least(n.b, count - n.b.dims(flat)[0], 0))])[:count].reshape(size)


# Padding


@rule("pad", wide=False)
def pad(n: Call, x: Value, widths: list[Size], /, mode: str = "constant", value: Scalar = None) -> Value:
    """The widths start with those of the last axis."""
    pairs = [(0, 0)] * (x.rank - len(widths) // 2) + list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    modes = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    how, fill = one_of(modes, mode, "mode"), n.cast(0 if value is None else value, x.dtype)
    if how in ("reflect", "edge"):  # the borders are taken from the whole tensor, and only then is it cropped
        x = layout.pad(n.b, x, [(at_least(n.b, a, 0), at_least(n.b, c, 0)) for a, c in pairs], how)
        pairs, how = [(-at_least(n.b, -a, 0), -at_least(n.b, -c, 0)) for a, c in pairs], "constant"
    return x if all(is_number(w, 0) for pair in pairs for w in pair) else layout.pad(n.b, x, pairs, how, fill)


rule("constant_pad_nd", wide=False)(lambda n, x, widths, /, value=0: pad(n, x, widths, value=value))
rule("reflection_pad1d reflection_pad2d reflection_pad3d", wide=False)(lambda n, x, w, /: pad(n, x, w, "reflect"))
rule("replication_pad1d replication_pad2d replication_pad3d", wide=False)(lambda n, x, w, /: pad(n, x, w, "replicate"))


# Pixels and channels


@rule("pixel_shuffle pixel_unshuffle", wide=False)
def pixel_shuffle(n: Call, x: Value, factor: int, /) -> Value:
    sizes, move = n.b.dims(x), layout.depth_to_space if n.node.op == "pixel_shuffle" else layout.space_to_depth
    moved = move(n.b, x.reshape(math.prod(sizes[:-3]), *sizes[-3:]), factor)
    return moved.reshape(*sizes[:-3], *n.b.dims(moved)[1:])


@rule("channel_shuffle", wide=False)
def channel_shuffle(n: Call, x: Value, groups: int, /) -> Value:
    batch, channels, *rest = sizes = n.b.dims(x)
    return move_axis(n.b, x.reshape(batch, groups, channels // groups, *rest), 1, 2).reshape(sizes)


# What decomposing makes of writes to views


@rule("slice_scatter", wide=False)
def slice_scatter(
    n: Call, x: Value, source: Value, /, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Value:
    return n.b.set_slice(x, {dim: bounds(start, end, step)}, source.astype(x.dtype))


@rule("select_scatter", wide=False)
def select_scatter(n: Call, x: Value, source: Value, dim: int, index: Size, /) -> Value:
    return n.b.update(x, (*[slice(None)] * n.b.axis(dim, x.rank), index), source)


@rule("diagonal_scatter", wide=False)
def diagonal_scatter(n: Call, x: Value, source: Value, /, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    steps, moved = n.b.arange(n.b.dims(source)[-1]), n.numpy("moveaxis", x, (dim1, dim2), (-2, -1))
    moved = n.b.scatter(moved, [steps + max(-offset, 0), steps + max(offset, 0)], source.astype(x.dtype), -2)
    return n.numpy("moveaxis", moved, (-2, -1), (dim1, dim2))


@rule("as_strided_scatter", wide=False)
def as_strided_scatter(
    n: Call, x: Value, source: Value, size: list[Size], stride: list[Size], /, storage_offset: Size = None
) -> Value:
    assert (declared := n.first.declared) is not None
    flat, order = in_memory(n, x, declared)
    offset = 0 if storage_offset is None else storage_offset - n.draft.size(declared.offset)
    positions = strided_positions(n, size, stride, offset)
    flat = n.b.scatter(flat, [n.b.check(positions, positions >= 0, "it writes outside the tensor")], source)
    return n.b.transpose(flat.reshape([n.b.dims(x)[i] for i in order]), [order.index(i) for i in range(x.rank)])
