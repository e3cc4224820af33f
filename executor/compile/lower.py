"""A module and its liveness to an instruction list."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from xdsl.ir import Block, SSAValue

from pir.dialects.base import LiteralOp, Op, ops_of
from pir.dialects.building.graph import set_hint
from pir.dialects.control import IfOp, TerminatorOp, WhileOp
from pir.dialects.effects import SendOp
from pir.dialects.program import Module
from pir.executor.compile.instructions import (
    IfInstruction,
    Instruction,
    InstructionList,
    OpInstruction,
    Plan,
    SendInstruction,
    Values,
    WhileInstruction,
    YieldInstruction,
)
from pir.passes.analysis.inplace import grows, reusable
from pir.passes.analysis.liveness import Liveness


def lower(module: Module, inplace: bool, overwrites: Collection[Op] = ()) -> Plan:
    returned = module.op.end.operands
    outputs = _stand_ins(returned, [f"out{i}" for i in range(len(returned))])
    lowering = _Lowering(Liveness(module.body), inplace, overwrites)
    return Plan(module.body.args, outputs, lowering.block(module.body, outputs))


def _stand_ins(like: Values, names: Sequence[str]) -> Values:
    """Values for the slots that the IR has no name for."""
    values = Block(arg_types=[value.type for value in like]).args
    for value, name in zip(values, names, strict=True):
        set_hint(value, name)
    return values


class _Lowering:
    def __init__(self, liveness: Liveness, inplace: bool, overwrites: Collection[Op]) -> None:
        self.liveness, self.inplace, self.overwrites = liveness, inplace, overwrites

    def block(self, block: Block, targets: Values) -> InstructionList:
        instructions = [self.op(op, targets) for op in ops_of(block) if not isinstance(op, LiteralOp)]
        return InstructionList(self.liveness.on_entry[block], instructions)

    def op(self, op: Op, targets: Values) -> Instruction:
        inputs: list[SSAValue] = list(op.operands)
        releases = self.liveness.after[op]
        if isinstance(op, TerminatorOp):
            return YieldInstruction(op, inputs, targets, releases)
        if isinstance(op, SendOp):
            return SendInstruction(op, inputs, (), releases, op.form)
        if isinstance(op, IfOp):
            branches = [self.block(block, op.results) for block in op.blocks]
            return IfInstruction(op, inputs, op.results, releases, branches=branches)
        if isinstance(op, WhileOp):
            state = [*_stand_ins(inputs[:1], ["again"]), *op.body.args]
            enter = YieldInstruction(op, inputs, state, self.liveness.moved[op])
            return WhileInstruction(op, inputs, op.results, releases, enter=enter, body=self.block(op.body, state))
        dying = set(releases) if self.inplace else set()
        growing = grows(op) and inputs[0] in dying
        return OpInstruction(op, inputs, op.results, releases, reusable(op, dying), growing, op in self.overwrites)
