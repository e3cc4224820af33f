"""The kernels of running totals and of the positions of extremes, along every axis and in every layout."""

import numpy as np
import pytest
from support import checked, is_all_native

import pir

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def results_of(x):
    for y, axis in (x, 0), (x, 1), (x.T, 1), (x[:, ::-2], 1):
        yield from (np.argmax(y, axis), np.argmin(y, axis), np.maximum.accumulate(y, axis))
    yield from (np.cumprod(x, 0), np.cumprod(x, 1), np.minimum.accumulate(x, 0), np.cumsum(x, 0))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float32", "float64"])
def test_they_give_numpys_very_results(dtype):
    rng, b = np.random.default_rng(0), pir.Builder()
    exe = checked(b.build(*results_of(b.input("x", dtype, [None, None]))), threads=2)
    assert is_all_native(exe)
    for shape in (1, 1), (3, 7), (70, 9), (5, 205), (4, 1100):
        spread = rng.uniform(0, 9, shape)
        odd = rng.choice([np.nan, -np.inf, 0, -0.0, 1], shape, p=[0.01, 0.5, 0.24, 0.24, 0.01])
        for x in spread, spread.round(), np.sort(spread), -np.sort(spread), spread > 8.9, odd:
            given = x.astype(dtype)
            for found, expected in zip(exe.run({"x": given}), results_of(given), strict=True):
                np.testing.assert_array_equal(found, expected, strict=True)


def truths_of(x):
    return [(x > 0).any(), (x == 0).all(), (x > 0).any(1), (x == 0).all(1), (x[:, 1:] > 0).any(), x > 0, (x < 0).any()]


@pytest.mark.parametrize("chosen", [[0], [1], [2, 3], [4], [0, 5], [0, 6]])
def test_any_and_all_end_early_only_once_they_have_their_answer(chosen):
    b = pir.Builder()
    truths = truths_of(b.input("x", "float32", [None, None]))
    exe = checked(b.build(*[truths[i] for i in chosen]), threads=2)
    for shape in (3, 1500), (2, 300_001):
        for first in 0, 511, 512, 1499, shape[1] - 1, None:
            x = np.zeros(shape, np.float32)
            x[-1, -2] = -1 if first == 0 else 0
            if first is not None:
                x[1, first] = 1
            for found, i in zip(exe.run({"x": x}), chosen, strict=True):
                np.testing.assert_array_equal(found, truths_of(x)[i], strict=True)
