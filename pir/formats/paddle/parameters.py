"""The .pdiparams file: one record for each weight, in the order of their names, with no names and no count."""

from __future__ import annotations

import math
import os
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pir.base.files import check_readable, reading
from pir.errors import LoadError, PirError, Place
from pir.formats.paddle.document import PARAMETER, Declared, Document, walk
from pir.weights.mapped import WeightsFile, map_if_large

_ELEMENTS = {
    **dict(enumerate(["bool", "int16", "int32", "int64", "float16", "float32", "float64"])),
    **dict(enumerate(["uint8", "int8", "bfloat16", "complex64", "complex128"], 20)),
}
_LONGEST_DESCRIPTION = 1024
_FOREIGN = "these weights belong to another model"


def stored_types(document: Document) -> dict[str, Declared]:
    """The weights that have a record. One that is not persistable has none."""
    ops = list(walk(document.body))
    # A file saved as not trainable has no flags. The one such weight that Paddle makes is an RNN's dropout state.
    states = {number for op in ops if op.name in ("rnn", "rnn_") for number in op.operands[4:]}
    types = {}
    for op in ops:
        if op.name == PARAMETER:
            name = op.attributes.get("parameter_name")
            declared = document.types.get(op.results[0]) if op.results else None
            if not isinstance(name, str) or declared is None:
                raise LoadError("a weight must have a name, and be a dense tensor", op.place)
            if op.attributes.get("persistable", op.results[0] not in states):
                types[name] = declared
    return types


def read_parameters(path: Path, types: dict[str, Declared]) -> dict[str, np.ndarray]:
    """Checks each record against the program, and reads it straight into its array or leaves it in a large file."""
    if not types and not (path.is_file() and path.stat().st_size):
        return {}
    if not path.exists():
        raise LoadError(f"the weights file is missing; the program needs {len(types)} weights", Place(str(path)))
    check_readable(path)
    arrays: dict[str, np.ndarray] = {}
    with reading(path), path.open("rb") as file:
        size, mapped = os.fstat(file.fileno()).st_size, map_if_large(file, path)
        try:
            for name in sorted(types):
                if file.tell() == size:
                    found = f"it has {len(arrays)} weights, but the program has {len(types)}"
                    raise LoadError(f"the file is truncated, or {_FOREIGN}: {found}")
                arrays[name] = _record(file, mapped, size, name, types[name])
            if file.tell() != size:
                raise LoadError(f"{_FOREIGN}: the file goes on after the program's {len(types)} weights")
        except PirError as error:
            raise error.at(Place(str(path))) from None
    return arrays


def _record(file: BinaryIO, mapped: WeightsFile | None, size: int, name: str, wanted: Declared) -> np.ndarray:
    truncated = LoadError(f"the file is truncated: it ends inside weight {name!r}")
    damaged = LoadError(f"the file is damaged, or is not a .pdiparams file: the record of {name!r} cannot be read")
    if len(head := file.read(20)) < 20:
        raise truncated
    *zeros, length = struct.unpack("<IQIi", head)  # the record's version, its levels of LoD, the tensor's version
    if any(zeros) or not 0 < length <= _LONGEST_DESCRIPTION:
        raise damaged
    if len(description := file.read(length)) < length:
        raise truncated
    tag, *fields = _varints(description) or [0]
    if tag != 0x08 or len(fields) % 2 == 0 or fields[0] not in _ELEMENTS or set(fields[1::2]) - {0x10}:
        raise damaged
    element, shape = _ELEMENTS[fields[0]], fields[2::2]
    fits = len(shape) == len(wanted.shape) and all(m in (None, n) for m, n in zip(wanted.shape, shape, strict=False))
    if element != wanted.element or not fits:
        needed = f"{wanted.element}{[-1 if n is None else n for n in wanted.shape]}"
        raise LoadError(f"{_FOREIGN}: the program's {name!r} is {needed}, but the file has {element}{shape}")
    if math.prod(shape) * wanted.dtype.itemsize > size - file.tell():
        raise truncated
    if math.prod(n or 1 for n in shape) >= 2**56:
        raise damaged
    if mapped and (view := mapped.large_tensor(file.tell(), shape, wanted.dtype)) is not None:
        file.seek(view.nbytes, os.SEEK_CUR)
        return view
    array = np.empty(shape, wanted.dtype.newbyteorder("<"))
    raw = array.reshape(-1).view(np.uint8)
    if file.readinto(raw.data) != array.nbytes:  # type: ignore[attr-defined]
        raise truncated
    if element == "bool":
        np.minimum(raw, 1, out=raw)  # generated code takes a bool to be 0 or 1
    return array


def _varints(data: bytes) -> list[int]:
    """A tensor's description is a protobuf message of tags and numbers, all of them varints."""
    numbers, number, shift = [], 0, 0
    for byte in data:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            numbers.append(number)
            number = shift = 0
    return [] if shift else numbers
