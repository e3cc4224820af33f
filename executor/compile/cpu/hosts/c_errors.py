"""The messages of a C library. Where Python has the same error, they have its words."""

from __future__ import annotations

from ctypes import Structure, c_int64, sizeof

from pir.dialects.types import I64
from pir.executor.abi import Context, Descriptor, Fault, Header, PortRow
from pir.executor.compile.cpu.hosts import c_system, c_text
from pir.executor.compile.cpu.hosts.c_records import (
    Failure,
    Model,
    Runner,
    SiteRow,
    Status,
    TensorRow,
    Text,
    described,
    described_row,
    found_at,
    row_of,
)
from pir.executor.compile.cpu.hosts.c_text import Part, say, size
from pir.executor.compile.cpu.llvm import atomics
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import routine
from pir.executor.compile.cpu.support import boundary, libc, pool

LISTED = 8
"""How many values a message names."""
FAILURES = 64
"""So many threads' messages are kept. Storage for each thread would need the system's loader, or outlive the library."""


class _Failures(Structure):
    _fields_ = [("claimed", c_int64), ("rows", Failure * FAILURES)]


class _Group(Structure):
    """The live blocks of one value."""

    _fields_ = [("nbytes", c_int64), ("count", c_int64), ("text", c_int64)]


# Calls that have no runner


def _failures(f: Function) -> Val:
    return f.variable("pir_c_failures", sizeof(_Failures))


@routine(returns=PTR)
def last_failure(f: Function) -> Int:
    """The `Text` of this thread; or null, if it has none."""
    rows, thread = _failures(f).record(_Failures).rows, c_system.this_thread(f)

    def look(number: Int) -> None:
        row = row_of(rows, Failure, number)
        f.leave_if(atomics.read(row.address_of("thread")) == thread, row.text)

    f.loop(0, FAILURES, look)
    return 0


@routine(returns=PTR)
def new_failure(f: Function) -> Val:
    """The same, emptied, and never null."""
    with f.when((text := last_failure(f)) != 0):
        c_text.cut(f, text, 0)
        f.leave(text)
    failures = _failures(f).record(_Failures)
    row = row_of(failures.rows, Failure, atomics.update("add", failures.address_of("claimed"), 1) % FAILURES)
    atomics.write(row.address_of("thread"), c_system.this_thread(f))
    return c_text.start(f, row.text, row.room, Failure.room.size)


def refuse_if(f: Function, condition: Int, status: Status, *parts: Part) -> None:
    with f.when(condition, rare=True):
        say(f, new_failure(f), *parts)
        f.leave(status)


@routine(PTR, returns=PTR)
def message(f: Function, runner: Val) -> Val:
    with f.when(runner != 0):
        f.leave(runner.record(Runner).message.record(Text).data)
    text = last_failure(f)
    f.leave_if(text == 0, f.string(""))
    return text.record(Text).data


# Runs


@routine(PTR, returns=I64)
def explain(f: Function, runner: Val) -> Int:
    """Writes why the context has failed, and gives the `Status`."""
    text, number = runner.record(Runner).message, runner.record(Runner).context.record(Context).site
    site = described_row(f, "sites", SiteRow, number)
    say(f, text, c_text.filled(found_at(f, site.before)))
    status = _cause(f, runner)
    say(f, text, c_text.filled(found_at(f, site.after)))
    return status


@routine(PTR, returns=I64)
def _cause(f: Function, runner: Val) -> Int:
    fields = runner.record(Runner)
    text, context = fields.message, fields.context
    run = context.record(Context)
    fault, details = run.fault, run.details

    def case(which: Fault, status: Status, *parts: Part) -> None:
        with f.when(fault == which):
            say(f, text, *parts)
            f.leave(status)

    with f.when((fault == Fault.LIMIT) | (fault == Fault.NO_MEMORY)):
        say(f, text, "out of memory: ", size(details[0]), " more, with ", size(details[1]), " live, is past ")
        with f.when(fault == Fault.LIMIT):
            say(f, text, "the memory limit of ", size(run.limit))
        with f.when(fault == Fault.NO_MEMORY):
            say(f, text, "what the system can give")
        with f.when(run.live != 0):
            say(f, text, ". The largest live values:")
            _list_live_values(f, text, context)
        f.leave(Status.MEMORY_ERROR)
    with f.when(fault == Fault.LEAK):
        say(f, text, "leak: ", size(run.live), " outlived the run:")
        _list_live_values(f, text, context)
        f.leave(Status.LEAK_ERROR)
    with f.when(fault == Fault.SIZE):
        port = boundary.port_at(context, details[0])
        sizes = boundary.descriptor_of(context, port).record(Descriptor).sizes
        say(f, text, "input ", found_at(f, described_row(f, "tensors", TensorRow, details[0]).name))
        say(f, text, " is written in place, but its new value has another shape, ")
        say(f, text, c_text.shape(port.record(PortRow).rank, sizes))
        f.leave(Status.INPUT_ERROR)
    allowed = c_text.seconds(fields.model.record(Model).nanoseconds)
    case(Fault.TIMEOUT, Status.TIMEOUT_ERROR, "the run timed out: it was stopped after ", allowed, " seconds")
    case(Fault.CANCELLED, Status.CANCELLED, "the run was cancelled")
    needed, found = size(details[0] + details[1]), size(details[0])
    case(Fault.STACK, Status.RUN_ERROR, "this code needs ", needed, " of stack, but the thread has ", found)
    case(Fault.RELEASED_TWICE, Status.RUN_ERROR, "a buffer was released twice, which is a fault in pir")
    site = described_row(f, "sites", SiteRow, run.site)
    say(f, text, c_text.filled(found_at(f, site.template), details))
    return site.status


@routine(PTR, PTR)
def _list_live_values(f: Function, text: Val, context: Val) -> None:
    """As `list_buffers`. With no memory to spare, it walks the blocks once for each value."""
    groups, following = f.alloca((LISTED + 1) * sizeof(_Group)), f.alloca(sizeof(c_int64))
    libc.memset(f, groups, 0, (LISTED + 1) * sizeof(_Group))
    newest, nothing = row_of(groups, _Group, LISTED), 1 << 62

    def gather(origin: Int, total: Int) -> tuple[Int, Int]:
        newest.nbytes = newest.count = 0
        newest.text, following[0] = found_at(f, described(f).origins)[origin], nothing

        def visit(block: Val) -> None:
            header = block.record(Header)
            with f.when((header.count > 0) & (header.origin == origin)):
                newest.nbytes += header.size
                newest.count += 1
            with f.when((header.count > 0) & (header.origin > origin)):
                following[0] = f.min(following[0], header.origin)

        pool.each_block(f, context, visit)
        is_live = newest.count > 0
        with f.when(is_live):
            f.loop(0, LISTED, lambda place: _put_larger_first(f, groups.at(place * sizeof(_Group), 1), last))
        return following[0], total + f.select(is_live, 1, 0)

    def show(place: Int) -> None:
        group = row_of(groups, _Group, place)
        say(f, text, "\n  ", c_text.filled(found_at(f, group.text)), ": ", size(group.nbytes))
        with f.when(group.nbytes >= 1024):
            say(f, text, " (", group.nbytes, " bytes)")
        with f.when(group.count > 1):
            say(f, text, " in ", group.count, " buffers")

    last = groups.at(LISTED * sizeof(_Group), 1)
    first: tuple[Int, Int] = 0, 0
    _, total = f.repeat(first, lambda state: state[0] != nothing, lambda state: gather(*state))
    f.loop(0, f.min(total, LISTED), show)
    with f.when(total > LISTED):
        say(f, text, "\n  and ", total - LISTED, " more")


@routine(PTR, PTR)
def _put_larger_first(f: Function, first: Val, second: Val) -> None:
    a, b = first.record(_Group), second.record(_Group)
    by_text = c_text.strcmp(f, found_at(f, b.text), found_at(f, a.text))
    order = f.select(
        a.nbytes != b.nbytes, b.nbytes - a.nbytes, f.select(a.count != b.count, b.count - a.count, by_text)
    )
    with f.when(order > 0):
        a.nbytes, a.count, a.text, b.nbytes, b.count, b.text = b.nbytes, b.count, b.text, a.nbytes, a.count, a.text
