"""The forms that ONNX Runtime's own tools make of a float32 model. Each reads `source` and writes `path`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime sends telemetry by default


def int8(source: Path, path: Path) -> None:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(onnx.load(source), path, weight_type=QuantType.QInt8, extra_options={"MatMulConstBOnly": True})


def fp16(source: Path, path: Path) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(source), keep_io_types=True))
    model.topological_sort()
    onnx.save(model.model, path)


def blocks(source: Path, path: Path, **settings: Any) -> None:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(source), accuracy_level=4, **settings)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


def optimised(source: Path, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(path))


def qdq(source: Path, path: Path) -> None:
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    samples = (dict(np.load(file)) for file in source.parent.glob("inputs_*.npz"))
    reader = type("Samples", (CalibrationDataReader,), {"get_next": lambda self: next(samples, None)})()
    quantize_static(source, path, reader, activation_type=QuantType.QUInt8, per_channel=True)


FORMS: dict[str, Callable[[Path, Path], None]] = {
    "int8": int8,
    "fp16": fp16,
    "q4": functools.partial(blocks, block_size=32, is_symmetric=True),
    "q4b128": functools.partial(blocks, block_size=128, is_symmetric=False),
    "optimised": optimised,
    "qdq": qdq,
}
