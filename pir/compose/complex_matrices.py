"""Decompositions of complex128 matrices, which are the last two axes, by way of real ones.

Where only values are wanted, the real matrix of twice the size has each of them twice. For vectors, reflections first make the
matrix a real band, as in LAPACK.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pir.compose.floats import sign_bit, squared_size
from pir.compose.sizes import Size, at_least, at_most, for_range, require
from pir.dialects import decomposition as real
from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.overrides import CustomGradientOp, IncomingOp, StopGradientOp
from pir.dialects.types import C128


def adjoint(a: Value) -> Value:
    return a.conj().mT


def _doubled(b: Builder, a: Value) -> Value:
    """The real matrix that does to `[x; y]` what `a` does to `x + 1j * y`."""
    return b.concat([b.concat([a.real, -a.imag], -1), b.concat([a.imag, a.real], -1)], -2)


def _halved(b: Builder, x: Value) -> Value:
    """`x + 1j * y`, from `[x; y]`."""
    rows = b.dims(x)[-2] // 2
    return b.complex(x[..., :rows, :], x[..., rows:, :])


def _once(twice: Value) -> Value:
    return (twice[..., 0::2] + twice[..., 1::2]) / 2


def _offsets(b: Builder, rows: Size, columns: Size) -> Value:
    """For each element of a matrix, which diagonal it is on."""
    return b.arange(columns) - b.arange(rows)[:, None]


def _square(b: Builder, a: Value) -> Value:
    rows, columns = b.dims(a)[-2:]
    return require(b, a, rows == columns, "the matrices are not square")


def hermitian(b: Builder, a: Value, lower: bool) -> Value:
    """The Hermitian matrix of which one triangle is given."""
    a = _square(b, a)
    offsets = _offsets(b, *b.dims(a)[-2:])
    return b.where(offsets == 0, a.real, b.where(offsets < 0 if lower else offsets > 0, a, adjoint(a)))


def pseudo_inverse(b: Builder, a: Value, cutoff: Value) -> Value:
    return _halved(b, b.emit(real.PseudoInverseOp, _doubled(b, a), cutoff)[..., : b.dims(a)[-2]])


def least_squares(b: Builder, a: Value, y: Value, cutoff: Value) -> tuple[Value, Value]:
    """The solution, and the singular values."""
    x, values = b.emit_all(real.LeastSquaresOp, _doubled(b, a), b.concat([y.real, y.imag]), cutoff)
    return _halved(b, x), _once(values)


def signed_log_determinant(b: Builder, a: Value) -> tuple[Value, Value]:
    """By Gaussian elimination with partial pivoting."""
    a = _square(b, a)
    *batch, size, _ = b.dims(a)
    rows = b.arange(size)[:, None]

    def eliminate(k: Value, x: Value, sign: Value, total: Value) -> list[Value]:
        best = b.where(rows >= k, abs(x[..., k, None]), -1).argmax(-2)[..., None]
        top = b.where(rows == best, x, 0).sum(-2, keepdims=True)
        x, pivot = b.where(rows == best, x[..., k, None, :], x), top[..., 0, k]
        factors = b.where(rows > k, x[..., k, None], 0) / b.where(pivot == 0, 1, pivot)[..., None, None]
        turn = b.sign(b.where(best[..., 0, 0] == k, pivot, -pivot))
        return [x - factors * top, sign * turn, total + b.log(abs(pivot))]

    _, sign, total = for_range(b, size, [a, b.ones(batch, C128), b.zeros(batch, "float64")], eliminate)
    return sign, total


# Reflections


class _Reflection(NamedTuple):
    """The unitary matrix `(I - rate * v @ adjoint(v)) @ diag(signs)`. Each field has the rank of a matrix."""

    v: Value
    rate: Value
    signs: Value

    def times(self, x: Value) -> Value:
        x = self.signs * x
        return x - self.rate * self.v * (self.v.conj() * x).sum(-2, keepdims=True)

    def adjoint_times(self, x: Value) -> Value:
        return self.signs * (x - self.rate.conj() * self.v * (self.v.conj() * x).sum(-2, keepdims=True))


def _reflection(b: Builder, column: Value, top: Value) -> _Reflection:
    """That whose adjoint leaves a real number at `top` of a column, and zeros below it.

    LAPACK leaves a column as it is if it has that form. Here the signs undo its reflection, so that there is a derivative.
    """
    count = b.dims(column)[-2]
    rows = b.arange(count)[:, None]
    column = b.where(rows >= top, column, 0)
    largest = b.emit(StopGradientOp, b.maximum(abs(column.real), abs(column.imag)).max(-2, keepdims=True))
    is_zero = largest == 0
    column = column / b.where(is_zero, 1, largest)
    first = b.where(rows == top, column, 0).sum(-2, keepdims=True)
    size = b.sqrt(b.where(top < count, squared_size(column).sum(-2, keepdims=True), 1))
    image = b.where(is_zero, 1, b.where(sign_bit(first.real), size, -size))
    v = b.where(rows == top, 1, column / (first - image))
    is_done = ~is_zero & (first.imag == 0) & ((column == 0) | (rows == top)).all(-2, keepdims=True)
    return _Reflection(v, b.where(is_zero, 0, (image - first) / image), b.where(is_done & (rows == top), -1.0, 1.0))


def _room(b: Builder, batch: list[Size], count: Size, rows: Size) -> list[Value]:
    """For the fields of `count` reflections. A loop that writes to an empty tensor could not be built."""
    fields = (rows, C128), (1, C128), (rows, "float64")
    return [b.zeros([at_least(b, count, 1), *batch, size, 1], dtype) for size, dtype in fields]


def _kept(b: Builder, room: tuple[Value, ...], k: Value, reflection: _Reflection) -> list[Value]:
    return [b.update(fields, k, field) for fields, field in zip(room, reflection, strict=True)]


def _reflected(b: Builder, count: Size, kept: list[Value], x: Value) -> Value:
    """The product of all the reflections and `x`."""
    batch = b.dims(kept[0])[1:-2]

    def step(k: Value, x: Value) -> list[Value]:
        return [_Reflection(*(fields[count - 1 - k] for fields in kept)).times(x)]

    return for_range(b, count, [b.broadcast_to(x.astype(C128), batch + b.dims(x)[-2:])], step)[0]


def qr(b: Builder, a: Value, vectors: str) -> tuple[Value, Value]:
    *batch, rows, columns = b.dims(a)
    count = at_most(b, rows, columns)

    def step(k: Value, x: Value, *room: Value) -> list[Value]:
        reflection = _reflection(b, x[..., k, None], k)
        return [reflection.adjoint_times(x), *_kept(b, room, k, reflection)]

    r, *kept = for_range(b, count, [a, *_room(b, batch, count, rows)], step)
    offsets, width = _offsets(b, rows, columns), rows if vectors == "full" else count
    r = b.where(offsets == 0, r.real, b.where(offsets > 0, r, 0))
    return _reflected(b, count, kept, _offsets(b, rows, width) == 0), r[..., :width, :]


def eigh(b: Builder, a: Value, vectors: str, lower: bool, mrrr: bool = False) -> tuple[Value, Value]:
    """The first row of the vectors is real, as LAPACK has it for a lower triangle."""
    a = hermitian(b, a, lower)
    if vectors == "none":
        values, nothing = b.emit_all(real.EighOp, _doubled(b, a), vectors="none")
        return _once(values), nothing
    *batch, size, _ = b.dims(a)
    count = at_least(b, size - 1, 0)

    def step(k: Value, x: Value, *room: Value) -> list[Value]:
        reflection = _reflection(b, x[..., k, None], k + 1)
        return [reflection.adjoint_times(adjoint(reflection.adjoint_times(x))), *_kept(b, room, k, reflection)]

    band, *kept = for_range(b, count, [b.emit(StopGradientOp, a), *_room(b, batch, count, size)], step)
    values, basis = b.emit_all(real.EighOp, b.where(_offsets(b, size, size) >= -1, band.real, 0), mrrr=mrrr)
    results = values, _reflected(b, count, kept, basis)
    never, *incoming = b.emit_all(IncomingOp, *results)  # the reflections have no derivative where a column is 0
    (gradient,) = b.branch(never, lambda: [b.narrowed(_of_eigh(b, *incoming), a.type)], lambda: [a])
    values, basis = b.emit_all(CustomGradientOp, never, *results, a, gradient, count=2)
    return values, basis


def _of_eigh(b: Builder, of_values: Value, g: Value, values: Value, vectors: Value) -> Value:
    """The gradient of a Hermitian matrix. Each vector also turns in the complex plane, so that its first element stays real."""
    size = b.dims(values)[-1]
    first, turning = vectors[..., :1, :].real, (vectors.conj() * g).sum(-2, keepdims=True).imag
    g = g - b.where((b.arange(size)[:, None] == 0) & (first != 0), 1j * turning / b.where(first == 0, 1, first), 0)
    inner, gaps = adjoint(vectors) @ g, values[..., None, :] - values[..., None]
    is_diagonal, is_idle = _offsets(b, size, size) == 0, (g == 0).all(-2, keepdims=True)
    turns = inner / b.where(is_diagonal | (is_idle & (gaps == 0)), 1, gaps)
    return vectors @ b.where(is_diagonal, of_values[..., None], turns) @ adjoint(vectors)


def svd(b: Builder, a: Value, vectors: str) -> tuple[Value, Value, Value]:
    """A wide matrix is decomposed as its adjoint."""
    if vectors == "none":
        no_left, values, no_right = b.emit_all(real.SvdOp, _doubled(b, a), vectors="none")
        return no_left, _once(values), no_right

    def by_shape(if_wide: list[Value], otherwise: list[Value]) -> list[Value]:
        if isinstance(is_wide, bool):
            return if_wide if is_wide else otherwise
        return b.branch(is_wide, lambda: if_wide, lambda: otherwise)

    is_wide = b.dims(a)[-2] < b.dims(a)[-1]
    left, values, right = _tall_svd(b, by_shape([adjoint(a)], [a])[0], vectors == "full")
    left, right = by_shape([right, left], [left, right])
    return left, values, adjoint(right)


def _tall_svd(b: Builder, a: Value, is_full: bool) -> tuple[Value, Value, Value]:
    """Both sets of vectors are columns."""
    *batch, rows, size = b.dims(a)

    def step(k: Value, x: Value, *room: Value) -> list[Value]:
        left = _reflection(b, x[..., k, None], k)
        x = adjoint(left.adjoint_times(x))
        right = _reflection(b, x[..., k, None], k + 1)
        return [adjoint(right.adjoint_times(x)), *_kept(b, room[:3], k, left), *_kept(b, room[3:], k, right)]

    band, *kept = for_range(b, size, [a, *_room(b, batch, size, rows), *_room(b, batch, size, size)], step)
    offsets = _offsets(b, size, size)
    u, values, vt = b.emit_all(real.SvdOp, b.where((offsets == 0) | (offsets == 1), band.real[..., :size, :], 0))
    width = rows if is_full else size
    u = b.pad(u, [*[(0, 0)] * len(batch), (0, rows - size), (0, width - size)])
    u = b.where((_offsets(b, rows, width) == 0) & (b.arange(width) >= size), 1, u)
    return _reflected(b, size, kept[:3], u), values, _reflected(b, size, kept[3:], vt.mT)


DECOMPOSITIONS: dict[type[Op], Callable[..., Sequence[Value]]] = {real.EighOp: eigh, real.QrOp: qr, real.SvdOp: svd}
"""Each takes the settings of that op, and gives its results."""
