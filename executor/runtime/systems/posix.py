"""Linux and macOS."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys

from pir.errors import LoadError

SPELLINGS: dict[str, str] = {}


class Pages:
    """Zeroed memory that can be written, until its start is made executable. It is unmapped when this object goes."""

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    def make_executable(self, size: int) -> None:
        libc, address, length = libraries()[0], ctypes.c_void_p(self.address), ctypes.c_size_t(size)
        if libc.mprotect(address, length, mmap.PROT_READ | mmap.PROT_EXEC):
            raise LoadError(f"this system does not let generated code run: {os.strerror(ctypes.get_errno())}")
        if sys.platform == "darwin":  # Linux does this as it maps the pages
            libc.sys_icache_invalidate(address, length)


@functools.cache
def libraries() -> list[ctypes.CDLL]:
    """Where the C library's functions are. The interpreter itself may lack the math library."""
    names = ["libSystem.B.dylib"] if sys.platform == "darwin" else ["libm.so.6"]
    return [ctypes.CDLL(None, use_errno=True), *(ctypes.CDLL(name) for name in names if not _has_math())]


def _has_math() -> bool:
    return hasattr(ctypes.CDLL(None), "fmodf")


def trim() -> None:
    """Asks the allocator to give its free pages back to the system. Only glibc needs to be asked."""
    if malloc_trim := getattr(libraries()[0], "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))
