"""Maps and `prange` loops at their edges: keywords, the places of errors, and products out of range."""

import numpy as np
import pytest

import pir
from pir.errors import InputError, PirError


def product(factors, start, out):
    for i in pir.prange(len(factors)):
        start *= factors[i]
        out[i] += i
    return start


@pytest.mark.parametrize(("factor", "start"), [(1e10, 0.0), (1e-10, np.inf), (10.0, 1e-300), (1.001, 2.0)])
def test_a_product_whose_parts_leave_the_range(factor, start):
    factors = np.ones(6000)
    factors[:500] = factor
    found, wanted = np.ones(6000), np.ones(6000)
    compiled = pir.jit(product, threads=2, check_leaks=True)
    assert compiled(factors, start, found) == pytest.approx(product(factors, start, wanted), rel=1e-10)
    np.testing.assert_array_equal(found, wanted)


def wave(x, rate=2.0, height=3):
    return np.sin(x * rate) * height


X = np.arange(3.0)


def test_a_keyword_after_the_listed_axes():
    for mapped in pir.vmap(wave, (0,)), pir.vmap(pir.jit(wave), (0,)), pir.jit(pir.vmap(wave, (0,))):
        for _ in range(2):
            np.testing.assert_allclose(mapped(X, rate=X + 1), wave(X, X + 1))
            np.testing.assert_allclose(mapped(X), wave(X))
        with pytest.raises(InputError, match="1 entries, for 2 positional"):
            mapped(X, X)


@pytest.mark.parametrize(
    "call",
    [
        lambda: pir.jit(pir.vmap(wave))(X, X[:2]),
        lambda: pir.vmap(pir.jit(wave))(X, 2.0),
        lambda: pir.grad(wave)(3),
        lambda: pir.jvp(wave, (X,), (X[:2],)),
    ],
)
def test_an_error_about_the_arguments_has_the_users_place(call):
    with pytest.raises(PirError, match=r"test_map_edges\.py:\d+"):
        call()


def counts_up(end):
    k, x = 0, 1.0
    while k != end:
        k, x = k + 1, np.sin(x)
    if end == 10_000:
        raise KeyError("after its loop")
    return x


@pytest.mark.parametrize("threads", [1, 2])
def test_a_lane_fails_though_later_ones_never_end(threads):
    compiled = pir.jit(pir.vmap(counts_up), threads=threads, check_leaks=True)
    with pytest.raises(KeyError, match="after its loop"):
        compiled(np.array([3, 10_000] + [-1] * 300))
    ends = np.array([0, 4095, 4096, 4097, 9000])
    np.testing.assert_allclose(compiled(ends), [counts_up(end) for end in ends], 1e-10)
