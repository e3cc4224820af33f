"""A file that is mapped into memory. Its pages are the file's, so they change if someone writes to it in place."""

from __future__ import annotations

import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pir.errors import LoadError, Place


class _Pages(mmap.mmap):
    """Tells these mappings from others."""


def is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, _Pages)


def fingerprint(status: os.stat_result) -> tuple[int, int, int]:
    """Differs after a write, unless that came within the same tick of the file system's clock as the one before."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_settled(status: os.stat_result) -> bool:
    """Whether the tick of the last change is over, so that the next would show in the `fingerprint`."""
    return time.time_ns() - status.st_ctime_ns > (10**8 if status.st_ctime_ns % 10**9 else 3 * 10**9)


class MappedFile:
    """As a context, it checks before and after its block that the file is as it was."""

    HEAD = 64
    """So many bytes at the start are compared each time. They should hold a checksum of the rest."""

    def __init__(self, path: Path, file: BinaryIO, is_sound: Callable[[mmap.mmap], bool]) -> None:
        """`is_sound` says whether the contents match their checksum."""
        self.pages = _Pages(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._path, self._is_sound, self._descriptor = path, is_sound, os.dup(file.fileno())
        self._head, self._seen = self.pages[: self.HEAD], fingerprint(os.fstat(self._descriptor))

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "_descriptor"):
            close(self._descriptor)

    def __enter__(self) -> None:
        self.check()

    def __exit__(self, *_: object) -> None:
        self.check()

    def check(self) -> None:
        status = os.fstat(self._descriptor)
        # The size comes first, since reading past the file's end kills the process.
        intact = status.st_size == len(self.pages) and self.pages[: self.HEAD] == self._head
        if intact and fingerprint(status) != self._seen:  # renaming it, or changing its mode, does this too
            intact = self._is_sound(self.pages)
        if not intact:
            raise LoadError(
                "the file was overwritten while it was open, so its weights are gone: open it again. "
                "To replace a file under a running process, write a new one and rename it",
                Place(str(self._path)),
            )
        self._seen = fingerprint(status)
