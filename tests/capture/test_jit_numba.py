"""Helpers that Numba compiles give under pir.jit what they give when Python calls them."""

import subprocess
import sys

import numpy as np
import pytest
from jit_support import agree

import pir

numba = pytest.importorskip("numba", reason="needs Numba")
rng = np.random.default_rng(0)


@numba.njit
def square(x):
    return x * x


@numba.jit(nopython=True)
def energy(x, scale=0.5):
    total = 0.0
    for i in numba.prange(len(x)):
        total += square(x[i]) * scale
    return total, x * 0.1, x.dtype.type(0.1) > 0.1


@numba.njit
def checksum(data):
    counts, total = np.zeros(2, numba.int32), 0
    for byte in data:
        total += byte
        counts[byte & 1] += (byte + byte) // 256
    return total, data[0] * data[1], counts, data + 1


@numba.njit("float64(float32, int64)")
def declared(x, n):
    return x // n


@numba.vectorize(["float32(float32, float32)", "float64(float64, float64)"])
def gap(x, y):
    return x - y if x > y else 0


@numba.vectorize
def doubled(x):
    return 2 * x


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nested_helpers_and_prange(dtype):
    agree(lambda x: energy(x), rng.normal(size=5).astype(dtype))


def test_narrow_integers_are_widened_as_numba_widens_them():
    agree(checksum, rng.integers(100, 256, 9).astype(np.uint8))


def test_declared_types_convert():
    agree(lambda x: declared(x, 2.5), 7)


def test_ufuncs():
    x = rng.normal(size=(2, 3))
    agree(lambda x, y: (gap(x, 0.1), gap(y, y[0]), gap(x[0, 0], 1), doubled(x)), (x, x.astype(np.float32)))


def test_a_gradient_goes_through_a_helper():
    (slope,) = pir.grad(lambda x: energy(x)[0], "x")(np.arange(3.0))
    np.testing.assert_allclose(slope, np.arange(3.0))


def test_numba_is_not_imported_for_others():
    code = "import sys, pir; pir.jit(lambda x: abs(x), opt_level=0)(1.0); sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
