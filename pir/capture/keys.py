"""Hashes and comparisons of numbers and of tuples of numbers, with no branches. The hashes are CPython's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.capture.columns import selected
from pir.capture.objects import Cell, Either, Refusal, Scalar, class_of, is_number, is_numpy_scalar, is_plain, is_tuple
from pir.dialects.bits import BitCastOp
from pir.dialects.building.value import Value
from pir.dialects.types import BOOL, F64, I64

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer

Truth = bool | Value
U64 = np.dtype(np.uint64)
TWO_NANS = "Python asks here whether two NaNs are one object, which a program cannot tell; use math.isnan"
_PRIME = 2**61 - 1
_MULTIPLIERS = 11400714785074694791, 14029467366897019727, 2870177450012600261


def both(x: Truth, y: Truth) -> Truth:
    return y if x is True else x if x is False or y is True else False if y is False else x & y


def either(x: Truth, y: Truth) -> Truth:
    return y if x is False else x if x is True or y is False else True if y is True else x | y


def _options(x: Any) -> tuple[tuple[Any, Any], ...]:
    return x.options if isinstance(x, Either) else ((True, x),)


def _is_real(x: Any) -> bool:
    is_scalar = isinstance(x, Scalar) or is_number(x) or is_numpy_scalar(x)
    return is_scalar and kind_of(np.dtype(class_of(x))) in "biuf"


def _by_dtype(t: Tracer, x: Any) -> Iterator[tuple[Truth, Any]]:
    """The options of `x`, with one value for all the numbers of a dtype."""
    groups: dict[Any, list[tuple[Any, Value]]] = {}
    for flag, option in _options(x):
        if _is_real(option):
            groups.setdefault(t.value(option).dtype, []).append((flag, t.value(option)))
        else:
            yield flag, option
    for group in groups.values():
        is_all = len(group) == len(_options(x))
        yield True if is_all else functools.reduce(either, [flag for flag, _ in group]), selected(t, group)


def check(t: Tracer, key: Any) -> None:
    """That `key` can be one in a hash table."""
    for flag, x in _options(key):
        if is_tuple(x):
            for part in x:
                check(t, part)
        elif isinstance(x, Cell):
            raise TypeError(f"unhashable type: {class_of(x).__name__!r}")
        elif not (_is_real(x) or x is None or type(x) is str):
            raise Refusal(f"beside keys that depend on the data, a {class_of(x).__name__} cannot be a key")
        elif _is_real(x) and kind_of(np.dtype(class_of(x))) == "f":
            is_no_nan = x.value == x.value if isinstance(x, Scalar) else bool(x == x)
            t.require(either(is_no_nan, False if flag is True else ~flag), TWO_NANS)


def hashed(t: Tracer, key: Any) -> Value:
    """`hash(key)`, as a uint64."""
    if is_plain(key):
        return t.value(np.int64(hash(key))).astype(U64)
    if is_tuple(key):
        first, second, start = _MULTIPLIERS
        total = t.value(np.uint64(start))
        for part in key:
            total = total + hashed(t, part) * second
            total = ((total << 31) | (total >> 33)) * first
        total = total + (len(key) ^ start ^ 3527539)
        return t.b.where(total == 2**64 - 1, 1546275796, total)
    options = [(flag, _of_number(t, x) if isinstance(x, Value) else hashed(t, x)) for flag, x in _by_dtype(t, key)]
    return selected(t, options)


def _of_number(t: Tracer, x: Value) -> Value:
    """Its remainder by a prime, so that equal numbers of all types have one hash."""
    b, kind = t.b, kind_of(x.dtype)
    if kind == "f":
        bits = b.emit(BitCastOp, x.astype(F64), to=U64)
        exponent, fraction = ((bits >> 52) & 2047).astype(I64), bits & (2**52 - 1)
        digits = b.where(exponent == 0, fraction, fraction | 2**52)
        turn = ((b.maximum(exponent, 1) - 1075) % 61).astype(U64)
        rest = b.where(exponent == 2047, 314159, ((digits << turn) & _PRIME) | (digits >> (61 - turn)))
    else:
        size = abs(x.astype(I64)).astype(U64) if kind == "i" else x.astype(U64)
        rest = (size & _PRIME) + (size >> 61)
        rest = b.where(rest >= _PRIME, rest - _PRIME, rest)
    if kind in "bu":
        return rest
    return b.where(x < 0, 0 - b.where(rest == 1, 2, rest), rest)


def same(t: Tracer, x: Any, y: Any) -> Truth:
    """Whether two keys are equal."""
    if is_plain(x) and is_plain(y):
        return y in {x}
    if is_tuple(x) and is_tuple(y):
        parts = [same(t, *pair) for pair in zip(x, y, strict=False)]
        return functools.reduce(both, [len(x) == len(y), *parts])
    result: Truth = False
    others = list(_by_dtype(t, y))
    for first_flag, first in _by_dtype(t, x):
        for second_flag, second in others:
            if isinstance(first, Value) and isinstance(second, Value):
                equal: Truth = _equal(first, second)
            elif isinstance(first, Value) or isinstance(second, Value) or is_tuple(first) != is_tuple(second):
                equal = False
            else:
                equal = same(t, first, second)
            result = either(result, both(both(first_flag, second_flag), equal))
    return result


def _equal(x: Value, y: Value) -> Value:
    if x.dtype == y.dtype:
        return x == y
    equal = x.astype(F64) == y.astype(F64)
    whole = [n for n in (x, y) if n.dtype in (I64, U64)]
    return equal & (x.astype(whole[0].dtype) == y.astype(whole[0].dtype)) if whole else equal


def dtypes_in(x: Any) -> set[np.dtype[Any]] | None:
    """Those that a number may have. None if it may be something else."""
    options = [option for _, option in _options(x)]
    return {np.dtype(class_of(option)) for option in options} if all(map(_is_real, options)) else None


def common_dtype(dtypes: set[np.dtype[Any]]) -> np.dtype[Any] | None:
    """One in which numbers of all these compare as they do in their own."""
    if len(dtypes) == 1 or dtypes <= {BOOL, I64, F64}:
        return np.result_type(*dtypes)
    return None


def in_dtype(t: Tracer, x: Any, dtype: np.dtype[Any]) -> Value:
    options = list(_by_dtype(t, x))
    for flag, value in options:
        if value.dtype == I64 and dtype == F64:
            is_exact = (value >= -(2**53)) & (value <= 2**53)
            message = "this integer is too large for a program to compare it with a float exactly"
            t.require(is_exact if flag is True else is_exact | ~flag, message)
    return selected(t, [(flag, value.astype(dtype)) for flag, value in options])


def _pairs(x: Any, y: Any) -> list[tuple[Any, Any, np.dtype[Any]]] | None:
    """The numbers that a comparison goes through, and the dtype for each pair."""
    if type(x) is tuple and type(y) is tuple and len(x) == len(y) > 0:
        parts = list(map(_pairs, x, y))
        return None if None in parts else [pair for part in parts for pair in part or ()]
    first, second = dtypes_in(x), dtypes_in(y)
    dtype = None if first is None or second is None else common_dtype(first | second)
    return None if dtype is None else [(x, y, dtype)]


def compared(t: Tracer, op: Callable[..., Any], x: Any, y: Any) -> Value | None:
    """`op(x, y)` for two numbers, or for tuples of numbers. None for anything else."""
    if (pairs := _pairs(x, y)) is None:
        return None
    values = [(in_dtype(t, first, dtype), in_dtype(t, second, dtype)) for first, second, dtype in pairs]
    for (first, second), pair in zip(values, pairs, strict=True) if type(x) is tuple else ():
        if kind_of(first.dtype) == "f" and pair[0] is not pair[1]:
            t.require((first == first) | (second == second), TWO_NANS)
    result = op(*values[-1])
    if type(x) is tuple and pairs[-1][0] is pairs[-1][1]:
        result = t.value(op(0, 0))
    for (first, second), pair in zip(values[-2::-1], pairs[-2::-1], strict=True):
        if pair[0] is not pair[1]:
            result = t.b.where(first == second, result, op(first, second))
    return result
