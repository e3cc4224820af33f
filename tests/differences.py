"""Checks gradients against central differences, in float64.

`python tests/differences.py FIRST LAST [LEVEL]` checks the random programs with those seeds, and shrinks those that fail.
"""

import itertools
import re
import sys
from dataclasses import replace

import numpy as np
import random_programs
from support import checked, to_host, tolerance

import pir
from pir.transforms.training import grad, value_and_grad

STEP = 1e-6


def mixed(b, outputs):
    """A loss to which each element of each floating-point output contributes with a slope of its own."""

    def of_tensor(x):
        flat = x.reshape(-1).astype(np.float64)
        return b.sin(flat + b.arange(b.dim(flat, 0)) * 0.7).sum()

    def of_array(items):
        def add(i, total):
            return i + 1, total + of_tensor(items[i] + i)

        return b.while_(lambda i, _: i < b.length(items), add, (0, 0.0))[1]

    floats = [x for x in outputs if x.dtype.kind == "f"]
    return sum((of_array(x) if str(x.type).startswith("array") else of_tensor(x) for x in floats), b.constant(0.0))


def _each(function, *values):
    """`function` of tensors, or of the elements of tensor arrays."""
    return list(map(function, *values)) if isinstance(values[0], list) else function(*values)


def assert_gradients(program, feeds, level=0, device="cpu", **options):
    """Compares the slope along a random direction, for each floating-point input, on each set of inputs in `feeds`."""
    wrt = [port.name for port in program.inputs if port.dtype.kind == "f"]
    forward, step = checked(program, 0), checked(value_and_grad(program, wrt), level, device, **options)
    rng = np.random.default_rng(0)
    for inputs in feeds:

        def loss(name, direction, by, inputs=inputs):
            moved = _each(lambda x, d: np.asarray(x + by * d), inputs[name], direction)
            return np.sum(_each(np.sum, forward.run(inputs | {name: moved})[0]))

        value, *gradients = to_host(step.run(inputs))
        for name, gradient in zip(wrt, gradients, strict=True):
            assert _each(np.shape, gradient) == _each(np.shape, inputs[name])
            direction = _each(lambda x: rng.standard_normal(np.shape(x)), inputs[name])
            np.testing.assert_allclose(value, loss(name, direction, 0), **tolerance(np.float64, 1000))
            slope = (loss(name, direction, STEP) - loss(name, direction, -STEP)) / (2 * STEP)
            found = np.sum(_each(np.vdot, gradient, direction))
            np.testing.assert_allclose(found, slope, rtol=2e-5, atol=2e-6 * (1 + abs(value)), err_msg=name)


def assert_second_gradients(program, feeds, **options):
    first = next(port.name for port in program.inputs if port.dtype.kind == "f")
    assert_gradients(grad(program, [first]), feeds, **options)


def two_derivatives(program, feed, level=0):
    """The first output; the gradient of its sum for each input; and the same of the first of those gradients."""
    names = list(feed)
    programs = program, grad(program, names), grad(grad(program, names[:1]), names)
    value, slopes, curvatures = (checked(each, level, threads=1).run(feed) for each in programs)
    return [value[0], *slopes, *curvatures]


def widened(text):
    return re.sub("float(16|32)", "float64", text)


def random_case(seed):
    return differentiable(random_programs.generate(seed))


def differentiable(case):
    """A random program in float64 whose first input is floating-point and scales all its weights, and inputs for it."""
    arguments = [replace(x, dtype=widened(x.dtype)) for x in case.main.arguments]
    b = pir.Builder()
    gain = b.input("gain", np.float64)

    class Scaling:
        def __getattr__(self, name):
            return getattr(b, name)

        def weight(self, name, value):
            return b.weight(name, value) * gain if value.dtype.kind == "f" else b.weight(name, value)

    scope = {**random_programs.HELPERS, "draw": random_programs._draw, "b": Scaling()}
    exec(widened(case.text()), scope)
    inputs = [b.input(x.name, x.dtype, x.shape) for x in arguments]
    outputs = scope["main"](*(x * gain if x.dtype.kind == "f" else x for x in inputs))
    feeds = [
        {"gain": np.float64(0.9)} | {x.name: case.inputs(variant)[x.name].astype(x.dtype) for x in arguments}
        for variant in range(3)
    ]
    return b.build(mixed(b, outputs)), feeds


def main(first, last, level=0):
    def attempt(check, limit):
        return lambda case: check(*differentiable(case), level=int(level), memory_limit=limit)

    ways = itertools.product((assert_gradients, assert_second_gradients), (None, 1 << 30))
    attempts = {f"{check.__name__}, limit {limit}": attempt(check, limit) for check, limit in ways}
    return random_programs.search(range(int(first), int(last) + 1), attempts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
