"""Tensor arrays: lists of tensors that pass through If, While and Yield like any other value.

An op that changes an array gives a new array. The executor changes the old one in place when nothing else holds it.
The gradient of an array is an array of the same length, whose elements go in and out through the builder.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    result_def,
    traits_def,
)
from xdsl.traits import (
    NoMemoryEffect,
    Pure,
)

from pir.dialects.base import Op, Setting, check_axis, static_size
from pir.dialects.gradient import Gradients, Part
from pir.dialects.settings import ResultType
from pir.dialects.shape import MeasureOp
from pir.dialects.sizes import UNKNOWN, Sizes, Spec
from pir.dialects.slicing import joined_spec
from pir.dialects.traits import Simplifies
from pir.dialects.types import (
    I64,
    SIZE,
    AnyArray,
    AnyTensor,
    ArrayType,
    SizeTensor,
    TensorType,
    Type,
    join,
    tensor_type,
)
from pir.errors import RunError, VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


class ArrayOp(Op):
    traits = traits_def(NoMemoryEffect())

    @property
    def array_type(self) -> ArrayType:
        if not isinstance(type_ := self.operands[0].type, ArrayType):
            raise VerifyError(f"expected a tensor array, found {type_}")
        return type_


@irdl_op_definition
class ArrayCreateOp(ArrayOp):
    """An empty array of `type`."""

    name = "pir.array_create"
    res = result_def(AnyArray)
    traits = traits_def(Pure())
    type: Setting[ArrayType] = ResultType(ArrayType)

    def types(self) -> Sequence[Type]:
        return [self.type]


@irdl_op_definition
class ArrayLengthOp(ArrayOp, MeasureOp):
    """The number of elements."""

    name = "pir.array_length"
    array = operand_def(AnyArray)
    res = result_def(SizeTensor)
    traits = traits_def(Pure(), Simplifies())

    def types(self) -> Sequence[Type]:
        _ = self.array_type
        return [SIZE]

    def simplify(self, b: Builder, array: Value) -> Value | None:
        return b.constant(0) if isinstance(array.op, ArrayCreateOp) else None


@irdl_op_definition
class ArrayReadOp(ArrayOp):
    """The element at a position. A negative position counts from the end."""

    name = "pir.array_read"
    array = operand_def(AnyArray)
    position = operand_def(SizeTensor)
    res = result_def(AnyTensor)

    def types(self) -> Sequence[Type]:
        static_size(self.operands[1])
        return [self.array_type.element]

    def vjp(self, b: GradientBuilder, g: Value, out: Value, array: Value, index: Value) -> Gradients:
        return [Part(lambda whole: b.update(whole, index, whole[index] + b.stored(g, array)))]


class ArrayEditOp(ArrayOp):
    """An op that puts an element in, takes one out, or both. Operands: the array, any element, any position."""

    def edit(self, items: list[Any], *operands: Any, **_: Any) -> Any:
        """Changes `items`, and gives the element that left it, or None."""
        raise NotImplementedError


class ArrayAddOp(ArrayEditOp):
    res = result_def(AnyArray)

    def types(self) -> Sequence[Type]:
        for position in self.operands[2:]:
            static_size(position)
        if (wider := join(self.array_type, ArrayType(tensor_type(self.operands[1])))) is None:
            raise VerifyError(f"a {self.operands[1].type} cannot go into an {self.array_type}")
        return [wider]


@irdl_op_definition
class ArrayAppendOp(ArrayAddOp):
    """The array with one more element at its end."""

    name = "pir.array_append"
    array = operand_def(AnyArray)
    item = operand_def(AnyTensor)
    traits = traits_def(Pure())

    def edit(self, items: list[Any], item: Any) -> None:
        items.append(item)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, array: Value, x: Value) -> Gradients:
        rest, item = b.pop(g)
        return [rest, b.fetched(item, out, x)]


def array_position(s: Sizes, index: Any, length: Any) -> Any:
    return s.position(index, length, "an array of length")


@irdl_op_definition
class ArrayWriteOp(ArrayAddOp):
    """The array with the element at a position replaced. The position just past the end appends."""

    name = "pir.array_write"
    array = operand_def(AnyArray)
    item = operand_def(AnyTensor)
    position = operand_def(SizeTensor)

    def edit(self, items: list[Any], item: Any, index: int) -> Any:
        if index == len(items):
            return items.append(item)
        index = array_position(Sizes(), index, len(items))
        old, items[index] = items[index], item
        return old

    def vjp(self, b: GradientBuilder, g: Value, out: Value, array: Value, x: Value, index: Value) -> Gradients:
        part = b.fetched(g[index], out, x)
        (rest,) = b.branch(index == b.length(array), lambda: b.pop(g)[:1], lambda: [b.update(g, index, b.blank(out))])
        return [rest, part]


@irdl_op_definition
class ArrayInsertOp(ArrayAddOp):
    """The array with an element put in before a position, which may be the length."""

    name = "pir.array_insert"
    array = operand_def(AnyArray)
    item = operand_def(AnyTensor)
    position = operand_def(SizeTensor)

    def edit(self, items: list[Any], item: Any, index: int) -> None:
        items.insert(index if index == len(items) else array_position(Sizes(), index, len(items)), item)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, array: Value, x: Value, index: Value) -> Gradients:
        rest, item = b.pop(g, b.where(index < 0, index - 1, index))
        return [rest, b.fetched(item, out, x)]


@irdl_op_definition
class ArrayPopOp(ArrayEditOp):
    """The array without the element at a position, by default its last; and that element."""

    name = "pir.array_pop"
    array = operand_def(AnyArray)
    position = opt_operand_def(SizeTensor)
    rest = result_def(AnyArray)
    item = result_def(AnyTensor)

    def types(self) -> Sequence[Type]:
        for position in self.operands[1:]:
            static_size(position)
        return [self.array_type, self.array_type.element]

    def edit(self, items: list[Any], index: int = -1) -> Any:
        return items.pop(array_position(Sizes(), index, len(items)))

    def vjp(
        self, b: GradientBuilder, g_rest: Value, g: Value, rest: Value, x: Value, array: Value, *at: Value
    ) -> Gradients:
        item = b.stored(g, array)
        if not at:
            return [b.append(g_rest, item)]
        return [b.emit(ArrayInsertOp, g_rest, item, b.where(at[0] < 0, at[0] + b.length(g_rest) + 1, at[0]))]


class ArrayJoinOp(ArrayOp):
    """Makes one tensor of all elements. An empty array takes the sizes from its type, and 0 for dynamic ones."""

    array = operand_def(AnyArray)
    res = result_def(AnyTensor)
    STACKS: ClassVar[bool]
    axis: Setting[int] = Setting(int, 0)

    def part(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """The shape that an element has within the result."""
        check_axis(self.axis, len(shape) + self.STACKS)
        return (*shape[: self.axis], *[1] * self.STACKS, *shape[self.axis :])

    def types(self) -> Sequence[Type]:
        element = self.array_type.element
        if not element.ranked:
            return [element]
        shape = list(self.part(Spec.of(element).shape))
        shape[self.axis] = UNKNOWN
        return [Spec(tuple(shape), element.dtype).type()]

    def joined(self, shapes: Sequence[Sequence[int]]) -> Spec:
        result: TensorType = tensor_type(self.result)
        if shapes:
            return joined_spec(Sizes(), [Spec(self.part(shape), result.dtype) for shape in shapes], self.axis)
        if not result.ranked:
            raise RunError("the array is empty, and its type does not give the elements' rank")
        return Spec(tuple(n or 0 for n in result.shape), result.dtype)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, array: Value) -> Gradients:
        if not out.ranked:
            raise VerifyError(f"{self.name} has no gradient where the elements' rank is unknown", self.place)
        piece = self.splitter(b, g, array)
        return b.repeat(
            b.length(array), [b.no_gradients(array)], lambda i, to: [b.append(to, b.stored(piece(i), array))]
        )

    def splitter(self, b: GradientBuilder, g: Value, array: Value) -> Callable[[Value], Value]:
        """From the position of an element, to its part of `g`."""
        raise NotImplementedError


@irdl_op_definition
class ArrayStackOp(ArrayJoinOp):
    """The elements, all of one shape, stacked along a new `axis`."""

    name = "pir.array_stack"
    STACKS = True

    def splitter(self, b: GradientBuilder, g: Value, array: Value) -> Callable[[Value], Value]:
        return lambda i: b.index(g, i, self.axis)


@irdl_op_definition
class ArrayConcatOp(ArrayJoinOp):
    """The elements joined along `axis`."""

    name = "pir.array_concat"
    STACKS = False

    def splitter(self, b: GradientBuilder, g: Value, array: Value) -> Callable[[Value], Value]:
        with b.ahead_of(self):  # so that the sizes are kept, and not the elements
            count = b.length(array)
            (edges,) = b.repeat(
                count,
                [b.zeros([count + 1], I64)],
                lambda i, e: [b.scatter(e, [i + 1], e[i] + b.dim(array[i], self.axis))],
            )
        sizes = self.array_type.element.shape
        return lambda i: b.refine(b.slice(g, {self.axis: slice(edges[i], edges[i + 1])}), sizes)
