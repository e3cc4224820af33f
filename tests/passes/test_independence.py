"""Random `prange` loops, with their grains run from the last to the first. A wrong proof then shows, with no race needed."""

import random

import numpy as np
import pytest

import pir
from pir.passes import spread

SEEDS = range(3)
LOOPS = 8


@pytest.fixture
def backwards(monkeypatch):
    """Gives a list that gets an entry for each loop that is shared."""
    forwards, shared = spread._Spreading._range, []

    def in_reverse(self, parameters):
        b, (first, end, grain, *given) = self.b, parameters
        shared.append(self)

        def trip(low, *carried):
            results = forwards(self, [low, b.minimum(low + grain, end), grain, *carried])
            return [low > first, low - grain, *results]

        return b.loop(first < end, [first + (end - first - 1) // grain * grain, *given], trip)[1:]

    monkeypatch.setattr(spread._Spreading, "_range", in_reverse)
    monkeypatch.setattr(spread, "GRAIN_CYCLES", 1)
    monkeypatch.setenv("PIR_CACHE_DIR", "")
    return shared


def random_loop(r):
    own = r.choice(["i", "i", "i + 1", "i + k", "2 * i", "i * k", "i - 2"])

    def place():
        return r.choice([own] * 9 + ["i", "i - 1", "k", "-1", f"{own} + 1", "20 - i", "x[i]"])

    def number():
        return r.choice(["x[i]"] * 6 + ["i", "i", f"v[{place()}]", f"m[{place()}, 1]", r.choice(["s", "best", "last"])])

    def statement():
        forms = [
            f"v[{place()}] = {number()} % 7",
            f"v[{place()}] += {number()} % 7",
            f"v[{own} : {own} + 2] += 1",
            f"m[{place()}] = m[{place()}] // 2 + {number()} % 7",
            f"m[{place()}, 1:] -= {number()} % 7",
            f"for j in range(k):\n    v[{own} + j] = v[{own} + j] // 2 + i",
            f"s {r.choice(['+=', '+=', '-=', '^='])} {number()} % 7",
            f"row += m[{place()}]",
            f"best = {r.choice(['max', 'max', 'min'])}(best, {number()})",
            f"if x[i] {r.choice(['>', '>', '>='])} best:\n    best, last = {r.choice(['x[i]', 'x[i]', 'x[i] + 1'])}, i",
            f"last = {r.choice(['5', number()])}",
        ]
        text = r.choice(forms)
        return text if r.random() < 0.7 else f"if {number()} % 2:\n" + indented(text)

    body = "\n".join(statement() for _ in range(r.randint(1, 3)))
    return f"for i in pir.prange({r.choice(['n', '1, n', 'k, n', '-2, n'])}):\n{indented(body)}"


def indented(text):
    return "\n".join(f"    {line}" for line in text.splitlines())


@pytest.mark.parametrize("seed", SEEDS)
def test_shared_trips_may_run_in_any_order(seed, backwards, tmp_path):
    r, path, names = random.Random(seed), tmp_path / "loops.py", {"__name__": "loops", "pir": pir, "np": np}
    start = "s, best, last, row = x[0], x[1], x[2], m[0].copy()"
    loops = [f"{start}\n{random_loop(r)}\nseen[{n}] = s, best, last, row.sum()" for n in range(LOOPS)]
    path.write_text("def loops(x, v, m, seen, n, k):\n" + indented("\n".join(loops)) + "\n")
    exec(compile(path.read_text(), str(path), "exec"), names)
    compiled, rng = pir.jit(names["loops"], threads=1, check_leaks=True), np.random.default_rng(seed)
    for n, k in [(12, 1), (12, 2), (9, 3), (12, 0), (0, 1)]:
        wanted = [rng.integers(0, 9, shape) for shape in (12, 40, (40, 3), (LOOPS, 4))]
        found = [x.copy() for x in wanted]
        names["loops"](*wanted, n, k)
        compiled(*found, n, k)
        np.testing.assert_equal(found, wanted, path.read_text())
    assert backwards
