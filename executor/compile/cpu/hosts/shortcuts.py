"""A warm call of a jit function, without any Python in between: its checks, its run and its result."""

from __future__ import annotations

from ctypes import sizeof

from pir.dialects.types import I64
from pir.executor.abi import WORD, Context, PortRow, Program
from pir.executor.compile.cpu.hosts import cpython, python
from pir.executor.compile.cpu.hosts.python import called, known, retained
from pir.executor.compile.cpu.llvm.code import PTR, Fields, Function, Int, Val
from pir.executor.compile.cpu.llvm.routine import routine
from pir.executor.compile.cpu.support import boundary
from pir.executor.runtime.cpu.python_records import (
    MOST_FOUND,
    Binding,
    Check,
    Expect,
    Get,
    NumPyArray,
    PyObject,
    Shortcut,
    Shortcuts,
)


@routine(PTR, PTR, PTR, returns=PTR)
def _get(f: Function, shortcut: Val, pointer: Val, owner: Val) -> Val:
    """A new reference; or null, perhaps with an exception."""
    how, key = pointer.record(Check).get, pointer.record(Check).key
    with f.when(how == Get.GETTER):
        x = f.call_address(key, PTR, owner)
        f.leave(retained(f, f.select(x == 0, known(f).none, x)))
    with f.when(how == Get.IN_DICT):
        f.leave_if(owner.record(PyObject).type != known(f).dict, 0, rare=True)
        x = cpython.in_dict(f, owner, key)
        with f.when(x == 0):
            f.leave_if(cpython.pending_error(f) != 0, 0)
        f.leave(retained(f, f.select(x == 0, shortcut.record(Shortcut).absent, x)))
    with f.when(how == Get.MEMBER):
        x = cpython.in_class(f, owner, key)
        f.leave(retained(f, f.select(x == 0, shortcut.record(Shortcut).absent, x)))
    with f.when(how == Get.ITEM):
        f.leave(cpython.item(f, owner, key))
    with f.when(how == Get.ATTRIBUTE):
        f.leave(cpython.attribute(f, owner, key))
    with f.when(how == Get.CALL):
        f.leave(called(f, key, owner))
    value = f.alloca(WORD)
    value[0] = 0
    cpython.variable(f, owner, 0, value)
    return value.pointer(0)


@routine(PTR, PTR, PTR, returns=I64)
def _holds(f: Function, pointer: Val, x: Val, found: Val) -> Int:
    check = pointer.record(Check)
    expect, has_type = check.expect, x.record(PyObject).type == check.expected
    with f.when(expect == Expect.SAME):
        f.leave_if((x == check.expected) | (check.test == 0), x == check.expected)
        verdict = called(f, check.test, x)
        cpython.release(f, verdict)
        f.leave(verdict == known(f).true)
    f.leave_if(expect == Expect.TYPE, has_type)
    with f.when(expect == Expect.LENGTH):
        f.leave(f.branch(has_type, lambda: cpython.length(f, x) == check.number, lambda: False))
    with f.when(expect == Expect.SAME_AS_FOUND):
        f.leave(x == found.pointer(check.number))
    with f.when(expect == Expect.FLAGS):
        f.leave((x.record(NumPyArray).flags & check.number) == check.number)
    return 1


def _extent(f: Function, x: Val, itemsize: Val) -> tuple[Int, Int]:
    array = x.record(NumPyArray)
    return boundary.extent(f, array.data, array.rank, array.sizes, array.strides, itemsize)


@routine(PTR, PTR, returns=I64)
def _lie_apart(f: Function, pointer: Val, inputs: Val) -> Int:
    """Whether no other input reaches into the stretch of memory of one that is written."""
    program = pointer.record(Program)
    f.leave_if(program.writes_in_place == 0, 1)

    def row(number: Val) -> Fields:
        return program.ports.at(number * sizeof(PortRow), 1).record(PortRow)

    def check(number: Val) -> None:
        def compare(other: Val) -> None:
            with f.when((other != number) & (inputs.pointer(other).record(PyObject).type == known(f).ndarray)):
                other_first, other_end = _extent(f, inputs.pointer(other), row(other).itemsize)
                f.leave_if((first < other_end) & (other_first < end), 0, rare=True)

        with f.when(row(number).place != 0):
            first, end = _extent(f, inputs.pointer(number), row(number).itemsize)
            f.loop(0, program.inputs, compare)

    f.loop(0, program.inputs, check)
    return 1


@routine(PTR, PTR, returns=PTR)
def _run(f: Function, pointer: Val, inputs: Val) -> Val:
    """The result. Null with no exception means that no pool is idle, or that an input does not fit."""
    shortcut = pointer.record(Shortcut)
    f.leave_if(_lie_apart(f, shortcut.binding.record(Binding).program, inputs) == 0, 0, rare=True)
    pool = called(f, shortcut.claim)
    with f.when(pool == 0, rare=True):
        _forget_error(f)
        f.leave(0)
    context = python.context_of(f, pool)
    state = context.record(Context)
    state.thread = cpython.thread_number(f)

    def run() -> Val:
        outputs = python.next_arrays(f, shortcut.binding, pool, context, shortcut.finish == 0, shortcut.forms, inputs)
        shortcut.last_peak[0] = state.peak
        return outputs

    fits = python.admit_all(f, shortcut.binding, pool, context, inputs) == python.FITS
    outputs = f.branch(fits, run, lambda: f.constant(0, PTR))
    state.thread = 0
    error = [f.alloca(WORD) for _ in range(3)]
    with f.when(outputs == 0, rare=True):  # nothing may be called while an exception is pending
        cpython.fetch_error(f, *error)
    cpython.release(f, called(f, shortcut.put_back, pool))
    with f.when(outputs == 0, rare=True):
        cpython.restore_error(f, *(part.pointer(0) for part in error))
    cpython.release(f, pool)
    f.leave_if((outputs == 0) | (shortcut.finish == 0), outputs)
    result = called(f, shortcut.finish, outputs)
    cpython.release(f, outputs)
    return result


@routine()
def _forget_error(f: Function) -> None:
    """Python's own path will meet it again, and report it. KeyboardInterrupt stays."""
    with f.when(cpython.pending_error(f) != 0):
        with f.when(cpython.error_is(f, known(f).exception) != 0):
            cpython.clear_error(f)


@routine(PTR, PTR, PTR, returns=PTR)
def _attempt(f: Function, pointer: Val, arguments: Val, keywords: Val) -> Val:
    """The result. Null with no exception means that the shortcut does not serve this call."""
    shortcut = pointer.record(Shortcut)
    found, inputs = f.alloca(WORD * MOST_FOUND), f.alloca(WORD * MOST_FOUND)
    given, checks, found[0] = 1 + shortcut.positions + shortcut.keywords, shortcut.checks, keywords
    f.loop(1, given, lambda number: found.__setitem__(number, arguments[number - 1]))

    def check_one(number: Int) -> tuple[Int, Int]:
        row = checks.at(number * sizeof(Check), 1)
        check = row.record(Check)
        owner = f.branch(check.owner != 0, lambda: check.owner, lambda: found.pointer(check.found_owner))
        found[given + number] = x = f.branch(
            check.get == Get.ITSELF, lambda: owner, lambda: _get(f, pointer, row, owner)
        )
        with f.when(check.input >= 0):
            inputs[check.input] = x
        return number + 1, f.branch(x != 0, lambda: _holds(f, row, x, found), lambda: 0)

    def miss() -> Val:
        _forget_error(f)
        return f.constant(0, PTR)

    def release(number: Int) -> None:
        with f.when(checks.at(number * sizeof(Check), 1).record(Check).get != Get.ITSELF):
            cpython.release(f, found.pointer(given + number))

    first: tuple[Int, Int] = 0, 1
    count, holds = f.repeat(first, lambda s: (s[0] < shortcut.check_count) & (s[1] != 0), lambda s: check_one(s[0]))
    result = f.branch(holds != 0, lambda: _run(f, pointer, inputs), miss)
    f.loop(0, count, release)
    return result


@routine(PTR, PTR, I64, PTR, returns=PTR)
def call(f: Function, self: Val, arguments: Val, positions: Val, keywords: Val) -> Val:
    """Gives the result of the first of the `Shortcuts` that serves, or else calls their `otherwise`."""
    shortcuts = cpython.to_address(f, self).record(Shortcuts)
    keyword_count = f.branch(keywords == 0, lambda: 0, lambda: cpython.tuple_length(f, keywords))

    def attempt(number: Val) -> None:
        row = shortcuts.rows.at(number * sizeof(Shortcut), 1)
        with f.when((row.record(Shortcut).positions == positions) & (row.record(Shortcut).keywords == keyword_count)):
            result = _attempt(f, row, arguments, keywords)
            f.leave_if(result != 0, result)
            f.leave_if(cpython.pending_error(f) != 0, 0)

    f.loop(0, shortcuts.count, attempt)
    return cpython.call(f, shortcuts.otherwise, arguments, positions, keywords)
