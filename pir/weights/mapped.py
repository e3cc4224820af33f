"""Files that are mapped into memory, and the tensors that lie in them."""

from __future__ import annotations

import math
import mmap
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from pir.base.dtypes import named
from pir.base.files import check_readable, reading
from pir.base.mapping import Pages, pages_of
from pir.errors import LoadError, Place

MOST_ELEMENTS = 1 << 48
"""A shape may not come to more, even where a size of 0 leaves it empty."""
LAZY_BYTES = 64 << 20
"""A program's weights stay in a file of at least this size until they are needed."""
LEAST_LAZY_BYTES = 64 << 10
TICK = 0.01
"""The seconds for which the usual file systems may give one time to two writes."""


class WeightsFile(Pages):
    """A whole file, read-only. It stays mapped for as long as an array views it."""

    path: Path
    descriptor: int
    written: int
    """When it was last written before it was mapped, in nanoseconds."""

    @staticmethod
    def of(file: BinaryIO, path: Path) -> WeightsFile:
        written = os.fstat(file.fileno()).st_mtime_ns
        mapped = WeightsFile(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.path, mapped.written, mapped.descriptor = path, written, os.dup(file.fileno())
        return mapped

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "descriptor"):
            close(self.descriptor)

    def settle(self) -> None:
        """Waits out the tick of the clock in which the file was written, so that `check` will see the next write."""
        if -TICK < (age := (time.time_ns() - self.written) / 1e9) < TICK:
            time.sleep(TICK - age)

    def check(self) -> None:
        """Renaming, replacing or deleting the file leaves the mapping as it is, and only a write into it does not."""
        status = os.fstat(self.descriptor)
        if (status.st_size, status.st_mtime_ns) != (len(self), self.written):
            raise self.error(
                "the file was overwritten after it was loaded, so its weights are gone: load it again. "
                "To replace a file under a running process, write a new one and rename it"
            )

    def large_tensor(self, start: int, shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray | None:
        """A view of a program's weight. None for one that is better read at once: a small one, or bools, which need mending."""
        count = math.prod(shape)
        if count * dtype.itemsize < LEAST_LAZY_BYTES or dtype.kind == "b":
            return None
        if start + count * dtype.itemsize > len(self):
            raise self.damaged(f"a tensor goes on past its end, at byte {len(self):,}")
        return np.frombuffer(self, np.uint8, count * dtype.itemsize, start).view(dtype).reshape(shape)

    def error(self, message: str) -> LoadError:
        return LoadError(message, Place(str(self.path)))

    def damaged(self, cause: str) -> LoadError:
        return self.error(f"the weights file is truncated or corrupt: {cause}")


def map_file(path: Path) -> WeightsFile:
    check_readable(path)
    with reading(path):
        if not path.is_file():
            raise OSError("weights are mapped, and a pipe or a device cannot be")
        with path.open("rb") as file:
            return WeightsFile.of(file, path)


def map_if_large(file: BinaryIO, path: Path) -> WeightsFile | None:
    """For the file of a program's weights. None if they are to be read at once, so that the file is free to change.

    Windows would not let a mapped file be replaced or deleted.
    """
    if sys.platform == "win32" or os.fstat(file.fileno()).st_size < LAZY_BYTES:
        return None
    mapped = WeightsFile.of(file, path)
    mapped.settle()
    return mapped


def owner_of(array: np.ndarray) -> np.ndarray:
    """The array that `array` is a view of, or else itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def place_in_owner(array: np.ndarray) -> Hashable:
    """Equal for two views of one array only if they have the same elements."""
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def is_mapped(array: np.ndarray) -> bool:
    """Whether it views a file of weights, and so can never change."""
    return isinstance(pages_of(array), WeightsFile)


class Entry(NamedTuple):
    """Where a file has a tensor."""

    file: WeightsFile
    name: str
    type: str
    """A dtype's name in NumPy, or a block type's in lower case."""
    shape: tuple[int, ...]
    start: int
    nbytes: int | None
    """None for a type that pir does not support, which `type` then spells as the format does."""

    def raw(self) -> np.ndarray:
        """A view of its bytes."""
        if self.nbytes is None:
            raise self.file.error(f"weight {shown(self.name)} has dtype {self.type}, which pir does not support")
        return np.frombuffer(self.file, np.uint8, self.nbytes, self.start if self.nbytes else 0)

    def array(self) -> np.ndarray:
        """A read-only view of a tensor that is not in blocks."""
        raw = self.raw()
        if self.type == "bool" and raw.max(initial=0) > 1:  # generated code takes a bool to be 0 or 1
            raw = np.frombuffer(np.minimum(raw, 1).tobytes(), np.uint8)
        return raw.view(named(self.type)).reshape(self.shape)


class Contents(NamedTuple):
    """What the header of a file, or the headers of its parts, say."""

    entries: dict[str, Entry]
    metadata: dict[str, Any]


def shown(value: object) -> str:
    """A value from a file, cut to a length that suits a message."""
    text = repr(value[:100] if isinstance(value, str | list) else value)
    return text if len(text) <= 100 else f"{text[:97]}..."


def element_count(file: WeightsFile, name: str, shape: Sequence[int]) -> int:
    if math.prod(size or 1 for size in shape) > MOST_ELEMENTS:
        raise file.damaged(f"tensor {shown(name)} has the absurd shape {shown(list(shape))}")
    return math.prod(shape)


def check_extents(file: WeightsFile, entries: Iterable[Entry]) -> None:
    """Each tensor must lie within the file, and apart from the others."""
    end, previous = 0, ""
    for entry in sorted(entries, key=lambda entry: entry.start):
        if not entry.nbytes:
            continue
        if entry.start < end:
            raise file.damaged(f"tensors {shown(previous)} and {shown(entry.name)} overlap")
        end, previous = entry.start + entry.nbytes, entry.name
        if end > len(file):
            raise file.damaged(f"tensor {shown(entry.name)} ends at byte {end:,}, and the file has {len(file):,}")
