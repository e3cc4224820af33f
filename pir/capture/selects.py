"""Makes as little of an If as will do, of two traced paths.

    %m = pir.if %c { %a = pir.mul %x, %y; yield %a } else { %b = pir.mul %x, %y; %d = pir.neg %b; yield %d }
becomes
    %a = pir.mul %x, %y; %d = pir.neg %a; %m = pir.select %c, %a, %d
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from pir.base.dtypes import kind_of
from pir.building.builder import Builder
from pir.dialects.base import Op, ops_of
from pir.dialects.building.value import Value
from pir.dialects.control import IfOp, YieldOp, block_of, terminator
from pir.dialects.elementwise import AddOp, CastOp, ElementwiseOp, NegOp, SubOp
from pir.dialects.logic import NotOp, SelectOp
from pir.dialects.types import BOOL, TensorType, type_of

MOST_WASTED = 8
"""How many ops on scalars may run on a path that does not need them, to save a branch."""
_LINEAR = (AddOp, SubOp, NegOp, CastOp, SelectOp)
"""They pass a gradient of zero on as zero. Others may make NaN of it, as the root of a negative number does."""


def chosen(condition: Value, x: Value, y: Value) -> Value:
    """`x if condition else y`, for two scalars of one dtype."""
    if x.ssa is y.ssa:
        return x
    if condition.const is not None:
        return x if condition.const else y
    if x.dtype == BOOL and x.const is not None and y.const is not None:
        return condition if x.const else ~condition
    return condition.builder.emit(SelectOp, condition, x, y)


def implied(condition: Value, truth: bool, depth: int = 8) -> dict[SSAValue, bool]:
    """What is known where `condition` has this truth, as far as `not`, `and` and `or` tell."""
    facts = {condition.ssa: truth}
    if depth and isinstance(condition.op, NotOp):
        facts |= implied(condition.source(0), not truth, depth - 1)
    elif depth and isinstance(condition.op, SelectOp):
        inner, x, y = map(condition.source, range(3))
        for side, taken, other in ((True, x, y), (False, y, x)):
            if other.const is not None and bool(other.const) != truth:
                facts |= implied(inner, side, depth - 1) | implied(taken, truth, depth - 1)
    return facts


def results_of(b: Builder, condition: Value, blocks: Sequence[Block]) -> list[Value]:
    """What an If with these regions would give."""
    _share_beginning(b, *blocks)
    ends = [terminator(block) for block in blocks]
    pairs = list(zip(ends[0].operands, ends[1].operands, strict=True))
    differing = list(dict.fromkeys(pair for pair in pairs if pair[0] is not pair[1]))
    rest = [op for block in blocks for op in ops_of(block)[:-1]]
    for block, end in zip(blocks, ends, strict=True):
        block.erase_op(end)
    scalars = all(_is_scalar(x) for pair in differing for x in pair)
    if scalars and len(rest) <= MOST_WASTED and all(map(_is_harmless, rest)):
        move_out(b, rest)
        merged = {pair: chosen(condition, *b.wrap(pair)) for pair in differing}
    else:
        merged = {pair: chosen(condition, *b.wrap(pair)) for pair in differing if _are_flags(b, pair, blocks)}
        yielded = [pair for pair in differing if pair not in merged]
        for side, block in enumerate(blocks):
            block.add_op(YieldOp.make([pair[side] for pair in yielded], at=b.place))
        merged.update(zip(yielded, b.insert(IfOp.make([condition.ssa], at=b.place, blocks=blocks)), strict=True))
    return [merged[pair] if pair in merged else b.wrap(pair)[0] for pair in pairs]


def _share_beginning(b: Builder, first: Block, second: Block) -> None:
    """Moves out the ops that both paths begin with."""
    for op, twin in zip(ops_of(first)[:-1], ops_of(second)[:-1], strict=False):
        alike = type(op) is type(twin) and op.properties == twin.properties and op.result_types == twin.result_types
        if not alike or op.regions or op.BARRIER or tuple(op.operands) != tuple(twin.operands):
            return
        if (op.place.file, op.place.line) != (twin.place.file, twin.place.line) and (op.EFFECT or op.can_fail()):
            return  # an error names the line of the path that was taken
        move_out(b, [op])
        for result, copy in zip(op.results, twin.results, strict=True):
            copy.replace_all_uses_with(result)
        second.erase_op(twin)


def move_out(b: Builder, ops: Sequence[Op]) -> None:
    for op in ops:
        op.detach()
        b.insert(op)


def _is_scalar(x: SSAValue) -> bool:
    type_ = type_of(x)
    return isinstance(type_, TensorType) and type_.ranked and not type_.shape


def _is_harmless(op: Op) -> bool:
    if not isinstance(op, ElementwiseOp) or not _is_scalar(op.result) or op.can_fail():
        return False
    return isinstance(op, _LINEAR) or kind_of(type_of(op.result).dtype) in "biu"


def _are_flags(b: Builder, pair: Sequence[SSAValue], blocks: Sequence[Block]) -> bool:
    """Whether these are True and False, so that the condition itself tells which is meant."""
    if any(block_of(x) in blocks or not _is_scalar(x) for x in pair):
        return False
    return all(x.dtype == BOOL and x.const is not None for x in b.wrap(pair))
