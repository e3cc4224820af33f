"""Computes at compile time what depends only on constants, and on weights that are not trainable."""

from __future__ import annotations

import math
from typing import cast

import numpy as np
from xdsl.ir import SSAValue

from pir.dialects.base import Op, ViewOp
from pir.dialects.building.builder import Builder
from pir.dialects.building.graph import INLINE_ELEMENTS, may_fold
from pir.dialects.building.value import Value
from pir.dialects.constant import WeightOp
from pir.dialects.shape import BroadcastOp
from pir.dialects.sizes import Sizes, Spec
from pir.dialects.types import tensor_type, type_of
from pir.errors import PirError
from pir.passes.rewrite import erase
from pir.weights.held import WeightView
from pir.weights.layout import Excerpt
from pir.weights.paging import check_file, release

FREE_BYTES = 32 << 10
"""A result may have this many bytes, or as many as its operands together: folding never widens a weight."""


class Folder:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.made: set[SSAValue] = set()

    def fold(self, op: Op) -> list[Value] | None:
        """Literals that equal the results of `op`, or None. A view of a weight shares the weight's memory."""
        operands = self.b.wrap(op.operands)
        if not all(map(self._is_known, operands)):
            return None
        nbytes = max(FREE_BYTES, sum(tensor_type(x.ssa).nbytes or 0 for x in operands))
        itemsize = max((type_of(result).dtype.itemsize for result in op.results), default=1)
        limit = INLINE_ELEMENTS if isinstance(op, BroadcastOp) else nbytes // itemsize
        if not may_fold(op, limit):
            return None
        if isinstance(op, ViewOp) and (view := self._view(op, operands)):
            values = [self.b.anonymous_weight(view)]
        elif (folded := self._computed(op, operands, limit)) is not None:
            values = [self.b.constant(array) for array in folded]
        else:
            return None
        self.made.update(x.ssa for x in values)
        return values

    def _is_known(self, x: Value) -> bool:
        if isinstance(x.op, WeightOp):
            return not x.op.trainable and self.b.weights.entries.get(x.op.key) is not None
        return x.const is not None

    def _computed(self, op: Op, operands: list[Value], limit: int) -> list[np.ndarray] | None:
        arrays = [self.b.known(x) for x in operands]
        folded = self.b.folded(op, arrays, limit)
        for array in arrays:
            assert array is not None
            release(array)
            check_file(array)
        return folded

    def _view(self, op: ViewOp, operands: list[Value]) -> WeightView | None:
        """The result as other elements of the same weight, found without reading it."""
        x, *sizes = operands
        source = self.b.weights.entries[x.op.key] if isinstance(x.op, WeightOp) else None
        if not isinstance(source, WeightView) or op.BARRIER or tensor_type(op.result).dtype != source.dtype:
            return None
        numbers = [int(cast(np.ndarray, self.b.known(size))) for size in sizes]
        offset, shape, strides = source.excerpt
        try:
            (spec,) = op.specs(Sizes(), [Spec(shape, source.dtype), *numbers])
        except PirError:
            return None  # the op may sit in a branch that never runs
        found = op.restride(Sizes(), Spec(shape, source.dtype), strides, spec, *numbers)
        if found is None or math.prod(spec.shape) <= INLINE_ELEMENTS:
            return None
        return WeightView(source.weight, Excerpt(offset + found[0], tuple(spec.shape), tuple(found[1])))

    def discard(self, values: list[SSAValue]) -> None:
        """Frees the intermediate results that nothing uses any more, so that a long chain holds two at a time."""
        for value in values:
            if value in self.made and isinstance(value.owner, WeightOp) and value.first_use is None:
                self.made.remove(value)
                del self.b.weights[value.owner.key]
                erase(value.owner)
