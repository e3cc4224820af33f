"""Quantisation, and the integer products that quantised models use."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pir.dialects.reduce import extreme, wide_dtype
from pir.dialects.types import F32, F64, I32, I64, DType
from pir.dialects.value import Value
from pir.errors import LoadError
from pir.formats.compose import windows
from pir.formats.compose.sizes import along, per_channel
from pir.formats.onnx.node import Node
from pir.formats.onnx.ops_layers import filters_of, window_of
from pir.formats.onnx.rules import Ints, rule
from pir.formats.onnx.tensors import dtype_of


def _spread(n: Node, parameter: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or a zero point, for the whole tensor, for each position on `axis`, or for blocks of them."""
    b = n.b
    if block:
        return b.gather(parameter, [b.arange(b.dim(x, axis)) // block], axis)
    if parameter.size == 1:
        return n.scalar(parameter)
    return along(b, parameter, b.axis(axis, x.rank), x.rank) if parameter.rank == 1 else parameter


def _saturated(n: Node, x: Value, zero: Any, dtype: DType) -> Value:
    if dtype.kind not in "iu":
        raise LoadError(f"cannot quantise to {dtype}")
    rounded = n.b.round(x).astype(wide_dtype(x.dtype))
    shifted = rounded if zero is None else rounded + zero.astype(rounded.dtype)
    return n.b.clip(shifted, extreme(dtype, False), extreme(dtype, True)).astype(dtype)


@rule("QuantizeLinear")
def quantize(
    n: Node,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    exact = dtype_of(precision) if precision else scale.dtype
    ratio = x.astype(exact) / _spread(n, scale, x, axis, block_size).astype(exact)
    if zero is None:
        return _saturated(n, ratio, None, dtype_of(output_dtype) if output_dtype else np.dtype(np.uint8))
    return _saturated(n, ratio, _spread(n, zero, x, axis, block_size), zero.dtype)


@rule("DequantizeLinear")
def dequantize(
    n: Node,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    centred = _centred(n, x, zero, axis, F32, block_size)
    return (centred * _spread(n, scale, x, axis, block_size)).astype(
        dtype_of(output_dtype) if output_dtype else scale.dtype
    )


@rule("DynamicQuantizeLinear")
def dynamic_quantize(n: Node, x: Value) -> list[Value]:
    b, byte = n.b, np.dtype(np.uint8)
    low, high = b.minimum(x.min(), 0), b.maximum(x.max(), 0)
    scale = b.where(high == low, 1, (high - low) / 255)
    zero = _saturated(n, -low / scale, None, byte)
    return [_saturated(n, x / scale, zero, byte), scale, zero]


def _centred(n: Node, x: Value, zero: Value | None, axis: int, dtype: DType, block: int = 0) -> Value:
    return x.astype(dtype) if zero is None else x.astype(dtype) - _spread(n, zero, x, axis, block).astype(dtype)


def _exact_dtype(terms: Any) -> DType:
    """A float that holds any sum of `terms` products of bytes exactly. Float products are much faster than integer ones."""
    return F32 if isinstance(terms, int) and terms * 255 * 255 < 2**24 else F64


@rule("MatMulInteger")
def matmul_integer(n: Node, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None) -> Value:
    exact = _exact_dtype(x.shape[-1])
    return (_centred(n, x, x_zero, -2, exact) @ _centred(n, y, y_zero, -1, exact)).astype(I64).astype(I32)


@rule("QLinearMatMul")
def qlinear_matmul(
    n: Node, x: Value, x_scale: Value, x_zero: Value, y: Value, y_scale: Value, y_zero: Value, scale: Value, zero: Value
) -> Value:
    total = matmul_integer(n, x, y, x_zero, y_zero)
    factor = _spread(n, x_scale, x, -2) * _spread(n, y_scale, y, -1) / _spread(n, scale, total, -2)
    return _saturated(n, total.astype(F32) * factor.astype(F32), _spread(n, zero, total, -2), zero.dtype)


@rule("ConvInteger")
def conv_integer(
    n: Node,
    x: Value,
    filters: Value,
    x_zero: Value | None = None,
    filters_zero: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    filters = filters_of(n, filters, kernel_shape)
    exact = _exact_dtype(math.prod(n.b.dims(filters)[1:]))
    window = window_of(x, filters.shape[2:], strides, dilations, pads, auto_pad)
    total = windows.conv(
        n.b, _centred(n, x, x_zero, 1, exact), _centred(n, filters, filters_zero, 0, exact), window, group
    )
    return n.b.round(total).astype(I64).astype(I32)


@rule("QLinearConv")
def qlinear_conv(
    n: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    filters: Value,
    filters_scale: Value,
    filters_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window: dict[str, Any] = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    total = conv_integer(n, x, filters, x_zero, filters_zero, auto_pad=auto_pad, group=group, **window)
    total = total if bias is None else total + per_channel(n.b, bias, x.rank)
    factor = n.scalar(x_scale) * _spread(n, filters_scale, total, 1) / n.scalar(scale)
    return _saturated(n, total.astype(F32) * factor, n.scalar(zero), zero.dtype)
