"""The functions that take complex numbers apart, or ask whether there are any."""

from __future__ import annotations

import math
from typing import Any

from pir.base.dtypes import is_complex
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.types import BOOL
from pir.numpy.table import rule
from pir.numpy.ufuncs import apply


@rule("real", views=True)
def _real(b: Builder, val: Value) -> Value:
    return val.real


@rule("imag", views=True)
def _imag(b: Builder, val: Value) -> Value:
    return val.imag


@rule("ndarray.conj", "ndarray.conjugate", views=True)
def _conjugate(b: Builder, a: Value, /) -> Value:
    return a.conjugate()


@rule("angle")
def _angle(b: Builder, z: Value, deg: Any = False) -> Value:
    angle = apply(b, "arctan2", z.imag if is_complex(z.dtype) else 0, z.real)
    return angle * (180 / math.pi) if deg else angle


@rule("iscomplexobj")
def _iscomplexobj(b: Builder, x: Value) -> bool:
    return is_complex(x.dtype)


@rule("isrealobj")
def _isrealobj(b: Builder, x: Value) -> bool:
    return not is_complex(x.dtype)


@rule("iscomplex")
def _iscomplex(b: Builder, x: Value) -> Value:
    return x.imag.astype(BOOL)


@rule("isreal")
def _isreal(b: Builder, x: Value) -> Value:
    return ~x.imag.astype(BOOL)
