"""A process that holds one model in one runtime, and runs it when it is asked. It reads /proc, so it runs on Linux."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Engine(NamedTuple):
    runtime: str
    path: Path
    environment: dict[str, str] = {}


class WorkerError(Exception):
    pass


def open_model(runtime: str, path: str, threads: int) -> tuple[Callable[[Any], Any], Any]:
    """What runs it, and pir's executable."""
    if runtime == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it takes a core from pir's turn
        session = onnxruntime.InferenceSession(path, options)
        names = [port.name for port in session.get_inputs()]
        return lambda inputs: session.run(None, {name: inputs[name] for name in names}), None
    import pir

    exe = pir.load_executable(path, threads) if path.endswith(".pirc") else pir.compile(pir.load(path), threads=threads)
    return exe.run, exe


def kernel_figure(file: str, name: str) -> int:
    """In bytes."""
    return next(int(row.split()[1]) for row in Path(file).read_text().splitlines() if row.startswith(f"{name}:")) << 10


def serve(runtime: str, path: str, threads: int) -> None:
    """Answers each line, which may name new inputs and a file for the first output, with the figures of one run."""
    run, exe = open_model(runtime, path, threads)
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
    def __init__(self, engine: Engine, threads: int) -> None:
        self.engine, self.started = engine, time.time()
        command = [sys.executable, __file__, engine.runtime, str(engine.path), str(threads)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | engine.environment
        )

    def run(self, source: Path | None = None, target: Path | None = None) -> dict[str, float]:
        assert self.process.stdout
        print(json.dumps([path and str(path) for path in (source, target)]), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise WorkerError(f"{self.engine.runtime} ended on {self.engine.path.name}")
        return json.loads(line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], int(sys.argv[3]))
