"""Inputs, outputs, weights, vectors, and ops that hand a value on."""

from __future__ import annotations

from pir.dialects.building.value import Value
from pir.dialects.types import ArrayType, TensorType
from pir.errors import LoadError
from pir.formats.paddle.document import PARAMETER
from pir.formats.paddle.rules import Node, Unused, Vector, rule
from pir.formats.paddle.variables import Item


def _require_top_level(n: Node) -> None:
    if n.b.block is not n.b.root:
        raise LoadError("it cannot stand inside a region")


@rule("data", "feed")
def data(n: Node, *, name: str) -> Value:
    _require_top_level(n)
    tensor = TensorType(n.declared.dtype, n.declared.shape)
    return n.b.add_input(name, ArrayType(tensor) if n.declared.is_array else tensor)


@rule("fetch")
def fetch(n: Node, x: Item, *, name: str, col: int = 0) -> Item:
    _require_top_level(n)
    if isinstance(x, list):
        raise LoadError("a vector cannot be an output")
    n.draft.outputs.append((col, name, n.op.operands[0]))
    return x


@rule(PARAMETER)
def parameter(n: Node, *, parameter_name: str) -> Value | None:
    array = n.draft.weights.get(parameter_name)
    return None if array is None else n.b.weight(parameter_name, array)


@rule("builtin.combine")
def combine(n: Node, *parts: Value) -> Vector:
    return list(parts)


@rule("builtin.split")
def split(n: Node, parts: Vector) -> tuple[Value, ...]:
    if len(parts) != len(n.op.results):
        raise LoadError(f"it has {len(n.op.results)} results for a vector of {len(parts)}")
    return tuple(parts)


@rule("builtin.slice")
def element(n: Node, parts: Vector, *, index: int) -> Value:
    return parts[index]


@rule("assign", "share_data", "memcpy", "memcpy_d2h", "memcpy_h2d", "shadow_feed", "print")
def identity(n: Node, x: Item) -> Item:
    return x


@rule("assign_out_")
def assign_out(n: Node, x: Item, target: Unused) -> Item:
    return x


@rule("assert", "builtin.shadow_output")
def dropped(n: Node, x: Unused, details: Unused) -> None:
    """An op with no result is dropped, as everywhere in pir."""
