"""Stacks of saved values. A tape is an ordinary tensor array, or two of them for a stack of arrays."""

from __future__ import annotations

from collections.abc import Sequence

from pir.dialects.array import ArrayCreateOp
from pir.dialects.building.value import Value
from pir.dialects.types import SIZE, ArrayType, Type
from pir.passes.autodiff.backward import Counting


def array_types(type_: Type) -> list[ArrayType]:
    """The arrays of a tape for values of `type_`. Arrays are saved as their elements and their lengths."""
    return [type_, ArrayType(SIZE)] if isinstance(type_, ArrayType) else [ArrayType(type_)]


def empty_tape(b: Counting, type_: Type) -> list[Value]:
    return [b.emit(ArrayCreateOp, type=item) for item in array_types(type_)]


def push(b: Counting, tape: Sequence[Value], x: Value) -> list[Value]:
    if not isinstance(x.type, ArrayType):
        return [b.append(tape[0], x)]
    length = b.length(x)
    if x.type.empty:
        return [tape[0], b.append(tape[1], length)]
    return [*b.repeat(length, tape[:1], lambda i, to: [b.append(to, x[-1 - i])]), b.append(tape[1], length)]


def pop(b: Counting, tape: Sequence[Value]) -> tuple[list[Value], Value]:
    """The tape without its last value, and that value."""
    rest, x = b.pop(tape[-1])
    if len(tape) == 1:
        return [rest], x

    def move(_: Value, source: Value, target: Value) -> list[Value]:
        source, item = b.pop(source)
        return [source, b.append(target, item)]

    type_ = tape[0].type
    items, array = tape[0], b.emit(ArrayCreateOp, type=type_)
    if isinstance(type_, ArrayType) and not type_.empty:
        items, array = b.repeat(x, [items, array], move)
    return [items, rest], array
