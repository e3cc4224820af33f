"""The weights of `pir.load_weights` and `pir.quantise`. They never change, so a compilation may make them its own."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pir.capture.objects import Array, Dict
from pir.dialects.building.encoded import EncodedValue
from pir.weights.encoded import EncodedArray
from pir.weights.loading import LoadedWeights
from pir.weights.mapped import is_mapped, owner_of, place_in_owner


def is_weight(x: Any) -> bool:
    """Whether an argument is taken as a weight. A part of a mapped tensor, such as one batch of it, is an input."""
    cls = type(x)
    if cls is np.ndarray:
        return is_mapped(x) and x.nbytes == owner_of(x).nbytes
    return cls is EncodedArray or cls is LoadedWeights


def _extent(x: Any) -> tuple[Any, Hashable]:
    """The object that has the memory of `x`, and what tells `x` from the others in that."""
    if type(x) is EncodedArray:
        return owner_of(x.blocks), (place_in_owner(x.blocks), x.encoding, x.exact, x.transposed)
    return (owner_of(x), place_in_owner(x)) if type(x) is np.ndarray else (x, None)


@dataclass(frozen=True, slots=True, eq=False)
class SameWeight:
    """What a guard expects: this weight, or another view of just the same bytes. It keeps neither alive."""

    item: weakref.ref[Any]
    owner: weakref.ref[Any]
    place: Hashable

    @staticmethod
    def as_(x: Any) -> SameWeight:
        owner, place = _extent(x)
        return SameWeight(weakref.ref(x), weakref.ref(owner), place)

    def is_met_by(self, x: Any) -> bool:
        if x is None:
            return False
        if x is self.item():
            return True
        owner, place = _extent(x)
        return owner is self.owner() and place == self.place


class Encoded(Array):
    """Stands for an `EncodedArray`. To what does not know of it, it is a read-only array of the decoded weights."""

    cls = EncodedArray
    advice = "np.array gives a float32 copy that can be written"

    def __init__(self, value: EncodedValue, original: EncodedArray | None = None) -> None:
        super().__init__(value.decoded())
        self.frozen = "an encoded array"
        self.value, self.original = value, original
        self.parts: dict[int | None, Encoded] = {}
        """Its transpose, and the matrices of a stack, as far as they have been asked for."""
        self.is_constant = False
        """Whether a branch passes on that it has picked this one, and not its elements."""


class Loaded(Dict):
    """Stands for the mapping that `pir.load_weights` gives."""

    cls = LoadedWeights
    original: LoadedWeights
