"""The CUDA device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pir.dialects.base import Op, TensorOp, ViewOp
from pir.dialects.control import walk
from pir.dialects.internal import ToHostOp, TransferOp
from pir.dialects.kernel import Array
from pir.dialects.program import Module
from pir.dialects.python import PythonOp
from pir.dialects.slicing import IndexOp
from pir.errors import InputError, MemoryLimitError
from pir.executor.compile.backend import Backend
from pir.executor.compile.cpu.region.segments import make_functions_native
from pir.executor.compile.instructions import Instruction, OpInstruction, Plan
from pir.executor.compile.slots import Slots
from pir.executor.cuda import loops, steps
from pir.executor.cuda.calls import Routines
from pir.executor.cuda.gpu import Gpu, GpuKernel
from pir.executor.cuda.host_loops import make_host_loops_native
from pir.executor.cuda.kernels import has_kernel, recorder
from pir.executor.cuda.loop_form import LoopForm
from pir.executor.cuda.recording import Recorders
from pir.executor.cuda.segments import GpuProgram, Segment, form_segments, is_recordable, segment_step
from pir.executor.cuda.sites import Sites
from pir.executor.options import Options
from pir.executor.reference.binding import step_for
from pir.executor.runtime.device import Device
from pir.executor.runtime.frame import Frame, Step
from pir.executor.runtime.memory import HOST, Memory
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.python_calls import python_step
from pir.passes.pipeline import Target

INSTALL = 'pip install ".[cuda12]" or pip install ".[cuda13]", to suit the CUDA version that nvidia-smi shows'


def open_gpu() -> Gpu:
    try:
        from pir.executor.cuda.driver import current_gpu
    except ImportError:
        raise InputError(f"the cuda device needs CuPy: run {INSTALL}") from None
    try:
        return current_gpu()
    except (RuntimeError, OSError) as error:
        cause = str(error).strip().partition("\n")[0]
        message = f"the cuda device found no usable GPU ({cause}). It needs an NVIDIA GPU, its driver, and {INSTALL}"
        raise InputError(message) from None


def cuda_target() -> Target:
    return Target("cuda", has_kernel)


class CudaDevice(Device, Backend):
    """It records its kernels for the shapes of each run, so it is both the compiler's backend and the run's device."""

    def __init__(self, options: Options) -> None:
        Device.__init__(self, options.threads)
        Backend.__init__(self, options)
        self.memory = self.gpu = open_gpu()
        self._loop_forms: dict[Instruction, LoopForm] = {}
        self._stacks: set[Op] = set()

    def target(self) -> Target:
        return cuda_target()

    def group(self, module: Module, plan: Plan) -> None:
        gpu, sites = self.gpu, Sites(walk(module.body))
        recorders = Recorders(gpu, Routines(gpu.load), functools.cache(recorder), sites.numbers)
        self._program = GpuProgram(gpu, recorders, self.on_device, functools.partial(sites.check, gpu))
        self.on_device.update(module.on_device)
        returned = zip(plan.outputs, module.op.end.operands, strict=True)
        self.on_device.update([output for output, value in returned if value in self.on_device])
        if self.options.opt_level == 2 and self.options.native_regions:
            self._loop_forms = loops.loop_forms(plan.body, self.on_device)
            self._stacks = {op for form in self._loop_forms.values() for op in form.stacks.values()}
            make_functions_native(plan, self.on_device)
            for region in plan.interpreted():
                make_host_loops_native(region, self.on_device)
                form_segments(region, self.on_device)

    def shortcut(self, loop: Instruction, slots: Slots) -> Callable[[Frame], bool] | None:
        form = self._loop_forms.get(loop)
        return loops.LoopStep(form, slots, self._program, self.options.inplace) if form else None

    def bind(self, instruction: Instruction, slots: Slots) -> Step | None:
        op = instruction.op
        if isinstance(instruction, Segment):
            return segment_step(instruction.members, slots, self._program)
        if not isinstance(instruction, OpInstruction):
            return None
        if isinstance(op, PythonOp):
            return self._python_step(instruction, op, slots)
        if op in self._stacks:
            memory = self.gpu if op.result in self.on_device else HOST
            return loops.stack_step(instruction, slots, step_for(slots.reference(instruction), op, memory))
        if isinstance(op, TransferOp):
            make = steps.to_host if isinstance(op, ToHostOp) else steps.to_device
            return make(instruction, slots, self._program)
        if isinstance(op, ViewOp):
            is_row = isinstance(op, IndexOp) and op.result in self.on_device
            return steps.index(instruction, slots, self.gpu) if is_row else None
        if is_recordable(instruction, self.on_device):
            return segment_step([instruction], slots, self._program)
        if isinstance(op, TensorOp) and op.result in self.on_device:
            return steps.reference(instruction, slots, self.gpu)
        return None

    def _python_step(self, instruction: OpInstruction, op: PythonOp, slots: Slots) -> Step:
        memories = [self.gpu if value in self.on_device else HOST for value in instruction.outputs]
        call = python_step(slots.reference(instruction), op.run, self, memories)

        def step(frame: Frame) -> None:
            kernel = frame.pool.kernels[self.gpu]
            assert isinstance(kernel, GpuKernel)
            if kernel.mailbox:  # a kernel that came before may yet fail
                self.gpu.wait()
                self._program.check(kernel.mailbox)
            call(frame)

        return step

    @contextmanager
    def running(self, pool: Pool) -> Iterator[None]:
        kernel = pool.kernels[self.gpu]
        assert isinstance(kernel, GpuKernel)
        try:
            with np.errstate(all="ignore"), self.gpu.current():
                yield
        finally:  # an index out of range came before any error that the host has met since
            if kernel.mailbox:
                self._program.check(kernel.mailbox)

    def place(self, array: np.ndarray, memory: Memory) -> Array:
        if memory is HOST and isinstance(array, np.ndarray):
            return super().place(array, memory)
        if memory is not HOST and self.gpu.owns(array):
            return array
        try:
            with self.gpu.current():
                self.transfer(out := memory.xp.empty(array.shape, array.dtype.newbyteorder("=")), array)
        except MemoryError:
            raise MemoryLimitError("out of memory: the weights do not fit on the GPU") from None
        return out

    def accept(self, value: Any) -> Array | None:
        with self.gpu.current():
            array = self.gpu.adopt(value)
        return super().accept(value) if array is None else array

    def is_usable(self, array: Array, memory: Memory) -> bool:
        if memory is HOST:
            return isinstance(array, np.ndarray) and super().is_usable(array, memory)
        return self.gpu.owns(array) and array.flags.c_contiguous

    def transfer(self, out: Array, array: Array) -> None:
        gpu = self.gpu
        if isinstance(out, np.ndarray) and isinstance(array, np.ndarray):
            np.copyto(out, array)
            return
        with gpu.current():
            if isinstance(array, np.ndarray):
                gpu.upload(out, np.require(array, out.dtype, "C"))
            elif not isinstance(out, np.ndarray):
                gpu.copy(out, array)
            elif array.flags.c_contiguous:
                gpu.download(out, array)
            else:
                gpu.copy(dense := gpu.xp.empty(array.shape, array.dtype), array)
                gpu.download(out, dense)
