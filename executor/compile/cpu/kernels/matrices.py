"""Plain loops that decompose one float64 matrix: for small ones, and where the host has no LAPACK."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pir.dialects.types import F64
from pir.executor.compile.cpu.kernels.functions import Real
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import Function, Int, Val

MOST_SWEEPS = 60
"""Jacobi's method takes about ten."""
EPSILON = 2.0**-52


class Matrix(NamedTuple):
    """In memory, with its strides in elements. A vector is one column."""

    data: Val
    rows: Int
    columns: Int
    down: Int
    across: Int

    @property
    def T(self) -> Matrix:
        return Matrix(self.data, self.columns, self.rows, self.across, self.down)

    def address(self, i: Int, j: Int = 0) -> Val:
        return self.data.at(i * self.down + j * self.across)

    def get(self, i: Int, j: Int = 0) -> Real:
        return real(self.data.f, self.data.f.load(self.address(i, j), F64))

    def put(self, i: Int, j: Int, x: Real) -> None:
        self.data.f.store(self.address(i, j), x.value)

    def fill(self, element: Callable[[Int, Int], Real]) -> None:
        f = self.data.f
        f.loop(0, self.columns, lambda j: f.loop(0, self.rows, lambda i: self.put(i, j, element(i, j))))

    def swap_columns(self, j: Int, other: Int) -> None:
        def swap(i: Int) -> None:
            first, second = self.get(i, j), self.get(i, other)
            self.put(i, j, second)
            self.put(i, other, first)

        self.data.f.loop(0, self.rows, swap)


def real(f: Function, x: Val | float) -> Real:
    return Real(Lanes(f), x if isinstance(x, Val) else f.constant(x, F64))


def either(f: Function, condition: Int, x: Real, otherwise: float) -> Real:
    return real(f, f.select(condition, x.value, f.constant(otherwise, F64)))


def identity(f: Function) -> Callable[[Int, Int], Real]:
    return lambda i, j: either(f, i == j, real(f, 1), 0)


def _size(x: Real) -> Real:
    return x.intrinsic("fabs")


def _total(f: Function, start: Int, stop: Int, term: Callable[[Int], Real], how: str = "add") -> Real:
    return real(f, f.loop(start, stop, lambda i, total: Lanes(f).op(how, total, term(i).value), f.constant(0, F64)))


def largest(f: Function, a: Matrix) -> Real:
    """Of the elements' sizes. A NaN wins."""
    return _total(f, 0, a.columns, lambda j: _total(f, 0, a.rows, lambda i: _size(a.get(i, j)), "max"), "max")


def is_finite(x: Real) -> Val:
    return (x < math.inf).value


def _best(f: Function, start: Int, stop: Int, score: Callable[[Int], Real]) -> Int:
    """The first position with the highest score."""
    return f.loop(start + 1, stop, lambda i, best: f.select((score(i) > score(best)).value, i, best), start)


def lu(f: Function, a: Matrix, swaps: Val) -> None:
    def eliminate(j: Int) -> None:
        best = _best(f, j, a.rows, lambda i: _size(a.get(i, j)))
        swaps[j] = best
        a.T.swap_columns(j, best)
        pivot = a.get(j, j)

        def clear(i: Int) -> None:
            factor = a.get(i, j) / pivot
            a.put(i, j, factor)
            f.loop(j + 1, a.columns, lambda c: a.put(i, c, a.get(i, c) - factor * a.get(j, c)))

        with f.when(pivot.equals(0).value == 0):
            f.loop(j + 1, a.rows, clear)

    f.loop(0, a.rows, eliminate)


# Reflections are kept as LAPACK keeps them: below the diagonal, without their leading 1, and with a scale for each.


def _reflect(f: Function, a: Matrix, j: Int, scale: Real) -> None:
    """Applies the reflection in column `j` to the columns after it."""

    def column(c: Int) -> None:
        amount = scale * (a.get(j, c) + _total(f, j + 1, a.rows, lambda i: a.get(i, j) * a.get(i, c)))
        a.put(j, c, a.get(j, c) - amount)
        f.loop(j + 1, a.rows, lambda i: a.put(i, c, a.get(i, c) - amount * a.get(i, j)))

    f.loop(j + 1, a.columns, column)


def triangulate(f: Function, a: Matrix, scales: Matrix) -> None:
    """Householder's method."""

    def step(j: Int) -> None:
        top, below = a.get(j, j), _total(f, j + 1, a.rows, lambda i: _size(a.get(i, j)), "max")
        scales.put(j, 0, real(f, 0))
        with f.when(below.equals(0).value == 0):
            unit = below + _size(top)  # so that no square overflows or vanishes

            def square(i: Int) -> Real:
                share = a.get(i, j) / unit
                return share * share

            pivot = (_total(f, j, a.rows, square).intrinsic("sqrt") * unit).intrinsic("copysign", top) * -1
            scale = (pivot - top) / pivot
            f.loop(j + 1, a.rows, lambda i: a.put(i, j, a.get(i, j) / (top - pivot)))
            a.put(j, j, pivot)
            scales.put(j, 0, scale)
            _reflect(f, a, j, scale)

    f.loop(0, scales.rows, step)


def multiply_out(f: Function, q: Matrix, scales: Matrix) -> None:
    """Replaces the reflections by the first columns of their product."""
    count = scales.rows

    def step(done: Int) -> None:
        j = count - 1 - done
        scale = scales.get(j)
        _reflect(f, q, j, scale)
        f.loop(j + 1, q.rows, lambda i: q.put(i, j, real(f, 0) - scale * q.get(i, j)))
        q.put(j, j, real(f, 1) - scale)
        f.loop(0, j, lambda i: q.put(i, j, real(f, 0)))

    f.loop(count, q.columns, lambda j: f.loop(0, q.rows, lambda i: q.put(i, j, identity(f)(i, j))))
    f.loop(0, count, step)


def _normalise(f: Function, a: Matrix) -> Real:
    """Divides by the largest size, and gives that."""
    unit = largest(f, a)
    unit = unit.unless(unit.equals(0), 1)
    a.fill(lambda i, j: a.get(i, j) / unit)
    return unit


def _jacobi(f: Function, entry: Callable[[Int, Int], Real], turned: Sequence[Matrix], least: float) -> None:
    """Turns pairs of columns of the `turned` matrices, until the symmetric matrix that `entry` reads is diagonal."""
    count, has_turned = turned[0].columns, f.alloca(8)

    def pair(p: Int, q: Int) -> None:
        first, second, both = entry(p, p), entry(q, q), entry(p, q)
        noise = _size(first).intrinsic("sqrt") * _size(second).intrinsic("sqrt") * EPSILON + least
        with f.when((_size(both) > noise).value):
            gap = second - first
            radius = (gap * gap + both * both * 4).intrinsic("sqrt")
            tangent = both * 2 / (gap + radius.intrinsic("copysign", gap))
            cosine = 1 / (tangent * tangent + 1).intrinsic("sqrt")
            sine = tangent * cosine
            for x in turned:

                def turn(i: Int, x: Matrix = x) -> None:
                    left, right = x.get(i, p), x.get(i, q)
                    x.put(i, p, cosine * left - sine * right)
                    x.put(i, q, sine * left + cosine * right)

                f.loop(0, x.rows, turn)
            has_turned[0] = 1

    def sweep(done: Val) -> Int:
        has_turned[0] = 0
        f.loop(1, count, lambda q: f.loop(0, q, lambda p: pair(p, q)))
        return f.select(has_turned[0] == 0, MOST_SWEEPS, done + 1)

    f.repeat(0, lambda done: done < MOST_SWEEPS, sweep)


def _sort_columns(f: Function, values: Matrix, sign: float, others: Sequence[Matrix]) -> None:
    """So that `values` times `sign` falls."""

    def place(j: Int) -> None:
        best = _best(f, j, values.rows, lambda i: values.get(i) * sign)
        for x in (values.T, *others):
            x.swap_columns(j, best)

    f.loop(0, values.rows, place)


def eigh(f: Function, a: Matrix, w: Matrix, v: Matrix) -> None:
    """`a` is all there, and is used up."""
    unit = _normalise(f, a)
    v.fill(identity(f))
    _jacobi(f, a.get, [a, a.T, v], 1e-30)
    w.fill(lambda i, _: a.get(i, i) * unit)
    _sort_columns(f, w, -1, [v])


def svd(f: Function, u: Matrix, s: Matrix, v: Matrix, scales: Matrix) -> None:
    """For a matrix that is not wide, in the first columns of `u`. Reflections complete them where its rank is low."""
    a = u._replace(columns=s.rows)
    unit = _normalise(f, a)

    def product(p: Int, q: Int) -> Real:
        return _total(f, 0, a.rows, lambda i: a.get(i, p) * a.get(i, q))

    v.fill(identity(f))
    _jacobi(f, product, [a, v], 1e-150)
    s.fill(lambda j, _: product(j, j).intrinsic("sqrt") * unit)
    _sort_columns(f, s, 1, [a, v])
    triangulate(f, a, scales)
    v.fill(lambda i, j: v.get(i, j) * real(f, 1).intrinsic("copysign", a.get(j, j)))
    multiply_out(f, u, scales)
