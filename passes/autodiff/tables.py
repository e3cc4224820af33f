"""Finds the tables: large values of which a loop changes a part on each trip, in place.

To keep one for the backward pass would cost all of it on each trip, in memory, and in time too, since the next write
would have to copy it. So the backward pass is given what was read of a table, and never the table.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from xdsl.ir import Block, Operation, SSAValue

from pir.base.ownership import PIN_RATIO
from pir.dialects.array import ArrayEditOp, ArrayReadOp
from pir.dialects.base import Op, ViewOp
from pir.dialects.control import IfOp, WhileOp, YieldOp, block_of, is_control, terminator, walk
from pir.dialects.index import GatherOp, ScatterOp
from pir.dialects.shape import BroadcastOp, MeasureOp
from pir.dialects.slicing import SetSliceOp
from pir.passes.analysis.cost import SMALL, covered_share, estimated_bytes
from pir.passes.autodiff.flow import following, initial, loop_around, reachable
from pir.passes.rewrite import base_of

EDITS = (SetSliceOp, ScatterOp, ArrayEditOp)


def reads_a_part(op: Operation) -> bool:
    """Whether `op` takes what may be a small part of its first operand."""
    if isinstance(op, ViewOp):
        return covered_share(op) * PIN_RATIO <= 1
    return isinstance(op, GatherOp | ArrayReadOp)


def is_used_whole(value: SSAValue, block: Block | None) -> bool:
    """Whether each run of `block` goes through most of `value`."""
    return block in _whole_users(value)


def _whole_users(value: SSAValue) -> set[Block | None]:
    blocks: set[Block | None] = set()
    pending = [value]
    while pending:
        for use in pending.pop().uses:
            user = use.operation
            if is_control(user) or isinstance(user, YieldOp | MeasureOp):
                continue
            if use.index == 0 and (isinstance(user, EDITS) or reads_a_part(user)):
                continue
            if use.index == 0 and isinstance(user, ViewOp):
                pending.append(user.result)
            else:
                blocks.add(user.parent)
    return blocks


def _versions(op: Op) -> Iterator[tuple[SSAValue, SSAValue]]:
    """Pairs of a value that `op` defines, and one whose memory it may take over."""
    if isinstance(op, WhileOp):
        for i, argument in enumerate(op.body.args):
            yield from ((argument, initial(op, i)), (argument, following(op, i)), (op.results[i], argument))
    elif isinstance(op, IfOp):
        for block in op.blocks:
            yield from zip(op.results, terminator(block).operands, strict=True)
    elif isinstance(op, EDITS) or (isinstance(op, ViewOp) and not op.NARROWS and not isinstance(op, BroadcastOp)):
        yield op.result, op.operands[0]


class Tables:
    def __init__(self, root: Block) -> None:
        linked: defaultdict[SSAValue, list[SSAValue]] = defaultdict(list)
        inherited: set[SSAValue] = set()
        for op in walk(root):
            for new, old in _versions(op):
                linked[new].append(old)
                linked[old].append(new)
                inherited.add(new)
        self._whole: dict[SSAValue, set[Block | None]] = {}
        """For each version of a value that a loop edits, the blocks that make all of some version, or read all."""
        for op in walk(root):
            if isinstance(op, EDITS) and op.result not in self._whole and loop_around(op.parent):
                versions = reachable([op.result], linked.__getitem__)
                blocks = {block_of(value) for value in versions - inherited}.union(*map(_whole_users, versions))
                self._whole.update(dict.fromkeys(versions, blocks))

    def __contains__(self, value: SSAValue) -> bool:
        """Whether `value` is a table, or a view of one that may be large."""
        base = base_of(value)
        if base not in self._whole or estimated_bytes(value) <= SMALL:
            return False
        loop = loop_around(block_of(base))
        return loop is not None and loop.body not in self._whole[base]

    def outweighs(self, value: SSAValue, block: Block | None) -> bool:
        """Whether `value` is a table of which a run of `block` may touch only a little."""
        return value in self and block not in self._whole[base_of(value)] and not is_used_whole(value, block)
