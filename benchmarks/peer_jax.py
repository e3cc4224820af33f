"""The workloads in JAX, each compiled whole with jit. Each takes the weights, and then the inputs by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from peer_resnet import resnet

Weights = dict[str, Array]
State = tuple[Any, ...]


def scalar_loop(w: Weights, limit: Array) -> Array:
    def step(state: State) -> State:
        n, total = state
        return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), total + 1

    return lax.fori_loop(1, limit + 1, lambda n, t: lax.while_loop(lambda s: s[0] > 1, step, (n, t))[1], 0)


def gru_loop(w: Weights, xs: Array, h0: Array, steps: Array) -> Array:
    def cell(i: Array, h: Array) -> Array:
        xr, xz, xn = jnp.split(xs[i] @ w["wx"] + w["bias"], 3, 1)
        hr, hz, hn = jnp.split(h @ w["wh"], 3, 1)
        n = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
        return n + jax.nn.sigmoid(xz + hz) * (h - n)

    return lax.fori_loop(0, steps, cell, h0)


def cg_solver(w: Weights, diagonal: Array, rhs: Array, tolerance: Array) -> Array:
    def step(state: State) -> State:
        x, r, p, rr = state
        padded = jnp.pad(p, 1)
        ap = diagonal * p - (padded[:-2] + padded[2:])
        alpha = rr / (p @ ap)
        r = r - alpha * ap
        new = r @ r
        return x + alpha * p, r, r + new / rr * p, new

    return lax.while_loop(lambda s: jnp.sqrt(s[3]) > tolerance, step, (jnp.zeros_like(rhs), rhs, rhs, rhs @ rhs))[0]


def heat_stencil(w: Weights, steps: Array, u0: Array) -> Array:
    def step(_: Array, u: Array) -> Array:
        c = u[1:-1, 1:-1]
        return jnp.pad(c + 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * c), 1)

    return lax.fori_loop(0, steps, step, u0)


def mandelbrot(w: Weights, cr: Array, ci: Array, limit: Array) -> Array:
    def step(state: State) -> State:
        i, _, zr, zi, count = state
        inside = zr * zr + zi * zi < 4
        zr, zi = jnp.where(inside, zr * zr - zi * zi + cr, zr), jnp.where(inside, zr * zi * 2 + ci, zi)
        return i + 1, inside.any(), zr, zi, count + inside

    return lax.while_loop(lambda s: (s[0] < limit) & s[1], step, (0, True, cr, ci, jnp.zeros(cr.shape, jnp.int32)))[4]


def decoder(w: Weights, end: Array, first: Array, limit: Array) -> Array:
    """Shapes cannot grow in a JAX loop, so this has a full-size cache and a mask."""
    size = len(w["position"])

    def norm(x: Array) -> Array:
        return (x - x.mean()) * lax.rsqrt(x.var() + 1e-5) * w["gain"]

    def step(state: State) -> State:
        i, tokens, caches = state
        x, caches = w["embedding"][tokens[i]] + w["position"][i], list(caches)
        for n in range(2):
            q, k, v = (norm(x) @ w[f"qkv{n}"]).reshape(3, 4, 32)
            k = caches[2 * n] = caches[2 * n].at[:, i].set(k)
            v = caches[2 * n + 1] = caches[2 * n + 1].at[:, i].set(v)
            s = jnp.where(jnp.arange(size) <= i, jnp.einsum("hd,htd->ht", q, k) * 32**-0.5, -jnp.inf)
            x = x + jnp.einsum("ht,htd->hd", jax.nn.softmax(s), v).reshape(128) @ w[f"out{n}"]
            x = x + jax.nn.relu(norm(x) @ w[f"up{n}"]) @ w[f"down{n}"]
        return i + 1, tokens.at[i + 1].set((norm(x) @ w["unembedding"]).argmax()), caches

    state = 0, jnp.zeros(size + 1, jnp.int64).at[0].set(first[0]), [jnp.zeros((4, size, 32), jnp.float32)] * 4
    return lax.while_loop(lambda s: (s[0] < limit) & (s[1][s[0]] != end[0]), step, state)[1]


def branchy_mlp(w: Weights, x0: Array, steps: Array) -> Array:
    experts = [lambda h, n=n: jax.nn.relu(h @ w[f"up{n}"]) @ w[f"down{n}"] for n in range(4)]

    def step(i: Array, x: Array) -> Array:
        h = 0.5 * x + x0 + w["drive"][i]
        return jnp.tanh(h + lax.switch((h.mean(0) @ w["router"]).argmax(), experts, h))

    return lax.fori_loop(0, steps, step, x0)


def conv_net(w: Weights, image: Array) -> Array:
    def conv(x: Array, weight: Array, bias: Array, stride: int) -> Array:
        return (
            lax.conv_general_dilated(x, weight, (stride,) * 2, [(weight.shape[-1] // 2,) * 2] * 2) + bias[:, None, None]
        )

    def pool(x: Array) -> Array:
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0)] * 2 + [(1, 1)] * 2)

    return resnet(image, w, conv, jax.nn.relu, pool)


WORKLOADS: dict[str, Callable[..., Array]] = {
    f.__name__: f for f in (scalar_loop, gru_loop, cg_solver, heat_stencil, mandelbrot, decoder, branchy_mlp, conv_net)
}


def load(name: str, weights: dict[str, Any], inputs: dict[str, Any], threads: int) -> Callable[[Any], list[Any]]:
    """XLA takes its number of threads from the cores that the process may use."""
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    w = jax.block_until_ready(jax.device_put(weights))
    compiled = jax.jit(WORKLOADS[name]).lower(w, **inputs).compile()
    return lambda feeds: [np.asarray(compiled(w, **feeds))]
