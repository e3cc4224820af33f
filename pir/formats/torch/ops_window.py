"""Convolution, pooling and resampling. An image may come without its batch axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pir.compose import norms, sampling, windows
from pir.compose.indexing import take_along
from pir.compose.resize import Method, Target, resize
from pir.compose.sizes import Size, along, at_least
from pir.compose.windows import Window
from pir.dialects.building.value import Value
from pir.dialects.conv import ConvFiltersOp
from pir.dialects.types import F32, I64
from pir.formats.torch.rules import Call, Ints, one_of, rule, spread

Maybe = Value | None


def _ranked(names: str) -> str:
    return " ".join(name.format(rank) for name in names.split() for rank in (1, 2, 3))


def _rank(n: Call) -> int:
    """The number of spatial axes, which is in the op's name."""
    return next(int(c) for c in n.node.op if c.isdigit())


def _batched(x: Value, rank: int, apply: Callable[[Value], Any]) -> Any:
    if x.rank == rank + 2:
        return apply(x)
    results = apply(x[None])
    return [y[0] for y in results] if isinstance(results, tuple) else results[0]


def _window(kernel: Any, stride: Any, padding: Any, dilation: Any, rank: int, ceil: bool = False) -> Window:
    """A pool's strides are by default its kernel's sizes."""
    kernel, strides, dilations = (spread(numbers, rank) for numbers in (kernel, stride or kernel, dilation))
    if isinstance(padding, str):
        return Window.of(kernel, strides, dilations, (), one_of({"same": "upper", "valid": ""}, padding, "padding"))
    return Window.of(kernel, strides, dilations, spread(padding, rank) * 2, ceil=ceil)


# Convolution


@rule(f"convolution {_ranked('conv{}d conv_transpose{}d')}")
def convolution(
    n: Call,
    x: Value,
    weight: Value,
    /,
    bias: Maybe = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    transposed: bool = False,
    output_padding: Any = 0,
    groups: int = 1,
) -> Value:
    b, rank = n.b, weight.rank - 2
    window = _window(weight.shape[2:], stride, padding, dilation, rank)

    def apply(x: Value) -> Value:
        if transposed or "transpose" in n.node.op:
            y = windows.conv_transpose(b, x, weight, window, groups, spread(output_padding, rank))
        else:
            y = windows.conv(b, x, weight, window, groups)
        return norms.scale_channels(b, y, None, bias)

    return _batched(x, rank, apply)


@rule("convolution_backward")
def convolution_backward(
    n: Call,
    g: Value,
    x: Value,
    weight: Value,
    /,
    bias_sizes: Any,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    output_mask: Any,
) -> Any:
    b, window = n.b, _window(weight.shape[2:], stride, padding, dilation, weight.rank - 2)
    if transposed:
        inner = windows.conv(b, g, weight, window, groups)[(..., *map(slice, b.dims(x)[2:]))]
    else:
        inner = windows.conv_transpose(b, g, weight, window, groups, sizes=b.dims(x)[2:])
    settings = {key: list(getattr(window, key)) for key in ("kernel", "strides", "dilations", "pads")}
    filters = b.emit(ConvFiltersOp, *((g, x) if transposed else (x, g)), groups=groups, **settings)
    return inner, filters, g.sum([0, *range(2, g.rank)])


def _patches(n: Call, sizes: list[Size], window: Window) -> list[Value]:
    """Rows and columns of a padded image, for [tap down, tap across, window down, window across]."""
    rows, columns = (
        n.b.arange(taps)[:, None] * dilation + n.b.arange((size - extent) // stride + 1) * stride
        for size, extent, taps, stride, dilation in zip(sizes, window.extents, *window[:3], strict=True)
    )
    return [rows[:, None, :, None], columns[None, :, None, :]]


@rule("im2col", wide=False)
def im2col(n: Call, x: Value, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints, /) -> Value:
    b, window = n.b, _window(kernel, stride, padding, dilation, 2)
    x = b.pad(x, [(0, 0)] * (x.rank - 2) + window.widths(b, [0, 0]))
    taken = b.gather(x, _patches(n, b.dims(x)[-2:], window), -2)
    return taken.reshape(*b.dims(x)[:-3], b.count(taken, (-5, -4, -3)), b.count(taken, (-2, -1)))


@rule("col2im")
def col2im(n: Call, x: Value, size: list[Size], kernel: Ints, dilation: Ints, padding: Ints, stride: Ints, /) -> Value:
    b, window = n.b, _window(kernel, stride, padding, dilation, 2)
    padded = [count + 2 * width for count, width in zip(size, window.pads, strict=False)]
    rows, columns = _patches(n, padded, window)
    lead = [*b.dims(x)[:-2], b.dims(x)[-2] // math.prod(window.kernel)]
    x = x.reshape(*lead, *window.kernel, b.dims(rows)[2], b.dims(columns)[3])
    image = b.scatter(b.zeros(lead + padded, x.dtype), [rows, columns], x, -2, "add")
    return image[(..., *(slice(width, width + count) for count, width in zip(size, window.pads, strict=False)))]


# Pooling


@rule(_ranked("max_pool{0}d max_pool{0}d_with_indices"))
def max_pool(
    n: Call, x: Value, kernel: Ints, /, stride: Ints = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Any:
    window = _window(kernel, stride, padding, dilation, _rank(n), ceil_mode)

    def apply(x: Value) -> tuple[Value, ...]:
        pooled = windows.max_pool(n.b, x, window)
        return (pooled, windows.max_positions(n.b, x, pooled, window)) if len(n.node.results) > 1 else (pooled,)

    return _batched(x, _rank(n), apply)


def _unpooled(n: Call, x: Value, indices: Value, sizes: list[Size], mode: str) -> Value:
    b, lead = n.b, n.b.dims(x)[: -len(sizes)]
    planes, count = math.prod(lead), math.prod(b.dims(x)[-len(sizes) :])
    zeros = b.zeros([planes, math.prod(sizes)], x.dtype)
    where = [b.arange(planes)[:, None], indices.reshape(planes, count)]
    return b.scatter(zeros, where, x.reshape(planes, count), mode=mode).reshape(*lead, *sizes)


@rule("max_unpool2d max_unpool3d")
def max_unpool(n: Call, x: Value, indices: Value, sizes: list[Size], /, stride: Any = (), padding: Any = ()) -> Value:
    return _unpooled(n, x, indices, sizes, "set")


@rule("max_pool2d_with_indices_backward")
def max_pool_backward(
    n: Call,
    g: Value,
    x: Value,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil: bool,
    indices: Value,
    /,
) -> Value:
    return _unpooled(n, g, indices, n.b.dims(x)[-2:], "add")


@rule(_ranked("avg_pool{}d"))
def average_pool(
    n: Call,
    x: Value,
    kernel: Ints,
    /,
    stride: Ints = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    b, window = n.b, _window(kernel, stride, padding, 1, _rank(n), ceil_mode)
    if divisor_override:
        return _batched(x, _rank(n), lambda y: windows.sum_pool(b, y, window) / divisor_override)
    return _batched(x, _rank(n), lambda y: windows.average_pool(b, y, window, count_include_pad))


def _spread_back(n: Call, g: Value, x: Value, pool: Callable[[Value, int], Value]) -> Value:
    """The adjoint of a pool that is linear along each of two axes. Pooling the identity gives an axis's matrix."""
    rows, columns = (pool(n.numpy("eye", n.b.dims(x)[i - 2], dtype=g.dtype)[None], i)[0] for i in range(2))
    return rows @ g @ columns.T


@rule("avg_pool2d_backward")
def average_pool_backward(
    n: Call, g: Value, x: Value, kernel: Ints, stride: Ints, padding: Ints, ceil: bool, pads: bool, divisor: Any, /
) -> Value:
    def pool(y: Value, axis: int) -> Value:
        taps, step, width = (spread(each, 2)[axis] for each in (kernel, stride or kernel, padding))
        window = _window(taps, step, width, 1, 1, ceil)
        return windows.sum_pool(n.b, y, window) if divisor else windows.average_pool(n.b, y, window, pads)

    return _spread_back(n, g, x, pool) / (divisor or 1)


@rule(f"_adaptive_avg_pool2d _adaptive_avg_pool3d {_ranked('adaptive_avg_pool{}d')}")
def adaptive_average(n: Call, x: Value, sizes: list[Size], /) -> Value:
    return _batched(x, _rank(n), lambda y: windows.adaptive_pool(n.b, y, spread(sizes, _rank(n))))


@rule("_adaptive_avg_pool2d_backward")
def adaptive_average_backward(n: Call, g: Value, x: Value, /) -> Value:
    return _spread_back(n, g, x, lambda y, axis: windows.adaptive_pool(n.b, y, [n.b.dims(g)[axis - 2]]))


@rule(_ranked("adaptive_max_pool{}d"))
def adaptive_max(n: Call, x: Value, sizes: list[Size], /) -> tuple[Value, Value]:
    """One axis at a time, from the last, so that the first of equals wins."""
    b, rank = n.b, _rank(n)
    plane = b.dims(x)[-rank:]
    where = b.broadcast_to(b.arange(math.prod(plane)).reshape(plane), b.dims(x))
    for axis, size, count in reversed([*zip(range(x.rank - rank, x.rank), plane, spread(sizes, rank), strict=True)]):
        cell = b.arange(count)[:, None]
        taps = b.minimum(cell * size // count + b.arange(size // count + 2), ((cell + 1) * size - 1) // count)
        x, where = (b.gather(y, [taps], axis) for y in (x, where))
        best = b.unsqueeze(x.argmax(axis + 1), axis + 1)
        x, where = (b.squeeze(take_along(b, y, best, axis + 1), axis + 1) for y in (x, where))
    return x, where


# Resampling

_UPSAMPLE = _ranked("upsample_nearest{}d _upsample_nearest_exact{}d")
_UPSAMPLE += " upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"


@rule(f"{_UPSAMPLE} _upsample_bilinear2d_aa _upsample_bicubic2d_aa")
def upsample(
    n: Call,
    x: Value,
    output_size: list[Size] | None,
    /,
    align_corners: bool = False,
    scale_factors: list[float] | None = None,
    scales: float | None = None,
    scales_d: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Value:
    b, op, rank = n.b, n.node.op, _rank(n)
    factors: Any = scale_factors or ([scales] if rank == 1 else [scales_d, scales_h, scales_w][-rank:])
    sizes = output_size or [
        (b.value(size) * factor).astype(I64) if isinstance(size, Value) else int(size * factor)
        for size, factor in zip(b.dims(x)[2:], factors, strict=True)
    ]
    if "nearest" in op:
        for axis, size, factor in zip(range(2, x.rank), sizes, factors, strict=True):
            x = b.gather(x, [_nearest(n, b.dims(x)[axis], size, factor, "exact" in op)], axis)
        return x
    smooths = op.endswith("_aa")
    coordinates = "align_corners" if align_corners and not smooths else "half_pixel"
    if align_corners and smooths:  # it takes the scale of the corners, and yet maps the pixels' centres
        factors = [(b.value(new) - 1) / at_least(b, old - 1, 1) for old, new in zip(b.dims(x)[2:], sizes, strict=True)]
    method = Method(
        "cubic" if "cubic" in op else "linear", coordinates, "", -0.5 if smooths else -0.75, smooths, smooths
    )
    return resize(b, x, {i + 2: Target(size, factors[i]) for i, size in enumerate(sizes)}, method)


def _nearest(n: Call, old: Size, new: Size, factor: float | None, exact: bool) -> Value:
    """In float32, whose rounding decides the ties in PyTorch."""
    step = n.cast(old, F32) / n.cast(new, F32) if factor is None else n.cast(1 / factor, F32)
    return n.b.minimum(((n.b.arange(new).astype(F32) + 0.5 * exact) * step).astype(I64), old - 1)


@rule("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(n: Call, x: Value, grid: Value, interpolation: int, padding: int, align_corners: bool, /) -> Value:
    mode = one_of({0: "linear", 1: "nearest", 2: "cubic"}, interpolation, "the interpolation")
    border = one_of({0: "zeros", 1: "border", 2: "reflection"}, padding, "the padding")
    return sampling.grid_sample(n.b, x, grid, mode, border, align_corners)


@rule("affine_grid_generator")
def affine_grid(n: Call, theta: Value, size: list[Size], align_corners: bool, /) -> Value:
    b, sizes = n.b, size[2:]
    lines: list[Value] = []
    for axis, count in enumerate(sizes):
        line = n.cast(2 * b.arange(count) + 1 - count) / n.cast(b.maximum(count - int(align_corners), 1))
        lines.insert(0, b.broadcast_to(along(b, line, axis, len(sizes)), sizes))
    points = b.stack([*lines, b.ones(sizes, n.dtype)], -1).reshape(-1, len(sizes) + 1)
    return (points @ theta.mT).reshape(size[0], *sizes, len(sizes))
