"""What a caller sees of a jit function's writes, and the types of its results."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_support import emulated, gpu  # noqa: F401
from jit_support import agree, assert_same

import pir
from pir.errors import InputError

LEVELS = pytest.mark.parametrize("level", [0, 2])


def jit(function, level=0, **options):
    return pir.jit(function, opt_level=level, threads=1, check_leaks=True, **options)


def python_calls(function, *args):
    """How many Python functions a call enters."""
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return events.count("call")


def accumulate(total, x):
    for i in range(1, len(x)):
        total[i] += x[i - 1]


def test_a_warm_call_writes_in_place_without_python():
    f, total, x = jit(accumulate, 2), np.zeros(100_000), np.ones(3)
    f(total, x)
    references = sys.getrefcount(total)
    assert python_calls(f, total, x) == 0 and f(total, x) is None
    assert sys.getrefcount(total) == references
    assert total[:4].tolist() == [0, 3, 3, 0]
    assert f.executables[0].memory_stats().peak_bytes < 1000


@LEVELS
def test_arguments_that_share_memory(level):
    f = jit(accumulate, level)
    for share in [
        lambda m: (m[0], m[1]),
        lambda m: (m[0], m[0]),
        lambda m: (m[0], m[2]),
        lambda m: (m[:, 0], m[:, 1]),
        lambda m: (m[:, 0], m[:, 0]),
    ] * 2:
        ours, theirs = (np.arange(16.0).reshape(4, 4) for _ in range(2))
        f(*share(ours))
        accumulate(*share(theirs))
        assert_same(ours, theirs)
    assert len(f.executables) == 4
    for pair in (ours[0, 1:], ours[0, :-1]), (ours[1], ours[:, 1]), (ours[0], ours[0, ::-1]):
        with pytest.raises(InputError, match="writes to the argument 'total', which overlaps 'x'") as caught:
            f(*pair)
        assert "total[i] +=" in caught.value.place.text
    assert_same(ours, theirs)


@LEVELS
def test_arrays_that_cannot_be_written(level):
    f, fixed = jit(accumulate, level), np.zeros(3)
    f(fixed, np.ones(1))
    fixed.flags.writeable = False
    f(fixed, np.ones(1))  # no trip, and so no write
    repeated = np.lib.stride_tricks.as_strided(np.zeros(1), (3,), (0,))
    for array, reason in (fixed, "read-only"), (repeated, "overlap each other"), (np.zeros(3, ">f8"), "swapped"):
        with pytest.raises(pir.PirError, match=reason) as caught:
            f(array, np.ones(3))
        assert "total[i] +=" in caught.value.place.text and not array.any()


def test_a_tensor_is_not_written():
    torch = pytest.importorskip("torch")
    with pytest.raises(pir.PirError, match="not an array of NumPy's"):
        jit(accumulate)(torch.zeros(3, dtype=torch.float64), np.ones(3))
    tensor = torch.ones(3, dtype=torch.float64)
    with pytest.raises(InputError, match="overlaps"):
        jit(accumulate)(tensor.numpy(), tensor)


@LEVELS
def test_arrays_in_containers_objects_and_closures(level):
    def stepper():
        seen, grid = np.zeros(2), np.arange(12.0).reshape(6, 2)

        def step(body, pair, named):
            body.x += body.v
            pair[1][0] = body.x.sum()
            named["w"] *= 2
            seen[0] += 1
            return body.x

        body = SimpleNamespace(x=grid[:, 0], v=grid[:, 1])
        return step, (body, (1, np.zeros(2)), {"w": np.ones(2)}), (seen, grid)

    (ours, given, held), (theirs, plain, expected) = stepper(), stepper()
    f = jit(ours, level)
    for _ in range(3):
        assert f(*given) is given[0].x
        theirs(*plain)
    assert_same((given[1:], held), (plain[1:], expected))
    assert len(f.executables) == 1


def test_an_argument_that_is_also_read_from_outside():
    shared, axes = np.zeros(3), np.array([1, 0])

    def f(x):
        x[0] += 1
        return shared[0]

    def g(x):
        x[:] = x[::-1].copy()
        return np.ones((2, 3)).transpose(axes)

    compiled = jit(f, 2)
    assert [compiled(x) for x in (np.zeros(3), shared, shared, np.zeros(3))] == [0, 1, 2, 2]
    assert (compiled := jit(g, 2))(np.arange(2)).shape == (3, 2)
    with pytest.raises(InputError, match="overlaps an array that the function reads from outside"):
        compiled(axes)


def checks_and_then_writes(x, y):
    if y.min() < 0:
        raise ValueError("negative")
    assert np.cumsum(y * y).max() < 100
    x *= 2
    for i in range(len(y)):
        x[i % 2] = i


def checks_the_new_value(x, y):
    new = x * y[0] * len(y)
    assert 0 < new[0] < 100
    x[:] = new


@pytest.mark.parametrize("function", [checks_and_then_writes, checks_the_new_value])
def test_a_failure_before_the_first_write_changes_nothing(function):
    compiled, x, expected = jit(function, 2), np.ones(10_000), np.ones(10_000)
    for y in -np.ones(5000), np.ones(5000):
        with pytest.raises(pir.PirError):
            compiled(x, y)
        assert (x == 1).all()
    assert_same((compiled(x, y[:3]), x), (function(expected, y[:3]), expected))
    assert function is checks_the_new_value or compiled.executables[0].memory_stats().peak_bytes < 1000


def test_in_a_program_a_written_argument_is_an_output():
    def f(x, y):
        x[1:] *= y
        return x.sum()

    x = np.ones(3)
    x.flags.writeable = False
    program = pir.jit(f).program(x, 2.0)
    assert [port.name for port in program.outputs] == ["out0", "new_x"]
    assert_same(pir.compile(program, opt_level=0).run({"x": x, "y": 2.0}), [np.array(5.0), np.array([1.0, 2, 2])])


def test_a_program_that_only_writes_keeps_its_checks():
    inputs = {"x": np.ones(3), "y": -np.ones(2)}
    with pytest.raises(pir.PirError, match="negative"):
        pir.compile(pir.jit(checks_and_then_writes).program(**inputs), opt_level=1).run(inputs)


def test_gradients_pass_through_writes_to_a_copy():
    def update(x):
        np.multiply(x, x, out=x)
        np.add.at(x.ravel(), [0, 0], x.T[1])
        return np.sum(np.log(x, out=np.zeros_like(x), where=x > 0))

    x = np.array([[1.0, 2], [0, 3]])
    (slope,) = pir.grad(lambda x: update(x.copy()), "x")(x)
    np.testing.assert_allclose(slope, [[2 / 14, 4 / 14 + 1], [0, 6 / 14 + 2 / 3]])
    with pytest.raises(pir.PirError, match="under pir.grad .* work on a copy"):
        pir.grad(update, "x")(x)


def test_on_a_gpu(gpu):  # noqa: F811
    def f(x, n):
        x.T[0] += n
        return n + 1, x.max(), [i / 2 for i in range(n)]

    agree(f, (np.ones((2, 3)), 2), device="cuda", opt_level=2)


def test_lists_and_dicts_are_changed():
    def f(items, log, arrays):
        for i in range(len(items)):
            for j in range(len(items) - 1 - i):
                if items[j] > items[j + 1]:
                    items[j], items[j + 1] = items[j + 1], items[j]
        log["least"] = items[0]
        log["inner"].append("sorted")
        del log["stale"]
        arrays.reverse()
        arrays[0][0] = 5
        return items

    items, inner, first, second = [3, 1, 2, 7, 0], [], np.ones(2), np.zeros(2)
    log, arrays = {"stale": 1.0, "inner": inner}, [first, second]
    assert jit(f)(items, log, arrays) is items
    assert_same((items, log), ([0, 1, 2, 3, 7], {"inner": ["sorted"], "least": 0}))
    assert log["inner"] is inner and arrays[0] is second and arrays[1] is first and second[0] == 5


def test_a_changed_list_is_reached_in_one_way_only():
    outer = [1]

    def f(x, y):
        x[0] = 2
        return y[0] + outer[0]

    compiled = jit(f)
    assert compiled([1], [1]) == 2
    for call in [[1]] * 2, (outer, [1]):
        with pytest.raises(InputError, match="changes the argument 'x', which the function also reaches"):
            compiled(*call)
    with pytest.raises(pir.PirError, match="which a program cannot do to a list"):
        compiled.program([1], [1])


def test_a_swapped_buffer_is_returned_itself():
    def f(u, v, n):
        for _ in range(n):
            v[:] = u + 1
            u, v = v, u
        return u

    compiled, pair = jit(f, 2), (np.zeros(2), np.zeros(2))
    assert all(compiled(*pair, n) is pair[n % 2] for n in range(4))


def numbers(x, n):
    mixed = 0 if n > 2 else x[0]
    lists = [i * 0.5 for i in range(n)], [item for item in x], [(i, x[i] > 0, i > 0) for i in range(n)]
    return n + 1, n / 2, n > 1, x.sum(), x.argmax(), x[0] > 0, np.asarray(x[0]), mixed, lists, {"half": np.float16(n)}


@LEVELS
def test_results_have_the_plain_types(level):
    x = np.arange(3, dtype=np.float32)
    agree(numbers, (x, 3), (x, 0), (x, 2), opt_level=level)


def test_a_number_can_be_a_key_and_needs_no_python():
    f = jit(lambda x: (int(x.argmax()), float(x.max()), bool(x.any()), x.min()), 2)
    x = np.array([1.0, 4.0])
    assert json.dumps({f(x)[0]: f(x)[1:]}) == '{"1": [4.0, true, 1.0]}'
    assert python_calls(f, x) == 0


@LEVELS
def test_items_have_the_plain_types(level):
    def f(x):
        for i, item in enumerate(x):
            yield i
            yield item, i / 2
            yield [item > 0]
        return len(x)

    assert_same(list(jit(f, level)(np.arange(2.0))), list(f(np.arange(2.0))))
