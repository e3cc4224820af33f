"""What a device provides. The base class runs reference kernels on the host."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from pir.dialects.conv import ConvolutionOp
from pir.dialects.kernel import Array
from pir.dialects.linalg import MatMulOp
from pir.dialects.program import Module
from pir.executor.compile.instructions import Instruction, InstructionList, NativeInstruction, Plan
from pir.executor.options import Options
from pir.executor.runtime import blas
from pir.executor.runtime.frame import Slots, Step
from pir.executor.runtime.memory import HOST, Memory
from pir.executor.runtime.pool import Pool
from pir.passes.pipeline import Target


class Device:
    """One is made for each executable, so it may keep what it compiled."""

    memory: Memory = HOST
    """Where the outputs are."""
    arena_bytes = arena_lower_bound = 0
    """The size of the largest arena, and the most bytes that are live in it at once."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._limits_blas = False

    def target(self) -> Target:
        """What the passes need to know of this device."""
        return Target("cpu", lambda op: False)

    def compile(self, module: Module, plan: Plan) -> None:
        """Generates code, and may replace instructions by the ones that run it."""
        self._limits_blas = self.options.threads is not None and _calls_blas(plan.body)

    def memory_of(self, value: SSAValue) -> Memory:
        """Where `value` lives."""
        return HOST

    def bind(self, instruction: Instruction, slots: Slots) -> Step | None:
        """The device's own step for an instruction; None leaves it to the interpreter."""
        return None

    def running(self, pool: Pool) -> AbstractContextManager[Any]:
        """Surrounds each run."""
        return self._with_limited_blas() if self._limits_blas else np.errstate(all="ignore")

    @contextmanager
    def _with_limited_blas(self) -> Iterator[None]:
        with blas.limited(self.options.threads or 1), np.errstate(all="ignore"):
            yield

    def place(self, array: np.ndarray, memory: Memory) -> Array:
        """A constant or a weight, in `memory`."""
        return np.require(array, requirements=["C", "A"])

    def accept(self, value: Any) -> Array | None:
        """An input that is an array of this device or of the host, without a copy; None for anything else."""
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value)
        if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
            return value.get()
        if hasattr(value, "__dlpack__"):
            return np.from_dlpack(value.detach() if hasattr(value, "detach") else value)
        return None

    def is_usable(self, array: Array, memory: Memory) -> bool:
        """Whether kernels in `memory` can read an accepted array as it is."""
        flags = array.flags
        return bool(flags.c_contiguous and flags.aligned and array.dtype.isnative)

    def transfer(self, out: Array, array: Array) -> None:
        """Copies between any two arrays of one shape, on the device or the host."""
        np.copyto(out, array)


def _calls_blas(region: InstructionList) -> bool:
    """Whether the interpreter runs a product's reference kernel."""
    interpreted = (item for item in region.instructions if not isinstance(item, NativeInstruction))
    return any(
        isinstance(item.op, MatMulOp | ConvolutionOp) or any(map(_calls_blas, item.regions)) for item in interpreted
    )


def open_device(options: Options) -> Device:
    """CuPy and llvmlite are slow to import, so each is loaded only for the device that needs it."""
    if options.device == "cuda":
        from pir.executor.cuda.device import CudaDevice

        return CudaDevice(options)
    if options.opt_level == 0:
        return Device(options)
    from pir.executor.compile.cpu.device import CpuDevice

    return CpuDevice(options)
