"""Ops that compute each element from the matching elements of their operands, which broadcast as in NumPy."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    traits_def,
)
from xdsl.traits import (
    Commutative,
    Pure,
)

from pir.base.dtypes import ALL_KINDS, is_bfloat16, is_complex, is_inexact, kind_of, part_dtype
from pir.dialects.base import Setting, TensorOp, common_dtype
from pir.dialects.constant import constant_of
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel, Scalar
from pir.dialects.sizes import Sizes, Spec
from pir.dialects.types import BOOL, AnyTensor, DType, as_dtype, tensor_type
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


class ElementwiseOp(TensorOp):
    """By default the kernel is the ufunc `UFUNC`, and the scalar form is the primitive with the op's own name.

    `vjp` gives gradients in the shape of the result; autodiff sums them over the axes that were broadcast.
    """

    REUSES = slice(None)
    KINDS: ClassVar[str] = "iuf"
    UFUNC: ClassVar[str] = ""

    def infer(self, s: Sizes, *operands: Spec) -> Spec:
        return Spec(s.broadcast(*(x.shape for x in operands)), self.result_dtype(*operands))

    def result_dtype(self, *operands: Any, **_: Any) -> DType:
        return common_dtype(self.KINDS, *operands)

    def compute(self, k: Kernel, out: Array, *operands: Any, **_: Any) -> None:
        getattr(k.xp, self.UFUNC)(*operands, out=out)

    def scalar(self, s: Scalar[Any], *operands: Any, **_: Any) -> Any:
        return s.op(self.name.removeprefix("pir."), *operands)


class UnaryOp(ElementwiseOp):
    """An elementwise op of one operand."""

    x = operand_def(AnyTensor)
    traits = traits_def(Pure())


class BinaryOp(ElementwiseOp):
    """An elementwise op of two operands."""

    x = operand_def(AnyTensor)
    y = operand_def(AnyTensor)


def _is_all(x: Value, number: float) -> bool:
    """Whether `x` is a constant of one element that is exactly `number`, down to the sign of zero."""
    return x.const is not None and x.const.size == 1 and x.const.tobytes() == np.array(number, x.dtype).tobytes()


def _unless_neutral(x: Value, other: Value, neutral: float) -> Value | None:
    return x if _is_all(other, neutral) and other.rank <= x.rank else None


@irdl_op_definition
class AddOp(BinaryOp):
    """`x + y`. Integers wrap around."""

    name = "pir.add"
    traits = traits_def(Commutative())
    UFUNC, KINDS = "add", "iufc"

    def simplify(self, b: Builder, x: Value, y: Value) -> Value | None:
        # Adding +0.0 turns -0.0 into +0.0, so only -0.0 is neutral among floats.
        kept = _unless_neutral(x, y, -0.0)
        return _unless_neutral(y, x, -0.0) if kept is None else kept

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return [g, g]


@irdl_op_definition
class SubOp(BinaryOp):
    """`x - y`."""

    name = "pir.sub"
    UFUNC, KINDS = "subtract", "iufc"

    def simplify(self, b: Builder, x: Value, y: Value) -> Value | None:
        return _unless_neutral(x, y, 0)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return [g, -g]


@irdl_op_definition
class MulOp(BinaryOp):
    """`x * y`."""

    name = "pir.mul"
    traits = traits_def(Commutative())
    UFUNC, KINDS = "multiply", "iufc"

    def simplify(self, b: Builder, x: Value, y: Value) -> Value | None:
        kept = _unless_neutral(x, y, 1)
        return _unless_neutral(y, x, 1) if kept is None else kept

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return [g * y, g * x]


class DivisionOp(BinaryOp):
    def foldable(self, x: Array, y: Array) -> bool:
        return is_inexact(y.dtype) or bool(y.all())

    def can_fail(self) -> bool:
        divisor = constant_of(self.operands[1])
        unsafe = not is_inexact(tensor_type(self.result).dtype) and (divisor is None or not divisor.all())
        return unsafe or super().can_fail()

    def precondition(self, b: Builder, x: Value, y: Value) -> tuple[int, Value, str] | None:
        return None if is_inexact(y.dtype) else (1, y != 0, "integer division by zero")


@irdl_op_definition
class DivOp(DivisionOp):
    """`x / y`. An integer quotient is truncated toward zero."""

    name = "pir.div"
    KINDS = "iufc"

    def compute(self, k: Kernel, out: Array, x: Array, y: Array) -> None:
        if is_inexact(out.dtype):
            k.xp.divide(x, y, out=out)
            return
        multiple = k.scratch(out.shape, out.dtype)
        k.xp.fmod(x, y, out=multiple)
        k.xp.subtract(x, multiple, out=multiple)
        k.xp.floor_divide(multiple, y, out=out)

    def simplify(self, b: Builder, x: Value, y: Value) -> Value | None:
        return _unless_neutral(x, y, 1)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return [g / y, -(g * out) / y]


@irdl_op_definition
class RemOp(DivisionOp):
    """The remainder with the sign of `x`, as C's `%` and `fmod`."""

    name = "pir.rem"
    UFUNC = "fmod"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return [g, g * b.round((out - x) / y)]


def _truncation_rounded_up(s: Scalar[Any], remainder: Any, y: Any) -> Any:
    zero = s.constant(0, y.dtype)
    return s.op("and", s.op("ne", remainder, zero), s.op("xor", s.op("lt", remainder, zero), s.op("lt", y, zero)))


@irdl_op_definition
class ModOp(DivisionOp):
    """The remainder with the sign of `y`, as Python's `%`."""

    name = "pir.mod"
    UFUNC = "remainder"

    def scalar(self, s: Scalar[Any], x: Any, y: Any) -> Any:
        remainder = s.op("rem", x, y)
        result = s.op("select", _truncation_rounded_up(s, remainder, y), s.op("add", remainder, y), remainder)
        if kind_of(y.dtype) != "f":
            return result
        zero = s.constant(0, y.dtype)
        signed_zero = s.op("select", s.op("lt", y, zero), s.constant(-0.0, y.dtype), zero)
        return s.op("select", s.op("eq", remainder, zero), signed_zero, result)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return [g, -g * (x // y)]


@irdl_op_definition
class FloorDivOp(DivisionOp):
    """The quotient rounded down, as Python's `//`."""

    name = "pir.floor_div"
    UFUNC = "floor_divide"
    FLAT = True

    def scalar(self, s: Scalar[Any], x: Any, y: Any) -> Any:
        remainder = s.op("rem", x, y)
        excess = s.cast(_truncation_rounded_up(s, remainder, y), y.dtype)
        if kind_of(y.dtype) != "f":
            return s.op("sub", s.op("div", x, y), excess)
        whole = s.op("round", s.op("sub", s.op("div", s.op("sub", x, remainder), y), excess))
        zero, quotient = s.constant(0, y.dtype), s.op("div", x, y)
        whole = s.op("select", s.op("eq", whole, zero), s.op("mul", zero, quotient), whole)  # with the quotient's sign
        return s.op("select", s.op("eq", y, zero), quotient, whole)


@irdl_op_definition
class PowOp(BinaryOp):
    """`x` to the power `y`, as C's `pow`."""

    name = "pir.pow"
    KINDS = "iufc"

    def compute(self, k: Kernel, out: Array, x: Array, y: Array) -> None:
        if kind_of(y.dtype) == "f" and (half := k.xp.equal(y, 0.5, out=k.scratch(y.shape, BOOL))).any():
            # NumPy may take a square root for this exponent, which differs from the power at -inf and at -0.
            base, odd = k.scratch(out.shape, out.dtype), k.scratch(out.shape, BOOL)
            k.xp.copyto(base, x)
            for number in (-math.inf, 0):
                k.xp.logical_and(k.xp.equal(base, number, out=odd), half, out=odd)
                k.xp.copyto(base, out.dtype.type(abs(number)), where=odd)
            x = base
        k.xp.power(x, y, out=out)

    def foldable(self, x: Array, y: Array) -> bool:
        return y.dtype.kind != "i" or not (y < 0).any()

    def can_fail(self) -> bool:
        return tensor_type(self.result).dtype.kind == "i" or super().can_fail()

    def precondition(self, b: Builder, x: Value, y: Value) -> tuple[int, Value, str] | None:
        return (1, y >= 0, "an integer cannot be raised to a negative power") if y.dtype.kind == "i" else None

    def simplify(self, b: Builder, x: Value, y: Value) -> Value | None:
        most = 3 if kind_of(x.dtype) == "f" and x.dtype.itemsize < 8 else 12  # each factor adds half a unit of error
        for count in range(1, most + 1):
            if _unless_neutral(x, y, count) is not None:
                return _multiplied(x, count)
        return None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        # A zero `y` or `x` would give 0 * inf, where the slope is 0.
        base = x
        if y.const is None or not y.const.all():
            base = b.where((y != 0) | (abs(1 / x) < math.inf), x, 1)
        return [g * (y * base ** (y - 1)), g * (out * b.log(b.where(x == 0, 1, x)))]


def _multiplied(x: Value, count: int) -> Value:
    if count == 1:
        return x
    half = _multiplied(x, count // 2)
    return half * half * x if count % 2 else half * half


def _to_winner(b: GradientBuilder, g: Value, wins: Value, ties: Value) -> Gradients:
    """All of `g` goes to the operand that was chosen; at a tie, half goes to each."""
    return [b.where(ties, g * 0.5, b.where(wins, g, 0)), b.where(ties, g * 0.5, b.where(wins, 0, g))]


@irdl_op_definition
class MaxOp(BinaryOp):
    """The larger of `x` and `y`; NaN if either is."""

    name = "pir.max"
    UFUNC, KINDS = "maximum", ALL_KINDS

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return _to_winner(b, g, x > y, x == y)


@irdl_op_definition
class MinOp(BinaryOp):
    """The smaller of `x` and `y`; NaN if either is."""

    name = "pir.min"
    UFUNC, KINDS = "minimum", ALL_KINDS

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        return _to_winner(b, g, x < y, x == y)


@irdl_op_definition
class NegOp(UnaryOp):
    """`-x`."""

    name = "pir.neg"
    UFUNC, KINDS = "negative", "iufc"

    def simplify(self, b: Builder, x: Value) -> Value | None:
        return x.source(0) if isinstance(x.op, NegOp) else None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [-g]


@irdl_op_definition
class AbsOp(UnaryOp):
    """The absolute value. That of a complex number is real."""

    name = "pir.abs"
    UFUNC = "absolute"

    def result_dtype(self, x: Spec) -> DType:
        return part_dtype(common_dtype("iufc", x))

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * b.sign(x)]


@irdl_op_definition
class SignOp(UnaryOp):
    """-1, 0 or 1; NaN for NaN. For a complex number, `x / abs(x)`."""

    name = "pir.sign"
    UFUNC, KINDS = "sign", "iufc"
    FLAT = True

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        k.xp.sign(x, out=out)
        if is_bfloat16(out.dtype):  # its library keeps the sign of -0, and NumPy does not
            k.xp.add(out, 0, out=out)

    def scalar(self, s: Scalar[Any], x: Any) -> Any:
        zero = s.constant(0, x.dtype)
        sign = s.op("sub", s.cast(s.op("gt", x, zero), x.dtype), s.cast(s.op("lt", x, zero), x.dtype))
        return s.op("select", s.op("ne", x, x), x, sign)


@irdl_op_definition
class ReluOp(UnaryOp):
    """`max(x, 0)`."""

    name = "pir.relu"

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        k.xp.maximum(x, 0, out=out)

    def scalar(self, s: Scalar[Any], x: Any) -> Any:
        zero = s.constant(0, x.dtype)
        return s.op("select", s.op("lt", x, zero), zero, x)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [b.where(out > 0, g, 0)]


@irdl_op_definition
class CastOp(UnaryOp):
    """Converts to the dtype `to`. A float is truncated toward zero; one that does not fit gives any integer.

    A complex number becomes only another, or a bool: `pir.real` drops its imaginary part.
    """

    name = "pir.cast"
    to: Setting[DType] = Setting(np.dtype)

    def result_dtype(self, x: Spec) -> DType:
        if is_complex(x.dtype) and self.to.kind not in "bc":
            raise VerifyError(f"a {x.dtype} cannot become a {self.to}; take its real part, or its absolute value")
        return as_dtype(self.to)

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        k.xp.copyto(out, x, casting="unsafe")

    def scalar(self, s: Scalar[Any], x: Any) -> Any:
        return s.cast(x, self.to)

    def simplify(self, b: Builder, x: Value) -> Value | None:
        if x.dtype == self.to:
            return x
        if not isinstance(x.op, CastOp):
            return None
        first = x.source(0)
        is_byte_in_floats = first.dtype.itemsize == 1 and kind_of(x.dtype) == kind_of(self.to) == "f"
        return first.astype(self.to) if is_byte_in_floats or _holds_exactly(x.dtype, first.dtype) else None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g.astype(x.dtype)]


def _holds_exactly(wide: DType, narrow: DType) -> bool:
    return (
        narrow.kind == "b" or wide == narrow or (kind_of(wide) == kind_of(narrow) and wide.itemsize > narrow.itemsize)
    )
