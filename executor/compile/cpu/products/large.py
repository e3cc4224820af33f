"""Large plain matrix products, through NumPy's OpenBLAS. Its deeper blocking measures faster than `gemm` there.

Our threads each call it on a share of the rows, and its own are turned off meanwhile, so the two never compete.
"""

from __future__ import annotations

from typing import Any

from pir.dialects.sizes import known
from pir.dialects.types import F32, I32, I64, DType
from pir.executor.compile.cpu.llvm.code import Function, Int, Val
from pir.executor.compile.cpu.region.emitter import Emitter
from pir.executor.compile.cpu.region.tensor import Tensor
from pir.executor.compile.cpu.support import team
from pir.executor.runtime.cpu.host import host
from pir.executor.runtime.cpu.team import BLAS_BUSY
from pir.executor.runtime.layout import Context

LARGE, ROWS_PER_THREAD = 768, 256
_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED = 101, 111, 112


def multiplied(e: Emitter, a: Tensor, b: Tensor, out: Tensor) -> Int:
    """Computes `out = a @ b` if the matrices are large and laid out for BLAS. Gives the condition that it did."""
    f, (m, k), n = e.f, a.shape[-2:], b.shape[-1]
    suits = (m >= LARGE) & (k >= LARGE) & (n >= LARGE) & (e.product(out.shape[:-2]) == 1) & (n < 2**31) & (m < 2**31)
    if (known(suits) and not suits) or not host().blas_bits:
        return False
    e.shared.calls_blas, integer, operands = True, I64 if host().blas_bits == 64 else I32, []
    for x in (a, b):
        (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
        by_rows = (across == 1) & (down >= columns)
        pitch = f.select(by_rows, down, across)
        suits = suits & (by_rows | ((down == 1) & (across >= rows))) & (pitch < 2**31)
        operands.append((x.data, f.value(f.select(by_rows, _AS_IT_IS, _TRANSPOSED)), f.value(pitch)))
    threads, dtype = e.context[Context.THREADS], out.dtype

    def kernel(f: Function, arguments: Any, first: Val, end: Val) -> None:
        ((a, a_form, a_pitch), (b, b_form, b_pitch)), out, (m, n, k, down, tasks) = arguments
        start, stop = first * m // tasks, end * m // tasks

        def sizes(dtype: DType, *numbers: Int) -> list[Val]:
            return [f.value(x) if dtype == I64 else f.convert("trunc", f.value(x), I32) for x in numbers]

        a, out = a.at(start * down, dtype.itemsize), out.at(start * n, dtype.itemsize)
        rows, n, k, a_pitch, b_pitch = sizes(integer, stop - start, n, k, a_pitch, b_pitch)
        forms, one, zero = sizes(I32, _ROW_MAJOR, a_form, b_form), f.constant(1, dtype), f.constant(0, dtype)
        name = "pir_cblas_sgemm" if dtype == F32 else "pir_cblas_dgemm"
        f.call(name, None, *forms, rows, n, k, one, a, a_pitch, b, b_pitch, zero, out, n)

    def multiply() -> bool:
        before = f.call("pir_openblas_get_num_threads", I32)
        f.call("pir_openblas_set_num_threads", None, f.constant(1, I32))
        numbers = [f.value(x) for x in (m, n, k, a.strides[-2], threads)]
        e.launch(("blas", dtype), (operands, out.data, numbers), kernel, threads, f.value(m * n // 16 * k))
        f.call("pir_openblas_set_num_threads", None, before)
        team.unlock(f, BLAS_BUSY)
        return True

    def take_turn() -> Int:
        """The thread count belongs to the process, so one run at a time changes it. The others use `gemm`."""
        return team.try_lock(f, BLAS_BUSY)

    wanted = f.branch(suits & (m >= ROWS_PER_THREAD * threads), take_turn, lambda: False)
    return f.branch(wanted, multiply, lambda: False)
