"""Seeded random numbers, with the same bits at every level, on every device, and on plain NumPy values.

A key is an integer or a tuple of them, such as `(seed, step)`. One key always gives the same numbers, and each other key
or distribution gives independent ones.

Only integer arithmetic and correctly rounded operations are used. No inexact product goes straight into a sum, so it does
not matter whether a device fuses the two.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.building.builder import Builder
from pir.building.tracing import mapped, values_in
from pir.compose import random as streams
from pir.dialects.building.graph import Graph
from pir.dialects.building.value import Value
from pir.dialects.types import F32, F64, I64, as_dtype
from pir.errors import InputError

__all__ = ["categorical", "integers", "normal", "uniform"]

_U64 = np.uint64
_LN2 = 0.6931471805599453
_SCALE = 2.0**80
"""Times this, a number loses nothing to `floor`, which then only keeps a product apart from a sum."""

_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(10)]
"""sin(x) / x, in powers of x²."""
_LOG2 = [2 / _LN2 / (2 * n + 1) for n in range(9)]
"""log2((1 + s) / (1 - s)) / s, in powers of s²."""
_DECAY = [(-1) ** n / math.factorial(n) for n in range(15)]
"""exp(-x), in powers of x."""


def uniform(key: Any, shape: Any = (), dtype: Any = np.float64) -> Any:
    """Numbers from 0 up to, and never reaching, 1."""
    with _drawing(key, shape) as b:
        return _result(streams.uniform(b, _stream(b, key, 0), _sizes(b, shape), _floating(dtype)))


def normal(key: Any, shape: Any = (), dtype: Any = np.float64) -> Any:
    """Numbers from the standard normal distribution."""
    with _drawing(key, shape) as b:
        dtype, sizes = _floating(dtype), _sizes(b, shape)
        height, turn = (streams.uniform(b, _stream(b, key, 1, part), sizes, F64) for part in range(2))
        radius, angle = b.sqrt(_halvings(b, 1 - height) * (2 * _LN2)), (turn - 0.5) * math.pi
        x = radius * (angle * _series(b, _SINE, angle * angle))
        return _result(x if dtype == F64 else x.astype(F32).astype(dtype))


def integers(key: Any, low: Any, high: Any, shape: Any = ()) -> Any:
    """int64 numbers from `low` up to, and never reaching, `high`. The bounds broadcast with `shape`."""
    with _drawing(key, low, high, shape) as b:
        low, high = (_integer(b, x, "a bound") for x in (low, high))
        span = b.check(high - low, low < high, "pir.random.integers needs `low` below `high`").astype(_U64)
        sizes = b.dims(b.broadcast_to(0, _sizes(b, shape)) + low + high)
        first, second = (_words(b, _stream(b, key, 2, part), sizes) for part in range(2))
        lower = first * span  # the span times a fraction of 128 bits, so that even the widest is covered evenly
        carry = lower + _upper_half(second, span) < lower
        return _result(low + (_upper_half(first, span) + carry.astype(_U64)).astype(I64))


def categorical(key: Any, logits: Any, shape: Any = ()) -> Any:
    """int64 positions along the last axis, with the chances `softmax(logits)`. The other axes broadcast with `shape`."""
    with _drawing(key, logits, shape) as b:
        logits = b.value(logits).astype(F64)
        if not logits.ndim or logits.shape[-1] == 0:
            raise InputError("the logits need a last axis, with one or more classes")
        top = logits.max(-1, keepdims=True)
        top = b.check(top, abs(top) < math.inf, "a row of logits has a NaN, has +inf, or has nothing but -inf")
        # Whole weights, whose sum is the same in any order. Each is `unit` halved so often, and so far again.
        steps = (b.minimum(top - logits, 63 * _LN2) * (2.0**50 / _LN2)).astype(I64)
        rest = (steps & (2**50 - 1)).astype(F64) * (_LN2 / 2.0**50)
        unit = b.value(2**61 // b.dims(logits)[-1]).astype(F64)
        edges = ((_series(b, _DECAY, rest) * unit).astype(I64) >> (steps >> 50)).cumsum(-1)
        total = edges[..., -1]
        sizes = b.dims(b.broadcast_to(0, _sizes(b, shape)) + total)
        point = _upper_half(_words(b, _stream(b, key, 3), sizes), total.astype(_U64)).astype(I64)
        return _result((edges <= point[..., None]).sum(-1).astype(I64))


class _Arrays:
    """Stands for the builder on plain arrays. What it does not define, NumPy has under the same name."""

    def __init__(self, b: Graph) -> None:
        self._b = b

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def value(self, x: Any) -> np.ndarray:
        return self._b.as_array(x, None)

    def dims(self, x: np.ndarray) -> list[int]:
        return list(x.shape)

    def check(self, x: Any, condition: Any, message: str) -> Any:
        if not np.all(condition):
            raise InputError(message)
        return x


@contextmanager
def _drawing(*arguments: Any) -> Iterator[Any]:
    """The builder of the values among `arguments`, or a stand-in. Errors inside get the caller's line."""
    x = next(values_in(arguments), None)
    b = Builder() if x is None else x.builder
    with b.located(b.place), np.errstate(all="ignore"):
        try:
            yield _Arrays(b) if x is None else b
        except ValueError as error:  # NumPy's word on shapes that do not broadcast
            raise InputError(str(error)) from None


def _result(x: Any) -> Any:
    return x if isinstance(x, Value) else x[()]


def _floating(dtype: Any) -> np.dtype[Any]:
    if kind_of(dtype := as_dtype(dtype)) != "f":
        raise InputError(f"these numbers need a floating-point dtype, not {dtype}")
    return dtype


def _integer(b: Any, given: Any, what: str) -> Any:
    if (x := b.value(given)).dtype.kind not in "iu":
        raise InputError(f"{what} must be an integer, found {x.dtype}")
    return x.astype(I64)


def _sizes(b: Any, shape: Any) -> list[Any]:
    sizes = []
    for size in shape if isinstance(shape, tuple | list) else [shape]:
        if size is None:
            raise InputError("a size cannot be None; Builder.dims gives the sizes that are not static")
        x = _integer(b, size, "a size")
        if x.ndim:
            raise InputError("a shape is one size, or a tuple of them")
        if isinstance(size, Value):
            sizes.append(b.check(x, x >= 0, "a size is negative"))
        elif size < 0:
            raise InputError("a size is negative")
        else:
            sizes.append(int(size))
    return sizes


def _stream(b: Any, key: Any, *kind: int) -> Any:
    numbers: list[Any] = []
    mapped(lambda x: numbers.append(_integer(b, x, "each part of a key")), key)
    if not numbers or any(x.ndim for x in numbers):
        raise InputError("a key is one integer, or a tuple of them such as (seed, step)")
    return streams.derive(b, b.value(0x243F6A8885A308D3), *kind, *numbers)


def _words(b: Any, stream: Any, sizes: Sequence[Any]) -> Any:
    return streams.derive(b, stream, b.arange(math.prod(sizes))).astype(_U64).reshape(sizes)


def _upper_half(x: Any, y: Any) -> Any:
    """Of the 128 bits of `x * y`."""
    mask = 2**32 - 1
    x1, x0, y1, y0 = x >> 32, x & mask, y >> 32, y & mask
    middle = x1 * y0 + (x0 * y0 >> 32)
    return x1 * y1 + (middle >> 32) + ((x0 * y1 + (middle & mask)) >> 32)


def _series(b: Any, coefficients: Sequence[float], x: Any) -> Any:
    total: Any = coefficients[-1] * _SCALE
    for coefficient in reversed(coefficients[:-1]):
        total = b.floor(total * x) + coefficient * _SCALE
    return total * (1 / _SCALE)


def _halvings(b: Any, x: Any) -> Any:
    """-log2(x), for x from 2**-53 to 1."""
    whole: Any = 0.0
    for step in (32, 16, 8, 4, 2, 1):
        small = x < math.sqrt(2) / 2**step
        x, whole = b.where(small, x * 2.0**step, x), b.where(small, whole + step, whole)
    s = (1 - x) / (1 + x)
    return whole + b.floor(s * _series(b, _LOG2, s * s) * _SCALE) * (1 / _SCALE)
