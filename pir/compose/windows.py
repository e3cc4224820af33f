"""Convolution and pooling with every kind of padding; adaptive pooling; transposed convolution."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pir.compose import layout
from pir.compose.reductions import p_norm_by
from pir.compose.sizes import Size, all_static, along, at_least, at_most, is_number
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.conv import ConvTransposeOp
from pir.dialects.reduce import extreme, wide_dtype
from pir.dialects.types import I64
from pir.errors import VerifyError

Numbers = Sequence[int]
Pairs = list[tuple[Size, Size]]


class Window(NamedTuple):
    """`pads` has the widths before each spatial axis, then those after.

    `same` replaces them by what gives ceil(size / stride) outputs; an odd one goes to the "upper" or "lower" end.
    """

    kernel: Numbers
    strides: Numbers
    dilations: Numbers
    pads: Numbers
    same: str = ""
    ceil: bool = False

    @staticmethod
    def of(
        kernel: Numbers,
        strides: Numbers = (),
        dilations: Numbers = (),
        pads: Numbers = (),
        same: str = "",
        ceil: bool = False,
    ) -> Window:
        """Fills in the defaults for the lists that are empty."""
        rank = len(kernel)
        window = Window(
            list(kernel), strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank, same, ceil
        )
        if (len(window.strides), len(window.dilations), len(window.pads)) != (rank, rank, 2 * rank):
            raise VerifyError(f"a window of {rank} axes needs {rank} strides, {rank} dilations and {2 * rank} pads")
        if min(*window.kernel, *window.strides, *window.dilations) < 1:
            raise VerifyError("window sizes, strides and dilations must be positive")
        return window

    @property
    def extents(self) -> list[int]:
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.kernel, self.dilations, strict=True)]

    def halves(self, total: Size) -> tuple[Size, Size]:
        small, large = total // 2, total - total // 2
        return (small, large) if self.same == "upper" else (large, small)

    def widths(self, b: Builder, sizes: Sequence[Size]) -> Pairs:
        """The padding before and after each spatial axis."""
        if not self.same:
            return list(zip(self.pads[: len(sizes)], self.pads[len(sizes) :], strict=True))
        return [
            self.halves(extent - 1 if stride == 1 else at_least(b, extent - 1 - (size - 1) % stride, 0))
            for size, stride, extent in zip(sizes, self.strides, self.extents, strict=True)
        ]

    def transposed_sizes(self, sizes: Sequence[Size]) -> list[Size]:
        """The smallest input sizes that give outputs of `sizes`."""
        rank, steps = len(sizes), zip(sizes, self.strides, self.extents, strict=True)
        return [
            (n - 1) * stride + extent - self.pads[i] - self.pads[rank + i]
            for i, (n, stride, extent) in enumerate(steps)
        ]


def padded(b: Builder, x: Value, window: Window, fill: Any, whole: bool = False) -> tuple[Value, list[int]]:
    """`x` and the pads for a window op. Padding that depends on the run is done here, and with `whole` all of it."""
    widths = window.widths(b, b.dims(x)[2:])
    pads = [width for side in zip(*widths, strict=True) for width in side]
    if all_static(pads) and min(pads) >= 0 and not (whole and any(pads)):
        return x, pads
    return layout.pad(b, x, [(0, 0), (0, 0), *widths], value=fill), [0] * len(pads)


def conv(b: Builder, x: Value, filters: Value, window: Window, groups: int = 1) -> Value:
    x, pads = padded(b, x, window, 0)
    return b.conv(x, filters, window.strides, pads, window.dilations, groups)


def conv_transpose(
    b: Builder,
    x: Value,
    filters: Value,
    window: Window,
    groups: int = 1,
    extra: Numbers = (),
    sizes: Sequence[Size] = (),
) -> Value:
    """Filters are [in, out / groups, *window], and `extra` is the output padding.

    With `window.same`, the result is cropped evenly to `sizes`, by default the input's times the strides.
    Without it, `sizes` replaces `extra`.
    """
    inputs, rank = b.dims(x)[2:], x.rank - 2
    extra = extra or [0] * rank
    whole = window._replace(pads=[0] * 2 * rank).transposed_sizes(inputs)
    if not window.same:
        widths = window.widths(b, inputs)
        extra = [a - n for a, n in zip(sizes, window.transposed_sizes(inputs), strict=True)] if sizes else extra
    else:
        surplus = (
            [n - size for n, size in zip(whole, sizes, strict=True)]
            if sizes
            else [e - s for e, s in zip(window.extents, window.strides, strict=True)]
        )
        totals = [total + more for total, more in zip(surplus, extra, strict=True)]
        widths = [(before := at_least(b, window.halves(total)[0], 0), total - before) for total in totals]
    widths = [(before, after - more) for (before, after), more in zip(widths, extra, strict=True)]
    # The op does what it can of the cropping and the lengthening, which is all of it in usual models.
    done = [
        (at_least(b, before, 0), max(after, 1 - stride)) if all_static((before, after)) else (0, 0)
        for (before, after), stride in zip(widths, window.strides, strict=True)
    ]
    pads = [before for before, _ in done] + [max(after, 0) for _, after in done]
    outputs = [b.size_value(n - before - after) for n, (before, after) in zip(whole, done, strict=True)]
    settings = {"strides": list(window.strides), "dilations": list(window.dilations), "pads": pads, "groups": groups}
    result = b.emit(ConvTransposeOp, x, filters, *outputs, **settings)
    left = [(a[0] - c[0], a[1] - c[1]) for a, c in zip(done, widths, strict=True)]
    return layout.pad(b, result, [(0, 0), (0, 0), *left])


def max_pool(b: Builder, x: Value, window: Window) -> Value:
    x, pads = padded(b, x, window, extreme(x.dtype, False))
    return b.max_pool(x, window.kernel, window.strides, pads, window.dilations, window.ceil)


def sum_pool(b: Builder, x: Value, window: Window) -> Value:
    x, pads = padded(b, x, window, 0)
    return b.sum_pool(x, window.kernel, window.strides, pads, window.dilations, window.ceil)


def _tap_positions(b: Builder, x: Value, pooled: Value, window: Window) -> list[Value]:
    """For each spatial axis, the input position of [output, tap]. Those in the padding lie outside the axis."""
    axes = zip(b.dims(pooled)[2:], window.widths(b, b.dims(x)[2:]), *window[:3], strict=True)
    return [
        b.arange(count)[:, None] * stride - before + b.arange(taps) * dilation
        for count, (before, _), taps, stride, dilation in axes
    ]


def average_pool(b: Builder, x: Value, window: Window, count_padding: bool = False) -> Value:
    """The mean under each window. What lies past the padding never counts, and the mean of nothing is 0."""
    total = sum_pool(b, x.astype(wide_dtype(x.dtype)), window)
    sizes, widths = b.dims(x)[2:], window.widths(b, b.dims(x)[2:])
    if not window.ceil and (count_padding or all(is_number(width, 0) for pair in widths for width in pair)):
        # All windows count as many. That is fewer than their size only for one that is larger than the input.
        axes = zip(sizes, widths, *window[:3], strict=True)
        count = math.prod(
            taps if stride == 1 else at_most(b, (size + (before + after + step - 1)) // step, taps)
            for size, (before, after), taps, stride, step in axes
        )
        return (total / b.value(at_least(b, count, 1)).astype(total.dtype)).astype(x.dtype)
    counts = []
    for axis, taps in enumerate(_tap_positions(b, x, total, window)):
        before, after = widths[axis] if count_padding else (0, 0)
        counts.append(
            along(b, b.maximum(((taps >= -before) & (taps < sizes[axis] + after)).sum(1), 1), axis, len(sizes))
        )
    return (total / b.value(math.prod(counts)).astype(total.dtype)).astype(x.dtype)


def lp_pool(b: Builder, x: Value, window: Window, p: float) -> Value:
    if not 0 < p < math.inf:
        raise b.error(f"the p of a pooling must be positive and finite, not {p}")
    return p_norm_by(b, x, p, lambda y, _: sum_pool(b, y, window))


def max_positions(b: Builder, x: Value, pooled: Value, window: Window, column_major: bool = False) -> Value:
    """Where in its plane each element of `pooled`, the max pool of `x`, lies. The first of equals wins."""
    sizes, rank = b.dims(x)[2:], x.rank - 2
    # A tap in the padding moves to the nearest one inside, which leaves the order of the taps as it is.
    grid = []
    for axis, taps in enumerate(_tap_positions(b, x, pooled, window)):
        step = window.dilations[axis]
        inside = b.clip(taps, taps % step, sizes[axis] - 1 - (sizes[axis] - 1 - taps) % step)
        grid.append(b.unsqueeze(inside, [i for i in range(2 * rank) if i % rank != axis]))
    patches = b.gather(x, grid, 2)
    tap = patches.reshape(*b.dims(pooled), math.prod(window.kernel)).argmax(-1)
    position = b.constant(0, I64)
    for axis in range(rank)[:: -1 if column_major else 1]:
        table = b.squeeze(grid[axis], [i for i in range(2 * rank) if i % rank != axis])
        output = along(b, b.arange(b.dim(table, 0)), axis, rank)
        position = position * sizes[axis] + b.gather(
            table, [output, tap // math.prod(window.kernel[axis + 1 :]) % window.kernel[axis]]
        )
    return position


def adaptive_pool(b: Builder, x: Value, sizes: Sequence[Size], how: str = "mean") -> Value:
    """The "mean" or "max" over spatial cells: of n, cell i covers floor(i * size / n) up to ceil((i + 1) * size / n)."""
    dims = b.dims(x)[2:]
    if all(is_number(count, 1) for count in sizes):
        return getattr(x, how)(range(2, x.rank), keepdims=True)
    if all_static([*dims, *sizes]) and all(size and size % count == 0 for size, count in zip(dims, sizes, strict=True)):
        kernel = [size // count for size, count in zip(dims, sizes, strict=True)]
        return (max_pool if how == "max" else average_pool)(b, x, Window.of(kernel, kernel))
    result = x if how == "max" else x.astype(wide_dtype(x.dtype))
    for axis, size, count in zip(itertools.count(2), dims, sizes):
        cell = b.arange(count)[:, None]
        start, stop = cell * size // count, ((cell + 1) * size + count - 1) // count
        taps = start + b.arange(at_most(b, (size + count - 1) // count + 1, size))
        cells = b.gather(result, [b.minimum(taps, stop - 1)], axis)
        if how == "max":
            result = cells.max(axis + 1)
        else:
            trailing = range(2, x.rank + 1 - axis)
            total = b.where(b.unsqueeze(taps < stop, trailing), cells, 0).sum(axis + 1)
            result = total / along(b, (stop - start)[:, 0], axis, x.rank).astype(total.dtype)
    return result.astype(x.dtype)
