"""Finds the sizes of a lane's results that follow from values outside the map, and so are known before any lane runs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.constant import is_literal
from pir.dialects.control import WhileOp, captures, terminator
from pir.dialects.maps import MapOp
from pir.dialects.shape import CheckOp
from pir.dialects.sizes import UNKNOWN, Size, Sizes, known
from pir.dialects.types import SIZE
from pir.passes.analysis.symbolic import Shapes, Symbol, same_size


def lane_shapes(b: Builder, block: Block) -> list[list[int | Value]] | None:
    """The shape of each value that `block` yields, computed from its captures; or None if only a lane can tell one."""
    outside = set(captures(block))
    shapes = _LaneShapes(block, outside)
    found = [shapes[value] for value in terminator(block).operands]
    symbols = [size for shape in found for size in shape if not known(size)]
    if not all(isinstance(part, tuple) and part[0] in outside for size in symbols for part in _parts(size)):
        return None
    order = {value: number for number, value in enumerate(captures(block))}

    def built(size: Size) -> int | Value:
        if known(size):
            return size
        total = None
        for value, axis in sorted(_parts(size), key=lambda part: (order[part[0]], part[1])):
            (x,) = b.wrap([value])
            own = b.maximum(x, 0) if axis == _ITSELF else b.dim(x, axis)
            total = own if total is None else b.where(total == 1, own, total)
        assert total is not None
        return total

    return [[*map(built, shape)] for shape in found]


_ITSELF = -1
"""In the place of an axis: the value is the size."""


def _parts(size: Size) -> frozenset[Any]:
    assert isinstance(size, Symbol)
    return size.parts


class _LaneShapes(Shapes):
    def __init__(self, block: Block, outside: set[SSAValue]) -> None:
        Sizes.__init__(self)
        self._symbols: dict[frozenset[Hashable], Symbol] = {}
        self._shapes, self._numbers = {}, {}
        for value in (*outside, *block.args):
            self._define(value)
            if value.type == SIZE.attribute and not is_literal(value):
                self._numbers[value] = self._symbol([(value, _ITSELF)])
        self._visit(block)

    def _kept_shapes(self, loop: WhileOp) -> list[Sequence[Size]]:
        """Supposes that each size stays as it enters, until a trip bears out all that is still supposed."""
        shapes = [list(self._shapes.get(first, ())) for first in loop.operands[1:]]
        is_settled = False
        while not is_settled:  # each round gives up a size, or is the last
            for argument, shape in zip(loop.body.args, shapes, strict=True):
                self._define(argument, shape)
            self._visit(loop.body)
            is_settled = True
            for value, shape in zip(terminator(loop.body).operands[1:], shapes, strict=True):
                for axis, size in enumerate(self._shapes.get(value, [UNKNOWN] * len(shape))[: len(shape)]):
                    if shape[axis] is not UNKNOWN and not same_size(size, shape[axis]):
                        shape[axis], is_settled = UNKNOWN, False
        return [*shapes]

    def _note_number(self, op: Op) -> None:
        for result in op.results:  # an earlier round may have supposed too much
            self._numbers.pop(result, None)
        super()._note_number(op)
        if isinstance(op, CheckOp) and op.x in self._numbers:
            self._numbers[op.result] = self._numbers[op.x]

    def _infer(self, op: Op) -> list[Sequence[Size]]:
        if not isinstance(op, MapOp):
            return super()._infer(op)
        for argument, value in zip(op.body.args, op.operands, strict=True):
            self._define(argument, self._shapes.get(value, ()))
            if argument.index and value in self._numbers:
                self._numbers[argument] = self._numbers[value]
        self._visit(op.body)
        return [(self._numbers.get(op.count, UNKNOWN), *self[value]) for value in op.outputs]
