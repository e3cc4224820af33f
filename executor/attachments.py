"""The metadata and the small files that a compiled file, or a library for C, carries beside its program."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from pir.base.files import check_readable, reading
from pir.base.mapping import MappedFile
from pir.base.units import format_bytes
from pir.errors import InputError, Place, suggestion

MOST_BYTES = 256 << 20
"""Of the metadata and the files together."""
MOST_FILES = 1024
MOST_NAME_BYTES = 255

Content = bytes | memoryview


class Attachments(Mapping[str, bytes]):
    """The files by name. Those of a compiled file stay in its mapping, `file`, until they are read."""

    def __init__(
        self, metadata: Content = b"{}", files: Mapping[str, Content] | None = None, file: MappedFile | None = None
    ) -> None:
        self._metadata, self._files, self._file = metadata, dict(files or {}), file

    def __getitem__(self, name: str) -> bytes:
        return self._read(self._files[name])

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __repr__(self) -> str:
        return f"<files: {', '.join(map(repr, self)) or 'none'}>"

    def _read(self, content: Content) -> bytes:
        with self._file or nullcontext():
            return bytes(content)

    def json(self) -> bytes:
        """The metadata, in ASCII."""
        return self._read(self._metadata)

    def sizes(self) -> dict[str, int]:
        return {name: len(content) for name, content in self._files.items()}

    def named(self, name: str) -> bytes:
        """For a name from the command line."""
        if name not in self:
            others = suggestion(name, self) or f"; it has {', '.join(map(repr, self)) or 'no files'}"
            raise InputError(f"the compiled file has no file {name!r}{others}")
        return self[name]

    def replaced(self, metadata: Any, files: Any) -> Attachments:
        """With a user's metadata and files in place of these. None keeps what is there."""
        if metadata is None and files is None:
            return self
        text = self._metadata if metadata is None else _as_json(metadata)
        if files is None:
            files = self._files
        if not isinstance(files, Mapping):
            raise InputError(f"files go by name, in a dict, not in a {type(files).__name__}")
        if len(files) > MOST_FILES:
            raise InputError(f"there are {len(files):,} files, but the limit is {MOST_FILES:,}")
        _check_total(len(text) + sum(_size_of(name, content) for name, content in files.items()))
        contents = {name: _content_of(content) for name, content in files.items()}
        _check_total(len(text) + sum(map(len, contents.values())))  # a file may have grown
        return Attachments(text, contents, self._file)


def _check_total(nbytes: int) -> None:
    if nbytes > MOST_BYTES:
        limit = format_bytes(MOST_BYTES)
        raise InputError(f"the metadata and the files have {nbytes:,} bytes, but the limit is {limit} in all")


def _size_of(name: Any, content: Any) -> int:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= MOST_NAME_BYTES):
        raise InputError(f"a file's name must be printable text of 1 to {MOST_NAME_BYTES} bytes, not {name!r:.80}")
    if isinstance(content, bytes | bytearray | memoryview):
        return memoryview(content).nbytes
    if not isinstance(content, os.PathLike):
        found = type(content).__name__
        raise InputError(f"the file {name!r} is a {found}; give its bytes, or a pathlib.Path to read them from")
    path = Path(content).expanduser()
    check_readable(path)
    if not path.is_file():
        raise InputError("only a plain file can be stored, and not a pipe or a device", Place(str(path)))
    return path.stat().st_size


def read_file(path: Path) -> bytes:
    """One that is within the limit."""
    path = path.expanduser()
    check_readable(path)
    with reading(path), path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    _check_total(len(content))
    return content


def _content_of(content: Any) -> Content:
    if isinstance(content, os.PathLike):
        return read_file(Path(content))
    view = memoryview(content)
    return view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()


def _as_json(metadata: Any) -> bytes:
    if not isinstance(metadata, Mapping):
        raise InputError(f"metadata must be a dict, not a {type(metadata).__name__}")
    try:
        return json.dumps(_plain(metadata), allow_nan=False).encode()
    except RecursionError:
        raise InputError("the metadata nests too deep, or contains itself") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"metadata must be what JSON can hold: {error}") from None


def _plain(x: Any) -> Any:
    """With Python's numbers and lists for NumPy's. JSON would turn any key into a string."""
    if isinstance(x, np.ndarray | np.generic):
        return x.tolist()
    if isinstance(x, Mapping):
        for key in x:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} is not a string")
        return {key: _plain(item) for key, item in x.items()}
    return [_plain(item) for item in x] if isinstance(x, list | tuple) else x
