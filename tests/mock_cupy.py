"""CuPy, NVRTC and the CUDA driver for a machine with two GPUs, as far as `executor/cuda/driver.py` uses them.

It takes each liberty that CUDA's documentation allows: queued work runs only at a wait, and reads its source only
then. Freed memory is poisoned at once. Kernels run on the emulated GPU.
"""

import contextlib
import ctypes
import importlib
import struct
import sys
import threading
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
from emulated_gpu import StrictArray, at, compiled

import pir.executor.cuda

MODULES = ("driver", "allocator", "contexts", "nvrtc", "blas")
HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2


class CudaError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class Pointer:
    def __init__(self, memory, offset):
        self.memory, self.offset, self.ptr, self.device_id = memory, offset, memory.ptr + offset, memory.device_id

    def __add__(self, offset):
        return Pointer(self.memory, self.offset + offset)


class GpuArray(StrictArray):
    def __init__(self, shape, dtype, data, strides=None):
        self.inner, self.data = at(data.ptr, tuple(shape), strides, np.dtype(dtype)), data


class Machine:
    """Its methods are the calls of CUDA's runtime and driver."""

    CUDARuntimeError = CudaError
    memcpyHostToDevice, memcpyDeviceToHost = HOST_TO_DEVICE, DEVICE_TO_HOST
    cudaDevAttrMemoryPoolsSupported = cudaMemAllocationTypePinned = cudaMemLocationTypeDevice = None
    cudaMemHandleTypeNone = cudaMemPoolAttrReleaseThreshold = streamCaptureModeRelaxed = None

    def __init__(self):
        self.thread, self.contexts = threading.local(), set()
        self.queues = defaultdict(list)
        """The work that is still to be done, by GPU and stream."""
        self.blocks, self.freed, self.misplaced_frees = {}, [], 0
        self.captured, self.spoiled, self.during_capture = None, False, lambda: None
        self.kernels, self.compilations, self.graph_launches, self.waits, self.device_waits = [], 0, 0, 0, 0
        self.capability, self.nvrtc_version, self.architectures = "90", (12, 9), (50, 60, 70, 75, 80, 90)

    def getDeviceCount(self):
        return 2

    def getDevice(self):
        return getattr(self.thread, "device", 0)

    def setDevice(self, number):
        self.thread.device = number
        self.contexts.add(number)

    def cuDeviceGet(self, device, number):
        device[0] = number

    def cuDevicePrimaryCtxGetState(self, device, flags, active):
        active[0] = device.value in self.contexts

    def queue(self, stream=0):
        self.contexts.add(self.getDevice())
        return self.queues[self.getDevice(), stream]

    def streamSynchronize(self, stream):
        self.waits += 1
        queue = self.queue(stream)
        while queue:
            queue.pop(0)()

    def deviceSynchronize(self):
        if self.captured is not None:
            self.spoiled = True
            raise CudaError(900)
        self.device_waits += 1
        for stream in {0, *(stream for device, stream in self.queues if device == self.getDevice())}:
            self.streamSynchronize(stream)

    def deviceGetAttribute(self, attribute, number):
        return 1

    def MemPoolProps(self, kind, handle, place, number):
        return number

    def memPoolCreate(self, number):
        return number

    def memPoolSetAttribute(self, *_):
        pass

    memPoolTrimTo = memPoolSetAttribute

    def mallocFromPoolAsync(self, size, pool, stream):
        block = np.zeros(size, np.uint8)
        self.blocks[block.ctypes.data] = block, pool
        return block.ctypes.data

    def freeAsync(self, address, stream):
        block, device = self.blocks.pop(address)
        self.freed.append(block)
        self.misplaced_frees += device != self.getDevice()
        queue = self.queue(stream)
        queue.append(lambda: block.fill(0xFF)) if queue else block.fill(0xFF)

    def memcpyAsync(self, target, source, size, kind, stream):
        self.queue(stream).append(lambda: ctypes.memmove(target, source, size))

    def memcpy(self, target, source, size, kind):
        self.memcpyAsync(target, source, size, kind, 0)
        self.streamSynchronize(0)

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        x, y, *_, stream = struct.unpack_from("=7I4xQ", config)
        kernel = self.kernels[function.value - 1]
        argument = ctypes.string_at(arguments[0], kernel.argument_bytes())

        def work():
            assert kernel.launch(argument, x, y) == 0

        if not stream:
            self.queue().append(work)
            return 0
        self.during_capture()
        self.captured.append(work)
        return 901 if self.spoiled else 0

    def graphLaunch(self, graph, stream):
        self.graph_launches += 1
        self.queue(stream).extend(graph)

    def begin_capture(self, mode):
        self.captured, self.spoiled = [], False

    def end_capture(self):
        graph, self.captured = self.captured, None
        if self.spoiled:
            raise CudaError(901)
        return SimpleNamespace(graphExec=graph)

    def module(self):
        def load(code):
            self.kernels.append(compiled(code.decode()))

        return SimpleNamespace(load=load, get_function=lambda name: SimpleNamespace(ptr=len(self.kernels)))

    def compileProgram(self, program, options):
        self.compilations += 1


def install(monkeypatch):
    """Imports the driver afresh, on a new machine."""
    machine = Machine()

    def stream(non_blocking):
        return SimpleNamespace(ptr=7, begin_capture=machine.begin_capture, end_capture=machine.end_capture)

    stream.null = contextlib.nullcontext()
    nvrtc = SimpleNamespace(
        getVersion=lambda: machine.nvrtc_version,
        getSupportedArchs=lambda: machine.architectures,
        createProgram=lambda source, *_: source,
        compileProgram=machine.compileProgram,
        getCUBIN=str.encode,
        destroyProgram=lambda program: None,
    )
    cuda = SimpleNamespace(
        runtime=machine,
        nvrtc=nvrtc,
        driver=SimpleNamespace(CUDADriverError=CudaError),
        Device=lambda number: SimpleNamespace(compute_capability=machine.capability),
        Stream=stream,
        Module=machine.module,
        MemoryPointer=Pointer,
        UnownedMemory=lambda ptr, size, owner, device: SimpleNamespace(ptr=ptr, owner=owner, device_id=device),
        get_current_stream=lambda: SimpleNamespace(ptr=0),
        alloc_pinned_memory=bytearray,
    )
    cupy = SimpleNamespace(cuda=cuda, ndarray=GpuArray, from_dlpack=lambda tensor: tensor.exported())
    mocks = {"cupy": cupy, "cupy.cuda": cuda, "cuda.pathfinder": SimpleNamespace(load_nvidia_dynamic_lib=None)}
    for name, module in mocks.items():
        monkeypatch.setitem(sys.modules, name, module)
    for name in MODULES:  # setting each first makes `monkeypatch` undo the imports below
        monkeypatch.setattr(pir.executor.cuda, name, None, raising=False)
        monkeypatch.setitem(sys.modules, f"pir.executor.cuda.{name}", None)
        del sys.modules[f"pir.executor.cuda.{name}"]
    importlib.import_module("pir.executor.cuda.contexts").driver_library = lambda: machine
    importlib.import_module("pir.executor.cuda.driver")
    return machine
