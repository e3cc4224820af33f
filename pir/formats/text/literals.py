"""Tensor elements from text, bit for bit."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.base.dtypes import is_complex, kind_of, part_dtype
from pir.dialects.complex import pairs_type
from pir.dialects.types import DType, TensorType
from pir.errors import LoadError
from pir.formats.text.scanner import Bits


def array_of(data: bytes, type_: TensorType) -> np.ndarray:
    return np.frombuffer(data, type_.dtype).reshape([n or 0 for n in type_.shape])


def element_bytes(number: Any, dtype: DType) -> bytes:
    if is_complex(dtype):
        return element_bytes(number, part_dtype(dtype)) + element_bytes(0, part_dtype(dtype))
    if isinstance(number, Bits) and dtype.kind != "b" and number < 256**dtype.itemsize:
        return np.array(int(number), f"u{dtype.itemsize}").tobytes()
    if isinstance(number, float) and kind_of(dtype) != "f" and number.is_integer():
        number = int(number)
    if kind_of(dtype) == "f":
        fits = type(number) in (int, float) and (abs(number) < 2**1023 or isinstance(number, float))
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fits = isinstance(number, int) and low <= number <= high
    if fits:
        with np.errstate(over="ignore"):
            element = np.array(float(number) if kind_of(dtype) == "f" else number, dtype)
        if not np.isinf(element) or abs(number) == np.inf:
            return element.tobytes()
    raise LoadError(f"{number} is not a value of {dtype}")


def literal_bytes(literal: Any, type_: TensorType) -> bytes:
    """The elements of nested lists, which must have the shape of `type_`. A complex one is a list of its two parts."""
    if is_complex(type_.dtype):
        return literal_bytes(literal, pairs_type(type_))
    items = [literal]
    if type_.size == 0 and literal == []:
        return b""
    for size in type_.shape:
        if not all(isinstance(item, list) and len(item) == size for item in items):
            raise LoadError(f"the elements do not have the shape of a {type_}")
        items = [inner for item in items for inner in item]
    if any(isinstance(item, list) for item in items):
        raise LoadError(f"the elements do not have the shape of a {type_}")
    return b"".join(element_bytes(item, type_.dtype) for item in items)
