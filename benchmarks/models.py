"""Real models as whole processes, beside ONNX Runtime: the first result, resident memory, warm time and sharing.

It reads /proc, so it runs on Linux.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

MIB = 1 << 20
STARTS, SHARERS = 3, 8


def open_model(engine: str, path: str, threads: int) -> tuple[Callable[[Any], Any], Any]:
    """What runs it, and pir's executable."""
    if engine == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it takes a core from pir's turn
        session = onnxruntime.InferenceSession(path, options)
        return lambda inputs: session.run(None, inputs), None
    import pir

    exe = pir.load_executable(path, threads) if engine == "compiled" else pir.compile(pir.load(path), threads=threads)
    return exe.run, exe


def kernel_figure(file: str, name: str) -> int:
    """In bytes."""
    return next(int(row.split()[1]) for row in Path(file).read_text().splitlines() if row.startswith(f"{name}:")) << 10


def serve(engine: str, path: str, threads: int) -> None:
    """Answers each line, which may name new inputs and a file for the first output, with the figures of one run."""
    run, exe = open_model(engine, path, threads)
    for line in sys.stdin:
        source, target = json.loads(line)
        if source:
            inputs = dict(np.load(source))
        start = time.perf_counter()
        first = run(inputs)[0]
        figures = {"seconds": time.perf_counter() - start, "now": time.time()}
        figures["resident"] = kernel_figure("/proc/self/status", "VmHWM")
        if target:
            np.save(target, first)
        del first
        print(json.dumps(figures | (vars(exe.memory_stats()) if exe else {})), flush=True)


class Worker:
    def __init__(self, engine: str, path: Path, threads: int) -> None:
        self.started = time.time()
        command = [sys.executable, __file__, "--serve", engine, str(path), str(threads)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def run(self, source: Path | None = None, target: Path | None = None) -> dict[str, float]:
        assert self.process.stdout
        print(json.dumps([path and str(path) for path in (source, target)]), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.process.args!r} ended")
        return json.loads(line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()


def first_result(engine: str, path: Path, threads: int, inputs: Path) -> float:
    with Worker(engine, path, threads) as worker:
        return worker.run(inputs)["now"] - worker.started


def starts(files: dict[str, Path], threads: int, inputs: Path, scratch: Path) -> list[float]:
    """Seconds: for pir with an empty cache, and then the best of several for each engine, which take turns."""
    os.environ["PIR_CACHE_DIR"] = tempfile.mkdtemp(dir=scratch)
    cold = first_result("pir", files["pir"], threads, inputs)
    rounds = [[first_result(engine, path, threads, inputs) for engine, path in files.items()] for _ in range(STARTS)]
    return [cold, *map(min, zip(*rounds, strict=True))]


def warm_runs(files: dict[str, Path], threads: int, sets: list[Path], scratch: Path, seconds: float) -> list[Any]:
    """For each set of inputs: each engine's fastest run, and its peak resident size so far."""
    rows = []
    with ExitStack() as stack:
        workers = {engine: stack.enter_context(Worker(engine, path, threads)) for engine, path in files.items()}
        for inputs in sets:
            for engine, worker in workers.items():
                worker.run(inputs, scratch / f"{engine}.npy")
            *ours, theirs = (np.load(scratch / f"{engine}.npy") for engine in workers)
            if any(
                x.shape != theirs.shape or not np.linalg.norm(x - theirs) < 1e-3 * np.linalg.norm(theirs) for x in ours
            ):
                raise SystemExit(f"wrong result on {inputs}")
            turns, end = [], time.time() + seconds
            while len(turns) < 3 or time.time() < end:
                turns.append([worker.run() for worker in workers.values()])
            fastest = [min(run["seconds"] for run in runs) for runs in zip(*turns, strict=True)]
            rows.append((fastest, [run["resident"] for run in turns[-1]]))
    return rows


def sharing(path: Path, inputs: Path) -> list[float]:
    """In MiB: the weights, the summed PSS of several processes, and the weights plus 60 MiB and a run's peak for each."""
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker("compiled", path, 1)) for _ in range(SHARERS)]
        stats = [worker.run(inputs) for worker in workers][0]
        total = sum(kernel_figure(f"/proc/{worker.process.pid}/smaps_rollup", "Pss") for worker in workers)
    allowed = stats["weight_bytes"] + SHARERS * (60 * MIB + stats["peak_bytes"])
    return [stats["weight_bytes"] / MIB, total / MIB, allowed / MIB]


def main() -> None:
    import hub_models
    import meter
    from tables import print_table

    import pir

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help=f"any of {', '.join(hub_models.MODELS)}; default: all"
    )
    parser.add_argument(
        "--folder", type=Path, default=Path.home() / ".cache/pir-models", help="where the models are kept"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="how long the warm runs take turns")
    args = parser.parse_args()
    print(meter.machine())
    first, memory, times, shared = [], [], [], []
    for name in args.models or hub_models.MODELS:
        folder = hub_models.make(args.folder, name)
        model, sets = folder / "model.onnx", sorted(folder.glob("inputs_*.npz"))
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            scratch = Path(temporary)
            files = {"compiled": scratch / "model.pirc", "pir": model, "onnxruntime": model}
            os.environ["PIR_CACHE_DIR"] = ""
            pir.compile(pir.load(model)).save(files["compiled"])
            cold, compiled, warm, theirs = starts(files, args.threads, sets[0], scratch)
            first.append([name, theirs, compiled / theirs, warm / theirs, cold / theirs])
            for inputs, (seconds, sizes) in zip(
                sets, warm_runs(files, args.threads, sets, scratch, args.seconds), strict=True
            ):
                label = f"{name}, {inputs.stem.split('_')[-1]}"
                memory.append([label, sizes[2] / MIB, sizes[0] / sizes[2], sizes[1] / sizes[2]])
                times.append([label, seconds[2] * 1e3, seconds[0] / seconds[2], seconds[1] / seconds[2]])
            shared.append([name, *sharing(files["compiled"], sets[0])])
    ratios = ["compiled file", "model file"]
    print_table(
        "First result: ONNX Runtime's seconds, and pir's over that", ["model", "s", *ratios, "empty cache"], first
    )
    print_table("Peak resident size: ONNX Runtime's MiB, and pir's over that", ["model", "MiB", *ratios], memory)
    print_table("A warm run: ONNX Runtime's ms, and pir's over that", ["model", "ms", *ratios], times)
    print_table(
        f"{SHARERS} processes on one compiled file (MiB)", ["model", "weights", "summed PSS", "allowance"], shared
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        main()
