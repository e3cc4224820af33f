"""`pir.load_weights`: a model's tensors by name, as views of its mapped files."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pir.errors import InputError, LoadError, suggestion
from pir.weights.checkpoints import read_checkpoint
from pir.weights.encoded import EncodedArray
from pir.weights.encodings import ENCODINGS
from pir.weights.mapped import Entry, shown
from pir.weights.paging import check_file, release


class NoSuchWeightError(InputError, KeyError):
    """A name that the files lack."""


class LoadedWeights(Mapping[str, Any]):
    """The tensors of a model's files, by name, in the files' order. A name always gives the same object."""

    __slots__ = ("__weakref__", "_path", "_tensors", "metadata")

    def __init__(self, path: Path, tensors: dict[str, Any], metadata: dict[str, Any]) -> None:
        self._path, self._tensors, self.metadata = path, tensors, metadata

    def __getitem__(self, name: str) -> Any:
        if name not in self._tensors:
            raise NoSuchWeightError(f"{self._path} has no weight named {name!r}{suggestion(str(name), self)}")
        tensor = self._tensors[name]
        check_file(tensor.blocks if isinstance(tensor, EncodedArray) else tensor)
        return tensor

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._tensors else default

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    # A mapping's own comparison would read, and decode, every tensor.
    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedWeights, (self._path, self._tensors, self.metadata)

    def __deepcopy__(self, memo: Any) -> LoadedWeights:
        return self

    def __repr__(self) -> str:
        types = Counter(
            x.encoding.name if isinstance(x, EncodedArray) else x.dtype.name for x in self._tensors.values()
        )
        counts = ", ".join(f"{count} {name}" for name, count in types.most_common())
        return f"<weights of {self._path}: {counts or 'none'}; {sum(x.nbytes for x in self._tensors.values()) / 2**20:,.1f} MiB>"


def load_weights(path: str | os.PathLike[str], exact: bool = False, *, skip_unsupported: bool = False) -> LoadedWeights:
    """Maps a GGUF or safetensors model, and gives a read-only mapping from names to tensors, with `.metadata`.

    `path` is a file, any part of a split GGUF model, the index of sharded safetensors, or a folder with one model.
    Only the headers are read. A tensor of a plain type is a read-only NumPy array that views the file. One of a block
    type stays in its blocks, as an array-like of shape `[outputs, inputs]` for which `x @ q.T`, `q[ids]` and
    `np.asarray(q)` give float32. A compiled product with it may round `x` to bytes, unless `exact` is set.

    Raises `LoadError` for a damaged file, and for one with a type that pir lacks. With `skip_unsupported`, tensors of
    such types are left out instead.
    """
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise InputError(f"load_weights needs the path of a file or a folder, found {shown(path)}")
    path = Path(os.fsdecode(path))
    entries, metadata = read_checkpoint(path)
    unsupported = [entry for entry in entries.values() if entry.nbytes is None]
    if unsupported and not skip_unsupported:
        raise _refusal(unsupported)
    tensors = {name: _tensor(entry, exact) for name, entry in entries.items() if entry.nbytes is not None}
    for file in {entry.file for entry in entries.values()}:
        file.settle()
        release(np.frombuffer(file, np.uint8))  # the header has been read
    return LoadedWeights(path, tensors, metadata)


def _tensor(entry: Entry, exact: bool) -> Any:
    if entry.type not in ENCODINGS:
        return entry.array()
    encoding = ENCODINGS[entry.type]
    *lead, inputs = entry.shape
    return EncodedArray(entry.raw().reshape(*lead, inputs // encoding.block * encoding.size), encoding, exact)


def _refusal(entries: Sequence[Entry]) -> LoadError:
    first, types = entries[0], Counter(entry.type for entry in entries)
    message = f"tensor {shown(first.name)} has type {first.type}, which pir does not support"
    if len(entries) > 1:
        message += f" (in all: {', '.join(f'{count} of {type}' for type, count in types.most_common(8))})"
    return first.file.error(
        f"{message}. It reads floats of 16 bits or more, integers, and GGUF's {', '.join(ENCODINGS).upper()}; "
        "skip_unsupported=True loads the other tensors"
    )
