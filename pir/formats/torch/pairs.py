"""Complex tensors. pir holds one as a real tensor with a last axis of 2, and rules see its two parts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pir.base.dtypes import kind_of
from pir.dialects.building.value import Value
from pir.dialects.types import DType


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    @staticmethod
    def of(pairs: Value) -> Complex:
        return Complex(pairs[..., 0], pairs[..., 1])

    def joined(self) -> Value:
        """The parts may still have to broadcast."""
        b, x, y = self.real.builder, self.real, self.imag.astype(self.real.dtype)
        sizes = b.dims(x + y)
        return b.stack([b.broadcast_to(part, sizes) for part in (x, y)], -1)

    def each(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def astype(self, dtype: DType) -> Complex:
        return self.each(lambda part: part.astype(dtype))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def times(self, other: Complex, product: Callable[[Value, Value], Value] = lambda x, y: x * y) -> Complex:
        """`product` is linear in each of its operands."""
        return Complex(
            product(self.real, other.real) - product(self.imag, other.imag),
            product(self.real, other.imag) + product(self.imag, other.real),
        )


def part_of(x: Any, imaginary: bool) -> Any:
    """One part of an op's argument. What is no tensor stays as it is, and so do indices and sizes."""
    if isinstance(x, list):
        return [part_of(item, imaginary) for item in x]
    if isinstance(x, Complex):
        return x.imag if imaginary else x.real
    return x.builder.zeros_like(x) if imaginary and isinstance(x, Value) and kind_of(x.dtype) == "f" else x
