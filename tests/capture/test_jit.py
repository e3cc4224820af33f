"""pir.jit gives what the plain function gives."""

import collections
import functools
import math

import numpy as np
import pytest
from jit_support import agree

VECTORS = [np.array([3.0, -1.0, 4.0, 1.5]), np.array([-2.0, -7.0]), np.array([0.25]), np.linspace(-3, 40, 11)]
Point = collections.namedtuple("Point", "x y")
TABLE = np.arange(100.0)
ON_VECTORS, ON_INTEGERS = [], []


def on(cases):
    return lambda function: cases.append(function) or function


@on(ON_INTEGERS)
def collatz(n):
    steps = 0
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@on(ON_INTEGERS)
def smallest_factor(n):
    for d in range(2, n):
        if d * d > n:
            break
        if n % d:
            continue
        return d
    else:
        return -1
    return n


@on(ON_INTEGERS)
def short_circuits(n):
    return n != 0 and 100 // n > 10, n == 0 or 1 / n, not n, 0 < n < 10 != n


@on(ON_INTEGERS)
def nested_loops(n):
    total = 0
    for i in range(n):
        j = i
        while True:
            j -= 3
            if j < 0:
                break
            if j == 20:
                return total, i
            total += j
    return total, -1


@on(ON_INTEGERS)
def primes(n):
    found = []
    for k in range(2, n):
        if all(k % p for p in found):
            found.append(k)
    return found, len(found), found[-2:]


@on(ON_INTEGERS)
def kind_depends_on_the_data(n):
    if n > 20:
        return None
    return (n, "small") if n > 5 else 0.5


@on(ON_INTEGERS)
def python_numbers(n):
    return math.sqrt(n) + abs(-n) ** 2, min(n, 7), max(n, 2.5), int(n / 3), float(n), divmod(n, 4), n << 3, round(n / 2)


@on(ON_INTEGERS)
def stack_machine(n):
    stack, seen = [n], 0
    while stack:
        k = stack.pop()
        seen += 1
        if k > 3:
            stack += [k // 2, k // 3]
    return seen


@on(ON_INTEGERS)
def sizes_from_numbers(n):
    grid = np.zeros((n, 2), np.float32)
    for i in range(n):
        grid[i, i % 2] = i
    return grid, np.arange(n)[::-1], np.ones((1, n + 1), np.int64)


@on(ON_VECTORS)
def halves(x):
    trips = 0
    while abs(x).max() > 0.5:
        x = x / 2 if x.max() > 10 else np.tanh(x) * 0.9
        trips += 1
    return {"x": x, "trips": trips}


@on(ON_VECTORS)
def scalar_accumulator_meets_a_vector(x):
    total = 0
    for i in range(len(x) - 1):
        total = total + x * i
    return total


@on(ON_VECTORS)
def bubble_sort(x):
    x = x.copy()
    for end in range(len(x) - 1, 0, -1):
        for i in range(end):
            if x[i] > x[i + 1]:
                x[i], x[i + 1] = x[i + 1], x[i]
    return x


@on(ON_VECTORS)
def growing_lists(x):
    rows, pairs = [], []
    for i, item in enumerate(x):
        rows.append(x * item)
        if item > 0:
            pairs.append((i, x[:i]))
    return np.stack(rows), np.concatenate(rows), np.array(rows).sum(0), pairs


@on(ON_VECTORS)
def containers_as_state(x):
    state = {"low": x[0], "at": Point(0, 0.0), "sums": [x * 0, x * 0]}
    for i in range(len(x)):
        if x[i] < state["low"]:
            state["low"], state["at"] = x[i], state["at"]._replace(x=i)
        state["sums"][0] += x
        state["sums"][1] = state["sums"][1] - i
        state |= {"low": state["low"] + 0.5}
    return state | {"x": x}


@on(ON_VECTORS)
def helpers_and_closures(x):
    calls = 0

    def scaled(v, by=2):
        nonlocal calls
        calls += 1
        if v < 0:
            return -v
        return v * by

    triple = functools.partial(scaled, by=3)
    return sum(triple(v) for v in x), [scaled(v) for v in x if v > 1], (lambda: calls)()


@on(ON_VECTORS)
def writes_through_aliases_and_views(x):
    y = x * 1
    alias, tail, box = y, y[1:], [y]
    for i in range(len(tail)):
        tail[i] += alias[i]
    box[0][0] = -1
    alias *= 2
    return y, tail


@on(ON_VECTORS)
def numbers_and_scalars_in_one_list(x):
    picks = [0]
    with np.errstate(all="ignore"):
        for i in map(abs, range(len(x) - 1)):
            picks.append(x[i:].argmax() + picks[-1] if i % 2 else i)
    return np.array(picks), picks, x.astype(np.float32) * picks[-1]


@on(ON_VECTORS)
def swaps_two_buffers(x):
    old, new = x.copy(), np.zeros_like(x)
    for _ in range(len(x)):
        new[1:] = old[:-1] + 1
        new[0] = old[-1]
        old, new = new, old
    return old, new, [np.broadcast_to(x, (2, len(x))) for _ in x][-1]


@on(ON_VECTORS)
def records_in_growing_lists(x):
    history, pairs = [{"i": -1, "at": (x, x[0])}], []
    for i in range(len(x)):
        history.append({"i": i, "at": (history[-1]["at"][0] * 2, x[i])})
        pairs.append([i, x[i]])
    return history, pairs, np.array(pairs), x.tolist(), next((i for i, item in pairs if item > 3), None)


@on(ON_VECTORS)
def facts_of_arrays(x):
    return x.nbytes, x.size, x.shape, x.item(-1), x[None].item(0, 0), math.log(len(x), 2), np.isscalar(x[0])


@on(ON_VECTORS)
def masks_and_rows(x):
    m = x[:, None] * x
    m[m < 0] = 0
    for row in m:
        row -= 1
    m[:, 0] += x
    return m, x[x > 0], TABLE[len(x)]


@on(ON_VECTORS)
def python_control_flow_just_runs(x):
    for name, function in {"exp": np.exp, "cos": np.cos}.items():
        if name.startswith("c") or x.ndim == 2:
            x = function(x)
    for k in range(20):
        x = x + (1.0, 2.0, x)[k % 3]
    return x, f"{x.dtype}/{x.ndim}"


@on(ON_VECTORS)
def python_numbers_adapt_to_arrays(x):
    x, rate = x.astype(np.float32), 1.0
    for i in range(len(x)):
        rate *= 0.5
        x = x * rate + i
    return x


@pytest.mark.parametrize("function", ON_INTEGERS)
def test_functions_of_integers(function):
    agree(function, 0, 1, 2, 9, 27, 31)


@pytest.mark.parametrize("function", ON_VECTORS)
def test_functions_of_vectors(function):
    agree(function, *VECTORS)


def writes_in_a_loop(x, n):
    state = {"grid": x.reshape(-1, 100) * 2}
    for i in range(n):
        grid = state["grid"]
        if grid[i, 0] < 0:
            break
        if i % 3 == 0:
            continue
        row = grid[i + 1]
        row *= 0.5
        grid[[i, i + 2]] = grid[[i + 2, i]]
        grid[i][1:] -= row[:-1]
    return state["grid"].sum()


@pytest.mark.filterwarnings("error")  # a loop that is not native warns
def test_writes_in_a_native_loop_copy_nothing():
    x = np.linspace(0, 1, 100_000)
    (exe,) = agree(writes_in_a_loop, (x, 30), opt_level=2).executables
    assert exe.memory_stats().peak_bytes < 1.1 * x.nbytes


def test_a_small_constant_matrix_times_a_vector():
    matrix = np.arange(200.0).reshape(20, 10) / 99
    agree(lambda s: matrix.T @ np.sin(matrix @ (np.arange(10) * s)), 0.5, opt_level=2)
