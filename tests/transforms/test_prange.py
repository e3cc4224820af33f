"""A `prange` loop gives what the plain function gives, with the same bits on any number of threads."""

import numpy as np
import pytest

import pir
from pir import prange
from pir.errors import PirError

rng = np.random.default_rng(0)
N = 20_001
V, M = rng.normal(size=N), rng.normal(size=(150, 40))


def elements(a, out):
    for i in prange(len(a)):
        out[i] += np.sin(a[i])


def stencil(a):
    out = np.zeros_like(a)
    for i in prange(1, a.shape[0] - 1):
        for j in prange(1, a.shape[1] - 1):
            out[i, j] = a[i - 1, j] + a[i + 1, j] + out[i, j - 1] / 2
    return out


def rows_and_columns(a):
    rows, columns = np.empty_like(a), a.T.copy()
    for i in prange(len(a)):
        rows[i] = a[i] / np.sqrt(a[i] @ a[i])
        rows[i, 1:] += 1
        columns[:, i] *= 2
    return rows, columns


def old_row(a):
    for i in prange(len(a)):
        row = a[i].copy()
        a[i] = 1
        a[i, 1:] += row[:-1]


def eliminate(a):
    for k in range(3):
        for i in prange(k + 1, len(a)):
            a[i, k:] -= a[i, k] / a[k, k] * a[k, k:]


def reductions(a):
    total, count, product, low, high, where, seen = 0.0, 0, 1.0, np.inf, a[0], 0, False
    for i in prange(len(a)):
        total += a[i]
        product *= 1 + a[i] / 1000
        low = min(low, a[i])
        if a[i] > high:
            high, where = a[i], i
        if a[i] > 3:
            count += 1
            seen = True
        last = a[i]
    return total, count, product, low, high, where, seen, last


def nested_sums(a):
    total, product = 0.0, 1.0
    for i in prange(len(a)):
        own = 0.0  # it stays Python's float in the first trip
        for j in range(i):
            own += a[i, 0] * a[j, 0]
        total += own
        product = product * (own / 1e6 + 1)
    return total, product


def array_reductions(a):
    total, high, number = np.ones(a.shape[1]), a[0].copy(), 0
    for i in prange(len(a)):
        total -= a[i]
        np.maximum(high, a[i], out=high)
        for j in range(a.shape[1]):
            number += a[i, j]
    return total, high, number


def escapes(a):
    out = np.zeros(len(a), np.int64)
    for i in prange(len(a)):
        x, trips = a[i], 0
        while abs(x) < 2 and trips < 50:
            x, trips = x * x + a[i], trips + 1
        out[i] = trips
    return out


def sparse_rows(a):
    columns, out = np.argsort(a), np.zeros(len(a) - 8)
    for i in prange(len(out)):
        total = 0.0
        for k in range(i, i + i % 8):
            total += a[k] * a[columns[k]]
        out[i] = total
    return out


def swapped(a):
    b = a.copy()
    for _ in range(int(a[0, 0] < 9) + 2):
        for i in prange(1, len(a) - 1):
            for j in range(a.shape[1]):
                b[i, j] = (a[i - 1, j] + a[i + 1, j]) / 2
        a, b = b, a


def flat(a):
    n, m = a.shape
    items, rows, odd = np.zeros(n * m), np.zeros(n * m), np.zeros(2 * n)
    for i in prange(n):
        for j in range(m):
            items[i * m + j] = a[i, j]
            if a[i, j] > 1:
                odd[2 * i + 1] += 1
        rows[i * m : (i + 1) * m] += a[i]
    return items, rows, odd


def overlapping(a):
    n, m = a.shape
    out = np.zeros(n * m + 1)
    for i in prange(n):
        for j in range(m + 1):
            out[i * m + j] = out[i * m + j] / 2 + i
    return out


def counter_after_its_loop(a):
    out = np.zeros(len(a))
    for i in prange(0, len(a), 2):
        for j in range(len(a) // 50):
            for k in range(a.shape[1]):
                if a[i, k] > j:
                    break
            out[i] += k
    return out


def wraps_around(a):
    for i in prange(-len(a), len(a)):
        a[i] = a[i] * 2 + i


def reads_its_own_range(a):
    for i in prange(len(a)):
        a[i] += a[70]


def running_sum(a):
    for i in prange(1, len(a)):
        a[i] += a[i - 1]


def histogram(a):
    counts = np.zeros(16)
    for i in prange(len(a)):
        counts[int(abs(a[i]))] += 1
    return counts


def prefix(a):
    total = 0.0
    for i in prange(len(a)):
        total += a[i]
        a[i] = total


def recurrence(a):
    x = 0.0
    for i in prange(len(a)):
        x = x / 2 + a[i]
    return x


def records(a):
    best, count = a[0], 0
    for i in prange(len(a)):
        if a[i] > best:
            best, count = a[i], count + 1
    return best, count


def stops(a):
    for i in prange(len(a)):
        if a[i] > 3:
            break
        a[i] = 0


def appends(a):
    found = [0]
    for i in prange(len(a)):
        if a[i] > 3:
            found.append(i)
    return np.array(found)


CASES = [
    (elements, (V, V), "threads"),
    (stencil, (M,), "threads"),
    (rows_and_columns, (M,), "threads"),
    (old_row, (M,), "threads"),
    (eliminate, (M,), "threads"),
    (reductions, (V,), "threads"),
    (nested_sums, (M,), "threads"),
    (nested_sums, (M[:1],), "threads"),
    (array_reductions, (M,), "threads"),
    (escapes, (V,), "SIMD on threads"),
    (sparse_rows, (V,), "threads"),
    (swapped, (M,), "threads"),
    (flat, (M,), "threads"),
    (overlapping, (M,), "threads"),
    (counter_after_its_loop, (M,), "threads"),
    (wraps_around, (V,), "threads"),
    (reads_its_own_range, (M,), "threads"),
    (running_sum, (V,), "may read an element that another writes"),
    (histogram, (V,), "may write the same element"),
    (prefix, (V,), "the result of those before it"),
    (recurrence, (V,), "an earlier one has assigned"),
    (records, (V,), "an earlier one has assigned"),
    (stops, (V,), "may end early"),
    (appends, (V,), "uses a list"),
]


def outcome(function, args):
    copies = [x.copy() for x in args]
    result = function(*copies)
    return [*copies, *(result if isinstance(result, tuple) else [] if result is None else [result])]


@pytest.mark.parametrize(("function", "args", "form"), CASES, ids=[case[0].__name__ for case in CASES])
def test_as_the_plain_loop(function, args, form):
    alone, shared = (pir.jit(function, threads=threads, check_leaks=True) for threads in (1, 2))
    for x, y, wanted in zip(outcome(alone, args), outcome(shared, args), outcome(function, args), strict=True):
        assert type(x) is type(wanted)
        np.testing.assert_array_equal(x, y)
        np.testing.assert_allclose(x, wanted, 1e-10, 1e-12)
    (executable,) = shared.executables
    inputs = {port.name: x for port, x in zip(executable.inputs, args, strict=True)}
    found = executable.profile(inputs, repeat=1).maps[0]
    assert found.form == form or (found.form == "in order" and form in found.reasons[-1]), found


@pytest.mark.parametrize("function", [elements, reductions, escapes], ids=lambda f: f.__name__)
def test_other_levels_and_devices(function, device):
    args = (V[:9], V[:9])[: function.__code__.co_argcount]
    for level in (0, 1) if device == "cpu" else (2,):
        found = outcome(pir.jit(function, opt_level=level, device=device), args)
        for x, wanted in zip(found, outcome(function, args), strict=True):
            np.testing.assert_allclose(x, wanted, 1e-12)


def test_nested_sums_of_float32_are_shared_and_keep_their_class():
    def summed(a):
        total = 0.0
        for i in prange(len(a)):
            own = 0.0
            for j in range(i):
                own += a[j]
            total += own
        return total

    compiled = pir.jit(summed, threads=2)
    for a in np.ones(1, np.float32), np.ones(300, np.float32):
        assert (compiled(a), type(compiled(a))) == (summed(a), type(summed(a)))
    assert compiled.executables[0].profile({"a": a}, repeat=1).maps[0].form == "threads"


def test_a_strided_argument_is_written_where_it_lies():
    found, wanted = np.ones(2 * N), np.ones(2 * N)
    pir.jit(elements, threads=2)(V, found[::-2])
    elements(V, wanted[::-2])
    np.testing.assert_allclose(found, wanted, 1e-12, 1e-15)


def test_an_update_that_fails_has_the_first_error():
    def update(a, index):
        for i in prange(len(a)):
            if index[i] < 0:
                raise KeyError("negative")
            a[i] += np.exp(V[index[i]])

    compiled, index = pir.jit(update, threads=2), np.zeros(N, int)
    index[[9000, 9001, 15000]] = N + 1, N + 2, -1
    with pytest.raises(PirError, match=f"index {N + 1} "):
        compiled(V.copy(), index)
    index[8000] = -1
    with pytest.raises(KeyError, match="negative"):
        compiled(V.copy(), index)


def test_numbas_prange():
    numba = pytest.importorskip("numba")

    def total(a):
        s = 0.0
        for i in numba.prange(len(a)):
            s += a[i]
        return s

    compiled = pir.jit(total)
    assert compiled(V) == pytest.approx(V.sum())
    assert [row.form for row in compiled.executables[0].profile({"a": V}, repeat=1).maps] == ["threads"]


def test_gradient():
    def total(a):
        s, squares = 0.0, np.zeros_like(a)
        for i in prange(len(a)):
            squares[i] = a[i] ** 2
            s += np.sin(a[i])
        return s + squares.sum()

    np.testing.assert_allclose(pir.grad(total, ["a"])(V)[0], np.cos(V) + 2 * V, 1e-12, 1e-14)
