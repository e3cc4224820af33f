"""The native forms of bitcast and of a max pool's positions, on the values that the ops' samples lack."""

import numpy as np
import pytest
from support import checked, run

import pir
from pir.base.dtypes import named
from pir.dialects.bits import BitCastOp
from pir.dialects.pool import ArgMaxPoolOp


def natively(program, x):
    exe = checked(program)
    assert exe._compiled.runner.whole
    return exe.run({"x": x})


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_bitcast_keeps_every_bit(name):
    floats = named(name)
    words = np.dtype(f"uint{8 * floats.itemsize}")
    x = (np.arange(1 << 16, dtype=words) << (8 * floats.itemsize - 16)).reshape(-1, 64)
    b = pir.Builder()
    given = b.input("x", words, [None, 64])
    there = b.emit(BitCastOp, given.T[::-1], to=floats)
    one = b.emit(BitCastOp, given[200, 1], to=floats)
    y, back, element = natively(b.build(there, b.emit(BitCastOp, there, to=words), one), x)
    assert y.dtype == floats and y.tobytes() == back.tobytes() == x.T[::-1].tobytes()
    assert element.tobytes() == x[200, 1].tobytes()


@pytest.mark.parametrize("name", ["float32", "float64", "bfloat16", "uint8", "int64"])
@pytest.mark.parametrize("channels", [1, 21, None])
def test_the_first_maximum_or_nan_wins(name, channels):
    rng = np.random.default_rng(0)
    values = [0, 1, 255] if "int" in name else [-np.inf, -np.inf, -0.0, 0.0, 1, np.inf, np.nan]
    x = rng.choice(values, (2, channels or 19, 7, 6)).astype(named(name))
    b = pir.Builder()
    given = b.input("x", x.dtype, [None, channels, None, None])
    window = {"kernel": (2, 3), "strides": (2, 1), "dilations": (1, 2), "pads": (3, 1, 0, 2), "ceil": True}
    program = b.build(b.emit(ArgMaxPoolOp, given, **window))
    (expected,) = run(program, {"x": x}, 0)
    assert (expected < 0).any()
    np.testing.assert_array_equal(natively(program, x)[0], expected)
    assert natively(program, x[:0])[0].shape == expected[:0].shape
