"""Tensor arrays in native code. `array_rules` says how they are stored and changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from pir.base.ownership import MOST_BYTES
from pir.dialects.array import ArrayJoinOp, array_position
from pir.dialects.sizes import Spec, dense_strides
from pir.dialects.types import ArrayType, TensorType, tensor_type
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.kernels import moves
from pir.executor.compile.cpu.llvm.code import Int, Val
from pir.executor.compile.cpu.support.arrays import ArrayWriter
from pir.executor.runtime import array_rules as rules


def element_type(array: SSAValue) -> TensorType:
    assert isinstance(array.type, ArrayType)
    return array.type.element


def _writer(e: Emitter, value: SSAValue) -> ArrayWriter:
    return ArrayWriter(e.f, e.context, e.origin(value), lambda header: e.fail_if(header == 0))


def create(e: Emitter, value: SSAValue) -> Val:
    return rules.create(_writer(e, value))


def length(array: Val) -> Val:
    return rules.table_of(array)[rules.LENGTH]


def _entry(array: Val, index: Int, type_: TensorType) -> Val:
    return rules.entry_of(array, index, rules.entry_width(len(type_.shape)))


def _element(e: Emitter, entry: Val, type_: TensorType) -> Operand:
    """The element, with the array's own reference."""
    if not type_.shape:
        return e.f.load(entry, type_.dtype)
    shape = tuple(entry[rules.SIZES + axis] if size is None else size for axis, size in enumerate(type_.shape))
    return Tensor(entry.pointer(rules.ADDRESS), shape, dense_strides(shape), type_.dtype, entry.pointer(rules.BLOCK))


def read(e: Emitter, array: Val, index: Int, type_: TensorType) -> Operand:
    x = _element(e, _entry(array, array_position(e, index, length(array)), type_), type_)
    return e.retain(x) if isinstance(x, Tensor) else x


def put(e: Emitter, array: Val, x: Operand, index: Int | None, inserts: bool, value: SSAValue) -> Val:
    """Takes over a reference to `array` and one to `x`, which is row-major. Without `index`, it appends."""
    count, grows = length(array), True
    if index is not None:
        index = e.f.branch(index == count, lambda: count, lambda: array_position(e, index, count))
        grows = inserts or index == count
    words = [x] if isinstance(x, Val) else [e.owner_of(x), x.data, *x.shape]
    e.allocates_dynamically = True
    return rules.put(_writer(e, value), array, count if index is None else index, grows, words, x.dtype.itemsize)


def pop(e: Emitter, array: Val, index: Int, value: SSAValue) -> tuple[Val, Operand]:
    """Takes over a reference to `array`. Its reference to the element moves to the caller."""
    type_, index = element_type(value), array_position(e, index, length(array))
    width = rules.entry_width(len(type_.shape))
    return rules.remove(_writer(e, value), array, index, width, lambda entry: _element(e, entry, type_))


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
        return f.min(total + shape[axis], 2 * MOST_BYTES)

    shape = (*first[:axis], f.loop(0, count, measure, 0), *first[axis + 1 :])
    out = e.pooled(Spec(e.canonical(op.result, shape), result.dtype), op.result)

    def place(index: Val, start: Any) -> Any:
        x, shape = part(index)
        moves.join(e, out, [x], axis, start)
        return start + shape[axis]

    f.loop(0, count, place, 0)
    e.spend(32 * count)
    return out
