"""Fitting a model whose parameters are one vector, and shipping it."""

import numpy as np
import pytest

import pir

TIMES, P = np.linspace(0, 1, 5), np.array([2.0, 3.0])


def decay(t, height, rate):
    return height * np.exp(-rate * t)


def total(p, t):
    if t[0] < 0:
        return 0.0 * p[0]
    return decay(t, *p).sum()


def slopes(p, t):
    return np.array([decay(t, 1, p[1]).sum(), -(t * decay(t, p[0], p[1])).sum()])


def test_a_variable_can_be_unpacked():
    assert np.allclose(pir.grad(total)(P, TIMES), slopes(P, TIMES))
    assert np.allclose(pir.jvp(total, (P, TIMES), (np.array([0.0, 1.0]), None))[1], slopes(P, TIMES)[1])


def test_a_gradient_is_compiled_for_each_length_that_it_unpacks():
    def largest(x):
        return max(*x) if x[0] > 0 else x[0]

    slope = pir.grad(largest)
    assert slope(np.array([1.0, 2.0])).tolist() == [0, 1]
    assert slope(np.array([1.0, 2.0, 3.0])).tolist() == [0, 0, 1]


@pytest.mark.parametrize("transform, expected", [(pir.jit, total), (pir.grad, slopes), (pir.jacobian, slopes)])
def test_a_program_fixes_only_the_length_that_it_unpacks(transform, expected):
    program = transform(total).program(P, TIMES)
    assert [port.shape for port in program.inputs] == [(2,), (None,)]
    exe, times = pir.compile(program), np.linspace(0, 2, 7)
    assert np.allclose(exe.run({"p": P + 1, "t": times})[0], expected(P + 1, times))
    with pytest.raises(pir.errors.InputError, match="'p'"):
        exe.run({"p": np.ones(3), "t": times})


def test_the_program_of_a_map_takes_any_number_of_lanes():
    exe = pir.compile(pir.vmap(total, (0, None)).program(np.stack([P, P]), TIMES))
    rows = P + np.arange(3)[:, None]
    assert np.allclose(exe.run({"p": rows, "t": TIMES})[0], [total(p, TIMES) for p in rows])
    assert repr(exe) == "<pir.Executable (p, t) -> (out0)>"


def test_a_program_does_not_fix_an_integer():
    with pytest.raises(pir.PirError, match="must be known before the run"):
        pir.jit(lambda x, axis: x.sum(axis)).program(np.ones((2, 2)), 0)


@pytest.mark.parametrize("transform", [pir.grad, pir.jacobian, lambda f: pir.jit(lambda x: pir.grad(f)(x))])
def test_a_refusal_under_a_derivative_names_its_own_line(transform):
    def unpacks_a_selection(x):
        if x[0] > 0:
            x = x * 2
        return max(*x[x > 0])

    with pytest.raises(pir.PirError, match="needs the length") as caught:
        transform(unpacks_a_selection)(P)
    assert caught.value.place.line == unpacks_a_selection.__code__.co_firstlineno + 3


@pytest.mark.parametrize(
    "mistake, advice",
    [
        (lambda: pir.jit(cache=True), "leave it out, since machine code is always cached"),
        (lambda: pir.jit("f8(f8)"), "no signature"),
        (lambda: pir.compile(pir.jit(total)), r"pir.jit\(f\).program"),
        (lambda: pir.jit(total).program(P, TIMES).save("total.pirc"), r"pir.compile\(program\).save"),
        (lambda: pir.grad(total)([2.0, 3], TIMES), "2.0 in place of 2"),
    ],
)
def test_a_first_mistake_says_what_to_do(mistake, advice):
    with pytest.raises(pir.PirError, match=advice):
        mistake()
