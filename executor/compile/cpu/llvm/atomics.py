"""Words that several threads read and write."""

from __future__ import annotations

from pir.dialects.types import I64
from pir.executor.compile.cpu.llvm.code import Int, Val


def read(pointer: Val) -> Val:
    return pointer.f.emit(f"load atomic i64, {pointer} acquire, align 8", I64)


def write(pointer: Val, value: Int) -> None:
    f = pointer.f
    f.lines.append(f"store atomic {f.coerced(value, I64)}, {pointer} release, align 8")


def update(how: str, pointer: Val, value: Int) -> Val:
    """Gives the old value. `how` is LLVM's name for the operation."""
    return pointer.f.emit(f"atomicrmw {how} {pointer}, {pointer.f.value(value)} acq_rel", I64)


def replace(pointer: Val, old: Val, new: Int) -> Int:
    """The condition that the word was `old`, and so is now `new`."""
    f = pointer.f
    pair = f.raw(f"cmpxchg {pointer}, {old}, {f.value(new)} acq_rel acquire")
    return f.emit(f"extractvalue {{i64, i1}} {pair}, 0", I64) == old


def try_lock(pointer: Val) -> Int:
    """The condition that this thread has just set the flag."""
    return update("xchg", pointer, 1) == 0


def unlock(pointer: Val) -> None:
    write(pointer, 0)
