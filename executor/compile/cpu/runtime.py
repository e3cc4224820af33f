"""The native functions that all compiled programs call: taking and releasing blocks, and reaching Python.

Native code keeps the blocks that it frees in a stash, and asks Python's pool only for a size that is not there.
It reaches Python through the C API, and not a ctypes callback, so that an exception, Ctrl-C included, stays pending
and is raised when the native call returns.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from pir.dialects.types import BOOL, I32, I64
from pir.executor.compile.cpu import team
from pir.executor.compile.cpu.code import PTR, WORD, Function, Int, Unit, Val
from pir.executor.compile.cpu.jit import Library, export
from pir.executor.runtime.cpu.layout import FULL_TANK, STASH_LISTS, ArrayData, Context, Header
from pir.executor.runtime.memory import ALIGNMENT
from pir.executor.runtime.pool import CheckedPool

_PYTHON = (
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyObject_CallFunction", "PyLong_AsLongLong", "Py_DecRef"),
    *("PyThread_acquire_lock", "PyThread_release_lock"),
)


def round_up_in_steps(f: Function, n: Int, bits: int, least: int) -> Int:
    """`n` rounded up to a multiple of `least` that has at most `bits` significant bits: see `executor.memory`."""
    length = 64 - f.call("llvm.ctlz.i64", I64, f.max(n - 1, 0), False)
    step = f.max(1 << f.max(length - bits, 0), least)
    return (n + step - 1) & -step


def fill_bytes(f: Function, pointer: Val, nbytes: Int, byte: int) -> None:
    f.call("memset", PTR, pointer, f.constant(byte, I32), nbytes)


def _stash_list(context: Val, size: Val) -> Val:
    return context.at(Context.STASH + size // ALIGNMENT % STASH_LISTS)


def _define_ask(unit: Unit) -> None:
    """Calls `Stash.supply`. Gives 0 if that raised."""
    f = Function(unit, "pir_ask", [PTR, I64, I64], I64)
    context, size, origin = f.arguments
    unit.globals.append('@two_integers = private constant [3 x i8] c"LL\\00"')
    f.call("PyEval_RestoreThread", None, context.pointer(Context.THREAD_STATE))
    callback, format_ = context.pointer(Context.CALLBACK), Val(f, "@two_integers", PTR)
    reply = f.call("PyObject_CallFunction", PTR, callback, format_, size, origin, varargs=2)

    def unbox() -> Val:
        number = f.call("PyLong_AsLongLong", I64, reply)
        f.call("Py_DecRef", None, reply)
        return number

    answer = f.branch(reply != 0, unbox, lambda: 0)
    context[Context.THREAD_STATE] = f.call("PyEval_SaveThread", PTR)
    context[Context.FUEL] = f.select(size == 0, FULL_TANK, context[Context.FUEL] - 20_000)
    f.leave(answer)


def _define_take(unit: Unit) -> None:
    """Gives the header of a block with one reference, or null if Python raised."""
    f = Function(unit, "pir_take", [PTR, I64, I64], PTR)
    context, nbytes, origin = f.arguments
    size = f.max(round_up_in_steps(f, nbytes, 6, ALIGNMENT), ALIGNMENT)

    def is_other(link: Val) -> Int:
        header = link.pointer(0)
        return f.branch(header != 0, lambda: header[Header.SIZE] != size, lambda: False)

    link = f.repeat(_stash_list(context, size), is_other, lambda link: link.pointer(0).at(Header.NEXT))
    header = link.pointer(0)
    with f.when(header == 0, rare=True):
        f.leave(f.convert("inttoptr", f.call("pir_ask", I64, context, size, origin), PTR))
    link[0] = header[Header.NEXT]
    header[Header.COUNT], header[Header.ORIGIN] = 1, origin
    context[Context.LIVE] = live = context[Context.LIVE] + size
    context[Context.PEAK] = f.max(context[Context.PEAK], live)
    f.leave(header)


def _define_release(unit: Unit) -> None:
    f = Function(unit, "pir_release", [PTR, PTR])
    context, header = f.arguments
    header[Header.COUNT] = count = header[Header.COUNT] - 1
    with f.when(count < 0, rare=True):
        context[Context.FAULT] = 1
    with f.when(count == 0):
        size = header[Header.SIZE]
        with f.when(context[Context.POISON] != 0, rare=True):
            fill_bytes(f, header.pointer(Header.DATA), size, CheckedPool.POISON)
        head = _stash_list(context, size)
        header[Header.NEXT], head[0] = head[0], header
        context[Context.LIVE] = context[Context.LIVE] - size


def _each_element(f: Function, array: Val, action: Callable[[Val], object]) -> None:
    """Calls `action` on the header of each element."""
    data = array.pointer(Header.DATA)
    words = data[ArrayData.ENTRY_WORDS]
    with f.when(words > 1):
        f.loop(0, data[ArrayData.LENGTH], lambda i: action(data.pointer(ArrayData.ENTRIES + i * words)))


def _define_release_array(unit: Unit) -> None:
    f = Function(unit, "pir_release_array", [PTR, PTR])
    context, array = f.arguments
    with f.when(array[Header.COUNT] == 1):
        _each_element(f, array, lambda header: f.call("pir_release", None, context, header))
    f.call("pir_release", None, context, array)


def retain(header: Val) -> None:
    header[Header.COUNT] = header[Header.COUNT] + 1


def _define_own_array(unit: Unit) -> None:
    """Trades a reference to an array for the only reference to an equal one, with room for `extra` more words."""
    f = Function(unit, "pir_own_array", [PTR, PTR, I64, I64], PTR)
    context, array, extra, origin = f.arguments
    data = array.pointer(Header.DATA)
    used = (ArrayData.ENTRIES + data[ArrayData.LENGTH] * data[ArrayData.ENTRY_WORDS]) * WORD
    needed, alone = used + extra * WORD, array[Header.COUNT] == 1
    with f.when(alone & (needed <= array[Header.SIZE])):
        f.leave(array)
    copy = f.call("pir_take", PTR, context, round_up_in_steps(f, needed, 2, ALIGNMENT), origin)
    with f.when(copy != 0):
        f.call("memcpy", PTR, copy.pointer(Header.DATA), data, used)
        context[Context.FUEL] -= used
        with f.when(alone != f.constant(True, BOOL)):
            _each_element(f, copy, retain)
        f.call("pir_release", None, context, array)
    f.leave(copy)


@functools.cache
def load() -> team.Team:
    """Loads the runtime, once for the process. Gives the worker threads, which keep it loaded."""
    export({name: getattr(ctypes.pythonapi, name) for name in _PYTHON})
    unit = Unit()
    for define in (_define_ask, _define_take, _define_release, _define_release_array, _define_own_array, team.define):
        define(unit)
    return team.Team(load_shared(unit))


_SHARED: list[Library] = []


def load_shared(unit: Unit) -> Library:
    """Loads functions for good, and lets all later code call them."""
    _SHARED.append(library := Library([(unit.text(), True)]))
    export({function.name: library.address(function.name) for function in unit.functions})
    return library
