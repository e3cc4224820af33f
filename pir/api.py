"""Loading and compiling. Each function imports only what it needs, so that a compiled file opens without the compiler."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pir.base import forks
from pir.base.units import parse_bytes
from pir.errors import InputError, PirError, suggestion
from pir.executor import pirc
from pir.executor.executable import Executable
from pir.executor.options import Options

if TYPE_CHECKING:
    from pir.bridges.torch_module import TorchModule
    from pir.dialects.program import Program

DEVICES = ("cpu", "cuda")


def load(path: str | os.PathLike[str]) -> Program:
    """Reads a program: text IR, an ONNX model, a PyTorch export (`.pt2`) or a Paddle PIR export, or a folder with one.

    Pass the result to `pir.compile`, or call it in a jit function with its inputs by name. Nothing is unpickled or
    evaluated. Raises `LoadError` if the file cannot be read, and `UnsupportedError` with a list of any ops that pir lacks.
    """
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
    written: Mapping[str, str] | None = None,
) -> Executable:
    """Compiles a program, and gives an `Executable` that runs it on inputs of any sizes that the program allows.

    - `device` is "cpu" or "cuda".
    - `threads` is how many threads one run may use. The default is the number of cores that the process may use.
    - `opt_level` 2 compiles whole loops, 1 compiles single kernels, and 0 runs a NumPy kernel for each op.
    - `memory_limit` is the most that a run may hold, in bytes or as text such as "512MiB". A gradient recomputes values
      to stay within it. A run that cannot stay within it raises `MemoryLimitError`.
    - `inplace=False` stops ops from reusing the buffer of an operand, and `check_leaks=True` raises `LeakError` if a
      buffer outlives its run. Both are for debugging.
    - `written` maps the name of an input to that of the output which is its new value. A run then updates the array
      that it is given, and copies nothing.
    """
    _check_program(program, "compile")
    return build(program, _options(device, threads, opt_level, memory_limit, inplace, check_leaks, written))


def options_of(given: Mapping[str, Any]) -> Options:
    """Those of `compile`, with its defaults."""
    parameters = inspect.signature(compile).parameters
    return _options(**{name: item.default for name, item in parameters.items() if name != "program"} | dict(given))


def to_torch(program: Program, *, eval_program: Program | None = None, **options: Any) -> TorchModule:
    """A `torch.nn.Module` whose forward and backward passes run in pir. It has copies of the weights, under their names.

    The options are those of `compile`. `memory_limit` holds across both passes together. After `eval()` the module runs
    `eval_program`, if there is one, on the same weights.
    """
    _check_program(program, "to_torch")
    if eval_program is not None:
        _check_program(eval_program, "eval_program")
    known = [name for name in inspect.signature(compile).parameters if name not in ("program", "written")]
    for name in options.keys() - set(known):
        raise InputError(f"there is no option {name!r}{suggestion(name, known) or f'; there are {known}'}")
    checked = options_of(options)
    with forks.GATE:
        try:
            from pir.bridges.torch_module import TorchModule
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise PirError("to_torch needs PyTorch, which is not installed: pip install torch") from None
    return TorchModule(program, checked, eval_program)


def _check_program(program: object, function: str) -> None:
    with forks.GATE:
        from pir.dialects.program import Program

    if not isinstance(program, Program):
        found = type(program).__name__
        sources = "pir.load, Builder.build or pir.jit(f).program(*arguments)"
        raise InputError(f"{function} takes a Program, from {sources}, not a {found}")


def _options(
    device: str,
    threads: int | None,
    opt_level: int,
    memory_limit: int | str | None,
    inplace: bool,
    check_leaks: bool,
    written: Mapping[str, str] | None = None,
) -> Options:
    if device not in DEVICES:
        raise InputError(f"unknown device {device!r}: there are 'cpu' and 'cuda'{suggestion(str(device), DEVICES)}")
    if opt_level not in (0, 1, 2):
        raise InputError(f"opt_level must be 0, 1 or 2, not {opt_level!r}")
    threads = None if threads is None else _checked_threads(threads)
    limit = None if memory_limit is None else parse_bytes(memory_limit)
    if written is not None and not isinstance(written, Mapping):
        raise InputError(f"written must be a dict of inputs' and outputs' names, not a {type(written).__name__}")
    pairs = tuple((written or {}).items())
    return Options(device, threads, int(opt_level), limit, bool(inplace), bool(check_leaks), pairs)


def _checked_threads(threads: object) -> int:
    if not isinstance(threads, Integral) or int(threads) < 1:
        raise InputError(f"threads must be a positive integer, not {threads!r}")
    return int(threads)


def build(program: Program, options: Options) -> Executable:
    """What `compile` does once its arguments are checked. The command line and the tests come in here."""
    return Executable(program, options)
