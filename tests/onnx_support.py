"""What the tests of the ONNX importer share."""

import importlib.util
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from support import assert_matches, run

from pir.formats.onnx import parse_onnx


def model(text, opset=21, **initializers):
    """A model from ONNX's own text syntax, without its header."""
    result = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>\n{text}'
    )
    result.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in initializers.items())
    return result


def single(op, inputs, outputs=1, opset=21, **attributes):
    """A model of one node, and its feed. The first input is fed and has dynamic sizes; the others are constants.

    `domain="com.microsoft"` gives one of ONNX Runtime's own ops.
    """
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)]
    helper, first = onnx.helper, inputs[0]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, **attributes)],
        op,
        [helper.make_tensor_value_info("x0", helper.np_dtype_to_tensor_dtype(first.dtype), [None] * first.ndim)],
        list(map(helper.make_empty_tensor_value_info, results)),
        [
            onnx.numpy_helper.from_array(np.asarray(x), name)
            for name, x in zip(names[1:], inputs[1:], strict=True)
            if name
        ],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), {"x0": first}


def imported(proto):
    return parse_onnx(proto.SerializeToString()).program()


def session(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])


def assert_as_onnxruntime(proto, *feeds, level=0, device="cpu"):
    program, peer = imported(proto), session(proto)
    for inputs in feeds:
        assert_matches(run(program, inputs, level, device), peer.run(None, inputs))


def integers(dtype, *shape, seed=0, low=None, high=None):
    """Over the whole range of the dtype, which may be one of ml_dtypes', unless it is narrowed."""
    limits = ml_dtypes.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max if high is None else high
    return np.random.default_rng([seed, *shape]).integers(low, high + 1, shape).astype(dtype)


def scales(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(0.01, 0.03, shape).astype(np.float32)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def silero(name="silero_vad.onnx"):
    """A model of the silero-vad wheel, which is not imported: that would need PyTorch."""
    spec = importlib.util.find_spec("silero_vad")
    if spec is None:
        pytest.skip("the silero-vad wheel is not installed: pip install --no-deps silero-vad")
    path = Path(spec.submodule_search_locations[0], "data", name)
    if not path.exists():
        pytest.skip(f"this version of silero-vad has no {name}")
    return path


def voice(seconds, rate=16000):
    """A synthetic voice: a buzz of wandering pitch through formants that glide from vowel to vowel."""
    t = np.arange(int(seconds * rate)) / rate
    pitch = 120 + 25 * np.sin(2 * np.pi * 1.3 * t) + 4 * np.sin(2 * np.pi * 7 * t)
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    vowels = np.array([[730, 1090, 2440], [270, 2290, 3010], [570, 840, 2410], [530, 1840, 2480], [300, 870, 2240]])
    formants = [np.interp(t * 4 % 5, range(6), [*column, column[0]]) for column in vowels.T]
    sound = sum(
        np.sin(k * phase) / k * sum(1 / (1 + ((k * pitch - formant) / 70) ** 2) for formant in formants)
        for k in range(1, int(rate / 2 / 150))
    )
    sound *= 0.6 - 0.4 * np.cos(2 * np.pi * 4 * t + np.pi)
    return (0.5 * sound / abs(sound).max()).astype(np.float32)
