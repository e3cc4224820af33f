"""The functions that kernels compute on whole vectors: their errors, their exact cases and their special values."""

import numpy as np
import pytest
from support import run

import pir
from pir.dialects.base import OPS
from pir.executor.compile.cpu.target import compiling_for, target

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UNARY = "sin cos tan asin acos atan sinh cosh asinh acosh atanh log log2 log10 log1p expm1 cbrt".split()
BINARY = ["pow", "atan2"]
EDGES = [0, np.inf, np.nan, 1, 0.5, 2, 3, 1e-40, 1e-310, 88.5, 89.2, 709.5, 710.3, 3e38, 1.7e308, np.pi, np.pi / 2]


def numbers(dtype, seed):
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    sizes = [2 ** rng.uniform(info.minexp - 20, info.maxexp, 3000), 2 ** rng.uniform(-12, 40, 3000), np.arange(40)]
    sizes += [rng.uniform(0, most, 5000) for most in (1, 4, 750)]
    sizes += [1 + sign * 2 ** -rng.uniform(0, 53, 500) for sign in (-1, 1)] + [np.arange(1000) ** 2 * np.pi / 2]
    edges = np.array([*EDGES, *np.negative(EDGES)])
    pairs = np.repeat(edges, len(edges)) if seed else np.tile(edges, len(edges))
    spread = rng.permutation(np.concatenate(sizes))
    return np.concatenate([pairs, spread * rng.choice([-1, 1], len(spread))]).astype(dtype)


def computed(names, x, y):
    b = pir.Builder()
    values = [b.input(name, x.dtype, [None]) for name in "xy"]
    return run(b.build(*(b.emit(OPS[f"pir.{n}"], *values[: 1 + (n in BINARY)]) for n in names)), {"x": x, "y": y})


@pytest.mark.parametrize("without", ["nothing", "avx512"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_errors_and_special_values(dtype, without):
    x, y = numbers(dtype, 0), numbers(dtype, 1)
    with compiling_for(target()._replace(features=frozenset(n for n in target().features if without not in n))):
        results = computed(UNARY + BINARY, x, y)
    wide = [z.astype(np.longdouble) for z in (x, y)]
    is_exact = np.finfo(np.longdouble).eps < np.finfo(dtype).eps  # or else the reference is a unit or two off itself
    for name, found in zip(UNARY + BINARY, results, strict=True):
        exact = getattr(np, name)(*wide[: 1 + (name in BINARY)])
        rounded = exact.astype(dtype)
        is_plain = np.isfinite(rounded) & (exact != 0)
        np.testing.assert_array_equal(found[~is_plain], rounded[~is_plain], name)
        assert (np.signbit(found) == np.signbit(rounded))[rounded == 0].all(), name
        errors = np.abs(found - exact)[is_plain] / np.spacing(np.abs(rounded[is_plain]))
        assert errors.max() <= (1 if name == "pow" else 3.5) + (0 if is_exact else 1.5), name


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_results_are_exact(dtype):
    reach = 37 if dtype == np.float32 else 307
    k = np.arange(-reach, reach + 1).astype(dtype)
    tens = np.array([float(f"1e{int(n)}") for n in k], dtype)
    np.testing.assert_array_equal(computed(["log10"], tens, k)[0], k)
    np.testing.assert_array_equal(computed(["log2"], np.ldexp(dtype(1), k.astype(int)), k)[0], k)
    np.testing.assert_array_equal(computed(["cbrt"], k * k * k, k)[0], k)
    cases = [(m, n, m**n) for m in range(-300, 300) for n in range(54) if abs(m) ** n < 1 / np.finfo(dtype).eps]
    cases += [(m * m, 1.5, m**3) for m in range(200)] + [(2, n, 2.0**n) for n in range(-149, 128)]
    x, y, powers = np.array(cases, dtype).T
    np.testing.assert_array_equal(computed(["pow"], x, y)[0], powers)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_of_two(dtype):
    b, x = pir.Builder(), numbers(dtype, 0)
    (found,) = run(b.build(np.exp2(b.input("x", dtype, [None]))), {"x": x})
    expected, is_whole = np.exp2(x.astype(np.longdouble)).astype(dtype), x == np.floor(x)
    np.testing.assert_array_equal(found[is_whole], expected[is_whole])
    np.testing.assert_allclose(found, expected, 2 * np.finfo(dtype).eps, np.finfo(dtype).smallest_subnormal)


def test_a_result_does_not_depend_on_its_neighbours():
    x, y = numbers(np.float64, 0), numbers(np.float64, 1)
    whole = computed(["sin", "pow"], x, y)
    for start in range(2000, 2028, 7):
        part = slice(start, start + 7)
        np.testing.assert_array_equal(computed(["sin", "pow"], x[part], y[part]), [z[part] for z in whole])
