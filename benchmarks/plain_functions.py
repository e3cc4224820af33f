"""Functions in the styles that scientists write, for `unchanged.py`.

CASES maps a name to (function, make_args). make_args() gives a fresh tuple of seeded arguments. Some functions write to
their arguments or draw from a Generator among them, so compare the arguments after the call too.
NUMBA names those that numba.njit compiles as they are. None of those calls a helper of this module.
"""

import heapq
import math
from collections import deque, namedtuple
from dataclasses import dataclass

import numpy as np

CASES = {}


def case(make_args, cases=CASES):
    def register(function):
        cases[function.__name__] = function, lambda: make_args(np.random.default_rng(len(function.__name__)))
        return function

    return register


def _graph(rng, nodes, degree):
    starts = np.arange(nodes + 1) * degree
    return starts, rng.integers(0, nodes, nodes * degree)


def _definite(rng, n):
    a = rng.standard_normal((n, n))
    return a @ a.T + n * np.eye(n)


# Writes to arguments


@case(lambda r: (r.random((200, 200)), r.random((200, 200)), 0.2, 60))
def membrane_in_place(now, before, courant, steps):
    for _ in range(steps):
        centre = now[1:-1, 1:-1]
        bend = now[:-2, 1:-1] + now[2:, 1:-1] + now[1:-1, :-2] + now[1:-1, 2:] - 4 * centre
        after = 2 * centre - before[1:-1, 1:-1] + courant * bend
        before[:] = now
        now[1:-1, 1:-1] = after


@case(lambda r: (r.random((80, 80)), r.random((80, 80)), 1.5, 10))
def over_relax_in_place(field, charge, omega, sweeps):
    change = 0.0
    for _ in range(sweeps):
        change = 0.0
        for i in range(1, field.shape[0] - 1):
            for j in range(1, field.shape[1] - 1):
                around = field[i - 1, j] + field[i + 1, j] + field[i, j - 1] + field[i, j + 1]
                step = omega * ((around + charge[i, j]) / 4 - field[i, j])
                field[i, j] += step
                change = max(change, abs(step))
    return change


@case(lambda r: (r.random((150, 3)) * 9, r.standard_normal((150, 3)), 1e-3, 3))
def springs_in_place(where, speed, dt, steps):
    for _ in range(steps):
        for i in range(len(where)):
            for j in range(i):
                gap = where[i] - where[j]
                length = np.sqrt((gap * gap).sum())
                if length < 2.0:
                    push = dt * (2.0 - length) / length * gap
                    speed[i] += push
                    speed[j] -= push
        where += dt * speed


@case(lambda r: (r.standard_normal(100_000), np.empty(100_000), np.empty(100_000), 60))
def logistic_with_out(x, scratch, result, rounds):
    result[:] = x
    for _ in range(rounds):
        np.multiply(result, result, out=scratch)
        np.add(scratch, 1.0, out=scratch)
        np.divide(x, scratch, out=result)
    return result.sum()


# Scalar loops


@case(lambda r: (r.random((64, 64)), r.random((64, 64))))
def triple_loop_product(a, b):
    c = np.zeros((a.shape[0], b.shape[1]))
    for i in range(a.shape[0]):
        for k in range(a.shape[1]):
            for j in range(b.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


@case(lambda r: (r.integers(0, 4, 350).astype(np.uint8), r.integers(0, 4, 350).astype(np.uint8)))
def edit_distance(s, t):
    cost = np.zeros((len(s) + 1, len(t) + 1), np.int64)
    cost[:, 0] = np.arange(len(s) + 1)
    cost[0, :] = np.arange(len(t) + 1)
    for i in range(1, len(s) + 1):
        for j in range(1, len(t) + 1):
            swap = 0 if s[i - 1] == t[j - 1] else 1
            cost[i, j] = min(cost[i - 1, j] + 1, cost[i, j - 1] + 1, cost[i - 1, j - 1] + swap)
    return cost[-1, -1]


@case(lambda r: (30_000, r.integers(0, 30_000, (25_000, 2))))
def count_components(nodes, edges):
    boss = np.arange(nodes)
    groups = nodes
    for e in range(len(edges)):
        a, b = edges[e, 0], edges[e, 1]
        while boss[a] != a:
            boss[a] = boss[boss[a]]
            a = boss[a]
        while boss[b] != b:
            boss[b] = boss[boss[b]]
            b = boss[b]
        if a != b:
            boss[max(a, b)] = min(a, b)
            groups -= 1
    return groups


@case(lambda r: (r.integers(0, 256, 100_000).astype(np.uint8),))
def rolling_hash(data):
    h = 17
    for byte in data:
        h = (h * 257 + int(byte)) % 1_000_000_007
    return h


@case(lambda r: (r.uniform(0.5, 9, 20_000),))
def special_functions(x):
    total = 0.0
    for v in x:
        total += math.lgamma(v) + math.erf(v / 4) - math.erfc(v)
    return total


@case(lambda r: (r.standard_normal((160, 160)) + 9 * np.eye(160),))
def pivoted_elimination(matrix):
    a = matrix.copy()
    order = np.arange(len(a))
    for k in range(len(a) - 1):
        p = k + np.argmax(np.abs(a[k:, k]))
        if p != k:
            a[[k, p]] = a[[p, k]]
            order[k], order[p] = order[p], order[k]
        for i in range(k + 1, len(a)):
            a[i, k] /= a[k, k]
            a[i, k + 1 :] -= a[i, k] * a[k, k + 1 :]
    return a, order


@case(lambda r: (r.standard_normal((1500, 1500)), r.standard_normal(1500), 12))
def normal_equations_step(a, x, rounds):
    for _ in range(rounds):
        x = (a @ x) @ a
        x = x / np.sqrt(x @ x)
    return x


@case(lambda r: (r.standard_normal(200_000), r.random(200_000), 40))
def masked_means(values, keys, bands):
    means = np.zeros(bands)
    for b in range(bands):
        means[b] = values[(keys >= b / bands) & (keys < (b + 1) / bands)].mean()
    return means


# Queues, heaps, sets, dicts and recursion


@case(lambda r: _graph(r, 20_000, 5))
def hops_with_deque(starts, targets):
    hops = np.full(len(starts) - 1, -1)
    hops[0] = 0
    waiting = deque([0])
    while waiting:
        node = waiting.popleft()
        for other in targets[starts[node] : starts[node + 1]]:
            if hops[other] < 0:
                hops[other] = hops[node] + 1
                waiting.append(other)
    return hops


@case(lambda r: (*_graph(r, 10_000, 5), r.random(50_000)))
def shortest_paths_with_heap(starts, targets, lengths):
    best = np.full(len(starts) - 1, np.inf)
    best[0] = 0.0
    heap = [(0.0, 0)]
    while heap:
        far, node = heapq.heappop(heap)
        if far > best[node]:
            continue
        for e in range(starts[node], starts[node + 1]):
            if far + lengths[e] < best[targets[e]]:
                best[targets[e]] = far + lengths[e]
                heapq.heappush(heap, (far + lengths[e], targets[e]))
    return best


@case(lambda r: (r.integers(0, 5000, 60_000),))
def commonest_with_dict(words):
    counts = {}
    top = 0
    for word in words:
        if word in counts:
            counts[word] += 1
        else:
            counts[word] = 1
        top = max(top, counts[word])
    return top, len(counts)


@case(lambda r: (r.integers(0, 4, 60_000),))
def sites_visited_with_set(turns):
    x = y = 0
    seen = {(0, 0)}
    for turn in turns:
        x += (1, 0, -1, 0)[turn]
        y += (0, 1, 0, -1)[turn]
        seen.add((x, y))
    return len(seen)


@case(lambda r: (r.integers(1, 30, 60), r.integers(1, 99, 60), 1500))
def packing_with_nested_lists(sizes, worths, room):
    table = [[0] * (room + 1) for _ in range(len(sizes) + 1)]
    for i in range(len(sizes)):
        for left in range(room + 1):
            table[i + 1][left] = table[i][left]
            if sizes[i] <= left:
                table[i + 1][left] = max(table[i][left], table[i][left - sizes[i]] + worths[i])
    return table[-1][-1]


@case(lambda r: (0.001, 3.0, 1e-10))
def recursive_area(low, high, tolerance):
    middle = (low + high) / 2
    a, m, b = math.sin(1 / low), math.sin(1 / middle), math.sin(1 / high)
    coarse, fine = (high - low) * (a + b) / 2, (high - low) * (a + 2 * m + b) / 4
    if abs(coarse - fine) < tolerance:
        return fine
    return recursive_area(low, middle, tolerance) + recursive_area(middle, high, tolerance)


# Scatter, histograms and signals


@case(lambda r: (r.random(600_000) * 255, r.random(600_000), 256))
def deposit_with_add_at(where, mass, cells):
    grid = np.zeros(cells + 1)
    left = where.astype(np.int64)
    share = where - left
    np.add.at(grid, left, mass * (1 - share))
    np.add.at(grid, left + 1, mass * share)
    return grid


@case(lambda r: (r.standard_normal(300_000), 64))
def equalise(samples, bins):
    counts, edges = np.histogram(samples, bins)
    smooth = np.convolve(counts.astype(np.float64), np.array([0.25, 0.5, 0.25]), "same")
    return np.interp(samples, edges[1:], np.cumsum(smooth) / smooth.sum())


@case(lambda r: (r.random((500, 500)), 0.01))
def surface_area(height, spacing):
    dy, dx = np.gradient(height, spacing)
    stretch = np.sqrt(1 + dx**2 + dy**2)
    return np.trapezoid(np.trapezoid(stretch, dx=spacing), dx=spacing)


@case(lambda r: (r.standard_normal((100_000, 3)), r.integers(0, 100_000, (150_000, 3))))
def face_normals(points, faces):
    normals = np.cross(points[faces[:, 1]] - points[faces[:, 0]], points[faces[:, 2]] - points[faces[:, 0]])
    return normals / (1e-9 + np.linalg.norm(normals, axis=1, keepdims=True))


@case(lambda r: (600, 0.3))
def bump_on_mgrid(n, width):
    y, x = np.mgrid[0:n, 0:n] / n - 0.5
    bump = np.exp(-(x * x + y * y) / width**2)
    np.fill_diagonal(bump, 0.0)
    return np.r_[bump.sum(axis=0), bump.max()]


# Complex numbers and Fourier transforms


@case(lambda r: (120, 40))
def newton_basins(n, limit):
    trips = np.zeros((n, n), np.int64)
    for i in range(n):
        for j in range(n):
            z = complex(4 * (j + 0.5) / n - 2, 4 * (i + 0.5) / n - 2)
            while trips[i, j] < limit and abs(z * z * z - 1) > 1e-6:
                z -= (z * z * z - 1) / (3 * z * z)
                trips[i, j] += 1
    return trips


@case(lambda r: (np.exp(-(np.linspace(-8, 8, 1024) ** 2)) + 0j, np.linspace(-8, 8, 1024) ** 2 / 2, 0.002, 400))
def split_step(wave, potential, dt, steps):
    k = 2 * np.pi * np.fft.fftfreq(len(wave), 16 / len(wave))
    drift, kick = np.exp(-0.5j * dt * k**2), np.exp(-1j * dt * potential)
    for _ in range(steps):
        wave = np.fft.ifft(drift * np.fft.fft(kick * wave))
    return (wave * wave.conj()).real


@case(lambda r: (r.standard_normal((32, 16_384)),))
def autocorrelation(chains):
    n = chains.shape[1]
    spectrum = np.fft.rfft(chains - chains.mean(axis=1, keepdims=True), 2 * n)
    lagged = np.fft.irfft(np.abs(spectrum) ** 2)[:, :n]
    return lagged / lagged[:, :1]


# Decompositions. Each result is free of the signs that LAPACK may choose.


@case(lambda r: (_definite(r, 250),))
def inverse_root_with_eigh(a):
    values, vectors = np.linalg.eigh(a)
    return (vectors / np.sqrt(values)) @ vectors.T


@case(lambda r: (r.standard_normal((90, 70)), r.random((90, 70)) < 0.6, 3.0, 12))
def complete_with_svd(data, known, shrink, rounds):
    guess = np.zeros_like(data)
    for _ in range(rounds):
        u, s, vt = np.linalg.svd(np.where(known, data, guess), full_matrices=False)
        guess = (u * np.maximum(s - shrink, 0.0)) @ vt
    return guess


@case(lambda r: (r.standard_normal((600, 6, 6)),))
def growth_rates_with_qr(maps):
    frame = np.eye(maps.shape[1])
    rates = np.zeros(maps.shape[1])
    for t in range(len(maps)):
        frame, upper = np.linalg.qr(maps[t] @ frame)
        rates += np.log(np.abs(np.diag(upper)))
    return rates / len(maps)


@case(lambda r: (r.standard_normal((3000, 12)), r.standard_normal(3000), 15))
def robust_fit_with_lstsq(design, seen, rounds):
    trust = np.ones(len(seen))
    fit = np.zeros(design.shape[1])
    for _ in range(rounds):
        fit = np.linalg.lstsq(design * trust[:, None], seen * trust)[0]
        trust = 1 / np.sqrt(1 + (design @ fit - seen) ** 2)
    return fit, np.linalg.slogdet(design.T @ design)[1]


# Random numbers


@case(lambda r: (r, 20_000, 0.8))
def random_walk_sampler(rng, draws, stride):
    chain = np.empty(draws)
    x = 0.0
    for i in range(draws):
        y = x + stride * rng.standard_normal()
        if rng.random() < math.exp(min(0.0, (x**4 - y**4) / 4)):
            x = y
        chain[i] = x
    return chain


@case(lambda r: (r.standard_normal(120).cumsum(), 2000, 7))
def bootstrap_filter(readings, count, seed):
    rng = np.random.default_rng(seed)
    cloud = rng.normal(0.0, 1.0, count)
    track = []
    for reading in readings:
        cloud = cloud + rng.normal(size=count)
        weight = np.exp(-0.5 * (cloud - reading) ** 2) + 1e-300
        cloud = cloud[rng.choice(count, count, p=weight / weight.sum())]
        track.append(cloud.mean())
    return np.array(track)


# Objects, and what else a script holds

Swing = namedtuple("Swing", "angle rate")


@dataclass
class Orbit:
    place: np.ndarray
    speed: np.ndarray

    def advance(self, dt):
        self.speed = self.speed - dt * self.place / np.sum(self.place**2) ** 1.5
        self.place = self.place + dt * self.speed


@case(lambda r: (np.array([1.0, 0.0]), np.array([0.0, 1.1]), 1e-3, 4000))
def orbit_with_dataclass(place, speed, dt, steps):
    orbit = Orbit(place, speed)
    for _ in range(steps):
        orbit.advance(dt)
    return orbit.place, orbit.speed


@case(lambda r: (Swing(1.0, 0.0), 1e-4, 60_000))
def pendulum_with_namedtuple(state, dt, steps):
    for _ in range(steps):
        rate = state.rate - dt * math.sin(state.angle)
        state = Swing(state.angle + dt * rate, rate)
    return state


@case(lambda r: (_definite(r, 120), r.standard_normal(120), 2500, False))
def descent_with_logging(a, b, steps, verbose):
    x = np.zeros_like(b)
    for step in range(steps):
        miss = b - a @ x
        x += miss / 700
        if verbose and step % 100 == 0:
            print("step", step, "miss", np.abs(miss).max())
    return x


@case(lambda r: (r.standard_normal((1500, 4, 4)),))
def count_definite_with_try(stack):
    good = 0
    for a in stack:
        try:
            np.linalg.cholesky(a + a.T + 3 * np.eye(4))
            good += 1
        except Exception:
            pass
    return good


@case(lambda r: (r.standard_normal((64, 128)), r.standard_normal((128, 384)) / 11, 8, 20))
def attention_with_head_count(x, weight, heads, layers):
    for _ in range(layers):
        q, k, v = np.split(x @ weight, 3, axis=1)
        parts = []
        for qh, kh, vh in zip(
            np.split(q, heads, axis=1), np.split(k, heads, axis=1), np.split(v, heads, axis=1), strict=True
        ):
            score = np.exp(np.tanh(qh @ kh.T))
            parts.append(score / score.sum(axis=1, keepdims=True) @ vh)
        x = np.tanh(x + np.hstack(parts))
    return x


NUMBA = {
    "membrane_in_place",
    "over_relax_in_place",
    "springs_in_place",
    "triple_loop_product",
    "edit_distance",
    "count_components",
    "rolling_hash",
    "special_functions",
    "normal_equations_step",
    "masked_means",
    "shortest_paths_with_heap",
    "commonest_with_dict",
    "sites_visited_with_set",
    "packing_with_nested_lists",
    "recursive_area",
    "equalise",
    "newton_basins",
    "inverse_root_with_eigh",
    "complete_with_svd",
    "growth_rates_with_qr",
    "robust_fit_with_lstsq",
    "random_walk_sampler",
    "pendulum_with_namedtuple",
    "descent_with_logging",
    "count_definite_with_try",
}

# Those whose time is that of their own loops, and not of a library's routine.
LOOPS = {
    "over_relax_in_place",
    "springs_in_place",
    "triple_loop_product",
    "edit_distance",
    "count_components",
    "rolling_hash",
    "pendulum_with_namedtuple",
}
