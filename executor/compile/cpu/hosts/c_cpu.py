"""A C library's check that the CPU has what its program was compiled for."""

from __future__ import annotations

from pir.dialects.types import DTYPES, I64
from pir.executor import targets
from pir.executor.compile.cpu.hosts import c_errors
from pir.executor.compile.cpu.hosts.c_records import FeatureRow, Status, described, described_row, found_at
from pir.executor.compile.cpu.hosts.c_text import say
from pir.executor.compile.cpu.llvm.code import Fields, Function, Int, Val
from pir.executor.compile.cpu.llvm.machine_code import from_bytes
from pir.executor.compile.cpu.llvm.routine import Import, routine
from pir.executor.compile.cpu.target import target

_U32 = DTYPES["ui32"]


@routine(I64, I64, I64, returns=I64)
def _cpuid(f: Function, leaf: Val, subleaf: Val, register: Val) -> Int:
    words = f.alloca(16)
    words[0], words[1] = leaf, subleaf
    f.call_address(from_bytes(f, "pir_c_cpuid", targets.cpuid_code(target().system)), None, words)
    return f.coerced(f.load(words.at(register, 4), _U32), I64)


def _x86_has(f: Function, row: Fields) -> Int:
    def saved() -> Val:
        return f.coerced(f.call_address(from_bytes(f, "pir_c_xgetbv", targets.XGETBV), _U32), I64)

    state = f.branch((_cpuid(f, 1, 0, targets.ECX) >> targets.HAS_XGETBV & 1) != 0, saved, lambda: 0)
    has_leaf = row.leaf <= _cpuid(f, row.leaf & 0x80000000, 0, targets.EAX)
    has_bit = (_cpuid(f, row.leaf, row.subleaf, row.register) >> row.bit & 1) != 0
    return has_leaf & has_bit & ((state & row.saved_state) == row.saved_state)


def _has(f: Function, row: Fields) -> Int:
    if target().is_x86:
        return _x86_has(f, row)
    bits = f.constant(-1) if target().system == "macos" else Import("getauxval", (I64,), I64)(f, targets.AT_HWCAP)
    return (bits >> row.bit & 1) != 0


def check(f: Function) -> None:
    """Leaves with an error that names all that is missing."""

    def look(number: Val, missing: Int) -> Int:
        row = described_row(f, "features", FeatureRow, number)
        lacks = _has(f, row) == 0
        with f.when(lacks & (missing == 0)):
            say(f, c_errors.new_failure(f), "this CPU lacks ", found_at(f, row.name))
        with f.when(lacks & (missing != 0)):
            say(f, c_errors.last_failure(f), ", ", found_at(f, row.name))
        return missing + f.select(lacks, 1, 0)

    with f.when(f.loop(0, described(f).feature_count, look, 0) != 0):
        say(f, c_errors.last_failure(f), ": make the library again, with a lower --cpu")
        f.leave(Status.LOAD_ERROR)
