"""Shares a range of a loop's trips among the team. Threads take stretches of it in rising order, as they finish.

Each thread runs in a context of its own, which lasts as long as the loop, and has a share of the memory that the run's
limit leaves. Once a stretch has failed, those after it are stopped, and those before it go on: one may fail as well.
"""

from __future__ import annotations

from ctypes import Structure, c_int64, c_void_p, sizeof
from enum import IntEnum

from pir.dialects.types import I64
from pir.executor.abi import DETAIL_WORDS, FOREVER, WORD, Context, Fault, Host, Outcome
from pir.executor.compile.cpu.llvm import atomics
from pir.executor.compile.cpu.llvm.code import PTR, Fields, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import routine
from pir.executor.compile.cpu.support import libc, pool, run, team

NEVER = (1 << 63) - 1


class Ending(IntEnum):
    FINISHED = 0
    FAILED = 1
    """The run's context says why."""
    UNFINISHED = 2
    """The caller is to run the trips from `Job.next` on itself."""


class Job(Structure):
    _fields_ = [
        # The caller fills these in.
        ("kernel", c_void_p),  # void kernel(arguments, Context *, first, end, int64 *outcome)
        ("arguments", c_void_p),
        ("next", c_int64),  # the first trip that no thread has taken
        ("end", c_int64),
        ("grain", c_int64),  # a stretch is a multiple of it
        ("least", c_int64),  # the fewest trips that are worth a stretch
        ("fineness", c_int64),  # a stretch is a thread's share of what is left, divided by this
        ("repeatable", c_int64),  # whether a trip may be run again
        # These are `share`'s own.
        ("context", c_void_p),
        ("threads", c_int64),
        ("allowance", c_int64),  # the bytes that one thread may have
        ("working", c_int64),  # how many threads may still be in a stretch
        ("is_stopped", c_int64),  # the run's context has a fault of its own, such as the time limit
        ("failed_at", c_int64),  # the start of the lowest stretch that has failed
        ("failure", c_void_p),  # its context
        ("lock", c_int64),
        ("peak", c_int64),
        ("leaked", c_int64),
        ("host", Host),
    ]


class _Seat(Structure):
    """What `Context.user` points at in a thread's context."""

    _fields_ = [("job", c_void_p), ("number", c_int64), ("first", c_int64)]


def threads_for(f: Function, context: Val, stretches: Int, cycles: Int, repeatable: bool) -> Int:
    """A profile's timers are for one thread. So is a limit, if a trip that exceeds its share cannot be run again."""
    state = context.record(Context)
    is_alone = (state.timers != 0) | (False if repeatable else state.limit < FOREVER)
    return f.select(is_alone, 1, team.threads_for(f, context, stretches, cycles))


def _heed_the_host(f: Function, job: Fields) -> None:
    """Only for the caller's thread."""
    with f.when(job.is_stopped == 0), f.when(run.refuel(f, job.context) == 0):
        atomics.write(job.address_of("is_stopped"), 1)


def _is_wanted(job: Fields, first: Val) -> Int:
    return (atomics.read(job.address_of("is_stopped")) == 0) & (first < atomics.read(job.address_of("failed_at")))


@routine(PTR, returns=I64)
def _poll(f: Function, context: Val) -> Int:
    seat = context.record(Context).user.record(_Seat)
    job = seat.job.record(Job)
    with f.when(seat.number == 0):
        _heed_the_host(f, job)
    return _is_wanted(job, seat.first)


@routine(PTR, returns=I64)
def _put_off(f: Function, context: Val) -> Int:
    """Stands for the host's `python`, which only an error calls here. `send` is kept for the caller's thread."""
    return 0


@routine(PTR, PTR, returns=I64)
def _claim(f: Function, pointer: Val, own: Val) -> Int:
    """Takes the next stretch for the seat at `own`. Gives its length, which is 0 if none is left."""
    job, seat = pointer.record(Job), own.record(_Seat)

    def attempt() -> Int:
        seat.first = first = atomics.read(job.address_of("next"))
        left = job.end - first
        f.leave_if((left <= 0) | (_is_wanted(job, first) == 0), 0)
        wanted = f.max(left // (job.threads * job.fineness), job.least)
        length = f.min(((wanted - 1) // job.grain + 1) * job.grain, left)
        f.leave_if(atomics.replace(job.address_of("next"), first, first + length), length)
        return True

    f.while_(attempt, lambda: None)
    return 0


@routine(PTR, I64, I64, I64)
def _work(f: Function, pointer: Val, _first: Val, _end: Val, number: Val) -> None:
    """One thread's part."""
    job, own, outcome = pointer.record(Job), f.alloca(sizeof(_Seat)), f.alloca(WORD)
    seat, parent = own.record(_Seat), job.context.record(Context)
    seat.job, seat.number, outcome[0] = pointer, number, Outcome.FINISHED
    atomics.update("add", job.address_of("working"), 1)
    context = pool.create(f, job.host)
    with f.when(context != 0):
        state = context.record(Context)
        state.user, state.program, state.is_checked, state.limit = own, parent.program, parent.is_checked, job.allowance
        state.fuel, state.deadline, state.stack_floor = run.FULL_TANK, FOREVER, f.stack_pointer() - run.SMALL_FRAME
        with f.when(number == 0):
            state.stack_floor = parent.stack_floor

        def stretch(length: Val) -> Int:
            def call() -> None:
                f.call_address(job.kernel, None, job.arguments, context, seat.first, seat.first + length, outcome)

            call()
            with f.when((outcome[0] != Outcome.FINISHED) & (state.fault == Fault.STACK), rare=True):  # it has not begun
                state.fault = Fault.CHECK
                run.lower_floor(f, context)
                call()
            return f.branch(outcome[0] == Outcome.FINISHED, lambda: _claim(f, pointer, own), lambda: 0)

        f.repeat(_claim(f, pointer, own), lambda length: length > 0, stretch)
        _leave(f, job, context, seat.first, outcome[0] != Outcome.FINISHED)
    atomics.update("add", job.address_of("working"), -1)

    def wait(spins: Val) -> Int:
        with f.when(spins % 1024 == 1023):
            _heed_the_host(f, job)
        return team.pause(f, spins)

    with f.when(number == 0):
        f.repeat(0, lambda _: atomics.read(job.address_of("working")) != 0, wait)


def _leave(f: Function, job: Fields, context: Val, first: Val, has_failed: Val) -> None:
    """Adds a thread's figures to the job's. Its context ends, unless it has the lowest failure so far."""
    state = context.record(Context)
    f.repeat(0, lambda _: atomics.try_lock(job.address_of("lock")) == 0, lambda spins: team.pause(f, spins))
    job.peak += state.peak
    job.leaked += f.select(has_failed, 0, state.live + f.select(state.fault == Fault.RELEASED_TWICE, 1, 0))

    def keep() -> Val:
        other = job.failure
        job.failure = context
        atomics.write(job.address_of("failed_at"), first)
        return other

    spare = f.branch(has_failed & (first < job.failed_at), keep, lambda: context)
    atomics.unlock(job.address_of("lock"))
    with f.when(spare != 0):
        pool.destroy(f, spare)


@routine(PTR, PTR, I64, returns=I64)
def share(f: Function, context: Val, pointer: Val, threads: Val) -> Int:
    """Gives an `Ending`."""
    job, state = pointer.record(Job), context.record(Context)
    job.context, job.threads, job.failed_at, job.allowance = context, threads, NEVER, FOREVER
    job.working = job.is_stopped = job.failure = job.lock = job.peak = job.leaked = 0
    libc.memcpy(f, job.host, state.host, sizeof(Host))
    host = job.host.record(Host)
    host.poll, host.watch, host.overwriting = _poll.address(f), 0, 0
    host.python = f.select((host.python != 0) & (job.repeatable == 0), _put_off.address(f), f.constant(0, PTR))
    with f.when(state.limit < FOREVER):
        pool.evict(f, context, FOREVER)
        job.allowance = (state.limit - state.live - pool.records(f, context)) // threads
    team.share(f, context, _work.address(f), pointer, threads, threads * team.PARALLEL_CYCLES)
    state.peak = f.max(state.peak, state.live + job.peak)
    state.live += job.leaked
    with f.when(job.failure != 0, rare=True):
        with f.when((job.is_stopped == 0) & (job.repeatable == 0)):
            _take_the_error(f, context, job.failure.record(Context))
        pool.destroy(f, job.failure)
        f.leave_if(job.repeatable == 0, Ending.FAILED)
        job.next = job.failed_at
    f.leave_if(job.is_stopped != 0, Ending.FAILED)
    return f.select(job.next < job.end, Ending.UNFINISHED, Ending.FINISHED)


def _take_the_error(f: Function, context: Val, failed: Fields) -> None:
    state = context.record(Context)
    state.fault, state.site, state.send = failed.fault, failed.site, failed.send
    libc.memcpy(f, state.details, failed.details, DETAIL_WORDS * WORD)
    with f.when(failed.fault == Fault.HOST):
        f.call_address(state.host.record(Host).python, I64, context)
