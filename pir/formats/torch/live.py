"""Imports an `ExportedProgram` that is in memory, by way of the JSON that saving it would write."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import numpy as np

from pir.dialects.program import Module
from pir.errors import InputError, LoadError, Place
from pir.formats.torch.document import OLDEST, dtype_named, read_document
from pir.formats.torch.model import build, refuse_missing_ops
from pir.formats.torch.places import Extent, Stored
from pir.weights.origins import Live
from pir.weights.table import Weight

_PLACE = Place("<exported program>")


def import_exported(exported: Any) -> Module:
    torch: Any = sys.modules.get("torch")  # whoever holds an export has imported it
    if torch is None or not isinstance(exported, torch.export.ExportedProgram):
        raise InputError(f"from_torch takes what torch.export.export gives, not a {type(exported).__name__}")
    if not hasattr(exported, "_guards_code"):
        raise LoadError(f"this export is of a PyTorch older than {OLDEST}: export it with {OLDEST} or later", _PLACE)
    if any(hasattr(x, "__tensor_flatten__") for x in exported.state_dict.values()):  # such as torchao's weights
        exported = exported.run_decompositions({})  # this puts plain tensors in their place, and breaks up no op
    weakly = importlib.import_module("torch.multiprocessing.reductions").StorageWeakRef
    document = read_document(_as_json(exported), "the exported program", _PLACE)
    refuse_missing_ops(document, _PLACE)
    distinct: dict[Any, np.ndarray] = {}
    tensors = {}
    for name, x in {**exported.state_dict, **exported.constants}.items():
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_meta:
            raise LoadError(f"{name!r} is not a plain tensor with elements, but a {type(x).__name__}", _PLACE)
        extent = Extent(weakly(x.untyped_storage()), x.element_size(), x.storage_offset(), tuple(x.shape), x.stride())
        identity = (x.data_ptr(), x.dtype, x.shape, x.stride(), x.requires_grad) if x.numel() else name
        if identity not in distinct:
            copy = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.detach())  # the model may go on training
            dtype = dtype_named(str(x.dtype).removeprefix("torch."))
            shape = (*x.shape, 2) if x.is_complex() else x.shape
            distinct[identity] = copy.reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(shape)
        tensors[name] = Stored(distinct[identity], extent)
    extents = {name: stored.extent for name, stored in tensors.items()}
    module = build(document, tensors, _PLACE)
    for name in extents.keys() & module.weights.keys():
        module.identities[name] = Live(extents[name], Weight.of(module.weights[name]).digest)
    return module


def _as_json(exported: Any) -> bytes:
    serde: Any = importlib.import_module("torch._export.serde.serialize")
    writer = serde.GraphModuleSerializer(exported.graph_signature, exported.module_call_graph)
    plain = writer.serialize_input

    def argument(x: Any, arg_type: Any = None) -> Any:
        """PyTorch has no form for a list that mixes tensors and numbers, as the values of a loop with a counter do."""
        try:
            return plain(x, arg_type)
        except serde.SerializeError:
            if not isinstance(x, list | tuple):
                raise
            return serde.Argument.create(as_string_to_argument={str(i): plain(item) for i, item in enumerate(x)})

    writer.serialize_input = argument
    try:
        program = serde.ExportedProgram(
            graph_module=writer.serialize(exported.graph_module),
            opset_version={},
            range_constraints=serde.serialize_range_constraints(exported.range_constraints),
            schema_version=serde.SchemaVersion(*serde.SCHEMA_VERSION),
            guards_code=exported._guards_code,
        )
    except (serde.SerializeError, AssertionError, NotImplementedError) as error:
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[-1]
        raise LoadError(f"PyTorch cannot write this program out, so it cannot be imported ({cause})", _PLACE) from error
    return serde._to_json_bytes(program)
