"""examples/chat.py's model beside llama.cpp's own programs, on the same GGUF files, each in fresh processes.

llama.cpp must be built for this CPU: conda-forge's build is for SSE3, and several times slower. A file that is missing
from --folder is made from the hub's model by llama-quantize. Both engines keep their caches in float16. pir's figures
include sampling, and llama.cpp's do not. It needs Linux.
"""

from __future__ import annotations

import argparse
import json
import os
import pydoc_data.topics
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf_model
import meter
from language_worker import CONVERSATIONS, PROMPT, SHORT_PROMPT, SHORT_STEPS, STEPS
from own_definitions import DEFINITIONS
from tables import Cell, print_table, ratio

WORKER, MIB = Path(__file__).with_name("language_worker.py"), 1 << 20
Rows = list[list[Cell]]


class Race:
    """Each public method measures one part on one file, and gives rows of its table."""

    def __init__(self, path: Path, args: argparse.Namespace) -> None:
        self.path, self.args, self.name = path, args, path.stem

    def _pir(self, part: str, *arguments: Any, is_compiled: bool = True) -> Any:
        path = self._pir("compiled", is_compiled=False) if is_compiled else str(self.path)
        return meter.fresh_process(WORKER, [json.dumps([part, path, self.args.threads, *arguments])], self.args.threads)

    def _llama(self, tool: str, *arguments: Any) -> tuple[str, int | None]:
        """What one of llama.cpp's programs prints, and its peak memory; nothing if it is not there."""
        if not (program := shutil.which(f"llama-{tool}", path=self.args.llama)):
            return "", None
        command = [*map(str, [program, "-m", self.path, "-t", self.args.threads, *arguments])]
        cores = meter.cores()[: self.args.threads]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        with subprocess.Popen(command, preexec_fn=lambda: os.sched_setaffinity(0, cores), **pipes) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise meter.MeasureError(f"llama-{tool} failed: {output.strip()[-300:]}")
        return output, usage.ru_maxrss << 10

    def _records(self, tool: str, *arguments: Any) -> list[dict[str, Any]]:
        return [json.loads(line) for line in re.findall(r'\{".*\}', self._llama(tool, *arguments)[0])]

    def features(self) -> str:
        output, _ = self._llama("perplexity", "-c", 8, "-b", 8, "--chunks", 1, "-p", "a " * 20)
        found = re.search(r"system_info.*?CPU : (.*)", output)
        return " ".join(re.findall(r"(\w+) = 1", found[1])) if found else ""

    def speed(self) -> Rows:
        ours = self._pir("speed", self.args.tries)
        # llama.cpp gets the better of its two kinds of attention.
        runs = self._records("bench", "-p", PROMPT, "-n", STEPS, "-r", self.args.tries, "-fa", "0,1", "-o", "jsonl")
        theirs = [
            max((max(run["samples_ts"]) for run in runs if run[key]), default=None) for key in ("n_gen", "n_prompt")
        ]
        labels = f"decoding {STEPS}", f"a prompt of {PROMPT}"
        return [[f"{self.name}, {label}", a, b, ratio(a, b)] for label, a, b in zip(labels, ours, theirs, strict=True)]

    def batch(self) -> Rows:
        ours, context = self._pir("batch", self.args.tries), 2 * CONVERSATIONS * SHORT_PROMPT
        counts = ",".join([str(CONVERSATIONS)] * self.args.tries)
        sizes = "-c", context, "-npp", SHORT_PROMPT, "-ntg", SHORT_STEPS, "-npl", counts, "--output-format", "jsonl"
        runs = [run for flash in ("off", "on") for run in self._records("batched-bench", *sizes, "-fa", flash)]
        theirs = max((run["speed_tg"] for run in runs), default=None)
        return [[self.name, ours, theirs, ratio(ours, theirs)]]

    def resume(self) -> Rows:
        return [[self.name, *(1000 * time for time in self._pir("resume", self.args.tries))]]

    def memory(self) -> Rows:
        ours, bare = (self._pir("memory", with_tokenizer) for with_tokenizer in (True, False))
        _, theirs = self._llama("bench", "-p", 0, "-n", 0, "-pg", f"{PROMPT},{STEPS}", "-r", 1, "--no-warmup")
        return [[self.name, ours / MIB, bare / MIB, ratio(theirs, MIB), ratio(ours, theirs), ratio(bare, theirs)]]

    def perplexity(self) -> Rows:
        with tempfile.TemporaryDirectory() as folder:
            if (text := self.args.text) is None:
                text = Path(folder, "text")
                topics = pydoc_data.topics.topics
                text.write_text(" ".join(" ".join(topics[name] for name in sorted(topics)).split()), encoding="utf-8")
            ours = self._pir("perplexity", str(text), self.args.chunks, is_compiled=False)
            sizes = "-c", PROMPT, "-b", PROMPT, "--chunks", self.args.chunks
            found = re.search(r"PPL = ([\d.]+)", self._llama("perplexity", "-f", text, "--no-escape", *sizes)[0])
        if not found:
            return [[self.name, f"{ours:.3f}", None, None]]
        return [[self.name, f"{ours:.3f}", f"{float(found[1]):.3f}", f"{ours / float(found[1]):.4f}"]]

    def own(self) -> Rows:
        figures = {"the example": self._pir("speed", self.args.tries)}
        figures |= {name: self._pir("own", self.args.tries, name, is_compiled=False) for name in DEFINITIONS}
        decoding, prompt = figures["the example"]
        return [[f"{self.name}, {name}", a, a / decoding, b, b / prompt] for name, (a, b) in figures.items()]


BESIDE = ["pir", "llama.cpp", "pir / llama.cpp"]
PARTS: dict[str, tuple[Callable[[Race], Rows], str, list[str]]] = {
    "speed": (Race.speed, "Tokens a second", BESIDE),
    "batch": (Race.batch, f"Tokens a second, decoding {CONVERSATIONS} conversations at once", BESIDE),
    "resume": (
        Race.resume,
        f"Milliseconds for a token after {PROMPT}",
        ["within a turn", "first of a resumed turn", "first without the cache"],
    ),
    "memory": (
        Race.memory,
        f"Peak resident MiB, for a prompt of {PROMPT} and {STEPS} more tokens; pir starts from a compiled file",
        ["pir", "with no tokenizer", "llama.cpp", "pir / llama.cpp", "with no tokenizer"],
    ),
    "perplexity": (Race.perplexity, "Perplexity", BESIDE),
    "own": (Race.own, "Other definitions, in tokens a second", ["decoding", "/ example", "prompt", "/ example"]),
}


def files(args: argparse.Namespace) -> list[Path]:
    quantiser = shutil.which("llama-quantize", path=args.llama)
    return args.files or [
        gguf_model.make(args.folder, size, kind, quantiser) for size in args.sizes for kind in args.types
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default. own is measured on the first file only")
    add("--folder", type=Path, default=Path.home() / ".cache/pir-models", help="where the models are kept")
    add("--sizes", nargs="+", choices=gguf_model.MODELS, default=[*gguf_model.MODELS])
    add("--types", nargs="+", default=["q4_k_m", "q8_0"])
    add("--files", nargs="+", type=Path, help="GGUF files to take instead; the compiled files are put beside them")
    add("--llama", help="the folder of llama.cpp's programs, if they are not on the PATH")
    add("--threads", type=int, default=2)
    add("--tries", type=int, default=2, help="the best figure counts")
    add("--text", type=Path, help="for the perplexity; by default, the help topics of this Python")
    add("--chunks", type=int, default=4, help=f"how many runs of {PROMPT} tokens of it to take")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")

    try:
        races = [Race(path, args) for path in files(args)]
        features = races[0].features()
        print(f"{meter.machine()}; {args.threads} threads; llama.cpp: {features or 'not found'}")
        if features and "AVX2" not in features and " avx2 " in Path("/proc/cpuinfo").read_text():
            print("\nThis llama.cpp was not built for this CPU, so its speeds are no fair comparison.")
        for name in args.parts or PARTS:
            measure, title, header = PARTS[name]
            print_table(
                title, ["", *header], [row for race in races[: 1 if name == "own" else None] for row in measure(race)]
            )
    except (meter.MeasureError, FileNotFoundError) as error:
        sys.exit(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
