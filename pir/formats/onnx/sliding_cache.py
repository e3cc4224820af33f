"""The KV cache of GroupQueryAttention with `sliding_window_cache`, which holds only the latest positions.

They lie in order from row 0. When the cache is full, the oldest go in one step: as many as the capacity exceeds the
window, and one more. So what a cache holds follows from the length of the sequence alone.
"""

from __future__ import annotations

from pir.compose.sizes import Size
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value


class SlidingCache:
    """One step, in which each sequence of the batch grows from `before` tokens to `after`."""

    def __init__(self, b: Builder, rows: Value, window: int, before: Value, after: Value) -> None:
        self.b, self.window = b, window
        self.capacity = b.where(rows < window, window + window // 4, rows)
        """A cache that is smaller than the window grows, and ends with rows to spare, so that few steps copy it."""
        self.first = self._dropped(before)
        """The position in row 0 of the cache that comes in."""
        held = before - self.first
        self.starts = b.check(held, held <= rows, "the cache is too small to hold the window of the earlier tokens")
        self._shifts = self._dropped(after) - self.first

    def _dropped(self, length: Value) -> Value:
        step = self.capacity - self.window + 1
        return (self.b.maximum(length - self.capacity, 0) + step - 1) // step * step

    def columns(self, bias: Value, count: Size) -> Value:
        """Of a bias for all positions, the columns for the first `count` rows of the cache."""
        b = self.b
        batch, heads, queries, width = b.dims(bias)
        positions = b.minimum(self.first[:, None, None, None] + b.arange(count), width - 1)
        others = b.arange(batch)[:, None, None, None], b.arange(heads)[:, None, None], b.arange(queries)[:, None]
        return b.gather(bias, [*others, positions])

    def evicted(self, cache: Value) -> Value:
        """A cache that has grown by the step's tokens, without the positions that no longer fit. Most steps copy nothing."""
        b = self.b
        batch, heads, rows, _ = b.dims(cache)

        def moved() -> list[Value]:
            kept = b.minimum(self._shifts[:, None, None] + b.arange(self.capacity), rows - 1)
            return [b.gather(cache, [b.arange(batch)[:, None, None], b.arange(heads)[:, None], kept])]

        return b.branch(
            (self._shifts.max() > 0) | ((rows >= self.window) & (rows != self.capacity)), moved, lambda: [cache]
        )[0]
