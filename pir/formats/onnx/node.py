"""A rule's first argument."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pir.compose import quantised
from pir.compose.codes import Quantised
from pir.dialects.building.value import Value
from pir.dialects.types import MAX_RANK
from pir.errors import VerifyError
from pir.formats.onnx import proto
from pir.formats.onnx.derived import OpenLengthError
from pir.formats.onnx.importer import Importer, Invocation
from pir.formats.onnx.items import Item
from pir.formats.onnx.sub_byte import narrow_like

Subgraph = Callable[[proto.Graph, Sequence[Item]], list[Item]]
"""Converts a graph that can see the names around the node, and gives its outputs."""


class Node:
    """What a rule knows of the node that it converts, apart from its inputs and attributes."""

    def __init__(self, source: proto.Node, importer: Importer, invocation: Invocation, subgraph: Subgraph) -> None:
        self.source, self.importer, self.invocation, self.subgraph = source, importer, invocation, subgraph
        self.b, self.branches = importer.b, importer.branches
        self.op = source.op_type
        self.opset = invocation.opsets.get("", 0)
        self.outputs = len(source.outputs)

    def wants(self, output: int) -> bool:
        return output < self.outputs and bool(self.source.outputs[output])

    def sizes(self, x: Value | None, otherwise: Sequence[Any] | None = None) -> list[Any]:
        """The elements of an integer input, each an int or an int64 value; `otherwise` if it is left out."""
        if x is None:
            return list(otherwise or ())
        if x.dtype.kind not in "iu":
            raise VerifyError(f"expected integers, found a {x.type}")
        if x.size is None:
            raise OpenLengthError(f"the length of a {x.type} that holds sizes or axes must be known before the run")
        if x.size > max(2 * MAX_RANK, self.outputs):
            raise VerifyError(f"a {x.type} is too long to hold sizes or axes")
        return [self.b.size_value(item) if isinstance(item, Value) else item for item in self.b.elements(x)]

    def size(self, x: Value) -> Any:
        """The one element of an integer input, as an int or an int64 value."""
        (size,) = self.sizes(self.scalar(x))
        return size

    def stacked(self, items: Value, axis: int = 0, new_axis: bool = True) -> Value:
        """The elements of an array as one tensor. If there are none, its dynamic sizes are all 0."""
        x = self.branches.stacked(items, axis, new_axis)
        return self.importer.empties.note(x, (i for i, size in enumerate(x.shape) if not size)) if x.ranked else x

    def scalar(self, x: Value) -> Value:
        """An input of one element, at rank 0."""
        return x[0] if x.shape == (1,) else x.reshape(()) if x.rank else x

    def quantised(self, x: Value) -> Quantised | None:
        """What `x` was decoded from, if it was."""
        return self.importer.quantised.get(x.ssa)

    def decoded(self, source: Quantised) -> Value:
        x = source.decoded(self.b)
        self.importer.quantised[x.ssa] = source
        return x

    def moved(self, x: Value, move: Callable[[Value], Sequence[Value]]) -> list[Value]:
        """`move(x)`, which only moves or picks elements. If `x` was decoded with one scale, its codes are moved."""
        if (source := self.quantised(x)) is None or source.block or not source.is_uniform():
            return [narrow_like(y, x) for y in move(x)]
        parts = move(source.codes)
        if not all(codes.ranked for codes in parts):
            return list(move(x))
        return [self.decoded(Quantised(codes, source.scale, source.zero)) for codes in parts]

    def transposed(self, x: Value, perm: Sequence[int] | None = None) -> Value:
        if source := self.quantised(x):
            return self.decoded(source.transposed(self.b, perm))
        return narrow_like(self.b.transpose(x, perm), x)

    def gathered(self, x: Value, indices: Value, axis: int = 0) -> Value:
        if source := self.quantised(x):
            return self.decoded(source.gathered(self.b, indices, axis))
        return self.b.gather(x, [indices], axis)

    def matmul(self, x: Value, y: Value) -> Value:
        return quantised.matmul(self.b, x, y, self.quantised(x), self.quantised(y))
