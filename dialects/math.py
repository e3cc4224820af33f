"""Elementwise functions of one floating-point operand."""

from __future__ import annotations

from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.kernel import Array, Kernel


class FloatOp(ElementwiseOp):
    KINDS = "f"


class SigmoidOp(FloatOp):
    """`1 / (1 + exp(-x))`."""

    name = "pir.sigmoid"

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        k.xp.negative(x, out=out)
        k.xp.exp(out, out=out)
        k.xp.add(out, 1, out=out)
        k.xp.reciprocal(out, out=out)


class ErfOp(FloatOp):
    """The error function."""

    name = "pir.erf"

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        k.erf(x, out)


class FloorOp(FloatOp):
    """Rounds down."""

    name = "pir.floor"
    UFUNC = "floor"


class CeilOp(FloatOp):
    """Rounds up."""

    name = "pir.ceil"
    UFUNC = "ceil"


class RoundOp(FloatOp):
    """Rounds to the nearest integer, and a half to the even one."""

    name = "pir.round"
    UFUNC = "rint"


class SqrtOp(FloatOp):
    """The square root."""

    name = "pir.sqrt"
    UFUNC = "sqrt"


class ExpOp(FloatOp):
    """`e` to the power `x`."""

    name = "pir.exp"
    UFUNC = "exp"


class LogOp(FloatOp):
    """The natural logarithm."""

    name = "pir.log"
    UFUNC = "log"


class Log1pOp(FloatOp):
    """`log(1 + x)`, exact near 0."""

    name = "pir.log1p"
    UFUNC = "log1p"


class Expm1Op(FloatOp):
    """`exp(x) - 1`, exact near 0."""

    name = "pir.expm1"
    UFUNC = "expm1"


class TanhOp(FloatOp):
    """The hyperbolic tangent."""

    name = "pir.tanh"
    UFUNC = "tanh"


class SinOp(FloatOp):
    """The sine."""

    name = "pir.sin"
    UFUNC = "sin"


class CosOp(FloatOp):
    """The cosine."""

    name = "pir.cos"
    UFUNC = "cos"


class TanOp(FloatOp):
    """The tangent."""

    name = "pir.tan"
    UFUNC = "tan"


class AsinOp(FloatOp):
    """The inverse sine."""

    name = "pir.asin"
    UFUNC = "arcsin"


class AcosOp(FloatOp):
    """The inverse cosine."""

    name = "pir.acos"
    UFUNC = "arccos"


class AtanOp(FloatOp):
    """The inverse tangent."""

    name = "pir.atan"
    UFUNC = "arctan"


class SinhOp(FloatOp):
    """The hyperbolic sine."""

    name = "pir.sinh"
    UFUNC = "sinh"


class CoshOp(FloatOp):
    """The hyperbolic cosine."""

    name = "pir.cosh"
    UFUNC = "cosh"


class AsinhOp(FloatOp):
    """The inverse hyperbolic sine."""

    name = "pir.asinh"
    UFUNC = "arcsinh"


class AcoshOp(FloatOp):
    """The inverse hyperbolic cosine."""

    name = "pir.acosh"
    UFUNC = "arccosh"


class AtanhOp(FloatOp):
    """The inverse hyperbolic tangent."""

    name = "pir.atanh"
    UFUNC = "arctanh"
