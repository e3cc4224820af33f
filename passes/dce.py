"""Removes what neither the outputs nor an effect depend on: ops, results, loop values, parameters, and weights."""

from __future__ import annotations

from collections import defaultdict

from xdsl.ir import Block, BlockArgument, Operation, OpResult, SSAValue

from pir.dialects.base import Op, ops_of
from pir.dialects.calls import CallOp, calls_by_callee, functions_in
from pir.dialects.constant import WeightOp
from pir.dialects.control import FunctionOp, IfOp, WhileOp, is_control, terminator, walk
from pir.dialects.linking import drop_parameters, gather_functions
from pir.dialects.program import Module
from pir.dialects.shape import DimOp
from pir.passes.base import ProgramPass
from pir.passes.rewrite import erase, keep_results


class DCEPass(ProgramPass):
    """Removes unused ops, results, loop values, parameters and weights."""

    name = "pir-dce"

    def run(self, module: Module) -> None:
        effects = _with_effects(module.body)
        live, keys = _live_values(module, effects), set[str]()
        functions, calls = functions_in(module.body), calls_by_callee(module.body)
        for key, function in functions.items():
            drop_parameters(function, calls[key], [x.index for x in function.body.args if x not in live])
            kept = [result.index for result in function.results if result in live]
            for op in (function, *calls[key]):
                keep_results(op, kept)
        _sweep(module.body, live, effects, keys)
        if functions:
            gather_functions(module.body)
        for key in module.weights.keys() - keys:
            del module.weights[key]


def _with_effects(root: Block) -> set[Operation]:
    """The ops that have an effect, and each If and While around one."""
    found: set[Operation] = set()
    for op in walk(root):
        inner: Operation | None = op if op.EFFECT else None
        while inner is not None and inner not in found:
            found.add(inner)
            inner = parent if is_control(parent := inner.parent_op()) else None
    return found


def read_values(module: Module) -> set[SSAValue]:
    """The live values, less those that are only measured."""
    return _live_values(module, _with_effects(module.body), DimOp)


def _live_values(module: Module, effects: set[Operation], ignored: type[Op] | tuple[()] = ()) -> set[SSAValue]:
    """Works back from the outputs, so a loop value that feeds only itself is found dead."""
    live: set[SSAValue] = set()
    visited: set[Op] = set()
    pending: list[SSAValue] = list(module.op.end.operands)
    functions = functions_in(module.body)
    made: defaultdict[str, set[CallOp]] = defaultdict(set)
    """The calls of each function that stay."""

    def keep(call: CallOp) -> None:
        made[call.callee].add(call)
        parameters = functions[call.callee].body.args
        pending.extend(x for x, parameter in zip(call.operands, parameters, strict=True) if parameter in live)

    for effect in effects:
        if isinstance(effect, CallOp):
            keep(effect)
            continue
        pending += effect.operands[:1] if is_control(effect) else effect.operands
        if isinstance(effect, WhileOp):
            pending.append(terminator(effect.body).operands[0])
    while pending:
        if (value := pending.pop()) in live:
            continue
        live.add(value)
        assert isinstance(value, OpResult | BlockArgument)
        op, index = value.op if isinstance(value, OpResult) else value.block.parent_op(), value.index
        if isinstance(op, WhileOp):
            pending.append(op.results[index])
            for source in (op, terminator(op.body)):
                pending += source.operands[0], source.operands[1 + index]
        elif isinstance(op, IfOp):
            pending += op.operands[0], *(terminator(block).operands[index] for block in op.blocks)
        elif isinstance(op, CallOp):
            keep(op)
            pending.append(functions[op.callee].results[index])
        elif isinstance(op, FunctionOp) and isinstance(value, OpResult):
            pending.append(terminator(op.body).operands[index])
        elif isinstance(op, FunctionOp):
            pending += (call.operands[index] for call in made[op.key])
        elif isinstance(op, Op) and op not in visited and not isinstance(op, ignored):
            visited.add(op)
            pending += op.operands
    return live


def _sweep(block: Block, live: set[SSAValue], effects: set[Operation], keys: set[str]) -> None:
    for op in ops_of(block)[:-1]:
        if live.isdisjoint(op.results) and op not in effects and not isinstance(op, FunctionOp):
            erase(op)
        elif isinstance(op, WeightOp):
            keys.add(op.key)
        elif is_control(op):
            if not live.issuperset(op.results):
                keep_results(op, [result.index for result in op.results if result in live])
            for inner in op.blocks:
                _sweep(inner, live, effects, keys)
