"""No level of optimisation changes a result by more than rounding: infinities, NaN, zeros and tiny numbers all stay."""

import numpy as np
import pytest
from cuda_support import emulated, gpu  # noqa: F401
from support import assert_matches, run

import pir

# ruff: noqa: F811

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def outputs_of(function, *arrays, level, dynamic=False, **options):
    b = pir.Builder()
    inputs = {f"x{i}": x for i, x in enumerate(arrays)}
    values = [b.input(name, x.dtype, [None] * x.ndim if dynamic else x.shape) for name, x in inputs.items()]
    return run(b.build(*function(*values)), inputs, level, **options)


def assert_as_numpy(function, *arrays, rtol=0, **options):
    for actual, expected in zip(outputs_of(function, *arrays, **options), function(*arrays), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=rtol, strict=True)
        zero = expected == 0
        np.testing.assert_array_equal(np.signbit(actual)[zero], np.signbit(expected)[zero], "the sign of 0")


def test_subnormal_weights_count(level):
    w = np.full((64, 64), 1e-39, np.float32)
    w[:, 0] = 1
    p = np.eye(2, 64, dtype=np.float32)
    assert_as_numpy(lambda p, x: [np.log(p @ w), x @ w, (p * 0) @ w + w[0]], p, p * 1e30, level=level, rtol=1e-6)


def test_a_scale_after_a_product_stays_after_it(level):
    def function(x):
        return [np.floor(x @ w / scales), x @ (w * 1e-36) * (scales * 1e-9), x @ w * -scales]

    w, scales = np.float32([[1, 1, 1]]).repeat(2, 0), np.float32([41, 47, 55])
    assert_as_numpy(function, np.float32([[41, 0], [40, 7], [1, -1], [1e30, 0]]), level=level, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_powers_of_a_half_at_minus_infinity_and_minus_zero(dtype, level):
    def function(x, half, halves):
        return [x**0.5, np.power(x, 0.5), np.power(x, half), np.power(x, halves), np.float_power(x, halves)]

    x = np.array([-np.inf, -0.0, 0, 4, np.inf, -1, np.nan], dtype)
    assert_as_numpy(function, x, np.array(0.5, dtype), np.full_like(x, 0.5), level=level)


def test_a_sum_of_one_term_is_never_minus_zero(level):
    x, y = np.float32([[-1], [0], [2]]), np.float32([[0, -0.0, 3]])
    assert_as_numpy(lambda x, y: [x @ y, y.sum(0), y[0, 1:2].sum()], x, y, level=level)


def products(x, y):
    return [np.prod(x), np.prod(y), np.prod(y, 1), np.prod(y.T, 0), np.prod(y[:, :2], 0), np.prod(x * 1) * x.max()]


FACTORS = np.tile([8.0, 0.125], 20_000), np.tile([1e30, 1e-30], (3, 301))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_go_in_numpys_order(dtype, dynamic, level):
    def function(x, y):
        return [*products(x, y), np.cumprod(x), np.cumprod(y, 1)]

    assert_as_numpy(function, *(x.astype(dtype) for x in FACTORS), level=level, dynamic=dynamic, threads=2)


def test_products_go_in_numpys_order_on_a_gpu(gpu):
    assert_as_numpy(products, *FACTORS, level=2, device="cuda")


def updated(x, key, update):
    if isinstance(x, pir.Value):
        return x.builder.update(x, key, update)
    x = x.copy()
    x[key] = update
    return x


def test_the_last_update_of_a_position_wins_on_a_gpu(gpu):
    def function(x, i, j, y):
        return [updated(x, np.s_[:, i, j], y), updated(x, np.s_[i[0]], y[0, 0, :, None, None])]

    rng = np.random.default_rng(0)
    i, j = rng.integers(-3, 3, (2, 300)), rng.integers(-4, 4, 300)
    assert_as_numpy(function, rng.random((3, 3, 4, 2)), i, j, rng.random((3, 2, 300, 2)), level=2, device="cuda")


def test_python_integers_past_a_dtype_are_no_bounds():
    def clipped(x, low, high):
        return np.clip(x, low, high)

    jitted = pir.jit(clipped, threads=1)
    for dtype in (np.uint8, np.int8, np.uint64):
        for bounds in (-5, 300), (3, 100), (-200, 7), (300.0, 256):
            x = np.array([0, 7, 127], dtype)
            assert_matches(jitted(x, *bounds), clipped(x, *bounds))


def test_isin_compares_signed_with_unsigned_exactly(level):
    signed, unsigned = np.int64([2**62 + 1, 5, -1, 2**63 - 1]), np.uint64([2**62 + 2, 5, 2**64 - 1, 2**63])
    b = pir.Builder()
    x, y = b.input("x", np.int64, [4]), b.input("y", np.uint64, [4])
    found = run(
        b.build(np.isin(x, y), np.isin(y, x), np.isin(y, x.astype(np.int8))), {"x": signed, "y": unsigned}, level
    )
    assert np.array(found).tolist() == [[False, True, False, False]] * 3
