"""Maps whose lanes run in the lanes of vectors give what the plain loop does."""

import numpy as np
import pytest

import pir

TABLE = np.arange(10) * 3 % 7
TURN = np.array([[0.0, -1.0], [1.0, 0.0]])


def nested(n):
    total = 0
    for i in range(n % 7):
        k = n + i
        while k > 1:
            k = k // 2 if k % 2 == 0 else k - 1
            total += 1
        if total > 30:
            break
    return total


def loops_in_branches(n):
    x = n
    if n % 3 == 0:
        while x < 500:
            x = 2 * x + 1
    elif n % 3 == 1:
        for _ in range(n % 5):
            x -= TABLE[x % 10]
    return x, x > 100


def small_vectors(n):
    y, counts = np.array([1.0, 0.5]) * n, np.zeros(4, np.int32)
    while abs(y).sum() > 1:
        y = TURN @ y / 2
        counts[int(abs(y[0])) % 4] += 1
        y[-1] -= counts[n % 4] / 64
    return np.concatenate([y, y[::-1]]), counts


def draws(n):
    x, trips = 0.0, 0
    while x < 2:
        x, trips = x + pir.random.uniform((n, trips), ()), trips + 1
    return trips


def read_late(n):
    """The index is out of range in lanes that never come to it."""
    total = 0
    for i in range(n % 4):
        if n < 10:
            total += TABLE[n] + i
    return total


def mapped(function, lanes):
    compiled = pir.jit(pir.vmap(function), threads=2, check_leaks=True)
    program = compiled.program(lanes)
    (form,) = pir.compile(program).profile({program.inputs[0].name: lanes}).maps
    assert "SIMD" in form.form, form
    return compiled


@pytest.mark.parametrize("function", [nested, loops_in_branches, small_vectors, draws, read_late])
def test_lanes_give_what_the_loop_does(function):
    compiled = mapped(function, np.arange(3))
    for count in (1, 5, 33, 300):
        lanes = np.random.default_rng(count).integers(0, 200, count)
        np.testing.assert_equal(compiled(lanes), pir.vmap(function)(lanes))


def walk(start):
    at = start
    while at % 10:
        at += TABLE[start] + 1
        if at > 90:
            break
    return at


def test_the_error_is_that_of_the_lowest_failing_lane():
    lanes = np.ones(400, np.int64)
    lanes[[20, 170, 171, 390]] = 30, 13, 11, 12
    with pytest.raises(IndexError, match="index 13 is out of range"):
        mapped(walk, lanes[:3])(lanes)


def spin(x):
    while x > 0:
        x = np.sin(x) + 2
    return x


def test_lanes_look_at_the_clock():
    program = pir.jit(pir.vmap(spin)).program(np.zeros(3))
    with pytest.raises(pir.PirError, match="time"):
        pir.compile(program, threads=1).run({"x": np.ones(40)}, timeout=0.02)
