"""A C library's runner: a pool, a state, and the outputs of its last call.

Those outputs stay in the pool, where the runner holds a reference to each. The next run gives them up as it starts, but
for those that it has as inputs. Every error but that of a wrong reply ends in `_failed`, which leaves nothing live.
"""

from __future__ import annotations

from collections.abc import Callable
from ctypes import sizeof

from pir.dialects.types import I32, I64
from pir.executor.abi import WORD, Context, Descriptor, Fault, Header, Host, Outcome, PortRow, Program, SendRow
from pir.executor.compile.cpu.hosts import c_errors, c_model, c_tensors, c_text
from pir.executor.compile.cpu.hosts.c_records import DLTensor, Model, Phase, Runner, State, Status, described, row_of
from pir.executor.compile.cpu.hosts.c_text import Part, say
from pir.executor.compile.cpu.llvm import atomics
from pir.executor.compile.cpu.llvm.code import PTR, Fields, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import routine
from pir.executor.compile.cpu.support import boundary, libc, pool


def _program(f: Function) -> Fields:
    return described(f).program.record(Program)


def _state_count(f: Function) -> Int:
    return _program(f).outputs - described(f).outputs


def _tensor_at(context: Val, number: Int) -> Fields:
    return boundary.descriptor_of(context, boundary.port_at(context, number)).record(Descriptor)


def _is_written(context: Val, number: Int) -> Int:
    return boundary.port_at(context, number).record(PortRow).place != 0


@routine(PTR, PTR, returns=I32)
def new(f: Function, model: Val, result: Val) -> Int:
    c_errors.refuse_if(f, result == 0, Status.INPUT_ERROR, "the place for the runner is null")
    result[0] = 0
    c_errors.refuse_if(f, model == 0, Status.INPUT_ERROR, "the model is null")
    settings, sizes = model.record(Model), described(f)
    no_memory = Status.MEMORY_ERROR, "out of memory: there is none left to make a runner"
    context = pool.create(f, settings.host)
    c_errors.refuse_if(f, context == 0, *no_memory)
    context.record(Context).limit, context.record(Context).threads = settings.limit, settings.threads

    blocks = sizeof(Runner) + _state_count(f) * sizeof(State)
    shapes = blocks + (sizes.inputs + f.max(_program(f).outputs, sizes.item_parts)) * WORD
    message = shapes + sizes.shape_words * WORD
    runner = pool.allocate(f, context, message + sizes.message_bytes)
    with f.when(runner == 0):
        pool.destroy(f, context)
    c_errors.refuse_if(f, runner == 0, *no_memory)
    libc.memset(f, runner, 0, blocks)
    fields = runner.record(Runner)
    fields.model, fields.context, fields.states = model, context, runner.at(sizeof(Runner), 1)
    fields.blocks, fields.shapes = runner.at(blocks, 1), runner.at(shapes, 1)
    c_text.start(f, fields.message, runner.at(message, 1), sizes.message_bytes)
    atomics.update("add", settings.address_of("references"), 1)
    result[0] = runner
    return Status.OK


def _free_state(f: Function, runner: Val, number: Int) -> None:
    allocation = row_of(runner.record(Runner).states, State, number).allocation
    with f.when(allocation != 0):
        pool.free(f, runner.record(Runner).context, allocation)


@routine(PTR)
def free(f: Function, runner: Val) -> None:
    f.leave_if(runner == 0)
    model, context = runner.record(Runner).model, runner.record(Runner).context
    f.loop(0, _state_count(f), lambda number: _free_state(f, runner, number))
    pool.free(f, context, runner)
    pool.destroy(f, context)
    c_model.close(f, model)


# The blocks that it holds


@routine(PTR, I64, I64)
def _hold(f: Function, runner: Val, first: Val, count: Val) -> None:
    """Takes over the references of ports that are leaving."""
    fields = runner.record(Runner)

    def hold(number: Val) -> None:
        with f.when(_is_written(fields.context, number) == 0):
            fields.blocks[fields.held] = _tensor_at(fields.context, number).header
            fields.held += 1

    f.loop(first, first + count, hold)


@routine(PTR, I64)
def _release_from(f: Function, runner: Val, first: Val) -> None:
    fields = runner.record(Runner)
    f.loop(first, fields.held, lambda index: pool.release(f, fields.context, fields.blocks.pointer(index)))
    fields.held = first


def _keep_those_with(f: Function, runner: Val, count: Int, address: Callable[[Val], Val]) -> None:
    """Releases each block in which none of `count` addresses lies. The others are then the ones that are lent."""
    fields = runner.record(Runner)

    def sort(index: Val, kept: Int) -> Int:
        block = fields.blocks.pointer(index)
        start = f.coerced(block.record(Header).data, I64)
        end = start + block.record(Header).size

        def is_elsewhere(number: Val) -> Int:
            place = f.coerced(address(number), I64)
            return (place < start) | (place >= end)

        first = f.repeat(0, lambda n: f.branch(n < count, lambda: is_elsewhere(n), lambda: False), lambda n: n + 1)
        fields.blocks[kept] = block
        with f.when(first == count):
            pool.release(f, fields.context, block)
        return kept + f.select(first == count, 0, 1)

    fields.held = fields.lent = f.loop(0, fields.held, sort, 0)


@routine(PTR)
def _drop_the_stream(f: Function, runner: Val) -> None:
    """Takes back every block but the runner's own, each of which has no other reference."""
    fields = runner.record(Runner)

    def set_own_counts(count: int) -> None:
        f.loop(0, fields.held, lambda index: setattr(fields.blocks.pointer(index).record(Header), "count", count))

    def take_back(block: Val) -> None:
        with f.when(block.record(Header).count > 0):
            block.record(Header).count = 0
            pool.give(f, fields.context, block)

    set_own_counts(0)
    pool.each_block(f, fields.context, take_back)
    set_own_counts(1)
    fields.context.record(Context).scratch = 0


@routine(PTR)
def release(f: Function, runner: Val) -> None:
    f.leave_if(runner == 0)
    fields = runner.record(Runner)
    pool.reclaim(f, fields.context)
    fields.phase, fields.held, fields.lent = Phase.IDLE, 0, 0


# Calls


def _failed(f: Function, runner: Val, status: Int) -> None:
    release(f, runner)
    f.leave(status)


def _refuse_if(f: Function, runner: Val, condition: Int, *parts: Part) -> None:
    with f.when(condition, rare=True):
        say(f, runner.record(Runner).message, *parts)
        _failed(f, runner, Status.INPUT_ERROR)


def _enter(f: Function, runner: Val) -> Fields:
    c_errors.refuse_if(f, runner == 0, Status.INPUT_ERROR, "the runner is null")
    c_text.cut(f, runner.record(Runner).message, 0)
    return runner.record(Runner)


def _check_count(f: Function, runner: Val, what: str, tensors: Val, count: Val, wanted: Val) -> None:
    _refuse_if(f, runner, count != wanted, f"the count of {what} is ", count, ", but the program has ", wanted)
    _refuse_if(f, runner, (tensors == 0) & (wanted != 0), f"the pointer to the {what} is null")


@routine(PTR, PTR, I64, returns=I64)
def _begin(f: Function, runner: Val, inputs: Val, count: Val) -> Int:
    fields = runner.record(Runner)
    run = fields.context.record(Context)
    atomics.write(run.address_of("is_cancelled"), 0)
    _check_count(f, runner, "inputs", inputs, count, described(f).inputs)
    with f.when(fields.phase == Phase.STREAMING):
        _drop_the_stream(f, runner)
    fields.phase = Phase.IDLE
    _keep_those_with(f, runner, count, lambda number: c_tensors.first_element(row_of(inputs, DLTensor, number)))
    status = c_tensors.admit_all(f, runner, inputs)
    with f.when(status != Status.OK, rare=True):
        _failed(f, runner, status)
    run.time_left = fields.model.record(Model).nanoseconds
    return Status.OK


@routine(PTR, returns=I64)
def _proceed(f: Function, runner: Val) -> Int:
    """Gives `OK` at an item, `DONE` at the end, or an error."""
    fields = runner.record(Runner)
    context, first, count = fields.context, _program(f).inputs, _program(f).outputs
    outcome = boundary.proceed(f, context)
    with f.when(outcome == Outcome.FAILED, rare=True):
        _failed(f, runner, c_errors.explain(f, runner))
    f.leave_if(outcome == Outcome.PAUSED, Status.OK)

    # An earlier output lasts on only if it was written in place, and so is an output again.
    written = f.select(_program(f).writes_in_place != 0, count, 0)
    _keep_those_with(f, runner, written, lambda number: _tensor_at(context, first + number).data)
    _hold(f, runner, first, count)
    with f.when(fields.model.record(Model).checks_leaks != 0):
        own = f.loop(0, fields.held, lambda index, total: total + fields.blocks.pointer(index).record(Header).size, 0)
        with f.when(context.record(Context).live != own, rare=True):
            _release_from(f, runner, 0)
            context.record(Context).fault, context.record(Context).site = Fault.LEAK, 0
            _failed(f, runner, c_errors.explain(f, runner))
    _commit(f, runner)
    return Status.DONE


def _commit(f: Function, runner: Val) -> None:
    """The last blocks that are held leave the pool, as the new state. Nothing here can fail."""
    fields = runner.record(Runner)
    fields.held = first = fields.held - _state_count(f)

    def assign(number: Int) -> None:
        state, block = row_of(fields.states, State, number), fields.blocks.pointer(first + number)
        _free_state(f, runner, number)
        state.data = _tensor_at(fields.context, _program(f).inputs + described(f).outputs + number).data
        state.allocation = pool.detach(f, fields.context, block)

    f.loop(0, _state_count(f), assign)


@routine(PTR, PTR, I64, PTR, I64, returns=I32)
def run(f: Function, runner: Val, inputs: Val, input_count: Val, outputs: Val, output_count: Val) -> Int:
    _enter(f, runner)
    _refuse_if(f, runner, described(f).streams != 0, "this program sends items as it runs: start it as a stream")
    _check_count(f, runner, "outputs", outputs, output_count, described(f).outputs)
    status = _begin(f, runner, inputs, input_count)
    f.leave_if(status != Status.OK, status, rare=True)
    status = _proceed(f, runner)
    f.leave_if(status != Status.DONE, status, rare=True)
    c_tensors.show(f, runner, _program(f).inputs, output_count, outputs)
    return Status.OK


@routine(PTR, PTR, I64, returns=I32)
def start(f: Function, runner: Val, inputs: Val, count: Val) -> Int:
    fields = _enter(f, runner)
    _refuse_if(f, runner, described(f).streams == 0, "this program sends no items: a run gives its outputs")
    status = _begin(f, runner, inputs, count)
    with f.when(status == Status.OK):
        fields.phase = Phase.STREAMING
    return status


@routine(PTR, PTR, I64, returns=I32)
def next_(f: Function, runner: Val, item: Val, count: Val) -> Int:
    return send(f, runner, 0, 0, item, count)


def _take_reply(f: Function, runner: Val, reply: Val, count: Val) -> None:
    """One that does not fit leaves the stream as it is. An item that takes no reply ignores it."""
    fields = runner.record(Runner)
    with f.when(fields.context.record(Context).pause == 0, rare=True):
        say(f, fields.message, "a stream that has just started takes no reply: ask for its first item")
        f.leave(Status.INPUT_ERROR)
    with f.when(boundary.send_of(fields.context).record(SendRow).reply_ports != 0):
        status = c_tensors.check_reply(f, runner, reply, count)
        f.leave_if(status != Status.OK, status, rare=True)
        status = c_tensors.admit_reply(f, runner, reply)
        with f.when(status != Status.OK, rare=True):
            _failed(f, runner, status)


@routine(PTR, PTR, I64, PTR, I64, returns=I32)
def send(f: Function, runner: Val, reply: Val, reply_count: Val, item: Val, count: Val) -> Int:
    fields = _enter(f, runner)
    context = fields.context
    _refuse_if(f, runner, fields.phase == Phase.IDLE, "no stream has been started, or it has been dropped")
    _check_count(f, runner, "tensors in an item", item, count, described(f).item_parts)
    f.leave_if(fields.phase == Phase.ENDED, Status.DONE)
    with f.when(atomics.read(context.record(Context).address_of("is_cancelled")) != 0, rare=True):
        context.record(Context).fault = Fault.CANCELLED
        _failed(f, runner, c_errors.explain(f, runner))
    with f.when(reply_count != 0):  # first, since it may lie in the last item
        _take_reply(f, runner, reply, reply_count)
    _release_from(f, runner, fields.lent)
    status = _proceed(f, runner)
    with f.when(status == Status.DONE, rare=True):
        fields.phase = Phase.ENDED
    f.leave_if(status != Status.OK, status, rare=True)
    first, parts = boundary.leaving_ports(f, context, f.constant(Outcome.PAUSED))
    _hold(f, runner, first, parts)
    c_tensors.show(f, runner, first, parts, item)
    c_tensors.clear(f, item, parts, count)
    return Status.OK


@routine(PTR, returns=I32)
def item_kind(f: Function, runner: Val) -> Int:
    f.leave_if(runner == 0, -1)
    state = runner.record(Runner).context.record(Context)
    return f.select((runner.record(Runner).phase == Phase.STREAMING) & (state.pause != 0), state.send, -1)


@routine(PTR, PTR, I64, returns=I32)
def results(f: Function, runner: Val, outputs: Val, count: Val) -> Int:
    fields = _enter(f, runner)
    _refuse_if(f, runner, fields.phase != Phase.ENDED, "there are results only after a stream has come to its end")
    _check_count(f, runner, "outputs", outputs, count, described(f).outputs)
    c_tensors.show(f, runner, _program(f).inputs, count, outputs)
    return Status.OK


@routine(PTR)
def cancel(f: Function, runner: Val) -> None:
    with f.when(runner != 0):
        atomics.write(runner.record(Runner).context.record(Context).address_of("is_cancelled"), 1)


# Memory


@routine(PTR, PTR, PTR)
def memory(f: Function, runner: Val, live: Val, peak: Val) -> None:
    for name, place in (("live", live), ("peak", peak)):
        with f.when(place != 0):
            place[0] = 0
            with f.when(runner != 0):
                place[0] = getattr(runner.record(Runner).context.record(Context), name)


@routine(PTR, returns=I64)
def reserved(f: Function, runner: Val) -> Int:
    f.leave_if(runner == 0, 0)
    context = runner.record(Runner).context
    return context.record(Context).reserved + pool.records(f, context)


@routine(PTR, returns=I64)
def shrink(f: Function, runner: Val) -> Int:
    f.leave_if(runner == 0, 0)
    context = runner.record(Runner).context
    freed, trim = pool.shrink(f, context), context.record(Context).host.record(Host).trim
    with f.when(trim != 0):
        f.call_address(trim, I32, 0)
    return freed
