"""Arithmetic on sizes that may be ints or values, which stays in Python where it can; and small helpers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.shape import DimOp

Size = Any
"""An int, or a `tensor<i64>` value."""


def all_static(sizes: Iterable[Size]) -> bool:
    return not any(isinstance(size, Value) for size in sizes)


def is_number(size: Size, number: float) -> bool:
    """Whether `size` is known now to be `number`."""
    return not isinstance(size, Value) and size == number


def is_dim(size: Size, x: Value, axis: int) -> bool:
    """Whether `size` is the very value that measures `axis` of `x`."""
    return (
        isinstance(size, Value) and isinstance(size.op, DimOp) and (size.op.axis, size.op.operands[0]) == (axis, x.ssa)
    )


def pick(b: Builder, condition: Any, x: Any, y: Any) -> Any:
    return b.where(condition, x, y) if isinstance(condition, Value) else x if condition else y


def at_least(b: Builder, x: Any, low: Any) -> Any:
    return max(x, low) if all_static((x, low)) else b.maximum(x, low)


def at_most(b: Builder, x: Any, high: Any) -> Any:
    return min(x, high) if all_static((x, high)) else b.minimum(x, high)


def require(b: Builder, x: Any, condition: Any, message: str) -> Any:
    """`x`, if `condition` holds. It is checked now if it is a Python bool, and else in the run."""
    if isinstance(condition, Value):
        return b.check(b.value(x), condition, message)
    if not condition:
        raise b.error(message)
    return x


def along(b: Builder, vector: Value, axis: int, rank: int) -> Value:
    """A vector as a tensor of `rank` that lies along `axis`."""
    return b.unsqueeze(vector, [i for i in range(rank) if i != axis % rank])


def positions(b: Builder, count: Size, axis: int, rank: int) -> Value:
    """0, 1, ..., `count` - 1 along `axis` of a tensor of `rank`."""
    return along(b, b.arange(count), axis, rank)


def per_channel(b: Builder, vector: Value, rank: int) -> Value:
    """A vector with one element for each channel, shaped to broadcast against a tensor of `rank`."""
    if vector.rank != 1:
        raise b.error(f"expected a vector with one element for each channel, found a {vector.type}")
    return b.unsqueeze(vector, range(1, rank - 1))


def flip(b: Builder, x: Value, axis: int) -> Value:
    return b.slice(x, {axis: slice(None, None, -1)})


def move_axis(b: Builder, x: Value, source: int, target: int) -> Value:
    order = list(range(x.rank))
    order.insert(b.axis(target, x.rank), order.pop(b.axis(source, x.rank)))
    return b.transpose(x, order)


def for_range(b: Builder, count: Size, state: Sequence[Value], step: Callable[..., Sequence[Value]]) -> list[Value]:
    """The state after `state = step(i, *state)` for each i below `count`, as a While."""

    def body(i: Value, *values: Value) -> list[Value]:
        updated, following = step(i, *values), i + 1
        return [following < count, following, *updated]

    return b.loop(b.value(count > 0), [b.constant(0), *state], body)[1:]
