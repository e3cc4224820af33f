"""Decompositions of complex matrices, against NumPy."""

import numpy as np
from complex_support import assert_close, normal
from support import checked

import pir


def executable(function, like, level=0, dynamic=True):
    b = pir.Builder()
    return checked(b.build(*function(b.input("a", like.dtype, [None] * like.ndim if dynamic else like.shape))), level)


def of_squares(a):
    values = np.linalg.eigvalsh(a, "U"), np.linalg.det(a), *np.linalg.slogdet(a), np.linalg.pinv(a, hermitian=False)
    w, v = np.linalg.eigh(a)
    return *values, w, (v * w[..., None, :]) @ v.conj().mT, v.conj().mT @ v, v[..., 0, :].imag


def of_any_shape(a):
    (u, s, vh), full = np.linalg.svd(a, full_matrices=False), np.linalg.svd(a)
    rebuilt = (u * s[..., None, :]) @ vh, u.conj().mT @ u, full.U.conj().mT @ full.U, full.Vh @ full.Vh.conj().mT
    return s, *rebuilt, np.linalg.svdvals(a), *np.linalg.qr(a), *np.linalg.qr(a, "complete"), np.linalg.pinv(a, 1e-10)


def test_square_matrices():
    exe = executable(of_squares, normal(0, 1, 1))
    ladder = np.diag([1.0, 2, 3]) + np.diag([1j, 0], -1)
    for a in normal(0, 4, 4), normal(1, 1, 1), ladder, np.eye(3) + 0j, np.array([[1, 1j], [1j, -1]]):
        with np.errstate(all="ignore"):
            assert_close(exe.run({"a": a}), of_squares(a))


def test_tall_and_wide_matrices():
    exe = executable(of_any_shape, normal(0, 1, 1))
    for a in (
        normal(0, 5, 3),
        normal(1, 2, 4),
        normal(2, 1, 1),
        np.triu(normal(3, 3, 3).real) + 0j,
        np.eye(3, 2, 1) * 1j,
    ):
        assert_close(exe.run({"a": a}), of_any_shape(a))


def test_stacks_in_single_precision():
    def function(a):
        return *of_squares(a), *of_any_shape(a[..., :2])

    a = normal(0, 2, 3, 3, dtype="complex64") + 3 * np.eye(3, dtype="complex64")
    assert_close(executable(function, a, dynamic=False).run({"a": a}), function(a))


def test_vectors_have_numpys_phases():
    def function(a):
        return *np.linalg.eigh(a), *np.linalg.svd(a), *np.linalg.lstsq(a[:, :2], a[:, 3])

    a = normal(0, 5, 5)
    assert_close(executable(function, a).run({"a": a}), function(a))


def losses(a):
    (w, v), (u, s, vh), (q, r) = np.linalg.eigh(a), np.linalg.svd(a + np.tri(3)[::-1] * 1j), np.linalg.qr(a)
    propagator, polar = (v * np.exp(1j * w)) @ v.conj().T, u @ vh
    parts = propagator, polar, s, q @ r, np.linalg.pinv(a), np.linalg.det(a), np.linalg.slogdet(a).sign
    return sum(np.sum(np.sin(x.real + 1) + np.cos(x.imag + 2 * np.arange(3))) for x in parts)


def test_gradients():
    b, direction = pir.Builder(), normal(1, 3, 3)
    exe = checked(pir.grad(b.build(losses(b.input("a", "complex128", [3, 3]))), "a"), 0)
    for a in normal(0, 3, 3), np.diag([1.0, 2, 4]) + 0j:
        slope = (losses(a + 1e-6 * direction) - losses(a - 1e-6 * direction)) / 2e-6
        np.testing.assert_allclose(np.vdot(exe.run({"a": a})[0], direction).real, slope, 1e-6)
