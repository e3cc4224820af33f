"""A file that is mapped into memory. Its pages are the file's, so they change if someone writes to it in place."""

from __future__ import annotations

import mmap
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pir.errors import LoadError, Place


class Pages(mmap.mmap):
    """Tells these mappings from others."""


def pages_of(array: object) -> Pages | None:
    """The mapping that an array views. NumPy's stride tricks put an object of their own among its bases."""
    while array is not None and not isinstance(array, Pages):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array


def is_mapped(array: object) -> bool:
    return pages_of(array) is not None


class Fingerprint(NamedTuple):
    """Differs after a write, unless that came within the same tick of the file system's clock as the one before."""

    size: int
    written: int
    changed: int
    """The time that setting the file's times does not set back, in nanoseconds."""

    @property
    def is_settled(self) -> bool:
        """Whether the tick of the last change is over, so that the next would show."""
        return time.time_ns() - self.changed > (10**8 if self.changed % 10**9 else 3 * 10**9)


def fingerprint(descriptor: int) -> Fingerprint:
    status = os.fstat(descriptor)
    changed = status.st_ctime_ns
    if sys.platform == "win32":  # there that is the time of creation
        changed = _changed_on_windows(descriptor) or status.st_mtime_ns
    return Fingerprint(status.st_size, status.st_mtime_ns, changed)


if sys.platform == "win32":
    import ctypes
    import msvcrt

    _TICKS_BEFORE_1970 = 116_444_736 * 10**9
    _file_information = ctypes.WinDLL("kernel32").GetFileInformationByHandleEx

    def _changed_on_windows(descriptor: int) -> int:
        """0 on a file system that does not keep it."""
        basic_info, times = 0, (ctypes.c_int64 * 5)()
        _file_information(ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), basic_info, times, ctypes.sizeof(times))
        return max(times[3] - _TICKS_BEFORE_1970, 0) * 100


class MappedFile:
    """As a context, it checks before and after its block that the file is as it was."""

    HEAD = 64
    """So many bytes at the start are compared each time. They should hold a checksum of the rest."""

    def __init__(self, path: Path, file: BinaryIO, is_sound: Callable[[mmap.mmap], bool]) -> None:
        """`is_sound` says whether the contents match their checksum."""
        self.pages = Pages(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._path, self._is_sound, self._descriptor = path, is_sound, os.dup(file.fileno())
        self._head, self._seen = self.pages[: self.HEAD], fingerprint(self._descriptor)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "_descriptor"):
            close(self._descriptor)

    def close(self) -> None:
        """For a file whose pages have not been handed out."""
        self.pages.close()
        os.close(vars(self).pop("_descriptor"))

    def __enter__(self) -> None:
        self.check()

    def __exit__(self, *_: object) -> None:
        self.check()

    def check(self) -> None:
        now = fingerprint(self._descriptor)
        # The size comes first, since reading past the file's end kills the process.
        intact = now.size == len(self.pages) and self.pages[: self.HEAD] == self._head
        if intact and now != self._seen:  # renaming it, or changing its mode, does this too
            intact = self._is_sound(self.pages)
        if not intact:
            raise LoadError(
                "the file was overwritten while it was open, so its weights are gone: open it again. "
                "To replace a file under a running process, write a new one and rename it",
                Place(str(self._path)),
            )
        self._seen = now
