"""Sequences and optionals, both on tensor arrays."""

from __future__ import annotations

from pir.compose.sizes import for_range, require
from pir.dialects.array import ArrayInsertOp
from pir.dialects.building.value import Value
from pir.errors import LoadError
from pir.formats.onnx import proto
from pir.formats.onnx.items import AnyRank, Item, Items, Maybe
from pir.formats.onnx.node import Node
from pir.formats.onnx.rules import rule
from pir.formats.onnx.tensors import declared_type, dtype_of, unwrapped


@rule("SequenceEmpty")
def sequence_empty(n: Node, *, dtype: int = 1) -> Value:
    return n.b.array(dtype_of(dtype))


@rule("SequenceConstruct", float16="exact")
def sequence_construct(n: Node, first: AnyRank, *rest: AnyRank) -> Value:
    items = n.b.array(first.dtype)
    for x in (first, *rest):
        items = n.b.append(items, x)
    return n.branches.merge(items, [first, *rest])


@rule("SequenceInsert", float16="exact")
def sequence_insert(n: Node, items: Items, x: AnyRank, position: Value | None = None) -> Value:
    b = n.b
    longer = b.append(items, x) if position is None else b.emit(ArrayInsertOp, items, x, n.size(position))
    return n.branches.merge(longer, [items, x])


@rule("SequenceAt", float16="exact")
def sequence_at(n: Node, items: Items, position: Value) -> Value:
    return n.branches.merge(items[n.size(position)], [items])


@rule("SequenceErase", float16="exact")
def sequence_erase(n: Node, items: Items, position: Value | None = None) -> Value:
    return n.branches.merge(n.b.pop(items, None if position is None else n.size(position))[0], [items])


@rule("SequenceLength", float16="own")
def sequence_length(n: Node, items: Items) -> Value:
    return n.b.length(items)


@rule("ConcatFromSequence", float16="exact")
def concat_from_sequence(n: Node, items: Items, *, axis: int, new_axis: int = 0) -> Value:
    return n.stacked(items, axis, bool(new_axis))


@rule("SplitToSequence", float16="exact")
def split_to_sequence(n: Node, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    b, axis = n.b, n.b.axis(axis, x.rank)
    length = b.dims(x)[axis]
    if split is None:
        count = length

        def part(i: Value) -> Value:
            return b.unsqueeze(b.index(x, i, axis), axis) if keepdims else b.index(x, i, axis)
    elif split.rank == 0:
        size = n.size(split)
        size = require(b, size, size > 0, "the size of a part must be positive")
        count = (length + size - 1) // size

        def part(i: Value) -> Value:
            return b.slice(x, {axis: slice(i * size, (i + 1) * size)})
    else:
        fits = (split.sum().astype("int64") == length) & (split >= 0).all()
        count, ends = (
            b.check(b.dim(split, 0), fits, "the sizes of the parts do not add up to the axis"),
            split.cumsum(0),
        )

        def part(i: Value) -> Value:
            return b.slice(x, {axis: slice(ends[i] - split[i], ends[i])})

    return for_range(b, count, [b.array(x.dtype)], lambda i, items: [b.append(items, part(i))])[0]


@rule("Optional", float16="own")
def optional(n: Node, x: Item | None = None, *, type: proto.Kind | None = None) -> Maybe:
    if x is not None:
        return n.branches.optional(x)
    if type is None:
        raise LoadError("it needs an input or a type")
    return Maybe(n.b.constant(False), n.b.array(declared_type(type)[0].dtype), unwrapped(type)[1])


@rule("OptionalHasElement", float16="own")
def optional_has_element(n: Node, x: Item | None = None) -> Value:
    return x.present if isinstance(x, Maybe) else n.b.constant(x is not None)


@rule("OptionalGetElement", float16="own")
def optional_get_element(n: Node, x: Item) -> Value:
    return n.branches.content(x)
