"""The kernels that factor matrices and solve linear systems.

A small matrix is worked on by plain loops. A large one goes to the host's LAPACK, where there is one, with
that library's own threads turned off. The size that decides may be known only in the run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pir.dialects.factorisation import SolveTriangularOp
from pir.dialects.lapack import NOT_POSITIVE, SINGULAR
from pir.dialects.sizes import known
from pir.dialects.types import DType
from pir.executor.abi import WORD
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.kernels import moves
from pir.executor.compile.cpu.kernels.loops import Stream, ceil_div, each_index, fold_span, span, vector_lanes
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.kernels.scratch import launch_with_scratch
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.support import blas

INLINE_ROWS = 16
"""The most rows of a matrix that stays out of LAPACK."""
BLOCK_COLUMNS = 128
"""One task of a triangular solve has this many right-hand sides."""


def _is_large(rows: Int, columns: Int = 0) -> Int:
    return (rows > INLINE_ROWS) & (columns <= blas.MOST_SIZE)


def _passed(f: Function, size: Int) -> Int:
    """A kernel is specialised on a small size, and then calls no library."""
    return size if known(size) and size <= INLINE_ROWS else f.value(size)


def from_library(e: Emitter, name: str, dtype: DType, is_large: Int) -> Int:
    """The address of the function for this system, or 0 if plain loops are to solve it."""
    if known(is_large) and not is_large:
        return 0
    e.shared.blas_functions.add(name)
    return e.f.select(is_large, blas.function(e.context, name, dtype), e.f.constant(0, PTR))


def call_lapack(f: Function, function: Int, failed: Val, *arguments: Int) -> None:
    """Its last argument is a status."""
    status = f.alloca(WORD)
    status[0] = 0
    blas.call(f, f.value(function), *arguments, status)
    with f.when(status[0] != 0):
        failed[0] = 1


@contextmanager
def failing(e: Emitter, message: str) -> Iterator[Val]:
    """A word that a kernel sets to fail the run."""
    failed = e.cell("failed", WORD)
    failed[0] = 0
    yield failed
    e.fail_if(failed[0] != 0, message)


def _widths(length: Int) -> list[int]:
    return [1] if known(length) and length < 8 else [vector_lanes() // 2, 1]


def _line(data: Val, dtype: DType, start: Int) -> Stream:
    return Stream(data.at(start, dtype.itemsize), dtype, (1,))


def _update(f: Function, x: Stream, start: Int, stop: Int, most: Int, change: Callable[[Lanes, Val, Int], Val]) -> None:
    """`x[i] = change(s, x[i], i)` in a range of at most `most` elements."""
    span(f, start, stop, _widths(most), lambda i, width: x.store(change(Lanes(f, width), x.load(i, width), i), i))


def _less(factor: Val, y: Stream) -> Callable[[Lanes, Val, Int], Val]:
    return lambda s, x, i: s.op("sub", x, s.op("mul", factor, y.load(i, s.lanes)))


def _over(divisor: Val) -> Callable[[Lanes, Val, Int], Val]:
    return lambda s, x, i: s.op("div", x, divisor)


def _note_unless(f: Function, failed: Val, comparison: str, pivot: Val) -> None:
    with f.when(Lanes(f).op(comparison, pivot, f.constant(0, pivot.dtype)) == 0, rare=True):
        failed[0] = 1


class _Cholesky(NamedTuple):
    potrf: Int
    data: Val
    rows: Int
    failed: Val


def cholesky(e: Emitter, out: Tensor) -> None:
    """In place, on row-major matrices."""
    dtype, rows = out.dtype, out.shape[-1]

    def kernel(f: Function, arguments: _Cholesky, first: Val, end: Val) -> None:
        potrf, data, n, failed = arguments
        s = Lanes(f)

        def dot(x: Stream, y: Stream, count: Int) -> Val:
            def term(k: Int, width: int, total: Val) -> Val:
                return f.intrinsic("fmuladd", x.load(k, width), y.load(k, width), total)

            *wide, total = fold_span(f, 0, count, _widths(n), term, [f.constant(0, dtype, w) for w in _widths(n)])
            return s.op("add", s.across("add", *wide), total) if wide else total

        def factor(batch: Val) -> None:
            def line(i: Int) -> Stream:
                return _line(data, dtype, (batch * n + i) * n)

            def by_loops(i: Int) -> None:
                def rest(j: Int) -> Val:
                    return s.op("sub", line(i).load(j), dot(line(i), line(j), f.value(j)))

                f.loop(0, i, lambda j: line(i).store(s.op("div", rest(j), line(j).load(j)), j))
                line(i).store(s.op("sqrt", rest(i)), i)

            def by_library() -> None:  # it reads columns, so it sees the lower triangle as the upper one
                call_lapack(f, potrf, failed, blas.letter(f, "U"), n, line(0).data, n)

            def finish(i: Int) -> None:
                _note_unless(f, failed, "gt", line(i).load(i))
                _update(f, line(i), i + 1, n, n, lambda s, x, j: s.constant(0, dtype))

            f.branch(potrf != 0, by_library, lambda: f.loop(0, n, by_loops))
            f.loop(0, n, finish)

        f.loop(first, end, factor)

    count = e.unless_empty(out.shape, e.product(out.shape[:-2]))
    potrf = from_library(e, "potrf", dtype, _is_large(rows))
    with failing(e, NOT_POSITIVE) as failed, blas.alone(e.f, e.context, potrf != 0):
        arguments = _Cholesky(potrf, out.data, _passed(e.f, rows), failed)
        cycles = e.product([count, rows, rows, rows // 32 + 4])
        e.launch(("cholesky", dtype), arguments, kernel, count, cycles)


class _Triangular(NamedTuple):
    trsv: Int
    trsm: Int
    matrices: Stream
    data: Val
    batches: Sequence[Val]
    rows: Int
    columns: Int
    failed: Val


def solve_triangular(e: Emitter, op: SolveTriangularOp, a: Tensor, out: Tensor) -> None:
    """In place of the right-hand sides, which are row-major."""
    f, dtype, lower, (rows, columns) = e.f, out.dtype, op.lower, out.shape[-2:]
    is_large, (down, across) = _is_large(rows, columns), a.strides[-2:]
    suits = ((across == 1) & (down >= rows) & (down < 2**31)) | ((down == 1) & (across >= rows) & (across < 2**31))
    keeps = True if known(is_large) and not is_large else (is_large == 0) | suits
    a = e.retain(a) if keeps is True else moves.copy_unless(e, keeps, e.retain(a), op.result)

    def kernel(f: Function, arguments: _Triangular, first: Val, end: Val) -> None:
        trsv, trsm, a, data, batches, n, m, failed = arguments

        def solve(index: Sequence[Int], task: Int) -> None:
            matrix, start = a.moved(index[:-1]), index[-1] * BLOCK_COLUMNS
            width = m if known(m) else f.min(m - start, BLOCK_COLUMNS)

            def line(i: Int) -> Stream:
                return _line(data, dtype, (task // ceil_div(m, BLOCK_COLUMNS) * n + i) * m + start)

            def by_loops(step: Int) -> None:
                i = step if lower else n - 1 - step
                row, (low, high) = matrix.moved([i]), (0, i) if lower else (i + 1, n)
                f.loop(low, high, lambda j: _update(f, line(i), 0, width, m, _less(row.load(j), line(j))))
                _update(f, line(i), 0, width, m, _over(row.load(i)))

            def by_library() -> None:
                """It reads columns. So it sees a row-major matrix transposed, and solves for several rows from the right."""
                down, across = matrix.strides
                by_rows, one = across == 1, f.constant(1, dtype)
                right, any_diagonal = blas.letter(f, "R"), blas.letter(f, "N")
                half = blas.either(f, by_rows == lower, "U", "L")
                operands = matrix.data, f.select(by_rows, down, across), line(0).data, m
                with f.when(width == 1):
                    blas.call(f, f.value(trsv), half, blas.either(f, by_rows, "T", "N"), any_diagonal, n, *operands)
                with f.when(width != 1):
                    turn = blas.either(f, by_rows, "N", "T")
                    blas.call(f, f.value(trsm), right, half, turn, any_diagonal, width, n, one, *operands)

            f.loop(0, n, lambda i: _note_unless(f, failed, "ne", matrix.moved([i]).load(i)))
            f.branch(trsm != 0, by_library, lambda: f.loop(0, n, by_loops))

        each_index(f, first, end, [*batches, ceil_div(m, BLOCK_COLUMNS)], solve)

    tasks = e.unless_empty(out.shape, e.product([*out.shape[:-2], ceil_div(columns, BLOCK_COLUMNS)]))
    matrices = Stream(a.data, dtype, tuple(map(f.value, a.strides)))
    trsv, trsm = [from_library(e, name, dtype, is_large) for name in ("trsv", "trsm")]
    with failing(e, SINGULAR) as failed, blas.alone(f, e.context, trsm != 0):
        batches = [*map(f.value, out.shape[:-2])]
        arguments = _Triangular(trsv, trsm, matrices, out.data, batches, _passed(f, rows), _passed(f, columns), failed)
        e.launch(("solve_triangular", lower), arguments, kernel, tasks, e.product([*out.shape, rows // 16 + 4]))
    e.drop(a)


def _eliminate(f: Function, column: Callable[[Int], Stream], n: Int, m: Int, failed: Val) -> None:
    """Gaussian elimination with partial pivoting, on the `n` columns of a matrix and then `m` right-hand sides."""
    s = Lanes(f)

    def forward(j: Int) -> None:
        own = column(j)

        def larger(i: Int, best: Int) -> Int:
            return f.select(s.op("gt", s.op("abs", own.load(i)), s.op("abs", own.load(best))), i, best)

        def swap(c: Int) -> None:
            top, other = column(c).load(j), column(c).load(best)
            column(c).store(other, j)
            column(c).store(top, best)

        best = f.loop(j + 1, n, larger, j)
        f.loop(j, n + m, swap)
        _note_unless(f, failed, "ne", own.load(j))
        _update(f, own, j + 1, n, n, _over(own.load(j)))
        f.loop(j + 1, n + m, lambda c: _update(f, column(c), j + 1, n, n, _less(column(c).load(j), own)))

    def backward(x: Stream, j: Int) -> None:
        x.store(solved := s.op("div", x.load(j), column(j).load(j)), j)
        _update(f, x, 0, j, n, _less(solved, column(j)))

    f.loop(0, n, forward)
    f.loop(0, n, lambda step: f.loop(n, n + m, lambda c: backward(column(c), n - 1 - step)))


class _Systems(NamedTuple):
    gesv: Int
    streams: Sequence[Stream]
    """The matrices, the right-hand sides and the solutions."""
    batches: Sequence[Val]
    rows: Int
    columns: Int
    failed: Val


def solve(e: Emitter, a: Tensor, y: Tensor, out: Tensor) -> None:
    """Each system is copied into scratch column by column, which is how LAPACK wants it."""
    f, dtype, (rows, columns) = e.f, out.dtype, out.shape[-2:]

    def kernel(f: Function, arguments: _Systems, first: Val, end: Val, memory: Val) -> None:
        gesv, streams, batches, n, m, failed = arguments

        def column(c: Int) -> Stream:  # the pivots come first
            return _line(memory.at(n), dtype, c * n)

        def by_library() -> None:
            call_lapack(f, gesv, failed, n, m, column(0).data, n, memory, column(n).data, n)

        def copy(count: Int, source: Callable[[Int], Stream], target: Callable[[Int], Stream]) -> None:
            f.loop(0, count, lambda c: f.loop(0, n, lambda i: target(c).store(source(c).load(i), i)))

        def system(index: Sequence[Int], _: Int) -> None:
            a, y, out = (stream.moved(index).along([1, 0]) for stream in streams)
            copy(n, lambda c: a.moved([c]), column)
            copy(m, lambda c: y.moved([c]), lambda c: column(n + c))
            f.branch(gesv != 0, by_library, lambda: _eliminate(f, column, n, m, failed))
            copy(m, lambda c: column(n + c), lambda c: out.moved([c]))

        each_index(f, first, end, batches, system)

    count = e.unless_empty(out.shape, e.product(out.shape[:-2]))
    streams = [Stream(x.data, dtype, tuple(map(f.value, x.strides))) for x in (a, y, out)]
    cycles = e.product([count, rows + columns, rows, rows // 16 + 6])
    gesv = from_library(e, "gesv", dtype, _is_large(rows, columns))
    with failing(e, SINGULAR) as failed, blas.alone(f, e.context, gesv != 0):
        batches = [*map(f.value, out.shape[:-2])]
        arguments = _Systems(gesv, streams, batches, _passed(f, rows), _passed(f, columns), failed)
        nbytes = rows * WORD + e.product([rows + columns, rows, dtype.itemsize])
        launch_with_scratch(e, "solve", arguments, kernel, count, cycles, nbytes)
