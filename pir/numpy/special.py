"""SciPy's special functions of elements, and NumPy's two. They are computed in float64, whatever they return."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pir.compose import floats, special
from pir.dialects import math as ops
from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.digamma import digamma
from pir.dialects.types import F32, F64
from pir.numpy.operands import as_value, operand, result_type
from pir.numpy.table import rule

Formula = Callable[..., Value]


def _op(cls: type[Op]) -> Formula:
    return lambda b, x: b.emit(cls, x)


def _logit(b: Builder, x: Value) -> Value:
    """Near a half, the quotient is near 1 and has lost the digits that matter."""
    is_near = abs(x - 0.5) < 0.2
    return b.where(is_near, 2 * b.emit(ops.AtanhOp, b.where(is_near, 2 * x - 1, 0)), b.log(x / (1 - x)))


def _x_log1p_y(b: Builder, x: Value, y: Value) -> Value:
    return x * b.log1p(b.where((x == 0) & ((y <= -1) | (y == math.inf)), 0, y))


def _softplus(b: Builder, x: Value) -> Value:
    return floats.log_add_exp(b, x, b.constant(0.0))


def _exprel(b: Builder, x: Value) -> Value:
    is_small = abs(x) < 1e-6
    safe = b.where(is_small, 1, b.minimum(x, 1e3))
    return b.where(is_small, 1 + x * (0.5 + x / 6), b.expm1(safe) / safe)


def _relative_entropy(b: Builder, x: Value, y: Value) -> Value:
    is_plain = (x > 0) & (y > 0)
    p, q = b.where(is_plain, x, 1), b.where(is_plain, y, 1)
    ratio = p / q
    logarithm = b.where((ratio > 1e-300) & (ratio < 1e300), b.log(ratio), b.log(p) - b.log(q))
    logarithm = b.where(abs(ratio - 1) < 0.5, b.log1p((p - q) / q), logarithm)
    edge = b.where((x == 0) & (y >= 0), 0.0, b.where((x == x) & (y == y), math.inf, math.nan))
    return b.where(is_plain, p * logarithm, edge)


def _box_cox(b: Builder, x: Value, power: Value) -> Value:
    return b.where(power == 0, b.log(x), b.expm1(power * b.log(x)) / b.where(power == 0, 1, power))


def _huber(b: Builder, delta: Value, r: Value) -> Value:
    return b.where(delta < 0, math.inf, b.where(abs(r) <= delta, r * r / 2, delta * (abs(r) - delta / 2)))


FORMULAS: dict[str, Formula] = {
    "erfc": _op(ops.ErfcOp),
    "erfcx": special.erfcx,
    "erfinv": special.erfinv,
    "erfcinv": special.erfcinv,
    "ndtr": special.ndtr,
    "ndtri": special.ndtri,
    "log_ndtr": special.log_ndtr,
    "gamma": _op(ops.GammaOp),
    "rgamma": lambda b, x: b.where((x <= 0) & (x == b.floor(x)), 0, 1 / b.emit(ops.GammaOp, x)),
    "gammaln": _op(ops.LogGammaOp),
    "loggamma": lambda b, x: b.where(x < 0, math.nan, b.emit(ops.LogGammaOp, x)),
    "digamma": digamma,
    "beta": special.beta,
    "betaln": special.log_beta,
    "binom": special.binom,
    "i0": lambda b, x: special.bessel_i(b, x, 0, False),
    "i0e": lambda b, x: special.bessel_i(b, x, 0, True),
    "i1": lambda b, x: special.bessel_i(b, x, 1, False),
    "i1e": lambda b, x: special.bessel_i(b, x, 1, True),
    "logit": _logit,
    "log_expit": lambda b, x: -_softplus(b, -x),
    "xlogy": floats.x_log_y,
    "xlog1py": _x_log1p_y,
    "entr": lambda b, x: b.where(x < 0, -math.inf, 0 - floats.x_log_y(b, x, x)),
    "rel_entr": _relative_entropy,
    "kl_div": lambda b, x, y: _relative_entropy(b, x, y) + (y - x),
    "boxcox": _box_cox,
    "huber": _huber,
    "cbrt": _op(ops.CbrtOp),
    "exp2": lambda b, x: 2**x,
    "exp10": lambda b, x: 10**x,
    "expm1": _op(ops.Expm1Op),
    "exprel": _exprel,
    "log1p": _op(ops.Log1pOp),
}


def _enter(name: str) -> None:
    @rule(name, home="scipy.special")
    def call(b: Builder, *operands: Any) -> Value:
        operands = tuple(operand(b, x) for x in operands)
        dtype = result_type(b, *operands)
        if dtype.kind == "c" or dtype.itemsize < 4:  # SciPy's releases differ in the dtype that they give
            raise b.error(f"scipy.special.{name} takes real numbers of 32 or 64 bits here, and not {dtype}: cast them")
        return FORMULAS[name](b, *(as_value(b, x, F64) for x in operands)).astype(F32 if dtype == F32 else F64)


for _name in FORMULAS:
    _enter(_name)


def _in_double(b: Builder, x: Value, formula: Formula) -> Value:
    if x.dtype.kind == "c":
        raise b.error("this function takes no complex numbers on pir's values")
    return formula(b, x.astype(F64)).astype(np.result_type(x.dtype, 0.0))


@rule("i0")
def _i0(b: Builder, x: Value) -> Value:
    return _in_double(b, x, FORMULAS["i0"])


@rule("sinc")
def _sinc(b: Builder, x: Value) -> Value:
    return _in_double(b, x, floats.sinc)
