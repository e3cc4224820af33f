"""More loops on single elements and short vectors, for `unchanged.py`. Numba compiles each as it is."""

import functools
import math

import numpy as np
import plain_functions

CASES = {}
case = functools.partial(plain_functions.case, cases=CASES)


@case(lambda r: (r.random(400), r.random(400)))
def time_warping(a, b):
    d = np.full((len(a) + 1, len(b) + 1), np.inf)
    d[0, 0] = 0.0
    for i in range(len(a)):
        for j in range(len(b)):
            d[i + 1, j + 1] = (a[i] - b[j]) ** 2 + min(d[i, j], d[i, j + 1], d[i + 1, j])
    return d[-1, -1]


@case(lambda r: (300_000,))
def sieve(n):
    is_prime = np.ones(n, np.bool_)
    count = 0
    for i in range(2, n):
        if is_prime[i]:
            count += 1
            for j in range(i * i, n, i):
                is_prime[j] = False
    return count


@case(lambda r: (r.random(900),))
def insertion_sort(x):
    for i in range(1, len(x)):
        item, j = x[i], i - 1
        while j >= 0 and x[j] > item:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = item


@case(lambda r: (r.integers(1, 40, 80), r.integers(1, 99, 80), 2000))
def knapsack(sizes, worths, room):
    best = np.zeros((len(sizes) + 1, room + 1), np.int64)
    for i in range(len(sizes)):
        for left in range(room + 1):
            best[i + 1][left] = best[i][left]
            if sizes[i] <= left:
                best[i + 1][left] = max(best[i][left], best[i][left - sizes[i]] + worths[i])
    return best[-1, -1]


@case(lambda r: (r.random((90, 90)), r.random((5, 5))))
def blur(image, weights):
    rows, columns = image.shape[0] - weights.shape[0] + 1, image.shape[1] - weights.shape[1] + 1
    out = np.zeros((rows, columns))
    for i in range(rows):
        for j in range(columns):
            for p in range(weights.shape[0]):
                for q in range(weights.shape[1]):
                    out[i, j] += image[i + p, j + q] * weights[p, q]
    return out


@case(lambda r: ((r.random((64, 64)) < 0.3).astype(np.uint8), 6))
def life_on_a_torus(cells, generations):
    n, m = cells.shape
    for _ in range(generations):
        after = np.zeros_like(cells)
        for i in range(n):
            for j in range(m):
                around = 0
                for p in range(-1, 2):
                    for q in range(-1, 2):
                        around += int(cells[(i + p) % n, (j + q) % m])
                if around == 3 or (around == 4 and cells[i, j] == 1):
                    after[i, j] = 1
        cells = after
    return cells


@case(lambda r: (np.arange(4001) * 12, r.integers(0, 4000, 48_000), r.random(48_000) / 6, r.random(4000), 5))
def sparse_products(starts, columns, values, x, rounds):
    for _ in range(rounds):
        y = np.zeros_like(x)
        for row in range(len(x)):
            for k in range(starts[row], starts[row + 1]):
                y[row] += values[k] * x[columns[k]]
        x = y
    return x


@case(lambda r: (plain_functions._definite(r, 200),))
def cholesky_by_dots(a):
    low = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(i):
            low[i, j] = (a[i, j] - low[i, :j] @ low[j, :j]) / low[j, j]
        low[i, i] = math.sqrt(a[i, i] - low[i, :i] @ low[i, :i])
    return low


@case(lambda r: (r.random((2000, 4)), r.random((12, 4))))
def nearest_centres(points, centres):
    labels = np.zeros(len(points), np.int64)
    for i in range(len(points)):
        least = np.inf
        for c in range(len(centres)):
            far = np.sum((points[i] - centres[c]) ** 2)
            if far < least:
                least, labels[i] = far, c
    return labels


@case(lambda r: (np.log(r.random((12, 12))), np.log(r.random((12, 30))), r.integers(0, 30, 1200)))
def viterbi(moves, emits, seen):
    states = len(moves)
    score, back = np.zeros((len(seen), states)), np.zeros((len(seen), states), np.int64)
    for t in range(1, len(seen)):
        for s in range(states):
            top, best = -np.inf, 0
            for before in range(states):
                candidate = score[t - 1, before] + moves[before, s]
                if candidate > top:
                    top, best = candidate, before
            score[t, s], back[t, s] = top + emits[s, seen[t]], best
    return score[-1], back


@case(lambda r: (r.random(20_000), 0.2, 12))
def heat_with_two_buffers(u, rate, steps):
    now, then = u.copy(), u.copy()
    for _ in range(steps):
        for i in range(1, len(u) - 1):
            then[i] = now[i] + rate * (now[i - 1] - 2 * now[i] + now[i + 1])
        now, then = then, now
    return now


@case(lambda r: (r.random((220, 3)),))
def lennard_jones_forces(where):
    force = np.zeros_like(where)
    for i in range(len(where)):
        for j in range(i + 1, len(where)):
            dx, dy, dz = where[i, 0] - where[j, 0], where[i, 1] - where[j, 1], where[i, 2] - where[j, 2]
            inverse = 1.0 / (dx * dx + dy * dy + dz * dz + 0.1)
            pull = 24 * inverse**4 * (2 * inverse**3 - 1)
            force[i, 0] += pull * dx
            force[i, 1] += pull * dy
            force[i, 2] += pull * dz
            force[j, 0] -= pull * dx
            force[j, 1] -= pull * dy
            force[j, 2] -= pull * dz
    return force


@case(lambda r: (4000,))
def longest_collatz(limit):
    most = 0
    for start in range(1, limit):
        n, steps = start, 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        most = max(most, steps)
    return most


@case(lambda r: (r.random((70, 70)),))
def all_shortest_paths(far):
    n = len(far)
    for k in range(n):
        for i in range(n):
            for j in range(n):
                if far[i, k] + far[k, j] < far[i, j]:
                    far[i, j] = far[i, k] + far[k, j]
