"""The steps of tensor-array ops."""

from __future__ import annotations

from collections.abc import Callable

from pir.dialects.array import (
    ArrayAddOp,
    ArrayCreateOp,
    ArrayEditOp,
    ArrayJoinOp,
    ArrayLengthOp,
    ArrayOp,
    ArrayReadOp,
    array_position,
)
from pir.dialects.base import Ints
from pir.dialects.sizes import Sizes
from pir.dialects.slicing import join_into
from pir.dialects.types import I64, type_of
from pir.executor.artifact import Reference
from pir.executor.runtime.arrays import new_array
from pir.executor.runtime.frame import Frame, Step
from pir.executor.runtime.memory import Form, Memory
from pir.executor.runtime.values import Owner

Handles = list[tuple[object, Owner]]


def array_step(record: Reference, op: ArrayOp, memory: Memory) -> Step:
    inputs, outputs, releases, origin = record.inputs, record.outputs, record.releases, record.origins[0]
    dies, dtype = bool(inputs) and inputs[0] in releases, type_of(op.result).dtype
    scalar = Form((), I64, memory)

    def create(frame: Frame) -> Handles:
        array = new_array(frame.pool, dtype, memory, origin)
        return [(array, array)]

    def length(frame: Frame) -> Handles:
        buffer = frame.pool.take(scalar, origin)
        buffer.array.fill(len(frame.arrays[inputs[0]]))
        return [(buffer.array, buffer)]

    def read(frame: Frame) -> Handles:
        array = frame.arrays[inputs[0]]
        array.origin = origin
        return [array[array_position(Sizes(), frame.arrays[inputs[1]].item(), len(array))]]

    def edit(frame: Frame) -> Handles:
        assert isinstance(op, ArrayEditOp)
        array, adds = frame.arrays[inputs[0]], isinstance(op, ArrayAddOp)
        if dies and array.count == 1:
            array.count = 2
        else:
            array = array.copy()
        array.origin = origin
        added = [(frame.arrays[inputs[1]], frame.owners[inputs[1]])] if adds else []
        removed = op.edit(array, *added, *(frame.arrays[slot].item() for slot in inputs[1 + adds :]))
        if not adds:
            return [(array, array), removed]
        if removed is not None:
            removed[1].release(frame.pool)
        return [(array, array)]

    def join(frame: Frame) -> Handles:
        assert isinstance(op, ArrayJoinOp)
        array, shapes, total, start = frame.arrays[inputs[0]], dict[Ints, Ints](), 0, 0
        for tensor in array.tensors():  # no list of them is made: it would cost more than a long array itself
            shapes[tensor.shape] = shape = shapes.get(tensor.shape) or op.part(tensor.shape)
            total += shape[op.axis]
        shape = op.joined(list(shapes)).shape
        buffer = frame.pool.take(Form((*shape[: op.axis], total, *shape[op.axis + 1 :]), dtype, memory), origin)
        for tensor in array.tensors():
            part = tensor.reshape(shapes[tensor.shape])
            join_into(frame.pool.kernels[memory], buffer.array, [part], op.axis, start)
            start += part.shape[op.axis]
        return [(buffer.array, buffer)]

    actions: dict[type, Callable[[Frame], Handles]] = {
        ArrayCreateOp: create,
        ArrayLengthOp: length,
        ArrayReadOp: read,
        ArrayEditOp: edit,
        ArrayJoinOp: join,
    }
    action = next(action for kind, action in actions.items() if isinstance(op, kind))

    def step(frame: Frame) -> None:
        for slot, (array, owner) in zip(outputs, action(frame), strict=True):
            frame.arrays[slot], frame.owners[slot] = array, owner
        frame.release(releases)

    return step
