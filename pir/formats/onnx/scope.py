"""Converts the nodes of one graph or function body, and keeps track of their names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from pir.dialects.base import Op
from pir.dialects.bits import EntropyOp
from pir.dialects.builder import Builder
from pir.dialects.graph import INLINE_ELEMENTS, set_hint
from pir.dialects.types import ArrayType, Type
from pir.dialects.value import Value
from pir.errors import LoadError, PirError, Place, VerifyError, suggestion
from pir.formats.onnx import proto, standard
from pir.formats.onnx.branches import Branches
from pir.formats.onnx.limits import check_nesting, check_nodes
from pir.formats.onnx.rules import RULES, Item, Maybe, Node, Parameter, Rule
from pir.formats.onnx.tensors import read_tensor, unwrapped

Stored = proto.Tensor | proto.SparseTensor


class Importer:
    """What all scopes of one model share."""

    def __init__(self, model: proto.Model, path: Path | None) -> None:
        self.b = Builder(simplify=True)
        self.path, self.file = path, str(path or "")
        self.functions = {(proto.domain_of(f), f.name, f.overload): f for f in model.functions}
        self.branches = Branches(self.b)
        self.converted = 0
        self.trips: list[Value] = []
        """The trip number of each loop around the node that is being converted, for its random numbers."""
        self._stored: dict[Stored, Value] = {}
        self._entropy: Value | None = None

    def entropy(self) -> Value:
        """The one random number of a run, from which all others follow."""
        if self._entropy is None:
            with self.b.inside(self.b.root, cast(Op | None, self.b.root.first_op)):
                self._entropy = self.b.emit(EntropyOp)
        return self._entropy

    def local_function(self, node: proto.Node) -> proto.Function | None:
        return self.functions.get((proto.domain_of(node), node.op_type, node.overload))

    def stored(self, tensor: Stored, name: str, is_initializer: bool) -> Value:
        """A stored tensor, which is read on its first use. Floats that someone may want to train keep their name."""
        if tensor not in self._stored:
            array = read_tensor(tensor, self.path)
            if array.size > INLINE_ELEMENTS or (is_initializer and array.dtype.kind == "f"):
                key, number = name, 1
                while key in self.b.weights:  # sibling subgraphs may use one name
                    key = f"{name}.{(number := number + 1)}"
                self._stored[tensor] = self.b.weight(key, array)
            else:
                self._stored[tensor] = self.b.constant(array)
        return self._stored[tensor]


@dataclass
class Frame:
    """What the model, or one call of a function, gives to all graphs within it."""

    opsets: dict[str, int]
    attributes: dict[str, proto.Attribute] = field(default_factory=dict)
    caller: str = ""
    loop_types: dict[Any, list[Type]] = field(default_factory=dict)
    """The types that each loop settled on, so that a nest of loops is not built an exponential number of times."""


class Scope:
    def __init__(self, importer: Importer, frame: Frame, parent: Scope | None = None, depth: int = 0) -> None:
        check_nesting(depth)
        self.importer, self.frame, self.parent, self.depth = importer, frame, parent, depth
        self.b, self.branches = importer.b, importer.branches
        self.names: dict[str, Item | Stored | None] = {}
        self.declared: dict[str, proto.Kind | None] = {}

    def subgraph(self, graph: proto.Graph, arguments: Sequence[Item]) -> list[Item]:
        """Converts a graph that can see this scope's names, and gives its outputs."""
        return Scope(self.importer, self.frame, self, self.depth + 1).run(graph, arguments)

    def run(self, graph: proto.Graph, arguments: Sequence[Item]) -> list[Item]:
        parameters = graph.inputs if len(graph.inputs) == len(arguments) else graph.parameters()
        if len(parameters) != len(arguments):
            raise LoadError(f"its subgraph takes {len(parameters)} inputs, but is given {len(arguments)}")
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
        return self.importer.stored(item, name, True) if isinstance(item, Stored) else item

    def define(self, name: str, item: Item) -> None:
        if isinstance(item, Value):
            if not (item.ranked or isinstance(item.type, ArrayType) or self.branches.candidates(item)):
                tensor = unwrapped(self.declared.get(name))[0]
                if tensor and tensor.shape:  # only the rank is taken, and the run checks it
                    item = self.b.refine(item, [None] * len(tensor.shape.dims))
            if item.ssa.name_hint is None and item.const is None:
                set_hint(item.ssa, name)
        self.names[name] = item

    def convert(self, node: proto.Node) -> None:
        name = node.name or next(filter(None, node.outputs), node.op_type)
        name = f"{self.frame.caller}/{name}"[-200:] if self.frame.caller else name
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
        given = self.frame.attributes
        attributes = {
            a.name: given[a.reference] if a.reference else a
            for a in node.attributes
            if not a.reference or a.reference in given
        }
        if function := self.importer.local_function(node):
            return self._call(function, name, inputs, attributes)
        if not proto.domain_of(node) and node.op_type in RULES:
            return self._apply(RULES[node.op_type], Node(self, node), inputs, attributes)

        def expand(*ranked: Any) -> Sequence[Any]:
            return self._call(
                standard.function_body(node, self.frame.opsets, ranked, attributes), name, ranked, attributes, self
            )

        return self.branches.for_each_rank(inputs, range(len(inputs)), expand)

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
        frame = Frame(self.frame.opsets | proto.versions(function.opsets), defaults | attributes, name)
        scope = Scope(self.importer, frame, parent, self.depth + 1)
        scope.names |= dict.fromkeys(function.outputs + function.inputs) | dict(
            zip(function.inputs, inputs, strict=False)
        )
        for node in function.nodes:
            scope.convert(node)
        return [scope.find(output) for output in function.outputs]

    def _apply(
        self, rule: Rule, node: Node, inputs: list[Item | None], attributes: dict[str, proto.Attribute]
    ) -> Sequence[Any]:
        parameters, settings = rule.parameters(len(inputs)), rule.settings(attributes)
        inputs = inputs + [None] * (len(parameters) - len(inputs))
        arguments = [self._argument(*pair, i) for i, pair in enumerate(zip(parameters, inputs, strict=True), 1)]

        def apply(*ranked: Any) -> Sequence[Any]:
            try:
                results = rule.convert(node, *ranked, **settings)
            except (ValueError, IndexError, TypeError, ArithmeticError) as error:
                # Rules index and unpack lists whose lengths come from the file.
                found = ", ".join(str(x.type) if isinstance(x, Value) else "none" for x in ranked)
                raise VerifyError(f"its attributes and inputs ({found}) do not fit together: {error}") from None
            return [results] if isinstance(results, Value | Maybe) else results

        return self.branches.for_each_rank(arguments, [i for i, p in enumerate(parameters) if p.kind == "Value"], apply)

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
