"""Ops whose results share the elements of their first argument, always or where its strides allow."""

from __future__ import annotations

import math
from typing import Any

from pir.base.dtypes import part_dtype
from pir.compose.sizes import Size, along, at_least, at_most, is_number, pick, require
from pir.dialects.bits import BitCastOp
from pir.dialects.building.value import Value
from pir.dialects.complex import FromPairsOp, ToPairsOp
from pir.errors import LoadError
from pir.formats.torch.aliases import detached
from pir.formats.torch.layouts import is_dense, is_viewable, memory_order, same_place
from pir.formats.torch.rules import Call, Dims, Ints, view

view("alias lift_fresh resolve_conj resolve_neg")(lambda n, x, /: x)
view("conj _conj")(lambda n, x, /: x.conj())
view("real")(lambda n, x, /: x.real)
view("imag")(lambda n, x, /: x.imag)
view("view_as_real")(lambda n, x, /: n.b.emit(ToPairsOp, x))
view("view_as_complex")(lambda n, x, /: n.b.emit(FromPairsOp, x.astype(part_dtype(n.dtype))))
view("detach")(lambda n, x, /: detached(n.b, x))
view("contiguous", same_place)(lambda n, x, /: x)
view("type_as", same_place)(lambda n, x, other, /: x)


@view("to", same_place)
def to(n: Call, x: Value, /, other: Any = None, copy: bool = False) -> Value:
    n.copies = copy
    return x


# Other shapes


def _reshaped(n: Call, x: Value, sizes: list[Size]) -> Value:
    """The sizes that the export knows replace those given, so that a -1 need not wait for the run."""
    static = n.declared.shape
    return x.reshape([size if known is None else known for size, known in zip(sizes, static, strict=True)])


view("view _unsafe_view")(lambda n, x, sizes, /: _reshaped(n, x, sizes))
view("reshape", is_viewable)(lambda n, x, sizes, /: _reshaped(n, x, sizes))
view("view_as reshape_as", is_viewable)(lambda n, x, other, /: _reshaped(n, x, n.b.dims(other)))
view("unsqueeze")(lambda n, x, /, dim: n.b.unsqueeze(x, dim))


@view("atleast_1d.default atleast_2d.default atleast_3d.default")
def at_least_rank(n: Call, x: Value, /) -> Value:
    rank = int(n.node.op[-2])
    x = n.b.unsqueeze(x, range(min(rank, 2) - x.rank))
    return x[..., None] if x.rank < rank else x


@view("view.dtype")
def view_dtype(n: Call, x: Value, /) -> Value:
    if x.dtype.itemsize != n.declared.dtype.itemsize:
        raise LoadError(f"a {x.type} cannot be viewed as {n.declared.element}, which is of another width")
    return x if x.dtype == n.declared.dtype else n.b.emit(BitCastOp, x, to=n.declared.dtype)


@view("flatten ravel", is_viewable)
def flatten(n: Call, x: Value, /, start_dim: int = 0, end_dim: int = -1) -> Value:
    sizes = n.b.dims(x) or [1]
    first, end = n.b.axis(start_dim, len(sizes)), n.b.axis(end_dim, len(sizes)) + 1
    return _reshaped(n, x, [*sizes[:first], math.prod(sizes[first + 1 : end], start=sizes[first]), *sizes[end:]])


@view("unflatten")
def unflatten(n: Call, x: Value, /, dim: int, sizes: list[Size]) -> Value:
    old, axis = n.b.dims(x), n.b.axis(dim, x.rank)
    return _reshaped(n, x, [*old[:axis], *sizes, *old[axis + 1 :]])


@view("squeeze")
def squeeze(n: Call, x: Value, /, dim: Dims = None) -> Value:
    """The export has settled which axes go. One whose size is not static stays, and so must not be 1."""
    assert (declared := n.first.declared) is not None
    axes = () if dim == [] else n.axes(x, dim)
    for axis in axes:
        if declared.shape[axis] is None:
            message = f"axis {axis} has size 1, so squeeze would drop it, but the export assumes that it stays"
            x = n.b.check(x, n.b.dims(x)[axis] != 1, message)
    return n.b.squeeze(x, [axis for axis in axes if declared.sizes[axis] == 1])


@view("expand broadcast_to")
def expand(n: Call, x: Value, sizes: list[Size], /) -> Value:
    old = [1] * (len(sizes) - x.rank) + n.b.dims(x)
    return n.b.broadcast_to(x, [own if is_number(size, -1) else size for own, size in zip(old, sizes, strict=True)])


view("expand_as")(lambda n, x, other, /: expand(n, x, n.b.dims(other)))


# Other orders of the axes

view("permute")(lambda n, x, dims, /: n.b.transpose(x, dims))
view("t numpy_T matrix_H")(lambda n, x, /: x.T)
view("mT mH adjoint")(lambda n, x, /: x.mT if x.rank else x)
view("transpose swapaxes swapdims")(lambda n, x, i, j, /: n.numpy("swapaxes", x, i, j) if x.rank else x)
view("movedim moveaxis")(lambda n, x, old, new, /: n.numpy("moveaxis", x, old, new) if x.rank else x)


# Parts

view("select")(lambda n, x, dim, index, /: n.b.index(x, index, dim))


def bounds(start: Size, end: Size, step: Size) -> slice:
    whole = isinstance(end, int) and end >= 2**63 - 1
    return slice(None if is_number(start, 0) else start, None if whole else end, None if is_number(step, 1) else step)


@view("slice")
def slice_(n: Call, x: Value, /, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1) -> Value:
    part = bounds(start, end, step)
    return x if all(bound is None for bound in (part.start, part.stop, part.step)) else n.b.slice(x, {dim: part})


@view("narrow")
def narrow(n: Call, x: Value, dim: int, start: Size, length: Size, /) -> Value:
    size = n.b.dims(x)[dim]
    start = pick(n.b, start < 0, start + size, start)
    x = require(n.b, x, (start >= 0) & (length >= 0) & (start + length <= size), "the part is not within the axis")
    return n.b.slice(x, {dim: slice(start, start + length)})


def _cut(n: Call, x: Value, dim: int, seams: list[Size]) -> list[Value]:
    """The parts between `seams`."""
    return [n.b.slice(x, {dim: slice(start, end)}) for start, end in zip([0, *seams], [*seams, None], strict=True)]


@view("split unsafe_split split_with_sizes unsafe_split_with_sizes")
def split(n: Call, x: Value, sizes: Size | list[Size], /, dim: int = 0) -> list[Value]:
    if not isinstance(sizes, list):
        return _cut(n, x, dim, [sizes * i for i in range(1, len(n.node.results))])
    x = require(n.b, x, sum(sizes) == n.b.dims(x)[dim], "the sizes of the parts do not add up to that of the axis")
    return _cut(n, x, dim, [sum(sizes[:i]) for i in range(1, len(sizes))])


@view("chunk unsafe_chunk")
def chunk(n: Call, x: Value, chunks: int, /, dim: int = 0) -> list[Value]:
    return split(n, x, (n.b.dims(x)[dim] + chunks - 1) // chunks, dim)


@view("tensor_split")
def tensor_split(n: Call, x: Value, seams: Size | list[Size], /, dim: int = 0) -> list[Value]:
    if isinstance(seams, Value) and seams.rank:
        seams = list(seams)
    if not isinstance(seams, list):
        each, extra = divmod(n.b.dims(x)[dim], count := len(n.node.results))
        seams = [each * i + at_most(n.b, extra, i) for i in range(1, count)]
    return _cut(n, x, dim, seams)


view("hsplit")(lambda n, x, seams, /: tensor_split(n, x, seams, min(x.rank - 1, 1)))
view("vsplit")(lambda n, x, seams, /: tensor_split(n, x, seams, 0))
view("dsplit")(lambda n, x, seams, /: tensor_split(n, x, seams, 2))
view("unbind")(lambda n, x, /, dim=0: [n.b.index(x, i, dim) for i in range(len(n.node.results))])


@view("diagonal")
def diagonal(n: Call, x: Value, /, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return n.numpy("diagonal", x, offset, dim1, dim2)


view("linalg_diagonal")(lambda n, x, /, offset=0, dim1=-2, dim2=-1: diagonal(n, x, offset, dim1, dim2))


@view("unfold")
def unfold(n: Call, x: Value, dimension: int, size: int, step: int, /) -> Value:
    b = n.b
    if not x.rank:
        return x[None][:size]
    axis = b.axis(dimension, x.rank)
    starts = b.arange(at_least(b, (b.dims(x)[axis] - size) // step + 1, 0)) * step
    return n.numpy("moveaxis", b.gather(x, [starts[:, None] + b.arange(size)], axis), axis + 1, -1)


def strided_positions(n: Call, size: list[Size], stride: list[Size], offset: Size) -> Value:
    steps = [along(n.b, n.b.arange(count) * stride[i], i, len(size)) for i, count in enumerate(size)]
    return sum(steps, n.b.value(offset))


def in_memory(n: Call, x: Value, declared: Any) -> tuple[Value, Ints]:
    """The elements in the order that PyTorch stores them, and that order of the axes."""
    if not is_dense(declared, order := memory_order(declared)):
        raise LoadError("it reads the memory of a tensor that has gaps or overlaps there")
    return n.b.transpose(x, order).reshape(-1), order


@view("as_strided")
def as_strided(n: Call, x: Value, size: list[Size], stride: list[Size], /, storage_offset: Size = None) -> Value:
    """It is a view of the whole storage, and so of the root."""
    first, root = n.first.declared, n.first.root
    assert first is not None and root.declared is not None
    if n.base is None:  # afterwards, it is applied to the root
        n.base, x = root, root.value
    offset = n.draft.size(first.offset) if storage_offset is None else storage_offset
    positions = strided_positions(n, size, stride, offset - n.draft.size(root.declared.offset))
    positions = n.b.check(positions, positions >= 0, "it reads memory before the start of an input")
    return n.b.gather(in_memory(n, x, root.declared)[0], [positions])
