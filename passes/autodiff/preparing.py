"""What is done to a program before it is differentiated."""

from __future__ import annotations

from typing import cast

from xdsl.ir import Block

from pir.base.dtypes import is_inexact
from pir.dialects.array import ArrayAppendOp, ArrayCreateOp, ArrayLengthOp, ArrayWriteOp
from pir.dialects.base import LiteralOp, Op, ViewOp, ops_of
from pir.dialects.bits import EntropyOp
from pir.dialects.constant import WeightOp
from pir.dialects.control import WhileOp, block_of, walk
from pir.dialects.maps import LaneOp
from pir.dialects.patterns import Simplify
from pir.dialects.program import Module
from pir.dialects.shape import BroadcastOp, ReshapeOp, SqueezeOp, UnsqueezeOp
from pir.dialects.slicing import WriteOp
from pir.dialects.types import type_of
from pir.passes.autodiff.flow import counter_step, following, initial, is_zero, loop_around
from pir.passes.expand import ExpandComposite
from pir.passes.join_scatters import JoinScattersPass
from pir.passes.rewrite import move_before, replace


def prepare(module: Module) -> None:
    """The rewrites that a backward pass needs, or that make it cheaper."""
    for op in walk(module.body):
        if isinstance(op, LaneOp):  # a loop that fills a tape runs in order, and its counter must be plain to see
            replace(op, op.operands)
    definitions = ExpandComposite(module, lambda op: not _needs_its_definition(op))
    while definitions.apply(module.op):
        pass
    _JoinWrites(module).apply(module.op)
    JoinScattersPass().run(module)
    gather_literals(module)
    _hoist_views(module)
    _find_appends(module)


class _JoinWrites(Simplify):
    """In a loop, a view that is changed and put back becomes one write, whose gradient is that of the changed part."""

    def matches(self, op: Op) -> bool:
        return isinstance(op, WriteOp) and loop_around(op.parent) is not None


def _needs_its_definition(op: Op) -> bool:
    """Whether a composite op has no gradient but that of the ops which define it."""
    return type(op).vjp is Op.vjp and not op.FLAT and any(is_inexact(type_of(x).dtype) for x in op.results)


def gather_literals(module: Module) -> None:
    """Puts constants and weights first in the program, where the backward pass sees them, and each weight once.

    The run's entropy goes there too: a loop that runs again must draw the same numbers.
    """
    weights: dict[str, WeightOp] = {}
    first = next(op for op in ops_of(module.body) if not isinstance(op, LiteralOp | EntropyOp))
    for op in list(walk(module.body)):
        if isinstance(op, WeightOp) and weights.setdefault(op.key, op) is not op:
            weights[op.key].trainable |= op.trainable
            replace(op, weights[op.key].results)
        elif isinstance(op, LiteralOp | EntropyOp):
            move_before(op, first)


def _hoist_views(module: Module) -> None:
    """Moves views of a loop's captures out of it. The gradient of `xs.T[i]` then costs a row a trip, not all of `xs`."""
    for loop in reversed([op for op in walk(module.body) if isinstance(op, WhileOp)]):
        for op in ops_of(loop.body):
            movable = isinstance(op, ViewOp) and not isinstance(op, BroadcastOp) and not op.BARRIER
            if movable and all(block_of(value) is not loop.body for value in op.operands) and not op.can_fail():
                move_before(op, loop)


def _find_appends(module: Module) -> None:
    """Makes an append of each write that is always just past the end, so that no run has to ask what it overwrote."""
    for op in walk(module.body):
        if isinstance(op, ArrayWriteOp) and _is_past_the_end(op):
            append = ArrayAppendOp.make(op.operands[:2], at=op.place)
            cast(Block, op.parent).insert_op_before(append, op)
            replace(op, append.results)


def _is_past_the_end(op: ArrayWriteOp) -> bool:
    """Whether the position is the array's length, or counts the trips of a loop that adds one element on each."""
    array, _, position = op.operands
    while isinstance(position.owner, ReshapeOp | SqueezeOp | UnsqueezeOp):
        position = position.owner.operands[0]
    if isinstance(position.owner, ArrayLengthOp):
        return position.owner.operands[0] is array
    if not (isinstance(loop := op.parent_op(), WhileOp) and array.owner is position.owner is loop.body):
        return False
    items, counter = map(loop.body.args.index, (array, position))
    from_empty = isinstance(initial(loop, items).owner, ArrayCreateOp) and following(loop, items) is op.result
    return from_empty and is_zero(initial(loop, counter)) and counter_step(loop, counter) == 1
