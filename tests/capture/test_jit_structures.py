"""Lists, dicts, sets, deques and heaps whose sizes and keys depend on the data."""

import bisect
import heapq
import itertools
import math
import operator
from collections import Counter, defaultdict, deque, namedtuple

import numpy as np
import pytest
from cuda_support import emulated, gpu  # noqa: F401
from jit_support import agree

import pir

RNG = np.random.default_rng(0)
INTS = [RNG.integers(0, 7, n) for n in (12, 3, 25)]
FLOATS = [RNG.standard_normal(n) for n in (9, 3, 20)]
ON_INTS, ON_FLOATS = [], []
Edge = namedtuple("Edge", "cost to")


def on_ints(function):
    ON_INTS.append(function)
    return function


def on_floats(function):
    ON_FLOATS.append(function)
    return function


# Lists


@on_ints
def edits(x):
    items = x.tolist()
    items.insert(0, 9)
    items.insert(-2, 8)
    items.insert(100, 7)
    taken = items.pop(1), items.pop(-2)
    items.remove(9)
    items.reverse()
    del items[0]
    return items, taken, items.count(3), items.index(items[-1]), 4 in items, 40 not in items


@on_ints
def slices(x):
    items, k = x.tolist(), int(x[0])
    parts = items[1:], items[-2:], items[::-1], items[k:1:-2], items[:k], items[-50:50:3]
    items[1:k] = [7, 8]
    items[::2] = items[::2][::-1]
    del items[k::3]
    items += items[:2]
    items *= 2
    return parts, items, items + [1], [0, 1] * k


@on_ints
def comparisons(x):
    a, b = x.tolist(), sorted(x.tolist())
    return a == b, a != a[:], a < b, a >= b[:2], a[-2:] == [2, 0], (a[0], 1) < (a[1], 0), a == tuple([1]), [a[0]] <= a


@on_floats
def starts_with_int(x):
    totals = [0]
    for item in x:
        totals.append(totals[-1] + item)
    return totals, np.array(totals), np.array(totals[:1]), sorted(totals), max(totals)


@on_ints
def nones_and_strings(x):
    parent, steps = [None] * len(x), []
    for i in range(1, len(x)):
        if x[i] > 2:
            parent[i] = i // 2
        steps.append("up" if x[i] > x[i - 1] else "down")
    return parent, sum(p is None for p in parent), steps, steps.count("up")


@on_floats
def sorts(x):
    pairs = [(round(v), i) for i, v in enumerate(x)]
    by_size = sorted(x, key=abs, reverse=True)
    pairs.sort(key=lambda pair: pair[0], reverse=bool(x[0] > 0))
    return pairs, by_size, sorted(pairs), tuple(sorted((x[0], x[1], x[2]))), min(pairs, key=lambda pair: -pair[0])


@on_floats
def sorts_zeros_as_equals(x):
    return [math.copysign(1, v) for v in sorted([float(v) * 0.0 for v in x])]


@on_ints
def ranges_as_indices(x):
    return x[range(len(x) - 1, 0, -2)], np.array(range(len(x))), range(3, 30, 2)[x[0]]


# Lists of lists


@on_ints
def table(x):
    n = len(x)
    best = [[0] * (n + 1) for _ in range(n + 1)]
    for i in range(n):
        row = best[i + 1]
        for j in range(n):
            row[j + 1] = best[i][j] + 1 if x[i] == x[-1 - j] else max(best[i][j + 1], row[j])
    return best, np.array(best), sum(best[-1])


@on_ints
def ragged(x):
    groups = [[] for _ in range(7)]
    for i, v in enumerate(x):
        groups[v].append(i)
        if len(groups[v]) > 3:
            groups[v].pop(1)
            groups[v].insert(0, -i)
    for group in groups:
        group.sort(reverse=True)
    return groups, [len(group) for group in groups], sorted(groups)


@on_ints
def runs(x):
    found, current = [], []
    for v in x:
        current.append(v)
        if v > 3:
            found.append(current)
            current = []
    return found, current


@on_ints
def filled_after_it_is_appended(x):
    triangle = []
    for i in range(len(x)):
        row = [1]
        triangle.append(row)
        for j in range(1, i + 1):
            row.append(triangle[i - 1][j - 1] + (triangle[i - 1][j] if j < i else 0))
    return triangle


@on_ints
def one_row_many_times(x):
    grid = [[0] * 3] * len(x)
    grid[1][x[0] % 3] = 5
    grid[0] = [1, 2, 3]
    grid[2] = grid[0]
    grid[0][0] += 1
    return grid, grid[0] is grid[2], grid[0] is grid[1]


@on_floats
def swapped_rows(x):
    rows = [[float(v), float(v) ** 2] for v in x]
    for i in range(len(rows) - 1):
        old = rows[i]
        rows[i], rows[i + 1] = rows[i + 1], rows[i]
        rows[i] = [old[0] + 1, rows[i][1]]
        old[1] += 1
    return rows


@on_ints
def paths_in_a_queue(x):
    waiting, done = deque([[0]]), []
    while waiting and len(done) < 6:
        path = waiting.popleft()
        if len(path) > 2:
            done.append(path[:])
        for step in (1, 2):
            waiting.append(path + [int(x[(path[-1] + step) % len(x)])])
    return done


@on_floats
def records(x):
    merged = [[0, 0.0]]
    for v in x:
        if v > 0:
            merged.append([len(merged), float(v)])
        else:
            merged[-1][1] += float(v)
    return merged, np.array(merged)


@on_ints
def three_levels(x):
    n = int(x[0]) + 2
    cube = [[[0] * n for _ in range(2)] for _ in range(n)]
    for i, v in enumerate(x):
        cube[v % n][i % 2][i % n] += 1
    return cube, np.array(cube)


# Dicts


@on_ints
def counts(x):
    seen = {}
    for i, v in enumerate(x):
        seen[v] = seen.get(v, 0) + 1
        if i % 5 == 4:
            del seen[v]
        seen.setdefault(int(v) * 100, i)
    return seen, list(seen), [k * v for k, v in seen.items()], sum(seen.values()), 3 in seen.keys(), seen.pop(99, None)


@on_ints
def tuple_keys(x):
    memo = {(0, 0): 0.5}
    for i in range(len(x) * 4):
        memo[i % 9, int(x[i % len(x)])] = i / 2
        if i % 3 == 0:
            memo.pop((i % 7, 3), None)
    other = memo.copy()
    last = memo.popitem(), memo.popitem()
    return memo, last, other == memo, {k: v for k, v in other.items() if v > 3} | {(9, 9): 1.0}


@on_floats
def equal_keys_of_other_types(x):
    found = {}
    for v in x:
        found[round(v)] = 1
        found[float(round(v)) / 2] = 2
        found[bool(v > 0)] = 3
    return list(found.items())


@on_ints
def way_back(x):
    came_from, last = {(0, 0): None}, (0, 0)
    for i, v in enumerate(x):
        came_from[i + 1, int(v)], last = last, (i + 1, int(v))
    path = []
    while last is not None:
        path, last = [last, *path], came_from[last]
    return came_from, sorted(path, key=operator.itemgetter(1))


@on_ints
def known_dict_by_data(x):
    short, names = {1: 0.5, 2: 1.5}, {k: k * k for k in (0, 1, 2, 3, 4, 5, 6, 7, 8, 9)}
    graph = {0: [1, 2], 1: [2], 2: []}
    return [short.get(v, -1.0) + names[v] + sum(graph[v % 3]) for v in x]


@on_ints
def grouped(x):
    groups, totals, plain = defaultdict(list), defaultdict(lambda: 0.5), {}
    for i, v in enumerate(x):
        groups[v % 3].append(i)
        totals[v] += i
        plain.setdefault(v, []).append(i)
    return groups, dict(totals), plain


@on_ints
def counter(x):
    tally = Counter(x.tolist())
    tally.update([1, 1])
    tally.subtract({2: 1})
    return tally, tally.most_common(2), tally[50], tally.total(), list(tally.elements()), max(tally, key=tally.get)


# Sets


@on_ints
def set_order(x):
    keys = set()
    for i in range(4 * len(x)):
        v = int(x[i % len(x)])
        keys.add(v * 37 - i)
        if i % 3 == 0:
            keys.discard(v * 37 - i + 1)
    return list(keys), keys.pop(), keys.pop(), keys


@on_floats
def order_of_floats_and_tuples(x):
    return list({v for v in x}), list({(round(v), float(v), v > 0) for v in x})


@on_ints
def set_algebra(x):
    a, b = {int(v) * 8 for v in x}, set((x * 16).tolist())
    results = list(a | b), list(a & b), list(a - b), list(a ^ b)
    return results, a <= b, a == a.copy(), a.isdisjoint([99]), sorted({1, 8, 16} - a), min({1, 9, 17})


# Deques and heaps


@on_ints
def deques(x):
    window, both = deque(maxlen=int(x[0]) + 1), deque([1, 2])
    for v in x:
        window.append(v)
        both.appendleft(int(v))
        both.rotate(v - 3)
        if v > 4:
            both.pop()
    both.extendleft([7, 8])
    return window, both, both[1], sum(window), len(window) == window.maxlen, np.array(both)


@on_floats
def heaps(x):
    heap, out = [], []
    for i, v in enumerate(x):
        heapq.heappush(heap, (round(v), i % 2))
        if i % 3 == 2:
            out.append(heapq.heappop(heap))
    items = x.tolist()
    heapq.heapify(items)
    return heap, out, heapq.heappushpop(items, 0.0), heapq.heapreplace(items, 1.0), items, heapq.nlargest(2, x)


@on_floats
def heap_of_paths(x):
    heap = [Edge(0, [0])]
    for i, v in enumerate(x):
        best = heapq.heappop(heap)
        heapq.heappush(heap, Edge(best.cost + round(v), best.to + [i]))
        heapq.heappush(heap, Edge(best.cost + 1, [i]))
    return heap


@on_floats
def bisection(x):
    ordered = []
    for v in x:
        bisect.insort(ordered, round(v))
    return ordered, bisect.bisect_left(ordered, 0), bisect.bisect(ordered, 0), bisect.bisect_left(np.sort(x), 0.1)


@on_ints
def iterators(x):
    few = x[:4].tolist()
    return (
        list(itertools.product(few, range(2))),
        list(itertools.combinations(few, 2)),
        list(itertools.permutations(few, 2)),
        list(itertools.accumulate(few, initial=1)),
        list(itertools.chain(few, [7])),
        list(itertools.chain.from_iterable([few, few])),
        list(itertools.pairwise(few)),
        list(itertools.islice(itertools.count(few[0]), 1, 6, 2)),
        list(itertools.takewhile(lambda v: v > 1, filter(None, few))),
        list(itertools.zip_longest(few, few[1:])),
    )


@pytest.mark.parametrize("function", ON_INTS + ON_FLOATS)
def test_gives_what_python_gives(function):
    agree(function, *(INTS if function in ON_INTS else FLOATS))


@pytest.mark.parametrize("function", [deques, heaps])
def test_in_native_code(function):
    agree(function, *(INTS if function in ON_INTS else FLOATS), opt_level=2)


def test_on_a_gpu(gpu):  # noqa: F811
    def f(x):
        seen, rows = {}, [[] for _ in range(len(x))]
        for i, v in enumerate(x):
            seen[v] = i
            rows[v % 2].insert(0, i)
        return seen, rows, sorted(seen)

    agree(f, INTS[1], device="cuda", opt_level=2)


def test_a_saved_program_runs(tmp_path):
    def f(x):
        seen = set()
        return [[i, v] for i, v in enumerate(x) if v not in seen and not seen.add(v)]

    x = np.array([0.5, 2.0, 0.5, 3.0])
    pir.jit(f).program(x).save(tmp_path / "f.pir")
    positions, values = pir.compile(pir.load(tmp_path / "f.pir"), opt_level=0).run({"x": x})
    assert np.stack(positions).tolist() == [0, 1, 3] and np.stack(values).tolist() == [0.5, 2.0, 3.0]


def test_gradients_pass_through_the_values():
    def loss(w, keys):
        sums, rows, heap = {}, [[] for _ in range(3)], []
        for i, v in enumerate(w):
            sums[keys[i]] = sums.get(keys[i], 0.0) + v * v
            rows[keys[i] % 3].append(v)
            heapq.heappush(heap, (v, i))
        ends = sum(row[-1] * len(row) for row in rows if row)
        return sum(u * u for u in sums.values()) + ends + heapq.heappop(heap)[0] + 3 * sorted(w)[1]

    w, keys = np.array([0.3, -1, 0.5, 2, 0.7]), np.array([3, 1, 2, 3, 0])
    (slope,) = pir.jit(lambda w, keys: pir.grad(loss, "w")(w, keys), opt_level=0)(w, keys)
    np.testing.assert_allclose(slope, [(loss(w + e, keys) - loss(w - e, keys)) / 2e-6 for e in 1e-6 * np.eye(5)], 1e-6)


# From outside


def test_arguments_are_read_and_changed():
    def f(x, window, tally, seen, totals):
        order = list(seen)
        for v in x.tolist():
            window.append(v)
            tally[v] += 1
            totals[v % 2] += v
            seen.add(v)
        return order, len(seen)

    compiled = pir.jit(f, opt_level=0)
    for n in range(3):
        ours, theirs = ([deque([n], 3), Counter({1: n}), {8, n, 16}, defaultdict(int)] for _ in range(2))
        assert compiled(INTS[0], *ours) == f(INTS[0], *theirs) and ours == theirs
    assert len(compiled.executables) == 1


def test_a_set_from_outside_is_never_stale():
    banned = {1, 2}
    compiled = pir.jit(plain := lambda x: [v for v in x.tolist() if v not in banned], opt_level=0)
    for more in (3, 4, 5):
        assert compiled(INTS[2]) == plain(INTS[2])
        banned.add(more)


# Errors


def missing_key(x):
    groups = {v: [v] for v in x}
    return groups[x[0] + 50]


def past_the_end_of_a_row(x):
    rows = [[0] * (i + 1) for i in range(len(x))]
    rows[0][1] = 5


def empty_heap(x):
    heap = x.tolist()[:0]
    return heapq.heappop(heap)


def absent_element(x):
    items = x.tolist()
    items.remove(50)


def changed_while_iterated(x):
    keys = set(x.tolist())
    for key in keys:
        keys.add(key + 50)


@pytest.mark.parametrize(
    "function, cls",
    [
        (missing_key, KeyError),
        (past_the_end_of_a_row, IndexError),
        (empty_heap, IndexError),
        (absent_element, ValueError),
        (changed_while_iterated, RuntimeError),
    ],
)
def test_an_error_has_pythons_class_and_leaves_nothing(function, cls):
    compiled = pir.jit(function, opt_level=2 if cls is KeyError else 0, threads=1, check_leaks=True)
    with pytest.raises(cls):
        function(INTS[0])
    with pytest.raises(cls) as raised:
        compiled(INTS[0])
    assert raised.value.place.line == function.__code__.co_firstlineno + 2
    assert compiled.executables[0].memory_stats().live_bytes == 0


def sorted_nan(x):
    return sorted([*x, np.nan])


def nan_key(x):
    return {v * np.nan: 1 for v in x}


def unknown_order(x):
    return [x[0] + key for key in {0, 16, 32}]


def copied_twice(x):
    rows = [[v] for v in x]
    picked = [rows[0] for _ in x]
    picked[0].append(1.0)
    return picked


def shallow_copy(x):
    rows = [[v] for v in x]
    rows[:][0].append(1.0)
    return rows


def sets_in_a_dict(x):
    groups = defaultdict(set)
    for v in x:
        groups[v > 0].add(v)
    return len(groups)


@pytest.mark.parametrize(
    "function, message",
    [
        (sorted_nan, "NaN"),
        (nan_key, "NaN"),
        (unknown_order, "in which order"),
        (copied_twice, "twice"),
        (shallow_copy, "may share its memory"),
        (sets_in_a_dict, "it holds a set"),
    ],
)
def test_what_cannot_be_done_as_python_does_is_refused(function, message):
    with pytest.raises(pir.PirError, match=message) as raised:
        pir.jit(function, opt_level=0)(FLOATS[1])
    assert raised.value.place.line > function.__code__.co_firstlineno


# Memory


def churn(n):
    rows, cache, seen, window = [[0, 0] for _ in range(4)], {}, set(), deque([0, 1, 2])
    for i in range(n):
        rows[i % 4] = [i] * (i % 5)
        rows.append([i, i])
        rows.pop(0)
        cache[i] = [i]
        cache.pop(i - 3, None)
        seen.add(i)
        seen.discard(i - 3)
        window.appendleft(i)
        window.pop()
    return rows, cache, seen, window


def test_what_is_removed_makes_room():
    compiled, peaks = agree(churn, 50, opt_level=2), []
    for n in (1_000, 100_000):
        assert compiled(n) == churn(n)
        peaks.append(compiled.executables[0].memory_stats().peak_bytes)
    assert peaks[1] <= 1.5 * peaks[0] < 50_000
