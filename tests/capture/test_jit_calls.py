"""What a jit function compiles for, what it reads from outside, and what it calls."""

import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from jit_support import agree, assert_same

import pir
from pir.capture import compilations as jit_module

QUICK = {"opt_level": 0, "threads": 1}


def shrink(x, limit):
    while abs(x).max() > limit:
        x = x * np.tanh(x) / 2
    return x


def layer():
    b = pir.Builder()
    w = b.weight("w", np.linspace(-1, 1, 100).reshape(10, 10))
    return b.build(b.tanh(b.input("x", "float64", [None, 10]) @ w) * b.input("gain", "float32"))


def test_it_compiles_once_for_each_set_of_dtypes_and_ranks():
    f = agree(shrink, (np.arange(5.0), 0.5), (np.arange(9.0), 0.1), (np.ones(1), 2.0))
    f(limit=0.3, x=np.ones(4))
    assert len(f.executables) == 1
    f(np.ones((2, 2)), 0.5), f(np.ones(2, np.float32), 0.5), f(np.ones(2), 1)
    assert len(f.executables) == 4


def test_past_the_cap_the_oldest_compilation_goes(monkeypatch):
    monkeypatch.setattr(jit_module, "MOST_COMPILATIONS", 3)
    f = agree(lambda x: x + 1, *(np.ones([1] * rank) for rank in range(5)))
    assert [len(exe.inputs[0].shape) for exe in f.executables] == [2, 3, 4]


def test_the_options_are_those_of_compile():
    with pytest.raises(pir.errors.MemoryLimitError):
        pir.jit(memory_limit="1KiB", **QUICK)(np.exp)(np.ones(1000))
    with pytest.raises(pir.PirError, match="did you mean 'threads'"):
        pir.jit(shrink, thread=1)


def test_the_program_has_the_arguments_as_inputs_and_can_be_saved(tmp_path):
    def f(state, n):
        return {"y": shrink(state["x"], 1) * state["pair"][1], "n": n + 1}

    pir.jit(f).program({"x": np.ones(2, np.float32), "pair": ("text", 2.0)}, 3).save(tmp_path / "f.pir")
    program = pir.load(tmp_path / "f.pir")
    assert [(p.name, p.shape, p.dtype) for p in program.inputs] == [
        ("state.x", (None,), np.float32),
        ("state.pair.1", (), np.float64),
        ("n", (), np.int64),
    ]
    x = np.array([9, 2, -4], np.float32)
    outputs = pir.compile(program, **QUICK).run({"state.x": x, "state.pair.1": 3.0, "n": 5})
    assert_same(outputs, [shrink(x, 1) * 3.0, np.array(6)])


def test_a_change_outside_is_seen_and_compiles_only_once_more():
    table, settings, axis = np.arange(200.0).reshape(2, 100), {"rate": 0.5}, 0

    def f(x):
        return table.sum(axis) * settings["rate"] + x

    compiled, seen = agree(f, 1.0), set()
    for step in range(3):
        table[0, step] = -1
        settings["rate"] /= 2
        assert_same(compiled(1.0), f(1.0))
        seen |= set(compiled.executables)
    assert len(seen) == 1
    axis = 1  # this cannot be an input
    assert_same(compiled(1.0), f(1.0))


def test_methods_and_attributes():
    class Model:
        def __init__(self, scale):
            self.scale = scale

        @property
        def twice(self):
            return 2 * self.scale

        @pir.jit(**QUICK)
        def __call__(self, x):
            return x * self.twice

    first, second = Model(1.0), Model(np.arange(2))
    assert first(3) == 6 and second(3).tolist() == [0, 6]
    first.scale = 5.0
    assert first(3) == 30


@pir.jit(**QUICK)
def doubled(x):
    return 2 * x


def test_it_can_be_pickled():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    twin = pickle.loads(pickle.dumps(agree(shrink, (np.ones(2), 0.5))))
    assert_same(twin(np.ones(3), 0.1), shrink(np.ones(3), 0.1))


def test_threads_may_call_at_once():
    f, results = pir.jit(shrink, **QUICK), {}
    threads = [threading.Thread(target=lambda n=n: results.update({n: f(np.arange(n), 0.5)})) for n in (3.0, 4.0, 5.0)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_same(dict(sorted(results.items())), {n: shrink(np.arange(n), 0.5) for n in (3.0, 4.0, 5.0)})
    assert len(f.executables) == 1


def test_programs_and_jit_functions_are_callable_inside_and_share_their_weights():
    model, inner = layer(), pir.jit(shrink, **QUICK)

    def f(x, n):
        for i in range(n):
            (x,) = model(x=x, gain=i + 1.0)
        return inner(model(x=x, gain=2)[0], 0.5)

    weights = pir.jit(f).program(np.eye(2, 10), 3).weights
    assert list(weights) == ["w"] and np.shares_memory(weights["w"], model.weights["w"])
    agree(f, (np.eye(2, 10), 3), (np.ones((1, 10)), 0))


def test_a_call_may_replace_a_weight():
    model, x, w = layer(), np.eye(2, 10), np.eye(10)
    assert_same(model(x=x, gain=1, w=w), [np.tanh(x)])
    agree(lambda x, weights: model(x=x, gain=1, **weights), (x, {"w": w}))
    with pytest.raises(pir.PirError, match=r"'w' has shape \[3, 3\]"):
        model(x=x, gain=1, w=np.eye(3))


def test_a_jit_function_is_callable_in_a_builder():
    b = pir.Builder()
    program = b.build(pir.jit(shrink)(b.input("x", "float64", [None]), 0.5))
    assert_same(pir.compile(program, **QUICK).run({"x": np.arange(7.0)}), [shrink(np.arange(7.0), 0.5)])


def differences(f, x, step=1e-6):
    return np.array([(np.sum(f(x + d)) - np.sum(f(x - d))) / (2 * step) for d in np.eye(len(x)) * step])


def winding(x, n):
    total, rows = 0, []
    for i in range(n):
        if x[i % 3] > 2:
            break
        x = np.sin(x) * 3
        x[0] += x[1] ** 2 / 9
        rows.append(x * i)
        total += x.sum()
    return total + np.stack(rows).sum()


@pytest.mark.parametrize("wrap", [lambda f: f, pir.jit(**QUICK)], ids=["plain", "jit"])
def test_gradients_go_through_control_flow(wrap):
    x, f = np.array([0.3, -0.2, 0.1]), pir.value_and_grad(wrap(winding), "x")
    for n in (1, 5):
        loss, slope = f(x, n)
        assert loss == pytest.approx(winding(x, n))
        np.testing.assert_allclose(slope, differences(lambda x, n=n: winding(x, n), x), 1e-5)
    assert len(f._compiled.executables) == 1


def test_gradients_inside_a_loop_of_closures_and_of_gradients():
    def descend(x, target, steps):
        for _ in range(steps):
            (slope,) = pir.grad(lambda x: np.sum((shrink(x, 2) - target) ** 2), "x")(x)
            x = x - 0.1 * slope
        return x

    x, target = np.array([1.0, -1.0]), np.array([0.5, 0.25])
    assert_same(pir.jit(descend, **QUICK)(x, target, 4), target + (x - target) * 0.8**4)
    assert_same(pir.grad(pir.jit(descend, **QUICK), "target")(x, target, 4), [np.full(2, 1 - 0.8**4)])


def test_gradients_of_a_models_weights_inside():
    model, x = layer(), np.eye(2, 10)

    def f(x):
        return pir.grad(lambda: model(x=x, gain=1)[0], model.weights)()

    assert_same(pir.jit(f, **QUICK)(x), pir.grad(model, "w")(x=x, gain=1))


def test_random_numbers_and_gradient_overrides_inside():
    @pir.custom_gradient(lambda g, result, x: g if x.sum() > 0 else -g)
    def rounded(x):
        return np.round(x)

    def walk(seed, n):
        x = pir.random.normal(seed, 2)
        for i in range(n):
            step = kept = pir.random.uniform((seed, i))
            step += 1
            x = x + step * kept * pir.random.categorical((seed, i), x)
        return x

    agree(walk, (1, 4))
    slope = pir.grad(pir.jit(lambda x: rounded(x) * pir.stop_gradient(x), **QUICK), "x")
    assert_same([slope(np.array([2.5])), slope(np.array([-2.5]))], [[np.array([2.5])]] * 2)


def test_a_function_without_source():
    square = eval("lambda x: x * x")
    with pytest.raises(pir.PirError, match="needs the source"):
        pir.jit(square)(3.0)
    assert pir.grad(square, "x")(3.0) == [6]


def test_the_source_may_be_on_the_command_line():
    code = "import pir\n@pir.jit(opt_level=0)\ndef f(n):\n    return n if n > 0 else -n\nprint(f(-3))"
    done = subprocess.run([sys.executable, "-c", code, "more"], capture_output=True, text=True)
    assert done.stdout == "3\n", done.stderr
