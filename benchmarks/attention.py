"""Attention alone, in pir, ONNX Runtime and PyTorch, at the sizes of Whisper, MiniLM and SmolLM2.

A decoding case has 30 layers, each with a cache of its own, so that the caches are as far from the core as in a model.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from tables import Cell, print_table, ratio

import pir

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Case(NamedTuple):
    batch: int
    heads: int
    groups: int
    queries: int
    keys: int
    size: int
    causal: bool = False
    layers: int = 1


CASES = {
    "whisper": Case(1, 6, 6, 1500, 1500, 64),
    "minilm": Case(8, 12, 12, 512, 512, 32),
    "minilm-short": Case(1, 12, 12, 128, 128, 32, layers=6),
    "prefill": Case(1, 9, 3, 512, 512, 64, causal=True),
    **{f"decode-{keys}": Case(1, 9, 3, 1, keys, 64, layers=30) for keys in (30, 128, 512, 2000)},
}


def operands(case: Case) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    feed = {"q0": rng.standard_normal((case.batch, case.heads, case.queries, case.size), np.float32)}
    for name in (f"{kind}{layer}" for layer in range(case.layers) for kind in "kv"):
        feed[name] = rng.standard_normal((case.batch, case.groups, case.keys, case.size), np.float32)
    return feed


def model(case: Case, feed: dict[str, np.ndarray]) -> bytes:
    """Each layer's result is the next one's queries. The batch and the lengths are dynamic, as in an exported model."""
    helper, kind = onnx.helper, onnx.TensorProto.FLOAT
    nodes = [
        helper.make_node("Attention", [f"q{i}", f"k{i}", f"v{i}"], [f"q{i + 1}"], is_causal=int(case.causal))
        for i in range(case.layers)
    ]
    inputs = [
        helper.make_tensor_value_info(name, kind, [None, x.shape[1], None, case.size]) for name, x in feed.items()
    ]
    graph = helper.make_graph(
        nodes, "attention", inputs, [helper.make_tensor_value_info(f"q{case.layers}", kind, None)]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10).SerializeToString()


def engines(case: Case, threads: int) -> dict[str, Callable[[], Any]]:
    import onnxruntime

    feed, options = operands(case), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(model(case, feed))
        exe, session = pir.compile(pir.load(path), threads=threads), onnxruntime.InferenceSession(path, options)
    runs = {"pir": lambda: exe.run(feed)[0], "ONNX Runtime": lambda: session.run(None, feed)[0]}
    if importlib.util.find_spec("torch"):
        import torch

        torch.set_num_threads(threads)
        first, *caches = map(torch.from_numpy, feed.values())

        def in_torch() -> Any:
            q, options = first, {"is_causal": case.causal, "enable_gqa": case.groups < case.heads}
            for k, v in zip(caches[::2], caches[1::2], strict=True):
                q = torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
            return q.numpy()

        runs["PyTorch"] = in_torch
    return runs


def fastest(run: Callable[[], Any], seconds: float) -> float:
    time.sleep(min(seconds, 0.3))  # the last engine's threads stop spinning
    times, end = list[float](), time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each engine and case")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    rows: list[list[Cell]] = []
    peers = ["ONNX Runtime", "PyTorch"]
    for name in arguments.cases or CASES:
        runs = engines(case := CASES[name], arguments.threads)
        for run in runs.values():
            np.testing.assert_allclose(runs["pir"](), run(), rtol=1e-3, atol=1e-4)
        times = {engine: fastest(run, arguments.seconds) * 1e6 / case.layers for engine, run in runs.items()}
        rows.append([name, times["pir"], *(ratio(times.get(peer), times["pir"]) for peer in peers)])
    print_table("Attention", ["case", "pir, µs for a layer", *(f"{peer} / pir" for peer in peers)], rows)


if __name__ == "__main__":
    main()
