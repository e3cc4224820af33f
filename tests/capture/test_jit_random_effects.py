"""Random functions that print, draw, call Python and raise: the same text, numbers, states and errors as the plain ones."""

import contextlib
import io
import os
import random
import runpy

import numpy as np
import pytest
from cuda_support import emulated  # noqa: F401
from jit_support import assert_same

import pir

MANY = 20 if os.environ.get("PIR_TEST_MODELS") else 1
HEAD = """
import numpy as np
import pir

LOG = []

class Stop(Exception):
    def __init__(self, where, value):
        super().__init__(f"stopped at {where}")
        self.value = value

def picky(x, k):
    LOG.append(k)
    if k % 7 == 6:
        raise LookupError(k)
    return np.roll(x, k), k + 1

def f(rng, old, own, x, n):
    s, k, seen, note = 0.0, 1, [], "none"
"""
CONDITIONS = ["rng.random() < 0.5", "k % 2", "n > 2", "s > 3", "old.rand() < 0.3", "x[0] > x[1]", "own.randrange(3)"]
STATEMENTS = [
    "print(k, s, x, sep=';')",
    "print(f'{k:03d} {s:.2f} {x[0]!r}', seen, end='|')",
    "print('%s/%d' % (note, len(seen)))",
    "note = f'k is {k}'",
    "s += float(np.round(rng.normal(k, 2), 2))",
    "s = s / 2 + int(4 * old.randn())",
    "k = int(rng.integers(9)) + old.randint(2) + own.randint(0, 1)",
    "k += rng.poisson(k) % 3",
    "rng.standard_normal(k)",
    "x = x + rng.integers(3, size=len(x))",
    "x[k % 3] = rng.choice(x)",
    "x = np.round(rng.uniform(x, x + 1))",
    "old.shuffle(x)",
    "x = rng.permutation(x)[::-1].copy()",
    "seen.append(int(np.random.default_rng(k).integers(99)))",
    "x, k = pir.call_python(picky, x, k, returns=(x, int))",
    "pir.call_python(LOG.append, (s, x.sum()))",
    "s += x[k // 3]",
    "assert k != 5, f'k is {k} and x is {x}'",
]
FAILURES = ["raise ValueError(f'{s:.1f} after {seen}')", "raise Stop(k, x)", "raise KeyError(k)"]


def block(r, depth):
    lines = []
    for _ in range(r.randint(1, 3)):
        kind = r.random() if depth < 3 else 1
        if kind < 0.2:
            lines += [f"for i{depth} in range(n):", *block(r, depth + 1)]
        elif kind < 0.4:
            lines += [f"if {r.choice(CONDITIONS)}:", *block(r, depth + 1), "else:", *block(r, depth + 1)]
        elif kind < 0.46:
            lines += [f"if {r.choice(CONDITIONS)} and k > 2:", f"    {r.choice(FAILURES)}"]
        else:
            lines.append(r.choice(STATEMENTS))
    return [f"    {line}" for line in lines]


def outcome(function, names, seed, n):
    """The result or the error, and all else that the call has done."""
    dice = np.random.default_rng(seed), np.random.RandomState(seed), random.Random(seed)
    with contextlib.redirect_stdout(io.StringIO()) as text:
        try:
            result = function(*dice, np.arange(3.0), n)
        except Exception as error:
            result = error
    return result, (text.getvalue(), names["LOG"], [die.random() for die in dice])


def check(seed, folder, **options):
    r, path = random.Random(seed), folder / f"f{seed}.py"
    path.write_text(
        HEAD + "\n".join([*block(r, 0), *block(r, 0), *block(r, 1), "    return s, k, seen, note, float(x[1])\n"])
    )
    ours, theirs = runpy.run_path(str(path)), runpy.run_path(str(path))
    compiled = pir.jit(ours["f"], threads=1, check_leaks=True, **options)
    try:
        for n in (0, 2, 3):
            got, effects = outcome(compiled, ours, seed + n, n)
            expected, plain = outcome(theirs["f"], theirs, seed + n, n)
            if not isinstance(expected, Exception):
                if isinstance(got, Exception):
                    raise got
                assert_same(got, expected)
            else:
                assert isinstance(got, pir.PirError) and got.place.file == str(path), got
                assert type(got).__name__ == type(expected).__name__, got
                assert isinstance(got, IndexError) or got.args == expected.args
                np.testing.assert_equal(getattr(got, "value", None), getattr(expected, "value", None))
            assert_same(effects, plain)
            assert [exe.memory_stats().live_bytes for exe in compiled.executables] == [0]
    except Exception as error:
        error.add_note(f"seed {seed}, n = {n}:\n{path.read_text().partition('def f')[2]}")
        raise


@pytest.mark.parametrize(("level", "count"), [(0, 12), (1, 3), (2, 3)])
def test_random_functions(tmp_path, level, count):
    for seed in range(1000 * level, 1000 * level + count * MANY):
        check(seed, tmp_path, opt_level=level)


def test_random_functions_on_a_gpu(tmp_path, emulated):  # noqa: F811
    for seed in range(3000, 3000 + MANY):
        check(seed, tmp_path, device="cuda")
