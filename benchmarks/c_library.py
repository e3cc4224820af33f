"""The sizes of libraries for C, and the first token of the 4-bit SmolLM2-135M beside llama.cpp's own program.

pir runs examples/library/generate.c. Each time is that of a fresh process, from its start to its first output, with the
files in the system's cache. It needs Linux and cc; llama.cpp's programs are looked for in --llama, or on the PATH.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import gguf_model
import hub_models
import meter
from generation import ANSWER, EXAMPLE, MIB, TEXT
from model_worker import kernel_figure
from tables import Cell, print_table, ratio

import pir

EXAMPLES = EXAMPLE.parent
COUNT = 400
"""Enough tokens that a process is still there when its memory is read."""


class Start(NamedTuple):
    seconds: float
    resident: int


def small_sizes(folder: Path) -> list[list[Cell]]:
    rows: list[list[Cell]] = []
    for name in ("collatz", "newton", "attention"):
        pir.compile(pir.load(EXAMPLES / f"{name}.pir")).save(path := folder / f"lib{name}.so")
        rows.append([f"examples/{name}.pir", path.stat().st_size / 1000, None])
    return rows


def build_generate(model: Path, folder: Path) -> Path:
    """The example, with no token that ends it."""
    sys.path.append(str(EXAMPLES / "library"))
    import prepare

    prepare.prepare(model, folder, [])
    flags = [f"-I{folder}", f"-L{folder}", "-lgenerate", f"-Wl,-rpath,{folder}"]
    subprocess.run(["cc", "-O2", EXAMPLES / "library" / "generate.c", *flags, "-o", folder / "generate"], check=True)
    return folder / "generate"


def first_token(command: Sequence[object], threads: int) -> Start:
    cores, begun = meter.cores(), time.perf_counter()
    os.sched_setaffinity(0, cores[:threads])  # a hook in the child would make it a fork of this large process
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command)], bufsize=0, **pipes) as process:
        try:
            text = process.stdout.read(1)
            seconds = time.perf_counter() - begun
            resident = kernel_figure(f"/proc/{process.pid}/status", "VmHWM") if text else 0
            while len(text) < len(ANSWER) and (more := process.stdout.read(1)):
                text += more
        finally:
            process.kill()
            os.sched_setaffinity(0, cores)
    if text != ANSWER.encode():
        raise meter.MeasureError(f"{command[0]} continues {TEXT!r} with {text!r}")
    return Start(seconds, resident)


def print_starts(commands: dict[str, list[object]], threads: int, rounds: int) -> None:
    starts: dict[str, list[Start]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            starts[name].append(first_token(command, threads))

    def row(label: str, figure: str, unit: float) -> list[Cell]:
        cells = [min(getattr(start, figure) for start in taken) / unit for taken in starts.values()]
        return [label, *cells, ratio(cells[0], min(cells[1:], default=None))]

    rows = [row("milliseconds", "seconds", 1e-3), row("peak resident MiB", "resident", MIB)]
    print_table("To the first token", ["", *commands, "pir / the better"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, default=Path.home() / ".cache/pir-models", help="where the models are kept")
    add("--llama", help="the folder of llama-completion and llama-quantize")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=7, help="the programs take turns this often, and the best figure counts")
    add("--small", action="store_true", help="leave out the language model")
    args = parser.parse_args()

    print(f"{meter.machine()}; {args.threads} threads")
    with tempfile.TemporaryDirectory(prefix="pir-library-") as name:
        folder = Path(name)
        sizes, header = small_sizes(folder), ["", "library, KB", "weights' file, MiB"]
        if args.small:
            print_table("Sizes", header, sizes)
            return 0
        from tokenizers import Tokenizer

        model = hub_models.make(args.folder, "smol-genai4")
        program, tokens = (
            build_generate(model, folder),
            Tokenizer.from_file(str(model / "tokenizer.json")).encode(TEXT).ids,
        )
        code, weights = ((folder / f"libgenerate{suffix}").stat().st_size for suffix in (".so", ".weights"))
        print_table("Sizes", header, [*sizes, ["SmolLM2-135M, with its sampling loop", code / 1000, weights / MIB]])

        commands: dict[str, list[object]] = {"pir": [program, folder / "vocabulary.bin", COUNT, 0, *tokens]}
        completion, quantize = (shutil.which(f"llama-{tool}", path=args.llama) for tool in ("completion", "quantize"))
        if completion and quantize:
            lean = "-c 512 --temp 0 --ignore-eos --no-warmup --no-display-prompt -no-cnv -fit off -dev none".split()
            gguf = gguf_model.make(args.folder, "135m", "q4_0", quantize)
            llama = [completion, "-m", gguf, "-p", TEXT, "-n", COUNT, "-t", args.threads]
            commands |= {"llama.cpp Q4_0": [*llama, *lean], "with --no-repack": [*llama, *lean, "--no-repack"]}
        else:
            print("\n- llama.cpp is left out: llama-completion and llama-quantize were not found")
        print_starts(commands, args.threads, args.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
