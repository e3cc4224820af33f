"""cuBLAS, called directly: CuPy's binding refuses to run while a graph is being captured."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from pir.dialects.types import DTYPE_NAMES, F64
from pir.errors import RunError
from pir.executor.cuda.calls import Gemm

WORKSPACE_BYTES = 32 << 20
_DATA = {"f32": 0, "f64": 1, "f16": 2, "bf16": 14}
_COMPUTE_32F, _COMPUTE_64F = 68, 70  # neither allows TF32
_FULL_PRECISION_SUMS = 16
_DEFAULT_ALGORITHM = -1


class Blas:
    """A handle that works on one stream."""

    def __init__(self, stream: int, workspace: int) -> None:
        try:
            library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        except (OSError, RuntimeError):
            raise RunError('cuBLAS is missing: pip install ".[cuda12]" or ".[cuda13]" brings it') from None
        head: list[Any] = [c_void_p, *[c_int] * 5, c_void_p]
        matrix: list[Any] = [c_void_p, c_int, c_int]
        self._single, self._batched = library.cublasGemmEx, library.cublasGemmStridedBatchedEx
        self._single.argtypes = [*head, *matrix * 2, c_void_p, *matrix, c_int, c_int]
        matrix.append(c_longlong)
        self._batched.argtypes = [*head, *matrix * 2, c_void_p, *matrix, c_int, c_int, c_int]
        self._factors = {kind: (kind * 2)(1, 0) for kind in (c_float, c_double)}
        self._handle = c_void_p()
        _check(library.cublasCreate_v2(ctypes.byref(self._handle)))
        _check(library.cublasSetStream_v2(self._handle, c_void_p(stream)))
        _check(library.cublasSetWorkspace_v2(self._handle, c_void_p(workspace), c_size_t(WORKSPACE_BYTES)))
        _check(library.cublasSetMathMode(self._handle, _FULL_PRECISION_SUMS))

    def gemm(self, call: Gemm, addresses: Sequence[int]) -> None:
        kind, compute = (c_double, _COMPUTE_64F) if call.dtype == F64 else (c_float, _COMPUTE_32F)
        one, data = ctypes.addressof(self._factors[kind]), _DATA[DTYPE_NAMES[call.dtype]]
        head, zero = (self._handle, *call.transposed, *call.sizes, one), one + ctypes.sizeof(kind)
        a, b, c = zip(addresses, (data,) * 3, call.leading, call.strides, strict=True)
        if call.batch == 1:
            _check(self._single(*head, *a[:3], *b[:3], zero, *c[:3], compute, _DEFAULT_ALGORITHM))
        else:
            _check(self._batched(*head, *a, *b, zero, *c, call.batch, compute, _DEFAULT_ALGORITHM))


def _check(status: int) -> None:
    if status:
        raise RunError(f"cuBLAS failed with status {status}")
