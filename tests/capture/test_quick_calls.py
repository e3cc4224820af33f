"""A warm call of a jit function runs in generated code, and gives what Python's own path would."""

import sys
import types
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pir
from pir.errors import InputError, RunError

X = np.arange(4.0)
Pair = namedtuple("Pair", "low high")


def python_calls(action):
    """The names of the Python functions that `action` enters, and what it gives."""
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        result = action()
    finally:
        sys.setprofile(None)
    return names[1:], result


def axpy(a, x, y=1.0):
    return a * x + y


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((2.0, X, X), {}),
        ((2, X), {}),
        ((True, X[::2]), {}),
        ((np.float32(2),), {"y": 3, "x": X}),
        ((), {"x": X, "a": X}),
    ],
)
def test_a_warm_call_enters_no_python(args, kwargs):
    f = pir.jit(axpy)
    f(*args, **kwargs)
    names, result = python_calls(lambda: f(*args, **kwargs))
    assert names == [] and np.array_equal(result, axpy(*args, **kwargs))


def test_calls_of_many_kinds_take_turns():
    f = pir.jit(axpy)
    calls = [
        ((2.0, X), {}),
        ((2.0, X.astype("f4")), {}),
        ((np.float64(2), X.astype("f4")), {}),
        ((2, X.astype(">f8")), {}),
        ((2, X.reshape(2, 2).T), {}),
        ((2, np.arange(3).astype(np.longlong)), {}),
        ((3,), {"x": 5, "y": 7}),
        ((3,), {"y": 5, "x": 7}),
        ((np.array(3), X, X[:1]), {}),
    ]
    for args, kwargs in calls * 3:
        found, expected = f(*args, **kwargs), np.asarray(axpy(*args, **kwargs))
        assert np.asarray(found).dtype == expected.dtype and np.array_equal(found, expected)
    with pytest.raises(InputError, match="64 bits"):
        f(2**70, x=5, y=7)


def test_containers_and_objects_are_checked_part_by_part():
    def total(pair, params, layer, mode):
        y = (pair.high - pair.low) * params["w"][0] + params["b"] + layer.bias
        return {"y": -y if mode == "negative" else y}, y.sum()

    f, layer = pir.jit(total), types.SimpleNamespace(bias=np.ones(4))
    calls = [
        (Pair(X, 2 * X), {"w": [X, X], "b": 1.0}, layer, "plain"),
        (Pair(X, 2 * X), {"b": 5.0, "w": [X + 1, X]}, layer, "plain"),
        (Pair(1.0, X), {"w": [X], "b": 1.0}, types.SimpleNamespace(bias=X), "".join(["nega", "tive"])),
    ]
    for args in calls * 3:
        layer.bias = layer.bias + 1
        (found, found_sum), (expected, expected_sum) = f(*args), total(*args)
        assert np.array_equal(found["y"], expected["y"]) and found_sum == expected_sum


def test_a_warm_call_sees_what_has_changed_outside():
    scale, shift = 2.0, np.zeros(4)

    def affine(x):
        return x * scale + shift

    f = pir.jit(affine)
    for step in range(6):
        assert np.array_equal(f(X), affine(X)) and np.array_equal(f(X), affine(X))
        shift += 1
        scale, shift = scale + step % 2, shift[: 4 if step < 3 else 1].copy()


def test_a_warm_call_sees_a_weight_that_was_replaced():
    b = pir.Builder()
    model = b.build(b.input("x", "float64", [4]) * b.weight("w", np.full(4, 2.0)))
    f = pir.jit(lambda x: model(x=x)[0])
    f(X), f(X)
    f.executables[0].weights["w"] = np.full(4, 3.0)
    assert np.array_equal(f(X), 3 * X)


def test_a_warm_call_fails_at_the_users_line_and_leaves_the_function_usable():
    f = pir.jit(lambda x, i: (x * 2)[i:][0])
    assert f(X, 1) == f(X, 1) == 2
    with pytest.raises(RunError, match="test_quick_calls.py"):
        f(X, 9)
    assert f.executables[0].memory_stats().live_bytes == 0 and python_calls(lambda: f(X, 2)) == ([], 4)


def test_a_warm_function_still_becomes_part_of_a_program():
    inner = pir.jit(lambda: X.sum())
    inner(), inner()
    assert pir.jit(lambda x: x + inner())(1.0) == 7


def test_warm_calls_keep_no_reference_and_threads_share_them():
    f, x = pir.jit(axpy), X.copy()
    f(2.0, x, y=x)
    count = sys.getrefcount(x)
    with ThreadPoolExecutor(4) as threads:
        assert [*threads.map(lambda a: f(float(a), x, y=x)[1], range(2000))] == [*range(1, 2001)]
    assert sys.getrefcount(x) == count


def test_a_dropped_function_is_freed_and_its_call_lives_on():
    f = pir.jit(axpy)
    f(2.0, X)
    call, executable = f.__call__, weakref.ref(f.executables[0])
    del f
    assert np.array_equal(call(2.0, X), 2 * X + 1) and call(2, 3) == 7
    del call
    assert executable() is None


def test_a_warm_call_reads_classes_without_python_and_sees_them_change():
    class Base:
        def scaled(self, x):
            return x * 2

    class Layer(Base):
        @property
        def bias(self):
            return 1.0

    f, layer = pir.jit(lambda layer, pair: layer.scaled(pair.low) + layer.bias), Layer()
    pair = Pair(X, X)
    f(layer, pair)
    names, result = python_calls(lambda: f(layer, pair))
    assert names == [] and np.array_equal(result, 2 * X + 1)
    Base.scaled = lambda self, x: x * 3
    assert np.array_equal(f(layer, pair), 3 * X + 1)
    Layer.bias = property(lambda self: 5.0)
    assert np.array_equal(f(layer, pair), 3 * X + 5)


@pytest.mark.parametrize(
    ("function", "most_calls"),
    [
        (lambda x: (x,), 0),
        (lambda x: [x, x + 1], 0),
        (lambda x: Pair(x, x + 1), 0),
        (lambda x: {"a": x, "b": x + 1}, 1),
        (lambda x: ({"a": x}, [None, Pair(x + 1, "b")], (), {}), 14),
    ],
)
def test_a_warm_result_has_the_plain_functions_containers(function, most_calls):
    f = pir.jit(function)
    f(X)
    names, result = python_calls(lambda: f(X))
    assert repr(result) == repr(function(X)) and len(names) <= most_calls
