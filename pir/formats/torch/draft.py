"""The program that an import is building, as the rules see it."""

from __future__ import annotations

from typing import Any, cast

from pir.compose import random
from pir.compose.sizes import Size
from pir.dialects.bits import EntropyOp
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.formats.torch import symbols
from pir.formats.torch.aliases import Tensor, Writes
from pir.formats.torch.document import Symbolic


class Draft:
    def __init__(self) -> None:
        self.b = Builder(simplify=True)
        self.writes = Writes(self.b)
        self.symbols: dict[str, Size] = {}
        """Those that the inputs' sizes give."""
        self.verdict = Tensor(self.b.constant(0))
        """A 0 that has passed through every assertion so far. The outputs depend on it, so none is dropped."""
        self._draws = Tensor(self.b.constant(0))
        self._entropy: Value | None = None

    def size(self, size: int | Symbolic) -> Size:
        return size if isinstance(size, int) else symbols.compute(self.b, size.text, self.symbols)

    def insist(self, condition: Any, message: str) -> None:
        condition = self.b.value(condition)
        if condition.const is None or not condition.const.all():
            self.writes.replace(self.verdict, self.b.check(self.verdict.value, condition, message))

    def fresh_key(self) -> Value:
        """A key for random numbers that no other draw of this run has, nor any of another run."""
        if self._entropy is None:
            with self.b.inside(self.b.root, cast(Any, self.b.root.first_op)):
                self._entropy = self.b.emit(EntropyOp)
        self.writes.replace(self._draws, self._draws.value + 1)  # loops carry it, as they do any tensor that changes
        return random.derive(self.b, self._entropy, self._draws.value)
