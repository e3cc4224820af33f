"""Tensor arrays, which is what Python's lists become where control flow changes them."""

from __future__ import annotations

from pir.compose.sizes import for_range, require
from pir.dialects.building.value import Value
from pir.dialects.types import I32, ArrayType
from pir.formats.paddle.rules import Items, Node, Size, rule


@rule("create_array")
def create_array(n: Node) -> Value:
    return n.b.array(n.declared.dtype)


@rule("array_length")
def array_length(n: Node, items: Items) -> Value:
    return n.b.vector([n.b.length(items)])


@rule("array_read", "slice_array_dense")
def array_read(n: Node, items: Items, starts: Size) -> Value:
    return items[starts]


@rule("array_write_")
def array_write(n: Node, items: Items, x: Value, position: Size) -> Value:
    b = n.b
    if isinstance(position, Value) and position.op and position.op.name == "pir.array_length":
        if position.source(0).ssa is items.ssa:
            return b.append(items, x)
    return b.update(items, position, x)


@rule("array_pop")
def array_pop(n: Node, items: Items, *, index: int = -1) -> tuple[Value, Value]:
    return n.b.pop(items, None if index == -1 else index)


@rule("slice_array")
def slice_array(n: Node, items: Items, starts: Size, ends: Size) -> Value:
    b = n.b
    positions = b.arange(b.length(items))[starts:ends]

    def step(i: Value, part: Value) -> list[Value]:
        return [b.append(part, items[positions[i]])]

    return for_range(b, b.dim(positions, 0), [b.array(items.dtype)], step)[0]


@rule("array_to_tensor")
def array_to_tensor(n: Node, items: Items, *, axis: int = 0, use_stack: bool = False) -> tuple[Value, Value | None]:
    """The second result has each element's size along `axis`."""
    b, count = n.b, n.b.length(items)
    assert isinstance(items.type, ArrayType)
    rank = len(items.type.element.shape) + use_stack if items.type.element.ranked else len(n.declared.shape)
    axis = b.axis(axis, rank)
    joined = b.refine((b.array_stack if use_stack else b.array_concat)(items, axis), [None] * rank)
    joined = require(b, joined, count > 0, "the tensor array is empty")
    if not n.wants(1):
        return joined, None

    def step(i: Value, sizes: Value) -> list[Value]:
        return [b.update(sizes, i, b.shape(items[i])[axis])]

    return joined, for_range(b, count, [b.zeros([count], I32)], step)[0]
