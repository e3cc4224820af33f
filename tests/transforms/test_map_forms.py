"""Each form of a map gives the plain loop's results, gradients and errors, on any number of threads."""

import random
import re
import signal
import threading

import numpy as np
import pytest
from cuda_support import emulated  # noqa: F401
from library_support import Caller, failure, made, needs_cc
from support import to_host

import pir
from pir.errors import MemoryLimitError, PirError

rng = np.random.default_rng(0)
TABLE = rng.normal(size=40)


def forms(compiled, *args):
    executable = compiled.executables[-1]
    inputs = {port.name: x for port, x in zip(executable.inputs, args, strict=True)}
    return {row.name: row.form for row in executable.profile(inputs, repeat=1).maps}


def random_lane(seed, folder):
    """A function of a vector, an int and a table, with loops and branches. It fails if the int is past the table."""
    r = random.Random(seed)
    is_wide = seed % 2

    def number(depth=2):
        if not depth:
            return r.choice(["a", "b", "v[0]", "v[2]", "0.5", "table[k % 40]", "v.sum()", "float(k)"])
        form = r.choice(["{} + {}", "{} * {} / 7", "abs({}) - {}", "np.minimum({}, {})", "np.sqrt(abs({} - {}))"])
        return f"({form.format(number(depth - 1), number(r.randrange(depth)))})"

    def block(indent, depth):
        for _ in range(r.randint(1, 3)):
            kind = r.choice(["a", "b", "v", "k", "wide"] + ["if", "while", "for"] * (depth > 0))
            if kind in "ab":
                yield f"{indent}{kind} = np.float64({number()}) / 2"
            elif kind == "v":
                yield f"{indent}v = v / 2 + {number(1)} / 9"
            elif kind == "k":
                yield f"{indent}k = (k * 3 + 1) % 101"
            elif kind == "wide":
                yield f"{indent}a = a + " + ("np.sort(table[: k % 9 + 1])[-1]" if is_wide else "v @ v / 50")
            else:
                heads = {"if": f"if {number(1)} > {number(1)}:", "for": "for _ in range(k % 4):"}
                if kind == "while":
                    yield f"{indent}n{depth} = 0"
                yield indent + heads.get(kind, f"while n{depth} < 9 and {number(1)} < 2:")
                if kind == "while":
                    yield f"{indent}    n{depth} += 1"
                yield from block(indent + "    ", depth - 1)

    lines = [
        "import numpy as np",
        "def lane(v, k, table):",
        "    a, b = table[k], v[1]",
        "    for _ in range(k % 3 + 1):",
    ]
    lines += [*block("        ", 2), "    return a + b, k, v"]
    path, names = folder / f"lane{seed}.py", {"__name__": f"lane{seed}"}
    path.write_text("\n".join([*lines, ""]))
    exec(compile(path.read_text(), str(path), "exec"), names)
    return names["lane"]


@pytest.mark.parametrize("seed", range(4))
def test_random_lanes(seed, tmp_path):
    mapped, r = pir.vmap(random_lane(seed, tmp_path), (0, 0, None)), np.random.default_rng(seed)
    args = r.normal(size=(301, 3)), r.integers(0, 40, 301), TABLE
    compiled = [pir.jit(mapped, threads=threads, check_leaks=True) for threads in (1, 2)]
    alone, shared = (function(*args) for function in compiled)
    for x, y, wanted in zip(alone, shared, mapped(*args), strict=True):
        np.testing.assert_array_equal(x, y)
        np.testing.assert_allclose(x, wanted, 1e-9, 1e-9)
    failing, bad = np.sort(r.choice(301, 5, replace=False)), args[1].copy()
    bad[failing] = 500 + np.arange(5)
    for function in compiled:
        with pytest.raises(PirError, match="index 500 "):
            function(args[0], bad, TABLE)
        np.testing.assert_array_equal(function(*args)[0], alone[0])


def decay(y, rates):
    t = 0.0
    while y @ y > 0.01:
        y, t = y - 0.1 * rates * y * (1 + 0.1 * np.sin(y)), t + 0.1 * rates[0]
    return y * t


def test_short_axes_are_compiled_in_and_guarded():
    mapped = pir.vmap(decay, (0, None))
    compiled = pir.jit(mapped, threads=2)
    for count, size, form, kept in [(9, 3, "SIMD on threads", 1), (5, 3, "", 1), (9, 20, "threads", 2), (0, 3, "", 2)]:
        args = rng.normal(size=(count, size)), rng.uniform(1, 2, size)
        for _ in range(2):
            np.testing.assert_allclose(compiled(*args), mapped(*args), 1e-12)
        assert len(compiled.executables) == kept
        assert not form or forms(compiled, *args) == {"vmap": form}
    assert compiled(np.zeros((0, 30)), np.ones(30)).shape[0] == 0


def test_the_profile_says_why_not():
    compiled = pir.jit(pir.vmap(lambda x: np.sort(decay(x, x * x + 1))))
    compiled(x := rng.normal(size=(4, 3)))
    text = compiled.executables[0].profile({"x": x}, repeat=1).table()
    assert re.search(r"vmap at .*: threads\n(    not .*\n)*    not SIMD: line \d+: pir.sort has no form", text), text


def spin(k):
    if k == 1:
        raise ValueError(f"lane with {k}")
    while k > 1:
        k = k % 5 + 2
    return np.sort(np.arange(k + 1))[0]


def test_a_failure_stops_later_lanes_and_a_time_limit_all():
    compiled = pir.jit(pir.vmap(spin), threads=2, check_leaks=True)
    with pytest.raises(ValueError, match="lane with 1"):
        compiled(np.array([0, 1, 2, 2, 2]))
    executable = compiled.executables[0]
    for lanes in ([2, 2], [0, 0, 0, 2]):
        with pytest.raises(PirError, match="time"):
            executable.run({"k": np.array(lanes)}, timeout=0.05)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        compiled(np.array([0, 2]))
    np.testing.assert_array_equal(compiled(np.zeros(5, int)), [0] * 5)


def collatz(n):
    steps = 0
    while n != 1:
        assert n > 0, "not positive"
        n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
    return steps


@needs_cc
def test_in_a_compiled_file_and_a_library(tmp_path):
    numbers = np.arange(1, 600)
    wanted = pir.vmap(collatz)(numbers)
    executable, library = made(pir.jit(pir.vmap(collatz)).program(numbers), tmp_path)
    executable.save(tmp_path / "map.pirc")
    np.testing.assert_array_equal(pir.load_executable(tmp_path / "map.pirc", threads=2).run({"n": numbers})[0], wanted)
    with Caller(library, check_leaks=1, threads=2) as model:
        assert "not positive" in failure(model.run, 500 - numbers)[1]
        np.testing.assert_array_equal(model.run(numbers)[0], wanted)


def test_on_cuda(emulated):  # noqa: F811
    def both(ys, rates):
        total = 0.0
        for i in pir.prange(len(ys)):
            total += ys[i, 0]
        return pir.vmap(decay, (0, None))(ys, rates).sum() + total

    args = rng.normal(size=(3, 2)), np.array([3.0, 4.0])
    function = pir.value_and_grad(both, ["rates"])
    for x, wanted in zip(to_host(pir.jit(function, device="cuda")(*args)), function(*args), strict=True):
        np.testing.assert_allclose(x, wanted, 1e-9)


def test_one_memory_limit_holds_for_all_threads():
    def lane(n):
        return np.sort(np.sin(np.arange(n)))[0]

    sizes = np.full(6, 50_000)
    alone = pir.jit(pir.vmap(lane), threads=1)
    wanted = alone(sizes)
    limit = alone.executables[0].memory_stats().peak_bytes * 5 // 4
    compiled = pir.jit(pir.vmap(lane), threads=2, memory_limit=limit)
    np.testing.assert_array_equal(compiled(sizes), wanted)
    assert compiled.executables[0].memory_stats().peak_bytes <= limit
    with pytest.raises(MemoryLimitError):
        compiled(2 * sizes)


def test_gradients_keep_one_tape_for_each_thread():
    def loss(ys, rates):
        return np.sin(pir.vmap(decay, (0, None))(ys, rates)).sum()

    def looped(ys, rates):
        return sum([np.sin(decay(y, rates)).sum() for y in ys])

    rates, ys, peaks = rng.uniform(0.05, 0.1, 20), rng.normal(size=(60, 20)), []
    alone, shared = (pir.jit(pir.grad(loss, ["ys", "rates"]), threads=n, check_leaks=True) for n in (1, 2))
    for x, y, wanted in zip(
        alone(ys, rates), shared(ys, rates), pir.grad(looped, ["ys", "rates"])(ys, rates), strict=True
    ):
        np.testing.assert_array_equal(x, y)
        np.testing.assert_allclose(x, wanted, 1e-9, 1e-12)
    assert forms(shared, ys, rates) == {"vmap": "threads", "gradient of vmap": "threads"}
    for copies in (1, 4):
        alone(np.tile(ys, (copies, 1)), rates)
        peaks.append(alone.executables[0].memory_stats().peak_bytes)
    assert peaks[1] - peaks[0] < 8 * 3 * ys.nbytes  # a tape has hundreds of rows


W = rng.normal(size=(64, 64)) / 8
LOSSES = {
    "table": lambda x: pir.vmap(lambda i: x.ravel()[i] * np.sin(x.ravel()[i + 1]))(np.arange(90)).sum(),
    "nested": lambda x: (pir.vmap(pir.vmap(lambda p, q: np.tanh(p @ q), (None, 0)), (0, None))(x, x) ** 2).sum(),
    "columns": lambda x: pir.vmap(lambda c: (np.log(c @ c), np.sqrt(c - 99)), 1)(x)[0].sum(),
    "batch": lambda x: (pir.vmap(lambda row: np.tanh(np.tanh(row @ W) @ W))(x) ** 2).sum(),
    "second": lambda x: (pir.grad(lambda z: pir.vmap(lambda c: np.sin(c @ c))(z).sum(), ["z"])(x)[0] ** 2).sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_by_differences(name):
    loss, x, step = LOSSES[name], rng.normal(size=(20, 64)) / 8, rng.normal(size=(20, 64))
    value = pir.jit(loss)
    wanted = (value(x + 1e-6 * step) - value(x - 1e-6 * step)) / 2e-6
    assert (pir.grad(loss, ["x"])(x)[0] * step).sum() == pytest.approx(wanted, 1e-5)
