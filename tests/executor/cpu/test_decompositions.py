"""Decompositions against NumPy's: by LAPACK, by plain loops, by the reference kernels, and their gradients."""

import numpy as np
import pytest
from cuda_support import emulated, gpu  # noqa: F401
from differences import assert_gradients, assert_second_gradients, mixed
from memory_support import watched_pool
from support import assert_matches, checked, is_all_native, run
from threadpoolctl import threadpool_limits

import pir
from pir.api import build
from pir.executor.abi import BLAS_FUNCTIONS
from pir.executor.options import Options

L = np.linalg
SHAPES = [(1, 1), (3, 3), (6, 2), (2, 5), (17, 17), (70, 40), (20, 45), (0, 0), (3, 0), (0, 2)]


def with_signs(a, square):
    return [*L.eigh(square), *L.eigh(square, "U"), *L.svd(a), *L.svd(a, full_matrices=False)]


def unique(a, square):
    found = [*L.qr(a), *L.qr(a, "complete"), L.qr(a, "r"), L.svdvals(a), L.eigvalsh(square), *L.slogdet(square)]
    return [*found, L.det(square), L.pinv(a), *L.lstsq(a[0], a[1].sum(1)), *L.lstsq(a[0], a[1] ** 2)]


def each(a, square):
    return [*with_signs(a, square), *unique(a, square)]


def rebuilt(a, square):
    """What no choice of signs or of bases shows in."""
    (w, v), (u, s, vt), (whole_u, _, whole_vt) = L.eigh(square), L.svd(a, full_matrices=False), L.svd(a)
    products = [(v * w[..., None, :]) @ v.mT, (u * s[..., None, :]) @ vt, whole_u.mT @ whole_u, whole_vt @ whole_vt.mT]
    return [w, s, v.mT @ v, u.mT @ u, *products]


def matrices(rows, columns, dtype=np.float64):
    rng = np.random.default_rng(rows + columns)
    return {
        "a": rng.normal(size=(2, rows, columns)).astype(dtype),
        "square": rng.normal(size=(2, rows, rows)).astype(dtype),
    }


def program_of(function, arrays, dynamic=True):
    b = pir.Builder()
    inputs = [b.input(name, x.dtype, [None] * x.ndim if dynamic else x.shape) for name, x in arrays.items()]
    return b.build(*function(*inputs))


@pytest.mark.parametrize("level", [0, 2])
def test_one_program_has_numpys_values_and_signs_at_every_size(level):
    exe = checked(program_of(each, matrices(2, 2)), level, threads=2)
    assert not level or is_all_native(exe)
    for shape in SHAPES:
        arrays = matrices(*shape)
        assert_matches(exe.run(arrays), each(**arrays), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize(("shape", "dtype"), [((1, 1), np.float64), ((4, 3), np.float32)])
def test_static_shapes(shape, dtype):
    arrays = {name: x[:1] if name == "square" else x for name, x in matrices(*shape, dtype).items()}
    assert_matches(run(program_of(each, arrays, False), arrays, 2), each(**arrays), rtol=1e-4, atol=1e-5)


def test_plain_loops_serve_where_there_is_no_lapack():
    def both(a, square):
        return [*rebuilt(a, square), *unique(a, square)]

    pool = watched_pool(lambda size: True, **dict.fromkeys(BLAS_FUNCTIONS))
    exe = build(program_of(both, matrices(2, 2)), Options(threads=1, check_leaks=True, pool=pool))
    for shape in SHAPES:
        arrays = matrices(*shape)
        assert_matches(exe.run(arrays), both(**arrays), rtol=1e-8, atol=1e-9)
    for scale in 0, 1, 1e-200, 1e200:  # of rank 1 at most
        arrays = {"a": np.ones((2, 5, 3)) * scale, "square": np.ones((2, 4, 4)) * scale}
        for found, wanted in zip(exe.run(arrays), rebuilt(**arrays), strict=False):
            assert np.abs(found - wanted).max() <= 1e-13 * np.abs(wanted).max()


def smooth(a, square):
    """Of the vectors that complete a basis, only their span has a derivative."""
    count, (u, _, vt), (q, r) = min(a.shape[1:]), L.svd(a), L.qr(a, "complete")
    spans = [x[..., count:] @ x[..., count:].mT for x in (u, vt.mT, q)]
    found = [*L.eigh(square), L.eigvalsh(square, "U"), *L.svd(a, full_matrices=False), L.svdvals(a), *L.qr(a)]
    found += [L.qr(a, "r"), r, L.det(square), L.slogdet(square)[1], L.pinv(a), L.pinv(a, 0.5)]
    x, residuals, _, s = L.lstsq(a[0], a[1] ** 2)
    return [*spans, *found, x, residuals, s]


@pytest.mark.parametrize("shape", [(3, 3), (4, 2), (2, 4)])
def test_gradients(shape):
    arrays = matrices(*shape)
    program = program_of(lambda a, square: [mixed(a.builder, smooth(a, square))], arrays, False)
    assert_gradients(program, [arrays])
    if shape == (4, 2):
        assert_second_gradients(program, [arrays])


def test_gradients_where_values_repeat_or_vanish():
    def loss(a, square):
        top = L.eigh(square[0])[1][:, -1]
        found = [top * top, L.eigh(square)[0].sum(), L.det(square), L.pinv(a), L.lstsq(a[0], a[1])[0]]
        return [mixed(a.builder, [*found, L.svd(a)[1].sum()])]

    arrays = {"a": np.stack([np.eye(3, 2)] * 2), "square": np.stack([np.diag([1.0, 1, 2]), np.diag([0.0, 1, 2])])}
    assert_gradients(program_of(loss, arrays), [arrays])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_matrix_fails_at_the_users_line(bad, level):
    arrays = matrices(4, 3)
    exe = checked(program_of(lambda a, square: [L.svdvals(a), L.det(square)], arrays), level)
    with pytest.raises(pir.PirError, match="not square"):
        exe.run(arrays | {"square": arrays["a"]})
    arrays["a"][1, 2, 1] = bad
    with pytest.raises(pir.PirError, match="did not converge") as caught:
        exe.run(arrays)
    assert caught.value.place.file == __file__


def test_results_are_numpys_named_tuples_and_a_loop_around_them_is_native():
    def iterate(a, rounds):
        for _ in range(rounds):
            factors = L.qr(a)
            a = factors.R @ factors.Q * L.slogdet(a).sign
        return L.eigh(a), L.svd(a).S

    a, compiled = matrices(5, 5)["square"][0], pir.jit(iterate)
    (found, s), (wanted, values) = compiled(a, 3), iterate(a, 3)
    assert type(found) is type(wanted) and is_all_native(compiled.executables[0])
    assert_matches([*found, s], [*wanted, values])


def test_on_a_gpu(gpu):  # noqa: F811
    def some(a, square):
        return [*L.eigh(square.mT), *L.svd(a), L.qr(a, "r"), L.det(square)]

    arrays = matrices(4, 3)
    assert_matches(run(program_of(some, arrays), arrays, 0, "cuda"), some(**arrays))


def test_the_eigenvalues_of_a_large_matrix_come_in_numpys_order():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(200, 200)))[0]
    a = basis * np.linspace(0.8, 1.2, 200) @ basis.T
    with threadpool_limits(1):
        np.testing.assert_allclose(pir.jit(lambda a: np.linalg.eigvals(a))(a), np.linalg.eigvals(a), 1e-9)
