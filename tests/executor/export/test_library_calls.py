"""A library does what the executable does, and fails in the same words."""

import ctypes
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from commands import ENDLESS
from library_support import (
    CANCELLED,
    INPUT,
    LEAK,
    MEMORY,
    RUN,
    TIMEOUT,
    Caller,
    Tensor,
    array,
    assert_same_bits,
    failure,
    growing,
    layers,
    made,
    needs_cc,
    tensor,
)
from support import ROOT, parse

import pir
from pir.base.dtypes import named
from pir.dialects.pool import MaxPoolOp
from pir.executor.compile import lower
from pir.executor.runtime.cpu.cores import usable_cores

pytestmark = needs_cc
X = np.random.default_rng(0).normal(size=(300, 128)).astype(np.float32)


def python_error(call, *arguments, **options):
    with pytest.raises(pir.PirError) as caught:
        call(*arguments, **options)
    return str(caught.value)


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return made(layers(), tmp_path_factory.mktemp("net"))


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    return made(growing(), tmp_path_factory.mktemp("stream"))[1]


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    """Its names are hard on a format and on a C comment. It counts the runs that succeed."""
    b = pir.Builder()
    x, y = b.input("x %s {0} */ ??/ é", "float32", ["n", 2]), b.input("y", "float32", ["n"])
    runs = b.state("runs", 0)
    b.assign(runs, runs + 1)
    program = b.build(x[b.input("i", "int64", [])] + y[0], b.current(runs))
    return made(program, tmp_path_factory.mktemp("lookup"))


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_the_bits_are_pythons_in_any_layout(net, threads):
    exe, path = net
    unaligned = np.ndarray(X.shape, X.dtype, np.zeros(X.nbytes + 1, np.uint8), 1)
    unaligned[...] = X
    with Caller(path, threads=threads) as c:
        for x in (X, X[:1], X[:0], X[::-2], np.asfortranarray(X), np.broadcast_to(X[0], (5, 128)), unaligned):
            assert_same_bits(c.run(x), exe.run({"x": x}))
        assert_same_bits(c.run(tensor(X[:2], byte_offset=512)), exe.run({"x": X[1:3]}))
        assert c.run(tensor(X[:0], data=None))[0].shape == (0, 128)


def test_every_dtype_passes_both_ways(tmp_path):
    names = ["bool", "int8", "uint16", "int32", "uint64", "bfloat16", "float32", "float64"]
    b = pir.Builder()
    _, path = made(b.build(*(b.input(name, name, [None]) for name in names)), tmp_path)
    inputs = [np.arange(5).astype(named(name)) for name in names]
    with Caller(path) as c:
        assert_same_bits(c.run(*inputs), inputs)
        assert [port["dtype"] for port in c.signature["inputs"]] == names


@pytest.mark.parametrize("name", ["newton", "collatz"])
def test_examples(name, tmp_path):
    exe, path = made(pir.load(ROOT / "examples" / f"{name}.pir"), tmp_path)
    x = np.float32([2, 9, -16]) if name == "newton" else np.int64(27)
    with Caller(path) as c:
        assert_same_bits(c.run(x), exe.run({exe.inputs[0].name: x}))
    assert path.stat().st_size < 100_000 and not path.with_suffix(".weights").exists()


def test_a_gradient_with_a_limit(tmp_path):
    exe, path = made(
        pir.jit(lambda x: pir.grad(lambda x: np.sum(np.tanh(np.sin(x) @ x.T)), "x")(x)).program(X),
        tmp_path,
        memory_limit="8MiB",
    )
    with Caller(path) as c:
        assert_same_bits(c.run(X), exe.run({"x": X}))
        assert "the memory limit of 8.0 MiB" in failure(c.run, np.tile(X, (8, 1)))[1]


def test_the_gradient_of_a_max_pool(tmp_path):
    b = pir.Builder()
    pooled = b.emit(MaxPoolOp, b.input("x", "float32", [None, 3, 4, 4]), kernel=(2, 2), strides=(2, 2))
    _, path = made(pir.grad(b.build(pooled.sum()), ["x"]), tmp_path)
    x = np.arange(96, dtype=np.float32).reshape(2, 3, 4, 4)
    with Caller(path) as c:
        assert_same_bits(c.run(x), [np.tile(np.float32([[0, 0], [0, 1]]), (2, 3, 2, 2))])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_a_product_of_narrow_integers_wraps_around(dtype, tmp_path):
    x = np.random.default_rng(0).integers(0, 1 << 16, (19, 70)).astype(dtype)
    _, path = made(pir.jit(lambda x: x @ x.T).program(x), tmp_path)
    with Caller(path) as c:
        assert_same_bits(c.run(x), [x @ x.T])


def test_outputs_can_be_the_next_inputs(net):
    exe, path = net
    with Caller(path) as c:
        (x,), expected, figures = c.run_raw(X), exe.run({"x": X}), set()
        for _ in range(6):
            (x,), expected = c.run_raw(x), exe.run({"x": expected[0]})
            assert_same_bits([array(x)], expected)
            figures.add(c.memory())
        assert len(figures) == 1 and X.nbytes <= c.memory()[0] < 1.1 * X.nbytes


def test_threads_share_a_model(net):
    exe, path = net

    def work(rows):
        runner, output = ctypes.c_void_p(), Tensor()
        assert c.c.pir_runner_new(c.model, ctypes.byref(runner)) == 0
        one, x = ctypes.c_size_t(1), tensor(X[:rows])
        for _ in range(20):
            assert c.c.pir_run(runner, ctypes.byref(x), one, ctypes.byref(output), one) == 0
        result = array(output)
        c.c.pir_runner_free(runner)
        return result

    with Caller(path, threads=2) as c, ThreadPoolExecutor(4) as threads:
        sizes = [300, 200, 100, 7]
        assert_same_bits([*threads.map(work, sizes)], [exe.run({"x": X[:rows]})[0] for rows in sizes])


def test_shrinking_keeps_the_outputs(net):
    exe, path = net
    with Caller(path) as c:
        (y,) = c.run_raw(X)
        before = c.c.pir_reserved(c.runner)
        assert 0 < c.c.pir_shrink(c.runner) == before - c.memory()[0]
        assert_same_bits([array(y)], exe.run({"x": X}))
        c.c.pir_release(c.runner)
        c.c.pir_shrink(c.runner)
        assert c.c.pir_reserved(c.runner) == c.memory()[0] == 0


def test_an_input_is_written_in_place(tmp_path):
    b = pir.Builder()
    x = b.input("x", "float32", [None, 128])
    program = b.build(x + 1, x * 2)
    _, path = made(program, tmp_path, written={"x": program.outputs[0].name})
    with Caller(path) as c:
        mine = X.copy()
        same, doubled = c.run_raw(mine[::2])
        assert same.data == mine.ctypes.data and same.strides[:2] == [256, 1]
        assert_same_bits([mine[::2], mine[1::2]], [X[::2] + 1, X[1::2]])
        again, _ = c.run_raw(doubled)  # the runner's own block, which has to last
        c.c.pir_shrink(c.runner)
        assert again.data == doubled.data
        assert_same_bits(c.run(again), [X[::2] * 2 + 1 + 1, (X[::2] * 2 + 1) * 2])


def test_a_stream_and_its_state(stream):
    exe, x = pir.compile(growing()), X[0]
    with Caller(stream) as c, Caller(stream) as other:
        for count, before in ((3, 0), (0, 3), (2, 3)):
            c.start(x, count)
            expected = list(exe.stream({"x": x, "count": count}))
            assert_same_bits(sum(c.items(), []), sum(expected, ()))
            assert c.next_raw() is None and c.results() == [before]
        other.start(x, 0)
        assert other.items() == [] and other.results() == [0]


def test_starting_drops_a_stream_whose_item_may_be_an_input(stream):
    with Caller(stream) as c:
        c.start(X[0, ::2], 9)
        c.start(X[0], 9)
        c.next_raw()
        _, y = c.next_raw()
        c.start(y, 2)
        assert_same_bits([y for _, y in c.items()], [np.tile(X[0], 6), np.tile(X[0], 9)])
        assert c.results() == [0] and c.memory()[0] == 64


def test_items_of_several_kinds(tmp_path):
    b = pir.Builder()
    x = b.input("x", "int64", [])
    b.send(x)
    b.send({"a": x + 1, "b": x > 0})
    with Caller(made(b.build(), tmp_path)[1]) as c:
        c.start(4)
        found = [([*map(array, item)], c.c.pir_item_kind(c.runner)) for item in iter(c.next_raw, None)]
        assert found == [([4], 0), ([5, True], 1)] and c.signature["items"][1]["form"] == "{'a': 0, 'b': 1}"


def test_errors_have_pythons_words_and_leave_the_state(lookup):
    exe, path = lookup
    x, y, names = X[:3, :2], X[0, :3], [port.name for port in exe.inputs]
    cases = [(RUN, x, y, 3), (RUN, x, y, -(2**63)), (RUN, x[:0], y[:0], 0), (INPUT, x, y[:2], 0), (INPUT, y, y, 0)]
    cases += [(INPUT, X[:3, :3], y, 0), (INPUT, x, y > 0, 0), (INPUT, x, y, np.uint8(0)), (INPUT, x, y, np.array([0]))]
    with Caller(path) as c:
        for runs, (status, *inputs) in enumerate(cases, 1):
            assert failure(c.run, *inputs) == (status, python_error(exe.run, dict(zip(names, inputs, strict=True))))
            assert c.run(x, y, 1)[1] == runs and c.c.pir_error(c.runner) == b""


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"device": 2}, "device type 2"),
        ({"lanes": 4}, "4 lanes"),
        ({"code": 77}, "code 77 of 32 bits"),
        ({"ndim": -1}, "-1 dimensions"),
        ({"shape": None}, "null shape"),
        ({"data": None}, "data is null"),
        ({"shape": (ctypes.c_int64 * 2)(-4, 128)}, "shape [-4, 128]"),
    ],
)
def test_a_wrong_tensor(net, changes, words):
    with Caller(net[1]) as c:
        status, message = failure(c.run, tensor(X, **changes))
        assert status == INPUT and message.startswith("input 'x' has") and words in message


def test_wrong_calls(net, stream):
    one, x = ctypes.c_size_t(1), ctypes.byref(tensor(X))
    with Caller(net[1]) as c, Caller(stream) as s:
        assert "inputs is 2, but the program has 1" in failure(c.run, X, X)[1]
        assert "sends no items" in failure(c.start, X)[1] and "sends items" in failure(s.run, X[0], 1)[1]
        assert "no stream" in failure(s.next_raw)[1] and "only after" in failure(s.results)[1]
        for arguments in ((None, x, one, x, one), (c.runner, None, one, x, one), (c.runner, x, one, None, one)):
            assert c.c.pir_run(*arguments) == INPUT and b"is null" in c.c.pir_error(arguments[0])
        assert c.c.pir_open(None, None) == c.c.pir_runner_new(None, x) == c.c.pir_runner_new(c.model, None) == INPUT
        for name in ("close", "runner_free", "cancel", "release", "shrink", "reserved", "item_kind"):
            getattr(c.c, f"pir_{name}")(None)
    for options in ({"size": 0}, {"threads": -1}, {"timeout": -1}, {"timeout": np.nan}, {"allocate": 8}):
        status, message = failure(Caller, net[1], **options)
        assert status == INPUT and next(iter(options)) in message


def test_the_limit_names_the_largest_values(tmp_path):
    b = pir.Builder()
    x = b.input("x", "float32", [None, 128])
    parts = [np.sort(x[: 10 + 20 * (i // 2)] + i, axis=0) for i in range(11)]
    exe, path = made(b.build(*parts, np.sort(x, axis=0)), tmp_path, memory_limit=400_000)
    with Caller(path) as c, Caller(path, memory_limit=2**64 - 1) as free:
        expected = python_error(exe.run, {"x": X})
        assert failure(c.run, X) == (MEMORY, expected) and "more" in expected.rpartition("largest live values")[2]
        assert len(c.run(X[:9])) == len(free.run(X)) == 12
        huge = tensor(np.broadcast_to(X[0], (1 << 40, 128)))
        assert "past what the system can give" in failure(free.run, huge)[1]


def test_the_leak_check_names_the_value(tmp_path, monkeypatch):
    class Forgetful(lower.Liveness):
        def __init__(self, root):
            super().__init__(root)
            for op in self.after:
                if op.name == "pir.reduce_max":
                    self.after[op] = []

    monkeypatch.setenv("PIR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(lower, "Liveness", Forgetful)
    b = pir.Builder()
    x = b.input("x", "float32", [None, 128])
    exe, path = made(b.build(np.cumsum(x, axis=0).max(axis=1)), tmp_path, check_leaks=True)
    with Caller(path, check_leaks=0) as c:
        assert failure(c.run, X) == (LEAK, python_error(exe.run, {"x": X}))


def test_by_default_it_has_a_thread_for_each_core(net):
    def threads():
        return len(os.listdir("/proc/self/task"))

    x, cores = np.tile(X, (40, 1)), os.sched_getaffinity(0)
    before = threads()
    with Caller(net[1]) as c:
        c.run(x)
        assert min(usable_cores(), 8) <= threads() - before + 1 <= usable_cores()
    try:
        os.sched_setaffinity(0, [min(cores)])
        with Caller(net[1]) as c:
            before = threads()
            c.run(x)
            assert threads() <= before
    finally:
        os.sched_setaffinity(0, cores)


def test_timeout_and_cancel(tmp_path, stream):
    exe, path = made(parse(ENDLESS), tmp_path)
    with Caller(path, timeout=0.025) as c:
        status, message = failure(c.run, X[0], -1)
        words = python_error(exe.run, {"x": X[0], "stop": -1}, timeout=0.025).splitlines()[0].split(": ", 2)[2]
        assert status == TIMEOUT and re.match(rf"<stdin>:\d:\d+: pir\.\w+: {words}\n", message)
        assert_same_bits(c.run(X[0], 3), exe.run({"x": X[0], "stop": 3}))
    with Caller(path) as c:
        is_over = threading.Event()

        def cancel():
            while not is_over.wait(0.01):
                c.c.pir_cancel(c.runner)

        (thread := threading.Thread(target=cancel)).start()
        status, message = failure(c.run, X[0], -1)
        is_over.set()
        thread.join()
        assert status == CANCELLED and "the run was cancelled" in message
        assert_same_bits(c.run(X[0], 3), exe.run({"x": X[0], "stop": 3}))
    with Caller(stream) as c:
        c.start(X[0], 5)
        c.next_raw()
        c.c.pir_cancel(c.runner)
        assert failure(c.next_raw)[0] == CANCELLED
        c.start(X[0], 1)
        assert len(c.items()) == 1 and c.results() == [0]
