"""Arithmetic, comparisons and other functions of single elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pir.base.dtypes import finfo, is_complex, kind_of
from pir.compose import floats
from pir.dialects.building.value import Value
from pir.dialects.elementwise import DivOp
from pir.dialects.math import ErfcOp, LogGammaOp
from pir.dialects.types import BOOL
from pir.formats.torch.rules import Call, Scalar, one_of, rule, scaled
from pir.numpy.ufuncs import FORMULAS

Formula = Callable[..., Any]


def unary(names: str, formula: Formula) -> None:
    """Enters `formula(builder, x)`, which gets its operand in the result's dtype."""
    rule(names)(lambda n, x, /: formula(n.b, n.cast(x)))


def _binary(names: str, formula: Formula) -> None:
    rule(names)(lambda n, x, y, /: formula(n.b, n.cast(x), n.cast(y)))


def _test(names: str, formula: Formula) -> None:
    rule(names)(lambda n, x, /: formula(n.b, x))


def _comparison(names: str, formula: Formula) -> None:
    rule(names, wide=False)(lambda n, x, y, /: formula(n.b, *n.common(x, y)))


def _logic(names: str, formula: Formula) -> None:
    rule(names)(lambda n, x, y, /: formula(n.b, n.cast(x, BOOL), n.cast(y, BOOL)))


def _as_numpy(enter: Callable[[str, Formula], None], same: str, **others: str) -> None:
    """For ops that NumPy has: those in `same` under its names, and `others` under those too."""
    for name in same.split():
        enter(name, FORMULAS[name])
    for name, names in others.items():
        enter(f"{name} {names}", FORMULAS[name])


_as_numpy(
    unary,
    "positive square reciprocal floor ceil sqrt exp log log2 log10 sin cos tan sinh cosh tanh deg2rad rad2deg",
    negative="neg",
    trunc="fix",
    exp2="special_exp2",
    expm1="special_expm1",
    log1p="special_log1p",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
)
_as_numpy(
    _binary,
    "floor_divide remainder fmod float_power fmax fmin logaddexp hypot copysign",
    multiply="mul",
    maximum="max.other",
    minimum="min.other",
    arctan2="atan2",
    bitwise_and="__and__",
    bitwise_or="__or__",
    bitwise_xor="__xor__",
)
_binary("bitwise_left_shift __lshift__", FORMULAS["left_shift"])
_binary("bitwise_right_shift __rshift__", FORMULAS["right_shift"])
_as_numpy(_comparison, "", not_equal="ne", less="lt", less_equal="le", greater="gt", greater_equal="ge")
_comparison("eq", FORMULAS["equal"])
_as_numpy(_logic, "logical_and logical_or logical_xor")
_as_numpy(_test, "isnan isinf isfinite logical_not")

_test("isposinf", lambda b, x: x.floating() == math.inf)
_test("isneginf", lambda b, x: x.floating() == -math.inf)
_test("signbit", lambda b, x: floats.sign_bit(x.floating()))
unary("bitwise_not", lambda b, x: ~x)
unary("sign sgn", lambda b, x: x if x.dtype == BOOL else b.where(x == x, b.sign(x), 0))
unary("conj_physical _conj_physical", lambda b, x: x.conj())
rule("abs absolute")(lambda n, x, /: FORMULAS["absolute"](n.b, x if is_complex(x.dtype) else n.cast(x)))
rule("complex")(lambda n, x, y, /: n.b.complex(x, y))
rule("polar")(lambda n, size, angle, /: n.b.complex(size * n.b.cos(angle), size * n.b.sin(angle)))
unary("rsqrt", lambda b, x: 1 / b.sqrt(x))
unary("frac", lambda b, x: x - FORMULAS["trunc"](b, x))
unary("sigmoid special_expit", lambda b, x: b.sigmoid(x))
unary("erf special_erf", lambda b, x: b.erf(x))
unary("erfc special_erfc", lambda b, x: b.emit(ErfcOp, x))
unary("lgamma special_gammaln", lambda b, x: b.emit(LogGammaOp, x))
unary("special_ndtr", lambda b, x: b.emit(ErfcOp, x * -math.sqrt(0.5)) * 0.5)
unary("sinc special_sinc", floats.sinc)
_binary("heaviside", floats.step)
_binary("xlogy special_xlogy", floats.x_log_y)
_binary("logaddexp2", lambda b, x, y: floats.log_add_exp(b, x, y, base_two=True))
_binary("ldexp", lambda b, x, y: x * 2**y)


@rule("angle")
def angle(n: Call, x: Value, /) -> Value:
    return n.numpy("angle", x) if is_complex(x.dtype) else math.pi * n.b.relu(-n.b.sign(n.cast(x)))


@rule("add")
def add(n: Call, x: Scalar, y: Scalar, /, alpha: Scalar = 1) -> Value:
    return n.cast(x) + scaled(n.cast(y), alpha)


@rule("sub subtract")
def sub(n: Call, x: Scalar, y: Scalar, /, alpha: Scalar = 1) -> Value:
    return n.cast(x) - scaled(n.cast(y), alpha)


@rule("rsub")
def rsub(n: Call, x: Scalar, y: Scalar, /, alpha: Scalar = 1) -> Value:
    return sub(n, y, x, alpha)


@rule("div divide true_divide")
def div(n: Call, x: Scalar, y: Scalar, /, rounding_mode: str | None = None) -> Value:
    x, y = n.cast(x), n.cast(y)
    if one_of({None: False, "trunc": False, "floor": True}, rounding_mode, "rounding_mode"):
        return x // y
    quotient = n.b.emit(DivOp, x, y)
    return FORMULAS["trunc"](n.b, quotient) if rounding_mode else quotient


@rule("pow")
def power(n: Call, x: Scalar, y: Scalar, /) -> Value:
    x = n.cast(x)
    if not isinstance(y, Value) and y in (2, 3):
        return x * x if y == 2 else x * x * x
    if not isinstance(y, Value) and y in (0.5, -0.5):  # PyTorch takes the root, which differs at -inf and at -0
        return n.b.sqrt(x) if y > 0 else 1 / n.b.sqrt(x)
    return floats.power(n.b, x, n.cast(y))


@rule("addcmul")
def addcmul(n: Call, x: Value, y: Value, z: Value, /, value: Scalar = 1) -> Value:
    return n.cast(x) + scaled(n.cast(y), value) * n.cast(z)


@rule("addcdiv")
def addcdiv(n: Call, x: Value, y: Value, z: Value, /, value: Scalar = 1) -> Value:
    return n.cast(x) + scaled(n.cast(y), value) / n.cast(z)


@rule("lerp")
def lerp(n: Call, x: Value, end: Value, weight: Scalar, /) -> Value:
    return floats.interpolate(n.b, x, end, n.cast(weight))


@rule("clamp clip")
def clamp(n: Call, x: Value, /, min: Scalar = None, max: Scalar = None) -> Value:
    return floats.clamp(n.b, n.cast(x), *(None if bound is None else n.cast(bound) for bound in (min, max)))


rule("clamp_min")(lambda n, x, low, /: clamp(n, x, min=low))
rule("clamp_max")(lambda n, x, high, /: clamp(n, x, max=high))


@rule("round special_round")
def rounded(n: Call, x: Value, /, decimals: int = 0) -> Value:
    return n.numpy("round", x, decimals)


@rule("logit special_logit")
def logit(n: Call, x: Value, /, eps: float | None = None) -> Value:
    return floats.logit(n.b, n.cast(x), eps)


@rule("nan_to_num", wide=False)
def nan_to_num(n: Call, x: Value, /, nan: Scalar = None, posinf: Scalar = None, neginf: Scalar = None) -> Value:
    if kind_of(x.dtype) != "f":
        return x
    top = float(finfo(x.dtype).max)
    posinf, neginf = top if posinf is None else posinf, -top if neginf is None else neginf
    return n.numpy("nan_to_num", x, nan=nan or 0.0, posinf=posinf, neginf=neginf)


@rule("isclose")
def isclose(n: Call, x: Value, y: Value, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Value:
    return n.numpy("isclose", x, y, rtol, atol, equal_nan)


@rule("where", wide=False)
def where(n: Call, condition: Value, /, self: Scalar = None, other: Scalar = None) -> Any:
    if self is None:
        return n.b.nonzero(condition if condition.rank else condition[None])
    return n.b.where(condition.astype(BOOL), *(n.cast(x, n.declared.dtype) for x in (self, other)))


@rule("masked_fill", wide=False)
def masked_fill(n: Call, x: Value, mask: Value, value: Scalar, /) -> Value:
    return n.b.where(mask.astype(BOOL), n.cast(value, x.dtype), x)
