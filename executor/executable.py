"""A compiled program: it checks the inputs, runs, and hands the outputs over."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from pir.dialects.constant import WeightOp
from pir.dialects.control import walk
from pir.dialects.kernel import Array
from pir.dialects.program import Module, Port, Program
from pir.errors import InputError
from pir.executor.compile.compiled import Compiled
from pir.executor.device import open_device
from pir.executor.options import Options
from pir.executor.runtime.boundary import Named, admit, check_names, hand_over
from pir.executor.runtime.frame import Frame
from pir.executor.runtime.leaks import leak_error
from pir.executor.runtime.memory import HOST
from pir.executor.runtime.pool import Pool
from pir.executor.weights import Weights


@dataclass(frozen=True)
class MemoryStats:
    """Bytes of tensors and scratch. Weights, compiled code and the BLAS library's workspace are left out."""

    live_bytes: int
    """Held now: 0 between runs."""
    peak_bytes: int
    """The most that the last run held at once, whole arenas and the outputs included."""
    reserved_bytes: int
    """Taken from the system or the device, and not yet given back."""


class Executable:
    """Made by `pir.compile`. Threads may run it at once: each run has a pool to itself, and `memory_limit` holds for each."""

    def __init__(self, program: Program, options: Options) -> None:
        source = Module.view(program)
        self._op, self._weights, self._options = source.op, dict(source.weights), options
        self._trainable = {op.key for op in walk(source.body) if isinstance(op, WeightOp) and op.trainable}
        self._ports, self._outputs = program.inputs, program.outputs
        self._names = {port.name for port in self._ports}
        self._compiled = self._compile(self._weights)
        # Lists and their pop and append need no lock, so a fork cannot catch one held.
        self._pools: list[Pool] = []
        self._idle_pools: list[Pool] = []
        self._peak = 0

    def _compile(self, weights: dict[str, Array]) -> Compiled:
        return Compiled(Module.of(Program(self._op, weights)), open_device(self._options))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (Program(self._op, self._host_weights()), self._options)

    @property
    def inputs(self) -> list[Port]:
        return list(self._ports)

    @property
    def outputs(self) -> list[Port]:
        return list(self._outputs)

    def run(self, inputs: Mapping[str, Any] | None = None, timeout: float | None = None) -> list[Any]:
        """Runs the program on inputs by name, and gives its outputs in order. `timeout` is in seconds."""
        inputs = {} if inputs is None else inputs
        if type(inputs) is not dict or inputs.keys() != self._names:
            check_names(inputs, self._ports)
        if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
            raise InputError(f"timeout must be a number of seconds, not {timeout!r}")
        compiled, pool = self._compiled, self._claim_pool()
        device = compiled.device
        frame = Frame(compiled.arrays.copy(), compiled.owners.copy(), pool, timeout)
        try:
            pool.start()
            with device.running(pool):
                named: Named = {}
                for port, (value, slot) in zip(self._ports, compiled.inputs, strict=True):
                    frame.arrays[slot], frame.owners[slot] = admit(inputs[port.name], port, value, named, device, frame)
                compiled.body(frame)
                outputs = hand_over(frame, compiled.outputs, device)
            if pool.live and self._options.check_leaks:
                raise leak_error(pool.held())
            return outputs
        except BaseException:
            frame.arrays.clear()  # the traceback keeps the frame, but must not keep its memory
            frame.owners.clear()
            pool.reclaim()
            raise
        finally:
            self._peak = pool.peak
            self._idle_pools.append(pool)

    def _claim_pool(self) -> Pool:
        try:
            return self._idle_pools.pop()
        except IndexError:
            self._pools.append(pool := self._options.pool(self._options.memory_limit))
            return pool

    def memory_stats(self) -> MemoryStats:
        pools = self._pools.copy()
        return MemoryStats(sum(pool.live for pool in pools), self._peak, sum(pool.reserved for pool in pools))

    def try_shrink_memory(self) -> int:
        """Gives all memory that no run is using back to the system or the device, and returns the number of bytes."""
        pools = []
        try:
            while True:
                pools.append(self._idle_pools.pop())
        except IndexError:
            return sum(pool.shrink() for pool in pools)
        finally:
            self._idle_pools += pools

    @property
    def weights(self) -> Weights:
        return Weights(self)

    def _weight(self, key: str) -> Array:
        compiled = self._compiled
        if key in compiled.trainable:
            return compiled.arrays[compiled.trainable[key][0][1]]
        return compiled.device.place(self._weights[key], compiled.device.memory)

    def _host_weights(self) -> dict[str, np.ndarray]:
        return {
            key: array if isinstance(array, np.ndarray) else self._copy(array, HOST)
            for key, array in self._weights.items()
        }

    def _copy(self, array: Array, memory: Any) -> Array:
        copy = memory.xp.empty(array.shape, array.dtype.newbyteorder("="))
        self._compiled.device.transfer(copy, array)
        return copy

    def _replace_weights(self, arrays: dict[str, Array]) -> None:
        """Runs that have started keep the old arrays: nothing is written in place."""
        compiled = self._compiled
        if not self._trainable.issuperset(arrays):
            weights = self._host_weights() | {key: self._copy(array, HOST) for key, array in arrays.items()}
            self._compiled, self._weights = self._compile(weights), weights
            return
        frame = compiled.arrays.copy()
        for key, array in arrays.items():
            places = compiled.trainable.get(key, [])
            for op, slot in places:
                frame[slot] = self._copy(array, compiled.device.memory_of(op.result))
            self._weights[key] = frame[places[0][1]] if places else self._copy(array, HOST)
        compiled.arrays = frame
