"""Moves work into the only branch that uses it."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import cast

from xdsl.ir import Block, SSAValue

from pir.dialects.base import LiteralOp, Op, ViewOp, ops_of
from pir.dialects.constant import is_literal
from pir.dialects.control import IfOp, block_of, has_effects, is_control, reads
from pir.dialects.program import Module
from pir.dialects.shape import MeasureOp
from pir.dialects.types import ArrayType
from pir.passes.analysis.cost import SMALL, allocates, estimated_bytes, result_bytes
from pir.passes.analysis.inplace import is_part_of_written
from pir.passes.base import ProgramPass
from pir.passes.rewrite import ancestor_in, base_of, move_before


@dataclass(frozen=True)
class SinkPass(ProgramPass):
    """Moves each op into the only branch that uses it, unless that would hold more memory until then.

    Without `outermost`, the ops of the program's own block stay, since only there can they be planned for a memory limit.
    """

    name = "pir-sink"
    outermost: bool = True

    def run(self, module: Module) -> None:
        regions = [block for op in ops_of(module.body) if is_control(op) for block in op.blocks]
        for block in [module.body] if self.outermost else regions:
            _sink(block, module.body)


def _sink(block: Block, root: Block) -> None:
    ops = ops_of(block)
    if any(isinstance(op, IfOp) for op in ops) and (targets := _targets(block, ops, ())):
        for op, branch in _targets(block, ops, _costly(block, ops, targets, root)).items():
            move_before(op, cast(Op, branch.first_op))
    for op in ops_of(block):
        for inner in op.blocks if is_control(op) else ():
            _sink(inner, root)


def _targets(block: Block, ops: list[Op], staying: Collection[Op]) -> dict[Op, Block]:
    """The branch for each op that can move, from the last op to the first."""
    targets: dict[Op, Block] = {}

    def target_of(user: Op) -> Block | None:
        region = None
        while user.parent is not block:
            region, user = user.parent, cast(Op, user.parent_op())
        return targets.get(user) or (region if isinstance(user, IfOp) else None)

    effect_follows = False
    for op in reversed(ops):
        if has_effects(op):
            effect_follows = True
        elif not (isinstance(op, LiteralOp | MeasureOp) or op in staying or (effect_follows and op.can_fail())):
            found = {target_of(cast(Op, use.operation)) for result in op.results for use in result.uses}
            if len(found) == 1 and (branch := found.pop()) is not None:
                targets[op] = branch
    return targets


def _costly(block: Block, ops: list[Op], targets: dict[Op, Block], root: Block) -> set[Op]:
    """The ops whose operands, held until the branch, would weigh more than their results do."""
    position = {op: index for index, op in enumerate(ops)}
    allocations = [0]
    for op in ops:
        allocations.append(allocations[-1] + (op not in targets and allocates(op)))
    last_uses: dict[SSAValue, int] = {}

    def held_longer(value: SSAValue, until: int) -> float:
        base = base_of(value)
        if is_literal(base) or base.owner is root:
            return 0
        if block_of(value) is block:
            if value not in last_uses:
                last_uses[value] = max(position[ancestor_in(block, use.operation)] for use in value.uses)
            if last_uses[value] >= until:
                return 0
        return math.inf if isinstance(value.type, ArrayType) else estimated_bytes(base)

    costly: set[Op] = set()
    held: dict[object, float] = {}
    for op in reversed(targets):
        until, values = position[cast(Op, targets[op].parent_op())], reads(op)
        weight = sum(held_longer(value, until) for value in values if value.owner not in held)
        weight += max((held[value.owner] for value in values if value.owner in held), default=0)
        crosses = allocations[until] > allocations[position[op] + 1]
        is_free = isinstance(op, ViewOp) and not is_part_of_written(op)
        if crosses and weight > result_bytes(op) + SMALL and not is_free:
            costly.add(op)
        else:
            held[op] = weight
    return costly
