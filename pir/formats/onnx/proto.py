"""The parts of ONNX's messages that the importer reads. The numbers are the fields' numbers in `onnx.proto`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from pir.formats.onnx.wire import Span, many, one


@dataclass(eq=False, slots=True)
class Entry:
    key: str = one(1, str, "")
    value: str = one(2, str, "")


@dataclass(eq=False, slots=True)
class Tensor:
    dims: list[Span] = many(1, Span)
    data_type: int = one(2, int, 0)
    float_data: list[Span] = many(4, Span)
    int32_data: list[Span] = many(5, Span)
    int64_data: list[Span] = many(7, Span)
    name: str = one(8, str, "")
    raw_data: Span | None = one(9, Span)
    double_data: list[Span] = many(10, Span)
    uint64_data: list[Span] = many(11, Span)
    external_data: list[Entry] = many(13, lambda: Entry)
    data_location: int = one(14, int, 0)
    spans: list[Span] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class SparseTensor:
    values: Tensor | None = one(1, lambda: Tensor)
    indices: Tensor | None = one(2, lambda: Tensor)
    dims: list[Span] = many(3, Span)
    spans: list[Span] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.values.name if self.values else ""


Stored = Tensor | SparseTensor


@dataclass(eq=False, slots=True)
class Dimension:
    value: int = one(1, int, -1)
    name: str = one(2, str, "")


@dataclass(eq=False, slots=True)
class Shape:
    dims: list[Dimension] = many(1, lambda: Dimension)


@dataclass(eq=False, slots=True)
class TensorKind:
    elem_type: int = one(1, int, 0)
    shape: Shape | None = one(2, lambda: Shape)


@dataclass(eq=False, slots=True)
class Container:
    element: Kind | None = one(1, lambda: Kind)


@dataclass(eq=False, slots=True)
class Kind:
    """A `TypeProto`."""

    tensor: TensorKind | None = one(1, lambda: TensorKind)
    sequence: Container | None = one(4, lambda: Container)
    optional: Container | None = one(9, lambda: Container)


@dataclass(eq=False, slots=True)
class ValueInfo:
    name: str = one(1, str, "")
    kind: Kind | None = one(2, lambda: Kind)


@dataclass(eq=False, slots=True)
class Attribute:
    name: str = one(1, str, "")
    number: float = one(2, float, 0.0)
    integer: int = one(3, int, 0)
    text: str = one(4, str, "")
    tensor: Tensor | None = one(5, lambda: Tensor)
    graph: Graph | None = one(6, lambda: Graph)
    numbers: list[Span] = many(7, Span)
    integers: list[Span] = many(8, Span)
    texts: list[str] = many(9, str)
    kind: Kind | None = one(14, lambda: Kind)
    type: int = one(20, int, 0)
    reference: str = one(21, str, "")
    sparse: SparseTensor | None = one(22, lambda: SparseTensor)
    spans: list[Span] = field(default_factory=list)

    @property
    def shareable(self) -> bool:
        """Whether nodes may have this one object for equal attributes. Exporters repeat a few constants very often."""
        return not (self.graph or self.sparse or (self.tensor and self.tensor.data_location))


@dataclass(eq=False, slots=True)
class Node:
    inputs: list[str] = many(1, str)
    outputs: list[str] = many(2, str)
    name: str = one(3, str, "")
    op_type: str = one(4, str, "")
    attributes: list[Attribute] = many(5, lambda: Attribute)
    domain: str = one(7, str, "")
    overload: str = one(8, str, "")

    @property
    def label(self) -> str:
        return self.name or next(filter(None, self.outputs), self.op_type)


@dataclass(eq=False, slots=True)
class Graph:
    nodes: list[Node] = many(1, lambda: Node)
    initializers: list[Tensor] = many(5, lambda: Tensor)
    inputs: list[ValueInfo] = many(11, lambda: ValueInfo)
    outputs: list[ValueInfo] = many(12, lambda: ValueInfo)
    value_info: list[ValueInfo] = many(13, lambda: ValueInfo)
    sparse_initializers: list[SparseTensor] = many(15, lambda: SparseTensor)

    def stored(self) -> dict[str, Stored]:
        return {t.name: t for t in self.initializers} | {t.name: t for t in self.sparse_initializers}

    def parameters(self) -> list[ValueInfo]:
        """The inputs that have no initializer."""
        stored = self.stored()
        return [info for info in self.inputs if info.name not in stored]


@dataclass(eq=False, slots=True)
class Opset:
    domain: str = one(1, str, "")
    version: int = one(2, int, 0)


@dataclass(eq=False, slots=True)
class Function:
    name: str = one(1, str, "")
    inputs: list[str] = many(4, str)
    outputs: list[str] = many(5, str)
    nodes: list[Node] = many(7, lambda: Node)
    opsets: list[Opset] = many(9, lambda: Opset)
    domain: str = one(10, str, "")
    defaults: list[Attribute] = many(11, lambda: Attribute)
    overload: str = one(13, str, "")


@dataclass(eq=False, slots=True)
class Model:
    graph: Graph | None = one(7, lambda: Graph)
    opsets: list[Opset] = many(8, lambda: Opset)
    functions: list[Function] = many(25, lambda: Function)


def domain_of(item: Node | Opset | Function) -> str:
    return "" if item.domain == "ai.onnx" else item.domain


def versions(opsets: list[Opset]) -> dict[str, int]:
    return {domain_of(opset): opset.version for opset in opsets}


def subgraphs(node: Node) -> list[Graph]:
    return [attribute.graph for attribute in node.attributes if attribute.graph]


def walk(nodes: list[Node]) -> Iterator[Node]:
    """The nodes, and those of their subgraphs."""
    pending = nodes[::-1]
    while pending:
        yield (node := pending.pop())
        for graph in subgraphs(node):
            pending += graph.nodes[::-1]


def all_nodes(model: Model) -> Iterator[Node]:
    for owner in filter(None, (model.graph, *model.functions)):
        yield from walk(owner.nodes)
