"""pir-opt: runs passes on a program, and writes it as text IR."""

from __future__ import annotations

import argparse
import inspect
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pir.api import DEVICES, build
from pir.cli.shell import FAILED, PROGRAM_HELP, Parser, guarded, say
from pir.dialects.program import Module
from pir.errors import PirError, Place, WriteError
from pir.executor.compile.instructions import describe
from pir.executor.compile.lower import lower
from pir.executor.options import Options
from pir.files import check_writable, text_writer, write_files
from pir.formats.load import (
    PROGRAM_SUFFIXES,
    TEXT_SUFFIXES,
    WEIGHT_SUFFIXES,
    is_text,
    load_module,
    parse_text,
    read_text,
)
from pir.formats.text.printer import large_weights, print_module
from pir.formats.text.weights import table_lines, weights_file
from pir.passes.pipeline import PASSES, parse_pipeline, run_passes
from pir.storage import is_foreign, weights_writer

SEPARATOR = "// -----"
Weights = dict[str, np.ndarray]


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: _optimise(_arguments(argv)))


def _optimise(args: argparse.Namespace) -> int:
    if args.list_passes:
        width = max(map(len, PASSES))
        for name, run in PASSES.items():
            summary = (inspect.getdoc(run) or "").partition("\n")[0]
            print(f"{name:{width}}  {summary}")
        return 0
    if args.output:
        check_writable(args.output)
    elif isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    if args.split_input_file:
        return _split(args)
    text, weights = _render(load_module(args.program), args)
    if args.output:
        _save(args.output, text, weights)
    else:
        _show(text, weights)
    return 0


def _render(module: Module, args: argparse.Namespace) -> tuple[str, Weights]:
    """The text to write, and the weights that it does not spell out."""
    for pipeline in args.passes:
        run_passes(module, pipeline)
    if args.plan:
        options = Options(args.device or "cpu", opt_level=2 if args.level is None else args.level)
        return describe(build(module.program(), options)._compiled.plan), {}
    if args.lower:
        return describe(lower(module, inplace=True)), {}
    return print_module(module, args.locations), large_weights(module)


def _whole(text: str, weights: Weights) -> str:
    return "".join([text, *(f"{line}\n" for line in table_lines(weights))]) if weights else text


def _show(text: str, weights: Weights) -> None:
    """A pipe gets the weights too, so that what it carries can be run. A person is spared them."""
    if weights and sys.stdout.isatty():
        text, weights = f"{text}// The large weights are not shown. -o FILE.pir or a pipe keeps them.\n", {}
    print(_whole(text, weights), end="", flush=True)


def _save(path: Path, text: str, weights: Weights) -> None:
    if not weights or path.suffix.lower() not in TEXT_SUFFIXES:
        write_files({path: text_writer(_whole(text, weights))})
        return
    beside = weights_file(path)
    if not path.exists() and is_foreign(beside):
        problem = "the weights would replace this file, which pir did not write: choose another name for -o"
        raise WriteError(problem, Place(str(beside)))
    write_files({beside: weights_writer(weights), path: text_writer(text)})


def _split(args: argparse.Namespace) -> int:
    """Treats each part of a file as a program of its own. A part that fails does not stop the others."""
    path = None if args.program == "-" else Path(args.program)
    status, line, parts = 0, 1, []
    for index, chunk in enumerate(re.split(rf"(?m)^[ \t]*{SEPARATOR}[ \t]*$", read_text(path))):
        if index and not args.output:
            print(SEPARATOR, flush=True)
        try:
            if re.search(r"(?m)^[ \t]*+(?!//)\S", chunk):
                rendered = _render(parse_text(chunk, path, line), args)
                if args.output:
                    parts.append(_whole(*rendered))
                else:
                    _show(*rendered)
        except PirError as error:
            say(f"error: {error}")
            status = FAILED
        line += chunk.count("\n")
    if args.output and not status:
        _save(args.output, f"{SEPARATOR}\n".join(parts), {})
    return status


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    def pipeline(text: str) -> str:
        try:
            parse_pipeline(text)
        except PirError as error:
            raise argparse.ArgumentTypeError(error.message) from None
        return text

    parser = Parser("pir-opt", "Run passes on a program, and write it as text IR.")
    add = parser.add_argument
    add("program", nargs="?", metavar="PROGRAM", help=PROGRAM_HELP)
    add(
        "-p", "--passes", type=pipeline, action="append", default=[], metavar="PASS,PASS...", help="run these, in order"
    )
    add("-o", "--output", type=Path, metavar="FILE.pir", help="large weights go to FILE.safetensors")
    add("--split-input-file", action="store_true", help=f"treat the parts between lines of '{SEPARATOR}' apart")
    add("--list-passes", action="store_true", help="name each pass, and exit")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--locations", action="store_true", help="show the source place of every op")
    form("--lower", action="store_true", help="write the instruction list, with its release points")
    form("--plan", action="store_true", help="write the instruction list that pir-run would run")
    add("-O", dest="level", type=int, choices=(0, 1, 2), help="the level for --plan; default: -O2")
    add("--device", choices=DEVICES, help="the device for --plan; default: cpu")

    args = parser.parse(argv)
    if args.program is None and not args.list_passes:
        parser.error("PROGRAM is missing")
    if not args.plan and (args.level is not None or args.device):
        parser.error("-O and --device need --plan; -p runs passes by name")
    if args.split_input_file and args.program not in (None, "-") and not is_text(Path(args.program)):
        parser.error("--split-input-file needs text IR")
    if args.output == Path("-"):
        args.output = None
    suffix = args.output.suffix.lower() if args.output else ""
    if suffix in PROGRAM_SUFFIXES + WEIGHT_SUFFIXES and suffix not in TEXT_SUFFIXES:
        parser.error(f"-o writes text IR, not a {suffix} file: name it FILE.pir")
    if (args.lower or args.plan) and args.program:
        parser.check_distinct([args.output], [Path(args.program)])
    return args
