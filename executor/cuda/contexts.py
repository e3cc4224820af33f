"""Moves a thread between GPUs. Selecting a GPU makes a context there, which takes hundreds of MiB of its memory."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
from cupy.cuda import runtime


@functools.cache
def driver_library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def has_context(number: int) -> bool:
    """Whether this process uses that GPU already."""
    driver, device, flags, active = driver_library(), ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    status = driver.cuDeviceGet(ctypes.pointer(device), number)
    if status := status or driver.cuDevicePrimaryCtxGetState(device, ctypes.pointer(flags), ctypes.pointer(active)):
        raise cupy.cuda.driver.CUDADriverError(status)
    return bool(active.value)


@contextmanager
def selected(number: int) -> Iterator[None]:
    """A new thread says that it is on GPU 0. It is not put back there unless the process uses that GPU."""
    before = runtime.getDevice()
    try:
        runtime.setDevice(number)  # this also gives a new thread its context
        yield
    finally:
        if before != number and has_context(before):
            runtime.setDevice(before)


def wait_for_every_stream(own: int) -> None:
    """On each GPU that the process uses. `own` is known to be one."""
    for number in range(runtime.getDeviceCount()):
        if number == own or has_context(number):
            with selected(number):
                runtime.deviceSynchronize()
