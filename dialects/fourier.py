"""The discrete Fourier transform. A complex number is a last axis with its real part and its imaginary part."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from xdsl.irdl import irdl_op_definition, operand_def

from pir.dialects.base import Setting, TensorOp
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel
from pir.dialects.sizes import Size, Sizes, Spec
from pir.dialects.types import F32, F64, AnyTensor, SizeTensor
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


@irdl_op_definition
class FourierOp(TensorOp):
    """The transform of the last axis but one, cut or padded with zeros to `length`, in O(n log n) for every length.

    `x` is float32 or float64, and real if its last size is 1. The `inverse` turns the other way, and does not divide.
    """

    name = "pir.dft"
    x = operand_def(AnyTensor)
    length = operand_def(SizeTensor)
    inverse: Setting[bool] = Setting(bool, False)

    def infer(self, s: Sizes, x: Spec, length: Size) -> Spec:
        if x.rank < 2 or x.dtype not in (F32, F64):
            raise VerifyError(f"needs float32 or float64 of rank 2 or more, found {x.dtype} of rank {x.rank}")
        parts = x.shape[-1]
        s.require((parts == 1) | (parts == 2), "the last size must be 1 for real numbers, or 2 for complex ones")
        s.require(length >= 0, "the length {} is negative", length)
        return Spec((*x.shape[:-2], length, 2), x.dtype)

    def compute(self, k: Kernel, out: Array, x: Array, length: int) -> None:
        if not out.size:
            return
        out.fill(0)
        k.xp.copyto(out[..., : x.shape[-2], : x.shape[-1]], x[..., :length, :])
        numbers = out.view(np.result_type(out.dtype, np.complex64))[..., 0]
        k.charge(5 * out.nbytes if out.dtype == F32 else out.nbytes)  # NumPy may work on a copy in double precision
        result = k.xp.fft.ifft(numbers, norm="forward") if self.inverse else k.xp.fft.fft(numbers)
        k.xp.copyto(out, result[..., None].view(out.dtype))

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, length: Value) -> Gradients:
        size, parts = b.dims(x)[-2:]
        back = b.emit(FourierOp, g, length, inverse=not self.inverse)[..., :size, :parts]
        return [b.pad(back, [(0, 0)] * (x.rank - 2) + [(0, b.relu(size - length)), (0, 0)])]
