"""Runs a native function on a stack of its own, so that it can stop in the middle of a loop and go on later.

No thread is involved, and no Python frame ever lies on that stack. It knows glibc on x86-64: elsewhere a loop that sends
is left to the interpreter.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from typing import Any

from pir.errors import RunError
from pir.executor.runtime.cpu.host import is_x86
from pir.executor.runtime.layout import Request

KERNEL_BYTES = 1 << 20
"""The stack for the kernels under the function. Only the pages that they touch take memory."""

_Machine = ctypes.c_int64 * 256
"""Room for a `ucontext_t`, and the positions of three of its words."""
_LINK, _STACK, _STACK_SIZE = 1, 2, 4


@functools.cache
def _libc() -> Any:
    """Its functions are called with the GIL held."""
    libc = ctypes.PyDLL(None) if sys.platform == "linux" and is_x86() else None
    return libc if hasattr(libc, "gnu_get_libc_version") else None


def is_available() -> bool:
    return _libc() is not None


class Fiber:
    """A call of `function` with three pointers, which starts at the first `resume`."""

    def __init__(self, function: int, arguments: tuple[int, int, int], frame_bytes: int) -> None:
        if (libc := _libc()) is None:
            raise RunError("this code streams in a way that needs glibc: compile the program again on this machine")
        size, pointer = mmap.PAGESIZE + frame_bytes + KERNEL_BYTES, ctypes.c_void_p
        try:
            self._stack = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError:
            raise MemoryError from None
        bottom = ctypes.addressof(ctypes.c_char.from_buffer(self._stack))
        libc.mprotect(pointer(bottom), ctypes.c_size_t(mmap.PAGESIZE), 0)  # an overflow faults, and harms nothing
        self._own, self._caller, self._switch = _Machine(), _Machine(), libc.swapcontext
        libc.getcontext(own := self._own)
        own[_LINK], own[_STACK], own[_STACK_SIZE] = ctypes.addressof(self._caller), bottom, size
        libc.makecontext(own, pointer(function), len(arguments), *map(pointer, arguments))
        self.request = request = (ctypes.c_int64 * Request.WORDS)()
        request[Request.SWITCH] = ctypes.cast(self._switch, pointer).value or 0
        request[Request.OWN], request[Request.CALLER] = ctypes.addressof(own), own[_LINK]

    def resume(self, answer: int) -> list[int]:
        """Runs until the next request, and gives its kind and its two numbers."""
        request = self.request
        request[Request.KIND], request[Request.ANSWER] = Request.DONE, answer
        self._switch(self._caller, self._own)
        return request[: Request.ANSWER]
