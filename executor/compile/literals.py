"""Says which weight each constant tensor is a view of, so that an artifact names that weight and holds no copy."""

from __future__ import annotations

from collections.abc import Collection, Hashable

import numpy as np

from pir.dialects.constant import ConstantOp, WeightOp
from pir.executor.artifact import Literal
from pir.weights.held import HeldWeights, WeightView
from pir.weights.layout import Excerpt
from pir.weights.table import Weight, WeightTable


class Literals:
    def __init__(self, held: HeldWeights, program: WeightTable, trainable: Collection[str]) -> None:
        """`held` is the module's own table, to which folding adds. It has started as views of those of the `program`."""
        self._held = held
        self._names = {entry.weight: name for name, entry in program.entries.items() if name not in trainable}
        self._made: dict[Hashable, tuple[int, np.ndarray]] = {}

    def elements(self, op: ConstantOp | WeightOp) -> np.ndarray:
        return op.array if isinstance(op, ConstantOp) else self._held[op.key]

    def _view(self, op: ConstantOp | WeightOp) -> WeightView | None:
        """None for an array that the compiler has made."""
        entry = self._held.entries[op.key] if isinstance(op, WeightOp) else None
        return entry if isinstance(entry, WeightView) else None

    def of(self, op: ConstantOp | WeightOp) -> Literal:
        if view := self._view(op):
            assert isinstance(op, WeightOp)
            return Literal(op.key if op.trainable else self._names[view.weight], view.excerpt)
        array = self.elements(op)
        key = op.data if isinstance(op, ConstantOp) else op.key, array.shape, array.dtype
        return Literal(self._made.setdefault(key, (len(self._made), array))[0], Excerpt.whole(array.shape))

    def whole_bytes(self, op: ConstantOp | WeightOp) -> int:
        """The size of the weight that it is a view of."""
        view = self._view(op)
        return view.weight.nbytes if view else self.elements(op).nbytes

    def finish(self, used: Collection[str | int]) -> list[Weight]:
        """Gives the arrays that the compiler made, and lets go of all others."""
        made = [Weight.of(array if number in used else np.empty(0)) for number, array in self._made.values()]
        self._held.clear()
        self._names, self._made = {}, {}
        return made
