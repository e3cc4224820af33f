"""A builder for exporters' shape arithmetic, which is most of the nodes of a model with dynamic sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from pir.compose.sharing import SharingBuilder
from pir.dialects.base import Op, TensorOp
from pir.dialects.building.value import Value
from pir.dialects.logic import EqualOp
from pir.dialects.shape import DimOp, ReshapeOp, SqueezeOp, TransposeOp, UnsqueezeOp
from pir.dialects.slicing import SHAPE_VECTOR, ConcatOp, SliceOp, viewed
from pir.dialects.types import I64, SIZE, TensorType

_MOVES = (ConcatOp, ReshapeOp, SliceOp, SqueezeOp, TransposeOp, UnsqueezeOp)


class FoldingBuilder(SharingBuilder):
    """Simplifies each op, and builds an op on sizes only once: making an op costs far more than looking it up."""

    def __init__(self) -> None:
        super().__init__(simplify=True)
        self._made: dict[Hashable, Value] = {}
        self._traces: dict[SSAValue, np.ndarray | None] = {}

    def _once(self, key: Hashable, build: Callable[[], Value]) -> Value:
        x = self._made.get(key)
        if x is None or not (x.op and x.op.parent in self.scopes):
            x = build()
            if _holds_sizes(x):
                self._made[key] = x
        return x

    def emit(self, cls: type[Op], *operands: Any, **settings: Any) -> Value:
        emit, values = super().emit, [self.value(x) for x in operands]
        if not issubclass(cls, TensorOp) or cls.BARRIER:
            return emit(cls, *values, **settings)
        if cls is EqualOp and _never_equal(*values):
            return self.constant(False)
        named = [(name, tuple(it) if isinstance(it, list) else it) for name, it in settings.items()]
        return self._once((cls, *[x.ssa for x in values], *named), lambda: emit(cls, *values, **settings))

    def constant(self, value: Any, dtype: Any = None) -> Value:
        constant = super().constant
        if type(value) is int and (dtype is None or dtype is I64):
            return self._once(value, lambda: constant(value, I64))
        return constant(value, dtype)

    def subscript(self, x: Value, key: Any) -> Value:
        return self.index(x, key) if type(key) is int and x.ranked and x.rank else super().subscript(x, key)

    def vector(self, sizes: Sequence[Any]) -> Value:
        vector, key = super().vector, tuple(size.ssa if isinstance(size, Value) else size for size in sizes)
        return self._once(key, lambda: vector(sizes))

    # Sizes that have only been moved about, as PyTorch's pads are, are read from where they came.

    def _traced(self, x: Value, steps: int = 12) -> np.ndarray | None:
        """The elements of a small int64 tensor, each an int or a scalar value, if no op is needed to tell them."""
        if x.const is not None:
            return x.const.astype(object)
        if not x.rank:
            (boxed := np.empty((), object)).fill(x)
            return boxed
        op, sources = x.op, self.wrap(x.op.operands) if x.op else []
        tensors, bounds = (sources, []) if isinstance(op, ConcatOp) else (sources[:1], sources[1:])
        if not (steps and isinstance(op, _MOVES) and len(tensors) <= SHAPE_VECTOR and all(map(_holds_sizes, tensors))):
            return None
        parts = []
        for source in tensors:
            if source.ssa not in self._traces:
                self._traces[source.ssa] = self._traced(source, steps - 1)
            if (part := self._traces[source.ssa]) is None:
                return None
            parts.append(part)
        if isinstance(op, ConcatOp):
            return np.concatenate(parts, op.axis)
        if isinstance(op, TransposeOp):
            return parts[0].transpose(op.perm)
        if isinstance(op, SliceOp):
            numbers = [int(bound.const) for bound in bounds if bound.const is not None]
            return viewed(parts[0], op.path(numbers)) if len(numbers) == len(bounds) else None
        return parts[0].reshape([size or 0 for size in x.shape]) if parts[0].size == x.size else None

    def _sizes_in(self, x: Value) -> np.ndarray | None:
        return self._traced(x) if x.dtype == I64 and _holds_sizes(x) and x.rank == 1 else None

    def elements(self, vector: Value) -> list[Any]:
        return super().elements(vector) if (sizes := self._sizes_in(vector)) is None else sizes.tolist()

    def index(self, x: Any, position: Any, axis: int = 0) -> Value:
        x, position = self.value(x), self.size_value(position)
        if axis == 0 and position.const is not None and (sizes := self._sizes_in(x)) is not None:
            if -len(sizes) <= int(position.const) < len(sizes):
                return self.value(sizes[int(position.const)])
        return super().index(x, position, axis)

    def gather(self, x: Any, indices: Sequence[Any], axis: int = 0) -> Value:
        if len(indices) == 1 and self.value(indices[0]).type == SIZE:
            return self.index(x, indices[0], axis)
        return super().gather(x, indices, axis)


def _never_equal(x: Value, y: Value) -> bool:
    """Exporters compare each size with -1."""
    return isinstance(x.op, DimOp) and y.type == SIZE and y.const is not None and int(y.const) < 0


def _holds_sizes(x: Value) -> bool:
    type_ = x.type
    return (
        isinstance(type_, TensorType) and type_.dtype.kind in "ib" and (type_.size or SHAPE_VECTOR + 1) <= SHAPE_VECTOR
    )
