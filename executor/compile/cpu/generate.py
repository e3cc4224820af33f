"""All the LLVM IR of one program: a function for each native instruction, their kernels, and the shared routines."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pir.dialects.base import Op, TensorOp, ViewOp
from pir.dialects.constant import WeightOp
from pir.dialects.control import walk
from pir.dialects.program import Module
from pir.dialects.types import TensorType, type_of
from pir.executor.artifact import MachineCode
from pir.executor.compile.cpu.products import gemm
from pir.executor.compile.cpu.products.packing import rows_in_panels, weights_to_pack
from pir.executor.compile.cpu.region.control import OPTIMISED_LINES, NativeCode, Region, native_code, with_sources
from pir.executor.compile.cpu.region.emitter import Shared
from pir.executor.compile.cpu.region.tensor import row_major
from pir.executor.compile.cpu.region.timing import TimedRegion, TimerTable, lap_routine
from pir.executor.compile.cpu.support import routines
from pir.executor.compile.instructions import NativeInstruction, OpInstruction, Plan
from pir.executor.compile.literals import Literals
from pir.executor.compile.slots import Slots
from pir.executor.runtime.cpu.host import host

Text = tuple[str, bool]
"""LLVM IR that is compiled on its own, and whether it is worth the time to optimise."""
BYTES_PER_LINE = 100
"""A loop that reads this much of its weights for each line of its code spends next to no time between its kernels."""


def _weight_bytes(loop: Op) -> int:
    weights = {value.owner for op in loop.walk() for value in op.operands}
    return sum(op.type.nbytes or 0 for op in weights if isinstance(op, WeightOp))


@dataclass
class Generated:
    shared: Shared
    regions: dict[NativeInstruction, NativeCode]

    @property
    def functions(self) -> dict[NativeInstruction, str]:
        return {instruction: code.name for instruction, code in self.regions.items()}

    @property
    def notes(self) -> list[str]:
        slow = "so the code between its kernels is not optimised"
        return [
            f"{code.loop.place}: this loop, with the code around it, is past {OPTIMISED_LINES:,} machine operations, {slow}"
            for code in self.regions.values()
            if code.loop and not code.is_hot and _weight_bytes(code.loop) < BYTES_PER_LINE * code.lines
        ]

    def routines(self) -> list[Text]:
        products = (gemm.text(self.shared.factors[name]) for name in sorted(self.shared.factors))
        return [(text, True) for text in (routines.text(), *products)]

    def texts(self) -> list[Text]:
        """Each kernel stands alone, so that the cache has it for every program that needs it."""
        regions = [(code.unit.text(), code.is_hot) for code in self.regions.values()]
        return regions + [(unit.text(), True) for unit in self.shared.kernels.values()]

    def machine_code(self) -> MachineCode:
        from pir.executor.compile.cpu.llvm import objects  # LLVM is slow to import

        shared, common = self.shared, self.routines()
        compiled = objects.compile_all([*common, *self.texts()])
        largest = max(self.regions.values(), key=lambda code: code.arena_bytes)
        return MachineCode(
            host=host() if shared.calls_blas else host()._replace(blas_bits=0),
            routines=compiled[: len(common)],
            objects=compiled[len(common) :],
            literals=[literal if i in shared.read_literals else None for literal, i in shared.table.items()],
            sites=list(shared.sites),
            sends=list(shared.sends),
            origins=list(shared.origins),
            is_parallel=shared.parallel,
            arena_bytes=largest.arena_bytes,
            arena_lower_bound=largest.arena_lower_bound,
        )


def generate(
    module: Module, plan: Plan, literals: Literals, slots: Slots, poison: bool, timers: TimerTable | None
) -> Generated | None:
    natives = [item for item in plan.body.walk() if type(item) is NativeInstruction]
    if not natives:
        return None
    shared = Shared(module, literals, slots, poison)
    shared.orders, shared.returned = (
        _dense_values(module, plan),
        with_sources(set(plan.outputs), plan.body, views=False),
    )
    shared.packed, shared.rows_in_panels = weights_to_pack(module, literals), rows_in_panels(module, literals)
    write: Callable[..., Region] = Region
    if timers:
        write, shared.kernels["pir_lap"] = functools.partial(TimedRegion, timers), lap_routine()
    return Generated(shared, {item: native_code(shared, item, f"region{i}", write) for i, item in enumerate(natives)})


def _dense_values(module: Module, plan: Plan) -> dict[Any, Any]:
    """The values that are row-major when the interpreter holds them: inputs, weights and reference kernels' results."""
    values = [*plan.inputs, *(op.result for op in walk(module.body) if isinstance(op, WeightOp))]
    for item in plan.body.walk():
        if isinstance(item, OpInstruction) and isinstance(item.op, TensorOp):
            values += () if isinstance(item.op, ViewOp) or item.grows else item.outputs
    types = {value: type_of(value) for value in values}
    return {v: row_major(len(t.shape)) for v, t in types.items() if isinstance(t, TensorType) and t.ranked}
