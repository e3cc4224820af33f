"""Arithmetic on Python's numbers, in a run. Where 64 bits would give another answer than Python, the run fails."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.capture.flow import Flow
from pir.capture.objects import Refusal, Scalar, class_of
from pir.dialects.building.value import Value
from pir.dialects.overflow import OverflowsOp
from pir.dialects.types import BOOL, F64, I64

LOWEST = -(2**63)
TOO_LARGE = "this integer does not fit in the 64 bits that a program has for it"
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
BITS = (operator.and_, operator.or_, operator.xor)
DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)


def unary(flow: Flow, op: Callable[..., Any], number: Scalar) -> Scalar:
    x = number.value.astype(I64) if number.cls is bool else number.value
    if number.cls is float and op is operator.invert:
        raise TypeError("bad operand type for unary ~: 'float'")
    if number.cls is int and op in (operator.neg, operator.abs):
        flow.require(x != LOWEST, TOO_LARGE)
    return Scalar(op(x), True)


def binary(flow: Flow, op: Callable[..., Any], left: Any, right: Any) -> Scalar:
    op(*(n.cls(1) if isinstance(n, Scalar) else type(n)(1) for n in (left, right)))  # raises Python's TypeError
    x, y = flow.value(left), flow.value(right)
    if op in BITS and x.dtype == y.dtype == BOOL:
        return Scalar(op(x, y), True)
    if op in DIVISIONS and (isinstance(right, Scalar) or not right):
        flow.require(y.astype(BOOL), "ZeroDivisionError: division by zero")
    inverse = op is operator.pow and not isinstance(right, Scalar) and right < 0
    if F64 not in (x.dtype, y.dtype) and op is not operator.truediv and not inverse:
        return Scalar(_on_integers(flow, op, x.astype(I64), y.astype(I64)), True)
    if op in COMPARISONS:
        for n in (n for n in (x, y) if n.dtype == I64 and (n.const is None or abs(int(n.const)) >= 2**53)):
            exact = (x.astype(F64) != y.astype(F64)) | (abs(n.astype(F64)) < 2.0**53)
            flow.require(exact, "this integer is too large for a program to compare it with a float exactly")
    x, y = x.astype(F64), y.astype(F64)
    result = op(x, y)
    if op is operator.pow:
        message = "this power has no float as its result: it divides by zero, overflows or is complex"
        flow.require(_finite(result) | ~(_finite(x) & _finite(y)), message)
    return Scalar(result, True)


def _finite(x: Value) -> Value:
    return abs(x) < math.inf


def _on_integers(flow: Flow, op: Callable[..., Any], x: Value, y: Value) -> Value:
    if op in (operator.lshift, operator.rshift):
        flow.require(y >= 0, "ValueError: negative shift count")
        y = flow.b.minimum(y, 63)
    elif op is operator.pow and y.const is None:
        flow.require(y >= 0, "a negative power of an int is a float; make the base a float")
    elif op is operator.floordiv and (y.const is None or y.const == -1):
        flow.require((x != LOWEST) | (y != -1), TOO_LARGE)
    result = op(x, y)
    if op in (operator.add, operator.sub, operator.mul):
        flow.require(~flow.b.emit(OverflowsOp, x, y, of=op.__name__), TOO_LARGE)
    elif op is operator.pow and y.const is not None and y.const == 2:
        flow.require(~flow.b.emit(OverflowsOp, x, x, of="mul"), TOO_LARGE)
    elif op is operator.pow:  # a result that has wrapped is off by a multiple of 2**64
        flow.require(abs(op(x.astype(F64), y.astype(F64)) - result.astype(F64)) < 2.0**62, TOO_LARGE)
    elif op is operator.lshift:
        flow.require(((result >> y) == x) & ((y < 63) | (x == 0)), TOO_LARGE)
    return result


def add_with_error(add: Callable[[Any, Any], Any], flow: Flow, total: Any, error: Any, item: Any) -> tuple[Any, Any]:
    """A step of `sum`, which from Python 3.12 on gathers what each addition of its own floats has rounded away."""
    if class_of(total) is not float:
        return add(total, item), error
    if class_of(item) not in (float, int, bool):
        return add(corrected(flow, total, error), item), 0.0
    result = add(total, item)
    if class_of(item) is not float and sys.version_info < (3, 14):
        return result, error
    if not isinstance(result, Scalar):
        lost = (total - result) + item if abs(total) >= abs(item) else (item - result) + total
        return result, add(error, lost)
    x, y, z = (flow.value(n).astype(F64) for n in (total, item, result))
    return result, add(error, Scalar(flow.b.where(abs(x) >= abs(y), (x - z) + y, (y - z) + x), True))


def corrected(flow: Flow, total: Any, error: Any) -> Any:
    if class_of(total) is not float or not (isinstance(error, Scalar) or (error and math.isfinite(error))):
        return total
    if not isinstance(total, Scalar) and not isinstance(error, Scalar):
        return total + error
    x, lost = flow.value(total), flow.value(error)
    return Scalar(flow.b.where((lost != 0) & _finite(lost), x + lost, x), True)


def fitted(flow: Flow, x: Value, dtype: np.dtype[Any]) -> Value:
    """A number in another dtype. As in Python and NumPy, one that an integer dtype cannot hold is an error."""
    if dtype.kind in "iu" and not np.can_cast(x.dtype, dtype):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        wide = x.astype(F64)
        fits = (x >= low) & (x <= high) if kind_of(x.dtype) != "f" else (wide > low - 1.0) & (wide < high + 1.0)
        flow.require(fits, f"this number does not fit in {dtype}")
    return x.astype(dtype)


def of_math(flow: Flow, name: str, operands: list[Value], apply: Callable[[np.ufunc, list[Value]], Value]) -> Scalar:
    """A function of the module `math`."""
    if name in ("floor", "ceil", "trunc") and len(operands) == 1:
        (x,) = operands
        return Scalar(fitted(flow, apply(getattr(np, name), [x]) if kind_of(x.dtype) == "f" else x, I64), True)
    ufunc = getattr(np, name, None)
    if not isinstance(ufunc, np.ufunc) or ufunc.nin != len(operands) or name not in _LIKE_NUMPY:
        raise Refusal(f"math.{name} cannot take these numbers, which only the run knows")
    operands = [x.astype(F64) for x in operands]
    result = apply(ufunc, operands)
    if kind_of(result.dtype) == "f":
        excused = flow.b.value(False)
        for x in operands:
            excused |= (x != x) | (~_finite(x) & (result == result))
        flow.require(_finite(result) | excused, f"math.{name} is outside its domain or its range")
    return Scalar(result, True)


_LIKE_NUMPY = frozenset(
    "sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh pow hypot "
    "fabs copysign isnan isinf isfinite".split()
)
