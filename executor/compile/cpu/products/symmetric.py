"""A matrix times its own transpose, through the host's BLAS if it has one. Half is computed, and the other half mirrored."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from pir.dialects.sizes import known
from pir.dialects.types import F32, F64, I64, DType
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.kernels.loops import Stream, span, vector_lanes
from pir.executor.compile.cpu.kernels.nests import Epilogue, finish_elements
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.kernels.scratch import scratch
from pir.executor.compile.cpu.llvm.code import Function, Int, Val, same
from pir.executor.compile.cpu.products.large import Matrix, for_blas
from pir.executor.compile.cpu.support import blas

FEWEST_ROWS, FEWEST_TERMS = 32, 32
ROWS_PER_THREAD = 64


class _Half(NamedTuple):
    syrk: Val
    gemm: Val
    a: Matrix
    b: Matrix
    out: Val
    n: Val
    k: Val
    down: Val
    tasks: Val


def multiplied(e: Emitter, a: Tensor, b: Tensor, epilogue: Epilogue) -> Int:
    """Computes and finishes `a @ b`, if `b` is plainly `a.T`, and they are large enough. Gives the condition that it did."""
    if len(a.shape) != 2 or a.dtype not in (F32, F64) or a.literal is not None or not same(a.data, b.data):
        return False
    if len(b.shape) != 2 or not all(map(same, (*a.shape, *a.strides), (*b.shape[::-1], *b.strides[::-1]))):
        return False
    f, (n, k), dtype = e.f, a.shape, a.dtype
    suits = (n >= FEWEST_ROWS) & (k >= FEWEST_TERMS) & (n <= blas.MOST_SIZE) & (k <= blas.MOST_SIZE)
    if known(suits) and not suits:
        return False
    e.shared.blas_functions |= {"gemm", "syrk"}
    (left, is_laid_out), (right, _) = for_blas(f, a), for_blas(f, b)
    syrk, gemm = (blas.function(e.context, name, dtype) for name in ("syrk", "gemm"))

    def multiply() -> bool:
        is_plain, tasks = len(epilogue.nest.ops) == 1, f.max(f.min(e.state.threads, n // ROWS_PER_THREAD), 1)
        with nullcontext(epilogue.streams[0].data) if is_plain else scratch(e, n, n, dtype.itemsize) as out:
            arguments = _Half(syrk, gemm, left, right, out, *map(f.value, (n, k, a.strides[0], tasks)))
            with blas.alone(f, e.context, True):
                _lower_half(e, dtype, arguments)
            if not is_plain:
                _finish(e, dtype, out, f.value(n), epilogue)
        return True

    return f.branch(suits & is_laid_out & (gemm != 0), multiply, lambda: False)


def _lower_half(e: Emitter, dtype: DType, given: _Half) -> None:
    """Each task has a band of rows, with an equal share of the triangle, and mirrors that."""
    size = dtype.itemsize

    def kernel(f: Function, arguments: _Half, first: Val, end: Val) -> None:
        syrk, gemm, a, b, out, n, k, down, tasks = arguments
        s, one, zero = Lanes(f), f.constant(1, dtype), f.constant(0, dtype)

        def edge(task: Val) -> Val:
            share = s.op("sqrt", s.op("div", s.cast(task, F64), s.cast(tasks, F64)))
            return s.cast(s.op("mul", share, s.cast(n, F64)), I64)

        start, stop = edge(first), edge(end)
        rows, band = a.data.at(start * down, size), out.at(start * n, size)
        # BLAS reads columns, so it sees the transposes, and to it the lower half is the upper.
        blas.call(
            f, syrk, blas.letter(f, "U"), b.form, stop - start, k, one, rows, a.pitch, zero, band.at(start, size), n
        )
        blas.call(f, gemm, b.form, a.form, start, stop - start, k, one, b.data, b.pitch, rows, a.pitch, zero, band, n)
        _mirror(f, Stream(out, dtype, (n, 1)), start, stop)

    e.launch(("symmetric", dtype), given, kernel, given.tasks, given.n * given.n // 32 * given.k)


def _mirror(f: Function, out: Stream, start: Val, stop: Val) -> None:
    lanes = 4 * vector_lanes() // out.dtype.itemsize

    def rows(i: Int, height: int) -> None:
        def square(j: Int) -> None:
            lines = Lanes(f, height).transposed([out.moved([i + row]).load(j, height) for row in range(height)])
            for row, line in enumerate(lines):
                out.moved([j + row]).store(line, i)

        def rest(row: Int) -> None:
            f.loop(whole, row, lambda j: out.moved([j]).store(out.moved([row]).load(j), row))

        whole = i & -height
        f.loop(0, whole, square, step=height)
        f.loop(i, i + height, rest)

    span(f, start, stop, [lanes, 1], rows)


def _finish(e: Emitter, dtype: DType, sums: Val, n: Val, epilogue: Epilogue) -> None:
    def kernel(f: Function, arguments: tuple[Val, Val, Sequence[Stream]], first: Val, end: Val) -> None:
        sums, n, streams = arguments

        def row(i: Val) -> None:
            line, totals = [stream.moved([i]) for stream in streams], Stream(sums, dtype, (n, 1)).moved([i])
            span(
                f,
                0,
                n,
                [vector_lanes(), 1],
                lambda j, width: finish_elements(epilogue.nest, line, j, totals.load(j, width)),
            )

        f.loop(first, end, row)

    streams = [stream.general(1) for stream in epilogue.streams]
    e.launch(("finish", dtype, epilogue.nest.signature()), (sums, n, streams), kernel, n, n * n)
