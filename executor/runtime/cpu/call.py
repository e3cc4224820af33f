"""The step that calls a native function: it lends the inputs, and takes the outputs back."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from pir.dialects.sizes import describe
from pir.dialects.types import tensor_type
from pir.errors import MemoryLimitError, PirError, RunError
from pir.executor.compile.cpu.emitter import Site, fill_holes
from pir.executor.compile.cpu.jit import Library
from pir.executor.compile.cpu.team import Team
from pir.executor.compile.cpu.values import is_array
from pir.executor.compile.instructions import NativeInstruction
from pir.executor.runtime.cpu.crossing import Incoming, OutgoingArray
from pir.executor.runtime.cpu.layout import DETAIL_WORDS, Context
from pir.executor.runtime.cpu.stash import Stash
from pir.executor.runtime.frame import Frame, Slots, Step
from pir.executor.runtime.memory import HOST

Entry = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
"""The function lets go of the GIL itself. Called this way, an exception that it leaves pending is raised."""


@dataclass
class NativeProgram:
    """What all native calls of one executable need."""

    library: Library
    literals: Sequence[np.ndarray]
    sites: Sequence[Site]
    origins: Sequence[SSAValue | None]
    team: Team
    threads: int

    def __post_init__(self) -> None:
        self.table = (ctypes.c_int64 * (len(self.literals) + 1))(*map(HOST.address, self.literals))

    def call(self, function: Any, frame: Frame, stash: Stash, io: Any) -> None:
        pool, words = frame.pool, stash.words
        if self.team.threads < self.threads:
            self.team.hire(self.threads)
        words[Context.LIVE], words[Context.PEAK], words[Context.THREADS] = pool.live, pool.peak, self.threads
        stash.frame, stash.origins = frame, self.origins
        try:
            function(stash.address, self.table, io)
        except (PirError, MemoryError) as error:
            cause = error if isinstance(error, PirError) else MemoryLimitError("out of memory")
            op = self.sites[words[Context.SITE] - 1].op
            raise type(cause)(f"{op.name}: {cause.message}", op.place) from None
        finally:
            stash.frame, pool.live, pool.peak = None, words[Context.LIVE], words[Context.PEAK]
        if words[Context.SITE]:
            site = self.sites[words[Context.SITE] - 1]
            numbers = iter(words[Context.DETAILS : Context.DETAILS + DETAIL_WORDS])
            details = fill_holes(site.details, lambda _: next(numbers, None))
            raise RunError(f"{site.op.name}: {describe(site.message, details)}", site.op.place)
        assert not words[Context.FAULT], "native code released a buffer twice"


def native_step(instruction: NativeInstruction, slots: Slots, program: NativeProgram, name: str) -> Step:
    """The function's `io` words hold a NumPy array and a header for each input. After them it writes each output:
    a header; and for a tensor its address, its sizes, and its strides in bytes."""
    function = Entry(program.library.address(name))
    inputs, dying = slots.of(instruction.inputs), slots.of(instruction.releases)
    array_inputs = [(slots[value], value) for value in instruction.inputs if is_array(value)]
    tensor_outputs, array_outputs, end = [], [], 2 * len(inputs)
    for value in instruction.outputs:
        if is_array(value):
            array_outputs.append((slots[value], end, value))
            end += 1
        else:
            rank = len(tensor_type(value).shape)
            tensor_outputs.append((slots[value], end, end + 2 + rank, end + 2 + 2 * rank, tensor_type(value).dtype))
            end += 2 + 2 * rank
    words_type = ctypes.c_int64 * (end + 1)

    def step(frame: Frame) -> None:
        pool, arrays, owners = frame.pool, frame.arrays, frame.owners
        if not isinstance(stash := pool.stash, Stash):
            stash = pool.stash = Stash(pool)
        outgoing = {}
        for slot, value in array_inputs:
            outgoing[slot] = OutgoingArray(arrays[slot], value, pool)
            if slot in dying:
                arrays[slot].release(pool)
        arguments: list[int] = []
        for slot in inputs:
            arguments += (id(arrays[slot]), stash.lend(outgoing[slot].block if slot in outgoing else owners[slot]))
        headers = arguments[1::2]
        for array in outgoing.values():
            headers += array.lend(stash)

        stash.dying = dying
        program.call(function, frame, stash, io := words_type(*arguments))

        for slot in dying:
            arrays[slot] = owners[slot] = None
        incoming, words = Incoming(stash), io[:]
        incoming.recall_live(headers)
        for slot, start, middle, stop, dtype in tensor_outputs:
            shape, strides = words[start + 2 : middle], words[middle:stop]
            arrays[slot], owners[slot] = incoming.tensor(words[start], words[start + 1], shape, dtype, strides)
        if array_outputs:
            for slot, start, value in array_outputs:
                arrays[slot], owners[slot] = incoming.array(words[start], value)
            incoming.release_arrays()

    return step
