"""The module `cmath`, and the methods of Python's numbers that complex ones have too."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pir.capture.library.table import defines


@defines("complex.conjugate", home="builtins")
def conjugate(z: complex) -> complex:
    return complex(z.real, -z.imag)


@defines("float.conjugate", "int.conjugate", home="builtins")
def real_conjugate(x: float) -> float:
    return x.real


@defines("isfinite", home="cmath")
def isfinite(z: Any) -> bool:
    return bool(np.isfinite(complex(z)))


@defines("isinf", home="cmath")
def isinf(z: Any) -> bool:
    return bool(np.isinf(complex(z)))


@defines("isnan", home="cmath")
def isnan(z: Any) -> bool:
    return bool(np.isnan(complex(z)))


def _applied(function: Callable[..., Any], z: Any, overflows: bool = False) -> complex:
    result = complex(function(complex(z)))
    if not (np.isfinite(result) | ~np.isfinite(complex(z))):
        if overflows:
            raise OverflowError("math range error")
        raise ValueError("math domain error")
    return result


def _define(name: str) -> None:
    function, overflows = getattr(np, name), name in ("exp", "sin", "cos", "sinh", "cosh")

    @defines(name, home="cmath")
    def definition(z: Any, /) -> complex:
        return _applied(function, z, overflows)


for _name in "sqrt exp log10 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh".split():
    _define(_name)


@defines("log", home="cmath")
def log(z: Any, base: Any = None, /) -> complex:
    if base is None:
        return _applied(np.log, z)
    return _applied(np.log, z) / _applied(np.log, base)


@defines("phase", home="cmath")
def phase(z: Any, /) -> float:
    return math.atan2(complex(z).imag, complex(z).real)


@defines("polar", home="cmath")
def polar(z: Any, /) -> tuple[float, float]:
    return abs(complex(z)), phase(z)


@defines("rect", home="cmath")
def rect(r: Any, phi: Any, /) -> complex:
    return complex(float(r) * math.cos(phi), float(r) * math.sin(phi))


@defines("isclose", home="cmath")
def isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> bool:
    if rel_tol < 0 or abs_tol < 0:
        raise ValueError("tolerances must be non-negative")
    x, y = complex(a), complex(b)
    if x == y or isinf(x) or isinf(y):
        return x == y
    gap = abs(x - y)
    return bool(gap <= rel_tol * abs(x) or gap <= rel_tol * abs(y) or gap <= abs_tol)
