"""Deformable convolution: each tap reads the image at an offset from its usual place."""

from __future__ import annotations

import math

from pir.compose import sampling
from pir.compose.sizes import move_axis, positions
from pir.compose.windows import Window
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.reduce import wide_dtype


def deformed_conv(
    b: Builder,
    x: Value,
    filters: Value,
    offsets: Value,
    mask: Value | None,
    window: Window,
    groups: int,
    offset_groups: int,
) -> Value:
    """The channels of `offsets` are [offset group, *tap, axis], and those of `mask` [offset group, *tap]."""
    rank, wide = x.rank - 2, wide_dtype(x.dtype)
    (batch, channels, *sizes), outputs, count = b.dims(x), b.dims(offsets)[2:], b.dims(filters)[0]
    grid = [batch, offset_groups, *window.kernel, *outputs]
    offsets = offsets.astype(wide).reshape(*grid[: 2 + rank], rank, *outputs)
    taps = []
    for axis in range(rank):
        start = positions(b, outputs[axis], 2 + rank + axis, len(grid)) * window.strides[axis] - window.pads[axis]
        usual = start + positions(b, window.kernel[axis], 2 + axis, len(grid)) * window.dilations[axis]
        taps.append(sampling.taps_around(b, usual.astype(wide) + b.index(offsets, axis, 2 + rank), "linear"))
    pixels = move_axis(b, x.reshape(batch, offset_groups, channels // offset_groups, *sizes), 2, -1)
    terms = sampling.weighted_pixels(b, pixels, [positions(b, grid[i], i, len(grid)) for i in range(2)], taps)
    columns = sum(terms[1:], terms[0])
    columns = move_axis(b, columns if mask is None else columns * mask.reshape(*grid, 1), -1, 2)
    depth = channels // groups * math.prod(window.kernel)
    columns = columns.reshape(batch, groups, depth, math.prod(outputs))
    return (filters.reshape(groups, count // groups, depth) @ columns).reshape(batch, count, *outputs).astype(x.dtype)
