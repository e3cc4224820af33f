"""Keeps a use that needs only a shape or a length from holding a buffer."""

from __future__ import annotations

from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op, ops_of
from pir.dialects.control import is_control, walk
from pir.dialects.program import Module
from pir.dialects.shape import DimOp, MeasureOp
from pir.dialects.types import TensorType, type_of
from pir.passes.base import ProgramPass
from pir.passes.rewrite import move_before, replace
from pir.passes.symbolic import Shapes, Symbol


class HoistMeasuresPass(ProgramPass):
    """Moves each dim, shape and array_length to just after the op that makes its operand, out of any region."""

    name = "pir-hoist-measures"

    def run(self, module: Module) -> None:
        for op in reversed([op for op in walk(module.body) if isinstance(op, MeasureOp)]):
            producer = op.operands[0].owner
            if isinstance(producer, MeasureOp):
                continue  # a few bytes, whose own place is about to change
            anchor = producer.first_op if isinstance(producer, Block) else producer.next_op
            assert isinstance(anchor, Op)
            if anchor is not op:
                move_before(op, anchor)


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
