"""pir-compile: writes a compiled file."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from pir.api import build, load
from pir.base.files import check_writable
from pir.cli.compiling import add_options, given_options
from pir.cli.shell import PROGRAM_HELP, Parser, guarded
from pir.executor import pirc
from pir.executor.executable import Executable
from pir.executor.options import Options


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: _compile(_arguments(argv)))


def _compile(args: argparse.Namespace) -> int:
    check_writable(args.output)
    if pirc.is_compiled_file(args.program):
        compiled = pirc.load(Path(args.program), quietly=True, **given_options(args))
        exe = Executable(compiled, compiled.options)
    else:
        exe = build(load(args.program), Options(**given_options(args)))
    exe.save(args.output)
    return 0


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(
        "pir-compile", "Compile a program to one file, which pir-run and pir.load_executable start at once."
    )
    parser.add_argument(
        "program", metavar="PROGRAM", help=f"{PROGRAM_HELP}; or a compiled file, to bring it up to date"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.pirc", help="the file to write")
    add_options(parser)
    args = parser.parse(argv)
    if args.output.suffix.lower() != ".pirc":
        parser.error(f"-o writes a compiled file: name it {args.output.stem or 'FILE'}.pirc")
    return args
