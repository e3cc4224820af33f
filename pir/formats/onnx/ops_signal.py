"""Fourier transforms, as products with a table of sines and cosines, and the mel filter bank."""

from __future__ import annotations

import math
from typing import Any

from pir.dialects.builder import Builder
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import F64, I64
from pir.dialects.value import Value
from pir.formats.compose.sizes import at_least, at_most, move_axis, pick, require
from pir.formats.onnx.axes import switch
from pir.formats.onnx.node import Node
from pir.formats.onnx.rules import rule
from pir.formats.onnx.tensors import dtype_of


def _transform(b: Builder, x: Value, length: Any, inverse: bool, onesided: bool) -> Value:
    """The transform of the last axis but one. The last holds the real part, and the imaginary one if there is any."""
    count = b.dims(x)[-1]
    x = require(b, x, (count == 1) | (count == 2), "the last size must be 1 for real numbers, or 2 for complex ones")
    if x.shape[-1] is None:
        x = b.refine(b.pad(x, [(0, 0)] * (x.rank - 1) + [(0, 2 - count)]), [*x.shape[:-1], 2])
    wide, half = wide_dtype(x.dtype), length // 2 + 1
    given = at_most(b, b.dims(x)[-2], half if inverse and onesided else length)  # zeros to pad with would add nothing
    source, target = b.arange(given)[:, None], b.arange(half if onesided and not inverse else length)
    real_length = b.value(length).astype(F64)
    angle = (source * target % at_least(b, length, 1)).astype(F64) * ((2 if inverse else -2) * math.pi / real_length)
    gain = 1 / real_length if inverse else b.constant(1.0)
    if inverse and onesided:  # a frequency stands for its mirror image too
        gain = gain * b.where((source == 0) | (2 * source == length), 1.0, 2.0)
    # Exactly 0 at half turns: the sign of a stray imaginary part would move a phase by a whole turn.
    sine = b.where(2 * source * target % at_least(b, length, 1) == 0, 0, b.sin(angle))
    cos, sin = (b.cos(angle) * gain).astype(wide), (sine * gain).astype(wide)
    parts = [x[..., :given, i].astype(wide) for i in range(b.dims(x)[-1])]
    real, imaginary = parts[0] @ cos, parts[0] @ sin
    if len(parts) == 2:
        real, imaginary = real - parts[1] @ sin, imaginary + parts[1] @ cos
    return b.stack([real] if inverse and onesided else [real, imaginary], -1).astype(x.dtype)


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
