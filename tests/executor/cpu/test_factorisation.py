"""Cholesky factors and solves: by native loops where a matrix is small, by LAPACK elsewhere, and by their definitions."""

import tracemalloc

import numpy as np
import pytest
from cuda_support import emulated, gpu  # noqa: F401
from differences import assert_gradients, assert_second_gradients, mixed
from memory_support import watched_pool
from support import assert_matches, checked, is_all_native, run, tolerance
from threadpoolctl import threadpool_info

import pir
from pir.api import build
from pir.executor.abi import BLAS_FUNCTIONS
from pir.executor.compile.cpu.kernels.systems import BLOCK_COLUMNS, INLINE_ROWS
from pir.executor.options import Options

F = pir.functions
FUNCTIONS = {
    "cholesky": lambda a, y: np.linalg.cholesky(a),
    "solve": np.linalg.solve,
    "pivots": lambda a, y: np.linalg.solve(a[..., ::-1, :], y),
    "lower": lambda a, y: F.solve_triangular(a, y, lower=True),
    "upper": F.solve_triangular,
    "transposed": lambda a, y: F.solve_triangular(a.mT, y),
    "reversed": lambda a, y: F.solve_triangular(a[..., ::-1, ::-1], y),
}
both_ways = pytest.mark.parametrize("rows", [INLINE_ROWS, INLINE_ROWS + 1], ids=["inline", "lapack"])


def system(rows, batch=(2,), dtype=np.float64, columns=3):
    """The two triangles differ, so that reading the wrong one shows."""
    rng = np.random.default_rng(rows)
    a, y = rng.uniform(-1, 1, (*batch, rows, rows)) + rows * np.eye(rows), rng.normal(size=(*batch, rows, columns))
    return {"a": a.astype(dtype), "y": y.astype(dtype)}


def program_of(function, arrays, dynamic=False):
    b = pir.Builder()
    inputs = [b.input(name, x.dtype, [None] * x.ndim if dynamic else x.shape) for name, x in arrays.items()]
    return b.build(*function(*inputs))


def each(a, y):
    return [function(a, y) for function in FUNCTIONS.values()]


@both_ways
@pytest.mark.parametrize(("level", "dtype"), [(0, np.float32), (1, np.float32), (2, np.float64)])
def test_values(rows, level, dtype):
    arrays = system(rows, dtype=dtype)
    assert_matches(run(program_of(each, arrays), arrays, level), each(**arrays), **tolerance(dtype))


@pytest.mark.parametrize(("dtype", "has_library"), [(np.float32, True), (np.float64, True), (np.float64, False)])
def test_one_native_function_serves_every_size(dtype, has_library):
    pool = watched_pool(lambda size: True, **({} if has_library else dict.fromkeys(BLAS_FUNCTIONS)))
    exe = build(program_of(each, system(2, dtype=dtype), True), Options(threads=2, check_leaks=True, pool=pool))
    assert is_all_native(exe)
    counts = [library["num_threads"] for library in threadpool_info()]
    for rows, columns in (1, 1), (3, 0), (0, 2), (9, 2 * BLOCK_COLUMNS + 9), (40, 1), (70, BLOCK_COLUMNS + 1):
        arrays = system(rows, (3,), dtype, columns)
        assert_matches(exe.run(arrays), each(**arrays), **tolerance(dtype))
    assert [library["num_threads"] for library in threadpool_info()] == counts


@both_ways
def test_only_a_large_matrix_needs_the_library(rows):
    code = checked(program_of(each, system(rows)))._compiled.artifact.code
    assert bool(code.blas_functions) == (rows > INLINE_ROWS)


def test_a_kalman_filter_and_its_gradient_stay_native():
    b, rng = pir.Builder(), np.random.default_rng(0)
    seen, f, h = b.input("seen", float, [None, None]), b.input("f", float, [None, None]), rng.normal(size=(2, 3))

    def step(t, mean, spread, loss):
        mean, spread = f @ mean, f @ spread @ f.T + np.eye(3)
        error, covariance = seen[t] - h @ mean, h @ spread @ h.T + np.eye(2)
        gain, factor = np.linalg.solve(covariance, h @ spread).T, np.linalg.cholesky(covariance)
        loss += np.sum(F.solve_triangular(factor, error, lower=True) ** 2) / 2 + np.log(np.diag(factor)).sum()
        return t + 1, mean + gain @ error, spread - gain @ h @ spread, loss

    program = b.build(b.while_(lambda t, *_: t < b.dim(seen, 0), step, (0, np.zeros(3), np.eye(3), np.float64(0)))[3])
    arrays, slope = (
        {"seen": rng.normal(size=(4, 2)), "f": rng.normal(size=(3, 3)) / 3},
        pir.value_and_grad(program, ["f"]),
    )
    assert is_all_native(exe := checked(slope, threads=1))
    assert_matches(exe.run(arrays), run(slope, arrays, 0))


def test_first_and_second_gradients_by_lapack():
    arrays = system(INLINE_ROWS + 1)
    program = program_of(lambda a, y: [mixed(a.builder, each(a, y))], arrays)
    assert_gradients(program, [arrays])
    assert_second_gradients(program, [arrays])


@both_ways
@pytest.mark.parametrize(
    ("name", "entry", "message"),
    [
        ("cholesky", 0, "not positive definite"),
        ("cholesky", np.nan, "not positive definite"),
        ("solve", 0, "singular"),
        ("lower", 0, "singular"),
        ("upper", 0, "singular"),
    ],
)
def test_a_bad_matrix_fails_at_the_users_line(rows, name, entry, message, level):
    arrays = system(rows)
    exe = checked(program_of(lambda a, y: [FUNCTIONS[name](a, y)], arrays, True), level)
    arrays["a"][1, 5] = entry
    with pytest.raises(pir.PirError, match=message) as caught:
        exe.run(arrays)
    assert caught.value.place.file == __file__


def assert_not_stretched(level, device):
    b = pir.Builder()
    program = b.build(F.solve_triangular(b.input("a", float, [None, None]), b.input("y", float, [None])))
    with pytest.raises(pir.PirError, match="does not suit"):
        run(program, {"a": np.eye(3), "y": [1.0]}, level, device)


def test_a_right_hand_side_of_one_row_is_not_stretched(level):
    assert_not_stretched(level, "cpu")


def test_a_gradient_keeps_a_few_matrices_and_the_pool_sees_them():
    arrays = system(200, ())
    exe = checked(pir.grad(program_of(lambda a, y: [sum(x.sum() for x in each(a, y))], arrays), ["a"]), 0)
    exe.run(arrays)
    exe.try_shrink_memory()
    tracemalloc.start()
    try:
        exe.run(arrays)
        _, traced = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    matrix = arrays["a"].nbytes
    assert traced - matrix < exe.memory_stats().peak_bytes < 10 * matrix


def test_a_compiled_file_calls_lapack(tmp_path):
    arrays = system(INLINE_ROWS + 1)
    pir.compile(program_of(each, arrays)).save(tmp_path / "f.pirc")
    assert_matches(pir.load_executable(tmp_path / "f.pirc").run(arrays), each(**arrays))


def test_on_a_gpu(gpu):  # noqa: F811
    def three(a, y):
        return [FUNCTIONS[name](a, y) for name in ("cholesky", "pivots", "lower")]

    arrays = system(5)
    assert_matches(run(program_of(three, arrays, True), arrays, 0, "cuda"), three(**arrays))
    arrays = system(0)
    assert_matches(run(program_of(each, arrays), arrays, 0, "cuda"), each(**arrays))
    assert_not_stretched(0, "cuda")
