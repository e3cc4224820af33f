"""Gradients of functions, `stop_gradient` and `custom_gradient`."""

import pickle

import numpy as np
import pytest
from differences import assert_gradients, assert_second_gradients
from onnx_support import normal
from support import assert_matches, checked, run
from test_calls import layer

import pir
from pir.dialects.program import Module
from pir.dialects.verify import verify
from pir.executor.compile.cpu.table import has_native_form
from pir.passes.pipeline import PASSES, Target, optimise

F32 = np.float32
X, Y = np.array([0.5, -1.5, 2.0]), np.array([1.0, 2.0, -3.0])
XY = {"x": X, "y": Y}


def built(function):
    """`function(b, x, y)` as a program."""
    b = pir.Builder()
    results = function(b, b.input("x", "f8", [None]), b.input("y", "f8", [None]))
    return b.build(*(results if isinstance(results, list) else [results]))


def cubic(x, y, gain=2.0):
    return gain * x * x * x * y, {"sum": x + y, "note": "text"}


def test_a_gradient_takes_the_parameters_of_its_function():
    def build(b, x, y):
        loss, gy, gx, rest = pir.value_and_grad(cubic, ["y", "x"], other_outputs=True)(x, y=y)
        assert rest["note"] == "text"
        return [loss, gy, gx, rest["sum"], *pir.grad(cubic, "gain")(x, Y), *pir.grad(cubic, "x")(x, x, 1)]

    expected = [(2 * X**3 * Y).sum(), 2 * X**3, 6 * X**2 * Y, X + Y, (X**3 * Y).sum(), 3 * X**3]
    assert_matches(run(built(build), XY, 0), expected)


def test_the_gradient_of_a_tree_is_such_a_tree():
    def build(b, x, y):
        (g,) = pir.grad(lambda p: p["w"][0] * p["w"][1], "p")({"w": (x, y), "unused": 1.0})
        assert isinstance(g["w"], tuple)
        return [*g["w"], g["unused"]]

    assert_matches(run(built(build), XY, 0), [Y, X, 0.0])


def test_nested_gradients_do_not_confuse_their_variables():
    def build(b, x, y):
        inner = pir.grad(lambda x: x * pir.grad(lambda z: x + z, "z")(x)[0], "x")(x)
        third = pir.grad(pir.grad(pir.grad(cubic, "x"), "x"), "x")(x, y)
        return [*inner, *third, *pir.grad(lambda z: z * z * y, "z")(X)]

    assert_matches(run(built(build), XY, 0), [np.ones(3), 12 * Y, 2 * X * Y])


def descent(b, x, y):
    def energy(z):
        z = b.while_(lambda i, z: i < 2, lambda i, z: (i + 1, b.sin(z * y)), (0, z))[1]
        return b.if_(z.sum() > 0, lambda: z * z, lambda: z * x)

    return b.while_(lambda i, z: i < 3, lambda i, z: (i + 1, z - 0.1 * pir.grad(energy, "z")(z)[0]), (0, x))[1]


def test_a_gradient_in_a_loop_and_the_gradient_of_that(level, device):
    b, z = pir.Builder(), X
    start, y, x = (b.input(name, "f8", [3]) for name in "zyx")
    end = b.sin(b.sin(start * y) * y)
    slope = checked(pir.grad(b.build(b.if_(end.sum() > 0, lambda: end * end, lambda: end * x)), "z"), 0)
    for _ in range(3):
        z = z - 0.1 * slope.run(XY | {"z": z})[0]
    assert_matches(run(built(descent), XY, level, device), [z])
    if not level:
        assert_gradients(built(descent), [XY, {"x": -X, "y": Y}])


def test_all_weights_of_a_program():
    first, second, x = normal(3, 3), normal(3, 3, seed=1), normal(2, 3)
    f, g, b = layer(first), layer(second), pir.Builder()

    def both(x):
        return g(x=f(x=x)[0])

    value = b.input("x", F32, [2, 3])
    program = b.build(*both(value), b.weight("steps", 0), *pir.grad(both, g.weights)(value))
    assert [port.name for port in pir.grad(program, program.weights).outputs] == ["grad_w", "grad_w_1"]
    hidden = np.tanh(x @ first)
    expected = hidden.T @ (1 - np.tanh(hidden @ second) ** 2)
    assert_matches(run(pir.grad(program, g.weights), {"x": x}, 0), [expected])
    exe = checked(program, 0)
    assert_matches(exe.run({"x": x})[2], expected)
    assert exe._compiled.trainable == {"w_1"}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: pir.grad(cubic, "gian"), "no parameter 'gian'; did you mean 'gain'"),
        (lambda x: pir.grad(x, "x"), "or a function, not a Value"),
        (lambda x: pir.grad(cubic, "x")(x), "missing a required argument: 'y'"),
        (lambda x: pir.grad(cubic, "y")(x, 1), "'y' has dtype int64"),
        (lambda x: pir.grad(lambda x: x > 0, "x")(x), "must be floating-point"),
        (lambda x: pir.grad(lambda x: None, "x")(x), "must be a tensor, not None"),
        (lambda x: pir.custom_gradient(lambda g, r, x, y: g)(lambda x, y: x)(x, x), "each of 2 arguments"),
        (
            lambda x: pir.custom_gradient(lambda g, r, x: g[None])(lambda x: x)(x),
            r"\[1, 3\] for an argument of shape \[3\]",
        ),
        (lambda x: pir.custom_gradient(cubic)(x), "is a decorator"),
    ],
)
def test_mistakes(mistake, message):
    b = pir.Builder()
    x = b.input("x", "f8", [3])
    with pytest.raises(pir.PirError, match=message):
        mistake(x)
    assert_matches(run(b.build(x), {"x": X}, 0), [X])


@pir.custom_gradient(lambda g, result, x, limit: [g.builder.clip(g, -limit, limit), None])
def clipped(x, limit):
    return x


@pir.custom_gradient(lambda g, result, x: g / (2 * result))
def root(x):
    b = x.builder
    return b.while_(lambda r: abs(r * r - x).max() > 1e-14, lambda r: (r + x / r) / 2, x)


def overridden(b, x, y):
    def trip(i, z):
        return i + 1, b.if_(i < 5, lambda: clipped(z * 3, y * y) * 2, lambda: z)

    return b.while_(lambda i, z: i < 2, trip, (0, x))[1] + pir.stop_gradient({"x": x})["x"] * y * x


def plain(b, x, y):
    def trip(i, z):
        return i + 1, b.if_(i < 5, lambda: z * 3 * 2, lambda: z)

    return b.while_(lambda i, z: i < 2, trip, (0, x))[1] + x * y * x


SLOPES = [np.minimum(Y * Y, 6 * np.minimum(Y * Y, 2)) * 3 + X * Y, X * X]


def test_overrides_hold_at_every_level(level, device):
    outputs = run(pir.value_and_grad(built(overridden), ["x", "y"]), XY, level, device)
    assert_matches(outputs, [(36 * X + X * Y * X).sum(), *SLOPES])


def test_overrides_survive_saving_pickling_calls_and_passes(tmp_path):
    program = built(overridden)
    program.save(tmp_path / "p.pir")
    programs = [pir.load(tmp_path / "p.pir"), pickle.loads(pickle.dumps(program))]
    programs.append(built(lambda b, x, y: program(x=x, y=y)))
    module = Module.of(program)
    for name in [name for name in PASSES if name not in ("expand", "grad", "value-and-grad")]:
        for target in (Module.of(program), module):
            PASSES[name]()(target)
            verify(target.op)
            programs.append(Module.of(target.program()).program())
    for program in programs:
        assert_matches(run(pir.grad(program, ["x", "y"]), XY, 0), SLOPES)


def test_overrides_leave_nothing_in_a_compiled_program():
    def kernels(function):
        module = Module.of(built(function))
        optimise(module, Target("cpu", has_native_form), 2)
        return [op.name for op in module.op.walk()]

    assert kernels(overridden) == kernels(plain)


def test_a_rule_that_reads_the_result_can_be_differentiated_again():
    program = built(lambda b, x, y: root(x * x + 1) * y)
    assert str(pir.grad(program, "x")).count("pir.while") == 1
    assert_gradients(program, [XY])
    assert_second_gradients(program, [XY])


def test_a_rule_replaces_an_infinite_slope_and_leaves_what_the_function_closes_over():
    def build(b, x, y):
        @pir.custom_gradient(lambda g, results, pair, power: [(g[0] + 2 * g[1], 0), None])
        def f(pair, power=0.5):
            return (pair[0] * 0) ** power + pair[1], y * y, b.dim(y, 0)

        first, second, count = f((x, y))
        return first + second * count

    assert_matches(run(pir.grad(built(build), ["x", "y"]), XY, 0), [np.full(3, 7.0), 6 * Y])


def test_overrides_run_on_plain_arrays():
    assert clipped(X, 1.0) is X and clipped.__name__ == "clipped"
    stopped = pir.stop_gradient([X, 2.0])
    assert (stopped[0] == X).all() and stopped[1] == 2
    assert not np.shares_memory(stopped[0], X)
