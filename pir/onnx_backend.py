"""ONNX's `Backend` interface, through which ONNX's own test runner can drive pir.

The module itself serves as the backend: `onnx.backend.test.BackendTest(pir.onnx_backend)`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pir import api
from pir.errors import InputError, LoadError, PirError
from pir.executor.executable import Executable
from pir.formats.onnx import parse_onnx
from pir.formats.onnx.standard import INSTALL
from pir.formats.onnx.tensors import SUB_BYTE

try:
    import onnx
    from onnx.backend import base
except ImportError:
    raise ImportError(f"pir.onnx_backend needs the onnx package: {INSTALL}") from None

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_BYTES = {kind.name: kind.dtype for kind in SUB_BYTE.values()}


def _optional_kind(info: onnx.ValueInfoProto) -> str | None:
    """What an optional holds, "tensor_type" or "sequence_type"; None for anything else."""
    return info.type.optional_type.elem_type.WhichOneof("value") if info.type.HasField("optional_type") else None


def _admit(value: Any, optional: str | None) -> Any:
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.name in _BYTES:
        value = value.astype(_BYTES[value.dtype.name])
    if optional and value is None:
        return []
    return [value] if optional == "tensor_type" else value


def _hand_over(value: Any, optional: str | None) -> Any:
    if not isinstance(value, list):
        return value if isinstance(value, np.ndarray) else value.get()
    items = [_hand_over(item, None) for item in value]
    return None if optional and not items else items[0] if optional == "tensor_type" else items


class _Prepared(base.BackendRep):
    def __init__(self, executable: Executable, graph: onnx.GraphProto) -> None:
        self._executable = executable
        self._inputs = {info.name: _optional_kind(info) for info in graph.input}
        self._outputs = [(info.name, _optional_kind(info)) for info in graph.output]
        self._codes = [info.type.tensor_type.elem_type for info in graph.output]

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs by name or in order, and gives the outputs as NumPy arrays, by name or in order."""
        if not isinstance(inputs, Mapping):
            names = [port.name for port in self._executable.inputs]
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(names):
                raise InputError(f"the model takes the inputs {names}, and {len(inputs)} are given")
            inputs = dict(zip(names, inputs, strict=True))
        given = {name: _admit(value, self._inputs.get(name)) for name, value in inputs.items()}
        results = self._executable.run(given, kwargs.get("timeout"))
        outputs = [_hand_over(value, kind) for value, (_, kind) in zip(results, self._outputs, strict=True)]
        for index, code in enumerate(self._codes):
            if code in SUB_BYTE:
                outputs[index] = outputs[index].astype(onnx.helper.tensor_dtype_to_np_dtype(code))
        return base.namedtupledict("Outputs", [name for name, _ in self._outputs])(*outputs)


def _device(name: str) -> str:
    return name.lower().removesuffix(":0")


def supports_device(device: str) -> bool:
    """Whether "CPU" or "CUDA" can be used on this machine."""
    try:
        run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [np.zeros(1, np.float32)], device, opt_level=0)
    except PirError:
        return False
    return True


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    try:
        parse_onnx(model.SerializeToString())
    except PirError:
        return False
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
    """Compiles a model. It takes the options of `pir.compile`, and ignores others, as ONNX's runner needs."""
    if not isinstance(model, onnx.ModelProto):
        raise LoadError(f"prepare takes an onnx.ModelProto, not a {type(model).__name__}; pir.load reads files")
    options = {
        key: kwargs[key] for key in ("threads", "opt_level", "memory_limit", "inplace", "check_leaks") if key in kwargs
    }
    return _Prepared(
        api.compile(parse_onnx(model.SerializeToString()).program(), _device(device), **options), model.graph
    )


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs, **kwargs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Sequence[Any] | None = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Runs one node. `opset_version` is by default the newest."""
    helper, names = onnx.helper, [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        if len(inputs) != len(names):
            raise InputError(f"the node takes the inputs {names}, and {len(inputs)} are given")
        inputs = dict(zip(names, inputs, strict=True))
    infos = []
    for name, value in inputs.items():
        listed = isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value)
        array = np.asarray(value[0] if listed and value else value)
        make = helper.make_tensor_sequence_value_info if listed else helper.make_tensor_value_info
        infos.append(
            make(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim if listed else array.shape)
        )
    graph = helper.make_graph([node], "node", infos, [helper.make_empty_tensor_value_info(x) for x in node.output if x])
    opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
    return run_model(helper.make_model(graph, opset_imports=[opset]), inputs, device, **kwargs)
