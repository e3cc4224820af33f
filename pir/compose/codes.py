"""Integer codes that stand for real numbers: making them, moving them about, and decoding them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from pir.base.dtypes import is_half
from pir.compose.sharing import SharingBuilder
from pir.compose.sizes import move_axis
from pir.dialects.base import TensorOp
from pir.dialects.building.builder import Builder
from pir.dialects.building.graph import INLINE_ELEMENTS
from pir.dialects.building.value import Value
from pir.dialects.constant import is_literal
from pir.dialects.elementwise import CastOp
from pir.dialects.quantised import U8, unpacked
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import F32, DType

MOST_STEPS = 32
"""How many ops may lie between a weight and a value that still counts as a constant."""


class Packed(NamedTuple):
    """Bytes that each hold several neighbours along `axis`, from their low bits up. Each is its code plus `offset`."""

    data: Value
    bits: int
    axis: int
    offset: int = 0

    def codes(self, b: Builder, length: Any) -> Value:
        """The first `length` along the axis, with a byte for each."""
        spread = unpacked(b, move_axis(b, self.data, self.axis, -1), self.bits)[..., :length]
        return self._signed(move_axis(b, spread, -1, self.axis))

    def picked(self, b: Builder, positions: Value) -> Value:
        """The codes at these positions on the packed axis."""
        count = 8 // self.bits
        shifts = _at_axis(b, (positions % count * self.bits).astype(U8), self.data.rank - 1 - self.axis)
        return self._signed((b.gather(self.data, [positions // count], self.axis) >> shifts) & ((1 << self.bits) - 1))

    def _signed(self, stored: Value) -> Value:
        return stored.astype(np.int8) - self.offset if self.offset else stored


def _at_axis(b: Builder, x: Value, following: int) -> Value:
    return b.unsqueeze(x, range(x.rank, x.rank + following))


class Quantised(NamedTuple):
    """`(codes - zero) * scale`. The scale and the zero point each have rank 0, or that of the codes.

    They broadcast; but with a `block`, each serves that many neighbours along `axis`.
    """

    codes: Value
    scale: Value
    zero: Value | None = None
    axis: int = 0
    block: int = 0
    packed: Packed | None = None
    """What the codes are unpacked from."""

    def is_uniform(self, *axes: int) -> bool:
        """Whether the scale and the zero point stay the same along `axes`; by default, along all."""
        varying = [x for x in (self.scale, self.zero) if x is not None and x.rank]
        return all(x.shape[axis] == 1 for x in varying for axis in axes) if axes else not varying

    def _with(self, change: Callable[[Value], Value], **fields: Any) -> Quantised:
        scale, zero = (x if x is None or not x.rank else change(x) for x in (self.scale, self.zero))
        assert scale is not None
        return self._replace(scale=scale, zero=zero, **fields)

    def decoded(self, b: Builder) -> Value:
        """The numbers, in float32."""
        if not self.block:
            return centred(self.codes, self.zero) * self.scale.astype(F32)
        axis, dims = self.axis, b.dims(self.codes)
        if isinstance(dims[axis], int) and dims[axis] % self.block == 0:  # blocks get an axis, so that scales broadcast
            codes = self.codes.reshape(*dims[:axis], dims[axis] // self.block, self.block, *dims[axis + 1 :])
            return self._with(lambda x: b.unsqueeze(x, axis + 1), codes=codes, block=0).decoded(b).reshape(dims)
        blocks = b.arange(dims[axis]) // self.block
        return self._with(lambda x: b.gather(x, [blocks], axis), block=0).decoded(b)

    def transposed(self, b: Builder, perm: Sequence[int] | None = None) -> Quantised:
        codes, rank, packed = b.transpose(self.codes, perm), self.codes.rank, self.packed
        order = list(range(rank))[::-1] if perm is None else [axis % rank for axis in perm]
        if packed:
            packed = packed._replace(data=b.transpose(packed.data, order), axis=order.index(packed.axis))
        axis = order.index(self.axis) if self.block else 0
        return self._with(lambda x: b.transpose(x, order), codes=codes, axis=axis, packed=packed)

    def gathered(self, b: Builder, indices: Value, axis: int) -> Quantised:
        """The codes at `indices` on `axis`, with their scales and zero points. No other code is unpacked."""
        axis, dims, packed = b.axis(axis, self.codes.rank), b.dims(self.codes), self.packed
        if indices.dtype.kind not in "iu":
            raise b.error(f"indices must be integers, found a {indices.type}")
        indices, across = b.signed(indices), bool(self.block) and axis == self.axis

        def positions() -> Value:
            inside = (indices >= -dims[axis]) & (indices < dims[axis])
            return b.check(b.where(indices < 0, indices + dims[axis], indices), inside, "an index is out of range")

        def moved(other: int) -> int:
            return other + (indices.rank - 1) * (other > axis)

        def parameter(x: Value) -> Value:
            if x.shape[axis] == 1:
                return b.unsqueeze(b.squeeze(x, axis), range(axis, axis + indices.rank))
            return b.gather(x, [positions() // self.block if across else indices], axis)

        if packed is None:
            codes = b.gather(self.codes, [indices], axis)
        elif packed.axis == axis:
            codes, packed = packed.picked(b, positions()), None
        else:
            length = dims[packed.axis]
            packed = packed._replace(data=b.gather(packed.data, [indices], axis), axis=moved(packed.axis))
            codes = packed.codes(b, length)
        return self._with(parameter, codes=codes, axis=moved(self.axis), block=self.block * (not across), packed=packed)


def centred(codes: Value, zero: Value | None, dtype: DType = F32) -> Value:
    return codes.astype(dtype) if zero is None else codes.astype(dtype) - zero.astype(dtype)


def saturated(b: Builder, x: Value, zero: Value | None, dtype: DType, bits: int = 0) -> Value:
    """The codes nearest to `x + zero`, where `x` is rounded first, ties to even. With `bits`, only those are used."""
    if dtype.kind not in "iu":
        raise b.error(f"cannot quantise to {dtype}")
    count = 1 << (bits or 8 * dtype.itemsize)
    low = -count // 2 if dtype.kind == "i" else 0
    rounded = b.round(x).astype(wide_dtype(x.dtype))
    shifted = rounded if zero is None else rounded + zero.astype(rounded.dtype)
    return b.clip(shifted, low, low + count - 1).astype(dtype)


def dynamically_quantised(b: SharingBuilder, x: Value) -> Quantised:
    """`x` in bytes that span its own range, which is widened to hold 0."""
    return b.shared_result(("bytes", x.ssa), lambda: _in_own_range(b, x))


def _in_own_range(b: Builder, x: Value) -> Quantised:
    lows, highs = x, x
    if x.rank:  # rows first, which the kernel that makes `x` can often do
        lows, highs = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
        lows = b.minimum(lows, highs)  # changes nothing, but has fusion find both in one pass
    low, high = b.minimum(lows.min(), 0), b.maximum(highs.max(), 0)
    scale = b.where(high == low, 1, (high - low) / 255)
    zero = saturated(b, -low / scale, None, U8)
    return Quantised(saturated(b, x / scale, zero, U8), scale, zero)


def as_stored(x: Value) -> Value:
    """The 16-bit floats that `x` is widened from, if it is; else `x`."""
    return x.source(0) if isinstance(x.op, CastOp) and is_half(x.source(0).dtype) else x


def is_constant(x: Value) -> bool:
    """Whether `x` follows from weights and constants alone."""
    pending: list[SSAValue] = [x.ssa]
    for _ in range(MOST_STEPS):
        if not (pending := [value for value in pending if not is_literal(value)]):
            return True
        if not isinstance(op := pending.pop().owner, TensorOp):
            break
        pending += op.operands
    return False


def _evaluated(b: Builder, x: Value, limit: int) -> np.ndarray | None:
    if is_literal(x.ssa) or x.op is None:
        return b.known(x)
    results = b.folded(x.op, [_evaluated(b, operand, limit) for operand in b.wrap(x.op.operands)], limit)
    return results[0] if results and len(results) == 1 else None


def known(b: Builder, x: Value) -> np.ndarray | None:
    """The elements of `x`, if it is a constant, or is unpacked or rearranged from one."""
    return _evaluated(b, x, 4 * x.size + INLINE_ELEMENTS) if x.size and is_constant(x) else None


def zero_point(b: Builder, zero: Value | None) -> Value | None:
    """Integer zero points in their cheapest form: None if all are 0, one number if all are equal, and unpacked."""
    if zero is None or zero.dtype.kind not in "iu" or (array := known(b, zero)) is None:
        return zero
    if array.min() == array.max():
        return b.constant(array.flat[0]) if array.flat[0] else None
    return zero if is_literal(zero.ssa) else b.constant(array)
