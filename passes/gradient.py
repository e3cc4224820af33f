"""Differentiation, as passes."""

from __future__ import annotations

from dataclasses import dataclass

from pir.dialects.program import Module
from pir.passes.base import ProgramPass


@dataclass(frozen=True)
class GradPass(ProgramPass):
    """Makes the outputs the gradients of the sum of the first output, one for each input or weight in `wrt`."""

    name = "pir-grad"
    wrt: tuple[str, ...]

    def run(self, module: Module) -> None:
        from pir.passes.autodiff import differentiate  # compiling lists the passes, and has no need of it

        differentiate(module, self.wrt, value=isinstance(self, ValueAndGradPass))


class ValueAndGradPass(GradPass):
    """As `grad`, with the loss as the first output."""

    name = "pir-value-and-grad"
