"""The binary search, with its kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pir.dialects.searching import SearchOp
from pir.dialects.types import I64
from pir.executor.compile.cpu.emit.tensor import Operand
from pir.executor.compile.cpu.kernels.loops import Stream, each_index
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import Function, Int, Val
from pir.executor.compile.cpu.ops.values import ValueEmitter
from pir.executor.compile.instructions import OpInstruction

TOGETHER = 4
"""So many searches go step by step together, since each waits for its own loads."""


class _Search(NamedTuple):
    table: Stream
    length: Val
    wanted: Stream
    sizes: Sequence[Val]
    out: Val


def _found(f: Function, op: SearchOp, table: Stream, length: Val, wanted: Sequence[Val]) -> Sequence[Int]:
    """The steps are those of the op's definition. None is a branch, as no predictor could learn them."""
    s = Lanes(f)

    def advanced(x: Val, passed: Int, step: Val) -> Int:
        entry = table.load(f.min(passed + step, length) - 1)
        stops = s.op("gt" if op.right else "ge", entry, x)
        if op.nan_last:
            is_nan = s.op("ne", entry, entry)
            stops = stops | (is_nan & s.op("eq", x, x) if op.right else is_nan)
        return passed + (step & -f.coerced((passed + step <= length) & (stops == 0), I64))

    def trip(left: Int, passed: Sequence[Int]) -> Sequence[Int]:
        step = f.value(1 << (length.bit_length() - 1 - left))
        return [advanced(x, own, step) for x, own in zip(wanted, passed, strict=True)]

    start: Sequence[Int] = [0] * len(wanted)
    return f.loop(0, length.bit_length(), trip, start)


def search(e: ValueEmitter, op: SearchOp, instruction: OpInstruction) -> Sequence[Operand]:
    f, table, x = e.f, e.tensor(op.table), e.tensor(op.x, cell=1)
    out = e.output(instruction, 0, e.result_spec(op))
    *rows, columns = x.shape or (1,)
    together = TOGETHER if x.shape else 1

    def kernel(f: Function, arguments: _Search, first: Val, end: Val) -> None:
        table, length, wanted, (*rows, columns), out = arguments
        groups = (columns + together - 1) // together

        def group(index: Sequence[Int], flat: Int) -> None:
            """Past the end of a row, its last element is looked for again."""
            places = [f.min(index[-1] * together + i, columns - 1) for i in range(together)]
            found = _found(f, op, table, length, [wanted.moved(index[:-1]).load(i) for i in places])
            row = flat // groups * columns if rows else 0
            for place, count in zip(places, found, strict=True):
                out[row + place] = count

        each_index(f, first, end, [*rows, groups], group)

    entries, wanted = (Stream(t.data, t.dtype, tuple(map(f.value, t.strides))) for t in (table, x))
    arguments = _Search(entries, f.value(table.shape[0]), wanted, [*map(f.value, (*rows, columns))], out.data)
    tasks = e.product([*rows, (columns + together - 1) // together])
    e.launch(("search", op.right, op.nan_last), arguments, kernel, tasks, e.product([tasks, 40 * together]))
    return [out]
