"""Concat of an empty part whose other sizes do not fit, which ONNX Runtime allows.

Such a part is reshaped to fit. That would hide from the passes which sizes are equal, and that a loop value only
grows, so it is done only for what can be of that kind: an input with sizes that nothing ties to another, the
elements of an empty array, and a loop value that starts with no size at all.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from xdsl.ir import SSAValue

from pir.compose.sizes import is_number, pick
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.shape import RefineOp, TransposeOp


class Empties:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self._loose: dict[SSAValue, set[int]] = {}

    def note(self, x: Value, axes: Iterable[int]) -> Value:
        """Notes that the sizes of `axes` may mean nothing if `x` is empty."""
        self._loose[x.ssa] = set(axes)
        return x

    def loose(self, x: Value, steps: int = 4) -> set[int]:
        if x.ssa in self._loose or not steps or not x.ranked:
            return self._loose.get(x.ssa, set())
        if isinstance(x.op, TransposeOp):
            return set(map(x.op.perm.index, self.loose(x.source(0), steps - 1)))
        if isinstance(x.op, ElementwiseOp | RefineOp):
            sources = [y for y in self.b.wrap(x.op.operands) if y.size != 1]
            if sources and all(y.ranked and y.rank == x.rank for y in sources):
                return set.intersection(*(self.loose(y, steps - 1) for y in sources))
        return {axis for axis, size in enumerate(x.shape) if size == 0}

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        b, axis = self.b, self.b.axis(axis, max(x.rank for x in parts))
        parts = [x for x in parts if x.rank <= axis or x.shape[axis] != 0] or parts[:1]
        if len(parts) == 1 or any(x.rank != parts[0].rank for x in parts):
            return b.concat(parts, axis)
        loose = [x.shape[axis] is None and bool(self.loose(x) - {axis}) for x in parts]
        if not any(loose):
            return b.concat(parts, axis)
        sizes = b.dims(parts[0] if all(loose) else parts[loose.index(False)])
        for x in reversed(parts) if all(loose) else ():
            sizes = self._sizes(x, axis, sizes)
        fitted = [b.reshape(x, self._sizes(x, axis, sizes)) if it else x for x, it in zip(parts, loose, strict=True)]
        known = [next(filter(None, column), None) for column in zip(*(x.shape for x in parts), strict=True)]
        return b.refine(b.concat(fitted, axis), [None if i == axis else size for i, size in enumerate(known)])

    def _sizes(self, x: Value, axis: int, otherwise: Sequence[Any]) -> list[Any]:
        """The sizes of `x`, or `otherwise` if it has no length along `axis`."""
        dims = self.b.dims(x)
        return [
            own
            if i == axis or (isinstance(own, int) and is_number(other, own))
            else pick(self.b, dims[axis] == 0, other, own)
            for i, (own, other) in enumerate(zip(dims, otherwise, strict=True))
        ]
