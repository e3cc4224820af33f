"""Refuses a call whose frame would overflow the thread's stack. It knows Linux on x86-64, and checks nothing elsewhere."""

from __future__ import annotations

import ctypes
import re
import sys
import threading

from pir.base.units import format_bytes
from pir.errors import RunError
from pir.executor.runtime.cpu.host import is_x86

SPARE_BYTES = 32 << 10
"""For the kernels under a function, and for Python above it."""
SMALL_FRAME = 2 << 10
"""A frame of this size is not worth the check."""
_SUBTRACT_FROM_RSP = re.compile(rb"\x48\x81\xec(....)", re.DOTALL)


def frame_bytes(function: int) -> int:
    """Read from the function's first instructions. A frame of a few words counts as 0."""
    if (
        sys.platform != "linux"
        or not is_x86()
        or not (match := _SUBTRACT_FROM_RSP.search(ctypes.string_at(function, 32)))
    ):
        return 0
    return int.from_bytes(match[1], "little")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack_bytes = 0


_thread = _Thread()


def check(frame: int) -> None:
    if not _thread.stack_bytes:
        libc, attributes, size = ctypes.CDLL(None), ctypes.create_string_buffer(256), ctypes.c_size_t(1 << 62)
        if not libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes):
            libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
            libc.pthread_attr_destroy(attributes)
        _thread.stack_bytes = size.value
    if frame + SPARE_BYTES > _thread.stack_bytes:
        needed, found = format_bytes(frame + SPARE_BYTES), format_bytes(_thread.stack_bytes)
        raise RunError(f"this code needs {needed} of stack, but the thread has {found}: raise threading.stack_size")
