"""Moves what is the same on every trip out of a loop, where holding the result for the whole loop is worth it."""

from __future__ import annotations

from xdsl.ir import SSAValue

from pir.dialects.base import LiteralOp, Op, ViewOp, ops_of
from pir.dialects.constant import constant_of, is_literal
from pir.dialects.control import WhileOp, block_of, has_effects, walk
from pir.dialects.program import Module
from pir.dialects.types import tensor_type
from pir.passes.analysis.cost import estimated_bytes, result_bytes, worth_keeping
from pir.passes.base import ProgramPass
from pir.passes.rewrite import is_movable, move_before


class LICMPass(ProgramPass):
    """Moves work that is the same on every trip out of its loop."""

    name = "pir-licm"

    def run(self, module: Module) -> None:
        for loop in reversed([op for op in walk(module.body) if isinstance(op, WhileOp)]):  # inner loops first
            _hoist(loop)


def _invariants(loop: WhileOp) -> list[Op]:
    """The ops that may run before the loop. One that can fail may only if the loop is sure to run, and no effect comes first."""
    condition = constant_of(loop.operands[0])
    runs = condition is not None and condition.item()
    found: dict[Op, None] = {}
    for op in ops_of(loop.body):
        runs = runs and not has_effects(op)
        fixed = all(block_of(value) is not loop.body or value.owner in found for value in op.operands)
        if fixed and is_movable(op) and (runs or not op.can_fail()):
            found[op] = None
    return list(found)


def _pays(op: Op, loop: WhileOp) -> bool:
    """Whether the results of `op` may be held for the whole loop."""
    if isinstance(op, ViewOp):  # a view costs next to nothing, and generated code gains from seeing its strides
        return tensor_type(op.result).size == 1 and block_of(op.operands[0]) is not loop.body
    if isinstance(op, LiteralOp) or worth_keeping(op):
        return True
    made = [v for v in op.operands if isinstance(v.owner, Op) and not is_literal(v) and not isinstance(v.owner, ViewOp)]
    freed = [v for v in made if v.has_one_use() and block_of(v) is loop.parent]
    return sum(map(estimated_bytes, freed)) >= result_bytes(op)


def _hoist(loop: WhileOp) -> None:
    invariants = _invariants(loop)
    leaving: set[Op] = set()
    gone: set[Op] = set()
    """The ops that leave no copy behind. A large value that both sides need is computed on both."""
    for op in reversed(invariants):
        users = [use.operation for result in op.results for use in result.uses]
        pays = _pays(op, loop)
        if pays or not leaving.isdisjoint(users):
            leaving.add(op)
            if pays or gone.issuperset(users):
                gone.add(op)
    outside: dict[SSAValue, SSAValue] = {}
    for op in invariants:
        if op in gone:
            op.operands = [outside.get(value, value) for value in op.operands]
            move_before(op, loop)
        elif op in leaving:
            assert loop.parent is not None
            loop.parent.insert_op_before(op.clone(outside), loop)
