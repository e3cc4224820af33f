"""A real GPU: CuPy for arrays, and the driver's own entry points for launches, where each microsecond counts.

All work goes to the default stream, on which CuPy and PyTorch also put theirs unless told otherwise.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from pir.dialects.base import Ints
from pir.dialects.kernel import Array
from pir.dialects.types import DType
from pir.errors import RunError
from pir.executor.cuda.blas import WORKSPACE_BYTES, Blas
from pir.executor.cuda.calls import Call, Launch
from pir.executor.cuda.gpu import Gpu
from pir.executor.cuda.nvrtc import compile_kernel
from pir.executor.cuda.prelude import THREADS
from pir.executor.cuda.source import ENTRY

KEPT_BYTES = 128 << 20
"""How much freed memory the driver may keep for us, until a shrink. Each run's outputs come out of it."""
MOST_KERNELS = 2048
"""How many compiled kernels are kept for programs that are yet to be compiled."""
_CONFIG = "7I4xQQI12x"  # a CUlaunchConfig, padded to 64 bytes
_ARGUMENT_BYTES = 32764
_OUT_OF_MEMORY = 2
_DLPACK_CUDA = (2, 13)


def current_gpu() -> CupyGpu:
    """Raises CuPy's error if there is no GPU, no driver or no NVRTC."""
    return _gpu(runtime.getDevice())


@functools.cache
def _gpu(number: int) -> CupyGpu:
    cupy.cuda.nvrtc.getVersion()
    return CupyGpu(number)


class _Allocation:
    """Memory from a stream-ordered pool: neither taking it nor freeing it waits for the GPU."""

    __slots__ = ("address",)

    def __init__(self, size: int, pool: int) -> None:
        self.address = 0
        self.address = runtime.mallocFromPoolAsync(size, pool, 0)

    def __del__(self, free: Any = runtime.freeAsync, exiting: Any = sys.is_finalizing) -> None:
        if self.address and not exiting():
            free(self.address, 0)


class _Function:
    def __init__(self, code: bytes) -> None:
        self.module = cupy.cuda.Module()
        self.module.load(code)
        self.handle = ctypes.c_void_p(self.module.get_function(ENTRY).ptr)


@functools.cache
def _packer(words: int, rest: int) -> Callable[..., None]:
    if 8 * words + rest > _ARGUMENT_BYTES:
        raise RunError("a kernel has too many operands and axes for CUDA")
    return struct.Struct(f"={_CONFIG}{words}q{rest}s").pack_into


class CupyGpu(Gpu):
    def __init__(self, number: int) -> None:
        self.load = functools.lru_cache(MOST_KERNELS)(self._compile)  # type: ignore[method-assign]
        super().__init__(cupy)
        self._number, self._architecture = number, int(cupy.cuda.Device(number).compute_capability)
        self._inside = threading.local()
        self._pool = None
        if runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryPoolsSupported, number):
            kind, place = runtime.cudaMemAllocationTypePinned, runtime.cudaMemLocationTypeDevice
            self._pool = runtime.memPoolCreate(runtime.MemPoolProps(kind, runtime.cudaMemHandleTypeNone, place, number))
            runtime.memPoolSetAttribute(self._pool, runtime.cudaMemPoolAttrReleaseThreshold, KEPT_BYTES)
        self._driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        self._buffer = (ctypes.c_char * (64 + _ARGUMENT_BYTES))()
        self._arguments = (ctypes.c_void_p * 1)(ctypes.addressof(self._buffer) + 64)
        self._recorder = cupy.cuda.Stream(non_blocking=True)
        """Graphs are captured here, since the default stream does not allow that. Nothing runs on it."""
        self._blas: dict[int, Blas] = {}
        self._workspace: Any = None

    def allocate(self, size: int) -> Array:
        if size >= 1 << 62:
            raise MemoryError
        try:
            if self._pool is None:
                memory = cupy.cuda.Memory(max(size, 1))
            else:
                owner = _Allocation(max(size, 1), self._pool)
                memory = cupy.cuda.UnownedMemory(owner.address, size, owner, self._number)
        except runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError from None
            raise
        return cupy.ndarray((size,), np.uint8, cupy.cuda.MemoryPointer(memory, 0))

    def view(self, raw: Array, shape: Sequence[int], dtype: DType) -> Array:
        return cupy.ndarray(shape, dtype, raw.data)

    def strided(self, array: Array, offset: int, shape: Ints, strides: Ints) -> Array:
        return cupy.ndarray(shape, array.dtype, array.data + offset if offset else array.data, strides)

    def trim(self) -> None:
        if self._pool is not None:
            with self.current():
                self.wait()
                runtime.memPoolTrimTo(self._pool, 0)

    @contextmanager
    def current(self) -> Iterator[None]:
        if getattr(self._inside, "now", False):
            yield
            return
        before = runtime.getDevice()
        try:
            self._inside.now = True
            runtime.setDevice(self._number)  # this also gives a new thread its context
            if (stream := cupy.cuda.get_current_stream()).ptr:
                stream.synchronize()  # the caller's arrays may still be being written there
            with cupy.cuda.Stream.null:
                try:
                    yield
                finally:
                    self.wait()
        except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
            raise RunError(f"CUDA failed: {error}") from None
        finally:
            self._inside.now = False
            if before != self._number:
                runtime.setDevice(before)

    def owns(self, value: Any) -> bool:
        return isinstance(value, cupy.ndarray) and (value.data.device_id == self._number or not value.size)

    def adopt(self, value: Any) -> Array | None:
        if not isinstance(value, cupy.ndarray):
            if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _DLPACK_CUDA:
                value = cupy.from_dlpack(value.detach() if hasattr(value, "detach") else value)
            elif hasattr(value, "__cuda_array_interface__"):
                value = cupy.asarray(value)
            else:
                return None
        return value if self.owns(value) else value.get()

    def pinned(self, words: int) -> np.ndarray:
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(8 * words), np.int64, words)

    def upload(self, out: Array, array: np.ndarray) -> None:
        runtime.memcpyAsync(out.data.ptr, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, 0)

    def download(self, out: np.ndarray, array: Array) -> None:
        runtime.memcpy(out.ctypes.data, array.data.ptr, out.nbytes, runtime.memcpyDeviceToHost)

    def wait(self) -> None:
        runtime.streamSynchronize(0)

    def _compile(self, source: str) -> _Function:
        return _Function(compile_kernel(source, self._architecture))

    def issue(self, calls: Sequence[Call], bases: Sequence[int]) -> None:
        with self.lock:  # threads share the argument buffer and the cuBLAS handle
            self._issue(calls, bases, 0)

    def _issue(self, calls: Sequence[Call], bases: Sequence[int], stream: int) -> None:
        buffer, arguments, launch = self._buffer, self._arguments, self._driver.cuLaunchKernelEx
        for call in calls:
            words = [bases[base] + offset for base, offset in call.words]
            if isinstance(call, Launch):
                _, function, (x, y), rest = call
                _packer(len(words), len(rest))(buffer, 0, x, y, 1, THREADS, 1, 1, 0, stream, 0, 0, *words, rest)
                if status := launch(buffer, function.handle, arguments, None):
                    raise cupy.cuda.driver.CUDADriverError(status)
            else:
                self._blas_on(stream).gemm(call, words)

    def _blas_on(self, stream: int) -> Blas:
        if stream not in self._blas:
            self._workspace = self._workspace or cupy.cuda.Memory(WORKSPACE_BYTES)
            self._blas[stream] = Blas(stream, self._workspace.ptr)
        return self._blas[stream]

    def capture(self, calls: Sequence[Call], bases: Sequence[int]) -> Callable[[], None]:
        stream = self._recorder
        with self.lock:
            if not all(isinstance(call, Launch) for call in calls):
                self._blas_on(stream.ptr)
            stream.begin_capture(runtime.streamCaptureModeRelaxed)
            try:
                self._issue(calls, bases, stream.ptr)
            finally:
                graph = stream.end_capture()

        def launch() -> None:
            with self.lock:
                runtime.graphLaunch(graph.graphExec, 0)

        return launch

    def drawing_on(self, allocate: Callable[[int], Array]) -> AbstractContextManager[Any]:
        return cupy.cuda.using_allocator(lambda size: allocate(size).data)
