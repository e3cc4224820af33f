"""Compares pir with PyTorch, JAX and ONNX Runtime on an NVIDIA GPU: the time of a warm run of each workload.

Each runtime gets a process of its own. A run starts with the tensors on the GPU and the scalar inputs wherever the
runtime likes them, and ends when the result is complete there. ONNX Runtime alone takes and gives host arrays. pir runs
with and without its single-kernel loops; JAX as it comes, without command buffers, and with its loops in them. No
runtime may use TF32. Results are checked against ONNX Runtime's on the CPU; the exit status is 1 if one is wrong.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

if any(importlib.util.find_spec(module) is None for module in ("onnx", "onnxruntime", "cupy")):
    sys.exit('This needs CuPy, ONNX and ONNX Runtime: pip install ".[bench,cuda12]", or ".[bench,cuda13]"')

import meter
import numpy as np
from cases import write_case
from measure import Inputs, check
from tables import Cell, print_table, ratio
from workloads import WORKLOADS

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime sends telemetry by default

PEERS = {"torch": ("PyTorch", "torch"), "jax": ("JAX", "jax"), "ort": ("ONNX Runtime", "onnxruntime")}
COMMAND_BUFFERS = "--xla_gpu_enable_command_buffer="
ALL_COMMANDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"
WAYS: dict[str, dict[str, dict[str, str]]] = {
    "pir": {"": {"PIR_CUDA_LOOP_KERNELS": "0"}, ", loop kernels": {"PIR_CUDA_LOOP_KERNELS": "1"}},
    "jax": {
        "": {},
        ", no command buffers": {"XLA_FLAGS": COMMAND_BUFFERS},
        ", loops in command buffers": {"XLA_FLAGS": COMMAND_BUFFERS + ALL_COMMANDS},
    },
}
"""The runtimes that run in several ways: what each adds to the label, and to the environment."""

Loaded = tuple[Callable[[], Any], Callable[[Any], np.ndarray]]
"""One run, and what brings its result to the host."""


class NoGpu(Exception):
    """A peer's build cannot use the GPU."""


def load_pir(folder: Path, inputs: Inputs) -> Loaded:
    import cupy

    import pir

    executable = pir.compile(pir.load(folder / "model.onnx"), device="cuda")
    feeds = {key: cupy.asarray(x) if x.ndim else x for key, x in inputs.items()}
    return lambda: executable.run(feeds)[0], cupy.asnumpy


def load_torch(folder: Path, inputs: Inputs) -> Loaded:
    import peer_torch
    import torch

    if not torch.cuda.is_available():
        raise NoGpu
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    # A program of scalars is left on the host, where PyTorch runs it many times faster.
    torch.set_default_device("cuda" if any(x.ndim for x in inputs.values()) else "cpu")
    weights = {key: torch.from_numpy(x).cuda() for key, x in np.load(folder / "weights.npz").items()}
    feeds = {key: torch.from_numpy(x).cuda() if x.ndim else torch.from_numpy(x) for key, x in inputs.items()}
    function = torch.inference_mode()(peer_torch.WORKLOADS[folder.name])
    torch.set_default_tensor_type(torch.cuda.FloatTensor if weights or len(feeds) > 1 else torch.FloatTensor)

    def run() -> Any:
        result = function(weights, **feeds)
        torch.cuda.synchronize()
        return result

    return run, lambda result: result.cpu().numpy()


def load_jax(folder: Path, inputs: Inputs) -> Loaded:
    import jax
    import peer_jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    if jax.default_backend() != "gpu":
        raise NoGpu
    weights, feeds = jax.device_put((dict(np.load(folder / "weights.npz")), inputs))
    compiled = jax.jit(peer_jax.WORKLOADS[folder.name]).lower(weights, **feeds).compile()
    return lambda: compiled(weights, **feeds).block_until_ready(), np.asarray


def load_ort(folder: Path, inputs: Inputs) -> Loaded:
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise NoGpu
    providers = [("CUDAExecutionProvider", {"use_tf32": 0}), "CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(str(folder / "model.onnx"), providers=providers)
    return lambda: session.run(None, inputs)[0], np.asarray


LOADERS = {"pir": load_pir, "torch": load_torch, "jax": load_jax, "ort": load_ort}


def measure(runtime: str, root: Path, names: list[str], seconds: float) -> dict[str, float | str] | None:
    """Milliseconds, or what went wrong, for each workload. None if the runtime cannot use the GPU."""
    figures: dict[str, float | str] = {}
    for name in names:
        try:
            run, fetch = LOADERS[runtime](root / name, dict(np.load(root / name / "inputs.npz")))
            run()
            figures[name] = 1e3 * meter.fastest(run, seconds)
            check(fetch(run()), np.load(root / name / "expected.npy"))
        except NoGpu:
            return None
        except (Exception, SystemExit) as error:
            figures[name] = str(error)
    return figures


def measured(
    runtime: str, package: str, root: Path, names: list[str], seconds: float, environment: dict[str, str]
) -> dict[str, float | str] | None:
    """`measure`, in a process of its own."""
    if importlib.util.find_spec(package) is None:
        return None
    arguments = [*names, "--seconds", seconds, "--measure", runtime, root]
    try:
        return meter.fresh_process(__file__, arguments, len(meter.cores()), environment=environment)
    except meter.MeasureError as error:
        return dict.fromkeys(names, str(error))


def prepare(root: Path, name: str) -> None:
    import onnxruntime

    write_case(name, root / name)
    session = onnxruntime.InferenceSession(str(root / name / "model.onnx"), providers=["CPUExecutionProvider"])
    np.save(root / name / "expected.npy", session.run(None, dict(np.load(root / name / "inputs.npz")))[0])


def compare(root: Path, names: list[str], peers: list[str], seconds: float) -> int:
    import cupy

    if not cupy.cuda.is_available():
        sys.exit("There is no GPU.")
    heading = [cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), meter.machine(), f"CuPy {cupy.__version__}"]
    for name in names:
        prepare(root, name)
    times: dict[str, dict[str, float]] = {}
    notes, failures = [], []
    for runtime in ["pir", *peers]:
        title, package = PEERS.get(runtime, ("pir", "pir"))
        for way, environment in WAYS.get(runtime, {"": {}}).items():
            if (figures := measured(runtime, package, root, names, seconds, environment)) is None:
                notes.append(f"{title} is left out: it is not installed, or not with CUDA")
                break
            label = title + way
            times[label] = {name: figure for name, figure in figures.items() if not isinstance(figure, str)}
            failures += [f"{name} failed on {label}: {figures[name]}" for name in names if name not in times[label]]
        else:
            heading += [f"{title} {version(package)}"] if runtime in PEERS else []
    print("; ".join(heading))
    rows: list[list[Cell]] = [[name, *(figures.get(name) for figures in times.values())] for name in names]
    print_table("Time of a warm run on the GPU (ms)", ["case", *times], rows)
    ours = [f"pir{way}" for way in WAYS["pir"]]
    for own in ours if (theirs := [label for label in times if label not in ours]) else ():
        rows = [[name, *(ratio(times[x].get(name), times[own].get(name)) for x in theirs)] for name in names]
        print_table(f"Each peer's time over that of {own}", ["case", *theirs], rows)
    print("".join(f"\n- {note}" for note in notes + failures))
    return int(bool(failures))


def version(package: str) -> str:
    return importlib.metadata.version(importlib.metadata.packages_distributions()[package][0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS), help="default: all")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long each run is repeated (default: 1)")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in WORKLOADS]:
        parser.error(f"unknown workload: {', '.join(unknown)}")
    names = list(dict.fromkeys(arguments.names or WORKLOADS))
    if arguments.measure:
        meter.report(measure(arguments.measure[0], Path(arguments.measure[1]), names, arguments.seconds))
        return 0
    with tempfile.TemporaryDirectory(prefix="pir-bench-") as root:
        return compare(Path(root), names, arguments.peers, arguments.seconds)


if __name__ == "__main__":
    sys.exit(main())
