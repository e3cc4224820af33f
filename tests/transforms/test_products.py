"""`pir.jvp`, `pir.vjp` and gradients by position, on plain arrays, in a builder and in jit functions."""

import pickle
import re
from collections import namedtuple

import numpy as np
import pytest
import scipy.optimize
import support
from support import op_names
from test_gradient_costs import Meter

import pir
from pir.functions import attention

RANDOM = np.random.default_rng(0)
X, V, A = RANDOM.normal(size=4), RANDOM.normal(size=4), RANDOM.normal(size=(4, 4))


def assert_matches(actual, expected, *tolerances):
    """A result with no axes is one of NumPy's scalars."""
    actual = [*map(np.asarray, actual)] if isinstance(actual, tuple | list) else np.asarray(actual)
    support.assert_matches(actual, expected, *tolerances)


def plainly(f):
    """Its derivatives are interpreted, which takes less time than to compile them."""
    return pir.jit(f, opt_level=0)


def slope(f, x, v, step=1e-6):
    return (f(x + step * v) - f(x - step * v)) / (2 * step)


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def scaled(x, gain=2.0, *more, power=2):
    return gain * np.sum(x**power) + sum(more)


def test_a_position_gives_the_gradient_itself():
    assert_matches(pir.grad(scaled)(X), 4 * X)
    assert_matches(pir.grad(scaled, 1)(X, 3.0), X @ X)
    assert_matches(pir.grad(scaled, 1)(gain=3.0, x=X), X @ X)
    assert_matches(pir.grad(scaled, 1)(X, power=3), np.sum(X**3))
    assert pir.grad(scaled, 3)(X, 1.0, 1.0, 1.0) == 1
    both = pir.grad(scaled, (1, 0))(X, 3.0)
    assert type(both) is tuple
    assert_matches(both, (X @ X, 6 * X))
    assert type(pir.grad(scaled, "x")(X)) is list
    assert pir.grad(pir.grad(np.sin))(1.0) == pytest.approx(-np.sin(1))
    assert_matches(pickle.loads(pickle.dumps(pir.grad(scaled)))(X), 4 * X)


def test_value_and_grad_by_position():
    def loss(p):
        return p["a"] * p["b"][0], {"count": 3 * p["a"]}

    value, gradient, other = pir.value_and_grad(loss, other_outputs=True)({"a": 2.0, "b": (5.0,)})
    assert (value, gradient, other) == (10, {"a": 5, "b": (2,)}, {"count": 6})


def test_a_program_by_position():
    b = pir.Builder()
    program = b.build(b.input("x", np.float64) * b.input("y", np.float64))
    assert pir.grad(program)(x=2.0, y=3.0) == [3] and pir.grad(program, 1)(x=2.0, y=3.0) == [2]


def test_scipy_takes_them():
    start = np.zeros(4)
    for fun, options in [
        (rosenbrock, {"jac": pir.grad(rosenbrock), "hess": pir.hessian(rosenbrock), "method": "trust-exact"}),
        (pir.value_and_grad(rosenbrock), {"jac": True, "method": "L-BFGS-B"}),
    ]:
        np.testing.assert_allclose(scipy.optimize.minimize(fun, start, **options).x, 1, atol=1e-4)


def branching(x):
    y, trips = x.copy(), 0
    while np.sum(y * y) < 400:
        y = y * 1.3 + np.sin(x) if trips % 2 else y + y[::-1] * 0.1
        trips += 1
    return y


def table(x):
    cost = np.zeros((5, 5))
    for i in range(1, 5):
        for j in range(1, 5):
            cost[i, j] = (x[i - 1] - 0.3 * x[j - 1]) ** 2 + min(cost[i - 1, j], cost[i, j - 1]) + cost[i - 1, j - 1]
    cost[0] *= 2
    return cost[1:, 1:].T[2]


def lists(x):
    items = [np.ones(2)]
    while len(items) < x[0] ** 2 + 6:
        items.append(np.tanh(items[-1] * x[1] + x[2:]))
    last = items.pop()
    return np.concatenate([np.stack(items).sum(0), last])


def power(x, n):
    if n == 0:
        return np.ones_like(x)
    half = power(x, n // 2)
    return half * half * x if n % 2 else half * half


def recursive(x):
    return power(np.cos(x), int(x[0] ** 2) + 5)


def waves(x):
    z = np.fft.fft(x) * np.exp(1j * x)
    for _ in range(int(x[0] ** 2) + 2):
        z = z * z / (1 + abs(z) ** 2) + 0.5j
    return z.real * z.imag


def matrices(x):
    a = A * x + np.outer(x, x)
    symmetric = a @ a.T + np.eye(4)
    values, vectors = np.linalg.eigh(symmetric)
    factor = np.linalg.cholesky(symmetric)
    return np.linalg.solve(a, x) * np.linalg.det(factor) + values * vectors[0] ** 2 + np.linalg.svd(a)[1]


def attending(x):
    q = (A * x)[None, None]
    return attention(q, q + 1, np.sin(q), causal=True)[0, 0, 2]


def mapped(x):
    return pir.vmap(lambda row: branching(row * x).sum())(A)


@pir.custom_gradient(lambda g, root, x: [g / (2 * root)])
def newton(x):
    root = x + 1
    while abs(root * root - x).max() > 1e-13:
        root = (root + x / root) / 2
    return root


def implicit(x):
    return newton(x * x + 1) * x


FUNCTIONS = [branching, table, lists, recursive, waves, matrices, attending, mapped, implicit]


@pytest.mark.parametrize("f", FUNCTIONS)
def test_tangents_and_pullbacks(f):
    quick = plainly(f)
    result, tangent = pir.jvp(quick, (X,), (V,))
    assert_matches(result, f(X), 1e-9)
    assert_matches(tangent, slope(f, X, V), 1e-5, 1e-6)
    result, pullback = pir.vjp(quick, X)
    assert_matches(result, f(X), 1e-9)
    for g in (V, X):
        (gradient,) = pullback(g)
        assert gradient @ V == pytest.approx(g @ tangent, 1e-8)


@pytest.mark.parametrize("f", [branching, recursive])
def test_inside_a_jit_function(f):
    @plainly
    def both(x, v):
        _, pullback = pir.vjp(f, x)
        total = 0.0
        for i in range(len(x)):
            total += pullback(np.eye(4)[i])[0] @ v
        return total, pir.jvp(f, (x,), (v,))[1].sum()

    assert_matches(both(X, V), [slope(f, X, V).sum()] * 2, 1e-6)


def test_in_a_builder():
    b = pir.Builder()
    x, gain = b.input("x", np.float64, [None]), b.input("gain", np.float64)
    _, tangent = pir.jvp(lambda x: b.sin(x * gain), (x,), (x,))
    _, pullback = pir.vjp(lambda x: b.sin(x * gain), x)
    program = b.build(tangent, *pullback(x))
    assert_matches(program(x=X, gain=2.0), [2 * X * np.cos(2 * X)] * 2)
    assert_matches(pir.grad(program, 1)(x=X, gain=2.0), [np.sum(X * np.cos(2 * X) - 2 * X * X * np.sin(2 * X))])


def test_containers_and_what_has_no_tangent():
    Pair = namedtuple("Pair", "first second")

    def f(p, n, name):
        return {name: Pair(p["a"] * p["b"][0] ** n, n + 1), "nothing": None}

    result, tangent = pir.jvp(f, ({"a": 2.0, "b": [3.0]}, 2, "y"), ({"b": [1], "a": None}, None, None))
    assert result == {"y": (18, 3), "nothing": None} and tangent == {"y": (12, 0), "nothing": None}
    _, pullback = pir.vjp(lambda p, c: (p["a"] * c, 1, [c]), {"a": np.float32([2, 3])}, np.float32(5))
    gradients = pullback(([1, 1] * np.ones(2), None, None))
    assert_matches([gradients[0]["a"], gradients[1]], [np.float32([5, 5]), np.float32(5)])


def test_a_list_of_a_length_that_the_data_decides():
    def halves(x):
        items = [x]
        while items[-1].max() > 0.1:
            items.append(items[-1] / 2)
        return items

    x = np.array([0.3, 0.2])
    assert_matches(pir.jvp(halves, (x,), (x,))[1], halves(x))
    assert_matches(pir.vjp(halves, x)[1]([np.ones(2), None, np.ones(2)]), [np.full(2, 1.25)])


def test_a_complex_argument():
    z, t = X + 1j * V, V - 0.5j * X
    assert np.allclose(pir.jvp(lambda z: z * np.exp(z), (z,), (t,))[1], (1 + z) * np.exp(z) * t)
    assert np.allclose(pir.jvp(lambda z: abs(z) ** 2, (z,), (t,))[1], 2 * (z.conj() * t).real)
    assert np.allclose(pir.vjp(lambda z: z * z, z)[1](t)[0], 2 * z.conj() * t)


def test_a_model():
    b = pir.Builder()
    model = b.build(b.softmax(b.input("x", np.float64, [4]) @ b.weight("w", A)))
    expected = slope(lambda x: model(x=x)[0], X, V)
    assert_matches(pir.jvp(model, (X,), (V,))[1], [expected], 1e-6)
    assert_matches(pir.jvp(lambda x: model(x=x)[0], (X,), (V,))[1], expected, 1e-6)


def test_a_changed_gradient_is_the_tangent_too():
    @pir.custom_gradient(lambda g, result, x: [3 * g])
    def rounded(x):
        return np.round(x)

    assert pir.jvp(lambda x: rounded(x) * pir.stop_gradient(x), (2.25,), (1.0,)) == (4.5, 6.75)


@pytest.mark.parametrize(
    "rule", [lambda g, x: np.clip(g, -1, 1), lambda g, x: np.sign(g), lambda g, x: g + x, lambda g, x: np.cos(x)]
)
def test_a_rule_that_is_not_linear_gives_no_tangent(rule):
    @pir.custom_gradient(lambda g, result, x: [rule(g, x)])
    def same(x):
        return x

    with pytest.raises(pir.PirError, match="not linear") as caught:
        pir.jvp(lambda x: 5 * same(x), (X,), (V,))
    assert caught.value.place.file == __file__
    assert_matches(pir.jacobian(plainly(lambda x: 5 * same(x)))(X), np.stack([rule(g, X) for g in 5 * np.eye(4)]))


def test_a_zero_tangent_passes_an_infinite_slope():
    def nested_roots(x, n):
        total = 0.0
        for _ in range(n):
            total = np.sqrt(total) + x
        return total

    assert pir.jvp(nested_roots, (4.0, 2), (1.0, None))[1] == pir.grad(nested_roots)(4.0, 2) == 1.25


def test_effects_happen_once(capsys):
    def noisy(x):
        print("called")
        return x * rng.normal(size=4)

    rng = np.random.default_rng(1)
    result, tangent = pir.jvp(noisy, (X,), (X,))
    assert_matches(tangent, result)
    result, pullback = pir.vjp(noisy, X)
    assert_matches([*pullback(X), *pullback(X)], [result, result])
    assert capsys.readouterr().out == "called\n" * 2


def test_a_tangent_keeps_no_tape_and_copies_no_table():
    def sweeps(x, n):
        x = x.copy()
        for i in range(n):
            if x[i % 7, 3] > 0:
                x.T[i % 5][:3] = np.sin(x[i % 3, 1:4]) * x[i % 7, 3] + 0.5
        return x

    def forward(x, n):
        return pir.jvp(sweeps, (x, n), (x, None))

    meter = Meter(forward, np.ones((8, 8)), 1)
    small, large = (meter(np.ones((n, n)), 60) - meter(np.ones((n, n)), 30) for n in (64, 192))
    assert small == large
    assert not any("array" in name for name in op_names(pir.compile(pir.jit(forward).program(A, 1), opt_level=0)))


def test_a_new_lambda_is_not_compiled_again(monkeypatch):
    def products(x):
        return pir.jvp(lambda x: np.sin(x), (x,), (V,))[1], pir.vjp(lambda x: np.sin(x), x)[1](V)[0]

    assert_matches(products(X), [np.cos(X) * V] * 2)
    monkeypatch.setattr("pir.transforms.products.staged", None)
    assert_matches(products(V), [np.cos(V) * V] * 2)


def test_a_function_without_source():
    f = eval("lambda x: np.sin(x) * x")
    expected = (np.cos(X) * X + np.sin(X)) * V
    assert_matches(pir.jvp(f, (X,), (V,))[1], expected)
    assert_matches(pir.vjp(f, X)[1](V), [expected])
    assert_matches(pir.jacobian(f)(X) @ V, expected)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: pir.jvp(np.sin, X, V), "as tuples"),
        (lambda: pir.jvp(np.sin, (X,), (V, V)), "must have a tuple of 1, but has a tuple of 2"),
        (lambda: pir.jvp(np.sin, (X,), (V[:1],)), "must have the shape of its value"),
        (lambda: pir.jvp(np.sin, (X,), (1.0,)), "has the shape [], but must have"),
        (lambda: pir.jvp(np.sin, (X,), (1j * V,)), "is complex"),
        (lambda: pir.jvp(np.sin, (2,), (1,)), "only floating-point"),
        (lambda: pir.jvp(lambda x: None, (X,), (V,)), "no tensor"),
        (lambda: pir.jvp(lambda x: "x", (X,), (V,)), "the result has a str"),
        (lambda: pir.jvp(3, (X,), (V,)), "takes a function"),
        (lambda: pir.vjp(np.sin, X)[1](V[:1]), "has the shape [1], but must have [4]"),
        (lambda: pir.vjp(lambda x: (x, x), X)[1](V), "must have a tuple of 2"),
        (lambda: pir.grad(rosenbrock, 1), "takes 1 positional"),
        (lambda: pir.grad(rosenbrock, -1), "from 0 up"),
        (lambda: pir.grad(rosenbrock, (0, 0)), "twice"),
        (lambda: pir.grad(scaled, 2)(X), "no such argument"),
        (lambda: pir.grad(rosenbrock)(np.arange(3)), "only floating-point"),
    ],
)
def test_bad_calls(attempt, message):
    with pytest.raises(pir.PirError, match=re.escape(message)):
        attempt()
