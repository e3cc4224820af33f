"""The real values that stand for a complex one."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from pir.base.dtypes import complex_dtype, part_dtype
from pir.dialects.array import ArrayCreateOp
from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.complex import FromPairsOp, ToPairsOp
from pir.dialects.types import ArrayType, DType, TensorType, Type
from pir.passes.complex.parts import Parts


def part_type(type_: Type) -> Type:
    return _with_dtype(type_, part_dtype)


def _with_dtype(type_: Type, convert: Callable[[DType], DType]) -> Type:
    dtype = convert(type_.dtype)
    if isinstance(type_, TensorType):
        return TensorType(dtype, type_.shape if type_.ranked else None)
    if type_.empty:
        return ArrayType(dtype)
    return ArrayType(TensorType(dtype, type_.element.shape if type_.element.ranked else None))


def joined(b: Builder, z: Parts) -> Value:
    return b.stack([z.re, z.im], -1)


def separated(pairs: Value) -> Parts:
    return Parts(pairs.builder.index(pairs, 0, -1), pairs.builder.index(pairs, 1, -1))


class Split:
    """A complex value in three forms. One is given, and the others are built when they are asked for, just before `anchor`.

    - `parts` suit arithmetic. They are all that a tensor array has.
    - `pairs` is one real tensor with a last axis of 2. It suits views and updates in place.
    - `whole` is complex still, for the program's edges.
    """

    def __init__(self, b: Builder, anchor: Op, given: Parts | Value) -> None:
        self.b, self.anchor, self.given = b, anchor, given

    @property
    def is_paired(self) -> bool:
        """Whether `pairs` takes no copy."""
        return isinstance(self.given, Value) and isinstance(self.given.type, TensorType)

    @cached_property
    def parts(self) -> Parts:
        if isinstance(self.given, Parts):
            return self.given
        if self.is_paired:
            pairs = self.pairs
            with self.b.ahead_of(self.anchor):
                return separated(pairs)
        with self.b.ahead_of(self.anchor):
            return Parts(*self._mapped([self.given], [part_type(self.given.type)] * 2, self._parts_of))

    def _parts_of(self, whole: Value) -> list[Value]:
        z = separated(self.b.emit(ToPairsOp, whole))
        return [z.re, z.im]

    @cached_property
    def pairs(self) -> Value:
        with self.b.ahead_of(self.anchor):
            if isinstance(self.given, Parts):
                return joined(self.b, self.given)
            return self.b.emit(ToPairsOp, self.given) if self.given.dtype.kind == "c" else self.given

    @cached_property
    def whole(self) -> Value:
        b, given = self.b, self.given
        if isinstance(given, Value) and given.dtype.kind == "c":
            return given
        if isinstance(given, Parts) and isinstance(given.re.type, ArrayType):
            types = [_with_dtype(given.re.type, complex_dtype)]
            with b.ahead_of(self.anchor):
                return self._mapped([given.re, given.im], types, self._whole_of)[0]
        pairs = self.pairs
        with b.ahead_of(self.anchor):
            return b.emit(FromPairsOp, pairs)

    def _whole_of(self, re: Value, im: Value) -> list[Value]:
        return [self.b.emit(FromPairsOp, joined(self.b, Parts(re, im)))]

    def _mapped(self, arrays: list[Value], types: list[Type], convert: Callable[..., list[Value]]) -> list[Value]:
        """Tensor arrays of `types`, with what `convert` makes of the elements of `arrays`."""
        b = self.b
        empties = [b.emit(ArrayCreateOp, type=type_) for type_ in types]
        if isinstance(type_ := arrays[0].type, ArrayType) and type_.empty:
            return empties
        count = b.length(arrays[0])

        def trip(i: Value, *results: Value) -> list[Value]:
            items = convert(*(array[i] for array in arrays))
            return [i + 1 < count, i + 1, *map(b.append, results, items)]

        return b.loop(count > 0, [b.constant(0), *empties], trip)[1:]
