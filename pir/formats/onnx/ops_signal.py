"""Fourier transforms, and the mel filter bank."""

from __future__ import annotations

from typing import Any

from pir.compose.sizes import move_axis, pick
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.fourier import FourierOp
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import F64, I64
from pir.formats.onnx.axes import switch
from pir.formats.onnx.node import Node
from pir.formats.onnx.rules import rule
from pir.formats.onnx.tensors import dtype_of


def _transform(b: Builder, x: Value, length: Any, inverse: bool, onesided: bool) -> Value:
    """The transform of the last axis but one. The last holds the real part, and the imaginary one if there is any."""
    dtype, half = x.dtype, length // 2 + 1
    x, is_real = x.astype(wide_dtype(dtype)), b.dims(x)[-1] == 1
    if inverse and onesided:  # a frequency stands for its mirror image too
        x = x[..., :half, :]
        x = b.where(_is_own_mirror(b, b.dims(x)[-2], length), x, 2 * x)
    y = b.emit(FourierOp, x, b.size_value(length), inverse=inverse)
    if onesided:
        y = y[..., :1] if inverse else y[..., :half, :]
    if is_real is not False and not (inverse and onesided):
        # Exactly 0 there: the sign of a stray imaginary part would move a phase by a whole turn.
        y = b.where(_is_own_mirror(b, b.dims(y)[-2], length) & (b.arange(2) == 1) & is_real, 0, y)
    return (y / b.value(length).astype(y.dtype) if inverse else y).astype(dtype)


def _is_own_mirror(b: Builder, count: Any, length: Any) -> Value:
    """A column that marks the lowest and the highest of the first `count` frequencies."""
    frequency = b.arange(count)[:, None]
    return (frequency == 0) | (2 * frequency == length)


@rule("DFT")
def dft(
    n: Node,
    x: Value,
    length: Value | None = None,
    which: Value | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    b, chosen = n.b, (axis if n.opset < 20 else -2) if which is None else n.size(which)

    def along(i: int) -> Value:
        size = b.dims(x)[i]
        count = (2 * (size - 1) if inverse and onesided else size) if length is None else n.size(length)
        return move_axis(b, _transform(b, move_axis(b, x, i, -2), count, bool(inverse), bool(onesided)), -2, i)

    return switch(b, pick(b, chosen < 0, chosen + 1, chosen), x.rank - 1, along)


@rule("STFT")
def stft(
    n: Node, x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Value:
    b, hop = n.b, n.size(step)
    x = x[..., None] if x.rank == 2 else x
    size = b.dims(window)[0] if window is not None else b.dims(x)[1] if length is None else n.size(length)
    frames = b.gather(x, [b.arange((b.dims(x)[1] - size) // hop + 1)[:, None] * hop + b.arange(size)], 1)
    return _transform(b, frames if window is None else frames * window[:, None], size, False, bool(onesided))


@rule("MelWeightMatrix")
def mel_weight_matrix(
    n: Node, bands: Value, length: Value, rate: Value, lowest: Value, highest: Value, *, output_datatype: int = 1
) -> Value:
    b, count, size = n.b, n.size(bands), n.size(length)
    low, high = (b.log1p(n.scalar(hertz).astype(F64) / 700) for hertz in (lowest, highest))
    hertz = 700 * b.expm1(low + b.arange(count + 2) * (high - low) / (count + 2))
    edges = b.floor((size + 1) * hertz / n.size(rate)).astype(I64)
    left, centre, right, row = edges[:-2], edges[1:-1], edges[2:], b.arange(size // 2 + 1)[:, None]
    slope = b.where(
        row < centre, (row - left) / b.maximum(centre - left, 1), (right - row) / b.maximum(right - centre, 1)
    )
    return b.where(row == centre, 1, b.relu(slope)).astype(dtype_of(output_datatype))
