"""Each float32 function of elements is within a few units in the last place, from subnormal numbers to infinities."""

import numpy as np
import pytest
from cuda_support import emulated, gpu  # noqa: F401
from op_samples import SAMPLES
from support import assert_within_ulps, run

import pir
from pir.dialects.base import OPS
from pir.dialects.math import FloatOp

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UNARY = [name.removeprefix("pir.") for name, cls in OPS.items() if issubclass(cls, FloatOp)]
BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "hypot": np.hypot,
    "atan2": np.arctan2,
}


def numbers(seed):
    rng = np.random.default_rng(seed)
    sizes = [10 ** rng.uniform(-45, 38.5, 2000), rng.uniform(0, 4, 2000), rng.uniform(0, 110, 1000), np.arange(65)]
    sizes = np.concatenate([*sizes, 1 + 2.0 ** -np.arange(24), 1 - 2.0 ** -np.arange(25), [np.inf, np.nan]])
    return rng.permutation(np.concatenate([sizes, -sizes])).astype(np.float32)


def exactly(name, x):
    (result,) = SAMPLES[name].expected({"x": x.astype(np.float64)})
    return np.where(np.isinf(x), np.inf, result) if name == "lgamma" else result  # SciPy has -inf for -inf


def assert_functions_of_floats(level, device):
    b, data = pir.Builder(), {"x": numbers(0), "y": numbers(1)}
    x, y = (b.input(name, np.float32, [None]) for name in data)
    outputs = [b.emit(OPS[f"pir.{name}"], x) for name in UNARY] + [b.emit(OPS[f"pir.{name}"], x, y) for name in BINARY]
    expected = [exactly(name, data["x"]) for name in UNARY]
    expected += [function(*(z.astype(np.float64) for z in data.values())) for function in BINARY.values()]
    for name, actual, exact in zip(
        [*UNARY, *BINARY], run(b.build(*outputs), data, level, device), expected, strict=True
    ):
        try:
            assert_within_ulps(actual, exact, 5)
        except AssertionError as error:
            error.add_note(f"in {name}")
            raise


def test_on_the_cpu(level):
    assert_functions_of_floats(level, "cpu")


def test_on_a_gpu(gpu):  # noqa: F811
    assert_functions_of_floats(2, "cuda")
