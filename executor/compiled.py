"""From a program to something that runs: through the cache, or else the compiler, and then into the runtime.

Only this file knows all three. It imports the compiler, the ops and CuPy when they are first needed, since a start from
the cache or from a compiled file does without them.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pir.base import forks
from pir.base.collecting import collector_paused
from pir.base.kernel import Array
from pir.base.mapping import is_mapped
from pir.errors import CompileWarning, LoadError
from pir.executor import runtime_code
from pir.executor.artifact import Artifact, Fit, Fitted, Reference
from pir.executor.options import Options
from pir.executor.runtime.cpu.host import host
from pir.executor.runtime.device import Device
from pir.executor.runtime.frame import Step
from pir.executor.runtime.memory import HOST, Memory
from pir.executor.runtime.replies import Answer, Items
from pir.executor.runtime.runner import Runner, Services
from pir.executor.source import Source
from pir.executor.store import cache, frozen
from pir.weights.table import Weight, WeightTable

if TYPE_CHECKING:
    from pir.dialects.base import Op
    from pir.dialects.control import ProgramOp
    from pir.dialects.program import Program
    from pir.executor.compile.backend import Backend
    from pir.executor.compile.compiler import Compilation
    from pir.executor.compile.instructions import Plan

FIRST_FIT = Fit("growing", 0.96)
CACHED_BYTES = 64 << 20
"""A program whose folded constants are larger is not cached whole. Its kernels still are."""


class Bundle(NamedTuple):
    """All that the compiler gives."""

    artifact: Artifact
    made: list[Weight]
    ops: bytes | list[Op]
    """The ops that run on reference kernels; from storage, in their portable form."""

    def stored_ops(self) -> bytes:
        if isinstance(self.ops, bytes):
            return self.ops
        from pir.executor.reference.binding import dump_ops

        return dump_ops(self.ops) if self.ops else b""


class Compiled:
    """One compilation of a program, ready to run."""

    def __init__(
        self, source: Source, options: Options, fit: Fit, bundle: Bundle, device: Device | None = None
    ) -> None:
        self.options, self.fit, self.artifact = options, fit, bundle.artifact
        self.device = device or Device(options.threads, self.artifact.calls_blas)
        draws = any(callback.draws for callback in source.callbacks)
        services = Services(functools.partial(_reference_step, _loaded(bundle.ops)), options.observer, draws)
        runtime_code.load()
        self.runner = runner = Runner(
            self.artifact, source.weights, bundle.made, self.device, services, options.check_leaks
        )
        self.bundle, self._source = (
            bundle._replace(made=runner.made),
            dataclasses.replace(source, weights=runner.weights),
        )
        self.recipe, self.trainable, self.anonymous = source.recipe, source.trainable, source.anonymous
        self.ports = [port for port, _, _ in self.artifact.inputs]
        self.assigns = bool(self.artifact.assigned or self.artifact.overwritten)
        self.names = {port.name for port in self.ports}
        self._slots: dict[str, list[int]] = {name: [] for name in source.trainable}
        for slot, literal in self.artifact.literals.items():
            if isinstance(literal.source, str) and literal.source in source.trainable:
                self._slots[literal.source].append(slot)
        self._on_device: dict[str, Array] = {}
        """The trainable weights whose newest values are only on the device."""
        self.last_commit = object()
        """Another object after each run that has assigned the weights."""
        if overwritten := self.artifact.overwritten:  # the program, or a mapped file, must not see the writes
            self.train({name: self._source.weights[name] for name in overwritten})

    @functools.cached_property
    def compilation(self) -> Compilation:
        """The IR and the instruction list, for tools. They are not kept for a run, so this compiles again."""
        with forks.GATE:
            return _compile(self.source, _backend(self.options), self.fit)

    def reading_weights(self) -> AbstractContextManager[object]:
        """Surrounds all that reads them, and fails if their file has been written to."""
        return self._source.file or nullcontext()

    def checking_weights(self, items: Items) -> Items:
        """The same for each item of a stream."""

        def checked() -> Items:
            answer: list[Answer] = [None]
            while True:
                with self.reading_weights():
                    try:
                        ready = [items.send(answer.pop())]
                    except StopIteration as end:
                        return list(end.value)
                answer.append((yield ready.pop()))  # no name here keeps the item or the reply

        return checked() if self._source.file else items

    @property
    def source(self) -> Source:
        """The program with its current weights."""
        if self._source.file:
            self._source.file.check()
        with self.runner.journal.lock if self.runner.journal else nullcontext():
            changing = {name: self.device.copy(x, HOST) for name, x in self._on_device.items()}
            changing |= {name: self._weight(name) for name in self.artifact.overwritten}
            return self._source.with_weights(changing)

    @property
    def weight_table(self) -> WeightTable:
        """For the names, shapes and dtypes. `weight` gives the current values."""
        return self._source.weights

    def weight(self, name: str) -> Array:
        """An array that never changes."""
        with self.reading_weights():
            array = self._weight(name)
            return array.copy() if is_mapped(array) else array

    def _weight(self, name: str) -> Array:
        if self.runner.journal and name in self.artifact.overwritten:
            with self.runner.journal.lock:
                return self.runner.journal.committed(self._source.weights[name])
        if slots := self._slots.get(name):
            return self.runner.arrays[slots[0]]
        array = self._source.weights[name]
        return array if self.device.memory is HOST else self.device.place(array, self.device.memory)

    def train(self, arrays: Mapping[str, Array], given_away: Memory | None = None) -> None:
        """Replaces trainable weights. Runs that have started keep the old arrays: nothing is written in place.

        `given_away` is the memory that the arrays are in, if nobody else has them, so that they need no copy.
        """
        frame, on_host, on_device = self.runner.arrays.copy(), {}, dict(self._on_device)
        for name, array in arrays.items():
            memories = dict.fromkeys(map(self.runner.memory_of, self._slots[name]) if self._slots[name] else [HOST])
            copies = {memory: array if memory is given_away else self.device.copy(array, memory) for memory in memories}
            for slot in self._slots[name]:
                frame[slot] = copies[self.runner.memory_of(slot)]
            if HOST in copies:
                on_host[name] = copies[HOST]
            else:
                on_device[name] = copies[self.device.memory]
        source, runner = self._source.with_weights(on_host), self.runner
        commit = self.last_commit if given_away is None else object()
        # No call comes between these, so Ctrl-C finds all of them done or none.
        self._source, self._on_device, runner.weights, runner.arrays = source, on_device, source.weights, frame
        self.last_commit = commit
        if runner.journal is not None:
            runner.journal.entries = []

    def commit(self, results: list[Any]) -> list[Any]:
        """Takes the new values of the assigned weights off a run's results, and gives the rest."""
        if not self.assigns:
            return results
        count = len(results) - len(self.artifact.assigned)
        self.train(dict(zip(self.artifact.assigned, results[count:], strict=True)), self.device.memory)
        return results[:count]

    def weight_arrays(self) -> list[Array]:
        """Each array that holds weights or constants, perhaps more than once, and no view of one."""
        arrays = [x for weight in (*self._source.weights.distinct(), *self.runner.made) for x in weight.forms.values()]
        placed = (self.runner.arrays[slot] for slot in self.artifact.literals)
        return arrays + [x for x in placed if not isinstance(x, np.ndarray)]


def weight_bytes(compiled: Sequence[Compiled]) -> tuple[int, int]:
    """All of them, and those that are mapped from a file."""
    arrays = {id(array): array for item in compiled for array in item.weight_arrays()}.values()
    return sum(array.nbytes for array in arrays), sum(array.nbytes for array in arrays if is_mapped(array))


def build(
    source: Source, options: Options, fit: Fit = FIRST_FIT, tried: Collection[Fitted] = (), op: ProgramOp | None = None
) -> Compiled:
    """`op` is the source's program, if it is at hand. A fit whose outcome is among `tried` raises `TriedBefore`."""
    nbytes = sum(weight.nbytes for weight in source.weights.distinct())
    with forks.GATE, nullcontext() if nbytes > 1 << 20 else collector_paused():  # garbage may hold weights
        is_cached = options.is_cached and not source.callbacks  # no other process, and no other tracing, has those
        key = _cache_key(source, options, fit) if is_cached and cache.folder() else None
        device, compilation = None, None
        if not (bundle := key and not tried and _read(key)):
            backend = _backend(options)
            compilation = _compile(source, backend, fit, tried, op)
            bundle = Bundle(compilation.artifact, compilation.made, compilation.ops)
            device = backend if isinstance(backend, Device) else None
            if key and sum(weight.nbytes for weight in bundle.made) <= CACHED_BYTES:
                made = [(weight.dtype, weight.shape, weight.array().tobytes()) for weight in bundle.made]
                cache.write(key, frozen.dumps((bundle.artifact, made, bundle.stored_ops())))
        for note in () if options.observer else bundle.artifact.notes:  # a tool compiles what the user has compiled
            warnings.warn(note, CompileWarning, stacklevel=4)
        compiled = Compiled(source, options, fit, bundle, device)
        if compilation and options.observer:
            compiled.compilation = compilation
        if nbytes > 8 << 20:
            HOST.trim()  # the old layouts of the weights have left holes in the heap
        return compiled


@contextmanager
def needing_the_compiler(purpose: str) -> Iterator[None]:
    """A compiled file runs without the compiler's packages, so a service may not have them."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package in ("", "pir"):
            raise
        advice = "install pir with its dependencies, or make the file again with pir-compile, for this machine"
        raise LoadError(f"the package {package} is needed {purpose}, but is missing: {advice}") from None


def plan_for(program: Program, options: Options) -> Plan:
    """The instruction list, without generating its code."""
    from pir.executor.compile.compiler import Lowered

    source = Source.of(program)
    return Lowered(source.op(), source.weights, _backend(options), FIRST_FIT).plan


def _cache_key(source: Source, options: Options, fit: Fit) -> str:
    weights = [
        (name, entry.weight.digest, entry.transposed)
        for name, entry in sorted(source.weights.entries.items())
        if name not in source.trainable
    ]
    machine = host().system, host().machine, sorted(host().features), np.__version__
    return cache.key(frozen.build_id(), machine, options.for_the_compiler, fit, weights, source.text)


def _read(key: str) -> Bundle | None:
    if (data := cache.read(key)) is None:
        return None
    artifact, made, ops = frozen.loads(data)
    weights = [Weight.of(np.frombuffer(raw, dtype).reshape(shape)) for dtype, shape, raw in made]
    return Bundle(artifact, weights, ops)


def _backend(options: Options) -> Backend:
    if options.device == "cuda":
        from pir.executor.cuda.device import CudaDevice

        return CudaDevice(options)
    from pir.executor.compile.backend import Backend

    return Backend(options)


def _compile(
    source: Source, backend: Backend, fit: Fit, tried: Collection[Fitted] = (), op: ProgramOp | None = None
) -> Compilation:
    from pir.dialects.program import copied
    from pir.executor.compile.compiler import Lowered, finish

    return finish(Lowered(copied(op) if op else source.op(), source.weights, backend, fit, tried))


def _loaded(ops: bytes | list[Op]) -> list[Op]:
    if not isinstance(ops, bytes) or not ops:
        return list[Any](ops)
    from pir.executor.reference.binding import load_ops

    return load_ops(ops)


def _reference_step(ops: Sequence[Op], record: Reference, memory: Memory) -> Step:
    from pir.executor.reference.binding import step_for

    return step_for(record, ops[record.op], memory)
