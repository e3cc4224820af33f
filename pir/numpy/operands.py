"""Arguments as NumPy reads them: nested lists, weak Python numbers, shapes and axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.compose.sizes import Size, all_static, pick
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.types import F64, DType, as_dtype

_NUMBERS = {"b": bool, "i": int, "f": float, "c": complex}


def _holds_values(x: Any) -> bool:
    return isinstance(x, Value) or (isinstance(x, list | tuple) and any(map(_holds_values, x)))


def _in_range(b: Builder, x: Value, dtype: DType) -> Value:
    """A number, in a run where an integer `dtype` can hold it."""
    if dtype.kind not in "iu" or np.can_cast(x.dtype, dtype):
        return x
    x = Value(b, x.ssa).real
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if kind_of(x.dtype) == "f":
        wide = x.astype(F64)
        fits = ((wide > low - 1.0) | (wide == float(low))) & (wide < high + 1.0)
        return b.check(x, fits, f"a float is out of bounds for {dtype}")
    own = np.iinfo(x.dtype)
    fits = (x >= max(low, own.min)) & (x <= min(high, own.max))
    return b.check(x, fits, f"a Python integer is out of bounds for {dtype}")


def as_value(b: Builder, x: Any, dtype: Any = None) -> Value:
    """`np.asarray(x, dtype)`."""
    if isinstance(x, Value):
        x = b.value(x)
        if x.weak and dtype is not None:
            x = _in_range(b, x, as_dtype(dtype))
        x = Value(b, x.ssa)
        return x if dtype is None else x.astype(dtype)
    if _holds_values(x):
        if dtype is not None and as_dtype(dtype).kind == "i":  # here NumPy checks its own scalars too
            x = [_in_range(b, n, as_dtype(dtype)) if isinstance(n, Value) and not n.rank else n for n in x]
        return b.stack([as_value(b, item, dtype) for item in x])
    if isinstance(x, np.ma.MaskedArray):
        raise b.error("pir has no masked arrays")
    return b.value(x, dtype)


def weak_type(x: Any) -> type | None:
    """The type of a Python number, or of a value that stands for one. These adapt to the arrays beside them."""
    if isinstance(x, Value):
        return _NUMBERS[kind_of(x.dtype)] if x.weak else None
    return type(x) if type(x) in _NUMBERS.values() else None


def operand(b: Builder, x: Any) -> Any:
    return x if weak_type(x) else as_value(b, x)


def result_type(b: Builder, *operands: Any) -> DType:
    return np.result_type(*(number() if (number := weak_type(x)) else as_value(b, x).dtype for x in operands))


def promote(b: Builder, *operands: Any) -> list[Value]:
    items = [operand(b, x) for x in operands]
    dtype = result_type(b, *items)
    return [as_value(b, x, dtype) for x in items]


def listed(b: Builder, items: Any) -> list[Value]:
    """A sequence of arrays."""
    if not isinstance(items, Sequence | np.ndarray | Value) or not len(items):
        raise b.error("expected a list or a tuple with at least one array")
    return [as_value(b, x) for x in items]


def size_of(b: Builder, size: Any) -> Size:
    if not isinstance(size, Value):
        return b.integer(size)
    if size.rank:
        raise b.error(f"expected one integer, found a {size.type}")
    size = b.size_value(as_value(b, size))
    return size if size.const is None else int(size.const)


def shape_of(b: Builder, shape: Any) -> list[Size]:
    """A size, or a sequence of sizes."""
    many = isinstance(shape, Sequence) or (isinstance(shape, Value | np.ndarray) and shape.ndim > 0)
    return [size_of(b, size) for size in (shape if many else [shape])]


def broadcast_shape(b: Builder, *shapes: Sequence[Size]) -> list[Size]:
    """What the shapes broadcast to, if they do: `broadcast_to` finds out."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if all_static([size]):
                result[axis] = result[axis] if size == 1 else size
            else:
                result[axis] = pick(b, result[axis] == 1, size, result[axis])
    return result


def flat(b: Builder, x: Value) -> Value:
    return x if x.rank == 1 else x.reshape([math.prod(b.dims(x))])


def on_axis(b: Builder, x: Value, axis: int | None) -> tuple[Value, int]:
    """For functions that work on the flattened array where `axis` is None."""
    return (flat(b, x), 0) if axis is None else (x, b.axis(axis, x.rank))


def of_rank(b: Builder, x: Value, lowest: int, highest: float = math.inf) -> Value:
    if not lowest <= x.rank <= highest:
        wanted = (
            lowest if lowest == highest else f"{lowest} or more" if highest == math.inf else f"{lowest} to {highest}"
        )
        raise b.error(f"expected an array of rank {wanted}, found a {x.type}")
    return x
