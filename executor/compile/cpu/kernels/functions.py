"""exp, log, tanh, erf and sigmoid as inline polynomials, so that they run on whole vectors.

Each is within a few units in the last place, in float32 and in float64, and treats NaN, infinities, signed zeros
and subnormal numbers as the C library does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from decimal import Context, Decimal, localcontext
from typing import TYPE_CHECKING

import numpy as np

from pir.dialects.types import F32, I32, I64
from pir.executor.compile.cpu.llvm.code import Val

if TYPE_CHECKING:
    from pir.executor.compile.cpu.kernels.scalar import Lanes

LN2_HIGH = {4: 355 / 512, 8: 2977044471 / 2**32}
LN2_LOW = {4: -2.1219444005469057e-4, 8: 1.9082149292705877e-10}
"""ln 2 in two parts, by item size. The first has so few bits that its product with an exponent is exact."""


def _operator(primitive: str, swapped: bool = False) -> Callable[[Real, Real | float], Real]:
    def apply(self: Real, other: Real | float) -> Real:
        operands = (self.value, self.like(other).value)
        return Real(self.s, self.s.op(primitive, *(operands[::-1] if swapped else operands)))

    return apply


class Real:
    """A float value, or a comparison of such, with arithmetic operators."""

    def __init__(self, s: Lanes, value: Val) -> None:
        self.s, self.f, self.value = s, s.f, value
        self.single = value.dtype == F32

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __truediv__, __rtruediv__ = _operator("sub"), _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__, equals = _operator("lt"), _operator("gt"), _operator("eq")

    def like(self, x: Real | float) -> Real:
        return x if isinstance(x, Real) else Real(self.s, self.s.constant(x, self.value.dtype))

    def intrinsic(self, name: str, *others: Real | float) -> Real:
        return Real(self.s, self.f.intrinsic(name, self.value, *(self.like(x).value for x in others)))

    def times_plus(self, factor: Real | float, term: Real | float) -> Real:
        return self.intrinsic("fmuladd", factor, term)

    def unless(self, condition: Real, other: Real | float) -> Real:
        return Real(self.s, self.f.select(condition.value, self.like(other).value, self.value))

    def at_most(self, limit: float) -> Real:
        return self.unless(self > limit, limit)

    def polynomial(self, coefficients: Sequence[float]) -> Real:
        """With the constant term first."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.times_plus(self, coefficient)
        return total

    @property
    def fraction_bits(self) -> int:
        return 23 if self.single else 52

    @property
    def bias(self) -> int:
        return 127 if self.single else 1023

    def bits(self) -> Val:
        return self.f.convert("bitcast", self.value, I32 if self.single else I64)

    def from_bits(self, bits: Val) -> Real:
        return Real(self.s, self.f.convert("bitcast", bits, self.value.dtype))

    def power_of_two(self, n: Val) -> Real:
        return self.from_bits((n + self.bias) << self.fraction_bits)


def _reduced(x: Real) -> tuple[Val, Real]:
    """The integer n and the number q for which exp(x) = 2^n (1 + q)."""
    magic = x.like(1.5 * 2.0**x.fraction_bits)  # adding it rounds to an integer, which lands in the low bits
    shifted = x.times_plus(1 / math.log(2), magic)
    n, size = shifted - magic, x.value.dtype.itemsize
    r = n.times_plus(-LN2_LOW[size], n.times_plus(-LN2_HIGH[size], x))
    series = r.polynomial([1 / math.factorial(k) for k in range(2, 8 if x.single else 14)])
    return shifted.bits() - magic.bits(), (r * series).times_plus(r, r)  # a tiny r * r would underflow, slowly


def _expm1(x: Real) -> Real:
    """For x within the range of normal exponents."""
    n, q = _reduced(x)
    scale = x.power_of_two(n)
    return q.times_plus(scale, scale - 1)


def exp(x: Real) -> Real:
    vanishes = x < (-104 if x.single else -746)  # some CPUs are slow to compute an underflow
    n, q = _reduced(x.unless(vanishes, 0).at_most(89 if x.single else 710))
    half = n >> 1  # two steps reach both infinity and the subnormal numbers
    return ((q + 1) * x.power_of_two(half) * x.power_of_two(n - half)).unless(vanishes, 0)


def sigmoid(x: Real) -> Real:
    small = exp(x.intrinsic("fabs") * -1)  # it cannot overflow
    return x.like(1).unless(x < 0, small) / (small + 1)


def tanh(x: Real) -> Real:
    grown = _expm1(x.intrinsic("fabs").at_most(20) * 2)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def log(x: Real) -> Real:
    tiny = x < 2.0 ** (1 - x.bias)
    bits = x.unless(tiny, x * 2.0**64).bits()
    n = (bits - x.like(math.sqrt(0.5)).bits()) >> x.fraction_bits
    m = x.from_bits(bits - (n << x.fraction_bits))  # x = 2^n m, with m between sqrt(1/2) and sqrt(2)
    exponent = Real(x.s, x.s.cast(x.s.cast(n, I32), x.value.dtype)) - x.like(0).unless(tiny, 64)
    s = (m - 1) / (m + 1)  # log m = 2 atanh s
    series = (s * s).polynomial([2 / k for k in range(3, 11 if x.single else 23, 2)])
    size = x.value.dtype.itemsize
    result = exponent.times_plus(
        LN2_HIGH[size], exponent.times_plus(LN2_LOW[size], (s * s * s).times_plus(series, s + s))
    )
    special = x.unless(x < 0, math.nan).unless(x.equals(0), -math.inf)
    return special.unless(Real(x.s, (x > 0).value & (x < math.inf).value), result)


_PI = "3.14159265358979323846264338327950288419716939937511"


@functools.cache
def _erf_coefficients(limit: float, degree: int) -> list[float]:
    """The polynomial in u = 2t / limit - 1 that best fits -log(erfc(t)) / t at Chebyshev points."""
    from numpy.polynomial import chebyshev

    def target(u: Decimal) -> Decimal:
        t = (u + 1) * Decimal(limit) / 2
        total, term, n = Decimal(0), t, 1
        while total + term != total:
            total, term, n = total + term, term * 2 * t * t / (n + 2), n + 2
        return -(1 - 2 / Decimal(_PI).sqrt() * (-t * t).exp() * total).ln() / t

    points = chebyshev.chebpts1(4 * degree).tolist()
    with localcontext(Context(prec=45)):  # in floats, the last bits would depend on the machine's libraries
        wanted = np.array([target(Decimal(u)) for u in points])
        places, fit = np.array([Decimal(u) for u in points]), np.array([Decimal(0)] * (degree + 1))
        terms = [np.full_like(places, Decimal(1)), places]
        while len(terms) <= degree:
            terms.append(2 * places * terms[-1] - terms[-2])
        basis = np.array(terms)
        for _ in range(2):  # the terms are orthogonal but for the points' rounding, which the second round makes good
            fit = fit + basis @ (wanted - fit @ basis) / (basis * basis).sum(axis=1)
        return [float(c) for c in chebyshev.cheb2poly(fit)]


def erf(x: Real) -> Real:
    limit, degree = (4, 10) if x.single else (6, 32)  # past the limit, erf rounds to 1
    t = x.intrinsic("fabs").at_most(limit)
    rate = t.times_plus(2 / limit, -1).polynomial([-c for c in _erf_coefficients(limit, degree)])
    return _expm1(t * rate).intrinsic("copysign", x)


INLINE: dict[str, Callable[[Real], Real]] = {"exp": exp, "log": log, "tanh": tanh, "erf": erf, "sigmoid": sigmoid}
