"""The code that a program compiles to, as text."""

from __future__ import annotations

from pir.dialects.program import Module, Program
from pir.executor.artifact import Fit
from pir.executor.compile.backend import Backend
from pir.executor.compile.compiler import Lowered
from pir.executor.compile.cpu.llvm import objects
from pir.executor.compile.cpu.llvm.code import Unit
from pir.executor.options import Options


def native_listing(program: Program, opt_level: int, assembly: bool) -> str:
    """One module of LLVM IR, or its assembly, with the regions and their kernels. The runtime is only declared."""
    module = Module.of(program)
    lowered = Lowered(module.op, module.weights.table(), Backend(Options(opt_level=opt_level)), Fit(None, None))
    if (generated := lowered.generated()) is None:
        return f"{'#' if assembly else ';'} At -O{opt_level}, no instruction of this program is native code.\n"
    text = Unit.joined([unit for unit, _ in generated.units()]).text()
    return objects.translate(objects.job_for(text, True), assembly=True).decode() if assembly else text
