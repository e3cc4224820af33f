"""NumPy's functions of single elements that have no op."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.building.builder import Builder
from pir.capture.library.parts import floating
from pir.capture.library.table import build, defines
from pir.dialects.bits import BitCastOp
from pir.dialects.building.value import Value
from pir.dialects.types import F64, I64, DType


def _in_floats(x: Any) -> Any:
    """In the dtype that a ufunc of floats works in."""
    x = np.asarray(x)
    return x.astype(np.result_type(x, np.float16))


@defines("gcd")
def _gcd(x1: Any, x2: Any, /) -> Any:
    zero = np.multiply(np.add(x1, x2), 0)
    if zero.dtype.kind not in "iu":
        raise TypeError("np.gcd and np.lcm take integers")
    x, y = zero + x1, zero + x2
    while np.any(y):
        x, y = np.where(y == 0, x, y)[()], np.fmod(x, np.where(y == 0, 1, y))
    return abs(x)


@defines("lcm")
def _lcm(x1: Any, x2: Any, /) -> Any:
    shared = _gcd(x1, x2)
    return abs(x1 // np.maximum(shared, 1) * x2)


@defines("signbit")
def _signbit(x: Any, /) -> Any:
    return np.copysign(1, x) < 0


@defines("isposinf")
def _isposinf(x: Any) -> Any:
    return floating(x) == np.inf


@defines("isneginf")
def _isneginf(x: Any) -> Any:
    return floating(x) == -np.inf


@defines("fix")
def _fix(x: Any) -> Any:
    return np.trunc(x)


@defines("modf")
def _modf(x: Any, /) -> Any:
    x = _in_floats(x)
    whole = np.trunc(x)
    return np.copysign(np.where(np.isinf(x), 0, x - whole), x), whole


def _bits_as(b: Builder, x: Value, dtype: DType) -> Value:
    return b.emit(BitCastOp, x, to=dtype)


def _two_to(exponent: Any) -> Any:
    """For exponents of normal float64 numbers."""
    return build(_bits_as, np.asarray((exponent + 1023) << 52), F64)


@defines("ldexp")
def _ldexp(x1: Any, x2: Any, /) -> Any:
    """In three steps, so that no power of two overflows."""
    x, exponent = _in_floats(x1), np.asarray(x2)
    if exponent.dtype.kind not in "biu":
        raise TypeError("the exponent must be an integer")
    exponent = np.clip(exponent.astype(float), -2200, 2200).astype(np.int64)
    last = np.clip(exponent, -1000, 1000)
    half = (exponent - last) >> 1
    return (x.astype(float) * _two_to(half) * _two_to(exponent - last - half) * _two_to(last)).astype(x.dtype)


@defines("frexp")
def _frexp(x: Any, /) -> Any:
    x = _in_floats(x)
    is_plain = np.isfinite(x) & (x != 0)
    shift = np.where(abs(x) < 1, 64, -64)  # which leaves no number subnormal, and none near the largest
    shifted = x.astype(float) * _two_to(shift)
    exponent = np.where(is_plain, (build(_bits_as, np.asarray(shifted), I64) >> 52 & 0x7FF) - 1022, shift)
    return (shifted * _two_to(-exponent)).astype(x.dtype), (exponent - shift).astype(np.intc)


@defines("spacing")
def _spacing(x: Any, /) -> Any:
    x = _in_floats(x)
    limits = np.finfo(x.dtype)
    gap = _ldexp(limits.eps, _frexp(np.maximum(abs(x), limits.tiny))[1] - 1)
    return np.where(np.isfinite(x), np.where(x < 0, -1, 1).astype(x.dtype) * ((abs(x) + gap) - abs(x)), np.nan)[()]


@defines("logaddexp2")
def _logaddexp2(x1: Any, x2: Any, /) -> Any:
    high, low = np.maximum(x1, x2), np.minimum(x1, x2)
    return high + np.log1p(np.exp2(np.where(high == low, 0, low - high))) * 1.4426950408889634


@defines("real_if_close")
def _real_if_close(a: Any, tol: Any = 100) -> Any:
    a = np.asarray(a)
    if a.dtype.kind == "c" and (abs(a.imag) < (tol * np.finfo(a.dtype).eps if tol > 1 else tol)).all():
        return a.real
    return a


@defines("array_equal")
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a1, a2 = np.asarray(a1), np.asarray(a2)
    return a1.shape == a2.shape and bool(((a1 == a2) | (np.isnan(a1) & np.isnan(a2) & equal_nan)).all())
