"""Reads the header of a GGUF file: its metadata, and where each tensor lies."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from pir.base.dtypes import named
from pir.weights.encodings import ENCODINGS
from pir.weights.mapped import Contents, Entry, WeightsFile, check_extents, element_count, shown

MAGIC = b"GGUF"

# A large file can hold an absurd count, so there are limits besides its size. Real headers stay ten times below them.
MOST_HEADER_BYTES = 1 << 28
MOST_VALUES = 1 << 23
MOST_NESTING = 8
MOST_AXES = 4

PLAIN_TYPES = {0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64", 30: "bfloat16"}  # fmt: skip
BLOCK_TYPES = {
    2: "Q4_0", 3: "Q4_1", 4: "Q4_2", 5: "Q4_3", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1",
    10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K",
    16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS",
    29: "IQ1_M", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0",
    36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0",
}  # fmt: skip
"""The name of every id that the format has given out, for refusing those that no encoding has."""

_NUMBERS = {0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?", 10: "<Q", 11: "<q", 12: "<d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_LEAST_KEY_BYTES, _LEAST_TENSOR_BYTES, _LEAST_ARRAY_BYTES = 13, 24, 12


class _Reader:
    """A position in a header. Every length and count is checked before anything is made of it."""

    def __init__(self, file: WeightsFile) -> None:
        self.file = file
        self.position = 0
        self.end = min(len(file), MOST_HEADER_BYTES)
        self.values = 0
        self.subject = "the header"
        """What is being read, for messages."""

    def _overrun(self, end: int) -> Exception:
        if end > len(self.file):
            return self.file.damaged(
                f"{self.subject} runs past the end of the file, which has {len(self.file):,} bytes"
            )
        return self.file.damaged(f"{self.subject} makes the header longer than {MOST_HEADER_BYTES >> 20} MiB")

    def take(self, size: int) -> int:
        """Passes `size` bytes, and gives the position of the first."""
        start = self.position
        if start + size > self.end:
            raise self._overrun(start + size)
        self.position += size
        return start

    def number(self, form: str) -> Any:
        return struct.unpack_from(form, self.file, self.take(struct.calcsize(form)))[0]

    def count(self, things: str, least_bytes: int) -> int:
        count: int = self.number("<Q")
        self.values += count
        if count * least_bytes > len(self.file) - self.position:
            raise self.file.damaged(f"{self.subject} claims {count:,} {things}, in a file of {len(self.file):,} bytes")
        if self.values > MOST_VALUES:
            raise self.file.damaged(
                f"{self.subject} claims {count:,} {things}; a header may have {MOST_VALUES:,} in all"
            )
        return count

    def strings(self, count: int) -> list[str]:
        """A vocabulary goes through this loop, so it calls no method of ours."""
        file, position, limit, length_at, strings = self.file, self.position, self.end, _LENGTH.unpack_from, []
        for _ in range(count):
            start = position + 8
            position = start + length_at(file, position)[0] if start <= limit else start
            if position > limit:
                raise self._overrun(position)
            strings.append(file[start:position].decode("utf-8", "surrogateescape"))
        self.position = position
        return strings

    def values_of(self, type: int, count: int, depth: int = 0) -> list[Any]:
        if type == _STRING:
            return self.strings(count)
        if type == _ARRAY:
            return [self._array(depth + 1) for _ in range(count)]
        if type not in _NUMBERS:
            raise self.file.damaged(f"{self.subject} has a value of the unknown type {type}")
        dtype = np.dtype(_NUMBERS[type])
        numbers: list[Any] = np.frombuffer(self.file, dtype, count, self.take(count * dtype.itemsize)).tolist()
        return numbers

    def _array(self, depth: int) -> list[Any]:
        if depth > MOST_NESTING:
            raise self.file.damaged(f"{self.subject} has arrays nested more than {MOST_NESTING} deep")
        type = self.number("<I")
        least_bytes = _LEAST_ARRAY_BYTES if type == _ARRAY else struct.calcsize(_NUMBERS.get(type, _LENGTH.format))
        return self.values_of(type, self.count("elements", least_bytes), depth)


def read_gguf(file: WeightsFile) -> Contents:
    """The contents of one file that begins with `MAGIC`."""
    reader = _Reader(file)
    reader.take(len(MAGIC))
    _check_version(file, reader.number("<I"))
    tensor_count = reader.count("tensors", _LEAST_TENSOR_BYTES)
    metadata = _read_metadata(reader, reader.count("keys", _LEAST_KEY_BYTES))

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment & (alignment - 1):
        raise file.damaged(f"general.alignment is {shown(alignment)}, which is not a power of two")

    entries: dict[str, Entry] = {}
    for index in range(tensor_count):
        reader.subject = f"the name of tensor {index + 1} of {tensor_count:,}"
        entry = _read_entry(reader)
        if entry.name in entries:
            raise file.damaged(f"two tensors are named {shown(entry.name)}")
        if entry.start % alignment:
            raise file.damaged(f"{reader.subject} has the offset {entry.start:,}, not a multiple of {alignment}")
        entries[entry.name] = entry

    data = reader.position + -reader.position % alignment
    entries = {name: entry._replace(start=data + entry.start) for name, entry in entries.items()}
    check_extents(file, entries.values())
    return Contents(entries, metadata)


def _check_version(file: WeightsFile, version: int) -> None:
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise file.error(
            "this GGUF file is big-endian, and pir reads little-endian ones: gguf-convert-endian converts it"
        )
    if version not in (2, 3):
        raise file.error(f"this GGUF file is of version {version}, and pir reads versions 2 and 3")


def _read_metadata(reader: _Reader, count: int) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for index in range(count):
        reader.subject = f"the name of key {index + 1} of {count:,}"
        [key] = reader.strings(1)
        if key in metadata:
            raise reader.file.damaged(f"two keys are named {shown(key)}")
        reader.subject = f"key {shown(key)}"
        [metadata[key]] = reader.values_of(reader.number("<I"), 1)
    return metadata


def _read_entry(reader: _Reader) -> Entry:
    """Its `start` counts from the start of the tensors' data."""
    file = reader.file
    [name] = reader.strings(1)
    reader.subject = f"tensor {shown(name)}"
    rank = reader.number("<I")
    if rank > MOST_AXES:
        raise file.damaged(f"{reader.subject} has {rank:,} axes, and GGUF allows {MOST_AXES}")
    shape = tuple(reversed([reader.number("<Q") for _ in range(rank)]))
    count = element_count(file, name, shape)
    type_id, offset = reader.number("<I"), reader.number("<Q")

    if type_id in PLAIN_TYPES:
        return Entry(file, name, PLAIN_TYPES[type_id], shape, offset, count * named(PLAIN_TYPES[type_id]).itemsize)
    encoding = next((row for row in ENCODINGS.values() if row.gguf == type_id), None)
    if encoding is None:
        return Entry(file, name, BLOCK_TYPES.get(type_id, f"number {type_id}"), shape, offset, None)
    if not shape or shape[-1] % encoding.block:
        raise file.damaged(
            f"{reader.subject} has the shape {list(shape)}, and {encoding.name} needs rows of a multiple of {encoding.block}"
        )
    return Entry(file, name, encoding.name, shape, offset, count // encoding.block * encoding.size)
