"""An executable in a long-lived process: threads, forks, pickles, time limits and failures."""

import copy
import ctypes
import multiprocessing
import os
import pickle
import runpy
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from commands import ENDLESS
from memory_support import watched_pool
from support import ROOT, assert_matches, checked, parse

import pir
from pir.api import build
from pir.errors import MemoryLimitError, RunTimeoutError
from pir.executor.abi import Context
from pir.executor.compile.cpu.llvm import objects
from pir.executor.executable import parts_of
from pir.executor.options import Options

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def counting(size, stop):
    return {"x": np.zeros(size, np.float32), "stop": stop}


def assert_counts(exe, size=5, stop=3):
    assert_matches(exe.run(counting(size, stop)), [np.full(size, stop, np.float32), np.int64(stop)])


def test_many_threads_share_one_executable(level, device):
    exe = checked(parse(ENDLESS), level, device, threads=2)

    def serve(worker):
        for request in range(20):
            assert_counts(exe, 200_000 if request == 10 else 1 + 37 * request + worker, 1 + worker)
            if request % 7 == worker:
                exe.try_shrink_memory()

    with ThreadPoolExecutor(6) as workers:
        list(workers.map(serve, range(6)))
    exe.try_shrink_memory()
    assert (exe.memory_stats().live_bytes, exe.memory_stats().reserved_bytes) == (0, 0)


def test_threads_compile_at_once():
    program = parse(ENDLESS)
    with ThreadPoolExecutor(3) as workers:
        list(workers.map(lambda level: assert_counts(checked(program, level)), [2, 2, 1]))


@posix
def test_a_fork_after_threaded_kernels_and_during_a_run(level):
    exe, done = checked(parse(ENDLESS), level, threads=2), threading.Event()
    assert_counts(exe, 1_000_000)

    def serve():
        while not done.is_set():
            assert_counts(exe, 1_000_000)

    def in_child():
        assert_counts(exe, 1_000_000)
        assert_counts(checked(parse(ENDLESS), level, threads=2), 1_000_000)

    with ThreadPoolExecutor(1) as workers:
        serving = workers.submit(serve)
        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        done.set()
        serving.result()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_pickles_keep_options_and_weights():
    b = pir.Builder()
    x = b.input("x", "float32", ["n"])
    y = x.sum() * b.weight("w", np.ones(100, np.float32))
    for _ in range(600):  # longer than pickle could follow by recursion
        y = -y
    exe = pir.compile(b.build(y, x + 1), opt_level=0, memory_limit="8KiB")
    exe.weights["w"] = np.full(100, 2, np.float32)
    for twin in (pickle.loads(pickle.dumps(exe)), copy.deepcopy(exe)):
        assert twin.inputs == exe.inputs and (twin.run({"x": [1, 2]})[0] == 6).all()
        with pytest.raises(MemoryLimitError):
            twin.run({"x": np.ones(10_000, np.float32)})


def test_a_spawned_worker_runs_it_and_sends_errors_back():
    exe = pir.compile(parse(ENDLESS))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as workers:
        assert workers.submit(exe.run, counting(2, 7)).result(120)[1] == 7
        with pytest.raises(RunTimeoutError, match="timed out"):
            workers.submit(exe.run, counting(2, -1), 0.01).result(120)


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_timeout_stops_an_endless_loop(size, level, device):
    exe = checked(parse(ENDLESS), level, device)
    with ThreadPoolExecutor(1) as workers, pytest.raises(RunTimeoutError):
        workers.submit(exe.run, counting(size, -1), 0.05).result()
    assert exe.memory_stats().live_bytes == 0
    assert_counts(exe, size)


def test_a_timeout_stops_a_loop_with_no_op_in_it(level):
    text = """pir.program version 1 (%c: tensor<i1>) {
      %r, %s = pir.while %c (%v = %c, %w = false) { pir.yield %c, %w, %v }
      pir.return %r
    }"""
    with pytest.raises(RunTimeoutError):
        checked(parse(text), level).run({"c": True}, timeout=0.05)


@posix
def test_ctrl_c_stops_an_endless_loop(level, device):
    exe = checked(parse(ENDLESS), level, device)
    assert_counts(exe)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            exe.run(counting(1000, -1), timeout=60)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert not isinstance(caught.value.__context__, RunTimeoutError) and exe.memory_stats().live_bytes == 0
    assert_counts(exe)


def test_no_name_reaches_generated_code(monkeypatch):
    seen, compile_all = [], objects.compile_all
    monkeypatch.setattr(
        objects, "compile_all", lambda texts, *more: seen.append(repr(texts)) or compile_all(texts, *more)
    )
    b = pir.Builder()
    x = b.input("marker_input", "float32", ["marker_dim"]) * b.weight("marker_weight", np.ones(100, np.float32))
    y = b.while_(lambda v: v.sum() < 200, lambda v: b.check(v, v > 0, "marker_message") * 2, x)
    assert (checked(b.build(marker_output=y)).run({"marker_input": [1]})[0] == 2).all()
    assert "define" in "".join(seen) and "marker" not in "".join(seen)


def test_a_failure_in_a_loop_releases_everything(level, device):
    b = pir.Builder()
    x, count = b.input("x", "float32", [None]), b.input("count", "int64")
    _, total = b.while_(lambda i, t: i < count, lambda i, t: (i + 1, t + x[i]), (0, x * 0))
    exe = checked(b.build(total), level, device, memory_limit=100_000)
    for size, trips, message in [(4, 5, "out of range"), (1_000_000, 1, "memory limit")]:
        with pytest.raises(pir.PirError, match=message) as caught:
            exe.run({"x": np.ones(size, np.float32), "count": trips})
        assert exe.memory_stats().live_bytes == 0 and (size > 4 or caught.value.place.file == __file__)
        assert_matches(exe.run({"x": [1, 2, 3], "count": 2}), [np.float32([3, 3, 3])])


def test_a_short_soak(level):
    soak = runpy.run_path(str(ROOT / "benchmarks" / "soak.py"))
    options = Options(opt_level=level, memory_limit=soak["LIMIT"], check_leaks=True, pool=soak["FailingPool"])
    exe, rng = build(soak["program"](), options), np.random.default_rng(0)
    outcomes = {soak["request"](exe, rng) for _ in range(300)}
    assert {"right", "refused: allocation", "refused: index", "refused: input"} <= outcomes
    assert not [outcome for outcome in outcomes if "WRONG" in outcome] and exe.memory_stats().live_bytes == 0


def in_child(action):
    """Whether `action` succeeds in a forked child, without hanging."""
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


@posix
def test_a_child_forked_during_a_run_holds_none_of_its_memory(level):
    exe = checked(parse(ENDLESS), level, threads=1)

    def is_idle():
        assert exe.memory_stats().reserved_bytes == 0 and not any(pool.buffers())
        assert_counts(exe)
        assert exe.memory_stats().live_bytes == 0

    with ThreadPoolExecutor(1) as workers:
        running = workers.submit(exe.run, counting(1 << 18, -1), 2)
        while exe.memory_stats().reserved_bytes < 1 << 20:
            time.sleep(0.01)
        pool = parts_of(exe)[1].all[0]
        assert in_child(is_idle) and isinstance(running.exception(), RunTimeoutError)


@posix
def test_a_child_forked_during_a_compilation_can_compile_and_replace_weights(monkeypatch):
    def make():
        b = pir.Builder()
        return pir.compile(
            b.build(b.tanh(b.input("x", "float32", [1, 64]) @ b.weight("w", np.eye(64, dtype="float32"))))
        )

    def replace():
        exe.weights["w"] = np.zeros((64, 64), "float32")
        assert not exe.run({"x": np.ones((1, 64), "float32")})[0].any()

    def slowly(job):
        compiling.set()
        time.sleep(0.05)
        return translate(job)

    monkeypatch.setenv("PIR_CACHE_DIR", "")
    exe, compiling, translate = make(), threading.Event(), objects.translate
    monkeypatch.setattr(objects, "translate", slowly)
    with ThreadPoolExecutor(1) as workers:
        replacing = workers.submit(replace)
        assert compiling.wait(60) and in_child(lambda: (make(), replace()))
        replacing.result()


def needs_stacks_of(nbytes):
    try:
        threading.stack_size(threading.stack_size(nbytes))
    except ValueError:
        return pytest.mark.skip(reason="this system or this Python has no threads with so small a stack")
    return posix


@needs_stacks_of(64 << 10)
def test_products_run_on_a_small_stack_and_count_their_scratch():
    b = pir.Builder()
    x, image = b.input("x", "float32", [None, None]), b.input("image", "float64", [1, 32, 40, 40])
    exe = checked(b.build(x @ x, b.conv(image, b.input("filters", "float64", [64, 32, 3, 3])).sum()), threads=2)
    inputs = {"x": np.ones((300, 300), "float32"), "image": np.ones(image.shape), "filters": np.ones((64, 32, 3, 3))}

    def on_small_stack():
        threading.stack_size(64 << 10)
        with ThreadPoolExecutor(1) as workers:
            assert_matches(workers.submit(exe.run, inputs).result(), [300 * inputs["x"], 64.0 * 38 * 38 * 288])

    assert in_child(on_small_stack)
    b = pir.Builder()
    x = b.input("x", "float32", [300, 300])
    (alone := checked(b.build(x @ x), threads=1)).run({"x": inputs["x"]})
    assert alone.memory_stats().peak_bytes > 1.1 * inputs["x"].nbytes


@pytest.mark.parametrize("rows", [1000, None])
def test_a_timeout_is_noticed_between_the_kernels_of_straight_code(rows):
    b = pir.Builder()
    x = b.input("x", "float32", [rows, rows])
    for _ in range(100):
        x = b.sin(x).cumsum(0)
    exe, inputs = checked(b.build(x)), {"x": np.ones((1000, 1000), "float32")}
    exe.run(inputs)  # the pool is now warm, so the run asks Python for nothing
    with pytest.raises(RunTimeoutError, match="pir.(sin|cumsum)"):
        exe.run(inputs, timeout=0.02)


def test_a_loop_of_slow_elements_looks_at_the_clock_every_few_trips():
    b = pir.Builder()
    x, y, n = b.input("x", "float64", [1000]), b.input("y", "float64"), b.input("n", "int64")
    program = b.build(b.while_(lambda i, v: i < n, lambda i, v: (i + 1, (v + 1e300) % y), (0, x))[1])
    inputs, looks = {"x": np.ones(1000), "y": 3.0, "n": 1200}, []

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
    def poll(context):
        Context.from_address(context).polled_at = 0  # so the host is asked at each look
        looks.append(1)
        return 1

    pool = watched_pool(lambda size: True, poll=ctypes.cast(poll, ctypes.c_void_p))
    build(program, Options(threads=1, pool=pool)).run(inputs)
    assert len(looks) >= 2


@needs_stacks_of(40 << 10)
def test_a_function_that_is_too_large_for_the_threads_stack_is_refused():
    b = pir.Builder()
    x = b.input("x", "float32", [None])
    for _ in range(300):
        x = x.cumsum(0)[1:]
    exe = pir.compile(b.build(x))

    def on_small_stack():
        threading.stack_size(40 << 10)
        with ThreadPoolExecutor(1) as workers, pytest.raises(pir.PirError, match="raise threading.stack_size"):
            workers.submit(exe.run, {"x": [1, 2]}).result()

    assert in_child(on_small_stack) and exe.run({"x": [1, 2]})[0].shape == (0,)
