"""Finds the step for each instruction that runs on a reference kernel, and stores the ops that they need."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from pir.dialects.array import ArrayOp
from pir.dialects.base import Op, TensorOp, ViewOp, ops_of
from pir.dialects.constant import ConstantOp
from pir.dialects.control import ProgramOp, ReturnOp
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.internal import UnpinOp
from pir.dialects.python import PythonOp
from pir.dialects.slicing import ConcatOp
from pir.dialects.stored import portable
from pir.executor.artifact import Reference
from pir.executor.reference import array_steps, steps
from pir.executor.runtime.device import Device
from pir.executor.runtime.frame import Step
from pir.executor.runtime.memory import Memory
from pir.executor.runtime.python_calls import python_step


def step_for(record: Reference, op: Op, memory: Memory) -> Step:
    if isinstance(op, ArrayOp):
        return array_steps.array_step(record, op, memory)
    if isinstance(op, PythonOp):
        return python_step(record, op.run, Device(), [memory] * len(record.outputs))
    if isinstance(op, UnpinOp):
        return steps.unpin_step(record, op, memory)
    if isinstance(op, ViewOp):
        return steps.view_step(record, op, memory)
    if isinstance(op, ElementwiseOp) and type(op).compute is ElementwiseOp.compute:
        return steps.ufunc_step(record, op, memory)
    if isinstance(op, ConcatOp) and record.grows:
        return steps.growing_step(record, op, memory)
    assert isinstance(op, TensorOp)
    return steps.kernel_step(record, op, memory)


def dump_ops(ops: Sequence[Op]) -> bytes:
    """A portable program of just these ops. Their operands are its inputs, but for the constants, which shape rules read."""
    block = Block()
    for op in ops:
        stand_ins: dict[SSAValue, SSAValue] = {}
        for value in dict.fromkeys(op.operands):
            if isinstance(value.owner, ConstantOp):
                block.add_op(constant := value.owner.clone())
                stand_ins[value] = constant.result
            else:
                stand_ins[value] = block.insert_arg(value.type, len(block.args))
        block.add_op(op.clone(stand_ins))
    block.add_op(ReturnOp.make([], {"names": ()}))
    settings = {"names": tuple(map(str, range(len(block.args)))), "dims": ((),) * len(block.args)}
    return portable.dumps(ProgramOp.make([], settings, blocks=[block]))


def load_ops(data: bytes) -> list[Op]:
    return [op for op in ops_of(portable.loads(data).body)[:-1] if not isinstance(op, ConstantOp)]
