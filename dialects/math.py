"""Elementwise functions of one floating-point operand."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from xdsl.irdl import (
    irdl_op_definition,
)

from pir.dialects.elementwise import UnaryOp
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel

if TYPE_CHECKING:
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


class FloatOp(UnaryOp):
    KINDS = "f"


@irdl_op_definition
class SigmoidOp(FloatOp):
    """`1 / (1 + exp(-x))`."""

    name = "pir.sigmoid"

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        k.xp.negative(x, out=out)
        k.xp.exp(out, out=out)
        k.xp.add(out, 1, out=out)
        k.xp.reciprocal(out, out=out)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * (out * (1 - out))]


@irdl_op_definition
class ErfOp(FloatOp):
    """The error function."""

    name = "pir.erf"

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        k.erf(x, out)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * (b.exp(-(x * x)) * (2 / math.sqrt(math.pi)))]


@irdl_op_definition
class FloorOp(FloatOp):
    """Rounds down."""

    name = "pir.floor"
    UFUNC = "floor"
    FLAT = True


@irdl_op_definition
class CeilOp(FloatOp):
    """Rounds up."""

    name = "pir.ceil"
    UFUNC = "ceil"
    FLAT = True


@irdl_op_definition
class RoundOp(FloatOp):
    """Rounds to the nearest integer, and a half to the even one."""

    name = "pir.round"
    UFUNC = "rint"
    FLAT = True


@irdl_op_definition
class SqrtOp(FloatOp):
    """The square root."""

    name = "pir.sqrt"
    UFUNC = "sqrt"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / (out + out)]


@irdl_op_definition
class ExpOp(FloatOp):
    """`e` to the power `x`."""

    name = "pir.exp"
    UFUNC = "exp"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * out]


@irdl_op_definition
class LogOp(FloatOp):
    """The natural logarithm."""

    name = "pir.log"
    UFUNC = "log"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / x]


@irdl_op_definition
class Log1pOp(FloatOp):
    """`log(1 + x)`, exact near 0."""

    name = "pir.log1p"
    UFUNC = "log1p"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / (1 + x)]


@irdl_op_definition
class Expm1Op(FloatOp):
    """`exp(x) - 1`, exact near 0."""

    name = "pir.expm1"
    UFUNC = "expm1"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * (out + 1)]


@irdl_op_definition
class TanhOp(FloatOp):
    """The hyperbolic tangent."""

    name = "pir.tanh"
    UFUNC = "tanh"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * (1 - out * out)]


@irdl_op_definition
class SinOp(FloatOp):
    """The sine."""

    name = "pir.sin"
    UFUNC = "sin"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * b.cos(x)]


@irdl_op_definition
class CosOp(FloatOp):
    """The cosine."""

    name = "pir.cos"
    UFUNC = "cos"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [-g * b.sin(x)]


@irdl_op_definition
class TanOp(FloatOp):
    """The tangent."""

    name = "pir.tan"
    UFUNC = "tan"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * (1 + out * out)]


@irdl_op_definition
class AsinOp(FloatOp):
    """The inverse sine."""

    name = "pir.asin"
    UFUNC = "arcsin"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / b.sqrt(1 - x * x)]


@irdl_op_definition
class AcosOp(FloatOp):
    """The inverse cosine."""

    name = "pir.acos"
    UFUNC = "arccos"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [-g / b.sqrt(1 - x * x)]


@irdl_op_definition
class AtanOp(FloatOp):
    """The inverse tangent."""

    name = "pir.atan"
    UFUNC = "arctan"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / (1 + x * x)]


@irdl_op_definition
class SinhOp(FloatOp):
    """The hyperbolic sine."""

    name = "pir.sinh"
    UFUNC = "sinh"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * b.emit(CoshOp, x)]


@irdl_op_definition
class CoshOp(FloatOp):
    """The hyperbolic cosine."""

    name = "pir.cosh"
    UFUNC = "cosh"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * b.emit(SinhOp, x)]


@irdl_op_definition
class AsinhOp(FloatOp):
    """The inverse hyperbolic sine."""

    name = "pir.asinh"
    UFUNC = "arcsinh"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / b.sqrt(x * x + 1)]


@irdl_op_definition
class AcoshOp(FloatOp):
    """The inverse hyperbolic cosine."""

    name = "pir.acosh"
    UFUNC = "arccosh"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / b.sqrt(x * x - 1)]


@irdl_op_definition
class AtanhOp(FloatOp):
    """The inverse hyperbolic tangent."""

    name = "pir.atanh"
    UFUNC = "arctanh"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / (1 - x * x)]
