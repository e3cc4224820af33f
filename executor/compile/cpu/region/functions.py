"""The native code of a `pir.function`. It is a region with another edge, which `ops/calls.py` describes."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator

from xdsl.ir import SSAValue

from pir.dialects.base import ViewOp
from pir.dialects.control import FunctionOp, WhileOp
from pir.dialects.shape import CheckOp, RefineOp, ReshapeOp, SqueezeOp, UnsqueezeOp
from pir.dialects.slicing import IndexOp
from pir.dialects.types import DType
from pir.executor.compile.cpu.emit.emitter import ArenaTakes
from pir.executor.compile.cpu.emit.shared import Shared
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.lanes.loops import lane_of
from pir.executor.compile.cpu.llvm.code import OPTIMISE, PTR, Val
from pir.executor.compile.cpu.ops import calls
from pir.executor.compile.cpu.ops.spread import END
from pir.executor.compile.cpu.region.control import (
    LINES_WITH_PRODUCTS,
    OPTIMISED_LINES,
    NativeCode,
    Region,
    RegionWriter,
    native_code,
)
from pir.executor.compile.cpu.region.lanes import LaneLoop
from pir.executor.compile.cpu.region.timing import TimedRegion, TimerTable
from pir.executor.compile.instructions import (
    CallInstruction,
    FunctionPlan,
    Instruction,
    InstructionList,
    NativeInstruction,
    OpInstruction,
    Plan,
    WhileInstruction,
    YieldInstruction,
)
from pir.passes.analysis.inplace import before_updates


class _Function(NativeInstruction):
    """All of a function. Its inputs die in it."""

    def __init__(self, plan: FunctionPlan) -> None:
        super().__init__(plan.op, plan.parameters, plan.results, plan.parameters, code=plan.body)
        self.plan = plan


class FunctionRegion(Region):
    def __init__(self, shared: Shared, name: str, arena_takes: ArenaTakes, function: NativeInstruction) -> None:
        assert isinstance(function, _Function)
        self._plan, self._words = function.plan, 0
        super().__init__(shared, name, arena_takes, function)

    def _parameter(self, dtype: DType) -> Val:
        arguments = self.f.arguments
        arguments.append(Val(self.f, f"%a{len(arguments)}", dtype))
        return arguments[-1]

    @functools.cached_property
    def _results(self) -> Val:
        return self._parameter(PTR)

    def _input(self, value: SSAValue) -> Operand:
        _ = self._results  # it comes first
        return calls.unpacked(value, self._plan, self._parameter)

    def _output(self, value: SSAValue) -> None:
        x = self.values[value]
        if isinstance(x, Tensor):
            self.let_go(x)
        for number in calls.packed(self, x, value, self._plan):
            self.f.store(self._results.at(self._words), number)
            self._words += 1

    def block(self, region: InstructionList) -> list[Operand]:
        if region is not self._plan.body:
            return super().block(region)
        _ = self._results
        self.inlines = self.is_small and self._plan.repeats
        results = super().block(region)
        self.op = self._plan.op
        self.poll(4 * len(region.instructions) + self.unmetered)
        return results

    def _while(self, instruction: WhileInstruction) -> list[Operand]:
        if instruction.op.parent_op() is self._plan.op:
            with lane_of(self._plan.op) as lane:
                if not isinstance(lane, str):
                    self.loop, end = self.loop or instruction.op, self.register(self._plan.parameters[END])
                    first, outer, self.inlines = self._yield(instruction.enter), self.inlines, self.is_small
                    results = LaneLoop(self, instruction, self.block, first, lane, end).write()
                    self.inlines = outer
                    return results
        return super()._while(instruction)


class TimedFunction(TimedRegion, FunctionRegion):
    def block(self, region: InstructionList) -> list[Operand]:
        """The readings of its caller go on in it."""
        return FunctionRegion.block(self, region) if region is self.whole.code else super().block(region)


def function_code(shared: Shared, plan: Plan, timers: TimerTable | None) -> list[NativeCode]:
    """It comes before the code of the regions, which need to know the functions' layouts."""
    write: RegionWriter = functools.partial(TimedFunction, timers) if timers else FunctionRegion
    functions = [function for function in plan.functions if function.is_native]
    if not functions:
        return []
    strided = _strided(shared, plan)
    for function in functions:
        function.strided = strided.intersection([*function.parameters, *function.results])
    for item in plan.walk():
        if isinstance(item, CallInstruction) and _repeats(item):
            item.function.repeats = True
    codes = [native_code(shared, _Function(function), function.symbol, write) for function in functions]
    for function, code in zip(functions, codes, strict=True):
        if function.repeats and not code.is_hot and code.lines < OPTIMISED_LINES:
            code.is_hot = True
            if code.lines < LINES_WITH_PRODUCTS:
                code.unit.functions[0].attributes += OPTIMISE
    return codes


def _repeats(call: Instruction) -> bool:
    op = call.op.parent_op()
    while op is not None and not isinstance(op, WhileOp | FunctionOp):
        op = op.parent_op()
    return op is not None


def _strided(shared: Shared, plan: Plan) -> set[SSAValue]:
    """The values that may not be row-major. The others are passed as if they were, and a wrong guess costs a copy."""
    pending = [*shared.strided, *(value for value in plan.inputs if shared.orders.get(value) is None)]
    follows: defaultdict[SSAValue, list[SSAValue]] = defaultdict(list)
    for item in plan.walk():
        for source, target in _layout_flows(item):
            follows[source].append(target)
        if isinstance(item, OpInstruction) and (item.grows or _may_leave_gaps(item)):
            pending += item.outputs
    found: set[SSAValue] = set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += follows[value]
    return found


def _may_leave_gaps(item: OpInstruction) -> bool:
    op = item.op
    if isinstance(op, IndexOp):
        return op.axis != 0
    return isinstance(op, ViewOp) and not isinstance(op, CheckOp | RefineOp | ReshapeOp | SqueezeOp | UnsqueezeOp)


def _layout_flows(item: Instruction) -> Iterator[tuple[SSAValue, SSAValue]]:
    """Pairs whose second value may have the strides of the first."""
    if isinstance(item, YieldInstruction):
        yield from zip(item.inputs, item.outputs, strict=True)
    elif isinstance(item, WhileInstruction):
        yield from _layout_flows(item.enter)
        yield from zip(item.carried, item.outputs, strict=True)
    elif isinstance(item, CallInstruction):
        yield from zip(item.inputs, item.function.parameters, strict=True)
        yield from zip(item.function.results, item.outputs, strict=True)
    elif isinstance(item, OpInstruction) and item.outputs:
        result = item.outputs[0]
        yield item.inputs[0] if isinstance(item.op, ViewOp) else before_updates(result), result
