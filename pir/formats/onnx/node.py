"""A rule's first argument."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pir.dialects.types import MAX_RANK
from pir.dialects.value import Value
from pir.errors import VerifyError
from pir.formats.onnx import proto
from pir.formats.onnx.derived import OpenLengthError
from pir.formats.onnx.importer import Importer, Invocation
from pir.formats.onnx.items import Item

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
