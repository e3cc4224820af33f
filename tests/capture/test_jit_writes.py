"""Writes that the caller sees, and writes through views: each function against itself as plain Python."""

import numpy as np
import pytest
from jit_support import agree

import pir

CASES = []


def case(function):
    CASES.append(function)
    return function


def arguments():
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(4, 3)), rng.normal(size=(4, 3)), n) for n in (3, 0, 2)]


# Views


@case
def through_ravel(a, b, n):
    c = np.zeros((n, n))
    c.ravel()[:: n + 1] = 1
    a.ravel()[n] = 7
    a.reshape(2, -1)[1, :2] += 1
    d = a * 2 + b
    d.reshape(-1)[::2] = 0
    a[1:].ravel()[0] = 9
    return c, d


@case
def through_transposes(a, b, n):
    t = a.T
    t[n % 3, 1] = 5
    t[1:, n] *= 2
    t[0] = b[:, 0]
    t[:2, 1:] = b[:3, 0]
    t[[0, 2], n] = -1
    for column in b.T:
        column /= column.sum()
    b.T[...] += 1
    np.flip(a, 0)[0] = 3
    np.moveaxis(a[None], 0, -1)[n, :, 0][1:] = 4
    np.expand_dims(b, 1).squeeze()[2] = 0
    return t + 0


@case
def through_pieces(a, b, n):
    top, bottom = np.split(a, 2)
    top += bottom
    for piece in np.array_split(b, 2, axis=1):
        piece -= piece.mean()


@case
def through_rows(a, b, n):
    for row, other in zip(a, b, strict=True):
        row -= other.max()
        other[0] = row[1]


@case
def through_asarray(a, b, n):
    np.asarray(a)[0] = 1
    np.asarray(b, np.float32)[0] = 1
    np.atleast_2d(b[1])[0, 1] = 2
    np.ascontiguousarray(b)[2] = 3


@case
def row_of_the_last_trip(a, b, n):
    last = a[0]
    for i in range(1, n + 1):
        a[i] *= 2
        a[i] += last
        last = a[i]
    last[0] = 0
    return last.sum()


@case
def row_that_starts_elsewhere(a, b, n):
    last = np.ones(3)
    for row in a[:n]:
        row += last
        last[0] = 2
        last = row
    return last + 0


@case
def what_is_left(a, b, n):
    rest = a[-5:]
    while len(rest) > 1:
        rest[0] += rest[-1]
        rest = rest[1:] if n else rest[-3:-1]
    rest.view()[...] = 0


@case
def swapped_arguments(a, b, n):
    for _ in range(n):
        b[1:-1] = a[2:] + a[:-2]
        for j in range(a.shape[1]):
            b[0, j] = a[0, j] + 1
        a, b = b, a
    return a.sum()


@case
def three_rotated_buffers(a, b, n):
    old, now, new = a, b, np.zeros_like(a)
    for _ in range(n):
        for i in range(len(now)):
            new[i] = 2 * now[i] - old[i]
        old, now, new = now, new, old
    return now + 0


@case
def buffers_by_parity(a, b, n):
    buffers = [a, b]
    for t in range(n):
        buffers[(t + 1) % 2][1:] += buffers[t % 2][:-1]


@case
def copied_unless_asked(a, b, n):
    if n != 2:
        a = a.copy()
    a[0] += 1
    a *= 2
    return a.sum()


@case
def one_or_the_other(a, b, n):
    x = a[n] if a[0, 0] > n - 1 else b[:, 0][1:]
    x += 1
    return x.sum(), a.sum()


@case
def assigned_shapes(a, b, n):
    c = a + 1
    row, (first, second) = c[1], np.stack([a, b])
    c.shape = first.shape = 12
    c[4], first[n] = 0, 1
    row[0] = 5
    return c, row + 0, first, second


@case
def flat(a, b, n):
    a.flat[n] = 1
    a.flat[::4] = [1, 2]
    a.T.flat[[1, 5]] = b.flat[2:4]
    b.flat[n] += a.flat[-1]
    part = b.flat[1:3]
    part[0] = 0
    b[:, 1:].flat = 1, 2, 3
    return sum(x * x for x in a.flat), np.sum(b.flat), part


# Destinations


@case
def out_of_ufuncs(a, b, n):
    np.multiply(a, a, out=b)
    np.add(b, n, b)
    np.negative(a[0], out=(a[1],))
    np.sqrt(b[0], out=b[2:])
    np.add(a[:-1], a[1:], out=a[1:])
    whole, flags = np.zeros((4, 3), int), np.empty((4, 3), bool)
    np.multiply(a, 10, out=whole, casting="unsafe")
    np.logical_not(np.less(a, b, out=flags), flags)
    np.divmod(whole, 3, out=(whole, None))[0][0] = 1
    return whole, flags, np.exp(a, out=None)


@case
def where_of_ufuncs(a, b, n):
    np.log(a, out=b, where=a > 0)
    np.add(1, n, out=a, where=[True, False, True])
    return np.divide(a, np.round(b), out=np.zeros_like(a), where=np.round(b) != 0)


@case
def out_of_functions(a, b, n):
    square, total = np.ndarray((4, 4)), np.ndarray((), dtype=np.float64)
    np.dot(a, b.T, square)
    np.matmul(square, a, out=b)
    np.clip(a, -1, 1, out=a)
    b.clip(0, n, b)
    np.cumsum(a, axis=0, out=a)
    np.sum(b, axis=0, out=a[0])
    a.max(out=total)
    np.add.reduce(a, axis=1, out=square[0])
    np.concatenate([a[0], a[1, :1]], out=square[1])
    np.take(a, [0, 2, 4], out=b[3])
    b[0, 0] = np.nan
    np.nan_to_num(b, copy=False)
    return square, total


@case
def where_of_reductions(a, b, n):
    m = b > -0.6
    totals = np.sum(a, where=m), a.prod(0, where=m), np.max(a, 1, where=m, initial=-9), np.all(a > 0, where=m)
    return totals, a.mean(where=m), np.var(a, 0, where=m), np.std(a, where=m, ddof=1), np.mean(a > 0, 0, where=m)


@case
def at(a, b, n):
    rows = np.array([0, n, 0, -1])
    np.add.at(a, rows, b)
    np.subtract.at(a, (rows, [1, 1, 1, 2]), 1)
    np.multiply.at(a, (slice(None), [1, 1]), 2)
    np.maximum.at(b[0], [0, 0, 1], [5, np.nan, 3])
    np.minimum.at(b.T, b.T > 0, 0.5)
    np.negative.at(a, rows)
    counts, seen = np.ones(4, np.int32), np.zeros(4, bool)
    np.add.at(counts, rows, 1)
    np.add.at(counts, rows, 1.5)
    np.bitwise_xor.at(counts, rows, 5)
    np.logical_or.at(seen, rows, True)
    return counts, seen


@case
def fill_sort_and_copy(a, b, n):
    a.sort(axis=0)
    b[1].fill(n)
    b[2:].sort()
    np.copyto(a[0], b[0])
    np.copyto(b, 0, where=b < 0)


@case
def diagonals(a, b, n):
    np.fill_diagonal(a, n)
    np.fill_diagonal(b.T, [1, 2])
    tall, cube = np.zeros((7, 2)), np.zeros((2, 2, 2), int)
    np.fill_diagonal(tall, 1, wrap=True)
    np.fill_diagonal(cube, 4)
    return tall, cube


@case
def puts(a, b, n):
    np.put(a, [0, n + 1, -1], [1, 2])
    a.put([14], 3, mode="wrap")
    np.put(a, [-3, 40], [8, 9], mode="clip")
    np.putmask(a, a < 0, [1, 2, 3, 4, 5])
    np.putmask(a, a > 4, 0)
    np.place(b, b < 0, [7, 8])
    np.put_along_axis(b, np.argsort(a + b, axis=1)[:, :2], a[:, :2], axis=1)
    np.put_along_axis(a, np.argmax(b, 0)[None], 0, 0)


pytestmark = pytest.mark.filterwarnings("ignore:invalid value")


@pytest.mark.parametrize("function", CASES)
def test_as_in_numpy(function):
    agree(function, *arguments())


@pytest.mark.parametrize("function", [swapped_arguments, through_transposes, at])
def test_in_native_code(function):
    agree(function, *arguments(), opt_level=2)


# The caller's memory


def scaled_rows(a, n):
    a *= 2
    for i in range(1, n):
        for j in range(3):
            if a[i, j] > 0:
                a[i, j] += a[i - 1, j]
        a[i, :4] -= 1
    a[0, [1, 2]] = 0
    return a


LAYOUTS = {
    "row-major": lambda x: x,
    "transposed": lambda x: x.T,
    "steps": lambda x: x[::2, 1::3],
    "backwards": lambda x: x[::-1, ::-2],
    "corner": lambda x: x[5:, :-7],
}


@pytest.mark.parametrize("level", [0, 1, 2])
def test_any_layout_is_written_where_it_lies(level):
    compiled = pir.jit(scaled_rows, opt_level=level, threads=1, check_leaks=True)
    for view in LAYOUTS.values():
        ours, theirs = (np.random.default_rng(1).normal(size=(120, 120)) for _ in range(2))
        for _ in range(2):  # the second call is a warm one
            assert compiled(given := view(ours), 5) is given
            scaled_rows(view(theirs), 5)
            np.testing.assert_array_equal(ours, theirs)
            assert level < 2 or compiled.executables[-1].memory_stats().peak_bytes < 1000
    assert len(compiled.executables) == 2


def test_a_slice_object_whose_bound_starts_as_a_python_int():
    def ramps(lengths):
        out, row = np.zeros(lengths.sum(), np.int64), 0
        for length in lengths:
            rows = slice(row, row + length)
            out[rows] = np.arange(length) + out[rows]
            row += length
        return out

    assert pir.jit(ramps)(np.array([2, 3])).tolist() == [0, 1, 0, 1, 2]


def test_a_statement_that_gives_back_what_it_wrote_does_not_read_it_all():
    def swap(a, i):
        a[i], a[0] = a[0], a[i]
        return a

    def shuffle(a, b):
        for i in range(len(a)):
            swap(a, i)
        np.add(a[1:], 1, out=b[1:])
        np.multiply(a, b, a)

    agree(shuffle, (np.arange(5.0), np.ones(5)))
    assert "reduce_sum" not in str(pir.jit(shuffle).program(np.arange(5.0), np.ones(5)))
