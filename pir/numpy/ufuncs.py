"""Ufuncs. NumPy itself chooses the dtypes, so each formula gets its operands in those of NumPy's own loop."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pir.base.dtypes import is_complex, kind_of
from pir.compose import floats
from pir.dialects import elementwise as ew
from pir.dialects import math as ops
from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import BOOL, F32, I64, DType, as_dtype
from pir.numpy.operands import as_value, operand, weak_type
from pir.numpy.table import rule

Formula = Callable[..., Any]


def _op(cls: type[Op]) -> Formula:
    return lambda b, *operands: b.emit(cls, *operands)


def _python(function: Callable[..., Any]) -> Formula:
    return lambda b, *operands: function(*operands)


def _logical(function: Callable[..., Any]) -> Formula:
    return lambda b, *operands: function(*(x.astype(BOOL) for x in operands))


def _on_floats(formula: Formula) -> Formula:
    return lambda b, x: formula(b, x) if kind_of(x.dtype) == "f" else x


def _of_parts(test: Callable[[Value], Value], combine: Callable[..., Any]) -> Formula:
    return lambda b, x: combine(test(x.real), test(x.imag)) if is_complex(x.dtype) else test(x)


def _wide(formula: Formula) -> Formula:
    """For formulas of several steps, which would round at each in float16."""
    return lambda b, *xs: formula(b, *(x.astype(wide_dtype(x.dtype)) for x in xs)).astype(xs[0].dtype)


def _compare(function: Callable[..., Any]) -> Formula:
    def formula(b: Builder, x: Value, y: Value) -> Value:
        if x.dtype == y.dtype:
            return function(x, y)
        unsigned = function(x.astype(np.uint64), y.astype(np.uint64))  # one is an int64, and the other a uint64
        return b.where(x < 0, function(0, 1), unsigned) if x.dtype == I64 else b.where(y < 0, function(1, 0), unsigned)

    return formula


def _power(b: Builder, x: Value, y: Value) -> Value:
    """For an array and the one exponent 0.5, NumPy takes the square root, which differs at -inf and at -0."""
    if not x.rank or y.size != 1 or kind_of(x.dtype) != "f":
        return x**y
    if y.const is None:
        sign = b.where(x == -math.inf, math.nan, b.where(floats.sign_bit(x), b.constant(-1, x.dtype), 1))
        return x**y * b.where(y == 0.5, sign, 1)
    return b.sqrt(x) if y.const == 0.5 and y.rank <= x.rank else x**y


def matmul(b: Builder, x: Value, y: Value) -> Value:
    if not x.rank or not y.rank:
        raise b.error("a matrix product takes no scalars: use *")
    return b.matmul(x.astype(F32), y.astype(F32)) > 0 if x.dtype == y.dtype == BOOL else b.matmul(x, y)


_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}

FORMULAS: dict[str, Formula] = {
    "add": _python(operator.add),
    "subtract": _python(operator.sub),
    "multiply": _python(operator.mul),
    "divide": _python(operator.truediv),
    "floor_divide": _op(ew.FloorDivOp),
    "remainder": _op(ew.ModOp),
    "fmod": _op(ew.RemOp),
    "divmod": _python(divmod),
    "power": _power,
    "float_power": _python(operator.pow),
    "matmul": matmul,
    "negative": _python(operator.neg),
    "positive": _python(operator.pos),
    "conjugate": lambda b, x: x.conjugate(),
    "absolute": lambda b, x: x if x.dtype == BOOL else abs(x),
    "fabs": _python(abs),
    "sign": _op(ew.SignOp),
    "square": lambda b, x: x * x,
    "reciprocal": lambda b, x: b.promoting(ew.DivOp, 1, x),
    "maximum": _op(ew.MaxOp),
    "minimum": _op(ew.MinOp),
    "fmax": floats.larger_number,
    "fmin": floats.smaller_number,
    "floor": _on_floats(_op(ops.FloorOp)),
    "ceil": _on_floats(_op(ops.CeilOp)),
    "rint": _op(ops.RoundOp),
    "trunc": _on_floats(floats.truncate),
    "sqrt": _op(ops.SqrtOp),
    "cbrt": _op(ops.CbrtOp),
    "exp": _op(ops.ExpOp),
    "exp2": lambda b, x: 2**x,
    "expm1": _op(ops.Expm1Op),
    "log": _op(ops.LogOp),
    "log2": _op(ops.Log2Op),
    "log10": _op(ops.Log10Op),
    "log1p": _op(ops.Log1pOp),
    "logaddexp": _wide(floats.log_add_exp),
    "hypot": _op(ops.HypotOp),
    "sin": _op(ops.SinOp),
    "cos": _op(ops.CosOp),
    "tan": _op(ops.TanOp),
    "arcsin": _op(ops.AsinOp),
    "arccos": _op(ops.AcosOp),
    "arctan": _op(ops.AtanOp),
    "arctan2": _op(ops.Atan2Op),
    "sinh": _op(ops.SinhOp),
    "cosh": _op(ops.CoshOp),
    "tanh": _op(ops.TanhOp),
    "arcsinh": _op(ops.AsinhOp),
    "arccosh": _op(ops.AcoshOp),
    "arctanh": _op(ops.AtanhOp),
    **dict.fromkeys(("deg2rad", "radians"), _wide(lambda b, x: x * (math.pi / 180))),
    **dict.fromkeys(("rad2deg", "degrees"), _wide(lambda b, x: x * (180 / math.pi))),
    "copysign": floats.copy_sign,
    "heaviside": lambda b, x, y: b.where(x != x, math.nan, floats.step(b, x, y)),
    "isnan": lambda b, x: x != x,
    "isinf": _of_parts(lambda x: abs(x.floating()) == math.inf, operator.or_),
    "isfinite": _of_parts(lambda x: abs(x.floating()) < math.inf, operator.and_),
    **{name: _compare(function) for name, function in _COMPARISONS.items()},
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": _logical(operator.invert),
    "bitwise_and": _python(operator.and_),
    "bitwise_or": _python(operator.or_),
    "bitwise_xor": _python(operator.xor),
    "invert": _python(operator.invert),
    "left_shift": _python(operator.lshift),
    "right_shift": _python(operator.rshift),
}


def _loop_dtypes(b: Builder, ufunc: np.ufunc, operands: list[Any], dtype: Any) -> tuple[DType, ...]:
    given = [BOOL if weak_type(x) is bool else weak_type(x) or x.dtype for x in operands]
    signature = (None,) * ufunc.nin + (None if dtype is None else as_dtype(dtype),) * ufunc.nout
    try:
        return ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), signature=signature)[: ufunc.nin]
    except TypeError as error:
        raise b.error(f"np.{ufunc.__name__}: {error}") from None


def apply(b: Builder, name: str, *arguments: Any, dtype: Any = None) -> Any:
    ufunc, operands = getattr(np, name), [operand(b, x) for x in arguments]
    if len(operands) != ufunc.nin:
        raise b.error(f"np.{name} takes {ufunc.nin} operands on pir's values, and no `out`")
    if name in _COMPARISONS and all(weak_type(x) is int or as_value(b, x).dtype.kind in "iu" for x in operands):
        if sum(isinstance(x, Value) for x in operands) == 1:  # the operator takes an int of any size
            return _COMPARISONS[name](*(as_value(b, x) if isinstance(x, Value) else x for x in operands))
        operands = [as_value(b, x) for x in operands]
    dtypes = _loop_dtypes(b, ufunc, operands, dtype)
    return FORMULAS[name](b, *(as_value(b, x, to) for x, to in zip(operands, dtypes, strict=True)))


def _enter(name: str) -> None:
    @rule(name)
    def call(b: Builder, *operands: Any, dtype: Any = None) -> Any:
        return apply(b, name, *operands, dtype=dtype)

    def outer(b: Builder, x: Value, y: Value, /, *, dtype: Any = None) -> Any:
        return apply(b, name, b.unsqueeze(x, range(x.rank, x.rank + y.rank)), y, dtype=dtype)

    if getattr(np, name).nin == 2 and name != "matmul":
        rule(f"{name}.outer")(outer)


for _name in FORMULAS:
    _enter(_name)


def single_or_double(b: Builder, x: Value) -> Value:
    if kind_of(x.dtype) != "f" or x.dtype.itemsize < 4:  # SciPy's releases differ in the dtype that they give
        raise b.error(f"SciPy's functions take float32 and float64 values, not a {x.type}: cast it")
    return x
