"""The discrete Fourier transform. A complex number is a last axis with its real part and its imaginary part."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from xdsl.irdl import irdl_op_definition, operand_def

from pir.dialects.base import Setting, TensorOp
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel
from pir.dialects.sizes import Size, Sizes, Spec
from pir.dialects.types import F32, F64, I64, AnyTensor, DType, SizeTensor
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


RADICES = (4, 2, 3, 5)


class TransformOp(TensorOp):
    inverse: Setting[bool] = Setting(bool, False)

    def infer(self, s: Sizes, x: Spec, *rest: Any) -> Spec:
        length = rest[-1]
        if x.rank < 2 or x.dtype not in (F32, F64):
            raise VerifyError(f"needs float32 or float64 of rank 2 or more, found {x.dtype} of rank {x.rank}")
        parts = x.shape[-1]
        s.require((parts == 1) | (parts == 2), "the last size must be 1 for real numbers, or 2 for complex ones")
        s.require(length >= 0, "the length {} is negative", length)
        return Spec((*x.shape[:-2], length, 2), x.dtype)

    def compute(self, k: Kernel, out: Array, x: Array, *rest: Any) -> None:
        length = rest[-1]
        if not out.size:
            return
        out.fill(0)
        k.xp.copyto(out[..., : x.shape[-2], : x.shape[-1]], x[..., :length, :])
        numbers = out.view(np.result_type(out.dtype, np.complex64))[..., 0]
        k.charge(5 * out.nbytes if out.dtype == F32 else out.nbytes)  # NumPy may work on a copy in double precision
        result = k.xp.fft.ifft(numbers, norm="forward") if self.inverse else k.xp.fft.fft(numbers)
        k.xp.copyto(out, result[..., None].view(out.dtype))


@irdl_op_definition
class FourierOp(TransformOp):
    """The transform of the last axis but one, cut or padded with zeros to `length`, in O(n log n) for every length.

    `x` is float32 or float64, and real if its last size is 1. The `inverse` turns the other way, and does not divide.
    """

    name = "pir.dft"
    x = operand_def(AnyTensor)
    length = operand_def(SizeTensor)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, length: Value) -> Gradients:
        size, parts = b.dims(x)[-2:]
        back = b.emit(FourierOp, g, length, inverse=not self.inverse)[..., :size, :parts]
        return [b.pad(back, [(0, 0)] * (x.rank - 2) + [(0, b.relu(size - length)), (0, 0)])]


# The CPU's kernel in its steps, so that a loop can keep the tables.


@irdl_op_definition
class FourierSizeOp(TensorOp):
    """The length of the transforms by which one of `length` is done: itself if its prime factors are 2, 3 and 5, and
    else the power of two that a convolution needs."""

    name = "pir.dft_size"
    length = operand_def(SizeTensor)
    INTERNAL = True

    def infer(self, s: Sizes, length: Size) -> Spec:
        s.require(length > 0, "the length {} is not positive", length)
        return Spec((), I64)

    def compute(self, k: Kernel, out: Array, length: int) -> None:
        rest = length
        for radix in RADICES:
            while rest % radix == 0:
                rest //= radix
        out.fill(length if rest == 1 else 1 << (2 * length - 2).bit_length())


@irdl_op_definition
class FourierTablesOp(TensorOp):
    """The real and the imaginary parts of the roots of unity of `size`, which is the `pir.dft_size` of `length`.

    Where the two differ, a chirp follows, then the spectrum of its conjugate, and a row that only served to compute that.
    """

    name = "pir.dft_tables"
    length = operand_def(SizeTensor)
    size = operand_def(SizeTensor)
    dtype: Setting[DType] = Setting(np.dtype)
    INTERNAL = ON_HOST = True

    def infer(self, s: Sizes, length: Size, size: Size) -> Spec:
        s.require(
            (length > 0) & ((size == length) | (size >= 2 * length - 1)),
            "a size of {} does not suit the length {}",
            size,
            length,
        )
        return Spec((s.select(size == length, 1, 4), 2, size), self.dtype)

    def compute(self, k: Kernel, out: Array, length: int, size: int) -> None:
        tables = np.zeros((len(out), size), complex)
        k.charge(3 * tables.nbytes)
        tables[0] = np.exp(-2j * np.pi * np.arange(size) / size)
        if size != length:
            steps = np.arange(length)
            tables[1, :length] = np.exp(-1j * np.pi * (steps * steps % (2 * length)) / length)
            tables[2, steps] = tables[2, -steps] = tables[1, :length].conj() / size
            tables[2] = np.fft.fft(tables[2])
        out[:, 0], out[:, 1] = tables.real, tables.imag


@irdl_op_definition
class FourierByTablesOp(TransformOp):
    """As `pir.dft`, given the `pir.dft_tables` of its length."""

    name = "pir.dft_by_tables"
    x = operand_def(AnyTensor)
    tables = operand_def(AnyTensor)
    length = operand_def(SizeTensor)
    INTERNAL = True

    def infer(self, s: Sizes, x: Spec, *rest: Any) -> Spec:
        if (rest[0].dtype, rest[0].rank) != (x.dtype, 3):
            raise VerifyError(f"the tables must be {x.dtype} of rank 3")
        return super().infer(s, x, *rest)
