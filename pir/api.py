"""Loading and compiling. Each function imports only what it needs, so that a compiled file opens without the compiler."""

from __future__ import annotations

import os
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pir import forks
from pir.errors import InputError, suggestion
from pir.executor import pirc
from pir.executor.executable import Executable
from pir.executor.options import Options
from pir.units import parse_bytes

if TYPE_CHECKING:
    from pir.dialects.program import Program

DEVICES = ("cpu", "cuda")


def load(path: str | os.PathLike[str]) -> Program:
    """Reads text IR, an ONNX model, a PyTorch export or a Paddle PIR export."""
    with forks.GATE:
        from pir.formats.load import load_module

    return load_module(path).program()


def from_torch(exported_program: Any) -> Program:
    """Imports what `torch.export.export` gives, as `load` would after `torch.export.save`. The weights are copied."""
    with forks.GATE:
        from pir.formats.torch.live import import_exported

    return import_exported(exported_program).program()


def load_executable(path: str | os.PathLike[str], threads: int | None = None) -> Executable:
    """Opens a file that `Executable.save` or pir-compile wrote. It holds machine code: trust it as you would a program.

    `threads` defaults to what the file was compiled with.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load_executable takes the path of a file, not a {type(path).__name__}")
    changes: dict[str, Any] = {} if threads is None else {"threads": _checked_threads(threads)}
    compiled = pirc.load(Path(os.fsdecode(path)).expanduser(), **changes)
    return Executable(compiled, compiled.options)


def compile(
    program: Program,
    device: str = "cpu",
    threads: int | None = None,
    opt_level: int = 2,
    memory_limit: int | str | None = None,
    *,
    inplace: bool = True,
    check_leaks: bool = False,
) -> Executable:
    """Compiles a program. `threads` defaults to the cores that the process may use."""
    with forks.GATE:
        from pir.dialects.program import Program

    if not isinstance(program, Program):
        raise InputError(f"compile takes a Program, from pir.load or Builder.build, not a {type(program).__name__}")
    if device not in DEVICES:
        raise InputError(f"unknown device {device!r}: there are 'cpu' and 'cuda'{suggestion(str(device), DEVICES)}")
    if opt_level not in (0, 1, 2):
        raise InputError(f"opt_level must be 0, 1 or 2, not {opt_level!r}")
    threads = None if threads is None else _checked_threads(threads)
    limit = None if memory_limit is None else parse_bytes(memory_limit)
    return build(program, Options(device, threads, int(opt_level), limit, bool(inplace), bool(check_leaks)))


def _checked_threads(threads: object) -> int:
    if not isinstance(threads, Integral) or int(threads) < 1:
        raise InputError(f"threads must be a positive integer, not {threads!r}")
    return int(threads)


def build(program: Program, options: Options) -> Executable:
    """What `compile` does once its arguments are checked. The command line and the tests come in here."""
    return Executable(program, options)
