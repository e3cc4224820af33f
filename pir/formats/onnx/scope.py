"""Converts the nodes of one graph or function body, and keeps track of their names."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, cast

from pir.dialects.graph import set_hint
from pir.dialects.types import F16, F32, ArrayType
from pir.dialects.value import Value
from pir.errors import LoadError, PirError, Place, VerifyError, suggestion
from pir.formats.onnx import proto, standard
from pir.formats.onnx.importer import Importer, Invocation
from pir.formats.onnx.items import Item, Maybe, flatten
from pir.formats.onnx.limits import check_nesting, check_nodes
from pir.formats.onnx.node import Node
from pir.formats.onnx.ops_random import RANDOM_OPS
from pir.formats.onnx.precision import Half, before_rounding, is_half, like, marked
from pir.formats.onnx.rules import RULES, Float16, Parameter, Rule
from pir.formats.onnx.tensors import unwrapped

_DTYPE_ATTRIBUTES = frozenset(("dtype", "output_dtype", "output_datatype"))
"""With one of these, the dtype of a node's result is not that of an input."""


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
        return Scope(self.importer, self.invocation, self, self.depth + 1).run(graph, parameters, arguments)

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
        rule = None if proto.domain_of(node) else RULES.get(node.op_type)

        def build(items: Sequence[Any]) -> Sequence[Any]:
            items, halves = self._widened(items, rule.float16 if rule else "own")
            if rule:
                results = self._apply(
                    rule, Node(node, self.importer, self.invocation, self.subgraph), items, attributes
                )
            else:
                results = self.branches.for_each_rank(items, range(len(items)), expand)
            if not any(halves) or not _DTYPE_ATTRIBUTES.isdisjoint(attributes):
                return results
            first = next(i for i, x in enumerate(items) if isinstance(x, Value) and x.dtype.kind == "f")
            sources = rule.dtypes if rule and rule.dtypes else [first] * len(results)
            return [
                x if x is None else marked(x, i is not None and halves[i])
                for x, i in zip(results, sources, strict=False)
            ]

        def expand(*ranked: Any) -> Sequence[Any]:
            return self._call(
                standard.function_body(node, self.invocation.opsets, ranked, attributes), name, ranked, attributes, self
            )

        if node.op_type in RANDOM_OPS or proto.subgraphs(node):
            return build(inputs)
        return self.importer.derived.results(build, inputs)

    def _widened(self, items: Sequence[Any], how: Float16) -> tuple[Sequence[Any], list[bool]]:
        """The inputs as a rule takes them, and which of them stand for float16 as float32."""
        if how == "own" or not any(map(is_half, flatten(items))):
            return items, []
        values = [x if x is None else self.branches.content(x) for x in items]
        if how == "exact" and not any(isinstance(x, Half) for x in values):
            return values, []
        halves = [is_half(x) for x in values]
        for index in itertools.compress(range(len(values)), halves):
            x = cast(Value, values[index])
            if x.dtype == F16:
                x = before_rounding(x).astype(F32) if how == "widened" and x.ranked else self.branches.widened(x)
            values[index] = marked(x, False)
        return values, halves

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

    def _apply(
        self, rule: Rule, node: Node, inputs: Sequence[Item | None], attributes: dict[str, proto.Attribute]
    ) -> Sequence[Any]:
        parameters, settings = rule.parameters(len(inputs)), rule.settings(attributes)
        inputs = [*inputs, *[None] * (len(parameters) - len(inputs))]
        arguments = [self._argument(*pair, i) for i, pair in enumerate(zip(parameters, inputs, strict=True), 1)]

        def apply(*ranked: Any) -> Sequence[Any]:
            try:
                results = rule.convert(node, *ranked, **settings)
            except (ValueError, IndexError, TypeError, ArithmeticError) as error:
                # Rules index and unpack lists whose lengths come from the file.
                found = ", ".join(str(x.type) if isinstance(x, Value) else "none" for x in ranked)
                raise VerifyError(f"its attributes and inputs ({found}) do not fit together: {error}") from None
            return [results] if isinstance(results, Value | Maybe) else results

        tensors = [i for i, parameter in enumerate(parameters) if parameter.kind == "Value"]
        return self.branches.for_each_rank(arguments, tensors, apply, rule.one_rank)

    def _argument(self, parameter: Parameter, item: Item | None, number: int) -> Item | None:
        if item is None:
            if parameter.required:
                raise LoadError(f"input {number} is missing")
            return None
        if parameter.kind == "Item":
            return item
        value = self.branches.content(item)
        if isinstance(value.type, ArrayType) != (parameter.kind == "Items"):
            wanted = "a sequence" if parameter.kind == "Items" else "a tensor"
            raise LoadError(f"input {number} must be {wanted}, and is a {value.type}")
        return value
