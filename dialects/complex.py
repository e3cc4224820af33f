"""Ops that make complex numbers and take them apart.

`passes/complex/` splits every complex value into real ones before any other pass runs. Only the two views here remain, where a
complex tensor enters or leaves the program.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from xdsl.irdl import irdl_op_definition, operand_def

from pir.base.dtypes import as_pairs, complex_dtype, from_pairs, part_dtype
from pir.dialects.base import Ints, ViewOp, common_dtype
from pir.dialects.elementwise import BinaryOp, UnaryOp
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel
from pir.dialects.sizes import Sizes, Spec
from pir.dialects.types import F32, F64, AnyTensor, DType, TensorType
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


def pairs_type(type_: TensorType) -> TensorType:
    """That of the `pir.to_pairs` of a complex tensor."""
    return TensorType(part_dtype(type_.dtype), (*type_.shape, 2))


def _made_of(*parts: Spec) -> DType:
    dtype = common_dtype("f", *parts)
    if dtype not in (F32, F64):
        raise VerifyError(f"the parts of a complex number are float32 or float64, not {dtype}")
    return complex_dtype(dtype)


@irdl_op_definition
class ComplexOp(BinaryOp):
    """The complex numbers whose real parts are `x`, and whose imaginary parts are `y`."""

    name = "pir.complex"

    def result_dtype(self, x: Spec, y: Spec) -> DType:
        return _made_of(x, y)

    def compute(self, k: Kernel, out: Array, x: Array, y: Array) -> None:
        k.xp.copyto(out.real, x)
        k.xp.copyto(out.imag, y)


class PartOp(UnaryOp):
    def result_dtype(self, x: Spec) -> DType:
        return part_dtype(common_dtype("c", x))

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        k.xp.copyto(out, getattr(x, self.name.removeprefix("pir.")))


@irdl_op_definition
class RealOp(PartOp):
    """The real part of a complex number."""

    name = "pir.real"


@irdl_op_definition
class ImagOp(PartOp):
    """The imaginary part of a complex number."""

    name = "pir.imag"


@irdl_op_definition
class ConjugateOp(UnaryOp):
    """The complex conjugate."""

    name = "pir.conj"
    UFUNC, KINDS = "conjugate", "c"


class PairsOp(ViewOp):
    """A view that has another dtype than its operand."""

    x = operand_def(AnyTensor)


@irdl_op_definition
class ToPairsOp(PairsOp):
    """Complex numbers as a real tensor, with the real and the imaginary part of each on a new last axis."""

    name = "pir.to_pairs"

    def infer(self, s: Sizes, x: Spec) -> Spec:
        return Spec((*x.shape, 2), part_dtype(common_dtype("c", x)))

    def view(self, k: Kernel, shape: Ints, x: Array) -> Array:
        return as_pairs(x)

    def simplify(self, b: Builder, x: Value) -> Value | None:
        return x.source(0) if isinstance(x.op, FromPairsOp) and x.source(0).shape[-1] == 2 else None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [b.emit(FromPairsOp, g)]


@irdl_op_definition
class FromPairsOp(PairsOp):
    """The complex numbers whose two parts are the last axis of the operand. It copies only where the strides allow no view."""

    name = "pir.from_pairs"

    def infer(self, s: Sizes, x: Spec) -> Spec:
        if not x.rank:
            raise VerifyError("needs a last axis of size 2, found a scalar")
        s.require(x.shape[-1] == 2, "needs a last axis of size 2, found shape {}", x.shape)
        return Spec(x.shape[:-1], _made_of(x))

    def view(self, k: Kernel, shape: Ints, x: Array) -> Array | None:
        return from_pairs(x) if x.flags.c_contiguous else None

    def fill(self, xp: Any, out: Array, x: Array) -> None:
        xp.copyto(as_pairs(out), x)

    def simplify(self, b: Builder, x: Value) -> Value | None:
        return x.source(0) if isinstance(x.op, ToPairsOp) else None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [b.narrowed(b.emit(ToPairsOp, g), x.type)]
