"""Which operands an op may overwrite.

This finds the candidates: operands that die at the op, and whose type could be the result's. The run decides,
since only it knows whether anything else shares the buffer, and whether dynamic shapes match.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from pir.dialects.base import Op, TensorOp, ViewOp
from pir.dialects.control import IfOp, WhileOp, YieldOp, terminator
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.internal import FusedOp, UnpinOp
from pir.dialects.reduce import ReduceOp
from pir.dialects.shape import CheckOp, RefineOp
from pir.dialects.slicing import ConcatOp, PadOp, WriteOp
from pir.dialects.types import tensor_type
from pir.passes.rewrite import base_of

_KEEPERS = (RefineOp, CheckOp, WriteOp)


def reusable(op: Op, dying: Collection[SSAValue]) -> list[list[SSAValue]]:
    """For each result, the operands whose memory it may take, the best first."""
    if not isinstance(op, TensorOp):
        return [[] for _ in op.results]
    candidates = [value for value in dict.fromkeys(_overwritable(op)) if value in dying]
    # A reduction's result may have the shape of an operand without lining up with it.
    sources = op.outputs if isinstance(op, FusedOp) else op.results
    return [
        [value for value in candidates if _could_match(value, result) and not isinstance(source.owner, ReduceOp)]
        for result, source in zip(op.results, sources, strict=True)
    ]


def _overwritable(op: TensorOp) -> Sequence[SSAValue]:
    """The operands of which the kernel reads each element before it writes the same position, and never after."""
    if isinstance(op, ElementwiseOp):
        return op.operands[op.REUSES]
    if not isinstance(op, FusedOp):
        safe = list(op.operands[op.REUSES])
        return [value for value in safe if list(op.operands).count(value) == safe.count(value)]
    if any(isinstance(member, PadOp) for member in op.members):
        return []
    pairs = list(zip(op.operands, op.body.args, strict=True))
    unsafe = {
        outer for outer, inner in pairs for use in inner.uses if not isinstance(use.operation, ElementwiseOp | ReduceOp)
    }
    return [outer for outer, _ in pairs if outer not in unsafe]


def _could_match(operand: SSAValue, result: SSAValue) -> bool:
    a, b = tensor_type(operand), tensor_type(result)
    if a.dtype != b.dtype or not (a.ranked and b.ranked) or len(a.shape) != len(b.shape):
        return False
    return all(m is None or n is None or m == n for m, n in zip(a.shape, b.shape, strict=True))


def before_updates(value: SSAValue) -> SSAValue:
    """The value whose memory and strides `value` may have kept, through checks and updates in place."""
    while isinstance(value.owner, _KEEPERS):
        value = value.owner.operands[0]
    return value


def is_part_of_written(op: Op) -> bool:
    """Whether `op` views a part of a tensor that is written, or that goes into a loop. Such a view should not linger."""
    if not (isinstance(op, ViewOp) and op.NARROWS):
        return False
    uses = base_of(op.result).uses
    return any(isinstance(x.operation, WhileOp) or (isinstance(x.operation, WriteOp) and x.index == 0) for x in uses)


def always_copies(op: UnpinOp) -> bool:
    """Whether to copy a view whatever its size: its base is about to be written, and would else be copied whole."""
    return isinstance(view := op.x.owner, Op) and is_part_of_written(view)


def versions(loop: WhileOp, index: int) -> set[SSAValue] | None:
    """All that a loop value is on its way round the loop, if nothing but writes change it. It then keeps its shape."""
    found: set[SSAValue] = {loop.body.args[index]}
    pending = [terminator(loop.body).operands[1 + index]]
    while pending:
        if (value := pending.pop()) in found:
            continue
        found.add(value)
        op = value.owner.parent_op() if isinstance(value, BlockArgument) else value.owner
        if op is loop or not loop.is_ancestor(value.owner):
            return None
        if isinstance(op, _KEEPERS):
            pending.append(op.operands[0])
        elif isinstance(op, IfOp) and isinstance(value, OpResult):
            pending += (terminator(block).operands[value.index] for block in op.blocks)
        elif isinstance(op, WhileOp) and isinstance(value, OpResult | BlockArgument):
            pending += (source.operands[1 + value.index] for source in (op, terminator(op.body)))
            pending += op.body.args[value.index], op.results[value.index]
        else:
            return None
    return found


def is_written_in_place(loop: WhileOp, index: int) -> bool:
    """Whether the loop writes into this loop value, and lets nothing else hold on to its block."""
    found = versions(loop, index)
    if found is None or not any(isinstance(value.owner, WriteOp) for value in found):
        return False
    pending = list(found)
    while pending:
        for use in pending.pop().uses:
            user = use.operation
            if isinstance(user, ViewOp):
                if use.index == 0 and user.result not in found and tensor_type(user.result).size != 1:
                    pending.append(user.result)
            elif isinstance(user, YieldOp | WhileOp):
                if _receiver(user, use.index) not in found:
                    return False
            elif not (isinstance(user, TensorOp) or (isinstance(user, UnpinOp) and always_copies(user))):
                return False
    return True


def _receiver(user: YieldOp | WhileOp, index: int) -> SSAValue | None:
    owner = user if isinstance(user, WhileOp) else user.parent_op()
    if isinstance(owner, WhileOp):
        return owner.body.args[index - 1] if index else None
    return owner.results[index] if owner else None


def grows(op: Operation) -> bool:
    """Whether `op` extends a loop value for the next trip, as a KV cache does. Its result then gets room to spare."""
    if not isinstance(op, ConcatOp) or list(op.operands).count(op.operands[0]) > 1:
        return False
    pending, seen = [op.result], set()
    while pending:
        value: SSAValue = pending.pop()
        for use in value.uses:
            user, parent = use.operation, use.operation.parent_op()
            if isinstance(user, YieldOp) and isinstance(parent, WhileOp):
                # A preallocated cache has a static length, and is extended by nothing.
                sized = op.result if isinstance(op.operands[0], BlockArgument) else op.operands[0]
                return tensor_type(sized).shape[op.axis] is None
            if isinstance(user, YieldOp) and isinstance(parent, IfOp):
                later = parent.results[use.index]
            elif use.index == 0 and (isinstance(user, _KEEPERS) or isinstance(user, ConcatOp) and user.axis == op.axis):
                later = user.result
            else:
                continue
            if later not in seen:
                seen.add(later)
                pending.append(later)
    return False
