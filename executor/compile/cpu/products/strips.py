"""A convolution reads a padded copy of its image. A large image is padded a strip at a time, which stays in the cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pir.dialects.sizes import Spec, is_, known
from pir.dialects.window import Window
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Order, Tensor, channels_last
from pir.executor.compile.cpu.kernels.loops import ceil_div, vector_lanes
from pir.executor.compile.cpu.kernels.moves import padded
from pir.executor.compile.cpu.llvm.code import Int

STRIP_BYTES = 512 << 10
WHOLE_STRIPS = 4
"""An image of up to this many strips is padded whole."""
OVERLAPS = 8
"""A strip is at least this many times as high as what it shares with the next."""


def padded_order(x: Tensor) -> Order:
    few = known(x.shape[1]) and x.shape[1] < vector_lanes() and x.dtype.itemsize > 1
    return x.likely_order() if few else channels_last(len(x.shape))


def each_strip(
    e: Emitter, x: Tensor, window: Window, shape: Sequence[Int], body: Callable[[Tensor, Int, Int], None]
) -> None:
    """Calls `body(image, first, count)`, where `image` has all that these rows of a result of `shape` read, padded."""
    f, rows = e.f, shape[2]
    if all(is_(width, 0) for width in (*window.before, *window.after)):
        return body(x, 0, rows)
    stride, reach = window.strides[0], (window.kernel[0] - 1) * window.dilations[0] + 1
    height, *rest = (sum(sizes) for sizes in zip(window.before, x.shape[2:], window.after, strict=True))
    row_bytes = f.max(e.product([x.shape[1], *rest, x.dtype.itemsize]), 1)
    is_small = e.product([row_bytes, height]) <= WHOLE_STRIPS * STRIP_BYTES
    step: Int = rows
    if is_small is not True:
        step = f.max(STRIP_BYTES // row_bytes // stride, max(OVERLAPS * (reach - stride) // stride, 1))
        step = ceil_div(rows, f.max(ceil_div(rows, step), 1))  # the last is about as high as the others
        step = f.max(f.select(is_small, rows, step), 1)
        height = (step - 1) * stride + reach
    room = e.allocate(Spec((*x.shape[:2], height, *rest), x.dtype), None, padded_order(x))
    zero = f.constant(0, x.dtype)

    def strip(first: Int) -> None:
        count, top = f.min(step, rows - first), first * stride - window.before[0]
        image = room.part(2, 0, length := (count - 1) * stride + reach)
        low, high = (f.min(f.max(end, 0), x.shape[2]) for end in (top, top + length))
        above = f.min(f.max(-top, 0), length)
        padded(e, image, x.part(2, low, high - low), zero, [0, 0, above, *window.before[1:]])
        body(image, first, count)

    if is_small is True:
        padded(e, room, x, zero, [0, 0, *window.before])
        body(room, 0, rows)
    else:
        f.loop(0, e.unless_empty(shape, rows), strip, step=step)
    e.drop(room)
