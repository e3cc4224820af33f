"""Copies the ops of a program into a builder. They keep their places, and get the narrowest types that follow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from xdsl.ir import Block, SSAValue

from pir.building.builder import Builder
from pir.dialects.base import Op, ops_of
from pir.dialects.bits import EntropyOp
from pir.dialects.building.value import Value
from pir.dialects.constant import WeightOp, is_literal
from pir.dialects.control import is_control, walk
from pir.dialects.effects import AssignOp, weight_of
from pir.dialects.names import set_name
from pir.dialects.program import Program
from pir.dialects.shape import RefineOp
from pir.dialects.types import TensorType, accepts, retype, type_of
from pir.errors import VerifyError


def inline(
    b: Builder, program: Program, arguments: Sequence[Value], given: dict[str, Value] | None = None
) -> list[Value]:
    """The outputs of `program` for `arguments`, whose types its inputs must accept.

    It reads its weights as they are at the call, and its effects become the builder's. `given` has values that take the
    place of some weights, and gets what is assigned to those.
    """
    body, given = program._op.body, {} if given is None else given
    twins: dict[SSAValue, SSAValue] = {old: x.ssa for old, x in zip(body.args, arguments, strict=True)}
    weight_ops = [op for op in walk(body) if isinstance(op, WeightOp)]
    weights: dict[SSAValue, Value] = {
        op.result: b.shared.value(program, op) for op in weight_ops if op.key not in given
    }
    twins |= {op.result: given[op.key].ssa for op in weight_ops if op.key in given}
    twins |= {old: (x if cast(WeightOp, x.op).anonymous else b.current(x)).ssa for old, x in weights.items()}
    draws = [op.result for op in walk(body) if isinstance(op, EntropyOp)]
    if draws:
        twins |= dict.fromkeys(draws, b.draws.fresh().ssa)

    def define(olds: Sequence[SSAValue], news: Sequence[SSAValue]) -> None:
        for old, new in zip(olds, news, strict=True):
            twins[old] = new
            set_name(new, old.name_hint)

    def copy_ops(block: Block) -> list[Value]:
        *ops, end = ops_of(block)
        for op in ops:
            if isinstance(op, AssignOp) and op.weight not in weights:
                given[weight_of(op.weight).key] = b.wrap([twins[op.value]])[0]
            elif isinstance(op, AssignOp):
                b.assign(weights[op.weight], *b.wrap([twins[op.value]]))
            elif not isinstance(op, WeightOp | EntropyOp):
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
            new = op.make([twins[value] for value in op.operands], at=op.place, blocks=blocks, types=types)
        _narrow(b, new, op)
        return new

    return copy_ops(body)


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
