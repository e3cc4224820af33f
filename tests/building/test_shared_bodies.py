"""A large program is in its caller once, however often it is called; and gradients go through functions."""

import numpy as np
import pytest
from support import assert_matches, checked, is_all_native

import pir
from pir.errors import PirError

LAYERS = 70
RANDOM = np.random.default_rng(0)
WEIGHTS = [(np.eye(16) + RANDOM.standard_normal((16, 16)) / 20).astype(np.float32) for _ in range(LAYERS)]
X = RANDOM.standard_normal((3, 16)).astype(np.float32)


def plain(x, weights=WEIGHTS):
    for w in weights:
        x = np.tanh(x @ w)
    return x


def model(counts=False):
    b = pir.Builder()
    y = plain(b.input("x", "float32", [None, 16]), [b.weight(f"w{i}", w) for i, w in enumerate(WEIGHTS)])
    if counts:
        calls = b.state("calls", np.float32(0))
        b.assign(calls, calls + 1)
        y = y + calls
    return b.build(y, np.sinh(y))


def stepped(step, x):
    for scale in (1, 2, 3):
        x = x + scale * step(x)
    return step(x) - step(-x)


def built(function):
    b = pir.Builder()
    return b.build(function(b.input("x", "float32", [None, 16])))


def copies(program):
    return str(program).count("pir.tanh") / LAYERS


@pytest.mark.parametrize("level", [0, 2])
def test_a_builder_has_one_copy(level):
    inner = model()
    program = built(lambda x: stepped(lambda x: inner(x=x)[0], x))
    assert copies(program) == 1 and set(program.weights) == set(inner.weights)
    exe = checked(program, level)
    assert_matches(exe.run({"x": X}), [stepped(plain, X)])
    if level:
        compilation = exe._compiled.compilation
        (function,) = compilation.plan.functions
        assert is_all_native(exe) and len(function.parameters) == len(function.results) == 1
        assert sum(type(x.layout).__name__ == "Panels" for x in compilation.artifact.code.literals if x) == LAYERS


def test_a_jit_function_has_one_copy_and_one_call_leaves_no_function():
    inner = model()
    compiled = pir.jit(lambda x: stepped(lambda x: inner(x=x)[0], x), opt_level=0)
    assert_matches(compiled(X), stepped(plain, X))
    assert copies(compiled.program(X)) == 1
    assert "pir.function" not in str(built(lambda x: inner(x=x)[0]))


def test_each_call_has_its_own_state_and_weights():
    inner, other = model(counts=True), WEIGHTS[0].T.copy()
    program = built(lambda x: inner(x=x)[0] + inner(x=x, w0=other)[0] + inner(x=x)[0] + inner(x=x)[0])
    exe, once = checked(program, 0), 3 * plain(X) + plain(X, [other, *WEIGHTS[1:]])
    assert copies(program) <= 2
    assert_matches([exe.run({"x": X})[0] for _ in range(2)], [once + 6, once + 22])


def test_the_gradient_of_a_program_with_calls():
    inner = model()
    program = built(lambda x: sum(inner(x=x * scale)[0] for scale in (1, 2, 3, 4)))
    expected = built(lambda x: sum(plain(x * scale) for scale in (1, 2, 3, 4)))
    assert copies(program) == 1
    assert_matches(*(checked(pir.grad(p, ["x"]), 0).run({"x": X}) for p in (program, expected)))


def horner(x, c, i):
    return c[i] if i == len(c) - 1 else c[i] + x * horner(x, c, i + 1)


def product(a):
    return a[0] if len(a) == 1 else product(a[: len(a) // 2]) * product(a[len(a) // 2 :])


@pytest.mark.parametrize("level", [0, 2])
def test_gradients_through_recursion(level):
    x, c = np.float64(0.7), np.linspace(1, 2, 7)
    slope = pir.grad(pir.jit(lambda x, c: horner(x, c, 0), opt_level=level, check_leaks=True), ["x", "c"])
    expected = [np.polynomial.Polynomial(c).deriv()(x), x ** np.arange(7)]
    np.testing.assert_allclose(np.hstack(slope(x, c)), np.hstack(expected))
    program = pir.grad(pir.jit(product).program(c), ["a"])
    assert_matches(checked(program, level).run({"a": c}), [c.prod() / c])


def test_a_result_that_the_loss_does_not_read_adds_nothing():
    def halves(x, n):
        if n == 0:
            return x * 3, np.sqrt(x)
        value, root = halves(x / 2, n - 1)
        return value + x, root

    slope = pir.grad(pir.jit(lambda x, n: halves(x, n)[0].sum(), opt_level=0), ["x"])
    assert slope(np.zeros(2), 1)[0].tolist() == [2.5, 2.5]


def test_a_second_gradient_through_recursion():
    x, c = np.float64(0.7), np.linspace(1, 2, 5)
    slope = pir.grad(lambda x, c: horner(x, c, 0), ["x"])
    curvature = pir.grad(pir.jit(lambda x, c: slope(x, c)[0], opt_level=0), ["x"])
    np.testing.assert_allclose(curvature(x, c)[0], np.polynomial.Polynomial(c).deriv(2)(x))


def test_a_recursion_on_lists_has_no_gradient():
    def powers(x, n):
        return [x] if n == 0 else powers(x * x, n - 1) + [x]

    with pytest.raises(PirError, match="recursion that takes or gives .* has no gradient") as caught:
        pir.grad(pir.jit(lambda x, n: powers(x, n)[0]), ["x"])(np.ones(1), 3)
    assert caught.value.place.file == __file__
