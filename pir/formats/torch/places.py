"""Where a model's stored tensors lie in PyTorch's memory, which says which of them share elements."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np


class Extent(NamedTuple):
    """Equal for tied tensors. The offset and the strides count elements of `width` bytes."""

    storage: Hashable
    width: int
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    def overlaps(self, other: Extent) -> bool:
        if self.storage != other.storage or 0 in (*self.sizes, *other.sizes):
            return False
        origin = np.empty(1, np.uint8)
        return bool(np.shares_memory(self._phantom(origin), other._phantom(origin)))

    def _phantom(self, origin: np.ndarray) -> np.ndarray:
        """An array with the addresses of its bytes, counted from `origin`. It must not be read."""
        strides = [stride * self.width for stride in (self.offset, *self.strides)]
        return np.lib.stride_tricks.as_strided(origin, (2, *self.sizes, self.width), (*strides, 1))[1]


class Stored(NamedTuple):
    """A parameter, a buffer or a constant. Tied ones have the same array."""

    array: np.ndarray
    extent: Extent
