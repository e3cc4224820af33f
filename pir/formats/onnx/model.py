"""From a file or its bytes to a module: the inputs, the outputs, and the check for missing ops."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from pir.base.collecting import collector_paused
from pir.base.files import check_contents, reading
from pir.base.variants import Open, Recipe, Variant
from pir.dialects.building.value import Value
from pir.dialects.program import Module, Port, port_of
from pir.dialects.shape import ReshapeToOp
from pir.dialects.types import ArrayType, TensorType, Type, accepts
from pir.errors import NOWHERE, LoadError, PirError, Place, UnsupportedError, VerifyError
from pir.formats.onnx import proto, standard, wire
from pir.formats.onnx import recipe as recipes
from pir.formats.onnx.derived import OpenLengthError
from pir.formats.onnx.importer import Importer, Invocation
from pir.formats.onnx.items import Item, Maybe
from pir.formats.onnx.limits import check_nesting, check_nodes
from pir.formats.onnx.order import sort_model
from pir.formats.onnx.rules import RULES, full_name
from pir.formats.onnx.scope import Scope
from pir.formats.onnx.sub_byte import Narrow
from pir.formats.onnx.tensors import SUB_BYTE, declared_type, unwrapped
from pir.weights.held import HeldWeights
from pir.weights.mapped import map_if_large
from pir.weights.paging import release


def load_onnx(path: str | os.PathLike[str]) -> Module:
    path = Path(path)
    with reading(path), path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:  # an empty file, or a pipe: neither can be mapped
            return _load(wire.Source(file.read()), path)
        if mapped := map_if_large(file, path):
            module = _load(wire.Source(mapped, file), path)
            release(np.frombuffer(mapped, np.uint8))
            mapped.check()
            return module
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _load(wire.Source(data, file), path)


def parse_onnx(data: bytes) -> Module:
    """Imports a serialised model that has no external data."""
    return _load(wire.Source(data), None)


def reimport(recipe: Recipe, key: Variant, weights: HeldWeights) -> Module:
    """The program for the calls that have `key`. It shares `weights`, which are those of the main program."""
    source, path = recipes.unpacked(recipe.model)
    with _importing(path):
        model, graph = _decoded(source)
        importer = Importer(model, path, weights)
        return _finish(importer, graph, _convert(importer, graph, model.opsets, key))


@contextmanager
def _importing(path: Path | None) -> Iterator[None]:
    place = Place(str(path or ""))
    try:
        with collector_paused():
            yield
    except PirError as error:
        raise error.at(place) from None
    except RecursionError:
        raise LoadError("subgraphs and function calls are nested too deep to import", place) from None
    except MemoryError:
        raise LoadError("there is not enough memory to load the model", place) from None


def _decoded(source: wire.Source) -> tuple[proto.Model, proto.Graph]:
    check_contents(source.data[:64], NOWHERE)
    model = wire.decode(proto.Model, source.whole)
    if model.graph is None or not model.opsets:
        raise wire.damaged("it has no graph" if model.graph is None else "it names no opset")
    sort_model(model)
    return model, model.graph


def _load(source: wire.Source, path: Path | None) -> Module:
    with _importing(path):
        model, graph = _decoded(source)
        importer = Importer(model, path)
        _refuse_missing_ops(importer, graph, proto.versions(model.opsets))
        required, optional = graph.parameters(), recipes.optional_inputs(graph)
        for info in required:
            _input_type(info)
        unknown, placeholder = recipes.open_inputs(model, required), ""
        if (outputs := _convert_if_known(importer, graph, model.opsets, unknown)) is None:
            names = ", ".join(repr(entry.name) for entry in unknown)
            placeholder = f"its program depends on the shape of {names}, which only a run tells; declare it"
            importer.b.weights.clear()
            importer = Importer(model, path)
            outputs = _placeholder(importer, model, graph, placeholder)
        if placeholder or optional:
            recipes.read_the_rest(importer, model, strict=bool(placeholder))
        module, tied = _finish(importer, graph, outputs), recipes.tied_dimensions(required + optional)
        if placeholder or optional or tied:
            names_with_defaults, data = (
                tuple(info.name for info in optional),
                recipes.packed(importer, model, source.whole),
            )
            unknown += recipes.open_inputs(model, optional)
            module.recipe = Recipe(data, names_with_defaults, unknown, tied, placeholder)
        importer.b.weights.clear()  # the importer lives on until it is collected, and must not keep them
        return module


def _convert_if_known(
    importer: Importer, graph: proto.Graph, opsets: list[proto.Opset], unknown: tuple[Open, ...]
) -> list[Value] | None:
    """The main program's outputs, or None if it needs to know more of the `unknown` inputs."""
    try:
        outputs = _convert(importer, graph, opsets, Variant())
    except PirError as error:
        of_shapes = isinstance(error, VerifyError | OpenLengthError) or any(entry.exact for entry in unknown)
        if unknown and (of_shapes or importer.branches.lacked_rank):
            return None
        raise
    return None if unknown and importer.branches.lacked_rank else outputs


def _convert(importer: Importer, graph: proto.Graph, opsets: list[proto.Opset], variant: Variant) -> list[Value]:
    with importer.b.located(Place(importer.file)):
        parameters = graph.parameters() + [info for info in graph.inputs if info.name in variant.given]
        inputs = [_add_input(importer, info, variant) for info in parameters]
        tied = {pair for pairs in recipes.tied_dimensions([] if variant.untied else parameters) for pair in pairs}
        for info, x in zip(parameters, inputs, strict=True):
            if isinstance(x, Value) and x.ranked:
                importer.empties.note(
                    x, (i for i, size in enumerate(x.shape) if not size and (info.name, i) not in tied)
                )
        outputs = Scope(importer, Invocation(proto.versions(opsets))).run(graph, parameters, inputs)
        values = [
            x.items if isinstance(x, Maybe) and unwrapped(info.kind)[2] else importer.branches.content(x)
            for info, x in zip(graph.outputs, outputs, strict=True)
        ]
        return [importer.branches.declared(x) for x in values]


def _finish(importer: Importer, graph: proto.Graph, outputs: list[Value]) -> Module:
    with importer.b.located(Place(importer.file)):
        return importer.b.finish([(info.name, x) for info, x in zip(graph.outputs, outputs, strict=True)])


def _input_type(info: proto.ValueInfo) -> tuple[Type, list[str]]:
    try:
        return declared_type(info.kind)
    except LoadError as error:
        raise LoadError(f"input {info.name!r}: {error.message}") from None


def _add_input(importer: Importer, info: proto.ValueInfo, variant: Variant) -> Item:
    (type_, dims), (tensor, sequence, optional) = _input_type(info), unwrapped(info.kind)
    types = []
    if (patterns := dict(variant.shapes).get(info.name)) is not None:
        types = [TensorType(type_.dtype, pattern) for pattern in patterns or [(None,)]]
        if tensor and tensor.shape and not accepts(type_, types[0]):
            types = []  # the run refuses it by the declaration
        elif len(types) == 1:
            type_ = ArrayType(types[0]) if isinstance(type_, ArrayType) else types[0]
    x = importer.branches.note(importer.b.add_input(info.name, type_, () if variant.untied else dims), types)
    if tensor and tensor.elem_type in SUB_BYTE:
        return Narrow(x, SUB_BYTE[tensor.elem_type])
    return Maybe(importer.b.length(x) > 0, x, sequence) if optional else x


def _placeholder(importer: Importer, model: proto.Model, graph: proto.Graph, reason: str) -> list[Value]:
    """Outputs of the model's dtypes, which fail the run."""
    b, outputs = importer.b, []
    with b.located(Place(importer.file)):
        for info in graph.parameters():
            _add_input(importer, info, Variant())
        no_shape = b.arange(b.check(b.constant(0), False, reason))
        for type_ in _output_types(importer, model, graph):
            x = b.emit(ReshapeToOp, b.constant(0, type_.dtype), no_shape)
            outputs.append(b.append(b.array(x.dtype), x) if isinstance(type_, ArrayType) else x)
    return outputs


def _output_types(importer: Importer, model: proto.Model, graph: proto.Graph) -> list[Type]:
    """As they are declared, or else as they come out for some rank of the inputs."""
    with suppress(LoadError):
        return [declared_type(info.kind)[0] for info in graph.outputs]
    problem = None
    for rank in range(6):
        shapes = tuple(
            (name, ((1 if exact else None,) * rank,))
            for name, _, exact in recipes.open_inputs(model, graph.parameters())
        )
        try:
            return [x.type for x in _convert(Importer(model, importer.path), graph, model.opsets, Variant((), shapes))]
        except PirError as error:
            problem = problem or error
    raise LoadError(f"its outputs need declared types, as its inputs have no declared shapes ({problem})")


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
    unruled = sorted((domain, op) for domain, op in used if full_name(domain, op) not in RULES)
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
