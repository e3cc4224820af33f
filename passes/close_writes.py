"""Puts the op that makes an update right before the write, so that native code can make it where it is to go."""

from __future__ import annotations

from xdsl.ir import Operation

from pir.dialects.base import LiteralOp, TensorOp
from pir.dialects.control import walk
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.internal import FusedOp
from pir.dialects.program import Module
from pir.dialects.slicing import WriteOp
from pir.dialects.types import tensor_type
from pir.passes.base import ProgramPass
from pir.passes.rewrite import move_before


class CloseWritesPass(ProgramPass):
    """Moves the op that makes an update past the arithmetic on the update's positions."""

    name = "pir-close-writes"

    def run(self, module: Module) -> None:
        for write in [op for op in walk(module.body) if isinstance(op, WriteOp)]:
            update, before = write.operands[1], write.prev_op
            maker = update.owner
            if isinstance(maker, ElementwiseOp | FusedOp) and len(maker.results) == 1 and update.has_one_use():
                while before is not None and _gives_numbers(before):
                    before = before.prev_op
                if before is maker:
                    move_before(maker, write)


def _gives_numbers(op: Operation) -> bool:
    return isinstance(op, TensorOp | LiteralOp) and all(tensor_type(result).size == 1 for result in op.results)
