"""`pir.vmap` gives what a plain loop over the lanes gives."""

import collections
import functools
import pickle

import numpy as np
import pytest

import pir
from pir.errors import InputError, PirError

rng = np.random.default_rng(0)
X, W = rng.normal(size=(7, 3)), rng.normal(size=(3, 4))
Pair = collections.namedtuple("Pair", "a b")


def same(found, wanted):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = list(found.values()), list(wanted.values())
    if isinstance(wanted, tuple | list):
        assert type(found) is type(wanted)
        for x, y in zip(found, wanted, strict=True):
            same(x, y)
        return
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_allclose(found, wanted, 1e-6 if wanted.dtype == np.float32 else 1e-12, 1e-14)


def halvings(x):
    trips, total = 0, 0.0
    while abs(x) > 0.1:
        x, trips, total = x / 2, trips + 1, total + x
    return trips, total


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def ragged(x):
    return np.sort(x[x > 0]).sum(), np.arange(len(x)) * x[0]


def written_inside(x):
    y = x.copy()
    y[0] = 1
    return y


def drawn(key, x):
    return pir.random.normal((key, 1), (3,)) + x


CASES = {
    "numbers": (pir.vmap(halvings), X[:, 0]),
    "float32": (pir.vmap(halvings), np.float32(X[:, 0] + 9)),
    "shared": (pir.vmap(lambda x, w, k: np.tanh(x @ w) * k, (0, None, None)), X, W, 2),
    "axes": (pir.vmap(lambda x, y: (np.outer(x, y), x), (1, -2), (2, -1)), X, W),
    "containers": (
        pir.vmap(lambda d, p: {"s": Pair(d["x"] @ d["w"], [p.a + p.b, 1]), "n": None}["s"], ({"x": 0, "w": None}, 0)),
        {"x": X, "w": W},
        Pair(X, X[:, 0]),
    ),
    "nested": (pir.vmap(pir.vmap(halvings)), X),
    "outer": (pir.vmap(pir.vmap(lambda x, w: x @ w, (None, 1)), (0, None)), X, W),
    "ragged": (pir.vmap(ragged), X),
    "recursion": (pir.vmap(fibonacci), np.arange(9)),
    "writes": (pir.vmap(written_inside), X),
    "gradient": (pir.vmap(pir.value_and_grad(lambda x: np.sin(x).prod(), ["x"])), X),
    "jit": (pir.vmap(pir.jit(halvings)), X[:, 0]),
    "random": (pir.vmap(drawn), np.arange(7), X),
    "first": (pir.vmap(lambda x: (x, W), 0, (0, None)), X),
    "closure": (lambda x, w: pir.vmap(lambda row: row @ w + len(x))(x), X, W),
    "partial": (lambda x, w: pir.vmap(functools.partial(np.dot, b=w))(x), X, W),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("level", [0, 2])
def test_compiled_as_plain(name, level, device):
    function, *args = CASES[name]
    same(pir.jit(function, opt_level=level, device=device)(*args), function(*args))


def test_plain_python_is_a_loop():
    same(pir.vmap(halvings)(X[:, 0]), tuple(np.array(column) for column in zip(*map(halvings, X[:, 0]), strict=True)))
    same(pir.vmap(np.outer, (1, 0), 2)(X, W), np.stack([np.outer(X[:, i], W[i]) for i in range(3)], 2))
    same(pir.vmap(lambda x, y: x + y)(X, y=X), 2 * X)


def test_no_lanes():
    same(pir.vmap(halvings)(np.zeros(0)), (np.zeros(0, int), np.zeros(0)))


def built():
    b = pir.Builder()
    w = b.weight("w", W)
    return b.build(pir.vmap(lambda row: np.tanh(row @ w) + 1)(b.input("x", "f8", ["n", 3])))


def test_in_a_builder_and_of_a_model(level):
    program, wanted = built(), np.tanh(X @ W) + 1
    same(pir.compile(program, opt_level=level).run({"x": X})[0], wanted)
    same(pir.jit(pir.vmap(program), opt_level=level)(x=np.stack([X, X]))[0], np.stack([wanted, wanted]))


@pytest.mark.parametrize("ending", [".pir", ".mlir", ".pickle"])
def test_stored(ending, tmp_path):
    model, numbers, path = built(), np.arange(7), tmp_path / f"map{ending}"
    program = pir.jit(lambda x, n: (model(x=x), pir.vmap(fibonacci)(n))).program(X, numbers)
    if ending == ".pickle":
        again = pickle.loads(pickle.dumps(program))
    else:
        program.save(path)
        again = pir.load(path)
    assert str(again).count("pir.map") == 2
    same(pir.compile(again).run({"x": X, "n": numbers}), [np.tanh(X @ W) + 1, np.array([0, 1, 1, 2, 3, 5, 8])])


def test_effects_come_in_order(capsys, level):
    def noisy(x, generator, seen):
        def lane(row):
            print(row.argmax())
            seen[0] += 1
            row[0] = seen[0]
            return row * generator.random()

        return pir.vmap(lane)(x)

    runs = []
    for function in (noisy, pir.jit(noisy, opt_level=level)):
        x, seen = X.copy(), np.zeros(1)
        runs.append(([function(x, np.random.default_rng(1), seen), x, seen], capsys.readouterr().out))
    same(runs[1][0], runs[0][0])
    assert runs[1][1] == runs[0][1]


def test_the_lowest_failing_lane_is_reported(level):
    function = pir.jit(pir.vmap(lambda i, x: x[i], (0, None)), opt_level=level)
    with pytest.raises(PirError, match="index 11 "):
        function(np.array([0, 1, 11, 2, 12]), X)


def test_a_check_counts_though_no_result_is_read(level):
    def lane(x):
        assert x < 1, "too large"

    def function(x):
        pir.vmap(lane)(x)
        return x

    with pytest.raises(PirError, match="too large"):
        pir.jit(function, opt_level=level)(np.arange(3))


@pytest.mark.parametrize("wrap", [lambda f: f, pir.jit], ids=["plain", "jit"])
@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (pir.vmap(np.add), (X, X[:4]), "differ in the size"),
        (pir.vmap(np.add), (X, 1.0), "axis 0 for an argument of rank 0"),
        (pir.vmap(np.add, (0,)), (X, X), "1 entries, for 2"),
        (pir.vmap(np.abs, None), (X,), "at least one argument"),
        (pir.vmap(np.abs, 0, 3), (X,), "axis 3 for a stacked result"),
        (pir.vmap(np.abs, ((0, 0),)), (X,), "no tuple"),
        (pir.vmap(lambda x: "text"), (X,), "not a str"),
        (pir.vmap(lambda x: x[x > 0]), (X,), "different shapes"),
    ],
)
def test_mistakes(wrap, function, args, message):
    with pytest.raises(PirError, match=message):
        wrap(function)(*args)


def test_bad_axes():
    with pytest.raises(InputError, match="an axis of vmap"):
        pir.vmap(np.abs, 0.5)


def test_gradient_of_a_map(level):
    def lane(x, w):
        while (x * x).sum() > 0.5:
            x = np.tanh(x * w[:, 0]) * 0.7
        return x @ w

    mapped = pir.grad(lambda x, w: np.sin(pir.vmap(lane, (0, None))(x, w)).sum(), ["x", "w"])
    looped = pir.grad(lambda x, w: sum([np.sin(lane(row, w)).sum() for row in x]), ["x", "w"])
    same(pir.jit(mapped, opt_level=level)(X, W), looped(X, W))
