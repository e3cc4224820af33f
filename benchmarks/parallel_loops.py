"""Loops over `numba.prange`, which `ensembles.py` gives unchanged to both pir and Numba."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import prange


def mandelbrot(xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    counts = np.zeros((len(ys), len(xs)), np.int64)
    for i in prange(len(ys)):
        for j in range(len(xs)):
            x = y = 0.0
            trips = 0
            while trips < 200 and x * x + y * y <= 4:
                x, y = x * x - y * y + xs[j], 2 * x * y + ys[i]
                trips += 1
            counts[i, j] = trips
    return counts


def potential(points: np.ndarray) -> float:
    total = 0.0
    for i in prange(len(points)):
        own = 0.0
        for j in range(i):
            dx, dy, dz = points[i, 0] - points[j, 0], points[i, 1] - points[j, 1], points[i, 2] - points[j, 2]
            own += 1 / np.sqrt(dx * dx + dy * dy + dz * dz)
        total += own
    return total


def smooth(grid: np.ndarray) -> np.ndarray:
    out = np.zeros_like(grid)
    for i in prange(1, grid.shape[0] - 1):
        for j in range(1, grid.shape[1] - 1):
            out[i, j] = 0.25 * (grid[i - 1, j] + grid[i + 1, j] + grid[i, j - 1] + grid[i, j + 1])
    return out


def sparse_product(starts: np.ndarray, columns: np.ndarray, entries: np.ndarray, x: np.ndarray) -> np.ndarray:
    y = np.zeros(len(starts) - 1)
    for row in prange(len(y)):
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += entries[k] * x[columns[k]]
        y[row] = total
    return y


def _sparse(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    starts = np.concatenate([[0], rng.integers(1, 60, 50_000).cumsum()])
    return starts, rng.integers(0, 50_000, starts[-1]), rng.random(starts[-1]), rng.random(50_000)


LOOPS: dict[str, tuple[Callable[..., Any], Callable[[np.random.Generator], tuple[np.ndarray, ...]]]] = {
    "mandelbrot": (mandelbrot, lambda rng: (np.linspace(-2, 0.6, 400), np.linspace(-1.2, 1.2, 400))),
    "potential": (potential, lambda rng: (rng.random((3000, 3)),)),
    "smooth": (smooth, lambda rng: (rng.random((1000, 1000)),)),
    "sparse_product": (sparse_product, _sparse),
}
"""Each function, and what makes its arguments."""
