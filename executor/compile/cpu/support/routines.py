"""The native functions that all compiled programs call: taking and releasing blocks, and reaching Python.

Native code keeps the blocks that it frees in a stash, and asks Python's pool only for a size that is not there.
It reaches Python through the C API, and not a ctypes callback, so that an exception, Ctrl-C included, stays pending
and is raised when the native call returns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from pir.base.ownership import ALIGNMENT, in_steps, size_class
from pir.dialects.types import I32, I64
from pir.executor.compile.cpu.llvm.code import PTR, SHARED, Function, Int, Unit, Val
from pir.executor.compile.cpu.support import team
from pir.executor.runtime import array_rules
from pir.executor.runtime.layout import WORD, Context, Header, Request, stash_list
from pir.executor.runtime.pool import CheckedPool

FULL_TANK = 200_000
"""Native code looks at the clock after about this many cycles. The estimate can be 100 times too low for slow elements."""
ASK_NANOSECONDS = 10_000_000
"""After this long it lets Python look for Ctrl-C and the time limit."""


def fill_bytes(f: Function, pointer: Val, nbytes: Int, byte: int) -> None:
    f.call("memset", PTR, pointer, f.constant(byte, I32), nbytes)


def _define_suspend(unit: Unit) -> None:
    """Switches from a fiber back to Python, with a request. Gives the answer, perhaps in another thread."""
    f = Function(unit, "pir_suspend", [PTR, I64, I64, I64], I64)
    context, kind, first, second = f.arguments
    request = context.pointer(Context.FIBER)
    request[Request.KIND], request[Request.FIRST], request[Request.SECOND] = kind, first, second
    f.call("PyEval_RestoreThread", None, context.pointer(Context.THREAD_STATE))
    f.call_address(*map(request.pointer, (Request.SWITCH, Request.OWN, Request.CALLER)))
    context[Context.THREAD_STATE] = f.call("PyEval_SaveThread", PTR)
    f.leave(request[Request.ANSWER])


def _define_ask(unit: Unit) -> None:
    """Calls the stash. Gives 0 if that raised."""
    f = Function(unit, "pir_ask", [PTR, I64, I64], I64)
    context, size, origin = f.arguments
    with f.when(context[Context.FIBER] != 0):  # Python must run on its thread's own stack
        f.leave(f.call("pir_suspend", I64, context, Request.ASK, size, origin))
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
    f.leave(answer)


def _define_refuel(unit: Unit) -> None:
    """Gives 0 if the run is to stop."""
    f = Function(unit, "pir_refuel", [PTR], I64)
    (context,), time = f.arguments, f.alloca(2 * WORD)
    context[Context.FUEL], time[1] = FULL_TANK, 0
    f.call("timespec_get", I32, time, f.constant(1, I32))
    now = time[0] * 10**9 + time[1]
    passed = now - context[Context.ASKED_AT]
    with f.when((passed >= 0) & (passed < ASK_NANOSECONDS)):
        f.leave(1)
    context[Context.ASKED_AT] = now
    f.leave(f.call("pir_ask", I64, context, 0, 0))


def _define_poll(unit: Unit) -> None:
    """Spends `cycles`, and gives 0 if the run is to stop."""
    f = Function(unit, "pir_poll", [PTR, I64], I64)
    context, cycles = f.arguments
    context[Context.FUEL] = fuel = context[Context.FUEL] - cycles
    f.leave(f.branch(fuel < 0, lambda: f.call("pir_refuel", I64, context), lambda: 1))


def _define_take(unit: Unit) -> None:
    """Gives the header of a block with one reference, or null if Python raised."""
    f = Function(unit, "pir_take", [PTR, I64, I64], PTR)
    context, nbytes, origin = f.arguments
    size = size_class(nbytes, f.max)

    def is_other(link: Val) -> Int:
        header = link.pointer(0)
        return f.branch(header != 0, lambda: header[Header.SIZE] != size, lambda: False)

    link = f.repeat(context.at(stash_list(size, f.min)), is_other, lambda link: link.pointer(0).at(Header.NEXT))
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
        head = context.at(stash_list(size, f.min))
        header[Header.NEXT], head[0] = head[0], header
        context[Context.LIVE] = context[Context.LIVE] - size


def _define_scratch(unit: Unit) -> None:
    """Gives the header of the products' block, of at least `nbytes`, or null. With 0 it releases the block.

    The block is kept until the function's last product, so that products of many shapes do not each need a size of their own.
    """
    f = Function(unit, "pir_scratch", [PTR, I64], PTR)
    context, nbytes = f.arguments
    old = context.pointer(Context.SCRATCH)
    with f.when(old != 0):
        with f.when((nbytes > 0) & (nbytes <= old[Header.SIZE])):
            f.leave(old)
        f.call("pir_release", None, context, old)
    context[Context.SCRATCH] = null = f.constant(0, PTR)
    with f.when(nbytes == 0):
        f.leave(null)
    context[Context.SCRATCH] = new = f.call("pir_take", PTR, context, in_steps(nbytes, 2, ALIGNMENT, f.max), 0)
    f.leave(new)


class ArrayWriter:
    """The machine that turns `array_rules` into code. `check` gets each header, which is null after a failure."""

    def __init__(self, f: Function, context: Val, origin: Int, check: Callable[[Val], None]) -> None:
        self.f, self.context, self.origin, self.check = f, context, origin, check
        self.branch, self.loop, self.repeat, self.min, self.max = f.branch, f.loop, f.repeat, f.min, f.max

    def take(self, nbytes: Int) -> Val:
        self.check(header := self.f.call("pir_take", PTR, self.context, nbytes, self.origin))
        return header

    def release(self, header: Val) -> None:
        self.f.call("pir_release", None, self.context, header)

    def move(self, target: Val, source: Val, nbytes: Int) -> None:
        self.f.call("memmove", PTR, target, source, nbytes)
        self.context[Context.FUEL] -= nbytes

    def call(self, rule: Callable[..., Val], array: Val, number: Int) -> Val:
        self.check(header := self.f.call(f"pir_array_{rule.__name__}", PTR, self.context, self.origin, array, number))
        return header


def _define_arrays(unit: Unit) -> None:
    for rule in array_rules.ROUTINES:
        f = Function(unit, f"pir_array_{rule.__name__}", [PTR, I64, PTR, I64], PTR)
        context, origin, array, number = f.arguments
        f.leave(rule(ArrayWriter(f, context, origin, functools.partial(_leave_if_null, f)), array, number))
    f = Function(unit, "pir_array_release", [PTR, PTR])
    array_rules.release(ArrayWriter(f, f.arguments[0], 0, lambda header: None), f.arguments[1])


def _leave_if_null(f: Function, header: Val) -> None:
    with f.when(header == 0, rare=True):
        f.leave(header)


@functools.cache
def text() -> str:
    unit = Unit()
    _define_suspend(unit)
    for define in (_define_ask, _define_refuel, _define_poll, _define_take, _define_release, _define_scratch):
        define(unit)
    _define_arrays(unit)
    team.define(unit)
    return SHARED + unit.text()
