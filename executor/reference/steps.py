"""The steps of tensor ops: find the shapes, find the memory, call the kernel, release."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

from pir.base.ownership import may_grow_into, may_take_over, pins, spare_length
from pir.dialects.base import TensorOp, ViewOp
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.internal import UnpinOp
from pir.dialects.kernel import Array, Kernel
from pir.dialects.slicing import ConcatOp, join_into
from pir.dialects.types import tensor_type
from pir.errors import MemoryLimitError
from pir.executor.artifact import Reference
from pir.executor.runtime.frame import Frame, Step
from pir.executor.runtime.memory import Form, Memory, shared_form
from pir.executor.runtime.values import Buffer

Compute = Callable[..., None]
"""A kernel, called as `TensorOp.compute` is."""


def _reader(op: TensorOp, inputs: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Reads an op's arguments from the slots: arrays, and then sizes as ints."""
    tensors, sizes = inputs[: op.tensor_count], inputs[op.tensor_count :]
    if sizes or not tensors:
        return lambda arrays: [arrays[slot] for slot in tensors] + [arrays[slot].item() for slot in sizes]
    return itemgetter(*tensors) if len(tensors) > 1 else itemgetter(slice(tensors[0], tensors[0] + 1))


class _Forms:
    """The forms of an op's results. They are worked out again only when the shapes or sizes differ from last time."""

    def __init__(self, op: TensorOp, memory: Memory) -> None:
        self.op, self.memory, self.count = op, memory, op.tensor_count
        self.last: tuple[Any, list[Form]] = (None, [])
        types = [tensor_type(value) for value in op.results]
        self.static = None
        """The forms, if no run can change them or fail their checks."""
        if all(type_.size is not None for type_ in types) and not op.can_fail():
            with suppress(MemoryLimitError):  # a shape that is too large fails only a run that gets here
                self.static = [shared_form(type_.shape, type_.dtype, memory) for type_ in types]

    def __call__(self, k: Kernel, arguments: Sequence[Any]) -> list[Form]:
        if self.count == len(arguments):
            key = [x.shape for x in arguments]
        else:
            key = [x.shape for x in arguments[: self.count]] + [*arguments[self.count :]]
        last_key, forms = self.last  # one tuple, since threads share it
        if key != last_key:
            forms = [shared_form(spec.shape, spec.dtype, self.memory) for spec in self.op.run_specs(k, *arguments)]
            self.last = (None if self.op.SIZED_BY_DATA else key, forms)
        return forms


def may_overwrite(array: Array, owner: Any, form: Form) -> bool:
    """Whether a dying operand can be the result: nothing else holds its buffer, and its layout is the result's."""
    fits = owner.count == 1 and array.shape == form.shape and may_take_over(owner.size, form.nbytes)
    return bool(fits and array.flags.c_contiguous and form.nbytes > 0)


def kernel_step(record: Reference, op: TensorOp, memory: Memory, compute: Compute | None = None) -> Step:
    """Runs `compute`, by default the op's reference kernel, into results that are new or taken over from operands."""
    read, forms_for, releases = _reader(op, record.inputs), _Forms(op, memory), record.releases
    kernel, static = compute or op.compute, forms_for.static
    results = list(zip(record.origins, record.outputs, record.reuses, strict=True))
    (origin, target, reuses), *others = results

    def claim(frame: Frame, form: Form, value: Any, slot: int, candidates: Sequence[int]) -> Array:
        arrays, owners = frame.arrays, frame.owners
        for source in candidates:
            if may_overwrite(arrays[source], owners[source], form):
                out, buffer = arrays[source], owners[source]
                buffer.count, buffer.origin = 2, value
                break
        else:
            buffer = frame.pool.take(form, value)
            out = buffer.array
        arrays[slot], owners[slot] = out, buffer
        return out

    def step(frame: Frame) -> None:
        pool, arrays, owners = frame.pool, frame.arrays, frame.owners
        k, arguments = pool.kernels[memory], read(arrays)
        forms = static or forms_for(k, arguments)
        pool.origin = origin
        if others:
            kernel(k, *[claim(frame, form, *result) for form, result in zip(forms, results, strict=True)], *arguments)
        elif reuses:
            kernel(k, claim(frame, forms[0], origin, target, reuses), *arguments)
        else:
            buffer = owners[target] = pool.take(forms[0], origin)
            out = arrays[target] = buffer.array
            kernel(k, out, *arguments)
        if pool.scratch:
            pool.drop_scratch()
        frame.release(releases)

    return step


def ufunc_step(record: Reference, op: ElementwiseOp, memory: Memory) -> Step:
    """`kernel_step` for an op that is one ufunc. Most instructions are, so this is written for speed."""
    ufunc, forms_for, origin = getattr(memory.xp, op.UFUNC), _Forms(op, memory), record.origins[0]
    first, second, target = record.inputs[0], record.inputs[-1], record.outputs[0]
    reuses, releases, binary = record.reuses[0], record.releases, len(record.inputs) == 2
    static = forms_for.static[0] if forms_for.static else None
    last: tuple[Any, Any, Any] = (None, None, None)

    def step(frame: Frame) -> None:
        nonlocal last
        arrays, owners, pool = frame.arrays, frame.owners, frame.pool
        x, y, form = arrays[first], arrays[second], static
        if form is None:
            x_shape, y_shape, form = last
            if x.shape != x_shape or y.shape != y_shape:
                (form,) = forms_for(pool.kernels[memory], (x, y)[: 1 + binary])
                last = x.shape, y.shape, form
        for source in reuses:
            out, buffer = arrays[source], owners[source]
            whole = buffer.count == 1 and out is buffer.array and buffer.form is form
            if whole or may_overwrite(out, buffer, form):
                buffer.count, buffer.origin = 2, origin
                break
        else:
            buffer = pool.take(form, origin)
            out = buffer.array
        arrays[target], owners[target] = out, buffer
        if binary:
            ufunc(x, y, out=out)
        else:
            ufunc(x, out=out)
        for slot in releases:  # `Frame.release`, without the cost of two calls
            owner = owners[slot]
            arrays[slot] = owners[slot] = None
            owner.count = count = owner.count - 1
            if count <= 0:
                pool.give(owner)

    return step


def view_step(record: Reference, op: ViewOp, memory: Memory) -> Step:
    inputs, releases = record.inputs, record.releases
    read, forms_for, target = _reader(op, inputs), _Forms(op, memory), record.outputs[0]

    def step(frame: Frame) -> None:
        k, arguments = frame.pool.kernels[memory], read(frame.arrays)
        (form,) = forms_for.static or forms_for(k, arguments)
        view = op.view(k, form.shape, *arguments)
        if view is None:
            op.fill(memory.xp, _taken(frame, form, record), arguments[0])
        else:
            owner = frame.owners[target] = frame.owners[inputs[0]]
            owner.count += 1
            frame.arrays[target] = view
        frame.release(releases)

    return step


def _taken(frame: Frame, form: Form, record: Reference) -> Array:
    """New memory for the result."""
    buffer = frame.owners[record.outputs[0]] = frame.pool.take(form, record.origins[0])
    frame.arrays[record.outputs[0]] = buffer.array
    return buffer.array


def unpin_step(record: Reference, op: UnpinOp, memory: Memory) -> Step:
    source, target, releases = record.inputs[0], record.outputs[0], record.releases

    def step(frame: Frame) -> None:
        array, owner = frame.arrays[source], frame.owners[source]
        if isinstance(owner, Buffer) and pins(owner.size, array.nbytes):
            memory.xp.copyto(_taken(frame, Form(array.shape, array.dtype, memory), record), array)
        else:
            owner.count += 1
            frame.arrays[target], frame.owners[target] = array, owner
        frame.release(releases)

    return step


def growing_step(record: Reference, op: ConcatOp, memory: Memory) -> Step:
    """A concat that appends in amortised O(1).

    The result is the start, along the axis, of the longest tensor that its buffer can hold. The next trip sees from
    the address and the strides that its first operand is such a start, and writes only the new parts.
    """
    inputs, releases, target, origin = record.inputs, record.releases, record.outputs[0], record.origins[0]
    read, forms_for, axis = _reader(op, inputs), _Forms(op, memory), op.axis

    def start(buffer: Buffer, form: Form, row: int, length: int) -> Array:
        shape = (*form.shape[:axis], buffer.size // row, *form.shape[axis + 1 :])
        return memory.view(buffer.raw, shape, form.dtype)[(slice(None),) * axis + (slice(length),)]

    def step(frame: Frame) -> None:
        k, parts = frame.pool.kernels[memory], read(frame.arrays)
        (form,) = forms_for(k, parts)
        first, buffer, length = parts[0], frame.owners[inputs[0]], form.shape[axis]
        row = max(1, math.prod(form.shape[:axis] + form.shape[axis + 1 :]) * form.dtype.itemsize)
        roomy = buffer.count == 1 and may_grow_into(buffer.size, length * row)
        if roomy and _same_layout(memory, first, start(buffer, form, row, first.shape[axis])):
            buffer.count, buffer.origin = 2, origin
            join_into(k, out := start(buffer, form, row, length), parts[1:], axis, first.shape[axis])
        else:
            shape = (*form.shape[:axis], spare_length(length), *form.shape[axis + 1 :])
            buffer = frame.pool.take(Form(shape, form.dtype, memory), origin)
            join_into(k, out := start(buffer, form, row, length) if form.nbytes else buffer.array, parts, axis)
        frame.arrays[target], frame.owners[target] = out, buffer
        frame.release(releases)

    return step


def _same_layout(memory: Memory, a: Array, b: Array) -> bool:
    strides = zip(a.shape, a.strides, b.strides, strict=True)
    return a.size > 0 and all(n == 1 or s == t for n, s, t in strides) and memory.address(a) == memory.address(b)
