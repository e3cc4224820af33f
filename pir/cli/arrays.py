"""Arrays to and from .npy and .npz files. A sequence `NAME` is stored as `NAME.0`, `NAME.1`, ..."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pir.base.files import Writer, check_readable, reading
from pir.base.ports import Port
from pir.errors import InputError, Place


def _load(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    check_readable(path)
    with reading(path), path.open("rb") as opened, warnings.catch_warnings(action="ignore"):
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        if not file.read(6).startswith((b"PK", np.lib.format.MAGIC_PREFIX)):
            raise InputError("this is not a NumPy .npy or .npz file", Place(str(path)))
        try:
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else {key: np.asarray(loaded[key]) for key in loaded}
        except Exception as error:  # zipfile, zlib, tokenize and NumPy each have their own for a damaged file
            if "allow_pickle" in str(error):
                raise InputError("it holds pickled Python objects, which are never loaded", Place(str(path))) from None
            raise InputError(f"the file is truncated or corrupt ({error})", Place(str(path))) from None


def read_npy(path: Path) -> np.ndarray:
    if isinstance(array := _load(path), dict):
        raise InputError("this is an .npz archive, not one array: give it with --inputs", Place(str(path)))
    return array


def read_npz(path: Path, ports: Sequence[Port]) -> dict[str, Any]:
    if not isinstance(arrays := _load(path), dict):
        raise InputError("this is one array with no name: give it with --input NAME=FILE.npy", Place(str(path)))
    named: dict[str, Any] = dict(arrays)
    others = {port.name for port in ports}
    for port in ports:
        if port.is_array and port.name not in named:
            items: list[np.ndarray] = []
            while (key := f"{port.name}.{len(items)}") in named and key not in others:
                items.append(named.pop(key))
            if items:
                named[port.name] = items
    return named


def on_host(output: Any) -> Any:
    if isinstance(output, list):
        return [on_host(item) for item in output]
    return output if isinstance(output, np.ndarray) else output.get()


def item_parts(name: str, item: Any) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays and strings in an item, each named by its path: `item3.loss`."""
    if isinstance(item, dict | tuple | list):
        for key, part in item.items() if isinstance(item, dict) else enumerate(item):
            yield from item_parts(f"{name}.{key}", part)
    elif item is not None:
        yield name, np.array(item) if isinstance(item, str) else on_host(item)


def npz_writer(outputs: Sequence[Any], ports: Sequence[Port], items: Mapping[str, np.ndarray]) -> Writer:
    """Names the outputs out0, out1, ... An empty sequence is stored as an array of length 0."""
    arrays: dict[str, Any] = dict(items)
    for index, (output, port) in enumerate(zip(outputs, ports, strict=True)):
        if not port.is_array:
            arrays[f"out{index}"] = output
        elif output:
            arrays |= {f"out{index}.{i}": item for i, item in enumerate(output)}
        else:
            arrays[f"out{index}"] = np.empty(0, port.dtype)

    def write(path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, **arrays)

    return write
