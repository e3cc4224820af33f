"""From a file or its bytes to a module: the inputs, the outputs, and the check for missing ops."""

from __future__ import annotations

import mmap
import os
from pathlib import Path

from pir.dialects.program import Module, Port, port_of
from pir.errors import LoadError, PirError, Place, UnsupportedError
from pir.files import check_contents, reading
from pir.formats.onnx import proto, standard, wire
from pir.formats.onnx.limits import check_nesting, check_nodes
from pir.formats.onnx.rules import RULES, Item, Maybe
from pir.formats.onnx.scope import Frame, Importer, Scope
from pir.formats.onnx.tensors import declared_type, unwrapped


def load_onnx(path: str | os.PathLike[str]) -> Module:
    path = Path(path)
    with reading(path), path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:  # an empty file, or a pipe: neither can be mapped
            return _load(wire.Source(file.read()), path)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _load(wire.Source(data, file), path)


def parse_onnx(data: bytes) -> Module:
    """Imports a serialised model that has no external data."""
    return _load(wire.Source(data), None)


def _load(source: wire.Source, path: Path | None) -> Module:
    place = Place(str(path or ""))
    try:
        check_contents(source.data[:64], place)
        model = wire.decode(proto.Model, wire.Span(source, 0, len(source.data)))
        if model.graph is None or not model.opsets:
            raise wire.damaged("it has no graph" if model.graph is None else "it names no opset")
        importer = Importer(model, path)
        with importer.b.located(place):
            return _convert(importer, model.graph, proto.versions(model.opsets))
    except PirError as error:
        raise error.at(place) from None
    except RecursionError:
        raise LoadError("subgraphs and function calls are nested too deep to import", place) from None
    except MemoryError:
        raise LoadError("there is not enough memory to load the model", place) from None


def _convert(importer: Importer, graph: proto.Graph, opsets: dict[str, int]) -> Module:
    _refuse_missing_ops(importer, graph, opsets)
    inputs = [_add_input(importer, info) for info in graph.parameters()]
    outputs = Scope(importer, Frame(opsets)).run(graph, inputs)
    values = [
        x.items if isinstance(x, Maybe) and unwrapped(info.kind)[2] else importer.branches.content(x)
        for info, x in zip(graph.outputs, outputs, strict=True)
    ]
    return importer.b.finish([(info.name, x) for info, x in zip(graph.outputs, values, strict=True)])


def _add_input(importer: Importer, info: proto.ValueInfo) -> Item:
    try:
        x = importer.b.add_input(info.name, *declared_type(info.kind))
    except LoadError as error:
        raise LoadError(f"input {info.name!r}: {error.message}") from None
    _, sequence, optional = unwrapped(info.kind)
    return Maybe(importer.b.length(x) > 0, x, sequence) if optional else x


def _survey(importer: Importer, graph: proto.Graph) -> set[tuple[str, str]]:
    """The domain and name of each op in use. Calls that would never end, or not for ages, are refused here."""
    used: set[tuple[str, str]] = set()
    sizes: dict[proto.Function, int] = {}

    def size(nodes: list[proto.Node], callers: list[proto.Function]) -> int:
        check_nesting(len(callers))
        total = 0
        for node in proto.walk(nodes):
            if (function := importer.local_function(node)) is None:
                used.add((proto.domain_of(node), node.op_type))
            elif function in callers:
                raise LoadError(f"the function {function.domain}.{function.name} calls itself")
            elif function not in sizes:
                sizes[function] = size(function.nodes, [*callers, function])
            total += 1 + (sizes[function] if function else 0)
        return total

    check_nodes(size(graph.nodes, []))
    return used


def _refuse_missing_ops(importer: Importer, graph: proto.Graph, opsets: dict[str, int]) -> None:
    used = _survey(importer, graph)
    for function in importer.functions.values():
        opsets = proto.versions(function.opsets) | opsets
    unruled = sorted((domain, op) for domain, op in used if domain or op not in RULES)
    missing = [(domain, op) for domain, op in unruled if not standard.schema_with_body(domain, op, opsets)]
    if not missing:
        return
    names = [f"{domain}.{op}" if domain else op for domain, op in missing]
    message = f"the model has ops that are not supported: {', '.join(n if n.isprintable() else repr(n) for n in names)}"
    if any(domain in standard.DOMAINS for domain, _ in missing) and standard.package() is None:
        message += f"\nops that the standard defines by a function body need the onnx package: {standard.INSTALL}"
    raise UnsupportedError(message, inputs=_ports(graph.parameters()), outputs=_ports(graph.outputs))


def _ports(infos: list[proto.ValueInfo]) -> list[Port]:
    ports = []
    for info in infos:
        try:
            ports.append(port_of(info.name, *declared_type(info.kind)))
        except LoadError:
            continue  # a port cannot describe a string or a map
    return ports
