"""The rates of matrix products in float32 and in bytes, and of 3 x 3 convolutions, beside ONNX Runtime's.

Without VNNI the rate of a product of bytes depends on how large the weights are, so there are three kinds of them.
The figures are 10^9 multiply-adds a second. For a convolution they count those of the direct form.
"""

from __future__ import annotations

import argparse
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import meter
import numpy as np
import onnx
from tables import Cell, print_table, ratio

import pir
from pir.executor.compile.cpu.products import winograd

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

MATMULS = {"384x384x1536": (384, 384, 1536), "128x1536x384": (128, 1536, 384), "16x576x1536": (16, 576, 1536)}
"""Rows, terms and columns."""
CONVOLUTIONS = {f"{side}x{side}x{channels}": (side, channels) for side, channels in
                [(112, 32), (56, 64), (28, 128), (14, 256), (10, 256), (7, 512)]}  # fmt: skip
SPREADS = {"one scale": 16, "a scale for each column": 35, "any bytes": None}
"""The standard deviation of weights that are quantised in each way."""
rng = np.random.default_rng(0)


class Layer(NamedTuple):
    node: onnx.NodeProto
    x: np.ndarray
    w: np.ndarray

    def model(self) -> bytes:
        helper, given = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype(self.x.dtype)
        result = given if self.x.dtype == np.float32 else onnx.TensorProto.INT32
        ports = (
            [helper.make_tensor_value_info("x", given, self.x.shape)],
            [helper.make_tensor_value_info("y", result, None)],
        )
        graph = helper.make_graph([self.node], "layer", *ports, [onnx.numpy_helper.from_array(self.w, "w")])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10).SerializeToString()

    def in_pir(self, threads: int) -> Callable[[], np.ndarray]:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "model.onnx")).write_bytes(self.model())
            exe = pir.compile(pir.load(path), threads=threads)
        return lambda: exe.run({"x": self.x})[0]

    def in_onnx_runtime(self, threads: int) -> Callable[[], np.ndarray]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(self.model(), options)
        return lambda: session.run(None, {"x": self.x})[0]


def matmuls(m: int, k: int, n: int) -> Iterator[tuple[str, Layer]]:
    floats = (rng.standard_normal(shape, np.float32) for shape in ((m, k), (k, n)))
    yield "float32", Layer(onnx.helper.make_node("MatMul", ["x", "w"], ["y"]), *floats)
    node, x = onnx.helper.make_node("MatMulInteger", ["x", "w"], ["y"]), rng.integers(0, 256, (m, k), np.uint8)
    for kind, spread in SPREADS.items():
        numbers = rng.normal(0, spread, (k, n)).round().clip(-127, 127) if spread else rng.integers(-128, 128, (k, n))
        yield f"int8, {kind}", Layer(node, x, numbers.astype(np.int8))
        yield f"uint8, {kind}", Layer(node, x, (numbers + 128).astype(np.uint8))


def matmul_rows(name: str, threads: int, seconds: float) -> Iterator[list[Cell]]:
    work, float_rate = math.prod(MATMULS[name]) / 1e9, None
    for form, layer in matmuls(*MATMULS[name]):
        runs, exact = (layer.in_pir(threads), layer.in_onnx_runtime(threads)), layer.x.astype("d") @ layer.w
        tolerance = 1e-3 if form == "float32" else 0
        np.testing.assert_allclose(runs[0](), exact, rtol=0, atol=tolerance)
        wrong = f"{np.mean(abs(runs[1]() - exact) > tolerance):.1%}"
        ours, theirs = (work / meter.fastest(run, seconds) for run in runs)
        float_rate = float_rate or ours
        yield [name, form, ours, ratio(ours, float_rate), theirs, wrong]


def convolution_row(name: str, threads: int, seconds: float) -> list[Cell]:
    """Both of pir's forms are timed at each size, whichever it would choose."""
    side, channels = CONVOLUTIONS[name]
    shapes = (1, channels, side, side), (channels, channels, 3, 3)
    node = onnx.helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)
    layer, runs = Layer(node, *(rng.standard_normal(shape, np.float32) for shape in shapes)), []
    for least in (side + 1, side):
        winograd.LEAST_SIDE = least
        runs.append(layer.in_pir(threads))
    runs.append(layer.in_onnx_runtime(threads))
    for run in runs[:2]:
        np.testing.assert_allclose(run(), runs[2](), rtol=0, atol=2e-3)
    return [name, *(side * side * layer.w.size / 1e9 / meter.fastest(run, seconds) for run in runs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    every = [*MATMULS, *CONVOLUTIONS]
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(every)}; by default all")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each engine and case")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(every):
        parser.error(f"there is no case {min(unknown)!r}")
    os.environ["PIR_CACHE_DIR"] = ""  # it would give one form of a convolution for the other
    cases, settings = arguments.cases or every, (arguments.threads, arguments.seconds)
    print(meter.machine())
    if names := [name for name in cases if name in MATMULS]:
        header = ["rows, terms, columns", "weights", "pir", "over float32", "ONNX Runtime", "its wrong sums"]
        print_table("Matrix products", header, [row for name in names for row in matmul_rows(name, *settings)])
    if names := [name for name in cases if name in CONVOLUTIONS]:
        header = ["height, width, channels", "pir, direct", "pir, Winograd", "ONNX Runtime"]
        print_table("Convolutions in float32", header, [convolution_row(name, *settings) for name in names])


if __name__ == "__main__":
    main()
