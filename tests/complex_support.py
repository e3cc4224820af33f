"""Complex data, and comparing it."""

import numpy as np


def normal(seed, *shape, dtype=np.complex128):
    rng = np.random.default_rng(seed)
    return np.asarray(rng.standard_normal(shape) + 1j * rng.standard_normal(shape), dtype)


def assert_close(actual, expected, what=""):
    """The same types and shapes. The error of each number is measured against its absolute value."""
    if isinstance(expected, tuple | list):
        assert isinstance(actual, tuple | list) and len(actual) == len(expected), what
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_close(*pair, f"{what}[{index}]")
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    if expected.dtype.kind in "fc":
        tolerance = 300 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=what)
    else:
        np.testing.assert_array_equal(actual, expected, what)
