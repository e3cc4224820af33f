"""All the LLVM IR of one program: a function for each native instruction, their kernels, and the shared routines."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from pir.dialects.base import Op, TensorOp, ViewOp
from pir.dialects.constant import WeightOp
from pir.dialects.control import walk
from pir.dialects.program import Module
from pir.dialects.types import TensorType, type_of
from pir.executor.artifact import MachineCode, Main
from pir.executor.compile.cpu.emit.shared import Shared
from pir.executor.compile.cpu.emit.tensor import Order, row_major
from pir.executor.compile.cpu.llvm.code import Unit
from pir.executor.compile.cpu.region.control import (
    OPTIMISED_LINES,
    NativeCode,
    Region,
    RegionWriter,
    native_code,
    with_sources,
)
from pir.executor.compile.cpu.region.functions import function_code
from pir.executor.compile.cpu.region.main import main_unit, whole_program
from pir.executor.compile.cpu.region.timing import TimedRegion, TimerTable, lap, lap_unit
from pir.executor.compile.cpu.strided import strided_values
from pir.executor.compile.cpu.target import target
from pir.executor.compile.instructions import CallInstruction, NativeInstruction, OpInstruction, Plan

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
    functions: list[NativeCode]
    main: Main | None

    @property
    def codes(self) -> list[NativeCode]:
        return [*self.regions.values(), *self.functions]

    @property
    def notes(self) -> list[str]:
        slow = "so the code between its kernels is not optimised"
        return [
            f"{code.loop.place}: this loop, with the code around it, is past {OPTIMISED_LINES:,} machine operations, {slow}"
            for code in self.codes
            if code.loop and not code.is_hot and _weight_bytes(code.loop) < BYTES_PER_LINE * code.lines
        ]

    def routines(self) -> list[Text]:
        return [(text, True) for _, text in sorted(self.shared.routines.items())]

    def units(self) -> list[tuple[Unit, bool]]:
        """Each kernel stands alone, so that the cache has it for every program that needs it."""
        regions = [(code.unit, code.is_hot) for code in self.codes]
        if self.main:
            regions.append((main_unit([code.name for code in self.regions.values()]), False))
        return regions + [(unit, True) for unit in self.shared.kernels.values()]

    def machine_code(self, for_linker: bool) -> MachineCode:
        from pir.executor.compile.cpu.llvm import objects  # LLVM is slow to import

        shared, common = self.shared, self.routines()
        # Optimised code is half as long. That counts in a small library, and there it takes little time.
        is_small_library = for_linker and sum(code.lines for code in self.codes) < OPTIMISED_LINES
        texts = [(unit.text(), is_hot or is_small_library) for unit, is_hot in self.units()]
        compiled = objects.compile_all([*common, *texts], for_linker)
        largest = max(self.codes, key=lambda code: code.arena_bytes)
        return MachineCode(
            target=target(),
            routines=compiled[: len(common)],
            objects=compiled[len(common) :],
            literals=[literal if i in shared.read_literals else None for literal, i in shared.table.items()],
            sites=list(shared.sites),
            sends=shared.sends,
            frame_words=shared.frame_words,
            main=self.main,
            is_parallel=shared.parallel,
            blas_functions=frozenset(shared.blas_functions),
            arena_bytes=largest.arena_bytes,
            arena_lower_bound=largest.arena_lower_bound,
        )


def generate(
    shared: Shared,
    module: Module,
    plan: Plan,
    timers: TimerTable | None,
    may_be_whole: bool,
    strided: Mapping[int, int],
) -> Generated | None:
    """`strided` has the inputs that are written where they lie, with any strides, and their outputs."""
    whole = whole_program(plan) if may_be_whole else None
    natives = whole or [item for item in plan.walk() if type(item) is NativeInstruction]
    if not natives:
        return None
    shared.orders = _dense_values(module, plan)
    strided = strided if whole else {}
    shared.orders |= {plan.inputs[number]: None for number in strided}
    shared.strided = strided_values(plan, strided)
    shared.returned = {
        *plan.outputs,
        *(x for item in plan.walk() if isinstance(item, CallInstruction) for x in item.inputs),
    }
    shared.returned.update(*(function.results for function in plan.functions))
    for body in (plan.body, *(function.body for function in plan.functions)):
        with_sources(shared.returned, body, views=False)
    write: RegionWriter = Region
    if timers:
        write, shared.kernels[lap.name] = functools.partial(TimedRegion, timers), lap_unit()
    functions = function_code(shared, plan, timers)
    regions = {item: native_code(shared, item, f"region{i}", write) for i, item in enumerate(natives)}
    return Generated(shared, regions, functions, _main(shared, plan, natives, tuple(strided)) if whole else None)


def _main(shared: Shared, plan: Plan, natives: Sequence[NativeInstruction], strided: tuple[int, ...]) -> Main:
    weights = dict.fromkeys(x for item in natives for x in item.inputs if isinstance(x.owner, WeightOp))
    return Main(
        tuple(map(shared.in_frame, plan.inputs)),
        tuple((shared.slots[x], shared.in_frame(x)) for x in weights),
        tuple(map(shared.in_frame, plan.outputs)),
        strided,
    )


def _dense_values(module: Module, plan: Plan) -> dict[SSAValue, Order | None]:
    """The values that are row-major when the interpreter holds them: inputs, weights and reference kernels' results."""
    values = [*plan.inputs, *(op.result for op in walk(module.body) if isinstance(op, WeightOp))]
    for item in plan.walk():
        if isinstance(item, OpInstruction) and isinstance(item.op, TensorOp):
            values += () if isinstance(item.op, ViewOp) or item.grows else item.outputs
    types = {value: type_of(value) for value in values}
    return {v: row_major(len(t.shape)) for v, t in types.items() if isinstance(t, TensorType) and t.ranked}
