"""The weights of a program that is being built or rewritten. One is read only when its elements are asked for."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from pir.weights.layout import Excerpt
from pir.weights.table import Weight, WeightRef, WeightTable


class WeightView(NamedTuple):
    """Some elements of a weight, in whatever layout it is held."""

    weight: Weight
    excerpt: Excerpt

    @staticmethod
    def of(entry: WeightRef) -> WeightView:
        whole = Excerpt.whole(entry.weight.shape)
        return WeightView(entry.weight, whole.transposed((1, 0)) if entry.transposed else whole)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.weight.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.excerpt.shape

    @property
    def size(self) -> int:
        return self.excerpt.size

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def array(self) -> np.ndarray:
        return self.excerpt.on(self.weight.array())

    def entry(self) -> WeightRef:
        """A program names only whole weights and their transposes, so any other view becomes a weight of its own."""
        for transposed in (False, True) if len(self.weight.shape) == 2 else (False,):
            if self == WeightView.of(entry := WeightRef(self.weight, transposed)):
                return entry
        return WeightRef.of(self.array())


Held = np.ndarray | WeightView
"""Both have a `dtype`, a `shape`, a `size` and `nbytes`."""


class HeldWeights(MutableMapping[str, np.ndarray]):
    """Arrays by key. `entries` has what stands for each, which tells its type and whose view it is without reading it."""

    def __init__(self, weights: Mapping[str, Any] | None = None) -> None:
        self.entries: dict[str, Held]
        if isinstance(weights, WeightTable):
            self.entries = {key: WeightView.of(entry) for key, entry in weights.entries.items()}
        else:
            self.entries = dict(weights.entries if isinstance(weights, HeldWeights) else weights or {})

    def __getitem__(self, key: str) -> np.ndarray:
        entry = self.entries[key]
        return entry.array() if isinstance(entry, WeightView) else entry

    def __setitem__(self, key: str, array: np.ndarray) -> None:
        self.entries[key] = array

    def __delitem__(self, key: str) -> None:
        del self.entries[key]

    def __contains__(self, key: object) -> bool:
        return key in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def clear(self) -> None:
        self.entries.clear()

    def only(self, keys: Collection[str]) -> HeldWeights:
        return HeldWeights({key: entry for key, entry in self.entries.items() if key in keys})

    def table(self) -> WeightTable:
        """For a finished program. It shares the weights that these are views of."""
        return WeightTable(
            {key: x.entry() if isinstance(x, WeightView) else WeightRef.of(x) for key, x in self.entries.items()}
        )
