"""The kernels that decompose matrices. Each matrix is copied into scratch by columns, which is how LAPACK wants it.

Eigenvectors and singular vectors come from the host's LAPACK at every size, since it chooses their signs. The other
decompositions are unique, so a small matrix stays out of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pir.dialects.decomposition import NO_EIGENVALUES, NO_SINGULAR_VALUES, DecomposingOp, EighOp, EigOp, QrOp, SvdOp
from pir.dialects.sizes import Sizes
from pir.dialects.types import F64, I32, I64
from pir.executor.abi import WORD
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.kernels import matrices
from pir.executor.compile.cpu.kernels.loops import Stream, each_index
from pir.executor.compile.cpu.kernels.matrices import Matrix
from pir.executor.compile.cpu.kernels.scratch import launch_with_scratch
from pir.executor.compile.cpu.kernels.systems import INLINE_ROWS, call_lapack, failing, from_library
from pir.executor.compile.cpu.llvm.code import Function, Int, Val
from pir.executor.compile.cpu.support import blas

PANEL = 32
"""How many columns LAPACK's blocked routines take at once, if they have the memory."""
PANEL_WORDS = 65 * 64
"""What they want besides, for a panel's own triangle."""


class _Operand(NamedTuple):
    stream: Stream
    shape: Sequence[Int]
    """Of one matrix or vector."""

    def at(self, index: Sequence[Int]) -> Matrix:
        own = self.stream.moved(index)
        if len(self.shape) == 1:
            return Matrix(own.data, self.shape[0], 1, own.strides[0], 0)
        return Matrix(own.data, *self.shape, *own.strides)


class _Batch(NamedTuple):
    functions: Sequence[Int]
    operands: Sequence[_Operand]
    sizes: Sequence[Val]
    words: Sequence[Int]
    failed: Val


class _Problem(NamedTuple):
    """One matrix of a batch."""

    f: Function
    functions: Sequence[Int]
    """LAPACK's, or nulls."""
    a: Matrix
    results: Sequence[Matrix]
    pieces: Sequence[Val]
    """Of scratch. The last is for LAPACK's own work."""
    work_words: Int
    failed: Val

    def call(self, number: int, *arguments: Int) -> None:
        call_lapack(self.f, self.functions[number], self.failed, *arguments)

    def choose(self, by_library: Callable[[], None], by_loops: Callable[[], None]) -> None:
        self.f.branch(self.functions[0] != 0, by_library, by_loops)

    def if_finite(self, then: Callable[[], None]) -> None:
        is_finite = matrices.is_finite(matrices.largest(self.f, self.a))
        self.f.branch(is_finite, then, lambda: self.failed.__setitem__(0, 1))


def _by_columns(data: Val, rows: Int, columns: Int = 1) -> Matrix:
    return Matrix(data, rows, columns, 1, rows)


def _launch(
    e: Emitter,
    op: DecomposingOp,
    tensors: Sequence[Tensor],
    names: Sequence[str],
    words: Sequence[Int],
    body: Callable[[_Problem], None],
    failure: str = "LAPACK has refused a matrix",
    least_size: int = 1,
) -> None:
    """`tensors` are the operand and the results. LAPACK gets the matrices of which one size is at least `least_size`."""
    f, (*batch, m, n) = e.f, tensors[0].shape

    def kernel(f: Function, arguments: _Batch, first: Val, end: Val, memory: Val) -> None:
        pieces = [memory.at(sum(arguments.words[:i])) for i in range(len(words))]

        def decompose(index: Sequence[Int], _: Int) -> None:
            a, *results = (operand.at(index) for operand in arguments.operands)
            body(_Problem(f, arguments.functions, a, results, pieces, arguments.words[-1], arguments.failed))

        each_index(f, first, end, arguments.sizes, decompose)

    larger, smaller = e.max(m, n), e.min(m, n)
    suits = (larger >= least_size) & (smaller > 0) & (larger <= blas.MOST_SIZE)
    functions = [from_library(e, name, F64, suits) for name in names]
    operands = [
        _Operand(Stream(x.data, x.dtype, tuple(map(f.value, x.strides))), [*map(f.value, x.shape[len(batch) :])])
        for x in tensors
    ]
    count = f.select(larger > 0, e.product(batch), 0)
    cycles = e.product([count, larger + 8, smaller + 8, smaller // 4 + 2])
    with failing(e, failure) as failed, blas.alone(f, e.context, functions[0] != 0):
        arguments = _Batch(functions, operands, [*map(f.value, batch)], [*map(f.value, words)], failed)
        launch_with_scratch(e, (op.name, *op.settings.values()), arguments, kernel, count, cycles, sum(words) * WORD)


def _for_panels(s: Sizes[Val], size: Int) -> Int:
    """The words that LAPACK needs to work in panels. It does not for a small matrix."""
    return s.select(size > PANEL, PANEL * size + PANEL_WORDS, size)


def eigh(e: Emitter, op: EighOp, a: Tensor, results: Sequence[Tensor]) -> None:
    has_vectors, size = op.vectors != "none", a.shape[-1]
    square = e.product([size, size])
    work = 1 + 26 * size + (2 * square if has_vectors and not op.mrrr else 0) + _for_panels(e, size)

    def body(p: _Problem) -> None:
        f, (w, v), n = p.f, p.results, p.a.rows
        own, found = _by_columns(p.pieces[0], n, n), _by_columns(p.pieces[1], n, n)
        job, half = blas.letter(f, "V" if has_vectors else "N"), blas.letter(f, "L" if op.lower else "U")
        memory = p.pieces[4], p.work_words, p.pieces[3], 10 * n

        def by_halving() -> None:
            p.call(0, job, half, n, own.data, n, w.data, *memory)
            v.fill(own.get)

        def by_representations() -> None:
            zero, whole = f.constant(0, F64), blas.letter(f, "A")
            results = f.alloca(WORD), w.data, found.data, n, p.pieces[2]
            p.call(0, job, whole, half, n, own.data, n, zero, zero, 1, n, zero, *results, *memory)
            v.fill(found.get)

        def by_loops() -> None:
            matrices.eigh(f, own, w, v._replace(rows=v.columns, columns=n))

        given = p.a if op.lower else p.a.T
        own.fill(lambda i, j: given.get(f.max(i, j), f.min(i, j)))
        p.choose(by_representations if op.mrrr else by_halving, by_loops)

    words = [square, square if op.mrrr else 0, 2 * size, 10 * size, work]
    _launch(e, op, [a, *results], ["syevr" if op.mrrr else "syevd"], words, body, NO_EIGENVALUES)


def eig(e: Emitter, op: EigOp, a: Tensor, results: Sequence[Tensor]) -> None:
    has_vectors, size = op.vectors != "none", a.shape[-1]
    square = e.product([size, size])

    def body(p: _Problem) -> None:
        f, (real, imaginary, v), n = p.f, p.results, p.a.rows
        own, found = _by_columns(p.pieces[0], n, n), _by_columns(p.pieces[1], n, n)

        def by_library() -> None:
            jobs = blas.letter(f, "N"), blas.letter(f, "V" if has_vectors else "N")
            own.fill(p.a.get)
            vectors = found.data, n, found.data, n
            arguments = *jobs, n, own.data, n, real.data, imaginary.data, *vectors, p.pieces[2]
            # The order of the values depends on the room, so LAPACK gets what it asks for, as it does from NumPy.
            p.call(0, *arguments, -1)
            p.call(0, *arguments, f.min(f.convert("fptosi", f.load(p.pieces[2], F64), I64), p.work_words))
            v.fill(found.get)

        p.if_finite(by_library)

    e.fail_if(blas.function(e.context, "geev", F64) == 0, "eigenvalues of a general matrix need LAPACK")
    words = [square, square if has_vectors else 0, 4 * size + 4 * _for_panels(e, size)]
    _launch(e, op, [a, *results], ["geev"], words, body, NO_EIGENVALUES)


def svd(e: Emitter, op: SvdOp, a: Tensor, results: Sequence[Tensor]) -> None:
    (rows, columns), (left, _, right) = a.shape[-2:], results
    larger, smaller = e.max(rows, columns), e.min(rows, columns)
    vectors = e.product(left.shape[-2:]) + e.product(right.shape[-2:])
    squares = 0 if op.vectors == "none" else 4 * e.product([smaller, smaller])
    work = squares + 10 * smaller + larger + 2 * _for_panels(e, larger if op.vectors == "full" else smaller)

    def body(p: _Problem) -> None:
        f, (u, s, vt), m, n = p.f, p.results, p.a.rows, p.a.columns
        copy, found, integers, work = p.pieces

        def by_library() -> None:
            own = _by_columns(copy, m, n)
            left, right = _by_columns(found, m, u.columns), _by_columns(found.at(m * u.columns), vt.rows, n)
            own.fill(p.a.get)
            job = blas.letter(f, {"none": "N", "reduced": "S", "full": "A"}[op.vectors])
            vectors = left.data, m, right.data, f.max(vt.rows, 1)
            p.call(0, job, m, n, copy, m, s.data, *vectors, work, p.work_words, integers)
            u.fill(left.get)
            vt.fill(right.get)

        def by_loops() -> None:
            def upright(x: Matrix, other: Matrix) -> Matrix:
                return f.branch(m >= n, lambda: x, lambda: other)

            tall, long, short = upright(p.a, p.a.T), upright(u, vt.T), upright(vt.T, u)
            own = _by_columns(copy, tall.rows, s.rows) if op.vectors == "none" else long
            own._replace(columns=s.rows).fill(tall.get)
            matrices.svd(f, own, s, short._replace(rows=short.columns, columns=s.rows), _by_columns(work, s.rows))

        p.if_finite(lambda: p.choose(by_library, by_loops))

    words = [e.product([rows, columns]), vectors, 8 * smaller, work]
    _launch(e, op, [a, *results], ["gesdd"], words, body, NO_SINGULAR_VALUES)


def qr(e: Emitter, op: QrOp, a: Tensor, results: Sequence[Tensor]) -> None:
    rows, columns = a.shape[-2:]
    widest = e.max(columns, results[0].shape[-1])

    def body(p: _Problem) -> None:
        f, (q, r), m, n = p.f, p.results, p.a.rows, p.a.columns
        own, scales = _by_columns(p.pieces[0], m, n), _by_columns(p.pieces[1], f.min(m, n))
        rest = own.data, m, scales.data, p.pieces[2], p.work_words
        own.fill(p.a.get)
        p.choose(lambda: p.call(0, m, n, *rest), lambda: matrices.triangulate(f, own, scales))
        r.fill(lambda i, j: matrices.either(f, i <= j, own.get(i, j), 0))
        if op.vectors != "none":
            basis = own._replace(columns=q.columns)
            p.choose(
                lambda: p.call(1, m, q.columns, scales.rows, *rest), lambda: matrices.multiply_out(f, basis, scales)
            )
            q.fill(basis.get)

    words = [e.product([rows, widest]), columns, _for_panels(e, widest)]
    _launch(e, op, [a, *results], ["geqrf", "orgqr"], words, body, least_size=INLINE_ROWS + 1)


def lu(e: Emitter, op: DecomposingOp, a: Tensor, results: Sequence[Tensor]) -> None:
    size = a.shape[-1]

    def body(p: _Problem) -> None:
        f, n, factors, swaps, order = p.f, p.a.rows, p.results[0], p.results[1].data, p.results[2].data
        own, pivots = _by_columns(p.pieces[0], n, n), p.pieces[1]

        def by_library() -> None:
            """Its pivots count from 1, so the second half of the first word tells how wide its integers are."""
            own.fill(p.a.get)
            blas.call(f, f.value(p.functions[0]), n, n, own.data, n, pivots, f.alloca(WORD))
            factors.fill(own.get)
            width = f.select(f.load(pivots.at(1, I32.itemsize), I32) == 0, WORD, I32.itemsize)
            f.loop(0, n, lambda i: swaps.__setitem__(i, f.coerced(f.load(pivots.at(i * width, 1), I32), I64) - 1))

        def by_loops() -> None:
            factors.fill(p.a.get)
            matrices.lu(f, factors, swaps)

        def swap(i: Int) -> None:
            other = swaps[i]
            order[i], order[other] = order[other], order[i]

        p.choose(by_library, by_loops)
        f.loop(0, n, lambda i: order.__setitem__(i, i))
        f.loop(0, n, swap)

    _launch(e, op, [a, *results], ["getrf"], [e.product([size, size]), size], body, least_size=INLINE_ROWS + 1)
