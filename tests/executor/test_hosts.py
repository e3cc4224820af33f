"""A run leaves its host program as it found it, and what it hands out stays valid."""

import gc
import signal
import threading
import traceback

import numpy as np
import pytest
from memory_support import X, program_of, repeat
from support import checked, needs_blas_threads
from threadpoolctl import threadpool_info, threadpool_limits

import pir
from pir.errors import RunError
from pir.executor.executable import parts_of
from pir.executor.runtime import blas
from pir.executor.runtime.cpu.cores import usable_cores
from pir.executor.runtime.cpu.host import host


def halves(b, x, n):
    def trip(i, v):
        b.send(v.sum())
        return (v / 2,)

    return repeat(b, n, trip, x)


def blas_threads():
    return [row["num_threads"] for row in threadpool_info() if row["user_api"] == "blas"]


@needs_blas_threads
def test_blas_gets_its_threads_back_whichever_run_ends_last():
    a = np.ones((1500, 1500), np.float32)
    exe = pir.compile(program_of(lambda b, a: [a @ a], {"a": a}), threads=1)
    with threadpool_limits(2):
        before, worker = blas_threads(), threading.Thread(target=exe.run, args=[{"a": a}])
        worker.start()
        while blas_threads() == before and worker.is_alive():
            pass
        with blas.limited(1):  # as a run on reference kernels does
            worker.join()
            assert 1 in blas_threads()
        assert blas_threads() == before


def test_a_count_that_the_host_chooses_during_a_run_stays():
    checked(program_of(lambda b, x: [x + 1], {"x": X}))
    with threadpool_limits(3):
        with blas.limited(1):
            threadpool_limits(2)
        assert set(blas_threads()) <= {2}


@pytest.mark.skipif(not hasattr(signal, "pthread_sigmask"), reason="needs POSIX signals")
def test_a_stream_keeps_the_threads_signal_mask():
    inputs = {"x": np.ones(4), "n": 5}
    next(stream := checked(program_of(halves, inputs)).stream(inputs))
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        assert next(stream) == 2 and signal.SIGUSR1 in signal.sigpending()
    finally:
        signal.sigwait([signal.SIGUSR1])
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@pytest.mark.skipif(not host().is_x86, reason="PyTorch sets this mode on x86")
def test_the_workers_follow_the_callers_floating_point_mode():
    torch = pytest.importorskip("torch")
    inputs = {"x": np.full(1 << 21, 1e-38, np.float32)}
    exe = pir.compile(program_of(lambda b, x: [x * np.float32(0.5)], inputs), threads=2)
    for flushes in (True, False, True, False):
        torch.set_flush_denormal(flushes)
        try:
            results = [exe.run(inputs)[0].view(np.uint32) for _ in range(5)]
        finally:
            torch.set_flush_denormal(False)
        assert all(((bits == 0) == flushes).all() for bits in results)


def test_a_burst_of_streams_leaves_few_pools(level):
    inputs = {"x": np.ones(1000), "n": 5}
    exe = checked(program_of(halves, inputs), level)
    streams = [exe.stream(inputs) for _ in range(600)]
    assert [*map(next, streams)] == [1000] * 600
    streams.clear()
    assert len(parts_of(exe)[1].all) <= max(4, 2 * usable_cores())
    assert exe.try_shrink_memory() > 0 and exe.memory_stats().reserved_bytes == 0


def test_outputs_and_items_outlive_their_executable(level):
    def build(b, x):
        b.send(x + 1)
        return [x + 2]

    stream = checked(program_of(build, {"x": X}), level).stream({"x": X})
    item = next(stream)
    with pytest.raises(StopIteration) as end:
        next(stream)
    (output,) = end.value.value
    del stream, end
    gc.collect()
    others = [np.full_like(X, -1) for _ in range(8)]
    assert np.array_equal(item, X + 1) and np.array_equal(output, X + 2) and len(others) == 8


def test_a_traceback_holds_no_array_on_memory_that_was_freed(level):
    x = np.ones(10_000_000, np.float32)  # so large that freeing it unmaps it
    exe = checked(program_of(lambda b, x, i: [x.cumsum(0)[b.arange(2) * i]], {"x": x, "i": 0}), level)
    with pytest.raises(RunError) as caught:
        exe.run({"x": x, "i": len(x)})
    exe.try_shrink_memory()
    shown = traceback.TracebackException.from_exception(caught.value, capture_locals=True)
    assert "out of range" in "".join(shown.format())


def test_a_stream_keeps_all_kinds_of_values_across_its_items():
    def kinds(x, n):
        kept, scale, small = [], np.float32(1), np.zeros(3, np.int8)
        for i in range(n):
            window = x[i:]
            if i % 2:
                yield window.sum(), small + 0
                scale = scale * np.float32(3)
            else:
                for j in range(i):
                    yield scale * j, small + j
            kept.append(window * scale)
            small = small + np.int8(1)
            yield kept[i // 2].max(), small * (i > 2)

    x = np.arange(9, dtype=np.float32)
    found, expected = [*pir.jit(kinds, check_leaks=True)(x, 6)], [*kinds(x, 6)]
    assert [(float(a), b.tolist()) for a, b in found] == [(float(a), b.tolist()) for a, b in expected]


def test_a_stream_that_the_collector_has_taken_leaves_a_usable_executable(level):
    def build(b, x):
        b.send(x.sum())
        b.send(x.astype("float16").sum())  # its reference kernel takes scratch
        return [x + 1]

    exe = checked(program_of(build, {"x": X[:9]}), level)
    cycle = [exe.stream({"x": X[:9]})]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    next(stream := exe.stream({"x": X[:9]}))
    assert parts_of(exe)[1].all and next(stream) == X[:9].sum()
