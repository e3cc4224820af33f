"""Collects a loop's small stacked outputs in one growing tensor.

    %items = while (%a = array_create) { yield (array_append %a, %x) };  %y = array_stack %items
becomes
    %y = while (%a = an empty tensor) { yield (concat %a, unsqueeze %x) }

An array gives each element a block of its own, whose bookkeeping outweighs a small element. The concat appends in
amortised O(1), so this is only for programs that may update in place.
"""

from __future__ import annotations

from xdsl.ir import OpResult

from pir.dialects.array import ArrayAppendOp, ArrayCreateOp, ArrayStackOp
from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.control import WhileOp, terminator
from pir.dialects.patterns import BuilderPattern
from pir.dialects.program import Module
from pir.dialects.slicing import ConcatOp
from pir.dialects.types import TensorType, retype, tensor_type
from pir.passes.base import ProgramPass
from pir.passes.rewrite import replace

MOST_BYTES = 4096


class StackRowsPass(ProgramPass):
    """Collects a loop's small stacked outputs in one growing tensor."""

    name = "pir-stack-rows"

    def run(self, module: Module) -> None:
        StackRows(module).apply(module.op)


class StackRows(BuilderPattern):
    def matches(self, op: Op) -> bool:
        return isinstance(op, ArrayStackOp) and op.axis == 0 and op.array.has_one_use()

    def rewrite(self, b: Builder, stack: ArrayStackOp) -> list[Value] | None:
        result, element = stack.array, stack.array_type.element
        if not (isinstance(result, OpResult) and isinstance(loop := result.op, WhileOp)):
            return None
        argument, yielded = loop.body.args[result.index], terminator(loop.body).operands[1 + result.index]
        append, first = argument.get_user_of_unique_use(), loop.initial[result.index].owner
        if not (isinstance(append, ArrayAppendOp) and isinstance(first, ArrayCreateOp)):
            return None
        if yielded is not append.result or not yielded.has_one_use():
            return None
        if not 0 < (element.nbytes or 0) <= MOST_BYTES or tensor_type(append.item) != element:
            return None
        stacked = TensorType(element.dtype, [None, *element.shape])
        retype(argument, stacked)
        with b.ahead_of(loop):
            loop.operands[1 + result.index] = b.zeros([0, *element.shape], element.dtype).ssa
        with b.ahead_of(append):
            rows, row = b.wrap(append.operands)
            replace(append, [b.emit(ConcatOp, rows, b.unsqueeze(row, 0)).ssa])
        return b.wrap([retype(result, stacked)])
