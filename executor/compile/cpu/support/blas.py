"""Calling the host's BLAS and LAPACK, if it has them. Our threads call them, so their own are turned off meanwhile."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pir.dialects.sizes import known
from pir.dialects.types import F32, I32, I64, DType
from pir.executor.abi import WORD, Context, Host, ThreadCount
from pir.executor.compile.cpu.llvm import atomics
from pir.executor.compile.cpu.llvm.code import PTR, Fields, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import routine
from pir.executor.compile.cpu.support import team

MOST_SIZE = (1 << 31) - 1
"""The library's integers may have only 32 bits."""


def function(context: Val, name: str, dtype: DType) -> Val:
    """The address of one of `BLAS_FUNCTIONS`, which is null if the host lacks it."""
    return getattr(context.record(Context).host.record(Host), ("s" if dtype == F32 else "d") + name)


def call(f: Function, address: Val, *arguments: Int) -> None:
    """Fortran takes numbers and letters by their addresses. After them it may expect each letter's length."""

    def passed(x: Val) -> Val:
        if x.dtype == PTR:
            return x
        f.store(cell := f.alloca(WORD), x)
        return cell

    values = [*map(f.value, arguments)]
    f.call_address(address, None, *map(passed, values), *(1 for x in values if x.dtype == I32))


def letter(f: Function, text: str) -> Val:
    """An argument of `call`, which knows a letter by its 32 bits."""
    return f.constant(ord(text), I32)


def either(f: Function, condition: Int, then: str, otherwise: str) -> Val:
    return f.select(condition, letter(f, then), letter(f, otherwise))


@contextmanager
def alone(f: Function, context: Val, is_needed: Int) -> Iterator[None]:
    """Keeps the library on the threads that call it."""
    if known(is_needed) and not is_needed:
        yield
        return
    count = context.record(Context).host.record(Host).blas_threads
    with f.when(is_needed & (count != 0)):
        limit_threads(f, count, 1)
    yield
    with f.when(is_needed & (count != 0)):
        restore_threads(f, count)


@contextmanager
def _locked(f: Function, pointer: Val) -> Iterator[Fields]:
    count = pointer.record(ThreadCount)
    f.repeat(0, lambda _: atomics.try_lock(count.address_of("lock")) == 0, lambda spins: team.pause(f, spins))
    yield count
    atomics.unlock(count.address_of("lock"))


def _get(f: Function, count: Fields) -> Val:
    return f.coerced(f.call_address(count.get, I32), I64)


@routine(PTR, I64)
def limit_threads(f: Function, pointer: Val, most: Val) -> None:
    with _locked(f, pointer) as count:
        now = _get(f, count)
        with f.when((count.users == 0) | (now != count.current)):  # else it is another run's
            count.before = now
        count.users += 1
        count.current = f.min(now, most)
        with f.when(count.current != now):
            f.call_address(count.set, None, f.coerced(count.current, I32))


@routine(PTR)
def restore_threads(f: Function, pointer: Val) -> None:
    """The last of the runs that overlap puts the old count back, unless the host has chosen another meanwhile."""
    with _locked(f, pointer) as count:
        count.users = f.max(count.users - 1, 0)
        with f.when((count.users == 0) & (count.current != count.before) & (_get(f, count) == count.current)):
            f.call_address(count.set, None, f.coerced(count.before, I32))
