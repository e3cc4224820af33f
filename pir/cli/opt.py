"""pir-opt: runs passes on a program, and writes it as text IR."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from pir.dialects.program import Module
from pir.errors import PirError
from pir.executor.instructions import describe
from pir.executor.lower import lower
from pir.formats.load import load_module, parse_text
from pir.formats.text.printer import is_inline, print_module
from pir.passes.pipeline import run_passes
from pir.storage import write_weights


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pir-opt", description="Run passes on a program, and write it as text IR.")
    parser.add_argument("program", metavar="PROGRAM")
    parser.add_argument("-p", "--passes", default="", metavar="PASS,PASS...")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.pir")
    parser.add_argument("--split-input-file", action="store_true")
    parser.add_argument("--locations", action="store_true")
    parser.add_argument("--lower", action="store_true")
    args = parser.parse_args(argv)

    def render(module: Module) -> str:
        run_passes(module, [name for name in args.passes.split(",") if name])
        return describe(lower(module, inplace=True)) if args.lower else print_module(module, args.locations)

    status, line = 0, 1
    chunks = re.split(r"(?m)^// -----$", Path(args.program).read_text()) if args.split_input_file else [None]
    for index, chunk in enumerate(chunks):
        if index:
            print("// -----", flush=True)
        try:
            module = load_module(args.program) if chunk is None else parse_text(chunk, Path(args.program), line)
            text = render(module)
            if args.output is None:
                print(text, end="", flush=True)
            else:
                args.output.write_text(text)
                if large := {key: array for key, array in module.weights.items() if not is_inline(array)}:
                    write_weights(args.output.with_suffix(".safetensors"), large)
        except PirError as error:
            print(f"error: {error}", file=sys.stderr, flush=True)
            status = 1
        line += (chunk or "").count("\n")
    return status
