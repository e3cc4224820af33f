"""An artifact, made ready to run: its weights laid out, its code linked and its instructions bound."""

from __future__ import annotations

import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pir.base.generators import Generators
from pir.base.kernel import Array
from pir.errors import PirError
from pir.executor.artifact import Artifact, Bound, Call, Invoke, Literal, Record, Reference
from pir.executor.runtime.boundary import Named, admit, changed_shape, check_writable, hand_over
from pir.executor.runtime.calls import Calls
from pir.executor.runtime.cpu.call import NativeCall
from pir.executor.runtime.cpu.program import NativeProgram
from pir.executor.runtime.cpu.whole import WholeProgram
from pir.executor.runtime.device import Device
from pir.executor.runtime.frame import Frame, Sender, Step
from pir.executor.runtime.interpreter import Interpreter, Observer
from pir.executor.runtime.journal import Journal
from pir.executor.runtime.leaks import leak_error
from pir.executor.runtime.memory import HOST, Memory
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.python_calls import drawing
from pir.executor.runtime.replies import Answer, Items
from pir.executor.runtime.streaming import StreamingInterpreter
from pir.executor.runtime.values import BORROWED
from pir.weights.layout import Layout
from pir.weights.table import Weight, WeightRef, WeightTable


class Services(NamedTuple):
    """What the runtime is handed, since it imports neither ops nor a compiler."""

    reference: Callable[[Reference, Memory], Step]
    observer: Observer | None = None
    draws: bool = False
    """Whether the program draws from Python's or NumPy's generators."""


class Runner:
    """`weights` are the program's, and `made` are those that the compiler computed."""

    def __init__(
        self,
        artifact: Artifact,
        weights: WeightTable,
        made: Sequence[Weight],
        device: Device,
        services: Services,
        check_leaks: bool,
    ) -> None:
        self.artifact, self.device, self.check_leaks = artifact, device, check_leaks
        self.draws = services.draws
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

        self.journal = Journal() if artifact.overwritten else None
        self.native: NativeProgram | None = None
        self.whole: WholeProgram | None = None
        if code := artifact.code:
            literals = [literal and self._array(literal) for literal in code.literals]
            self.native = NativeProgram(artifact, literals, device.threads, check_leaks, self.journal)
            if code.main and not services.observer:
                self.whole = WholeProgram(self.native, artifact, device)
        if not self.whole:
            self._bind(services)

    def _bind(self, services: Services) -> None:
        native, device, body = self.native, self.device, self.artifact.body

        def kernel(record: Record) -> Step:
            if isinstance(record, Bound):
                return record.step
            if isinstance(record, Reference):
                return services.reference(record, self.memory_of(record.outputs[0]))
            if isinstance(record, Invoke):
                return calls.step(record)
            assert isinstance(record, Call) and native
            return NativeCall(native, record, device).run

        def sender(record: Record) -> Sender | None:
            if native and isinstance(record, Call) and record.sends:
                return NativeCall(native, record, device).items
            return None

        calls = Calls(self.artifact.procedures, kernel, services.observer)
        if self.artifact.streams:
            interpreter = StreamingInterpreter(kernel, sender, device, self.memory_of, services.observer)
            self._body, self._sender = interpreter.block(body), interpreter.sending_block(body)
        else:
            self._body = Interpreter(kernel, services.observer).block(body)

    def memory_of(self, slot: int) -> Memory:
        return self.device.memory if slot in self.artifact.on_device else HOST

    def _source(self, literal: Literal) -> Weight:
        return _source(literal, self.weights, self.made)

    def _array(self, literal: Literal) -> np.ndarray:
        forms, layout = self._source(literal).forms, literal.layout
        return forms[layout] if isinstance(layout, Layout) else layout.on(forms[None])

    def run(self, inputs: Mapping[str, Any], timeout: float | None, pool: Pool) -> list[Any]:
        """The outputs, and then the new values of the assigned weights. An observed run drops its items."""
        if not self.draws:
            return self._run(inputs, timeout, pool)
        generators = pool.generators = Generators()
        try:
            return self._run(inputs, timeout, pool)
        finally:
            generators.let_go()
            pool.generators = None

    def _run(self, inputs: Mapping[str, Any], timeout: float | None, pool: Pool) -> list[Any]:
        if self.whole:
            return self.whole.run(inputs, self.arrays, timeout, pool)
        device, frame = self.device, Frame(self.arrays.copy(), self.owners.copy(), pool, timeout)
        try:
            self._start(frame)
            with device.running(pool):
                self._admit(inputs, frame)
                self._body(frame)
                outputs = hand_over(frame, self.outputs, device)
                self._write_back(inputs, outputs)
            self._check_leaks(pool)
            return outputs
        except BaseException as error:
            _give_up(pool, error)
            raise
        finally:
            pool.slots = ()

    def _start(self, frame: Frame) -> None:
        pool = frame.pool
        pool.slots, pool.origins, pool.timeout = (frame.arrays, frame.owners), self.artifact.origins, frame.timeout
        pool.start(self.native.address if self.native else 0)

    def _admit(self, inputs: Mapping[str, Any], frame: Frame) -> None:
        named: Named = {}
        for number, (port, slot, origin, memory) in enumerate(self.inputs):
            if number in self.artifact.written:
                check_writable(inputs[port.name], port)
            handle = admit(inputs[port.name], port, origin, memory, named, self.device, frame)
            frame.arrays[slot], frame.owners[slot] = handle

    def _write_back(self, inputs: Mapping[str, Any], outputs: list[Any]) -> None:
        """The interpreter computes the new value of an input that is written in place apart from it."""
        pairs = [(self.inputs[number][0].name, output) for number, output in self.artifact.written.items()]
        for name, output in pairs:
            if inputs[name].shape != outputs[output].shape:
                raise changed_shape(name, outputs[output].shape)
        for name, output in pairs:
            self.device.transfer(inputs[name], outputs[output])
            outputs[output] = inputs[name]

    def _check_leaks(self, pool: Pool) -> None:
        if self.check_leaks and pool.live:
            raise leak_error(pool.held(), self.artifact.origins)

    def stream(self, inputs: Mapping[str, Any], timeout: float | None, pool: Pool) -> Items:
        """Gives the items, and returns what `run` does. Between items, the clock stops and the device is left."""
        if self.whole:
            items = self.whole.stream(inputs, self.arrays, timeout, pool)
        else:
            items = self._interpreted_stream(inputs, timeout, pool)
        return drawing(items, pool) if self.draws else items

    def _interpreted_stream(self, inputs: Mapping[str, Any], timeout: float | None, pool: Pool) -> Items:
        device, frame = self.device, Frame(self.arrays.copy(), self.owners.copy(), pool, timeout)
        items, context = self._sender(frame), pool.context
        try:
            self._start(frame)
            with device.running(pool):
                self._admit(inputs, frame)
            answer: list[Answer] = [None]
            while True:
                with device.running(pool):
                    ready = []
                    with suppress(StopIteration):
                        ready.append(items.send(answer.pop()))
                    if not ready:
                        outputs = hand_over(frame, self.outputs, device)
                        break
                paused, context.thread = time.monotonic(), 0
                try:
                    answer.append((yield ready.pop()))
                except GeneratorExit:
                    context.thread, outputs = threading.get_ident(), []
                    items.close()
                    frame.release([slot for slot, owner in enumerate(frame.owners) if owner is not None])
                    break
                context.thread = threading.get_ident()
                if frame.deadline is not None:
                    frame.deadline += time.monotonic() - paused
            self._check_leaks(pool)
            return outputs
        except BaseException as error:
            _give_up(pool, error)
            items.close()
            raise
        finally:
            pool.slots = ()


def _give_up(pool: Pool, error: BaseException) -> None:
    """The interpreter's arrays do not keep their blocks alive, so no debugger may find one in a traceback."""
    pool.reclaim()
    traceback.clear_frames(error.__traceback__)
    if isinstance(error, PirError) and error.__suppress_context__:  # the same error, before it had a place
        error.__context__ = None


def _source(literal: Literal, weights: WeightTable, made: Sequence[Weight]) -> Weight:
    return made[literal.source] if isinstance(literal.source, int) else weights.entries[literal.source].weight


def _laid_out(artifact: Artifact, weights: WeightTable, made: Sequence[Weight]) -> tuple[WeightTable, list[Weight]]:
    """One weight at a time, so that each old layout is freed before the next new one is made.

    The largest go first, while the others may still be in their file.
    """
    wanted: defaultdict[Weight, dict[Layout | None, None]] = defaultdict(dict)
    for literal in filter(None, [*artifact.literals.values(), *(artifact.code.literals if artifact.code else ())]):
        wanted[_source(literal, weights, made)][literal.form] = None
    by_size = sorted((*weights.distinct(), *made), key=lambda weight: -weight.nbytes)
    new = {weight: weight.laid_out(wanted[weight]) for weight in by_size}
    entries = {name: WeightRef(new[weight], transposed) for name, (weight, transposed) in weights.entries.items()}
    return WeightTable(entries), [new[weight] for weight in made]
