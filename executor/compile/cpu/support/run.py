"""Starting a run, calling its code, and stopping it: at its time limit, when it is cancelled, or when the host says so."""

from __future__ import annotations

from pir.dialects.types import I64
from pir.executor.abi import FOREVER, WORD, Context, Fault, Header, Host, Outcome, Program
from pir.executor.compile.cpu.llvm import atomics
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import routine
from pir.executor.compile.cpu.support import pool, system

FULL_TANK = 200_000
"""Native code looks at the clock after about this many cycles. The estimate can be 100 times too low for slow elements."""
POLL_NANOSECONDS = 10_000_000
"""After this long it lets the host look for Ctrl-C."""
SMALL_FRAME = 4 << 10
"""A function may take this much of the stack unasked."""
SPARE_STACK = 32 << 10
"""A larger one must leave this much, for the kernels under it and for the host's functions."""
LARGE_STACK = 1 << 20
"""The bounds of such a stack are remembered, since asking for those of a process's first thread is slow."""
HOST_STACK = 256 << 10
"""Calls that nest leave an eighth of the stack to the host, up to this much more."""
CALL_STACK = 256 << 20
"""They take no more than this, even of a stack that has no limit."""


@routine(PTR, PTR, returns=I64)
def begin(f: Function, context: Val, program: Val) -> Int:
    """Makes the context ready for a run of `program`, which may be null, with no time limit. Gives 0 on failure."""
    run = context.record(Context)
    run.highest, run.peak = f.max(run.highest, run.peak), run.live
    run.program, run.fuel, run.time_left = program, FULL_TANK, FOREVER
    run.step = run.pause = run.is_closing = run.is_answered = run.fault = run.site = 0
    run.borrowed.record(Header).count = FOREVER
    f.leave_if(program == 0, 1)
    words = program.record(Program).frame_words
    with f.when(words > run.frame_words, rare=True):
        frame = pool.allocate(f, context, words * WORD)
        with f.when(frame == 0):
            pool.fail(f, context, Fault.NO_MEMORY, words * WORD, run.live)
        old = run.frame
        run.frame, run.frame_words = frame, words
        with f.when(old != 0):
            pool.free(f, context, old)
    return 1


@routine(PTR, PTR, returns=I64)
def call(f: Function, context: Val, function: Val) -> Int:
    """Calls a function of the program, or lets one go on that has paused. Gives the `Outcome`."""
    run, here = context.record(Context), f.stack_pointer()
    is_timed = run.time_left != FOREVER
    run.deadline = f.branch(is_timed, lambda: system.clock(f) + run.time_left, lambda: FOREVER)

    def attempt(floor: Int) -> Val:
        run.stack_floor = floor
        return f.call_address(function, I64, context, run.program.record(Program).literals, run.frame)

    def with_the_whole_stack() -> Val:
        run.fault = Fault.CHECK
        return attempt(_stack_floor(f, context, here))

    first = attempt(here - SMALL_FRAME)
    lacks_stack = (first == Outcome.FAILED) & (run.fault == Fault.STACK)
    outcome = f.branch(lacks_stack, with_the_whole_stack, lambda: first)
    with f.when(is_timed):
        run.time_left = f.max(run.deadline - system.clock(f), 0)
    return f.select(run.fault == Fault.RELEASED_TWICE, Outcome.FAILED, outcome)


def refuse_small_stack(f: Function, context: Val) -> None:
    """The first code of a program's function: its frame is set aside by now, but not yet touched."""
    system.allow_any_frame(f)
    run = context.record(Context)
    lacking = f.coerced(run.stack_floor, I64) - f.stack_pointer()
    with f.when(lacking > 0, rare=True):
        run.fault, run.details[1] = Fault.STACK, lacking
        f.leave(Outcome.FAILED)


def make_room_for_calls(f: Function, context: Val) -> None:
    """Comes before a call of a program's function, which cannot be tried again. An odd floor is one that is final."""
    with f.when(f.coerced(context.record(Context).stack_floor, I64).masked(1) == 0, rare=True):
        lower_floor(f, context)


@routine(PTR)
def lower_floor(f: Function, context: Val) -> None:
    run, here = context.record(Context), f.stack_pointer()
    known = _stack_floor(f, context, here)
    floor = f.select(known == 0, here - SPARE_STACK, known + f.min((here - known) // 8, HOST_STACK))
    run.stack_floor = f.min(f.max(floor, here - CALL_STACK), here - SMALL_FRAME) | 1


@routine(PTR, I64, returns=I64)
def _stack_floor(f: Function, context: Val, here: Val) -> Int:
    """0 on a stack that the system does not know, as a coroutine's may be."""
    run = context.record(Context)

    def bounds() -> tuple[Val, Val]:
        return f.coerced(run.stack_low, I64), f.coerced(run.stack_high, I64)

    low, high = bounds()
    with f.when((here < low) | (here > high) | (high - low < LARGE_STACK)):
        system.stack_bounds(f, run.address_of("stack_low"), run.address_of("stack_high"))
    low, high = bounds()
    run.details[0] = high - low
    return f.select((low <= here) & (here <= high), low + SPARE_STACK, 0)


@routine(PTR, returns=I64)
def refuel(f: Function, context: Val) -> Int:
    """Gives 0 if the run is to stop."""
    run = context.record(Context)
    run.fuel, now = FULL_TANK, system.clock(f)
    with f.when(atomics.read(run.address_of("is_cancelled")) != 0):
        pool.fail(f, context, Fault.CANCELLED)
    with f.when(now > run.deadline):
        pool.fail(f, context, Fault.TIMEOUT)
    ask = run.host.record(Host).poll
    with f.when((ask != 0) & (now - run.polled_at >= POLL_NANOSECONDS)):
        run.polled_at = now
        with f.when(f.call_address(ask, I64, context) == 0):
            pool.fail(f, context, Fault.HOST)
    return 1


@routine(PTR, I64, returns=I64)
def poll(f: Function, context: Val, cycles: Val) -> Int:
    """Spends `cycles`, and gives 0 if the run is to stop."""
    run = context.record(Context)
    run.fuel = fuel = run.fuel - cycles
    return f.branch(fuel < 0, lambda: refuel(f, context), lambda: 1)


@routine(PTR, I64, returns=I64)
def overwriting(f: Function, context: Val, send: Val) -> Int:
    """Lets the host keep the elements of a weight that are about to be written. Gives 0 if the run is to stop."""
    run = context.record(Context)
    run.send = send
    with f.when(f.call_address(run.host.record(Host).overwriting, I64, context) == 0):
        pool.fail(f, context, Fault.HOST)
    return 1
