"""The types of values: tensors, and arrays of tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from xdsl.ir import Data, SSAValue, TypeAttribute

from pir.errors import VerifyError

DType = np.dtype[Any]
Shape = tuple[int | None, ...]
"""None stands for a size that is known only in a run."""

DTYPES: dict[str, DType] = {
    "i1": np.dtype(bool),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
BOOL, I32, I64, F16, F32, F64 = (DTYPES[name] for name in ("i1", "i32", "i64", "f16", "f32", "f64"))
MAX_RANK = 32

T = TypeVar("T")


def as_dtype(dtype: Any) -> DType:
    """The supported dtype that `dtype` names, in the machine's byte order."""
    try:
        return DTYPES[DTYPE_NAMES[np.dtype(dtype).newbyteorder("=")]]
    except (TypeError, KeyError):
        raise VerifyError(f"unsupported dtype {dtype}; pir has {', '.join(map(str, DTYPE_NAMES))}") from None


class Payload(Data[T]):
    """An attribute that wraps a Python value. The text format reads and writes these itself."""

    name = "pir.payload"

    @classmethod
    def parse_parameter(cls, parser: Any) -> T:
        raise NotImplementedError("pir's attributes are read by pir.formats.text")

    def print_parameter(self, printer: Any) -> None:
        printer.print_string(f"<{self.data!r}>")


class TensorType(Payload[tuple[DType, Shape | None]], TypeAttribute):
    """A dtype and a shape. Without a shape the rank is unknown, and few ops accept the value."""

    name = "pir.tensor"

    def __init__(self, dtype: DType, shape: Iterable[int | None] | None) -> None:
        super().__init__((dtype, None if shape is None else tuple(shape)))

    @property
    def dtype(self) -> DType:
        return self.data[0]

    @property
    def ranked(self) -> bool:
        return self.data[1] is not None

    @property
    def shape(self) -> Shape:
        if self.data[1] is None:
            raise VerifyError(f"the rank of a {self} is unknown; give it one with pir.refine or pir.reshape")
        return self.data[1]

    @cached_property
    def size(self) -> int | None:
        """The number of elements, where the type fixes it."""
        shape = self.data[1]
        return None if shape is None or None in shape else math.prod(n or 0 for n in shape)

    @property
    def nbytes(self) -> int | None:
        return None if self.size is None else self.size * self.dtype.itemsize

    def __str__(self) -> str:
        sizes = ["?" if n is None else str(n) for n in self.shape] if self.ranked else ["*"]
        return f"tensor<{'x'.join([*sizes, DTYPE_NAMES[self.dtype]])}>"


class ArrayType(Payload[tuple[DType, TensorType | None]], TypeAttribute):
    """A list of tensors. With a dtype alone it is the type of an empty list, which fits any array of that dtype."""

    name = "pir.array"

    def __init__(self, element: TensorType | DType) -> None:
        super().__init__((element.dtype, element) if isinstance(element, TensorType) else (element, None))

    @property
    def dtype(self) -> DType:
        return self.data[0]

    @property
    def empty(self) -> bool:
        return self.data[1] is None

    @property
    def element(self) -> TensorType:
        return self.data[1] or TensorType(self.dtype, None)

    def __str__(self) -> str:
        return f"array<{DTYPE_NAMES[self.dtype] if self.empty else self.element}>"


Type = TensorType | ArrayType
SIZE = TensorType(I64, ())


def type_of(value: SSAValue) -> Type:
    assert isinstance(value.type, TensorType | ArrayType)
    return value.type


def tensor_type(value: SSAValue) -> TensorType:
    if not isinstance(value.type, TensorType):
        raise VerifyError(f"expected a tensor, found {value.type}")
    return value.type


def retype(value: SSAValue, type_: Type) -> None:
    """Changes a value's type where it stands. xDSL's own way makes a new value, which would stale every table."""
    value._type = type_


def join(a: Type, b: Type) -> Type | None:
    """The narrowest type that holds the values of both, or None if their kinds or dtypes differ."""
    if a == b:
        return a
    if a.dtype != b.dtype:
        return None
    if isinstance(a, TensorType) and isinstance(b, TensorType):
        if not (a.ranked and b.ranked and len(a.shape) == len(b.shape)):
            return TensorType(a.dtype, None)
        return TensorType(a.dtype, (m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)))
    if isinstance(a, ArrayType) and isinstance(b, ArrayType):
        if a.empty or b.empty:
            return b if a.empty else a
        element = join(a.element, b.element)
        assert isinstance(element, TensorType)
        return ArrayType(element)
    return None


def accepts(wide: Type, narrow: Type) -> bool:
    """Whether every value of type `narrow` is also of type `wide`."""
    return join(wide, narrow) == wide
