"""The CPU device: fused kernels at level 1, and whole regions at level 2, compiled with llvmlite."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.dialects.base import TensorOp, ViewOp
from pir.dialects.constant import WeightOp
from pir.dialects.control import walk
from pir.dialects.program import Module
from pir.dialects.types import TensorType, type_of
from pir.executor.compile.cpu import runtime, segments
from pir.executor.compile.cpu.code import Unit
from pir.executor.compile.cpu.emitter import Shared
from pir.executor.compile.cpu.jit import Library
from pir.executor.compile.cpu.region import generate, with_sources
from pir.executor.compile.cpu.support import has_native_form
from pir.executor.compile.cpu.team import MOST_THREADS
from pir.executor.compile.cpu.tensor import row_major
from pir.executor.compile.instructions import Instruction, NativeInstruction, OpInstruction, Plan
from pir.executor.device import Device
from pir.executor.runtime.cpu.call import NativeProgram, native_step
from pir.executor.runtime.cpu.host import usable_cores
from pir.executor.runtime.frame import Slots, Step
from pir.executor.runtime.pool import CheckedPool
from pir.passes.pipeline import Target


class CpuDevice(Device):
    def target(self) -> Target:
        return Target("cpu", has_native_form)

    def compile(self, module: Module, plan: Plan) -> None:
        options = self.options
        dense, returned = _dense_values(module, plan), with_sources(set(plan.outputs), plan.body, views=False)
        if options.opt_level == 2 and options.native_regions:
            segments.make_regions_native(plan.body)
        else:
            segments.make_kernels_native(plan.body)
        super().compile(module, plan)
        natives = [item for item in plan.body.walk() if isinstance(item, NativeInstruction)]
        if not natives:
            return
        team, shared = runtime.load(), Shared(module, poison=isinstance(options.pool(None), CheckedPool))
        shared.orders, shared.returned = dense, returned
        codes = [generate(shared, item, f"region{index}") for index, item in enumerate(natives)]
        units = [
            (Unit.joined([code.unit for code in codes if code.is_hot == hot]).text(), hot) for hot in (False, True)
        ]
        library = Library([unit for unit in (*units, (shared.kernels.text(), True)) if unit[0].strip()])
        threads = min(options.threads or usable_cores(), MOST_THREADS) if shared.parallel else 1
        literals = [x if i in shared.read_literals else np.empty(0) for i, x in enumerate(shared.literals)]
        self._program = NativeProgram(library, literals, shared.sites, shared.origins, team, threads)
        self._entries = {item: code.name for item, code in zip(natives, codes, strict=True)}
        largest = max(codes, key=lambda code: code.arena_bytes)
        self.arena_bytes, self.arena_lower_bound = largest.arena_bytes, largest.arena_lower_bound

    def bind(self, instruction: Instruction, slots: Slots) -> Step | None:
        if isinstance(instruction, NativeInstruction):
            return native_step(instruction, slots, self._program, self._entries[instruction])
        return None


def _dense_values(module: Module, plan: Plan) -> dict[Any, Any]:
    """The values that are row-major when the interpreter holds them: inputs, weights and reference kernels' results."""
    values = [*plan.inputs, *(op.result for op in walk(module.body) if isinstance(op, WeightOp))]
    for item in plan.body.walk():
        if (
            isinstance(item, OpInstruction)
            and isinstance(item.op, TensorOp)
            and not (isinstance(item.op, ViewOp) or item.grows)
        ):
            values += item.outputs
    return {v: row_major(len(t.shape)) for v in values if isinstance(t := type_of(v), TensorType) and t.ranked}
