"""Quantisation, and the integer products that quantised models use."""

from __future__ import annotations

from typing import Any

from pir.compose import codes, quantised
from pir.compose.codes import Quantised
from pir.compose.sizes import along, move_axis, per_channel
from pir.dialects.building.value import Value
from pir.dialects.slicing import ConcatOp
from pir.dialects.types import F32, DType
from pir.errors import VerifyError
from pir.formats.onnx.node import Node
from pir.formats.onnx.ops_layers import filters_of, window_of
from pir.formats.onnx.rules import MICROSOFT, Ints, rule
from pir.formats.onnx.sub_byte import Narrow, packing_of
from pir.formats.onnx.tensors import SUB_BYTE, dtype_of


def spread(n: Node, parameter: Value, x: Value, axis: int | None, block: int = 0) -> Value:
    """A scale or a zero point as `Quantised` has it: one for all of `x`, or for each position or block on `axis`."""
    b = n.b
    if parameter.size == 1 or axis is None:
        return n.scalar(parameter)
    axis = b.axis(axis, x.rank)
    if parameter.rank == 1 and not block:
        parameter = along(b, parameter, axis, x.rank)
    if parameter.rank > x.rank or (block and parameter.rank != x.rank):
        raise VerifyError(f"a {parameter.type} cannot hold the scales or zero points of a {x.type}")
    sizes = [-(-size // block) if size and block and i == axis else size for i, size in enumerate(x.shape)]
    parameter = b.unsqueeze(parameter, range(x.rank - parameter.rank))
    free = [found in (1, None) and not (block and i == axis) for i, found in enumerate(parameter.shape)]
    return b.refine(parameter, [None if is_free else size for is_free, size in zip(free, sizes, strict=True)])


def zero_of(n: Node, zero: Value | None, x: Value, axis: int | None, block: int = 0) -> Value | None:
    return None if zero is None else codes.zero_point(n.b, spread(n, zero, x, axis, block))


def described(
    n: Node, x: Value, scale: Value, zero: Value | None, axis: int | None = None, block: int = 0
) -> Quantised:
    """The codes `x` with their parameters, which are the same throughout unless they have an `axis`."""
    if x.dtype.kind not in "iu" or block < 0:
        raise VerifyError(f"a {x.type} cannot hold codes" + f" in blocks of {block}" * (block < 0))
    scale, zero = spread(n, codes.as_stored(scale), x, axis, block), zero_of(n, zero, x, axis, block)
    source = Quantised(x, scale, zero, packed=packing_of(x))
    if not block or axis is None or source.is_uniform():
        return source
    return source._replace(axis=n.b.axis(axis, x.rank), block=block)


def requantised(n: Node, x: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    """`x` as codes with one scale. Parts of it that were decoded from codes never take memory as floats."""
    b, source = n.b, n.quantised(x)
    scale, zero = n.scalar(scale), zero_of(n, zero, x, None)
    if source and source.codes.dtype == dtype and dtype.itemsize <= 2 and source.is_uniform():
        if _same(n, source.scale, codes.as_stored(scale)) and _same(n, source.zero, zero):
            return Value(b, source.codes.ssa)
    if isinstance(x.op, ConcatOp) and all(map(n.quantised, parts := b.wrap(x.op.operands))):
        return b.concat([requantised(n, part, scale, zero, dtype) for part in parts], x.op.axis)
    return codes.saturated(b, x / scale.astype(x.dtype), zero, dtype)


def _same(n: Node, x: Value | None, y: Value | None) -> bool:
    """Whether two single numbers are known to be equal, and neither is a scale that loses the codes."""
    if x is None or y is None:
        return x is y
    first, second = codes.known(n.b, x), codes.known(n.b, y)
    return first is not None and bool(first == second) and 1e-30 < abs(float(first)) < 1e30


@rule("QuantizeLinear", sub_byte=True)
@rule("QuantizeLinear", domain=MICROSOFT, sub_byte=True)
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
    b, exact = n.b, dtype_of(precision) if precision else scale.dtype
    narrow = zero.declared if isinstance(zero, Narrow) else SUB_BYTE.get(output_dtype)
    dtype = zero.dtype if zero is not None else narrow.dtype if narrow else dtype_of(output_dtype or 2)
    if scale.size == 1 and not narrow and exact.kind not in "iu":
        return requantised(n, x.astype(exact), scale, zero, dtype)

    def each(parameter: Value) -> Value:
        parameter = spread(n, parameter, x, axis, block_size)
        blocked = block_size and parameter.rank
        return b.gather(parameter, [b.arange(b.dim(x, axis)) // block_size], axis) if blocked else parameter

    ratio = x.astype(exact) / each(scale).astype(exact)
    result = codes.saturated(b, ratio, None if zero is None else each(zero), dtype, narrow.bits if narrow else 0)
    return Narrow(result, narrow) if narrow else result


@rule("DequantizeLinear", sub_byte=True)
@rule("DequantizeLinear", domain=MICROSOFT, sub_byte=True)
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
    result = n.decoded(described(n, x, scale, zero, axis, block_size))
    return result.astype(dtype_of(output_dtype) if output_dtype else scale.dtype)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(n: Node, x: Value) -> list[Any]:
    return list(codes.dynamically_quantised(n.b, x)[:3])


@rule("MatMulInteger")
def matmul_integer(n: Node, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None) -> Value:
    return quantised.integer_matmul(n.b, (x, zero_of(n, x_zero, x, -2)), (y, zero_of(n, y_zero, y, -1)))


@rule("QLinearMatMul")
def qlinear_matmul(
    n: Node, x: Value, x_scale: Value, x_zero: Value, y: Value, y_scale: Value, y_zero: Value, scale: Value, zero: Value
) -> Value:
    total = matmul_integer(n, x, y, x_zero, y_zero)
    factor = spread(n, x_scale, x, -2) * spread(n, y_scale, y, -1) / spread(n, scale, total, -2)
    if factor.rank > total.rank:  # an operand is a vector
        factor = n.b.squeeze(factor, -2 if x.rank == 1 else -1)
    return codes.saturated(n.b, total.astype(F32) * factor.astype(F32), zero_of(n, zero, total, -2), zero.dtype)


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
    window = window_of(x, filters.shape[2:], strides, dilations, pads, auto_pad)
    image, weight = (x, zero_of(n, x_zero, x, None)), (filters, zero_of(n, filters_zero, filters, 0))
    return quantised.integer_conv(n.b, image, weight, window, group)


@rule("QLinearConv")
@rule("QLinearConv", domain=MICROSOFT)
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
    channels_last: int = 0,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    b, x = n.b, move_axis(n.b, x, -1, 1) if channels_last else x
    window: dict[str, Any] = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    total = conv_integer(n, x, filters, x_zero, filters_zero, auto_pad=auto_pad, group=group, **window)
    total = total if bias is None else total + per_channel(b, bias, x.rank)
    factor = n.scalar(x_scale) * spread(n, filters_scale, total, 1) / n.scalar(scale)
    result = codes.saturated(b, total.astype(F32) * factor, zero_of(n, zero, total, None), zero.dtype)
    return move_axis(b, result, 1, -1) if channels_last else result
