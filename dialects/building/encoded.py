"""An encoded array inside a program that is being built."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pir.dialects.building.value import Value
from pir.dialects.encoded import DecodeOp, EncodedMatMulOp, EncodedRowsOp
from pir.dialects.types import F32, F64
from pir.weights.encoded import EncodedArray
from pir.weights.encodings import Encoding

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder


@dataclass(frozen=True, eq=False)
class EncodedValue:
    """What an `EncodedArray` is to a builder. With `matrix`, it is the one at that position in the stack `blocks`."""

    blocks: Value
    encoding: Encoding
    exact: bool
    transposed: bool = False
    matrix: Value | None = None

    @staticmethod
    def of(b: Builder, array: EncodedArray) -> EncodedValue:
        return EncodedValue(b.fixed(array.blocks), array.encoding, array.exact, array.transposed)

    @property
    def b(self) -> Builder:
        return self.blocks.builder

    @property
    def rank(self) -> int:
        return self.blocks.rank - (self.matrix is not None)

    @property
    def has_rows(self) -> bool:
        """Whether an index on the first axis picks whole blocks."""
        return self.rank > 1 + self.transposed

    @property
    def mT(self) -> EncodedValue:  # noqa: N802
        return replace(self, transposed=not self.transposed)

    def own_blocks(self) -> Value:
        return self.blocks if self.matrix is None else self.blocks[self.matrix]

    def decoded(self) -> Value:
        weights = self.b.emit(DecodeOp, self.own_blocks(), encoding=self.encoding.name)
        return weights.mT if self.transposed else weights

    def part(self, key: Any) -> EncodedValue:
        """What a subscript of the first axis picks, still encoded."""
        if isinstance(key, Value) and not key.rank and self.blocks.rank == 3 and self.matrix is None:
            b, count = self.b, self.b.dims(self.blocks)[0]
            at = b.size_value(key)
            at = b.check(at, (at >= -count) & (at < count), "IndexError: the index of a matrix is out of range")
            return replace(self, matrix=b.where(at < 0, at + count, at))
        return replace(self, blocks=self.own_blocks()[key], matrix=None)

    def rows(self, ids: Value) -> Value:
        """What an integer tensor picks along the first axis, decoded."""
        if self.rank > 2:
            return self.part(ids).decoded()
        return self.b.emit(EncodedRowsOp, self.own_blocks(), self.b.signed(ids), encoding=self.encoding.name)

    def after(self, x: Value) -> Value:
        """`x @ self`."""
        dtype = self.b.promote(x, F32.type(0))[0].dtype
        if not (self.rank == 2 and self.transposed and x.rank and (dtype == F32 or (dtype == F64 and not self.exact))):
            return x @ self.decoded()
        if x.rank == 1:
            return self.after(x[None])[0]
        if dtype == F64:  # it is rounded to bytes in any case; a power of two brings each row into float32's range
            b, x = self.b, x.astype(F64)
            top = b.minimum(b.maximum(abs(x).max(x.rank - 1, keepdims=True), 2.0**-1000), 2.0**1000)
            scale = 2.0 ** b.floor(b.log(top) / math.log(2))
            return self.after((x / scale).astype(F32)).astype(F64) * scale
        weight = [self.blocks] if self.matrix is None else [self.blocks, self.matrix]
        return self.b.emit(EncodedMatMulOp, x.astype(F32), *weight, encoding=self.encoding.name, exact=self.exact)

    def before(self, x: Value) -> Value:
        """`self @ x`."""
        if self.rank != 2 or not x.rank:
            return self.decoded() @ x
        return self.mT.after(x) if x.rank == 1 else self.mT.after(x.mT).mT
