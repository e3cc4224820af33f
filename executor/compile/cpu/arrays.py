"""Tensor arrays in native code. An array is one pool block, laid out as `ArrayData`, and is known by its header."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from pir.dialects.array import ArrayJoinOp, array_position
from pir.dialects.sizes import Spec, dense_strides
from pir.dialects.types import ArrayType, TensorType, tensor_type
from pir.executor.compile.cpu import moves
from pir.executor.compile.cpu.code import PTR, WORD, Int, Val
from pir.executor.compile.cpu.emitter import Emitter
from pir.executor.compile.cpu.tensor import Operand, Tensor
from pir.executor.runtime.cpu.layout import ArrayData, Header, entry_words


def element_type(array: SSAValue) -> TensorType:
    assert isinstance(array.type, ArrayType)
    return array.type.element


def create(e: Emitter, value: SSAValue) -> Val:
    array = e.take(ArrayData.ENTRIES * WORD, value)
    data = array.pointer(Header.DATA)
    data[ArrayData.LENGTH] = data[ArrayData.ENTRY_WORDS] = 0
    return array


def length(array: Val) -> Val:
    return array.pointer(Header.DATA)[ArrayData.LENGTH]


def _entry(array: Val, index: Int, type_: TensorType) -> Val:
    return array.pointer(Header.DATA).at(ArrayData.ENTRIES + index * entry_words(len(type_.shape)))


def _element(e: Emitter, entry: Val, type_: TensorType) -> Operand:
    """The element, with the array's own reference."""
    if not type_.shape:
        return e.f.load(entry, type_.dtype)
    shape = tuple(entry[2 + axis] if size is None else size for axis, size in enumerate(type_.shape))
    return Tensor(entry.pointer(1), shape, dense_strides(shape), type_.dtype, entry.pointer(0))


def read(e: Emitter, array: Val, index: Int, type_: TensorType) -> Operand:
    x = _element(e, _entry(array, array_position(e, index, length(array)), type_), type_)
    return e.retain(x) if isinstance(x, Tensor) else x


def _owned(e: Emitter, array: Val, extra_words: int, value: SSAValue) -> Val:
    owned = e.f.call("pir_own_array", PTR, e.context, array, extra_words, e.origin(value))
    e.fail_if(owned == 0)
    return owned


def write(e: Emitter, array: Val, x: Operand, index: Int | None, value: SSAValue) -> Val:
    """Takes over a reference to `array` and one to `x`, which is row-major. Without `index`, it appends."""
    f, type_, count = e.f, element_type(value), length(array)
    words = entry_words(len(type_.shape))
    if index is not None:
        index = f.branch(index == count, lambda: count, lambda: array_position(e, index, count))
    array = _owned(e, array, words, value)
    entry, data = _entry(array, count if index is None else index, type_), array.pointer(Header.DATA)
    if index is not None and type_.shape:
        with f.when(index < count):
            f.call("pir_release", None, e.context, entry.pointer(0))
    data[ArrayData.LENGTH], data[ArrayData.ENTRY_WORDS] = count + 1 if index is None else f.max(count, index + 1), words
    for word, item in enumerate([x] if isinstance(x, Val) else [e.owner_of(x), x.data, *x.shape]):
        entry[word] = item
    e.allocates_dynamically = True
    return array


def pop(e: Emitter, array: Val, value: SSAValue) -> tuple[Val, Operand]:
    """Takes over a reference to `array`. Its reference to the last element moves to the caller."""
    type_, last = element_type(value), array_position(e, -1, length(array))
    array = _owned(e, array, 0, value)
    array.pointer(Header.DATA)[ArrayData.LENGTH] = last
    return array, _element(e, _entry(array, last, type_), type_)


def join(e: Emitter, op: ArrayJoinOp, array: Val) -> Tensor:
    f, type_, count, axis = e.f, element_type(op.operands[0]), length(array), op.axis
    result = tensor_type(op.result)

    def part(index: Int) -> tuple[Operand, Sequence[Int]]:
        x = _element(e, _entry(array, index, type_), type_)
        shape = op.part(x.shape if isinstance(x, Tensor) else ())
        return x.view(0, shape, dense_strides(shape)) if isinstance(x, Tensor) else x, shape

    first = f.branch(count > 0, lambda: part(0)[1], lambda: op.part([size or 0 for size in type_.shape]))

    def measure(index: Val, total: Any) -> Any:
        shape = part(index)[1]
        for i, size in enumerate(shape):
            if i != axis:
                e.same(first[i], size, "cannot join shapes {} and {} along axis {}", first, shape, axis)
        return total + shape[axis]

    shape = (*first[:axis], f.loop(0, count, measure, 0), *first[axis + 1 :])
    out = e.pooled(Spec(e.canonical(op.result, shape), result.dtype), op.result)

    def place(index: Val, start: Any) -> Any:
        x, shape = part(index)
        moves.join(e, out, [x], axis, start)
        return start + shape[axis]

    f.loop(0, count, place, 0)
    e.poll(32 * count + e.product(out.shape))
    return out
