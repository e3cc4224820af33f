"""The CUDA device."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from pir.dialects.base import Op, TensorOp, ViewOp
from pir.dialects.control import walk
from pir.dialects.internal import ToHostOp, TransferOp
from pir.dialects.kernel import Array
from pir.dialects.program import Module
from pir.dialects.slicing import IndexOp
from pir.errors import InputError, MemoryLimitError
from pir.executor.compile.instructions import Instruction, InstructionList, OpInstruction, Plan
from pir.executor.cuda import loops, steps
from pir.executor.cuda.calls import Routines
from pir.executor.cuda.gpu import Gpu, GpuKernel
from pir.executor.cuda.host_loops import compile_host_loops
from pir.executor.cuda.kernels import has_kernel, recorder
from pir.executor.cuda.loop_form import LoopForm
from pir.executor.cuda.recording import Recorders
from pir.executor.cuda.segments import GpuProgram, Segment, form_segments, is_recordable, segment_step
from pir.executor.cuda.sites import Sites
from pir.executor.device import Device
from pir.executor.options import Options
from pir.executor.runtime.frame import Slots, Step
from pir.executor.runtime.interpreter import Interpreter
from pir.executor.runtime.memory import HOST, Memory
from pir.executor.runtime.pool import Pool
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


class CudaDevice(Device):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.memory = self.gpu = open_gpu()
        self._on_device: set[SSAValue] = set()
        self._host_loops: dict[Instruction, Device] = {}
        self._loop_forms: dict[Instruction, LoopForm] = {}
        self._stacks: set[Op] = set()

    def target(self) -> Target:
        return cuda_target()

    def compile(self, module: Module, plan: Plan) -> None:
        gpu, sites = self.gpu, Sites(walk(module.body))
        recorders = Recorders(gpu, Routines(gpu.load), functools.cache(recorder), sites.numbers)
        self._program = GpuProgram(gpu, recorders, self._on_device, functools.partial(sites.check, gpu))
        self._on_device.update(module.on_device)
        returned = zip(plan.outputs, module.op.end.operands, strict=True)
        self._on_device.update([output for output, value in returned if value in self._on_device])
        if self.options.opt_level == 2 and self.options.native_regions:
            self._loop_forms = loops.loop_forms(plan.body, self._on_device)
            self._host_loops = compile_host_loops(module, plan.body, self._on_device, self.options)
            form_segments(plan.body, self._on_device)

    def memory_of(self, value: SSAValue) -> Memory:
        return self.gpu if value in self._on_device else HOST

    def bind(self, instruction: Instruction, slots: Slots) -> Step | None:
        op = instruction.op
        if instruction in self._host_loops:
            return self._host_loops[instruction].bind(instruction, slots)
        if form := self._loop_forms.pop(instruction, None):
            self._stacks.update(form.stacks.values())
            interpreted = self._interpreted(instruction, slots)
            return loops.LoopStep(form, slots, self._program, self.options.inplace, interpreted)
        if op in self._stacks:
            self._stacks.remove(op)
            return loops.stack_step(instruction, slots, self._interpreted(instruction, slots))
        if isinstance(instruction, Segment):
            return segment_step(instruction.members, slots, self._program)
        if not isinstance(instruction, OpInstruction):
            return None
        if isinstance(op, TransferOp):
            make = steps.to_host if isinstance(op, ToHostOp) else steps.to_device
            return make(instruction, slots, self._program)
        if isinstance(op, ViewOp):
            is_row = isinstance(op, IndexOp) and op.result in self._on_device
            return steps.index(instruction, slots, self.gpu) if is_row else None
        if is_recordable(instruction, self._on_device):
            return segment_step([instruction], slots, self._program)
        if isinstance(op, TensorOp) and op.result in self._on_device:
            return steps.reference(instruction, slots, self.gpu)
        return None

    def _interpreted(self, instruction: Instruction, slots: Slots) -> Step:
        """This asks `bind` again, which must by then have forgotten its own step for the instruction."""
        return Interpreter(self, slots).block(InstructionList([], [instruction]))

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
