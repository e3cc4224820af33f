"""An input that is written in place."""

import pickle

import numpy as np
import pytest
from memory_support import program_of, repeat
from support import checked

import pir
from pir.errors import InputError, RunError

X = np.arange(6000.0).reshape(60, 100)
PAIR = [("x", "out0")]


def rows_doubled(b, x, n):
    return repeat(b, n, lambda i, v: (b.update(v, i, v[i] * 2),), x)


def doubled(x, n):
    return np.concatenate([x[:n] * 2, x[n:]])


def compiled(build, level, written=PAIR, device="cpu", **inputs):
    return checked(program_of(build, inputs, dynamic=True), level, device, written=written)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::2, 1:], lambda x: x.T, lambda x: x[::-1], lambda x: x[:0]])
def test_the_new_value_lands_in_the_callers_array(view, level):
    exe, whole, expected = compiled(rows_doubled, level, x=X, n=0), X.copy(), X.copy()
    x, n = view(whole), min(3, len(view(whole)))
    view(expected)[...] = doubled(x, n)
    assert exe.run({"x": x, "n": n})[0] is x and np.array_equal(whole, expected)


def test_no_copy_is_made_and_the_array_never_joins_the_pool():
    exe, first, second = compiled(rows_doubled, 2, x=X, n=0), X.copy(), X.copy()
    exe.run({"x": first, "n": 3})
    assert exe.memory_stats().peak_bytes < X.nbytes // 10
    exe.run({"x": second, "n": 5})
    exe.try_shrink_memory()
    assert np.array_equal(first, doubled(X, 3)) and np.array_equal(second, doubled(X, 5))


def test_the_other_outputs_are_the_callers_own(level):
    def build(b, x):
        y = x + 1
        return [y, y, y[0], x * 0 + 5]

    x = X.copy()
    new, *others = compiled(build, level, x=X).run({"x": x})
    x[...] = -1
    assert new is x and all(map(np.array_equal, others, [X + 1, X[0] + 1, X * 0 + 5]))


def test_another_value_may_have_used_the_memory(level):
    x = X.copy()
    _, other = compiled(lambda b, x, y: [y[::-1], x * 3], level, x=X, y=X).run({"x": x, "y": X})
    assert np.array_equal(x, X[::-1]) and np.array_equal(other, X * 3)


def test_two_inputs_swap(level):
    x, y = X.copy(), -X
    compiled(lambda b, x, y: [y, x], level, [("x", "out0"), ("y", "out1")], x=X, y=X).run({"x": x, "y": y})
    assert np.array_equal(x, -X) and np.array_equal(y, X)


def test_an_input_that_overlaps_is_read_as_it_was(level):
    x = np.arange(9000.0)
    compiled(lambda b, x, y: [x + y], level, x=x, y=x).run({"x": x[1:], "y": x[:-1]})
    assert np.array_equal(x[1:], 2 * np.arange(8999.0) + 1)


def test_a_failed_run_leaves_the_executable_usable(level):
    exe = compiled(rows_doubled, level, x=X, n=0)
    with pytest.raises(RunError, match="out of range"):
        exe.run({"x": X.copy(), "n": 61})
    assert np.array_equal(exe.run({"x": X.copy(), "n": 2})[0], doubled(X, 2))


@pytest.mark.parametrize(
    ("x", "found"),
    [([[1.0]], "a list"), (X.astype("f4"), "one of float32"), (np.broadcast_to(X, X.shape), "a read-only one")],
)
def test_only_a_writable_array_will_do(x, found, level):
    with pytest.raises(InputError, match=f"'x' is written in place.*not {found}"):
        compiled(rows_doubled, level, x=X, n=0).run({"x": x, "n": 1})


def test_a_new_value_of_another_shape_is_refused(level):
    with pytest.raises(InputError, match=r"'x' is written in place.*\[59, 100\]"):
        compiled(lambda b, x: [x[1:]], level, x=X).run({"x": X.copy()})


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"z": "out0"}, "no input 'z'"),
        ({"x": "out"}, "no output 'out'"),
        ({"x": "out1"}, "cannot be written into input 'x'"),
        ({"x": "out0", "y": "out0"}, "only one input"),
        (["x"], "must be a dict"),
    ],
)
def test_a_pair_that_cannot_be_is_refused(written, message):
    with pytest.raises(InputError, match=message):
        pir.compile(program_of(lambda b, x, y: [x + y, x.sum()], {"x": X, "y": X}), written=written)


def test_files_pickles_and_profiles(tmp_path):
    exe = pir.compile(program_of(rows_doubled, {"x": X, "n": 0}), written=dict(PAIR))
    exe.save(tmp_path / "p.pirc")
    for twin in pir.load_executable(tmp_path / "p.pirc"), pickle.loads(pickle.dumps(exe)):
        twin.profile({"x": (x := X.copy()), "n": 2})
        twin.run({"x": x, "n": 2})
        assert np.array_equal(x, doubled(X, 2))
