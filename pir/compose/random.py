"""Random tensors, as a pure function of a key and of each element's position. A key is a `tensor<i64>`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir.base.dtypes import finfo
from pir.compose.sizes import Size
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import I64, DType


def _bits(b: Builder, key: Value, counter: Any) -> Value:
    """Number `counter` of the SplitMix64 stream that starts at `key`."""
    z = key.astype(np.uint64) + (b.value(counter).astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def derive(b: Builder, key: Value, *numbers: Any) -> Value:
    """A key of its own for each combination of `numbers`, such as a node's and those of the trips of its loops."""
    for number in numbers:
        key = _bits(b, key, number).astype(I64)
    return key


def uniform(b: Builder, key: Value, shape: Sequence[Size], dtype: DType) -> Value:
    """Numbers from 0 up to, and never reaching, 1."""
    digits = finfo(dtype).nmant + 1
    whole = _bits(b, key, _positions(b, shape)) >> (64 - digits)
    return (whole.astype(I64).astype(wide_dtype(dtype)) * 2.0**-digits).astype(dtype)


def _positions(b: Builder, shape: Sequence[Size]) -> Value:
    """Each element's place in row-major order. As a sum of rows and columns, it fuses into its user and takes no memory."""
    if len(shape) < 2:
        return b.arange(math.prod(shape)).reshape(shape)
    *lead, last = shape
    return (b.arange(math.prod(lead)) * last).reshape([*lead, 1]) + b.arange(last)


def normal(b: Builder, key: Value, shape: Sequence[Size], dtype: DType) -> Value:
    """Standard normal numbers, by the Box-Muller transform."""
    radius, angle = (uniform(b, derive(b, key, stream), shape, wide_dtype(dtype)) for stream in range(2))
    return (b.sqrt(-2 * b.log(1 - radius)) * b.cos(2 * math.pi * angle)).astype(dtype)
