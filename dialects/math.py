"""Elementwise functions of floats."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from xdsl.irdl import (
    irdl_op_definition,
)

from pir.dialects.digamma import digamma
from pir.dialects.elementwise import BinaryOp, UnaryOp
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel, Scalar
from pir.dialects.types import BOOL, F32, F64

if TYPE_CHECKING:
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


class FloatOp(UnaryOp):
    KINDS = "f"


class ExactOp(FloatOp):
    """A function whose whole results must be exact. NumPy's float32 loops miss them on some CPUs."""

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        getattr(k.xp, self.UFUNC)(x, out=out, dtype=k.xp.result_type(x.dtype, F64), casting="same_kind")


@irdl_op_definition
class SigmoidOp(FloatOp):
    """`1 / (1 + exp(-x))`."""

    name = "pir.sigmoid"

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        """As `exp(min(x, 0)) / (1 + exp(-|x|))`, in which nothing overflows."""
        top = k.xp.minimum(x, 0, out=k.scratch(x.shape, x.dtype))
        k.xp.negative(k.xp.absolute(x, out=out), out=out)
        k.xp.add(k.xp.exp(out, out=out), 1, out=out)
        k.xp.divide(k.xp.exp(top, out=top), out, out=out)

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
class ErfcOp(FloatOp):
    """`1 - erf(x)`, exact for a large `x`."""

    name = "pir.erfc"

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        from scipy.special import erfc  # SciPy is slow to import, and few programs get here

        erfc(x, out=out, casting="same_kind")

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * (b.exp(-(x * x)) * (-2 / math.sqrt(math.pi)))]


@irdl_op_definition
class LogGammaOp(FloatOp):
    """The logarithm of the absolute value of the gamma function."""

    name = "pir.lgamma"
    REUSES = slice(0)

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        from scipy.special import gammaln

        gammaln(x, out=out, casting="same_kind")
        # SciPy gives -inf for -inf, and overflows next to 0, where the function is -log |x|.
        size, odd = k.xp.absolute(x, out=k.scratch(x.shape, x.dtype)), k.scratch(x.shape, BOOL)
        k.xp.copyto(out, size, where=k.xp.isinf(x, out=odd))
        k.xp.less(size, F64.type(1e-300), out=odd)
        k.xp.negative(k.xp.log(size, out=size), out=out, where=odd)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * digamma(b, x.astype(F64)).astype(x.dtype)]


@irdl_op_definition
class GammaOp(FloatOp):
    """The gamma function."""

    name = "pir.tgamma"

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        from scipy.special import gamma

        gamma(x, out=out, casting="same_kind")

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * out * digamma(b, x.astype(F64)).astype(x.dtype)]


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
    UFUNC, KINDS = "rint", "fc"
    FLAT = True


@irdl_op_definition
class SqrtOp(FloatOp):
    """The square root."""

    name = "pir.sqrt"
    UFUNC, KINDS = "sqrt", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / (out + out)]


@irdl_op_definition
class CbrtOp(ExactOp):
    """The cube root."""

    name = "pir.cbrt"
    UFUNC = "cbrt"

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        """As in `scalar`: on some CPUs, NumPy takes the C library's."""
        short, cube = k.scratch(x.shape, F32), k.scratch(x.shape, F64)
        k.xp.cbrt(x, out=short, dtype=F64, casting="same_kind")
        k.xp.multiply(k.xp.multiply(short, short, out=cube, dtype=F64), short, out=cube)
        is_exact = k.xp.equal(cube, x, out=k.scratch(x.shape, BOOL))
        super().compute(k, out, x)
        k.xp.copyto(out, short, where=is_exact)

    def scalar(self, s: Scalar[Any], x: Any) -> Any:
        """The C library's may miss an exact root by a unit. Such a root has few bits, so rounding finds it."""
        wide = s.cast(x, F64)
        root = s.op("cbrt", wide)
        short = s.cast(s.cast(root, F32), F64)
        exact = s.op("eq", s.op("mul", s.op("mul", short, short), short), wide)
        return s.cast(s.op("select", exact, short, root), x.dtype)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / (3 * out * out)]


@irdl_op_definition
class ExpOp(FloatOp):
    """`e` to the power `x`."""

    name = "pir.exp"
    UFUNC, KINDS = "exp", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * out]


@irdl_op_definition
class LogOp(FloatOp):
    """The natural logarithm."""

    name = "pir.log"
    UFUNC, KINDS = "log", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / x]


@irdl_op_definition
class Log2Op(FloatOp):
    """The logarithm to base 2."""

    name = "pir.log2"
    UFUNC, KINDS = "log2", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / math.log(2) / x]


@irdl_op_definition
class Log10Op(ExactOp):
    """The logarithm to base 10."""

    name = "pir.log10"
    UFUNC, KINDS = "log10", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / math.log(10) / x]


@irdl_op_definition
class Log1pOp(FloatOp):
    """`log(1 + x)`, exact near 0."""

    name = "pir.log1p"
    UFUNC, KINDS = "log1p", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / (1 + x)]


@irdl_op_definition
class Expm1Op(FloatOp):
    """`exp(x) - 1`, exact near 0."""

    name = "pir.expm1"
    UFUNC, KINDS = "expm1", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * b.exp(x)]


@irdl_op_definition
class TanhOp(FloatOp):
    """The hyperbolic tangent."""

    name = "pir.tanh"
    UFUNC, KINDS = "tanh", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * (1 - out * out)]


@irdl_op_definition
class SinOp(FloatOp):
    """The sine."""

    name = "pir.sin"
    UFUNC, KINDS = "sin", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * b.cos(x)]


@irdl_op_definition
class CosOp(FloatOp):
    """The cosine."""

    name = "pir.cos"
    UFUNC, KINDS = "cos", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [-g * b.sin(x)]


@irdl_op_definition
class TanOp(FloatOp):
    """The tangent."""

    name = "pir.tan"
    UFUNC, KINDS = "tan", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * (1 + out * out)]


def _one_less_square(b: GradientBuilder, x: Value) -> Value:
    """`1 - x * x`. That form cancels near 1, and the slope of the other near 0."""
    return b.where(abs(x) < 0.5, 1 - x * x, (1 - x) * (1 + x))


@irdl_op_definition
class AsinOp(FloatOp):
    """The inverse sine."""

    name = "pir.asin"
    UFUNC, KINDS = "arcsin", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / b.sqrt(_one_less_square(b, x))]


@irdl_op_definition
class AcosOp(FloatOp):
    """The inverse cosine."""

    name = "pir.acos"
    UFUNC, KINDS = "arccos", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [-g / b.sqrt(_one_less_square(b, x))]


@irdl_op_definition
class AtanOp(FloatOp):
    """The inverse tangent."""

    name = "pir.atan"
    UFUNC, KINDS = "arctan", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / (1 + x * x)]


@irdl_op_definition
class SinhOp(FloatOp):
    """The hyperbolic sine."""

    name = "pir.sinh"
    UFUNC, KINDS = "sinh", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * b.emit(CoshOp, x)]


@irdl_op_definition
class CoshOp(FloatOp):
    """The hyperbolic cosine."""

    name = "pir.cosh"
    UFUNC, KINDS = "cosh", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g * b.emit(SinhOp, x)]


@irdl_op_definition
class AsinhOp(FloatOp):
    """The inverse hyperbolic sine."""

    name = "pir.asinh"
    UFUNC, KINDS = "arcsinh", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / b.emit(HypotOp, x, b.constant(1, x.dtype))]


@irdl_op_definition
class AcoshOp(FloatOp):
    """The inverse hyperbolic cosine."""

    name = "pir.acosh"
    UFUNC, KINDS = "arccosh", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / (b.sqrt(x - 1) * b.sqrt(x + 1))]


@irdl_op_definition
class AtanhOp(FloatOp):
    """The inverse hyperbolic tangent."""

    name = "pir.atanh"
    UFUNC, KINDS = "arctanh", "fc"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g / _one_less_square(b, x)]


@irdl_op_definition
class HypotOp(BinaryOp):
    """`sqrt(x * x + y * y)`, without overflow."""

    name = "pir.hypot"
    UFUNC, KINDS = "hypot", "f"

    def scalar(self, s: Scalar[Any], x: Any, y: Any) -> Any:
        """In float64. Scaling by a power of two rounds nothing, and this is several times as fast as the C library."""
        a, b = (s.op("abs", s.cast(part, F64)) for part in (x, y))
        one, infinity = s.constant(1, F64), s.constant(math.inf, F64)
        is_infinite = s.op("or", s.op("eq", a, infinity), s.op("eq", b, infinity))
        scale = inverse = one
        if x.dtype == F64:
            size = s.op("add", a, b)
            for comparison, bound, factor in ("gt", 2.0**500, 2.0**-600), ("lt", 2.0**-450, 2.0**700):
                applies = s.op(comparison, size, s.constant(bound, F64))
                scale = s.op("select", applies, s.constant(factor, F64), scale)
                inverse = s.op("select", applies, s.constant(1 / factor, F64), inverse)
        a, b = s.op("mul", a, scale), s.op("mul", b, scale)
        root = s.op("mul", s.op("sqrt", s.op("add", s.op("mul", a, a), s.op("mul", b, b))), inverse)
        return s.cast(s.op("select", is_infinite, infinity, root), x.dtype)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        radius = _off_the_origin(b, out)
        return [g * (x / radius), g * (y / radius)]


@irdl_op_definition
class Atan2Op(BinaryOp):
    """The inverse tangent of `x / y`, in the quadrant that their signs give, as C's `atan2`."""

    name = "pir.atan2"
    UFUNC, KINDS = "arctan2", "f"

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        radius = _off_the_origin(b, b.emit(HypotOp, x, y))
        return [g * (y / radius / radius), -g * (x / radius / radius)]


def _off_the_origin(b: GradientBuilder, radius: Value) -> Value:
    """A divisor that makes every derivative 0 at the origin."""
    return b.where(radius == 0, math.inf, radius)
