"""Keeps a use that needs only a shape or a length from holding a buffer."""

from __future__ import annotations

from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op, ops_of
from pir.dialects.control import is_control, terminator, walk
from pir.dialects.internal import FusedOp
from pir.dialects.program import Module
from pir.dialects.shape import DimOp, MeasureOp
from pir.dialects.types import TensorType, type_of
from pir.passes.analysis.symbolic import Shapes, Symbol, same_shape
from pir.passes.base import ProgramPass
from pir.passes.rewrite import erase, forward, move_before, replace


class HoistMeasuresPass(ProgramPass):
    """Moves each dim, shape and array_length to just after the op that makes its operand, out of any region."""

    name = "pir-hoist-measures"

    def run(self, module: Module) -> None:
        _drop_measured_outputs(module)
        for op in reversed([op for op in walk(module.body) if isinstance(op, MeasureOp)]):
            producer = op.operands[0].owner
            if isinstance(producer, MeasureOp):
                continue  # a few bytes, whose own place is about to change
            anchor = producer.first_op if isinstance(producer, Block) else producer.next_op
            assert isinstance(anchor, Op)
            if anchor is not op:
                move_before(op, anchor)


def _drop_measured_outputs(module: Module) -> None:
    """A kernel need not store a value that only `dim` reads, if it stores another of the same shape."""
    measured = [
        (op, idle)
        for op in walk(module.body)
        if isinstance(op, FusedOp)
        and len(op.results) > 1
        and (idle := [x for x in op.results if all(isinstance(use.operation, DimOp) for use in x.uses)])
    ]
    if not measured:
        return
    shapes = Shapes(module.op)
    for op, idle in measured:
        kept = list(op.results)
        for value in idle:
            if twin := next((x for x in kept if x is not value and same_shape(shapes[x], shapes[value])), None):
                value.replace_all_uses_with(twin)
                kept.remove(value)
        terminator(op.body).operands = [op.outputs[value.index] for value in kept]
        narrower = FusedOp.make(op.operands, at=op.place, blocks=[op.regions[0].detach_block(op.body)])
        assert op.parent
        op.parent.insert_op_before(narrower, op)
        for old, new in zip(kept, narrower.results, strict=True):
            forward(old, new)
        erase(op)


def forward_dims(module: Module) -> None:
    """Reads each size from the first value in scope that is proved to have it, which may leave the later one unused."""
    if any(isinstance(op, DimOp) for op in walk(module.body)):
        _forward_dims(module.body, Shapes(module.op), {})


def _forward_dims(block: Block, shapes: Shapes, holders: dict[int, tuple[SSAValue, int]]) -> None:
    """`holders` has a value and an axis for each symbol in scope, by the symbol's identity."""
    outer = len(holders)

    def define(value: SSAValue) -> None:
        if isinstance(type_ := type_of(value), TensorType) and type_.ranked and type_.size is None:
            for axis, size in enumerate(shapes[value]):
                if isinstance(size, Symbol):
                    holders.setdefault(id(size), (value, axis))

    for argument in block.args:
        define(argument)
    for op in ops_of(block):
        for inner in op.blocks if is_control(op) else ():
            _forward_dims(inner, shapes, holders)
        if isinstance(op, DimOp):
            own = op.operands[0], op.axis
            value, axis = first = holders.get(id(shapes[own[0]][op.axis]), own)
            if first != own:
                block.insert_op_before(earlier := DimOp.make([value], {"axis": axis}, op.place), op)
                replace(op, earlier.results)
        for result in op.results:
            define(result)
    while len(holders) > outer:
        holders.popitem()
