"""A recurrent cell that PyTorch exports as a loop, with and without the pass `batch-rows`, beside ONNX Runtime."""

from __future__ import annotations

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import meter
import numpy as np
import torch
from model_worker import open_model
from tables import Cell, print_table

import pir


class NormalisedLstm(torch.nn.Module):
    """An LSTM with layer norm. `torch.nn.LSTM` has none, so people write this one out."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.of_input, self.of_state = (torch.nn.Linear(size, 4 * size, bias=False) for _ in range(2))
        self.input_norm, self.state_norm = (torch.nn.LayerNorm(4 * size) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h, c, outputs = torch.zeros(x.shape[0], self.size), torch.zeros(x.shape[0], self.size), []
        for t in range(x.shape[1]):
            write, keep, new, show = (
                self.input_norm(self.of_input(x[:, t])) + self.state_norm(self.of_state(h)) / 4
            ).chunk(4, 1)
            c = keep.sigmoid() * c + write.sigmoid() * new.tanh()
            h = show.sigmoid() * c.tanh()
            outputs.append(h)
        return torch.stack(outputs, 1)


def rows(path: Path, size: int, args: argparse.Namespace) -> list[list[Cell]]:
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "steps"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            torch.jit.script(NormalisedLstm(size)), (torch.ones(1, 2, size),), path, dynamo=False, **names
        )
    # Any memory limit turns the pass off, and for this program it changes nothing else.
    ours = [pir.compile(pir.load(path), threads=args.threads, memory_limit=limit) for limit in (None, "1TiB")]
    runs, table = [*(exe.run for exe in ours), open_model("onnxruntime", str(path), args.threads)[0]], []
    for batch in (1, 4, 32):
        inputs = {"x": np.random.default_rng(0).standard_normal((batch, args.steps, size), np.float32)}
        for exe in ours:
            np.testing.assert_allclose(exe.run(inputs)[0], runs[2](inputs)[0], atol=1e-3)
        best, end = [np.inf] * 3, time.time() + args.seconds
        while np.inf in best or time.time() < end:
            for index, run in enumerate(runs):
                start = time.perf_counter()
                run(inputs)
                best[index] = min(best[index], 1e3 * (time.perf_counter() - start))
        moved = [sum(op.nbytes for op in exe.profile(inputs, 1).ops if op.operations) / 2**20 for exe in ours]
        table.append([f"{size}, batch {batch}", *best, best[0] / best[1], *moved])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[256, 512])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1, help="how long the runs of each row take turns")
    args = parser.parse_args()
    print(meter.machine())
    with tempfile.TemporaryDirectory() as folder:
        table = [row for size in args.sizes for row in rows(Path(folder, "model.onnx"), size, args)]
    header = ["size", "ms, with", "ms, without", "ms, ONNX Runtime", "with / without", "MiB, with", "MiB, without"]
    print_table(f"{args.steps} steps of an LSTM with layer norm: time, and the bytes of its products", header, table)


if __name__ == "__main__":
    main()
