"""pir-opt: runs passes on a program, and writes it as text IR."""

from __future__ import annotations

import argparse
import functools
import inspect
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from pir.api import DEVICES
from pir.base.files import check_writable, text_writer, write_files
from pir.cli.plugins import blamed, load_plugins
from pir.cli.shell import FAILED, PROGRAM_HELP, Parser, guarded, say
from pir.dialects.printer import large_weights, print_module
from pir.dialects.program import Module
from pir.dialects.stored.saving import OTHER_SUFFIXES, save
from pir.errors import InputError, PirError
from pir.executor.compile.instructions import describe
from pir.executor.compile.lower import lower
from pir.executor.compiled import plan_for
from pir.executor.options import Options
from pir.formats.load import (
    is_text,
    load_module,
    parse_text,
    read_text,
)
from pir.passes.pipeline import watching
from pir.passes.running import parse_pipeline, run_passes

SEPARATOR = "// -----"
CODE_KINDS = {"llvm": "cpu", "asm": "cpu", "cuda": "cuda"}
"""What `--emit` can show, and the device that it is for."""


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: _watched(_arguments(argv)))


def _watched(args: argparse.Namespace) -> int:
    def dump(name: str, module: Module) -> None:
        say(f"// -----// IR Dump After {name} //----- //\n{_ir(args, module)}")

    with watching(dump if args.print_after_all else None):
        return _optimise(args)


def _optimise(args: argparse.Namespace) -> int:
    if args.list_passes:
        width = max(map(len, args.known))
        for name, cls in args.known.items():
            summary = inspect.cleandoc(vars(cls).get("__doc__") or "").partition("\n")[0]
            print(f"{name:{width}}  {summary}")
        return 0
    if args.output:
        check_writable(args.output)
    elif isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    if args.split_input_file:
        return _split(args)
    module = _transformed(load_module(args.program).required("convert"), args)
    if not args.output:
        _show(module, args)
    elif _is_listing(args):
        write_files({args.output: text_writer(_text(args, module))})
    else:
        save(module, args.output, functools.partial(_text, args))
    return 0


def _transformed(module: Module, args: argparse.Namespace) -> Module:
    with blamed(args.plugin):
        for pipeline in args.passes:
            run_passes(module, pipeline, args.known)
    return module


def _is_listing(args: argparse.Namespace) -> bool:
    return bool(args.plan or args.lower or args.emit)


def _text(args: argparse.Namespace, module: Module, whole: bool = False) -> str:
    """What the options ask for. With `whole`, IR has its large weights in it."""
    level = 2 if args.level is None else args.level
    if args.emit == "cuda":
        from pir.executor.cuda.listing import cuda_source

        return cuda_source(module.program(), level)
    if args.emit:
        from pir.executor.compile.listing import native_listing

        return native_listing(module.program(), level, assembly=args.emit == "asm")
    if args.plan:
        options = Options(args.device or "cpu", opt_level=level)
        return describe(plan_for(module.program(), options))
    if args.lower:
        return describe(lower(module, inplace=True))
    return _ir(args, module, whole)


def _ir(args: argparse.Namespace, module: Module, whole: bool = False) -> str:
    if not args.generic:
        return print_module(module, args.locations, whole)
    from pir.formats.generic.printer import print_generic  # xDSL's printer is slow to import

    return print_generic(module, whole)


def _show(module: Module, args: argparse.Namespace) -> None:
    """A pipe gets the weights too, so that what it carries can be run. A person is spared them."""
    spared = sys.stdout.isatty() and not _is_listing(args) and bool(large_weights(module))
    note = "// The large weights are not shown. -o FILE.pir or a pipe keeps them.\n" * spared
    print(_text(args, module, whole=not spared) + note, end="", flush=True)


def _split(args: argparse.Namespace) -> int:
    """Treats each part of a file as a program of its own. A part that fails does not stop the others."""
    path = None if args.program == "-" else Path(args.program)
    status, line, parts = 0, 1, []
    for index, chunk in enumerate(re.split(rf"(?m)^[ \t]*{SEPARATOR}[ \t]*$", read_text(path))):
        if index and not args.output:
            print(SEPARATOR, flush=True)
        try:
            if re.search(r"(?m)^[ \t]*+(?!//)\S", chunk):
                module = _transformed(parse_text(chunk, path, line), args)
                if args.output:
                    parts.append(_text(args, module, whole=True))
                else:
                    _show(module, args)
        except PirError as error:
            say(f"error: {error}")
            status = FAILED
        line += chunk.count("\n")
    if args.output and not status:
        write_files({args.output: text_writer(f"{SEPARATOR}\n".join(parts))})
    return status


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser("pir-opt", "Run passes on a program, and write it as text IR.")
    add = parser.add_argument
    add("program", nargs="?", metavar="PROGRAM", help=PROGRAM_HELP)
    add("-p", "--passes", action="append", default=[], metavar="PASS,PASS...", help="run these, in order")
    add(
        "--plugin", type=Path, action="append", default=[], metavar="FILE.py", help="run it, and offer its passes to -p"
    )
    add("--print-after-all", action="store_true", help="show the IR after each pass, on standard error")
    add("-o", "--output", type=Path, metavar="FILE.pir", help="large weights go to FILE.safetensors")
    add("--split-input-file", action="store_true", help=f"treat the parts between lines of '{SEPARATOR}' apart")
    add("--list-passes", action="store_true", help="name each pass, and exit")
    add("--locations", action="store_true", help="show the source place of every op")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--generic", action="store_true", help="write MLIR's generic form, for xdsl-opt and mlir-opt")
    form("--emit", choices=CODE_KINDS, help="write the generated code: LLVM IR, assembly or CUDA source")
    form("--lower", action="store_true", help="write the instruction list, with its release points")
    form("--plan", action="store_true", help="write the instruction list that pir-run would run")
    add("-O", dest="level", type=int, choices=(0, 1, 2), help="the level for --plan and --emit; default: -O2")
    add("--device", choices=DEVICES, help="the device for --plan; default: cpu")

    args = parser.parse(argv)
    if args.program is None and not args.list_passes:
        parser.error("PROGRAM is missing")
    if not (args.plan or args.emit) and (args.level is not None or args.device):
        parser.error("-O and --device need --plan or --emit; -p runs passes by name")
    if args.emit and args.device not in (None, CODE_KINDS[args.emit]):
        parser.error(f"--emit {args.emit} is for --device {CODE_KINDS[args.emit]}")
    if args.locations and _is_listing(args):
        parser.error("--locations is for IR, not for --lower, --plan or --emit")
    if args.split_input_file and args.program not in (None, "-") and not is_text(Path(args.program)):
        parser.error("--split-input-file needs text IR")
    if args.output == Path("-"):
        args.output = None
    suffix = args.output.suffix.lower() if args.output else ""
    if suffix in OTHER_SUFFIXES:
        parser.error(f"-o writes text IR, not a {suffix} file: name it FILE.pir")
    parser.check_distinct(
        [args.output], [*args.plugin, Path(args.program) if _is_listing(args) and args.program else None]
    )
    args.known = load_plugins(args.plugin)
    for pipeline in args.passes:
        try:
            with blamed(args.plugin):
                parse_pipeline(pipeline, args.known)
        except InputError as error:
            parser.error(f"argument -p/--passes: {error.message}")
    return args
