"""The worker threads that share large kernels.

There is one team for the process. A kernel that finds it busy with another run does its work alone, so runs never
wait for each other. The caller works too, and claims chunks like any worker: it never waits for one to wake up.
Workers spin briefly between kernels, and then sleep. They are plain native threads that never take the GIL.
"""

from __future__ import annotations

import ctypes
import os
import threading

from pir.dialects.types import I32, I64
from pir.executor.compile.cpu.code import PTR, WORD, Function, Int, Unit, Val
from pir.executor.compile.cpu.jit import Library
from pir.executor.runtime.cpu.host import host
from pir.executor.runtime.cpu.layout import Context

MOST_THREADS = 256
PARALLEL_CYCLES = 12_000
"""A kernel with less work than this stays on one thread."""
CHUNK_CYCLES = 30_000
"""Finer chunks balance the load better, but each costs a cache line passed between cores."""
SPINS = 20_000
PREFETCHED_LINES = 8

# The team's words. `RANGE` packs the first and the end of the chunks that nobody has claimed yet.
# `DONE` counts all chunks that workers have ever finished. Words that different threads write are on different lines.
RANGE, KERNEL, ARGUMENTS, TASKS, CHUNKS, HELPERS = range(6)
DONE, BUSY, BLAS_BUSY, WORKERS = 16, 32, 33, 48
ASLEEP, LOCK, WORKER_WORDS = 0, 1, 16
TEAM_WORDS = WORKERS + WORKER_WORDS * MOST_THREADS


def _read(f: Function, pointer: Val) -> Val:
    return f.emit(f"load atomic i64, {pointer} acquire, align 8", I64)


def _write(f: Function, pointer: Val, value: Int) -> None:
    f.lines.append(f"store atomic {f.value(value)}, {pointer} release, align 8")


def _update(f: Function, how: str, pointer: Val, value: Int) -> Val:
    return f.emit(f"atomicrmw {how} {pointer}, {f.value(value)} acq_rel", I64)


def try_lock(f: Function, word: int) -> Int:
    """The condition that this thread has just set one of the team's flags."""
    return _update(f, "xchg", f.call("pir_team", PTR).at(word), 1) == 0


def unlock(f: Function, word: int) -> None:
    _write(f, f.call("pir_team", PTR).at(word), 0)


def _pause(f: Function, spins: Val) -> Int:
    """One turn of a busy wait. Gives the new count of turns."""
    if host().is_x86:
        f.call("llvm.x86.sse2.pause", None)
    if os.name == "posix":
        with f.when(spins % 512 == 511, rare=True):  # more threads than cores: let the one with the work run
            f.call("sched_yield", I32)
    return spins + 1


def _unclaimed(state: Val) -> Int:
    return (state >> 32) < (state & 0xFFFFFFFF)


def define(unit: Unit) -> None:
    unit.globals.append(f"@team = internal global [{TEAM_WORDS} x i64] zeroinitializer, align 128")
    f = Function(unit, "pir_team", [], PTR)
    f.leave(Val(f, "@team", PTR))
    _define_help(Function(unit, "pir_help", [I64], I64))
    _define_worker(Function(unit, "pir_worker", [I64]))
    _define_parallel(Function(unit, "pir_parallel", [PTR, PTR, PTR, I64, I64]))


def _define_help(f: Function) -> None:
    """Runs chunks until none is left, and gives their number. The caller takes them from the front and workers from
    the back, so that with two threads each meets the same data from one kernel to the next."""
    team, (from_back,) = Val(f, "@team", PTR), f.arguments

    def claim(state: Val, count: Val) -> tuple[Val, Int]:
        wanted = f.select(from_back != 0, state - 1, state + (1 << 32))
        swap = f.raw(f"cmpxchg {team.at(RANGE)}, {state}, {wanted} acq_rel acquire")
        won = f.emit(f"extractvalue {{i64, i1}} {swap}, 0", I64) == state
        with f.when(won):
            # The job cannot end before this chunk does, so its fields are safe to read now.
            chunk = f.select(from_back != 0, wanted & 0xFFFFFFFF, state >> 32)
            _run_chunk(f, team.pointer(KERNEL), team.pointer(ARGUMENTS), team[TASKS], team[CHUNKS], chunk)
            with f.when(from_back != 0):
                _update(f, "add", team.at(DONE), 1)
        return _read(f, team.at(RANGE)), count + f.select(won, 1, 0)

    f.leave(f.repeat((_read(f, team.at(RANGE)), 0), lambda s: _unclaimed(s[0]), lambda s: claim(*s))[1])


def _run_chunk(f: Function, kernel: Val, arguments: Val, tasks: Val, chunks: Val, chunk: Int) -> None:
    first, end = ((n * tasks + chunks - 1) // chunks for n in (chunk, chunk + 1))  # the caller's share rounds up
    f.call_address(kernel, arguments, first, end)


def _define_worker(f: Function) -> None:
    team, (number,) = Val(f, "@team", PTR), f.arguments
    own = team.at(WORKERS + number * WORKER_WORDS)

    def work() -> int:
        arguments = f.convert("inttoptr", _read(f, team.at(ARGUMENTS)), PTR)
        for line in range(PREFETCHED_LINES):  # the caller has just written them: fetch them together, not one by one
            f.call("llvm.prefetch.p0", None, arguments.at(64 * line, 1), *(f.constant(n, I32) for n in (0, 3, 1)))
        f.call("pir_help", I64, 1)
        return 0

    def idle(spins: Val) -> Int:
        following = _pause(f, spins)
        with f.when(spins == SPINS, rare=True):
            _write(f, own.at(ASLEEP), 1)
            f.call("PyThread_acquire_lock", I32, own.pointer(LOCK), f.constant(1, I32))
        return f.select(spins == SPINS, 0, following)

    def turn(spins: Val) -> Int:
        wanted = _unclaimed(_read(f, team.at(RANGE))) & (number < _read(f, team.at(HELPERS)))
        return f.branch(wanted, work, lambda: idle(spins))

    f.repeat(0, lambda _: True, turn)


def _define_parallel(f: Function) -> None:
    """Runs `kernel(arguments, first, end)` over `tasks` tasks, which take about `cycles` in all."""
    team, (context, kernel, arguments, tasks, cycles) = Val(f, "@team", PTR), f.arguments
    context[Context.FUEL] = context[Context.FUEL] - cycles
    threads = f.min(f.min(context[Context.THREADS], tasks), cycles // (PARALLEL_CYCLES // 2))
    with f.when(f.branch(threads > 1, lambda: try_lock(f, BUSY), lambda: False) == 0):
        f.call_address(kernel, arguments, 0, tasks)
        f.leave()
    chunks = f.min(tasks, threads * f.max(1, f.min(16, cycles // CHUNK_CYCLES // threads)))
    before = _read(f, team.at(DONE))
    team[KERNEL], team[ARGUMENTS], team[TASKS], team[CHUNKS] = kernel, arguments, tasks, chunks
    _write(f, team.at(HELPERS), threads - 1)
    _write(f, team.at(RANGE), (1 << 32) + chunks)  # chunk 0 is the caller's

    def wake(number: Val) -> None:
        worker = team.at(WORKERS + number * WORKER_WORDS)
        with f.when(_read(f, worker.at(ASLEEP)) != 0):
            _write(f, worker.at(ASLEEP), 0)
            f.call("PyThread_release_lock", None, worker.pointer(LOCK))

    f.loop(0, threads - 1, wake)
    _run_chunk(f, kernel, arguments, tasks, chunks, 0)
    finished = before + chunks - 1 - f.call("pir_help", I64, 0)
    f.repeat(0, lambda _: _read(f, team.at(DONE)) != finished, lambda spins: _pause(f, spins))
    unlock(f, BUSY)


class Team:
    def __init__(self, library: Library) -> None:
        self._worker = library.address("pir_worker")
        self._words = (ctypes.c_uint64 * TEAM_WORDS).from_address(
            ctypes.CFUNCTYPE(ctypes.c_void_p)(library.address("pir_team"))()
        )
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """A forked child has none of the parent's threads."""
        ctypes.memset(self._words, 0, TEAM_WORDS * WORD)
        self._lock = threading.Lock()
        self.threads = 1

    def hire(self, threads: int) -> None:
        """Starts workers until there are `threads` threads with the caller. One that cannot start is done without."""
        api, address = ctypes.pythonapi, ctypes.c_void_p
        allocate = ctypes.PYFUNCTYPE(address)(("PyThread_allocate_lock", api))
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, address, ctypes.c_int)(("PyThread_acquire_lock", api))
        start = ctypes.PYFUNCTYPE(ctypes.c_ulong, address, address)(("PyThread_start_new_thread", api))
        with self._lock:
            for number in range(self.threads - 1, threads - 1):
                self._words[WORKERS + number * WORKER_WORDS + LOCK] = lock = allocate()
                acquire(lock, 0)
                start(self._worker, number)
                self.threads += 1
