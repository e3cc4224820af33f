"""A matrix times its own transpose, and a few rows times a matrix that no cache holds. Whole numbers make them exact."""

import numpy as np
import pytest
from memory_support import watched_pool
from support import checked

import pir
from pir.api import build
from pir.executor.abi import BLAS_FUNCTIONS
from pir.executor.options import Options


def whole_numbers(dtype, *shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def squares(a):
    return a.T @ a, a @ a.T, a[1:, 2:].T @ a[1:, 2:] / 4 + a[0, 2:], a[::2, ::2] @ a[::2, ::2].T, a[1:].T @ a[:-1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_matrix_times_its_transpose(dtype):
    b = pir.Builder()
    program = b.build(*squares(b.input("a", dtype, [None, None])))
    no_library = watched_pool(lambda size: True, **dict.fromkeys(BLAS_FUNCTIONS))
    for exe in checked(program, threads=1), checked(program, threads=3), build(program, Options(pool=no_library)):
        assert "syrk" in exe._compiled.artifact.code.blas_functions
        for shape in (3, 5), (32, 32), (45, 67), (301, 210):
            a = whole_numbers(dtype, *shape)
            for found, expected in zip(exe.run({"a": a}), squares(a), strict=True):
                np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_few_rows_times_a_large_matrix(dtype):
    b = pir.Builder()
    x, a = (b.input(name, dtype, [None, None]) for name in "xa")
    exe = checked(b.build(x @ a + 1, a.T @ x[0]), threads=2)
    for m, k, n in (1, 1003, 300), (2, 263, 2100), (8, 519, 515), (12, 7, 40000):
        x, a = whole_numbers(dtype, m, k), whole_numbers(dtype, k, n)
        for found, expected in zip(exe.run({"x": x, "a": a}), (x @ a + 1, x[0] @ a), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
