"""A program as an executable keeps it: portable, and with no IR until something has to be compiled."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from pir.base.callbacks import Callback
from pir.base.mapping import MappedFile, is_mapped
from pir.base.variants import Recipe, Variant
from pir.executor.attachments import Attachments
from pir.weights.held import HeldWeights
from pir.weights.table import Weight, WeightRef, WeightTable

if TYPE_CHECKING:
    from pir.dialects.control import ProgramOp
    from pir.dialects.program import Program


@dataclass(frozen=True)
class Source:
    text: bytes
    weights: WeightTable
    trainable: frozenset[str]
    anonymous: frozenset[str]
    """The weights that are only large constants, and that users do not see."""
    recipe: Recipe | None
    file: MappedFile | None = None
    """Where the weights are mapped from, if they are."""
    callbacks: tuple[Callback, ...] = ()
    """The Python functions that the text names."""
    attachments: Attachments = field(default_factory=Attachments)

    @staticmethod
    def of(program: Program) -> Source:
        from pir.dialects.constant import WeightOp
        from pir.dialects.control import walk
        from pir.dialects.python import callbacks_in
        from pir.dialects.stored import portable

        ops = [op for op in walk(program._op.body) if isinstance(op, WeightOp)]
        trainable = frozenset(op.key for op in ops if op.trainable)
        anonymous = frozenset(op.key for op in ops if op.anonymous)
        weights = program._weights
        weights.merge_equal([name for name in weights if name not in trainable])
        text, table = portable.dumps(program._op), WeightTable(dict(weights.entries))
        for name in trainable:
            if table.entries[name].transposed:  # a run reads it row-major
                table.entries[name] = WeightRef(Weight.of(table[name]))
        return Source(text, table, trainable, anonymous, program._recipe, callbacks=callbacks_in(program._op.body))

    def op(self) -> ProgramOp:
        from pir.dialects.stored import portable

        return portable.loads(self.text)

    def program(self) -> Program:
        from pir.dialects.program import Program

        return Program(self.op(), WeightTable(dict(self.weights.entries)), self.recipe)

    def own_arrays(self) -> dict[str, np.ndarray]:
        """The weights, which no later write to their file can change."""
        with self.file or nullcontext():
            return {name: x.copy() if is_mapped(x) else x for name, x in self.weights.arrays().items()}

    def with_weights(self, arrays: dict[str, np.ndarray]) -> Source:
        weights = WeightTable(self.weights.entries | {name: WeightRef(Weight.of(x)) for name, x in arrays.items()})
        if arrays.keys() - self.trainable:
            weights.merge_equal([name for name in weights if name not in self.trainable])
        return replace(self, weights=weights)

    def variant(self, key: Variant) -> Program:
        """The model, imported again for the calls that have `key`. It shares the weights."""
        from pir.dialects.program import Program
        from pir.formats.onnx import reimport

        assert self.recipe
        module = reimport(self.recipe, key, HeldWeights(self.weights))
        return Program(module.op, module.weights)
