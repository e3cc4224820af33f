"""Collects a loop's small stacked outputs in one growing tensor.

    %items = while (%a = array_create) { yield (array_append %a, %x) };  %y = array_stack %items
becomes
    %y = while (%a = an empty tensor) { yield (concat %a, unsqueeze %x) }

An array gives each element a block of its own, whose bookkeeping outweighs a small element. The concat appends in
amortised O(1), so this is only for programs that may update in place.
"""

from __future__ import annotations

from pir.dialects.array import ArrayAppendOp, ArrayCreateOp, ArrayStackOp
from pir.dialects.builder import Builder
from pir.dialects.control import WhileOp, terminator, walk
from pir.dialects.program import Module
from pir.dialects.slicing import ConcatOp
from pir.dialects.types import TensorType, retype, tensor_type
from pir.passes.rewrite import replace

MOST_BYTES = 4096


def stack_rows(module: Module) -> None:
    """Collects a loop's small stacked outputs in one growing tensor."""
    b = Builder(module)
    for loop in walk(module.body):
        if isinstance(loop, WhileOp):
            for index in range(len(loop.results)):
                _rewrite(b, loop, index)


def _rewrite(b: Builder, loop: WhileOp, index: int) -> None:
    argument, result = loop.body.args[index], loop.results[index]
    append, stack = argument.get_user_of_unique_use(), result.get_user_of_unique_use()
    if not (isinstance(append, ArrayAppendOp) and isinstance(stack, ArrayStackOp) and stack.axis == 0):
        return
    element, yielded = stack.array_type.element, terminator(loop.body).operands[1 + index]
    if not (
        isinstance(loop.operands[1 + index].owner, ArrayCreateOp) and yielded is append.result and yielded.has_one_use()
    ):
        return
    if not 0 < (element.nbytes or 0) <= MOST_BYTES or tensor_type(append.operands[1]) != element:
        return
    stacked = TensorType(element.dtype, [None, *element.shape])
    retype(argument, stacked)
    with b.ahead_of(loop):
        loop.operands[1 + index] = b.zeros([0, *element.shape], element.dtype).ssa
    with b.ahead_of(append):
        rows, row = b.wrap(append.operands)
        replace(append, [b.emit(ConcatOp, rows, b.unsqueeze(row, 0)).ssa])
    replace(stack, [retype(result, stacked)])
