"""Python as a host: the only generated code that knows its objects, and NumPy's.

A routine that takes `(self, arguments, count)` becomes a built-in function. `self` is the address of a `Binding`, as an
integer, and the first argument is a pool. One that gives null has raised an exception, and has taken all blocks back.
"""

from __future__ import annotations

from ctypes import sizeof

from pir.base.ownership import MANY_OUTPUTS, SMALL_OUTPUT
from pir.dialects.types import F64, I32, I64
from pir.executor.abi import WORD, Context, Descriptor, Fault, Header, Outcome, PortRow, Program
from pir.executor.compile.cpu.hosts import cpython
from pir.executor.compile.cpu.llvm.code import PTR, Fields, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import routine
from pir.executor.compile.cpu.support import boundary, libc, pool, run
from pir.executor.runtime.cpu.python_records import (
    ROW_MAJOR_AND_ALIGNED,
    WRITABLE,
    Binding,
    Caller,
    Event,
    Form,
    Known,
    NumPyArray,
    PortTypes,
    PyObject,
)

FITS, MISFITS, RAISED = range(3)
"""What `admit_all` gives."""


def known(f: Function) -> Fields:
    return f.variable("pir_python_known", sizeof(Known)).record(Known)


@routine(returns=PTR)
def objects(f: Function) -> Val:
    """The `Known`, for Python to fill in."""
    return f.variable("pir_python_known", sizeof(Known))


def retained(f: Function, x: Val) -> Val:
    cpython.retain(f, x)
    return x


def called(f: Function, function: Val, *arguments: Val) -> Val:
    """The result of a Python call; null if it raised."""
    vector = f.alloca(WORD * max(1, len(arguments)))
    for index, x in enumerate(arguments):
        vector[index] = x
    return cpython.call(f, function, vector, len(arguments), 0)


@routine(PTR, returns=PTR)
def context_of(f: Function, python_pool: Val) -> Val:
    number = cpython.attribute(f, python_pool, known(f).address)
    address = cpython.to_address(f, number)
    cpython.release(f, number)
    return address


# Calling back


@routine(PTR, PTR, I64, returns=I64)
def _tell(f: Function, binding: Val, python_pool: Val, event: Val) -> Int:
    """Gives 0 if the callback raised."""
    number = cpython.from_integer(f, event)
    reply = called(f, binding.record(Binding).callback, python_pool, number)
    cpython.release(f, number)
    cpython.release(f, reply)
    return reply != 0


def _tell_during_a_call(f: Function, context: Val, event: Event) -> Int:
    """An exception stays pending, and is raised when the call returns."""
    caller = context.record(Context).user.record(Caller)
    cpython.take_the_gil(f, caller.thread_state)
    goes_on = _tell(f, caller.binding, caller.pool, event)
    caller.thread_state = cpython.release_the_gil(f)
    return goes_on


@routine(PTR, returns=I64)
def poll(f: Function, context: Val) -> Int:
    return _tell_during_a_call(f, context, Event.POLL)


@routine(PTR, returns=I64)
def call(f: Function, context: Val) -> Int:
    return _tell_during_a_call(f, context, Event.CALL)


@routine(PTR, returns=I64)
def overwriting(f: Function, context: Val) -> Int:
    return _tell_during_a_call(f, context, Event.OVERWRITING)


@routine(PTR, PTR, PTR, returns=PTR)
def _raise(f: Function, binding: Val, python_pool: Val, context: Val) -> Int:
    """Gives null. The error is made first, since it may name the blocks that are live."""
    with f.when(context.record(Context).fault != Fault.HOST):
        _tell(f, binding, python_pool, Event.FAILED)
    pool.reclaim(f, context)
    return 0


@routine(PTR, PTR, PTR, PTR, returns=I64)
def _without_the_gil(f: Function, binding: Val, python_pool: Val, context: Val, function: Val) -> Int:
    """Calls a function of the program, or with null `proceed`. Gives the `Outcome`."""
    state = context.record(Context)
    state.user = pointer = f.alloca(sizeof(Caller))
    state.threads, caller = binding.record(Binding).threads, pointer.record(Caller)
    caller.binding, caller.pool, caller.thread_state = binding, python_pool, cpython.release_the_gil(f)
    outcome = f.branch(function == 0, lambda: boundary.proceed(f, context), lambda: run.call(f, context, function))
    cpython.take_the_gil(f, caller.thread_state)
    return outcome


# Inputs


@routine(PTR, PTR, I64, PTR, returns=I64)
def _admit(f: Function, binding: Val, context: Val, number: Val, x: Val) -> Int:
    """Gives 0 for anything but an array or a number of the port's very dtype, and else what `boundary.admit` does."""
    types = binding.record(Binding).types.at(number * sizeof(PortTypes), 1).record(PortTypes)
    kind, is_written = x.record(PyObject).type, boundary.port_at(context, number).record(PortRow).place != 0
    with f.when(kind == known(f).ndarray):
        array = x.record(NumPyArray)
        f.leave_if((array.dtype != types.dtype) | (is_written & ((array.flags & WRITABLE) == 0)), 0, rare=True)
        f.leave(boundary.admit(f, context, number, array.data, array.rank, array.sizes, array.strides, 1, 0))
    f.leave_if(is_written | ((kind != types.scalar) & (kind != types.number)), 0, rare=True)
    with f.when((kind != known(f).int) & (kind != known(f).bool)):
        f.leave(boundary.admit(f, context, number, x.record(PyObject).number, 0, 0, 0, 1, 0))
    value, overflow = f.alloca(WORD), f.alloca(WORD)
    value[0] = cpython.to_integer(f, x, overflow)
    f.leave_if(f.load(overflow, I32) != 0, 0, rare=True)
    return boundary.admit(f, context, number, value, 0, 0, 0, 1, 1)


@routine(PTR, PTR, PTR, PTR, returns=I64)
def admit_all(f: Function, binding: Val, python_pool: Val, context: Val, inputs: Val) -> Int:
    """Starts a run. Where an input `MISFITS`, Python converts it or says what is wrong."""
    program, state = binding.record(Binding).program, context.record(Context)

    def give_up() -> None:
        with f.when((state.fault == Fault.LIMIT) | (state.fault == Fault.NO_MEMORY)):
            _raise(f, binding, python_pool, context)
            f.leave(RAISED)
        with f.when(state.live != 0):
            pool.reclaim(f, context)
        f.leave(MISFITS)

    def admit(number: Val) -> None:
        with f.when(_admit(f, binding, context, number, inputs.pointer(number)) == 0, rare=True):
            give_up()

    with f.when(boundary.start(f, context, program) == 0, rare=True):
        give_up()
    f.loop(0, program.record(Program).inputs, admit)
    boundary.lend(f, context)
    return FITS


# Outputs


@routine(PTR)
def _free_block(f: Function, capsule: Val) -> None:
    cpython.free(f, cpython.in_capsule(f, capsule, 0))


def _new_array(f: Function, dtype: Val, rank: Int, sizes: Val, data: Val, flags: int) -> Val:
    null = f.constant(0, PTR)
    arguments = (
        known(f).ndarray,
        retained(f, dtype),
        f.coerced(rank, I32),
        sizes,
        null,
        data,
        f.constant(flags, I32),
        null,
    )
    return f.call_address(known(f).new_array, PTR, *arguments)


@routine(PTR, PTR, PTR, I64, PTR, PTR, returns=PTR)
def take_out(f: Function, context: Val, block: Val, dtype: Val, rank: Val, sizes: Val, data: Val) -> Val:
    """A row-major array that takes its block out of the pool, and frees it in the end; or null."""
    owner = cpython.new_capsule(f, block.record(Header).allocation, 0, _free_block.address(f))
    f.leave_if(owner == 0, 0, rare=True)
    pool.detach(f, context, block)
    array = _new_array(f, dtype, rank, sizes, data, ROW_MAJOR_AND_ALIGNED | WRITABLE)
    with f.when(array == 0, rare=True):
        cpython.release(f, owner)
        f.leave(0)
    f.call_address(known(f).set_base, I32, array, owner)
    return array


@routine(PTR, PTR, I64, returns=PTR)
def _number_of(f: Function, pointer: Val, data: Val, form: Val) -> Val:
    """The element at `data`, of a port with these `PortTypes`."""
    types, is_pythons = pointer.record(PortTypes), form == Form.NUMBER
    with f.when(is_pythons & (types.number == known(f).float)):
        f.leave(cpython.from_float(f, f.load(data, F64)))
    with f.when(is_pythons & (types.number == known(f).int)):
        f.leave(cpython.from_integer(f, data[0]))
    scalar = f.call_address(known(f).new_scalar, PTR, data, types.dtype, f.constant(0, PTR))
    f.leave_if((form == Form.SCALAR) | (scalar == 0), scalar)
    with f.when(types.number == known(f).bool):
        number = called(f, known(f).bool, scalar)
        cpython.release(f, scalar)
        f.leave(number)
    number = called(f, known(f).item, scalar)
    cpython.release(f, scalar)
    return number


@routine(PTR, PTR, I64, I64, PTR, returns=PTR)
def _object_of(f: Function, binding: Val, context: Val, number: Val, form: Val, inputs: Val) -> Val:
    """Trades the reference of a port that is leaving for an object of that `Form`; null if that fails.

    One that is written in place has no reference, and is None unless the form names its input.
    """
    port = boundary.port_at(context, number)
    row, descriptor = port.record(PortRow), boundary.descriptor_of(context, port)
    tensor, types = descriptor.record(Descriptor), binding.record(Binding).types.at(number * sizeof(PortTypes), 1)
    dtype = types.record(PortTypes).dtype
    with f.when(row.place != 0):
        f.leave(
            retained(f, f.branch(form >= Form.INPUT, lambda: inputs.pointer(form - Form.INPUT), lambda: known(f).none))
        )
    with f.when(form != Form.ARRAY):
        x = f.branch(
            form == Form.NONE, lambda: retained(f, known(f).none), lambda: _number_of(f, types, tensor.data, form)
        )
        pool.release(f, context, tensor.header)
        f.leave(x)
    with f.when(tensor.header.record(Header).size > SMALL_OUTPUT):
        f.leave(take_out(f, context, tensor.header, dtype, row.rank, tensor.sizes, tensor.data))
    array = _new_array(f, dtype, row.rank, tensor.sizes, f.constant(0, PTR), 0)
    f.leave_if(array == 0, 0, rare=True)
    libc.memcpy(f, array.record(NumPyArray).data, tensor.data, boundary.bytes_of(f, port, descriptor))
    pool.release(f, context, tensor.header)
    return array


def _form_at(f: Function, forms: Val, index: Int) -> Int:
    return f.branch(forms == 0, lambda: Form.ARRAY, lambda: forms[index])


@routine(PTR, PTR, PTR, I64, PTR, PTR, returns=PTR)
def next_arrays(
    f: Function, binding: Val, python_pool: Val, context: Val, unlisted: Val, forms: Val, inputs: Val
) -> Val:
    """Runs on, and gives a list: the parts of an item, if the context then has a `pause`, or else the outputs.

    With `unlisted`, there is only one, and it gives that. `forms` has a `Form` for each, or is null for arrays.
    """
    state = context.record(Context)
    outcome = _without_the_gil(f, binding, python_pool, context, 0)
    with f.when(outcome == Outcome.FAILED, rare=True):
        f.leave(_raise(f, binding, python_pool, context))
    first, count = boundary.leaving_ports(f, context, outcome)
    result = f.branch(
        unlisted != 0,
        lambda: _object_of(f, binding, context, first, _form_at(f, forms, 0), inputs),
        lambda: _list_of(f, binding, context, first, count, forms, inputs),
    )
    with f.when(result == 0, rare=True):
        pool.reclaim(f, context)
        f.leave(0)
    leaks = (outcome == Outcome.FINISHED) & (state.live != 0) & (binding.record(Binding).checks_leaks != 0)
    with f.when(leaks, rare=True):
        cpython.release(f, result)
        state.fault = Fault.LEAK
        f.leave(_raise(f, binding, python_pool, context))
    return result


@routine(PTR, PTR, I64, I64, PTR, PTR, returns=PTR)
def _list_of(f: Function, binding: Val, context: Val, first: Val, count: Val, forms: Val, inputs: Val) -> Val:
    arrays, reserved = cpython.new_list(f, count), context.record(Context).reserved
    f.leave_if(arrays == 0, 0, rare=True)

    def add(index: Val) -> None:
        array = _object_of(f, binding, context, first + index, _form_at(f, forms, index), inputs)
        with f.when(array == 0, rare=True):
            cpython.release(f, arrays)
            f.leave(0)
        cpython.set_in_list(f, arrays, index, array)

    f.loop(0, count, add)
    with f.when(count >= MANY_OUTPUTS):
        pool.expect_to_lose(f, context, reserved - context.record(Context).reserved)
    return arrays


# The built-in functions


def _entered(f: Function, self: Val, arguments: Val) -> tuple[Val, Val, Val]:
    """The binding, the pool and its context."""
    return cpython.to_address(f, self), arguments.pointer(0), context_of(f, arguments.pointer(0))


def _start(f: Function, entered: tuple[Val, Val, Val], arguments: Val) -> None:
    """Leaves with None if an input does not fit."""
    fit = admit_all(f, *entered, arguments.at(2))
    with f.when(fit != FITS, rare=True):
        f.leave_if(fit == RAISED, 0)
        f.leave(retained(f, known(f).none))
    entered[2].record(Context).time_left = cpython.to_integer(f, arguments.pointer(1), f.alloca(WORD))


@routine(PTR, PTR, I64, returns=PTR)
def run_whole(f: Function, self: Val, arguments: Val, count: Val) -> Val:
    """`run_whole(pool, nanoseconds, *inputs)` gives the list of the outputs, or None if an input does not fit."""
    entered = _entered(f, self, arguments)
    _start(f, entered, arguments)
    return next_arrays(f, *entered, False, 0, 0)


@routine(PTR, PTR, I64, returns=PTR)
def start_stream(f: Function, self: Val, arguments: Val, count: Val) -> Val:
    """The same arguments. It gives True, or None. The inputs must last until the stream ends."""
    _start(f, _entered(f, self, arguments), arguments)
    return retained(f, known(f).true)


@routine(PTR, PTR, I64, returns=PTR)
def next_item(f: Function, self: Val, arguments: Val, count: Val) -> Val:
    """`next_item(pool)` gives an item, or raises StopIteration with the outputs."""
    binding, python_pool, context = _entered(f, self, arguments)
    state = context.record(Context)
    state.thread = cpython.thread_number(f)
    arrays = next_arrays(f, binding, python_pool, context, False, 0, 0)
    f.leave_if(arrays == 0, 0, rare=True)
    with f.when(state.pause == 0, rare=True):
        cpython.set_error(f, known(f).stop_iteration, arrays)
        cpython.release(f, arrays)
        f.leave(0)
    state.thread = 0
    item = called(f, binding.record(Binding).nesters.pointer(state.send), arrays)
    cpython.release(f, arrays)
    return item


@routine(PTR, PTR, I64, returns=PTR)
def step(f: Function, self: Val, arguments: Val, count: Val) -> Val:
    """`step(pool, address)` calls one function of the program, and gives the `Outcome`."""
    binding, python_pool, context = _entered(f, self, arguments)
    outcome = _without_the_gil(f, binding, python_pool, context, cpython.to_address(f, arguments.pointer(1)))
    return f.branch(
        outcome == Outcome.FAILED,
        lambda: _raise(f, binding, python_pool, context),
        lambda: cpython.from_integer(f, outcome),
    )


# Pools


@routine(PTR)
def _destroy_context(f: Function, capsule: Val) -> None:
    context = cpython.in_capsule(f, capsule, 0)
    context.record(Context).host = known(f).host  # a pool's own table may be gone by now
    pool.destroy(f, context)


@routine(PTR, returns=PTR)
def owner_of(f: Function, context: Val) -> Val:
    """An object that destroys the context in the end. The collector finalises streams before it frees such objects."""
    return cpython.new_capsule(f, context, 0, _destroy_context.address(f))
