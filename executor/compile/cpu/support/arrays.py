"""Tensor arrays: `array_rules`, as code."""

from __future__ import annotations

from collections.abc import Callable

from pir.dialects.types import I64
from pir.executor.abi import Context, Header
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import routine
from pir.executor.compile.cpu.support import libc, pool
from pir.executor.runtime import array_rules


class ArrayWriter:
    """The machine that turns the rules into code. `check` gets each header, which is null after a failure."""

    def __init__(self, f: Function, context: Val, origin: Int, check: Callable[[Val], None]) -> None:
        self.f, self.context, self.origin, self.check = f, context, origin, check
        self.branch, self.loop, self.repeat, self.min, self.max = f.branch, f.loop, f.repeat, f.min, f.max
        self.pointer = f.value

    def take(self, nbytes: Int) -> Val:
        self.check(header := pool.take(self.f, self.context, nbytes, self.origin))
        return header

    def release(self, header: Val) -> None:
        pool.release(self.f, self.context, header)

    def move(self, target: Val, source: Val, nbytes: Int) -> None:
        libc.memmove(self.f, target, source, nbytes)
        self.context.record(Context).fuel -= nbytes

    def owned(self, array: Val, extra: Int) -> Val:
        def by_routine() -> Val:
            self.check(header := owned(self.f, self.context, self.origin, array, extra))
            return header

        if isinstance(extra, int) and extra == 0:
            return self.f.branch(array.record(Header).count == 1, lambda: array, by_routine, likely=True)
        return by_routine()

    def opening(self, array: Val, index: Int, inserts: Int) -> Val:
        self.check(header := opening(self.f, self.context, self.origin, array, index, inserts))
        return header

    def tidy(self, array: Val, itemsize: Int) -> Val:
        self.check(header := tidy(self.f, self.context, self.origin, array, itemsize))
        return header


def _in_routine(f: Function, context: Val, origin: Int) -> ArrayWriter:
    return ArrayWriter(f, context, origin, lambda header: f.leave_if(header == 0, 0, rare=True))


@routine(PTR, I64, PTR, I64, returns=PTR)
def owned(f: Function, context: Val, origin: Val, array: Val, extra: Val) -> Val:
    return array_rules.owned(_in_routine(f, context, origin), array, extra)


@routine(PTR, I64, PTR, I64, returns=PTR)
def tidy(f: Function, context: Val, origin: Val, array: Val, itemsize: Val) -> Val:
    return array_rules.tidy(_in_routine(f, context, origin), array, itemsize)


@routine(PTR, I64, PTR, I64, I64, returns=PTR)
def opening(f: Function, context: Val, origin: Val, array: Val, index: Val, inserts: Val) -> Val:
    return array_rules.opening(_in_routine(f, context, origin), array, index, inserts != 0)


@routine(PTR, PTR)
def release(f: Function, context: Val, array: Val) -> None:
    array_rules.release(_in_routine(f, context, 0), array)
