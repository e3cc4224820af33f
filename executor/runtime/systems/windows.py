"""Windows."""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from ctypes import c_size_t, c_uint32, c_void_p

import numpy as np

from pir.errors import LoadError

assert sys.platform == "win32"

SPELLINGS = {"hypotf": "_hypotf"}
"""The standard functions that the C library exports under other names."""

_COMMIT_AND_RESERVE, _RELEASE = 0x3000, 0x8000
_READ_WRITE, _EXECUTE_READ = 0x04, 0x20
_THIS_PROCESS = c_void_p(-1)

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.VirtualAlloc.restype = c_void_p


class Pages:
    """Zeroed memory that can be written, until its start is made executable. It is freed when this object goes."""

    def __init__(self, size: int) -> None:
        self.address = _kernel.VirtualAlloc(None, c_size_t(size), _COMMIT_AND_RESERVE, _READ_WRITE)
        if not self.address:
            raise MemoryError
        # A stream that is collected together with its code runs that code as it closes. The collector does not
        # track arrays, so this one goes only after that.
        self._token = np.empty(0)
        weakref.finalize(self._token, _kernel.VirtualFree, c_void_p(self.address), c_size_t(0), _RELEASE).atexit = False

    def make_executable(self, size: int) -> None:
        address, length = c_void_p(self.address), c_size_t(size)
        if not _kernel.VirtualProtect(address, length, _EXECUTE_READ, ctypes.byref(c_uint32())):
            raise LoadError(f"this system does not let generated code run: {ctypes.WinError(ctypes.get_last_error())}")
        _kernel.FlushInstructionCache(_THIS_PROCESS, address, length)


@functools.cache
def libraries() -> list[ctypes.CDLL]:
    """Where the C library's functions are, and the system's. The last has the routine that probes a large stack frame."""
    return [ctypes.CDLL("ucrtbase"), _kernel, ctypes.CDLL("ntdll")]


def trim() -> None:
    """The system's heap gives free pages back unasked."""
