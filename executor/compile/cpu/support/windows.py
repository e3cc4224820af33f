"""The port to Windows: `system.py` says what each function does."""

from __future__ import annotations

from pir.dialects.types import I32, I64
from pir.executor.abi import WORD
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import Import

_INFINITE = -1
_close = Import("CloseHandle", (PTR,), I32)
_wait = Import("WaitForSingleObject", (PTR, I32), I32)


def clock(f: Function) -> Int:
    ticks, rate = f.alloca(WORD), f.alloca(WORD)
    Import("QueryPerformanceCounter", (PTR,), I32)(f, ticks)
    Import("QueryPerformanceFrequency", (PTR,), I32)(f, rate)
    return ticks[0] // rate[0] * 10**9 + ticks[0] % rate[0] * 10**9 // rate[0]


def entropy(f: Function, word: Val) -> Int:
    half = Import("rand_s", (PTR,), I32)
    return (half(f, word) | half(f, word.at(1, 4))) == 0


def start_thread(f: Function, handle: Val, function: Val, argument: Val) -> Int:
    handle[0] = Import("CreateThread", (PTR, I64, PTR, I64, I32, PTR), PTR)(f, 0, 0, function, argument, 0, 0)
    return handle[0] != 0


def join_thread(f: Function, handle: Val) -> None:
    _wait(f, handle, _INFINITE)
    _close(f, handle)


def yield_thread(f: Function) -> None:
    Import("SwitchToThread", (), I32)(f)


def make_bell(f: Function, bell: Val) -> Int:
    bell[0] = Import("CreateEventW", (PTR, I32, I32, PTR), PTR)(f, 0, 0, 0, 0)  # one that resets itself
    return bell[0] != 0


def destroy_bell(f: Function, bell: Val) -> None:
    _close(f, bell[0])


def ring(f: Function, bell: Val) -> None:
    Import("SetEvent", (PTR,), I32)(f, bell[0])


def wait_for(f: Function, bell: Val) -> None:
    _wait(f, bell[0], _INFINITE)


def stack_bounds(f: Function, low: Val, high: Val) -> None:
    Import("GetCurrentThreadStackLimits", (PTR, PTR))(f, low, high)


def expect_much_use(f: Function, data: Val, nbytes: Val) -> None:
    """Large pages take a privilege here."""
