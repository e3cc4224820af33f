"""Sweeps the stiffness of Van der Pol's oscillator, and finds how its period and amplitude respond to it.

The solver is written for one problem. It chooses its own steps, and stops when the third cycle ends, so the number of
trips differs from problem to problem. `pir.jacobian` differentiates through all of that, and `pir.vmap` runs the sweep.
The plot needs matplotlib: `pip install "pir-compiler[examples]"`.

    python examples/ode_sweep.py [--problems N] [--plot FILE.png]
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import pir

TOLERANCE, CYCLES = 1e-8, 3
BLOCK = 256
"""Problems for each call."""


def velocity(mu: float, y: np.ndarray) -> np.ndarray:
    return np.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])


def step(mu: float, y: np.ndarray, h: float) -> tuple[np.ndarray, float]:
    """One step of Bogacki and Shampine's method, and an estimate of its error."""
    a = velocity(mu, y)
    b = velocity(mu, y + 0.5 * h * a)
    c = velocity(mu, y + 0.75 * h * b)
    new = y + h * (2 * a + 3 * b + 4 * c) / 9
    return new, abs(h * (-5 * a + 6 * b + 8 * c - 9 * velocity(mu, new)) / 72).max()


def cycle(mu: float) -> np.ndarray:
    """The period and the amplitude. A cycle ends at a peak, where the velocity falls through 0."""
    y, t, h = np.array([2.0, 0.0]), 0.0, 0.01
    peaks, last_peak, period, amplitude = 0, 0.0, 0.0, 0.0
    while peaks < CYCLES:
        new, error = step(mu, y, h)
        if error <= TOLERANCE:
            if y[1] > 0 >= new[1]:
                part = h * y[1] / (y[1] - new[1])
                near = step(mu, y, part)[0]
                peak = t + part - near[1] / velocity(mu, near)[1]  # a step of Newton's method
                peaks, last_peak, period, amplitude = peaks + 1, peak, peak - last_peak, near[0]
            y, t = new, t + h
        h = h * np.clip(0.9 * (TOLERANCE / (error + 1e-30)) ** (1 / 3), 0.2, 5.0)
        h = pir.stop_gradient(
            min(h, 0.5 / mu)
        )  # a longer step is unstable, for derivatives long before it is for values
    return np.stack([period, amplitude])


def with_sensitivities(mu: float) -> tuple[np.ndarray, np.ndarray]:
    return cycle(mu), pir.jacobian(cycle)(mu)


def sweep(mus: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The period and the amplitude for each of `mus`, and their derivatives."""
    solve, blocks = pir.jit(pir.vmap(with_sensitivities)), []
    with tqdm(total=len(mus), unit="problem") as progress:
        for first in range(0, len(mus), BLOCK):
            blocks.append(solve(mus[first : first + BLOCK]))
            progress.update(len(blocks[-1][0]))
    values, slopes = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
    return values, slopes


def plot(mus: np.ndarray, values: np.ndarray, slopes: np.ndarray, path: Path) -> None:
    figure = Figure((10, 6), layout="constrained")
    for column, (above, below) in enumerate(figure.subplots(2, 2, sharex=True).T):
        name = ("period", "amplitude")[column]
        above.semilogx(mus, values[:, column])
        above.set(ylabel=name)
        below.semilogx(mus, slopes[:, column])
        below.set(xlabel="stiffness μ", ylabel=f"d {name} / d μ")
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--problems", type=int, default=4096, help="default: 4096")
    parser.add_argument("--plot", type=Path, default=Path("ode_sweep.png"), help="default: ode_sweep.png")
    arguments = parser.parse_args()
    if arguments.problems < 1:
        parser.error("there must be at least one problem")
    mus = np.geomspace(1, 50, arguments.problems)
    values, slopes = sweep(mus)
    plot(mus, values, slopes, arguments.plot)
    print(
        f"at μ = 1 the period is {values[0, 0]:.4f}, with a slope of {slopes[0, 0]:.4f}; the plot is in {arguments.plot}"
    )
