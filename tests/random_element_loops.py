"""Seeded random loops on elements and short slices, whose indices often leave their range. All arithmetic is exact.

`python tests/random_element_loops.py FIRST LAST` checks those seeds.
"""

import random
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np

import pir

VECTORS, TABLES = ["u", "v", "x"], ["s", "t", "m"]
HEAD = """import numpy as np


def f(x, m, n, k):
    u, v, s, t = x + 1, np.zeros(len(x), np.int64), m * 2, m.T.copy()
    total, count, kept = np.int64(0), 0, x[:2] * 1
"""


class Writer:
    def __init__(self, seed):
        self.r, self.counters = random.Random(seed), []

    def fill(self, *templates):
        return self.r.choice(templates).format_map(self)

    def __getitem__(self, field):
        names = {"i": self.counters, "V": VECTORS, "W": VECTORS[:2], "T": TABLES, "S": TABLES[:2]}
        return self.r.choice(names[field]) if field in names else getattr(self, field)()

    def at(self):
        if self.r.random() < 0.6:
            return self.fill("{i}", "{i}", "{i} - 1", "n - 1 - {i}", "0", "-1")
        return self.fill(
            "{i} + k", "{i} - {i}", "{i} * k", "-1 - {i}", "({i} + 1) % n", "{V}[{i}] % n", "min({i} + 1, n - 1)", "k"
        )

    def element(self):
        return self.fill("{V}[{at}]", "{T}[{at}, {at}]", "{T}[{at}][{at}]", "{T}[:, {at}][{at}]", "{V}[::-1][{at}]")

    def target(self):
        return self.fill("{W}[{at}]", "{S}[{at}, {at}]", "{S}[{at}][{at}]", "{S}[::-1][{at}, ::-1][{at}]")

    def number(self):
        return self.fill("{element}", "{element} + {element}", "max({element}, {element})", "{i} * {element}", "{i}")

    def vector(self, names=("V", "T")):
        """One of length n."""
        line, table = (f"{{{name}}}" for name in names)
        return self.fill(
            f"{line}[:n]", f"{table}[{{at}}, :n]", f"{table}[:n, {{at}}]", f"{line}[:n][::-1]", f"{line}[-n:]"
        )

    def part(self):
        return self.vector(("W", "S"))

    def test(self):
        return self.fill("{i} > 0", "{i} + k < n", "{element} > {element}", "{element} % 3 == 0", "k > 0", "{i} != {i}")

    def statement(self):
        if self.r.random() < 0.75:
            return self.fill(
                "{target} = {number}",
                "{target} += {number}",
                "{target} -= {number}",
                "total += {number}",
                "count += {i} * k + 1",
                "{target}, {target} = {element}, {element}",
            )
        end = self["i"]
        return self.fill(
            "{part}[:] = {vector} + {vector}",
            f"{{part}}[:{end}] -= {{element}} * {{vector}}[:{end}]",
            f"total += {{vector}}[{end}:] @ {{vector}}[{end}:]",
            "total += ({vector} - {vector}).sum()",
            "{S}[{at}] = {T}[{at}]",
            "{S}[:, {at}] = {S}[:, {at}] + {T}[:, {at}]",
            "{W}[1:] = {W}[:-1] * 3",
            "kept = {S}[{at}].copy()",
            "u, v = v, u",
        )

    def block(self, depth, count):
        lines = []
        for _ in range(count):
            roll = self.r.random()
            if roll < 0.2 and len(self.counters) < 2:
                lines += self.loop(depth + 1)
            elif roll < 0.4 and depth < 3:
                lines += [f"if {self.test()}:", *self.block(depth + 1, 1)]
            elif roll < 0.45:
                lines += [f"if {self.test()}:", self.fill("    break", "    continue")]
            else:
                lines.append(self.statement())
        return ["    " + line for line in lines]

    def loop(self, depth):
        ranges = ["n", "n", "1, n", "n - 1, -1, -1", "0, n, 2", "k, n"] + [f"{outer}, n" for outer in self.counters]
        head = f"for {'ij'[len(self.counters)]} in range({self.r.choice(ranges)}):"
        self.counters.append("ij"[len(self.counters)])
        lines = [head, *self.block(depth, self.r.randint(1, 3))]
        self.counters.pop()
        return lines

    def function(self):
        lines = [*self.loop(0), *self.loop(0), "return u, v, s, t, total, count, kept"]
        return HEAD + "".join(f"    {line}\n" for line in lines)


def calls(seed):
    """The arrays are as long as the loops, or longer. The longest loops are past a vector, and past the checked trips."""
    r = np.random.default_rng(seed)
    for size, n, k in ((5, 5, 0), (9, 4, 1), (9, 4, 2), (6, 6, -1), (1, 1, 0), (45, 45, 1), (80, 70, 1), (4, 3, 2**62)):
        yield r.integers(-9, 9, size), r.integers(-9, 9, (size, size)), n, k


def check(seed, folder):
    """Gives how many calls returned, and how many failed."""
    path = Path(folder, f"f{seed}.py")
    path.write_text(Writer(seed).function())
    plain = runpy.run_path(str(path))["f"]
    compiled, outcomes = pir.jit(plain, threads=1, check_leaks=True), [0, 0]
    for call in calls(seed):
        where = f"seed {seed}, size {len(call[0])}, n and k {call[2:]}:\n{path.read_text()}"
        try:
            with np.errstate(over="ignore"):
                expected = plain(*call)
        except (IndexError, OverflowError):
            expected = None
        try:
            got = compiled(*call)
        except pir.PirError as error:
            assert error.place.file == str(path), where
            assert expected is None or (call[3] == 2**62 and "64 bits" in error.message), f"{error}\n{where}"
            outcomes[1] += 1
            continue
        assert expected is not None, f"Python fails, in {where}"
        np.testing.assert_equal(got, expected, where)
        outcomes[0] += 1
    return outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(*map(int, sys.argv[1:])):
            print(seed, *check(seed, folder), flush=True)
