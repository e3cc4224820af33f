"""Tensor arrays in native code. `array_rules` says how they are stored and changed."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from pir.base.ownership import MOST_BYTES
from pir.dialects.array import (
    ArrayAddOp,
    ArrayCreateOp,
    ArrayEditOp,
    ArrayInsertOp,
    ArrayJoinOp,
    ArrayLengthOp,
    ArrayOp,
    ArrayPopOp,
    ArrayReadOp,
    array_position,
)
from pir.dialects.sizes import Spec, dense_strides
from pir.dialects.types import ArrayType, TensorType, tensor_type
from pir.executor.abi import Header
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.kernels import moves
from pir.executor.compile.cpu.llvm.code import Int, Val
from pir.executor.compile.cpu.ops.values import ValueEmitter
from pir.executor.compile.cpu.support.arrays import ArrayWriter
from pir.executor.compile.instructions import OpInstruction
from pir.executor.runtime import array_rules as rules


def element_type(array: SSAValue) -> TensorType:
    assert isinstance(array.type, ArrayType)
    return array.type.element


def _writer(e: Emitter, value: SSAValue) -> ArrayWriter:
    return ArrayWriter(e.f, e.context, e.origin(value), lambda header: e.fail_if(header == 0))


def create(e: Emitter, value: SSAValue) -> Val:
    return rules.create(_writer(e, value))


def length(array: Val) -> Val:
    return array.f.value(rules.table_of(array).length)


def _width(type_: TensorType) -> int:
    return rules.entry_width(len(type_.shape), type_.dtype)


def _entry(array: Val, index: Int, type_: TensorType) -> Val:
    return rules.entry_of(array, index, _width(type_))


def _element(e: Emitter, entry: Val, type_: TensorType) -> Operand:
    """The element, with the array's own reference."""
    if _width(type_) == 1:
        return e.f.load(entry, type_.dtype)
    shape = tuple(rules.size_of(entry, axis) if size is None else size for axis, size in enumerate(type_.shape))
    fields = entry.record(rules.Entry)
    return Tensor(fields.data, shape, dense_strides(shape), type_.dtype, fields.block)


def read(e: Emitter, array: Val, index: Int, type_: TensorType) -> Operand:
    x = _element(e, _entry(array, array_position(e, index, length(array)), type_), type_)
    return e.retain(x) if isinstance(x, Tensor) else x


def put(e: Emitter, array: Val, x: Operand, index: Int | None, inserts: bool, value: SSAValue) -> Val:
    """Takes over a reference to `array` and one to `x`, which is row-major. Without `index`, it appends."""
    f, count, writer = e.f, length(array), _writer(e, value)
    e.allocates_dynamically = True

    def anywhere() -> Val:
        position: Int = count
        grows: Int = True
        if index is not None:
            position = f.branch(index == count, lambda: count, lambda: array_position(e, index, count))
            grows = inserts or position == count
        if isinstance(x, Tensor):
            return rules.put(writer, array, position, grows, [e.owner_of(x), x.data, *x.shape], x.dtype.itemsize)
        result = writer.opening(array, position, grows)
        rules.entry_of(result, position, 1)[0] = x
        return result

    if isinstance(x, Tensor) or inserts:
        return anywhere()

    def in_place() -> Val:
        rules.entry_of(array, count if index is None else index, 1)[0] = x
        if index is None:
            table = rules.table_of(array)
            table.length, table.width = count + 1, 1
        return array

    fits = rules.has_room(array) if index is None else (array.record(Header).count == 1) & f.is_below(index, count)
    return f.branch(fits, in_place, anywhere, likely=True)


def pop(e: Emitter, array: Val, index: Int, value: SSAValue) -> tuple[Val, Operand]:
    """Takes over a reference to `array`. Its reference to the element moves to the caller."""
    type_, index = element_type(value), array_position(e, index, length(array))
    width = _width(type_)
    return rules.remove(_writer(e, value), array, index, width, lambda entry: _element(e, entry, type_))


def join(e: Emitter, op: ArrayJoinOp, array: Val) -> Tensor:
    f, type_, count, axis = e.f, element_type(op.operands[0]), length(array), op.axis
    result = tensor_type(op.result)

    def part(index: Int) -> tuple[Operand, Sequence[Int]]:
        x = _element(e, _entry(array, index, type_), type_)
        shape = op.part(x.shape if isinstance(x, Tensor) else ())
        return x.view(0, shape, dense_strides(shape)) if isinstance(x, Tensor) else x, shape

    first = f.branch(count > 0, lambda: part(0)[1], lambda: op.part([size or 0 for size in type_.shape]))

    def measure(index: Val, total: Int) -> Int:
        shape = part(index)[1]
        for i, size in enumerate(shape):
            if i != axis:
                e.same(first[i], size, "cannot join shapes {} and {} along axis {}", first, shape, axis)
        return f.min(total + shape[axis], 2 * MOST_BYTES)

    shape = (*first[:axis], f.loop(0, count, measure, 0), *first[axis + 1 :])
    out = e.pooled(Spec(e.canonical(op.result, shape), result.dtype), op.result)

    def place(index: Val, start: Int) -> Int:
        x, shape = part(index)
        moves.join(e, out, [x], axis, start)
        return start + shape[axis]

    f.loop(0, count, place, 0)
    e.spend(32 * count)
    return out


def tensor_array(e: ValueEmitter, op: ArrayOp, instruction: OpInstruction) -> Sequence[Operand]:
    if isinstance(op, ArrayCreateOp):
        return [create(e, op.result)]
    changes = isinstance(op, ArrayEditOp)
    position = next(map(e.size, op.operands[2 if isinstance(op, ArrayAddOp) else 1 :]), None)
    items = e.reference(op.operands[0], instruction.releases) if changes else e.get(op.operands[0])
    assert isinstance(items, Val)
    if isinstance(op, ArrayLengthOp):
        return [length(items)]
    if isinstance(op, ArrayReadOp):
        assert position is not None
        return [read(e, items, position, op.array_type.element)]
    if isinstance(op, ArrayJoinOp):
        return [join(e, op, items)]
    if isinstance(op, ArrayPopOp):
        return pop(e, items, -1 if position is None else position, op.result)
    source = op.operands[1]
    x = e.reference(source, instruction.releases)
    if tensor_type(source).shape:
        x = moves.row_major(e, e.boxed(x, source), source)
    return [put(e, items, x, position, isinstance(op, ArrayInsertOp), op.result)]
