"""An element of a view that reshapes or adds axes is read and written where it lies."""

import runpy

import numpy as np
import pytest
from jit_support import agree

import pir

FORMS = [
    "t[None][0, i, j] = s",
    "t[:, :, None][i, j, -1] += s",
    "t[..., None, 1:][i, 0, :2] *= s",
    "np.atleast_3d(t)[i, j, 0] += s",
    "t[None, i][0][j] = s",
    "t[:, 2:3].squeeze(1)[i] = t[j, 2] * s",
    "t[i].reshape(-1, 2)[j, 1] += s",
    "t[0, 4:].reshape(-1, 2)[j] += t[i, :2] * s",
    "t[0].reshape(-1, 2, 2)[j, :, 1] = t[i, :2] * s",
    "t[0].reshape(-1, 2)[i][1] = t[j, 0] * s",
    "t[1:].ravel()[7 * i + j] *= s",
    "t[1:, 1:].flat[7 * i + j] *= s",
    "t[i, j] += t.T.flat[7 * j + i] * x[::2, 1:].flat[i]",
]


def defined(folder, form):
    path = folder / "form.py"
    lines = ["import numpy as np", "def f(x, i, j, trips):", " t = x.copy()", " for k in range(trips):"]
    path.write_text("\n".join([*lines, "  s = t[k, k]", f"  {form}", " return t", ""]))
    return runpy.run_path(str(path))["f"]


@pytest.mark.parametrize("form", FORMS)
def test_a_trip_touches_only_its_elements(form, tmp_path):
    f, x = defined(tmp_path, form), np.random.default_rng(0).uniform(0.5, 1, (256, 256))
    jitted = pir.jit(f, check_leaks=True, threads=1)
    for i, j in [(1, 2), (-1, -2), (3, 0)]:
        np.testing.assert_array_equal(jitted(x[:12, :12], i, j, 3), f(x[:12, :12], i, j, 3))
    for i, j in [(900, 900), (-900, -900)]:
        with pytest.raises(IndexError, match="form.py:6"):
            jitted(x[:12, :12], i, j, 1)

    (exe,) = jitted.executables
    peaks = []
    for trips in (0, 3):
        jitted(x, 1, 2, trips)
        peaks.append(exe.memory_stats().peak_bytes)
    assert peaks[1] < peaks[0] + x[0].nbytes // 2


@pytest.mark.parametrize("form", FORMS[1::3])
def test_gradients(form, tmp_path):
    f, rng = defined(tmp_path, form), np.random.default_rng(1)
    x, direction = rng.uniform(0.5, 1, (2, 12, 12))

    def loss(x, trips):
        return (f(x, 1, -2, trips) ** 2).sum()

    (slope,) = pir.jit(pir.grad(loss, ["x"]), opt_level=0)(x, 3)
    expected = (loss(x + 1e-6 * direction, 3) - loss(x - 1e-6 * direction, 3)) / 2e-6
    assert (slope * direction).sum() == pytest.approx(expected, 1e-6)


def test_a_new_axis_has_one_position():
    def f(t, i):
        t[:, None][1, i, 2] = 5

    agree(f, (np.zeros((3, 3)), -1))
    with pytest.raises(IndexError):
        pir.jit(f)(np.zeros((3, 3)), 1)


def test_flat_goes_by_rows_in_an_argument_of_any_layout():
    def f(t, positions):
        for k in positions:
            t.flat[k] += k

    positions = np.array([0, 5, 11, 5], np.uint8)
    for t in (np.zeros((4, 3)).T, np.zeros((3, 8))[::-1, ::2]):
        pir.jit(f, check_leaks=True)(t, positions)
        assert t.ravel().tolist() == [0] * 5 + [10] + [0] * 5 + [11]


def test_a_shape_that_does_not_fit_fails_the_write():
    def f(t, count):
        t[1, :count].reshape(2, 2)[0, 1] = 5

    jitted = agree(f, (np.zeros((2, 6)), 4))
    with pytest.raises(ValueError, match="reshape"):
        jitted(np.zeros((2, 6)), 3)
