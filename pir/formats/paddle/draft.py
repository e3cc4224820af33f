"""The program that an import is building, as the rules see it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from pir.compose import random
from pir.dialects.bits import EntropyOp
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.formats.paddle.document import Document
from pir.formats.paddle.variables import Variables


class Draft:
    def __init__(self, document: Document, weights: dict[str, np.ndarray]) -> None:
        self.b = Builder(simplify=True)
        self.document, self.weights = document, weights
        self.variables = Variables(self.b, document)
        self.outputs: list[tuple[int, str, int]] = []
        """Each output's column, name and id."""
        self._entropy: Value | None = None
        self._trips: list[Value] = []
        self._keys = 0

    @contextmanager
    def in_trip(self, counters: Sequence[Value]) -> Iterator[None]:
        """Keys that are made inside differ with `counters`."""
        outer, self._trips = self._trips, [*self._trips, *counters]
        try:
            yield
        finally:
            self._trips = outer

    def fresh_key(self) -> Value:
        """A key for random numbers that no other op, trip or run has."""
        if self._entropy is None:
            with self.b.inside(self.b.root, cast(Any, self.b.root.first_op)):
                self._entropy = self.b.emit(EntropyOp)
        self._keys += 1
        return random.derive(self.b, self._entropy, self._keys, *self._trips)
