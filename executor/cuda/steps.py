"""The steps that come between segments: transfers, a row at a position that the host knows, and reference kernels."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pir.dialects.base import Ints, TensorOp
from pir.dialects.kernel import Array, Kernel
from pir.dialects.sizes import Sizes
from pir.dialects.slicing import IndexOp
from pir.dialects.types import DTYPES, tensor_type
from pir.errors import MemoryLimitError, PirError, RunError
from pir.executor.compile.instructions import OpInstruction
from pir.executor.compile.slots import Slots
from pir.executor.cuda.gpu import MOST_QUEUED, Gpu, Mailbox
from pir.executor.cuda.layout import row_major
from pir.executor.cuda.segments import GpuProgram
from pir.executor.reference.steps import kernel_step
from pir.executor.runtime.frame import Frame, Step
from pir.executor.runtime.memory import HOST, Form


def to_host(instruction: OpInstruction, slots: Slots, program: GpuProgram) -> Step:
    """A kernel writes the few bytes into the mailbox, which spares handing the work over to the copy engine."""
    gpu, check, value = program.gpu, program.check, instruction.outputs[0]
    source, target, releases = slots[instruction.inputs[0]], slots[value], slots.of(instruction.releases)
    dtype, origin = tensor_type(value).dtype, slots.origin(value)

    @functools.lru_cache(4)
    def prepared(shape: Ints, strides: Ints) -> tuple[Form, Any]:
        form = Form(shape, dtype, HOST)
        if form.nbytes > Mailbox.PARCEL_BYTES:
            raise RunError(f"shape {list(shape)} is too long for a list of sizes")
        return form, gpu.copying(shape, row_major(shape, dtype.itemsize), shape, strides, dtype)

    def step(frame: Frame) -> None:
        array, pool = frame.arrays[source], frame.pool
        form, calls = prepared(array.shape, array.strides)
        mailbox, buffer = gpu.mailbox(pool), pool.take(form, origin)
        frame.arrays[target], frame.owners[target] = buffer.array, buffer
        gpu.issue(calls, (0, 0, 0, mailbox.parcel_address, array.data.ptr))
        frame.release(releases)
        gpu.wait()
        buffer.raw[: form.nbytes] = mailbox.parcel[: form.nbytes]
        check(mailbox)

    return step


def to_device(instruction: OpInstruction, slots: Slots, program: GpuProgram) -> Step:
    gpu, value = program.gpu, instruction.outputs[0]
    origin = slots.origin(value)
    source, target, releases = slots[instruction.inputs[0]], slots[value], slots.of(instruction.releases)

    def step(frame: Frame) -> None:
        array = frame.arrays[source]
        buffer = frame.pool.take(Form(array.shape, array.dtype, gpu), origin)
        frame.arrays[target], frame.owners[target] = buffer.array, buffer
        gpu.upload(buffer.array, np.require(array, requirements="C"))
        frame.release(releases)

    return step


def index(instruction: OpInstruction, slots: Slots, gpu: Gpu) -> Step:
    op = instruction.op
    assert isinstance(op, IndexOp)
    (source, position), releases = slots.of(instruction.inputs), slots.of(instruction.releases)
    target, axis = slots[op.result], op.axis

    def step(frame: Frame) -> None:
        array, at = frame.arrays[source], frame.arrays[position].item()
        shape, strides = array.shape, array.strides
        if not 0 <= at < shape[axis]:
            at = Sizes().position(at, shape[axis], "an axis of size")
        owner = frame.owners[target] = frame.owners[source]
        owner.count += 1
        rest = shape[:axis] + shape[axis + 1 :], strides[:axis] + strides[axis + 1 :]
        frame.arrays[target] = gpu.strided(array, at * strides[axis] if array.size else 0, *rest)
        frame.release(releases)

    return step


def reference(instruction: OpInstruction, slots: Slots, gpu: Gpu) -> Step:
    op = instruction.op
    assert isinstance(op, TensorOp)
    kernel = _host_kernel if op.ON_HOST else _reference_kernel
    compute = kernel_step(slots.reference(instruction), op, gpu, functools.partial(kernel, gpu, op))

    def step(frame: Frame) -> None:
        if frame.deadline is not None:
            gpu.pace(frame, MOST_QUEUED)  # nothing says how long CuPy's kernels take
        compute(frame)

    return step


def _host_kernel(gpu: Gpu, op: TensorOp, k: Kernel, *arrays: Any) -> None:
    """Runs on NumPy, with copies of the operands. It waits for the GPU."""
    copies, count = [np.empty(x.shape, x.dtype) for x in arrays], len(op.results)
    for copy, x in zip(copies[count:], arrays[count:], strict=True):
        if x.size:
            gpu.copy(dense := k.scratch(x.shape, x.dtype), x)
            gpu.download(copy, dense)
    op.compute(Kernel(), *copies)
    for copy, out in zip(copies[:count], arrays[:count], strict=True):
        if out.size:
            gpu.upload(out, copy)


def _reference_kernel(gpu: Gpu, op: TensorOp, k: Kernel, *arrays: Any) -> None:
    """Runs on CuPy, whose own temporaries become scratch."""
    refusals: list[PirError] = []

    def allocate(size: int) -> Array:
        try:
            return k.scratch((size,), DTYPES["ui8"])
        except MemoryLimitError as error:  # CuPy may be calling from C++, which an exception must not cross
            refusals.append(error)
            return gpu.allocate(size)

    with gpu.drawing_on(allocate):
        op.compute(k, *arrays)
    if refusals:
        raise refusals[0]
