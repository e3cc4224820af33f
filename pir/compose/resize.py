"""Resizing by nearest, linear or cubic interpolation, one axis at a time.

Positions and weights are small float64 tensors that fold away when the sizes are static. What is left is one
gather for each tap, and their weighted sum.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from pir.base.dtypes import kind_of
from pir.compose.sizes import Size, all_static, along, is_number
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.reduce import extreme, wide_dtype
from pir.dialects.types import F64, I64

MODES = ("nearest", "linear", "cubic")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
CEIL_TO_SHRINK = "ceil_to_shrink"
"""One more rounding: up on an axis that shrinks, and down on others."""
COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


class Target(NamedTuple):
    """An axis's new size. `scale` maps positions, and is by default new size over old. `region` is for cropping."""

    size: Size
    scale: Any = None
    region: tuple[Any, Any] = (0.0, 1.0)


class Method(NamedTuple):
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    fill: float = 0.0
    """What "tf_crop_and_resize" gives outside the input."""


def resize(b: Builder, x: Value, targets: Mapping[int, Target], method: Method) -> Value:
    """`x` with each axis in `targets` resized. Integers are rounded to the nearest."""
    crops = method.coordinates == "tf_crop_and_resize"
    changed = {axis: target for axis, target in targets.items() if not _keeps(b.dims(x)[axis], target)}
    exact = method.mode == "nearest" or not changed
    result = x if exact else x.astype(wide_dtype(x.dtype) if kind_of(x.dtype) == "f" else F64)
    outside = b.constant(False)
    for axis, target in sorted(changed.items(), reverse=True):  # the last first: its gather is the slowest per element
        old = b.dim(x, axis).astype(F64)
        source = _sources(b, old, target, method.coordinates)
        if crops:
            outside = outside | along(b, (source < 0) | (source > old - 1), axis, x.rank)
        scale = _real(b, target.size) / old if target.scale is None else _real(b, target.scale)
        if method.coordinates == "tf_half_pixel_for_nn":  # the one rule that would move an axis that it does not scale
            source = b.where(scale == 1, source - 0.5, source)
        if method.mode == "nearest":
            result = _take(b, result, _nearest(b, source, scale, method.rounding), axis)
        else:
            result = _interpolate(b, result, source, scale, axis, method)
    if not exact and kind_of(x.dtype) != "f":
        result = b.clip(b.round(result), *(float(extreme(x.dtype, high)) for high in (False, True)))
    result = result.astype(x.dtype)
    return b.where(outside, b.constant(method.fill).astype(x.dtype), result) if crops else result


def _keeps(size: Size, target: Target) -> bool:
    if not (is_number(target.region[0], 0) and is_number(target.region[1], 1)):
        return False
    if all_static((size, target.size)):
        return size == target.size and (target.scale is None or is_number(target.scale, 1))
    return is_number(target.scale, 1)


def _real(b: Builder, number: Any) -> Value:
    return b.value(number, F64).astype(F64)


def _sources(b: Builder, old: Value, target: Target, rule: str) -> Value:
    """For each new position, where it lies on the old axis."""
    new, position = _real(b, target.size), b.arange(target.size).astype(F64)

    def unscaled(x: Value) -> Value:
        if target.scale is None:
            return x * old / new
        scale = b.value(target.scale)  # in its own precision, where 3.5 / 0.7 is 5 and so a tie stays a tie
        return (x.astype(scale.dtype) / scale).astype(F64)

    if rule == "asymmetric":
        return unscaled(position)
    if rule == "tf_half_pixel_for_nn":
        return unscaled(position + 0.5)
    if rule == "align_corners":
        return position * (old - 1) / b.maximum(new - 1, 1)
    if rule == "tf_crop_and_resize":
        start, stop = (_real(b, end) for end in target.region)
        span = (stop - start) * (old - 1)
        return start * (old - 1) + b.where(new > 1, position * span / b.maximum(new - 1, 1), span / 2)
    centred = unscaled(position + 0.5) - 0.5
    if rule == "half_pixel_symmetric":
        return centred + (old - unscaled(new)) / 2
    return b.where(new > 1, centred, 0) if rule == "pytorch_half_pixel" else centred


def _nearest(b: Builder, source: Value, scale: Value, rounding: str) -> Value:
    if rounding == CEIL_TO_SHRINK:
        return b.where(scale < 1, b.ceil(source), b.floor(source))
    if rounding in ("floor", "ceil"):
        return getattr(b, rounding)(source)
    return b.ceil(source - 0.5) if rounding == "round_prefer_floor" else b.floor(source + 0.5)


def _take(b: Builder, x: Value, positions: Value, axis: int) -> Value:
    return b.gather(x, [b.clip(positions.astype(I64), 0, b.dim(x, axis) - 1)], axis)


def cubic_weight(b: Builder, distance: Value, a: float = -0.75) -> Value:
    """Keys' cubic convolution kernel, at a distance that is not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return b.where(distance <= 1, near, b.where(distance < 2, far, 0))


def _interpolate(b: Builder, x: Value, source: Value, scale: Value, axis: int, method: Method) -> Value:
    radius = 2 if method.mode == "cubic" else 1
    squeeze = b.minimum(scale, 1) if method.antialias else b.constant(1.0)
    reach = b.ceil(radius / b.where(squeeze > 0, squeeze, 1)).astype(I64)
    taps = b.floor(source) + (b.arange(2 * reach) + 1 - reach)[:, None]
    distance = abs(taps - source) * squeeze
    weights = cubic_weight(b, distance, method.cubic_a) if radius == 2 else b.relu(1 - distance)
    if method.exclude_outside:
        weights = b.where((taps >= 0) & (taps < b.dim(x, axis)), weights, 0)
    if method.antialias or method.exclude_outside:
        weights = weights / weights.sum(0)
    weights = b.unsqueeze(weights.astype(x.dtype), range(2, x.rank - axis + 1))
    if (count := taps.shape[0]) is None or count > 4:
        return (_take(b, x, taps, axis) * weights).sum(axis)
    terms = [_take(b, x, taps[i], axis) * weights[i] for i in range(count)]
    return sum(terms[1:], terms[0])
