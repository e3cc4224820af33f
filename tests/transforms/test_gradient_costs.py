"""A read or a write in a loop costs what it touches, forward and in the gradient.

Each program makes the same trips on small arrays and on large ones, and a further trip must cost as many bytes on both.
`PIR_TEST_SEEDS` sets how many random programs there are.
"""

import ctypes
import os
import random
import runpy
import textwrap

import numpy as np
import pytest
from memory_support import watched_pool

import pir
from pir.api import build
from pir.errors import MemoryLimitError
from pir.executor.abi import Header
from pir.executor.options import Options
from pir.executor.profiling.timed_run import _Timed

SEEDS = int(os.environ.get("PIR_TEST_SEEDS", 2))
SMALL, LARGE = 128, 384


class Meter:
    """Counts the bytes that a run allocates, as any copy does, and those that its arithmetic goes through."""

    def __init__(self, function, *arguments):
        program = pir.jit(function).program(*arguments)
        self.names = [port.name for port in program.inputs]
        self.timed = _Timed(build(program, Options(threads=1, pool=watched_pool(lambda size: True)))._compiled)

    def __call__(self, *arguments):
        taken = []

        @ctypes.CFUNCTYPE(None, ctypes.POINTER(Header))
        def watch(header):
            taken.append(header[0].size if header[0].count else 0)

        pool = watched_pool(lambda size: True, watch=ctypes.cast(watch, ctypes.c_void_p))()
        rows = self.timed.run(dict(zip(self.names, arguments, strict=True)), None, pool)
        return sum(taken) + sum(row.nbytes for row in rows.values())


def arguments(size, trips):
    rng = np.random.default_rng(size)
    return rng.uniform(0.5, 1, (size, size)), rng.uniform(0.5, 1, size), trips


def assert_trips_cost_the_same(function):
    meter = Meter(function, *arguments(SMALL, 1))
    small, large = (meter(*arguments(size, 12)) - meter(*arguments(size, 6)) for size in (SMALL, LARGE))
    assert large <= small + 1024, f"six more trips move {small} bytes of small arrays, and {large} of large ones"


def assert_slopes(function, *given, wrt, **options):
    """Against a central difference of the plain function, in a random direction."""
    gradients = pir.jit(pir.grad(function, wrt), threads=1, check_leaks=True, **options)(*given)
    rng, step = np.random.default_rng(0), 1e-6
    directions = [rng.standard_normal(x.shape) for x in gradients]

    def moved(by):
        return function(*(x + by * d for x, d in zip(given, directions, strict=False)), *given[len(wrt) :])

    expected = (moved(step) - moved(-step)) / (2 * step)
    assert sum((g * d).sum() for g, d in zip(gradients, directions, strict=True)) == pytest.approx(expected, 1e-5, 1e-6)


# Random programs. `x` and `v` are only read; `t` and `u` are tables. Each of `i`, `j` and `k` is below 20.

ELEMENTS = """
{m}[{i}, {j}] | {m}[{i}][{j}] | {m}.T[{i}, -1 - {j}] | {m}[{i}:, 1:][{j}, 2] | {m}[:, {i}][{j}] | {m}[::-1].T[{i}][{j}:][-2]
{m}.reshape(-1)[{i} * 7 + {j}] | {m}[None, :, {j}][0, {i}] | {w}[{i}] | {w}[1:][::2][{j}] | {w}.reshape(-1, 4)[{i}, 1]
np.broadcast_to({w}, x.shape)[{i}, {j}] | {m}[{i}].reshape(4, -1)[1, {j}]
"""
TRIPLES = """
{m}[{i}, {j}:{j} + 3] | {m}[{i}:{i} + 3, {j}] | {m}.T[{i}][{j}:{j} + 6:2] | {m}[{i}:, {j}:][:3, :2].sum(1) | {w}[{i}:{i} + 3]
{m}[{i}, np.array([0, -1, 0]) + {j}] | {m}.T[np.array([1, 2, 1]) + {i}, {j}] | {w}[::-1][{j}:][:3] | {w}[2:][np.array([3, -1, 3]) - {i}]
{m}[np.array([1, 2, 1]) + {i}, {j}:{j} + 2].sum(1) | {m}[{i} + 3:{i}:-1, {j}]
"""
WRITES = """
t[{i}, {j}] = {e} | t[{i}][{j}] += {e} | u[{i}] = {e} | u[{j}] *= {e} | t[{i}, {j}:{j} + 3] = {s} | t[{i}:{i} + 3, {j}] -= {s}
u[{i}:{i} + 3] = {s} | t[1:][{i}, {j}] = {e} | u[np.array([0, 2, 5]) + {i}] = {s} | t[{i}:{i} + 2, {j}:{j} + 3] = {s} | total += {e}
np.maximum.at(u, np.array([0, 2, 0]) + {i}, {s}) | np.add.at(t, ({i}, np.array([0, 2, 0])), {s})
t.T[{i}, {j}] = {e} | t[np.array([0, 2, 0]) + {i}, {j}:{j} + 3] = {s} | t[{i}][np.array([0, 2, 5]) + {j}] = {s}
"""


class Source:
    def __init__(self, seed):
        self.rng = random.Random(seed)

    def pick(self, forms, names, **parts):
        form = self.rng.choice(forms.strip().replace("\n", " | ").split(" | "))
        choices = {"i": names, "j": names, "m": "xtt", "w": "vuu"}
        return form.format(**{key: self.rng.choice(options) for key, options in choices.items()}, **parts)

    def element(self, names):
        a, b, triple = self.pick(ELEMENTS, names), self.pick(ELEMENTS, names), self.pick(TRIPLES, names)
        forms = [f"{a} * {b}", f"min({a}, {b} + 0.1)", f"{a} + {b}", f"({triple} ** 2).sum() * {a}"]
        return f"np.tanh({self.rng.choice(forms)})"

    def triple(self, names):
        return f"np.sin({self.pick(TRIPLES, names)} * {self.pick(self.rng.choice([ELEMENTS, TRIPLES]), names)})"

    def write(self, names):
        return self.pick(WRITES, names, e=self.element(names), s=self.triple(names))

    def block(self, names, depth):
        lines = [self.write(names)]
        if depth:
            inner = "ijk"[len(names)]
            if self.rng.random() < 0.7:
                head, body = f"for {inner} in range({names[-1]} % 3 + 1):", self.block(names + inner, depth - 1)
            else:
                head, body = f"if {names[-1]} % 3:", self.block(names, depth - 1)
            lines.insert(self.rng.randrange(2), f"{head}\n{textwrap.indent(body, '    ')}")
        return "\n".join(lines)

    def function(self):
        body = textwrap.indent(self.block("i", 2), " " * 8)
        return (
            "import numpy as np\n\ndef f(x, v, trips):\n    t, u, total = x * 0.9, v * 0.8, 0.0\n"
            f"    for i in range(trips):\n{body}\n    return total + (t * x).sum() + u @ v\n"
        )


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_loops(seed, tmp_path):
    print(text := Source(seed).function())
    (tmp_path / "loops.py").write_text(text)
    function = runpy.run_path(str(tmp_path / "loops.py"))["f"]
    assert_slopes(function, *arguments(SMALL, 5), wrt=["x", "v"], opt_level=0)
    assert_trips_cost_the_same(function)
    assert_trips_cost_the_same(pir.grad(function, ["x", "v"]))


# Programs that people write


def cholesky(x, v, trips):
    a = x + np.diag(v + 100)
    for i in range(trips):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[j, :j]) / a[j, j]
        for k in range(i):
            a[i, i] -= a[i, k] * a[i, k]
        a[i, i] = np.sqrt(a[i, i])
    return (a * x).sum()


def lu(x, v, trips):
    a = x + np.diag(v + 10)
    for k in range(trips):
        for i in range(k + 1, trips):
            a[i, k] /= a[k, k]
            for j in range(k + 1, trips):
                a[i, j] -= a[i, k] * a[k, j]
    return (a * x).sum()


def time_warping(x, v, trips):
    d = np.full(x.shape, 1e9)
    d[0, 0] = 0
    for i in range(trips):
        for j in range(trips):
            d[i + 1, j + 1] = (x[0, i] - v[j]) ** 2 + min(d[i, j], d[i, j + 1], d[i + 1, j])
    return d[trips, trips]


def rarely_all(x, v, trips):
    """Only the first trip needs all of `u`, and no trip all of a row."""
    u, total = v.copy(), 0.0
    for i in range(trips):
        row = x[i].copy()
        if i == 0:
            total += (u**3).sum()
        for j in range(i % 3):
            u[i + j] = np.sin(u[i] * row[j])
    return total + u @ v


@pytest.mark.parametrize("function", [cholesky, lu, time_warping, rarely_all])
def test_tables(function):
    assert_slopes(function, *arguments(40, 7), wrt=["x", "v"])
    assert_trips_cost_the_same(pir.grad(function, ["x", "v"]))


def test_a_branch_that_writes_a_table_waits_for_its_readers():
    def f(x, v, trips):
        t, u = x * 0.9, v * 0.8
        for i in range(trips):
            for j in range(i % 3 + 1):
                u[i : i + 3] = np.sin(t[i, i : i + 3] * t[i, j])
                if j % 3:
                    t[j, j : j + 3] = np.sin(t[i : i + 3, i] * v[i])
        return (t * x).sum() + u @ v

    assert_trips_cost_the_same(pir.grad(f, ["x", "v"]))


def test_the_second_derivative_through_a_table():
    def slope(x, v, trips):
        return (pir.grad(cholesky, ["x"])(x, v, trips)[0] * x).sum()

    given = x, v, trips = arguments(12, 4)
    (found,) = pir.jit(pir.grad(slope, ["v"]), opt_level=0)(*given)
    first = pir.jit(slope, opt_level=0)
    assert found @ v == pytest.approx((first(x, v * 1.0001, trips) - first(x, v * 0.9999, trips)) / 2e-4, 1e-4)


def test_an_index_past_a_slice_is_an_error_in_the_gradient_too():
    def f(v, trips):
        total = 0.0
        for i in range(trips):
            total += v[trips:][:3][i]
        return total

    with pytest.raises(pir.PirError, match="out of range"):
        pir.jit(pir.grad(f, ["v"]), opt_level=0)(np.ones(20), 4)


def test_a_limit_holds_for_a_gradient_inside_a_function():
    def descend(x, v, trips):
        (slope,) = pir.grad(lu, ["x"])(x, v, trips)
        return x - 0.1 * slope

    given = arguments(64, 64)
    free, lean = pir.jit(descend, threads=1), pir.jit(descend, threads=1, memory_limit="600KiB")
    np.testing.assert_allclose(lean(*given), free(*given), rtol=1e-12)
    assert lean.executables[0].memory_stats().peak_bytes <= 600 << 10 < free.executables[0].memory_stats().peak_bytes
    with pytest.raises(MemoryLimitError, match="even by recomputing"):
        pir.jit(descend, opt_level=0, memory_limit="40KiB")(*arguments(64, 3))
