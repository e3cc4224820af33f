"""Makes one scatter of a scatter into a part that is then put back, so that a trip does not copy the part.

    %row = pir.index %a, %i;  %new = pir.scatter %row, %v, %js;  %b = pir.set_slice %a, %new, %i
becomes
    %b = pir.scatter %a, %v, %i, %js
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.control import IfOp, WhileOp
from pir.dialects.index import GatherOp, ScatterOp
from pir.dialects.patterns import BuilderPattern
from pir.dialects.program import Module
from pir.dialects.slicing import WriteOp, is_part_at, part_at
from pir.passes.base import ProgramPass
from pir.passes.places import places_of


class JoinScattersPass(ProgramPass):
    """In a loop, scatters straight into a tensor, and not into a part of it that is then put back."""

    name = "pir-join-scatters"

    def run(self, module: Module) -> None:
        _Join(module).apply(module.op)


class _Join(BuilderPattern):
    def matches(self, op: Op) -> bool:
        if not isinstance(op, WriteOp) or not isinstance(op.operands[1].owner, ScatterOp):
            return False
        outer = op.parent_op()
        while isinstance(outer, IfOp):
            outer = outer.parent_op()
        return isinstance(outer, WhileOp) and op.operands[1].has_one_use()

    def rewrite(self, b: Builder, op: WriteOp) -> Sequence[Value] | None:
        x, new, *numbers = b.wrap(op.operands)
        scatter = cast(ScatterOp, new.op)
        old, updates, *indices = b.wrap(scatter.operands)
        path = op.written_path(b, numbers)
        if not path or not is_part_at(old, x, path):
            return None
        simplify, b.simplify = b.simplify, False  # each step must stay an op, to be traced back
        picked, ops = b.emit(GatherOp, part_at(b, x, path), *indices, axis=scatter.axis), list[Op]()
        b.simplify = simplify
        part = picked
        while part.ssa is not x.ssa:
            ops.insert(0, cast(Op, part.op))
            part = part.source(0)
        return [b.scatter(x, places_of(b, ops, b.dims(picked)), updates, mode=scatter.mode)]
