"""The twins in JAX of `ensembles_numpy.py`, each for one problem."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from ensembles_numpy import W, heun_step, layers

jax.config.update("jax_enable_x64", True)

MOST_TRIPS = 768
"""JAX has no reverse gradient of a `while`, so the solver is a scan that is long enough for every problem."""


def _solver_trip(mu: Any, state: Any) -> Any:
    x, v, t, h = state
    new_x, new_v, error, new_h = heun_step(jnp, mu, x, v, h)
    good = error <= 1
    return jnp.where(good, new_x, x), jnp.where(good, new_v, v), jnp.where(good, t + h, t), jax.lax.stop_gradient(new_h)


def oscillator(mu: Any) -> Any:
    return jax.lax.while_loop(lambda state: state[2] < 10, lambda s: _solver_trip(mu, s), (2.0, 0.0, 0.0, 0.01))[0]


def escape(c: Any) -> Any:
    def trip(state: Any) -> Any:
        x, y, trips = state
        return x * x - y * y + c[0], 2 * x * y + c[1], trips + 1

    return jax.lax.while_loop(lambda s: (s[0] * s[0] + s[1] * s[1] <= 4) & (s[2] < 300), trip, (0.0, 0.0, 0))[2]


def settle(x: Any) -> Any:
    def trip(state: Any) -> Any:
        new = jnp.tanh(state[0] @ W + x)
        return new, abs(new - state[0]).max()

    return jax.lax.while_loop(lambda state: state[1] > 1e-4, trip, (jnp.zeros_like(x), jnp.float32(1)))[0]


def kepler(orbit: Any) -> Any:
    def trip(state: Any) -> Any:
        change = (state[0] - orbit[1] * jnp.sin(state[0]) - orbit[0]) / (1 - orbit[1] * jnp.cos(state[0]))
        return state[0] - change, change

    return jax.lax.while_loop(lambda state: abs(state[1]) > 1e-12, trip, (jnp.pi, 1.0))[0]


def collatz(n: Any) -> Any:
    def trip(state: Any) -> Any:
        return jnp.where(state[0] % 2 == 0, state[0] // 2, 3 * state[0] + 1), state[1] + 1

    return jax.lax.while_loop(lambda state: state[0] != 1, trip, (n, 0))[1]


def final_position(start: Any) -> Any:
    def trip(state: Any, _: None) -> Any:
        stepped = _solver_trip(start[0], state)
        return tuple(jnp.where(state[2] < 10, new, old) for new, old in zip(stepped, state, strict=True)), None

    first = start[1], start[2], jnp.float64(0), jnp.float64(0.01)
    return jax.lax.scan(trip, first, length=MOST_TRIPS)[0][0]


TWINS: dict[str, Callable[[Any], Any]] = {
    "uneven": oscillator,
    "even": oscillator,
    "escape": escape,
    "settle": settle,
    "kepler": kepler,
    "collatz": collatz,
    "layers": lambda x: layers(x, jnp),
    "gradients_256": jax.grad(final_position),
    "gradients_4096": jax.grad(final_position),
}


def compiled(name: str, form: str, problems: Any) -> Any:
    """All the problems by `vmap`, or one after another by `map`."""
    twin = TWINS[name]
    every = jax.vmap(twin) if form == "vmap" else lambda rows: jax.lax.map(twin, rows)
    return jax.jit(every).lower(problems).compile()
