"""The inverse of a matrix."""

from __future__ import annotations

import math

from pir.base.dtypes import kind_of
from pir.compose.sizes import for_range, require
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.types import F64


def invert(b: Builder, x: Value) -> Value:
    """The inverse of the last two axes, by Gauss-Jordan elimination with partial pivoting, in float64.

    A pivot of 0 fails the run.
    """
    if x.rank < 2 or kind_of(x.dtype) != "f":
        raise b.error(f"a {x.type} is not a floating-point matrix")
    *batch, size, columns = b.dims(x)
    x = require(b, x, size == columns, "the matrices are not square")
    count, row = math.prod(batch), b.arange(size)

    def clear_column(k: Value, system: Value) -> list[Value]:
        best = (abs(system[:, k:, k]).argmax(1) + k)[:, None]
        system = system[b.arange(count)[:, None], b.where(row == k, best, b.where(row == best, k, row))]
        column = system[:, :, k]
        pivot = require(b, column[:, k, None], abs(column[:, k]) > 0, "a matrix is singular, or has a NaN")
        return [system - b.where(row == k, 0, column / pivot)[:, :, None] * system[:, k, None]]

    identity = b.broadcast_to((row[:, None] == row).astype(F64), [count, size, size])
    (system,) = for_range(b, size, [b.concat([x.astype(F64).reshape(count, size, size), identity], 2)], clear_column)
    return (system[:, :, size:] / system[:, row, row][:, :, None]).reshape(b.dims(x)).astype(x.dtype)
