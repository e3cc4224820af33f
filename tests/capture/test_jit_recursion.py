"""Recursion that the data ends."""

import math
from collections import namedtuple

import numpy as np
import pytest
from jit_support import agree, assert_same

import pir
from pir.errors import PirError

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.random(23)
Span = namedtuple("Span", "low high")


def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)


def area(low, high, tolerance):
    middle = (low + high) / 2
    coarse = (high - low) * (math.sin(low) + math.sin(high)) / 2
    fine = (coarse + (high - low) * math.sin(middle)) / 2
    if abs(coarse - fine) < tolerance:
        return fine
    return area(low, middle, tolerance) + area(middle, high, tolerance)


def euclid(a, b):
    if b == 0:
        return a, 1, 0
    divisor, x, y = euclid(b, a % b)
    return divisor, y, x - a // b * y


def is_even(n):
    return True if n == 0 else is_odd(n - 1)


def is_odd(n):
    return False if n == 0 else is_even(n - 1)


def ackermann(m, n):
    if m == 0:
        return n + 1
    return ackermann(m - 1, 1) if n == 0 else ackermann(m - 1, ackermann(m, n - 1))


def power(x, n):
    """Its result is an int for one n, and a float for the others."""
    if n == 0:
        return 1
    half = power(x, n=n // 2)
    return half * half * x if n % 2 else half * half


def quicksort(a, low, high):
    if low < high:
        pivot, i = a[high], low
        for j in range(low, high):
            if a[j] < pivot:
                a[i], a[j] = a[j], a[i]
                i += 1
        a[i], a[high] = a[high], a[i]
        quicksort(a, low, i - 1)
        quicksort(a, i + 1, high)


def sorted_copy(a):
    a = a.copy()
    quicksort(a, 0, len(a) - 1)
    return a


def sort_by_slices(a):
    if len(a) > 1:
        i = 0
        for j in range(len(a) - 1):
            if a[j] < a[-1]:
                a[i], a[j] = a[j], a[i]
                i += 1
        a[i], a[-1] = a[-1], a[i]
        sort_by_slices(a[:i])
        sort_by_slices(a[i + 1 :])


def tiles(image, depth):
    if depth == 0 or image.size < 2:
        image += depth + image.size
        return 1
    return tiles(image[:-2, 1:], depth - 1) + tiles(image[-3:9], depth - 1) + tiles(image[::2, :], 0)


def shift(a, b, n):
    """Its arguments overlap."""
    if n > 0:
        a[0] += 1
        b[1] += a[0] + b[0]
        shift(a[1:], a[1:], n - 1)


def merge_sort(a):
    if len(a) <= 1:
        return a
    left, right = merge_sort(a[: len(a) // 2]), merge_sort(a[len(a) // 2 :])
    out, i, j = np.empty_like(a), 0, 0
    for k in range(len(a)):
        if j == len(right) or (i < len(left) and left[i] <= right[j]):
            out[k], i = left[i], i + 1
        else:
            out[k], j = right[j], j + 1
    return out


def by_masks(a):
    if a.size < 2:
        return a
    return np.concatenate([by_masks(a[a < a[0]]), a[a == a[0]], by_masks(a[a > a[0]])])


def haar_in_place(a):
    if len(a) > 1:
        half = len(a) // 2
        sums, differences = a[0::2] + a[1::2], a[0::2] - a[1::2]
        a[:half], a[half:] = sums, differences
        haar_in_place(a[:half])


def swapping(source, target, n):
    if n > 0:
        target[:] = source[::-1] + 1
        swapping(target, source, n - 1)


def islands(grid):
    seen, cells = np.zeros(grid.shape, bool), 0

    def fill(i, j):
        nonlocal cells
        if i < 0 or j < 0 or i >= grid.shape[0] or j >= grid.shape[1] or seen[i, j] or not grid[i, j]:
            return
        seen[i, j] = True
        cells += 1
        for down, right in ((0, 1), (1, 0), (0, -1), (-1, 0)):
            fill(i + down, j + right)

    count = 0
    for i in range(grid.shape[0]):
        for j in range(grid.shape[1]):
            if grid[i, j] and not seen[i, j]:
                count += 1
                fill(i, j)
    return count, cells, seen


def queens(n):
    placed = []

    def place(row):
        if row == n:
            return 1
        total = 0
        for column in range(n):
            if all(placed[r] != column and abs(placed[r] - column) != row - r for r in range(row)):
                placed.append(column)
                total += place(row + 1)
                placed.pop()
        return total

    return place(0)


def hanoi(n, source, spare, target):
    if n == 0:
        return []
    return hanoi(n - 1, source, target, spare) + [(source, target)] + hanoi(n - 1, spare, source, target)


def find(parent, i):
    if parent[i] != i:
        parent[i] = find(parent, parent[i])
    return parent[i]


def search(a, span, wanted):
    if span.low >= span.high:
        return None
    middle = (span.low + span.high) // 2
    if a[middle] == wanted:
        return middle
    return search(a, Span(middle + 1, span.high) if a[middle] < wanted else span._replace(high=middle), wanted)


def determinant(m):
    if m.shape[0] == 1:
        return m[0, 0]
    total = 0
    for j in range(m.shape[1]):
        total += (1 - 2 * (j % 2)) * m[0, j] * determinant(np.concatenate([m[1:, :j], m[1:, j + 1 :]], axis=1))
    return total


def bisect(f, low, high):
    middle = (low + high) / 2
    if high - low < 1e-6:
        return middle
    return bisect(f, middle, high) if f(middle) < 0 else bisect(f, low, middle)


def root(x):
    return bisect(lambda y: y * y - x, 0, 10)


def two_ways(n, notes):
    """Each of two functions calls itself and the other, and both change what is around them."""
    steps = 0

    def up(k):
        nonlocal steps
        steps += 1
        return k if k > n else up(k + 3) if k % 2 else down(k + 5, 2)

    def down(k, more):
        notes[k % len(notes)] += 1
        return down(k - 1, more - 1) if more else up(k + 1)

    return up(0), steps


def remembering(n):
    memo = {}

    def paths(k):
        if k not in memo:
            memo[k] = 1 if k < 2 else paths(k - 1) + paths(k - 2)
        return memo[k]

    return paths(n)


def subsets(n):
    found = []

    def choose(i, chosen):
        if i == n:
            found.append(chosen)
        else:
            choose(i + 1, chosen)
            choose(i + 1, chosen + [i])

    choose(0, [])
    return found


def spectrum(x):
    if len(x) == 1:
        return x
    even, odd = spectrum(x[::2]), spectrum(x[1::2]) * np.exp(-2j * np.pi * np.arange(len(x) // 2) / len(x))
    return np.concatenate([even + odd, even - odd])


def power_spectrum(x):
    return abs(spectrum(x + 0j))


CASES = {
    remembering: [40],
    subsets: [3],
    power_spectrum: [VALUES[:8], VALUES[:16]],
    fib: [0, 1, 11],
    area: [(0.0, 3.0, 1e-4), (0.0, 0.0, 1.0)],
    euclid: [(240, 46), (5, 0)],
    is_even: [0, 7, 900],
    ackermann: [(2, 3)],
    power: [(1.5, 0), (1.5, 13)],
    quicksort: [(VALUES, 0, 22), (VALUES[::2], 2, 9)],
    sorted_copy: [VALUES, VALUES[:0]],
    sort_by_slices: [VALUES, VALUES[:1]],
    tiles: [(np.zeros((7, 5)), 3)],
    shift: [(np.ones(6), np.ones(6), 3)],
    merge_sort: [VALUES, VALUES[:7]],
    by_masks: [VALUES, VALUES[:7]],
    haar_in_place: [VALUES[:16], VALUES[:4]],
    swapping: [(VALUES[:5], VALUES[5:10].copy(), 3)],
    islands: [RANDOM.random((6, 7)) < 0.5],
    queens: [1, 5],
    hanoi: [(3, 0, 1, 2), (0, 0, 1, 2)],
    find: [(np.array([0, 0, 1, 2, 3, 5]), 4)],
    search: [(np.arange(0, 30, 3), Span(0, 10), wanted) for wanted in (21, 22)],
    determinant: [VALUES[:16].reshape(4, 4), VALUES[:9].reshape(3, 3)],
    root: [2.0],
    two_ways: [(40, np.zeros(7))],
}


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_it_gives_what_python_gives(function, level):
    agree(function, *CASES[function], opt_level=level)


def test_the_body_is_in_the_program_once():
    assert str(pir.jit(area).program(0.0, 1.0, 1e-3)).count("pir.sin") == 3


def test_known_arguments_end_a_short_recursion_before_the_run():
    def nested(x):
        return x.sum(axis=fib(4) - 2) + fib(24)

    compiled = agree(nested, VALUES[:6].reshape(2, 3), opt_level=2)
    assert str(compiled.program(np.ones((2, 3)))).count("pir.function") == 1


def test_a_recursion_that_needs_its_arguments_before_the_run_is_unrolled():
    def reduce(x, axis):
        if axis < 0 or x.min() < 0:
            return x.sum()
        return reduce(x.cumsum(axis), axis - 1)

    x = VALUES[:8].reshape(2, 2, 2)
    agree(lambda x: reduce(x, 2), x, -x)


def test_an_array_is_sorted_with_no_copy():
    a = RANDOM.random(30_000)
    assert_same(pir.jit(sorted_copy, memory_limit=a.nbytes * 3 // 2, check_leaks=True)(a), np.sort(a))
    pir.jit(quicksort, memory_limit=a.nbytes // 4)(a, 0, len(a) - 1)
    assert_same(a, np.sort(a))
    a = RANDOM.random((30_000, 2))[:, 1]
    pir.jit(sort_by_slices, memory_limit=a.nbytes // 4)(a)
    assert_same(a, np.sort(a))


def test_recursion_without_end_is_an_error_at_its_line():
    def endless(x):
        return endless(x + 1)

    with pytest.raises(RecursionError) as caught:
        pir.jit(endless, check_leaks=True)(np.ones(3))
    assert caught.value.place.text.strip() == "return endless(x + 1)"


@pytest.mark.parametrize("level", [0, 2])
def test_an_error_passes_through_the_calls(level):
    def countdown(x, n):
        if n == 0:
            assert x[0] < 5, "too large"
        else:
            countdown(x + 1, n - 1)

    compiled = pir.jit(countdown, opt_level=level, check_leaks=True)
    with pytest.raises(PirError, match="too large"):
        compiled(np.zeros(3), 7)
    assert compiled(np.zeros(3), 3) is None


@pytest.mark.parametrize("level", [0, 2])
def test_effects_keep_their_order(level, capsys):
    def noisy(n, seed):
        generator = np.random.default_rng(seed)

        def down(k):
            print("down", k)
            total = generator.random() + down(k - 1) if k else 0.0
            print("up", k)
            return total

        down(1)
        return down(n) + generator.random()

    expected = noisy(2, 5), capsys.readouterr().out
    assert (pir.jit(noisy, opt_level=level)(2, 5), capsys.readouterr().out) == expected


@pytest.mark.parametrize("level", [0, 2])
def test_a_generator_calls_a_recursion(level):
    def numbers(n):
        for i in range(n):
            yield fib(i)

    assert list(pir.jit(numbers, opt_level=level, check_leaks=True)(7)) == list(numbers(7))


def test_a_list_that_a_call_has_kept_is_not_written_apart():
    def keeps(n):
        found = []

        def down(k, items):
            if k == 0:
                found.append(items)
            else:
                down(k - 1, mine := [k])
                mine.append(9)

        down(n, [0])
        return found

    with pytest.raises(PirError, match="copy"):
        pir.jit(keeps, opt_level=0)(3)


def test_arguments_that_overlap_are_not_written_apart():
    def skip(a, b, n):
        if n > 0:
            a[0] += 1
            b[1] += a[0] + b[0]
            skip(a[::2], a[::2], n - 1)

    with pytest.raises(PirError, match="may share its memory"):
        pir.jit(skip, opt_level=0)(np.ones(16), np.ones(16), 3)
