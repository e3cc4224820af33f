"""Weights, each held once: in row-major order, or in the panels that products read, from which it can be rebuilt."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from pir.weights.layout import Excerpt, Layout

TIED_BYTES = 64 << 10
"""A matrix of at least this size is compared with the transposes of the others."""


class Weight:
    """A tensor that never changes. `forms` has it in one layout or more, which together hold every element."""

    __slots__ = ("_digest", "dtype", "forms", "shape")

    def __init__(self, dtype: np.dtype[Any], shape: Sequence[int], forms: dict[Layout | None, np.ndarray]) -> None:
        self.dtype, self.shape, self.forms = dtype, tuple(shape), forms
        self._digest: bytes | None = None

    @staticmethod
    def of(array: np.ndarray) -> Weight:
        return Weight(array.dtype, array.shape, {None: np.require(array, requirements=["C", "A", "E"])})

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def array(self) -> np.ndarray:
        """The elements in row-major order, which must not be written. From panels, this is a new array."""
        forms = self.forms
        if None in forms:
            return forms[None]
        whole = np.empty(self.shape, self.dtype)
        for layout, packed in forms.items():
            if layout and not layout.is_derived:
                layout.unpack(packed, whole)
        return whole

    @property
    def digest(self) -> bytes:
        """Equal for equal weights."""
        if self._digest is None:
            digest = xxhash.xxh3_128(f"{self.dtype} {self.shape}".encode())
            digest.update(self.array().reshape(-1).view(np.uint8).data)
            self._digest = digest.digest()
        return self._digest

    def laid_out(self, wanted: Collection[Layout | None]) -> Weight:
        """The same weight in the `wanted` layouts. This one takes them too, so that its old ones can be freed at once."""
        forms = self.forms
        if not forms.keys() >= set(wanted):
            whole = self.array()
            forms = {key: whole if key is None else forms[key] if key in forms else key.pack(whole) for key in wanted}
            if None not in forms and not self._is_covered_by(
                [key.excerpt for key in wanted if key and not key.is_derived]
            ):
                forms[None] = whole
            self.forms = forms
        twin = Weight(self.dtype, self.shape, forms)
        twin._digest = self._digest
        return twin

    def _is_covered_by(self, excerpts: Sequence[Excerpt]) -> bool:
        count = math.prod(self.shape)
        for excerpt in excerpts:  # most are the whole weight, with its axes in another order
            step = 1
            for stride, size in sorted(zip(excerpt.strides, excerpt.shape, strict=True)):
                step *= size if stride == step else 1
            if step == count:
                return True
        seen = np.zeros(count, bool)
        for excerpt in excerpts:
            excerpt.on(seen)[...] = True
        return bool(seen.all())


class WeightRef(NamedTuple):
    weight: Weight
    transposed: bool = False

    def array(self) -> np.ndarray:
        return self.weight.array().T if self.transposed else self.weight.array()


class WeightTable(Mapping[str, np.ndarray]):
    """Weights by name. Several names may share one."""

    def __init__(self, entries: dict[str, WeightRef]) -> None:
        self.entries = entries

    @staticmethod
    def of(arrays: Mapping[str, np.ndarray]) -> WeightTable:
        if isinstance(arrays, WeightTable):
            return arrays
        return WeightTable({name: WeightRef(Weight.of(array)) for name, array in arrays.items()})

    def __getitem__(self, name: str) -> np.ndarray:
        return self.entries[name].array()

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def arrays(self) -> dict[str, np.ndarray]:
        """All of them at once. Names that share a weight share its memory."""
        whole = {weight: weight.array() for weight in self.distinct()}
        return {name: whole[weight].T if flipped else whole[weight] for name, (weight, flipped) in self.entries.items()}

    def distinct(self) -> list[Weight]:
        return list(dict.fromkeys(entry.weight for entry in self.entries.values()))

    def merge_equal(self, names: Collection[str]) -> None:
        """Lets those of `names` that are equal, or that are each other's transpose, share one weight."""
        firsts: dict[bytes, WeightRef] = {}
        matrices: defaultdict[tuple[Any, ...], list[Weight]] = defaultdict(list)
        # Of a matrix and its transpose, the tall one is kept: it is the embedding, whose rows are looked up.
        for name in sorted(names, key=lambda name: (self.entries[name].weight.shape or (0,))[-1]):
            weight, flipped = self.entries[name]
            if weight.digest not in firsts:
                firsts[weight.digest] = WeightRef(weight)
                if len(weight.shape) == 2 and weight.nbytes >= TIED_BYTES and None in weight.forms:
                    matrix = weight.array()
                    others = matrices[_glimpse(matrix.T)]
                    if twin := next((other for other in others if _is_transpose(matrix, other.array())), None):
                        firsts[weight.digest] = WeightRef(twin, True)
                    else:
                        matrices[_glimpse(matrix)].append(weight)
            first = firsts[weight.digest]
            self.entries[name] = WeightRef(first.weight, first.transposed != flipped)


def _glimpse(matrix: np.ndarray) -> tuple[Any, ...]:
    rows, columns = matrix.shape
    return matrix.dtype, matrix.shape, matrix[:: rows // 8 + 1, :: columns // 8 + 1].tobytes()


def _is_transpose(a: np.ndarray, b: np.ndarray, tile: int = 256) -> bool:
    """Bit for bit, and in tiles that stay in the cache."""
    a, b = (x.view(f"u{x.itemsize}") for x in (a, b.T))
    corners = ((i, j) for i in range(0, a.shape[0], tile) for j in range(0, a.shape[1], tile))
    return all(np.array_equal(a[i : i + tile, j : j + tile], b[i : i + tile, j : j + tile]) for i, j in corners)
