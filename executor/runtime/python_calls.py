"""Calls a Python function from inside a run, for the interpreter and for native code."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from pir.base.callbacks import Run
from pir.base.generators import Generators
from pir.base.raising import placed
from pir.errors import Place
from pir.executor.artifact import Reference
from pir.executor.runtime.arrays import TensorArray
from pir.executor.runtime.device import Device
from pir.executor.runtime.frame import Frame, Step
from pir.executor.runtime.memory import HOST, Form, Memory
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.replies import Answer, Items

_TRUE = np.array(True)


def called(run: Run, operands: list[Any], pool: Pool, place: Place) -> Sequence[np.ndarray]:
    """`operands` are copies, so that no view of the pool gets into the function, or into a traceback."""
    generators = pool.generators
    if generators:
        generators.let_go()
    try:
        results = run(generators, operands)
    except Exception as error:
        raise placed(error, place) from error.__cause__
    if generators:
        generators.hold()
    return results


def copy_of(x: Any, device: Device) -> Any:
    if isinstance(x, TensorArray):
        return [device.copy(tensor, HOST) for tensor in x.tensors()]
    return x.copy() if type(x) is np.ndarray else device.copy(x, HOST)


def python_step(record: Reference, run: Run, device: Device, memories: Sequence[Memory]) -> Step:
    """`memories` are those of the results."""
    targets = list(zip(record.outputs, record.origins, memories, strict=True))

    def step(frame: Frame) -> None:
        operands = [copy_of(frame.arrays[slot], device) for slot in record.inputs]
        results = called(run, operands, frame.pool, record.label.place)
        for result, (slot, origin, memory) in zip([_TRUE, *results], targets, strict=True):
            buffer = frame.owners[slot] = frame.pool.take(Form(result.shape, result.dtype, memory), origin)
            frame.arrays[slot] = buffer.array
            device.transfer(buffer.array, result)
        frame.release(record.releases)

    return step


def drawing(items: Items, pool: Pool) -> Items:
    """The same stream, with generators of its own. It holds no lock between items."""
    generators = pool.generators = Generators()
    answer: list[Answer] = [None]
    try:
        with closing(items):
            while True:
                try:
                    generators.hold()
                    ready = [items.send(answer.pop())]
                except StopIteration as end:
                    return list(end.value)
                finally:
                    generators.let_go()
                answer.append((yield ready.pop()))  # no name here keeps the item or the reply
    finally:
        pool.generators = None
