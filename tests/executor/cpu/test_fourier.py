"""The native Fourier transform against NumPy's."""

import numpy as np
import pytest
from cuda_support import emulated, gpu  # noqa: F401
from op_samples import op, transformed
from support import assert_matches, checked, is_all_native, run

import pir


def both_ways(dtype):
    b = pir.Builder()
    x, length = b.input("x", dtype, [None] * 4), b.input("length", "int64")
    return b.build(op("dft")(b, x, length), op("dft", inverse=True)(b, x[::-1, :, ::-1], length))


def expected(x, length):
    return [transformed(x, length), transformed(x[::-1, :, ::-1], length, True)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_length(dtype):
    exe, rng = checked(both_ways(dtype), threads=2), np.random.default_rng(0)
    assert is_all_native(exe)
    for length in (*range(1, 66), 125, 243, 400, 1009, 8192, 20011):
        rows = (1, 1) if length % 3 == 2 else (3, 7)
        x = rng.normal(size=(*rows, max(length + rng.integers(-2, 3), 0), 1 + length % 2)).astype(dtype)
        # The reference rounds too, and as much as we do where a long double is a double: on Windows and on an Arm Mac.
        limit = 20 * float(np.finfo(dtype).eps + np.finfo(np.longdouble).eps) * length**0.5
        assert_matches(exe.run({"x": x, "length": length}), expected(x, length), rtol=0, atol=limit)


def test_empty_and_wrong_sizes():
    exe = checked(both_ways("float32"))
    for rows, length in (0, 2**40), (2, 0):
        found = exe.run({"x": np.ones((rows, 1, 4, 2), "float32"), "length": length})
        assert found[0].shape == (rows, 1, length, 2)
    for parts, length, message in (3, 4, "1 for real numbers"), (2, -1, "-1 is negative"):
        with pytest.raises(pir.PirError, match=message):
            exe.run({"x": np.ones((1, 1, 4, parts), "float32"), "length": length})


def test_on_a_gpu(gpu):  # noqa: F811
    x = np.random.default_rng(0).normal(size=(2, 1, 9, 2)).astype("float32")
    assert_matches(run(both_ways("float32"), {"x": x, "length": 11}, 2, "cuda"), expected(x, 11))
