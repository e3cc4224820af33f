"""The functions of `math` that are not NumPy's under another name. They take and give Python's numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pir.capture.library.table import build, defines
from pir.compose import special
from pir.dialects import math as ops
from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value


def _emitted(b: Builder, cls: type[Op], x: Value) -> Value:
    return b.emit(cls, x)


def _integer(x: Any) -> Any:
    if not isinstance(x, (int, np.integer)) and not (isinstance(x, np.ndarray) and x.dtype.kind in "iu"):
        raise TypeError("this function of math takes integers")
    return int(x)


def _in_range(result: Any, x: Any) -> Any:
    if math.isinf(result) and math.isfinite(x):
        raise OverflowError("math range error")
    return float(result)


@defines("erf", home="math")
def _erf(x: Any, /) -> Any:
    return float(build(_emitted, ops.ErfOp, float(x)))


@defines("erfc", home="math")
def _erfc(x: Any, /) -> Any:
    return float(build(_emitted, ops.ErfcOp, float(x)))


def _off_the_poles(x: Any) -> Any:
    x = float(x)
    if (x <= 0) & (x == np.floor(x)) & (x > -math.inf):
        raise ValueError("math domain error")
    return x


@defines("lgamma", home="math")
def _lgamma(x: Any, /) -> Any:
    return _in_range(build(_emitted, ops.LogGammaOp, _off_the_poles(x)), x)


@defines("gamma", home="math")
def _gamma(x: Any, /) -> Any:
    if x == -math.inf:
        raise ValueError("math domain error")
    return _in_range(build(_emitted, ops.GammaOp, _off_the_poles(x)), x)


@defines("cbrt", home="math")
def _cbrt(x: Any, /) -> Any:
    return float(np.cbrt(float(x)))


@defines("exp2", home="math")
def _exp2(x: Any, /) -> Any:
    return _in_range(np.exp2(float(x)), x)


@defines("degrees", home="math")
def _degrees(x: Any, /) -> Any:
    return float(x) * (180 / math.pi)


@defines("radians", home="math")
def _radians(x: Any, /) -> Any:
    return float(x) * (math.pi / 180)


@defines("fmod", home="math")
def _fmod(x: Any, y: Any, /) -> Any:
    result = float(np.fmod(float(x), float(y)))
    if math.isnan(result) and not (math.isnan(x) or math.isnan(y)):
        raise ValueError("math domain error")
    return result


@defines("remainder", home="math")
def _remainder(x: Any, y: Any, /) -> Any:
    """At a tie, the multiple of `y` that is taken off is the even one."""
    size = abs(float(y))
    rest = _fmod(abs(float(x)), size)
    if rest > size - rest or (rest == size - rest and _fmod(abs(float(x)), 2 * size) > size):
        rest -= size
    return rest * math.copysign(1.0, x)


@defines("modf", home="math")
def _modf(x: Any, /) -> Any:
    fraction, whole = np.modf(float(x))
    return float(fraction), float(whole)


@defines("frexp", home="math")
def _frexp(x: Any, /) -> Any:
    fraction, exponent = np.frexp(float(x))
    return float(fraction), int(exponent)


@defines("ldexp", home="math")
def _ldexp(x: Any, i: Any, /) -> Any:
    return _in_range(np.ldexp(float(x), _integer(i)), x)


@defines("hypot", home="math")
def _hypot(*coordinates: Any) -> Any:
    length = abs(float(coordinates[0]))
    for x in coordinates[1:]:
        length = float(np.hypot(length, float(x)))
    return length


@defines("dist", home="math")
def _dist(p: Any, q: Any, /) -> Any:
    length = 0.0
    for x, y in zip(p, q, strict=True):
        length = _hypot(length, float(x) - float(y))
    return length


@defines("isclose", home="math")
def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    if rel_tol < 0 or abs_tol < 0:
        raise ValueError("a tolerance is negative")
    a, b = float(a), float(b)
    gap = abs(a - b)
    return a == b or (gap < math.inf and (gap <= abs_tol or gap <= rel_tol * max(abs(a), abs(b))))


@defines("fsum", home="math")
def _fsum(seq: Any, /) -> Any:
    """Exact, as Python's is. The sum is kept as floats that share no bits, which rise in size, and is rounded once."""
    parts, count, endless = np.zeros(64), 0, 0.0
    for item in seq:
        x = float(item)
        if not math.isfinite(x):
            if math.isinf(x) and endless == -x:
                raise ValueError("-inf + inf in fsum")
            endless += x
            continue
        kept = 0
        for i in range(count):
            x, lost = _exact_sum(x, float(parts[i]))
            parts[kept] = lost
            kept += lost != 0
        if not math.isfinite(x):
            raise OverflowError("intermediate overflow in fsum")
        if kept == len(parts):
            parts = np.concatenate([parts, parts])
        parts[kept], count = x, kept + 1
    total, lost = 0.0, 0.0
    while count and lost == 0:
        count -= 1
        total, lost = _exact_sum(total, float(parts[count]))
    if count and (lost < 0) == (parts[count - 1] < 0) and (total + 2 * lost) - total == 2 * lost:
        total += 2 * lost  # it looked like a tie, and the next part decides it
    return total if endless == 0 else endless


def _exact_sum(x: float, y: float) -> Any:
    """The rounded sum, and what the rounding has lost."""
    total = x + y
    of_y = total - x
    return total, (x - (total - of_y)) + (y - of_y)


def _halves(x: float) -> Any:
    """Two floats of 26 bits that add up to `x`, so that their products are exact."""
    high = x * (2**27 + 1) - (x * (2**27 + 1) - x)
    return high, x - high


def rounded(number: Any, digits: Any) -> Any:
    """`round(number, digits)`. Python rounds a float's exact value, where NumPy rounds its product with the scale."""
    if isinstance(number, np.generic):
        return np.round(number, digits)
    digits = _integer(digits)
    if isinstance(number, int):
        whole, rest = divmod(int(number), unit := 10 ** max(-digits, 0))
        return (whole + (2 * rest + whole % 2 > unit)) * unit
    if not isinstance(number, float) or abs(digits) > 22:
        raise TypeError("in a jit function, round takes a number and up to 22 digits")
    scale = 10.0 ** abs(digits)
    if digits < 0:
        return math.copysign(number - _remainder(number, scale), number) if math.isfinite(number) else number
    product = number * scale
    if not abs(product) < 2.0**53:
        return number
    (x0, x1), (y0, y1), nearest = _halves(number), _halves(scale), float(np.rint(product))
    lost = x0 * y0 - product + x0 * y1 + x1 * y0 + x1 * y1
    if abs(product - nearest) == 0.5 and lost != 0:
        nearest = product + math.copysign(0.5, lost)
    return math.copysign(nearest / scale, number)


# Integers. A result that leaves 64 bits fails the run.


@defines("gcd", home="math")
def _gcd(*integers: Any) -> Any:
    shared = 0
    for x in integers:
        rest = abs(_integer(x))
        while rest:
            shared, rest = rest, shared % rest
    return shared


@defines("lcm", home="math")
def _lcm(*integers: Any) -> Any:
    multiple = 1
    for x in integers:
        multiple = multiple // max(_gcd(multiple, x), 1) * abs(_integer(x))
    return multiple


@defines("isqrt", home="math")
def _isqrt(n: Any, /) -> Any:
    n = _integer(n)
    if n < 0:
        raise ValueError("isqrt() takes no negative number")
    root = int(math.sqrt(n))
    return root - (root * root > n)


@defines("factorial", home="math")
def factorial(n: Any, /) -> Any:
    return perm(n, n)


@defines("perm", home="math")
def perm(n: Any, k: Any = None, /) -> Any:
    n, k = _integer(n), _integer(n if k is None else k)
    if n < 0 or k < 0:
        raise ValueError("the numbers must not be negative")
    ways = int(k <= n)
    for i in range(k * ways):
        ways *= n - i
    return ways


@defines("comb", home="math")
def comb(n: Any, k: Any, /) -> Any:
    n, k = _integer(n), _integer(k)
    if n < 0 or k < 0:
        raise ValueError("the numbers must not be negative")
    ways = int(k <= n)
    for i in range(min(k, n - k)):
        shared = _gcd(ways, i + 1)  # so that no step is larger than the result
        ways = ways // shared * ((n - i) // ((i + 1) // shared))
    return ways


@defines("comb", home="scipy.special")
def _scipy_comb(N: Any, k: Any, *, exact: bool = False, repetition: bool = False) -> Any:
    if repetition:
        N = np.where(np.equal(k, 0), np.abs(N), N + k - 1)[()]
    if exact:
        return comb(N, k) if N >= 0 and k >= 0 else 0
    N, k = np.asarray(N), np.asarray(k)
    return np.where((k <= N) & (N >= 0) & (k >= 0), build(special.binom, N.astype(float), k.astype(float)), 0.0)[()]


@defines("factorial", home="scipy.special")
def _scipy_factorial(n: Any, exact: bool = False) -> Any:
    if exact:
        if np.ndim(n):
            raise TypeError("in a jit function, an exact factorial takes one number")
        return factorial(n) if n >= 0 else 0
    n = np.asarray(n, float)
    return np.where(n < 0, 0.0, build(_emitted, ops.GammaOp, np.maximum(n, 0) + 1))[()]


def _is_integer(x: Any, /) -> bool:
    return bool(np.isfinite(x) & (np.floor(x) == x))


def _bit_length(x: Any, /) -> int:
    length, x = 0, int(x)
    while x:
        length, x = length + 1, abs(x // 2 if x > 0 else (x + 1) // 2)
    return length


def _bit_count(x: Any, /) -> int:
    count, rest = 0, np.asarray(x).astype(np.uint64)[()]
    if x < 0:
        rest = ~rest + np.uint64(1)
    while rest:
        count, rest = count + 1, rest & (rest - np.uint64(1))
    return count


METHODS = {"is_integer": _is_integer, "bit_length": _bit_length, "bit_count": _bit_count}
"""Those of numbers."""
