"""A float16 model keeps float32 between its ops, as it does on ONNX Runtime's CPU, where such models are checked.

A value that the model declares float16 is either a float16 tensor, such as an input or a weight, or a `Half`.
Arithmetic widens the first kind where it is used, and gives the second. Outputs are narrowed at the very end.
All that is said of float16, here and in the rules, holds for bfloat16 too.
"""

from __future__ import annotations

from typing import Any

from pir.base.dtypes import is_half
from pir.compose.sizes import for_range
from pir.dialects.array import ArrayCreateOp
from pir.dialects.building.value import Value
from pir.dialects.constant import WeightOp
from pir.dialects.elementwise import CastOp
from pir.dialects.shape import ReshapeToOp
from pir.dialects.types import F32, ArrayType, DType


class Half(Value):
    """A float32 tensor, or an array of them, that the model declares float16."""

    __slots__ = ("declared",)
    declared: DType


def half_of(x: Any) -> DType | None:
    """Float16 or bfloat16, if the model takes `x` for that."""
    return x.dtype if isinstance(x, Value) and is_half(x.dtype) else mark_of(x)


def mark_of(x: Any) -> DType | None:
    return x.declared if isinstance(x, Half) else None


def marked(x: Value, declared: DType | None) -> Value:
    if declared is None or x.dtype != F32:
        return Value(x.builder, x.ssa)
    half = Half(x.builder, x.ssa)
    half.declared = declared
    return half


def like(x: Value, source: Value) -> Value:
    """`x`, which is made of the elements of `source`, with its mark."""
    return marked(x, mark_of(source))


def converted(x: Value, dtype: DType) -> Value:
    """A tensor, or each one in an array, in `dtype`."""
    if not isinstance(x.type, ArrayType):
        return x.astype(dtype) if x.ranked else _cast_any_rank(x, dtype)
    b, element = x.builder, x.type.element
    empty = b.array(dtype, element.shape if element.ranked else None)
    if isinstance(x.op, ArrayCreateOp):
        return empty
    return for_range(b, b.length(x), [empty], lambda i, items: [b.append(items, converted(x[i], dtype))])[0]


def _cast_any_rank(x: Value, dtype: DType) -> Value:
    return x.builder.emit(ReshapeToOp, x.reshape(-1).astype(dtype), x.builder.shape(x))


def before_rounding(x: Value) -> Value:
    """What a Cast made float16 of. Arithmetic reads that, as ONNX Runtime drops such a Cast unless it folds it."""
    return x.source(0) if isinstance(x.op, CastOp) and not isinstance(x.source(0).op, WeightOp) else x
