"""The text of the runtime."""

from __future__ import annotations

import functools

from pir.executor.compile.cpu.llvm.code import SHARED, Unit
from pir.executor.compile.cpu.llvm.routine import define_all
from pir.executor.compile.cpu.support import arrays, blas, boundary, pool, run, spread, system, team
from pir.executor.compile.cpu.target import compiling_for
from pir.executor.targets import CpuTarget


@functools.cache
def text(target: CpuTarget) -> str:
    """It runs on any CPU of the target's architecture."""
    unit = Unit()
    with compiling_for(target.baseline):
        define_all(unit, system, pool, arrays, run, boundary, team, spread, blas)
        system.define_probe(unit)
    return SHARED + unit.text()
