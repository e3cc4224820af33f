"""Copies the ops of a program into a builder. They keep their places, and get the narrowest types that follow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from xdsl.ir import Block, SSAValue

from pir.building.builder import Builder
from pir.dialects.base import LiteralOp, Op, ops_of
from pir.dialects.bits import EntropyOp
from pir.dialects.building.value import Value
from pir.dialects.calls import CallOp, functions_in
from pir.dialects.constant import WeightOp, is_literal
from pir.dialects.control import FunctionOp, is_control, terminator, walk
from pir.dialects.effects import AssignOp, weight_of
from pir.dialects.names import set_name
from pir.dialects.program import Program
from pir.dialects.shape import RefineOp
from pir.dialects.types import TensorType, accepts, retype, type_of
from pir.errors import VerifyError

LARGE_PROGRAM = 128
"""One with so many ops becomes a function, which is inlined again if it ends up with few calls."""

Twins = dict[SSAValue, SSAValue]


def inline(
    b: Builder, program: Program, arguments: Sequence[Value], given: dict[str, Value] | None = None
) -> list[Value]:
    """The outputs of `program` for `arguments`, whose types its inputs must accept.

    It reads its weights as they are at the call, and its effects become the builder's. `given` has values that take the
    place of some weights, and gets what is assigned to those.
    """
    return _include(b, program, arguments, {} if given is None else given, _copied)


def call(b: Builder, program: Program, arguments: Sequence[Value], given: dict[str, Value]) -> list[Value]:
    """As `inline`, but the calls of a large program on arguments of the same types share one copy of it."""
    size = sum(not isinstance(op, LiteralOp) for op in walk(program._op.body))
    is_shared = b.kept_functions is not None and size >= LARGE_PROGRAM and not program.streams
    return _include(b, program, arguments, given, _called if is_shared else _copied)


def _include(
    b: Builder,
    program: Program,
    arguments: Sequence[Value],
    given: dict[str, Value],
    run: Callable[[Builder, Program, Twins], list[Value]],
) -> list[Value]:
    """`run` gets what stands for the inputs, the weights and the entropy. It gives the outputs and what is assigned."""
    body = program._op.body
    twins: Twins = {old: x.ssa for old, x in zip(body.args, arguments, strict=True)}
    weight_ops = [op for op in walk(body) if isinstance(op, WeightOp)]
    weights: dict[SSAValue, Value] = {
        op.result: b.shared.value(program, op) for op in weight_ops if op.key not in given
    }
    twins |= {op.result: given[op.key].ssa for op in weight_ops if op.key in given}
    twins |= {old: (x if cast(WeightOp, x.op).anonymous else b.current(x)).ssa for old, x in weights.items()}
    draws = [op.result for op in walk(body) if isinstance(op, EntropyOp)]
    if draws:
        twins |= dict.fromkeys(draws, b.draws.fresh().ssa)

    results, count = run(b, program, twins), len(program._op.end.operands)
    for op, value in zip(_assigns(program), results[count:], strict=True):
        if op.weight in weights:
            b.assign(weights[op.weight], value)
        else:
            given[weight_of(op.weight).key] = value
    return results[:count]


def _assigns(program: Program) -> list[AssignOp]:
    return [op for op in ops_of(program._op.body) if isinstance(op, AssignOp)]


def _called(b: Builder, program: Program, twins: Twins) -> list[Value]:
    """The weights are arguments too. Those that all calls agree on are constants again in the finished program."""
    assert b.kept_functions is not None
    arguments = b.wrap([*twins.values()])
    types = tuple(x.type for x in arguments)
    identity = program, tuple(twins), types
    if identity not in b.kept_functions:
        body = b.region(types, lambda *xs: _copied(b, program, {old: x.ssa for old, x in zip(twins, xs, strict=True)}))
        for old, parameter in zip(twins, body.args, strict=True):
            set_name(parameter, old.name_hint)
        results = [*map(type_of, terminator(body).operands)]
        function = FunctionOp.make([], {"key": b.function_key("program")}, b.place, [body], results)
        b.kept_functions[identity] = b._hoisted(function)
    function = b.kept_functions[identity]
    return b.call(function.key, arguments, [*map(type_of, function.results)])


def _copied(b: Builder, program: Program, twins: Twins) -> list[Value]:
    body = program._op.body
    keys = {key: b.function_key(key) for key in functions_in(body)}

    def define(olds: Sequence[SSAValue], news: Sequence[SSAValue]) -> None:
        for old, new in zip(olds, news, strict=True):
            twins[old] = new
            set_name(new, old.name_hint)

    def copy_ops(block: Block) -> list[Value]:
        *ops, end = ops_of(block)
        for op in ops:
            if not isinstance(op, AssignOp | WeightOp | EntropyOp):
                define(op.results, [x.ssa for x in b.insert(copy(op))])
        return b.wrap([twins[value] for value in end.operands])

    def copy_block(block: Block) -> Block:
        def fill(*values: Value) -> list[Value]:
            define(block.args, [x.ssa for x in values])
            return copy_ops(block)

        return b.region([*map(type_of, block.args)], fill)

    def copy(op: Op) -> Op:
        if not is_control(op):
            new = op.clone({value: twins[value] for value in op.operands})
        else:
            types, blocks = [*map(type_of, op.results)], [*map(copy_block, op.blocks)]
            new = op.make([twins[value] for value in op.operands], op.settings, op.place, blocks, types)
        if isinstance(new, FunctionOp):
            new.key = keys[new.key]
        elif isinstance(new, CallOp):
            new.callee = keys[new.callee]
        _narrow(b, new, op)
        return new

    return [*copy_ops(body), *b.wrap([twins[op.value] for op in _assigns(program)])]


def _narrow(b: Builder, new: Op, old: Op) -> None:
    """Tensor arrays keep their types, from which an empty one takes its shape."""
    try:
        types = new.inferred_types()
    except VerifyError:  # it fails for these operands, but may be in a branch that they never take
        new.operands = [_widened(b, x, like, old) for x, like in zip(new.operands, old.operands, strict=True)]
        return
    for result, type_ in zip(new.results, types, strict=True):
        if isinstance(type_, TensorType) and accepts(type_of(result), type_):
            retype(result, type_)


def _widened(b: Builder, x: SSAValue, like: SSAValue, user: Op) -> SSAValue:
    """`x`, with no more known of it than of `like`."""
    type_ = type_of(x)
    if not (isinstance(type_, TensorType) and type_.ranked) or is_literal(like):
        return x
    return b.insert(RefineOp.make([x], {"type": type_}, user.place, types=[type_of(like)]))[0].ssa
