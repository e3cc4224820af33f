"""Generates text with the 4-bit SmolLM2-135M in pir, llama.cpp and ONNX Runtime GenAI, each in fresh processes.

pir runs the loop of examples/generate.py from a compiled file. llama.cpp needs `pip install gguf llama-cpp-python`, which
builds it for this CPU; conda-forge's build is for SSE3, and several times slower. Its file is made by llama-quantize, of any build.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import gguf_model
import hub_models
import meter
import numpy as np
from generation_worker import LONG, LONGEST, SHORT, STEPS
from tables import Cell, print_table, ratio

import pir
from pir.executor.runtime.cpu.host import host
from pir.executor.store import cache, frozen

HERE, MIB = Path(__file__).parent, 1 << 20
EXAMPLE = HERE.parent / "examples" / "generate.py"
TITLES = {"pir": "pir", "llama": "llama.cpp Q4_0", "genai": "ONNX Runtime GenAI"}
PACKAGES = {"llama": "llama_cpp", "genai": "onnxruntime_genai"}
TEXT, ANSWER = "Monday, Tuesday, Wednesday, Thursday,", " Friday, Saturday"
"""An engine that does not continue so gives no figures."""


def compiled(folder: Path) -> Path:
    """The example's program, with no token that ends it. It is compiled once for each build of pir."""
    key = cache.key(frozen.build_id(), sorted(host().features), np.__version__, EXAMPLE.read_bytes())[:12]
    if not (path := folder / f"generate-{key}.pirc").exists():
        for stale in folder.glob("generate-*.pirc"):
            stale.unlink()
        sys.path.append(str(EXAMPLE.parent))
        import generate

        pir.compile(generate.generation_program(folder / "model.onnx", generate.read_config(folder), [])).save(path)
    return path


def cache_bytes(folder: Path) -> int:
    """Of the float32 keys and values of `LONGEST` tokens."""
    sizes = json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]
    return 2 * 4 * LONGEST * sizes["num_hidden_layers"] * sizes["num_key_value_heads"] * sizes["head_size"]


def print_figures(taken: dict[str, dict[str, list[Any]]], folder: Path) -> None:
    def row(label: str, figure: str, ours: str = "") -> list[Cell]:
        cells = [max(taken[name][ours or figure if name == "pir" else figure], default=None) for name in TITLES]
        return [label, *cells, ratio(cells[0], max(filter(None, cells[1:]), default=None))]

    rates = [
        row(f"decoding {STEPS} after a prompt of {SHORT}", "decode"),
        row("the same, with pir sampling from the top 40", "decode", ours="sampling"),
        row(f"a prompt of {LONG}", "prefill"),
        row(f"decoding at {LONGEST:,}", "long"),
    ]
    print_table("Tokens a second", ["", *TITLES.values(), "pir / the faster"], rates)
    resident = [ratio(min(taken[name]["resident"], default=None), MIB) for name in TITLES]
    memory: list[Cell] = ["peak resident", *resident, ratio(resident[0], resident[1])]
    print_table(f"MiB, up to a prompt of {LONG}", ["", *TITLES.values(), "pir / llama.cpp"], [memory])
    if (ours := taken["pir"])["peak"]:
        rows: list[list[Cell]] = [
            ["the keys and values at the end, MiB", cache_bytes(folder) / MIB],
            ["peak_bytes, MiB", ours["peak"][0] / MIB],
            ["tokens at which the cache moves to a larger block", str(ours["moves"][0])],
            ["what those moves copy, MiB a token", ours["copied"][0] / MIB],
        ]
        print_table(f"pir, decoding to {LONGEST:,} tokens", ["", "pir"], rows)


def main() -> int:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, default=Path.home() / ".cache/pir-models", help="where the models are kept")
    add("--llama", help="the folder of llama-quantize, if that is not on the PATH")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=2, help="the engines take turns this often, and the best figure counts")
    add("--tries", type=int, default=3, help="the same within each process")
    add("--peers", nargs="*", choices=PACKAGES, default=[*PACKAGES])
    add("--short", action="store_true", help=f"leave out the figures at {LONGEST:,} tokens")
    args = parser.parse_args()

    folder = hub_models.make(args.folder, "smol-genai4")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    peers = [name for name in args.peers if importlib.util.find_spec(PACKAGES[name])]
    notes = [
        f"{TITLES[name]} is left out: {PACKAGES[name]} is not installed" for name in args.peers if name not in peers
    ]
    paths = {"pir": compiled(folder)} | dict.fromkeys(peers, folder)
    if "llama" in peers:
        try:
            paths["llama"] = gguf_model.make(
                args.folder, "135m", "q4_0", shutil.which("llama-quantize", path=args.llama)
            )
        except FileNotFoundError as error:
            notes.append(f"{TITLES['llama']} is left out: {error}")
            del paths["llama"]
    taken: dict[str, dict[str, list[Any]]] = {name: defaultdict(list) for name in TITLES}
    failed = False
    for wanted in ["usual"] * args.rounds + ["longest"] * (not args.short):
        for name, path in paths.copy().items():
            arguments = [name, path, args.threads, wanted, tokenizer.encode(TEXT).ids, args.tries]
            try:
                figures = meter.fresh_process(HERE / "generation_worker.py", arguments, args.threads)
                if wanted == "usual" and not (answer := tokenizer.decode(figures["answer"])).startswith(ANSWER):
                    raise meter.MeasureError(f"it continues {TEXT!r} with {answer!r}")
            except meter.MeasureError as error:
                notes.append(f"{TITLES[name]} failed: {error}")
                failed, figures = True, {}
                del paths[name]
            for key, figure in figures.items():
                taken[name][key].append(figure)
    print(f"{meter.machine()}; {args.threads} threads")
    print_figures(taken, folder)
    print(*(f"\n- {note}" for note in notes), sep="")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
