"""Where DLPack's tensors enter a C library, and where they leave it."""

from __future__ import annotations

import functools
from ctypes import sizeof

from pir.dialects.types import I64
from pir.executor.abi import WORD, Context, Descriptor, Fault, PortRow, Program, SendRow
from pir.executor.compile.cpu.hosts import c_errors, c_text
from pir.executor.compile.cpu.hosts.c_records import (
    DL_CPU,
    DLTensor,
    Model,
    Runner,
    SiteRow,
    State,
    Status,
    TensorRow,
    WeightRow,
    described,
    described_row,
    found_at,
    row_of,
)
from pir.executor.compile.cpu.hosts.c_text import Part, say
from pir.executor.compile.cpu.llvm.code import PTR, Fields, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import routine
from pir.executor.compile.cpu.support import boundary, libc


def first_element(tensor: Fields) -> Val:
    return tensor.data.at(tensor.byte_offset, 1)


def _refuse_if(f: Function, runner: Val, what: Part, row: Fields, condition: Int, *parts: Part) -> None:
    with f.when(condition, rare=True):
        say(f, runner.record(Runner).message, what, found_at(f, row.name), *parts)
        f.leave(Status.INPUT_ERROR)


@routine(PTR, PTR, I64, PTR, returns=I64)
def _check(f: Function, runner: Val, given: Val, number: Val, what: Val) -> Int:
    """Whether a tensor can enter the port `number`, but for its sizes. Gives the `Status`, and changes nothing."""
    tensor, row = given.record(DLTensor), described_row(f, "tensors", TensorRow, number)
    port = boundary.port_at(runner.record(Runner).context, number).record(PortRow)
    rank, bits, refuse_if = tensor.ndim, port.itemsize * 8, functools.partial(_refuse_if, f, runner, what, row)
    refuse_if(tensor.device_type != DL_CPU, " has the device type ", tensor.device_type, ", but must have kDLCPU")
    refuse_if(tensor.lanes != 1, " has ", tensor.lanes, " lanes, but must have 1")
    found, wanted = c_text.dtype(tensor.code, tensor.bits), c_text.dtype(row.code, bits)
    refuse_if(
        (tensor.code != row.code) | (tensor.bits != bits), " has dtype ", found, ", but the program takes ", wanted
    )
    takes = ", but the program takes ", found_at(f, row.takes)
    refuse_if((rank < 0) | (rank > boundary.MOST_RANK), " has ", rank, " dimensions", *takes)
    refuse_if((rank > 0) & (tensor.shape == 0), " has a null shape")
    least = f.loop(0, rank, lambda axis, least: f.min(least, tensor.shape[axis]), 1)
    refuse_if((tensor.data == 0) & (least > 0), " has elements, but its data is null")
    refuse_if((rank != port.rank) | (least < 0), " has shape ", c_text.shape(rank, tensor.shape), *takes)
    return Status.OK


def _admit(f: Function, context: Val, number: Int, tensor: Fields, copies: bool) -> Val:
    itemsize = boundary.port_at(context, number).record(PortRow).itemsize
    layout = tensor.ndim, tensor.shape, tensor.strides, itemsize
    return boundary.admit(f, context, number, first_element(tensor), *layout, int(copies))


@routine(PTR, PTR, I64, returns=I64)
def _admit_input(f: Function, runner: Val, inputs: Val, number: Val) -> Int:
    """Gives the `Status`."""
    text, context = runner.record(Runner).message, runner.record(Runner).context
    tensor, row = row_of(inputs, DLTensor, number), described_row(f, "tensors", TensorRow, number)
    status = _check(f, runner, inputs.at(number * sizeof(DLTensor), 1), number, f.string("input "))
    f.leave_if(status != Status.OK, status, rare=True)
    f.leave_if(_admit(f, context, number, tensor, copies=False) != 0, Status.OK)
    run = context.record(Context)
    with f.when(run.fault == Fault.SIZE):
        clash = found_at(f, row.clashes)[run.details[1]]
        with f.when(clash != 0):
            say(f, text, c_text.filled(found_at(f, clash), run.details.at(2)))
            f.leave(Status.INPUT_ERROR)
    shapes = c_text.shape(tensor.ndim, tensor.shape), ", but the program takes ", found_at(f, row.takes)
    _refuse_if(f, runner, "input ", row, run.fault == Fault.SIZE, " has shape ", *shapes)
    return c_errors.explain(f, runner)


@routine(PTR, PTR, I64, returns=I64)
def check_reply(f: Function, runner: Val, reply: Val, count: Val) -> Int:
    """For a stream that waits for one. Gives the `Status`, and changes nothing."""
    text, send = runner.record(Runner).message, boundary.send_of(runner.record(Runner).context).record(SendRow)
    site = described_row(f, "sites", SiteRow, send.site)

    def refuse() -> None:
        say(f, text, c_text.filled(found_at(f, site.after)))
        f.leave(Status.INPUT_ERROR)

    def check(index: Val) -> None:
        number, tensor = send.first_port + send.ports + index, reply.at(index * sizeof(DLTensor), 1)
        with f.when(_check(f, runner, tensor, number, f.string("the sent ")) != Status.OK, rare=True):
            refuse()

    say(f, text, c_text.filled(found_at(f, site.before)))
    with f.when(count != send.reply_ports, rare=True):
        say(f, text, "the count of tensors in the reply is ", count, ", but this item takes ", send.reply_ports)
        refuse()
    with f.when(reply == 0, rare=True):
        say(f, text, "the pointer to the reply is null")
        refuse()
    f.loop(0, count, check)
    c_text.cut(f, text, 0)
    return Status.OK


@routine(PTR, PTR, returns=I64)
def admit_reply(f: Function, runner: Val, reply: Val) -> Int:
    """Leaves copies of a checked reply for the code that has paused. Gives the `Status`."""
    context = runner.record(Runner).context
    send = boundary.send_of(context).record(SendRow)

    def admit(index: Val) -> None:
        number, tensor = send.first_port + send.ports + index, row_of(reply, DLTensor, index)
        with f.when(_admit(f, context, number, tensor, copies=True) == 0, rare=True):
            context.record(Context).site = send.site
            f.leave(c_errors.explain(f, runner))

    f.loop(0, send.reply_ports, admit)
    context.record(Context).is_answered = 1
    return Status.OK


@routine(PTR, PTR, returns=I64)
def admit_all(f: Function, runner: Val, inputs: Val) -> Int:
    """Starts a run on the caller's inputs, and on the weights that may change. Gives the `Status`."""
    fields = runner.record(Runner)
    context, model, given = fields.context, fields.model.record(Model), described(f).inputs

    def admit_input(number: Val) -> None:
        status = _admit_input(f, runner, inputs, number)
        f.leave_if(status != Status.OK, status, rare=True)

    def admit_weight(number: Val) -> None:
        row, first_value = described_row(f, "changing", WeightRow, number - given), model.weights
        assigned = f.branch(row.state >= 0, lambda: row_of(fields.states, State, row.state).data, lambda: null)
        data = f.select(assigned != 0, assigned, first_value.at(row.start, 1))
        rank = boundary.port_at(context, number).record(PortRow).rank
        with f.when(boundary.admit(f, context, number, data, rank, found_at(f, row.sizes), 0, 1, 0) == 0, rare=True):
            f.leave(c_errors.explain(f, runner))

    null = f.constant(0, PTR)
    with f.when(boundary.start(f, context, model.program) == 0, rare=True):
        f.leave(c_errors.explain(f, runner))
    f.loop(0, given, admit_input)
    f.loop(given, model.program.record(Program).inputs, admit_weight)
    boundary.lend(f, context)
    return Status.OK


@routine(PTR, I64, I64, PTR)
def show(f: Function, runner: Val, first: Val, count: Val, tensors: Val) -> None:
    """Describes ports to the caller."""
    context = runner.record(Runner).context

    def show_one(index: Val) -> None:
        port, row = boundary.port_at(context, first + index), described_row(f, "tensors", TensorRow, first + index)
        rank, itemsize = port.record(PortRow).rank, port.record(PortRow).itemsize
        source, shape = (
            boundary.descriptor_of(context, port).record(Descriptor),
            runner.record(Runner).shapes.at(row.shape),
        )
        libc.memcpy(f, shape, source.sizes, rank * WORD)

        def set_stride(done: Val, dense: Int) -> Int:
            axis = rank - 1 - done  # an axis of one element may have had any stride
            shape[rank + axis] = f.select(is_written, source.sizes[rank + axis] // itemsize, dense)
            return dense * shape[axis]

        is_written = port.record(PortRow).place != 0
        f.loop(0, rank, set_stride, 1)
        tensor = row_of(tensors, DLTensor, index)
        tensor.data, tensor.byte_offset, tensor.device_type, tensor.device_id = source.data, 0, DL_CPU, 0
        tensor.code, tensor.bits, tensor.lanes = row.code, itemsize * 8, 1
        tensor.ndim, tensor.shape, tensor.strides = rank, shape, shape.at(rank)

    f.loop(0, count, show_one)


def clear(f: Function, tensors: Val, first: Int, end: Int) -> None:
    with f.when(first < end):
        libc.memset(f, tensors.at(first * sizeof(DLTensor), 1), 0, (end - first) * sizeof(DLTensor))
