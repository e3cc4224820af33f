"""Resizing, sampling and detection."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir.compose import deformation, sampling, selection, windows
from pir.compose import resize as resizing
from pir.compose.sizes import for_range, is_dim, is_number, per_channel, pick, positions, require
from pir.dialects.building.value import Value
from pir.dialects.types import F64, I64
from pir.errors import LoadError
from pir.formats.onnx.node import Node
from pir.formats.onnx.rules import Floats, Ints, choice, rule


def _reals(n: Node, vector: Value, count: int) -> list[Any]:
    """The elements: NumPy numbers if they are known, and else values."""
    vector = n.b.refine(vector, [count])
    return list(vector if (array := n.b.known(vector)) is None else array)


def _whole(n: Node, x: Value) -> Any:
    return n.size(n.b.floor(x).astype(I64))


def _scaled(n: Node, size: Any, scale: Any, region: tuple[Any, Any] = (0.0, 1.0)) -> resizing.Target:
    b = n.b
    scale = require(b, scale, scale > 0, "the scales must be positive")
    if not isinstance(scale, Value) and float(scale).is_integer():
        return resizing.Target(size * int(scale), float(scale), region)
    scale = b.value(scale)
    # In float32, as the scales are: 10 times 0.7 is then 7, and not 6.
    return resizing.Target(_whole(n, b.value(size).astype(scale.dtype) * scale), scale, region)


def _scaled_axes(n: Node, old: Sequence[Any], scales: Sequence[Any], regions: Sequence[Any]) -> list[resizing.Target]:
    """Scales that change no size at all leave the tensor as it is."""
    targets = [_scaled(n, *entry) for entry in zip(old, scales, regions, strict=True)]
    changes = [t.size == size for t, size in zip(targets, old, strict=True) if not is_number(t.scale, 1)]
    if any(isinstance(t.scale, float) and t.scale > 1 for t in targets) or not changes:
        return targets
    same = functools.reduce(operator.and_, changes)
    return [t if is_number(t.scale, 1) else t._replace(scale=pick(n.b, same, 1.0, t.scale)) for t in targets]


@rule("Resize")
def resize(
    n: Node,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if n.opset < 11:
        return upsample(n, x, roi, mode=mode)
    b, listed = n.b, [n.b.axis(axis, x.rank) for axis in axes or range(x.rank)]
    method = resizing.Method(
        choice(mode, "mode", *resizing.MODES),
        choice(coordinate_transformation_mode, "coordinate_transformation_mode", *resizing.COORDINATES),
        choice(nearest_mode, "nearest_mode", *resizing.ROUNDINGS),
        cubic_coeff_a,
        bool(antialias),
        bool(exclude_outside),
        extrapolation_value,
    )
    policy = choice(keep_aspect_ratio_policy, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    old, count = [b.dims(x)[axis] for axis in listed], len(listed)
    regions = [(0.0, 1.0)] * count
    if method.coordinates == "tf_crop_and_resize" and roi is not None:
        ends = _reals(n, roi, 2 * count)
        regions = list(zip(ends[:count], ends[count:], strict=True))
    if sizes is not None and sizes.size != 0:
        new = n.sizes(b.refine(sizes, [count]))
        scaling: list[Any] = [1.0 if is_dim(size, x, axis) else None for size, axis in zip(new, listed, strict=True)]
        if policy != "stretch":
            ratios = [b.value(size) / b.value(was) for size, was in zip(new, old, strict=True)]
            scale = functools.reduce(b.minimum if policy == "not_larger" else b.maximum, ratios)
            new, scaling = [_whole(n, scale * b.value(was).astype(F64) + 0.5) for was in old], [scale] * count
        targets = list(map(resizing.Target, new, scaling, regions))
    elif scales is not None:
        targets = _scaled_axes(n, old, _reals(n, scales, count), regions)
    else:
        raise LoadError("it needs scales or sizes")

    def resized(y: Value) -> list[Value]:
        return [resizing.resize(b, y, dict(zip(listed, targets, strict=True)), method)]

    only_picks = mode == "nearest" and method.coordinates != "tf_crop_and_resize"
    return (n.moved(x, resized) if only_picks else resized(x))[0]


@rule("Upsample")
def upsample(n: Node, x: Value, factors: Value | None = None, *, mode: str = "nearest", scales: Floats = ()) -> Value:
    listed = list(np.array(scales, np.float32)) if factors is None else _reals(n, factors, x.rank)
    targets = dict(enumerate(_scaled_axes(n, n.b.dims(x), listed, [(0.0, 1.0)] * x.rank)))
    return resizing.resize(
        n.b,
        x,
        targets,
        resizing.Method(choice(mode, "mode", "nearest", "linear"), "asymmetric", resizing.CEIL_TO_SHRINK),
    )


@rule("GridSample")
def grid_sample(
    n: Node, x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    mode = choice(mode.removeprefix("bi"), "mode", *resizing.MODES)
    padding = choice(padding_mode, "padding_mode", "zeros", "border", "reflection")
    return sampling.grid_sample(n.b, x, grid, mode, padding, bool(align_corners))


@rule("AffineGrid")
def affine_grid(n: Node, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    b, known = n.b, theta.shape[1]
    batch, _, *sizes = n.sizes(size if known is None else b.refine(size, [known + 2]))
    rank = len(sizes)
    theta = b.refine(theta, [None, rank, rank + 1])
    theta = b.unsqueeze(require(b, theta, b.dims(theta)[0] == batch, "the batch sizes differ"), range(1, rank + 1))
    grid = theta[..., rank]
    for axis, count in enumerate(sizes):
        step, length = positions(b, count, axis, rank + 1).astype(theta.dtype), b.value(count).astype(theta.dtype)
        point = 1 - 2 * (length - 1 - step) / b.maximum(length - 1, 1) if align_corners else (2 * step + 1) / length - 1
        grid = grid + theta[..., rank - 1 - axis] * point
    return grid


@rule("RoiAlign")
def roi_align(
    n: Node,
    x: Value,
    boxes: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    coordinates = coordinate_transformation_mode or ("half_pixel" if n.opset >= 16 else "output_half_pixel")
    half_pixel = (
        choice(coordinates, "coordinate_transformation_mode", "half_pixel", "output_half_pixel") == "half_pixel"
    )
    how = "max" if choice(mode, "mode", "avg", "max") == "max" else "mean"
    size = (output_height, output_width)
    return sampling.roi_align(n.b, x, boxes, images, size, spatial_scale, sampling_ratio, half_pixel, how)


@rule("MaxRoiPool")
def max_roi_pool(n: Node, x: Value, boxes: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    b, (count, _), (height, width) = n.b, n.b.dims(boxes), pooled_shape
    scaled = boxes[:, 1:] * spatial_scale
    corners = (b.sign(scaled) * b.floor(abs(scaled) + 0.5)).astype(I64)

    def pool(i: Value, results: Value) -> list[Value]:
        image, empty = x[boxes[i, 0].astype(I64)], b.constant(False)
        for axis, cells in ((1, height), (2, width)):
            start, size, cell = corners[i, 2 - axis], b.dim(image, axis), b.arange(cells)[:, None]
            length = b.maximum(corners[i, 4 - axis] - start + 1, 1)
            low, high = (
                b.clip(start + end, 0, size) for end in (cell * length // cells, -(-(cell + 1) * length // cells))
            )
            taps = b.minimum(low + b.arange(b.maximum((high - low).max(), 1)), high - 1)
            image = b.gather(image, [b.clip(taps, 0, size - 1)], axis).max(axis + 1)
            empty = empty | (high <= low if axis == 1 else (high <= low).T)
        return [b.append(results, b.where(empty, 0, image))]

    return b.array_stack(for_range(b, count, [b.array(x.dtype)], pool)[0]).reshape(count, b.dims(x)[1], height, width)


@rule("NonMaxSuppression")
def non_max_suppression(
    n: Node,
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    b, (batch, classes, _) = n.b, n.b.dims(scores)
    boxes = b.refine(boxes, [None, None, 4])
    boxes = require(b, boxes, b.dims(boxes)[1] == b.dims(scores)[2], "the boxes and the scores differ in number")
    first, second = boxes[:, :, :2], boxes[:, :, 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = b.minimum(first, second), b.maximum(first, second)
    most, iou = 0 if limit is None else n.size(limit), 0.0 if overlap is None else n.scalar(overlap)

    def select(i: Value, rows: Value) -> list[Value]:
        image, label = i // b.maximum(classes, 1), i % b.maximum(classes, 1)
        own = scores[image, label]
        candidates = b.arange(b.dim(own, 0)) if threshold is None else b.nonzero(own > n.scalar(threshold))[0]
        order = candidates[own[candidates].argsort(0, descending=True)]
        kept = order[selection.suppress(b, low[image][order], high[image][order], iou, most)]
        return [b.append(rows, b.stack([b.full(b.dims(kept), image), b.full(b.dims(kept), label), kept], 1))]

    return b.array_concat(for_range(b, batch * classes, [b.array(I64)], select)[0])


@rule("Col2Im")
def col2im(
    n: Node,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    b, sizes, block = n.b, n.sizes(image_shape), n.sizes(block_shape)
    rank, (batch, rows, _) = len(sizes), b.dims(x)
    window = windows.Window.of([1] * rank, strides, dilations, pads)
    padded = [before + size + after for size, (before, after) in zip(sizes, window.widths(b, sizes), strict=True)]
    target = b.constant(0)
    for axis, (size, taps, stride, step) in enumerate(
        zip(padded, block, window.strides, window.dilations, strict=True)
    ):
        starts = positions(b, (size - (taps - 1) * step - 1) // stride + 1, rank + axis, 2 * rank)
        target = target * size + starts * stride + positions(b, taps, axis, 2 * rank) * step
    channels = rows // math.prod(block)
    updates = x.reshape(batch, channels, *b.dims(target))
    image = b.scatter(b.zeros([batch, channels, math.prod(padded)], x.dtype), [target], updates, 2, "add")
    crops = {2 + axis: slice(window.pads[axis], window.pads[axis] + size) for axis, size in enumerate(sizes)}
    return b.slice(image.reshape(batch, channels, *padded), crops)


@rule("DeformConv")
def deform_conv(
    n: Node,
    x: Value,
    filters: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    b, rank = n.b, x.rank - 2
    if not 1 <= rank <= 3:
        raise LoadError(f"a {x.type} is not an image of 1 to 3 axes")
    window = windows.Window.of(kernel_shape or b.dims(filters)[2:], strides, dilations, pads)
    result = deformation.deformed_conv(b, x, filters, offsets, mask, window, group, offset_group)
    return result if bias is None else result + per_channel(b, bias, x.rank)
