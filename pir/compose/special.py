"""Special functions of float64 elements, in plain ops, so that they fuse and have gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pir.dialects import math as ops
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value

# fmt: off
_ERFINV_MIDDLE = (
    1.6536545626831027, 0.7504943200799635, -0.0589225671037876, -0.022604447453444733, 0.0178083618187569,
    -0.004137314377547895, -0.0012716922769885114, 0.0012324855702994214, -0.00026439358646646055,
    -0.0001168888508125076, 9.336692787624058e-05, -1.5027665773117194e-05, -1.1255653983969421e-05,
    7.12993974314695e-06, -6.87655180725494e-07, -1.0591188098187532e-06, 5.456420572209782e-07,
    -1.0412692841159635e-08, -1.0514990713371436e-07, 3.931511157646558e-08, 9.07207594789291e-09,
    -8.627191009014394e-09, -8.577966939639941e-11, 7.801712199036253e-10,
)
"""`erfinv(x) / x` in powers of `w / 3.125 - 1`, where `w = -log(1 - x²)` is at most 6.25. Fitted at Chebyshev's points."""
_ERFINV_TAIL = (
    0.9806624293015999, 0.03759193974475773, -0.034816860179276335, 0.019862871530415428, -0.007279412994001487,
    0.001351203552808623, 0.00027283691727082634, -0.0003455050916369008, 0.00016047226770568178,
    -4.533330104543572e-05, 4.184787296504049e-06, 4.00221017166394e-06, -3.034481547155762e-06, 1.253709790709847e-06,
    -3.138558837109212e-07, 7.171682718449885e-09, 4.0006982710778436e-08, -2.3807602633093024e-08,
    8.122744554002639e-09, -2.2004076081631753e-09, 6.940775375150537e-10, 9.903434234318036e-11,
    -3.062220969533183e-10, 1.001698590523289e-10,
)
"""Beyond that, `erfinv(x) / sqrt(v)` in powers of `(log(v) - 4.25) / 2.375`, where `v = -log(1 - x)`."""
# fmt: on
_ROOT_2, _ROOT_PI = math.sqrt(2), math.sqrt(math.pi)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """With the constant term first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _inverse_erf(b: Builder, x: Value, rest: Value) -> Value:
    """`rest` is `1 - abs(x)`, which the caller may know to more digits."""
    is_tail = rest < 9.7e-4
    near, small = b.where(is_tail, 0, x), b.where(is_tail, rest, 1e-4)
    w = -b.where(abs(near) < 0.5, b.log1p(-near * near), b.log(b.where(is_tail, 1, rest) * (1 + abs(near))))
    v = -b.log(small)
    tail = b.where(rest == 0, math.inf, b.sqrt(v) * _polynomial((b.log(v) - 4.25) / 2.375, _ERFINV_TAIL))
    return b.where(is_tail, b.sign(x) * tail, near * _polynomial(w / 3.125 - 1, _ERFINV_MIDDLE))


def erfinv(b: Builder, x: Value) -> Value:
    return _inverse_erf(b, x, 1 - abs(x))


def erfcinv(b: Builder, y: Value) -> Value:
    return _inverse_erf(b, 1 - y, b.where(y < 1, y, 2 - y))


def ndtri(b: Builder, p: Value) -> Value:
    return _inverse_erf(b, 2 * p - 1, 2 * b.where(p < 0.5, p, 1 - p)) * _ROOT_2


def ndtr(b: Builder, x: Value) -> Value:
    return b.emit(ops.ErfcOp, x * -math.sqrt(0.5)) / 2


def _exp_of_square(b: Builder, x: Value) -> Value:
    """The square of a short head is exact, so its rounding is not blown up."""
    head = b.round(x * 2**16) / 2**16
    return b.exp(head * head) * b.exp((x - head) * (x + head))


def erfcx(b: Builder, x: Value) -> Value:
    is_far = x > 20
    near, far = b.where(is_far, 0, b.maximum(x, -27)), b.where(is_far, x, 20)
    series = _polynomial(-0.5 / far / far, [math.prod(range(1, 2 * k, 2)) for k in range(10)])
    return b.where(is_far, series / far / _ROOT_PI, _exp_of_square(b, near) * b.emit(ops.ErfcOp, near))


def log_ndtr(b: Builder, x: Value) -> Value:
    is_low = x < -1
    low = b.where(is_low, x, -1)
    tail = b.log(erfcx(b, low * -math.sqrt(0.5)) / 2) - low * low / 2
    return b.where(is_low, tail, b.log1p(-ndtr(b, -b.where(is_low, 0, x))))


def bessel_i(b: Builder, x: Value, order: int, is_scaled: bool) -> Value:
    """Of order 0 or 1, and perhaps times `exp(-abs(x))`. Its power series has no terms that cancel; far out it has another."""
    is_far = abs(x) > 20
    near, far = b.where(is_far, 0, x), b.where(is_far, abs(x), 20)
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)]
    series = _polynomial(near * near / 4, powers) * (near / 2 if order else 1)
    terms = [math.prod(((2 * j - 1) ** 2 - 4 * order) / (8 * j) for j in range(1, k + 1)) for k in range(26)]
    scaled = _polynomial(1 / far, terms) / b.sqrt(2 * math.pi * far) * (b.sign(x) if order else 1)
    if is_scaled:
        return b.where(is_far, scaled, series * b.exp(-abs(near)))
    half = b.exp(far / 2)
    return b.where(is_far, scaled * half * half, series)


def _stirling_rest(x: Value) -> Value:
    """What Stirling's formula lacks of `lgamma(x)`, from 10 on."""
    terms = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400
    return _polynomial(1 / x / x, terms) / x


def log_beta(b: Builder, x: Value, y: Value) -> Value:
    """Where one is large, two logarithms of the gamma function would cancel, so their difference is Stirling's."""
    low, high = b.where(x < y, x, y), b.where(x < y, y, x)
    is_far = (high >= 10) & (low > 0) & (high < math.inf)
    small, large = b.where(is_far, low, 1), b.where(is_far, high, 10)
    far = small * (1 - b.log(large + small)) - (large - 0.5) * b.log1p(small / large)
    far = far + (_stirling_rest(large) - _stirling_rest(large + small))
    near = b.emit(ops.LogGammaOp, high) - b.emit(ops.LogGammaOp, low + high)
    return b.emit(ops.LogGammaOp, low) + b.where(is_far, far, near)


def beta(b: Builder, x: Value, y: Value) -> Value:
    """An argument that is not positive must be above -170, and not whole."""
    is_far = x + y > 170
    low, high = b.where(is_far, 1, b.where(x < y, x, y)), b.where(is_far, 1, b.where(x < y, y, x))
    near = b.emit(ops.GammaOp, high) / b.emit(ops.GammaOp, low + high) * b.emit(ops.GammaOp, low)
    sign = b.where((b.minimum(x, y) < 0) & (b.floor(b.minimum(x, y)) % 2 == 1), -1.0, 1.0)
    far = sign * b.exp(log_beta(b, b.where(is_far, x, 1), b.where(is_far, y, 1)))
    at_pole = _is_pole(b, x) | _is_pole(b, y)
    return b.where(at_pole, math.inf, b.where(_is_pole(b, x + y), 0, b.where(is_far, far, near)))


def _is_pole(b: Builder, x: Value) -> Value:
    return (x <= 0) & (x == b.floor(x))


def binom(b: Builder, n: Value, k: Value) -> Value:
    """Whole numbers give a whole number: by a product while `k` or `n - k` is small, and else by rounding."""
    is_whole = (n == b.floor(n)) & (k == b.floor(k))
    fewer = b.where(is_whole & (n - k < k), n - k, k)
    is_short = (fewer == b.floor(fewer)) & (fewer >= 0) & (fewer <= 16)
    top = bottom = b.constant(1.0)
    for i in range(16):
        top, bottom = top * b.where(i < fewer, n - i, 1), bottom * b.where(i < fewer, i + 1.0, 1)
    found = b.where(is_short, top / bottom, 1 / ((n + 1) * beta(b, n - k + 1, k + 1)))
    return b.where(_is_pole(b, n + 1), math.nan, b.where(is_whole, b.round(found), found))


def log_poisson_weight(b: Builder, a: Value, x: Value) -> Value:
    """The logarithm of `x ** a * exp(-x) / gamma(a)`. For a large `a` its terms would cancel."""
    is_far = (a >= 10) & (abs(x - a) < a / 2)
    large, gap = b.where(is_far, a, 10), b.where(is_far, x - a, 0)
    far = large * b.log1p(gap / large) - gap + b.log(large / math.tau) / 2 - _stirling_rest(large)
    return b.where(is_far, far, a * b.log(x) - x - b.emit(ops.LogGammaOp, a))
