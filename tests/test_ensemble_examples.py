"""The examples of `pir.vmap` give the right answers, and draw their plots."""

import runpy

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from support import ROOT

pytest.importorskip("matplotlib")


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_nuts_chains(tmp_path):
    nuts = example("nuts_chains")
    points, depths = nuts["sample"](32, 1000)
    assert points.shape == (32, 1000, 2) and len(np.unique(depths)) > 3
    np.testing.assert_allclose(points.mean((0, 1)), [0, 0], atol=0.1)
    np.testing.assert_allclose(points.std((0, 1)), [1, 1.5], atol=0.1)
    nuts["plot"](points, depths, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def last_cycle(mu):
    def peak(t, y):
        return y[1]

    peak.direction = -1
    field = lambda t, y: [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]  # noqa: E731
    found = solve_ivp(field, (0, 20 + 6 * mu), [2, -1e-12], "DOP853", events=peak, rtol=1e-11, atol=1e-11)
    return np.array([found.t_events[0][2] - found.t_events[0][1], found.y_events[0][2, 0]])


def test_ode_sweep(tmp_path):
    ode, mus = example("ode_sweep"), np.array([1.0, 3.0, 35.0])
    values, slopes = ode["sweep"](mus)
    np.testing.assert_allclose(values, [last_cycle(mu) for mu in mus], 1e-6)
    np.testing.assert_allclose(
        slopes, [(last_cycle(mu + 1e-3) - last_cycle(mu - 1e-3)) / 2e-3 for mu in mus], atol=1e-4
    )
    ode["plot"](mus, values, slopes, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
