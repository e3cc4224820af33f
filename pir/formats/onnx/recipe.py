"""What a program keeps of its model, so that it can be imported again for other calls: see `pir.base.variants`."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from pir.base.variants import Open
from pir.dialects.building.graph import INLINE_ELEMENTS
from pir.errors import LoadError
from pir.formats.onnx import proto, wire
from pir.formats.onnx.importer import Importer
from pir.formats.onnx.sub_byte import sub_byte_type
from pir.formats.onnx.tensors import declared_type, is_external, raw_message, read_tensor, reference_message, unwrapped

_SIZING = {
    **dict.fromkeys(("Reshape", "Expand", "Squeeze", "Unsqueeze", "CenterCropPad", "AffineGrid"), slice(1, 2)),
    **dict.fromkeys(("Conv", "ConvTranspose", "ConvInteger", "DeformConv", "CausalConvWithState"), slice(1, 2)),
    **dict.fromkeys(("Slice", "Col2Im"), slice(1, None)),
    **dict.fromkeys(("Pad", "QLinearConv"), slice(3, 4)),
    "ConstantOfShape": slice(1),
    "MaxUnpool": slice(2, 3),
    "Resize": slice(2, 4),
}
"""The inputs whose sizes the rules need at load time. So they do for the second input of a reduction."""
_KEEP_SIZES = (
    "Identity",
    "Cast",
    "Concat",
    "Slice",
    "Reshape",
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Neg",
    "Max",
    "Min",
    "Where",
)


def optional_inputs(graph: proto.Graph) -> list[proto.ValueInfo]:
    """The inputs that have a default, and a type that can be given."""
    stored, found = graph.stored(), []
    for info in graph.inputs:
        if info.name in stored:
            with suppress(LoadError):
                declared_type(info.kind)
                found.append(info)
    return found


def tied_dimensions(inputs: list[proto.ValueInfo]) -> tuple[tuple[tuple[str, int], ...], ...]:
    uses: dict[str, list[tuple[str, int]]] = {}
    for info in inputs:
        for axis, name in enumerate(declared_type(info.kind)[1]):
            uses.setdefault(name, []).append((info.name, axis))
    return tuple(tuple(dimensions) for name, dimensions in uses.items() if name and len(dimensions) > 1)


def open_inputs(model: proto.Model, inputs: list[proto.ValueInfo]) -> tuple[Open, ...]:
    """The inputs that have no rank, or that decide a rank or a window by a size that they leave open."""
    sizing, found = _sizing_names(model) if inputs else set(), []
    for info in inputs:
        tensor, sequence, optional = unwrapped(info.kind)
        assert tensor is not None
        exact = info.name in sizing and not (sequence or optional)
        if tensor.shape is None or (exact and any(dim.value < 0 for dim in tensor.shape.dims)):
            found.append(Open(info.name, sequence or optional, exact))
    return tuple(found)


def _sizing_names(model: proto.Model) -> set[str]:
    functions = {(proto.domain_of(f), f.name): f for f in model.functions}
    within: dict[proto.Function, set[str]] = {}

    def names_in(nodes: list[proto.Node]) -> set[str]:
        names: set[str] = set()
        for node in reversed(list(proto.walk(nodes))):
            if function := functions.get((proto.domain_of(node), node.op_type)):
                if function not in within:
                    within[function] = names_in(function.nodes)
                names.update(x for x, p in zip(node.inputs, function.inputs, strict=False) if p in within[function])
            elif node.op_type in _KEEP_SIZES and not names.isdisjoint(node.outputs):
                names.update(node.inputs)
            positions = slice(1, 2) if node.op_type.startswith("Reduce") else _SIZING.get(node.op_type, slice(0))
            names.update(node.inputs[positions])
        return names

    return names_in(model.graph.nodes) if model.graph else set()


def _graphs(model: proto.Model, nodes: list[proto.Node]) -> Iterator[proto.Graph]:
    return filter(None, [model.graph, *(graph for node in nodes for graph in proto.subgraphs(node))])


def _stored_tensors(model: proto.Model) -> Iterator[tuple[proto.Stored, str, bool]]:
    """Each stored tensor, its name, and whether it is an initializer."""
    nodes = list(proto.all_nodes(model))
    for graph in _graphs(model, nodes):
        yield from ((tensor, tensor.name, True) for tensor in graph.initializers)
        yield from ((tensor, tensor.name, True) for tensor in graph.sparse_initializers)
    attributes = [(a, node.outputs[0] if node.outputs else "") for node in nodes for a in node.attributes]
    for attribute, name in attributes + [(a, a.name) for function in model.functions for a in function.defaults]:
        if tensor := attribute.tensor or attribute.sparse:
            yield tensor, name, False


def read_the_rest(importer: Importer, model: proto.Model, strict: bool) -> None:
    """Reads the tensors that the main program has not needed, as a variant may take a branch that it folded away."""
    nodes = list(proto.all_nodes(model))
    used = {name for node in nodes for name in node.inputs}
    used |= {info.name for graph in _graphs(model, nodes) for info in graph.outputs}
    for tensor, name, is_initializer in _stored_tensors(model):
        if name in used or not is_initializer:
            with suppress(*() if strict else (LoadError,)):
                importer.stored(tensor, name, is_initializer)


def packed(importer: Importer, model: proto.Model, source: wire.Span) -> bytes:
    """The model with references in place of its weights, and with no need of another file."""
    changes: dict[tuple[int, int], bytes] = {}
    for tensor, _, _ in _stored_tensors(model):
        if (key := importer.keys.get(tensor)) is not None:
            message = reference_message(tensor, key)
        elif not is_external(tensor) and sum(span.size for span in tensor.spans) <= 64 * INLINE_ELEMENTS:
            continue
        elif (small := _small(importer, tensor)) is not None:
            message = raw_message(tensor, small)
        else:  # nothing reads it
            message = reference_message(tensor, "")
        for span in tensor.spans:
            changes[span.start, span.stop], message = message, b""
    return zlib.compress(importer.file.encode(errors="replace") + b"\0" + wire.replaced(source, changes), 1)


def _small(importer: Importer, tensor: proto.Stored) -> np.ndarray | None:
    with suppress(LoadError):
        if not sub_byte_type(tensor) and np.prod(wire.integers(tensor.dims), dtype=float) <= INLINE_ELEMENTS:
            return read_tensor(tensor, importer.path)
    return None


def unpacked(data: bytes) -> tuple[wire.Source, Path | None]:
    """The model that `packed` was given, and the file that it came from."""
    file, _, model = zlib.decompress(data).partition(b"\0")
    return wire.Source(model), Path(file.decode()) if file else None
