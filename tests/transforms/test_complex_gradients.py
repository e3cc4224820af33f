"""Gradients through complex numbers, against finite differences of the plain function."""

import numpy as np
import pytest
from complex_support import assert_close, normal

import pir

STEP = 1e-6
SMOOTH = (
    "sqrt exp expm1 log log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arctanh abs sign angle".split()
)


def weighed(*parts):
    """A loss in which the two parts of each element have slopes of their own."""
    total = 0.0
    for part in parts:
        flat = np.ravel(part)
        total = total + np.sum(np.sin(flat.real + np.arange(len(flat))) + np.cos(0.7 * flat.imag + 1))
    return total


def elementwise(z, x):
    return weighed(*[getattr(np, name)(z) for name in SMOOTH], np.arccosh(z + 2), z / (z * z + 1j), z / x, x / z)


def powers(z, x):
    return weighed(z**z, z**3, z**-2, z**1.5, z ** (x - x + 2), (z + 1j) ** (z - z[0, 0] + 2), 2**z)


def algebra(z, x):
    a = z + 3 * np.eye(3)
    factor = np.linalg.cholesky(a @ a.conj().T)
    return weighed(np.linalg.solve(a, x), factor, np.linalg.norm(z), np.prod(z, 0), np.var(z), np.vdot(z, z @ x))


def spectra(z, x):
    return weighed(np.fft.fft2(z), np.fft.irfft(z, 5), np.fft.rfft(x, 4, 0, "ortho"), np.fft.hfft(z), np.fft.ifft(x))


def looped(z, x):
    z, w, seen = z.copy(), 0j, []
    for i in range(len(z)):
        w = w * 0.5j + z[i, i] * x[i, 0]
        z[i, 0] = w if w.real > 0.11 else -w
        z[-1] = np.fft.ifft(z[i]) * w
        seen.append(w)
    z.imag[1] = x[0]
    return weighed(z, np.array(seen))


def differences(loss, arguments, name):
    """dL/dx + 1j dL/dy."""
    gradient = np.zeros_like(arguments[name])
    for index in np.ndindex(gradient.shape):
        for unit in (1, 1j) if np.iscomplexobj(gradient) else (1,):
            step = np.zeros_like(gradient)
            step[index] = STEP * unit
            up, down = (loss(**arguments | {name: arguments[name] + sign * step}) for sign in (1, -1))
            gradient[index] += unit * (up - down) / (2 * STEP)
    return gradient


ON_THE_AXES = np.array([[0.3, 0.9, 0.5], [0.4j, -0.6j, 0.8j], [0.5 + 0.5j, 0.5 - 0.5j, 0.6 + 0.8j]])


@pytest.mark.parametrize("loss", [elementwise, powers, algebra, spectra, looped])
def test_against_differences(loss):
    gradients = pir.grad(pir.jit(loss, opt_level=0, check_leaks=True), ["z", "x"])
    for z in normal(0, 3, 3) / 3 + 0.7, ON_THE_AXES:
        arguments = {"z": z, "x": normal(1, 3, 3).real / 4 + 1}
        for name, gradient in zip(arguments, gradients(**arguments), strict=True):
            assert gradient.dtype == arguments[name].dtype
            np.testing.assert_allclose(gradient, differences(loss, arguments, name), 1e-5, 1e-6, err_msg=name)


def test_a_complex_weight_trains():
    b, target = pir.Builder(), normal(0, 4)
    w = b.weight("w", np.zeros(4, complex))
    program = b.build(np.sum(abs(w - b.input("target", "complex128", [4])) ** 2))
    assert_close(pir.grad(program, program.weights)(target=target), [-2 * target])


def test_second_derivatives_and_rules_of_ones_own():
    @pir.custom_gradient(lambda g, out, z: [1j * g])
    def turned(z):
        return z

    def cubic(z):
        return np.sum((turned(z) + z**3 + pir.stop_gradient(z)).real)

    def slope(z):
        return np.sum(pir.grad(cubic, "z")(z)[0].real)

    z = normal(0, 3)
    assert_close(pir.grad(cubic, "z")(z), [np.conj(3 * z * z) + 1j])
    assert_close(pir.grad(slope, "z")(z), [np.conj(6 * z)])


def test_through_a_recursion():
    def power(z, n):
        return z if n == 1 else z * power(z, n - 1)

    def loss(z, n):
        return abs(power(z, n)) ** 2

    @pir.jit(opt_level=0)
    def both(z, n):
        return pir.grad(loss, "z")(z, n)[0], pir.grad(loss, "z")(z, 1)[0], power(z, n)

    assert_close(both(1 + 1j, 3), [24 + 24j, 2 + 2j, -2 + 2j])


def test_a_loss_must_be_real():
    with pytest.raises(pir.PirError, match="must be floating-point"):
        pir.grad(lambda z: z.sum(), "z")(normal(0, 2))
