"""Functions that are given as bytes, since LLVM has an assembler only for the machine that it is on."""

from __future__ import annotations

from pir.executor.compile.cpu.llvm.code import Function, Unit, Val


def define_as_bytes(unit: Unit, name: str, code: bytes) -> None:
    digits = "\\" + code.hex("\\")
    unit.globals[name] = f'define hidden void @{name}() naked prologue [{len(code)} x i8] c"{digits}" {{ unreachable }}'


def from_bytes(f: Function, name: str, code: bytes) -> Val:
    """The function's address."""
    define_as_bytes(f.unit, name, code)
    return f.symbol(name)
