"""The port to Linux and macOS: `system.py` says what each function does."""

from __future__ import annotations

from ctypes import Structure, c_int64

from pir.dialects.types import I32, I64
from pir.executor.abi import WORD
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import Import
from pir.executor.compile.cpu.target import target

_SIGSET_BYTES, _ATTRIBUTES_BYTES, _PAGE_BYTES = 128, 128, 64 << 10
"""No system has more."""
_MADV_HUGEPAGE = 14
_SIG_SETMASK = {"linux": 2, "macos": 3}
_STEADY_CLOCK = {"linux": 1, "macos": 8}
"""CLOCK_MONOTONIC and CLOCK_UPTIME_RAW."""


class _Bell(Structure):
    _fields_ = [("mutex", c_int64 * 8), ("condition", c_int64 * 8), ("has_rung", c_int64)]


def _call(f: Function, name: str, *pointers: Int) -> Val:
    """Most functions here take pointers and give an int."""
    return Import(name, (PTR,) * len(pointers), I32)(f, *pointers)


def _is_macos() -> bool:
    return target().system == "macos"


def clock(f: Function) -> Int:
    time, monotonic = f.alloca(2 * WORD), _STEADY_CLOCK[target().system]
    Import("clock_gettime", (I32, PTR), I32)(f, monotonic, time)
    return time[0] * 10**9 + time[1]


def entropy(f: Function, word: Val) -> Int:
    return Import("getentropy", (PTR, I64), I32)(f, word, WORD) == 0


def start_thread(f: Function, handle: Val, function: Val, argument: Val) -> Int:
    set_mask, how = Import("pthread_sigmask", (I32, PTR, PTR), I32), _SIG_SETMASK[target().system]
    every_signal, before = f.alloca(_SIGSET_BYTES), f.alloca(_SIGSET_BYTES)
    _call(f, "sigfillset", every_signal)
    set_mask(f, how, every_signal, before)  # a thread starts with its parent's mask
    error = _call(f, "pthread_create", handle, 0, function, argument)
    set_mask(f, how, before, 0)
    return error == 0


def join_thread(f: Function, handle: Val) -> None:
    _call(f, "pthread_join", handle, 0)


def yield_thread(f: Function) -> None:
    _call(f, "sched_yield")


def make_bell(f: Function, pointer: Val) -> Int:
    bell = pointer.record(_Bell)
    bell.has_rung = 0
    return (_call(f, "pthread_mutex_init", bell.mutex, 0) | _call(f, "pthread_cond_init", bell.condition, 0)) == 0


def destroy_bell(f: Function, pointer: Val) -> None:
    bell = pointer.record(_Bell)
    _call(f, "pthread_cond_destroy", bell.condition)
    _call(f, "pthread_mutex_destroy", bell.mutex)


def ring(f: Function, pointer: Val) -> None:
    bell = pointer.record(_Bell)
    _call(f, "pthread_mutex_lock", bell.mutex)
    bell.has_rung = 1
    _call(f, "pthread_mutex_unlock", bell.mutex)
    _call(f, "pthread_cond_signal", bell.condition)


def wait_for(f: Function, pointer: Val) -> None:
    bell = pointer.record(_Bell)
    _call(f, "pthread_mutex_lock", bell.mutex)
    f.while_(lambda: bell.has_rung == 0, lambda: _call(f, "pthread_cond_wait", bell.condition, bell.mutex))
    bell.has_rung = 0
    _call(f, "pthread_mutex_unlock", bell.mutex)


def stack_bounds(f: Function, low: Val, high: Val) -> None:
    thread = Import("pthread_self", (), PTR)(f)
    if _is_macos():
        high[0] = Import("pthread_get_stackaddr_np", (PTR,), I64)(f, thread)
        low[0] = high[0] - Import("pthread_get_stacksize_np", (PTR,), I64)(f, thread)
        return
    attributes, size = f.alloca(_ATTRIBUTES_BYTES), f.alloca(WORD)
    with f.when(_call(f, "pthread_getattr_np", thread, attributes) == 0):
        _call(f, "pthread_attr_getstack", attributes, low, size)
        _call(f, "pthread_attr_destroy", attributes)
        high[0] = low[0] + size[0]


def expect_much_use(f: Function, data: Val, nbytes: Val) -> None:
    if not _is_macos():
        skipped = -f.coerced(data, I64) & (_PAGE_BYTES - 1)
        Import("madvise", (PTR, I64, I32), I32)(f, data.at(skipped, 1), nbytes - skipped, _MADV_HUGEPAGE)
