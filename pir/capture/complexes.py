"""Python's complex numbers in a run, and the parts of NumPy's. Where Python raises an error, the run fails."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pir.base.dtypes import is_complex
from pir.capture.flow import Flow
from pir.capture.objects import Array, Scalar, View, class_of, is_number, is_numpy
from pir.dialects.building.value import Value
from pir.dialects.types import BOOL, C128, F64

PARTS = ("real", "imag")
KEEPS_REALS_REAL = sys.version_info >= (3, 14)
"""From then on, `2 * z` only scales each part. Before, it is `(2+0j) * z`, which differs for infinities and signed zeros."""


def _finite(x: Value) -> Value:
    return (abs(x.real) < np.inf) & (abs(x.imag) < np.inf)


def unary(flow: Flow, op: Callable[..., Any], number: Scalar) -> Scalar:
    op(1j)  # raises Python's TypeError
    result = op(number.value)
    if op is operator.abs:
        flow.require((result < np.inf) | ~_finite(number.value), "OverflowError: absolute value too large")
    return Scalar(result, True)


def binary(flow: Flow, op: Callable[..., Any], left: Any, right: Any) -> Scalar:
    """An operator on two of Python's numbers, of which one at least is complex."""
    op(class_of(left)(1), class_of(right)(1))  # raises Python's TypeError
    x, y = (n if is_complex(n.dtype) else n.astype(F64) for n in (flow.value(left), flow.value(right)))
    if op is operator.truediv and (isinstance(right, Scalar) or not right):
        flow.require(y.astype(BOOL), "ZeroDivisionError: complex division by zero")
    if KEEPS_REALS_REAL and (parts := _with_real(op, x, y)) is not None:
        return Scalar(flow.b.complex(*parts), True)
    result = op(x.astype(C128), y.astype(C128))
    if op is operator.pow:
        message = "this power has no complex number as its result: it divides by zero or overflows"
        flow.require(_finite(result) | ~(_finite(x) & _finite(y)), message)
    return Scalar(result, True)


def _with_real(op: Callable[..., Any], x: Value, y: Value) -> tuple[Value, Value] | None:
    """The parts of the result, where one operand is real and that saves work."""
    if not is_complex(y.dtype) and op in (operator.add, operator.sub):
        return op(x.real, y), x.imag
    if not is_complex(y.dtype) and op in (operator.mul, operator.truediv):
        return op(x.real, y), op(x.imag, y)
    if not is_complex(x.dtype) and op in (operator.add, operator.sub):
        return op(x, y.real), y.imag if op is operator.add else -y.imag
    if not is_complex(x.dtype) and op is operator.mul:
        return x * y.real, x * y.imag
    return None


def make(flow: Flow, real: Any = 0, imag: Any = None) -> Scalar:
    """`complex(real, imag)`. Either may be complex itself."""
    x = _one_number(flow, real)
    if imag is None:
        return Scalar(x.astype(C128), True)
    y = _one_number(flow, imag)
    re = x.real - y.imag if is_complex(y.dtype) else x.real
    return Scalar(flow.b.complex(re, y.real + x.imag if is_complex(x.dtype) else y.real), True)


def _one_number(flow: Flow, x: Any) -> Value:
    if not (is_number(x) or is_numpy(x)) or (isinstance(x, Array) and x.ndim):
        raise TypeError(f"expected one number, found a {class_of(x).__name__}")
    value = flow.value(x)
    return value.astype(C128 if is_complex(value.dtype) else F64)


def part(flow: Flow, x: Any, name: str) -> Any:
    """`x.real` or `x.imag`. That of a complex array is a view."""
    if isinstance(x, Scalar):
        value = x.value.astype(np.int64) if x.cls is bool else x.value
        return Scalar(getattr(value, name), x.python)
    if not isinstance(x, Array):
        return getattr(x, name)
    if is_complex(x.dtype):
        return View(x, name, getattr(flow.read(x), name))
    if name == "real":
        return x
    zeros = Array(flow.read(x).imag)
    zeros.pair([flow.frozen("the imaginary part of a real array, which is read-only")])
    return zeros


def writable_part(flow: Flow, x: Array, name: str) -> Any:
    """What an assignment to `x.real` or to `x.imag` fills."""
    if name == "imag" and not is_complex(x.dtype):
        raise TypeError("array does not have imaginary part to set")
    return part(flow, x, name)
