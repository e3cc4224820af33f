"""The benchmark cases. Each is written to a folder: model.onnx, inputs.npz, and weights.npz for JAX and PyTorch."""

from __future__ import annotations

import importlib.util
import shutil
from pathlib import Path

import numpy as np
import onnx
from meter import MeasureError
from workloads import WORKLOADS

NAMES = [*WORKLOADS, "silero_vad", "minilm"]
TENSOR_LOOPS = ["gru_loop", "cg_solver", "heat_stencil", "mandelbrot", "decoder", "branchy_mlp"]

FLOOR_KIB = {
    "scalar_loop": 24 / 1024,  # three int64
    "gru_loop": 3.5,  # the state and two gate vectors
    "cg_solver": 512,  # x, r, p and Ap
    "heat_stencil": 2048,  # two grids
    "mandelbrot": 2880,  # zr, zi and the counts
    "decoder": 519,  # caches grown in place, logits and tokens
    "branchy_mlp": 256,  # h, the hidden layer and the result
    "conv_net": 7840,  # the results of the stem and of the pool
}
"""What each workload has to hold when it runs fused and in place, worked out from its shapes."""


def write_case(name: str, folder: Path) -> None:
    folder.mkdir(parents=True)
    if name in WORKLOADS:
        workload = WORKLOADS[name]()
        onnx.save(workload.model, folder / "model.onnx")
        named = [tensor for tensor in workload.model.graph.initializer if not tensor.name.startswith("const_")]
        np.savez(folder / "weights.npz", **{tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in named})
        inputs = workload.inputs
    else:
        model, inputs = _silero_vad() if name == "silero_vad" else _minilm()
        shutil.copyfile(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **inputs)


def _silero_vad() -> tuple[Path, dict[str, np.ndarray]]:
    """100 chunks of 32 ms at 16 kHz, each after 64 samples of the one before: a hum that swells and fades, in noise."""
    package = importlib.util.find_spec("silero_vad")
    if package is None or package.origin is None:
        raise MeasureError("the model is not installed: pip install --no-deps silero-vad")
    seconds = np.arange(64 + 100 * 512) / 16000
    hum = sum(np.sin(2 * np.pi * 140 * k * seconds) / k for k in range(1, 12)) * np.maximum(np.sin(6 * seconds), 0)
    audio = (0.2 * hum + np.random.default_rng(7).normal(0, 0.01, len(seconds))).astype(np.float32)
    chunks = np.lib.stride_tricks.sliding_window_view(audio, 576)[::512, None].copy()
    inputs = {"chunks": chunks, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000, np.int64)}
    return Path(package.origin).parent / "data" / "silero_vad.onnx", inputs


def _minilm() -> tuple[Path, dict[str, np.ndarray]]:
    """One sentence of 128 tokens."""
    try:
        from huggingface_hub import hf_hub_download

        model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:  # the client has many kinds, and any of them only means that this case is left out
        raise MeasureError(f"the model cannot be downloaded: {str(error).splitlines()[0]}") from None
    ids = np.random.default_rng(8).integers(1000, 30000, (1, 128))
    return Path(model), {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
