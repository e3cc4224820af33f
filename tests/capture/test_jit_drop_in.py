"""Idioms of existing NumPy code: globals, duck typing, caches, iterators, and graphs as lists of lists."""

import collections
import contextlib
import functools
import operator
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from jit_support import agree, assert_same

import pir

THIS = sys.modules[__name__]
SPEEDS, CALLS, TABLE = np.ones(3), 0, None


@pytest.fixture(autouse=True)
def own_globals(monkeypatch):
    for name, x in (("SPEEDS", np.ones(3)), ("CALLS", 0), ("TABLE", None)):
        monkeypatch.setattr(THIS, name, x)


def count():
    global CALLS
    CALLS += 1
    return CALLS


def kick(force, steps):
    global SPEEDS, TABLE
    if TABLE is None:
        TABLE = np.arange(3.0)
    seen = 0
    for _ in range(steps):
        seen += CALLS + THIS.CALLS
        SPEEDS[0] += 1
        if force[0] > 0:
            SPEEDS = SPEEDS / 2 + force * TABLE * count()
    THIS.CALLS += 100
    return seen, CALLS


@pytest.mark.parametrize("level", [0, 2])
def test_globals_are_assigned(level):
    histories, compiled = [], pir.jit(kick, opt_level=level, check_leaks=True)
    for function in (kick, compiled):
        THIS.SPEEDS, THIS.CALLS, THIS.TABLE = np.ones(3), 0, None
        calls = [(1, 3), (-1, 2), (1, 0), (2, 4)]
        histories.append([(function(np.full(3, x), n), SPEEDS.copy(), CALLS, TABLE) for x, n in calls])
    assert_same(histories[1], histories[0])
    assert len(compiled.executables) == 1


def test_a_global_may_be_new():
    @pir.jit(opt_level=0)
    def remember(x):
        global LAST
        if x > 0:
            LAST = x * 2
        return LAST

    try:
        with pytest.raises(NameError, match="LAST"):
            remember(-1)
        assert (remember(2), remember(-1), LAST) == (4, 4, 4)
    finally:
        vars(THIS).pop("LAST", None)


def test_a_program_assigns_no_global():
    with pytest.raises(pir.PirError, match="assigns to the global 'CALLS'"):
        pir.jit(count).program()
    assert CALLS == 0


def test_numbers_equal_neither_none_nor_a_string():
    def f(x):
        least = None
        for item in x:
            if least == None or item < least:  # noqa: E711
                least = item
        return least, x == None, "auto" != x, x[0] != "auto", x[0, ...] == None, np.ones(2) == None  # noqa: E711

    agree(f, np.array([3.0, 1.0, 2.0]))


def test_too_many_indices_fail_only_the_runs_that_use_them():
    def f(x, by_column):
        if by_column:
            x[0, 0] = 1
            return x[:, 0]
        return x[None, 1:, ...]

    with pytest.raises(IndexError, match="too many indices"):
        agree(f, (np.ones(3), False))(np.ones(3), True)


class Body:
    __slots__ = ("mass", "spin")

    @property
    def weight(self):
        return 10 * self.mass


def test_duck_typing():
    def f(x):
        return hasattr(x, "shape"), hasattr(x, "__len__"), getattr(x, "ndim", -1), getattr(x, "mass", None)

    agree(f, np.ones(2), 2.0, np.float32(1), [1], ((1, 2),), "a", SimpleNamespace(), SimpleNamespace(mass=2.0))
    compiled = pir.jit(lambda x: getattr(x, "spin", 0) + getattr(x, "weight", 0) + hasattr(np, "nothing"), opt_level=0)
    body = Body()
    body.mass = 1
    assert compiled(body) == 10
    body.spin = 5
    assert compiled(body) == 15


def test_a_function_makes_the_class_of_its_result():
    @pir.jit(opt_level=0)
    def fit(x):
        line = collections.namedtuple("Line", ["slope", "level"], defaults=[0.5])
        return line(x[1] - x[0])

    assert repr(result := fit([1.0, 3.0])) == "Line(slope=2.0, level=0.5)"
    assert type(result).__module__ == __name__


def test_methods_of_numbers():
    agree(lambda x: x.is_integer(), 2.0, -2.5, np.inf, np.nan, np.float32(3), np.int8(3))
    agree(lambda n: (n.bit_length(), n.bit_count()), 0, 1, -1, -4, -5, 255, 256, 2**63 - 1, -(2**63), True)


def test_an_iterator_goes_on_where_it_stopped():
    def f(x):
        items = iter(x)
        total = 100 * next(items)
        for item in items:
            if item < 0:
                break
            total += item * next(items, 7)
        return total, list(items), next(items, None)

    agree(f, np.array([1, 2, 3, -1, 5, 6]), np.array([1, 2]), [1, 2.5, 3, -1, 4], ((4, 5, 6),))


def test_dates_are_those_of_the_run(monkeypatch):
    compiled = pir.jit(lambda: (time.strftime("%Y and %%"), time.process_time_ns()), opt_level=0)
    (text, first), (_, second) = compiled(), compiled()
    assert text[:4].isdigit() and text[4:] == " and %" and 0 < first < second


@functools.lru_cache(maxsize=8)
def bits(number, width):
    return (number >> np.arange(width)) & 1


@functools.cache
def paths(n):
    return 1 if n < 2 else paths(n - 1) + paths(n - 2)


@functools.cache
def name_of(n):
    return f"item {n}"


def test_a_cached_function_uses_its_cache():
    def f(numbers):
        return sum(bits(int(n), 4) * paths(int(n) + 60) for n in numbers)

    bits.cache_clear()
    paths.cache_clear()
    agree(f, np.array([3, 5, 3]))
    assert bits.cache_info()[:2] == (4, 2)


def test_what_a_cached_function_cannot_give():
    def flips(n):
        bits(n, 4)[0] = 1

    with pytest.raises(pir.PirError, match="the cache of bits"):
        pir.jit(flips)(2)
    with pytest.raises(pir.PirError, match=r"call_python\(name_of"):
        pir.jit(lambda n: name_of(n))(2)


def graph_of(size):
    rng = np.random.default_rng(size)
    return [rng.integers(0, size, rng.integers(0, 5)).tolist() for _ in range(size)]


def depths(graph, start):
    found, queue = [None] * len(graph), collections.deque([start])
    found[start] = 0
    while queue:
        for other in graph[node := queue.popleft()]:
            if found[other] is None:
                found[other] = found[node] + 1
                queue.append(other)
    return found, graph[start], sorted(graph, key=len)[-1]


@pytest.mark.parametrize("level", [0, 2])
def test_one_compilation_serves_all_graphs(level):
    sizes = (6, 9, 40, 4000)[: 3 + level]
    assert len(agree(depths, *[(graph_of(size), 1) for size in sizes], opt_level=level).executables) == 1


def test_rows_of_pairs_and_of_mixed_numbers():
    def f(graph, matrix):
        return [sum(w * matrix[i][j] for j, w in row) for i, row in enumerate(graph)], np.array(matrix)

    agree(f, ([[(j, j / 2) for j in row] for row in graph_of(6)], [[i, 0.5, 1, 2, 3, 4.0] for i in range(6)]))


def test_a_function_that_needs_more_takes_the_rows_one_by_one():
    def writes(rows):
        rows.append(rows.pop(0))

    def keeps(rows, kept):
        kept.append(rows[1])

    agree(writes, graph_of(6), graph_of(7))
    agree(lambda rows: [*zip(*rows, strict=True)], [[i, -i] for i in range(6)])
    pir.jit(keeps, opt_level=0)(rows := graph_of(6), kept := [])
    assert kept[0] is rows[1]


def fill(grid, i, j):
    stack = [(i, j)]
    while stack:
        i, j = stack.pop()
        if 0 <= i < len(grid) and 0 <= j < len(grid[i]) and grid[i][j] < 4:
            grid[i][j] = 4.5
            stack += [(i + 1, j), (i - 1, j), (i, j + 1), (i, j - 1)]
    grid[-1].append(len(stack))
    return grid


def test_rows_are_written_where_they_are():
    compiled = agree(fill, *[([[i * j % 7 for j in range(n)] for i in range(n)], 0, 0) for n in (5, 9)])
    rows = list(grid := [[i, 0] for i in range(6)])
    assert compiled(grid, 0, 0) is grid and all(map(operator.is_, grid, rows)) and grid[0] == [4.5, 4.5]
    assert len(compiled.executables) == 1
    with pytest.raises(pir.PirError):
        compiled([[0, 0]] * 5, 0, 0)
    both = pir.jit(lambda grid, other: (fill(grid, 0, 0), len(other[0])), opt_level=0)
    for other in (grid, grid[:], grid[:1]):
        with pytest.raises(pir.PirError, match="also reaches another way"):
            both(grid, other)


def test_a_number_equals_no_module_and_no_function():
    agree(lambda seed: (seed == np.random, count != seed, count == count, "a" == np.sin, np.sin == np.cos), 3)


def test_a_row_that_is_written_as_another_argument_is_refused():
    def f(rows, row):
        row.append(1)
        return len(rows[0])

    with pytest.raises(pir.PirError, match="also reaches another way"):
        pir.jit(f, opt_level=0)(rows := graph_of(6), rows[0])


def test_rows_that_are_written_out_share_as_in_python():
    def f(i, j):
        twice = [1, 2.5]
        table = [twice, [], [3], twice, [4, 5, 6]]
        table[i].append(7)
        table[j][0] = 8
        table.pop()
        table.append([9] * j)
        return table

    agree(f, (0, 3), (1, 1), (4, 2))


def test_an_integer_that_must_be_known_is_compiled_for():
    def f(x, axis, keeps, scale):
        return x.sum(axis=axis - 1, keepdims=keeps) * scale, np.zeros((2,) * axis), "abc"[:axis]

    x = np.arange(6.0).reshape(2, 3)
    compiled = agree(f, (x, 1, False, 2), (x.T, 1, False, 3), (x, 2, False, 2), (x, 1, True, 2), (x, 1, False, 4))
    assert len(compiled.executables) == 3


def test_an_array_that_is_unpacked_is_compiled_for_its_short_axes():
    def f(points, other):
        return max(*points[0], 0), tuple(points.sum(0) + len(other))

    rng = np.random.default_rng(0)
    calls = [(rng.random((rows, width)), np.ones(40 + rows)) for rows, width in ((50, 2), (60, 2), (50, 3))]
    assert len(agree(f, *calls, opt_level=2).executables) == 2


def test_what_the_elements_decide_is_not_fixed():
    with pytest.raises(pir.PirError, match="must be known before the run"):
        pir.jit(lambda x: x.sum(axis=x.argmax()))(np.ones((2, 2)))
    with pytest.raises(pir.PirError, match="needs the length"):
        pir.jit(lambda x: tuple(x[x > 0]))(np.ones(2))


class Depth:
    def __init__(self):
        self.now, self.left = 0, 0

    def __enter__(self):
        self.now += 1
        return self.now

    def __exit__(self, *error):
        self.now -= 1
        self.left += 1


@contextlib.contextmanager
def quiet(log):
    old = np.seterr(divide="ignore")
    try:
        yield len(log)
    finally:
        log.append(1.0)
        np.seterr(**old)


def test_a_context_manager_ends_on_every_way_out():
    def f(x, depth):
        log, total = [], 0.0
        for item in x:
            with depth as now, quiet(log) as seen:
                if item == 1:
                    continue
                if item == 2:
                    break
                if item == 3:
                    return log, total, depth.now
                total += now + seen / item
        return log, total, depth.left

    before, compiled = np.geterr(), pir.jit(f, opt_level=0, check_leaks=True)
    for x in ([5, 1, 0, 2, 7], [4, 5, 3, 6], [1]):
        ours, theirs = Depth(), Depth()
        assert_same((compiled(np.array(x), ours), ours), (f(np.array(x), theirs), theirs))
    assert np.geterr() == before


def test_seterr_outlasts_the_call():
    with np.errstate(all="warn"):
        old = np.geterr()
        assert pir.jit(lambda: np.seterr(over="ignore"))() == old and np.geterr() == old | {"over": "ignore"}
    with pytest.raises(pir.PirError, match="takes only"):
        pir.jit(lambda: np.seterr(all="raise"))()


def test_a_recursion_that_builds_a_tree_is_refused():
    def tree(x):
        if len(x) < 2:
            return None
        return SimpleNamespace(low=tree(x[x < x[0]]), high=tree(x[x > x[0]]))

    with pytest.raises(pir.PirError, match="such as a tree"):
        pir.jit(tree)(np.arange(5))
