"""Which values need a gradient: those that depend on `wrt`, and on which the loss depends; and which get one in every run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from xdsl.ir import Block, SSAValue

from pir.base.dtypes import is_inexact
from pir.dialects.array import ArrayOp, ArrayReadOp, ArrayWriteOp
from pir.dialects.base import Op, ops_of
from pir.dialects.control import IfOp, WhileOp, terminator
from pir.dialects.overrides import CustomGradientOp
from pir.dialects.types import type_of
from pir.passes.autodiff.flow import following, initial, reachable, sources


def active_values(losses: Sequence[SSAValue], wrt: Sequence[SSAValue]) -> set[SSAValue]:
    users, losses = defaultdict(list), [loss for loss in losses if is_inexact(type_of(loss).dtype)]
    for value in reachable(losses, _smooth_sources):
        for source in _smooth_sources(value):
            users[source].append(value)
    return reachable([value for value in wrt if value in users or value in losses], users.__getitem__)


def _smooth_sources(value: SSAValue) -> list[SSAValue]:
    if isinstance(value.owner, Op) and value.owner.FLAT:
        return []
    found = value.owner.differentiable if isinstance(value.owner, CustomGradientOp) else sources(value)
    return [source for source in found if is_inexact(type_of(source).dtype)]


class Certainty:
    """Finds the values that the loss reaches whatever path a run takes. Of an array, it must reach every element."""

    def __init__(self) -> None:
        self._carried: dict[tuple[WhileOp, frozenset[int]], frozenset[int]] = {}

    def operands(self, op: Op, certain: Collection[int]) -> Sequence[SSAValue]:
        """The values that are certain because the results of `op` at the places `certain` are."""
        if isinstance(op, IfOp):
            first, second = (
                self._block(block, [terminator(block).operands[i] for i in certain]) for block in op.blocks
            )
            return list(first & second)
        if isinstance(op, WhileOp):
            return [initial(op, i) for i in self.carried(op, certain)]
        if not certain or isinstance(op, ArrayReadOp) or (isinstance(op, ArrayOp) and len(certain) < len(op.results)):
            return []
        overwritten = op.operands[0] if isinstance(op, ArrayWriteOp) else None
        return [value for value in _smooth_sources(op.result) if value is not overwritten]

    def carried(self, loop: WhileOp, certain: Collection[int]) -> frozenset[int]:
        """Of the loop values that are `certain` after the loop, those that are on every trip."""
        if (key := (loop, frozenset(certain))) not in self._carried:
            found = self._block(loop.body, [following(loop, i) for i in certain])
            kept = frozenset(i for i in certain if loop.body.args[i] in found)
            self._carried[key] = kept if kept == key[1] else self.carried(loop, kept)
        return self._carried[key]

    def _block(self, block: Block, yielded: Iterable[SSAValue]) -> set[SSAValue]:
        found = set(yielded)
        for op in reversed(ops_of(block)):
            if certain := [result.index for result in op.results if result in found]:
                found.update(self.operands(op, certain))
        return found
