"""The research programs as plain NumPy functions. No gradient is written by hand."""

import functools

import numpy as np
import research_data as data
from scipy.special import log_softmax, softmax

import pir
from pir.functions import gelu, solve_triangular, top_k


def ode_end(field, y):
    def slope(y):
        return np.tanh(y @ field["w1"] + field["b1"]) @ field["w2"]

    t, h, first = 0.0, 0.1, slope(y)
    while t < data.END_TIME:
        h, slopes = np.minimum(h, data.END_TIME - t), [first]
        for row in data.STAGES:
            trial = y + h * sum(a * k for a, k in zip(row, slopes, strict=True))
            slopes.append(slope(trial))
        scale = data.TOLERANCE * (1 + np.maximum(abs(y), abs(trial)))
        errors = h * sum(a * k for a, k in zip(data.ERRORS, slopes, strict=True)) / scale
        error = pir.stop_gradient(np.sqrt(np.mean(errors * errors)))
        if error <= 1:
            t, y, first = t + h, trial, slopes[-1]
        h *= np.clip(0.9 * error**-0.2, 0.2, 10)
    return y


def ode_loss(field, y, targets):
    return np.mean((ode_end(field, y) - targets) ** 2)


def energy(q):
    z = data.FEATURES @ q
    return np.sum(np.logaddexp(z, 0) - data.LABELS * z) + q @ q / 2


def hmc(seed, draws):
    slope = pir.grad(energy, "q")
    q, samples = np.zeros(10), np.zeros((draws, 10))
    for i in range(draws):
        p = pir.random.normal((seed, i), 10)
        q1, p1, (g,) = q, p, slope(q)
        for _ in range(data.LEAPS):
            p1 = p1 - 0.05 * g
            q1 = q1 + 0.1 * p1
            (g,) = slope(q1)
            p1 = p1 - 0.05 * g
        if np.log(pir.random.uniform((seed, i))) < energy(q) + p @ p / 2 - energy(q1) - p1 @ p1 / 2:
            q = q1
        samples[i] = q
    return samples


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def lbfgs(x):
    slope = pir.grad(rosenbrock, "x")
    (g,), history, scale = slope(x), [], 1e-3
    for _ in range(500):
        if abs(g).max() <= 1e-6:
            break
        q, alphas = g, []
        for s, y in reversed(history):
            alphas.append(s @ q / (s @ y))
            q = q - alphas[-1] * y
        d = scale * q
        for s, y in history:
            d = d + s * (alphas.pop() - y @ d / (s @ y))
        t, height, descent = 1.0, rosenbrock(x), g @ d
        while rosenbrock(x - t * d) > height - 1e-4 * t * descent:
            t /= 2
        s = -t * d
        (following,) = slope(x := x + s)
        y, g = following - g, following
        if s @ y > 1e-30:
            history.append((s, y))
            scale = s @ y / (y @ y)
            if len(history) > data.HISTORY:
                history.pop(0)
    return x


def gaussian_process(theta, x, y):
    size, length, noise = np.exp(theta)
    factor = np.linalg.cholesky(size * np.exp(-(((x[:, None] - x) / length) ** 2) / 2) + noise * np.eye(len(x)))
    z = solve_triangular(factor, y, lower=True)
    return z @ z / 2 + np.log(np.diag(factor)).sum()


def kalman(f, observations):
    h, mean, spread, loss = data.SENSOR, np.zeros(6), np.eye(6), 0.0
    for y in observations:
        mean, spread = f @ mean, f @ spread @ f.T + 0.1 * np.eye(6)
        factor = np.linalg.cholesky(h @ spread @ h.T + np.eye(3))
        z, w = solve_triangular(factor, y - h @ mean, lower=True), solve_triangular(factor, h @ spread, lower=True)
        mean, spread = mean + z @ w, spread - w.T @ w
        loss += z @ z / 2 + np.log(np.diag(factor)).sum()
    return loss


def by_argsort(x, k):
    best = np.argsort(-x)[:k]
    return x[best], best


def beam_search(first, pick):
    tokens, h = np.full((data.BEAMS, 1), first), np.zeros((data.BEAMS, data.HIDDEN), np.float32)
    scores, done = data.FIRST_SCORES, np.zeros(data.BEAMS, bool)
    while tokens.shape[1] <= data.LENGTH and not done.all():
        h = np.tanh(data.EMBEDDING[tokens[:, -1]] + h @ data.RECURRENT)
        following = np.where(done[:, None], data.ONLY_END, log_softmax(h @ data.READOUT, -1))
        scores, best = pick((scores[:, None] + following).ravel(), data.BEAMS)
        beam, word = best // data.WORDS, best % data.WORDS
        tokens, h, done = np.column_stack([tokens[beam], word]), h[beam], done[beam] | (word == 0)
    return tokens, scores


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def transformer_loss(p, ids, step, rate):
    def dropped(x, site):
        return np.where(pir.random.uniform((step, site), x.shape, x.dtype) > rate, x / (1 - rate), 0) if rate else x

    x = p["embed"][ids[:, :-1]] + p["position"]
    for n in range(data.LAYERS):
        qkv = (normalised(x) @ p[f"qkv{n}"]).reshape(data.BATCH, data.CONTEXT, 3, data.HEADS, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        mixed = softmax(q @ k.mT / 4 + data.MASK, -1) @ v
        x = x + dropped(mixed.transpose(0, 2, 1, 3).reshape(x.shape) @ p[f"out{n}"], 2 * n)
        x = x + dropped(gelu(normalised(x) @ p[f"up{n}"]) @ p[f"down{n}"], 2 * n + 1)
    return -np.take_along_axis(log_softmax(normalised(x) @ p["head"], -1), ids[:, 1:, None], -1).mean()


def adam_step(p, m, v, ids, t, rate):
    loss, g = pir.value_and_grad(transformer_loss, "p")(p, ids, t, rate)
    for name in p:
        m[name] = 0.9 * m[name] + 0.1 * g[name]
        v[name] = 0.999 * v[name] + 0.001 * g[name] ** 2
        p[name] = p[name] - 3e-3 * m[name] / (1 - 0.9**t) / (np.sqrt(v[name] / (1 - 0.999**t)) + 1e-8)
    return loss


def calling(function, *arguments):
    """A case: given `compiled`, which is `pir.jit` with its options, it gives what runs the program once."""
    return lambda compiled: functools.partial(compiled(function), *arguments)


def training(rate):
    def case(compiled):
        step, zeros = compiled(functools.partial(adam_step, rate=rate)), {k: 0 * x for k, x in data.TRANSFORMER.items()}
        p, m, v = pir.State(data.TRANSFORMER), pir.State(zeros, "m."), pir.State(zeros, "v.")

        def run():
            for state, start in (p, data.TRANSFORMER), (m, zeros), (v, zeros):
                state.update(start)
            return [step(p, m, v, ids, t) for t, ids in enumerate(data.BATCHES, 1)]

        return run

    return case


CASES = {
    "ode": calling(pir.value_and_grad(ode_loss, "field"), data.FIELD, data.STARTS, data.TARGETS),
    "ode_jacobian": calling(pir.jacobian(ode_end, 1), data.FIELD, data.STARTS),
    "ode_weights_jacobian": calling(pir.jacobian(ode_end), data.FIELD, data.STARTS),
    "hmc": calling(hmc, 1, data.DRAWS),
    "logistic_hessian": calling(pir.hessian(energy), data.FEATURES[0]),
    "lbfgs": calling(lbfgs, data.GUESS),
    "rosenbrock_hessian": calling(pir.hessian(rosenbrock), data.HEIGHTS),
    "gp": calling(gaussian_process, data.THETA, data.POINTS, data.HEIGHTS),
    "gp_gradient": calling(pir.value_and_grad(gaussian_process, "theta"), data.THETA, data.POINTS, data.HEIGHTS),
    "gp_hessian": calling(pir.hessian(gaussian_process), data.THETA, data.POINTS, data.HEIGHTS),
    "kalman": calling(kalman, data.TRANSITION, data.OBSERVATIONS),
    "kalman_gradient": calling(pir.value_and_grad(kalman, "f"), data.TRANSITION, data.OBSERVATIONS),
    "kalman_hessian": calling(pir.hessian(kalman), data.TRANSITION, data.OBSERVATIONS),
    "beam_top_k": calling(beam_search, 1, top_k),
    "beam_argsort": calling(beam_search, 1, by_argsort),
    "transformer": training(0.0),
    "transformer_dropout": training(0.1),
}
