"""Values that a program carries with it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np
from xdsl.dialects import builtin
from xdsl.dialects.builtin import BytesAttr, DenseIntOrFPElementsAttr, StringAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    base,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    traits_def,
)
from xdsl.traits import (
    ConstantLike,
)

from pir.base.dtypes import kind_of
from pir.dialects.base import Ints, LiteralOp, Setting
from pir.dialects.plain import with_plain
from pir.dialects.settings import ResultType, Strings
from pir.dialects.sizes import Size
from pir.dialects.types import DType, TensorType, Type, tensor_type
from pir.errors import VerifyError

MOST_DENSE = 100
"""xDSL prints more elements in hexadecimal anyway, but slowly, and with a byte for each bool where MLIR reads a bit."""

AnyElements = base(DenseIntOrFPElementsAttr) | base(StringAttr)
"""`dense<...>`; or a string of `0x` and the little-endian bytes, which is exact for every number."""


def elements_attribute(data: bytes, type_: TensorType) -> DenseIntOrFPElementsAttr[Any] | StringAttr:
    tensor = type_.attribute
    if isinstance(tensor, builtin.TensorType) and _prints_exactly(np.frombuffer(data, type_.dtype)):
        return with_plain(DenseIntOrFPElementsAttr(tensor, BytesAttr(data)), data)
    return with_plain(StringAttr(f"0x{data.hex().upper()}"), data)


def _prints_exactly(array: np.ndarray) -> bool:
    """xDSL prints infinities, NaNs and long whole floats as bits that it reads as integers, and takes -0.0 for 0.0."""
    if kind_of(array.dtype) == "c":
        return False
    if kind_of(array.dtype) != "f" or array.size > MOST_DENSE:
        return array.size <= MOST_DENSE
    signed_zero = array.size > 1 and bool(np.signbit(array[array == 0]).any())
    return not signed_zero and all(abs(x) < 1e6 or _is_short(x, array.dtype) for x in array.tolist())


def _is_short(x: float, dtype: DType) -> bool:
    with np.errstate(over="ignore"):
        return math.isfinite(x) and float(dtype.type(f"{x:.5e}")) == x


def elements_bytes(attribute: Attribute, type_: TensorType) -> bytes:
    if isinstance(attribute, DenseIntOrFPElementsAttr):
        if attribute.type != type_.attribute:
            raise VerifyError(f"its value is a {attribute.type}, not a {type_}")
        data = attribute.data.data
    else:
        try:
            data = bytes.fromhex(cast(StringAttr, attribute).data.removeprefix("0x"))
        except ValueError:
            raise VerifyError('its value must be dense<...>, or bytes such as "0x0000803F"') from None
    if len(data) != type_.nbytes:
        raise VerifyError(f"its value has {len(data)} bytes, but a {type_} has {type_.nbytes}")
    return (np.frombuffer(data, np.uint8) != 0).tobytes() if type_.dtype == bool else data  # xDSL's true is 0xFF


def _array(data: bytes, type_: TensorType) -> np.ndarray:
    return np.ndarray(cast(Ints, type_.shape), type_.dtype, data)


_small_elements = lru_cache(1024)(elements_attribute)


class Elements(Setting[bytes]):
    """The bytes of the op's result, in the property `value`."""

    def definition(self) -> Any:
        self.name = "value"
        return prop_def(AnyElements, prop_name=self.name)

    def encode(self, value: Any, settings: Mapping[str, Any]) -> Attribute:
        return (_small_elements if len(value) <= 64 else elements_attribute)(value, settings["type"])

    def decode(self, attribute: Attribute, op: Operation) -> bytes:
        return elements_bytes(attribute, tensor_type(op.results[0]))


class StoredOp(LiteralOp):
    type: Setting[TensorType] = ResultType(TensorType)

    def types(self) -> Sequence[Type]:
        if self.type.size is None:
            raise VerifyError(f"needs a static shape, found {self.type}")
        return [self.type]


@irdl_op_definition
class ConstantOp(StoredOp):
    """A tensor written out in the program."""

    name = "pir.constant"
    traits = traits_def(ConstantLike())
    data: Setting[bytes] = Elements(bytes)

    def types(self) -> Sequence[Type]:
        types = super().types()
        if len(self.data) != self.type.nbytes:
            raise VerifyError(f"its value has {len(self.data)} bytes, but a {self.type} has {self.type.nbytes}")
        return types

    @property
    def array(self) -> np.ndarray:
        return _array(self.data, self.type)

    def number(self) -> Size:
        return int(self.array)


@irdl_op_definition
class WeightOp(StoredOp):
    """A tensor kept outside the program's text, under `key`. A `trainable` one is never folded or repacked.

    An `anonymous` one is only a large constant: users cannot ask for it by its key. A weight from PyTorch may have a `role`:
    "parameter" if it trains though it is assigned, "frozen", "buffer", or "constant" if `state_dict` leaves it out.
    `aliases` are the other names of a tied one. An anonymous one with the role "training" says that the layer in its
    `aliases` is in that mode.
    """

    name = "pir.weight"
    key: Setting[str] = Setting(str)
    trainable: Setting[bool] = Setting(bool, False)
    anonymous: Setting[bool] = Setting(bool, False)
    role: Setting[str] = Setting(str, "")
    aliases: Setting[Strings] = Setting(Strings, ())
    layouts: Setting[Strings] = Setting(Strings, ())
    """Those in which the ops that use this value read the weight. The compiler chooses them for its target."""
    value = opt_prop_def(AnyElements)
    """The elements, in a file in the generic form. In memory they are in the module's `weights`."""

    @property
    def elements(self) -> np.ndarray | None:
        """`value`, as an array."""
        return None if self.value is None else _array(elements_bytes(self.value, self.type), self.type)

    @elements.setter
    def elements(self, array: np.ndarray | None) -> None:
        self.value = None if array is None else elements_attribute(array.tobytes(), self.type)

    def types(self) -> Sequence[Type]:
        types = super().types()
        _ = self.elements
        return types


ANONYMOUS_PREFIX = "constant."
"""Starts the keys that pir makes up for anonymous weights."""


def looks_anonymous(key: str) -> bool:
    """Whether a weight is anonymous, in a stored program that does not say."""
    return key.startswith(ANONYMOUS_PREFIX)


def constant_of(value: SSAValue) -> np.ndarray | None:
    return value.owner.array if isinstance(value.owner, ConstantOp) else None


def is_literal(value: SSAValue) -> bool:
    return isinstance(value.owner, LiteralOp)
