"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.compose import floats
from pir.dialects import elementwise
from pir.dialects.base import OPS
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.math import Atan2Op
from pir.dialects.types import I32, DType
from pir.formats.paddle.rules import Node, Scalar, Vector, rule

_CORE_FLOAT_OPS = (
    "exp expm1 log log2 log10 log1p sqrt erf tanh sigmoid sin cos tan asin acos atan sinh cosh asinh acosh atanh"
)

_FLOAT_FUNCTIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "rsqrt": lambda b, x: 1 / b.sqrt(x),
    "reciprocal": lambda b, x: 1 / x,
}


@rule(*_CORE_FLOAT_OPS.split(), *_FLOAT_FUNCTIONS, wide=True)
def float_function(n: Node, x: Value) -> Value:
    x = x if kind_of(x.dtype) == "f" else x.astype(n.declared.dtype)
    return _FLOAT_FUNCTIONS[n.name](n.b, x) if n.name in _FLOAT_FUNCTIONS else n.b.emit(OPS[f"pir.{n.name}"], x)


_ROUNDINGS: dict[str, Callable[[Builder, Value], Value]] = {
    "floor": Builder.floor,
    "ceil": Builder.ceil,
    "rint": Builder.round,
    "trunc": floats.truncate,
}


@rule(*_ROUNDINGS)
def rounding(n: Node, x: Value) -> Value:
    return _ROUNDINGS[n.name](n.b, x) if kind_of(x.dtype) == "f" else x.astype(n.declared.dtype)


@rule("round", wide=True)
def round_(n: Node, x: Value, *, decimals: int = 0) -> Value:
    if kind_of(x.dtype) != "f":
        return x
    return floats.round_to(n.b, x, decimals)


_UNARY: dict[str, Callable[[Builder, Value], Value]] = {
    "abs": Builder.abs,
    "sign": Builder.sign,
    "square": lambda b, x: x * x,
    "isnan": lambda b, x: x != x,
    "isinf": lambda b, x: abs(x.floating()) == math.inf,
    "isfinite": lambda b, x: abs(x.floating()) < math.inf,
    "logical_not": lambda b, x: ~x.astype(bool),
    "bitwise_not": lambda b, x: ~x,
}


@rule(*_UNARY)
def unary(n: Node, x: Value) -> Value:
    return _UNARY[n.name](n.b, x)


def _common(b: Builder, x: Value, y: Value) -> list[Value]:
    """Both in one dtype. Unlike in NumPy, an integer takes the dtype of a float beside it."""
    dtypes = [v.dtype for v in (x, y) if kind_of(v.dtype) == "f"]
    return [x.astype(dtypes[0]), y.astype(dtypes[0])] if len(dtypes) == 1 else b.promote(x, y)


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less_than": operator.lt,
    "less_equal": operator.le,
    "greater_than": operator.gt,
    "greater_equal": operator.ge,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_left_shift": operator.lshift,
}
_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_LOGIC = {"logical_and": operator.and_, "logical_or": operator.or_, "logical_xor": operator.xor}


@rule(*_OPERATORS)
def operation(n: Node, x: Value, y: Value) -> Value:
    return _OPERATORS[n.name](*_common(n.b, x, y))


@rule(*_ARITHMETIC)
def arithmetic(n: Node, x: Value, y: Value) -> Value:
    x, y = _common(n.b, x, y)
    wide = I32 if x.dtype.kind == "b" else x.dtype
    return _ARITHMETIC[n.name](x.astype(wide), y.astype(wide)).astype(x.dtype)


@rule(*_LOGIC)
def logic(n: Node, x: Value, y: Value) -> Value:
    return _LOGIC[n.name](x.astype(bool), y.astype(bool))


@rule("divide")
def divide(n: Node, x: Value, y: Value) -> Value:
    """Integers give a float or a truncated integer, by the version of Paddle: the declared type tells which."""
    return n.b.emit(elementwise.DivOp, x.astype(n.declared.dtype), y.astype(n.declared.dtype))


@rule("bitwise_right_shift")
def right_shift(n: Node, x: Value, y: Value, *, is_arithmetic: bool = True) -> Value:
    dtype = x.dtype if is_arithmetic else np.dtype(f"u{x.dtype.itemsize}")
    return (x.astype(dtype) >> y.astype(dtype)).astype(x.dtype)


_BINARY: dict[str, Callable[[Builder, Value, Value], Value]] = {
    "maximum": Builder.maximum,
    "minimum": Builder.minimum,
    "fmax": floats.larger_number,
    "fmin": floats.smaller_number,
    "copysign": floats.copy_sign,
    "heaviside": floats.step,
    "atan2": lambda b, y, x: b.emit(Atan2Op, y.floating(), x.floating()),
    "elementwise_pow": floats.power,
}


@rule(*_BINARY)
def binary(n: Node, x: Value, y: Value) -> Value:
    return _BINARY[n.name](n.b, *_common(n.b, x, y))


@rule("scale", wide=True)
def scale(n: Node, x: Value, scale: Scalar, *, bias: float = 0.0, bias_after_scale: bool = True) -> Value:
    """Both numbers take the dtype of `x` first, so an integer times 0.5 is 0."""
    dtype = I32 if x.dtype.kind == "b" else x.dtype
    y, factor = x.astype(dtype), n.like(scale, dtype)
    if bias and not bias_after_scale:
        y = y + n.like(bias, dtype)
    if factor.const != 1:
        y = y * factor
    return (y + n.like(bias, dtype) if bias and bias_after_scale else y).astype(x.dtype)


@rule("increment")
def increment(n: Node, x: Value, *, value: float = 1.0) -> Value:
    return x + n.like(value, x.dtype)


@rule("pow", wide=True)
def pow_(n: Node, x: Value, *, y: float = 1.0) -> Value:
    """The exponent takes the dtype of `x` first, so an integer to the power 2.7 is its square."""
    return floats.power(n.b, x, n.like(y, x.dtype))


@rule("clip")
def clip(n: Node, x: Value, min_: Scalar, max_: Scalar) -> Value:
    return n.b.clip(x, n.like(min_, x.dtype), n.like(max_, x.dtype))


@rule("cast")
def cast(n: Node, x: Value, *, dtype: DType) -> Value:
    return x.astype(dtype)


@rule("where")
def where(n: Node, condition: Value, x: Value, y: Value) -> Value:
    return n.b.where(condition.astype(bool), *_common(n.b, x, y))


@rule("masked_fill")
def masked_fill(n: Node, x: Value, mask: Value, value: Value) -> Value:
    return n.b.where(mask.astype(bool), value.astype(x.dtype), x)


@rule("lerp", wide=True)
def lerp(n: Node, x: Value, y: Value, weight: Value) -> Value:
    return floats.interpolate(n.b, x, y, weight)


@rule("add_n", wide=True)
def add_n(n: Node, parts: Vector) -> Value:
    return functools.reduce(operator.add, parts[1:], parts[0])


@rule("logit", wide=True)
def logit(n: Node, x: Value, *, eps: float = 1e-6) -> Value:
    return floats.logit(n.b, x, eps or None)


@rule("isclose", "allclose", wide=True)
def isclose(n: Node, x: Value, y: Value, rtol: Scalar, atol: Scalar, *, equal_nan: bool = False) -> Value:
    gap = abs(x.floating() - y.floating())
    close = (x == y) | ((gap <= atol + rtol * abs(y.floating())) & (gap < math.inf))
    close = close | ((x != x) & (y != y)) if equal_nan else close
    return close.all() if n.name == "allclose" else close


@rule("equal_all")
def equal_all(n: Node, x: Value, y: Value) -> Value:
    b = n.b
    if x.rank != y.rank or any(None not in (p, q) and p != q for p, q in zip(x.shape, y.shape, strict=True)):
        return b.constant(False)
    return b.branch((b.shape(x) == b.shape(y)).all(), lambda: [(x == y).all()], lambda: [False])[0]
