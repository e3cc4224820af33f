"""Programs that send items while they run."""

import gc
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from commands import pir_opt, pir_run
from cuda_support import emulated, gpu  # noqa: F401
from support import assert_matches, checked, parse, to_host

import pir
from pir.errors import InputError, LeakError, MemoryLimitError, RunError, RunTimeoutError, VerifyError
from pir.executor.artifact import Call, Move
from pir.executor.executable import parts_of
from pir.executor.runtime.frame import Frame

X = np.arange(3000, dtype="f4") / 3000
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def halving():
    """Holds a loop value, a growing tensor, a tensor array and a temporary when it sends."""
    b = pir.Builder()
    x, n = b.input("x", "float32", [None]), b.input("n", "int64")

    def trip(i, v, seen, items):
        half = v * 0.5
        b.if_(i % 3 != 2, lambda: b.send((i, half[::2])), lambda: None)
        return i + 1, half + 1, b.concat([seen, half[:2]]), b.append(items, half[:5] + 1)

    first = x + 1
    _, v, seen, items = b.while_(lambda i, *_: i < n, trip, (0, first, b.zeros([0]), b.array("float32")))
    b.send({"rest": [seen, None], "name": "last", 3: items})
    return b.build(v + first)


def halved(x, n):
    v, seen, items = x + 1, np.zeros(0, "f4"), []
    for i in range(n):
        half = v * 0.5
        if i % 3 != 2:
            yield np.array(i), half[::2]
        v, seen, items = half + 1, np.concatenate([seen, half[:2]]), [*items, half[:5] + 1]
    yield {"rest": [seen, None], "name": "last", 3: items}
    return [v + (x + 1)]


def drained(stream):
    items = []
    while True:
        try:
            items.append(next(stream))
        except StopIteration as end:
            return items, end.value


def assert_same(actual, expected):
    if isinstance(expected, np.ndarray):
        return assert_matches(actual, expected)
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_same([*actual.items()], [*expected.items()])
    elif isinstance(expected, tuple | list):
        for a, e in zip(actual, expected, strict=True):
            assert_same(a, e)
    else:
        assert actual == expected


def assert_halves(exe, n=5):
    assert_same(drained(exe.stream({"x": X, "n": n})), drained(halved(X, n)))
    assert exe.memory_stats().live_bytes == 0


@pytest.fixture(scope="module", params=[0, 1, 2], ids=["O0", "O1", "O2"])
def exe(request):
    return checked(halving(), request.param, threads=1)


def endless(level, work=lambda b, i: i, **options):
    b = pir.Builder()
    b.while_(lambda i: i >= 0, lambda i: (b.send(work(b, i)), i + 1)[1], 0)
    return checked(b.build(), level, threads=1, **options)


def spin(b, i):
    """Never ends, from the third item on."""
    return b.while_(lambda k: (i >= 2) & (k != -1), lambda k: k + 2, i * 2)


@pytest.mark.parametrize("n", [0, 1, 7])
def test_items_and_outputs_are_those_of_python(exe, n):
    assert exe.streams and halving().streams
    assert_halves(exe, n)


def test_a_loop_that_sends_is_one_native_call():
    body = parts_of(checked(halving(), threads=1))[0].artifact.body
    assert [type(record) for record in body.instructions] == [Call, Move]


@pytest.mark.parametrize("level", [0, 2])
def test_on_the_gpu(gpu, level):  # noqa: F811
    exe = checked(halving(), level, "cuda")
    assert_halves(exe)
    i, half = next(stream := exe.stream({"x": X, "n": 5}))
    assert gpu.owns(i) and gpu.owns(half)
    stream.close()
    assert exe.memory_stats().live_bytes == 0
    assert [to_host(i) for i in itertools.islice(endless(level, device="cuda").stream(), 3)] == [0, 1, 2]


def test_items_are_the_callers_and_inputs_are_read_at_the_call(exe):
    x = X.copy()
    stream, expected = exe.stream({"x": x, "n": 5}), halved(X, 5)
    for _ in range(4):
        x[:] = np.nan
        assert_same(item := next(stream), next(expected))
        assert item[1].flags.owndata
        item[1][:] = np.nan
    kept = weakref.ref(item[1])
    del item
    assert kept() is None


def test_an_item_comes_before_the_work_after_it_starts(level):
    stream = endless(level, spin).stream(timeout=0.05)
    assert [next(stream), next(stream)] == [0, 2]
    with pytest.raises(RunTimeoutError, match="test_streams.py"):
        next(stream)


def test_the_consumers_time_does_not_count(level):
    stream = endless(level).stream(timeout=1)
    next(stream)
    with pytest.MonkeyPatch.context() as patch:
        now = time.monotonic
        patch.setattr(time, "monotonic", lambda: now() + 100)
        assert [next(stream), next(stream)] == [1, 2]
        stream.close()


def test_a_stream_of_quick_items_times_out(level):
    with pytest.raises(RunTimeoutError):
        for _ in endless(level).stream(timeout=0.02):
            pass


@pytest.mark.parametrize("taken", [0, 1, 3, 5])
@pytest.mark.parametrize("end", ["close", "drop", "throw"])
def test_a_stream_that_is_given_up_releases_everything(exe, taken, end):
    stream = exe.stream({"x": X, "n": 5})
    assert len([*itertools.islice(stream, taken)]) == taken
    assert (exe.memory_stats().live_bytes > 0) == (taken > 0)
    if end == "close":
        stream.close()
    elif end == "throw":
        with pytest.raises(KeyError):
            stream.throw(KeyError())
    del stream
    assert exe.memory_stats().live_bytes == 0
    assert_halves(exe)


def test_the_leak_check_bites_when_a_stream_is_closed(level, monkeypatch):
    exe = checked(halving(), level, threads=1)
    if level == 2:
        monkeypatch.setattr("pir.executor.compile.cpu.region.control.Region._release_all", lambda self: None)
        exe = checked(halving(), threads=1)
    next(stream := exe.stream({"x": X, "n": 5}))
    monkeypatch.setattr(Frame, "release", lambda self, slots: None)
    with pytest.raises(LeakError, match="test_streams.py"):
        stream.close()
    assert exe.memory_stats().live_bytes == 0


@pytest.mark.filterwarnings("error")
def test_the_collector_may_take_a_stream_and_its_executable_together(level):
    cycle = [checked(halving(), level, threads=1)]
    cycle += [cycle[0].stream({"x": X, "n": 5}), cycle]
    assert len([*itertools.islice(cycle[1], 3)]) == 3
    pool = weakref.ref(parts_of(cycle[0])[1].all[0])
    del cycle
    gc.collect()
    assert pool() is None


def test_nothing_grows_along_a_stream_or_between_streams(level):
    exe, seen = endless(level, lambda b, i: b.arange(100 + i % 7) * 2), set()
    for _ in range(3):
        for count, _ in enumerate(itertools.islice(exe.stream(), 200)):
            seen |= {exe.memory_stats().reserved_bytes} if count > 20 else set()
    assert len(seen) == 1


def test_streams_interleave_and_move_between_threads(exe):
    streams, expected = [exe.stream({"x": X + k, "n": 5}) for k in range(3)], [halved(X + k, 5) for k in range(3)]
    for _ in range(5):
        with ThreadPoolExecutor(3) as threads:
            assert_same([*threads.map(next, streams)], [*map(next, expected)])
        exe.try_shrink_memory()
    streams.clear()
    assert exe.memory_stats().live_bytes == 0


def test_an_error_comes_after_the_items_before_it(level):
    b = pir.Builder()
    x, k = b.input("x", "float32", [None]), b.input("k", "int64")

    def trip(i):
        b.send(i)
        b.send(x[k])  # the same on every trip, but it may not be hoisted above the first item
        return i + 1

    b.while_(lambda i: True, trip, 0)
    exe = checked(b.build(), level, threads=1)
    assert next(stream := exe.stream({"x": X, "k": 5000})) == 0
    with pytest.raises(RunError, match=r"test_streams.py.*out of range"):
        next(stream)
    assert exe.memory_stats().live_bytes == 0


def test_fusion_and_scheduling_keep_the_order_of_items(level):
    b = pir.Builder()
    x = b.input("x", "float32", [None])
    y = x * 2
    b.send(y)
    b.send(b.concat([x, x]).sum())
    b.send(y + 1)
    b.send(y + 1)
    b.send(7)
    expected = [X * 2, np.array(2 * X.sum()), X * 2 + 1, X * 2 + 1, np.array(7)]
    assert_same([*checked(b.build(), level, threads=1).stream({"x": X})], expected)


def test_an_item_counts_toward_the_limit(level):
    exe = endless(level, lambda b, i: b.zeros([1 + i * 200_000]), memory_limit=1 << 20)
    assert [len(item) for item in itertools.islice(exe.stream(), 2)] == [1, 200_001]
    assert exe.memory_stats().peak_bytes >= 800_000
    with pytest.raises(MemoryLimitError, match="pir.send.*1.0 MiB"):
        list(exe.stream())
    assert exe.memory_stats().live_bytes == 0


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs signals")
def test_ctrl_c(level):
    exe = endless(level, spin)
    stream, timer = exe.stream(), threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        list(stream)
    stream.close()
    assert exe.memory_stats().live_bytes == 0 and next(exe.stream()) == 0


@forks
@pytest.mark.filterwarnings("ignore:.*fork")
def test_both_sides_of_a_fork_go_on(exe):
    stream, expected = exe.stream({"x": X, "n": 5}), drained(halved(X, 5))
    with ThreadPoolExecutor(1) as threads:
        threads.submit(next, stream).result()
    status = 1
    if (child := os.fork()) == 0:
        try:
            assert_same(drained(stream), (expected[0][1:], expected[1]))
            status = exe.memory_stats().live_bytes
        finally:
            os._exit(bool(status))
    assert os.waitpid(child, 0)[1] == 0
    assert_same(drained(stream), (expected[0][1:], expected[1]))


def test_a_call_passes_items_on():
    b = pir.Builder()
    b.send("start")
    (y,) = halving()(x=b.input("x", "float32", [None]), n=2)
    b.send(y)
    items, outputs = drained(halved(X, 2))
    assert_same([*checked(b.build(), 0).stream({"x": X})], ["start", *items, *outputs])


def test_every_stored_form(tmp_path):
    program = halving()
    program.save(text := tmp_path / "a.pir")
    assert pir_opt(text, "--generic", "-p", "canonicalize,cse,dce", "-o", tmp_path / "b.mlir").status == 0
    for other in (pir.load(text), pir.load(tmp_path / "b.mlir"), pickle.loads(pickle.dumps(program))):
        assert_halves(checked(other, 0))
    assert_halves(pickle.loads(pickle.dumps(exe := pir.compile(program, threads=1))))
    exe.save(tmp_path / "c.pirc")
    script = """import sys, pir
stream = pir.load_executable(sys.argv[1]).stream({"x": [1, 3, 5, 7, 9], "n": 9})
print(next(stream)[1], {"xdsl", "llvmlite"} & set(sys.modules))"""  # and it exits with the stream open
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "c.pirc"], capture_output=True, text=True)
    assert (done.stdout, done.stderr, done.returncode) == ("[1. 3. 5.] set()\n", "", 0)


COUNTING = """pir.program version 1 (%n: tensor<i64>) {
  %last = pir.while true (%i = 0) {
    %square = pir.mul %i, %i
    pir.send %i, %square {form = "{'i': 0, 'square': 1}"}
    %next = pir.add %i, 1
    %more = pir.lt %next, %n
    pir.yield %more, %next
  }
  pir.return %last
}"""


def test_pir_run_prints_items_or_stores_them(tmp_path):
    (path := tmp_path / "a.pir").write_text(COUNTING)
    done = pir_run(path, "--input", "n=3", "--repeat", "3", "--check-leaks", "--profile")
    lines = done.out.splitlines()
    assert lines[4:7] == ["item2.i: int64 [] = 2", "item2.square: int64 [] = 4", "out0: int64 [] = 3"]
    assert pir_run(path, "--input", "n=2", "-O0", "--output", tmp_path / "o.npz").out == ""
    with np.load(tmp_path / "o.npz") as stored:
        assert dict(stored) == {"out0": 2, "item0.i": 0, "item0.square": 0, "item1.i": 1, "item1.square": 1}


def test_mistakes():
    exe = checked(halving(), 0)
    with pytest.raises(InputError, match=r"exe.stream\(inputs\)"):
        exe.run({"x": X, "n": 1})
    with pytest.raises(InputError, match="'n'.* is missing"):
        exe.stream({"x": X})
    with pytest.raises(InputError, match="timeout must be"):
        exe.stream({"x": X, "n": 1}, timeout=-1)
    with pytest.raises(InputError, match="sends no items"):
        checked(pir.Builder().build(1), 0).stream()
    with pytest.raises(InputError, match="test_streams.py.*a stream has no gradient"):
        pir.grad(halving(), wrt=["x"])
    with pytest.raises(VerifyError, match="keys of an item"):
        pir.Builder().send({1.5: 0})
    for form in ("(1, 0)", "0", "(0, 1.0)", "open('x')", "{0, 1}", "[" * 500):
        with pytest.raises(VerifyError, match=":4:5: pir.send: its form must"):
            parse(COUNTING.replace("{'i': 0, 'square': 1}", form))


@pytest.mark.parametrize("level", [0, 2])
def test_what_is_sent_in_is_ignored(level):
    b = pir.Builder()
    x = b.input("x", "int64")
    b.send(x)
    b.send(x + 1)
    items = pir.compile(b.build(x), opt_level=level).stream({"x": 1})
    assert [next(items), items.send("unheard")] == [1, 2]
