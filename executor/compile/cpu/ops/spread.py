"""The call of a function whose range of trips threads may share.

Each thread is lent the tensors that the loop writes, under headers of its own that have a count of 1. So the function's
ordinary code writes them in place. Where it makes a copy all the same, the thread's part of that is copied back.
"""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import sizeof
from typing import NamedTuple

from pir.base.ownership import may_take_over
from pir.dialects.maps import BY_GRAINS, NOWHERE, SpreadOp
from pir.dialects.sizes import dense_strides
from pir.dialects.types import I64
from pir.executor.abi import HEADER_BYTES, WORD, Context, Header, Outcome
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.kernels import moves
from pir.executor.compile.cpu.lanes.loops import simd_obstacle
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.ops import calls
from pir.executor.compile.cpu.ops.values import ValueEmitter, in_register
from pir.executor.compile.cpu.support import libc, pool, run, spread
from pir.executor.compile.cpu.support.spread import Ending, Job
from pir.executor.compile.instructions import CallInstruction, FunctionPlan, OpInstruction

FIRST, END, GRAIN, WRITTEN = range(4)
"""The numbers of the first operands."""
DATA, OWNER = range(2)
"""Those of a tensor's first numbers."""
STRETCHES = {False: (1, 4), True: (128, 1)}
"""A job's `least` and `fineness`, without SIMD and with it. There, lanes stand idle at the end of each stretch."""


class _Call(NamedTuple):
    literals: Val
    numbers: Sequence[Sequence[Val]]
    """For each parameter."""


def spread_call(e: ValueEmitter, op: SpreadOp, instruction: OpInstruction) -> list[Operand]:
    assert isinstance(instruction, CallInstruction)
    f, function = e.f, instruction.function
    written = range(WRITTEN, WRITTEN + len(op.axes))
    if any(in_register(function.parameters[i]) and axis != NOWHERE for i, axis in zip(written, op.axes, strict=True)):
        return calls.call(e, op, instruction)
    handles = calls.references(e, instruction)
    for i in written:
        if isinstance(x := e.conformed(handles[i], function.parameters[i]), Tensor):
            x = _alone(e, x, function, i)
        handles[i] = x
    numbers = [calls.packed(e, x, value, function) for x, value in zip(handles, function.parameters, strict=True)]
    (first,), (end,), (grain,) = numbers[:WRITTEN]
    results, job = calls.room_for_results(e, function), e.cell("job", sizeof(Job)).record(Job)
    least, fineness = STRETCHES[simd_obstacle(function.op) is None]
    stretches = (end - first - 1) // f.max(grain, least) + 1
    threads = spread.threads_for(f, e.context, stretches, e.product([end - first, op.cycles]), op.repeatable)
    e.shared.parallel = e.is_due = True

    def on_threads() -> Val:
        def kernel(g: Function, call: _Call, parameters: Sequence[Val]) -> None:
            _stretch(g, op, function, call, *parameters)

        name, job.arguments = e.outline(op, _Call(f.arguments[1], numbers), [PTR, I64, I64, PTR], kernel)
        job.kernel, job.end, job.grain, job.repeatable = f.symbol(name), end, grain, int(op.repeatable)
        job.least, job.fineness = least, fineness
        run.make_room_for_calls(f, e.context)
        return spread.share(f, e.context, job.address_of(), threads)

    def on_this_thread() -> None:
        calls.invoke(e, function, results, [job.next, *(n for group in numbers[END:] for n in group)])

    def hand_back() -> None:
        updated = zip(written, function.results, strict=True)
        for word, number in enumerate([n for i, x in updated for n in calls.packed(e, handles[i], x, function)]):
            f.store(results.at(word), number)
        for i, value in enumerate(function.parameters):
            if i not in written and not in_register(value):
                pool.release(f, e.context, numbers[i][OWNER])

    job.next = first
    ending = f.branch(threads > 1, on_threads, lambda: f.value(Ending.UNFINISHED))
    f.leave_if(ending == Ending.FAILED, Outcome.FAILED, rare=True)
    f.branch(ending == Ending.FINISHED, hand_back, on_this_thread)
    e.allocates_dynamically = True
    return calls.results_at(f, function, results)


def _alone(e: ValueEmitter, x: Tensor, function: FunctionPlan, index: int) -> Tensor:
    """Trades a reference to `x` for the only one to a tensor like it. The first write would make this copy anyway."""
    value, header = function.parameters[index], e.owner_of(x).record(Header)
    keeps = (header.count == 1) & x.is_not_repeated()
    if value in e.shared.strided:
        return moves.copy_unless(e, keeps, x, value)
    keeps = keeps & x.is_row_major() & may_take_over(header.size, e.product([*x.shape, x.dtype.itemsize]))
    return moves.copy_unless(e, keeps, x, value, dense_strides(x.shape))


def _stretch(
    f: Function, op: SpreadOp, function: FunctionPlan, call: _Call, context: Val, first: Val, end: Val, outcome: Val
) -> None:
    """Runs the trips from `first` to `end`, in a thread's own context."""
    numbers, count = [list(group) for group in call.numbers], len(op.axes)
    (origin,), (grain,) = numbers[FIRST], numbers[GRAIN]
    numbers[FIRST], numbers[END] = [first], [end]
    for i, value in enumerate(function.parameters):
        if in_register(value):
            continue
        header = context.record(Context).borrowed
        if WRITTEN <= i < WRITTEN + count:
            libc.memset(f, header := f.alloca(HEADER_BYTES), 0, HEADER_BYTES)
            header.record(Header).count, header.record(Header).size = 1, numbers[i][OWNER].record(Header).size
        numbers[i][OWNER] = header
    results, arguments = f.alloca(WORD * calls.result_words(function)), (n for group in numbers for n in group)
    outcome[0] = status = f.call(function.symbol, I64, context, call.literals, f.constant(0, PTR), results, *arguments)
    f.leave_if(status != Outcome.FINISHED)
    for k, (axis, result) in enumerate(zip(op.axes, calls.results_at(f, function, results), strict=True)):
        given = iter(numbers[WRITTEN + k])
        lent = calls.unpacked(function.parameters[WRITTEN + k], function, lambda _, given=given: next(given))  # type: ignore[misc]
        if not (isinstance(result, Tensor) and isinstance(lent, Tensor) and result.owner is not None):
            continue
        with f.when(result.data != lent.data, rare=True):
            (scale,), (offset,) = numbers[WRITTEN + count + 2 * k :][:2]
            if axis == BY_GRAINS:
                _copy_back(f, lent, result, 0, (first - origin) // grain, (end - origin - 1) // grain + 1)
            elif axis != NOWHERE:
                _copy_back(f, lent, result, axis, first * scale + offset, end * scale + offset)
        pool.release(f, context, result.owner)


def _copy_back(f: Function, target: Tensor, source: Tensor, axis: int, low: Int, high: Int) -> None:
    def along(level: int, to: Int, of: Int) -> None:
        if level == len(target.shape):
            size = target.dtype.itemsize
            libc.memcpy(f, target.data.at(to, size), source.data.at(of, size), size)
            return
        start, stop = (low, f.min(high, target.shape[level])) if level == axis else (0, target.shape[level])
        f.loop(start, stop, lambda i: along(level + 1, to + i * target.strides[level], of + i * source.strides[level]))

    along(0, 0, 0)
