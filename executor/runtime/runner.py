"""An artifact, made ready to run: its weights laid out, its code linked and its instructions bound."""

from __future__ import annotations

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pir.base.kernel import Array
from pir.executor.artifact import Artifact, Bound, Call, Literal, Record, Reference
from pir.executor.runtime.boundary import Named, admit, hand_over
from pir.executor.runtime.cpu.call import NativeProgram
from pir.executor.runtime.cpu.library import Linker
from pir.executor.runtime.device import Device
from pir.executor.runtime.frame import Frame, Sender, Step
from pir.executor.runtime.interpreter import Interpreter, Observer
from pir.executor.runtime.journal import Journal
from pir.executor.runtime.leaks import leak_error
from pir.executor.runtime.memory import HOST, Memory
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.streaming import StreamingInterpreter
from pir.executor.runtime.values import BORROWED
from pir.weights.table import Layout, Panels, Weight, WeightRef, WeightTable


class Services(NamedTuple):
    """What the runtime is handed, since it imports neither ops nor a compiler."""

    reference: Callable[[Reference, Memory], Step]
    link: Linker
    observer: Observer | None = None


class Runner:
    """`weights` are the program's, and `made` are those that the compiler computed."""

    def __init__(
        self, artifact: Artifact, weights: WeightTable, made: Sequence[Weight], device: Device, services: Services
    ) -> None:
        self.artifact, self.device = artifact, device
        self.weights, self.made = _laid_out(artifact, weights, made)
        self.inputs = [(port, slot, origin, self.memory_of(slot)) for port, slot, origin in artifact.inputs]
        self.outputs = [(slot, origin, self.memory_of(slot)) for _, slot, origin in artifact.outputs]

        self.arrays: list[Any] = [None] * artifact.slots
        self.owners: list[Any] = [None] * artifact.slots
        """The frame in which each run starts: it has the literals."""
        placed: dict[tuple[Any, ...], Array] = {}
        for slot, literal in artifact.literals.items():
            if (key := (self._source(literal), literal.layout, self.memory_of(slot))) not in placed:
                array = self._array(literal)  # the host's kernels read a view where it lies
                placed[key] = array if key[2] is HOST else device.place(array, key[2])
            self.arrays[slot], self.owners[slot] = placed[key], BORROWED

        self.journal = journal = Journal() if artifact.overwritten else None
        native = None
        if code := artifact.code:
            literals = [literal and self._array(literal) for literal in code.literals]
            native = NativeProgram(code, literals, device, services.link)

        def kernel(record: Record) -> Step:
            if isinstance(record, Bound):
                return record.step
            if isinstance(record, Reference):
                return services.reference(record, self.memory_of(record.outputs[0]))
            assert isinstance(record, Call) and native
            return native.step(record, journal)

        def sender(record: Record) -> Sender | None:
            return native.sender(record) if native and isinstance(record, Call) and record.sends else None

        if artifact.streams:
            interpreter = StreamingInterpreter(kernel, sender, device, services.observer)
            self._body, self._sender = interpreter.block(artifact.body), interpreter.sending_block(artifact.body)
        else:
            self._body = Interpreter(kernel, services.observer).block(artifact.body)

    def memory_of(self, slot: int) -> Memory:
        return self.device.memory if slot in self.artifact.on_device else HOST

    def _source(self, literal: Literal) -> Weight:
        return _source(literal, self.weights, self.made)

    def _array(self, literal: Literal) -> np.ndarray:
        forms, layout = self._source(literal).forms, literal.layout
        return forms[layout] if isinstance(layout, Panels) else layout.on(forms[None])

    def run(self, inputs: Mapping[str, Any], timeout: float | None, pool: Pool, check_leaks: bool) -> list[Any]:
        """The outputs, and then the new values of the assigned weights. Items are dropped."""
        device, frame = self.device, Frame(self.arrays.copy(), self.owners.copy(), pool, timeout)
        try:
            pool.start()
            pool.slots = frame.arrays, frame.owners
            with device.running(pool):
                self._admit(inputs, frame)
                self._body(frame)
                outputs = hand_over(frame, self.outputs, device)
            if pool.live and check_leaks:
                raise leak_error(pool.held())
            return outputs
        except BaseException:
            pool.reclaim()
            raise
        finally:
            pool.slots = ()

    def _admit(self, inputs: Mapping[str, Any], frame: Frame) -> None:
        named: Named = {}
        for port, slot, origin, memory in self.inputs:
            handle = admit(inputs[port.name], port, origin, memory, named, self.device, frame)
            frame.arrays[slot], frame.owners[slot] = handle

    def stream(
        self, inputs: Mapping[str, Any], timeout: float | None, pool: Pool, check_leaks: bool
    ) -> Generator[Any, None, list[Any]]:
        """Gives the items, and returns what `run` does. Between items, the clock stops and the device is left."""
        device, frame = self.device, Frame(self.arrays.copy(), self.owners.copy(), pool, timeout)
        items = self._sender(frame)
        try:
            pool.start()
            pool.slots = frame.arrays, frame.owners
            with device.running(pool):
                self._admit(inputs, frame)
            while True:
                with device.running(pool):
                    if not (ready := [*itertools.islice(items, 1)]):
                        outputs = hand_over(frame, self.outputs, device)
                        break
                paused, pool.thread = time.monotonic(), None
                try:
                    yield ready.pop()
                except GeneratorExit:
                    pool.thread, outputs = threading.get_ident(), []
                    items.close()
                    frame.release([slot for slot, owner in enumerate(frame.owners) if owner is not None])
                    break
                pool.thread = threading.get_ident()
                if frame.deadline is not None:
                    frame.deadline += time.monotonic() - paused
            if pool.live and check_leaks:
                raise leak_error(pool.held())
            return outputs
        except ReferenceError:  # the garbage collector is taking the stream and its pool together
            return []
        except BaseException:
            items.close()
            pool.reclaim()
            raise
        finally:
            pool.slots = ()


def _source(literal: Literal, weights: WeightTable, made: Sequence[Weight]) -> Weight:
    return made[literal.source] if isinstance(literal.source, int) else weights.entries[literal.source].weight


def _laid_out(artifact: Artifact, weights: WeightTable, made: Sequence[Weight]) -> tuple[WeightTable, list[Weight]]:
    """One weight at a time, so that each old layout is freed before the next new one is made."""
    wanted: defaultdict[Weight, dict[Layout, None]] = defaultdict(dict)
    for literal in filter(None, [*artifact.literals.values(), *(artifact.code.literals if artifact.code else ())]):
        wanted[_source(literal, weights, made)][literal.layout if isinstance(literal.layout, Panels) else None] = None
    new = {weight: weight.laid_out(wanted[weight]) for weight in (*weights.distinct(), *made)}
    entries = {name: WeightRef(new[weight], transposed) for name, (weight, transposed) in weights.entries.items()}
    return WeightTable(entries), [new[weight] for weight in made]
