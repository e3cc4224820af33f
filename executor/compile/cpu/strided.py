"""The values that may lie in a caller's array with any strides, and are written there.

They are those on the way from such an input to the output that is its new value. No other value takes that memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from xdsl.ir import SSAValue

from pir.dialects.base import Op
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.internal import FusedOp
from pir.dialects.shape import CheckOp, RefineOp
from pir.dialects.slicing import WriteOp
from pir.executor.compile.instructions import CallInstruction, OpInstruction, Plan, WhileInstruction, YieldInstruction


def strided_values(plan: Plan, written: Mapping[int, int]) -> set[SSAValue]:
    """`written` has the numbers of those inputs, with those of their outputs."""
    if not written:
        return set()
    steps = list(_steps(plan))
    from_inputs = _reached({plan.inputs[number] for number in written}, steps)
    to_outputs = _reached({plan.outputs[number] for number in written.values()}, [(y, x) for x, y in steps])
    return from_inputs & to_outputs


def _steps(plan: Plan) -> Iterator[tuple[SSAValue, SSAValue]]:
    """Each value with one that may take its memory and its strides over."""
    for item in plan.walk():
        if isinstance(item, YieldInstruction):
            yield from zip(item.inputs, item.outputs, strict=True)
        elif isinstance(item, WhileInstruction):
            yield from zip(item.enter.inputs, item.enter.outputs, strict=True)
            yield from zip(item.carried, item.outputs, strict=True)
        elif isinstance(item, CallInstruction):
            yield from zip(item.inputs, item.function.parameters, strict=True)
            yield from zip(item.function.results, item.outputs, strict=True)
        elif isinstance(item.op, CheckOp | RefineOp):
            yield item.inputs[0], item.outputs[0]
        elif isinstance(item, OpInstruction) and _writes_with_any_strides(item.op):
            for result, sources in zip(item.outputs, item.reuses, strict=True):
                yield from ((source, result) for source in sources)


def _writes_with_any_strides(op: Op) -> bool:
    if isinstance(op, FusedOp):
        return all(isinstance(member, ElementwiseOp) for member in op.members)
    return isinstance(op, ElementwiseOp | WriteOp)


def _reached(values: set[SSAValue], steps: list[tuple[SSAValue, SSAValue]]) -> set[SSAValue]:
    following: dict[SSAValue, list[SSAValue]] = {}
    for source, target in steps:
        following.setdefault(source, []).append(target)
    pending = list(values)
    while pending:
        new = set(following.get(pending.pop(), ())) - values
        values |= new
        pending += new
    return values
