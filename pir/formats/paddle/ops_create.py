"""Ops that make a tensor from numbers."""

from __future__ import annotations

import numpy as np

from pir.base.dtypes import kind_of
from pir.compose.sizes import at_least, require
from pir.dialects.building.value import Value
from pir.dialects.types import F32, F64, I64, DType
from pir.formats.paddle.rules import Floats, Ints, Node, Scalar, Size, Sizes, Unused, rule


@rule("full")
def full(n: Node, *, shape: Ints, value: float, dtype: DType = F32) -> Value:
    return n.b.full(shape, n.literal(value, dtype))


@rule("full_")
def refill(n: Node, target: Unused, *, shape: Ints, value: float, dtype: DType = F32) -> Value:
    return full(n, shape=shape, value=value, dtype=dtype)


@rule("full_int_array")
def full_int_array(n: Node, *, value: Ints, dtype: DType = I64) -> Value:
    return n.b.constant(value, dtype)


@rule("full_with_tensor")
def full_with_tensor(n: Node, value: Scalar, shape: Sizes, *, dtype: DType = F32) -> Value:
    return n.b.full(shape, n.like(value, dtype))


@rule("full_like", "fill")
def full_like(n: Node, x: Value, value: Scalar, *, dtype: DType | None) -> Value:
    return n.b.full(n.b.dims(x), n.like(value, dtype or x.dtype))


@rule("full_batch_size_like")
def full_batch_size_like(
    n: Node, x: Value, *, shape: Ints, dtype: DType, value: float, input_dim_idx: int = 0, output_dim_idx: int = 0
) -> Value:
    sizes = list(shape)
    sizes[output_dim_idx] = n.b.dims(x)[input_dim_idx]
    return n.b.full(sizes, n.literal(value, dtype))


@rule("empty")
def empty(n: Node, shape: Sizes, *, dtype: DType = F32) -> Value:
    return n.b.zeros(shape, dtype)


@rule("empty_like")
def empty_like(n: Node, x: Value, *, dtype: DType | None) -> Value:
    return n.b.zeros(n.b.dims(x), dtype or x.dtype)


@rule("assign_value")
def assign_value(n: Node, target: Unused, *, shape: Ints, dtype: DType, values: Floats) -> Value:
    return n.literal(np.reshape(values, shape), dtype)


@rule("arange")
def arange(n: Node, start: Scalar, end: Scalar, step: Scalar, *, dtype: DType = I64) -> Value:
    b = n.b
    wide = F64 if any(kind_of(x.dtype) == "f" for x in (start, end, step)) else I64
    start, end, step = (x.astype(wide) for x in (start, end, require(b, step, step != 0, "the step is 0")))
    count = b.ceil((end - start) / step).astype(I64) if wide == F64 else -((start - end) // step)
    return (start + b.arange(at_least(b, count, 0)).astype(wide) * step).astype(dtype)


@rule("linspace")
def linspace(n: Node, start: Scalar, stop: Scalar, number: Size, *, dtype: DType = F32) -> Value:
    b, index = n.b, n.b.arange(number)
    start, stop = (x.astype(dtype).astype(F64) for x in (start, stop))
    step = (stop - start) / at_least(b, number - 1, 1)
    from_start = index < at_least(b, number // 2, 1)  # so that both ends are exact
    return b.where(from_start, start + index * step, stop - (number - 1 - index) * step).astype(dtype)


@rule("eye")
def eye(n: Node, num_rows: Size, num_columns: Size, *, dtype: DType = F32) -> Value:
    b = n.b
    columns = b.where(b.value(num_columns) < 0, num_rows, num_columns)
    return (b.arange(num_rows)[:, None] == b.arange(columns)).astype(dtype)


@rule("one_hot")
def one_hot(n: Node, x: Value, num_classes: Size) -> Value:
    x = require(n.b, x, (x >= 0) & (x < num_classes), "a class is negative, or not below num_classes")
    return (x[..., None] == n.b.arange(num_classes)).astype(F32)


@rule("sequence_mask")
def sequence_mask(n: Node, x: Value, max_len: Size) -> Value:
    longest = x.max() if isinstance(max_len, int) and max_len < 0 else max_len
    return (n.b.arange(longest) < x[..., None]).astype(n.declared.dtype)
