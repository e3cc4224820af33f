"""The function that runs a whole program with no interpreter: it calls the program's native functions in turn."""

from __future__ import annotations

from collections.abc import Sequence

from pir.dialects.types import I64, ArrayType
from pir.executor.abi import Context, Outcome
from pir.executor.artifact import MAIN
from pir.executor.compile.cpu.llvm.code import PTR, Function, Unit
from pir.executor.compile.cpu.region.segments import wrapped
from pir.executor.compile.cpu.table import can_hold
from pir.executor.compile.instructions import InstructionList, NativeInstruction, Plan, SendInstruction


def whole_program(plan: Plan) -> list[NativeInstruction] | None:
    """Native instructions for all of a plan, if it can do without the interpreter. A host gives and takes only tensors."""
    *body, end = plan.body.instructions
    natives = [item for item in body if type(item) is NativeInstruction]
    sent = [x for item in plan.body.walk() if isinstance(item, SendInstruction) for x in item.inputs]
    crossing = [*plan.inputs, *end.inputs, *plan.outputs, *sent]
    if len(natives) < len(body) or not all(can_hold(x) and not isinstance(x.type, ArrayType) for x in crossing):
        return None
    if unused := plan.body.on_entry:
        natives.insert(0, NativeInstruction(end.op, unused, [], unused, code=InstructionList(unused, [])))
    return [*natives, wrapped([end])]


def main_unit(functions: Sequence[str]) -> Unit:
    """After a pause, or a failure for lack of stack, it goes on with the function that it was at."""
    f = Function(Unit(), MAIN, [PTR, PTR, PTR], I64)
    state = f.arguments[0].record(Context)
    first = state.step
    for number, name in enumerate(functions):
        with f.when(first <= number):
            state.step = number
            outcome = f.call(name, I64, *f.arguments)
            f.leave_if(outcome != Outcome.FINISHED, outcome)
    f.leave(Outcome.FINISHED)
    return f.unit
