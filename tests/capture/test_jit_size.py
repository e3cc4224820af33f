"""The work of tracing, and the program, grow with the source: not with the depth of loops, mixed items or known trips."""

import runpy
from collections import Counter

import numpy as np
import pytest
from jit_support import agree

import pir
from pir.capture import flow, unrolling
from pir.capture.interpreter import Interpreter

X = np.linspace(-1, 1, 12)


@pytest.fixture
def visits(monkeypatch):
    """How often the tracer has run each statement and expression."""
    counts, visit = Counter(), Interpreter.visit

    def counted(self, node):
        counts[node] += 1
        return visit(self, node)

    monkeypatch.setattr(Interpreter, "visit", counted)
    return counts


def defined(folder, text):
    path = folder / f"source{len(list(folder.iterdir()))}.py"
    path.write_text("import math\nimport numpy as np\n" + text)
    return runpy.run_path(str(path))["f"]


def nest(start, head, body, result):
    def text(depth):
        lines = [" " * (i + 1) + line.format(i=i) for i in range(depth) for line in head]
        return "\n".join(["def f(x, n):", f" {start}", *lines, " " * (depth + 1) + body, f" return {result}", ""])

    return text


def helpers(depth):
    calls = [f"def g{i + 1}(s, x, n):\n for _ in range(n):\n  s = g{i}(s, x, n)\n return s\n" for i in range(depth)]
    return f"def g0(s, x, n):\n s = s + x\n return s\n{''.join(calls)}def f(x, n):\n return g{depth}(0, x, n)\n"


def comprehensions(depth):
    return f"def f(x, n):\n return {'len([' * depth}x[0]{' for _ in range(n)])' * depth}\n"


def sums(depth):
    return f"def f(x, n):\n return {'sum(' * depth}x[0]{' for _ in range(n))' * depth}\n"


FOR = ["for i{i} in range(n):"]
NESTS = {
    "a sum that starts as 0": nest("s = 0", FOR, "s = s + x", "s"),
    "a write": nest("a = np.zeros(3)", FOR, "a[i0] += x[1]", "a"),
    "a write to a view": nest("a = (x + 1).reshape(3, 4)", FOR, "a[i0, 0] += 1", "a"),
    "a list": nest("s = []", FOR, "s.append(i0)", "s"),
    "a dict": nest("d = {'best': None, 'n': 0}", FOR, "d['best'], d['n'] = x * 2, d['n'] + 1", "d"),
    "an alias": nest("a, b = x + 1, x + 2", FOR, "a, b = b, a", "a + b"),
    "an outer array": nest("best, a = None, x + 1", FOR, "best = a", "best"),
    "a return": nest("s = 0.0", FOR, "if (s := s + x[0]) > 5: return i0", "s"),
    "while": nest("s = 0", ["k{i} = 0", "while (k{i} := k{i} + 1) <= n:"], "s += k0", "s"),
    "an array for each level": nest(
        "s = 0", ["a{i} = np.zeros(4).reshape(2, 2)", *FOR, " a{i}[0, 0] += 1"], "s = s + a0.sum()", "s"
    ),
    "helpers": helpers,
    "comprehensions": comprehensions,
    "sums": sums,
}


@pytest.mark.parametrize("name", NESTS)
def test_a_nested_body_is_traced_a_few_times_for_each_level(name, visits, tmp_path):
    agree(defined(tmp_path, NESTS[name](8)), (X, 1), (X, 0))
    assert max(visits.values()) <= 6 * 8


def lines_of(function, *args):
    return len(str(pir.jit(function).program(*args)).splitlines())


@pytest.mark.parametrize(
    "result",
    [
        "np.array(t).astype(float)",
        "np.array([t, t]).astype(float)",
        "np.array(t, np.float32)",
        "float(t[0] + t[-1] + len(t))",
        "float(max(t))",
        "float(sum(t))",
        "float((t + t)[3])",
        "t == t[::-1]",
    ],
)
@pytest.mark.parametrize(("floor", "dtype"), [("0.0", np.float64), ("0", np.float64), ("0.0", np.float32)])
def test_mixed_items_of_a_tuple_add_up(result, floor, dtype, tmp_path):
    def of(count):
        items = "".join(f"max(x[{i}], {floor}), " for i in range(count))
        return defined(tmp_path, f"def f(x):\n t = {items}\n return {result}\n")

    x = X.astype(dtype)
    agree(of(10), x, -abs(x), abs(x))
    assert lines_of(of(10), x) <= 2.6 * lines_of(of(5), x)


def test_the_dtype_of_mixed_items_follows_the_data():
    def f(x):
        return np.array([max(x[0], 0), max(x[1], 0), max(x[2], 0), min(x[3], 1)])

    agree(f, *(np.array(x, np.float32) for x in ([1, 2, 3, 0], [-1, -2, -3, 4], [1, -2, 3, 0])))


def clamps(t, x):
    for i in range(len(x)):
        t[i] = max(t[i - 1] + x[i], 0.0) + min(x[i], t[i], 0.5) + (x[i] if x[i] > 0 else -x[i])


def sums_from_zero(t, x):
    total = 0
    for i in range(len(x)):
        total += x[i]
        t[i] = max(total, 0)


@pytest.mark.parametrize("function", [clamps, sums_from_zero])
def test_a_choice_among_scalars_needs_no_branch(function):
    text = str(agree(function, (np.zeros(12), X)).program(X, X))
    assert "pir.if" not in text and text.count("pir.select") <= 10


def test_a_branch_keeps_its_gradient_from_the_other_path():
    def f(x):
        return np.sqrt(x) if x > 0 else x

    assert pir.grad(f, "x")(np.float64(-4)) == [1]


# Loops of a known length


def large(x, t):
    """It has more ops than are worth a copy."""
    a = x * t
    b = a + 1 + a * 2 + a * 3 + a * 4 + a * 5 + a * 6 + a * 7 + a * 8 + a * 9 + a * 10 + a * 11 + a * 12 + a * 13
    c = b + 1 + b * 2 + b * 3 + b * 4 + b * 5 + b * 6 + b * 7 + b * 8 + b * 9 + b * 10 + b * 11 + b * 12 + b * 13
    return np.tanh(c / 9000)


def copies(function, *args):
    agree(function, args)
    return str(pir.jit(function).program(*args)).count("pir.tanh")


@pytest.mark.parametrize(
    "steps", [range(8), [i / 20 for i in range(20)], (0, 0.5, 1, 1.5, 2, 2.5), [np.float32(i) for i in range(9)]]
)
def test_a_large_body_is_not_copied(steps):
    def f(x):
        total = 0
        for t in steps:
            total = total + large(x, t)
        return total

    assert copies(f, X) == 1


def test_loops_over_arguments_and_pairs():
    def f(x, steps):
        earlier = None
        for i, (t, u) in enumerate(zip(steps, steps[1:], strict=False)):
            slope = large(x, t - u + i)
            x = x + (slope if earlier is None else slope - earlier)
            earlier = slope
        return x

    assert copies(f, X, [i / 10 for i in range(10)]) == 1


def test_a_small_body_is_unrolled():
    def f(x):
        for t in range(4):
            x = np.tanh(x + t)
        return x

    assert "pir.while" not in str(pir.jit(f).program(X))


def test_only_the_loop_that_needs_its_counter_is_unrolled():
    weights = [np.full(12, i / 10) for i in range(10)]

    def f(x):
        for _ in range(50):
            x = np.tanh(x)
        for t in range(4):
            for i in range(len(weights)):
                x = np.tanh(x * weights[i] + x * 2 + x * 3 + x * 4 + t)
        return x

    assert copies(f, X) == 1 + 10


def test_a_large_loop_is_unrolled_where_that_shows():
    def by_name(x):
        return {f"step{i}": large(x, i) for i in range(6)}

    def outputs(x):
        return [large(x, i) for i in range(6)]

    def powers(x):
        for i in range(6):
            x = large(x, 10**-i)
        return x

    for function in (by_name, outputs, powers):
        agree(function, X)
    assert len(pir.jit(outputs).program(X).outputs) == 6


def test_too_many_copies_are_refused_after_a_few(visits, monkeypatch):
    monkeypatch.setattr(unrolling, "MOST_OPS", 5000)

    def f(x):
        for i in range(250):
            for j in range(20):
                x = np.roll(x, 1, axis=(i + j) % 1) + 1
        return x

    with pytest.raises(pir.PirError, match="must be known .* 250 trips would take more than 5,000 ops"):
        pir.jit(f)(X)
    assert max(visits.values()) < 150


def test_a_refusal_that_no_unrolling_mends_comes_early(visits):
    def f(x):
        for _ in range(60):
            for _ in range(250):
                x = x + 1
        return x.view("u1", np.matrix)

    with pytest.raises(pir.PirError, match="view"):
        pir.jit(f)(X)
    assert max(visits.values()) < 1500


# Long lists


def summarises(xs):
    best = xs[0]
    for i, x in enumerate(xs[1:]):
        best = max(best, x - xs[i])
    return best, sum(xs), len(xs), xs[-1], xs[3:6], sorted(xs)[5], np.dot(xs, xs), np.array(xs)[::2], 7 in xs


@pytest.mark.parametrize("cls", [int, float, np.float32])
def test_a_long_list_is_one_input_of_any_length(cls):
    lists = [([cls(i * i % 17) for i in range(size)],) for size in (40, 40, 90)]
    (executable,) = agree(summarises, *lists, opt_level=2 * (cls is float)).executables
    assert [port.name for port in executable.inputs] == ["xs"]


def test_long_lists_of_pairs_and_of_mixed_numbers():
    def f(edges, weights):
        totals = np.zeros(5)
        for (u, v), weight in zip(edges, weights, strict=True):
            totals[u] += weight * v
        weights[0] = 9
        return totals, weights[1], weights[2]

    calls = [([(i % 5, i / 3) for i in range(n)], [i if i % 2 else i / 2 for i in range(n)]) for n in (40, 50)]
    (executable,) = agree(f, *calls).executables
    assert len(executable.inputs) == 5


def test_a_long_list_whose_length_must_be_known():
    def f(xs):
        return tuple(xs)[::7]

    assert len(agree(f, *(([0.5 * i for i in range(n)],) for n in (40, 40, 50, 40)), opt_level=2).executables) == 2


def test_a_long_list_from_outside_may_change_freely():
    table = [i / 2 for i in range(1000)]

    @pir.jit(threads=1)
    def f(i):
        return table[i] + len(table)

    for size in (1000, 1000, 40, 2000):
        table[:] = [size + i / 2 for i in range(size)]
        assert f(30) == table[30] + size
    assert len(f.executables) == 1 and len(f.executables[0].inputs) == 2


def test_a_long_list_from_outside_that_must_be_known():
    axes = [0, 1] * 20

    def f(x):
        for axis in axes:
            x = np.flip(x, axis) + x[0, 0]
        return x

    agree(f, X.reshape(3, 4))


def test_a_long_literal_is_one_constant(tmp_path):
    f = defined(tmp_path, f"def f(x):\n for t in {[i / 8 for i in range(500)]}:\n  x = x * 0.5 + t\n return x\n")
    agree(f, X)
    assert lines_of(f, X) < 40


def test_too_many_inputs_are_refused(monkeypatch):
    monkeypatch.setattr(flow, "MOST_NUMBERS", 100)
    with pytest.raises(pir.PirError, match="more than 100 separate numbers.*pass 'rows' as an array"):
        pir.jit(lambda rows: rows[0]["x"])([{"x": i} for i in range(500)])
