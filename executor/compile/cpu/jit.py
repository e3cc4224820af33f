"""LLVM IR to code in this process, through a disk cache."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from pir.executor import cache
from pir.executor.runtime.cpu.host import host


def _machine(optimise: bool) -> Any:
    cpu = host()
    target = llvm.Target.from_triple(cpu.triple)
    return target.create_target_machine(cpu.cpu, cpu.features, 2 * optimise, jit=True)


def _compile(text: str, optimise: bool) -> bytes:
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module, _machine(optimise) as machine:
        module.triple, module.data_layout = host().triple, str(machine.target_data)
        module.verify()
        return bytes(machine.emit_object(module))


def object_code(text: str, optimise: bool) -> bytes:
    key = cache.key(llvmlite.__version__, host(), optimise, text.encode())
    if (code := cache.read(key)) is None:
        cache.write(key, code := _compile(text, optimise))
    return code


class Library:
    """Loaded code. It is unloaded when this object goes."""

    def __init__(self, units: Sequence[tuple[str, bool]]) -> None:
        """`units` has the text of each, and whether it is worth the time to optimise."""
        objects = [object_code(text, optimise) for text, optimise in units]
        empty = llvm.parse_assembly("")
        empty.triple = host().triple
        self._engine = llvm.create_mcjit_compiler(empty, _machine(False))
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))


def export(symbols: Mapping[str, Any]) -> None:
    """Lets code that is loaded later call these addresses or ctypes functions by name."""
    for name, function in symbols.items():
        llvm.add_symbol(name, function if isinstance(function, int) else ctypes.cast(function, ctypes.c_void_p).value)
