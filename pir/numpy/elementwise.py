"""Functions that work element by element, and are not ufuncs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pir.base.dtypes import finfo, is_complex, kind_of
from pir.compose import floats
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.types import BOOL
from pir.numpy.operands import as_value, operand, promote, result_type, weak_type
from pir.numpy.table import rule
from pir.numpy.ufuncs import apply


@rule("where")
def _where(b: Builder, condition: Value, x: Any = None, y: Any = None, /) -> Any:
    if x is None and y is None:
        return nonzero(b, condition)
    return b.where(condition.astype(BOOL), *promote(b, x, y))


@rule("nonzero", "ndarray.nonzero")
def nonzero(b: Builder, a: Value) -> tuple[Value, ...]:
    if not a.rank:
        raise b.error("a scalar has no positions")
    return tuple(b.nonzero(a))


@rule("ndarray.clip")
def _clip_method(b: Builder, a: Value, min: Any = None, max: Any = None) -> Value:
    bounds = {name: operand(b, x) for name, x in (("maximum", min), ("minimum", max)) if x is not None}
    result = a.astype(result_type(b, a, *bounds.values()))
    for name, bound in bounds.items():
        if a.dtype.kind not in "iu" or weak_type(bound) is not int:
            result = apply(b, name, result, bound)
            continue
        limits = np.iinfo(a.dtype)  # a Python integer past the dtype's range is no bound
        idle = bound <= limits.min if name == "maximum" else bound >= limits.max
        if isinstance(bound, Value):
            bound = type(bound)(b, b.where(idle, 0, bound).ssa)  # still weak
            result = b.where(idle, result, apply(b, name, result, bound))
        elif not idle:
            result = apply(b, name, result, bound)
    return result


@rule("clip")
def _clip(b: Builder, a: Value, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Value:
    if (min is not None or max is not None) and (a_min is not None or a_max is not None):
        raise b.error("np.clip takes `a_min` and `a_max`, or `min` and `max`")
    return _clip_method(b, a, min if a_min is None else a_min, max if a_max is None else a_max)


@rule("round", "around", "ndarray.round")
def _round(b: Builder, a: Value, decimals: int = 0) -> Value:
    if (decimals := b.integer(decimals)) >= 0 and a.dtype.kind in "iu":
        return a
    if is_complex(a.dtype):
        return b.complex(_round(b, a.real, decimals), _round(b, a.imag, decimals))
    if not decimals:
        return apply(b, "rint", a)
    return floats.round_to(b, a.floating(), decimals).astype(a.dtype)


@rule("nan_to_num")
def _nan_to_num(b: Builder, x: Value, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    if is_complex(x.dtype):
        return b.complex(*(_nan_to_num(b, part, nan=nan, posinf=posinf, neginf=neginf) for part in (x.real, x.imag)))
    if kind_of(x.dtype) != "f":
        return x
    limits, result = finfo(x.dtype), x
    high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    for found, stand_in in (x != x, nan), (x == math.inf, high), (x == -math.inf, low):
        result = b.where(found, as_value(b, stand_in, x.dtype), result)
    return result


@rule("isclose")
def _isclose(builder: Builder, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Value:
    wanted = operand(builder, b)
    x, y = promote(builder, a, wanted, 0.0)[:2]
    size = abs(wanted) if type(wanted) in (int, float, complex) else abs(y)
    limit = apply(builder, "add", atol, apply(builder, "multiply", rtol, size))
    close = ((abs(x - y) <= limit) & (abs(y) < math.inf)) | (x == y)
    return close | ((x != x) & (y != y)) if equal_nan else close


@rule("allclose")
def _allclose(builder: Builder, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Value:
    return _isclose(builder, a, b, rtol, atol, equal_nan).all()


@rule("array_equal")
def _array_equal(b: Builder, a1: Value, a2: Value) -> Value:
    if a1.rank != a2.rank:
        return b.constant(False)
    sizes = b.vector(b.dims(a1)), b.vector(b.dims(a2))
    common = tuple(slice(size) for size in b.minimum(*sizes))
    return (sizes[0] == sizes[1]).all() & apply(b, "equal", a1[common], a2[common]).all()
