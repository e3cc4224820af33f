"""Programs that assign their weights."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from commands import pir_opt
from cuda_support import emulated, gpu  # noqa: F401
from support import assert_matches, checked, parse

import pir
from pir.errors import RunError, RunTimeoutError, VerifyError

ONES = np.ones(2000, "f4")


def counter(sends=False):
    """Adds `x` to its total on each even trip, counts its runs, and fails if `k` is out of range."""
    b = pir.Builder()
    x, n, k = b.input("x", "float32", [None]), b.input("n", "int64"), b.input("k", "int64")
    total, runs = b.state("total", 0 * ONES), b.state("runs", 0)
    b.assign(runs, runs + 1)

    def trip(i):
        b.if_(i % 2 == 0, lambda: b.assign(total, b.current(total) + x), lambda: None)
        if sends:
            b.send(b.current(total)[0])
        return i + 1

    b.while_(lambda i: i < n, trip, 0)
    return b.build(before=total[k], after=b.current(total))


def inputs(n=3, k=0):
    return {"x": ONES, "n": n, "k": k}


def assert_holds(exe, total, runs):
    assert_matches([exe.weights["total"], exe.weights["runs"]], [total * ONES, runs])
    assert exe.memory_stats().live_bytes == 0


def assert_counts(exe, done=0):
    assert [port.name for port in exe.outputs] == ["before", "after"]
    for runs in range(done + 1, done + 4):
        assert_matches(exe.run(inputs()), [np.float32(2 * runs - 2), 2 * runs * ONES])
        assert_holds(exe, 2 * runs, runs)


def test_each_run_starts_where_the_last_ended(level):
    assert_counts(checked(program := counter(), level, threads=1))
    assert not program.weights["total"].any()
    assert_counts(checked(program, 0))


@pytest.mark.parametrize("level", [0, 2])
def test_on_the_gpu(gpu, level):  # noqa: F811
    assert_counts(checked(counter(), level, "cuda"))


def test_no_array_of_the_callers_changes(level):
    exe = checked(counter(), level, threads=1)
    after, seen = exe.run(inputs())[1], exe.weights["total"]
    after[:] = -1
    exe.run(inputs())
    assert_matches(seen, 2 * ONES)
    assert_holds(exe, 4, 2)
    exe.weights["total"] = mine = ONES.copy()
    exe.run(inputs())
    assert_matches(mine, ONES)
    assert_holds(exe, 3, 3)


def test_a_failed_run_changes_nothing(level):
    exe = checked(counter(), level, threads=1)
    with pytest.raises(RunError, match="out of range"):
        exe.run(inputs(k=2000))
    with pytest.raises(RunTimeoutError):
        exe.run(inputs(n=2**60), timeout=0.02)
    with pytest.raises(RunError):
        exe.run(inputs() | {"x": np.ones(3, "f4")})
    assert_counts(exe)


def test_concurrent_runs_lose_no_update_and_nothing_grows():
    exe = checked(counter(), threads=1)
    assert_counts(exe)
    before = exe.memory_stats()
    with ThreadPoolExecutor(4) as threads:
        seen = sorted(threads.map(lambda _: exe.run(inputs())[0].item(), range(200)))
    assert seen == [*range(6, 406, 2)]
    assert_holds(exe, 406, 203)
    assert exe.memory_stats() == before


def test_weights_swap_and_one_may_be_unread(level):
    b = pir.Builder()
    u, v, last = b.state("u", ONES), b.state("v", 2 * ONES), b.weight("last", ONES)
    b.assign(u, v)
    b.assign(v, u)
    b.assign(last, b.input("x", "float32", [None])[::-1])
    exe, x = checked(b.build(), level, threads=1), np.arange(2000, dtype="f4")
    assert exe.run({"x": x}) == []
    assert_matches([exe.weights[name] for name in ("u", "v", "last")], [2 * ONES, ONES, x[::-1]])
    with pytest.raises(RunError, match="2000"):
        exe.run({"x": x[:5]})
    assert_matches(exe.weights["u"], 2 * ONES)


def test_a_stream_commits_when_it_ends(level):
    exe = checked(counter(sends=True), level, threads=1)
    waiting, stream = exe.stream(inputs()), exe.stream(inputs())
    assert next(stream) == 1 and exe.weights["runs"] == 0
    for blocked in (lambda: next(exe.stream(inputs())), lambda: exe.weights.update({"runs": 5})):
        with pytest.raises(RunError, match="finish that stream, or close it"):
            blocked()
    with ThreadPoolExecutor(1) as threads:
        with pytest.raises(RunTimeoutError, match="waited"):
            threads.submit(list, exe.stream(inputs(), timeout=0.01)).result()
        later = threads.submit(list, waiting)
        stream.close()
        assert later.result() == [1, 1, 2]
    assert_holds(exe, 2, 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_another_threads_turn():
    exe = checked(counter(sends=True), 0)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(next, stream := exe.stream(inputs())).result()
    status = 1
    if (child := os.fork()) == 0:
        try:
            assert list(exe.stream(inputs(), timeout=30)) == [1, 1, 2]
            with pytest.raises(RunError, match="lost its turn"):
                next(stream)
            assert_holds(exe, 2, 1)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0 and list(stream) == [1, 2]


def test_calls_in_a_loop_see_each_others_updates(level):
    inner, b = counter(), pir.Builder()
    x = b.input("x", "float32", [None])
    _, seen = b.while_(lambda i, _: i < 3, lambda i, s: (i + 1, s * 10 + inner(x=x, n=3, k=0)[0]), (0, np.float32(1)))
    exe = checked(b.build(seen), level, threads=1)
    assert exe.run({"x": ONES}) == [1024]
    assert_holds(exe, 6, 3)


def averaging():
    """A loss, with a running mean that it both reads and updates."""
    b = pir.Builder()
    x, w, mean = b.input("x", "float64", [3]), b.weight("w", np.ones(3)), b.state("mean", np.zeros(3))
    b.assign(mean, (mean + x * w) / 2)
    return b.build((x * w - mean) ** 2)


def test_a_gradient_program_keeps_the_updates(level):
    exe, x = checked(pir.grad(averaging(), wrt=["w", "mean"]), level, threads=1), np.arange(3.0)
    assert_matches(exe.run({"x": x}), [2 * x * x, -2 * x])
    assert_matches(exe.run({"x": x}), [x * x, -x])
    assert_matches(exe.weights["mean"], 0.75 * x)


def test_a_loop_trains_the_weights_of_a_program_that_it_calls(level):
    model, b = averaging(), pir.Builder()
    x, w = b.input("x", "float64", [3]), b.shared.trained(model, ["w"])["w"]

    def step(i):
        gradient, _ = pir.grad(lambda: model(x=x)[0], wrt=model.weights)()
        b.assign(w, b.current(w) - 0.1 * gradient)
        return i + 1

    assert [*model.weights] == ["w", "mean"]
    b.while_(lambda i: i < 2, step, 0)
    exe, x, w, mean = checked(b.build(), level, threads=1), np.arange(3.0), np.ones(3), np.zeros(3)
    for _ in range(2):
        exe.run({"x": x})
        for _ in range(2):
            w, mean = w - 0.2 * (x * w - mean) * x, (mean + x * w) / 2
        assert_matches([exe.weights["w"], exe.weights["mean"]], [w, mean])


def test_every_stored_form(tmp_path):
    program = counter()
    program.save(text := tmp_path / "a.pir")
    assert pir_opt(text, "--generic", "-p", "fold,canonicalize,cse,dce,schedule", "-o", tmp_path / "b.mlir").status == 0
    for other in (pir.load(text), pir.load(tmp_path / "b.mlir"), pickle.loads(pickle.dumps(program))):
        assert_counts(checked(other, 0))
    assert_counts(exe := pir.compile(program, threads=1))
    assert_counts(pickle.loads(pickle.dumps(exe)), done=3)
    exe.save(path := tmp_path / "c.pirc")
    for _ in range(2):  # the file itself never changes
        assert_counts(pir.load_executable(path, threads=1), done=3)


TABLE = np.arange(2 * 300 * 128, dtype="f4").reshape(2, 300, 128)
EDITS = {
    "a row": lambda put, w, i: put(w, np.s_[:, i], -1),
    "a sum": lambda put, w, i: put(w, np.s_[1, i], w[1, i] + w[0, 0]),
    "twice": lambda put, w, i: put(put(w, np.s_[:, i : i + 9 : 2], -1), np.s_[0, i + 2], -2),
    "scattered": lambda put, w, i: put(w, np.s_[:, i + np.array([0, 7, -50]), 3], -1),
    "nothing": lambda put, w, i: put(w, np.s_[:, i:i], -1),
    "shifted, which overlaps": lambda put, w, i: put(w, np.s_[:, 1:], w[:, :-1]),
}


def cache(edit, reads_old=False):
    b = pir.Builder()
    w, runs = b.state("w", TABLE), b.state("runs", 0)
    i, k, n = (b.input(name, "int64") for name in "ikn")
    b.assign(w, new := edit(b.update, w, i))
    b.assign(runs, runs + 1)
    total = b.while_(lambda j, _: j < n, lambda j, total: (j + 1, total + new[1, k]), (0, new[0, k]))[1]
    return b.build(total, *[w[:, 5]] * reads_old)


def put(x, key, value):
    x = x.copy()
    x[key] = value
    return x


@pytest.mark.parametrize("name", EDITS)
def test_a_cache_is_written_where_it_lies_and_put_back_if_the_run_fails(name):
    exe, table = checked(program := cache(EDITS[name]), threads=1), TABLE
    for i in (5, 6):
        seen, old, table = exe.weights["w"], table, EDITS[name](put, table, i)
        assert_matches(exe.run({"i": i, "k": i, "n": 1}), [table[0, i] + table[1, i]])
        assert (exe.memory_stats().peak_bytes < TABLE.nbytes // 8) == ("overlaps" not in name)
        with pytest.raises(RunError, match="out of range"):
            exe.run({"i": 20, "k": 300, "n": 1})
        with pytest.raises(RunTimeoutError):
            exe.run({"i": 30, "k": 0, "n": 2**60}, timeout=0.01)
        assert_matches([seen, exe.weights["w"], exe.weights["runs"]], [old, table, i - 4], rtol=0, atol=0)
    assert_matches(program.weights["w"], np.arange(TABLE.size, dtype="f4").reshape(TABLE.shape), rtol=0, atol=0)
    assert exe.memory_stats().weight_bytes < 1.1 * TABLE.nbytes


def test_a_write_that_fails_half_way_is_put_back():
    exe = checked(cache(EDITS["scattered"]), threads=1)
    with pytest.raises(RunError, match="out of range"):
        exe.run({"i": 295, "k": 0, "n": 0})
    assert_matches(exe.weights["w"], TABLE, rtol=0, atol=0)


def test_a_cache_whose_old_elements_are_returned_is_copied():
    exe = checked(cache(EDITS["a row"], reads_old=True), threads=1)
    assert_matches(exe.run({"i": 5, "k": 0, "n": 0})[1], TABLE[:, 5])
    assert (exe.weights["w"][:, 5] == -1).all()


def test_a_cache_in_files_profiles_and_threads(tmp_path):
    exe = pir.compile(cache(EDITS["a sum"]), threads=1)
    exe.save(path := tmp_path / "a.pirc")
    exe.profile({"i": 5, "k": 0, "n": 0}, repeat=1)

    def visit(_):
        loaded.run({"i": 5, "k": 0, "n": 1000})
        with pytest.raises(RunError):
            loaded.run({"i": 6, "k": 300, "n": 0})
        return (loaded.weights["w"][1, 6] == TABLE[1, 6]).all()

    loaded = pir.load_executable(path, threads=1)
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(visit, range(40)))
    for other, runs in ((exe, 0), (pir.load_executable(path), 0), (pickle.loads(pickle.dumps(loaded)), 40)):
        assert_matches(other.weights["w"], put(TABLE, np.s_[1, 5], TABLE[1, 5] + runs * TABLE[0, 0]), rtol=0, atol=0)


def test_the_builder_refuses():
    b = pir.Builder()
    w = b.state("w", np.zeros(3, "f4"))
    for target, value, message in [
        (w + 1, w, "expected a weight"),
        (np.zeros(3), w, "expected a weight"),
        (w, np.zeros(3), "cast it"),
        (w, w[:2], "its shape cannot change"),
        (w, 1.0, "its shape cannot change"),
    ]:
        with pytest.raises(VerifyError, match=f"test_state.py.*{message}"):
            b.assign(target, value)


@pytest.mark.parametrize(
    "lines, message",
    [
        ("pir.assign %fixed, %w", "give it trainable = true"),
        ("pir.assign %x, %w", "must be a named weight"),
        ("pir.assign %w, %x", "is a tensor<f32>, but is given a tensor<2xf32>"),
        ("%v = pir.current %w", "pir.current cannot stand in a program"),
        ("pir.while false () {\n pir.assign %w, %w\n pir.yield false\n}", "assign it after them"),
    ],
)
def test_the_verifier_refuses(lines, message):
    with pytest.raises(VerifyError, match=message):
        parse(f"""pir.program version 1 (%x: tensor<2xf32>) {{
  %w = pir.weight 1.0 {{key = "w", trainable = true}} : tensor<f32>
  %fixed = pir.weight 1.0 {{key = "fixed"}} : tensor<f32>
  {lines}
  pir.return %x
}}""")
