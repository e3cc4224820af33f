"""Normalisation layers. A scale or a bias may be None."""

from __future__ import annotations

from collections.abc import Sequence

from pir.compose.sizes import per_channel
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.reduce import wide_dtype


def _affine(x: Value, scale: Value | None, bias: Value | None) -> Value:
    x = x if scale is None else x * scale.astype(x.dtype)
    return x if bias is None else x + bias.astype(x.dtype)


def scale_channels(b: Builder, x: Value, scale: Value | None, bias: Value | None) -> Value:
    """`x * scale + bias`, with one scale and one bias for each channel."""
    return _affine(x, *(None if v is None else per_channel(b, v, x.rank) for v in (scale, bias)))


def moments(b: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the biased variance, with `axes` kept."""
    x = x.astype(wide_dtype(x.dtype))
    mean = x.mean(axes, keepdims=True)
    return mean, ((x - mean) ** 2).mean(axes, keepdims=True)


def batch_norm(
    b: Builder, x: Value, scale: Value | None, bias: Value | None, mean: Value, variance: Value, epsilon: float
) -> Value:
    """Batch norm with stored statistics, as one product and one sum whose factors fold into constants."""
    wide = wide_dtype(x.dtype)
    factor = _affine(1 / b.sqrt(variance.astype(wide) + epsilon), scale, None)
    shift = _affine(-mean.astype(wide) * factor, None, bias)
    return scale_channels(b, x.astype(wide), factor, shift).astype(x.dtype)


def layer_norm(
    b: Builder, x: Value, axes: Sequence[int], scale: Value | None, bias: Value | None, epsilon: float
) -> Value:
    return _affine(b.normalize(x, axes, epsilon), scale, bias)


def rms_norm(b: Builder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    wide = x.astype(wide_dtype(x.dtype))
    return (wide * (1 / b.sqrt((wide * wide).mean(axes, keepdims=True) + epsilon))).astype(x.dtype)


def instance_norm(b: Builder, x: Value, scale: Value | None, bias: Value | None, epsilon: float) -> Value:
    return scale_channels(b, b.normalize(x, range(2, x.rank), epsilon), scale, bias)


def group_norm(b: Builder, x: Value, groups: int, scale: Value | None, bias: Value | None, epsilon: float) -> Value:
    batch, channels, *sizes = dims = b.dims(x)
    grouped = x.reshape(batch, groups, channels // groups, *sizes)
    return scale_channels(b, b.normalize(grouped, range(2, grouped.rank), epsilon).reshape(dims), scale, bias)


def local_response_norm(b: Builder, x: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    """`x / (bias + alpha * s) ** beta`, where `s` is the sum of squares over `size` neighbouring channels."""
    rest = [0] * (x.rank - 2)
    pads = [(size - 1) // 2, *rest, size // 2, *rest]
    wide = x.astype(wide_dtype(x.dtype))
    total = b.sum_pool(b.unsqueeze(wide * wide, 1), [size] + [1] * len(rest), pads=pads)
    return (wide / (bias + alpha * b.squeeze(total, 1)) ** beta).astype(x.dtype)
