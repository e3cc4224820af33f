"""The gradients that one block of the backward pass has gathered so far."""

from __future__ import annotations

import itertools
from collections import defaultdict

from xdsl.ir import SSAValue

from pir.dialects.gradient import Part
from pir.dialects.types import TensorType
from pir.dialects.value import Value
from pir.passes.autodiff.backward import Backward

MOST_WAITING = 8
"""How many parts may wait for a whole gradient to be added to. Each holds memory until then."""


class Sums:
    """A part waits for a whole gradient, so that no zeros are made for it if one comes."""

    def __init__(self, b: Backward, made: set[SSAValue]) -> None:
        self.b = b
        self.made = made
        """Every value that has served as a gradient, in any block."""
        self.whole: dict[SSAValue, Value] = {}
        self.waiting: defaultdict[SSAValue, list[Part]] = defaultdict(list)

    def __contains__(self, value: SSAValue) -> bool:
        return value in self.whole or value in self.waiting

    def add(self, value: SSAValue, g: Value | Part) -> None:
        if isinstance(g, Part):
            self.waiting[value].append(g)
            if value in self.whole or len(self.waiting[value]) > MOST_WAITING:
                self._settle(value, self.take(value))
            return
        self.made.add(g.ssa)
        self._settle(value, self.b.add_gradients(self.whole[value], g) if value in self.whole else g)

    def take(self, value: SSAValue) -> Value:
        """Removes the gradient of `value`, and gives it whole."""
        if value not in self.whole:
            joined = self._joined(value)
            self._settle(value, self.b.zero_gradient(self.b.of(value)) if joined is None else joined)
        elif value in self.waiting:
            self._settle(value, self.whole[value])
        return self.whole.pop(value)

    def _settle(self, value: SSAValue, g: Value) -> None:
        for part in self.waiting.pop(value, ()):
            self.made.add(g.ssa)
            g = part.add_to(g)
        self.made.add(g.ssa)
        wanted = self.b.gradient_type(self.b.of(value))
        self.whole[value] = self.b.narrowed(g, wanted) if isinstance(wanted, TensorType) else g

    def _joined(self, value: SSAValue) -> Value | None:
        """The waiting parts side by side, if they are tiles that cover `value`, as the results of a split are."""
        parts = self.waiting.get(value, [])
        tiles = sorted((part.tile for part in parts if part.tile), key=lambda tile: tile.start)
        if not tiles or len(tiles) < len(parts):
            return None
        axis = tiles[0].axis
        meet = all(a.stop == b.start and b.axis == axis for a, b in itertools.pairwise(tiles))
        if not meet or (tiles[0].start, tiles[-1].stop) != (0, self.b.of(value).shape[axis]):
            return None
        del self.waiting[value]
        return self.b.concat([tile.values for tile in tiles], axis)
