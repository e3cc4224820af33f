"""Cuts a lane's code at its loops into stages. A lane is always at the start of one, or has finished.

    a; while c { b; while d { e }; g }; h      has the stages      a, b, e, g, h

All lanes that are at one stage run it together, however many trips each has made of the loops around it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.ir import Block, SSAValue

from pir.dialects.base import LiteralOp, Op, ops_of
from pir.dialects.control import IfOp, WhileOp, reads, terminator, walk
from pir.dialects.slicing import IndexOp, SliceOp


@dataclass(eq=False)
class Stage:
    ops: list[Op] = field(default_factory=list)
    moves: Sequence[tuple[SSAValue, SSAValue]] = ()
    """Each value that a later stage takes, with the one that it is now."""
    condition: SSAValue | None = None
    following: Sequence[Stage] = ()
    """Where a lane goes next: if there is a condition, where it holds and where it does not. None follows the last."""

    @property
    def repeats(self) -> bool:
        return bool(self.following) and self.following[0] is self

    def unchanging_views(self) -> list[Op]:
        """Those of a stage that repeats, in its branches too, which take only values from before it."""
        ops = [
            x for op in self.ops for x in (op, *(x for block in op.blocks if isinstance(op, IfOp) for x in walk(block)))
        ]
        changing: set[SSAValue] = {value for op in ops for value in op.results if not isinstance(op, LiteralOp)}
        changing.update(value for value, _ in self.moves)
        found: list[Op] = []
        for op in ops:
            if isinstance(op, IndexOp | SliceOp) and changing.isdisjoint(op.operands):
                changing.remove(op.result)
                found.append(op)
        return found

    def reads(self) -> list[SSAValue]:
        own = [value for op in self.ops for value in reads(op)]
        return [*own, *(source for _, source in self.moves), *([self.condition] if self.condition else [])]


class Stages:
    def __init__(self, body: Block) -> None:
        self.all: list[Stage] = [Stage()]
        self.same: dict[SSAValue, SSAValue] = {}
        """For each result of a loop, its loop value, which stays where it is when the loop ends."""
        self.results = terminator(body).operands
        self._lay_out(body)
        homes: dict[SSAValue, Stage] = {value: stage for stage in self.all for op in stage.ops for value in op.results}
        read = {(value, stage) for stage in self.all for value in stage.reads()}
        read |= {(value, self.all[-1]) for value in self.results}
        self.lasting = {value for value, stage in read if homes.get(value, stage) is not stage}
        """The results of ops that another stage reads."""

    def _start(self) -> Stage:
        self.all.append(Stage())
        return self.all[-1]

    def _lay_out(self, block: Block) -> Stage:
        """Goes on in the last stage, and gives the one in which the block ends."""
        for op in ops_of(block)[:-1]:
            if isinstance(op, WhileOp):
                self._loop(op)
            elif isinstance(op, IfOp) and any(isinstance(x, WhileOp) for inner in op.blocks for x in walk(inner)):
                self._branch(op)
            elif not isinstance(op, LiteralOp):
                self.all[-1].ops.append(op)
        return self.all[-1]

    def _loop(self, op: WhileOp) -> None:
        before, first = self.all[-1], self._start()
        last, after = self._lay_out(op.body), self._start()
        for stage, (condition, *values) in ((before, op.operands), (last, terminator(op.body).operands)):
            stage.moves = list(zip(op.body.args, values, strict=True))
            stage.condition, stage.following = condition, (first, after)
        self.same.update(zip(op.results, op.body.args, strict=True))

    def _branch(self, op: IfOp) -> None:
        before, firsts, lasts = self.all[-1], [], []
        for block in op.blocks:
            firsts.append(self._start())
            lasts.append(self._lay_out(block))
        before.condition, before.following, after = op.operands[0], firsts, self._start()
        for block, last in zip(op.blocks, lasts, strict=True):
            last.moves, last.following = list(zip(op.results, terminator(block).operands, strict=True)), (after,)
