"""Generators and State under pir.jit."""

import gc
import pickle

import numpy as np
import pytest
from cuda_support import emulated, gpu  # noqa: F401
from jit_support import assert_same

import pir

QUICK = {"opt_level": 0, "threads": 1, "check_leaks": True}
PAST, END = ["past_a", "past_b"], 5


def language_model():
    """The next token depends on the whole cache and on the mask."""
    b = pir.Builder()
    ids, mask = b.input("input_ids", "int64", [1, None]), b.input("attention_mask", "int64", [1, None])
    table = b.weight("table", np.random.default_rng(1).normal(size=(32, 3, 64)).astype(np.float32))
    new = table[ids].transpose(0, 2, 1, 3)
    cache = [b.concat([b.input(name, "float32", [1, 3, None, 64]), new * n], 2) for n, name in enumerate(PAST, 1)]
    mixed = b.sin(cache[0].sum((1, 2)) + cache[1].max((1, 2)) + mask.sum().astype(np.float32))
    return b.build(new.sum(1)[..., :32] + 9 * mixed[:, None, 32:], *cache)


def test_a_generation_loop_around_a_model(level, tmp_path):
    step = language_model()

    def generate(ids, count):
        cache, length = [np.zeros((1, 3, 0, 64), np.float32) for _ in PAST], ids.shape[1]
        for _ in range(count):
            logits, *cache = step(
                input_ids=ids, attention_mask=np.ones((1, length), np.int64), **dict(zip(PAST, cache, strict=True))
            )
            ids, length = logits[:, -1:].argmax(-1), length + 1
            if ids[0, 0] == END:
                break
            yield ids[0, 0]

    compiled, ids = pir.jit(generate, **QUICK | {"opt_level": level}), np.array([[1, 2, 3]])
    expected = list(generate(ids, 200))
    assert 3 < len(expected) < 200
    assert_same([list(compiled(ids, 200)), list(compiled(ids, 2))], [expected, expected[:2]])
    if level == 2:
        pir.compile(compiled.program(ids, 1), threads=1).save(tmp_path / "loop.pirc")
        assert_same(
            list(pir.load_executable(tmp_path / "loop.pirc").stream({"ids": ids, "count": 200})),
            [*map(np.array, expected)],
        )


def doubling(x):
    kept = []
    while True:
        kept.append(x := np.concatenate([x, x])[:1000])
        yield {"x": x, "count": len(kept)}


@pytest.mark.parametrize("end", ["close", "drop"])
def test_ending_a_generator_half_way_releases_everything(level, end):
    compiled = pir.jit(doubling, **QUICK | {"opt_level": level})
    items = compiled(np.ones(3))
    assert [next(items)["count"], next(items)["x"].size] == [1, 12]
    (exe,) = compiled.executables
    assert exe.memory_stats().live_bytes > 0
    gc.disable()
    try:
        items = items.close() if end == "close" else None
        assert exe.memory_stats().live_bytes == 0
    finally:
        gc.enable()


def test_generators_compose():
    endless = pir.jit(doubling, **QUICK)

    def sizes(x, limit):
        for n, item in enumerate(endless(x), 1):
            if len(item["x"]) > limit:
                return
            if n % 2:
                continue
            yield len(item["x"])

    def outer(x, limit):
        yield None
        yield from sizes(x, limit)
        yield "total", sum(n for n in sizes(x, limit))

    assert_same(list(pir.jit(outer, **QUICK)(np.ones(1), 100)), [None, 4, 16, 64, ("total", 84)])


def test_an_error_comes_after_the_items_before_it(level):
    @pir.jit(**QUICK | {"opt_level": level})
    def countdown(n):
        while True:
            assert n > 0, "too low"
            yield n
            n -= 1

    items = countdown(2)
    assert [next(items), next(items)] == [2, 1]
    with pytest.raises(pir.PirError, match="too low"):
        next(items)


def test_a_generator_that_never_yields():
    def nothing(x):
        for _ in ():
            yield x

    assert list(pir.jit(nothing, **QUICK)(1)) == []


def adam(state, x, y):
    loss, g = pir.value_and_grad(lambda w: np.mean((x @ w - y) ** 2), "w")(state["w"])
    state["t"] += 1
    state.update({"m": 0.9 * state["m"] + 0.1 * g, "v": 0.99 * state["v"] + 0.01 * g * g})
    assert loss < 1e6
    state["w"] = state["w"] - 0.1 * state["m"] / (1 - 0.9 ** state["t"]) / (np.sqrt(state["v"]) + 1e-3)
    return loss


def fresh():
    return pir.State({"w": np.ones(3, np.float32), "m": np.zeros(3), "v": np.zeros(3), "t": 0})


X, Y = np.arange(12, dtype=np.float32).reshape(4, 3) / 9, np.arange(4, dtype=np.float32)


def test_state_stays_inside_and_changes_all_at_once(level):
    ours, theirs, step = fresh(), fresh(), pir.jit(adam, **QUICK | {"opt_level": level})
    first = ours["w"]
    for _ in range(3):
        assert step(ours, X, Y) == pytest.approx(adam(theirs, X, Y), 1e-4)
    with pytest.raises(pir.PirError, match="AssertionError"):
        step(ours, X, Y + 1e5)
    for key in theirs:
        np.testing.assert_allclose(ours[key], theirs[key], 1e-4)
    (exe,) = step.executables
    assert exe.weights["t"] == 3 and first.tolist() == [1, 1, 1]


def test_functions_and_python_share_a_state():
    state, other = pir.State({"n": 0, "log": np.zeros(4)}), pir.State({"n": 10})

    @pir.jit(**QUICK)
    def record(x):
        for item in x:
            if item > 0:
                log = state["log"].copy()
                log[state["n"] % 4] = item
                state["log"] = log
                state["n"] += 1
        other["n"] -= 1

    total = pir.jit(lambda: state["log"].sum(), **QUICK)
    record(np.array([1.0, -1.0, 2.0]))
    assert total() == 3
    record(np.array([4]))  # another compilation
    state["log"] = state["log"] * 10
    record(np.array([5.0]))
    assert (total(), state["n"], other["n"]) == (75, 4, 7)
    assert list(total.executables[0].weights) == ["log"] and "n_1" in record.executables[0].weights
    assert pickle.loads(pickle.dumps(state))["log"].tolist() == [10, 20, 40, 5]


def test_state_survives_in_files(tmp_path):
    state = fresh()
    pir.jit(adam).program(state, X, Y).save(tmp_path / "adam.pir")
    pir.compile(pir.load(tmp_path / "adam.pir"), threads=1).save(tmp_path / "adam.pirc")
    exe = pir.load_executable(tmp_path / "adam.pirc")
    for _ in range(2):
        assert exe.run({"x": X, "y": Y})[0] == pytest.approx(adam(state, X, Y), 1e-4)
    assert exe.weights["t"] == 2


def test_a_program_that_assigns_goes_on_from_its_last_call():
    b = pir.Builder()
    total = b.state("total", np.zeros(()))
    b.assign(total, total + b.input("x", "float64"))
    adder = b.build(b.current(total))
    twice = pir.jit(lambda x: [adder(x=x)[0] for _ in range(2)], **QUICK)
    assert [*twice(1.0), *adder(x=10), *twice(100.0)] == [1, 2, 12, 112, 212]


def test_a_generator_commits_its_state_when_it_finishes():
    state = pir.State({"n": 0})

    @pir.jit(**QUICK)
    def tickets(count):
        for _ in range(count):
            state["n"] += 1
            yield state["n"]

    assert [*tickets(2), next(tickets(5)), *tickets(1)] == [1, 2, 3, 3]
    next(items := tickets(2))
    state["n"] = 0
    with pytest.raises(pir.PirError, match="changed between its items"):
        next(items)


def test_a_state_takes_only_what_fits():
    def assign(state, key, x):
        state[key] = x

    for function in (assign, pir.jit(assign, **QUICK)):
        state = fresh()
        for key, x in ("w", np.ones(4)), ("w", np.ones((3, 3))), ("t", 0.5), ("W", 1):
            with pytest.raises(pir.PirError):
                function(state, key, x)
        function(state, "w", 7)
        assert_same(state["w"], np.full(3, 7, np.float32))
    with pytest.raises(pir.PirError, match="not an array"):
        pir.State({"nested": {"w": 1}})


def test_a_generator_with_state_on_a_gpu(gpu):  # noqa: F811
    def decay(state, x, n):
        for i in range(n):
            state["w"] = state["w"] * 0.5 + x
            if state["w"].sum() > 9:
                break
            yield i, state["w"] + 1

    ours, theirs, x = fresh(), fresh(), np.arange(1, 4, dtype=np.float32)
    items = [
        tuple(n if np.isscalar(n) else n.get() for n in item) for item in pir.jit(decay, device="cuda")(ours, x, 5)
    ]
    assert_same((items, ours["w"]), (list(decay(theirs, x, 5)), theirs["w"]))
