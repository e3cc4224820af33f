"""Elementwise arithmetic, comparisons, logic, casts and activations."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from pir.base.dtypes import finfo, is_half, kind_of
from pir.compose import activations, floats
from pir.dialects import elementwise as ew
from pir.dialects import logic, math
from pir.dialects.base import OPS
from pir.dialects.bits import BitCastOp
from pir.dialects.building.value import Value
from pir.dialects.types import F16, F64, DType
from pir.formats.onnx.items import Item
from pir.formats.onnx.node import Node
from pir.formats.onnx.precision import half_of, marked
from pir.formats.onnx.rules import choice, rule
from pir.formats.onnx.sub_byte import refuse_narrow
from pir.formats.onnx.tensors import dtype_of

_SAME_NAME = (
    "Abs Neg Sign Relu Not Sqrt Exp Log Log1p Expm1 Tanh Sigmoid Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh"
)
_UNARY = {name: OPS[f"pir.{name.lower()}"] for name in _SAME_NAME.split()} | {"BitwiseNot": logic.NotOp}
_BINARY = {
    "Add": ew.AddOp,
    "Sub": ew.SubOp,
    "Mul": ew.MulOp,
    "Div": ew.DivOp,
    "Equal": logic.EqualOp,
    "Less": logic.LessOp,
    "LessOrEqual": logic.LessEqualOp,
    "Greater": logic.GreaterOp,
    "GreaterOrEqual": logic.GreaterEqualOp,
    **dict.fromkeys(("And", "BitwiseAnd"), logic.AndOp),
    **dict.fromkeys(("Or", "BitwiseOr"), logic.OrOp),
    **dict.fromkeys(("Xor", "BitwiseXor"), logic.XorOp),
}
_VARIADIC = {"Max": ew.MaxOp, "Min": ew.MinOp, "Sum": ew.AddOp, "Mean": ew.AddOp}


@rule("Identity", float16="own", sub_byte=True)
def identity(n: Node, x: Item) -> Item:
    return x


@rule(*_UNARY)
def unary(n: Node, x: Value) -> Value:
    return n.b.emit(_UNARY[n.op], x)


@rule("Floor", "Ceil", "Round", float16="exact")
def rounding(n: Node, x: Value) -> Value:
    return n.b.emit(OPS[f"pir.{n.op.lower()}"], x) if kind_of(x.dtype) == "f" else x


@rule("Erf")
def erf(n: Node, x: Value) -> Value:
    return n.b.emit(math.ErfOp, x.floating()).astype(x.dtype)


@rule("Reciprocal")
def reciprocal(n: Node, x: Value) -> Value:
    return 1 / x


@rule(*_BINARY)
def binary(n: Node, x: Value, y: Value) -> Value:
    return n.b.emit(_BINARY[n.op], x, y)


@rule("Max", "Min", float16="exact")
@rule("Sum", "Mean")
def variadic(n: Node, first: Value, *rest: Value) -> Value:
    total = functools.reduce(lambda x, y: n.b.emit(_VARIADIC[n.op], x, y), rest, first)
    return total / (1 + len(rest)) if n.op == "Mean" else total


@rule("Mod")
def mod(n: Node, x: Value, y: Value, *, fmod: int = 0) -> Value:
    return n.b.emit(ew.RemOp if fmod else ew.ModOp, x, y)


@rule("Pow")
def power(n: Node, x: Value, y: Value) -> Value:
    if kind_of(x.dtype) == "f":
        small = y.const is not None and kind_of(y.dtype) != "f" and (abs(y.const.astype(float)) < 2**24).all()
        wide = x.dtype if small else np.result_type(x.dtype, y.dtype)  # so that an odd exponent stays odd
        return (x.astype(wide) ** y.astype(wide)).astype(x.dtype)
    if kind_of(y.dtype) == "f":
        return (x.astype(F64) ** y.astype(F64)).astype(x.dtype)
    if kind_of(x.dtype) == "u":
        return n.b.where((y < 0) & (x != 1), 0, x ** y.astype(x.dtype))
    return floats.power(n.b, x, y.astype(x.dtype))


@rule("BitShift")
def bit_shift(n: Node, x: Value, y: Value, *, direction: str) -> Value:
    left = choice(direction, "direction", "LEFT", "RIGHT") == "LEFT"
    return n.b.emit(logic.ShiftLeftOp if left else logic.ShiftRightOp, x, y)


@rule("Where")
def where(n: Node, condition: Value, x: Value, y: Value) -> Value:
    return n.b.emit(logic.SelectOp, condition, x, y)


@rule("Clip", float16="exact")
def clip(
    n: Node,
    x: Value,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Value:
    if kind_of(x.dtype) == "f" and (
        x.dtype != F16 or n.opset >= 12
    ):  # a bound that is left out is the largest number, and not infinity
        largest = float(finfo(np.float32 if n.opset < 11 and x.dtype == F64 else x.dtype).max)
        min, max = -largest if min is None else min, largest if max is None else max
    return n.b.clip(x, min if low is None else n.scalar(low), max if high is None else n.scalar(high))


@rule("IsNaN")
def is_nan(n: Node, x: Value) -> Value:
    return x != x


@rule("IsInf", float16="own")
def is_inf(n: Node, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = n.branches.declared(x)
    if detect_negative and detect_positive:
        return abs(x) == np.inf
    return x == (np.inf if detect_positive else -np.inf if detect_negative else np.nan)


@rule("Cast", float16="own", sub_byte=True)
def cast(n: Node, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only 8-bit floats."""
    return _cast(x, dtype_of(to))


def _cast(x: Value, dtype: DType) -> Value:
    return x if is_half(dtype) and (half_of(x) or x.dtype) == dtype else marked(x, None).astype(dtype)


@rule("BitCast", float16="own")
def bit_cast(n: Node, x: Value, *, to: int) -> Value:
    x, dtype = n.branches.declared(x), dtype_of(to)
    bits = n.b.emit(
        BitCastOp,
        x.astype(np.uint8) if x.dtype.kind == "b" else x,
        to=np.dtype(np.uint8) if dtype.kind == "b" else dtype,
    )
    return bits.astype(dtype)


@rule("CastLike", float16="own", sub_byte=True)
def cast_like(n: Node, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    refuse_narrow(like)
    return _cast(x, half_of(like) or like.dtype)


_PLAIN = {"Softplus": activations.softplus, "Softsign": activations.softsign, "Mish": activations.mish}
_WITH_ALPHA: dict[str, tuple[Callable[..., Value], float]] = {
    "LeakyRelu": (activations.leaky_relu, 0.01),
    "Elu": (activations.elu, 1.0),
    "Celu": (activations.celu, 1.0),
    "ThresholdedRelu": (activations.thresholded_relu, 1.0),
    "Swish": (activations.swish, 1.0),
}


@rule(*_PLAIN)
def activation(n: Node, x: Value) -> Value:
    return _PLAIN[n.op](n.b, x)


@rule(*_WITH_ALPHA)
def activation_with_alpha(n: Node, x: Value, *, alpha: float | None = None) -> Value:
    function, default = _WITH_ALPHA[n.op]
    return function(n.b, x, default if alpha is None else alpha)


@rule("PRelu")
def prelu(n: Node, x: Value, slope: Value) -> Value:
    return activations.leaky_relu(n.b, x, slope)


@rule("Selu")
def selu(n: Node, x: Value, *, alpha: float = activations.SELU_ALPHA, gamma: float = activations.SELU_SCALE) -> Value:
    return activations.selu(n.b, x, alpha, gamma)


@rule("HardSigmoid")
def hard_sigmoid(n: Node, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activations.hard_sigmoid(n.b, x, alpha, beta)


@rule("HardSwish")
def hard_swish(n: Node, x: Value) -> Value:
    return activations.hard_swish(n.b, x)


@rule("Gelu")
def gelu(n: Node, x: Value, *, approximate: str = "none") -> Value:
    return activations.gelu(n.b, x, choice(approximate, "approximate", "none", "tanh") == "tanh")


@rule("Shrink")
def shrink(n: Node, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return n.b.where(x == x, activations.shrink(n.b, x, lambd, bias), 0).astype(x.dtype)
