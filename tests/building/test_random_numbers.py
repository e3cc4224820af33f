"""`pir.random`: its distributions, and that its bits are the same everywhere."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
from cuda_support import emulated, gpu  # noqa: F401  (fixtures)
from support import assert_matches, checked, run

import pir
from pir import random
from pir.executor.compile.instructions import NativeInstruction

COUNT = 200_000
LOGITS = np.array([[0.5, -np.inf, 2, -1, 0, -1e9], [1e4, 1e4 + 1, 0, 1e4 - 2, -np.inf, 1e4]], np.float32)


def draws(seed, n, logits):
    return [
        *(draw((seed, 1), (n, 3), dtype) for draw in (random.uniform, random.normal) for dtype in ("f2", "f4", "f8")),
        random.normal(seed),
        random.integers(seed, -3, n, n),
        random.integers(seed, np.array([-(2**63), 0]), 2**63 - 1, (n, 1)),
        random.categorical(seed, logits),
        random.categorical((seed, (n, 2)), logits, (n, 1)),
    ]


def assert_same_bits(level, device):
    b = pir.Builder()
    program = b.build(*draws(b.input("seed", "int32"), b.input("n", "int64"), b.input("logits", "f4", [None, None])))
    exe = checked(program, level, device)
    for seed, n, logits in ((7, 1001, LOGITS), (-1, 0, random.normal(0, (5, 301), "f4") * 9)):
        assert_matches(exe.run({"seed": seed, "n": n, "logits": logits}), draws(seed, n, logits), 0, 0)


def test_every_level_gives_the_bits_of_plain_arrays(level, device):
    assert_same_bits(level, device)


def test_so_does_a_gpu(gpu):  # noqa: F811
    assert_same_bits(2, "cuda")


def test_frozen_values():
    assert random.uniform(0, 2).tolist() == [0.9146006445307187, 0.6782701856343784]
    assert random.normal((1, 2), 3).tolist() == [-0.3749069838870187, -1.4800105223085702, 0.03222003660973316]
    assert random.integers(3, -5, 1000, 4).tolist() == [572, 233, 132, 765]
    assert random.categorical(4, [0, 1, 0.5], 12).tolist() == [1, 2, 2, 1, 2, 1, 1, 1, 1, 2, 1, 1]


@pytest.mark.parametrize(("draw", "name"), [(random.uniform, "uniform"), (random.normal, "norm")])
def test_distributions(draw, name):
    x = draw(1, COUNT)
    assert scipy.stats.kstest(x, name).pvalue > 0.01
    assert scipy.stats.kstest([draw((1, i)) for i in range(300)], name).pvalue > 0.01
    for other in (np.roll(x, 1), draw(2, COUNT), draw((1, 0), COUNT), random.integers(1, 0, 9, COUNT)):
        assert abs(np.corrcoef(x, other)[0, 1]) < 4 / COUNT**0.5


def test_the_tails_of_normal_and_the_end_of_uniform():
    beyond = (abs(random.normal(5, COUNT)) > 3).sum()
    assert scipy.stats.binomtest(beyond, COUNT, 2 * scipy.stats.norm.sf(3)).pvalue > 0.01
    coarse = random.uniform(5, COUNT, np.float16)
    assert (coarse.min(), coarse.max()) == (0, 1 - 2**-11)


def test_the_series_are_as_good_as_float64():
    x, arrays = np.linspace(0, 1, 5001), random._Arrays(pir.Builder())
    np.testing.assert_allclose(random._halvings(arrays, 2 ** (-53 * x)), 53 * x, 1e-14, 1e-15)
    np.testing.assert_allclose(random._series(arrays, random._DECAY, x * np.log(2)), 2**-x, 1e-14)
    np.testing.assert_allclose(random._series(arrays, random._SINE, (x * np.pi / 2) ** 2), np.sinc(x / 2), 1e-14)


def test_integers_are_even_over_any_span():
    assert scipy.stats.chisquare(np.bincount(random.integers(2, -3, 4, COUNT) + 3, minlength=7)).pvalue > 0.01
    wide = random.integers(2, -(2**63), 2**62, COUNT)  # one word would make every third number twice as likely
    assert scipy.stats.chisquare(np.bincount(wide % 3)).pvalue > 0.01
    assert scipy.stats.kstest(wide / 2.0**62, "uniform", (-2, 3)).pvalue > 0.01


def test_categorical_follows_softmax():
    chances = scipy.special.softmax(LOGITS.astype(float), -1)
    for picks, row in zip(random.categorical(3, LOGITS, (COUNT, 2)).T, chances, strict=True):
        counts = np.bincount(picks, minlength=len(row))
        assert not counts[row == 0].any()
        assert scipy.stats.chisquare(counts[row > 0], row[row > 0] * COUNT).pvalue > 0.01


def test_a_loop_that_draws_is_native_and_has_a_gradient():
    def walk(seed, i, x):
        shape = x.builder.dims(x) if isinstance(x, pir.Value) else x.shape
        pick = random.categorical((seed, i), x) + random.integers((seed, i), 0, i + 1)
        return x * random.uniform((seed, i)) + random.normal((seed, i), shape) + pick

    b, x = pir.Builder(), np.arange(3.0)
    seed, start = b.input("seed", "int64"), b.input("x", "f8", [None])
    program = b.build(b.while_(lambda i, _: i < 5, lambda i, x: (i + 1, walk(seed, i, x)), (0, start))[1])
    exe, inputs = checked(program), {"seed": 9, "x": x}
    for i in range(5):
        x = walk(9, i, x)
    assert_matches(exe.run(inputs), [x], 0, 0)
    assert [type(item) for item in exe._compiled.compilation.plan.body.instructions[:-1]] == [NativeInstruction]
    slope = np.prod([random.uniform((9, i)) for i in range(5)])
    assert_matches(run(pir.grad(program, "x"), inputs, 0), [np.full(3, slope)])


MISTAKES = {
    "each part of a key must be an integer": lambda n: random.uniform((n, 0.5)),
    "a key is one integer": lambda n: random.uniform((n, np.arange(2))),
    "floating-point dtype": lambda n: random.normal(n, 2, int),
    "a size cannot be None": lambda n: random.normal(n, (None, 2)),
    "a size is negative": lambda n: random.normal(0, (-n, -n)),
    "`low` below `high`": lambda n: random.integers(0, n, 1),
    "a bound must be an integer": lambda n: random.integers(n, 0, 1.5),
    "a last axis": lambda n: random.categorical(n, 1.0),
    "has a NaN": lambda n: random.categorical(n, [0, np.nan]),
    "nothing but -inf": lambda n: random.categorical(n, [[0], [-np.inf]]),
    "broadcast": lambda n: random.categorical(n, LOGITS, 3),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_the_same_on_arrays_and_on_values(message):
    b, mistake = pir.Builder(), MISTAKES[message]
    for attempt in (lambda: mistake(1), lambda: run(b.build(mistake(b.input("n", "int64"))), {"n": 1}, 0)):
        with pytest.raises(pir.PirError, match=message) as error:
            attempt()
        assert error.value.place.line == mistake.__code__.co_firstlineno
