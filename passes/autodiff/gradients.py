"""The gradients that one block of the backward pass has gathered so far."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from xdsl.ir import SSAValue

from pir.dialects.building.value import Value
from pir.dialects.gradient import Part
from pir.dialects.logic import AndOp, BitOp, OrOp
from pir.dialects.types import TensorType
from pir.passes.autodiff.backward import Backward
from pir.passes.autodiff.reach import Gradient, added, always, implies, never

MOST_WAITING = 8
"""How many parts may wait for a whole gradient to be added to. Each holds memory until then."""


class Sums:
    """A part waits for a whole gradient, so that no zeros are made for it if one comes."""

    def __init__(self, b: Backward, made: set[SSAValue]) -> None:
        self.b = b
        self.made = made
        """Every value that has served as a gradient, in any block."""
        self.whole: dict[SSAValue, Gradient[Value]] = {}
        self.waiting: defaultdict[SSAValue, list[Gradient[Part]]] = defaultdict(list)
        self._flags: dict[tuple[type[BitOp], SSAValue, SSAValue], Value] = {}
        """Each is made once, since gradients with the very same flag are added without an If."""

    def __contains__(self, value: SSAValue) -> bool:
        return value in self.whole or value in self.waiting

    def add(self, value: SSAValue, g: Gradient[Any]) -> None:
        if never(g.reached):
            return
        g = replace(g, stray=False) if always(g.reached) else g
        if isinstance(g.amount, Part):
            self.waiting[value].append(g)
            if value in self.whole or len(self.waiting[value]) > MOST_WAITING:
                self._settle(value, self.take(value))
            return
        self.made.add(g.amount.ssa)
        self._settle(value, self._sum(value, self.whole[value], g) if value in self.whole else g)

    def take(self, value: SSAValue) -> Gradient[Value]:
        """Removes the gradient of `value`, and gives it whole."""
        b = self.b
        if value not in self.whole:
            self._settle(value, self._joined(value) or Gradient(b.zero_gradient(b.of(value)), b.constant(False)))
        elif value in self.waiting:
            self._settle(value, self.whole[value])
        return self.whole.pop(value)

    def _sum(self, value: SSAValue, first: Gradient[Value], second: Gradient[Any]) -> Gradient[Value]:
        return added(self.b, first, second, self.b.of(value), self.either(first.reached, second.reached))

    def _settle(self, value: SSAValue, g: Gradient[Value]) -> None:
        for part in self.waiting.pop(value, ()):
            self.made.add(g.amount.ssa)
            g = self._sum(value, g, part)
        self.made.add(g.amount.ssa)
        wanted = self.b.gradient_type(self.b.of(value))
        self.whole[value] = (
            replace(g, amount=self.b.narrowed(g.amount, wanted)) if isinstance(wanted, TensorType) else g
        )

    def _joined(self, value: SSAValue) -> Gradient[Value] | None:
        """The waiting parts side by side, if they are tiles that cover `value`, as the results of a split are."""
        parts = self.waiting.get(value, [])
        tiles = sorted((g.amount.tile for g in parts if g.amount.tile), key=lambda tile: tile.start)
        if not tiles or len(tiles) < len(parts) or (reached := self.shared_flag([value])) is None:
            return None
        axis = tiles[0].axis
        meet = all(a.stop == b.start and b.axis == axis for a, b in itertools.pairwise(tiles))
        if not meet or (tiles[0].start, tiles[-1].stop) != (0, self.b.of(value).shape[axis]):
            return None
        del self.waiting[value]
        return Gradient(self.b.concat([tile.values for tile in tiles], axis), reached, any(g.stray for g in parts))

    # Flags

    def either(self, first: Value, second: Value) -> Value:
        return (
            first if implies(second, first) else second if implies(first, second) else self._flag(OrOp, first, second)
        )

    def both(self, first: Value, second: Value) -> Value:
        return (
            first if implies(first, second) else second if implies(second, first) else self._flag(AndOp, first, second)
        )

    def _flag(self, op: type[BitOp], first: Value, second: Value) -> Value:
        if (key := (op, first.ssa, second.ssa)) not in self._flags:
            self._flags[key] = self.b.emit(op, first, second)
        return self._flags[key]

    def _terms(self, value: SSAValue) -> list[Gradient[Any]]:
        return [*([self.whole[value]] if value in self.whole else []), *self.waiting.get(value, ())]

    def shared_flag(self, values: Iterable[SSAValue]) -> Value | None:
        """The `reached` of all that has been gathered for `values`, if they have the same."""
        first, *rest = (g for value in values for g in self._terms(value))
        return first.reached if all(g.under(first.reached) for g in rest) else None

    def split_off(self, values: Iterable[SSAValue]) -> tuple[Sums, bool]:
        """Moves the gradients of `values` to new sums, where they count as reached; and tells if any was stray."""
        inner, stray = Sums(self.b, self.made), False
        for value in values:
            for g in self._terms(value):
                inner.add(value, replace(g, reached=self.b.constant(True)))
                stray |= g.stray
            self.whole.pop(value, None)
            self.waiting.pop(value, None)
        return inner, stray

    def merge(self, inner: Sums, reached: Value, stray: bool) -> None:
        """Adds the gradients of `inner`, which hold only where `reached` does."""
        for value in [*inner.whole, *inner.waiting]:
            for g in inner._terms(value):
                self.add(value, replace(g, reached=self.both(reached, g.reached), stray=stray or g.stray))
