"""The steps of tensor-array ops."""

from __future__ import annotations

from collections.abc import Callable

from pir.dialects.array import (
    ArrayAddOp,
    ArrayCreateOp,
    ArrayEditOp,
    ArrayJoinOp,
    ArrayLengthOp,
    ArrayReadOp,
    array_position,
)
from pir.dialects.sizes import Sizes
from pir.dialects.slicing import join_into
from pir.dialects.types import I64
from pir.executor.compile.instructions import OpInstruction
from pir.executor.runtime.frame import Frame, Slots, Step
from pir.executor.runtime.memory import Form, Memory
from pir.executor.runtime.values import Owner, TensorArray

Handles = list[tuple[object, Owner]]


def array_step(instruction: OpInstruction, slots: Slots, memory: Memory) -> Step:
    op, inputs = instruction.op, slots.of(instruction.inputs)
    outputs, releases = slots.of(instruction.outputs), slots.of(instruction.releases)
    dies = bool(inputs) and inputs[0] in releases
    scalar = Form((), I64, memory)

    def create(frame: Frame) -> Handles:
        array = TensorArray([])
        return [(array, array)]

    def length(frame: Frame) -> Handles:
        buffer = frame.pool.take(scalar, op.result)
        buffer.array.fill(len(frame.arrays[inputs[0]].items))
        return [(buffer.array, buffer)]

    def read(frame: Frame) -> Handles:
        items = frame.arrays[inputs[0]].items
        item = items[array_position(Sizes(), frame.arrays[inputs[1]].item(), len(items))]
        item[1].count += 1
        return [item]

    def edit(frame: Frame) -> Handles:
        assert isinstance(op, ArrayEditOp)
        array, adds = frame.arrays[inputs[0]], isinstance(op, ArrayAddOp)
        if dies and array.count == 1:
            array.count = 2
        else:
            array = array.copy()
        added = [(frame.arrays[inputs[1]], frame.owners[inputs[1]])] if adds else []
        removed = op.edit(array.items, *added, *(frame.arrays[slot].item() for slot in inputs[1 + adds :]))
        if not adds:
            return [(array, array), removed]
        added[0][1].count += 1
        if removed is not None:
            removed[1].release(frame.pool)
        return [(array, array)]

    def join(frame: Frame) -> Handles:
        assert isinstance(op, ArrayJoinOp)
        parts = [array for array, _ in frame.arrays[inputs[0]].items]
        spec = op.joined([part.shape for part in parts])
        buffer = frame.pool.take(Form(spec.shape, spec.dtype, memory), op.result)
        join_into(
            frame.pool.kernels[memory], buffer.array, [part.reshape(op.part(part.shape)) for part in parts], op.axis
        )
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
