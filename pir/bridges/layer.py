"""A program as a layer of another framework's model, which owns the weights and makes the loss. This part needs no framework."""

from __future__ import annotations

import functools
import threading
from typing import Any, NamedTuple

from pir.base import forks
from pir.dialects.constant import WeightOp
from pir.dialects.effects import first_send
from pir.dialects.modes import layers_with_modes, settle_modes
from pir.dialects.program import Module, Program
from pir.errors import InputError
from pir.executor.executable import Executable, MemoryStats
from pir.executor.options import Options
from pir.executor.runtime.pools import Pools
from pir.executor.training.halves import Halves
from pir.passes.autodiff.halves import add_backward, make_pure

MOST_PLANS = 8
"""For how many sets of variables, and modes, a compilation is kept. Past that, the oldest goes."""

Mode = frozenset[str]
"""The names of the layers that are in evaluation."""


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
        self.switchable = layers_with_modes(program._op)
        """The layers inside that act differently in evaluation."""
        self._forwards: dict[Mode, Executable] = {}
        self._plans: dict[tuple[tuple[int, ...], Mode], Plan | None] = {}
        self._compiling = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Layer, (self.program, Options(**self.options.public()), self.weights, self.assigned, self.draws)

    def run(self, inputs: dict[str, Any], mode: Mode = frozenset()) -> list[Any]:
        """The forward pass alone."""
        with self._compiling:
            if mode not in self._forwards:
                new = Executable(self._module(mode).program() if mode else self.program, self.options)
                self._forwards = dict([*self._forwards.items(), (mode, new)][-MOST_PLANS:])
            forward = self._forwards[mode]
        outputs = forward.run(inputs)
        self._pools.last_peak.value = forward.memory_stats().peak_bytes
        return outputs

    def plan(self, wrt: tuple[int, ...], mode: Mode = frozenset()) -> Plan | None:
        """None if no output depends on the inputs at the places `wrt`."""
        with self._compiling:
            key = wrt, mode
            if key not in self._plans:
                self._plans = dict([*self._plans.items(), (key, self._new_plan(wrt, mode))][-MOST_PLANS:])
            return self._plans[key]

    def _module(self, mode: Mode) -> Module:
        with forks.GATE:
            module = Module.of(self.program)
            settle_modes(module, mode)
        return module

    def _new_plan(self, wrt: tuple[int, ...], mode: Mode) -> Plan | None:
        module = self._module(mode)
        with forks.GATE:
            if not (reach := add_backward(module, wrt, len(self.outputs))):
                return None
        halves = Halves(module.program(), self.options, list(reach), self._pools)
        return Plan(halves, reach, sorted(frozenset().union(*reach.values())))

    def memory_stats(self) -> MemoryStats:
        pools, alone = self._pools.all.copy(), [forward.memory_stats() for forward in self._forwards.values()]
        reserved = sum(pool.reserved + pool.records for pool in pools) + sum(x.reserved_bytes for x in alone)
        live = sum(pool.live for pool in pools) + sum(x.live_bytes for x in alone)
        return MemoryStats(live, self._pools.last_peak.value, reserved)

    def try_shrink_memory(self) -> int:
        return self._pools.shrink() + sum(forward.try_shrink_memory() for forward in self._forwards.values())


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
