"""Making arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.compose.sizes import along, at_least, require
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.types import F64, I64, as_dtype
from pir.numpy.operands import as_value, broadcast_shape, flat, operand, result_type, shape_of, size_of
from pir.numpy.table import one_of, rule
from pir.numpy.ufuncs import apply


@rule("asarray", "asanyarray", views=True)
def _asarray(b: Builder, a: Any, dtype: Any = None) -> Value:
    return as_value(b, a, dtype)


@rule("array")
def _array(b: Builder, object: Any, dtype: Any = None, *, copy: bool = True, ndmin: int = 0) -> Value:
    one_of(b, "copy", copy, True)
    x = as_value(b, object, dtype)
    return b.unsqueeze(x, range(ndmin - x.rank)) if ndmin > x.rank else x


@rule("copy", "ndarray.copy")
def _copy(b: Builder, a: Value) -> Value:
    return a


@rule("astype", "ndarray.astype")
def _astype(b: Builder, x: Value, /, dtype: Any, *, copy: bool = True) -> Value:
    one_of(b, "copy", copy, True)
    return (x if as_dtype(dtype).kind in "bc" else x.real).astype(dtype)


@rule("full")
def full(b: Builder, shape: Any, fill_value: Any, dtype: Any = None) -> Value:
    return b.broadcast_to(as_value(b, fill_value, dtype), shape_of(b, shape))


@rule("full_like")
def _full_like(b: Builder, a: Value, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Value:
    return full(b, b.dims(a) if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)


def _enter(name: str, number: int) -> None:
    @rule(name)
    def filled(b: Builder, shape: Any, dtype: Any = None) -> Value:
        return full(b, shape, number, as_dtype(dtype))

    @rule(f"{name}_like")
    def filled_like(b: Builder, a: Value, dtype: Any = None, *, shape: Any = None) -> Value:
        return _full_like(b, a, number, dtype, shape=shape)


_enter("zeros", 0)
_enter("ones", 1)
_enter("empty", 0)


@rule("arange")
def _arange(b: Builder, start: Any = None, stop: Any = None, step: Any = 1, dtype: Any = None) -> Value:
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    bounds = [as_value(b, x) for x in (start, stop, step)]
    if any(x.rank for x in bounds):
        raise b.error("np.arange takes scalars")
    own = np.result_type(I64, *(x.dtype for x in bounds))
    dtype = own if dtype is None else as_dtype(dtype)
    if own == I64:
        start, stop, step = (size_of(b, x.astype(I64)) for x in bounds)
        step = require(b, step, step != 0, "the step of np.arange is 0")
        if isinstance(step, int) and step == 1:
            from_zero = isinstance(start, int) and start == 0
            steps = b.arange(at_least(b, stop if from_zero else stop - start, 0))
            return (steps if from_zero else steps + start).astype(dtype)
        return (b.arange(at_least(b, -((start - stop) // step), 0)) * step + start).astype(dtype)
    span = apply(b, "divide", apply(b, "subtract", stop, start), step)
    span = b.check(span, abs(span) < np.inf, "the step of np.arange is 0, or a bound is not finite")
    first, second = bounds[0].astype(dtype), apply(b, "add", start, step).astype(dtype)
    return first + b.arange(b.relu(b.ceil(span).astype(I64))).astype(dtype) * (second - first)


@rule("linspace")
def _linspace(b: Builder, start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> Value:
    start, stop, num = operand(b, start), operand(b, stop), size_of(b, num)
    own = result_type(b, start, stop, 0.0)
    start, stop = as_value(b, start, own), as_value(b, stop, own)
    steps = along(b, b.arange(num), 0, 1 + max(start.rank, stop.rank))
    points = steps.astype(own) * ((stop - start) / as_value(b, at_least(b, num - int(bool(endpoint)), 1), own)) + start
    if endpoint:
        points = b.where((steps == num - 1) & (steps > 0), stop, points)
    return points if dtype is None else (b.floor(points) if as_dtype(dtype).kind in "iu" else points).astype(dtype)


def _offsets(b: Builder, rows: Any, columns: Any) -> Value:
    """For each element of a matrix, which diagonal it is on."""
    return b.arange(size_of(b, rows if columns is None else columns)) - b.arange(size_of(b, rows))[:, None]


@rule("eye")
def eye(b: Builder, N: Any, M: Any = None, k: Any = 0, dtype: Any = F64) -> Value:
    return (_offsets(b, N, M) == size_of(b, k)).astype(dtype)


@rule("identity")
def _identity(b: Builder, n: Any, dtype: Any = None) -> Value:
    return eye(b, n, dtype=dtype)


@rule("tri")
def _tri(b: Builder, N: Any, M: Any = None, k: Any = 0, dtype: Any = F64) -> Value:
    return (_offsets(b, N, M) <= size_of(b, k)).astype(dtype)


@rule("meshgrid")
def _meshgrid(b: Builder, *xi: Any, indexing: str = "xy") -> tuple[Value, ...]:
    one_of(b, "indexing", indexing, "xy", "ij")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [along(b, flat(b, as_value(b, x)), axis, len(xi)) for x, axis in zip(xi, axes, strict=True)]
    return tuple(b.broadcast_to(x, broadcast_shape(b, *map(b.dims, lines))) for x in lines)
