"""Matrix products, convolution, pooling and normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pir.compose import codes, floats, linalg, norms, quantised, reductions, windows
from pir.compose.sizes import per_channel, positions
from pir.dialects.building.value import Value
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import I64
from pir.errors import LoadError, VerifyError
from pir.formats.onnx.node import Node
from pir.formats.onnx.rules import Ints, choice, rule
from pir.formats.onnx.tensors import dtype_of


def _same_dtype(*operands: Value | None) -> None:
    if len(dtypes := {str(x.dtype): None for x in operands if x is not None}) > 1:
        raise VerifyError(f"its inputs differ in dtype: {', '.join(dtypes)}")


@rule("MatMul")
def matmul(n: Node, x: Value, y: Value) -> Value:
    _same_dtype(x, y)
    return n.matmul(x, y)


def swapped(n: Node, x: Value) -> Value:
    """`x` with its last two axes swapped. A vector stays as it is."""
    return n.transposed(x, [*range(x.rank - 2), -1, -2]) if x.rank > 1 else x


@rule("Gemm")
def gemm(
    n: Node,
    x: Value,
    y: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    _same_dtype(x, y, bias)
    if y.rank != 2 or (x.rank != 2 and n.opset < 29):
        raise VerifyError(f"it needs two matrices, and has a {x.type} and a {y.type}")
    result = n.matmul(swapped(n, x) if transA else x, swapped(n, y) if transB else y)
    result = result if alpha == 1 else result * alpha
    if bias is not None and beta != 0:
        result = result + (bias if beta == 1 else bias * beta)
    return result.astype(x.dtype)


def window_of(
    x: Value, kernel: Sequence[Any], strides: Ints, dilations: Ints, pads: Ints, auto_pad: str, ceil: int = 0
) -> windows.Window:
    choice(auto_pad or "NOTSET", "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if x.rank < 3 or len(kernel) != x.rank - 2:
        raise VerifyError(f"a window of {len(kernel)} axes does not suit a {x.type}")
    if None in kernel:
        raise LoadError("the size of the window must be known before the run")
    same = {"SAME_UPPER": "upper", "SAME_LOWER": "lower"}.get(auto_pad, "")
    explicit = auto_pad in ("", "NOTSET")
    return windows.Window.of(kernel, strides, dilations, pads if explicit else (), same, bool(ceil) and not same)


def filters_of(n: Node, filters: Value, kernel_shape: Ints) -> Value:
    return n.b.refine(filters, [*filters.shape[:2], *kernel_shape]) if kernel_shape else filters


@rule("Conv")
def conv(
    n: Node,
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    _same_dtype(x, filters, bias)
    filters = filters_of(n, filters, kernel_shape)
    window = window_of(x, filters.shape[2:], strides, dilations, pads, auto_pad)
    result = quantised.conv(n.b, x, filters, window, group, n.quantised(x), n.quantised(filters))
    return result if bias is None else result + per_channel(n.b, bias, x.rank)


@rule("ConvTranspose")
def conv_transpose(
    n: Node,
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    _same_dtype(x, filters, bias)
    filters = filters_of(n, filters, kernel_shape)
    window = window_of(x, filters.shape[2:], strides, dilations, pads, auto_pad)
    sizes = output_shape[-len(window.kernel) :]
    if sizes:
        window = window._replace(same=window.same or "lower")
    elif window.same:  # it only crops, so a window that is smaller than its stride gives less than size times stride
        steps = zip(window.extents, window.strides, output_padding or [0] * len(window.kernel), strict=True)
        before, after = zip(
            *(window.halves(max(extent + more - stride, 0)) for extent, stride, more in steps), strict=True
        )
        window = window._replace(pads=[*before, *after], same="")
    result = windows.conv_transpose(n.b, x, filters, window, group, output_padding, sizes)
    return result if bias is None else result + per_channel(n.b, bias, x.rank)


@rule("MaxPool")
def max_pool(
    n: Node,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> list[Value]:
    b, window = n.b, window_of(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    source = n.quantised(x)
    scale = codes.known(b, source.scale) if source else None
    if scale is not None and (scale > 0).all():  # so the largest code is the largest number
        (result,) = n.moved(x, lambda y: [windows.max_pool(b, y, window)])
    else:
        result = windows.max_pool(b, x, window)
    if not n.wants(1):
        return [result]
    batch, channels, *sizes = b.dims(x)
    planes = positions(b, batch, 0, x.rank) * channels + positions(b, channels, 1, x.rank)
    return [result, planes * math.prod(sizes) + windows.max_positions(b, x, result, window, bool(storage_order))]


@rule("AveragePool", "LpPool")
def pool(
    n: Node,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_of(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if n.op == "LpPool":
        return windows.lp_pool(n.b, x, window, p)
    if count_include_pad and window.ceil and max(window.dilations) > 1:
        # The standard's reference counts what `ceil_mode` adds past the padding. PyTorch does not, and its exports
        # rely on that; but it has no dilated average, so here nothing stands against the reference.
        total = windows.sum_pool(n.b, x.astype(wide_dtype(x.dtype)), window)
        return (total / math.prod(window.kernel)).astype(x.dtype)
    return windows.average_pool(n.b, x, window, bool(count_include_pad))


@rule("GlobalAveragePool", "GlobalMaxPool")
def global_pool(n: Node, x: Value) -> Value:
    return (x.max if n.op == "GlobalMaxPool" else x.mean)(range(2, x.rank), keepdims=True)


@rule("GlobalLpPool")
def global_lp_pool(n: Node, x: Value, *, p: int = 2) -> Value:
    return reductions.p_norm(n.b, x, p, range(2, x.rank), True)


@rule("MaxUnpool")
def max_unpool(
    n: Node,
    x: Value,
    indices: Value,
    shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    b, window = n.b, window_of(x, kernel_shape, strides, (), pads, "NOTSET")
    dims = n.sizes(shape, [*b.dims(x)[:2], *window.transposed_sizes(b.dims(x)[2:])])
    return b.scatter(b.zeros([math.prod(dims)], x.dtype), [indices.astype(I64)], x).reshape(dims)


@rule("BatchNormalization", dtypes=(0, 3, 4))
def batch_norm(
    n: Node,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Value]:
    if not spatial and scale.rank > 1:  # each position has its own statistics
        rows = x.reshape(n.b.dims(x)[0], n.b.count(scale))
        scale, bias, mean, variance = (v.reshape(-1) for v in (scale, bias, mean, variance))
        return [norms.batch_norm(n.b, rows, scale, bias, mean, variance, epsilon).reshape(n.b.dims(x))]
    if not training_mode:
        return [norms.batch_norm(n.b, x, scale, bias, mean, variance, epsilon)]
    axes = [0, *range(2, x.rank)]
    seen = norms.moments(n.b, x, axes)
    running = [
        old * momentum + n.b.squeeze(new, axes).astype(old.dtype) * (1 - momentum)
        for old, new in zip((mean, variance), seen, strict=True)
    ]
    return [norms.scale_channels(n.b, n.b.normalize(x, axes, epsilon), scale, bias), *running]


@rule("LayerNormalization", dtypes=(0, None, None))
def layer_norm(
    n: Node,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    b, axes = n.b, range(n.b.axis(axis, x.rank), x.rank)
    result = norms.layer_norm(b, x, axes, scale, bias, epsilon)
    if n.outputs == 1:
        return [result]
    mean, variance = norms.moments(b, x.astype(dtype_of(stash_type)), axes)
    return [result, mean, 1 / b.sqrt(variance + epsilon)]


@rule("RMSNormalization", dtypes=(1,))
def rms_norm(n: Node, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    return norms.rms_norm(n.b, x, range(n.b.axis(axis, x.rank), x.rank), epsilon).astype(scale.dtype) * scale


@rule("InstanceNormalization")
def instance_norm(n: Node, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return norms.instance_norm(n.b, x, scale, bias, epsilon)


@rule("GroupNormalization")
def group_norm(
    n: Node, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    b = n.b
    if n.opset < 21:  # one scale and bias for each group, not for each channel
        sizes = [num_groups, b.dims(x)[1] // num_groups]
        scale, bias = (b.broadcast_to(v[:, None], sizes).reshape(-1) for v in (scale, bias))
    return norms.group_norm(b, x, num_groups, scale, bias, epsilon)


@rule("MeanVarianceNormalization")
def mean_variance_norm(n: Node, x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    mean, variance = norms.moments(n.b, x, axes or range(x.rank))
    return (x - mean) / (floats.root(n.b, variance) + epsilon)


@rule("LpNormalization")
def lp_normalization(n: Node, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = reductions.p_norm(n.b, x, p, [axis], True)
    return n.b.where(norm == 0, 0, x / n.b.where(norm == 0, 1, norm))


@rule("LRN")
def lrn(n: Node, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    return norms.local_response_norm(n.b, x, size, alpha / size, beta, bias)


@rule("Einsum")
def einsum(n: Node, first: Value, *rest: Value, equation: str) -> Value:
    _same_dtype(first, *rest)
    return linalg.einsum(n.b, equation, [first, *rest])


@rule("Det")
def det(n: Node, x: Value) -> Value:
    return linalg.determinant(n.b, x)
