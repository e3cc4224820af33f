"""Takes one figure of one case on one runtime. `run.py` starts it, in a fresh process each time."""

from __future__ import annotations

import argparse
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import meter
import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime sends telemetry by default

Inputs = dict[str, np.ndarray]
Model = Callable[[Inputs], list[Any]]


def load(runtime: str, folder: Path, inputs: Inputs, threads: int, inplace: bool) -> Model:
    """The case, loaded and compiled. It takes and gives NumPy arrays."""
    if runtime == "pir":
        import pir

        return pir.compile(pir.load(folder / "model.onnx"), threads=threads, inplace=inplace).run
    if runtime == "ort":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(str(folder / "model.onnx"), options, ["CPUExecutionProvider"])
        return lambda feeds: session.run(None, feeds)
    peer = importlib.import_module(f"peer_{runtime}")
    return peer.load(folder.name, dict(np.load(folder / "weights.npz")), inputs, threads)


def work(model: Model, inputs: Inputs) -> np.ndarray:
    """The work that is measured: one call, or one for each chunk of a stream, with the state fed back."""
    if "chunks" not in inputs:
        return model(inputs)[0]
    state, results = inputs["state"], np.empty(len(inputs["chunks"]), np.float32)
    for i, chunk in enumerate(inputs["chunks"]):
        probability, state = model({"input": chunk, "state": state, "sr": inputs["sr"]})
        results[i] = probability[0, 0]
    return results


def lower_bound(folder: Path, inputs: Inputs, threads: int, inplace: bool) -> int:
    """The most bytes live at once in pir's schedule: the peak when it is interpreted, with no arena."""
    from pir.api import build, load
    from pir.executor.options import Options

    executable = build(load(folder / "model.onnx"), Options(threads=threads, inplace=inplace, native_regions=False))
    work(executable.run, inputs)
    return executable.memory_stats().peak_bytes


def check(result: np.ndarray, expected: np.ndarray) -> None:
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        raise SystemExit(f"wrong result: {result.dtype}{result.shape}, not {expected.dtype}{expected.shape}")
    if not (np.allclose(result, expected, 1e-3, 1e-4) if result.dtype.kind == "f" else (result == expected).all()):
        raise SystemExit(f"wrong result: it is up to {np.abs(result - expected).max():.3g} from ONNX Runtime's")


def measure(figure: str, runtime: str, folder: Path, threads: int, inplace: bool, seconds: float) -> float | None:
    inputs = dict(np.load(folder / "inputs.npz"))
    if figure == "bound":
        return lower_bound(folder, inputs, threads, inplace)
    model = load(runtime, folder, inputs, threads, inplace)
    if figure == "expected":
        np.save(folder / "expected.npy", work(model, inputs))
        return None
    if figure == "memory":
        heap = meter.Meter()
        work(model, inputs)
        result = work(model, inputs)  # an arena may settle only in the second run
        value: float = heap.heap_peak()
    else:
        result = work(model, inputs)
        value = meter.age() if figure == "start" else meter.fastest(lambda: work(model, inputs), seconds)
    check(result, np.load(folder / "expected.npy"))
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=["expected", "time", "memory", "bound", "start"])
    parser.add_argument("runtime")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--no-inplace", dest="inplace", action="store_false")
    parser.add_argument("--seconds", type=float, default=1.0)
    meter.report(measure(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
