"""Random ops: their distributions, and which draws differ. The bounds are over six standard deviations wide."""

import numpy as np
import pytest
from paddle_support import Export, array, tensor
from support import checked, is_all_native, to_host

import pir

COUNT = 40_000
pytestmark = pytest.mark.parametrize("level", [0, 2])


@pytest.fixture
def e():
    return Export()


@pytest.fixture
def runner(e, tmp_path, level, device):
    def build(*outputs):
        e.fetch(*outputs)
        executable = checked(pir.load(e.save(tmp_path)), level, device)
        assert (level, device) != (2, "cpu") or is_all_native(executable)
        return lambda **feeds: to_host(executable.run(e.feeds | feeds))

    return build


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_uniform_and_gaussian(e, runner, dtype):
    shape = e.input("shape", [2, COUNT // 2])
    even = e.op("uniform", shape, e.full(2), e.input("high", np.float32([5])), dtype=dtype, seed=0)
    even, normal = runner(even, e.op("gaussian", shape, mean=3.0, std=2.0, seed=0, dtype=dtype))()
    assert (even.shape, even.dtype) == (normal.shape, normal.dtype) == ((2, COUNT // 2), dtype)
    assert 2 <= even.min() < 2.01 and 4.99 < even.max() < 5
    np.testing.assert_allclose(np.quantile(np.float64(even), [0.25, 0.5, 0.75]), [2.75, 3.5, 4.25], atol=0.06)
    np.testing.assert_allclose(np.quantile(np.float64(normal), [0.1587, 0.5, 0.8413]), [1, 3, 5], atol=0.11)


def test_uniform_takes_a_size_from_a_tensor(e, runner):
    settings = {"shape": [50, -1], "input_dim_idx": 0, "output_dim_idx": 1, "min": 4.0, "max": 5.0}
    (x,) = runner(e.op("uniform_random_batch_size_like", e.input("x", [1, 2, 3], [-1]), **settings))()
    np.testing.assert_array_equal(np.floor(x), np.full((50, 3), 4, np.float32), strict=True)


def test_each_op_trip_and_run_draws_anew_unless_it_has_a_seed(e, runner):
    fresh, seeded = (e.op("create_array", gives=array([], "float64")) for _ in range(2))

    def twice(body):
        def trip(i):
            body()
            i = e.op("scale", i, e.full(1), bias=1.0)
            return [e.op("less_than", i, e.full(2)), i]

        e.while_(e.full(1, [], "bool"), [e.full(0)], [tensor([1])], trip)

    def draw():
        for items, seed in ((fresh, 0), (fresh, 0), (seeded, 7)):
            x = e.op("gaussian", e.ints(), seed=seed, dtype="float64")
            e.op("array_write_", items, x, e.op("array_length", items), gives=array([], "float64"))

    twice(lambda: twice(draw))
    run = runner(fresh, seeded)
    first, second = run(), run()
    assert len(np.unique(first[0] + second[0])) == 16
    assert len(first[1]) == 4 and len(np.unique(first[1] + second[1])) == 1


def shares(x, count):
    return np.bincount(x.ravel(), minlength=count) / x.size


def test_multinomial(e, runner):
    weights = np.float32([0, 1, 0, 3, 4, 0])
    rows = e.input("rows", np.tile(weights, (COUNT, 1)), [-1, -1])
    again = e.op("multinomial", e.input("row", weights), e.input("count", COUNT), replacement=True)
    run = runner(again, e.op("multinomial", rows, e.full(2, dtype="int32"), replacement=False))
    again, once = run()
    assert (again.shape, once.shape, again.dtype, once.dtype) == ((COUNT,), (COUNT, 2), np.int64, np.int64)
    assert weights[again].all() and weights[once].all() and (once[:, 0] != once[:, 1]).all()
    for drawn in (again, once[:, 0]):
        np.testing.assert_allclose(shares(drawn, 6), weights / 8, atol=0.02)
    np.testing.assert_allclose(shares(once[once[:, 0] == 4, 1], 6), [0, 0.25, 0, 0.75, 0, 0], atol=0.025)
    for wrong, message in (([0, 1, 0], "more samples"), ([0, 0, 0], "are 0"), ([1, 1, -1], "negative")):
        with pytest.raises(pir.PirError, match=message):
            run(rows=np.float32([wrong]))


def test_integers_permutations_and_coins(e, runner):
    odds = e.input("odds", np.tile(np.float32([0, 0.25, 1]), (COUNT, 1)))
    whole = e.op("randint", e.ints(COUNT), low=-1, high=3, dtype="int32")
    whole, order, coins = runner(whole, e.op("randperm", n=50, dtype="int64"), e.op("bernoulli", odds))()
    np.testing.assert_allclose(shares(whole + 1, 4), [0.25] * 4, atol=0.02)
    assert sorted(order) == list(range(50)) != order.tolist()
    np.testing.assert_allclose(coins.mean(0), [0, 0.25, 1], atol=0.02)
