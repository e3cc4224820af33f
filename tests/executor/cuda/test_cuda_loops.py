"""Small loops as one kernel: their results with the switch on and off, what they save, and how they stop."""

import sys
import time

import numpy as np
import pytest
import random_loops
from cuda_support import F32, I64, emulated, gpu, normal, program_of  # noqa: F401
from op_samples import SAMPLES
from random_programs import check
from support import ROOT, assert_matches, checked, run

import pir
from pir.dialects.base import OPS
from pir.dialects.shape import IotaOp
from pir.errors import MemoryLimitError, RunError, RunTimeoutError
from pir.executor.cuda import loops
from pir.executor.cuda.kernels import KERNELS
from pir.executor.cuda.nests import NestKernel

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def entered(monkeypatch):
    """Turns the switch on, and lists the kernel of each loop that then runs as one."""
    sources, run_kernel = [], loops.LoopStep.run
    monkeypatch.setenv(loops.SWITCH, "1")
    monkeypatch.setattr(loops.LoopStep, "run", lambda *given: (sources.append(given[2].text), run_kernel(*given)))
    return sources


def count_to(b, n, trip, *values):
    return b.while_(lambda i, *_: i < n, lambda i, *rest: (i + 1, *trip(i, *rest)), (0, *values))[1:]


def gru(b, n, xs, h, wx, wh):
    def cell(i, h):
        x, y, size = xs[i] @ wx, h @ wh, h.shape[1]
        gates = b.sigmoid(x[:, : 2 * size] + y[:, : 2 * size])
        new = b.tanh(x[:, 2 * size :] + gates[:, :size] * y[:, 2 * size :])
        return [new + gates[:, size:] * (h - new)]

    return count_to(b, n, cell, h)


def gru_inputs(steps, size=16):
    weights = {"wx": normal(size, 3 * size) / size, "wh": normal(3 * size, size).T.copy() / size}
    return {"n": I64(steps), "xs": normal(steps, 1, size), "h": normal(1, size), **weights}


def conjugate_gradients(b, a, rhs):
    def trip(x, r, p, rr):
        ap = (a * p).sum(1)
        alpha = rr / (p * ap).sum()
        r = r - alpha * ap
        return x + alpha * p, r, r + (new := (r * r).sum()) / rr * p, new

    return b.while_(lambda x, r, p, rr: rr > 1e-20, trip, (b.zeros_like(rhs), rhs, rhs, (rhs * rhs).sum()))[0]


def line_search(b, n, x):
    """A branch on data, and in it a loop whose trips depend on data."""

    def halved(x):
        return b.while_(lambda y: abs(y).max() > 1, lambda y: (y * 0.5,), (x * 9,))[0]

    return count_to(b, n, lambda i, x: [b.if_(x[i % 20] > 0, lambda: halved(x), lambda: -x[::-1]) + x.mean()], x)


def swaps(b, n, x, y, sizes, scale):
    """Its values trade places and overlap themselves, and some live on the host."""

    def trip(i, x, y, z, sizes, scale, k):
        return y, x.T, z[::-1], sizes[::-1] + i, scale * x[0, i % 5].astype("f2"), b.where(i == 2, k, -k - 1)

    return count_to(b, n, trip, x, y, x + y, sizes, scale, b.constant(3, "int8"))


def rows_written(b, n, table, h):
    """`out` is far too large for a block, but a trip touches one row."""

    def trip(i, out, h):
        h = b.tanh(table[h.argmax()] + h.cumsum(0))
        return b.if_(i % 3 != 1, lambda: b.update(out, i, h), lambda: out), h

    return count_to(b, n, trip, b.zeros([900, 40]), h)


def rows_appended(b, n, x):
    def trip(i, rows, x):
        return b.concat([rows, x[None], -x[None]], 0), count_to(b, 2, lambda j, x: [b.sin(x) + 1], x)[0]

    return count_to(b, n, trip, x[None], x)


def rows_stacked(b, n, x):
    def trip(i, rows, sums, x):
        return b.append(rows, x), b.append(sums, x.sum()), b.cos(x[::-1])

    rows, sums, _ = count_to(b, n, trip, b.array(F32, [None]), b.array(F32, []), x)
    return b.array_stack(rows), b.array_stack(sums)


def shaped_by_an_input(b, n, k, x):
    def trip(i, x):
        y = x.reshape(k + 1, -1).T
        return [b.softmax(y, 0).reshape(24) + b.dim(y, 0).astype(F32)]

    return count_to(b, n, trip, x)


SPD = normal(24, 24, dtype="f8") @ normal(24, 24, dtype="f8").T / 24 + np.eye(24)
CASES = {
    gru: gru_inputs(9),
    conjugate_gradients: {"a": SPD, "rhs": normal(24, dtype="f8")},
    line_search: {"n": I64(8), "x": normal(20)},
    swaps: {"n": I64(5), "x": normal(5, 5), "y": -normal(5, 5), "sizes": I64([1, 2, 3]), "scale": np.float16(2)},
    rows_written: {"n": I64(7), "table": normal(40, 40), "h": normal(40)},
    rows_appended: {"n": I64(20), "x": normal(300)},
    rows_stacked: {"n": I64(30), "x": normal(300)},
    shaped_by_an_input: {"n": I64(3), "k": I64(3), "x": normal(24)},
}


@pytest.mark.parametrize("fuel", [None, loops.FUEL, 1], ids=["off", "on", "a launch for each trip"])
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_results(gpu, entered, monkeypatch, function, fuel):
    monkeypatch.setattr(loops, "FUEL", fuel) if fuel else monkeypatch.delenv(loops.SWITCH)
    inputs = CASES[function]
    program, before = program_of(function, inputs), [np.copy(x) for x in inputs.values()]
    assert_matches(run(program, inputs, 2, "cuda"), run(program, inputs, 0), rtol=1e-4, atol=1e-5)
    assert_matches(before, list(inputs.values()), rtol=0, atol=0)
    assert len(entered) == bool(fuel)


def in_a_loop(b, sample, data):
    """Each trip reads the sample's inputs from tables, so that nothing can be hoisted."""
    tables = [b.input(name, x.dtype, [2, *x.shape]) for name, x in data.items()]

    def trip(i, *_):
        results = sample.build(b, *(table[i] for table in tables))
        return results if isinstance(results, tuple | list) else [results]

    return count_to(b, 2, trip, *(b.constant(np.zeros_like(x)) for x in sample.expected(data)))


def test_every_op_with_a_kernel_of_its_own(gpu, entered):
    kinds = tuple(kind for kind, make in KERNELS.items() if make is not NestKernel and kind is not IotaOp)
    samples = {sample.op: sample for sample in reversed(SAMPLES.values()) if issubclass(OPS[sample.op], kinds)}
    for sample in samples.values():
        b, data = pir.Builder(), sample.data(5)
        outputs = run(b.build(*in_a_loop(b, sample, data)), {k: np.stack([x, x]) for k, x in data.items()}, 2, "cuda")
        assert_matches(outputs, sample.expected(data))
    assert len(entered) == len(samples) > 10


def test_random_loops(gpu, entered, monkeypatch):
    for seed in range(10):
        monkeypatch.setattr(loops, "FUEL", 1 + seed % 2 * 1000)
        check(random_loops.generate(seed), 2, "cuda")
    assert len(set(entered)) >= 5 and any("resume = 2" in text for text in entered)  # some have a loop inside


@pytest.mark.parametrize(
    ("function", "inputs", "off", "on"),
    [
        (gru, gru_inputs(100), (400, 0), (1, 1)),
        (conjugate_gradients, CASES[conjugate_gradients], (68, 19), (6, 2)),
        (line_search, CASES[line_search] | {"n": I64(50)}, (410, 193), (1, 1)),
    ],
    ids=["gru", "conjugate_gradients", "line_search"],
)
def test_launches_and_waits(emulated, monkeypatch, function, inputs, off, on):
    """docs/cuda.md has these figures."""
    counts = []
    for switch in "01":
        monkeypatch.setenv(loops.SWITCH, switch)
        emulated.launches = emulated.waits = 0
        run(program_of(function, inputs), inputs, 2, "cuda")
        counts.append((emulated.launches, emulated.waits))
    assert counts == [off, on]


def test_a_recurrent_layer_of_any_length_is_one_kernel(gpu, entered):
    b, inputs = pir.Builder(), gru_inputs(1)
    xs = b.input("xs", F32, [None, 1, 16])
    program = b.build(*gru(b, b.dim(xs, 0), xs, *(b.constant(inputs[name]) for name in ("h", "wx", "wh"))))
    exe = checked(program, 2, "cuda")
    for length in range(2 + loops.MOST_KERNELS):
        given = {"xs": normal(length, 1, 16)}
        assert_matches(exe.run(given), run(program, given, 0))
    assert len(entered) == 1 + loops.MOST_KERNELS and len(set(entered)) == 1


def test_a_stacked_array_is_right_however_its_loop_runs(gpu, entered):
    program = program_of(rows_stacked, CASES[rows_stacked], dynamic=True)
    exe = checked(program, 2, "cuda")
    for trips, length in (3, 20), (3, 5000), (2, 0), (1, 20):
        inputs = {"n": trips, "x": normal(length)}
        assert_matches(exe.run(inputs), run(program, inputs, 0), atol=1e-3)
    assert len(entered) == 2


def test_large_shapes_and_too_many_are_left_to_the_interpreter(gpu, entered, monkeypatch):
    monkeypatch.setattr(loops, "MOST_KERNELS", 2)
    program = program_of(lambda b, x: count_to(b, 3, lambda i, x: [b.sin(x)], x), {"x": normal(1)}, dynamic=True)
    exe, kernels = checked(program, 2, "cuda"), []
    for length in 5000, 20, 4096, 30, 20:
        assert_matches(exe.run({"x": normal(length)}), run(program, {"x": normal(length)}, 0))
        kernels.append(len(entered))
    assert kernels == [0, 1, 2, 2, 3]


def test_a_small_loop_inside_a_large_one(gpu, entered):
    def nested(b, x):
        return count_to(b, 3, lambda i, x: [x + count_to(b, 4, lambda j, y: [b.cos(y)], x[i])[0]], x)

    inputs = {"x": normal(300, 20)}
    assert_matches(run(program_of(nested, inputs), inputs, 2, "cuda"), run(program_of(nested, inputs), inputs, 0))
    assert len(entered) == 3


def test_shapes_that_disagree_fail_only_where_the_path_is_taken(gpu):
    def sometimes(b, n, x, y):
        return count_to(b, n, lambda i, x: [b.if_(i == 2, lambda: x + y * i.astype(F32), lambda: -x)], x)

    inputs = {"n": I64(2), "x": normal(20), "y": normal(30)}
    exe = checked(program_of(sometimes, inputs, dynamic=True), 2, "cuda")
    assert_matches(exe.run(inputs), [inputs["x"]])
    with pytest.raises(RunError, match="do not broadcast"):
        exe.run(inputs | {"n": 3})


LINE = sys._getframe().f_lineno
FAILING = {
    "index 20 is out of range for an axis of size 20": lambda b, i, x, k: x + x[i],
    "index -21 is out of range for an axis of size 20": lambda b, i, x, k: x + x[k - i].sum(),
    "index 21 is out of range for an axis of size 20": lambda b, i, x, k: b.scatter(x, [k + 3 * i], 1.0),
    "integer division by zero": lambda b, i, x, k: x + (k // (k + 7 - i)).sum().astype(F32),
}


@pytest.mark.parametrize(("line", "message"), list(enumerate(FAILING, LINE + 2)))
def test_an_endless_loop_stops_at_its_first_error_and_names_the_place(gpu, entered, line, message):
    def loop(b, n, x, k):
        return b.while_(lambda i, x: i != n, lambda i, x: (i + 1, FAILING[message](b, i, x, k)), (0, x))[1]

    inputs = {"n": I64(2), "x": normal(20), "k": np.zeros(20, I64)}
    exe = checked(program := program_of(loop, inputs), 2, "cuda")
    with pytest.raises(RunError, match=f"test_cuda_loops.py:{line}:.*{message}"):
        exe.run(inputs | {"n": -1})
    assert entered and exe.memory_stats().live_bytes == 0
    assert_matches(exe.run(inputs), run(program, inputs, 0))


def spinning(b, n, x):
    """With n = -1 the inner loop never ends."""
    return count_to(b, 2, lambda i, x: b.while_(lambda j, x: j != n, lambda j, x: (j + 1, -x), (0, x))[1:], x)


@pytest.mark.parametrize("stop", [RunTimeoutError, KeyboardInterrupt])
def test_an_endless_inner_loop_can_be_stopped(gpu, entered, monkeypatch, stop):
    inputs, clock, wait = {"n": I64(3), "x": normal(20)}, [], gpu.wait
    exe = checked(program_of(spinning, inputs), 2, "cuda")

    def tick():
        wait()
        clock.append(None)
        if len(clock) == 3 and stop is KeyboardInterrupt:
            raise KeyboardInterrupt

    monkeypatch.setattr(loops, "FUEL", 100)
    with monkeypatch.context() as patch, pytest.raises(stop):
        patch.setattr(gpu, "wait", tick)
        patch.setattr(time, "monotonic", lambda: len(clock))
        exe.run(inputs | {"n": -1}, timeout=5)
    assert len(entered) == 1 and exe.memory_stats().live_bytes == 0
    assert_matches(exe.run(inputs), [inputs["x"]])


def test_a_limit_that_the_interpreter_meets_is_still_met(gpu, entered, monkeypatch):
    inputs = CASES[rows_appended] | {"n": I64(1)}
    program = program_of(rows_appended, inputs)
    (on := checked(program, 2, "cuda")).run(inputs)
    with monkeypatch.context() as patch:
        patch.delenv(loops.SWITCH)
        (off := checked(program, 2, "cuda")).run(inputs)
    limit = off.memory_stats().peak_bytes + 2048
    assert on.memory_stats().peak_bytes > limit
    assert_matches(run(program, inputs, 2, "cuda", memory_limit=limit), run(program, inputs, 0))


def test_a_value_that_grows_without_end_meets_the_limit(gpu, entered):
    inputs = CASES[rows_appended] | {"n": I64(2**62)}
    exe = checked(program_of(rows_appended, inputs), 2, "cuda", memory_limit=100_000)
    with pytest.raises(MemoryLimitError, match="test_cuda_loops.py.*memory limit"):
        exe.run(inputs)
    assert len(entered) == 1 and exe.memory_stats().live_bytes == 0 and exe.memory_stats().peak_bytes <= 100_000


def test_the_example(gpu, entered):
    program, inputs = pir.load(ROOT / "examples" / "newton.pir"), {"x": F32([2, 9, -16])}
    assert_matches(run(program, inputs, 2, "cuda"), run(program, inputs, 0))
    assert len(entered) == 1
