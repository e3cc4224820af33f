"""Runs a gradient program within its memory limit, by recomputing as much as that takes.

The compiler plans for the limit, but trip counts, dynamic sizes and kernels' scratch show only in a run. A run changes
nothing, so one that does not fit is simply made again on a leaner plan, which is then kept.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pir.dialects.control import ProgramOp
from pir.dialects.kernel import Array
from pir.dialects.program import Module, Program
from pir.dialects.types import TensorType, type_of
from pir.errors import MemoryLimitError
from pir.executor.compile.compiled import Compiled
from pir.executor.device import open_device
from pir.executor.executable import Executable
from pir.executor.options import Options
from pir.passes.autodiff.checkpoint import Spacing, checkpoint
from pir.passes.autodiff.footprint import InputShapes
from pir.passes.autodiff.recompute import Planner, keep_joins
from pir.units import format_bytes

TRIAL_BYTES = 256 << 20
"""The most that a run may take, past its limit, to measure the smallest limit for an error. Above it, that is estimated."""
SCRATCH_BYTES = 32 << 20
"""What an estimate allows for kernels' scratch."""


@dataclass(frozen=True)
class Plan:
    spacing: Spacing | None
    """How loops are checkpointed."""
    share: float | None
    """The part of the limit that straight-line code is planned for: 0 for as little as can be, None for no plan."""
    shapes: InputShapes = ()


FIRST = Plan(Spacing.GROWING, 0.96)
LAST_RESORTS = (Plan(Spacing.HALVING, 0), Plan(Spacing.GROWING, 0), Plan(None, 0), Plan(None, None))
"""These do not depend on the limit. Recomputing can cost more memory than it saves, as it does in a short loop."""
PLANS = (FIRST, Plan(Spacing.GROWING, 0.85), Plan(Spacing.HALVING, 0.85), *LAST_RESORTS)


@dataclass(frozen=True)
class _Outcome:
    """What a plan made of the program."""

    spacing: Spacing | None
    untouched: bool
    order: tuple[int, ...]
    peak: int = field(compare=False)


@dataclass
class _TriedBefore(Exception):
    """A plan comes to the same program as an earlier one."""

    outcome: _Outcome
    plan: Plan


def _is_static(program: ProgramOp) -> bool:
    return all(isinstance(t := type_of(x), TensorType) and t.size is not None for x in program.body.args)


class _PlannedCompiled(Compiled):
    def __init__(self, module: Module, options: Options, plan: Plan, tried: Collection[_Outcome]) -> None:
        if plan.spacing and not checkpoint(module, plan.spacing):
            plan = replace(plan, spacing=None)
        if plan.share is not None:
            keep_joins(module)

        def fit(module: Module) -> None:
            planner = Planner(module.body, plan.shapes, options.inplace and options.opt_level > 0)
            sized = bool(plan.shapes) or _is_static(module.op)
            budget = None if plan.share is None or not sized else int(plan.share * (options.memory_limit or 0))
            order = planner.ops if budget is None else planner.within(budget)
            numbers = {op: number for number, op in enumerate(planner.ops)}
            self.outcome = _Outcome(
                plan.spacing, plan.share is None, tuple(map(numbers.__getitem__, order)), planner.peak(order)
            )
            self.plan_met = plan if budget is None or self.outcome.peak <= budget else replace(plan, share=0)
            """The plan that this comes to: one whose share is too small gets the leanest order."""
            if self.outcome in tried:
                raise _TriedBefore(self.outcome, self.plan_met)
            planner.apply(order)

        super().__init__(module, open_device(options), fit)


class FittedExecutable(Executable):
    """Made by `pir.compile` for a gradient program with a `memory_limit`."""

    _compiled: _PlannedCompiled

    def __init__(self, program: Program, options: Options, plan: Plan = FIRST) -> None:
        self._plan, self._replanning = plan, threading.Lock()
        super().__init__(program, options)
        self._has_tapes = self._compiled.outcome.spacing is not None

    def _compile(self, weights: dict[str, Array]) -> Compiled:
        return _PlannedCompiled(Module.of(Program(self._op, weights)), self._options, self._plan, ())

    def _replace_weights(self, arrays: dict[str, Array]) -> None:
        with self._replanning:
            super()._replace_weights(arrays)

    def run(self, inputs: Mapping[str, Any] | None = None, timeout: float | None = None) -> list[Any]:
        started, compiled = time.monotonic(), self._compiled
        try:
            return super().run(inputs, timeout)
        except MemoryLimitError as error:
            shortage = error.with_traceback(None)

        def attempt(executable: Executable) -> list[Any] | None:
            left = None if timeout is None else max(0, started + timeout - time.monotonic())
            try:
                return Executable.run(executable, inputs, left)
            except MemoryLimitError:
                return None

        shapes = tuple(None if port.is_array else tuple(np.shape((inputs or {})[port.name])) for port in self._ports)
        shapes = () if _is_static(self._op) else shapes
        plans = [replace(plan, shapes=shapes, spacing=plan.spacing if self._has_tapes else None) for plan in PLANS]
        with self._replanning:
            if self._compiled is not compiled and (outputs := attempt(self)) is not None:
                return outputs  # another thread has found a plan
            before, tried = (self._plan, self._compiled), {self._compiled.outcome: self._compiled.plan_met}
            for plan in dict.fromkeys(plans):
                if plan in tried.values() or (plan.share and replace(plan, share=0) in tried.values()):
                    continue
                try:
                    module = Module.of(Program(self._op, self._host_weights()))
                    self._compiled, self._plan = _PlannedCompiled(module, self._options, plan, tried), plan
                except _TriedBefore as repeat:
                    del tried[repeat.outcome]  # the new key's peak is for these shapes
                    tried[repeat.outcome] = repeat.plan
                    continue
                tried[self._compiled.outcome] = self._compiled.plan_met
                if (outputs := attempt(self)) is not None:
                    return outputs
            self._plan, self._compiled = before
        last_resorts = {outcome: plan for outcome, plan in tried.items() if not plan.share and plan.shapes == shapes}
        raise self._refusal(shortage, last_resorts, attempt)

    def _refusal(
        self, shortage: MemoryLimitError, last_resorts: Mapping[_Outcome, Plan], attempt: Callable[[Executable], Any]
    ) -> MemoryLimitError:
        """The error for a limit that no plan meets."""
        limit, program = self._options.memory_limit or 0, Program(self._op, self._host_weights())
        peaks: list[int] = []
        for outcome, plan in last_resorts.items():
            room = min(peaks, default=TRIAL_BYTES)
            if room > limit and outcome.peak < 2 * TRIAL_BYTES:
                trial = FittedExecutable(program, replace(self._options, memory_limit=room, observer=None), plan)
                if attempt(trial) is not None:
                    peaks.append(trial.memory_stats().peak_bytes)
        needed = min(peaks, default=int(min(outcome.peak for outcome in last_resorts) * 1.1) + SCRATCH_BYTES)
        refused = f"the memory limit of {format_bytes(limit)} cannot be met, even by recomputing"
        if needed <= (limit if peaks else max(limit, TRIAL_BYTES)):  # what takes the memory depends on the data
            return MemoryLimitError(f"{refused}: {shortage.message}", shortage.place)
        smallest = f"{needed} bytes ({_rounded_up(needed)})"
        return MemoryLimitError(f"{refused}; the smallest that can is {smallest if peaks else f'about {smallest}'}")


def _rounded_up(count: int) -> str:
    """A size as `memory_limit` takes it, and no less than `count`."""
    unit, size = ("MiB", 2**20) if count >= 2**20 else ("KiB", 2**10)
    return f"{math.ceil(10 * count / size) / 10} {unit}"
