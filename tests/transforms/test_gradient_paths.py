"""A value that the path taken never reads adds nothing to a gradient; one that it reads does, whatever its slope."""

import random

import numpy as np
import pytest
from support import assert_matches, checked, run

import pir
from pir.dialects.base import OPS
from pir.dialects.control import IfOp, walk
from pir.dialects.program import Module
from pir.executor.artifact import Fit
from pir.executor.compiled import build
from pir.executor.options import Options
from pir.executor.source import Source
from pir.passes.autodiff.checkpoint import Spacing

INF, NAN = np.inf, np.nan


def counted(b, trips, body, *values):
    return b.while_(lambda i, *_: i < trips, lambda i, *state: (i + 1, *body(i, *state)), (0, *values))[1:]


def array(b, *items):
    result = b.array(np.float64)
    for item in items:
        result = b.append(result, item)
    return result


def other_branch(b, x, n):
    chain = b.exp(b.log(b.sqrt(x) + 1))[::-1] @ np.eye(2)
    return b.if_(n > 0, lambda: chain, lambda: x + x)


def capture_of_an_idle_loop(b, x, n):
    root = b.sqrt(x)
    return counted(b, n, lambda i, y: [y + root], x)[0]


def overwritten_carry(b, x, n):
    return counted(b, n, lambda i, y, _: [y + 1, b.sqrt(y)], x, x)[1]


def overwritten_start(b, x, n):
    return counted(b, n, lambda i, _: [x * 3], b.sqrt(x))[0]


def carry_of_the_last_trip(b, x, n):
    return counted(b, n, lambda i, total, y: [total + y, b.sqrt(y - 1)], x, x + 1)[0]


def unread_element(b, x, n):
    return array(b, x * 3, b.sqrt(x))[n]


def overwritten_element(b, x, n):
    return b.array_stack(b.update(array(b, b.sqrt(x), x), n, x * 3))


def element_of_an_earlier_trip(b, x, n):
    return b.array_stack(counted(b, n, lambda i, items: [b.update(items, i, x * 3)], array(b, b.sqrt(x)))[0])


def popped_element(b, x, n):
    return b.array_stack(b.pop(array(b, b.sqrt(x), x), n)[0])


def read_with_no_weight(b, x, n):
    root = b.sqrt(x)
    return b.if_(n > 0, lambda: root * 0, lambda: b.where(x > 0, root, x))


CASES = {
    other_branch: {0: [2, 2], 1: [INF, 0.25]},
    capture_of_an_idle_loop: {0: [1, 1], 2: [INF, 1.5]},
    overwritten_carry: {1: [INF, 0.25], 2: [0.5, 0.5 / 5**0.5]},
    overwritten_start: {0: [INF, 0.25], 1: [3, 3]},
    carry_of_the_last_trip: {1: [2, 2], 2: [INF, 2.25]},
    unread_element: {0: [3, 3], 1: [INF, 0.25]},
    overwritten_element: {0: [4, 4], 1: [INF, 3.25]},
    element_of_an_earlier_trip: {0: [INF, 0.25], 2: [6, 6]},
    popped_element: {0: [1, 1], 1: [INF, 0.25]},
    read_with_no_weight: {0: [NAN, 0.25], 1: [NAN, 0]},
}
"""The gradient at [0, 4] for each `n`."""


def gradient_of(function, shape=(2,)):
    b = pir.Builder()
    return pir.grad(b.build(function(b, b.input("x", np.float64, shape), b.input("n", np.int64))), ["x"])


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_only_what_is_read_counts(function, level, device):
    exe = checked(gradient_of(function, [None] if level == 1 else [2]), level, device)
    for n, expected in CASES[function].items():
        assert_matches(exe.run({"x": [0, 4], "n": n}), [np.float64(expected)])


def test_nor_does_it_reach_a_second_derivative():
    def cube_or_root(b, x, n):
        root = b.sqrt(x)
        return counted(b, n, lambda i, _: [x * x * x], root)[0]

    assert_matches(run(pir.grad(gradient_of(cube_or_root), ["x"]), {"x": [0, -4], "n": 1}, 0), [np.float64([0, -24])])


@pytest.mark.parametrize(
    "store",
    [
        lambda b, items, i, x: b.append(items, x),
        lambda b, items, i, x: b.update(items, i, x),
        lambda b, items, i, x: b.update(items, b.length(items), x),
    ],
    ids=["append", "at the counter", "at the length"],
)
def test_an_ordinary_loop_tests_nothing_on_its_trips(store):
    """Not even where the loop stands ahead of a branch, or where only the next trip reads its state."""

    def recurrent(b, x, n):
        scale = b.exp(x)

        def cell(i, h, c, outputs):
            c = c * b.sigmoid(h) + scale
            h = b.tanh(c) * x
            return h, c, store(b, outputs, i, h)

        outputs = b.array_stack(counted(b, n, cell, b.sin(x), x, b.array(np.float64, [2]))[2])
        return b.if_(n > 3, outputs.sum, lambda: np.float64(0))

    body = Module.view(gradient_of(recurrent)).body
    assert all(op.parent is body for op in walk(body) if isinstance(op, IfOp))


# Random control flow, against the straight line that one run takes through it

LANES = 24


class Regions:
    """Control flow and arrays as ops."""

    def __init__(self, b):
        self.if_, self.append, self.update, self.pop, self.length = b.if_, b.append, b.update, b.pop, b.length
        self.array = lambda x: array(b, x)
        self.insert = lambda items, i, x: b.emit(OPS["pir.array_insert"], items, x, i)
        self.total = lambda items: b.array_stack(items).sum(0)
        self.counted = lambda trips, body, *values: counted(b, trips, body, *values)


class Path:
    """The same in Python, which leaves only the ops that the run reaches."""

    if_ = staticmethod(lambda condition, then, otherwise: (then if condition else otherwise)())
    append = staticmethod(lambda items, x: [*items, x])
    update = staticmethod(lambda items, i, x: [*items[:i], x, *items[i + 1 :]])
    insert = staticmethod(lambda items, i, x: [*items[:i], x, *items[i:]])
    pop = staticmethod(lambda items, i: ([*items[:i], *items[i + 1 :]], items[i]))
    array = staticmethod(lambda x: [x])
    length, total = staticmethod(len), staticmethod(sum)

    @staticmethod
    def counted(trips, body, *values):
        for i in range(trips):
            values = body(i, *values)
        return values


def region(b, flow, seed, depth, n, items, values):
    """An array and two tensors. Each `sqrt` has no slope in one lane, so a NaN there tells that the loss reached it."""
    rng, values = random.Random(seed), list(values)

    def pick():
        return rng.choice(values[-4:] if rng.random() < 0.7 else values)

    for _ in range(rng.randint(1, 5) if depth else 9):
        kind = rng.choice(
            ["op", "op", "op", "append", "read", "write", "swap", "total", "new"] + ["if", "loop"] * (2 - depth) * 2
        )
        x, y, seeds = pick(), pick(), (rng.random(), rng.random())
        k = (n // rng.randint(1, 5) + rng.randrange(3)) % 3
        at = k % flow.length(items)
        if kind == "op":
            lanes = np.float64(np.arange(LANES) != rng.randrange(LANES))
            values.append(b.sqrt((1.5 + b.sin(x + y if rng.random() < 0.3 else x[::-1][::-1])) * lanes))
        elif kind == "append":
            items = flow.append(items, x)
        elif kind == "read":
            values.append(items[at])
        elif kind == "write":
            items = flow.update(items, k % (flow.length(items) + 1), x)
        elif kind == "swap":
            items, x = flow.pop(flow.insert(items, at, x), (at + k) % flow.length(items))
            values.append(x)
        elif kind == "total":
            values.append(flow.total(items))
        elif kind == "new":
            items = flow.array(x)
        else:

            def inner(seed, n, items, *more, values=values):
                return region(b, flow, seed, depth + 1, n, items, [*values, *more])

            if kind == "if":
                after, *more = flow.if_(k == 0, *(lambda s=s, items=items: inner(s, n, items) for s in seeds))
            else:
                after, *more = flow.counted(k, lambda i, *state, s=seeds[0]: inner(s, n + i, *state), items, x, y)
            items, values = after if rng.random() < 0.8 else items, [*values, *more]
    return items, pick(), values[-1]


def traced(seed, n=None):
    b = pir.Builder()
    x, steer = b.input("x", np.float64, [None if seed % 3 == 0 else LANES]), b.input("n", np.int64)
    flow = Regions(b) if n is None else Path
    _, y, z = region(b, flow, seed, 0, steer if n is None else n, flow.array(x), [x])
    return b.build(y + z)


def assert_as_its_paths(seed, level=0, device="cpu", spacing=None):
    step = pir.grad(traced(seed), ["x"])
    exe = checked(step, level, device)
    if spacing:
        options = Options(device, opt_level=level, memory_limit=1 << 30, check_leaks=True)
        exe = pir.Executable(build(Source.of(step), options, Fit(spacing.name.lower(), None)), options)
    for n in (0, 7, 11, 29):
        inputs = {"x": np.linspace(-1, 1, LANES), "n": n}
        assert_matches(exe.run(inputs), run(pir.grad(traced(seed, n), ["x"]), inputs, 0))


@pytest.mark.parametrize("seed", range(18))
def test_random_control_flow_has_the_gradient_of_its_path(seed):
    assert_as_its_paths(seed, spacing=[None, *Spacing][seed // 3 % 3])


@pytest.mark.parametrize("seed", [20, 21])
def test_random_control_flow_compiled(seed, device):
    assert_as_its_paths(seed, 2, device)
