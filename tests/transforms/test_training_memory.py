"""What a gradient program keeps, and how it meets a memory limit."""

import pickle
import re
from collections import Counter

import numpy as np
import pytest
from support import assert_matches, checked, parse, to_host

import pir
from pir.base.units import parse_bytes
from pir.dialects.control import WhileOp, walk
from pir.dialects.printer import print_module
from pir.dialects.program import Module
from pir.errors import MemoryLimitError
from pir.executor.artifact import Fit
from pir.executor.compiled import build
from pir.executor.options import Options
from pir.executor.source import Source
from pir.executor.training import fitting
from pir.passes.autodiff.checkpoint import Spacing

rng = np.random.default_rng(0)
ROW = 4096
"""The bytes of the loops' state."""


def normal(*shape, scale=1.0):
    return rng.standard_normal(shape, np.float32) * np.float32(scale)


def peak(exe, inputs):
    exe.run(inputs)
    return exe.memory_stats().peak_bytes


def counted(b, trips, body, *values):
    return b.while_(lambda i, *_: i < trips, lambda i, *state: (i + 1, *body(i, *state)), (0, *values))[1:]


def tapes(program):
    loops = [op for op in walk(Module.view(program).body) if isinstance(op, WhileOp)]
    return sorted(str(x.type) for x in loops[0].results if str(x.type).startswith("array"))


def gradient_of_loop(body, shape=(16, 64), wrt=("h", "w")):
    b = pir.Builder()
    h, w, xs = b.input("h", "f", shape), b.input("w", "f", [64, 64]), b.input("xs", "f", [7, *shape])
    return pir.grad(b.build(*counted(b, b.input("n", np.int64), lambda i, h: [body(b, h, w, xs[i % 7])], h)), wrt)


# Saving little


def test_a_recurrent_step_keeps_one_state():
    """The output is the next trip's input, and the row of `xs` follows from the counter."""
    assert tapes(gradient_of_loop(lambda b, h, w, x: b.tanh(x @ w + h @ w))) == ["array<tensor<16x64xf32>>"]


def test_a_mask_is_kept_where_a_mask_will_do():
    assert tapes(gradient_of_loop(lambda b, h, w, x: b.relu(h @ w), wrt=["h"])) == ["array<tensor<16x64xi1>>"]


def test_a_linear_step_keeps_nothing():
    assert tapes(gradient_of_loop(lambda b, h, w, x: h @ w * x + 1, wrt=["h"])) == []


def test_a_size_is_kept_where_a_size_will_do():
    b = pir.Builder()
    h = b.input("h", "f", [None, 64])
    program = b.build(*counted(b, b.input("n", np.int64), lambda i, h: [b.concat([h, h[-1:] * 2])], h))
    assert set(tapes(pir.grad(program, ["h"]))) == {"array<tensor<i64>>"}


def test_cheap_results_are_computed_again_and_products_are_not():
    b, layers = pir.Builder(), 12
    x = b.input("x", "f", [1024, 32])
    for n in range(layers):
        x = b.relu(b.normalize(x @ b.weight(f"w{n}", normal(32, 32)), 0) * b.weight(f"gain{n}", normal(32)))
    exe = checked(pir.grad(b.build(x * x), [f"{name}{n}" for name in ("w", "gain") for n in range(layers)]))
    assert peak(exe, {"x": normal(1024, 32)}) < (layers + 5) * 1024 * 32 * 4  # keeping all would take two a layer
    assert Counter(op.name for op in exe._compiled.compilation.module.op.walk())["pir.matmul"] == 3 * layers - 1


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize(
    "read",
    [
        lambda b, xs, i: xs[i],
        lambda b, xs, i: xs[i : i + 1][0],
        lambda b, xs, i: xs[b.stack([i, i])].sum(0),
        lambda b, xs, i: xs.T[:, i],
        lambda b, xs, i: b.if_(i % 2 == 0, lambda: xs[i], lambda: -xs[0]),
    ],
    ids=["index", "slice", "gather", "view", "branch"],
)
def test_the_gradient_of_a_part_is_added_in_place(read, level):
    """A second whole gradient at the peak would mean a copy on every trip."""
    b, xs = pir.Builder(), normal(2048, 64)
    table = b.input("xs", "f", xs.shape)
    (total,) = counted(b, 20, lambda i, total: [total + b.sin(read(b, table, i)).sum()], np.float32(0))
    exe, wholes = checked(pir.grad(b.build(total), ["xs"]), level), 1
    if "transpose" in print_module(exe._compiled.compilation.module):
        wholes += 1  # the output is made row-major, once
    assert peak(exe, {"xs": xs}) < (wholes + 0.2) * xs.nbytes


@pytest.mark.parametrize("level", [1, 2])
def test_a_table_that_is_updated_in_place_is_not_kept(level):
    b, xs = pir.Builder(), normal(2048, 64)
    (table,) = counted(b, 50, lambda i, t: [b.update(t, i + 1, b.sin(t[i]) * t[i + 1])], b.input("xs", "f", xs.shape))
    assert peak(checked(pir.grad(b.build(table), ["xs"]), level), {"xs": xs}) < 1.3 * xs.nbytes


def test_a_detector_trains_in_flat_memory(device):
    """The loss is under an If on "any positive samples", and their number differs from step to step."""
    b, weights = pir.Builder(), {"filters": normal(8, 3, 3, 3, scale=0.2), "boxes": normal(8, 4, scale=0.2)}
    w = {name: b.weight(name, array) for name, array in weights.items()}
    features = b.relu(b.conv(b.input("image", "f", [2, 3, 16, 16]), w["filters"], pads=1))
    cells, positive = features.transpose(0, 2, 3, 1).reshape(-1, 8), b.input("positive", bool, [512])
    loss = b.if_(positive.any(), lambda: ((cells[positive] @ w["boxes"] - 1) ** 2).mean(), lambda: np.float32(0))
    trainer = checked(pir.value_and_grad(b.build(loss), list(w)), 2, device)
    image, losses, reserved = normal(2, 3, 16, 16), [], []
    for step in range(200):
        chosen = rng.random(512) < (0, 0.1, rng.random(), 1)[step % 4]
        loss, *gradients = to_host(trainer.run({"image": image, "positive": chosen}))
        assert chosen.any() == any(gradient.any() for gradient in gradients)
        weights = {name: weights[name] - 0.1 * gradient for name, gradient in zip(w, gradients, strict=True)}
        trainer.weights.update(weights)
        losses.append(loss)
        reserved.append(trainer.memory_stats().reserved_bytes)
        assert trainer.memory_stats().live_bytes == 0
    assert losses[-1] < losses[3] / 3
    assert max(reserved[20:]) <= max(reserved[:20]) + (24 << 10)  # the pool's slack


# Loops under a limit


def recurrent():
    return gradient_of_loop(lambda b, h, w, x: b.tanh(x + h @ w))


def loop_inputs(trips):
    return {"h": normal(16, 64), "w": normal(64, 64, scale=0.1), "xs": normal(7, 16, 64), "n": trips}


def test_a_long_loop_fits_in_a_tenth(device):
    """It is read back from text, so the loops are known by their form alone."""
    step, inputs = parse(print_module(Module.view(recurrent()))), loop_inputs(3000 if device == "cpu" else 1500)
    plain = pir.compile(step, device)
    expected = to_host(plain.run(inputs))
    limit = plain.memory_stats().peak_bytes // 10
    lean = pir.compile(step, device, memory_limit=limit)
    assert_matches(lean.run(inputs), expected)
    assert lean.memory_stats().peak_bytes <= limit and lean._compiled.fit.spacing == "growing"


def test_memory_grows_as_the_root_and_then_as_the_logarithm():
    exe = pir.compile(recurrent(), memory_limit=120 * ROW)
    fixed = peak(exe, loop_inputs(1))
    assert peak(exe, loop_inputs(900)) - fixed < 3 * 30 * ROW and exe._compiled.fit.spacing == "growing"
    assert peak(exe, loop_inputs(4096)) - fixed < 2 * 12 * ROW and exe._compiled.fit.spacing == "halving"


@pytest.mark.parametrize("spacing", Spacing)
def test_checkpoints_leave_the_gradients_the_same(spacing):
    """Nested loops, a branch, a value that grows, and an array that the loop reads, for every short trip count."""
    b = pir.Builder()
    x = b.input("x", np.float64, [3])

    def body(i, h, history, items):
        (h,) = counted(b, i % 4, lambda j, h: [b.sin(h + items[j % b.length(items)])], h)
        h = b.if_(h[0] > 0, lambda: h * x, lambda: b.cos(h + history.mean()))
        return h, b.concat([history, h[:1]]), b.append(items, h)

    h, history, _ = counted(b, b.input("n", np.int64), body, x, x, b.append(b.array(np.float64), x))
    step = pir.value_and_grad(b.build(h.sum() + (history**2).sum()), ["x"])
    plain = checked(step, 0)
    options = Options(opt_level=0, memory_limit=1 << 30, check_leaks=True)
    lean = pir.Executable(build(Source.of(step), options, Fit(spacing.name.lower(), None)), options)
    assert lean._compiled.artifact.fitted.spacing == spacing.name.lower()
    for trips in range(12):
        inputs = {"x": np.array([-0.7, 0.4, 1.1]), "n": trips}
        assert_matches(lean.run(inputs), plain.run(inputs), rtol=1e-12, atol=0)


def test_a_loop_inside_a_loop_is_checkpointed_too():
    def body(b, h, w, x):
        return counted(b, 400, lambda _, h: [b.tanh(x + h @ w)], h)[0]

    assert peak(pir.compile(gradient_of_loop(body), memory_limit="1GiB"), loop_inputs(2)) < 100 * ROW


# Straight-line code under a limit


def deep(batch=256):
    b = pir.Builder()
    x, w = b.input("x", "f", [batch, 64]), b.weight("w", normal(64, 64, scale=0.1))
    for _ in range(12):
        x = x + b.tanh(x @ w) @ w.T
    return pir.value_and_grad(b.build(x), ["w"])


@pytest.mark.parametrize(("batch", "level"), [(256, 0), (None, 0), (256, 2)])
def test_a_deep_net_fits_in_half(batch, level, device):
    step, inputs = deep(batch), {"x": normal(256, 64)}
    plain = checked(step, level, device)
    expected = to_host(plain.run(inputs))
    lean = checked(step, level, device, memory_limit=plain.memory_stats().peak_bytes // 2)
    assert_matches(lean.run(inputs), expected)
    assert lean.memory_stats().peak_bytes <= plain.memory_stats().peak_bytes // 2


@pytest.mark.parametrize("batch", [256, None])
def test_a_deep_net_ahead_of_a_branch_fits_in_half_too(batch):
    """All of its backward pass serves one branch of an If, where nothing could be dropped and computed again."""
    b = pir.Builder()
    x, w = b.input("x", "f", [batch, 64]), b.weight("w", normal(64, 64, scale=0.1))
    for _ in range(12):
        x = x + b.tanh(x @ w) @ w.T
    step = pir.grad(b.build(b.if_(b.input("any", bool), (x * x).sum, lambda: np.float32(0))), ["w"])
    plain, inputs = checked(step), {"x": normal(256, 64), "any": True}
    lean = checked(step, memory_limit=peak(plain, inputs) // 2)
    assert_matches(lean.run(inputs), plain.run(inputs))


def test_a_new_plan_keeps_the_trained_weights():
    step, inputs, w = deep(None), {"x": normal(256, 64)}, normal(64, 64, scale=0.1)
    plain, lean = pir.compile(step, opt_level=0), pir.compile(step, opt_level=0, memory_limit="1.2MiB")
    plain.weights["w"] = lean.weights["w"] = w
    before = lean._compiled
    assert_matches(lean.run(inputs), plain.run(inputs))
    assert lean._compiled is not before
    assert_matches(pickle.loads(pickle.dumps(lean)).run(inputs), plain.run(inputs))


@pytest.mark.parametrize(("kind", "level"), [("deep", 0), ("loop", 2)])
def test_a_limit_that_cannot_be_met_names_the_smallest(kind, level):
    step, inputs = (deep(), {"x": normal(256, 64)}) if kind == "deep" else (recurrent(), loop_inputs(200))
    plain = pir.compile(step, opt_level=level)
    expected = plain.run(inputs)

    def refusal(limit):
        exe = pir.compile(step, opt_level=level, memory_limit=limit)
        with pytest.raises(MemoryLimitError, match="cannot be met") as caught:
            exe.run(inputs)
        assert exe.memory_stats().live_bytes == 0
        return re.search(r"the smallest that can is (\d+) bytes \((.*)\)", str(caught.value)).groups()

    count, text = refusal(1000)
    assert int(count) <= parse_bytes(text) < plain.memory_stats().peak_bytes / 2
    assert_matches(pir.compile(step, opt_level=level, memory_limit=int(count)).run(inputs), expected)
    assert refusal(int(count) - 1) == (count, text)


def test_a_large_need_is_estimated_without_taking_it(monkeypatch):
    monkeypatch.setattr(fitting, "TRIAL_BYTES", 0)
    monkeypatch.setattr(fitting, "SCRATCH_BYTES", 0)
    step, inputs = deep(), {"x": normal(256, 64)}
    with pytest.raises(MemoryLimitError, match="is about") as caught:
        pir.compile(step, opt_level=0, memory_limit=1000).run(inputs)
    limit = int(re.search(r"about (\d+) bytes", str(caught.value))[1])
    assert peak(pir.compile(step, opt_level=0, memory_limit=limit), inputs) > 0.8 * limit


def test_the_slope_of_an_activation_is_one_tensor():
    b, inputs = pir.Builder(), {"x": normal(512, 16), "u": normal(16, 256, scale=0.3), "v": normal(256, 16)}
    x, u, v = (b.input(name, "f", array.shape) for name, array in inputs.items())
    h = x @ u
    program = pir.grad(b.build(b.tanh(0.5 * h * (1 + b.erf(h * 0.5**0.5)) @ v)), ["u", "v"])
    assert peak(checked(program, 2, threads=1), inputs) < 3 * 512 * 256 * 4
