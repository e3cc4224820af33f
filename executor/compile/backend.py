"""What the compiler needs of a device. The base class is the CPU."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.ir import SSAValue

from pir.dialects.base import Op
from pir.dialects.factorisation import has_reference_kernel
from pir.dialects.program import Module
from pir.executor.compile.cpu.region import segments
from pir.executor.compile.cpu.table import has_native_form
from pir.executor.compile.instructions import Instruction, Plan
from pir.executor.compile.slots import Slots
from pir.executor.options import Options
from pir.executor.runtime.frame import Frame, Step
from pir.passes.pipeline import Target


class Backend:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.on_device: set[SSAValue] = set()
        """The values that do not live on the host."""

    def target(self) -> Target:
        """What the passes need to know."""
        return Target("cpu", has_native_form if self.options.opt_level else has_reference_kernel)

    def keeps_journal(self) -> bool:
        """Whether a run may write into its weights. Only native regions note what they overwrite."""
        options = self.options
        return options.device == "cpu" and options.opt_level == 2 and options.native_regions and options.inplace

    def may_be_whole(self) -> bool:
        """Whether a program whose instructions are all native is to get a `main`, which needs no interpreter."""
        options = self.options
        return options.device == "cpu" and options.opt_level == 2 and options.native_regions and not options.observer

    def is_native(self, op: Op) -> bool:
        """Whether `group` gives a product or a lookup on the host to the CPU's code generator."""
        if self.options.opt_level == 2 and self.options.native_regions:
            return has_native_form(op)
        return self.options.opt_level > 0 and segments.is_kernel(op)

    def group(self, module: Module, plan: Plan) -> None:
        """Replaces stretches of instructions by the ones that run them. The CPU compiles each plain `NativeInstruction`."""
        if self.options.opt_level == 2 and self.options.native_regions:
            segments.make_functions_native(plan)
            for region in plan.interpreted():
                segments.make_regions_native(region, in_loop=region is not plan.body)
        elif self.options.opt_level:
            for region in plan.interpreted():
                segments.make_kernels_native(region)

    def bind(self, instruction: Instruction, slots: Slots) -> Step | None:
        """The device's own step for an instruction; None leaves it to the runtime."""
        return None

    def shortcut(self, loop: Instruction, slots: Slots) -> Callable[[Frame], bool] | None:
        """What to try before the interpreter drives a While."""
        return None
