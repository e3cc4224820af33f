"""Forward mode against finite differences and reverse mode: for each op, and for random programs."""

import numpy as np
import pytest
from differences import STEP, random_case
from op_samples import SAMPLES
from support import checked, to_host

import pir

FLOAT_SAMPLES = {name: s for name, s in SAMPLES.items() if any(x.dtype is None for x in s.inputs)}


def along(program, level=0, device="cpu"):
    """Compiles what gives a program's outputs and then their tangents, from its inputs and each `t_NAME`."""
    b = pir.Builder()
    inputs = [b.input(port.name, port.dtype, port.shape) for port in program.inputs]
    tangents = [b.input(f"t_{x.name}", x.dtype, x.shape) if x.dtype.kind == "f" else None for x in program.inputs]
    results, slopes = pir.jvp(program, inputs, tangents)
    return checked(b.build(*results, *slopes), level, device)


def flat(outputs):
    parts = [np.ravel(x) for y in outputs for x in (y if isinstance(y, list) else [y])]
    return np.concatenate([np.zeros(0), *(x for x in parts if x.dtype.kind in "fc")])


def shapes(outputs):
    return [shapes(x) if isinstance(x, list) else (x.dtype, x.shape) for x in outputs]


def assert_tangents(program, feeds, level=0, device="cpu"):
    plain, forward, rng = checked(program, 0), along(program, level, device), np.random.default_rng(0)
    for feed in feeds:
        directions = {k: rng.standard_normal(np.shape(x)) for k, x in feed.items() if np.asarray(x).dtype.kind == "f"}
        expected, above, below = (
            plain.run(feed | {name: np.asarray(feed[name] + by * d) for name, d in directions.items()})
            for by in (0, STEP, -STEP)
        )
        outputs = to_host(forward.run(feed | {f"t_{name}": d for name, d in directions.items()}))
        results, tangents = outputs[: len(expected)], outputs[len(expected) :]
        assert shapes(results) == shapes(tangents) == shapes(expected)
        np.testing.assert_allclose(flat(results), flat(expected), rtol=1e-9, atol=1e-12)
        slopes, size = (flat(above) - flat(below)) / (2 * STEP), abs(flat(expected)).max(initial=0)
        np.testing.assert_allclose(flat(tangents), slopes, rtol=2e-5, atol=2e-7 * (1 + size))


@pytest.mark.parametrize("sample", FLOAT_SAMPLES.values(), ids=FLOAT_SAMPLES)
def test_each_op(sample):
    for dynamic in (False, True):
        assert_tangents(sample.program(dynamic, dtype=np.float64), [sample.data(dtype=np.float64)])


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    program, feeds = random_case(seed)
    assert_tangents(program, feeds)


@pytest.mark.parametrize("seed", range(24, 28))
def test_random_gradients(seed):
    """Tangents pass through the tapes."""
    program, feeds = random_case(seed)
    assert_tangents(pir.grad(program, ["gain"]), feeds)
