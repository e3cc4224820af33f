"""Arithmetic and the elementary functions, on the real and the imaginary parts of complex numbers.

A `where` here picks operands and not results, and each side is smooth up to the seam. So the gradient of the real ops is right
wherever the function has one, as on the real axis, where `abs` of the imaginary part would give 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from pir.dialects import math as real
from pir.dialects.base import Op
from pir.dialects.building.value import Value
from pir.dialects.types import I64

MOST_MULTIPLIED = 99
"""As in NumPy, a whole exponent up to this is done by multiplying, which is exact for small integers."""


@dataclass(frozen=True)
class Parts:
    """Two real values of one shape."""

    re: Value
    im: Value

    def each(self, function: Callable[[Value], Value]) -> Parts:
        return Parts(function(self.re), function(self.im))

    @property
    def swapped(self) -> Parts:
        """`1j * conj(z)`, which turns each hyperbolic function into its circular one."""
        return Parts(self.im, self.re)

    def __add__(self, other: Parts) -> Parts:
        return Parts(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Parts) -> Parts:
        return Parts(self.re - other.re, self.im - other.im)

    def __neg__(self) -> Parts:
        return Parts(-self.re, -self.im)

    def __mul__(self, other: Parts) -> Parts:
        return Parts(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)

    def __truediv__(self, other: Parts) -> Parts:
        """Smith's way, which squares nothing and so does not overflow."""
        turned = abs(other.re) < abs(other.im)  # then both are divided by 1j first
        top, bottom = (where(turned, Parts(z.im, -z.re), z) for z in (self, other))
        ratio = bottom.im / _where(bottom.re == 0, 1, bottom.re)
        size = bottom.re + bottom.im * ratio
        return Parts((top.re + top.im * ratio) / size, (top.im - top.re * ratio) / size)

    def __abs__(self) -> Value:
        return _of(real.HypotOp, self.re, self.im)


def _of(cls: type[Op], *operands: Value) -> Value:
    return operands[0].builder.emit(cls, *operands)


def _where(condition: Value, x: Value | float, y: Value | float) -> Value:
    return condition.builder.where(condition, x, y)


def _number(like: Parts, re: float, im: float = 0) -> Parts:
    b, dtype = like.re.builder, like.re.dtype
    return Parts(b.constant(re, dtype), b.constant(im, dtype))


def _sign(x: Value) -> Value:
    """1 or -1, also for the two zeros."""
    return _where((x < 0) | (1 / x < 0), x.builder.constant(-1, x.dtype), 1)


def _times(large: Value, factor: Value) -> Value:
    """A product in which 0 wins over what has overflowed."""
    return _where((factor == 0) & ~(abs(large) < math.inf), 1, large) * factor


def where(condition: Value, x: Parts, y: Parts) -> Parts:
    return Parts(_where(condition, x.re, y.re), _where(condition, x.im, y.im))


def conjugate(z: Parts) -> Parts:
    return Parts(z.re, -z.im)


def sign(z: Parts) -> Parts:
    size = abs(z)
    return z.each(lambda part: part / _where(size == 0, 1, size))


# Comparisons. As in NumPy, the real parts decide, and at a tie the imaginary ones.


def is_zero(z: Parts) -> Value:
    return (z.re == 0) & (z.im == 0)


def is_nan(z: Parts) -> Value:
    return (z.re != z.re) | (z.im != z.im)


def equal(x: Parts, y: Parts) -> Value:
    return (x.re == y.re) & (x.im == y.im)


def less(x: Parts, y: Parts) -> Value:
    return ((x.re < y.re) & (x.im == x.im) & (y.im == y.im)) | ((x.re == y.re) & (x.im < y.im))


def less_equal(x: Parts, y: Parts) -> Value:
    return less(x, y) | equal(x, y)


def maximum(x: Parts, y: Parts) -> Parts:
    return where(is_nan(x) | less_equal(y, x), x, y)


def minimum(x: Parts, y: Parts) -> Parts:
    return where(is_nan(x) | less_equal(x, y), x, y)


# Powers and logarithms


def exp(z: Parts) -> Parts:
    size = _of(real.ExpOp, z.re)
    angle = _where(z.re == -math.inf, 0, z.im)
    return Parts(size * _of(real.CosOp, angle), _times(size, _of(real.SinOp, angle)))


def expm1(z: Parts) -> Parts:
    half = _of(real.SinOp, z.im / 2)
    return Parts(_of(real.Expm1Op, z.re) * _of(real.CosOp, z.im) - 2 * half * half, exp(z).im)


def log(z: Parts) -> Parts:
    """Near the unit circle, the rounding of `abs(z)` would be all that is left of its logarithm."""
    size = abs(z)
    is_near = abs(size - 1) < 0.25
    near = where(is_near, where(abs(z.re) < abs(z.im), z.swapped, z), _number(z, 1))
    excess = (near.re - 1) * (near.re + 1) + near.im * near.im
    re = _where(is_near, _of(real.Log1pOp, excess) / 2, _of(real.LogOp, size))
    return Parts(re, _of(real.Atan2Op, z.im, z.re))


def log1p(z: Parts) -> Parts:
    return log(Parts(z.re + 1, z.im))


def log2(z: Parts) -> Parts:
    return log(z).each(lambda part: part / math.log(2))


def log10(z: Parts) -> Parts:
    return log(z).each(lambda part: part / math.log(10))


def sqrt(z: Parts) -> Parts:
    """The larger part comes from a sum that cannot cancel, and the other from `z.im = 2 * re * im`."""
    is_left, side = z.re < 0, _sign(z.im)
    scale = _where(abs(z.re) + abs(z.im) > 1, z.re.builder.constant(0.5, z.re.dtype), 2.0**32)
    scaled = z.each(lambda part: part * (scale * scale))
    large = _of(real.SqrtOp, (_where(is_left, -scaled.re, scaled.re) + abs(scaled)) / 2) / scale
    small = z.im / (2 * _where(large == 0, 1, large))
    root = where(is_left, Parts(small * side, large * side), Parts(large, small))
    return where(abs(z.im) == math.inf, Parts(abs(z.im), z.im), root)


def whole_power(z: Parts, exponent: int) -> Parts:
    if exponent == 0:
        return _number(z, 1).each(lambda part: part.builder.broadcast_to(part, part.builder.dims(z.re)))
    if exponent < 0:
        inverse = _number(z, 1) / whole_power(z, -exponent)
        return where(is_zero(z), _number(z, math.nan, math.nan), inverse)
    if exponent == 1:
        return z
    half = whole_power(z, exponent // 2)
    return half * half * z if exponent % 2 else half * half


def power(z: Parts, exponent: Parts) -> Parts:
    """`z ** n * exp((exponent - n) * log(z))`, where `n` is the exponent if that is small and whole, and else 0."""
    b, one = z.re.builder, _number(z, 1)
    re, im = exponent.re.const, exponent.im.const
    is_known = re is not None and im is not None and re.size == 1 and re.ndim <= z.re.rank
    if is_known:
        assert re is not None and im is not None
        if im.item() == 0 and abs(re.item()) <= MOST_MULTIPLIED and re.item().is_integer():
            return whole_power(z, int(re.item()))
        if im.item() == 0 and re.item() == 0.5:
            return sqrt(z)
    is_whole = (exponent.im == 0) & (abs(exponent.re) <= MOST_MULTIPLIED) & (b.round(exponent.re) == exponent.re)
    whole = b.round(b.where(is_whole, exponent.re, 0))
    is_idle = is_zero(z) | (is_whole & ~(abs(z) < math.inf))
    result = exp(Parts(exponent.re - whole, exponent.im) * log(where(is_idle, one, z)))
    if not is_known:
        count, product = abs(whole).astype(I64), one
        for bit in reversed(range(MOST_MULTIPLIED.bit_length())):
            product = product * product * where((count & (1 << bit)) != 0, z, one)
        product = where(whole < 0, one / where(whole < 0, product, one), product)
        result = product * result
    at_zero = where(exponent.re > 0, _number(z, 0), _number(z, math.nan, math.nan))
    return where(is_zero(z) & ~(is_whole & (whole >= 0)), at_zero, result)


# Hyperbolic and circular functions. The inverses are Kahan's, which take the side of a cut from the sign of zero.


def sinh(z: Parts) -> Parts:
    return Parts(_of(real.SinhOp, z.re) * _of(real.CosOp, z.im), _times(_of(real.CoshOp, z.re), _of(real.SinOp, z.im)))


def cosh(z: Parts) -> Parts:
    return Parts(_of(real.CoshOp, z.re) * _of(real.CosOp, z.im), _times(_of(real.SinhOp, z.re), _of(real.SinOp, z.im)))


def tanh(z: Parts) -> Parts:
    x, y = _of(real.TanhOp, z.re), _of(real.TanOp, z.im)
    size = 1 + (x * y) * (x * y)
    decay = _of(real.ExpOp, -2 * z.re * _sign(z.re))  # `1 - x * x` would cancel
    return Parts(x * (1 + y * y) / size, y * (4 * decay / ((1 + decay) * (1 + decay))) / size)


def sin(z: Parts) -> Parts:
    return sinh(z.swapped).swapped


def cos(z: Parts) -> Parts:
    return conjugate(cosh(z.swapped))


def tan(z: Parts) -> Parts:
    return tanh(z.swapped).swapped


def _roots_about_one(z: Parts) -> tuple[Parts, Parts]:
    return sqrt(Parts(1 - z.re, -z.im)), sqrt(Parts(1 + z.re, z.im))


def asin(z: Parts) -> Parts:
    u, v = _roots_about_one(z)
    return Parts(_of(real.Atan2Op, z.re, (u * v).re), _of(real.AsinhOp, u.re * v.im - u.im * v.re))


def acos(z: Parts) -> Parts:
    u, v = _roots_about_one(z)
    return Parts(2 * _of(real.Atan2Op, u.re, v.re), _of(real.AsinhOp, v.re * u.im - v.im * u.re))


def acosh(z: Parts) -> Parts:
    u, v = sqrt(Parts(z.re - 1, z.im)), sqrt(Parts(z.re + 1, z.im))
    return Parts(_of(real.AsinhOp, u.re * v.re + u.im * v.im), 2 * _of(real.Atan2Op, u.im, v.re))


def atanh(z: Parts) -> Parts:
    side = _sign(z.re)
    x, y = z.re * side, z.im
    distance = abs(Parts(1 - x, y))
    re = _of(real.Log1pOp, 4 * (x / distance) / distance) / 4
    return Parts(re * side, _of(real.Atan2Op, 2 * y, (1 - x) * (1 + x) - y * y) / 2)


def asinh(z: Parts) -> Parts:
    return asin(z.swapped).swapped


def atan(z: Parts) -> Parts:
    return atanh(z.swapped).swapped
