"""The digamma function, in plain ops. It is the slope of `pir.lgamma`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value

_ROOT, _ROOT_REST = 1.4616321449683622, 9.549995429965697e-17
_SHIFT = 10
_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12, -3617 / 8160)
"""Of `log(y) - 1 / 2y - digamma(y)`, in the powers of `1 / y²` from the first on."""


def _right_of_zero(b: Builder, x: Value) -> Value:
    """As the difference from its value at its root. Each term then has the factor `x - root`, so nothing cancels."""
    distance, far = x - _ROOT - _ROOT_REST, _ROOT + _SHIFT
    inverse = 1 / (x + _SHIFT)
    at_root, slope = 0.0, b.constant(0.0)
    for term in reversed(_SERIES):  # the slope of the series between the two points
        at_root = at_root / far**2 + term
        slope = slope * inverse * inverse + at_root
    rate = inverse / far * (0.5 + slope * (inverse + 1 / far))
    for k in reversed(range(_SHIFT)):
        rate = rate + (1 / (_ROOT + k)) / (x + k)
    return b.log1p(distance / far) + distance * rate


def digamma(b: Builder, x: Value) -> Value:
    """For float64. A negative number is reflected."""
    is_left, part = x < 0, x - b.round(x)
    right = _right_of_zero(b, b.where(is_left, 1 - x, x))
    left = b.where(part == 0, math.nan, right - math.pi / b.tan(math.pi * b.where(is_left, part, 0.5)))
    return b.where(is_left, left, b.where(x == math.inf, x, b.where(x == 0, -1 / x, right)))
