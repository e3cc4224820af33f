"""The circular functions and their inverses as inline polynomials. They need a multiply and add that rounds once."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from decimal import Context, Decimal

from pir.executor.compile.cpu.kernels.functions import PI, Real, fitted
from pir.executor.compile.cpu.llvm.code import Val

HALF_PI = Context(prec=60).divide(PI, 2)
TAN_EIGHTH = math.sqrt(2) - 1

_RATIOS: dict[str, tuple[Callable[[int], Decimal], float]] = {
    "sin": (lambda k: Decimal(-1) / (2 * k * (2 * k + 1)), 0.63),
    "cos": (lambda k: Decimal(-1) / (2 * k * (2 * k - 1)), 0.63),
    "atan": (lambda k: Decimal(1 - 2 * k) / (2 * k + 1), 0.1716),
    "asin": (lambda k: Decimal((2 * k - 1) ** 2) / (2 * k * (2 * k + 1)), 0.25),
}
"""For the series in z = x * x: the k-th coefficient over the one before, and the largest z that it is used for."""


@functools.cache
def _coefficients(name: str, degree: int) -> list[float]:
    ratio, most = _RATIOS[name]

    def target(z: Decimal) -> Decimal:
        total, term = Decimal(0), ratio(1)
        for k in itertools.count(2):
            if total + term == total:
                break
            total, term = total + term, term * z * ratio(k)
        return total

    return fitted(target, degree, (0, most))


def _series(name: str, first: Real, z: Real, single: int, double: int) -> Real:
    """first (1 + z P(z)), where P has the degree `single` or `double`."""
    return (first * z).times_plus(z.polynomial(_coefficients(name, single if z.single else double)), first)


def _quarter_turns(x: Real) -> tuple[Val, Real, Real]:
    """The nearest number of right angles to |x|, and the sine and the cosine of what is left."""
    turns, n = (r := abs(x)).nearest_multiple(math.pi / 2)
    for part in x.parts_of(HALF_PI, 3):
        r = n.intrinsic("fma", -part, r)
    z = r * r
    return turns, _series("sin", r, z, 2, 5), z.times_plus(z.polynomial(_coefficients("cos", 3 if x.single else 6)), 1)


def _is_far(x: Real) -> Real:
    """Whether three parts of pi are too few."""
    return abs(x) > (2.0**16 if x.single else 2.0**36)


def _is_odd(x: Real, n: Val) -> Real:
    return Real(x.s, n.masked(1) != 0)


def _negated(x: Real, flips: Val) -> Real:
    """-x where the highest bit of `flips` is set."""
    return x.from_bits(x.s.op("xor", x.bits(), flips & x.like(-0.0).bits()))


def _bit_to_top(n: Val, bit: int) -> Val:
    return n << (8 * n.dtype.itemsize - 1 - bit)


def sin(x: Real) -> Real:
    turns, sine, cosine = _quarter_turns(x)
    result = _negated(sine.unless(_is_odd(x, turns), cosine), x.s.op("xor", _bit_to_top(turns, 1), x.bits()))
    return result.or_library(_is_far(x), "sin", x)


def cos(x: Real) -> Real:
    turns, sine, cosine = _quarter_turns(x)
    result = _negated(cosine.unless(_is_odd(x, turns), sine), _bit_to_top(turns + 1, 1))
    return result.or_library(_is_far(x), "cos", x)


def tan(x: Real) -> Real:
    turns, sine, cosine = _quarter_turns(x)
    odd = _is_odd(x, turns)
    result = _negated(
        sine.unless(odd, cosine) / cosine.unless(odd, sine), x.s.op("xor", _bit_to_top(turns, 0), x.bits())
    )
    return result.or_library(_is_far(x), "tan", x)


def _right_angles_plus(count: Real, rest: Real) -> Real:
    high, low = rest.parts_of(HALF_PI, 2)
    return count.times_plus(high, count.times_plus(low, rest))


def _angle(up: Real, across: Real) -> tuple[Real, Real]:
    """That of a point in the first quadrant, as a number of right angles and a small rest."""
    steep, middle = up * TAN_EIGHTH > across, up > across * TAN_EIGHTH
    t = up.unless(middle, up - across).unless(steep, -across) / across.unless(middle, up + across).unless(steep, up)
    return up.like(0).unless(middle, 0.5).unless(steep, 1), _series("atan", t, t * t, 4, 10)


def atan(x: Real) -> Real:
    return _right_angles_plus(*_angle(abs(x), x.like(1))).intrinsic("copysign", x)


def atan2(y: Real, x: Real) -> Real:
    count, rest = _angle(abs(y), abs(x))
    result = _right_angles_plus(count.unless(x < 0, 2 - count), rest.unless(x < 0, -rest)).intrinsic("copysign", y)
    size = abs(x) + abs(y)
    return result.or_library(~((size > 2.0 ** (x.fraction_bits - x.bias)) & (size < math.inf)), "atan2", y, x)


def _arc(x: Real) -> tuple[Real, Real]:
    """Whether |x| is over a half; and then half the arccosine of |x|, or else its arcsine."""
    is_large = abs(x) > 0.5
    z = (x * x).unless(is_large, abs(x).times_plus(-0.5, 0.5))
    return is_large, _series("asin", abs(x).unless(is_large, z.intrinsic("sqrt")), z, 4, 12)


def asin(x: Real) -> Real:
    is_large, arc = _arc(x)
    return arc.unless(is_large, _right_angles_plus(x.like(1), arc * -2)).intrinsic("copysign", x)


def acos(x: Real) -> Real:
    is_large, arc = _arc(x)
    arc = arc.intrinsic("copysign", x)
    return _right_angles_plus(x.like(1).unless(is_large, 0).unless(x < -0.5, 2), (-arc).unless(is_large, arc * 2))


INLINE: dict[str, Callable[[Real], Real] | Callable[[Real, Real], Real]] = {
    function.__name__: function for function in (sin, cos, tan, asin, acos, atan, atan2)
}
