"""ONNX Runtime's own ops on quantised tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pir.compose import activations, codes, quantised, windows
from pir.compose.codes import Packed
from pir.compose.sizes import move_axis
from pir.dialects.building.value import Value
from pir.dialects.quantised import U8
from pir.dialects.types import F32, I32
from pir.errors import LoadError, VerifyError
from pir.formats.onnx.node import Node
from pir.formats.onnx.ops_attention import projecting_attention
from pir.formats.onnx.ops_layers import window_of
from pir.formats.onnx.ops_quantised import described, matmul_integer, requantised, spread, zero_of
from pir.formats.onnx.ops_runtime_layers import biased, embed_norm
from pir.formats.onnx.rules import MICROSOFT, Ints, refuse, rule
from pir.formats.onnx.sub_byte import Narrow


def _check_blocks(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise LoadError(f"bits is {bits}, which is not one of 2, 4, 8")
    if block_size < 1 or block_size * bits % 8:
        raise LoadError(f"a block of {block_size} codes of {bits} bits is not a whole number of bytes")


@rule("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    n: Node,
    x: Value,
    weight: Value,
    scales: Value,
    zeros: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    refuse(g_idx=g_idx, weight_prepacked=weight_prepacked)
    _check_blocks(bits, block_size)
    b, blocks = n.b, -(-K // block_size)
    x = b.refine(x, [*x.shape[:-1], K])
    if weight.size == 0:  # a projection that is left out
        return biased(b.zeros([*b.dims(x)[:-1], N], x.dtype), bias)
    whole = zeros is None or zeros.dtype == U8
    if zeros is None:
        zeros = b.constant(1 << (bits - 1), U8)
    elif whole:
        zeros = codes.zero_point(b, Packed(zeros.reshape(N, -(-blocks * bits // 8)), bits, 1).codes(b, blocks))
    else:
        zeros = codes.as_stored(zeros).reshape(N, blocks)
    weight, scales = weight.reshape(N, blocks, block_size * bits // 8), codes.as_stored(scales).reshape(N, blocks)
    # The level only allows rounding. ONNX Runtime does it where it has an integer kernel.
    rounded = accuracy_level == 4 and whole and (bits > 2 or 32 <= block_size <= 128)
    return biased(quantised.packed_matmul(b, x, weight, scales, zeros, bits, rounded), bias)


@rule("GatherBlockQuantized", domain=MICROSOFT, sub_byte=True, dtypes=(2,))
def gather_block_quantized(
    n: Node,
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    b, axis, packed = n.b, n.b.axis(gather_axis, data.rank), None
    _check_blocks(bits, block_size)
    if not isinstance(data, Narrow):
        if data.dtype != U8:
            raise VerifyError(f"its data must be of int4, uint4 or uint8, and is a {data.type}")
        last, packed = data.rank - 1, Packed(data, bits, data.rank - 1)
        data = packed.codes(b, b.dims(data)[last] * (8 // bits))
        zeros = (
            b.constant(1 << (bits - 1), U8)
            if zeros is None
            else Packed(zeros, bits, last).codes(b, b.dims(scales)[last])
        )
    source = described(n, data, scales, zeros, quantize_axis, block_size)
    size, indices = b.dims(data)[axis], b.signed(indices)
    inside = (indices >= -size) & (indices < size)  # any other index gives zeros
    rows = source._replace(packed=packed or source.packed).gathered(b, b.where(inside, indices, 0), axis).decoded(b)
    return b.where(b.unsqueeze(inside, range(indices.rank, rows.rank - axis)), rows, 0)


@rule("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    n: Node, x: Value, y: Value, scale: Value, zero: Value | None = None, bias: Value | None = None
) -> Value:
    left = codes.dynamically_quantised(n.b, x)
    return biased(quantised.rescaled_matmul(n.b, left, described(n, y, scale, zero, -1)), bias)


@rule("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    n: Node,
    x: Value,
    y: Value,
    x_scale: Value,
    y_scale: Value,
    x_zero: Value | None = None,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """The scales only multiply the product, so either may have any shape that broadcasts against it."""
    return biased(matmul_integer(n, x, y, x_zero, y_zero).astype(F32) * (x_scale * y_scale), bias)


@rule("QGemm", domain=MICROSOFT)
def qgemm(
    n: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if (x.rank, y.rank) != (2, 2):
        raise VerifyError(f"it needs two matrices, and has a {x.type} and a {y.type}")
    x, y = x.T if transA else x, y.T if transB else y
    total = biased(matmul_integer(n, x, y, x_zero, y_zero), None if bias is None else bias.astype(I32))
    factor = alpha * n.scalar(x_scale) * spread(n, y_scale, y, -1)
    if scale is None or zero is None:
        refuse(y_scale=scale, y_zero_point=zero)  # one without the other
        return total.astype(F32) * factor
    return codes.saturated(
        n.b, total.astype(F32) * (factor / n.scalar(scale)), zero_of(n, zero, total, None), zero.dtype
    )


@rule("QAttention", domain=MICROSOFT)
def quantised_attention(
    n: Node,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask_index: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    x, weights = _decoded(n, x, x_scale, x_zero), n.decoded(described(n, weights, weights_scale, weights_zero, -1))
    options: dict[str, Any] = {"mask_filter_value": mask_filter_value, "scale": scale, "unidirectional": unidirectional}
    return projecting_attention(n, x, weights, bias, mask_index, past, num_heads=num_heads, **options)


@rule("QEmbedLayerNormalization", domain=MICROSOFT)
def quantised_embed_norm(
    n: Node,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None,
    *parameters: Value | None,
    epsilon: float = 1e-12,
) -> list[Value]:
    """`parameters` has the scale of each of the five weights, and then their zero points."""
    stored: list[Any] = [words, positions, segments, scale, shift]
    for i, (x, factor, zero) in enumerate(zip(stored, parameters[:5], parameters[5:], strict=True)):
        if x is not None and factor is None:
            raise LoadError(f"input {9 + i} is missing")
        stored[i] = None if x is None or factor is None else _decoded(n, x, factor, zero)
    stored.append(mask)
    return embed_norm(n, ids, segment_ids, *stored, epsilon=epsilon)[:2]


def _decoded(n: Node, x: Value, scale: Value, zero: Value | None) -> Value:
    return n.decoded(described(n, x, scale, zero))


def _through(
    n: Node,
    function: Callable[[Value], Value],
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None,
) -> Value:
    """The codes of a function of the decoded `x`."""
    return requantised(n, function(_decoded(n, x, x_scale, x_zero)), scale, zero, x.dtype)


@rule("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def qlinear_binary(
    n: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y: Value,
    y_scale: Value,
    y_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    first, second = _decoded(n, x, x_scale, x_zero), _decoded(n, y, y_scale, y_zero)
    return requantised(n, first + second if n.op == "QLinearAdd" else first * second, scale, zero, x.dtype)


@rule("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(
    n: Node, x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None
) -> Value:
    return _through(n, n.b.sigmoid, x, x_scale, x_zero, scale, zero)


@rule("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(
    n: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _through(n, lambda y: activations.leaky_relu(n.b, y, alpha), x, x_scale, x_zero, scale, zero)


@rule("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    n: Node, x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value, *, opset: int, axis: int = -1
) -> Value:
    first = n.b.axis(axis, x.rank)
    axes = range(first, x.rank if opset < 13 else first + 1)
    return _through(n, lambda y: n.b.softmax(y, axes), x, x_scale, x_zero, scale, zero)


@rule("QLinearReduceMean", domain=MICROSOFT)
def qlinear_mean(
    n: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    axes: Ints,
    keepdims: int,
) -> Value:
    return _through(n, lambda y: y.mean(axes or None, bool(keepdims)), x, x_scale, x_zero, scale, zero)


@rule("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_pool(
    n: Node, x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: int = 0
) -> Value:
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return _through(n, lambda y: y.mean(axes, keepdims=True), x, x_scale, x_zero, scale, zero)


@rule("QLinearAveragePool", domain=MICROSOFT)
def qlinear_pool(
    n: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    b, x = n.b, move_axis(n.b, x, -1, 1) if channels_last else x
    window = window_of(x, kernel_shape, strides, (), pads, auto_pad, ceil_mode)
    result = _through(
        n, lambda y: windows.average_pool(b, y, window, bool(count_include_pad)), x, x_scale, x_zero, scale, zero
    )
    return move_axis(b, result, 1, -1) if channels_last else result


@rule("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(n: Node, scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    if not inputs or len(inputs) % 3:
        raise LoadError("each part needs its codes, a scale and a zero point")
    parts = [_decoded(n, *inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return n.b.concat([requantised(n, part, scale, zero, zero.dtype) for part in parts], axis)


@rule("QLinearWhere", domain=MICROSOFT)
def qlinear_where(
    n: Node,
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    sides = _decoded(n, x, x_scale, x_zero), _decoded(n, y, y_scale, y_zero)
    return n.b.where(condition, *(requantised(n, side, scale, zero, zero.dtype) for side in sides))
