"""Products that read a weight as it is stored: in bytes, in blocks of a few bits, or in a 16-bit float."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from xdsl.irdl import irdl_op_definition, operand_def

from pir.dialects.base import CompositeOp, Setting, TensorOp
from pir.dialects.conv import ConvolutionOp, ConvOp
from pir.dialects.encoded import LEAST_TOP as LEAST_TOP
from pir.dialects.encoded import EncodedMatMulOp, rounded_spans
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel
from pir.dialects.linalg import MatMulOp, product_shape
from pir.dialects.sizes import Size, Sizes, Spec, known
from pir.dialects.types import F32, F64, I32, I64, AnyTensor, DType
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder

I8, U8 = np.dtype(np.int8), np.dtype(np.uint8)


def _integer_sums(a: Spec, b: Spec) -> DType:
    """Processors multiply bytes only in this pairing. Any other is this one, with a zero point moved by 128."""
    if {a.dtype, b.dtype} != {I8, U8}:
        raise VerifyError(f"needs one int8 and one uint8 operand, found {a.dtype} and {b.dtype}")
    return I32


class NarrowMatMulOp(TensorOp):
    """A matmul whose operands have dtypes of their own."""

    a = operand_def(AnyTensor)
    b = operand_def(AnyTensor)

    def operations(self, out: Spec, a: Spec, b: Spec) -> Size:
        return 2 * math.prod(out.shape) * a.shape[-1]


@irdl_op_definition
class IntegerMatMulOp(NarrowMatMulOp):
    """`pir.matmul` of an int8 and a uint8 operand, in either order, with exact int32 sums."""

    name = "pir.integer_matmul"

    def infer(self, s: Sizes, a: Spec, b: Spec) -> Spec:
        return Spec(product_shape(s, a, b), _integer_sums(a, b))

    def compute(self, k: Kernel, out: Array, a: Array, b: Array) -> None:
        """In float64, which is exact and has BLAS, and a few columns at a time, so that `b` is never whole in it."""
        a, columns = k.contiguous(a, F64), b.shape[-1]
        step = max(1, min(columns, k.chunk_bytes // (8 * max(1, *(math.prod(x.shape[:-1]) for x in (b, out))))))
        rooms = [(x, k.scratch((math.prod(x.shape[:-1]) * step,), t)) for x, t in ((b, F64), (out, F64), (out, I64))]
        for start in range(0, columns, step):
            parts = [(x[..., start : start + step], room) for x, room in rooms]
            factor, sums, whole = (room[: part.size].reshape(part.shape) for part, room in parts)
            k.xp.copyto(factor, parts[0][0])
            k.matmul(a, factor, sums)
            k.xp.copyto(whole, sums, casting="unsafe")
            k.xp.copyto(parts[1][0], whole, casting="unsafe")  # past 2^31 it wraps, as the kernels do


class NarrowConvOp(ConvolutionOp, CompositeOp):
    """A convolution whose filters have a dtype of their own."""

    image = operand_def(AnyTensor)
    filters = operand_def(AnyTensor)

    def operations(self, out: Spec, image: Spec, filters: Spec) -> Size:
        return 2 * math.prod((*out.shape, *filters.shape[1:]))

    def in_dtype(self, b: Builder, dtype: DType, image: Value, filters: Value) -> Value:
        return b.emit(ConvOp, image.astype(dtype), filters.astype(dtype), **self.settings)


@irdl_op_definition
class IntegerConvOp(NarrowConvOp):
    """`pir.conv` of an int8 and a uint8 operand, in either order, with exact int32 sums."""

    name = "pir.integer_conv"

    def infer(self, s: Sizes, image: Spec, filters: Spec) -> Spec:
        return Spec(self.features_shape(s, image, filters), _integer_sums(image, filters))

    def expand(self, b: Builder, image: Value, filters: Value) -> Value:
        return self.in_dtype(b, F64, image, filters).astype(I64).astype(I32)


@irdl_op_definition
class WideningMatMulOp(NarrowMatMulOp, CompositeOp):
    """`pir.matmul` of a float32 operand and a narrower one, which is widened as it is read."""

    name = "pir.widening_matmul"
    INTERNAL = True

    def infer(self, s: Sizes, a: Spec, b: Spec) -> Spec:
        return Spec(product_shape(s, a, b), a.dtype)

    def expand(self, b: Builder, x: Value, y: Value) -> Value:
        return x @ y.astype(x.dtype)


@irdl_op_definition
class WideningConvOp(NarrowConvOp):
    """`pir.conv` of a float32 image with narrower filters, which are widened as they are read."""

    name = "pir.widening_conv"
    INTERNAL = True

    def infer(self, s: Sizes, image: Spec, filters: Spec) -> Spec:
        return Spec(self.features_shape(s, image, filters), image.dtype)

    def expand(self, b: Builder, image: Value, filters: Value) -> Value:
        return self.in_dtype(b, image.dtype, image, filters)


@irdl_op_definition
class BlockMatMulOp(CompositeOp):
    """`x @ w.T` in float32, where `w` is `(codes - zeros) * scales`. The codes are bytes of shape [columns, blocks, n],
    each with 8 / `bits` neighbours from its low bits up; 8-bit codes may be signed. The scales are [columns, blocks],
    and the zeros broadcast to that. The last block may reach past the end of `x`. With `rounded`, each block of `x` is
    first rounded to whole multiples of its largest magnitude over 127."""

    name = "pir.block_matmul"
    x = operand_def(AnyTensor)
    codes = operand_def(AnyTensor)
    scales = operand_def(AnyTensor)
    zeros = operand_def(AnyTensor)
    bits: Setting[int] = Setting(int, 4)
    rounded: Setting[bool] = Setting(bool, False)

    def infer(self, s: Sizes, x: Spec, codes: Spec, scales: Spec, zeros: Spec) -> Spec:
        if self.bits not in (2, 4, 8):
            raise VerifyError(f"bits must be 2, 4 or 8, found {self.bits}")
        if x.rank < 2 or x.dtype != F32:
            raise VerifyError(f"needs a float32 operand of rank 2 or more, found {x.dtype} of rank {x.rank}")
        if codes.rank != 3 or not (codes.dtype == U8 or (codes.dtype, self.bits) == (I8, 8)):
            raise VerifyError(f"the codes must be bytes of rank 3, found {codes.dtype} of rank {codes.rank}")
        if not (known(codes.shape[2]) and codes.shape[2]):
            raise VerifyError("a block must have a static size, of one byte or more")
        columns, blocks, block = *codes.shape[:2], self.block(codes)
        fits = (x.shape[-1] + block - 1) // block == blocks
        s.require(fits, "an operand of shape {} does not suit {} blocks of {} terms", x.shape, blocks, block)
        if scales.rank != 2:
            raise VerifyError(f"the scales must have rank 2, found {scales.rank}")
        for found, wanted in zip(scales.shape, (columns, blocks), strict=True):
            s.same(found, wanted, "scales of shape {} do not suit codes of shape {}", scales.shape, codes.shape)
        s.fits(zeros.shape, (columns, blocks))
        return Spec((*x.shape[:-1], columns), F32)

    def operations(self, out: Spec, x: Spec, *weight: Spec) -> Size:
        return 2 * math.prod(out.shape) * x.shape[-1]

    def block(self, codes: Any) -> int:
        """How many terms a block has."""
        return int(codes.shape[2]) * 8 // self.bits

    def matrix(self, b: Builder, x: Value, codes: Value, scales: Value, zeros: Value) -> Value:
        """`w`, in float32."""
        (columns, blocks, _), block = b.dims(codes), self.block(codes)
        zeros = b.broadcast_to(zeros.astype(F32), [columns, blocks])
        w = (unpacked(b, codes, self.bits).astype(F32) - zeros[..., None]) * scales.astype(F32)[..., None]
        return w.reshape(columns, blocks * block)[:, : b.dims(x)[-1]]

    def expand(self, b: Builder, x: Value, codes: Value, scales: Value, zeros: Value) -> Value:
        if self.rounded:
            (*lead, depth), blocks, block = b.dims(x), b.dims(codes)[1], self.block(codes)
            parts = b.pad(x, [(0, 0)] * len(lead) + [(0, blocks * block - depth)]).reshape(*lead, blocks, block)
            x = rounded_spans(b, parts).reshape(*lead, blocks * block)[..., :depth]
        return x @ self.matrix(b, x, codes, scales, zeros).mT

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, *weight: Value) -> Gradients:
        """Rounding counts as the identity, so that layers before a quantised one can be trained."""
        codes, scales, zeros = weight
        (columns, blocks, _), block = b.dims(codes), self.block(codes)
        rows, depth = b.count(g, range(g.rank - 1)), b.dims(x)[-1]
        of_w = b.pad(g.reshape(rows, columns).mT @ x.reshape(rows, depth), [(0, 0), (0, blocks * block - depth)])
        of_w = of_w.reshape(columns, blocks, block)
        shift = -of_w.sum(-1)
        of_scales = (of_w * unpacked(b, codes, self.bits).astype(F32)).sum(-1) + shift * zeros.astype(F32)
        of_zeros = b.unbroadcast(shift * scales.astype(F32), zeros, scales)
        return [g @ self.matrix(b, x, *weight), None, of_scales.astype(scales.dtype), of_zeros.astype(zeros.dtype)]


@irdl_op_definition
class ChosenBlockMatMulOp(CompositeOp):
    """`pir.block_matmul` with only some columns of the weight: `columns` of them, from `first`. That is known to be a
    multiple of `columns`, and in range."""

    name = "pir.chosen_block_matmul"
    INTERNAL = True
    x = operand_def(AnyTensor)
    codes = operand_def(AnyTensor)
    scales = operand_def(AnyTensor)
    zeros = operand_def(AnyTensor)
    first = operand_def(AnyTensor)
    columns: Setting[int] = Setting(int)
    bits: Setting[int] = Setting(int, 4)
    rounded: Setting[bool] = Setting(bool, False)

    def infer(self, s: Sizes, x: Spec, codes: Spec, *others: Spec) -> Spec:
        block = codes.shape[2] * 8 // self.bits
        fits = (x.shape[-1] + block - 1) // block == codes.shape[1]
        s.require(fits, "an operand of shape {} does not suit {} blocks of {} terms", x.shape, codes.shape[1], block)
        return Spec((*x.shape[:-1], self.columns), F32)

    def operations(self, out: Spec, x: Spec, *weight: Spec) -> Size:
        return 2 * math.prod(out.shape) * x.shape[-1]

    def expand(self, b: Builder, x: Value, codes: Value, scales: Value, zeros: Value, first: Value) -> Value:
        number = first // self.columns
        own = [y.reshape(-1, self.columns, *y.shape[1:])[number] if y.rank else y for y in (codes, scales, zeros)]
        return b.emit(BlockMatMulOp, x, *own, bits=self.bits, rounded=self.rounded)


def unpacked(b: Builder, codes: Value, bits: int) -> Value:
    """Bytes that each hold several codes, from their low bits up, as one byte for each code along the last axis."""
    if bits == 8:
        return codes
    *lead, count = b.dims(codes)
    shifts = b.constant(np.arange(0, 8, bits, dtype=U8))
    return ((codes[..., None] >> shifts) & ((1 << bits) - 1)).reshape(*lead, count * (8 // bits))


MATMULS = (MatMulOp, NarrowMatMulOp)
"""The ops whose operands are laid out as `pir.matmul`'s."""
BLOCK_PRODUCTS = (BlockMatMulOp, ChosenBlockMatMulOp, EncodedMatMulOp)
"""The products of the rows of their first operand with a weight in blocks."""
NARROW_PRODUCTS = (NarrowMatMulOp, NarrowConvOp, *BLOCK_PRODUCTS)
