"""Products and convolutions of quantised tensors, which read a weight as it is stored.

The integer ops have no zero points. Those are taken out of the sums afterwards:

    sum((x - a) * (w - c))  =  sum(x * w)  -  c * sum(x)  -  a * sum(w - c)
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pir.compose import windows
from pir.compose.codes import Quantised, centred, is_constant, zero_point
from pir.compose.sharing import SharingBuilder
from pir.compose.sizes import move_axis
from pir.dialects.building.value import Value
from pir.dialects.quantised import I8, U8, BlockMatMulOp, IntegerConvOp, IntegerMatMulOp
from pir.dialects.types import F32, I32, DType

BYTES = (I8, U8)
EXACT_TERMS = 2**24 // 255**2
"""Float32 holds any sum of this many products of bytes exactly."""

Codes = tuple[Value, Value | None]
"""Bytes, and their zero point, which broadcasts."""


def _other_sign(dtype: DType) -> DType:
    return U8 if dtype == I8 else I8


def _flipped(b: SharingBuilder, codes: Value, zero: Value | None) -> Codes:
    """The same numbers in bytes of the other sign."""
    dtype = _other_sign(codes.dtype)
    top = b.constant(np.array(128, U8).view(dtype))
    flipped = b.shared_result(("flipped", codes.ssa), lambda: codes.astype(dtype) ^ top)
    return flipped, top if zero is None else zero_point(b, zero.astype(dtype) ^ top)


def _paired(b: SharingBuilder, x: Codes, y: Codes) -> tuple[Codes, Codes]:
    """One of each sign. A weight stays as it is."""
    for codes, zero in (x, y):
        if codes.dtype not in BYTES:
            raise b.error(f"expected int8 or uint8 codes, found a {codes.type}")
        if zero is not None and zero.dtype != codes.dtype:
            raise b.error(f"{codes.dtype} codes cannot have a zero point of {zero.dtype}")
    if x[0].dtype != y[0].dtype:
        return x, y
    return (x, _flipped(b, *y)) if is_constant(x[0]) and not is_constant(y[0]) else (_flipped(b, *x), y)


def _column_sums(b: SharingBuilder, codes: Value) -> Value:
    """Those of a weight are a product with ones, which folds without widening the weight."""
    if codes.size is None or not is_constant(codes):
        return codes.astype(I32).sum(-2, keepdims=True)
    return b.emit(IntegerMatMulOp, np.ones((1, b.dims(codes)[-2]), _other_sign(codes.dtype)), codes)


def _row_sums(b: SharingBuilder, codes: Value) -> Value:
    if is_constant(codes):
        return _column_sums(b, codes.mT).mT
    return b.shared_result(("row sums", codes.ssa), lambda: codes.astype(I32).sum(-1, keepdims=True))


def _weight_term(b: SharingBuilder, sums: Value, count: Any, zero: Value | None, other_zero: Value) -> Value:
    """`a * sum(w - c)`, from `sum(w)` over `count` terms."""
    if zero is not None:
        sums = sums - zero.astype(I32) * b.value(count).astype(I32)
    return sums * other_zero.astype(I32)


def integer_matmul(b: SharingBuilder, left: Codes, right: Codes) -> Value:
    """The exact int32 product. The zero points may differ for each row on the left, and each column on the right."""
    if right[0].rank == 1:
        return b.squeeze(integer_matmul(b, left, (right[0][:, None], right[1])), -1)
    if left[0].rank == 1:
        return b.squeeze(integer_matmul(b, (left[0][None], left[1]), right), -2)
    (x, x_zero), (y, y_zero) = _paired(b, left, right)
    terms = [] if y_zero is None else [_row_sums(b, x) * y_zero.astype(I32)]
    if x_zero is not None:
        terms.append(_weight_term(b, _column_sums(b, y), b.dims(y)[-2], y_zero, x_zero))
    return _less(b.emit(IntegerMatMulOp, x, y), terms)


def _less(total: Value, terms: list[Value]) -> Value:
    for term in terms:
        total = total - term
    return total


def _per_filter(b: SharingBuilder, x: Value) -> Value:
    """What broadcasts against filters, made to broadcast against their results."""
    return move_axis(b, x, 0, 1) if x.rank else x


def _window_sums(b: SharingBuilder, x: Value, filters: Value, window: windows.Window, groups: int) -> Value:
    """What filters of ones would give."""
    if groups == 1:
        return windows.sum_pool(b, x.sum(1, keepdims=True), window)
    batch, channels, *sizes = b.dims(x)
    sums = windows.sum_pool(b, x.reshape(batch, groups, channels // groups, *sizes).sum(2), window)
    count, sizes = b.dims(filters)[0], b.dims(sums)[2:]
    return b.broadcast_to(sums[:, :, None], [batch, groups, count // groups, *sizes]).reshape(batch, count, *sizes)


def _is_small_depthwise(filters: Value, groups: int) -> bool:
    return groups > 1 and filters.shape[:2] == (groups, 1) and (filters.size or 0) <= groups * EXACT_TERMS


def integer_conv(b: SharingBuilder, image: Codes, weight: Codes, window: windows.Window, groups: int = 1) -> Value:
    """The exact int32 convolution. The image has one zero point, and the filters may have one each."""
    (x, x_zero), (filters, zero) = _paired(b, image, weight)
    if _is_small_depthwise(filters, groups):  # there are no channels for a dot product to run along
        return windows.conv(b, centred(*image), centred(*weight), window, groups).astype(I32)
    x, pads = windows.padded(b, x, window, 0 if x_zero is None else x_zero, whole=x_zero is not None)
    window, terms = window._replace(pads=pads, same=""), []
    if zero is not None:
        zero = _per_filter(b, zero)
        terms.append(_window_sums(b, x.astype(I32), filters, window, groups) * zero.astype(I32))
    if x_zero is not None:
        count, depth = b.dims(filters)[0], math.prod(b.dims(filters)[1:])
        sums = b.unsqueeze(_column_sums(b, filters.reshape(count, depth).T), range(2, x.rank))
        terms.append(_weight_term(b, sums, depth, zero, x_zero))
    settings = {"strides": list(window.strides), "dilations": list(window.dilations), "pads": pads, "groups": groups}
    return _less(b.emit(IntegerConvOp, x, filters, **settings), terms)


def _is_bytes(x: Quantised, *uniform: int) -> bool:
    return x.codes.dtype in BYTES and not (x.block or x.packed) and x.is_uniform(*uniform)


def rescaled_matmul(b: SharingBuilder, x: Quantised, y: Quantised) -> Value:
    """The product of the decoded operands, in float32, by way of the exact product of their codes."""
    factor = x.scale.astype(F32) * y.scale.astype(F32)
    if factor.rank and min(x.codes.rank, y.codes.rank) == 1:
        factor = b.squeeze(factor, -2 if x.codes.rank == 1 else -1)
    return integer_matmul(b, (x.codes, x.zero), (y.codes, y.zero)).astype(F32) * factor


def matmul(b: SharingBuilder, x: Value, y: Value, left: Quantised | None, right: Quantised | None) -> Value:
    """`x @ y`, where `left` and `right` are what these were decoded from. Nothing is rounded."""
    if x.dtype == F32:
        if left and right and _is_bytes(left, -1) and _is_bytes(right, -min(2, y.rank)):
            return rescaled_matmul(b, left, right)
        if right and y.rank == 2 and _has_blocks(weight := right.transposed(b)):
            return block_matmul(b, x, weight)
        if right and _is_bytes(right, -1) and right.zero is None and y.rank == 2:  # a scale for each term
            return (x * right.scale.astype(F32).reshape(-1)) @ right.codes.astype(F32)
        if left and _has_blocks(left):
            return block_matmul(b, y, left) if y.rank == 1 else block_matmul(b, y.mT, left).mT
    return x @ y


def _has_blocks(w: Quantised) -> bool:
    """Whether `w` is a weight whose rows are runs of whole bytes, each run with one scale."""
    if w.codes.rank != 2 or not w.codes.size or w.codes.dtype not in BYTES or not is_constant(w.codes):
        return False
    if w.packed and (w.packed.axis != 1 or w.block * w.packed.bits % 8):
        return False
    return w.axis == 1 if w.block else w.is_uniform(1)


def block_matmul(b: SharingBuilder, x: Value, w: Quantised) -> Value:
    """`x @ w.T`, on views of the weight. A last block that is shorter than the others is a product of its own."""
    (columns, depth), zero = b.dims(w.codes), w.zero
    data, bits, _, offset = w.packed or (w.codes, 8, 1, 0)
    if offset:
        zero = b.constant(offset, U8) if zero is None else zero_point(b, zero + offset)
    x, block = b.refine(x, [*x.shape[:-1], depth]), min(w.block or depth, depth)
    whole, parts = depth // block, []
    for first, count, size in ((0, whole, block), (whole, 1, depth % block))[: 1 + bool(depth % block)]:
        start, width = first * block * bits // 8, -(-size * bits // 8)
        codes = data[:, start : start + count * width].reshape(columns, count, width)
        scales, zeros = (v if v is None or not v.rank else v[:, first : first + count] for v in (w.scale, zero))
        assert scales is not None
        if scales.shape != (columns, count):
            scales = scales * np.ones((columns, count), scales.dtype)
        terms = x[..., first * block : first * block + count * size]
        parts.append(packed_matmul(b, terms, codes, scales, zeros, bits))
    return sum(parts[1:], parts[0])


def packed_matmul(
    b: SharingBuilder, x: Value, codes: Value, scales: Value, zeros: Value | None, bits: int, rounded: bool = False
) -> Value:
    """`pir.block_matmul`, of a vector too."""
    if x.rank == 1:
        return packed_matmul(b, x[None], codes, scales, zeros, bits, rounded)[0]
    zeros = b.constant(0, U8) if zeros is None else zeros
    return b.emit(BlockMatMulOp, x, codes, scales, zeros, bits=bits, rounded=rounded)


def conv(
    b: SharingBuilder,
    x: Value,
    filters: Value,
    window: windows.Window,
    groups: int,
    image: Quantised | None,
    weight: Quantised | None,
) -> Value:
    """The convolution of `x` and `filters`, which were decoded from `image` and `weight`. Nothing is rounded."""
    if x.dtype != F32 or not (weight and _is_bytes(weight, *range(1, filters.rank))):
        return windows.conv(b, x, filters, window, groups)
    scale = _per_filter(b, weight.scale.astype(F32))
    if image and _is_bytes(image):
        factor = image.scale.astype(F32) * scale
        total = integer_conv(b, (image.codes, image.zero), (weight.codes, weight.zero), window, groups)
        return total.astype(F32) * factor
    if weight.zero is None or _is_small_depthwise(filters, groups):
        return windows.conv(b, x, centred(weight.codes, weight.zero), window, groups) * scale
    term = _window_sums(b, x, filters, window, groups) * _per_filter(b, weight.zero.astype(F32))
    return (windows.conv(b, x, weight.codes.astype(F32), window, groups) - term) * scale
