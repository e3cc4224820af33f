"""Numbers whose class depends on the path: `max(x[i], 0.0)`, or a sum that starts as `0`.

Such a number has one value on all paths, in the dtype that arithmetic would give it. Most uses need only that, and no branch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.capture.objects import Array, Either, Scalar, class_of, is_number, is_numpy
from pir.capture.selects import chosen
from pir.dialects.building.value import Value
from pir.dialects.types import F64, I64

if TYPE_CHECKING:
    from pir.capture.heap import Heap

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


@dataclass(frozen=True, eq=False)
class Blend(Either):
    value: Value
    """Whichever option holds, in the dtype of `common_dtype`."""

    def where(self, keeps: Callable[[Any], bool]) -> Any:
        return self if all(keeps(option) for _, option in self.options) else super().where(keeps)


def common_dtype(scalars: Sequence[np.dtype[Any]], numbers: Sequence[Any]) -> np.dtype[Any] | None:
    """That of the one NumPy scalar among the options, or else Python's float, if all of Python's numbers adapt to it.

    Each of `numbers` is the number itself, or its class if only the run knows it.
    """
    classes = [n if isinstance(n, type) else type(n) for n in numbers]
    if len(scalars) > 1 or not (scalars or float in classes):
        return None
    dtype = scalars[0] if scalars else F64
    for number, cls in zip(numbers, classes, strict=True):
        if np.result_type(dtype, cls()) != dtype:
            return None
        if cls is int and kind_of(dtype) in "iu" and dtype != I64:
            if number is int or not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
                return None
    return dtype


def value_of(heap: Heap, x: Any, dtype: np.dtype[Any]) -> Value:
    """A number, or one of several, in `dtype`."""
    if isinstance(x, Blend) and x.value.dtype == dtype:
        return x.value
    if not isinstance(x, Either):
        value = heap.value(x)
        return value.astype(dtype) if value.const is None else heap.b.constant(value.const, dtype)
    result = value_of(heap, x.options[-1][1], dtype)
    for flag, option in x.options[-2::-1]:
        result = chosen(flag, value_of(heap, option, dtype), result)
    return result


def _is_pythons(x: Blend) -> bool:
    return all(is_number(option) for _, option in x.options)


def _dtype_of(x: Any) -> np.dtype[Any] | None:
    if not is_numpy(x):
        return None
    return x.dtype if isinstance(x, Array) else np.dtype(class_of(x))


def beside(x: Any, other: Any) -> Any:
    """`x` as one scalar, if `other` is NumPy's and would turn each option into that anyway."""
    dtype = _dtype_of(other)
    if isinstance(x, Blend) and dtype is not None and dtype == x.value.dtype:
        return Scalar(x.value, False)
    return x


def operands_of(op: Callable[..., Any], x: Any, y: Any) -> tuple[Any, Any]:
    """Operands with the same result, and without options if that can be."""

    def settled(x: Any, other: Any) -> Any:
        if isinstance(x, Blend) and op in _ARITHMETIC and class_of(other) is float and _is_pythons(x):
            return Scalar(x.value, True)
        return beside(x, other)

    return settled(x, y), settled(y, x)


def combined(op: Callable[..., Any], x: Any, y: Any) -> Blend | None:
    """The sum, difference or product of two numbers that are each Python's or NumPy's, if that needs no branch.

    Each flag of the result is then an `and` or an `or` of the operands' own, which the trips of a `prange` loop can reduce.
    """
    if op not in _ARITHMETIC or op is operator.truediv or not (left := _halves(x)) or not (right := _halves(y)):
        return None
    (x_is_pythons, a, x_is_numpys), (y_is_pythons, b, y_is_numpys) = left, right
    dtype = x.value.dtype
    if dtype != y.value.dtype or kind_of(dtype) != "f":
        return None
    is_known = not isinstance(a, Scalar) and not isinstance(b, Scalar)
    rounds_alike = dtype == F64 and float in (class_of(a), class_of(b))
    are_zeros = is_known and class_of(a) is class_of(b) is float and a == b == 0
    if not (rounds_alike or are_zeros):
        return None
    value = op(x.value, y.value)
    pythons = op(a, b) if is_known else Scalar(value, True)
    return Blend(((x_is_pythons & y_is_pythons, pythons), (x_is_numpys | y_is_numpys, Scalar(value, False))), value)


def _halves(x: Any) -> tuple[Value, Any, Value] | None:
    """Of a blend of one Python number and one NumPy scalar: the number's flag, the number, and the scalar's flag."""
    if not isinstance(x, Blend) or sorted(is_number(option) for _, option in x.options) != [False, True]:
        return None
    (is_numpys, _), (is_pythons, number) = sorted(x.options, key=lambda option: is_number(option[1]))
    return is_pythons, number, is_numpys


def as_index(heap: Heap, x: Any) -> Any:
    """In a subscript, Python's ints and NumPy's are the same."""
    if isinstance(x, slice):
        return slice(*as_index(heap, (x.start, x.stop, x.step)))
    if type(x) is tuple:
        return tuple(as_index(heap, entry) for entry in x)
    if isinstance(x, Either) and all(class_of(option) in (int, np.int32, np.int64) for _, option in x.options):
        return Scalar(value_of(heap, x, I64), True)
    return x
