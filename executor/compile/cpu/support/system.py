"""What the runtime needs of an operating system. A port is one file with a function for each routine here."""

from __future__ import annotations

from typing import Protocol

from pir.dialects.types import I64
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Unit, Val
from pir.executor.compile.cpu.llvm.routine import routine
from pir.executor.compile.cpu.support import posix, windows
from pir.executor.compile.cpu.target import target

BELL_BYTES = 192
"""The room for a bell: a semaphore on which one thread sleeps."""


class Port(Protocol):
    """What such a file defines. The routines below say what each function does."""

    def clock(self, f: Function) -> Int: ...
    def entropy(self, f: Function, word: Val) -> Int: ...
    def start_thread(self, f: Function, handle: Val, function: Val, argument: Val) -> Int: ...
    def join_thread(self, f: Function, handle: Val) -> None: ...
    def yield_thread(self, f: Function) -> None: ...
    def make_bell(self, f: Function, bell: Val, /) -> Int: ...
    def destroy_bell(self, f: Function, bell: Val, /) -> None: ...
    def ring(self, f: Function, bell: Val, /) -> None: ...
    def wait_for(self, f: Function, bell: Val, /) -> None: ...
    def stack_bounds(self, f: Function, low: Val, high: Val) -> None: ...
    def expect_much_use(self, f: Function, data: Val, nbytes: Val) -> None: ...


def _port() -> Port:
    if target().system == "windows":
        return windows
    return posix


def allow_any_frame(f: Function) -> None:
    """Lets `f` start even if its frame does not fit the stack, so that it can check that itself."""
    if _port() is windows:
        f.attributes += f' "probe-stack"="{windows.PROBE}"'


def define_probe(unit: Unit) -> None:
    if _port() is windows:
        unit.define_by_bytes(windows.PROBE, windows.PROBE_CODE)


@routine(returns=I64)
def clock(f: Function) -> Int:
    """Nanoseconds that never go back."""
    return _port().clock(f)


@routine(PTR, returns=I64)
def entropy(f: Function, word: Val) -> Int:
    """Fills a word with random bits. Gives 0 if there are none to be had."""
    return _port().entropy(f, word)


@routine(PTR, PTR, I64, returns=I64)
def start_thread(f: Function, handle: Val, function: Val, argument: Val) -> Int:
    """Starts `function(argument)` on a thread that takes no signals, and stores a word at `handle`. Gives 0 if it cannot."""
    return _port().start_thread(f, handle, function, argument)


@routine(I64)
def join_thread(f: Function, handle: Val) -> None:
    _port().join_thread(f, handle)


@routine()
def yield_thread(f: Function) -> None:
    _port().yield_thread(f)


@routine(PTR, returns=I64)
def make_bell(f: Function, bell: Val) -> Int:
    """Gives 0 if it cannot."""
    return _port().make_bell(f, bell)


@routine(PTR)
def destroy_bell(f: Function, bell: Val) -> None:
    _port().destroy_bell(f, bell)


@routine(PTR)
def ring(f: Function, bell: Val) -> None:
    _port().ring(f, bell)


@routine(PTR)
def wait_for(f: Function, bell: Val) -> None:
    """Returns once the bell has been rung, which may be before this call."""
    _port().wait_for(f, bell)


@routine(PTR, PTR)
def stack_bounds(f: Function, low: Val, high: Val) -> None:
    """Stores those of this thread; zeros if they are not known."""
    low[0] = high[0] = 0
    _port().stack_bounds(f, low, high)


@routine(PTR, I64)
def expect_much_use(f: Function, data: Val, nbytes: Val) -> None:
    """A hint that the memory is a large block, for which large pages would pay."""
    _port().expect_much_use(f, data, nbytes)
