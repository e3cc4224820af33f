"""A program as a layer of another framework's model, which owns the weights and makes the loss. This part needs no framework."""

from __future__ import annotations

import functools
import threading
from typing import Any, NamedTuple

from pir.base import forks
from pir.dialects.constant import WeightOp
from pir.dialects.effects import first_send
from pir.dialects.program import Module, Program
from pir.errors import InputError
from pir.executor.executable import Executable, MemoryStats
from pir.executor.options import Options
from pir.executor.runtime.pools import Pools
from pir.executor.training.halves import Halves
from pir.passes.autodiff.halves import add_backward, make_pure

MOST_PLANS = 8
"""For how many sets of variables a compilation is kept. Past that, the oldest goes."""


class Plan(NamedTuple):
    """How to get the gradients of one set of inputs."""

    halves: Halves
    reach: dict[int, frozenset[int]]
    """For each output that has a gradient, the inputs that it depends on."""
    reached: list[int]
    """All of those inputs, in the order of their gradients."""


class Layer:
    """`program` has no named weights. Its inputs are the user's, then `weights`, and then a seed if it `draws`.

    Its outputs are the user's, and then a new value for each weight in `assigned`.
    """

    def __init__(
        self, program: Program, options: Options, weights: list[str], assigned: list[str], draws: bool
    ) -> None:
        self.program, self.options, self.weights, self.assigned, self.draws = program, options, weights, assigned, draws
        self.ports = program.inputs
        self.inputs = self.ports[: len(self.ports) - len(weights) - draws]
        self.outputs = program.outputs[: len(program.outputs) - len(assigned)]
        self._pools = Pools(functools.partial(options.pool, options.memory_limit))
        self._forward: Executable | None = None
        self._plans: dict[tuple[int, ...], Plan | None] = {}
        self._compiling = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Layer, (self.program, Options(**self.options.public()), self.weights, self.assigned, self.draws)

    def run(self, inputs: dict[str, Any]) -> list[Any]:
        """The forward pass alone."""
        with self._compiling:
            if self._forward is None:
                self._forward = Executable(self.program, self.options)
        outputs = self._forward.run(inputs)
        self._pools.peak = self._forward.memory_stats().peak_bytes
        return outputs

    def plan(self, wrt: tuple[int, ...]) -> Plan | None:
        """None if no output depends on the inputs at the places `wrt`."""
        with self._compiling:
            if wrt not in self._plans:
                self._plans = dict([*self._plans.items(), (wrt, self._new_plan(wrt))][-MOST_PLANS:])
            return self._plans[wrt]

    def _new_plan(self, wrt: tuple[int, ...]) -> Plan | None:
        with forks.GATE:
            if not (reach := add_backward(module := Module.of(self.program), wrt, len(self.outputs))):
                return None
        halves = Halves(module.program(), self.options, list(reach), self._pools)
        return Plan(halves, reach, sorted(frozenset().union(*reach.values())))

    def memory_stats(self) -> MemoryStats:
        pools, alone = self._pools.all.copy(), self._forward.memory_stats() if self._forward else MemoryStats(0, 0, 0)
        reserved = sum(pool.reserved + pool.records for pool in pools) + alone.reserved_bytes
        return MemoryStats(sum(pool.live for pool in pools) + alone.live_bytes, self._pools.peak, reserved)

    def try_shrink_memory(self) -> int:
        return self._pools.shrink() + (self._forward.try_shrink_memory() if self._forward else 0)


def layer_of(program: Program, options: Options) -> tuple[Layer, list[WeightOp]]:
    """The layer, and what the program says of each of its weights."""
    if options.device != "cpu":
        raise InputError(f"a layer runs only on the CPU, not on {options.device!r}")
    with forks.GATE:
        module = Module.of(program).required("make a layer of")
        if send := first_send(module.body):
            raise InputError("a program that sends items cannot be a layer: have it return them", send.place)
        weights, assigned, draws = make_pure(module)
    return Layer(Program(module.op, module.weights), options, [op.key for op in weights], assigned, draws), weights
