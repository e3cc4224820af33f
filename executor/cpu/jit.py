"""LLVM IR to code in this process, through a disk cache."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from pir.executor.cpu.host import host

CACHE_BYTES = 256 << 20
"""Past this size the cache drops the entries that were used longest ago."""
_DIGEST = hashlib.sha256().digest_size


def cache_folder() -> Path | None:
    """`PIR_CACHE_DIR`, or else the user's cache folder. An empty `PIR_CACHE_DIR` turns the cache off."""
    if (chosen := os.environ.get("PIR_CACHE_DIR")) is not None:
        return Path(chosen) if chosen else None
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "pir") if os.path.isabs(base) else None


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
    """The machine code for `text`. An entry starts with a digest of its key and its code, so damage shows."""
    if (folder := cache_folder()) is None:
        return _compile(text, optimise)
    key = hashlib.sha256(f"{llvmlite.__version__} {host()} {optimise}\n{text}".encode()).hexdigest()
    path = folder / f"{key}.o"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST] == _digest(key, code := entry[_DIGEST:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return code
    code = _compile(text, optimise)
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = folder / f"{key}.{os.getpid()}.{threading.get_ident()}.o"
        draft.write_bytes(_digest(key, code) + code)
        draft.replace(path)
        if key.startswith("0"):  # one write in 16
            _prune(folder)
    return code


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _prune(folder: Path) -> None:
    entries = [(path.stat(), path) for path in folder.glob("[0-9a-f]" * 64 + "*.o")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > CACHE_BYTES:
            path.unlink(missing_ok=True)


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
