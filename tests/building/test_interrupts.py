"""State under Ctrl-C at any moment, and under threads that could wait for each other."""

import gc
import itertools
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dis import opname

import numpy as np
import pytest

import pir
from pir.errors import InputError, RunError

LARGE = 40_000
"""An entry of this length is written where it lies."""


def interrupted(action, count):
    """Raises KeyboardInterrupt at the `count`th point where Python looks for signals. Gives it, if there were as many.

    Those points are the start of a function, the return from a call of C, and a jump back.
    """
    points, calls_c = itertools.count(), {}

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        name = opname[frame.f_code.co_code[frame.f_lasti]]
        if event == "call":
            calls_c[frame.f_back] = False
            is_point = name == "RESUME" and frame.f_code.co_name != "__del__"
        elif event == "opcode":
            is_point = calls_c.get(frame) or name == "JUMP_BACKWARD"
            calls_c[frame] = name.startswith("CALL")
        else:
            is_point = calls_c[frame] = False
        if is_point and next(points) == count:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt as error:
        return error  # a prompt keeps the traceback, and so the frames
    finally:
        sys.settrace(before)
    return None


def in_another_thread(action):
    results = []
    thread = threading.Thread(target=lambda: results.append(action()), daemon=True)
    thread.start()
    thread.join(60)
    assert results, "it hangs or fails"
    return results[0]


@pytest.mark.parametrize("streams", [False, True], ids=["call", "generator"])
def test_ctrl_c_at_any_point_leaves_a_state_whole_and_usable(streams):
    state = pir.State({"a": 0, "b": 0, "cache": np.zeros(LARGE, np.int64)})

    def advance():
        state["a"], state["b"] = state["a"] + 1, state["b"] + 1
        cache = state["cache"].copy()
        cache[0] += 1
        state["cache"] = cache

    def items():
        yield state["a"]
        advance()

    jitted = pir.jit(items if streams else advance, threads=1)
    step = (lambda: list(jitted())) if streams else jitted

    def counts_after_a_step():
        step()
        return {int(state["a"]), int(state["b"]), int(state["cache"][0])}

    step()
    outcomes = []
    for count in itertools.count():
        state.update({"a": 0, "b": 0, "cache": 0})
        if (error := interrupted(step, count)) is None:
            break
        outcomes.append(in_another_thread(counts_after_a_step))
        assert outcomes[-1] in ({1}, {2}) and jitted.executables[0].memory_stats().live_bytes == 0, error.__traceback__
    assert {1} in outcomes and {2} in outcomes


def adder(sends):
    b = pir.Builder()
    total = b.state("total", np.zeros(3))
    if sends:
        b.send(total)
    b.assign(total, total + 1)
    return pir.compile(b.build())


@pytest.mark.parametrize("streams", [False, True], ids=["run", "stream"])
def test_ctrl_c_at_any_point_gives_the_turn_back(streams):
    exe = adder(streams)
    step = (lambda: list(exe.stream(timeout=5))) if streams else lambda: exe.run(timeout=5)
    for count in itertools.count():
        if (error := interrupted(step, count)) is None:
            break
        step()
        assert exe.memory_stats().live_bytes == 0, error.__traceback__
    assert count > 10


def test_a_failed_update_changes_nothing():
    state = pir.State({"a": 1, "b": np.ones(2)})
    for bad in ({"a": 2, "b": np.ones(3)}, {"a": 2, "c": 0}):
        with pytest.raises(InputError):
            state.update(bad)
    assert state["a"] == 1


def test_of_two_generators_on_one_state_the_later_to_end_fails():
    state = pir.State({"n": 0})

    @pir.jit
    def count(k):
        for _ in range(k):
            state["n"] = state["n"] + 1
            yield state["n"]

    first = count(3)
    assert next(first) == 1
    assert in_another_thread(lambda: list(count(2))) == [1, 2]
    with pytest.raises(RunError, match="changed between its items"):
        next(first)
    assert state["n"] == 2 and list(count(1)) == [3]


def test_a_generator_that_has_not_ended_disturbs_no_reader_and_loses_no_update():
    state = pir.State({"n": 0})

    @pir.jit
    def read():
        yield state["n"]
        yield state["n"]

    @pir.jit
    def write(step):
        state["n"] = state["n"] + step
        yield 0

    @pir.jit
    def fail(x):
        state["n"] = state["n"] + x[9]

    reader, writer = read(), write(5)
    next(reader), next(writer)
    with pytest.raises(RunError):
        fail(np.arange(2))
    assert list(reader) == [0] and list(writer) == [] and state["n"] == 5


def test_threads_that_wait_for_each_others_streams_do_not_hang():
    executables, barrier = [adder(True), adder(True)], threading.Barrier(2)

    def work(own, other):
        stream = own.stream()
        next(stream)
        barrier.wait()
        try:
            return len(list(other.stream(timeout=30)))
        except RunError as error:
            return str(error)
        finally:
            stream.close()

    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(work, executables, executables[::-1]))
    assert all(result == 1 or "for ever" in result for result in results) and results != [1, 1]


def test_ctrl_c_at_any_point_strands_no_memory():
    exe = pir.compile(pir.jit(lambda x: np.sort(x).cumsum()[:1]).program(np.ones(1)), threads=1)
    inputs = {"x": np.ones(LARGE)}
    for count in itertools.count():
        exe.run(inputs)
        if interrupted(lambda: exe.run(inputs), count) is None:
            break
    gc.collect()
    exe.try_shrink_memory()
    assert count and exe.memory_stats().reserved_bytes == 0


def during(action, function_name, handler):
    """Calls `handler` as a signal would, when the function of that name first returns."""
    done = []

    def profile(frame, event, _):
        if event == "return" and frame.f_code.co_qualname == function_name and not done:
            done.append(handler())

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)
    return done[0]


def test_a_handler_may_not_assign_what_the_run_assigns():
    state = pir.State({"n": 0, "rate": 1})

    def advance():
        state["n"] = state["n"] + state["rate"]

    first, second = pir.jit(advance), pir.jit(advance)
    first(), second()
    for handler in (second, advance):
        with pytest.raises(RunError, match="interrupts a run that assigns it"):
            during(first, "Runner.run", handler)
        assert state["n"] == 2
    during(first, "Runner.run", lambda: state.update({"rate": 10}))
    first()
    assert state["n"] == 13


def test_a_handler_reads_no_half_written_entry():
    state = pir.State({"cache": np.zeros(LARGE)})

    @pir.jit
    def write(i):
        cache = state["cache"].copy()
        cache[i] += 1
        state["cache"] = cache

    write(0)
    (exe,) = write.executables
    seen = during(lambda: write(1), "Runner.run", lambda: (state["cache"], pickle.loads(pickle.dumps(exe))))
    assert seen[0][:2].tolist() == seen[1].weights["cache"][:2].tolist() == [1, 0]
    assert state["cache"][:2].tolist() == [1, 1]


def test_a_handler_is_no_part_of_the_tracing_that_it_interrupts():
    double, x = pir.jit(lambda x: x * 2), np.ones(2)
    outer = pir.jit(lambda x: x + 1)
    assert during(lambda: outer(x), "Expressions.on_BinOp", lambda: double(x)).tolist() == [2, 2]
    assert outer(x).tolist() == [2, 2]
