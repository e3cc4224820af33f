"""Large plain matrix products, through the host's BLAS if it has one. OpenBLAS's deeper blocking measures faster than `gemm` there.

Our threads each call it on a share of the rows, and its own are turned off meanwhile, so the two never compete.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pir.dialects.sizes import known
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.llvm.code import Function, Int, Val
from pir.executor.compile.cpu.support import blas

LARGE, ROWS_PER_THREAD = 768, 256


class Matrix(NamedTuple):
    data: Val
    form: Val
    """BLAS's letter for whether it is transposed."""
    pitch: Val


class _Large(NamedTuple):
    gemm: Val
    operands: Sequence[Matrix]
    out: Val
    m: Val
    n: Val
    k: Val
    down: Val
    tasks: Val


def for_blas(f: Function, x: Tensor) -> tuple[Matrix, Int]:
    """Also gives the condition that BLAS can read it."""
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    by_rows = (across == 1) & (down >= columns)
    pitch = f.select(by_rows, down, across)
    suits = (by_rows | ((down == 1) & (across >= rows))) & (pitch <= blas.MOST_SIZE)
    return Matrix(x.data, blas.either(f, by_rows, "N", "T"), f.value(pitch)), suits


def multiplied(e: Emitter, a: Tensor, b: Tensor, out: Tensor) -> Int:
    """Computes `out = a @ b` if the matrices are large and laid out for BLAS. Gives the condition that it did."""
    f, (m, k), n = e.f, a.shape[-2:], b.shape[-1]
    suits = (m >= LARGE) & (k >= LARGE) & (n >= LARGE) & (e.product(out.shape[:-2]) == 1)
    suits = suits & (n <= blas.MOST_SIZE) & (m <= blas.MOST_SIZE)
    if known(suits) and not suits:
        return False
    e.shared.blas_functions.add("gemm")
    (left, left_suits), (right, right_suits) = for_blas(f, a), for_blas(f, b)
    operands, suits = [left, right], suits & left_suits & right_suits
    threads, dtype, gemm = e.state.threads, out.dtype, blas.function(e.context, "gemm", out.dtype)

    def kernel(f: Function, arguments: _Large, first: Val, end: Val) -> None:
        gemm, ((a, a_form, a_pitch), (b, b_form, b_pitch)), out, m, n, k, down, tasks = arguments
        start, stop = first * m // tasks, end * m // tasks
        a, out = a.at(start * down, dtype.itemsize), out.at(start * n, dtype.itemsize)
        one, zero = f.constant(1, dtype), f.constant(0, dtype)
        # It reads columns, so it computes the transpose: that of `b`, times that of `a`.
        blas.call(f, gemm, b_form, a_form, n, stop - start, k, one, b, b_pitch, a, a_pitch, zero, out, n)

    def multiply() -> bool:
        numbers = [f.value(x) for x in (m, n, k, a.strides[-2], threads)]
        with blas.alone(f, e.context, True):
            arguments = _Large(gemm, operands, out.data, *numbers)
            e.launch(("blas", dtype), arguments, kernel, threads, f.value(m * n // 16 * k))
        return True

    return f.branch(suits & (m >= ROWS_PER_THREAD * threads) & (gemm != 0), multiply, lambda: False)
