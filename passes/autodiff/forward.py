"""Forward-mode differentiation. Each value that needs one gets a tangent beside it, so nothing is kept on a tape.

    %y = while (%h = %x) { yield (sin %h) }
becomes
    %y, %ty = while (%h = %x, %th = %tx) { yield (sin %h), (%th * cos %h) }

An If gets further results, and a map further operands and results. A function that calls itself gets a twin that gives
both its results and their tangents. Any other call is inlined.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op, ops_of
from pir.dialects.building.value import Value
from pir.dialects.calls import CallOp
from pir.dialects.control import FunctionOp, IfOp, WhileOp, add_result, terminator
from pir.dialects.maps import MapOp
from pir.dialects.modes import settle_modes
from pir.dialects.program import Module, copied
from pir.dialects.types import type_of
from pir.passes.autodiff.activity import active_values
from pir.passes.autodiff.calls import put_back, set_aside
from pir.passes.autodiff.flow import following, initial, prune
from pir.passes.autodiff.isolating import add_inputs, as_block, as_module, set_results
from pir.passes.autodiff.preparing import gather_literals, prepare
from pir.passes.autodiff.squares import smooth_squares
from pir.passes.autodiff.tangents import Forward, tangents_of
from pir.passes.complex import split_complex
from pir.passes.expand import unfuse
from pir.passes.rewrite import replace

Places = tuple[int, ...]


def push_forward(module: Module, inputs: Sequence[int], outputs: Sequence[int]) -> None:
    """A program that `as_module` made takes the tangents of `inputs` last, and gives those of `outputs` last."""
    settle_modes(module)
    unfuse(module)
    split_complex(module)
    functions = _Functions(module)
    _add_tangents(module, inputs, outputs, functions)
    put_back(module, functions.by_key)


def _add_tangents(module: Module, inputs: Sequence[int], outputs: Sequence[int], functions: _Functions) -> None:
    gather_literals(module)
    smooth_squares(module)
    prepare(module)
    prune(module.body)
    end = module.op.end
    variables, results = [module.body.args[i] for i in inputs], [end.operands[i] for i in outputs]
    seeds = add_inputs(module, variables)
    sweep = _Sweep(Forward(module), active_values(results, variables), functions)
    sweep.define(variables, seeds)
    sweep.block(module.body)
    set_results(module, [*end.operands, *sweep.tangents([end.operands[i] for i in outputs], end)])
    prune(module.body)
    gather_literals(module)


class _Functions:
    """Those that call themselves, and their twins. They are out of the program until `put_back`."""

    def __init__(self, module: Module) -> None:
        self.by_key, self._weights = set_aside(module), module.weights
        self._twins: dict[tuple[str, Places, Places], str] = {}

    def twin(self, key: str, inputs: Places, outputs: Places) -> str:
        if (key, inputs, outputs) not in self._twins:
            name = f"{key}_tangent"
            while name in self.by_key or name in self._twins.values():
                name += "_"
            self._twins[key, inputs, outputs] = name
            function = copied(self.by_key[key])
            own = as_module(function.regions[0].detach_block(function.body), self._weights, function.place)
            _add_tangents(own, inputs, outputs, self)
            types = [*map(type_of, function.results)]
            types += [types[i] for i in outputs]
            self.by_key[name] = FunctionOp.make([], {"key": name}, function.place, [as_block(own)], types)
        return self._twins[key, inputs, outputs]


class _Sweep:
    def __init__(self, b: Forward, active: set[SSAValue], functions: _Functions) -> None:
        self.b, self._active, self._functions = b, active, functions
        self._tangents: dict[SSAValue, Value] = {}

    def define(self, values: Sequence[SSAValue], tangents: Sequence[SSAValue]) -> None:
        for value, t in zip(values, tangents, strict=True):
            self._tangents[value] = self.b.as_tangent(self.b.of(t), self.b.of(value))

    def tangents(self, values: Sequence[SSAValue], user: Op) -> list[SSAValue]:
        """With zeros, made just before `user`, for the values that have none."""
        b = self.b
        with b.ahead_of(user):
            return [(self._tangents[x] if x in self._tangents else b.zero_tangent(b.of(x))).ssa for x in values]

    def block(self, block: Block) -> None:
        for op in ops_of(block):
            wanted = tuple(result.index for result in op.results if result in self._active)
            if not wanted:
                continue
            if isinstance(op, IfOp):
                self._if(op, wanted)
            elif isinstance(op, WhileOp):
                self._while(op, wanted)
            else:
                self._op(op, wanted)

    def _op(self, op: Op, wanted: Places) -> None:
        given = {place: self._tangents[x] for place, x in enumerate(op.operands) if x in self._tangents}
        if isinstance(op, CallOp | MapOp):
            self._widen(op, given, wanted)
        else:
            for index, t in zip(wanted, tangents_of(self.b, op, given, wanted), strict=True):
                self._tangents[op.results[index]] = t

    def _if(self, op: IfOp, wanted: Places) -> None:
        yielded = []
        for block in op.blocks:
            self.block(block)
            end = terminator(block)
            yielded.append(self.tangents([end.operands[i] for i in wanted], end))
        results = [op.results[i] for i in wanted]
        self.define(results, [add_result(op, type_of(y), pair) for y, *pair in zip(results, *yielded, strict=True)])

    def _while(self, op: WhileOp, wanted: Places) -> None:
        body = op.body
        op.operands = [*op.operands, *self.tangents([initial(op, i) for i in wanted], op)]
        carried = [body.args[i] for i in wanted]
        self.define(carried, [body.insert_arg(x.type, len(body.args)) for x in carried])
        self.block(body)
        ends = self.tangents([following(op, i) for i in wanted], terminator(body))
        added = [add_result(op, type_of(x), [t]) for x, t in zip(carried, ends, strict=True)]
        self.define([op.results[i] for i in wanted], added)

    def _widen(self, op: CallOp | MapOp, given: dict[int, Value], wanted: Places) -> None:
        """Replaces `op` by one that also takes and gives tangents."""
        operands, count = [*op.operands, *(t.ssa for t in given.values())], len(op.results)
        types = [*map(type_of, op.results)]
        types += [types[i] for i in wanted]
        if isinstance(op, CallOp):
            settings, blocks = op.settings | {"callee": self._functions.twin(op.callee, tuple(given), wanted)}, []
        else:
            own = as_module(op.regions[0].detach_block(op.body), self.b.weights, op.place)
            push_forward(own, list(given), wanted)
            settings, blocks = op.settings, [as_block(own)]
        new = op.make(operands, settings, op.place, blocks, types)
        cast(Block, op.parent).insert_op_before(new, op)
        replace(op, new.results[:count])
        self.define([new.results[i] for i in wanted], new.results[count:])
