"""NumPy's and Python's random generators in a jit function: the same numbers, and the same state afterwards."""

import platform
import random
import threading

import numpy as np
import pytest
from jit_support import assert_same

import pir
from pir.base import generators
from pir.dialects.control import walk
from pir.errors import WriteError

LEVELS = pytest.mark.parametrize("level", [0, 2])
KINDS = pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
IS_EXACT = platform.machine().lower() in ("x86_64", "amd64")
"""Elsewhere NumPy's compiler fuses products and sums, which may change the last bit of a RandomState's normal numbers."""


def jit(function, level=2):
    return pir.jit(function, opt_level=level, threads=1, check_leaks=True)


def state_of(rng):
    if isinstance(rng, np.random.Generator):
        return rng.bit_generator.state
    return rng.get_state() if isinstance(rng, np.random.RandomState) else rng.getstate()


def agree(function, make, *args, level=2):
    compiled = jit(function, level)
    for seed in range(2):
        ours, theirs = make(seed), make(seed)
        for _ in range(2):
            got, expected = compiled(ours, *args), function(theirs, *args)
            assert_same(got, expected)
            if IS_EXACT:
                np.testing.assert_equal((got, state_of(ours)), (expected, state_of(theirs)))
    assert len(compiled.executables) == 1
    return compiled


def every_distribution(rng, a, n, size):
    p = a / (1 + a)
    return [
        rng.random(size),
        rng.uniform(-a, n, size),
        rng.standard_normal(size),
        rng.normal(n, a, size),
        rng.lognormal(sigma=a, size=size),
        rng.laplace(1, a, size),
        rng.gumbel(a, size=size),
        rng.logistic(a, 2, size),
        rng.standard_exponential(size),
        rng.exponential(a, size),
        rng.rayleigh(a, size),
        rng.standard_gamma(a, size),
        rng.gamma(n, a, size),
        rng.beta(a, 2, size),
        rng.chisquare(n, size),
        rng.f(n, a, size),
        rng.pareto(a, size),
        rng.power(a, size),
        rng.standard_t(n, size),
        rng.wald(a, 2, size),
        rng.weibull(a, size),
        rng.standard_cauchy(size),
        rng.vonmises(1, a, size),
        rng.triangular(0, p, 1, size),
        rng.noncentral_chisquare(n, a, size),
        rng.noncentral_f(n, 2, a, size),
        rng.poisson(a * n, size),
        rng.binomial(n, p, size),
        rng.geometric(p, size),
        rng.negative_binomial(n, p, size),
        rng.hypergeometric(n, 5, 3, size),
        rng.logseries(p, size),
        rng.zipf(2 + a, size),
    ]


@KINDS
@pytest.mark.parametrize(
    ("level", "args"), [(2, (0.7, 300, None)), (2, (1.5, 3, (2, 3))), (0, (np.array([0.5, 2.0]), 4, None))]
)
def test_every_distribution(make, level, args):
    agree(every_distribution, make, *args, level=level)


@LEVELS
def test_integers_and_other_dtypes(level):
    def new(rng, n, highs):
        out = np.zeros((2, n))
        rng.standard_normal(out=out[1])
        return [
            (rng.integers(n), rng.integers(-n, n, endpoint=True), rng.integers(0, 2**40, n), rng.integers(1, 2)),
            (rng.integers(highs), rng.integers(0, 200, (n, 2), np.uint8), rng.integers(2, dtype=bool), out),
            (rng.integers(-(2**63), 2**63 - 1, endpoint=True), rng.integers(n, dtype=int), rng.integers(0, size=0)),
            (rng.random(n, np.float32), rng.standard_normal(dtype=np.float32), rng.random(()), rng.normal(n, 0)),
            (rng.standard_exponential(2, method="inv"), rng.normal([0, n], size=[3, 2]), rng.normal(highs[0], 1)),
        ]

    def legacy(rng, n, highs):
        return rng.randint(n), rng.randint(-3, n, (n, 2)), rng.randint(highs), rng.rand(), rng.randn(n, 3), rng.randn()

    agree(new, np.random.default_rng, 5, np.array([3, 9]), level=level)
    agree(legacy, np.random.RandomState, 5, np.array([3, 9]), level=level)


@KINDS
@LEVELS
def test_choices_orders_and_vectors(make, level):
    def f(rng, x, n):
        p, rows, items, grown = x / x.sum(), np.outer(x, x), [1.5, 2.5, 3.5], [i * i for i in range(n)]
        rng.shuffle(rows)
        rng.shuffle(rows[0, 1:])
        rng.shuffle(items)
        rng.shuffle(grown)
        return [
            (rng.choice(n), rng.choice(n, 3), rng.choice(x), rng.choice([-1, 1], (2, n)), rng.choice(len(x), p=p)),
            (rng.choice(x, 2, replace=False), rng.choice(x, 3, False, p), rng.choice(np.arange(n), size=n)),
            (rng.permutation(n), rng.permutation(x), rng.permutation(rows), rng.permutation([1, 2, n])),
            (rng.multivariate_normal(x, np.diag(x)), rng.multivariate_normal(x[:2], np.eye(2), n), rng.dirichlet(x, 2)),
            (rng.multinomial(n, p), rng.multinomial(n, p, (2, 1)), rows, items, grown),
        ]

    agree(f, make, np.array([1.0, 2.0, 3.0, 4.0]), 6, level=level)


@KINDS
def test_the_parameters_of_a_scaled_draw_have_a_gradient(make):
    def loss(w, rng):
        return rng.normal(w[0], w[1]) + rng.uniform(0, w, (3, 2)).sum() + rng.exponential(w[1])

    (got,), rng = jit(lambda w, rng: pir.grad(loss, "w")(w, rng))(np.array([1.0, 2.0]), make(0)), make(0)
    np.testing.assert_allclose(got, [1, rng.normal()] + rng.random((3, 2)).sum(0) + [0, rng.exponential()])


def test_other_axes():
    def f(rng, x):
        y = x.copy()
        rng.shuffle(y, axis=1)
        return y, rng.choice(x), rng.choice(x, 2, axis=1), rng.permutation(x, axis=1), rng.permuted(x, axis=0)

    agree(f, np.random.default_rng, np.arange(12.0).reshape(3, 4))


def walk_about(rng, n):
    x, path = 0, []
    while len(path) < n:
        step = rng.normal(x, 1.0)
        if rng.random() < 0.7:
            x = step + rng.uniform(size=2).sum() + rng.choice(3) + rng.choice(2, p=np.array([0.2, 0.8]))
            x += rng.normal(np.arange(2), 0.5)[1]
            path.append(float(x))
        rng.random()
    return path


@KINDS
def test_a_loop_of_draws_never_calls_python(make, monkeypatch):
    compiled, calls = agree(walk_about, make, 20), []
    if not generators.has_routine("random_normal"):
        pytest.skip("this build of NumPy does not export its distributions")
    monkeypatch.setattr(generators.Generators, "__getitem__", calls.append)
    compiled(make(0), 1000)
    assert not calls


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.Philox, np.random.SFC64])
def test_any_bit_generator(bits):
    agree(walk_about, lambda seed: np.random.Generator(bits(seed)), 5)


def test_python_draws_where_numpy_exports_nothing(monkeypatch):
    monkeypatch.setattr(generators, "has_routine", lambda name: False)
    agree(walk_about, np.random.RandomState, 5)
    assert all(op.name != "pir.draw" for op in walk(jit(walk_about).program(np.random.default_rng(), 1)._op.body))


@LEVELS
def test_a_generator_from_a_seed(level):
    def f(seed, n):
        total = np.random.default_rng(7).random()
        for i in range(n):
            rng = np.random.default_rng([seed, i])
            total += np.random.default_rng(rng).normal() + np.random.RandomState(seed + i).randn()
            total += random.Random(i).random()
            total += np.random.Generator(np.random.Philox(np.random.SeedSequence([seed, i]))).random()
        return total

    compiled = jit(f, level)
    assert [compiled(seed, 3) for seed in (1, 2, 1)] == pytest.approx([f(seed, 3) for seed in (1, 2, 1)], 1e-14)
    fresh = jit(lambda: np.random.default_rng().random(), level)
    assert fresh() != fresh()


def descend(rng, depth):
    own = np.random.default_rng(depth)
    if depth > 4:
        raise RecursionError(f"at {depth}")
    below = descend(rng, depth + 1) + descend(rng, depth + 1) if rng.random() < 1 - depth / 4 else 0.0
    return below + own.random()


@LEVELS
def test_a_recursion_draws_in_order(level):
    agree(descend, np.random.default_rng, 0, level=level)
    with pytest.raises(RecursionError, match="at 7"):
        jit(descend, level)(np.random.default_rng(0), 7)


def test_a_loop_keeps_only_the_generator_that_it_made_last():
    dice, site = generators.Generators(), object()
    keys = [dice.adopt(np.random.default_rng(seed), site) for seed in range(5)]
    assert dice[keys[-1]].random() == np.random.default_rng(4).random() and len(dice._opened) == 1


@LEVELS
def test_the_global_state(level):
    def f(x, seed):
        first = np.random.randn()
        np.random.seed(seed)
        np.random.shuffle(x)
        numbers = np.random.rand(2), np.random.randn(), np.random.randint(9), np.random.normal(x), np.random.sample()
        return first, numbers, np.random.uniform(), np.random.choice(x), np.random.permutation(3), x

    found, before = [], np.random.get_state()
    for function in (f, jit(f, level)):
        np.random.seed(0)
        found.append((function(np.arange(4.0), 1), function(np.arange(4.0), 2), np.random.randn(2)))
    np.random.set_state(before)
    assert_same(*found)


def test_a_generator_from_outside_may_be_replaced():
    class Model:
        def noise(self):
            return self.rng.normal()

    model = Model()
    compiled = jit(lambda: model.noise())
    for seed in range(3):
        model.rng = np.random.default_rng(seed)
        assert [compiled(), compiled()] == list(np.random.default_rng(seed).normal(size=2))
    assert len(compiled.executables) == 1


def test_two_arguments_may_be_one_generator():
    compiled, make = jit(lambda a, b: (a.random(), b.random(), a.random())), np.random.default_rng
    compiled(make(0), make(1))
    assert compiled(rng := make(2), rng) == tuple(make(2).random(3))


@LEVELS
def test_pythons_own_module(level):
    def f(rng, n):
        items = [i * 1.5 for i in range(n)]
        rng.shuffle(items)
        numbers = (
            rng.random(),
            rng.uniform(1, n),
            rng.gauss(0, 1),
            rng.randint(1, n),
            rng.randrange(0, 9, 2),
            rng.randrange(n),
            rng.randrange(-(2**62), 2**62),
            rng.randint(-(2**40), n),
        )
        return (
            numbers,
            items,
            rng.choice(items),
            rng.choice((1, 2)),
            rng.sample(items, 2),
            rng.choices(items, items, k=n),
        )

    agree(f, random.Random, 5, level=level)
    before = random.getstate()
    assert jit(lambda: (random.seed(3), random.random())[1], level)() == random.Random(3).random()
    random.setstate(before)


def is_free(rng):
    answers = []

    def ask():
        answers.append(rng.bit_generator.lock.acquire(blocking=False))
        if answers[0]:
            rng.bit_generator.lock.release()

    thread = threading.Thread(target=ask)
    thread.start()
    thread.join()
    return answers[0]


@LEVELS
def test_an_error_is_numpys_and_leaves_the_same_state(level):
    def f(rng, scale, n, x):
        return rng.choice(3, p=x / (2 + abs(scale))), rng.normal(x, scale), rng.integers(n), rng.random(n - 2), x[n]

    compiled = jit(f, level)
    for args in [(-1.0, 3), (-0.0, 3), (2.0, 3), (1.0, 0), (1.0, 1), (1.0, 3)]:
        ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
        with pytest.raises((ValueError, IndexError)) as plain:
            f(theirs, *args, np.ones(3))
        with pytest.raises(type(plain.value)) as caught:
            compiled(ours, *args, np.ones(3))
        assert isinstance(caught.value, pir.PirError) and state_of(ours) == state_of(theirs) and is_free(ours)
    assert compiled.executables[0].memory_stats().live_bytes == 0


@LEVELS
def test_others_may_draw_between_items_and_in_a_call(level):
    def f(rng, n):
        for _ in range(n):
            yield rng.random(), pir.call_python(is_free, rng, returns=bool), pir.call_python(rng.random, returns=float)

    found = []
    for function in (f, jit(f, level)):
        rng = np.random.default_rng(0)
        found.append([(item, is_free(rng), rng.random()) for item in function(rng, 3)])
    assert found[0] == found[1]


def test_threads_that_share_a_generator_get_each_number_once():
    def f(rng, n):
        return np.array([rng.random() for _ in range(n)])

    compiled, rng, parts = jit(f), np.random.default_rng(0), []
    compiled(np.random.default_rng(), 1)
    threads = [threading.Thread(target=lambda: parts.append(compiled(rng, 200_000))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal(np.sort(np.concatenate(parts)), np.sort(np.random.default_rng(0).random(600_000)))


def test_a_program_draws_from_the_generator_that_it_was_traced_with(tmp_path):
    program = jit(lambda rng, x: x + rng.random()).program(np.random.default_rng(0), 1.0)
    assert [program(x=0.0)[0] for _ in range(2)] == list(np.random.default_rng(0).random(2))
    with pytest.raises(WriteError, match="draw with pir.random"):
        program.save(tmp_path / "a.pir")
