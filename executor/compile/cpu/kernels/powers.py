"""Powers, the other logarithms and the hyperbolic functions, inline. They need a multiply and add that rounds once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from decimal import Context

from pir.dialects.types import F32, F64
from pir.executor.compile.cpu.kernels.functions import (
    LN2_HIGH,
    LN2_LOW,
    Real,
    fitted,
    log_near_one,
    logarithm_of,
    moderate_expm1,
    plus_ln2_times,
    reduced,
    split,
    split_any,
)

_EXACT = Context(prec=45)


def log2(x: Real) -> Real:
    n, m = split_any(x)
    return logarithm_of(x, log_near_one(m - 1).times_plus(1 / math.log(2), n))


def log10(x: Real) -> Real:
    n, m = split_any(x)
    high, low = x.parts_of(_EXACT.log10(2), 2)
    rest = log_near_one(m - 1).times_plus(float(_EXACT.divide(1, _EXACT.ln(10))), n * low)
    return logarithm_of(x, n.intrinsic("fma", high, rest))


def log1p(x: Real) -> Real:
    rounded = x + 1
    n, m = split(rounded)
    lost = (x - (rounded - 1)) * x.power_of_two(-x.f.min(n, x.s.constant(64, n.dtype)))
    result = plus_ln2_times(x.from_integer(n), log_near_one(m - 1 + lost.unless(x > 2.0**x.fraction_bits, 0)))
    return logarithm_of(rounded, result.intrinsic("copysign", x))


def _is_huge_power(x: Real) -> Real:
    """Whether exp(x) is near overflow, or past it."""
    return x > (x.bias - 1) * math.log(2)


def expm1(x: Real) -> Real:
    result = moderate_expm1(x.unless(x < -40, -40)).intrinsic("copysign", x)
    return result.or_library(_is_huge_power(x), "expm1", x)


def sinh(x: Real) -> Real:
    grown = moderate_expm1(abs(x))
    result = ((grown + grown / (grown + 1)) * 0.5).intrinsic("copysign", x)
    return result.or_library(_is_huge_power(abs(x)), "sinh", x)


def cosh(x: Real) -> Real:
    n, q = reduced(abs(x))
    half = x.power_of_two(n - 1)
    half = q.times_plus(half, half)
    return (half + 0.25 / half).or_library(_is_huge_power(abs(x)), "cosh", x)


def _has_no_square(x: Real) -> Real:
    return x > 2.0 ** (x.bias // 2)


def asinh(x: Real) -> Real:
    result = log1p(abs(x) + x * x / (x.times_plus(x, 1).intrinsic("sqrt") + 1)).intrinsic("copysign", x)
    return result.or_library(_has_no_square(abs(x)), "asinh", x)


def acosh(x: Real) -> Real:
    t = x - 1
    result = log1p(t + t.times_plus(t, t + t).intrinsic("sqrt")).unless(x < 1, math.nan)
    return result.or_library(_has_no_square(x), "acosh", x)


def atanh(x: Real) -> Real:
    return (log1p(abs(x) * 2 / (1 - abs(x))) * 0.5).intrinsic("copysign", x)


@functools.cache
def _cube_root_coefficients() -> list[float]:
    return fitted(lambda m: (m.ln() / 3).exp(), 6, (0.7, 1.42))


def cbrt(x: Real) -> Real:
    """A polynomial gives a third of the digits, and one of Halley's steps the rest."""
    n, m = split_any(abs(x))
    thirds, whole = n.nearest_multiple(3)
    left = whole.times_plus(-3, n)
    t = m * x.like(1).unless(left < 0, 0.5).unless(left > 0, 2)
    scale = x.like(1).unless(left < 0, 0.7937005259840998).unless(left > 0, 1.2599210498948732)
    y = m.polynomial(_cube_root_coefficients()) * scale
    excess = (y * y).intrinsic("fma", y, -t)
    root = (-y).times_plus(excess / t.times_plus(3, excess * 2), y) * x.power_of_two(thirds)
    return x.unless((abs(x) > 0) & (abs(x) < math.inf), root.intrinsic("copysign", x))


def _sum(large: Real, small: Real) -> tuple[Real, Real]:
    """The rounded sum, and what it lacks."""
    total = large + small
    return total, large - total + small


def _product(x: Real, y: Real | float) -> tuple[Real, Real]:
    total = x * y
    return total, x.intrinsic("fma", y, -total)


def _long_log(x: Real) -> tuple[Real, Real]:
    """The logarithm of a float64 as a sum of two, with some 64 good bits. It is 2 atanh s, as in `log_near_one`."""
    whole, m = split(x)
    n, u = x.from_integer(whole), m - 1
    s = u / (m + 1)
    s_low = (-s).intrinsic("fma", u, s.times_plus(-2, u)) * (1 - s)  # twice what s lacks
    z, z_low = _product(s, s)
    cube, cube_low = _product(z, s)
    high, low = x.parts_of(_EXACT.divide(2, 3), 2)
    second, rest = _product(cube, high)
    rest = cube.times_plus(z.polynomial([low, *(2 / k for k in range(5, 27, 2))]), rest)
    rest = s_low.times_plus(z.polynomial([1, 1, 1]), z_low.times_plus(s, cube_low).times_plus(high, rest))
    total, lack = _sum(s + s, second)
    total, more = _sum(n * LN2_HIGH[8], total)
    return _sum(total, n.times_plus(LN2_LOW[8], rest + lack + more))


def _double_power(x: Real, y: Real) -> tuple[Real, Real]:
    """The power of a positive x, within 0.7 units in the last place, so an exact one is exact; and its logarithm."""
    high, low = _long_log(x)
    p, p_low = _product(y, high)
    whole, n = p.nearest_multiple(math.log(2))
    r, r_low = _sum(n.times_plus(-LN2_HIGH[8], p), n.times_plus(-LN2_LOW[8], y.times_plus(low, p_low)))
    first, lack = _sum(x.like(1), r)
    series = r.polynomial([1 / math.factorial(k) for k in range(2, 15)])
    return (first + (r * r).times_plus(series, r_low.times_plus(first, lack))) * x.power_of_two(whole), p


def _single_power(x: Real, y: Real) -> tuple[Real, Real]:
    """The same for float32, by way of float64 and short series."""
    s = x.s
    whole, m = split(x)
    n, u, y = (Real(s, s.cast(part.value, F64)) for part in (x.from_integer(whole), m - 1, y))
    p = y * n.times_plus(math.log(2), log_near_one(u, 6))
    whole, n = p.nearest_multiple(math.log(2))
    power = n.times_plus(-math.log(2), p).polynomial([1 / math.factorial(k) for k in range(9)]) * p.power_of_two(whole)
    return Real(s, s.cast(power.value, F32)), Real(s, s.cast(p.value, F32))


def _exp2(y: Real) -> Real:
    whole, n = y.nearest_multiple(1)
    series = (y - n).polynomial([math.log(2) ** k / math.factorial(k) for k in range(8 if y.single else 14)])
    return (series * y.power_of_two(whole)).or_library(abs(y) > y.bias - 2, "pow", y.like(2), y)


def power(x: Real, y: Real) -> Real:
    if x.value.number == 2:
        return _exp2(y)
    size, logarithm = (_single_power if x.single else _double_power)(abs(x), y)
    is_whole, is_even = (part.intrinsic("floor").equals(part) for part in (y, y * 0.5))
    result = size.unless(x < 0, x.like(math.nan).unless(is_whole, (-size).unless(is_even, size)))
    vanishes = x.equals(0) & (y > 0)
    result = result.unless(vanishes, x.like(0).unless(is_whole & ~is_even, x))
    is_plain = (abs(x) > 2.0 ** (1 - x.bias)) & (abs(x) < math.inf) & (abs(logarithm) < 700)
    return result.or_library(~(is_plain | vanishes), "pow", x, y)


INLINE: dict[str, Callable[[Real], Real] | Callable[[Real, Real], Real]] = {
    "pow": power,
    **{function.__name__: function for function in (log2, log10, log1p, expm1, sinh, cosh, asinh, acosh, atanh, cbrt)},
}
