"""Copies a small view that would keep a large buffer alive, or keep it from being updated in place."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import cast

from xdsl.ir import Block, Operation, SSAValue, Use

from pir.base.ownership import PIN_FLOOR, PIN_RATIO
from pir.dialects.array import ArrayAddOp
from pir.dialects.base import Op, ViewOp, ops_of
from pir.dialects.calls import CallOp
from pir.dialects.constant import is_literal
from pir.dialects.control import WhileOp, YieldOp, block_of, is_control, walk
from pir.dialects.internal import CopyOp, UnpinOp
from pir.dialects.program import Module
from pir.dialects.shape import MeasureOp
from pir.dialects.types import tensor_type
from pir.passes.analysis.cost import allocates, covered_share, estimated_bytes, result_bytes
from pir.passes.analysis.inplace import reusable
from pir.passes.base import ProgramPass
from pir.passes.rewrite import ancestor_in, base_of, forward


class UnpinPass(ProgramPass):
    """Copies each small view that outlives its large base."""

    name = "pir-unpin"

    def run(self, module: Module) -> None:
        bases: dict[SSAValue, SSAValue] = {}
        narrowed: dict[SSAValue, None] = {}
        for op in walk(module.body):
            if isinstance(op, ViewOp):
                base = bases[op.result] = bases.get(op.operands[0], op.operands[0])
                if op.NARROWS and not is_literal(base) and base.owner is not module.body:
                    narrowed[base] = None
        timelines = _Timelines()
        pending = [_Family(base, timelines) for base in narrowed]
        chosen: list[SSAValue] = []
        while pending:
            family = pending.pop()
            chosen += (pinning := family.pinning())
            for view in family.small:
                if tensor_type(view).size is None:  # it may prove large in a run
                    pending.append(_Family(view, timelines, None if view in pinning else family))
        for view in dict.fromkeys(chosen):
            op = cast(Op, view.owner)
            static = None not in (tensor_type(view).size, tensor_type(base_of(view)).size)
            copy = (CopyOp if static else UnpinOp).make([view], at=op.place)
            forward(view, copy.result)
            copy.operands = [view]
            cast(Block, op.parent).insert_op_after(copy, op)


def _is_view(use: Use) -> bool:
    return isinstance(use.operation, ViewOp) and use.index == 0


def _leads_to_parts(op: Operation) -> bool:
    """Whether `op` takes a part of its operand, or is another view of which only parts are taken."""
    if not isinstance(op, ViewOp) or op.NARROWS:
        return isinstance(op, ViewOp)
    users = [use.operation for use in op.result.uses if not isinstance(use.operation, MeasureOp)]
    return bool(users) and all(_leads_to_parts(user) and user.parent is op.parent for user in users)


@dataclass
class _Timeline:
    ops: list[Op]
    position: dict[Op, int] = field(init=False)
    allocations: list[int] = field(init=False)
    """For each position, how many ops before it allocate."""

    def __post_init__(self) -> None:
        self.position = {op: index for index, op in enumerate(self.ops)}
        self.allocations = [0, *itertools.accumulate(map(allocates, self.ops))]


class _Timelines(dict[Block, _Timeline]):
    def __missing__(self, block: Block) -> _Timeline:
        return self.setdefault(block, _Timeline(ops_of(block)))


class _Family:
    """The views of one base: the `large` ones, and on each path from the base the first that is, or may be, `small`.

    A base that is itself a view, and is not copied, lies `within` another family, which holds the buffer in any case.
    """

    def __init__(self, base: SSAValue, timelines: _Timelines, within: _Family | None = None) -> None:
        self.timelines = timelines
        self.home: Block | None = within.home if within else block_of(base)
        self.nbytes = tensor_type(base).nbytes
        self.large: set[SSAValue] = set()
        self.small: list[SSAValue] = []
        self.ends: dict[Block, int] = dict(within.ends) if within else {}
        """In each block, the position of the last op that needs all of the base."""
        pending = [(base, 1.0)] if self.nbytes is None or self.nbytes >= PIN_FLOOR else []
        while pending:
            value, share = pending.pop()
            self.large.add(value)
            for use in value.uses:
                self.note(cast(Op, use.operation))
                if _is_view(use):
                    op = cast(ViewOp, use.operation)
                    if op.NARROWS and self.may_be_small(op.result, share * covered_share(op)):
                        self.small.append(op.result)
                    else:
                        pending.append((op.result, share * covered_share(op)))

    def may_be_small(self, view: SSAValue, share: float) -> bool:
        nbytes = tensor_type(view).nbytes
        return share * PIN_RATIO <= 1 if None in (nbytes, self.nbytes) else self.fits(nbytes or 0)

    def fits(self, nbytes: int) -> bool:
        return self.nbytes is None or nbytes * PIN_RATIO <= self.nbytes

    def note(self, user: Op) -> None:
        while True:
            block = cast(Block, user.parent)
            self.ends[block] = max(self.ends.get(block, 0), self.timelines[block].position[user])
            if block is self.home:
                return
            user = cast(Op, user.parent_op())

    def end_of(self, view: SSAValue) -> float:
        """The position of the last use of `view` or a view of it; infinity if one leaves for a loop, a result or an array."""
        block, pending, end = cast(Block, block_of(view)), [view], 0
        while pending:
            for use in pending.pop().uses:
                user = use.operation
                if isinstance(user, YieldOp | WhileOp | ArrayAddOp):
                    is_condition = use.index == 0 and isinstance(
                        user.parent_op() if isinstance(user, YieldOp) else user, WhileOp
                    )
                    if not is_condition and not (isinstance(user, ArrayAddOp) and use.index != 1):
                        return math.inf
                if not isinstance(user, MeasureOp):
                    end = max(end, self.timelines[block].position[ancestor_in(block, user)])
                if _is_view(use):
                    pending.append(user.results[0])
        return end

    def is_borrowed(self, block: Block) -> bool:
        """Whether `block` is in a loop that the base outlives."""
        while block is not self.home:
            if isinstance(owner := cast(Op, block.parent_op()), WhileOp):
                return True
            block = cast(Block, owner.parent)
        return False

    def pinning(self) -> list[SSAValue]:
        by_block: dict[Block, list[tuple[float, SSAValue]]] = {}
        for view in self.small:
            by_block.setdefault(cast(Block, block_of(view)), []).append((self.end_of(view), view))
        return [view for block, views in by_block.items() for view in self.pinning_in(block, views)]

    def pinning_in(self, block: Block, views: list[tuple[float, SSAValue]]) -> list[SSAValue]:
        views.sort(key=lambda item: -item[0])
        # Many small views together are a large one: only those that last longest count as small.
        totals = itertools.accumulate(tensor_type(view).nbytes or 0 for _, view in views)
        few = sum(map(self.fits, totals))
        needed = max(self.ends[block], views[few][0] if few < len(views) else 0)
        if needed == math.inf:
            return []
        is_borrowed = self.is_borrowed(block)
        timeline, last = self.timelines[block], int(needed)
        op = timeline.ops[last]
        overwrites = is_control(op) or isinstance(op, CallOp) or any(reusable(op, self.large))

        def pins(end: float, view: SSAValue) -> bool:
            if end == math.inf or is_borrowed:
                return end == math.inf
            if overwrites and end >= last:
                return True
            if end <= last:
                return False
            user = timeline.ops[int(end)]
            grows = allocates(user) and (is_control(user) or result_bytes(user) > estimated_bytes(view))
            return grows or timeline.allocations[int(end)] > timeline.allocations[last + 1]

        def smallest(view: SSAValue) -> list[SSAValue]:
            """Where only parts of a view last, as an element of a row does, it is enough to copy those."""
            users = [use.operation for use in view.uses if not isinstance(use.operation, MeasureOp)]
            is_passed_through = all(_leads_to_parts(user) and user.parent is block for user in users)
            if not users or not is_passed_through or tensor_type(view).size == 1:
                return [view]
            if pins(max(timeline.position[cast(Op, user)] for user in users), view):
                return [view]
            parts = [user.results[0] for user in users]
            return [x for part in parts if pins(self.end_of(part), part) for x in smallest(part)]

        return [x for end, view in views[:few] if pins(end, view) for x in smallest(view)]
