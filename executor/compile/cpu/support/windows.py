"""The port to Windows: `system.py` says what each function does."""

from __future__ import annotations

from pir.dialects.types import I32, I64
from pir.executor.abi import WORD
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import Import

_INFINITE = -1
_close = Import("CloseHandle", (PTR,), I32)
_wait = Import("WaitForSingleObject", (PTR, I32), I32)

PROBE = "pir_probe_stack"
PROBE_CODE = bytes.fromhex(
    "4c8d542408 4929c2"  # r10 = the caller's stack pointer - rax, which is the bottom of its frame
    "654c8b1c2578140000 4981c300600000"  # r11 = the end of the thread's stack + 24 KiB, for the guard pages
    "4d39da 4d0f42d3"  # r10 = max(r10, r11)
    "654c8b1c2510000000"  # r11 = the lowest page in use
    "4d39da 730c 4981eb00100000 45841b ebef"  # while r10 < r11: read the page below r11, and move r11 there
    "c3"
)
"""A stack here grows only page by page, so a large frame must be touched from the top as it is set aside. The system's
routine for that kills the process if the frame does not fit. This one stops short, and leaves that case to the caller."""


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
