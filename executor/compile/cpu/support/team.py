"""The worker threads that share large kernels.

There is one team for the process, or for a library. A kernel that finds it busy with another run does its work alone,
so runs never wait for each other. The caller works too, and claims chunks like any worker: it never waits for one to
wake up. Workers are started when they are first needed. They spin briefly between kernels, and then sleep.
"""

from __future__ import annotations

from ctypes import Structure, c_char, c_int64, c_void_p, sizeof

from pir.dialects.types import I32, I64
from pir.executor.abi import MOST_THREADS, WORD, Context
from pir.executor.compile.cpu.llvm import atomics
from pir.executor.compile.cpu.llvm.code import PTR, Fields, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import routine
from pir.executor.compile.cpu.support import libc, system
from pir.executor.compile.cpu.target import target

PARALLEL_CYCLES = 12_000
"""A kernel with less work than this stays on one thread."""
CHUNK_CYCLES = 30_000
"""Finer chunks balance the load better, but each costs a cache line passed between cores."""
SPINS = 20_000
PREFETCHED_LINES = 8

FIELD, MASK = 20, (1 << 20) - 1
_MXCSR_FLAGS = 0x3F


class Worker(Structure):
    _fields_ = [
        ("is_asleep", c_int64),
        ("thread", c_int64),
        ("bell", c_char * system.BELL_BYTES),
        ("padding", c_int64 * 6),
    ]


class Team(Structure):
    """Words that different threads write are on different cache lines."""

    _fields_ = [
        ("job", c_int64),  # three fields: how many workers may help, and the first and the end of the unclaimed chunks
        ("kernel", c_void_p),
        ("arguments", c_void_p),
        ("tasks", c_int64),
        ("chunks", c_int64),
        ("float_mode", c_int64),  # the caller's rounding and flushing
        ("is_dismissed", c_int64),
        ("padding_1", c_int64 * 9),
        ("done", c_int64),  # all chunks that workers have ever finished
        ("padding_2", c_int64 * 15),
        ("is_busy", c_int64),
        ("hired", c_int64),
        ("padding_3", c_int64 * 14),
        ("workers", Worker * MOST_THREADS),
    ]


def _address(f: Function) -> Val:
    return f.variable("pir_team", sizeof(Team))


def _team(f: Function) -> Fields:
    return _address(f).record(Team)


def _worker(team: Fields, number: Int) -> Fields:
    return team.workers.at(number * sizeof(Worker), 1).record(Worker)


def pause(f: Function, spins: Val) -> Int:
    """One turn of a busy wait. Gives the new count of turns."""
    if target().is_x86:
        f.call("llvm.x86.sse2.pause", None)
    else:
        f.call("llvm.aarch64.isb", None, f.constant(15, I32))  # `yield` takes no time on most cores
    with f.when(spins % 512 == 511, rare=True):  # more threads than cores: let the one with the work run
        system.yield_thread(f)
    return spins + 1


def _float_mode(f: Function) -> Int:
    if not target().is_x86:
        return f.call("llvm.aarch64.get.fpcr", I64)
    f.call("llvm.x86.sse.stmxcsr", None, cell := f.alloca(WORD))
    return f.coerced(f.load(cell, I32), I64) & ~_MXCSR_FLAGS


def _set_float_mode(f: Function, mode: Val) -> None:
    if target().is_x86:
        cell = f.alloca(WORD)
        cell[0] = mode
        f.call("llvm.x86.sse.ldmxcsr", None, cell)
    else:
        f.call("llvm.aarch64.set.fpcr", None, mode)


def _has_work(job: Val, seat: Int) -> Int:
    """One word says both, so a worker that is late cannot join a job that has no seat for it."""
    return ((job >> FIELD & MASK) < (job & MASK)) & (seat <= job >> 2 * FIELD)


def threads_for(f: Function, context: Val, tasks: Int, cycles: Int) -> Int:
    """How many threads will share a kernel, at most. Their seats count from 0, which is the caller's."""
    return f.max(1, f.min(f.min(context.record(Context).threads, tasks), cycles // (PARALLEL_CYCLES // 2)))


@routine(I64, returns=I64)
def _help(f: Function, seat: Val) -> Int:
    """Runs chunks until none is left, and gives their number. The caller takes them from the front and workers from
    the back, so that with two threads each meets the same data from one kernel to the next."""
    team = _team(f)
    job = team.address_of("job")

    def claim(state: Val, count: Int) -> tuple[Val, Int]:
        wanted = f.select(seat != 0, state - 1, state + (1 << FIELD))
        won = atomics.replace(job, state, wanted)
        with f.when(won):  # the job cannot end before this chunk does, so its fields are safe to read now
            with f.when(_float_mode(f) != team.float_mode, rare=True):
                _set_float_mode(f, team.float_mode)
            chunk = f.select(seat != 0, wanted & MASK, state >> FIELD & MASK)
            _run_chunk(f, team.kernel, team.arguments, team.tasks, team.chunks, chunk, seat)
            with f.when(seat != 0):
                atomics.update("add", team.address_of("done"), 1)
        return atomics.read(job), count + f.select(won, 1, 0)

    first: tuple[Val, Int] = atomics.read(job), 0
    return f.repeat(first, lambda s: _has_work(s[0], seat), lambda s: claim(*s))[1]


def _run_chunk(f: Function, kernel: Val, arguments: Val, tasks: Val, chunks: Val, chunk: Int, seat: Int) -> None:
    first, end = ((n * tasks + chunks - 1) // chunks for n in (chunk, chunk + 1))  # the caller's share rounds up
    f.call_address(kernel, None, arguments, first, end, seat)


@routine(I64, returns=I64)
def _work(f: Function, number: Val) -> Int:
    """A worker's thread."""
    team = _team(f)
    own = _worker(team, number)

    def work() -> int:
        arguments = f.coerced(atomics.read(team.address_of("arguments")), PTR)
        f.prefetch(arguments, 64 * PREFETCHED_LINES)  # the caller has just written them: fetch them together
        _help(f, number + 1)
        return 0

    def idle(spins: Val) -> Int:
        following = pause(f, spins)
        with f.when(spins == SPINS, rare=True):
            atomics.write(own.address_of("is_asleep"), 1)
            system.wait_for(f, own.bell)
        return f.select(spins == SPINS, 0, following)

    def turn(spins: Val) -> Int:
        return f.branch(_has_work(atomics.read(team.address_of("job")), number + 1), work, lambda: idle(spins))

    f.repeat(0, lambda _: atomics.read(team.address_of("is_dismissed")) == 0, turn)
    return 0


@routine(I64)
def _hire(f: Function, count: Val) -> None:
    """Starts workers until there are `count`. One that cannot start is done without."""
    team = _team(f)

    def start() -> None:
        worker = _worker(team, team.hired)
        worker.is_asleep = 0
        f.leave_if(system.make_bell(f, worker.bell) == 0)
        with f.when(system.start_thread(f, worker.address_of("thread"), _work.address(f), team.hired) == 0):
            system.destroy_bell(f, worker.bell)
            f.leave()
        team.hired += 1

    f.while_(lambda: team.hired < count, start)


@routine(PTR, PTR, PTR, I64, I64)
def share(f: Function, context: Val, kernel: Val, arguments: Val, tasks: Val, cycles: Val) -> None:
    """Runs `kernel(arguments, first, end, seat)` over `tasks` tasks, which take about `cycles` in all."""
    team, threads = _team(f), threads_for(f, context, tasks, cycles)
    context.record(Context).fuel -= cycles
    with f.when(f.branch(threads > 1, lambda: atomics.try_lock(team.address_of("is_busy")), lambda: False) == 0):
        f.call_address(kernel, None, arguments, 0, tasks, 0)
        f.leave()
    with f.when(team.hired < threads - 1, rare=True):
        _hire(f, threads - 1)
    chunks = f.min(tasks, threads * f.max(1, f.min(16, cycles // CHUNK_CYCLES // threads)))
    before = atomics.read(team.address_of("done"))
    team.kernel, team.arguments, team.tasks, team.chunks = kernel, arguments, tasks, chunks
    team.float_mode = _float_mode(f)
    atomics.write(team.address_of("job"), ((threads - 1) << 2 * FIELD) + (1 << FIELD) + chunks)  # chunk 0 is ours

    def wake(number: Val) -> None:
        worker = _worker(team, number)
        with f.when(atomics.read(worker.address_of("is_asleep")) != 0):
            atomics.write(worker.address_of("is_asleep"), 0)
            system.ring(f, worker.bell)

    f.loop(0, f.min(threads - 1, team.hired), wake)
    _run_chunk(f, kernel, arguments, tasks, chunks, 0, 0)
    finished = before + chunks - 1 - _help(f, 0)
    f.repeat(0, lambda _: atomics.read(team.address_of("done")) != finished, lambda spins: pause(f, spins))
    atomics.unlock(team.address_of("is_busy"))


@routine()
def dismiss(f: Function) -> None:
    """Ends the workers' threads, so that their code can be unloaded. A later kernel starts new ones."""
    team = _team(f)
    f.repeat(0, lambda _: atomics.try_lock(team.address_of("is_busy")) == 0, lambda spins: pause(f, spins))
    atomics.write(team.address_of("is_dismissed"), 1)

    def end(number: Val) -> None:
        worker = _worker(team, number)
        system.ring(f, worker.bell)
        system.join_thread(f, worker.thread)
        system.destroy_bell(f, worker.bell)

    f.loop(0, team.hired, end)
    team.hired = team.is_dismissed = 0
    atomics.unlock(team.address_of("is_busy"))


@routine()
def forget(f: Function) -> None:
    """For a forked child, which has none of the workers."""
    libc.memset(f, _address(f), 0, Team.workers.offset)
