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
from pir.executor.compile.cpu.kernels.masks import each_true, seldom, true_bits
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
    __rsub__, __and__, __or__ = _operator("sub", swapped=True), _operator("and"), _operator("or")

    def __neg__(self) -> Real:
        return Real(self.s, self.s.op("neg", self.value))

    def __invert__(self) -> Real:
        return Real(self.s, self.s.op("not", self.value))

    def __abs__(self) -> Real:
        return self.intrinsic("fabs")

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

    def from_integer(self, n: Val) -> Real:
        return Real(self.s, self.s.cast(self.s.cast(n, I32), self.value.dtype))

    def nearest_multiple(self, unit: float) -> tuple[Val, Real]:
        """How many times `unit` goes into a moderate number: as an integer, and as a float."""
        magic = self.like(1.5 * 2.0**self.fraction_bits)  # adding it rounds to an integer, which lands in the low bits
        shifted = self.times_plus(1 / unit, magic)
        return shifted.bits() - magic.bits(), shifted - magic

    def parts_of(self, number: Decimal, count: int) -> list[float]:
        """Floats of this dtype, each far smaller than the last, whose sum is `number`."""
        parts: list[float] = []
        with localcontext(Context(prec=60)):
            for _ in range(count):
                parts.append(float(self.value.dtype.type(float(number - sum(map(Decimal, parts))))))
        return parts

    def or_library(self, is_rare: Real, name: str, *operands: Real) -> Real:
        """This, but where `is_rare` holds, what the C library's function gives."""
        f, dtype, lanes = self.f, self.value.dtype, self.s.lanes
        name = f"{name}f" if self.single else name
        if lanes == 1:
            arguments = [x.value for x in operands]
            return Real(self.s, seldom(is_rare.value, lambda: f.call(name, dtype, *arguments), self.value))

        def mend(lane: Val, result: Val) -> Val:
            exact = f.call(name, dtype, *(f.emit(f"extractelement {x.value}, {lane}", dtype) for x in operands))
            return f.emit(f"insertelement {result}, {exact}, {lane}", dtype, lanes)

        bits = true_bits(is_rare.value)
        return Real(self.s, seldom(bits != 0, lambda: each_true(bits, mend, self.value), self.value))


def reduced(x: Real) -> tuple[Val, Real]:
    """The integer n and the number q for which exp(x) = 2^n (1 + q)."""
    (whole, n), size = x.nearest_multiple(math.log(2)), x.value.dtype.itemsize
    r = n.times_plus(-LN2_LOW[size], n.times_plus(-LN2_HIGH[size], x))
    series = r.polynomial([1 / math.factorial(k) for k in range(2, 8 if x.single else 14)])
    return whole, (r * series).times_plus(r, r)  # a tiny r * r would underflow, slowly


def moderate_expm1(x: Real) -> Real:
    """For x within the range of normal exponents."""
    n, q = reduced(x)
    scale = x.power_of_two(n)
    return q.times_plus(scale, scale - 1)


def exp(x: Real) -> Real:
    vanishes = x < (-104 if x.single else -746)  # some CPUs are slow to compute an underflow
    n, q = reduced(x.unless(vanishes, 0).at_most(89 if x.single else 710))
    half = n >> 1  # two steps reach both infinity and the subnormal numbers
    return ((q + 1) * x.power_of_two(half) * x.power_of_two(n - half)).unless(vanishes, 0)


def sigmoid(x: Real) -> Real:
    small = exp(abs(x) * -1)  # it cannot overflow
    return x.like(1).unless(x < 0, small) / (small + 1)


def tanh(x: Real) -> Real:
    grown = moderate_expm1(abs(x).at_most(20) * 2)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def split(x: Real) -> tuple[Val, Real]:
    """The n and the m for which a positive normal x = 2^n m, with m between sqrt(1/2) and sqrt(2)."""
    n = (x.bits() - x.like(math.sqrt(0.5)).bits()) >> x.fraction_bits
    return n, x.from_bits(x.bits() - (n << x.fraction_bits))


def split_any(x: Real) -> tuple[Real, Real]:
    """The same for subnormal numbers too, with n as a float."""
    tiny = x < 2.0 ** (1 - x.bias)
    n, m = split(x.unless(tiny, x * 2.0**64))
    return x.from_integer(n) - x.like(0).unless(tiny, 64), m


def log_near_one(u: Real, terms: int | None = None) -> Real:
    """log(1 + u), as 2 atanh s. Its first term, 2 s, is u - s u, so the rounding of s hardly counts."""
    s = u / (u + 2)
    series = (s * s).polynomial([2 / (2 * k + 3) for k in range(terms or (4 if u.single else 10))])
    return s.times_plus((s * s).times_plus(series, -u), u)


def plus_ln2_times(n: Real, rest: Real) -> Real:
    size = n.value.dtype.itemsize
    return n.times_plus(LN2_HIGH[size], n.times_plus(LN2_LOW[size], rest))


def logarithm_of(x: Real, result: Real) -> Real:
    """`result` where x is positive and finite, and else what any logarithm gives."""
    special = x.unless(x < 0, math.nan).unless(x.equals(0), -math.inf)
    return special.unless((x > 0) & (x < math.inf), result)


def log(x: Real) -> Real:
    n, m = split_any(x)
    return logarithm_of(x, plus_ln2_times(n, log_near_one(m - 1)))


PI = Decimal("3.14159265358979323846264338327950288419716939937511")


def fitted(target: Callable[[Decimal], Decimal], degree: int, span: tuple[float, float] = (-1, 1)) -> list[float]:
    """The polynomial that best fits `target` at the Chebyshev points of `span`, with the constant term first."""
    from numpy.polynomial import chebyshev, polynomial

    points = chebyshev.chebpts1(4 * degree).tolist()
    with localcontext(Context(prec=45)):  # in floats, the last bits would depend on the machine's libraries
        low, high = map(Decimal, span)
        middle, radius = (low + high) / 2, (high - low) / 2
        wanted = np.array([target(middle + radius * Decimal(u)) for u in points])
        places, fit = np.array([Decimal(u) for u in points]), np.array([Decimal(0)] * (degree + 1))
        terms = [np.full_like(places, Decimal(1)), places]
        while len(terms) <= degree:
            terms.append(2 * places * terms[-1] - terms[-2])
        basis = np.array(terms)
        for _ in range(2):  # the terms are orthogonal but for the points' rounding, which the second round makes good
            fit = fit + basis @ (wanted - fit @ basis) / (basis * basis).sum(axis=1)
        total = np.array([Decimal(0)])
        for coefficient in reversed(chebyshev.cheb2poly(fit)):
            total = polynomial.polyadd(np.convolve(total, np.array([-middle / radius, 1 / radius])), [coefficient])
        return [float(c) for c in total]


@functools.cache
def _erf_coefficients(limit: float, degree: int) -> list[float]:
    """Those of -log(erfc(t)) / t, in u = 2t / limit - 1."""

    def target(u: Decimal) -> Decimal:
        t = (u + 1) * Decimal(limit) / 2
        total, term, n = Decimal(0), t, 1
        while total + term != total:
            total, term, n = total + term, term * 2 * t * t / (n + 2), n + 2
        return -(1 - 2 / PI.sqrt() * (-t * t).exp() * total).ln() / t

    return fitted(target, degree)


def erf(x: Real) -> Real:
    limit, degree = (4, 10) if x.single else (6, 32)  # past the limit, erf rounds to 1
    t = abs(x).at_most(limit)
    rate = t.times_plus(2 / limit, -1).polynomial([-c for c in _erf_coefficients(limit, degree)])
    return moderate_expm1(t * rate).intrinsic("copysign", x)


INLINE: dict[str, Callable[[Real], Real]] = {"exp": exp, "log": log, "tanh": tanh, "erf": erf, "sigmoid": sigmoid}
