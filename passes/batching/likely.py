"""The shapes that a map's values probably have, where the forecast cannot be sure. Only the size of a chunk follows from them.

The elements of a list are taken to be alike, as those of a tape are, and a branch to give the larger of its two shapes.
"""

from __future__ import annotations

from pir.dialects.array import ArrayAddOp, ArrayPopOp, ArrayReadOp
from pir.dialects.base import Op
from pir.dialects.control import IfOp, WhileOp
from pir.dialects.sizes import UNKNOWN, Size, is_
from pir.passes.batching.forecast import Forecast, Sizes
from pir.passes.batching.varying import is_array, sources


def _likelier(a: Size, b: Size) -> Size:
    if a is UNKNOWN or is_(a, 0) or is_(a, 1):
        return a if is_(b, 0) or (is_(b, 1) and a is not UNKNOWN) else b
    return a


def _merged(first: Sizes, second: Sizes) -> Sizes:
    """An empty list may have no rank."""
    return tuple(map(_likelier, first, second)) if len(first) == len(second) else first or second


class LikelyShapes(Forecast):
    def stretch(self, a: Size, b: Size) -> Size:
        return _likelier(a, b) if a is UNKNOWN or b is UNKNOWN else super().stretch(a, b)

    def _inferred(self, op: Op) -> list[Sizes]:
        if isinstance(op, ArrayAddOp):
            return [_merged(self.shapes[op.operands[1]], self.shapes[op.operands[0]])]
        if isinstance(op, ArrayPopOp | ArrayReadOp):
            return [self.shapes[op.operands[0]]] * len(op.results)
        return super()._inferred(op)

    def _branch(self, op: IfOp) -> None:
        for block in op.blocks:
            self._block(block)
        for index in self.variation.places(op.results):
            self._define(op.results[index], _merged(*(self.shapes[x] for x in sources(op.results[index]))))

    def _loop(self, op: WhileOp) -> None:
        super()._loop(op)
        for value in (*op.body.args, *op.results):
            if is_array(value) and value in self.variation.needed:
                first, following = sources(value)
                self._define(value, _merged(self.shapes[first], self.shapes[following]))
                self._define(first, self.shapes[value])
