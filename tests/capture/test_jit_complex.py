"""Complex numbers in jit functions, against the plain function."""

import cmath
import copy

import numpy as np
import pytest
import scipy.linalg
from complex_support import assert_close, normal
from support import is_all_native, op_names

import pir


def agree(function, *args, level=0):
    compiled = pir.jit(function, opt_level=level, check_leaks=True, threads=1)
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    got, expected = compiled(*ours), function(*theirs)
    assert types_in(got) == types_in(expected)
    assert_close([got, ours], [expected, theirs])
    return compiled


def types_in(x):
    return [*map(types_in, x)] if isinstance(x, tuple | list) else type(x)


def numbers(z, w, x, n):
    made = complex(x), complex(x, n), complex(z, w), complex(imag=x), complex(np.float32(x))
    arithmetic = z + w, x - z, z * n, z / w, n / z, z**2, z**w, x**z, z**n, -z, +z, True * z, sum([z, w, 1])
    parts = z.real, z.imag, n.real, n.imag, x.imag, z.conjugate(), x.conjugate(), np.real(z), np.conj(z), abs(z)
    return made, arithmetic, parts, z == w, z != x, bool(z), isinstance(z, complex), np.complex64(z), np.iscomplexobj(z)


def functions(z, x):
    simple = [f(z) for f in (cmath.sqrt, cmath.exp, cmath.log, cmath.log10, cmath.sin, cmath.acosh, cmath.phase)]
    tests = cmath.isnan(z), cmath.isinf(z), cmath.isfinite(z), cmath.isclose(z, z + 1e-12), cmath.isclose(z, x)
    return (
        simple,
        tests,
        cmath.sqrt(-x),
        cmath.log(z, x),
        cmath.polar(z),
        cmath.rect(x, 0.5),
        cmath.exp(1j * cmath.pi * x),
    )


def escape(c, limit):
    z, orbit = 0, []
    while abs(z) < 2 and len(orbit) < limit:
        z = z * z + c
        orbit.append(z)
    return z, orbit


def recurrence(z, w):
    out = np.zeros(z.shape, complex)
    for i in range(len(z)):
        for j in range(1, z.shape[1]):
            z[i, j] = z[i, j - 1] * w + z[i, j].conjugate()
            out[i, j] += z[i, j] if z[i, j].real > 0 else 1j
        out[i, :2] = out[i, 1:3] * z[i, :2]
        z[i], w = z[i, ::-1], w / abs(w)
    return out, z[0, 0], z[0, 0].item()


def masks(c, trips):
    z = np.zeros_like(c)
    for _ in range(trips):
        inside = abs(z) < 2
        z[inside] = z[inside] ** 2 + c[inside]
    return z


def parts(z, x):
    w = np.empty(len(x), np.complex64)
    w.real, w.imag = x, 2
    real = z.real
    z.imag[1:] *= x[1:]
    z.real = -1
    w.imag *= 3
    z += 1j
    np.imag(z)[0] = 7
    return w, real, x.real, x.imag


def halving(x):
    if len(x) == 1:
        return x
    even, odd = halving(x[::2]), halving(x[1::2]) * np.exp(-2j * np.pi * np.arange(len(x) // 2) / len(x))
    return np.concatenate([even + odd, even - odd])


def modes(a, z):
    values, vectors = scipy.linalg.eigh(a, a @ a.conj().T + np.eye(3))
    kernel = scipy.linalg.null_space(a[:2])
    return values, abs(vectors), kernel @ kernel.conj().T, scipy.linalg.lstsq(a, z)


def split_step(wave, potential, steps):
    drift = np.exp(-0.01j * np.fft.fftfreq(len(wave), 0.1) ** 2)
    for _ in range(steps):
        wave = np.fft.ifft(drift * np.fft.fft(np.exp(-1j * potential) * wave))
    return wave


CASES = [
    (numbers, 1 + 2j, -0.5 + 1j, 1.5, 3),
    (functions, 0.5 - 2j, 4.0),
    (escape, 0.3 + 0.6j, 20),
    (escape, np.complex128(1j), 3),
    (recurrence, normal(0, 3, 4), 1 + 1j),
    (recurrence, normal(0, 4, 3).T, np.complex128(2j)),
    (masks, normal(1, 4, 5) / 2, 4),
    (parts, normal(2, 3), np.arange(3.0)),
    (halving, normal(2, 8)),
    (split_step, normal(3, 14), np.arange(14.0), 3),
]


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_as_in_python(case, level):
    agree(*case, level=level)


def test_scipys_decompositions():
    agree(modes, normal(0, 3, 3), normal(1, 3))


def test_a_state_holds_them():
    state, z = pir.State({"total": np.zeros(3, complex)}), normal(0, 3)

    @pir.jit(opt_level=0)
    def add(z):
        state["total"] = state["total"] * 1j + z

    add(z), add(z)
    assert_close(state["total"], z * 1j + z)


def test_a_generator_gives_complex_items():
    def turns(z, count):
        for i in range(count):
            yield z**i, z[0]

    z = normal(0, 2)
    assert_close(list(pir.jit(turns, check_leaks=True)(z, 3)), list(turns(z, 3)))


def test_a_scalar_loop_has_no_tensors():
    def newton(x, y):
        z, trips = complex(x, y), 0
        while abs(z**3 - 1) > 1e-9:
            z, trips = z - (z**3 - 1) / (3 * z * z), trips + 1
        return trips

    (exe,) = agree(newton, -1.0, 0.5, level=2).executables
    assert is_all_native(exe) and not {"pir.concat", "pir.index", "pir.to_pairs"} & set(op_names(exe))


def test_elements_are_written_where_they_lie():
    def smooth(z):
        for i in range(1, len(z)):
            z[i][0] = (z[i, 1] + z[i - 1][0]) * 0.5j
            z[i, 1:] = z[i - 1, :2].conj()

    z = normal(0, 2000, 3)
    (exe,) = agree(smooth, z, level=2).executables
    assert exe.memory_stats().peak_bytes < z.nbytes / 10


def divide(z):
    return 1 / z


def invert(z):
    return z**-1


def logarithm(z):
    return cmath.log(z)


def order(z):
    return z < 1


def real(z):
    return float(z)


@pytest.mark.parametrize("function", [divide, invert, logarithm, order, real])
def test_what_python_raises_is_an_error_at_the_users_line(function):
    with pytest.raises((ZeroDivisionError, ValueError, TypeError)):
        function(0j)
    with pytest.raises(pir.PirError) as caught:
        pir.jit(function, opt_level=0)(0j)
    assert caught.value.place.line == function.__code__.co_firstlineno + 1
