"""Reading images at positions between their pixels."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from pir.compose.resize import cubic_weight
from pir.compose.sizes import for_range, move_axis, positions
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import I64

Tap = tuple[Value, Value]
"""Positions on one axis, as floats, and their weights."""


def taps_around(b: Builder, source: Value, mode: str) -> list[Tap]:
    """The pixels that "nearest", "linear" or "cubic" interpolation reads for each position."""
    if mode == "nearest":
        return [(b.round(source), b.full(b.dims(source), 1, source.dtype))]
    low = b.floor(source)
    if mode == "linear":
        return [(low, low + 1 - source), (low + 1, source - low)]
    return [(low + i, cubic_weight(b, low + i - source if i > 0 else source - (low + i))) for i in range(-1, 3)]


def weighted_pixels(b: Builder, x: Value, leading: Sequence[Value], taps: Sequence[list[Tap]]) -> list[Value]:
    """One term for each combination of taps. `x` is [*leading, *spatial, channels], and counts as 0 outside."""
    per_axis = []
    for size, axis in zip(b.dims(x)[len(leading) : -1], taps, strict=True):
        inside = [(source >= 0) & (source < b.value(size).astype(source.dtype)) for source, _ in axis]
        per_axis.append([(b.where(ok, s, 0).astype(I64), w, ok) for ok, (s, w) in zip(inside, axis, strict=True)])
    terms = []
    for combination in itertools.product(*per_axis):
        indices, weights, oks = zip(*combination, strict=True)
        term = b.gather(x, [*leading, *indices]) * math.prod(weights[1:], start=weights[0])[..., None]
        terms.append(b.where(functools.reduce(operator.and_, oks)[..., None], term, 0))
    return terms


def _reflect(b: Builder, x: Value, low: float, span: Value) -> Value:
    return b.where(span > 0, low + span - abs((x - low) % (2 * span) - span), 0)


def grid_sample(b: Builder, x: Value, grid: Value, mode: str, padding: str, align_corners: bool) -> Value:
    """Samples [n, c, *spatial] at [n, *output, rank] points in [-1, 1], whose first coordinate is the last axis's.

    `mode` is "nearest", "linear" or "cubic", and `padding` is "zeros", "border" or "reflection".
    """
    rank, wide = x.rank - 2, wide_dtype(grid.dtype)
    if not 1 <= rank <= 4 or grid.rank != x.rank:
        raise b.error(f"a grid that is a {grid.type} does not suit a {x.type}")
    grid = b.refine(grid, [*grid.shape[:-1], rank]).astype(wide)

    def moved_inside(source: Value, size: Value) -> Value:
        if padding == "reflection":
            source = _reflect(b, source, 0, size - 1) if align_corners else _reflect(b, source, -0.5, size)
        return source if padding == "zeros" else b.clip(source, 0, size - 1)

    taps = []
    for axis in range(rank):
        size, unit = b.dim(x, 2 + axis).astype(wide), grid[..., rank - 1 - axis] + 1
        source = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if mode == "cubic":
            taps.append([(moved_inside(tap, size), weight) for tap, weight in taps_around(b, source, mode)])
        else:
            taps.append(taps_around(b, moved_inside(source, size), mode))
    terms = weighted_pixels(b, move_axis(b, x, 1, -1), [positions(b, b.dim(x, 0), 0, rank + 1)], taps)
    return move_axis(b, sum(terms[1:], terms[0]), -1, 1).astype(x.dtype)


def roi_align(
    b: Builder,
    x: Value,
    boxes: Value,
    images: Value,
    size: tuple[int, int],
    scale: float,
    samples: int,
    half_pixel: bool,
    how: str = "mean",
) -> Value:
    """Pools each (x1, y1, x2, y2) of `boxes`, in the image that `images` names, to `size` by "mean" or "max".

    Each cell takes `samples` points along each axis, or with 0 about one for each pixel: an empty box then gives 0.
    """
    wide = wide_dtype(x.dtype)
    boxes = boxes.astype(wide) * scale - (0.5 if half_pixel else 0)
    pixels = move_axis(b, x, 1, -1)

    def axis_taps(start: Value, stop: Value, axis: int) -> list[Tap]:
        """The taps of [cell down, sample down, cell across, sample across]."""
        cell = (stop - start if half_pixel else b.maximum(stop - start, 1)) / size[axis]
        count = b.constant(samples) if samples > 0 else b.maximum(b.ceil(cell).astype(I64), 1)
        offsets = (positions(b, count, 2 * axis + 1, 4).astype(wide) + 0.5) / count.astype(wide)
        source = start + (positions(b, size[axis], 2 * axis, 4).astype(wide) + offsets) * cell
        length = b.dim(x, 2 + axis).astype(wide)
        near = (source >= -1) & (source <= length) & ((cell > 0) | (samples > 0))
        return [(tap, b.where(near, w, 0)) for tap, w in taps_around(b, b.clip(source, 0, length - 1), "linear")]

    def pool(i: Value, results: Value) -> list[Value]:
        box = boxes[i]
        terms = weighted_pixels(b, pixels[images[i]], [], [axis_taps(box[1], box[3], 0), axis_taps(box[0], box[2], 1)])
        pooled = (
            functools.reduce(b.maximum, terms).max((1, 3)) if how == "max" else sum(terms[1:], terms[0]).mean((1, 3))
        )
        return [b.append(results, move_axis(b, pooled, -1, 0).astype(x.dtype))]

    count = b.dims(boxes)[0]
    return b.array_stack(for_range(b, count, [b.array(x.dtype)], pool)[0]).reshape(count, b.dims(x)[1], *size)
