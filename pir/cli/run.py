"""pir-run: compiles a program and runs it."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pir.api import build, load
from pir.base.files import Writer, check_writable, text_writer, write_files
from pir.cli.arrays import item_parts, npz_writer, on_host
from pir.cli.compiling import add_options, checked, count, given_options
from pir.cli.inputs import gather_inputs
from pir.cli.listing import output_lines, tensor_line
from pir.cli.repeat import run_repeats
from pir.cli.shell import PROGRAM_HELP, Parser, guarded, printable
from pir.executor import pirc
from pir.executor.executable import Executable, parts_of
from pir.executor.options import Options
from pir.executor.source import Source


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: _run(_arguments(argv)))


def _run(args: argparse.Namespace) -> int:
    if args.info:
        from pir.cli.info import info_lines

        _print(info_lines(args.program))
        return 0
    if args.metadata or args.file is not None:
        attachments = pirc.attachments_of(Path(args.program).expanduser())
        if args.metadata:
            print(attachments.json().decode())
        else:
            content = attachments.named(args.file)
            sys.stdout.buffer.write(content)
        return 0
    for path in filter(None, (args.output, args.stats, args.report)):
        check_writable(path)
    start, compile_seconds = time.perf_counter(), 0.0
    if pirc.is_compiled_file(args.program):
        compiled = pirc.load(Path(args.program).expanduser(), **given_options(args))
        exe, load_seconds = Executable(compiled, compiled.options), time.perf_counter() - start
        inputs = gather_inputs(args, exe.inputs, lambda: compiled.source)
    else:
        program = load(args.program)
        load_seconds = time.perf_counter() - start
        inputs = gather_inputs(args, program.inputs, lambda: Source.of(program))
        start = time.perf_counter()
        exe = build(program, Options(**given_options(args)))
        compile_seconds = time.perf_counter() - start
    items: dict[str, Any] = {}

    def take(name: str, item: Any) -> None:
        if args.output:
            return items.update(item_parts(name, item))
        for part in item_parts(name, item):
            print(printable(tensor_line(*part)), flush=True)

    outputs, run_seconds = run_repeats(exe, inputs, args.repeat, args.timeout, take)
    outputs, code = on_host(outputs), parts_of(exe)[0].artifact.code
    stats = asdict(exe.memory_stats()) | {
        "arena_bytes": code.arena_bytes if code else 0,
        "arena_lower_bound_bytes": code.arena_lower_bound if code else 0,
        "load_seconds": load_seconds,
        "compile_seconds": compile_seconds,
        "run_seconds": run_seconds,
    }

    files: dict[Path, Writer] = {}
    lines: list[str] = []
    if args.output:
        files[args.output] = npz_writer(outputs, exe.outputs, items)
    else:
        lines += output_lines(outputs, exe.outputs)
    if args.stats:
        files[args.stats] = text_writer(json.dumps(stats, indent=2) + "\n")
    if args.report or args.profile:
        from pir.cli.page import render_page
        from pir.cli.summary import profile_lines, summarise

        summary = summarise(args.program, exe, inputs, stats)
        if args.profile:
            lines += profile_lines(summary)
        if args.report:
            files[args.report] = text_writer(render_page(summary))
    write_files(files)
    _print(lines)
    return 0


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    seconds = checked(float, lambda s: s > 0, "a positive number of seconds")
    pair = checked(str, lambda text: "=" in text, "of the form NAME=VALUE")

    parser = Parser("pir-run", "Compile a program and run it.")
    parser.epilog = "Exit status: 0 success; 1 the program, the inputs or the run failed; 2 wrong usage; 3 a leak."
    parser.add_argument("program", metavar="PROGRAM", help=f"{PROGRAM_HELP}; or a compiled file (.pirc)")

    add = parser.add_argument_group("inputs and outputs").add_argument
    add("--inputs", type=Path, metavar="FILE.npz", help="inputs by name")
    add("--input", type=pair, action="append", default=[], metavar="NAME=VALUE", help="a number, a list or a FILE.npy")
    add("--random-inputs", action="store_true", help="make up the inputs that are not given")
    add("--shape", type=pair, action="append", default=[], metavar="NAME=2x3", help="the shape of a random input")
    add("--output", type=Path, metavar="FILE.npz", help="write the results as out0, out1, ... and do not print them")

    add_options(parser)
    add = parser.add_argument_group("running").add_argument
    add("--repeat", type=count, default=1, metavar="N", help="run N times")
    add("--timeout", type=seconds, metavar="SECONDS", help="stop a run that takes longer")

    add = parser.add_argument_group("looking inside").add_argument
    add("--info", action="store_true", help="list the inputs, the outputs and any unsupported ops, and do not run")
    add("--metadata", action="store_true", help="print a compiled file's metadata as JSON, and do not run")
    add("--file", metavar="NAME", help="copy a file out of a compiled file to standard output, and do not run")
    add("--stats", type=Path, metavar="FILE.json", help="write the bytes and the seconds")
    add(
        "--profile",
        action="store_true",
        help="print the time of each kind of op, the slowest ops, and the values alive at the peak",
    )
    add("--report", type=Path, metavar="FILE.html", help="write a page on where the memory and the time went")

    args = parser.parse(argv)
    if args.shape and not args.random_inputs:
        parser.error("--shape needs --random-inputs")
    if sum((args.info, args.metadata, args.file is not None)) > 1:
        parser.error("give only one of --info, --metadata and --file")
    parser.check_distinct([args.output, args.stats, args.report], [Path(args.program), args.inputs])
    return args
