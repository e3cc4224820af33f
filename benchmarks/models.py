"""Public models as whole processes, beside ONNX Runtime: error, warm time, the first result and resident memory.

Each model is made once, and compiled once for each build of pir. Both are kept in its folder.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import hub_models
import meter
import numpy as np
from model_worker import Engine, Worker, WorkerError, kernel_figure
from tables import Cell, geometric_mean, print_table, ratio

from pir.executor.runtime.cpu.host import host
from pir.executor.store import cache, frozen

MIB, SHARERS = 1 << 20, 8
TABLES = ("error", "time", "avx2", "start", "memory", "model-file", "sharing")
USUAL = TABLES[:5]
"""`avx2` and `model-file` add a column to the other tables."""
THEIRS, OURS, AVX2, UNCOMPILED = "ONNX Runtime", "pir", "pir, no AVX-512", "pir, model file"
WITHOUT_AVX512 = {"PIR_CPU_FEATURES": "-avx512,-avxvnni", "OPENBLAS_CORETYPE": "Haswell"}
ROUNDING = 1e-3
"""Two float32 runs may differ by this much. Past it, and past twice ONNX Runtime's error, a result is wrong."""

Row = dict[str, float | None]
"""A figure for each engine."""


def compiled(folder: Path, label: str, environment: dict[str, str]) -> Engine:
    key = cache.key(frozen.build_id(), sorted(host().features), np.__version__)[:12]
    if not (path := folder / f"{label}-{key}.pirc").exists():
        for stale in folder.glob(f"{label}-*.pirc"):
            stale.unlink()
        code = "import sys; from pir.cli.compile import main; sys.exit(main())"
        command = [sys.executable, "-c", code, str(folder / "model.onnx"), "-o", str(path)]
        if subprocess.run(command, env=os.environ | environment).returncode:
            raise WorkerError("pir did not compile it")
    return Engine("pir", path, environment)


def exact_results(folder: Path, sets: list[Path], scratch: Path) -> list[Path]:
    """What ONNX Runtime makes of the same inputs with the float32 model."""
    paths = [inputs.with_name(f"{inputs.stem.replace('inputs', 'exact')}.npy") for inputs in sets]
    if not all(path.exists() for path in paths):
        model = hub_models.make(folder.parent, f"{folder.name.split('-')[0]}-fp32") / "model.onnx"
        with Worker(Engine("onnxruntime", model), 2) as worker:
            for inputs, path in zip(sets, paths, strict=True):
                np.savez(scratch / "inputs.npz", **hub_models.completed(dict(np.load(inputs))))
                worker.run(scratch / "inputs.npz", path)
    return paths


def error(found: np.ndarray, exact: np.ndarray) -> float:
    """The distance, relative to the length of `exact`. One export of the decoder has only the last token's logits."""
    found = found[:, -1:] if exact.ndim == found.ndim == 3 and exact.shape[1] == 1 else found
    if found.shape != exact.shape:
        return float("inf")
    return float(np.linalg.norm(found.astype(np.float64) - exact) / np.linalg.norm(exact))


class Comparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.tables = args, set(args.tables)
        self.figures: defaultdict[str, dict[str, Row]] = defaultdict(dict)
        """By table and by the row's label."""
        self.failures: list[str] = []

    def add(self, name: str) -> None:
        folder = hub_models.make(self.args.folder, name)
        model, sets = folder / "model.onnx", hub_models.input_sets(folder)
        with tempfile.TemporaryDirectory() as temporary:
            scratch, exact = Path(temporary), exact_results(folder, sets, Path(temporary))
            engines = {THEIRS: Engine("onnxruntime", model), OURS: compiled(folder, "host", {})}
            if "avx2" in self.tables and "avx512f" in host().features:
                engines[AVX2] = compiled(folder, "avx2", WITHOUT_AVX512)
            if self.args.prepare:
                return
            if "model-file" in self.tables:
                engines[UNCOMPILED] = Engine("pir", model, {"PIR_CACHE_DIR": str(scratch / "cache")})
            if "start" in self.tables:
                self.starts(name, {label: x for label, x in engines.items() if label != AVX2}, sets[0])
            if self.tables & {"error", "time", "memory"}:
                self.runs(name, engines, dict(zip(sets, exact, strict=True)), scratch)
            if "sharing" in self.tables:
                self.sharing(name, engines[OURS], sets[0])

    def starts(self, name: str, engines: dict[str, Engine], inputs: Path) -> None:
        """From the start of the process. The engines take turns, and the best counts."""

        def first_result(engine: Engine) -> float:
            with Worker(engine, self.args.threads) as worker:
                return worker.run(inputs)["now"] - worker.started

        cold = {"pir, empty cache": first_result(engines[UNCOMPILED])} if UNCOMPILED in engines else {}
        rounds = [[*map(first_result, engines.values())] for _ in range(self.args.starts)]
        self.figures["start"][name] = dict(zip(engines, map(min, zip(*rounds, strict=True)), strict=True)) | cold

    def runs(self, name: str, engines: dict[str, Engine], sets: dict[Path, Path], scratch: Path) -> None:
        """For each set of inputs: each engine's error, its fastest run, and its peak resident size so far."""
        with ExitStack() as stack:
            workers = {label: stack.enter_context(Worker(x, self.args.threads)) for label, x in engines.items()}
            for inputs, exact in sets.items():
                row, errors, turns = f"{name}, {inputs.stem.split('_')[-1]}", {}, []
                for label, worker in workers.items():
                    worker.run(inputs, scratch / "result.npy")
                    errors[label] = error(np.load(scratch / "result.npy"), np.load(exact))
                right = {label for label, found in errors.items() if found <= max(ROUNDING, 2 * errors[THEIRS])}
                self.failures += [f"{row}: the result of {label} is wrong" for label in workers if label not in right]
                least, end = (3, time.time() + self.args.seconds) if "time" in self.tables else (1, 0)
                while len(turns) < least or time.time() < end:
                    turns.append({label: worker.run() for label, worker in workers.items()})
                self.figures["error"][row] = {**errors}
                self.figures["time"][row] = {
                    label: 1e3 * min(turn[label]["seconds"] for turn in turns) if label in right else None
                    for label in workers
                }
                self.figures["memory"][row] = {
                    label: run["resident"] / MIB for label, run in turns[-1].items() if label != AVX2
                }

    def sharing(self, name: str, engine: Engine, inputs: Path) -> None:
        """The allowance is the weights, plus 60 MiB and a run's peak for each process."""
        with ExitStack() as stack:
            workers = [stack.enter_context(Worker(engine, 1)) for _ in range(SHARERS)]
            stats = [worker.run(inputs) for worker in workers][0]
            total = sum(kernel_figure(f"/proc/{worker.process.pid}/smaps_rollup", "Pss") for worker in workers)
        allowed = stats["weight_bytes"] + SHARERS * (60 * MIB + stats["peak_bytes"])
        row = {"weights": stats["weight_bytes"], "summed PSS": total, "allowance": allowed}
        self.figures["sharing"][name] = {label: nbytes / MIB for label, nbytes in row.items()}

    def print(self) -> None:
        shown = {table: rows for table, rows in self.figures.items() if table in self.tables}
        if rows := shown.get("error"):
            _print_errors(rows)
        if rows := shown.get("time"):
            _print_ratios("A warm run", "ms", rows, with_mean=True)
            if AVX2 in next(iter(rows.values())):
                print(
                    "\nONNX Runtime has no switch for AVX-512, so it uses AVX-512 in both columns. Only pir does without."
                )
        if rows := shown.get("start"):
            _print_ratios("First result", "s", rows)
        if rows := shown.get("memory"):
            _print_ratios("Peak resident size", "MiB", rows)
        if rows := shown.get("sharing"):
            title, header = f"{SHARERS} processes on one compiled file (MiB)", ["model", *next(iter(rows.values()))]
            print_table(title, header, ([name, *row.values()] for name, row in rows.items()))
        if self.failures:
            print("\n" + "\n".join(f"- {failure}" for failure in self.failures))


def _print_errors(rows: dict[str, Row]) -> None:
    """An error that is only float32's rounding gives no ratio."""
    labels, lines = list(next(iter(rows.values()))), list[list[Cell]]()
    for name, row in rows.items():
        theirs = row[THEIRS] if (row[THEIRS] or 0) > 1e-5 else None
        lines.append([name, *(f"{found:.2e}" for found in row.values()), *(ratio(row[x], theirs) for x in labels[1:])])
    header = ["model", *labels, *(label.replace("pir", "ratio") for label in labels[1:])]
    print_table("Relative distance from the float32 model in ONNX Runtime", header, lines)


def _print_ratios(title: str, unit: str, rows: dict[str, Row], with_mean: bool = False) -> None:
    labels = list(next(iter(rows.values())))[1:]
    ratios = {name: [ratio(row[label], row[THEIRS]) for label in labels] for name, row in rows.items()}
    lines: list[list[Cell]] = [[name, row[THEIRS], *ratios[name]] for name, row in rows.items()]
    if with_mean:
        lines.append([f"geometric mean of {len(rows)}", None, *map(geometric_mean, zip(*ratios.values(), strict=True))])
    print_table(f"{title}: ONNX Runtime's {unit}, and pir's over that", ["model", unit, *labels], lines)


def _names(word: str) -> list[str]:
    """A whole name; or a model or a form, for all the usual names with it."""
    names = [word] if hub_models.is_known(word) else [name for name in hub_models.NAMES if word in name.split("-")]
    if not names:
        raise argparse.ArgumentTypeError(f"{word!r} is no model and no form: try {', '.join(hub_models.NAMES)}")
    return names


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", type=_names, metavar="MODEL", help="such as minilm-int8, minilm or int8; default: all")
    add("--tables", nargs="+", choices=TABLES, default=USUAL, help=f"default: {' '.join(USUAL)}")
    add("--prepare", action="store_true", help="only make and compile the models, which needs no quiet machine")
    add("--folder", type=Path, default=Path.home() / ".cache/pir-models", help="where the models are kept")
    add("--threads", type=int, default=2)
    add("--seconds", type=float, default=2, help="how long the warm runs take turns")
    add("--starts", type=int, default=2, help="how many starts each runtime gets")
    args = parser.parse_args()
    print(meter.machine())
    comparison = Comparison(args)
    for name in dict.fromkeys(name for names in args.models or [hub_models.NAMES] for name in names):
        print(name, file=sys.stderr, flush=True)
        try:
            comparison.add(name)
        except (WorkerError, ImportError, subprocess.CalledProcessError) as failure:
            comparison.failures.append(f"{name} is left out: {failure}")
    comparison.print()
    return int(bool(comparison.failures))


if __name__ == "__main__":
    sys.exit(main())
