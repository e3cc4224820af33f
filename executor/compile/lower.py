"""A module and its liveness to an instruction list."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from xdsl.ir import Block, SSAValue

from pir.dialects.base import LiteralOp, Op, ops_of
from pir.dialects.building.graph import set_hint
from pir.dialects.calls import CallOp, functions_in
from pir.dialects.control import FunctionOp, IfOp, TerminatorOp, WhileOp
from pir.dialects.effects import SendOp
from pir.dialects.program import Module
from pir.executor.compile.instructions import (
    CallInstruction,
    FunctionPlan,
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
    functions = {key: FunctionPlan(op, f"function{i}") for i, (key, op) in enumerate(functions_in(module.body).items())}
    lowering = _Lowering(Liveness(module.body), inplace, overwrites, functions)
    for function in functions.values():
        function.body = lowering.block(function.op.body, function.results)
    return Plan(module.body.args, outputs, lowering.block(module.body, outputs), [*functions.values()])


def _stand_ins(like: Values, names: Sequence[str]) -> Values:
    """Values for the slots that the IR has no name for."""
    values = Block(arg_types=[value.type for value in like]).args
    for value, name in zip(values, names, strict=True):
        set_hint(value, name)
    return values


class _Lowering:
    def __init__(
        self, liveness: Liveness, inplace: bool, overwrites: Collection[Op], functions: Mapping[str, FunctionPlan]
    ) -> None:
        self.liveness, self.inplace, self.overwrites, self.functions = liveness, inplace, overwrites, functions

    def block(self, block: Block, targets: Values) -> InstructionList:
        instructions = [self.op(op, targets) for op in ops_of(block) if not isinstance(op, LiteralOp | FunctionOp)]
        return InstructionList(self.liveness.on_entry[block], instructions)

    def op(self, op: Op, targets: Values) -> Instruction:
        inputs: list[SSAValue] = list(op.operands)
        releases = self.liveness.after[op]
        if isinstance(op, TerminatorOp):
            return YieldInstruction(op, inputs, targets, releases)
        if isinstance(op, SendOp):
            return SendInstruction(op, inputs, op.results, releases, op.form, op.reply)
        if isinstance(op, IfOp):
            branches = [self.block(block, op.results) for block in op.blocks]
            return IfInstruction(op, inputs, op.results, releases, branches=branches)
        if isinstance(op, WhileOp):
            state = [*_stand_ins(inputs[:1], ["again"]), *op.body.args]
            enter = YieldInstruction(op, inputs, state, self.liveness.moved[op])
            return WhileInstruction(op, inputs, op.results, releases, enter=enter, body=self.block(op.body, state))
        if isinstance(op, CallOp):
            reuses = reusable(op, ())
            return CallInstruction(op, inputs, op.results, releases, reuses, function=self.functions[op.callee])
        dying = set(releases) if self.inplace else set()
        growing = grows(op) and inputs[0] in dying
        return OpInstruction(op, inputs, op.results, releases, reusable(op, dying), growing, op in self.overwrites)
