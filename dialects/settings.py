"""An op's settings: properties that hold MLIR's builtin attributes, and are read as plain Python values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Generic, NamedTuple, Self, TypeVar, overload

import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute, Operation
from xdsl.irdl import AttrConstraint, AttrSetConstraint, base, eq, prop_def

from pir.dialects.plain import PLAIN, with_plain
from pir.dialects.types import (
    ELEMENT_TYPES,
    AnyTensor,
    TensorType,
    dtype_of,
    element_of,
    is_supported,
    plain_type,
    type_of,
)
from pir.errors import VerifyError

T = TypeVar("T")
Ints = tuple[int, ...]
Strings = tuple[str, ...]
REQUIRED: Any = object()


class _Kind(NamedTuple):
    constraint: AttrConstraint[Any]
    encode: Callable[[Any], Attribute]
    decode: Callable[[Any], Any]


def _encode_string(text: str) -> Attribute:
    data = text.encode(errors="surrogatepass")
    return builtin.StringAttr(text) if text.isascii() else builtin.BytesAttr(data)


def _decode_string(attribute: builtin.StringAttr | builtin.BytesAttr) -> str:
    """xDSL prints what is not ASCII with escapes, and reads a string with such escapes as bytes."""
    try:
        return attribute.data if isinstance(attribute.data, str) else attribute.data.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        raise VerifyError(f"the string {attribute} is not in UTF-8") from None


def _list_of(item: _Kind) -> _Kind:
    return _Kind(
        builtin.ArrayAttr.constr(item.constraint),
        lambda values: builtin.ArrayAttr(map(item.encode, values)),
        lambda attribute: tuple(map(item.decode, attribute)),
    )


_STRING = _Kind(base(builtin.StringAttr) | base(builtin.BytesAttr), _encode_string, _decode_string)
_KINDS: dict[Any, _Kind] = {
    bool: _Kind(
        builtin.IntegerAttr.constr(eq(builtin.i1)), builtin.IntegerAttr.from_bool, lambda a: bool(a.value.data)
    ),
    int: _Kind(
        builtin.IntegerAttr.constr(eq(builtin.i64)), lambda n: builtin.IntegerAttr(n, 64), lambda a: a.value.data
    ),
    float: _Kind(base(builtin.FloatAttr), lambda x: builtin.FloatAttr(x, builtin.f64), lambda a: a.value.data),
    str: _STRING,
    Ints: _Kind(
        builtin.DenseArrayBase.constr(eq(builtin.i64)),
        lambda numbers: builtin.DenseArrayBase.from_list(builtin.i64, numbers),
        lambda a: tuple(a.get_values()),
    ),
    Strings: _list_of(_STRING),
    tuple[Strings, ...]: _list_of(_list_of(_STRING)),
    np.dtype: _Kind(AttrSetConstraint(frozenset(ELEMENT_TYPES.values())), element_of, dtype_of),
    TensorType: _Kind(AnyTensor, lambda type_: type_.attribute, plain_type),
}


@lru_cache(1024)
def _attribute(kind: Any, value: Any) -> Attribute:
    return with_plain(_KINDS[kind].encode(value), value)


class Setting(property, Generic[T]):
    """Declares a property of one of the kinds in `_KINDS`.

    With `axis = Setting(int)`, `op.axis` is an int and `op.axis_attr` its `IntegerAttr`, as with MLIR's `getAxis()` and
    `getAxisAttr()`. To IRDL, this object is an ordinary Python property.
    """

    def __init__(self, kind: type[T] | Any, default: T = REQUIRED) -> None:
        self.kind: Any = kind
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        if (definition := self.definition()) is not None:
            setattr(owner, f"{name}_attr", definition)

    def definition(self) -> Any:
        """The property in IRDL."""
        default = None if self.default is REQUIRED else _attribute(self.kind, self.default)
        return prop_def(_KINDS[self.kind].constraint, default, prop_name=self.name)

    @overload  # type: ignore[override]
    def __get__(self, op: None, owner: type) -> Self: ...
    @overload
    def __get__(self, op: Operation, owner: type) -> T: ...
    def __get__(self, op: Operation | None, owner: type) -> Any:
        if op is None:
            return self
        attribute = op.properties[self.name]
        try:
            return attribute.__dict__[PLAIN]
        except KeyError:
            with_plain(attribute, value := self.decode(attribute, op))
            return value

    def __set__(self, op: Operation, value: T) -> None:
        op.properties[self.name] = self.encode(self.check(value), {})

    def encode(self, value: Any, settings: Mapping[str, Any]) -> Attribute:
        cached = self.kind is not float  # 0.0 equals -0.0
        return (_attribute if cached else _attribute.__wrapped__)(self.kind, value)

    def decode(self, attribute: Attribute, op: Operation) -> Any:
        return _KINDS[self.kind].decode(attribute)

    def check(self, value: Any) -> Any:
        kind = self.kind
        if kind is Ints or kind is int:
            numbers = value if kind is Ints else [value]
            if isinstance(numbers, tuple | list) and all(type(n) is int for n in numbers):
                if not all(-(2**63) <= n < 2**63 for n in numbers):
                    raise VerifyError(f"attribute {self.name!r} does not fit in 64 bits")
                return tuple(value) if kind is Ints else value
        elif kind is float and type(value) is int:
            return float(value)
        elif isinstance(value, getattr(kind, "__origin__", kind)) and (kind is not np.dtype or is_supported(value)):
            return value
        wanted = "a list of integers" if kind is Ints else f"of kind {kind.__name__}"
        raise VerifyError(f"attribute {self.name!r} must be {wanted}, not {value!r}")


class ResultType(Setting[T]):
    """The type of the one result of an op that has no operands to infer it from. The result holds it, not a property."""

    def definition(self) -> None:
        return None

    def __get__(self, op: Operation | None, owner: type) -> Any:  # type: ignore[override]
        return self if op is None else type_of(op.results[0])
