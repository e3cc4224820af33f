"""Runs a program that pauses between its forward and its backward pass."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pir.base import forks
from pir.errors import MemoryLimitError
from pir.executor.compiled import Compiled, build
from pir.executor.options import Options
from pir.executor.runtime.pausing import Exchange
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.pools import Pools
from pir.executor.source import Source
from pir.executor.training.fitting import refit

if TYPE_CHECKING:
    from pir.dialects.program import Program

KEPT_BYTES = 16 << 20
"""More than this is not kept for the next step, since the optimiser and the other layers need memory until then."""

Inputs = Mapping[str, Any]
Run = Generator[Exchange, None, list[Any]]


class Halves:
    """`wanted` has the places of the outputs whose gradients the pause takes. Each run under way has a pool of `pools`."""

    def __init__(self, program: Program, options: Options, wanted: Sequence[int], pools: Pools) -> None:
        with forks.GATE:
            self.compiled = build(Source.of(program), options, op=program._op)
        self.wanted, self.pools, self._refitting = wanted, pools, threading.Lock()

    def forward(self, inputs: Inputs) -> tuple[list[Any], Paused]:
        """The outputs, and the run that waits for their gradients."""
        while True:
            compiled = self.compiled
            try:
                return self._start(compiled, inputs, None)
            except MemoryLimitError as error:
                shortage = error.with_traceback(None)
            self.refit(compiled, inputs, (), shortage)

    def _start(self, compiled: Compiled, inputs: Inputs, pool: Pool | None) -> tuple[list[Any], Paused]:
        run = compiled.runner.stream(inputs, None, pool) if pool else self._run(compiled, inputs)
        exchange = next(run)
        outputs, exchange.outputs = exchange.outputs, []
        return outputs, Paused(self, compiled, inputs, run, exchange, [_zeros_like(outputs[i]) for i in self.wanted])

    def _run(self, compiled: Compiled, inputs: Inputs) -> Run:
        """Of the runs that end, one pool is kept if it is small: a layer may be paused a thousand times at once."""
        pool, ended = self.pools.claim(), False
        run = compiled.runner.stream(inputs, None, pool)
        try:
            exchange = next(run)
            self.pools.last_peak.value = pool.peak
            if len(self.pools.all) > 1:
                pool.free_idle()
            pool.context.thread = 0  # a forked child may go on with it
            yield exchange
            pool.context.thread = threading.get_ident()
            gradients, ended = _finished(run), True
            return gradients
        finally:
            run.close()
            keeps = ended and pool.reserved <= KEPT_BYTES and not self.pools.idle
            (self.pools.put_back if keeps else self.pools.drop)(pool)

    def refit(self, failed: Compiled, inputs: Inputs, given: Sequence[Any], shortage: MemoryLimitError) -> list[Any]:
        """Makes both passes again, on leaner plans until one fits. That plan is kept."""
        if failed.artifact.fitted is None:
            raise shortage

        def attempt(compiled: Compiled, pool: Pool | None) -> list[Any] | None:
            try:
                return self._start(compiled, inputs, pool)[1].resume(given)
            except MemoryLimitError:
                return None

        with self._refitting:
            if self.compiled is failed or (gradients := attempt(self.compiled, None)) is None:
                self.compiled, gradients = refit(self.compiled, inputs, attempt, shortage)
            return gradients


class Paused:
    """A run after its forward pass. Dropping it frees what it has saved."""

    def __init__(
        self, halves: Halves, compiled: Compiled, inputs: Inputs, run: Run, exchange: Exchange, zeros: list[Any]
    ) -> None:
        self._again = functools.partial(halves.refit, compiled, inputs)
        self._run, self._exchange, self._zeros = run, exchange, zeros
        self.shared = exchange.shared
        self._spans = None if exchange.borrowed is None else [*map(byte_bounds, exchange.borrowed)]

    def reads(self, start: int, end: int) -> bool:
        """Whether the backward pass may read the caller's memory between these addresses."""
        return self._spans is None or any(low < end and start < high for low, high in self._spans)

    def resume(self, given: Sequence[Any]) -> list[Any]:
        self._exchange.gradients = _completed(given, self._zeros)
        return _finished(self._run)

    def backward(self, given: Sequence[Any], check_inputs: Callable[[], None]) -> list[Any]:
        """The program's results, for the gradients of the wanted outputs. None stands for zeros.

        `check_inputs` is called if the forward pass has to be made again, which reads all of them.
        """
        try:
            return self.resume(given)
        except MemoryLimitError as error:
            shortage = error.with_traceback(None)
        check_inputs()
        return self._again(given, shortage)


def _finished(run: Run) -> list[Any]:
    try:
        next(run)
    except StopIteration as end:
        return list(end.value)
    raise AssertionError("a program pauses only once")


def _zeros_like(output: Any) -> Any:
    """They take no memory."""
    if isinstance(output, list):
        return [*map(_zeros_like, output)]
    return np.broadcast_to(np.zeros((), output.dtype), output.shape)


def _completed(given: Sequence[Any] | None, zeros: list[Any]) -> list[Any]:
    return [
        _completed(g, zero) if isinstance(zero, list) else np.zeros(zero.shape, zero.dtype) if g is None else g
        for g, zero in zip(given or [None] * len(zeros), zeros, strict=True)
    ]
