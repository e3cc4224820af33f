"""A real GPU: CuPy for arrays, and the driver's own entry points for launches, where each microsecond counts.

All work goes to the default stream, on which CuPy and PyTorch also put theirs unless told otherwise.
"""

from __future__ import annotations

import ctypes
import functools
import struct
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
from pir.executor.cuda.allocator import Allocator, Visit
from pir.executor.cuda.blas import WORKSPACE_BYTES, Blas
from pir.executor.cuda.calls import Call, Launch
from pir.executor.cuda.contexts import driver_library, selected
from pir.executor.cuda.gpu import Gpu
from pir.executor.cuda.nvrtc import compile_kernel, target
from pir.executor.cuda.prelude import THREADS
from pir.executor.cuda.source import ENTRY
from pir.executor.runtime.foreign import exportable

MOST_KERNELS = 2048
"""How many compiled kernels are kept for programs that are yet to be compiled."""
SMALL_UPLOAD, MOST_UPLOADS = 16 << 10, 64
"""An upload of up to this many bytes does not wait for the GPU, unless that many are in the queue."""
_FAILURES = (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)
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
        self._number, self._target = number, target(int(cupy.cuda.Device(number).compute_capability))
        self._visit = Visit()
        has_pools = runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryPoolsSupported, number)
        self._allocator = Allocator(number, self._visit) if has_pools else None
        self._driver = driver_library()
        self._buffer = (ctypes.c_char * (64 + _ARGUMENT_BYTES))()
        self._arguments = (ctypes.c_void_p * 1)(ctypes.addressof(self._buffer) + 64)
        self._recorder = cupy.cuda.Stream(non_blocking=True)
        """Graphs are captured here, since the default stream does not allow that. Nothing runs on it."""
        self._blas: dict[int, Blas] = {}
        self._workspace: Any = None

    def allocate(self, size: int) -> Array:
        try:
            memory = self._allocator.take(size) if self._allocator else cupy.cuda.Memory(max(size, 1))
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
        if self._allocator:
            with self.current():
                self._allocator.flush()
                self.wait()
                runtime.memPoolTrimTo(self._allocator.pool, 0)

    @contextmanager
    def current(self) -> Iterator[None]:
        if self._visit.token is not None:
            yield
            return
        try:
            with selected(self._number):
                if (stream := cupy.cuda.get_current_stream()).ptr:
                    stream.synchronize()  # the caller's arrays may still be being written there
                if self._allocator:
                    self._allocator.flush_if_full()
                with cupy.cuda.Stream.null:
                    try:
                        self._visit.token = object()
                        yield
                    finally:
                        self._visit.token = None
                        self.wait()
        except _FAILURES as error:
            raise RunError(f"CUDA failed: {error}") from None

    def owns(self, value: Any) -> bool:
        return isinstance(value, cupy.ndarray) and (value.data.device_id == self._number or not value.size)

    def adopt(self, value: Any) -> Array | None:
        if not isinstance(value, cupy.ndarray):
            if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _DLPACK_CUDA:
                value = cupy.from_dlpack(exportable(value))
            elif hasattr(value, "__cuda_array_interface__"):
                value = cupy.asarray(value)
            else:
                return None
        return value if self.owns(value) else value.get()

    def pinned(self, words: int) -> np.ndarray:
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(8 * words), np.int64, words)

    def upload(self, out: Array, array: np.ndarray) -> None:
        """An asynchronous copy may read its source at any time up to the next wait, so it gets one of its own."""
        if array.nbytes > SMALL_UPLOAD:
            runtime.memcpy(out.data.ptr, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice)
            return
        if len(self._visit.uploads) >= MOST_UPLOADS:
            self.wait()
        self._visit.uploads.append(source := array.copy())
        runtime.memcpyAsync(out.data.ptr, source.ctypes.data, source.nbytes, runtime.memcpyHostToDevice, 0)

    def download(self, out: np.ndarray, array: Array) -> None:
        runtime.memcpy(out.ctypes.data, array.data.ptr, out.nbytes, runtime.memcpyDeviceToHost)

    def wait(self) -> None:
        runtime.streamSynchronize(0)
        self._visit.uploads.clear()

    def _compile(self, source: str) -> _Function:
        return _Function(compile_kernel(source, self._target))

    def issue(self, calls: Sequence[Call], bases: Sequence[int]) -> None:
        with self.lock:  # threads share the argument buffer and the cuBLAS handle
            self._issue(calls, bases, 0)

    def _issue(self, calls: Sequence[Call], bases: Sequence[int], stream: int) -> None:
        buffer, arguments, launch = self._buffer, self._arguments, self._driver.cuLaunchKernelEx
        for call in calls:
            words = [bases[base] + offset for base, offset in call.words]
            if isinstance(call, Launch):
                _, function, (x, y), rest, _ = call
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
            try:
                stream.begin_capture(runtime.streamCaptureModeRelaxed)
                try:
                    self._issue(calls, bases, stream.ptr)
                finally:
                    graph = stream.end_capture()
            except (*_FAILURES, RunError):  # a wait in another thread spoils a capture; any other fault will recur
                return functools.partial(self.issue, calls, tuple(bases))

        def launch() -> None:
            with self.lock:
                runtime.graphLaunch(graph.graphExec, 0)

        return launch

    def drawing_on(self, allocate: Callable[[int], Array]) -> AbstractContextManager[Any]:
        return cupy.cuda.using_allocator(lambda size: allocate(size).data)
