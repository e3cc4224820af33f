"""Convolution and pooling."""

from __future__ import annotations

import math

from pir.base.dtypes import finfo, kind_of
from pir.compose import windows
from pir.compose.deformation import deformed_conv
from pir.compose.sizes import along, require
from pir.compose.windows import Window
from pir.dialects.building.value import Value
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import I32
from pir.errors import LoadError
from pir.formats.paddle.channels import channels_back, channels_first
from pir.formats.paddle.rules import Ints, Node, Numbers, Sizes, one_of, rule


def _window(n: Node, x: Value, kernel: Ints | tuple[int | None, ...]) -> Window:
    """From the attributes that all these ops share. SAME padding also turns dilation off."""
    sizes = [size for size in kernel if size is not None]
    if not sizes or not len(sizes) == len(kernel) == x.rank - 2:
        raise LoadError(f"a window of {list(kernel)} does not suit a {x.type}, or is not static")
    strides, dilations, pads = (n.attribute(name, "Ints") or [] for name in ("strides", "dilations", "paddings"))
    pads = pads * 2 if len(pads) == len(sizes) else pads[::2] + pads[1::2]
    choices = {"EXPLICIT": (dilations, pads, ""), "VALID": (dilations, [], ""), "SAME": ([], [], "upper")}
    algorithm = n.attribute("padding_algorithm", "str") or "EXPLICIT"
    return Window.of(sizes, strides, *one_of(choices, algorithm, "padding_algorithm"))


def _explicit(n: Node, x: Value, window: Window) -> Window:
    """The same window with its padding spelt out. Under SAME, the widths may be values."""
    before, after = zip(*window.widths(n.b, n.b.dims(x)[2:]), strict=True)
    return window._replace(pads=[*before, *after], same="")


@rule("conv2d", "conv3d", "depthwise_conv2d")
def conv(n: Node, x: Value, filters: Value, *, groups: int = 1) -> Value:
    x = channels_first(n, x)
    return channels_back(n, windows.conv(n.b, x, filters, _window(n, x, filters.shape[2:]), groups))


@rule("deformable_conv")
def deformable_conv(
    n: Node, x: Value, offset: Value, filters: Value, mask: Value | None, *, deformable_groups: int = 1, groups: int = 1
) -> Value:
    b, window = n.b, _window(n, x, filters.shape[2:])
    spans = zip(b.dims(x)[2:], window.widths(b, b.dims(x)[2:]), window.extents, window.strides, strict=True)
    for (size, widths, extent, stride), given in zip(spans, b.dims(offset)[2:], strict=True):
        fits = (size + sum(widths) - extent) // stride + 1 == given
        offset = require(b, offset, fits, "the offsets must have the height and the width of the result")
    return deformed_conv(b, x, filters, offset, mask, window, groups, deformable_groups)


@rule("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose")
def conv_transpose(
    n: Node, x: Value, filters: Value, output_size: Sizes | None, *, groups: int = 1, output_padding: Ints = ()
) -> Value:
    x = channels_first(n, x)
    window = _explicit(n, x, _window(n, x, filters.shape[2:]))
    return channels_back(n, windows.conv_transpose(n.b, x, filters, window, groups, output_padding, output_size or ()))


def _pool_window(n: Node, x: Value, kernel: Ints, ceil_mode: bool) -> Window:
    """Paddle rounds up by padding: it keeps a last window that starts past the input, which pir's `ceil` drops."""
    window, rank = _explicit(n, x, _window(n, x, kernel)), len(kernel)
    after = [width + ceil_mode * (stride - 1) for width, stride in zip(window.pads[rank:], window.strides, strict=True)]
    for i, size in enumerate(x.shape[2:]):
        # Its division also rounds toward 0, so a window that is less than a stride too large still gives one output.
        if size is not None and 0 < (lack := kernel[i] - size - window.pads[i] - after[i]) < window.strides[i]:
            after[i] += lack
    return window._replace(pads=[*window.pads[:rank], *after])


def _max_pool(n: Node, x: Value, window: Window) -> Value:
    """A window that meets only padding gives the lowest finite number."""
    pooled = windows.max_pool(n.b, x, window)
    pairs = zip(window.pads, [*window.kernel] * 2, strict=True)
    can_miss = kind_of(x.dtype) == "f" and any(isinstance(width, int) and width >= taps for width, taps in pairs)
    return n.b.maximum(pooled, finfo(x.dtype).min) if can_miss else pooled


def _inclusive_average(n: Node, x: Value, window: Window) -> Value:
    """Padding counts, but after the input only as much of it as there is before."""
    b, total = n.b, windows.sum_pool(n.b, x.astype(wide_dtype(x.dtype)), window)
    counts = []
    for i, (size, outputs) in enumerate(zip(b.dims(x)[2:], b.dims(total)[2:], strict=True)):
        left = size + 2 * window.pads[i] - b.arange(outputs) * window.strides[i]
        counts.append(along(b, b.clip(left, 1, window.kernel[i]), i, x.rank - 2))
    return (total / b.value(math.prod(counts)).astype(total.dtype)).astype(x.dtype)


@rule("pool2d", "pool3d")
def pool(
    n: Node,
    x: Value,
    kernel_size: Sizes,
    *,
    pooling_type: str,
    ceil_mode: bool = False,
    exclusive: bool = True,
    global_pooling: bool = False,
    adaptive: bool = False,
) -> Value:
    b, x, how = n.b, channels_first(n, x), one_of({"max": "max", "avg": "mean"}, pooling_type, "pooling_type")
    if global_pooling or adaptive:
        return channels_back(n, windows.adaptive_pool(b, x, [1] * (x.rank - 2) if global_pooling else kernel_size, how))
    window = _pool_window(n, x, [b.integer(size) for size in kernel_size], ceil_mode)
    if how == "max":
        return channels_back(n, _max_pool(n, x, window))
    return channels_back(n, windows.average_pool(b, x, window) if exclusive else _inclusive_average(n, x, window))


@rule("max_pool2d_with_index", "max_pool3d_with_index")
def max_pool_with_index(
    n: Node,
    x: Value,
    kernel_size: Numbers,
    *,
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
) -> tuple[Value, Value | None]:
    if global_pooling or adaptive:
        return windows.adaptive_pool(n.b, x, [1] * (x.rank - 2) if global_pooling else kernel_size, "max"), None
    pooled = _max_pool(n, x, window := _pool_window(n, x, kernel_size, ceil_mode))
    return pooled, windows.max_positions(n.b, x, pooled, window).astype(I32) if n.wants(1) else None


@rule("unfold")
def unfold(n: Node, x: Value, *, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints) -> Value:
    """The paddings are top, left, bottom, right."""
    b, window = n.b, Window.of(kernel_sizes, strides, dilations, paddings)
    x = b.pad(x, [(0, 0), (0, 0), *window.widths(b, [0, 0])])
    rows, columns = (
        b.arange(taps)[:, None] * dilation + b.arange((size - extent) // stride + 1) * stride
        for size, extent, taps, stride, dilation in zip(b.dims(x)[2:], window.extents, *window[:3], strict=True)
    )
    patches = b.gather(x, [rows[:, None, :, None], columns[None, :, None, :]], 2)
    return patches.reshape(b.dim(x, 0), b.count(patches, (1, 2, 3)), b.count(patches, (4, 5)))
