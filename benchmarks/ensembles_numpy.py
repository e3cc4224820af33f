"""Problems that come by the thousand, each written in plain NumPy for one. `ensembles_jax.py` has their twins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import pir

W = np.random.default_rng(0).normal(0, 0.9 / 16, (256, 256)).astype(np.float32)
LAYERS = np.random.default_rng(1).normal(0, 1 / 16, (3, 256, 256)).astype(np.float32)


def heun_step(xp: Any, mu: Any, x: Any, v: Any, h: Any) -> tuple[Any, ...]:
    """Of Van der Pol's equation: the new state, its error over the tolerance, and the next step's size."""
    a = mu * (1 - x * x) * v - x
    x1, v1 = x + h * v, v + h * a
    b = mu * (1 - x1 * x1) * v1 - x1
    dx, dv = 0.5 * h * (v1 - v), 0.5 * h * (b - a)
    error = (abs(dx) + abs(dv)) * 1000.0 + 1e-12
    return x1 + dx, v1 + dv, error, h * xp.minimum(xp.maximum(0.9 / xp.sqrt(error), 0.2), 5.0)


def oscillator(mu: float) -> float:
    x, v, t, h = 2.0, 0.0, 0.0, 0.01
    while t < 10:
        new_x, new_v, error, new_h = heun_step(np, mu, x, v, h)
        if error <= 1:
            x, v, t = new_x, new_v, t + h
        h = new_h
    return x


def escape(c: np.ndarray) -> int:
    x = y = 0.0
    for trips in range(300):
        if x * x + y * y > 4:
            return trips
        x, y = x * x - y * y + c[0], 2 * x * y + c[1]
    return 300


def settle(x: np.ndarray) -> np.ndarray:
    z, change = np.zeros_like(x), np.float32(1)
    while change > 1e-4:
        new = np.tanh(z @ W + x)
        z, change = new, abs(new - z).max()
    return z


def kepler(orbit: np.ndarray) -> float:
    """The eccentric anomaly, by Newton's method."""
    mean, eccentricity = orbit[0], orbit[1]
    angle, change = np.pi, 1.0
    while abs(change) > 1e-12:
        change = (angle - eccentricity * np.sin(angle) - mean) / (1 - eccentricity * np.cos(angle))
        angle -= change
    return angle


def collatz(n: int) -> int:
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def layers(x: Any, xp: Any = np) -> Any:
    for w in LAYERS:
        x = xp.tanh(w @ x)
    return x


def final_position(start: np.ndarray) -> float:
    """Of the stiffness, the position and the velocity at the start. The steps' sizes count as constants."""
    mu, x, v, t, h = start[0], start[1], start[2], 0.0, 0.01
    while t < 10:
        new_x, new_v, error, new_h = heun_step(np, mu, x, v, h)
        if error <= 1:
            x, v, t = new_x, new_v, t + h
        h = pir.stop_gradient(new_h)
    return x


def _starts(count: int) -> Callable[[np.random.Generator], np.ndarray]:
    return lambda rng: rng.uniform((0.1, 1, -1), (2, 2, 1), (count, 3))


def _rows(rng: np.random.Generator) -> np.ndarray:
    return (rng.normal(size=(512, 256)) * np.exp(rng.uniform(-4, 2, (512, 1)))).astype(np.float32)


CASES: dict[str, tuple[Callable[..., Any], Callable[[np.random.Generator], np.ndarray]]] = {
    "uneven": (oscillator, lambda rng: np.exp(rng.uniform(np.log(0.1), np.log(1000), 2048))),
    "even": (oscillator, lambda rng: rng.uniform(1, 1.01, 8192)),
    "escape": (escape, lambda rng: rng.uniform((-2, -1.2), (0.6, 1.2), (100_000, 2))),
    "settle": (settle, _rows),
    "kepler": (kepler, lambda rng: rng.uniform((0, 0), (2 * np.pi, 0.99), (100_000, 2))),
    "collatz": (collatz, lambda rng: np.arange(1, 50_001)),
    "layers": (layers, _rows),
    "gradients_256": (pir.grad(final_position), _starts(256)),
    "gradients_4096": (pir.grad(final_position), _starts(4096)),
}
"""The function for one problem, and what makes the problems."""


def problems(name: str) -> np.ndarray:
    return CASES[name][1](np.random.default_rng(0))
