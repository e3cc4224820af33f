"""Loading and compiling."""

from __future__ import annotations

import os
from numbers import Integral

from pir.dialects.program import Module, Program
from pir.errors import InputError, suggestion
from pir.executor.executable import Executable
from pir.executor.options import Options
from pir.fitting import FittedExecutable
from pir.formats.load import load_module
from pir.passes.autodiff import has_gradients
from pir.units import parse_bytes

DEVICES = ("cpu", "cuda")


def load(path: str | os.PathLike[str]) -> Program:
    """Reads text IR, an ONNX model or a Paddle PIR export."""
    return load_module(path).program()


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
    if not isinstance(program, Program):
        raise InputError(f"compile takes a Program, from pir.load or Builder.build, not a {type(program).__name__}")
    if device not in DEVICES:
        raise InputError(f"unknown device {device!r}: there are 'cpu' and 'cuda'{suggestion(str(device), DEVICES)}")
    if opt_level not in (0, 1, 2):
        raise InputError(f"opt_level must be 0, 1 or 2, not {opt_level!r}")
    if threads is not None and not (isinstance(threads, Integral) and threads >= 1):
        raise InputError(f"threads must be a positive integer, not {threads!r}")
    limit = None if memory_limit is None else parse_bytes(memory_limit)
    return build(program, Options(device, threads and int(threads), int(opt_level), limit, inplace, check_leaks))


def build(program: Program, options: Options) -> Executable:
    """What `compile` does once its arguments are checked. The command line and the tests come in here."""
    if options.memory_limit is not None and has_gradients(Module.view(program)):
        return FittedExecutable(program, options)
    return Executable(program, options)
