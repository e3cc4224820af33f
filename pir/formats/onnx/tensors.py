"""ONNX's element types, declared types and stored tensors, external data included."""

from __future__ import annotations

import math
import os
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from pir.base.dtypes import kind_of
from pir.base.files import check_contents, reading
from pir.dialects.types import DTYPE_NAMES, DTYPES, MAX_RANK, ArrayType, DType, TensorType, Type
from pir.errors import NOWHERE, LoadError
from pir.formats.onnx import proto, wire
from pir.weights.mapped import WeightsFile, map_if_large

MappedFiles = dict[Path, WeightsFile | None]

_SUPPORTED = {
    1: "f32", 2: "ui8", 3: "i8", 4: "ui16", 5: "i16", 6: "i32", 7: "i64", 9: "i1",
    10: "f16", 11: "f64", 12: "ui32", 13: "ui64", 16: "bf16",
}  # fmt: skip
_REFUSED = {
    0: "undefined", 8: "string", 14: "complex64", 15: "complex128", 17: "float8e4m3fn", 18: "float8e4m3fnuz",
    19: "float8e5m2", 20: "float8e5m2fnuz", 23: "float4e2m1", 24: "float8e8m0", 27: "float6e2m3", 28: "float6e3m2",
}  # fmt: skip
_CODES = {name: code for code, name in _SUPPORTED.items()}


class SubByte(NamedTuple):
    """An integer type of a few bits. The IR has none: outside a weight, each element takes a byte."""

    name: str
    bits: int
    dtype: DType


SUB_BYTE = {
    21: SubByte("uint4", 4, DTYPES["ui8"]),
    22: SubByte("int4", 4, DTYPES["i8"]),
    25: SubByte("uint2", 2, DTYPES["ui8"]),
    26: SubByte("int2", 2, DTYPES["i8"]),
}
MAX_SPARSE_BYTES = 1 << 30
"""A sparse tensor is made dense, so a few bytes of a file could otherwise ask for any amount of memory."""
_PLACEHOLDERS = ("?", "*", "-1", "None")
"""Exporters give these names to dimensions that have nothing to do with each other."""
_HELD = "pir.weight"
"""The key of the external data entry that names a weight of the program, in the model that a recipe keeps."""


def dtype_of(code: int) -> DType:
    if code in SUB_BYTE:
        raise LoadError(f"the element type {SUB_BYTE[code].name} is supported only for quantised tensors")
    if code not in _SUPPORTED:
        raise LoadError(f"the element type {_REFUSED.get(code, f'number {code}')} is not supported")
    return DTYPES[_SUPPORTED[code]]


def code_of(dtype: DType) -> int:
    return _CODES[DTYPE_NAMES[dtype]]


def unwrapped(kind: proto.Kind | None) -> tuple[proto.TensorKind | None, bool, bool]:
    """The tensor type within `kind`, whether it is in a sequence, and whether that is optional."""
    optional = kind and kind.optional
    kind = optional.element if optional else kind
    sequence = kind and kind.sequence
    kind = sequence.element if sequence else kind
    return kind.tensor if kind else None, bool(sequence), bool(optional)


def declared_type(kind: proto.Kind | None) -> tuple[Type, list[str]]:
    """The type that stands for `kind`, and the names of its dimensions. An optional is an array."""
    tensor, sequence, optional = unwrapped(kind)
    if tensor is None:
        raise LoadError("its type is missing, or is not a tensor, a sequence of tensors or an optional one")
    dims = tensor.shape.dims if tensor.shape else []
    _check_rank(len(dims))
    sizes = [d.value if d.value >= 0 else None for d in dims]
    narrow = None if sequence or optional else SUB_BYTE.get(tensor.elem_type)
    type_ = TensorType(narrow.dtype if narrow else dtype_of(tensor.elem_type), sizes if tensor.shape else None)
    if sequence or optional:  # a name would tie the elements' sizes together, which ONNX's own models do not expect
        return ArrayType(type_), []
    return type_, ["" if d.value >= 0 or d.name in _PLACEHOLDERS else d.name for d in dims]


def _check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise LoadError(f"rank {rank} is past the limit of {MAX_RANK}")


def shape_of(dims: list[wire.Span]) -> list[int]:
    shape = wire.integers(dims)
    _check_rank(len(shape))
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**56:
        raise LoadError(f"the shape {shape} has a negative or huge size")
    return shape


def read_tensor(tensor: proto.Stored, model: Path | None, files: MappedFiles | None = None) -> np.ndarray:
    """The elements of a stored tensor, or for a `SubByte` type its bytes. External data lies beside the file `model`.

    It is left in its file if that is large, and `files` is given to keep the mapping for the other tensors.
    """
    try:
        return _read_dense(tensor, model, files) if isinstance(tensor, proto.Tensor) else _read_sparse(tensor, model)
    except LoadError as error:
        raise LoadError(f"tensor {tensor.name!r}: {error.message}" if tensor.name else error.message) from None


def is_external(tensor: proto.Stored | None) -> bool:
    if isinstance(tensor, proto.SparseTensor):
        return is_external(tensor.values) or is_external(tensor.indices)
    return tensor is not None and tensor.data_location == 1


def held_as(tensor: proto.Stored) -> str | None:
    """The name of the weight that a tensor from `reference_message` stands for."""
    dense = tensor.values if isinstance(tensor, proto.SparseTensor) else tensor
    return next((entry.value for entry in dense.external_data if entry.key == _HELD), None) if dense else None


def reference_message(tensor: proto.Stored, key: str) -> bytes:
    """What can take the place of `tensor` in its model, and names a weight."""
    entry = wire.encoded(1, _HELD.encode()) + wire.encoded(2, key.encode())
    message = wire.encoded(8, tensor.name.encode()) + wire.encoded(13, entry)
    if isinstance(tensor, proto.Tensor) and tensor.data_type in SUB_BYTE:  # the weight's bytes tell neither
        message += b"".join(wire.encoded(1, size) for size in shape_of(tensor.dims)) + wire.encoded(2, tensor.data_type)
    return message if isinstance(tensor, proto.Tensor) else wire.encoded(1, message)


def raw_message(tensor: proto.Stored, array: np.ndarray) -> bytes:
    """What can take the place of `tensor` in its model, and holds `array` itself."""

    def dims(number: int, shape: tuple[int, ...]) -> bytes:
        return b"".join(wire.encoded(number, size) for size in shape)

    def dense(x: np.ndarray) -> bytes:
        data = wire.encoded(9, x.astype(x.dtype.newbyteorder("<")).tobytes())
        return dims(1, x.shape) + wire.encoded(2, code_of(x.dtype)) + wire.encoded(8, tensor.name.encode()) + data

    if isinstance(tensor, proto.Tensor):
        return dense(array)
    return wire.encoded(1, dense(array.ravel())) + wire.encoded(2, dense(np.arange(array.size))) + dims(3, array.shape)


def _read_dense(tensor: proto.Tensor, model: Path | None, files: MappedFiles | None = None) -> np.ndarray:
    shape, narrow = shape_of(tensor.dims), SUB_BYTE.get(tensor.data_type)
    dtype = DTYPES["ui8"] if narrow else dtype_of(tensor.data_type)
    shape = [-(-math.prod(shape) * narrow.bits // 8)] if narrow else shape
    count, stored = math.prod(shape), np.dtype(np.uint8 if dtype.kind == "b" else dtype).newbyteorder("<")
    if is_external(tensor):
        array = _read_external({entry.key: entry.value for entry in tensor.external_data}, model, stored, count, files)
    elif tensor.raw_data is not None:
        array = wire.fixed([tensor.raw_data], stored)
    elif kind_of(dtype) == "f" and dtype.itemsize > 2:
        array = wire.fixed(tensor.float_data if dtype.itemsize == 4 else tensor.double_data, stored)
    else:
        spans = tensor.int32_data + tensor.int64_data + tensor.uint64_data
        array = (
            wire.integer_array(spans, np.uint16).view(dtype)
            if kind_of(dtype) == "f"
            else wire.integer_array(spans, dtype)
        )
    if array.size != count:
        raise LoadError(f"its shape {shape} needs {count:,} elements, but {array.size:,} are stored")
    array = array.astype(dtype, copy=False).reshape(shape)
    array.flags.writeable = False
    return array


def _read_sparse(tensor: proto.SparseTensor, model: Path | None) -> np.ndarray:
    if tensor.values is None or tensor.indices is None:
        raise LoadError("a sparse tensor needs values and indices")
    dtype_of(tensor.values.data_type)
    values, indices, shape = (
        _read_dense(tensor.values, model),
        _read_dense(tensor.indices, model),
        shape_of(tensor.dims),
    )
    if math.prod(shape) * values.itemsize > MAX_SPARSE_BYTES:
        raise LoadError(f"a sparse tensor of shape {shape} is past the limit of {MAX_SPARSE_BYTES >> 30} GiB")
    dense = np.zeros(shape, values.dtype)
    try:
        dense.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
    except (IndexError, ValueError, TypeError):
        raise LoadError(f"its indices do not fit its values and its shape {shape}") from None
    return dense


def _external_path(location: str, model: Path | None) -> Path:
    """The file that `location` names, which must be in the model's folder.

    A link may lead out only if it is where a link to the model leads too, as in Hugging Face's cache.
    """
    if model is None:
        raise LoadError("its data is in an external file, and the model did not come from a file")
    written = PureWindowsPath(location)  # it knows both kinds of separator and of root
    if not location or "\0" in location:
        raise LoadError(f"its external data path {location!r} is not a file name")
    path = Path(os.path.realpath(model.parent / location))
    homes = (Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent)
    if written.anchor or ".." in written.parts or not any(map(path.is_relative_to, homes)):
        raise LoadError(f"its external data path {location!r} leaves the model's folder")
    return path


def _read_external(
    entries: dict[str, str], model: Path | None, dtype: DType, count: int, files: MappedFiles | None
) -> np.ndarray:
    location, size = entries.get("location", ""), count * dtype.itemsize
    path = _external_path(location, model)
    try:
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
    except ValueError:
        raise LoadError("the offset or length of its external data is not a number") from None
    if length != size or offset < 0:
        raise LoadError(f"it needs {size:,} bytes, but its external data is {length:,} bytes at offset {offset:,}")
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise LoadError("this is not a regular file")
        with reading(path), path.open("rb") as file:
            if size:
                check_contents(file.read(64), NOWHERE)
            if (found := os.fstat(file.fileno()).st_size) < offset + size:
                raise LoadError(f"the file is truncated: it has {found:,} bytes, and {offset + size:,} are needed")
            if files is not None and path not in files:
                files[path] = map_if_large(file, path)
            mapped = files[path] if files else None
            return wire.fixed([wire.Span(wire.Source(mapped or b"", file), offset, offset + size)], dtype)
    except LoadError as error:
        raise LoadError(f"external data {location!r}: {error.message}") from None
