"""Cholesky factors and solves: as a loop where a matrix is small, and by LAPACK elsewhere."""

import tracemalloc

import numpy as np
import pytest
from cuda_support import emulated, gpu  # noqa: F401
from differences import assert_gradients, assert_second_gradients, mixed
from support import assert_matches, checked, run, tolerance

import pir
from pir.dialects.factorisation import INLINE_ROWS
from pir.dialects.program import Module
from pir.passes.expand import ExpandComposite

F = pir.functions
FUNCTIONS = {
    "cholesky": lambda a, y: np.linalg.cholesky(a),
    "solve": np.linalg.solve,
    "pivots": lambda a, y: np.linalg.solve(a[..., ::-1, :], y),
    "lower": lambda a, y: F.solve_triangular(a, y, lower=True),
    "upper": F.solve_triangular,
    "transposed": lambda a, y: F.solve_triangular(a.mT, y),
}
both_ways = pytest.mark.parametrize("rows", [INLINE_ROWS, INLINE_ROWS + 1], ids=["inline", "lapack"])


def system(rows, batch=(2,), dtype=np.float64):
    """The two triangles differ, so that reading the wrong one shows."""
    rng = np.random.default_rng(rows)
    a, y = rng.uniform(-1, 1, (*batch, rows, rows)) + rows * np.eye(rows), rng.normal(size=(*batch, rows, 3))
    return {"a": a.astype(dtype), "y": y.astype(dtype)}


def program_of(function, arrays):
    b = pir.Builder()
    return b.build(*function(*(b.input(name, x.dtype, x.shape) for name, x in arrays.items())))


def each(a, y):
    return [function(a, y) for function in FUNCTIONS.values()]


@both_ways
@pytest.mark.parametrize(("level", "dtype"), [(0, np.float32), (2, np.float64)])
def test_values(rows, level, dtype):
    arrays = system(rows, dtype=dtype)
    assert_matches(run(program_of(each, arrays), arrays, level), each(**arrays), **tolerance(dtype))


@both_ways
def test_only_a_large_matrix_goes_to_lapack(rows):
    module = Module.of(program_of(each, system(rows)))
    ExpandComposite(module, None).apply(module.op)
    assert [op.name for op in module.op.walk()].count("pir.lapack") == len(FUNCTIONS) * (rows > INLINE_ROWS)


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
def test_a_bad_matrix_fails_at_the_users_line(rows, name, entry, message):
    arrays = system(rows)
    exe = checked(program_of(lambda a, y: [FUNCTIONS[name](a, y)], arrays), 0)
    arrays["a"][1, 5] = entry
    with pytest.raises(pir.PirError, match=message) as caught:
        exe.run(arrays)
    assert caught.value.place.file == __file__


@pytest.mark.parametrize("rows", [3, None], ids=["inline", "lapack"])
def test_a_right_hand_side_of_one_row_is_not_stretched(rows):
    b = pir.Builder()
    program = b.build(F.solve_triangular(b.input("a", float, [rows, rows]), b.input("y", float, [None])))
    with pytest.raises(pir.PirError, match="does not suit"):
        run(program, {"a": np.eye(3), "y": [1.0]}, 0)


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


def test_on_a_gpu_lapack_is_refused_by_name(gpu):  # noqa: F811
    arrays = system(INLINE_ROWS + 1)
    with pytest.raises(pir.PirError, match="cholesky runs on a GPU only for"):
        run(program_of(lambda a, y: [np.linalg.cholesky(a)], arrays), arrays, 2, "cuda")
