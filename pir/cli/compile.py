"""pir-compile: writes a compiled file, or a library for C."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pir.api import build, load
from pir.base.files import check_writable
from pir.cli.compiling import add_options, checked, given_options
from pir.cli.shell import PROGRAM_HELP, Parser, guarded
from pir.errors import LoadError, Place
from pir.executor import pirc
from pir.executor.attachments import Attachments, read_file
from pir.executor.compiled import FIRST_FIT
from pir.executor.executable import Executable
from pir.executor.export.platforms import TARGETS, is_library
from pir.executor.options import Options
from pir.executor.source import Source


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: _compile(_arguments(argv)))


def _compile(args: argparse.Namespace) -> int:
    check_writable(args.output)
    given = given_options(args)
    if args.written:
        given["written"] = tuple(tuple(pair.split("=", 1)) for pair in args.written)
    library = {"target": args.target, "cpu": args.cpu, "prefix": args.prefix}
    metadata = args.metadata and _read_metadata(args.metadata)
    files: dict[str, bytes | Path] = dict(map(_named_path, args.file))
    if pirc.is_compiled_file(args.program):
        compiled = pirc.load(Path(args.program), quietly=True, **given)
        files = {**compiled.source.attachments, **files}
        Executable(compiled, compiled.options).save(args.output, metadata=metadata, files=files, **library)
        return 0
    attachments = Attachments().replaced(metadata, files)  # what is wrong with them shows before the compilation
    if is_library(args.output):
        from pir.executor.export.library import export

        source = replace(Source.of(load(args.program)), attachments=attachments)
        export(source, Options(**given), FIRST_FIT, args.output, **library)
    else:
        build(load(args.program), Options(**given)).save(args.output, metadata=metadata, files=attachments)
    return 0


def _named_path(text: str) -> tuple[str, Path]:
    name, equals, path = text.partition("=")
    return (name, Path(path)) if equals else (Path(text).name, Path(text))


def _read_metadata(path: Path) -> dict[str, Any]:
    try:
        metadata = json.loads(read_file(path))
    except (ValueError, RecursionError) as error:
        raise LoadError(f"the metadata is not JSON: {error}", Place(str(path))) from None
    if not isinstance(metadata, dict):
        raise LoadError("the metadata must be a JSON object, in braces", Place(str(path)))
    return metadata


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(
        "pir-compile",
        "Compile a program to one file, which pir-run and pir.load_executable start at once; or to a library for C.",
    )
    add = parser.add_argument
    add("program", metavar="PROGRAM", help=f"{PROGRAM_HELP}; or a compiled file")
    files = "a compiled file (.pirc), or a library (.so, .dylib or .dll) with its header beside it"
    add("-o", "--output", type=Path, required=True, metavar="FILE", help=files)
    pair = checked(str, lambda text: "=" in text, "of the form INPUT=OUTPUT")
    add("--written", type=pair, action="append", metavar="INPUT=OUTPUT", help="write that output into that input")
    add("--metadata", type=Path, metavar="FILE.json", help="store this JSON object with the program")
    add("--file", action="append", default=[], metavar="[NAME=]PATH", help="store a file, such as a tokenizer")
    add_options(parser)

    add = parser.add_argument_group("for a library").add_argument
    add("--target", help=f"{', '.join(TARGETS)}; default: this machine")
    add("--cpu", metavar="LEVEL", help="such as x86-64-v2; default: native, or with --target one that most CPUs have")
    add("--prefix", help="what the names in C start with; default: pir")

    args = parser.parse(argv)
    if not is_library(args.output):
        if args.output.suffix.lower() != ".pirc":
            stem = args.output.stem or "FILE"
            parser.error(f"-o writes a compiled file: name it {stem}.pirc; or a library: name it .so, .dylib or .dll")
        if (args.target, args.cpu, args.prefix) != (None, None, None):
            parser.error("--target, --cpu and --prefix are for a library: name it .so, .dylib or .dll")
    written = [pair.partition("=")[0] for pair in args.written or ()]
    if len(set(written)) < len(written):
        parser.error("--written names an input twice")
    if len(dict(map(_named_path, args.file))) < len(args.file):
        parser.error("--file gives two files one name; name them, as in --file NAME=PATH")
    return args
