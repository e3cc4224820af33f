"""Writes a position in a loop as a multiple of the loop's counter, plus what lies between two bounds on every trip."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import BlockArgument, SSAValue

from pir.dialects.base import static_size
from pir.dialects.constant import is_literal
from pir.dialects.control import WhileOp, terminator
from pir.dialects.elementwise import AddOp, MulOp, SubOp
from pir.dialects.logic import LessOp
from pir.dialects.maps import LaneOp
from pir.dialects.shape import CheckOp
from pir.dialects.sizes import known
from pir.dialects.types import SIZE, type_of

Sum = dict[tuple[SSAValue, ...], int]
"""The factor of each product of values. The empty product is 1."""
MOST_DEPTH = 8
MOST_FACTORS = 3


class Position(NamedTuple):
    """`scale` times the counter, plus `offset`, plus a multiple of the counter of each of some inner loops."""

    scale: Sum
    offset: Sum
    inner: dict[BlockArgument, Sum]


def is_outside(value: SSAValue, loop: WhileOp) -> bool:
    return is_literal(value) or not loop.is_ancestor(value.owner)


def position_of(value: SSAValue, loop: WhileOp, counter: SSAValue) -> Position | None:
    terms, found = _expanded(value, loop), Position({}, {}, {})
    if terms is None:
        return None
    for product, factor in terms.items():
        varying = [x for x in product if not is_outside(x, loop)]
        fixed = tuple(x for x in product if x not in varying)
        if len(varying) > 1 or len(product) > MOST_FACTORS or abs(factor) >= 1 << 31:
            return None
        if not varying:
            found.offset[fixed] = factor
        elif varying[0] is counter:
            found.scale[fixed] = factor
        elif isinstance(varying[0], BlockArgument) and (bounds := counter_bounds(varying[0])):
            if not all(is_outside(x, loop) for x in bounds):
                return None
            found.inner.setdefault(varying[0], {})[fixed] = factor
        else:
            return None
    return found


def counter_bounds(counter: BlockArgument) -> tuple[SSAValue, SSAValue] | None:
    """The start and the limit of a loop that counts by 1, and ends only at its limit."""
    loop = counter.block.parent_op()
    if not isinstance(loop, WhileOp):
        return None
    condition, *yielded = terminator(loop.body).operands
    test, following = condition.owner, yielded[counter.index]
    if not (isinstance(test, LessOp) and test.x is following and is_outside(test.y, loop)):
        return None
    return (loop.operands[1 + counter.index], test.y) if _expanded(following, loop) == {(counter,): 1, (): 1} else None


def _expanded(value: SSAValue, loop: WhileOp, depth: int = MOST_DEPTH) -> Sum | None:
    op = value.owner
    if type_of(value) != SIZE or not depth:
        return None
    if known(number := static_size(value)):
        return {(): number} if number else {}
    if isinstance(op, LaneOp | CheckOp) and not is_outside(value, loop):
        return _expanded(op.x, loop, depth)
    if is_outside(value, loop) or not isinstance(op, AddOp | SubOp | MulOp):
        return {(value,): 1}
    x, y = (_expanded(operand, loop, depth - 1) for operand in op.operands)
    if x is None or y is None:
        return None
    if isinstance(op, MulOp):
        terms = [(p + q, m * n) for p, m in x.items() for q, n in y.items()]
    else:
        terms = [*x.items(), *((q, n if isinstance(op, AddOp) else -n) for q, n in y.items())]
    total: Sum = {}
    for product, factor in terms:
        total[product] = total.get(product, 0) + factor
    return {product: factor for product, factor in total.items() if factor}
