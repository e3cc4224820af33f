"""Resizing, sampling and shuffling images."""

from __future__ import annotations

import math
from typing import Any

from pir.compose import layout, resize, sampling
from pir.compose.sizes import along, at_least
from pir.dialects.building.value import Value
from pir.dialects.types import F32, F64, I64
from pir.errors import LoadError
from pir.formats.paddle.channels import channels_back, channels_first
from pir.formats.paddle.rules import Floats, Node, Sizes, one_of, rule


@rule("nearest_interp", "linear_interp", "bilinear_interp", "trilinear_interp", "bicubic_interp")
def interpolate(
    n: Node,
    x: Value,
    out_size: Sizes | None,
    size_tensor: Sizes | None,
    scale_tensor: Value | None,
    *,
    out_d: int = 0,
    out_h: int = 0,
    out_w: int = 0,
    scale: Floats = (),
    align_corners: bool = True,
    align_mode: int = 1,
) -> Value:
    """The new sizes come from the first that is given of: the size operands, a scale, and the size attributes."""
    b, x = n.b, channels_first(n, x)
    old, rank = b.dims(x)[2:], x.rank - 2
    if not 1 <= rank <= 3:
        raise LoadError(f"a {x.type} cannot be resized")
    sizes = size_tensor or out_size
    scales: list[Any] = [None] * rank
    if not sizes and (scale_tensor is not None or (scale and min(scale) > 0)):
        factors = b.broadcast_to(b.constant(scale[:rank]) if scale_tensor is None else scale_tensor, [rank])
        scales = list(factors.astype(F32))
        sizes = b.elements((b.vector(old).astype(F32) * factors.astype(F32)).astype(I64))
    sizes = sizes or [out_d, out_h, out_w][-rank:]
    if len(sizes) != rank:
        raise LoadError(f"{len(sizes)} sizes do not suit a {x.type}")
    unchanged = (b.vector(sizes) == b.vector(old)).all()
    if unchanged.const:
        return channels_back(n, x)
    scales = [factor if factor is None else b.where(unchanged, 1, factor) for factor in scales]
    for axis, target in reversed(list(enumerate(map(resize.Target, sizes, scales), 2))):
        if n.name == "nearest_interp":
            x = _nearest(n, x, axis, target, align_corners)
        else:
            x = _smooth(n, x, axis, target, align_corners, align_mode)
    return channels_back(n, x)


def _smooth(n: Node, x: Value, axis: int, target: resize.Target, align_corners: bool, align_mode: int) -> Value:
    b, cubic = n.b, n.name == "bicubic_interp"
    coordinates = "align_corners" if align_corners else "half_pixel" if cubic or not align_mode else "asymmetric"
    if x.rank == 4 and not (isinstance(target.size, int) and target.size > 1):
        # In two dimensions, Paddle takes a single new pixel from the start of the axis, and not from its middle.
        scale = target.size / b.dim(x, axis) if target.scale is None else target.scale
        target = target._replace(scale=b.where(b.value(target.size) > 1, scale, math.inf))
    return resize.resize(b, x, {axis: target}, resize.Method("cubic" if cubic else "linear", coordinates))


def _nearest(n: Node, x: Value, axis: int, target: resize.Target, align_corners: bool) -> Value:
    """In float32, as in Paddle: where a position falls on a pixel's edge, the rounding decides which it gets."""
    b, old = n.b, n.b.dim(x, axis)
    if align_corners:
        ratio = (old - 1).astype(F32) / b.value(at_least(b, target.size - 1, 1)).astype(F32)
    else:
        ratio = old.astype(F32) / b.value(target.size).astype(F32) if target.scale is None else 1 / target.scale
    source = b.arange(target.size).astype(F32) * ratio
    source = source.astype(F64) + 0.5 if align_corners else source
    return b.gather(x, [b.minimum(source.astype(I64), old - 1)], axis)


@rule("grid_sample")
def grid_sample(
    n: Node, x: Value, grid: Value, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = True
) -> Value:
    mode = one_of({"bilinear": "linear", "nearest": "nearest"}, mode, "mode")
    one_of(dict.fromkeys(["zeros", "border", "reflection"]), padding_mode, "padding_mode")
    return sampling.grid_sample(n.b, x, grid, mode, padding_mode, align_corners)


@rule("affine_grid")
def affine_grid(n: Node, theta: Value, output_shape: Sizes, *, align_corners: bool = True) -> Value:
    b, sizes, coordinates = n.b, output_shape[2:], []
    for axis, size in enumerate(sizes):
        steps = b.arange(size) * 2
        line = steps / at_least(b, size - 1, 1) - 1 if align_corners else (steps + 1) / size - 1
        coordinates.append(b.broadcast_to(along(b, line.astype(theta.dtype), axis, len(sizes)), sizes))
    points = b.stack([*reversed(coordinates), b.ones(sizes, theta.dtype)], -1)
    return points @ b.unsqueeze(theta.mT, range(1, len(sizes)))


@rule("roi_align")
def roi_align(
    n: Node,
    x: Value,
    boxes: Value,
    boxes_num: Value | None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Value:
    b, each = n.b, n.b.arange(n.b.dim(boxes, 0))
    images = each * 0 if boxes_num is None else (each[:, None] >= boxes_num.cumsum(0)).sum(1)
    size = (pooled_height, pooled_width)
    return sampling.roi_align(b, x, boxes, images, size, spatial_scale, max(sampling_ratio, 0), aligned)


@rule("pixel_shuffle")
def pixel_shuffle(n: Node, x: Value, *, upscale_factor: int = 1) -> Value:
    return channels_back(n, layout.depth_to_space(n.b, channels_first(n, x), upscale_factor))


@rule("pixel_unshuffle")
def pixel_unshuffle(n: Node, x: Value, *, downscale_factor: int = 1) -> Value:
    return channels_back(n, layout.space_to_depth(n.b, channels_first(n, x), downscale_factor))


@rule("channel_shuffle")
def channel_shuffle(n: Node, x: Value, *, groups: int) -> Value:
    x = channels_first(n, x)
    batch, channels, height, width = sizes = n.b.dims(x)
    grouped = x.reshape(batch, groups, channels // groups, height, width)
    return channels_back(n, grouped.transpose(0, 2, 1, 3, 4).reshape(sizes))
