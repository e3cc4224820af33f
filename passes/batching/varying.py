"""Finds which values of a map's body are needed, and which of those differ from lane to lane."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.ir import Block, SSAValue

from pir.dialects.array import ArrayOp
from pir.dialects.base import Op, ops_of
from pir.dialects.control import IfOp, WhileOp, terminator
from pir.dialects.maps import MapOp
from pir.dialects.overrides import CustomGradientOp
from pir.dialects.python import RaiseOp
from pir.dialects.shape import CheckOp, MeasureOp
from pir.dialects.types import ArrayType, type_of


class Obstacle(Exception):
    """Why the lanes of a map cannot run as one batch."""

    def __init__(self, reason: str, op: Op | None = None) -> None:
        super().__init__(f"line {op.place.line}: {reason}" if op is not None and op.place.line else reason)


def is_array(value: SSAValue) -> bool:
    return isinstance(type_of(value), ArrayType)


def sources(value: SSAValue) -> Sequence[SSAValue]:
    """What `value` is computed from, or is a copy of."""
    owner = value.owner
    op = owner.parent_op() if isinstance(owner, Block) else owner
    assert op is not None
    index = list[SSAValue](owner.args if isinstance(owner, Block) else op.results).index(value)
    if isinstance(op, WhileOp):
        return [op.operands[1 + index], terminator(op.body).operands[1 + index]]
    if isinstance(op, IfOp):
        return [terminator(block).operands[index] for block in op.blocks]
    if isinstance(op, MapOp):
        return [op.operands[index]] if isinstance(owner, Block) else [op.outputs[index]]
    if isinstance(op, CustomGradientOp):
        return [op.operands[1 + index]]
    return op.operands


def conditions(op: object) -> list[SSAValue]:
    """What decides which of an op's regions run, and how often."""
    if isinstance(op, WhileOp):
        return [op.operands[0], terminator(op.body).operands[0]]
    return [op.operands[0]] if isinstance(op, IfOp | MapOp) else []


class Variation:
    """A loop value that all lanes update alike, such as a counter, varies only after the loop, if their trips do."""

    def __init__(self, op: MapOp) -> None:
        self.body = op.body
        self.needed: set[SSAValue] = set()
        self.varying: set[SSAValue] = {op.body.args[0]}
        self._find_needed(op.outputs)
        self._spread()

    def ops(self, block: Block) -> list[Op]:
        """Those of `block` that are needed."""
        return [op for op in ops_of(block) if not self.needed.isdisjoint(op.results)]

    def walk(self, block: Block) -> Iterator[Op]:
        for op in self.ops(block):
            yield op
            if self.enters(op):
                for inner in op.blocks:
                    yield from self.walk(inner)

    def enters(self, op: Op) -> bool:
        """Whether `op` has regions that go into the batch. An inner map that is the same for all lanes stays a map."""
        return self.touches(op) if isinstance(op, MapOp) else isinstance(op, IfOp | WhileOp)

    def touches(self, op: Op) -> bool:
        return not (self.varying.isdisjoint(op.operands) and self.varying.isdisjoint(op.results))

    def diverges(self, op: Op) -> bool:
        """Whether lanes may take different paths through `op`."""
        return not self.varying.isdisjoint(conditions(op))

    def places(self, values: Sequence[SSAValue]) -> list[int]:
        """The positions of those that are needed."""
        return [index for index, value in enumerate(values) if value in self.needed]

    def captured(self, block: Block) -> list[SSAValue]:
        """The varying values from outside that `block` needs."""
        found: list[SSAValue] = []
        for op in block.walk():
            if isinstance(op, Op) and (op.next_op is None or not self.needed.isdisjoint(op.results)):
                found += [x for x in op.operands if x in self.varying and not block.is_ancestor(x.owner)]
        return [value for value in dict.fromkeys(found) if value in self.needed]

    def _find_needed(self, outputs: Sequence[SSAValue]) -> None:
        pending = list(outputs)
        while pending:
            value = pending.pop()
            if value in self.needed:
                continue
            self.needed.add(value)
            owner = value.owner
            if owner is not self.body:
                pending += [*sources(value), *conditions(owner)]
            if isinstance(owner, WhileOp):
                pending.append(owner.body.args[list[SSAValue](owner.results).index(value)])
            if isinstance(owner, MapOp):
                pending += owner.operands

    def _spread(self) -> None:
        count = 0
        while count != len(self.varying):  # each round marks a value, or is the last
            count = len(self.varying)
            for op in self.walk(self.body):
                if isinstance(op, MapOp):
                    self._mark_map(op)
                    continue
                for value in [*(op.body.args if isinstance(op, WhileOp) else ()), *op.results]:
                    if value in self.needed and self._varies(op, value):
                        self.varying.add(value)
                    if value in self.varying and is_array(value):  # its elements have the axis from the start
                        self.varying.update(filter(is_array, sources(value)))
                        if isinstance(op, WhileOp) and value.owner is op:
                            self.varying.add(op.body.args[list[SSAValue](op.results).index(value)])
        if not self.varying.isdisjoint(self.body.args[1:]):
            raise Obstacle("lanes add to a list that they share")

    def _mark_map(self, op: MapOp) -> None:
        if self.touches(op):
            self.varying.update([op.body.args[0], *op.results])
            self.varying.update(x for x in op.body.args[1:] if sources(x)[0] in self.varying)
            self.varying.update(sources(x)[0] for x in op.body.args[1:] if x in self.varying)

    def _varies(self, op: Op, value: SSAValue) -> bool:
        if isinstance(op, MeasureOp | RaiseOp):
            return False
        found = sources(value)
        if isinstance(op, CheckOp):
            return found[0] in self.varying
        if isinstance(op, ArrayOp) and not self.varying.isdisjoint(op.results):
            return True
        if value.owner is op and self.diverges(op) and found[0] is not found[1]:
            return True
        return not self.varying.isdisjoint(found)
