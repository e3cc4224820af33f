"""The public face of a compiled program."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import threading
import time
from collections.abc import Collection, Generator, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pir.base import forks
from pir.base.callbacks import refuse_storing
from pir.base.kernel import Array
from pir.base.ports import Port
from pir.base.variants import Recipe, Variant
from pir.errors import InputError, MemoryLimitError, RunError, RunTimeoutError
from pir.executor.attachments import Attachments
from pir.executor.compiled import Compiled, build, needing_the_compiler, weight_bytes
from pir.executor.options import Options
from pir.executor.runtime.boundary import Named, as_array, check_names, check_shape, copied_in
from pir.executor.runtime.memory import HOST
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.pools import Pools
from pir.executor.runtime.replies import Items, ProgramStream
from pir.executor.source import Source
from pir.executor.turns import Turns
from pir.executor.weights import Weights
from pir.weights.mapped import is_mapped
from pir.weights.table import WeightTable

if TYPE_CHECKING:
    from pir.dialects.program import Program
    from pir.executor.profiling.profile import Profile

MOST_VARIANTS = 8
"""How many further compilations of a model are kept. Past that, the oldest goes."""


@dataclass(frozen=True)
class MemoryStats:
    """The first three are bytes of tensors and scratch, without weights, code and the BLAS library's workspace."""

    live_bytes: int
    """Held now: 0 between runs."""
    peak_bytes: int
    """The most that the last run held at once, whole arenas and the outputs included."""
    reserved_bytes: int
    """Taken from the system or the device, and not yet given back."""
    weight_bytes: int = 0
    """The weights and constants, in every layout and memory in which they are held."""
    mapped_weight_bytes: int = 0
    """The part of those that is mapped from a compiled file, and that processes therefore share."""


class Executable:
    """Made by `pir.compile` and `pir.load_executable`.

    Threads may run it at once: each run has a pool to itself, and `memory_limit` holds for each.
    """

    def __init__(self, program: Program | Compiled, options: Options) -> None:
        if not isinstance(program, Compiled):
            with forks.GATE:
                program = build(Source.of(program), options, op=program._op)
        self._compiled = program
        self._variants: dict[Variant, Compiled] = {}
        self._pools = Pools(functools.partial(options.pool, options.memory_limit))
        self._weight_bytes: tuple[int, int] | None = None
        self._renewal = _Renewal()
        self._turns = Turns() if program.assigns else None

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(port.name for port in ports) for ports in (self.inputs, self.outputs))
        return f"<pir.Executable ({inputs}) -> ({outputs})>"

    def __reduce__(self) -> tuple[Any, ...]:
        source = self._compiled.source
        refuse_storing(source.callbacks, "pickle")
        fields = source.text, source.own_arrays(), sorted(source.trainable), sorted(source.anonymous)
        settings = source.recipe and source.recipe.to_plain(), self._compiled.options.public()
        return _unpickle, (*fields, *settings, source.attachments.json(), dict(source.attachments))

    @property
    def inputs(self) -> list[Port]:
        """The name, dtype and shape of each input."""
        return list(self._compiled.ports)

    @property
    def outputs(self) -> list[Port]:
        """The name, dtype and shape of each output, in the order in which `run` gives them."""
        artifact = self._compiled.artifact
        return [port for port, _, _ in artifact.outputs[: len(artifact.outputs) - len(artifact.assigned)]]

    @property
    def streams(self) -> bool:
        """Whether the program sends items, and so is run with `stream`."""
        return self._compiled.artifact.streams

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata that was given to `save`, as a new dict. It is empty unless this was loaded from a compiled file."""
        metadata: dict[str, Any] = json.loads(self._compiled.source.attachments.json())
        return metadata

    @property
    def files(self) -> Mapping[str, bytes]:
        """The files that were given to `save`, as a read-only mapping from names to bytes.

        A file is read from the compiled file each time that it is looked up, and takes no memory until then.
        """
        return self._compiled.source.attachments

    def run(self, inputs: Mapping[str, Any] | None = None, timeout: float | None = None) -> list[Any]:
        """Runs the program on inputs by name, and gives its outputs in order. `timeout` is in seconds."""
        inputs = {} if inputs is None else inputs
        _check_timeout(timeout)
        if self._compiled.artifact.streams:
            raise InputError("this program sends items as it runs: take them with `for item in exe.stream(inputs)`")
        if self._turns is None:
            return self._choose_and_run(inputs, timeout)
        return self._turns.run(functools.partial(self._run_or_undo, inputs), timeout)

    def _run_or_undo(self, inputs: Mapping[str, Any], timeout: float | None) -> list[Any]:
        journal = self._compiled.runner.journal
        if journal is None:
            return self._choose_and_run(inputs, timeout)
        with journal.lock:
            try:
                return self._choose_and_run(inputs, timeout)
            finally:
                journal.undo()

    def stream(
        self, inputs: Mapping[str, Any] | None = None, timeout: float | None = None
    ) -> Generator[Any, Any, list[Any]]:
        """A generator of the items that the program sends, which returns its outputs. It runs only when asked for one.

        The inputs are checked and copied at once. `timeout` counts the seconds of the run, and not those between items.

        Where the program takes a reply to an item, `send(reply)` gives it one, and `next` gives it none. A reply is
        checked and copied as an input is. One that does not fit raises `InputError`, and leaves the stream where it was.
        """
        inputs, compiled = {} if inputs is None else inputs, self._compiled
        _check_timeout(timeout)
        if not compiled.artifact.streams:
            raise InputError("this program sends no items: `exe.run(inputs)` gives its outputs")
        start = functools.partial(self._stream, copied_in(inputs, compiled.ports, compiled.device))
        items = self._turns.stream(start, timeout) if self._turns else start(timeout)
        return ProgramStream(items, compiled.device) if compiled.artifact.takes_replies else items

    def _stream(self, inputs: Mapping[str, Any], timeout: float | None) -> Items:
        compiled, pool = self._compiled, self._pools.claim()
        items = compiled.runner.stream(inputs, timeout, pool)
        try:
            return compiled.commit((yield from compiled.checking_weights(items)))
        finally:
            items.close()
            self._pools.put_back(pool)

    def _choose_and_run(self, inputs: Mapping[str, Any], timeout: float | None) -> list[Any]:
        compiled = self._compiled
        if compiled.recipe and isinstance(inputs, Mapping) and (key := compiled.recipe.key(inputs)) is not None:
            return self._run_variant(key, inputs, timeout)
        if compiled.artifact.fitted is None:
            return self._run(compiled, inputs, timeout)
        started = time.monotonic()
        try:
            return self._run(compiled, inputs, timeout)
        except MemoryLimitError as error:
            shortage = error.with_traceback(None)
        return self._refit(compiled, inputs, None if timeout is None else started + timeout, shortage)

    def _run(self, compiled: Compiled, inputs: Mapping[str, Any], timeout: float | None) -> list[Any]:
        if type(inputs) is not dict or inputs.keys() != compiled.names:
            check_names(inputs, compiled.ports)
        pool = self._pools.claim()
        try:
            with compiled.reading_weights():
                results = compiled.runner.run(inputs, timeout, pool)
            return compiled.commit(results)
        finally:
            self._pools.put_back(pool)

    def _refit(
        self, failed: Compiled, inputs: Mapping[str, Any], deadline: float | None, shortage: MemoryLimitError
    ) -> list[Any]:
        with forks.GATE, needing_the_compiler("to fit the memory limit"):
            from pir.executor.training.fitting import refit

        def attempt(compiled: Compiled, pool: Pool | None) -> list[Any] | None:
            left = None if deadline is None else max(0, deadline - time.monotonic())
            try:
                return compiled.runner.run(inputs, left, pool) if pool else self._run(compiled, inputs, left)
            except MemoryLimitError:
                return None

        with self._renewal.lock:
            if self._compiled is not failed and (outputs := attempt(self._compiled, None)) is not None:
                return outputs  # another thread has found a fit
            self._compiled, outputs = refit(self._compiled, inputs, attempt, shortage)
            self._weight_bytes = None
            return outputs

    def _run_variant(self, key: Variant, inputs: Mapping[str, Any], timeout: float | None) -> list[Any]:
        try:
            return self._run(self._variants.get(key) or self._add_variant(key), inputs, timeout)
        except RunError as error:
            if not key.untied or isinstance(error, MemoryLimitError | RunTimeoutError):
                raise
            failure = error
        named: Named = {}
        try:
            for port in (port for port in self._compiled.ports if not port.is_array):
                check_shape(as_array(inputs[port.name], port, self._compiled.device).shape, port, named)
        except InputError as mismatch:
            raise InputError(f"{mismatch.message}, and the model does not run on these sizes:\n{failure}") from None
        raise failure

    def _add_variant(self, key: Variant) -> Compiled:
        with self._renewal.lock, forks.GATE, needing_the_compiler("for inputs of this kind"):
            if key not in self._variants:
                program = self._compiled.source.variant(key)
                source = dataclasses.replace(Source.of(program), file=self._compiled.source.file)
                variant = build(source, self._compiled.options, op=program._op)
                self._variants = dict([*self._variants.items(), (key, variant)][-MOST_VARIANTS:])
                self._weight_bytes = None
            return self._variants[key]

    def profile(
        self, inputs: Mapping[str, Any] | None = None, repeat: int = 5, timeout: float | None = None
    ) -> Profile:
        """Compiles the program again with timers between its kernels, and runs that up to `repeat` times."""
        inputs = {} if inputs is None else inputs
        if not isinstance(repeat, Integral) or repeat < 1:
            raise InputError(f"repeat must be a positive integer, not {repeat!r}")
        if self.streams or self._turns or self._compiled.artifact.written:  # a profile changes nothing
            check_names(inputs, self._compiled.ports)
            _check_timeout(timeout)
        else:
            self.run(inputs, timeout)  # checks the call, and finds the variant and the fit that serve it
        with forks.GATE, needing_the_compiler("for a profile"):
            from pir.executor.profiling.timed_run import measure
        return measure(serving(self, inputs), inputs, repeat, timeout)

    def memory_stats(self) -> MemoryStats:
        """How much memory is held now, and the most that the last run held."""
        pools = self._pools.all
        if (weights := self._weight_bytes) is None:
            weights = self._weight_bytes = weight_bytes([self._compiled, *self._variants.values()])
        reserved = sum(pool.reserved + pool.records for pool in pools)
        return MemoryStats(sum(pool.live for pool in pools), self._pools.last_peak.value, reserved, *weights)

    def try_shrink_memory(self) -> int:
        """Gives all memory that no run is using back to the system or the device, and returns the number of bytes."""
        return self._pools.shrink()

    @property
    def weights(self) -> Weights:
        """A mapping that reads and replaces the weights by name."""
        return Weights(lambda: self._compiled, self._replace_weights)

    def _replace_weights(self, arrays: dict[str, Array]) -> None:
        if self._turns:
            self._turns.run(lambda _: self._replace_now(arrays))
        else:
            self._replace_now(arrays)

    def _replace_now(self, arrays: dict[str, Array]) -> None:
        with self._renewal.lock:
            old = self._compiled
            if old.trainable.issuperset(arrays):
                old.train(arrays)
            else:
                # What lies in a file cannot change, and compiling packs it straight from there.
                in_files = {name: x for name, x in arrays.items() if isinstance(x, np.ndarray) and is_mapped(x)}
                copies = {name: old.device.copy(x, HOST) for name, x in arrays.items() if name not in in_files}
                source = old.source.with_weights(in_files | copies)
                del copies  # so that each is freed once it is packed
                with needing_the_compiler("to replace these weights"):
                    self._compiled = build(source, old.options, old.fit)
            self._variants, self._weight_bytes = {}, None

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        metadata: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes | os.PathLike[str]] | None = None,
        target: str | None = None,
        cpu: str | None = None,
        prefix: str | None = None,
    ) -> None:
        """Writes a compiled file, which `pir.load_executable` opens, whole or not at all.

        `metadata` is a dict of what JSON can hold. `files` maps names to bytes, or to the `pathlib.Path` of a file to
        store, such as a tokenizer. There may be 1,024 files, and 256 MiB of files and metadata in all. Both come back as
        `Executable.metadata` and `Executable.files`. If one is not given, the executable's own is kept.

        A path that ends in .so, .dylib or .dll gets a library for C and its header. `target`, `cpu` and `prefix` are
        for that.
        """
        from pir.executor import pirc
        from pir.executor.export.platforms import is_library

        if not isinstance(path, str | os.PathLike):
            raise InputError(f"save takes the path of a file, not a {type(path).__name__}")
        path = Path(path).expanduser()
        refuse_storing(self._compiled.source.callbacks, "make a library of" if is_library(path) else "save")
        attachments = self._compiled.source.attachments.replaced(metadata, files)
        if is_library(path):
            with forks.GATE, needing_the_compiler("to make a library"):
                from pir.executor.export.library import export
            compiled = self._compiled
            source = dataclasses.replace(compiled.source, attachments=attachments)
            export(source, compiled.options, compiled.fit, path, target, cpu, prefix)
            return
        if (target, cpu, prefix) != (None, None, None):
            raise InputError(f"target, cpu and prefix are for a library (.so, .dylib or .dll), and not for {path.name}")
        with self._renewal.lock:
            pirc.save(self._compiled, attachments, path)


def _check_timeout(timeout: Any) -> None:
    if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):  # type: ignore[operator]
        raise InputError(f"timeout must be a number of seconds, not {timeout!r}")


class _Renewal:
    """Whoever replaces the compilation or its weights holds `lock`, so that no change is lost."""

    def __init__(self) -> None:
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self.lock = threading.Lock()


def parts_of(executable: Executable) -> tuple[Compiled, Pools]:
    """For pir's own tools."""
    return executable._compiled, executable._pools


def own_inputs(executable: Executable, inputs: Mapping[str, Any], lent: Collection[str]) -> dict[str, Any]:
    """Checked copies for `stream_out_of_turn`. The inputs named in `lent` are not copied."""
    compiled = executable._compiled
    ports = [port for port in compiled.ports if port.name not in lent]
    copies = copied_in({name: x for name, x in inputs.items() if name not in lent}, ports, compiled.device)
    return {**inputs, **copies}


def stream_out_of_turn(executable: Executable, inputs: Mapping[str, Any]) -> Items:
    """`Executable.stream`, for a caller that leaves the inputs alone, and ends the stream if the weights change."""
    return executable._stream(inputs, None)


def last_commit(executable: Executable) -> object:
    """Another object after each run that has assigned the weights."""
    return executable._compiled.last_commit


def serving(executable: Executable, inputs: Mapping[str, Any]) -> Compiled:
    """For pir's own tools: the compilation that runs on these inputs."""
    main = executable._compiled
    key = main.recipe.key(inputs) if main.recipe else None
    return main if key is None else executable._add_variant(key)


def _unpickle(
    text: bytes,
    weights: dict[str, np.ndarray],
    trainable: list[str],
    anonymous: list[str],
    recipe: Mapping[str, Any] | None,
    settings: dict[str, Any],
    metadata: bytes = b"{}",
    files: Mapping[str, bytes] | None = None,
) -> Executable:
    """Pickles name this function, so it keeps its name, its place and its parameters."""
    plan = Recipe.from_plain(recipe) if recipe else None
    source = Source(text, WeightTable({}), frozenset(trainable), frozenset(anonymous), plan).with_weights(weights)
    source = dataclasses.replace(source, attachments=Attachments(metadata, files))
    return Executable(build(source, options := Options(**settings)), options)
