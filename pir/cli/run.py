"""pir-run: compiles a program and runs it."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pir.api import DEVICES, build, load
from pir.cli.arrays import npz_writer, on_host
from pir.cli.inputs import gather_inputs
from pir.cli.listing import info_lines, output_lines
from pir.cli.repeat import run_repeats
from pir.cli.shell import PROGRAM_HELP, Parser, guarded, printable
from pir.errors import InputError
from pir.executor.options import Options
from pir.files import Writer, check_writable, text_writer, write_files
from pir.units import parse_bytes


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: _run(_arguments(argv)))


def _run(args: argparse.Namespace) -> int:
    if args.info:
        _print(info_lines(args.program))
        return 0
    for path in filter(None, (args.output, args.stats, args.report)):
        check_writable(path)
    start = time.perf_counter()
    program = load(args.program)
    load_seconds = time.perf_counter() - start
    inputs = gather_inputs(args, program.inputs)

    options = Options(args.device, args.threads, args.level, args.memory_limit, args.inplace, args.check_leaks)
    start = time.perf_counter()
    exe = build(program, options)
    compile_seconds = time.perf_counter() - start
    outputs, run_seconds = run_repeats(exe, inputs, args.repeat, args.timeout, args.check_leaks)
    outputs, device = on_host(outputs), exe._compiled.device
    stats = asdict(exe.memory_stats()) | {
        "arena_bytes": device.arena_bytes,
        "arena_lower_bound_bytes": device.arena_lower_bound,
        "load_seconds": load_seconds,
        "compile_seconds": compile_seconds,
        "run_seconds": run_seconds,
    }

    files: dict[Path, Writer] = {}
    lines: list[str] = []
    if args.output:
        files[args.output] = npz_writer(outputs, program.outputs)
    else:
        lines += output_lines(outputs, program.outputs)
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


def _checked(convert: Callable[[str], Any], holds: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if holds(value := convert(text)):
                return value
        except (ValueError, InputError):
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    count = _checked(int, lambda n: n >= 1, "a positive integer")
    seconds = _checked(float, lambda s: s > 0, "a positive number of seconds")
    size = _checked(parse_bytes, lambda _: True, "a size such as 4096 or 512MiB")
    pair = _checked(str, lambda text: "=" in text, "of the form NAME=VALUE")

    parser = Parser("pir-run", "Compile a program and run it.")
    parser.epilog = "Exit status: 0 success; 1 the program, the inputs or the run failed; 2 wrong usage; 3 a leak."
    parser.add_argument("program", metavar="PROGRAM", help=PROGRAM_HELP)

    add = parser.add_argument_group("inputs and outputs").add_argument
    add("--inputs", type=Path, metavar="FILE.npz", help="inputs by name")
    add("--input", type=pair, action="append", default=[], metavar="NAME=VALUE", help="a number, a list or a FILE.npy")
    add("--random-inputs", action="store_true", help="make up the inputs that are not given")
    add("--shape", type=pair, action="append", default=[], metavar="NAME=2x3", help="the shape of a random input")
    add("--output", type=Path, metavar="FILE.npz", help="write the results as out0, out1, ... and do not print them")

    add = parser.add_argument_group("compiling and running").add_argument
    add("--device", choices=DEVICES, default="cpu", help="default: cpu")
    add("-O", dest="level", type=int, choices=(0, 1, 2), default=2, help="-O0, -O1, or the default, -O2")
    add("--threads", type=count, metavar="N", help="default: the cores that the process may use")
    add("--repeat", type=count, default=1, metavar="N", help="run N times")
    add("--no-inplace", dest="inplace", action="store_false", help="never write a result over a dead operand")
    add("--memory-limit", type=size, metavar="SIZE", help="fail a run that needs more, such as 512MiB")
    add("--timeout", type=seconds, metavar="SECONDS", help="stop a run that takes longer")

    add = parser.add_argument_group("looking inside").add_argument
    add("--info", action="store_true", help="list the inputs, the outputs and any unsupported ops, and do not run")
    add("--check-leaks", action="store_true", help="fail if a buffer outlives a run, or memory grows from run to run")
    add("--stats", type=Path, metavar="FILE.json", help="write the bytes and the seconds")
    add("--profile", action="store_true", help="print the slowest ops and the values alive at the peak")
    add("--report", type=Path, metavar="FILE.html", help="write a page on where the memory and the time went")

    args = parser.parse(argv)
    if args.shape and not args.random_inputs:
        parser.error("--shape needs --random-inputs")
    parser.check_distinct([args.output, args.stats, args.report], [Path(args.program), args.inputs])
    return args
