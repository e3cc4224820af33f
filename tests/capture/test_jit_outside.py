"""What a jit function reads from outside is never stale, and an equal object needs no new compilation."""

import abc
import dataclasses
import functools
import gc
import tracemalloc
import types
import weakref
from unittest import mock

import numpy as np
import pytest
from jit_support import agree, assert_same

import pir

QUICK = {"opt_level": 0, "threads": 1}
X = np.array([1.0, -2.0])


def test_an_array_is_read_anew_by_each_call_whatever_its_flags():
    w = np.ones(2)
    held = types.SimpleNamespace(layers=[{"w": np.ones(2)}])

    def f(x, bias=np.zeros(2)):  # noqa: B008
        return x * w + held.layers[0]["w"] + bias

    w.flags.writeable = False
    compiled = agree(f, X)
    (first,) = compiled.executables
    w.flags.writeable = True
    w[:] = 7
    w.flags.writeable = False
    held.layers = [{"w": X * 3}]
    f.__defaults__[0][:] = 5
    assert_same(compiled(X), f(X))
    assert compiled.executables == [first]


def test_an_array_may_change_its_shape_and_dtype():
    w = np.ones(2)
    compiled, seen = pir.jit(lambda: w.sum() * len(w), **QUICK), set()
    for w in (np.ones(2), np.ones(3), np.ones(4), np.ones(5)):
        assert compiled() == len(w) ** 2
        seen |= set(compiled.executables)
    assert len(seen) == 2
    w = np.ones((2, 2), np.int8)
    assert_same(compiled(), np.int64(8))


@pytest.mark.parametrize(
    "view",
    [lambda a: a, lambda a: a.T, lambda a: a[:, :-1], lambda a: a[1::2, 3::5].T, lambda a: a[::-1], lambda a: a[:, 2]],
    ids=["whole", "transposed", "columns", "steps", "reversed", "one column"],
)
def test_a_large_array_is_not_copied(view):
    table = view(np.arange(1e6).reshape(1000, 1000))
    f = agree(lambda i: table[i], 3, memory_limit="64KiB" if table.ndim > 1 else "4KiB")
    table[5] = -1
    tracemalloc.start()
    try:
        assert_same(f(5), table[5])
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


def test_a_generator_copies_only_what_can_be_written():
    table, scale = np.ones((1000, 1000)), np.ones(1)
    table.flags.writeable = False

    @pir.jit(**QUICK)
    def rows(n):
        for i in range(n):
            yield table[i].sum() * scale[0]

    list(rows(1))
    tracemalloc.start()
    try:
        first = next(items := rows(2))
        scale[0] = 2
        assert [first, *items, *rows(1)] == [1000, 1000, 2000]
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


def test_two_equal_methods_may_part():
    f = pir.jit(lambda g, h, x: (g if x > 0 else h)(x), **QUICK)
    config = Config(2.0)
    assert [f(config.step, config.step, -1.0), f(config.step, Config(3.0).step, -1.0)] == [-2, -3]


def test_views_of_every_layout_in_branches_and_gradients():
    rng, whole = np.random.default_rng(0), np.arange(210.0).reshape(5, 6, 7)
    views = [np.broadcast_to(whole[0, :, :1], (2, 6, 3)), np.lib.stride_tricks.sliding_window_view(whole[0, 0], 3)]
    for _ in range(20):
        key = tuple(slice(int(rng.integers(2, 5)), None, int(rng.choice([-2, -1, 1, 2, 3]))) for _ in range(3))
        views.append(whole.transpose(rng.permutation(3))[key])

    def f(x):
        if x > 0:
            x = pir.grad(lambda x: (x * views[0]).sum(), "x")(x)[0]
        return [x * view for view in views]

    compiled = pir.jit(f, **QUICK)
    for _ in range(2):
        assert_same(compiled(1.0), [views[0].sum() * view for view in views])
        whole += 1
        views[2:] = [view[::-1] for view in views[2:]]


def test_an_array_that_must_be_known_is_compared():
    order, square, bias = np.array([1, 0]), np.diag([3.0, 2.0]), np.zeros(2)

    def f(x):
        return x.transpose(order) + np.linalg.svd(square)[1] + bias

    compiled = agree(f, x := np.arange(4.0).reshape(2, 2))
    for array, new in ((order, [0, 1]), (square, [[9, 0], [0, 1]]), (bias, 4)):
        array[:] = new
        assert_same(compiled(x), f(x))


def test_what_must_be_known_on_only_some_paths():
    axis, axes = 0, np.array([1, 0])

    def f(rows):
        total = np.float32(0)
        for row in rows:
            total = total + row
        return total.transpose(axes).sum(axis)

    compiled = agree(f, rows := np.arange(12.0).reshape(2, 2, 3))
    axis = 1
    assert_same(compiled(rows), f(rows))


def test_the_program_has_its_own_copy(tmp_path):
    w = np.arange(100.0)
    program = pir.jit(lambda x: x * w).program(1.0)
    w[:] = 0
    program.save(tmp_path / "f.pir")
    assert_same(pir.load(tmp_path / "f.pir")(x=2.0), [2 * np.arange(100.0)])


def test_a_default_under_a_gradient_is_not_stale():
    def loss(x, w=np.ones(2)):  # noqa: B008
        return (x * w).sum()

    by_x, by_w = pir.grad(loss, "x"), pir.value_and_grad(loss, "w")
    for number in (2.0, 3.0):
        loss.__defaults__[0][:] = number
        assert_same(by_x(X), [np.full(2, number)])
        assert_same(by_w(X), [np.array(-number), X])


def test_a_global_may_come_to_hide_a_builtin():
    def f(x):
        return abs(x)

    compiled = agree(f, X)
    with mock.patch.dict(globals(), abs=np.negative):
        assert_same(compiled(X), -X)
    assert_same(compiled(X), abs(X))


def test_two_names_for_one_list_may_part():
    first = second = [1.0]
    compiled = agree(lambda: first[0] + second[0], ())
    second = [5.0]
    assert compiled() == 6


@dataclasses.dataclass(frozen=True)
class Config:
    rate: float
    mode: str = "scale"

    def step(self, x):
        return x * self.rate if self.mode == "scale" else x + self.rate


def scaling(rate):
    return lambda x: x * rate


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: Config(rate).step,
        lambda rate: functools.partial(Config.step, Config(rate)),
        lambda rate: functools.partial(np.multiply, np.full(2, rate)),
        scaling,
    ],
)
def test_an_equal_function_does_not_compile_again(make):
    apply = pir.jit(lambda f, x: f(x), **QUICK)
    for _ in range(3):
        assert_same(apply(make(2.0), X), X * 2)
    assert len(apply.executables) == 1
    for rate in (3.0, 4.0, 5.0):
        assert_same(apply(make(rate), X), X * rate)
    assert len(apply.executables) <= 2


def test_objects_that_differ_each_keep_a_compilation_and_none_is_kept_alive():
    f = pir.jit(lambda config, x: config.step(x), **QUICK)
    for _ in range(2):
        for config in (Config(2.0), Config(2.0, "shift")):
            assert_same(f(config, X), config.step(X))
    assert len(f.executables) == 2
    last = weakref.ref(config)
    del config
    gc.collect()
    assert last() is None


def test_an_equal_object_is_not_the_same_one():
    special, other = Config(2.0), Config(2.0)
    is_special, same = pir.jit(lambda c: c is special, **QUICK), pir.jit(lambda a, b: a is b, **QUICK)
    passed_on = pir.jit(lambda c: c, **QUICK)
    for config in (special, other, special, Config(2.0)):
        assert is_special(config) == same(config, special) == (config is special)
        assert passed_on(config) is config


def test_a_function_that_is_also_an_argument():
    def double(x):
        return 2 * x

    inner = pir.jit(double)
    f = pir.jit(lambda g, x: g(x) + inner(x), **QUICK)
    assert_same([f(double, X), f(scaling(5.0), X)], [4 * X, 7 * X])


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.broadcast_to(np.arange(3.0)[2], (300, 300)),
        lambda: (np.arange(9e4).reshape(300, 300) * (1 + 2j)).imag,
        lambda: np.arange(18e4).view([("a", "f8"), ("b", "f8")]).reshape(300, 300)["b"],
        lambda: np.arange(9e4).reshape(300, 300).view(np.int64)[:, 1:],
        lambda: np.lib.stride_tricks.sliding_window_view(np.arange(12e4), 300)[::400],
    ],
    ids=["one number", "imaginary", "field", "bits", "frames"],
)
def test_a_view_of_another_kind_is_not_copied(make):
    table = make()
    agree(lambda i: table[i], 3, 7, memory_limit="64KiB")


@pytest.mark.parametrize("level", [0, 2])
def test_only_the_items_that_are_read_count(level):
    losses = [1.0]
    config = {"rate": 2.0, "losses": losses, "name": "a", "seen": {object(): 1}}

    def f(x):
        return x * config["rate"] + config["losses"][-1] + config.get("bias", 0.0)

    compiled, seen = agree(f, X, opt_level=level), set()
    for i in range(4):
        losses.append(i + 2.0)
        config["name"] = config[i] = str(i)
        for _ in range(2):
            assert_same(compiled(X), f(X))
        seen |= set(compiled.executables)
    assert len(seen) == 1
    config["bias"] = 5.0
    assert_same(compiled(X), f(X))
    losses.clear()
    with pytest.raises(pir.PirError, match="IndexError"):
        compiled(X)


def test_what_an_array_of_objects_holds_is_not_stale():
    layers = np.array([np.ones(2), np.ones(3)], object)
    compiled = agree(lambda x: x * layers[0], X)
    layers[0][0] = 5
    assert_same(compiled(X), X * [5, 1])


class Doubler:
    def __new__(cls, x):
        raise AssertionError("the tracer has run this")


DOUBLE = np.frompyfunc(Doubler, 1, 1)


@pytest.mark.parametrize(
    "function",
    [lambda: DOUBLE(2.0), lambda: np.fromfunction(Doubler, (2,)), lambda: np.getbufsize()],
)
def test_numpy_reads_nothing_behind_the_guards(function):
    with pytest.raises(pir.PirError):
        pir.jit(function)()


def test_what_a_class_is_may_change():
    class Layer(abc.ABC):  # noqa: B024
        pass

    class Thing:
        pass

    thing = Thing()

    def f():
        partial = functools.partial(np.sin)
        return isinstance(thing, Layer | int), callable(thing), callable(partial), type(partial) is functools.partial

    compiled = agree(f, ())
    Layer.register(Thing)
    assert_same(compiled(), (True, False, True, True))
    Thing.__call__ = lambda self: None
    assert_same(compiled(), (True, True, True, True))


def test_a_generator_reads_when_its_first_item_is_asked_for():
    held = types.SimpleNamespace(count=3, scale=1.0)

    def items():
        for i in range(held.count):
            yield i * held.scale

    compiled = pir.jit(items, **QUICK)
    stream = compiled()
    held.scale = 2.0
    assert next(stream) == 0
    assert stream.send("unheard") == 2
    held.scale = 3.0
    assert list(stream) == [4]


def test_a_generator_copies_no_more_than_the_view_that_it_reads():
    corner = np.ones((1000, 1000))[:2, :2]

    def items():
        yield corner.sum()

    compiled = pir.jit(items, **QUICK)
    next(compiled())
    tracemalloc.start()
    total, (_, peak) = next(compiled()), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert total == 4 and peak < 1 << 20
