"""What a warm call of a tiny jit function costs, and an item of a stream, beside Numba."""

from __future__ import annotations

import argparse
import collections
import sys
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import meter
import numpy as np
from tables import Cell, print_table

import pir

X = np.linspace(1, 2, 8)


def add(a: float, b: float) -> float:
    return a + b


def axpy(a: float, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return a * x + y


def dot(x: np.ndarray, y: np.ndarray) -> Any:
    return np.sum(x * y)


def horner(coefficients: np.ndarray, x: float) -> Any:
    total = np.float64(0)
    for c in coefficients:
        total = total * x + c
    return total


def step(position: np.ndarray, speed: np.ndarray, dt: float) -> tuple[np.ndarray, np.ndarray]:
    speed = speed - dt * position
    return position + dt * speed, speed


def totals(count: int) -> Iterator[float]:
    total = 0.0
    for i in range(count):
        total += i
        yield total


def halves(x: np.ndarray, count: int) -> Iterator[np.ndarray]:
    for _ in range(count):
        x = x / 2 + 1
        yield x


CALLS: dict[Callable[..., Any], tuple[Any, ...]] = {
    add: (1.0, 2.0),
    axpy: (2.0, X, X),
    dot: (X, X),
    horner: (X, 0.5),
    step: (X, X, 0.1),
}


def nanoseconds(statements: list[timeit.Timer], number: int, rounds: int) -> list[float]:
    """The least time for each, with all taking turns."""
    times = [[statement.timeit(number) for statement in statements] for _ in range(rounds)]
    return [min(column) / number * 1e9 for column in zip(*times, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    rounds = parser.parse_args().rounds
    try:
        import numba
    except ImportError:
        sys.exit("this benchmark needs Numba: pip install numba")

    print(meter.machine())
    header, rows = ["function", "pir", "Numba", "pir / Numba"], list[list[Cell]]()
    for function, arguments in CALLS.items():
        sides = pir.jit(function), numba.njit(function)
        for side in sides:
            np.testing.assert_allclose(side(*arguments), function(*arguments))
        named = {f"a{i}": x for i, x in enumerate(arguments)}
        timers = [timeit.Timer(f"f({', '.join(named)})", globals={"f": side, **named}) for side in sides]
        ours, theirs = nanoseconds(timers, 2000, rounds)
        rows.append([function.__name__, ours, theirs, ours / theirs])
    print_table("A warm call, on numbers and on arrays of 8 (ns)", header, rows)

    count, rows = 5000, []
    streams: dict[Callable[..., Any], tuple[Any, ...]] = {totals: (count,), halves: (X, count)}
    for function, arguments in streams.items():
        sides = pir.jit(function), numba.njit(function)
        for side in sides:
            np.testing.assert_allclose([*side(*arguments)], [*function(*arguments)])
        timers = [timeit.Timer(lambda f=side, given=arguments: collections.deque(f(*given), 0)) for side in sides]
        ours, theirs = (time / count for time in nanoseconds(timers, 1, rounds))
        rows.append([function.__name__, ours, theirs, ours / theirs])
    print_table("An item of a stream (ns)", header, rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
