"""What the CUDA device needs of a GPU. `driver` provides it on CuPy, and the tests provide it on the host."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from pir.dialects.base import Ints
from pir.dialects.kernel import Array, Kernel
from pir.dialects.types import MAX_RANK, DType
from pir.executor.cuda.calls import Call, CallList, Routines
from pir.executor.cuda.layout import ARENA, Layout
from pir.executor.cuda.moves import copy
from pir.executor.runtime.frame import Frame
from pir.executor.runtime.memory import Form, Memory
from pir.executor.runtime.pool import Pool

MOST_COPIES = 1024
"""How many recordings of copies are kept."""
MOST_QUEUED = 1 << 28
"""In a run with a timeout, the kernels in the queue visit at most this many elements, unless there is only one."""


class Mailbox:
    """Host memory in which kernels report an index out of range, so that checking one costs no wait.

    The first word is the number of the op. Each axis then has two: an index, and one more than the axis's size.
    The `parcel` after them receives the scalars and shape vectors that the host asks for.
    """

    REPORT_WORDS, PARCEL_BYTES = 1 + 2 * MAX_RANK, 512
    WORDS = REPORT_WORDS + PARCEL_BYTES // 8

    def __init__(self, memory: np.ndarray) -> None:
        memory.fill(0)
        self.words, self.parcel = memory[: self.REPORT_WORDS], memory[self.REPORT_WORDS :].view(np.uint8)
        self.address, self.parcel_address = self.words.ctypes.data, self.parcel.ctypes.data

    def take(self) -> tuple[int, int, int]:
        """Empties it, and gives the op's number, the index and the size. The GPU must be idle."""
        site, *axes = self.words.tolist()
        self.words.fill(0)
        return next((site, index, size - 1) for index, size in zip(axes[::2], axes[1::2], strict=True) if size)


class GpuKernel(Kernel):
    """Each pool has one, so it also keeps what belongs to one run at a time."""

    chunk_bytes = 64 << 20
    mailbox: Mailbox | None = None
    queued = 0
    """The work that `pace` has let through since it last waited."""

    def charge(self, nbytes: int) -> None:
        """Nothing to do: CuPy takes its temporaries from the pool."""


class _Library:
    """The array library, but with copies that are quicker to launch, and with memory of our own."""

    def __init__(self, gpu: Gpu, module: Any) -> None:
        self._gpu, self._module = gpu, module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        return self._gpu.view(self._gpu.allocate(Form(shape, dtype, self._gpu).nbytes), shape, dtype)

    def copyto(self, out: Array, x: Array, **options: Any) -> None:
        if "where" not in options and self._gpu.owns(x) and x.dtype == out.dtype:
            self._gpu.copy(out, x)
        else:
            self._module.copyto(out, x, **options)


class Gpu(Memory):
    """One GPU's memory and its one stream. All work runs in order, so memory can be used again without a wait."""

    def __init__(self, library: Any) -> None:
        self.xp = _Library(self, library)
        self.kernel = type("BoundKernel", (GpuKernel,), {"xp": self.xp})
        self.lock = threading.Lock()
        self._routines = Routines(self.load)
        self._copies = functools.lru_cache(MOST_COPIES)(self.copying)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def mailbox(self, pool: Pool) -> Mailbox:
        kernel = pool.kernels[self]
        assert isinstance(kernel, GpuKernel)
        if kernel.mailbox is None:
            kernel.mailbox = Mailbox(self.pinned(Mailbox.WORDS))
        return kernel.mailbox

    def pace(self, frame: Frame, work: int) -> None:
        """Comes before each launch of a run with a timeout, or the host would queue all of it well within the time."""
        kernel = frame.pool.kernels[self]
        assert isinstance(kernel, GpuKernel)
        kernel.queued += work
        if kernel.queued > MOST_QUEUED:
            kernel.queued = work
            self.wait()
            frame.check_time()

    def copying(self, shape: Ints, strides: Ints, from_shape: Ints, from_strides: Ints, dtype: DType) -> list[Call]:
        """The calls of a copy. The bases after `ARENA` are its target and its source."""
        calls = CallList(self._routines)
        copy(calls, Layout(ARENA + 1, 0, shape, strides, dtype), Layout(ARENA + 2, 0, from_shape, from_strides, dtype))
        return calls.made

    def copy(self, out: Array, x: Array) -> None:
        """Between two arrays on the GPU, of one dtype, that do not overlap. `x` broadcasts."""
        calls = self._copies(out.shape, out.strides, x.shape, x.strides, x.dtype)
        self.issue(calls, (0, 0, 0, out.data.ptr, x.data.ptr))

    # What a driver provides, beside `allocate`, `view` and `trim`

    def current(self) -> AbstractContextManager[Any]:
        """Surrounds all use of the GPU, and waits for it at the end. It may be nested."""
        raise NotImplementedError

    def owns(self, value: Any) -> bool:
        """Whether `value` is an array on this GPU."""
        raise NotImplementedError

    def adopt(self, value: Any) -> Array | None:
        """Another library's array on this GPU as one of ours, without a copy; or None."""
        raise NotImplementedError

    def strided(self, array: Array, offset: int, shape: Ints, strides: Ints) -> Array:
        """A view that starts `offset` bytes from the first element of `array`."""
        raise NotImplementedError

    def pinned(self, words: int) -> np.ndarray:
        """An int64 vector on the host, at an address that kernels can use too."""
        raise NotImplementedError

    def upload(self, out: Array, array: np.ndarray) -> None:
        """Between row-major arrays. `array` may change as soon as this returns."""
        raise NotImplementedError

    def download(self, out: np.ndarray, array: Array) -> None:
        """Between row-major arrays. It waits for the GPU."""
        raise NotImplementedError

    def wait(self) -> None:
        raise NotImplementedError

    def load(self, source: str) -> Any:
        """Compiles a kernel, and gives the `function` of its launches."""
        raise NotImplementedError

    def issue(self, calls: Sequence[Call], bases: Sequence[int]) -> None:
        raise NotImplementedError

    def capture(self, calls: Sequence[Call], bases: Sequence[int]) -> Callable[[], None]:
        """A function that does what `issue` would: with one launch, unless the capture has failed."""
        raise NotImplementedError

    def drawing_on(self, allocate: Callable[[int], Array]) -> AbstractContextManager[Any]:
        """Inside, the array library gets its temporaries from `allocate`, which gives arrays of bytes."""
        raise NotImplementedError
