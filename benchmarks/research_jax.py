"""The research programs in JAX. Shapes are fixed. In reverse mode, which `while_loop` lacks, the ODE is a bounded scan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import research_data as data
from jax import lax
from jax.scipy.linalg import solve_triangular


def ode_end(field, y, scans=True):
    def slope(y):
        return jnp.tanh(y @ field["w1"] + field["b1"]) @ field["w2"]

    def step(state):
        t, h, y, first = state
        h, slopes = jnp.minimum(h, data.END_TIME - t), [first]
        for row in data.STAGES:
            trial = y + h * sum(a * k for a, k in zip(row, slopes, strict=True))
            slopes.append(slope(trial))
        scale = data.TOLERANCE * (1 + jnp.maximum(abs(y), abs(trial)))
        errors = h * sum(a * k for a, k in zip(data.ERRORS, slopes, strict=True)) / scale
        error = lax.stop_gradient(jnp.sqrt(jnp.mean(errors * errors)))
        t, y, first = lax.cond(error <= 1, lambda: (t + h, trial, slopes[-1]), lambda: (t, y, first))
        return t, h * jnp.clip(0.9 * error**-0.2, 0.2, 10), y, first

    def bounded(state, _):
        return lax.cond(state[0] < data.END_TIME, step, lambda state: state, state), None

    start = 0.0, 0.1, y, slope(y)
    if scans:
        return lax.scan(bounded, start, length=64)[0][2]
    return lax.while_loop(lambda state: state[0] < data.END_TIME, step, start)[2]


def ode_loss(field, y, targets):
    return jnp.mean((ode_end(field, y) - targets) ** 2)


def energy(q):
    z = data.FEATURES @ q
    return jnp.sum(jax.nn.softplus(z) - data.LABELS * z) + q @ q / 2


def hmc(seed):
    slope = jax.grad(energy)

    def leap(_, state):
        q, p, g = state
        p = p - 0.05 * g
        q = q + 0.1 * p
        g = slope(q)
        return q, p - 0.05 * g, g

    def draw(q, key):
        first, second = jax.random.split(key)
        p = jax.random.normal(first, (10,))
        q1, p1, _ = lax.fori_loop(0, data.LEAPS, leap, (q, p, slope(q)))
        q = jnp.where(jnp.log(jax.random.uniform(second)) < energy(q) + p @ p / 2 - energy(q1) - p1 @ p1 / 2, q1, q)
        return q, q

    return lax.scan(draw, jnp.zeros(10), jax.random.split(jax.random.key(seed), data.DRAWS))[1]


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def lbfgs(x):
    slope, size = jax.grad(rosenbrock), data.HISTORY

    def step(state):
        trips, count, x, g, ss, ys, scale = state
        used = jnp.minimum(count, size)

        def back(i, state):
            (q, alphas), s, y = state, ss[(count - 1 - i) % size], ys[(count - 1 - i) % size]
            alpha = s @ q / (s @ y)
            return q - alpha * y, alphas.at[i].set(alpha)

        def forth(i, d):
            s, y = ss[(count - used + i) % size], ys[(count - used + i) % size]
            return d + s * (alphas[used - 1 - i] - y @ d / (s @ y))

        q, alphas = lax.fori_loop(0, used, back, (g, jnp.zeros(size)))
        d = lax.fori_loop(0, used, forth, scale * q)
        height, descent = rosenbrock(x), g @ d
        s = -lax.while_loop(lambda t: rosenbrock(x - t * d) > height - 1e-4 * t * descent, lambda t: t / 2, 1.0) * d
        following = slope(x + s)
        y = following - g

        def kept():
            return count + 1, ss.at[count % size].set(s), ys.at[count % size].set(y), s @ y / (y @ y)

        more, *history = lax.cond(s @ y > 1e-30, kept, lambda: (count, ss, ys, scale))
        return trips + 1, more, x + s, following, *history

    empty = jnp.zeros((size, len(x)))
    start = 0, 0, x, slope(x), empty, empty, 1e-3
    return lax.while_loop(lambda state: (abs(state[3]).max() > 1e-6) & (state[0] < 500), step, start)[2]


def gaussian_process(theta, x, y):
    size, length, noise = jnp.exp(theta)
    factor = jnp.linalg.cholesky(size * jnp.exp(-(((x[:, None] - x) / length) ** 2) / 2) + noise * jnp.eye(len(x)))
    z = solve_triangular(factor, y, lower=True)
    return z @ z / 2 + jnp.log(jnp.diag(factor)).sum()


def kalman(f, observations):
    h = data.SENSOR

    def step(state, y):
        mean, spread = f @ state[0], f @ state[1] @ f.T + 0.1 * np.eye(6)
        factor = jnp.linalg.cholesky(h @ spread @ h.T + np.eye(3))
        z, w = solve_triangular(factor, y - h @ mean, lower=True), solve_triangular(factor, h @ spread, lower=True)
        return (mean + z @ w, spread - w.T @ w), z @ z / 2 + jnp.log(jnp.diag(factor)).sum()

    return lax.scan(step, (np.zeros(6), np.eye(6)), observations)[1].sum()


def beam_search(first):
    def step(state):
        t, tokens, h, scores, done = state
        h = jnp.tanh(jnp.asarray(data.EMBEDDING)[tokens[:, t]] + h @ data.RECURRENT)
        following = jnp.where(done[:, None], data.ONLY_END, jax.nn.log_softmax(h @ data.READOUT))
        scores, best = lax.top_k((scores[:, None] + following).ravel(), data.BEAMS)
        beam, word = best // data.WORDS, best % data.WORDS
        return t + 1, tokens[beam].at[:, t + 1].set(word), h[beam], scores, done[beam] | (word == 0)

    tokens, h = jnp.full((data.BEAMS, data.LENGTH + 1), first), jnp.zeros((data.BEAMS, data.HIDDEN))
    start = 0, tokens, h, data.FIRST_SCORES, jnp.zeros(data.BEAMS, bool)
    _, tokens, _, scores, _ = lax.while_loop(lambda state: (state[0] < data.LENGTH) & ~state[-1].all(), step, start)
    return tokens, scores


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)


def transformer_loss(p, ids, step, rate):
    def dropped(x, site):
        key = jax.random.key(step * 64 + site)
        return jnp.where(jax.random.uniform(key, x.shape) > rate, x / (1 - rate), 0) if rate else x

    x = p["embed"][ids[:, :-1]] + p["position"]
    for n in range(data.LAYERS):
        qkv = (normalised(x) @ p[f"qkv{n}"]).reshape(data.BATCH, data.CONTEXT, 3, data.HEADS, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        mixed = jax.nn.softmax(q @ k.mT / 4 + data.MASK) @ v
        x = x + dropped(mixed.transpose(0, 2, 1, 3).reshape(x.shape) @ p[f"out{n}"], 2 * n)
        x = x + dropped(jax.nn.gelu(normalised(x) @ p[f"up{n}"], approximate=False) @ p[f"down{n}"], 2 * n + 1)
    return -jnp.take_along_axis(jax.nn.log_softmax(normalised(x) @ p["head"]), ids[:, 1:, None], -1).mean()


def adam_step(p, m, v, ids, t, rate):
    loss, g = jax.value_and_grad(transformer_loss)(p, ids, t, rate)
    m, v = {k: 0.9 * m[k] + 0.1 * g[k] for k in p}, {k: 0.999 * v[k] + 0.001 * g[k] ** 2 for k in p}
    return loss, {k: p[k] - 3e-3 * m[k] / (1 - 0.9**t) / (jnp.sqrt(v[k] / (1 - 0.999**t)) + 1e-8) for k in p}, m, v


def calling(function, *arguments, wide=True):
    """A case: it gives what runs the program once. The arguments are on the device before that."""

    def case():
        jax.config.update("jax_enable_x64", wide)
        compiled, placed = jax.jit(function), jax.device_put(arguments)
        return lambda: jax.block_until_ready(compiled(*placed))

    return case


def training(rate):
    def case():
        step, start = jax.jit(functools.partial(adam_step, rate=rate)), jax.device_put(data.TRANSFORMER)
        zeros = jax.tree.map(jnp.zeros_like, start)

        def run():
            state, losses = (start, zeros, zeros), []
            for t, ids in enumerate(data.BATCHES, 1):
                loss, *state = step(*state, ids, t)
                losses.append(loss)
            return jax.block_until_ready(losses)

        return run

    return case


CASES = {
    "ode": calling(jax.value_and_grad(ode_loss), data.FIELD, data.STARTS, data.TARGETS),
    "ode_jacobian": calling(jax.jacfwd(functools.partial(ode_end, scans=False), 1), data.FIELD, data.STARTS),
    "ode_weights_jacobian": calling(jax.jacrev(ode_end), data.FIELD, data.STARTS),
    "hmc": calling(hmc, 1),
    "logistic_hessian": calling(jax.hessian(energy), data.FEATURES[0]),
    "lbfgs": calling(lbfgs, data.GUESS),
    "rosenbrock_hessian": calling(jax.hessian(rosenbrock), data.HEIGHTS),
    "gp": calling(gaussian_process, data.THETA, data.POINTS, data.HEIGHTS),
    "gp_gradient": calling(jax.value_and_grad(gaussian_process), data.THETA, data.POINTS, data.HEIGHTS),
    "gp_hessian": calling(jax.hessian(gaussian_process), data.THETA, data.POINTS, data.HEIGHTS),
    "kalman": calling(kalman, data.TRANSITION, data.OBSERVATIONS),
    "kalman_gradient": calling(jax.value_and_grad(kalman), data.TRANSITION, data.OBSERVATIONS),
    "kalman_hessian": calling(jax.hessian(kalman), data.TRANSITION, data.OBSERVATIONS),
    "beam_top_k": calling(beam_search, 1, wide=False),
    "beam_argsort": calling(beam_search, 1, wide=False),
    "transformer": training(0.0),
    "transformer_dropout": training(0.1),
}
