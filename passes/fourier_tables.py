"""Keeps the tables of a Fourier transform from one trip of a loop to the next.

Whether the length stays the same is seldom known before the run, so the loop carries it, and looks:

    while { %y = dft %x, %n }
becomes
    while (%last = 0, %tables = nothing) {
        %new = if %n == %last { %tables } else { dft_tables %n };  %y = dft_by_tables %x, %new, %n;  yield %n, %new }
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from xdsl.ir import SSAValue

from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.control import WhileOp, add_result, is_control, walk
from pir.dialects.fourier import FourierByTablesOp, FourierOp, FourierSizeOp, FourierTablesOp
from pir.dialects.program import Module
from pir.dialects.types import SIZE, TensorType, tensor_type
from pir.passes.base import ProgramPass
from pir.passes.rewrite import replace


class FourierTablesPass(ProgramPass):
    """Has a loop compute the roots of unity of each Fourier transform in it only when the length changes."""

    name = "pir-fourier-tables"

    def run(self, module: Module) -> None:
        b = Builder(module, simplify=True)
        for op in walk(module.body):
            if isinstance(op, FourierOp) and (around := _loops_and_branches(op)):
                dtype = tensor_type(op.x).dtype
                with b.ahead_of(around[0]):
                    state = [b.constant(0).ssa, b.zeros([0, 2, 0], dtype).ssa]
                _thread(b, op, around, state, [SIZE, TensorType(dtype, [None, 2, None])])


def _loops_and_branches(op: Op) -> list[Op]:
    """Those around `op`, from the outermost loop in."""
    around = []
    while is_control(op := cast(Op, op.parent_op())):
        around.append(op)
    while around and not isinstance(around[-1], WhileOp):
        around.pop()
    return around[::-1]


def _thread(
    b: Builder, op: FourierOp, around: Sequence[Op], state: Sequence[SSAValue], types: Sequence[TensorType]
) -> Sequence[SSAValue]:
    """Takes the length and its tables through `around` to `op`, and gives those that come out again."""
    if not around:
        return _use_tables(b, op, state)
    outer, inner = around[0], state
    if isinstance(outer, WhileOp):
        outer.operands = [*outer.operands, *state]
        inner = [outer.body.insert_arg(type_.attribute, len(outer.body.args)) for type_ in types]
    home = [*around, op][1].parent
    after = _thread(b, op, around[1:], inner, types)
    return [
        add_result(outer, type_, [new if block is home else old for block in outer.blocks])
        for type_, old, new in zip(types, state, after, strict=True)
    ]


def _use_tables(b: Builder, op: FourierOp, state: Sequence[SSAValue]) -> Sequence[SSAValue]:
    with b.ahead_of(op):
        (x, length), (last, old) = b.wrap(op.operands), b.wrap(state)
        wanted = b.where(b.count(x, range(x.rank - 2)) > 0, b.maximum(length, 1), 1)
        (tables,) = b.branch(
            wanted == last,
            lambda: [old],
            lambda: [b.emit(FourierTablesOp, wanted, b.emit(FourierSizeOp, wanted), dtype=x.dtype)],
        )
        result = b.emit(FourierByTablesOp, x, tables, length, inverse=op.inverse)
    replace(op, [result.ssa])
    return [wanted.ssa, tables.ssa]
