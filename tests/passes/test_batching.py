"""A map that runs as a batch gives what the plain loop gives: its results, or the error of its lowest failing lane."""

import dataclasses
import os
import runpy

import numpy as np
import pytest
import random_lanes
from cuda_support import emulated  # noqa: F401
from op_samples import SAMPLES, SMALL
from support import assert_matches, run

import pir
from pir.dialects.building.mapping import map_lanes
from pir.dialects.types import TensorType
from pir.passes import batching, maps, pipeline

MANY = 20 if os.environ.get("PIR_TEST_MODELS") else 1
W = np.random.default_rng(1).normal(0, 0.9 / 16, (256, 256)).astype(np.float32)
SMALL_W = np.random.default_rng(2).normal(size=(6, 6)) / 3


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@dataclasses.dataclass
class Spy:
    """What the two forms have said of each map: "batch", "live lanes", or a reason."""

    said: list[str] = dataclasses.field(default_factory=list)
    at_any_level: bool = False

    @property
    def taken(self):
        return [word for word in self.said if word in ("batch", "live lanes")]


@pytest.fixture
def spy(monkeypatch):
    spy, attempt, lower = Spy(), batching._attempt, maps.LowerMapsPass

    def watched(*args, uneven):
        found = attempt(*args, uneven=uneven)
        spy.said.append(found if isinstance(found, str) else "live lanes" if uneven else "batch")
        return found

    def lowering(*args, **options):
        made = lower(*args, **options)
        return dataclasses.replace(made, rewrites=True) if spy.at_any_level else made

    monkeypatch.setenv("PIR_CACHE_DIR", "")
    monkeypatch.setattr(batching, "_attempt", watched)
    monkeypatch.setattr(pipeline, "LowerMapsPass", lowering)
    return spy


@pytest.fixture
def eager(spy, monkeypatch):
    """Each map that can be a batch is one, in chunks of up to 4 lanes, and at -O0 too, which compiles fastest."""
    monkeypatch.setattr(batching, "_saves_only_calls", lambda forecast: False)
    monkeypatch.setattr(batching, "MOST_LANES", {"cpu": 4, "cuda": 4})
    spy.at_any_level = True
    return spy


def outcome(function, arguments):
    try:
        return function(*arguments)
    except pir.PirError as error:
        return f"line {error.place.line}: {error.message}"
    except ValueError as error:
        return str(error)


def as_the_loop(spy, mapped, *calls, opt_level=0, **options):
    """Gives the outcomes."""
    spy.at_any_level, loop = False, pir.jit(mapped, opt_level=0)
    expected = [outcome(loop, arguments) for arguments in calls]
    spy.at_any_level, batch = True, pir.jit(mapped, opt_level=opt_level, check_leaks=True, **options)
    for arguments, wanted in zip(calls, expected, strict=True):
        got = outcome(batch, arguments)
        if isinstance(wanted, str) or isinstance(got, str):
            assert str(got) == str(wanted)
        else:
            assert_matches(got, wanted, 1e-7, 1e-9)
    return expected


@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize("failing", [False, True])
@pytest.mark.parametrize("seed", range(MANY))
def test_random_lanes(seed, uneven, failing, eager, tmp_path):
    seed = 8 + 4 * seed + 2 * uneven + failing
    (path := tmp_path / "lane.py").write_text(random_lanes.source(seed, uneven, failing))
    mapped = pir.vmap(runpy.run_path(str(path))["f"], (0, 0, 0, None, None))
    calls = [random_lanes.arguments(seed, lanes) for lanes in (2, 3, 11)]
    results = as_the_loop(eager, mapped, *calls)
    assert eager.taken, eager.said
    if not failing:
        assert_matches(results[-1], mapped(*calls[-1]), 1e-7, 1e-9)


@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "entropy"])
def test_each_op_with_each_operand_varying(name, eager, rng):
    sample = SAMPLES[name]
    everything = range(len(sample.inputs))
    tensors = [index for index in everything if sample.inputs[index].shape]
    for varying in {tuple(tensors), *((index,) for index in everything)} - {()}:
        b, data = pir.Builder(), list(sample.data(SMALL, np.float64).values())
        for index in varying:
            x = sample.inputs[index]
            data[index] = np.stack([x.draw(rng, x.sized(SMALL), SMALL) for _ in range(3)]).astype(data[index].dtype)
        values = [b.input(f"x{index}", x.dtype, x.shape) for index, x in enumerate(data)]

        def lane(i, b=b, values=values, varying=varying):
            results = sample.build(b, *(x[i] if index in varying else x for index, x in enumerate(values)))
            results = results if isinstance(results, tuple) else [results]
            return [x for x in results if isinstance(x.type, TensorType) and x.ranked]

        if not (outputs := map_lanes(b, 3, lane)):
            return
        program, inputs = b.build(*outputs), {f"x{index}": x for index, x in enumerate(data)}
        eager.at_any_level = False
        expected = outcome(run, (program, inputs, 0))
        eager.at_any_level = True
        got = outcome(run, (program, inputs, 0))
        if isinstance(expected, str):
            assert got == expected
        else:
            assert_matches(got, expected)


def settle(x):
    z, change = np.zeros_like(x), np.float32(1)
    while change > 1e-4:
        new = np.tanh(z @ W + x)
        z, change = new, abs(new - z).max()
    return z


def test_a_fixed_point_layer_gathers_its_live_lanes(spy, rng):
    xs = (rng.normal(size=(150, 256)) * np.exp(rng.uniform(-4, 2, (150, 1)))).astype(np.float32)
    one, two = (pir.jit(pir.vmap(settle), threads=threads, check_leaks=True) for threads in (1, 2))
    assert_matches(one(xs), np.stack([settle(x) for x in xs]), 0, 3e-4)
    np.testing.assert_array_equal(one(xs), two(xs))
    assert one(xs[:0]).shape[0] == 0
    assert_matches(one(xs[:1]), settle(xs[0])[None], 0, 3e-4)
    assert set(spy.taken) == {"live lanes"}


def layers(x):
    return np.tanh(np.tanh(W @ x) @ W).sum()


def test_memory_stays_with_one_chunk_and_heeds_the_limit(spy, rng):
    free, limited = pir.jit(pir.vmap(layers), threads=1), pir.jit(pir.vmap(layers), threads=1, memory_limit="400KiB")
    peaks = []
    for lanes in (512, 4096):
        xs = rng.normal(size=(lanes, 256)).astype(np.float32)
        expected = np.tanh(np.tanh(xs @ W.T) @ W).sum(1)
        assert_matches(free(xs), expected)
        assert_matches(limited(xs), expected)
        peaks.append(free.executables[-1].memory_stats().peak_bytes)
    assert peaks[1] - peaks[0] < 3 * 4096 * 4  # the results
    assert set(spy.taken) == {"batch"}


def test_a_batch_is_taken_only_where_it_pays(spy):
    pir.jit(pir.vmap(lambda x: np.sin(x) + 1), opt_level=1)(np.ones(9))
    pir.jit(pir.vmap(lambda a: a.reshape(64, 64) @ a.reshape(64, 64)), opt_level=1)(np.ones((3, 4096)))
    assert not spy.taken
    assert any("registers" in word for word in spy.said) and any("too little" in word for word in spy.said)


def sample_tokens(x, table):
    out, cache = np.full(6, -1), np.zeros((6, 6))
    for i in range(6):
        cache[i] = x
        x = np.tanh(SMALL_W @ x + cache[: i + 1].mean(0))
        token = x.argmax()
        if token == 3:
            break
        out[i] = token
        x = x + table[token]
    return out


def test_a_sampling_loop_with_a_cache_and_an_early_end(eager, rng):
    xs, table = rng.normal(size=(30, 6)), rng.normal(size=(6, 6)) * 2
    results = as_the_loop(eager, pir.vmap(sample_tokens, (0, None)), (xs, table), (xs, table[:2]), (xs[:, :5], table))
    assert len({*(results[0] >= 0).sum(1)}) > 2 and "out of range" in results[1]
    assert {*eager.taken} == {"live lanes"}


def test_the_lowest_failing_lane_gives_the_error_though_another_fails_sooner(eager, rng):
    def lane(x, n, k):
        y = x[k] * x
        for _ in range(n):
            y = y @ SMALL_W
        if n > 4:
            raise ValueError(f"{n} trips")
        return y

    xs, trips = rng.normal(size=(3, 6)), np.array([1, 7, 5])
    (error,) = as_the_loop(eager, pir.vmap(lane), (xs, trips, np.array([0, 0, 9])), opt_level=2)
    assert error.endswith("7 trips") and {*eager.taken} == {"live lanes"}


def test_no_check_fires_for_a_lane_that_has_finished_or_went_another_way(eager, rng):
    def lane(x, n):
        total = x
        while n > 0:
            total = total @ SMALL_W + x[6 // n - 1]
            n -= 1
        if n < 0:
            assert x[0] > 0
            total = total + SMALL_W[-n]
        return total

    xs = rng.normal(size=(5, 6))
    xs[:, 0] = [-1, -1, 1, -1, 1]
    (result,) = as_the_loop(eager, pir.vmap(lane), (xs, np.array([0, 3, -2, 6, -5])))
    assert result.shape == (5, 6) and {*eager.taken} == {"live lanes"}


def test_lanes_whose_shapes_turn_out_to_differ_run_one_by_one(eager, rng):
    def lane(x, n, row):
        for _ in range(n):
            x = x + row
        return x.sum()

    trips = np.array([0, 2, 1])
    calls = [(rng.normal(size=(3, size)), trips, rng.normal(size=4)) for size in (4, 1, 2)]
    results = as_the_loop(eager, pir.vmap(lane, (0, 0, None)), *calls)
    assert [isinstance(result, str) for result in results] == [False, False, True] and eager.taken


def test_a_factorisation_beside_another_check_keeps_the_plain_loop(eager):
    def lane(a, k):
        return np.linalg.cholesky(a)[k]

    matrices = np.stack([np.eye(2), -np.eye(2)])
    (error,) = as_the_loop(eager, pir.vmap(lane), (matrices, np.array([5, 0])))
    assert "out of range" in error and not eager.taken


def recurrent_loss(w, x):
    for _ in range(len(x)):
        x = np.tanh(x @ w)
    return (x * x).sum()


def test_derivatives_with_tapes_and_nested_maps(eager, rng):
    xs = rng.normal(size=(5, 6))
    as_the_loop(eager, pir.vmap(pir.grad(recurrent_loss), (None, 0)), (SMALL_W, xs))
    assert {*eager.taken} == {"batch"}
    as_the_loop(eager, pir.hessian(recurrent_loss, 1), (SMALL_W, xs[0]))
    assert len(eager.taken) > 1
    eager.said.clear()
    pairs = pir.vmap(pir.vmap(lambda x, y: np.tanh(x @ SMALL_W) @ y, (None, 0)), (0, None))
    as_the_loop(eager, pairs, (xs, xs[:3]), (xs, xs[:0]))
    assert eager.taken[0] == "batch"


def test_a_gradient_has_nothing_from_a_branch_that_a_lane_did_not_take(eager, rng):
    def lane(w, x, k):
        y = x @ w
        if y[k] > 0:
            return np.sqrt(y[k]) * w[0, 0]
        return y.sum()

    arguments = SMALL_W, rng.normal(size=(7, 6)), rng.integers(0, 6, 7)
    batch = pir.grad(lambda w, xs, ks: pir.vmap(lane, (None, 0, 0))(w, xs, ks).sum())
    slope = pir.jit(pir.grad(lane), opt_level=0)
    expected = sum(slope(SMALL_W, x, k) for x, k in zip(*arguments[1:], strict=True))
    assert_matches(pir.jit(batch, opt_level=0)(*arguments), expected)
    assert {*eager.taken} == {"live lanes"}


def test_a_result_that_is_only_summed_is_never_stacked(eager, rng):
    def total(w, xs):
        return pir.vmap(pir.grad(recurrent_loss), (None, 0))(w, xs).sum(0)

    as_the_loop(eager, total, *((SMALL_W, rng.normal(size=(lanes, 6))) for lanes in (1, 7)))
    summing, peaks = pir.jit(lambda xs: pir.vmap(lambda x: np.outer(x, x))(xs).sum(0), opt_level=0), []
    for lanes in (8, 200):
        xs = rng.normal(size=(lanes, 64))
        assert_matches(summing(xs), xs.T @ xs)
        peaks.append(summing.executables[-1].memory_stats().peak_bytes)
    assert peaks[1] < 1.5 * peaks[0] and {*eager.taken} == {"batch"}


def test_on_a_gpu(spy, emulated, rng):  # noqa: F811
    def lane(x, n):
        while n > 0:
            x, n = np.tanh(x @ SMALL_W), n - 1
        return x

    xs = rng.normal(size=(5, 6))
    as_the_loop(spy, pir.vmap(lambda x: SMALL_W @ x + x[x.argmax()]), (xs,), opt_level=2, device="cuda")
    as_the_loop(spy, pir.vmap(lane), (xs, np.array([0, 3, 1, 2, 2])), opt_level=2, device="cuda")
    assert spy.taken == ["batch", "live lanes"]
