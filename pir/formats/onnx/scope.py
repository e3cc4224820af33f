"""Converts the nodes of one graph or function body, and keeps track of their names."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from pir.dialects.building.graph import set_hint
from pir.dialects.building.value import Value
from pir.dialects.types import ArrayType
from pir.errors import LoadError, PirError, Place, suggestion
from pir.formats.onnx import proto, standard
from pir.formats.onnx.applying import apply
from pir.formats.onnx.importer import Importer, Invocation
from pir.formats.onnx.items import Item
from pir.formats.onnx.limits import check_nesting, check_nodes
from pir.formats.onnx.node import Node
from pir.formats.onnx.ops_random import RANDOM_OPS
from pir.formats.onnx.precision import like
from pir.formats.onnx.rules import RULES, full_name
from pir.formats.onnx.sub_byte import refuse_narrow
from pir.formats.onnx.tensors import unwrapped


class Scope:
    def __init__(self, importer: Importer, invocation: Invocation, parent: Scope | None = None, depth: int = 0) -> None:
        check_nesting(depth)
        self.importer, self.invocation, self.parent, self.depth = importer, invocation, parent, depth
        self.b, self.branches = importer.b, importer.branches
        self.names: dict[str, Item | proto.Stored | None] = {}
        self.declared: dict[str, proto.Kind | None] = {}

    def subgraph(self, graph: proto.Graph, arguments: Sequence[Item]) -> list[Item]:
        """Converts a graph that can see this scope's names, and gives its outputs."""
        parameters = graph.inputs if len(graph.inputs) == len(arguments) else graph.parameters()
        if len(parameters) != len(arguments):
            raise LoadError(f"its subgraph takes {len(parameters)} inputs, but is given {len(arguments)}")
        outputs = Scope(self.importer, self.invocation, self, self.depth + 1).run(graph, parameters, arguments)
        for item in outputs:
            refuse_narrow(item)
        return outputs

    def run(self, graph: proto.Graph, parameters: list[proto.ValueInfo], arguments: Sequence[Item]) -> list[Item]:
        self.declared = {info.name: info.kind for info in (*graph.inputs, *graph.value_info, *graph.outputs)}
        self.names |= graph.stored()
        for info, argument in zip(parameters, arguments, strict=True):
            self.define(info.name, argument)
        for node in graph.nodes:
            self.convert(node)
        return [self.output(info.name) for info in graph.outputs]

    def output(self, name: str) -> Item:
        if (item := self.find(name)) is None:
            raise LoadError(f"nothing gives the output {name!r}")
        return item

    def find(self, name: str) -> Item | None:
        """The value of a name; None for an input that is left out."""
        scope: Scope | None = self
        while scope and name not in scope.names:
            scope = scope.parent
        if scope is None and name:
            raise LoadError(f"{name!r} is used, but nothing before gives it{suggestion(name, self.names)}")
        item = scope.names[name] if scope and name else None
        return self.importer.stored(item, name, True) if isinstance(item, proto.Stored) else item

    def define(self, name: str, item: Item) -> None:
        if isinstance(item, Value):
            if not (item.ranked or isinstance(item.type, ArrayType) or self.branches.candidates(item)):
                tensor = unwrapped(self.declared.get(name))[0]
                if tensor and tensor.shape:  # only the rank is taken, and the run checks it
                    item = like(self.b.refine(item, [None] * len(tensor.shape.dims)), item)
            if item.ssa.name_hint is None and item.const is None:
                set_hint(item.ssa, name)
        self.names[name] = item

    def convert(self, node: proto.Node) -> None:
        name = f"{self.invocation.caller}/{node.label}"[-200:] if self.invocation.caller else node.label
        place = Place(self.importer.file, node=name)
        self.importer.converted += 1
        check_nodes(self.importer.converted)
        with self.b.located(place):
            try:
                results = self._results(node, name)
                for index, output in enumerate(node.outputs):
                    if output and (index >= len(results) or results[index] is None):
                        raise LoadError(f"it has no output number {index + 1}")
                    if output:
                        self.define(output, results[index])
            except PirError as error:
                if error.place and error.place != place:
                    raise
                raise type(error)(f"{node.op_type}: {error.message}", place) from None

    def _results(self, node: proto.Node, name: str) -> Sequence[Any]:
        inputs = [self.find(item) for item in node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        given = self.invocation.attributes
        attributes = {
            a.name: given[a.reference] if a.reference else a
            for a in node.attributes
            if not a.reference or a.reference in given
        }
        if function := self.importer.local_function(node):
            return self._call(function, name, inputs, attributes)
        if (rule := RULES.get(full_name(proto.domain_of(node), node.op_type))) is None:
            build = functools.partial(self._expand, node, name, attributes)
        else:
            context = Node(node, self.importer, self.invocation, self.subgraph)
            build = functools.partial(apply, rule, context, attributes)
        if node.op_type in RANDOM_OPS or proto.subgraphs(node):
            return build(inputs)
        return self.importer.derived.results(build, inputs)

    def _expand(
        self, node: proto.Node, name: str, attributes: dict[str, proto.Attribute], inputs: Sequence[Item | None]
    ) -> Sequence[Any]:
        def call(*ranked: Any) -> Sequence[Any]:
            body = standard.function_body(node, self.invocation.opsets, ranked, attributes)
            return self._call(body, name, ranked, attributes, self)

        return self.branches.for_each_rank(inputs, range(len(inputs)), call)

    def _call(
        self,
        function: proto.Function,
        name: str,
        inputs: Sequence[Item | None],
        attributes: dict[str, proto.Attribute],
        parent: Scope | None = None,
    ) -> list[Item | None]:
        if len(inputs) > len(function.inputs):
            raise LoadError(f"it has {len(inputs)} inputs, but takes at most {len(function.inputs)}")
        defaults = {attribute.name: attribute for attribute in function.defaults}
        invocation = Invocation(self.invocation.opsets | proto.versions(function.opsets), defaults | attributes, name)
        scope = Scope(self.importer, invocation, parent, self.depth + 1)
        scope.names |= dict.fromkeys(function.outputs + function.inputs) | dict(
            zip(function.inputs, inputs, strict=False)
        )
        for node in function.nodes:
            scope.convert(node)
        return [scope.find(output) for output in function.outputs]
