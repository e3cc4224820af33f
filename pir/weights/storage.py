"""Weights to and from safetensors files."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pir.base.dtypes import from_pairs, is_complex, named, part_dtype
from pir.base.files import Writer, check_readable, reading, write_files
from pir.errors import LoadError, Place, WriteError
from pir.weights.held import HeldWeights
from pir.weights.mapped import map_if_large
from pir.weights.paging import row_major_bytes
from pir.weights.safetensors_header import DTYPES, MARK, METADATA, PAIRS

_SPELLINGS = {name: spelling for spelling, name in DTYPES.items()}


def read_weights(path: Path, keys: Collection[str] | None = None) -> dict[str, np.ndarray]:
    """The tensors of a file, or those of them that are among `keys`.

    The library checks the file. It would copy from a mapping, and so hold each byte twice: we read straight into
    the arrays, or leave the tensors in a large file.
    """
    from safetensors import SafetensorError, safe_open

    check_readable(path)
    place = Place(str(path))
    with reading(path), path.open("rb") as file:
        try:
            with safe_open(path, "numpy") as checked:
                names = [name for name in checked.keys() if keys is None or name in keys]
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start, weights, mapped = file.tell(), {}, map_if_large(file, path)
            paired = json.loads((header.get(METADATA) or {}).get(PAIRS, "[]")) if _is_ours(header.get(METADATA)) else []
            for name in names:
                entry = header[name]
                if entry["dtype"] not in DTYPES:
                    raise LoadError(f"weight {name!r} has dtype {entry['dtype']}, which pir does not support", place)
                dtype, offset = named(DTYPES[entry["dtype"]]), start + entry["data_offsets"][0]
                if (
                    mapped
                    and name not in paired
                    and (view := mapped.large_tensor(offset, entry["shape"], dtype)) is not None
                ):
                    weights[name] = view
                    continue
                array = weights[name] = np.empty(entry["shape"], dtype)
                raw = array.reshape(-1).view(np.uint8)
                file.seek(offset)
                if file.readinto(raw.data) != array.nbytes:
                    raise ValueError("it ends early")
                if array.dtype == bool:
                    np.minimum(raw, 1, out=raw)  # generated code takes a bool to be 0 or 1
                if name in paired:
                    if array.shape[-1:] != (2,) or array.dtype not in (np.float32, np.float64):
                        raise ValueError(f"{name!r} is not pairs of floats")
                    weights[name] = from_pairs(array)
        except (SafetensorError, ValueError, TypeError) as error:
            raise LoadError(
                f"the weights file is truncated or corrupt, or is not safetensors ({error})", place
            ) from None
    return weights


def _is_ours(metadata: Mapping[str, str] | None) -> bool:
    return metadata is not None and MARK.items() <= metadata.items()


def is_foreign(path: Path) -> bool:
    """Whether `path` is a sound safetensors file that another tool wrote."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return not _is_ours(file.metadata())
    except (OSError, SafetensorError):
        return False


def _header(weights: HeldWeights) -> dict[str, Any]:
    """The widest dtypes come first, so that each tensor is aligned."""
    paired = [key for key, entry in weights.entries.items() if is_complex(entry.dtype)]
    header: dict[str, Any] = {METADATA: MARK | ({PAIRS: json.dumps(paired)} if paired else {})}
    end = 0
    for key, entry in sorted(weights.entries.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])):
        dtype, shape = (
            (part_dtype(entry.dtype), (*entry.shape, 2)) if is_complex(entry.dtype) else (entry.dtype, entry.shape)
        )
        header[key] = {"dtype": _SPELLINGS[dtype.name], "shape": shape, "data_offsets": [end, end + entry.nbytes]}
        end += entry.nbytes
    return header


def weights_writer(weights: Mapping[str, np.ndarray]) -> Writer:
    """It reads one weight at a time, where the library's writer would need them all at once."""
    for key in weights:
        if key == METADATA or key.encode(errors="replace").decode() != key:
            raise WriteError(f"a safetensors file cannot hold a weight named {key!r}")
    held = HeldWeights(weights)

    def write(path: Path) -> None:
        header = _header(held)
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for key in list(header)[1:]:
                file.writelines(row_major_bytes(held[key]))

    return write


def write_weights(path: Path, weights: Mapping[str, np.ndarray]) -> None:
    write_files({path: weights_writer(weights)})
