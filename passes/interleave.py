"""Lets a kernel write two results straight into the pairs that they are stacked in, as a complex tensor's parts are.

    %re = fused ...;  %im = fused ...;  %z = concat (unsqueeze %re), (unsqueeze %im)     // along a new last axis
becomes
    %z = fused { ...; ...; interleave %re, %im }
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op
from pir.dialects.constant import ConstantOp
from pir.dialects.control import YieldOp, has_effects, reads, walk
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.internal import CopyOp, FusedOp, InterleaveOp
from pir.dialects.program import Module
from pir.dialects.shape import DimOp, UnsqueezeOp
from pir.dialects.slicing import ConcatOp
from pir.dialects.types import F32, F64, tensor_type
from pir.passes.base import ProgramPass
from pir.passes.fuse import MOST_INPUTS, MOST_OPS
from pir.passes.rewrite import erase, forward

REACH = 32
"""The two kernels are looked for among this many ops before the concat."""


class InterleavePass(ProgramPass):
    """Joins the kernels that make two tensors with the stacking of those along a last axis."""

    name = "pir-interleave"

    def run(self, module: Module) -> None:
        for op in walk(module.body):
            if isinstance(op, ConcatOp) and (parts := _stacked(op)):
                _join(op, parts)


def _stacked(op: ConcatOp) -> list[SSAValue]:
    """The two tensors that `op` stacks along a new last axis, or nothing."""
    result, parts = tensor_type(op.result), []
    if result.dtype not in (F32, F64) or len(op.operands) != 2 or op.axis != len(result.shape) - 1 or result.size == 2:
        return []
    for column in op.operands:
        if not (isinstance(column.owner, UnsqueezeOp) and column.owner.axes == (op.axis,) and column.has_one_use()):
            return []
        parts.append(column.owner.x)
    return parts if parts[0] is not parts[1] else []


def _members(op: Op) -> list[Op]:
    return op.members if isinstance(op, FusedOp) else [op]


def _is_elementwise(op: Op) -> bool:
    return all(isinstance(member, ElementwiseOp | ConstantOp) for member in _members(op))


def _ops_before(op: Op) -> list[Op]:
    """The nearest come last. It stops at an effect, which no kernel may cross."""
    ops: list[Op] = []
    while len(ops) < REACH and (op := cast(Op, op.prev_op)) is not None and not has_effects(op):
        ops.append(op)
    return ops[::-1]


def _place(kernels: Sequence[Op], parts: Sequence[SSAValue], before: Sequence[Op]) -> Op | None:
    """The op ahead of which the joined kernel has all that it reads, while nothing has yet read what it makes."""
    needed = {value.owner for op in kernels for value in op.operands} | {part.owner for part in parts}
    start = max((i + 1 for i, op in enumerate(before) if op in needed and op not in kernels), default=0)
    start = max(start, min(map(before.index, kernels)))
    made = {result for op in kernels for result in op.results}
    early = [op for op in before[:start] if op not in kernels]
    if start == len(before) or any(made.intersection(reads(op)) for op in early):
        return None
    return before[start]


def _join(concat: ConcatOp, parts: Sequence[SSAValue]) -> None:
    before = _ops_before(concat)
    kernels = [op for op in before if any(part.owner is op for part in parts) and _is_elementwise(op)]
    made = [result for op in kernels for result in op.results]
    inputs = [x for x in dict.fromkeys([*(x for op in kernels for x in op.operands), *parts]) if x not in made]
    if not kernels or len(inputs) > 2 * MOST_INPUTS or sum(len(_members(op)) for op in kernels) > 2 * MOST_OPS:
        return
    if (place := _place(kernels, parts, before)) is None:
        return
    columns = [cast(Op, column.owner) for column in concat.operands]
    # All that an elementwise kernel makes has one shape.
    measures = [use.operation for x in made for use in x.uses if isinstance(use.operation, DimOp)]
    inside = {*kernels, *columns, *measures}
    kept = [x for x in made if any(use.operation not in inside for use in x.uses)]

    body = Block(arg_types=[x.type for x in inputs])
    twins: dict[SSAValue, SSAValue] = dict(zip(inputs, body.args, strict=True))
    for op in kernels:
        if isinstance(op, FusedOp):
            twins.update(zip(op.body.args, [twins[x] for x in op.operands], strict=True))
        body.add_ops([member.clone(twins) for member in _members(op)])
        if isinstance(op, FusedOp):
            twins.update(zip(op.results, [twins[x] for x in op.outputs], strict=True))
    copies = [CopyOp.make([twins[part]], at=concat.place) for part in parts]  # each output is a value of its own
    pairs = InterleaveOp.make([copy.result for copy in copies], at=concat.place)
    body.add_ops([*copies, pairs, YieldOp.make([*(twins[x] for x in kept), pairs.result], at=concat.place)])
    fused = FusedOp.make(inputs, at=concat.place, blocks=[body])
    cast(Block, place.parent).insert_op_before(fused, place)

    for measure in measures:
        measure.operands = [fused.results[-1]]
    for old, new in zip([*kept, concat.result], fused.results, strict=True):
        forward(old, new)
    for op in (concat, *columns, *reversed(kernels)):
        erase(op)
