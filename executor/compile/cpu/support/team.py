"""The code of the worker threads that share large kernels.

There is one team for the process. A kernel that finds it busy with another run does its work alone, so runs never
wait for each other. The caller works too, and claims chunks like any worker: it never waits for one to wake up.
Workers spin briefly between kernels, and then sleep. They are plain native threads that never take the GIL.
"""

from __future__ import annotations

import os

from pir.dialects.types import I32, I64
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Unit, Val
from pir.executor.runtime.cpu.host import is_x86
from pir.executor.runtime.cpu.team import (
    ARGUMENTS,
    ASLEEP,
    BUSY,
    CHUNKS,
    DONE,
    JOB,
    KERNEL,
    LOCK,
    TASKS,
    WORKER_WORDS,
    WORKERS,
)
from pir.executor.runtime.layout import Context

PARALLEL_CYCLES = 12_000
"""A kernel with less work than this stays on one thread."""
CHUNK_CYCLES = 30_000
"""Finer chunks balance the load better, but each costs a cache line passed between cores."""
SPINS = 20_000
PREFETCHED_LINES = 8

FIELD, MASK = 20, (1 << 20) - 1
"""`JOB` packs three fields: how many workers may help, and the first and the end of the chunks that nobody has claimed."""


def _team(f: Function) -> Val:
    return f.symbol("pir_team")


def _read(f: Function, pointer: Val) -> Val:
    return f.emit(f"load atomic i64, {pointer} acquire, align 8", I64)


def _write(f: Function, pointer: Val, value: Int) -> None:
    f.lines.append(f"store atomic {f.value(value)}, {pointer} release, align 8")


def _update(f: Function, how: str, pointer: Val, value: Int) -> Val:
    return f.emit(f"atomicrmw {how} {pointer}, {f.value(value)} acq_rel", I64)


def try_lock(f: Function, word: int) -> Int:
    """The condition that this thread has just set one of the team's flags."""
    return _update(f, "xchg", _team(f).at(word), 1) == 0


def unlock(f: Function, word: int) -> None:
    _write(f, _team(f).at(word), 0)


def _pause(f: Function, spins: Val) -> Int:
    """One turn of a busy wait. Gives the new count of turns."""
    if is_x86():
        f.call("llvm.x86.sse2.pause", None)
    if os.name == "posix":
        with f.when(spins % 512 == 511, rare=True):  # more threads than cores: let the one with the work run
            f.call("sched_yield", I32)
    return spins + 1


def _has_work(state: Val, seat: Int) -> Int:
    """One word says both, so a worker that is late cannot join a job that has no seat for it."""
    return ((state >> FIELD & MASK) < (state & MASK)) & (seat <= state >> 2 * FIELD)


def threads_for(f: Function, context: Val, tasks: Int, cycles: Int) -> Int:
    """How many threads will share a kernel, at most. Their seats count from 0, which is the caller's."""
    return f.max(1, f.min(f.min(context[Context.THREADS], tasks), cycles // (PARALLEL_CYCLES // 2)))


def define(unit: Unit) -> None:
    _define_help(Function(unit, "pir_help", [I64], I64))
    _define_worker(Function(unit, "pir_worker", [I64]))
    _define_parallel(Function(unit, "pir_parallel", [PTR, PTR, PTR, I64, I64]))


def _define_help(f: Function) -> None:
    """Runs chunks until none is left, and gives their number. The caller takes them from the front and workers from
    the back, so that with two threads each meets the same data from one kernel to the next."""
    team, (seat,) = _team(f), f.arguments

    def claim(state: Val, count: Val) -> tuple[Val, Int]:
        wanted = f.select(seat != 0, state - 1, state + (1 << FIELD))
        swap = f.raw(f"cmpxchg {team.at(JOB)}, {state}, {wanted} acq_rel acquire")
        won = f.emit(f"extractvalue {{i64, i1}} {swap}, 0", I64) == state
        with f.when(won):
            # The job cannot end before this chunk does, so its fields are safe to read now.
            chunk = f.select(seat != 0, wanted & MASK, state >> FIELD & MASK)
            _run_chunk(f, team.pointer(KERNEL), team.pointer(ARGUMENTS), team[TASKS], team[CHUNKS], chunk, seat)
            with f.when(seat != 0):
                _update(f, "add", team.at(DONE), 1)
        return _read(f, team.at(JOB)), count + f.select(won, 1, 0)

    f.leave(f.repeat((_read(f, team.at(JOB)), 0), lambda s: _has_work(s[0], seat), lambda s: claim(*s))[1])


def _run_chunk(f: Function, kernel: Val, arguments: Val, tasks: Val, chunks: Val, chunk: Int, seat: Int) -> None:
    first, end = ((n * tasks + chunks - 1) // chunks for n in (chunk, chunk + 1))  # the caller's share rounds up
    f.call_address(kernel, arguments, first, end, seat)


def _define_worker(f: Function) -> None:
    team, (number,) = _team(f), f.arguments
    own = team.at(WORKERS + number * WORKER_WORDS)

    def work() -> int:
        arguments = f.convert("inttoptr", _read(f, team.at(ARGUMENTS)), PTR)
        f.prefetch(arguments, 64 * PREFETCHED_LINES)  # the caller has just written them: fetch them together
        f.call("pir_help", I64, number + 1)
        return 0

    def idle(spins: Val) -> Int:
        following = _pause(f, spins)
        with f.when(spins == SPINS, rare=True):
            _write(f, own.at(ASLEEP), 1)
            f.call("PyThread_acquire_lock", I32, own.pointer(LOCK), f.constant(1, I32))
        return f.select(spins == SPINS, 0, following)

    def turn(spins: Val) -> Int:
        return f.branch(_has_work(_read(f, team.at(JOB)), number + 1), work, lambda: idle(spins))

    f.repeat(0, lambda _: True, turn)


def _define_parallel(f: Function) -> None:
    """Runs `kernel(arguments, first, end, seat)` over `tasks` tasks, which take about `cycles` in all."""
    team, (context, kernel, arguments, tasks, cycles) = _team(f), f.arguments
    context[Context.FUEL] = context[Context.FUEL] - cycles
    threads = threads_for(f, context, tasks, cycles)
    with f.when(f.branch(threads > 1, lambda: try_lock(f, BUSY), lambda: False) == 0):
        f.call_address(kernel, arguments, 0, tasks, 0)
        f.leave()
    chunks = f.min(tasks, threads * f.max(1, f.min(16, cycles // CHUNK_CYCLES // threads)))
    before = _read(f, team.at(DONE))
    team[KERNEL], team[ARGUMENTS], team[TASKS], team[CHUNKS] = kernel, arguments, tasks, chunks
    _write(f, team.at(JOB), ((threads - 1) << 2 * FIELD) + (1 << FIELD) + chunks)  # chunk 0 is the caller's

    def wake(number: Val) -> None:
        worker = team.at(WORKERS + number * WORKER_WORDS)
        with f.when(_read(f, worker.at(ASLEEP)) != 0):
            _write(f, worker.at(ASLEEP), 0)
            f.call("PyThread_release_lock", None, worker.pointer(LOCK))

    f.loop(0, threads - 1, wake)
    _run_chunk(f, kernel, arguments, tasks, chunks, 0, 0)
    finished = before + chunks - 1 - f.call("pir_help", I64, 0)
    f.repeat(0, lambda _: _read(f, team.at(DONE)) != finished, lambda spins: _pause(f, spins))
    unlock(f, BUSY)
