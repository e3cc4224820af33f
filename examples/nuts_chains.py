"""Runs many chains of the No-U-Turn sampler, which is written for one chain.

Each draw builds a tree of leapfrog steps whose depth depends on the data. Under `pir.vmap`, no chain waits for another's
tree. The target is a banana: x is standard normal, and y is normal around x * x - 1 with a deviation of 1/2. So both
means are 0, and the deviations are 1 and 1.5. The plot needs matplotlib: `pip install "pir-compiler[examples]"`.

    python examples/nuts_chains.py [--chains N] [--draws N] [--plot FILE.png]
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import pir

STEP, DEEPEST, DIVERGENT = 0.1, 8, 1000.0
WARMUP = BLOCK = 100
"""Draws that are thrown away, and draws for each call."""


def log_density(q: np.ndarray) -> float:
    return -0.5 * q[0] ** 2 - 2 * (q[1] - q[0] ** 2 + 1) ** 2


slope = pir.grad(log_density)


def leapfrog(q: np.ndarray, p: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
    p = p + 0.5 * step * slope(q)
    q = q + step * p
    return q, p + 0.5 * step * slope(q)


def energy(q: np.ndarray, p: np.ndarray) -> float:
    return 0.5 * (p @ p) - log_density(q)


def turns_back(span: np.ndarray, first: np.ndarray, last: np.ndarray) -> bool:
    """Whether a momentum at either end of a stretch points against the way from its start to its end."""
    return span @ first < 0 or span @ last < 0


def subtree(key: tuple, q: np.ndarray, p: np.ndarray, way: float, depth: int, start: float) -> tuple:
    """Takes 2**depth steps. Gives the last state, a point drawn by weight, the weights' sum, and whether to keep it all."""
    openers = np.zeros((DEEPEST, 2, len(q)))  # for each level, the state with which its current stretch began
    chosen, total = q, 0.0
    for leaf in range(1 << depth):
        q, p = leapfrog(q, p, way * STEP)
        excess = energy(q, p) - start
        if not excess < DIVERGENT:
            return q, p, chosen, total, False
        weight = np.exp(-excess)
        total += weight
        if pir.random.uniform((*key, leaf)) * total < weight:
            chosen = q
        for level in range(depth):
            place = leaf % (2 << level)
            if place == 0:
                openers[level] = np.stack([q, p])
            elif place == (2 << level) - 1 and turns_back(way * (q - openers[level, 0]), openers[level, 1], p):
                return q, p, chosen, total, False
    return q, p, chosen, total, True


def draw(key: tuple, q: np.ndarray) -> tuple[np.ndarray, int]:
    """The next point of a chain, and how often the tree was doubled."""
    p = pir.random.normal((*key, 0), q.shape)
    start, total, depth = energy(q, p), 1.0, 0
    ends, momenta = np.stack([q, q]), np.stack([p, p])
    while depth < DEEPEST and not turns_back(ends[1] - ends[0], momenta[0], momenta[1]):
        toss = pir.random.uniform((*key, 1, depth), 2)
        side = int(toss[0] < 0.5)
        edge = ends[side].copy(), momenta[side].copy()
        ends[side], momenta[side], offer, weight, is_valid = subtree(
            (*key, 2, depth), *edge, 2.0 * side - 1, depth, start
        )
        depth += 1
        if not is_valid:
            break
        if toss[1] * total < weight:
            q = offer
        total += weight
    return q, depth


def chain(seed: int, q: np.ndarray, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Draws number `first` and on."""
    points, depths = np.zeros((count, len(q))), np.zeros(count, np.int64)
    for i in range(count):
        q, depths[i] = draw((seed, first + i), q)
        points[i] = q
    return points, depths


def sample(chains: int, draws: int, **options: int) -> tuple[np.ndarray, np.ndarray]:
    """The points, as [chain, draw, coordinate], and the depths of their trees."""
    advance = pir.jit(pir.vmap(chain, in_axes=(0, 0, None, None)), **options)
    q, blocks = np.random.default_rng(0).normal(size=(chains, 2)), []
    with tqdm(total=WARMUP + draws, unit="draw") as progress:
        for first in range(0, WARMUP + draws, BLOCK):
            count = min(BLOCK, WARMUP + draws - first)
            blocks.append(advance(np.arange(chains), q, first, count))
            q = blocks[-1][0][:, -1]
            progress.update(count)
    points, depths = (np.concatenate(parts, 1)[:, WARMUP:] for parts in zip(*blocks, strict=True))
    return points, depths


def plot(points: np.ndarray, depths: np.ndarray, path: Path) -> None:
    figure = Figure((10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.hexbin(*points.reshape(-1, 2).T, gridsize=60, bins="log", cmap="Blues")
    left.set(title=f"{points.shape[1]:,} draws of {len(points):,} chains", xlabel="x", ylabel="y")
    right.bar(*np.unique(depths, return_counts=True))
    right.set(title="Each draw builds its own tree", xlabel="doublings", ylabel="draws")
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chains", type=int, default=256, help="default: 256")
    parser.add_argument("--draws", type=int, default=2000, help="of each chain (default: 2000)")
    parser.add_argument("--plot", type=Path, default=Path("nuts_chains.png"), help="default: nuts_chains.png")
    arguments = parser.parse_args()
    if min(arguments.chains, arguments.draws) < 1:
        parser.error("there must be at least one chain and one draw")
    points, depths = sample(arguments.chains, arguments.draws)
    plot(points, depths, arguments.plot)
    print(
        f"means {points.mean((0, 1)).round(2)}, deviations {points.std((0, 1)).round(2)}; the plot is in {arguments.plot}"
    )
