"""Padding, tiling, and other rearrangements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir.compose.sizes import Size, all_static, at_least, is_number, require
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value

PAD_MODES = ("constant", "reflect", "symmetric", "edge", "wrap")


def pad(b: Builder, x: Value, widths: Sequence[tuple[Size, Size]], mode: str = "constant", value: Any = 0) -> Value:
    """`x` with a border, given a (before, after) pair for each axis.

    A negative width crops. Modes that repeat the tensor's own elements see only what is left of it.
    """
    borders = [(at_least(b, before, 0), at_least(b, after, 0)) for before, after in widths]
    if mode == "constant":
        return _crop(b, b.pad(x, borders, value), widths)
    x = _crop(b, x, widths)
    for axis, (before, after) in enumerate(borders):
        if not (is_number(before, 0) and is_number(after, 0)):
            x = _extend(b, x, axis, before, after, mode)
    return x


def _crop(b: Builder, x: Value, widths: Sequence[tuple[Size, Size]]) -> Value:
    crops = {}
    for axis, ((before, after), size) in enumerate(zip(widths, b.dims(x), strict=True)):
        if not all_static((before, after)) or min(before, after) < 0:
            start, stop = at_least(b, -before, 0), size - at_least(b, -after, 0)
            crops[axis] = slice(require(b, start, start <= stop, "more is cropped than an axis holds"), stop)
    return b.slice(x, crops)


def _extend(b: Builder, x: Value, axis: int, before: Size, after: Size, mode: str) -> Value:
    size = b.dims(x)[axis]
    source = b.arange(before + size + after) - before
    if mode == "edge":
        source = b.clip(source, 0, size - 1)
    elif mode == "wrap":
        source = source % at_least(b, size, 1)
    elif mode == "reflect":
        source = size - 1 - abs(source % at_least(b, 2 * size - 2, 1) - (size - 1))
    elif mode == "symmetric":
        source = source % at_least(b, 2 * size, 1)
        source = b.minimum(source, 2 * size - 1 - source)
    else:
        raise b.error(f"the padding mode {mode!r} is not one of {', '.join(PAD_MODES)}")
    return b.gather(x, [source], axis)


def tile(b: Builder, x: Value, repeats: Sequence[Size]) -> Value:
    """`x` repeated along each axis."""
    pairs = list(zip(repeats, b.dims(x), strict=True))
    if all(is_number(count, 1) or is_number(size, 1) for count, size in pairs):
        return b.broadcast_to(x, [count * size for count, size in pairs])
    repeated = b.broadcast_to(b.unsqueeze(x, range(0, 2 * x.rank, 2)), [size for pair in pairs for size in pair])
    return repeated.reshape([count * size for count, size in pairs])


def triangle(b: Builder, x: Value, diagonal: Size, upper: bool) -> Value:
    """The last two axes' upper or lower triangle, from `diagonal` on, and zeros elsewhere."""
    rows, columns = map(b.arange, b.dims(x)[-2:])
    offset = columns - rows[:, None]
    return b.where(offset >= diagonal if upper else offset <= diagonal, x, b.constant(0, x.dtype))


def depth_to_space(b: Builder, x: Value, block: int, channels_first: bool = True) -> Value:
    """Pixel shuffle. With `channels_first` the input's channels are [c, block, block], and else [block, block, c]."""
    batch, channels, height, width = b.dims(x)
    channels = channels // (block * block)
    if channels_first:
        x = x.reshape(batch, channels, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    else:
        x = x.reshape(batch, block, block, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    return x.reshape(batch, channels, height * block, width * block)


def space_to_depth(b: Builder, x: Value, block: int, channels_first: bool = True) -> Value:
    """The inverse of `depth_to_space`."""
    batch, channels, height, width = b.dims(x)
    x = x.reshape(batch, channels, height // block, block, width // block, block)
    x = x.transpose((0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4))
    return x.reshape(batch, channels * block * block, height // block, width // block)
