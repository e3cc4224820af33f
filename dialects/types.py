"""The types of values: MLIR's builtin tensors, and `!pir.array`, a list of them.

Rules read a builtin tensor type through `TensorType`, which gives it in NumPy's terms: `type_of(value)`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import base, eq, irdl_attr_definition
from xdsl.rewriter import Rewriter

from pir.base.dtypes import TABLE, Row, is_bfloat16, named
from pir.base.ports import MAX_RANK as MAX_RANK
from pir.dialects.names import set_name
from pir.dialects.plain import PLAIN, with_plain
from pir.errors import VerifyError

if TYPE_CHECKING:
    from xdsl.parser import AttrParser
    from xdsl.printer import Printer

DType = np.dtype[Any]
Shape = tuple[int | None, ...]
"""None stands for a size that is known only in a run."""

NUMPY_NAMES = {row.short: row.name for row in TABLE.values()}
"""Every dtype: its name in the IR, and in NumPy."""


class _Dtypes(Mapping[str, DType]):
    """A dtype is made only when it is asked for, as bfloat16 needs a slow import."""

    def __getitem__(self, name: str) -> DType:
        return named(NUMPY_NAMES[name])

    def __iter__(self) -> Iterator[str]:
        return iter(NUMPY_NAMES)

    def __len__(self) -> int:
        return len(NUMPY_NAMES)


class _Names(dict[DType, str]):
    def __missing__(self, dtype: DType) -> str:
        if not (is_bfloat16(dtype) and dtype.isnative):
            raise KeyError(dtype)
        return "bf16"


DTYPES = _Dtypes()
DTYPE_NAMES = _Names({DTYPES[name]: name for name in DTYPES if name != "bf16"})
BOOL, I32, I64, F16, F32, F64 = (DTYPES[name] for name in ("i1", "i32", "i64", "f16", "f32", "f64"))
C64, C128 = DTYPES["c64"], DTYPES["c128"]
MAX_ELEMENTS = 1 << 48
"""The most elements that the static sizes of a type in a file may multiply to."""


def _element_type(row: Row) -> Any:
    if row.kind == "c":
        return builtin.ComplexType(_element_type(TABLE[row.part]))
    if row.kind == "u":
        return builtin.IntegerType(8 * named(row.name).itemsize, builtin.Signedness.UNSIGNED)
    return getattr(builtin, row.short)


ELEMENT_TYPES = {row.short: _element_type(row) for row in TABLE.values()}
_ELEMENT_NAMES = {element: name for name, element in ELEMENT_TYPES.items()}


def as_dtype(dtype: Any) -> DType:
    """The supported dtype that `dtype` names, in the machine's byte order."""
    try:
        return DTYPES[DTYPE_NAMES[(named if isinstance(dtype, str) else np.dtype)(dtype).newbyteorder("=")]]
    except (TypeError, KeyError):
        raise VerifyError(f"unsupported dtype {dtype}; pir has {', '.join(NUMPY_NAMES.values())}") from None


def is_supported(dtype: DType) -> bool:
    return dtype.isnative and dtype.name in TABLE


def dtype_of(element: Attribute) -> DType:
    if element not in _ELEMENT_NAMES:
        raise VerifyError(f"unknown element type {element}; there are {', '.join(map(str, _ELEMENT_NAMES))}")
    return DTYPES[_ELEMENT_NAMES[element]]


def element_of(dtype: DType) -> Any:
    return ELEMENT_TYPES[DTYPE_NAMES[dtype]]


class TensorType:
    """A dtype and a shape. Without a shape the rank is unknown, and few ops accept the value."""

    def __init__(self, dtype: DType, shape: Iterable[int | None] | None) -> None:
        self.data: tuple[DType, Shape | None] = dtype, None if shape is None else tuple(shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorType) and self.data == other.data

    def __hash__(self) -> int:
        return hash(self.data)

    @property
    def attribute(self) -> builtin.TensorType[Any] | builtin.UnrankedTensorType[Any]:
        """The builtin type, which is what an SSA value holds."""
        return _builtin_tensor(*self.data)

    @property
    def dtype(self) -> DType:
        return self.data[0]

    @property
    def ranked(self) -> bool:
        return self.data[1] is not None

    @property
    def shape(self) -> Shape:
        if self.data[1] is None:
            raise VerifyError(
                f"the rank of a {self} is unknown, as it is where branches or a loop's trips give different ranks; "
                "make those agree, or give it one with pir.refine or pir.reshape"
            )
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

    __repr__ = __str__


@lru_cache(4096)
def _builtin_tensor(dtype: DType, shape: Shape | None) -> builtin.TensorType[Any] | builtin.UnrankedTensorType[Any]:
    if shape is None:
        return with_plain(builtin.UnrankedTensorType(element_of(dtype)), TensorType(dtype, None))
    sizes = [builtin.DYNAMIC_INDEX if n is None else int(n) for n in shape]
    return with_plain(builtin.TensorType(element_of(dtype), sizes), TensorType(dtype, (n and int(n) for n in shape)))


@irdl_attr_definition
class ArrayType(Data[tuple[DType, TensorType | None]], TypeAttribute):
    """A list of tensors. With a dtype alone it is the type of an empty list, which fits any array of that dtype."""

    name = "pir.array"

    def __init__(self, element: TensorType | DType | tuple[DType, TensorType | None]) -> None:
        """xDSL's parser passes the pair that `parse_parameter` gives."""
        if isinstance(element, TensorType):
            element = element.dtype, element
        super().__init__(element if isinstance(element, tuple) else (element, None))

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

    @property
    def attribute(self) -> ArrayType:
        return self

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[DType, TensorType | None]:
        with parser.in_angle_brackets():
            start, element = parser.pos, parser.parse_type()
            try:
                return cls(_plain_tensor(element) if AnyTensor.verifies(element) else dtype_of(element)).data
            except VerifyError as error:
                parser.raise_error(error.message, start, parser.pos)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_attribute(element_of(self.dtype) if self.empty else self.element.attribute)


Type = TensorType | ArrayType
SIZE = TensorType(I64, ())

# Constraints for IRDL. The dtypes and shapes that an op accepts are checked by its shape rule.
AnyTensor = base(builtin.TensorType) | base(builtin.UnrankedTensorType)
AnyArray = base(ArrayType)
AnyValue = AnyTensor | AnyArray
SizeTensor = eq(SIZE.attribute)


def type_of(value: SSAValue) -> Type:
    try:
        return value.type.__dict__[PLAIN]
    except KeyError:
        return plain_type(value.type)


def tensor_type(value: SSAValue) -> TensorType:
    if not isinstance(type_ := type_of(value), TensorType):
        raise VerifyError(f"expected a tensor, found {type_}")
    return type_


def retype(value: SSAValue, type_: Type) -> SSAValue:
    """Puts a new value of `type_` in the place of `value`, under its name, and gives it."""
    if type_of(value) == type_:
        return value
    hint, new = value.name_hint, Rewriter.replace_value_with_new_type(value, type_.attribute)
    set_name(new, hint)
    return new


def plain_type(attribute: Attribute) -> Type:
    if isinstance(attribute, ArrayType):
        return attribute
    with_plain(attribute, type_ := _plain_tensor(attribute))
    return type_


def _plain_tensor(attribute: Attribute) -> TensorType:
    if isinstance(attribute, builtin.UnrankedTensorType):
        return TensorType(dtype_of(attribute.element_type), None)
    if not isinstance(attribute, builtin.TensorType) or attribute.encoding != builtin.NoneAttr():
        raise VerifyError(f"a value must be a plain tensor or a !pir.array, such as tensor<f32>, not {attribute}")
    shape = [None if n == builtin.DYNAMIC_INDEX else n for n in attribute.get_shape()]
    if len(shape) > MAX_RANK or min(filter(None, shape), default=0) < 0:
        raise VerifyError(f"a shape is at most {MAX_RANK} sizes, none of them negative")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise VerifyError(f"a tensor may have at most {MAX_ELEMENTS:,} elements, which is the limit")
    return TensorType(dtype_of(attribute.element_type), shape)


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
