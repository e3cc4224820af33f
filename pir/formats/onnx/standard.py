"""Ops that the standard defines by a function body. Only these need the `onnx` package, which holds the bodies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir.dialects.building.value import Value
from pir.dialects.types import ArrayType
from pir.errors import LoadError
from pir.formats.onnx import proto, wire
from pir.formats.onnx.precision import half_of
from pir.formats.onnx.tensors import code_of

INSTALL = 'pip install "onnx>=1.23"'
DOMAINS = ("", "ai.onnx.preview")


def package() -> Any:
    """The `onnx` package, or None if it is not installed."""
    try:
        import onnx
    except ImportError:
        return None
    return onnx


def schema_with_body(domain: str, op: str, opsets: dict[str, int]) -> Any:
    """The op's schema, if it has a function body; otherwise None."""
    if domain not in DOMAINS or (onnx := package()) is None:
        return None
    try:
        schema = onnx.defs.get_schema(op, min(max(opsets.get(domain, 1), 1), 2**30), domain)
    except onnx.defs.SchemaError:
        return None
    return schema if schema.has_function or schema.has_context_dependent_function else None


def _decode(cls: Any, data: bytes) -> Any:
    return wire.decode(cls, wire.Source(data).whole)


def _type_bytes(onnx: Any, x: Any) -> bytes:
    if not isinstance(x, Value):
        return b""
    tensor = x.type.element if isinstance(x.type, ArrayType) else x.type
    kind = onnx.helper.make_tensor_type_proto(code_of(half_of(x) or x.dtype), tensor.shape if tensor.ranked else None)
    return (onnx.helper.make_sequence_type_proto(kind) if isinstance(x.type, ArrayType) else kind).SerializeToString()


def function_body(
    node: proto.Node, opsets: dict[str, int], inputs: Sequence[Any], attributes: dict[str, proto.Attribute]
) -> proto.Function:
    """The body for this node, which may depend on its attributes and on the types of its inputs."""
    domain = proto.domain_of(node)
    if (schema := schema_with_body(domain, node.op_type, opsets)) is None:
        raise LoadError("the op is not supported")
    for name in attributes.keys() - schema.attributes.keys():
        raise LoadError(f"the attribute {name!r} is not supported")
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise LoadError(f"it has {len(inputs)} inputs, but takes from {schema.min_input} to {schema.max_input}")
    onnx, contextual = package(), schema.has_context_dependent_function
    versions = schema.context_dependent_function_opset_versions if contextual else schema.function_opset_versions
    version = max((v for v in versions if v <= opsets.get(domain, 1)), default=min(versions))
    try:
        names = [f"x{i}" if x is not None else "" for i, x in enumerate(inputs)]
        message = onnx.NodeProto(op_type=node.op_type, domain=domain, input=names, output=node.outputs)
        for name, attribute in attributes.items():
            message.attribute.add().ParseFromString(attribute.spans[0].read())
            message.attribute[-1].name = name
            if message.attribute[-1].type != int(schema.attributes[name].type):
                raise ValueError(f"the attribute {name!r} is of the wrong type")
        for name, declared in schema.attributes.items():
            if declared.required and name not in attributes:
                raise ValueError(f"the attribute {name!r} is missing")
        if contextual:
            types = [_type_bytes(onnx, x) for x in inputs]
            data = schema.get_context_dependent_function_with_opset_version(version, message.SerializeToString(), types)
        else:
            data = schema.get_function_with_opset_version(version)
    except Exception as error:  # the package's C++ raises errors of many classes
        raise LoadError(f"the standard has no definition for this node: {error}") from None
    if not data:
        raise LoadError("the standard has no definition for these attributes and input types")
    function: proto.Function = _decode(proto.Function, data)
    defaults = [attribute.default_value for attribute in schema.attributes.values()]
    function.defaults += [_decode(proto.Attribute, value.SerializeToString()) for value in defaults if value.name]
    return function
