"""Entropy for the programs that a builder calls: other bits for each call, in each trip of a loop too."""

from __future__ import annotations

import numpy as np

from pir.compose.random import derive
from pir.dialects.base import ops_of
from pir.dialects.bits import EntropyOp
from pir.dialects.building.builder import Builder
from pir.dialects.building.graph import sweep
from pir.dialects.building.value import Value
from pir.dialects.constant import WeightOp
from pir.dialects.effects import AssignOp
from pir.dialects.program import Module

_COUNT = "\0calls"


class Draws:
    """The calls are counted in a weight, since loops and branches carry those. The finished program does not keep it."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._values: tuple[Value, Value] | None = None

    def fresh(self) -> Value:
        b = self._b
        if self._values is None:
            entropy = b._hoisted(EntropyOp.make([], {}, b.place))
            self._values = b.wrap(entropy.results)[0], b.state(_COUNT, np.int64(0))
        entropy, count = self._values
        calls = b.current(count) + 1
        b.assign(count, calls)
        return derive(b, entropy, calls)

    def forget_count(self, module: Module) -> None:
        """Each run starts it at 0."""
        if self._values is None:
            return
        count = self._values[1].ssa
        for op in ops_of(module.body):
            if isinstance(op, AssignOp) and op.weight is count:
                module.body.erase_op(op)
        count.replace_all_uses_with(Builder(module).constant(0).ssa)
        assert isinstance(count.owner, WeightOp)
        module.body.erase_op(count.owner)
        del module.weights[_COUNT]
        sweep(module.body)
