"""Fourier transforms of several axes, and of real numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pir.base.dtypes import is_complex
from pir.compose.sizes import Size, along, move_axis
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.complex import FromPairsOp, ToPairsOp
from pir.dialects.fourier import FourierOp

NORMS = ("backward", "ortho", "forward")
"""Which direction divides by the number of elements. With "ortho", both divide by its root."""


class Kind(NamedTuple):
    """The spectrum of real numbers lacks the mirror image along the last of the axes."""

    inverse: bool
    takes_real: bool = False
    gives_real: bool = False


KINDS = {
    "fft": Kind(inverse=False),
    "ifft": Kind(inverse=True),
    "rfft": Kind(inverse=False, takes_real=True),
    "irfft": Kind(inverse=True, gives_real=True),
    "hfft": Kind(inverse=False, gives_real=True),
    "ihfft": Kind(inverse=True, takes_real=True),
}


def _along(b: Builder, pairs: Value, axis: int, length: Size, inverse: bool) -> Value:
    moved = b.emit(FourierOp, move_axis(b, pairs, axis, -2), b.size_value(length), inverse=inverse)
    return move_axis(b, moved, -2, axis)


def transform(b: Builder, kind: Kind, x: Value, axes: Sequence[int], lengths: Sequence[Size], norm: str) -> Value:
    """Each of `axes`, none of them negative, is first cut or padded to its length. `x` has single or double precision."""
    pairs = b.emit(ToPairsOp, x) if is_complex(x.dtype) else x[..., None]
    *others, (last, length) = zip(axes, lengths, strict=True)
    half = {last: slice(length // 2 + 1)}
    if not kind.gives_real:
        pairs = _along(b, pairs, last, length, kind.inverse)
    if kind.takes_real or kind.gives_real:
        pairs = b.slice(pairs, half)
    for axis, size in others:
        pairs = _along(b, pairs, axis, size, kind.inverse)
    if kind.gives_real:  # a frequency stands for its mirror image too
        frequency = b.arange(b.dims(pairs)[last])
        weight = b.where((frequency == 0) | (2 * frequency == length), 1, 2).astype(pairs.dtype)
        pairs = _along(b, _scaled(b, pairs, along(b, weight, last, x.rank)), last, length, kind.inverse)
    count = b.value(math.prod(lengths)).astype(pairs.dtype)
    result = pairs[..., 0] if kind.gives_real else b.emit(FromPairsOp, pairs)
    if norm == "ortho":
        return _divided(b, result, b.sqrt(count))
    return _divided(b, result, count) if (norm == "backward") == kind.inverse else result


def _scaled(b: Builder, pairs: Value, factor: Value) -> Value:
    if pairs.shape[-1] == 1:
        return pairs * factor[..., None]
    return b.emit(ToPairsOp, b.complex(pairs[..., 0] * factor, pairs[..., 1] * factor))


def _divided(b: Builder, x: Value, divisor: Value) -> Value:
    """Part by part, so that it can be fused with the arithmetic that follows."""
    factor = 1 / divisor
    return b.complex(x.real * factor, x.imag * factor) if is_complex(x.dtype) else x * factor
