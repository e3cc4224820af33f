"""Gradients against finite differences: for each op, for control flow, and differentiated twice."""

import numpy as np
import pytest
from differences import assert_gradients, assert_second_gradients, mixed, random_case
from op_samples import SAMPLES
from support import assert_matches, run

import pir

FLOAT_SAMPLES = {name: s for name, s in SAMPLES.items() if any(x.dtype is None for x in s.inputs)}


@pytest.mark.parametrize("sample", FLOAT_SAMPLES.values(), ids=FLOAT_SAMPLES)
def test_each_op(sample):
    for dynamic, check in ((False, assert_gradients), (True, assert_gradients), (True, assert_second_gradients)):
        b = pir.Builder()
        program = b.build(mixed(b, sample.outputs(b, dynamic, dtype=np.float64)))
        check(program, [sample.data(dtype=np.float64)])


@pytest.mark.parametrize("seed", range(24))
def test_random_programs(seed):
    """Odd seeds checkpoint their loops."""
    assert_gradients(*random_case(seed), memory_limit=1 << 30 if seed % 2 else None)


@pytest.mark.parametrize("seed", range(24, 32))
def test_random_programs_twice(seed):
    assert_second_gradients(*random_case(seed))


@pytest.mark.parametrize("seed", [33, 37, 42])
@pytest.mark.parametrize("level", [1, 2], ids=["O1", "O2"])
def test_random_programs_compiled(seed, level, device):
    assert_gradients(*random_case(seed), level, device)


def check_twice(build, *feeds):
    b = pir.Builder()
    values = {
        name: b.input(name, np.float64, [None] * x[0].ndim, is_array=True)
        if isinstance(x, list)
        else b.input(name, np.asarray(x).dtype, [None] * np.ndim(x))
        for name, x in feeds[0].items()
    }
    program = b.build(mixed(b, [build(b, **values)]))
    assert_gradients(program, feeds)
    assert_second_gradients(program, feeds)


def draw(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape)


@pytest.mark.parametrize(
    "build",
    [
        lambda b, x, y: x * y,
        lambda b, x, y: b.where(x > 0, x, y),
        lambda b, x, y: b.broadcast_to(x, b.dims(x + y)),
        lambda b, x, y: b.update(x + y, np.s_[:], x),
        lambda b, x, y: b.scatter(x + y, [b.arange(b.dim(x + y, 0))], y, mode="add"),
        lambda b, x, y: (x[..., None, None] * np.ones((2, 3))) @ (y[..., None, None] * np.ones((3, 2))),
    ],
)
def test_a_dynamic_size_may_turn_out_to_be_one(build):
    shapes = [((3, 2), (3, 2)), ((1, 2), (3, 1)), ((3, 2), (1, 1)), ((1, 1), (1, 1)), ((1, 2), (0, 2))]
    check_twice(build, *({"x": draw(*first), "y": draw(*second) + 0.1} for first, second in shapes))


def test_branches_of_different_rank():
    def build(b, x, n):
        y = b.if_(n > 0, lambda: b.sin(x), lambda: (x * x)[0])
        items = b.append(b.append(b.array(np.float64), x), y)
        z = b.while_(lambda i, _: i < n, lambda i, z: (i + 1, b.sin(z.reshape(-1, 1, 1))), (0, items[-1]))[1]
        return z.reshape(-1).sum() * b.cos(items[0].reshape(-1))

    check_twice(build, *({"x": draw(2, 3), "n": n} for n in (0, 2)))


def test_an_array_as_input_and_as_loss():
    def build(b, items, x):
        def step(i, done):
            return i + 1, b.append(done, b.sin(items[i] * x) * items[0].sum())

        return b.while_(lambda i, _: i < b.length(items) - 1, step, (0, b.array(np.float64)))[1]

    check_twice(build, {"items": [draw(2), draw(0), draw(3), draw(4)], "x": draw()}, {"items": [draw(1)], "x": draw()})


def test_a_trip_count_that_depends_on_the_variable():
    def build(b, x):
        return b.while_(lambda y: y.sum() < 50, lambda y: b.if_(y[0] > 2, lambda: y * x, lambda: y + y * y), x)

    check_twice(build, *({"x": np.array([first, 1.2])} for first in (1.1, 2.5, 60.0)))


@pytest.mark.parametrize(
    ("build", "x", "expected"),
    [
        (lambda b, x: x.prod(), [2, 0, 3], [0, 6, 0]),
        (lambda b, x: x.prod(), [2, 0, 0], [0, 0, 0]),
        (lambda b, x: x.max(), [1, 3, 3], [0, 0.5, 0.5]),
        (lambda b, x: b.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
        (lambda b, x: b.relu(x) + abs(x), [-1, 0, 1], [-1, 0, 2]),
        (lambda b, x: x[0] ** x[1], [0, 2, 9], [0, 0, 0]),
        (lambda b, x: x ** np.float64([0, 1, 2]), [0, 0, -3], [0, 1, -6]),
        (lambda b, x: b.max_pool(x[None, None], 2), [4, 4, 4], [1, 1, 0]),
        (lambda b, x: b.max_pool(x[None, None], 1, pads=1), [4, 5, 6], [1, 1, 1]),
        (lambda b, x: b.scatter(x[:1], [[0, 0]], x[1:], mode="mul"), [2, 0, 3], [0, 6, 0]),
        (lambda b, x: x.astype(np.float16) * 3 + b.floor(x), [1, 2, 3], [3, 3, 3]),
        (lambda b, x: x[1:2] * x[:1] + x[2:], [2, 3, 4], [3, 2, 1]),
    ],
)
def test_zeros_ties_and_kinks(build, x, expected):
    b = pir.Builder()
    program = pir.grad(b.build(build(b, b.input("x", np.float64, [3]))), ["x"])
    assert_matches(run(program, {"x": x}, 0), [np.float64(expected)])
