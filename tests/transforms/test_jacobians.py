"""`pir.jacobian` and `pir.hessian`, in both modes, and nested with each other and with the other derivatives."""

import re

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
from cuda_support import emulated  # noqa: F401
from differences import random_case
from support import assert_matches, checked, op_names, to_host
from test_products import (
    A,
    V,
    X,
    branching,
    implicit,
    lists,
    mapped,
    matrices,
    plainly,
    recursive,
    rosenbrock,
    table,
    waves,
)

import pir

MODES = ["forward", "reverse"]


def differences(f, x, step=1e-6):
    columns = [(f(x + step * e) - f(x - step * e)) / (2 * step) for e in np.eye(x.size).reshape(-1, *x.shape)]
    return np.stack(columns, -1).reshape(np.shape(columns[0]) + x.shape)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("f", [branching, table, lists, recursive, waves, matrices, mapped, implicit])
def test_jacobians(f, mode):
    assert_matches(pir.jacobian(plainly(f), mode=mode)(X), differences(f, X), 1e-5, 1e-6)


@pytest.mark.parametrize("f", [table, lists, recursive, mapped, implicit])
def test_hessians(f):
    loss = plainly(lambda x: np.sum(np.sin(f(x) / 50)))
    assert_matches(pir.hessian(loss)(X), differences(pir.grad(loss), X), 1e-5, 1e-6)


def test_compiled_for_any_size():
    def loss(x):
        return np.sum(np.sin(branching(x)))

    hessian, slope = pir.jit(pir.hessian(loss)), plainly(pir.grad(loss))
    for size in (20, 150):
        x, v = np.random.default_rng(size).normal(0, 0.5, (2, size))
        assert_matches(hessian(x) @ v, pir.jvp(slope, (x,), (v,))[1], 1e-9, 1e-9)
    assert len(hessian.executables) == 1


@pytest.mark.parametrize("mode", [*MODES, None])
def test_axes_and_containers(mode):
    def f(p, c):
        return {"y": np.outer(p["w"] @ p["v"], p["v"][:3]) * c, "rest": (c * c, None, len(p["v"]))}

    w, v = A[:2], V
    found = pir.jacobian(plainly(f), (0, "c"), mode=mode)({"w": w, "v": v}, 3.0)
    (of_p, of_c), (square, nothing, length) = found["y"], found["rest"]
    assert_matches(of_p["w"], differences(lambda w: f({"w": w, "v": v}, 3.0)["y"], w), 1e-6, 1e-7)
    assert_matches(of_p["v"], differences(lambda v: f({"w": w, "v": v}, 3.0)["y"], v), 1e-6, 1e-7)
    assert_matches(of_c, f({"w": w, "v": v}, 1.0)["y"])
    assert square[1] == 6 and nothing is None and length[1] == 0
    assert_matches(square[0]["w"], np.zeros((2, 4)))


@pytest.mark.parametrize("mode", MODES)
def test_dtypes_and_empty_axes(mode):
    spin = pir.jacobian(plainly(lambda x: np.exp(1j * x)), mode=mode)
    np.testing.assert_allclose(spin(X), np.diag(1j * np.exp(1j * X)))
    spread = pir.jacobian(plainly(lambda x, y: x.sum() * y), mode=mode)
    assert_matches(spread(np.float32(X), V), np.outer(V, np.ones(4)).astype(np.float32))
    assert spread(X[:0], V).shape == (4, 0) and spread(X, V[:0]).shape == (0, 4)


def test_the_hessian_of_several_arguments_and_of_a_vector():
    (xx, xc), (cx, cc) = pir.hessian(plainly(lambda x, c: c**3 * (x @ x)), (0, 1))(X, 2.0)
    assert_matches([xx, xc, cx], [16 * np.eye(4), 24 * X, 24 * X])
    assert cc == pytest.approx(12 * X @ X)
    assert_matches(
        pir.hessian(plainly(lambda x: x * x[0]))(X)[2], np.float64([[0, 0, 1, 0], [0] * 4, [1, 0, 0, 0], [0] * 4])
    )


def test_the_cheaper_mode_is_taken():
    """The other one would need a matrix of 2^32 ones and zeros."""
    many = np.linspace(0, 1, 1 << 16)
    tall = pir.jacobian(pir.jit(lambda p, t: p[0] * np.exp(p[1] * t), memory_limit="256MiB"))
    assert_matches(tall(np.array([2.0, 0]), many), np.stack([np.ones_like(many), 2 * many], 1))
    wide = pir.jacobian(pir.jit(lambda x, n: np.cumsum(x * x)[-n:], memory_limit="256MiB"))
    assert_matches(wide(many, 2)[1], 2 * many)


def test_a_square_jacobian_has_no_tape():
    def flow(x, n):
        for _ in range(n):
            x = np.sin(x)
        return x

    b = pir.Builder()
    program = b.build(pir.jacobian(pir.jit(flow))(b.input("x", np.float64, [4]), b.input("n", np.int64)))
    assert not any("array" in name for name in op_names(pir.compile(program, opt_level=0)))


def test_nesting():
    def f(x):
        y = x
        while y @ y < 9:
            y = y + np.sin(x) * 0.7
        return np.sum(y**3) * x[0]

    slope, curvature = plainly(pir.grad(f)), plainly(pir.hessian(f))
    hessian, third = curvature(X), differences(curvature, X)

    def matches(g, expected, x=X):
        assert_matches(plainly(g)(x), expected, 1e-5, 1e-5)

    matches(lambda x: pir.jvp(pir.grad(f), (x,), (V,))[1], hessian @ V)
    matches(pir.grad(lambda x: pir.jvp(f, (x,), (V,))[1]), hessian @ V)
    matches(lambda x: pir.vjp(pir.grad(f), x)[1](V)[0], hessian @ V)
    matches(pir.jacobian(lambda x: pir.vjp(f, x)[1](1.0)[0]), hessian)
    matches(pir.grad(lambda v: pir.jvp(f, (X,), (v,))[1]), slope(X), 0 * V)
    matches(pir.jacobian(pir.jacobian(f, mode="forward"), mode="forward"), hessian)
    matches(pir.jacobian(pir.jacobian(f, mode="forward"), mode="reverse"), hessian)
    matches(pir.grad(lambda x: V @ pir.hessian(f)(x) @ V), V @ (V @ third))
    matches(lambda x: pir.jvp(pir.hessian(f), (x,), (V,))[1], third @ V)
    matches(pir.vmap(pir.hessian(f)), np.stack([*map(curvature, A)]), A)
    matches(lambda a: pir.vmap(lambda v: pir.jvp(f, (X,), (v,))[1])(a), A @ slope(X), A)
    matches(lambda a: pir.vmap(pir.vjp(pir.grad(f), X)[1])(a)[0], A @ hessian, A)


def test_an_inner_derivative_does_not_take_the_outer_variable_for_its_own():
    def outer(x):
        return x * pir.jvp(lambda y: x + y, (x,), (1.0,))[1]

    assert pir.jvp(plainly(outer), (3.0,), (1.0,)) == (3, 1)


def test_newtons_method_in_a_jit_function():
    @pir.jit
    def minimum(x):
        while abs(g := pir.grad(rosenbrock)(x)).max() > 1e-10:
            x = x - np.linalg.solve(pir.hessian(rosenbrock)(x), g)
        return x

    assert_matches(minimum(np.full(3, 1.1)), np.ones(3), 1e-8)


def test_scipy_takes_a_jacobian():
    def residuals(p, t):
        return p[0] * np.exp(-p[1] * t) - 2 * np.exp(-0.5 * t)

    fit = scipy.optimize.least_squares(residuals, [1, 1], pir.jacobian(plainly(residuals)), args=(np.arange(9.0),))
    np.testing.assert_allclose(fit.x, [2, 0.5], 1e-6)

    def field(t, y):
        return np.array([-1000 * (y[0] - y[1]), -y[1]])

    solved = scipy.integrate.solve_ivp(field, (0, 1), [0, 1], "Radau", jac=pir.jacobian(plainly(field), 1), rtol=1e-8)
    assert solved.njev and solved.y[1, -1] == pytest.approx(np.exp(-1), 1e-5)


def test_effects_happen_once(capsys):
    def noisy(x):
        print("called")
        return x * x.sum() * rng.normal()

    rng = np.random.default_rng(1)
    found = pir.jacobian(plainly(noisy))(X)
    assert capsys.readouterr().out == "called\n"
    assert_matches(found, (np.eye(4) * X.sum() + X[:, None]) * np.random.default_rng(1).normal())
    with pytest.raises(pir.PirError, match="would repeat"):
        pir.jacobian(noisy, mode="forward")(X)


@pytest.mark.parametrize("mode", MODES)
def test_an_assertion_holds(mode):
    def f(x):
        assert x.min() > 0, "too small"
        return len(x), np.log(x)

    derivative = pir.jacobian(pir.jit(f), mode=mode)
    assert_matches(derivative(X * X)[1], np.diag(X**-2))
    with pytest.raises(AssertionError, match="too small"):
        derivative(X)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: pir.jacobian(np.sin, mode="fast"), "mode must be"),
        (lambda: pir.jacobian(np.sin)(X + 1j), "a complex argument"),
        (lambda: pir.jacobian(lambda x: [x] * int(x[0] + 3))(X), "make it an array"),
        (lambda: pir.hessian(rosenbrock, "y"), "no parameter 'y'"),
        (lambda: pir.hessian(None), "takes a function"),
    ],
)
def test_bad_calls(attempt, message):
    with pytest.raises(pir.PirError, match=re.escape(message)):
        attempt()


def second_derivatives(seed, level=0, device="cpu"):
    """Those of a random program along two directions in its first inputs, in each pair of modes."""
    program, (feed, *_) = random_case(seed)
    b = pir.Builder()
    inputs = {port.name: b.input(port.name, port.dtype, port.shape) for port in program.inputs}
    floats = [name for name, x in inputs.items() if x.dtype.kind == "f"]

    def f(steps):
        return program(**inputs | {name: inputs[name] + steps[i % 2] for i, name in enumerate(floats)})[0]

    found = [pir.jacobian(pir.jacobian(f, mode=m), mode=n)(b.zeros([2], np.float64)) for m in MODES for n in MODES]
    return to_host(checked(b.build(*found), level, device).run(feed))


@pytest.mark.parametrize("seed", [25])
def test_the_modes_agree_on_random_programs(seed):
    *others, by_rows = second_derivatives(seed)
    assert_matches(others, [by_rows] * 3, 1e-8, 1e-9)


@pytest.mark.usefixtures("emulated")
def test_on_a_gpu():
    def f(x):
        while x @ x < 30:
            x = x + np.tanh(A @ x) ** 2
        return x

    def every(x):
        return pir.jacobian(f, mode="reverse")(x), pir.hessian(lambda x: f(x)[0])(x)

    assert_matches(pir.jit(every, device="cuda")(X), plainly(every)(X), 1e-8, 1e-8)
    assert_matches(pir.vjp(pir.jit(lists, device="cuda"), X)[1](V), [V @ differences(lists, X)], 1e-5, 1e-6)
