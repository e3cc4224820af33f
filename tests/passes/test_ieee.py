"""No level of optimisation changes a result by more than rounding: infinities, NaN, zeros and tiny numbers all stay."""

import numpy as np
import pytest
from support import run

import pir

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def outputs_of(function, *arrays, level, dynamic=False, **options):
    b = pir.Builder()
    inputs = {f"x{i}": x for i, x in enumerate(arrays)}
    values = [b.input(name, x.dtype, [None] * x.ndim if dynamic else x.shape) for name, x in inputs.items()]
    return run(b.build(*function(*values)), inputs, level, **options)


def assert_as_numpy(function, *arrays, rtol=0, **options):
    for actual, expected in zip(outputs_of(function, *arrays, **options), function(*arrays), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=rtol, strict=True)
        zero = expected == 0
        np.testing.assert_array_equal(np.signbit(actual)[zero], np.signbit(expected)[zero], "the sign of 0")


def test_subnormal_weights_count(level):
    w = np.full((64, 64), 1e-39, np.float32)
    w[:, 0] = 1
    p = np.eye(2, 64, dtype=np.float32)
    assert_as_numpy(lambda p, x: [np.log(p @ w), x @ w, (p * 0) @ w + w[0]], p, p * 1e30, level=level, rtol=1e-6)


def test_a_scale_after_a_product_stays_after_it(level):
    def function(x):
        return [np.floor(x @ w / scales), x @ (w * 1e-36) * (scales * 1e-9), x @ w * -scales]

    w, scales = np.float32([[1, 1, 1]]).repeat(2, 0), np.float32([41, 47, 55])
    assert_as_numpy(function, np.float32([[41, 0], [40, 7], [1, -1], [1e30, 0]]), level=level, rtol=1e-6)
