"""Computes at compile time what depends only on constants, and on weights that are not trainable."""

from __future__ import annotations

from xdsl.ir import SSAValue

from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.graph import INLINE_ELEMENTS
from pir.dialects.building.value import Value
from pir.dialects.constant import WeightOp
from pir.dialects.shape import BroadcastOp
from pir.dialects.types import type_of
from pir.passes.rewrite import erase

FREE_BYTES = 32 << 10
"""A result may have this many bytes, or as many as its operands together: folding never widens a weight."""


class Folder:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.made: set[SSAValue] = set()

    def fold(self, op: Op) -> list[Value] | None:
        """Literals that equal the results of `op`, or None. A view of a weight shares the weight's memory."""
        arrays = [self.b.known(x) for x in self.b.wrap(op.operands)]
        nbytes = max(FREE_BYTES, sum(array.nbytes for array in arrays if array is not None))
        itemsize = max((type_of(result).dtype.itemsize for result in op.results), default=1)
        limit = INLINE_ELEMENTS if isinstance(op, BroadcastOp) else nbytes // itemsize
        if (folded := self.b.folded(op, arrays, limit)) is None:
            return None
        values = [self.b.constant(array) for array in folded]
        self.made.update(x.ssa for x in values)
        return values

    def discard(self, values: list[SSAValue]) -> None:
        """Frees the intermediate results that nothing uses any more, so that a long chain holds two at a time."""
        for value in values:
            if value in self.made and isinstance(value.owner, WeightOp) and value.first_use is None:
                self.made.remove(value)
                del self.b.weights[value.owner.key]
                erase(value.owner)
