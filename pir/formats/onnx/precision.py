"""A float16 model keeps float32 between its ops, as it does on ONNX Runtime's CPU, where such models are checked.

A value that the model declares float16 is either a float16 tensor, such as an input or a weight, or a `Half`.
Arithmetic widens the first kind where it is used, and gives the second. Outputs are narrowed at the very end.
"""

from __future__ import annotations

from typing import Any

from pir.dialects.array import ArrayCreateOp
from pir.dialects.constant import WeightOp
from pir.dialects.elementwise import CastOp
from pir.dialects.shape import ReshapeToOp
from pir.dialects.types import F16, F32, ArrayType, DType
from pir.dialects.value import Value
from pir.formats.compose.sizes import for_range


class Half(Value):
    """A float32 tensor, or an array of them, that the model declares float16."""

    __slots__ = ()


def is_half(x: Any) -> bool:
    """Whether the model takes `x` for float16."""
    return isinstance(x, Half) or (isinstance(x, Value) and x.dtype == F16)


def marked(x: Value, half: bool) -> Value:
    return (Half if half and x.dtype == F32 else Value)(x.builder, x.ssa)


def like(x: Value, source: Value) -> Value:
    """`x`, which is made of the elements of `source`, with its mark."""
    return marked(x, isinstance(source, Half))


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
