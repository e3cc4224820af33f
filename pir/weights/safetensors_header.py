"""Reads the header of a safetensors file: its metadata, and where each tensor lies."""

from __future__ import annotations

import json
from typing import Any, TypeGuard

from pir.base.dtypes import TABLE, complex_dtype, named
from pir.weights.mapped import Contents, Entry, WeightsFile, check_extents, element_count, shown

METADATA = "__metadata__"
MARK = {"producer": "pir"}
PAIRS = "complex"
"""The format has no complex128, so pir writes complex numbers as a last axis of 2. This item of the metadata lists them."""

MOST_HEADER_BYTES = 100_000_000
"""The format's own limit."""
MOST_AXES = 64

DTYPES = {row.safetensors: row.name for row in TABLE.values() if row.safetensors}


def is_safetensors(head: bytes) -> bool:
    """Whether a file begins with a length that a header may have, and then as JSON does."""
    return int.from_bytes(head[:8], "little") <= MOST_HEADER_BYTES and head[8:].lstrip()[:1] == b"{"


def parse_json(text: bytes) -> Any:
    """Raises ValueError, also for a name that an object has twice."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        items: dict[str, Any] = {}
        for name, value in pairs:
            if name in items:
                raise ValueError(f"it has {shown(name)} twice")
            items[name] = value
        return items

    try:
        return json.loads(text.decode(), object_pairs_hook=unique)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_safetensors(file: WeightsFile) -> Contents:
    data = 8 + int.from_bytes(file[:8], "little")
    if data > min(len(file), 8 + MOST_HEADER_BYTES):
        raise file.damaged(f"as safetensors, its header would take {data:,} bytes, of the {len(file):,} that it has")
    try:
        header = parse_json(file[8:data])
    except ValueError as error:
        raise file.damaged(f"its safetensors header cannot be read as JSON ({error})") from None
    if not isinstance(header, dict):
        raise file.damaged("its safetensors header is not a JSON object")
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise file.damaged(f"{METADATA} is not a JSON object")

    entries = {name: _entry(file, name, item, data) for name, item in header.items()}
    check_extents(file, entries.values())
    # The format allows no gaps. Bytes to spare mean a header of the wrong length, or a download that went on twice.
    expected = data + sum(end - start for start, end in (item["data_offsets"] for item in header.values()))
    if expected != len(file):
        raise file.damaged(f"its header and tensors take {expected:,} bytes, and it has {len(file):,}")
    if MARK.items() <= metadata.items() and PAIRS in metadata:
        entries |= _complex_entries(file, entries, metadata[PAIRS])
    return Contents(entries, metadata)


def _is_sizes(value: object) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(type(size) is int and 0 <= size < 1 << 64 for size in value)


def _entry(file: WeightsFile, name: str, item: object, data: int) -> Entry:
    fields = item if isinstance(item, dict) else {}
    type, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if not isinstance(type, str) or len(type) > 32 or not type.isidentifier():
        raise file.damaged(f"tensor {shown(name)} has the dtype {shown(type)}")
    if not _is_sizes(shape) or len(shape) > MOST_AXES:
        raise file.damaged(f"tensor {shown(name)} has the shape {shown(shape)}")
    if not _is_sizes(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise file.damaged(f"tensor {shown(name)} has the offsets {shown(offsets)}")
    count, (start, end) = element_count(file, name, shape), offsets
    if type not in DTYPES:
        return Entry(file, name, type, tuple(shape), data + start, None)
    nbytes = count * named(DTYPES[type]).itemsize
    if nbytes != end - start:
        raise file.damaged(
            f"tensor {shown(name)}, {type} of shape {shape}, takes {nbytes:,} bytes, not {end - start:,}"
        )
    return Entry(file, name, DTYPES[type], tuple(shape), data + start, nbytes)


def _complex_entries(file: WeightsFile, entries: dict[str, Entry], listed: Any) -> dict[str, Entry]:
    try:
        pairs = [entries[name] for name in parse_json(str(listed).encode()) if name in entries]
    except (ValueError, TypeError):
        raise file.damaged(f"its list of complex tensors is {shown(listed)}") from None
    for entry in pairs:
        if entry.shape[-1:] != (2,) or entry.type not in ("float32", "float64"):
            raise file.damaged(f"{shown(entry.name)} is not pairs of floats")
    return {
        entry.name: entry._replace(type=complex_dtype(named(entry.type)).name, shape=entry.shape[:-1])
        for entry in pairs
    }
