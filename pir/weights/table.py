"""Weights, each held once: in row-major order, or in the panels that products read, from which it can be rebuilt."""

from __future__ import annotations

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from pir.base.mapping import pages_of
from pir.weights.layout import Excerpt, Layout, aligned_empty
from pir.weights.mapped import is_mapped
from pir.weights.paging import check_file, copy_into, release, row_major_bytes

TIED_BYTES = 64 << 10
"""A matrix of at least this size is compared with the transposes of the others."""

_IN_USE = weakref.WeakValueDictionary[tuple[bytes, Layout | None], np.ndarray]()
"""The arrays that executables read, by digest and layout. Another that needs the same takes it from here."""


def own_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy_into(copy, array)
    return copy


class Weight:
    """A tensor that never changes. `forms` has it in one layout or more, which together hold every element."""

    __slots__ = ("_digest", "dtype", "forms", "shape")

    def __init__(self, dtype: np.dtype[Any], shape: Sequence[int], forms: dict[Layout | None, np.ndarray]) -> None:
        self.dtype, self.shape, self.forms = dtype, tuple(shape), forms
        self._digest: bytes | None = None

    @staticmethod
    def of(array: np.ndarray) -> Weight:
        """A row-major array is not copied. One that lies in a file of weights stays there until it is laid out."""
        if not is_mapped(array):
            array = np.require(array, requirements=["C", "A", "E"])
        elif not array.flags.c_contiguous:
            array = own_copy(array)
        return Weight(array.dtype, array.shape, {None: array})

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def array(self) -> np.ndarray:
        """The elements in row-major order, which must not be written. From panels, this is a new array."""
        forms = self.forms
        if None in forms:
            check_file(forms[None])
            return forms[None]
        if (whole := self._shared(None)) is None:
            whole = aligned_empty(self.shape, self.dtype)
            for layout, packed in forms.items():
                if layout and not layout.is_derived:
                    layout.unpack(packed, whole)
        return whole

    @property
    def digest(self) -> bytes:
        """Equal for equal weights."""
        if self._digest is None:
            digest = xxhash.xxh3_128(f"{self.dtype} {self.shape}".encode())
            for piece in row_major_bytes(self.array()):
                digest.update(piece)
            self._digest = digest.digest()
        return self._digest

    def _shared(self, layout: Layout | None) -> np.ndarray | None:
        return _IN_USE.get((self._digest, layout)) if self._digest else None

    def laid_out(self, wanted: Collection[Layout | None]) -> Weight:
        """The same weight in the `wanted` layouts, none of them in a file of weights.

        This one takes them too, so that its old ones can be freed at once.
        """
        old = self.forms
        at_hand = {layout: array for layout, array in old.items() if not is_mapped(array)}
        forms = old
        if len(at_hand) < len(old) or (wanted and at_hand.keys() != set(wanted)):
            layouts, whole = list(wanted), functools.cache(self.array)
            if None not in wanted and not self._is_covered_by([x.excerpt for x in wanted if x and not x.is_derived]):
                layouts.append(None)
            forms = {key: at_hand[key] if key in at_hand else self._in(key, whole) for key in layouts}
            self.forms = forms
        for layout, array in forms.items():
            if self._digest and pages_of(array) is None:
                _IN_USE.setdefault((self._digest, layout), array)
        twin = Weight(self.dtype, self.shape, forms)
        twin._digest = self._digest
        return twin

    def _in(self, layout: Layout | None, whole: Callable[[], np.ndarray]) -> np.ndarray:
        if (array := self._shared(layout)) is not None:
            return array
        if layout is None:
            return own_copy(whole()) if is_mapped(whole()) else whole()
        array = layout.pack(whole())
        release(whole())
        check_file(whole())
        return array

    def _is_covered_by(self, excerpts: Sequence[Excerpt]) -> bool:
        count = math.prod(self.shape)
        for excerpt in excerpts:  # most are the whole weight, with its axes in another order
            step = 1
            for stride, size in sorted(zip(excerpt.strides, excerpt.shape, strict=True)):
                step *= size if stride == step else 1
            if step == count:
                return True
        if sum(excerpt.size for excerpt in excerpts) < count:
            return False
        seen = np.zeros(count, bool)
        for excerpt in excerpts:
            excerpt.on(seen)[...] = True
        return bool(seen.all())


class WeightRef(NamedTuple):
    weight: Weight
    transposed: bool = False

    @staticmethod
    def of(array: np.ndarray) -> WeightRef:
        """The transpose of a row-major matrix is not copied either."""
        if array.ndim == 2 and array.flags.f_contiguous and not array.flags.c_contiguous:
            return WeightRef(Weight.of(array.T), True)
        return WeightRef(Weight.of(array))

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
        return WeightTable({name: WeightRef.of(array) for name, array in arrays.items()})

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
    sample = matrix[:: rows // 8 + 1, :: columns // 8 + 1].tobytes()
    release(matrix)
    return matrix.dtype, matrix.shape, sample


def _is_transpose(a: np.ndarray, b: np.ndarray, tile: int = 256) -> bool:
    """Bit for bit, and in tiles that stay in the cache."""
    a, b = (x.view(f"u{x.itemsize}") for x in (a, b.T))
    corners = ((i, j) for i in range(0, a.shape[0], tile) for j in range(0, a.shape[1], tile))
    same = all(np.array_equal(a[i : i + tile, j : j + tile], b[i : i + tile, j : j + tile]) for i, j in corners)
    release(a)
    release(b)
    return same
