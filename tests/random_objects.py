"""Seeded random functions with objects, numbers of mixed classes, `match`, and loops of every sort nested in each other."""

from types import SimpleNamespace

import numpy as np
import random_functions

HEAD = """import copy
import dataclasses
from types import SimpleNamespace

import numpy as np

TABLE = [i * i % 7 for i in range(40)]


@dataclasses.dataclass
class Body:
    v: np.ndarray
    n: int = 0

    def step(self, k):
        self.v = self.v + k
        self.n += 1
        return self


class Heavy(Body):
    def step(self, k):
        self.v %= 5
        return super().step(2 * k)


@dataclasses.dataclass(frozen=True, slots=True)
class Pair:
    low: int
    high: int

    def __add__(self, other):
        return Pair(min(self.low, other.low), max(self.high, other.high))


def f(x, state, n):
    from math import floor

    a, b, c = x.copy(), x * 2, np.arange(len(x))
    i, j, k, s, t = n, 1, 0, 0, 0.0
    p, q, h, pair = Body(x + 1), Body(x - 1, n), Heavy(x * 3), Pair(0, n)
    box, last = SimpleNamespace(n=1), None
    bodies = [Body(x + m, m) for m in range(n + 2)]
    table = {m: Body(x - m) for m in range(n + 2)}
    rows = [x * m for m in range(n + 2)]
"""
EVERYTHING = "a b i j k s t p q h pair box last bodies bodies rows table".split()


def arguments(seed):
    r = np.random.default_rng(seed)
    return [
        (r.integers(-9, 9, size), SimpleNamespace(v=r.integers(-9, 9, size), n=size, log=[]), int(r.integers(0, 4)))
        for size in (3, 4, 3)
    ]


def source(seed):
    return Writer(seed, False).function()


class Writer(random_functions.Writer):
    def body(self):
        return self.fill("p", "p", "q", "h", "bodies[{N} % 2]", "bodies[-1]", "table[{N} % 2]")

    def holder(self):
        return self.fill("{body}", "{body}", "state")

    def number(self):
        if self.r.random() < 0.4:
            return self.fill("{N}", str(self.r.randrange(-2, 7)))
        return self.fill(
            "({number} + {number})",
            "int({array}[{at}])",
            "{holder}.n",
            "box.n",
            "pair.high",
            "getattr(box, 'extra', -1)",
            "TABLE[{N} % 40]",
            "floor({mixed})",
            "(0 if last is None else last.n)",
            "len(bodies)",
        )

    def mixed(self):
        """Its class depends on the path."""
        return self.fill(
            "s",
            "t",
            "max({A}[{at}], 0)",
            "min({A}[{at}] / 2, 1.0, {number})",
            "({A}[{at}] if {test} else 0.5)",
            "max(t, s)",
        )

    def array(self):
        return self.fill("({A} + {number})", "({holder}.v % 9)", "({holder}.v + 0)", "(rows[{N} % 2] + 1)", "{A}")

    def test(self):
        return self.fill(
            "{number} < {number}", "{number} % 2", "{mixed} > 1", "last is None", "pair == Pair(0, 2)", "not {N} > 1"
        )

    def simple(self):
        if self.r.random() < 0.04:
            return self.fill("assert {test}", "{N} = box.extra", "{N} = bodies[{N}].n")
        if self.r.random() < 0.15:  # these make aliases
            return self.fill(
                "p = {body}",
                "p, q = q, p",
                "last = {body}",
                "bodies.append(p)",
                "bodies.append(bodies[0])",
                "bodies = bodies[:2] * 2",
                "bodies.reverse()",
                "bodies = [e for at, e in enumerate(bodies) if at < 2 or e.n % 2]",
                "bodies = [e for e in bodies if e.n > -99]",
                "bodies = [e for e in bodies for _ in range(2)][:4]",
                "table[{N} % 3] = {body}",
                "bodies[0], bodies[1] = bodies[1], bodies[0]",
                "{body}.v = {A}",
                "{A} = {body}.v",
                "rows.append(rows[0])",
                "q = copy.copy({body})",
            )
        return self.fill(
            "{N} = {number}",
            "{A} = {array}",
            "s += {A}[{at}]",
            "t = t + {mixed}",
            "t = {mixed}",
            "{A}[{at}] = {mixed}",
            "{A}[:3] = np.array(({mixed}, {mixed}, {mixed}))",
            "{holder}.n += {number}",
            "{holder}.n = {number}",
            "{holder}.v = {array} + 0",
            "{holder}.v += {number}",
            "{holder}.v[{at}] = {number}",
            "{body}.step({number})",
            "p = Body({array} + 0, {number})",
            "q = dataclasses.replace(q, v={array} + 0)",
            "last = copy.deepcopy({body})",
            "pair += Pair({number}, {number})",
            "box.extra = {number}",
            "box.n += {number}",
            "state.log.append({number})",
            "bodies.append(Body({array} + 0, {number}))",
            "rows[{N} % 2][{at}] += {number}",
            "{N}, *_ = [e.n for e in bodies]",
        )

    def result(self):
        return "return " + ", ".join(self.r.sample(EVERYTHING, 5))

    def statement(self, depth, in_loop):
        r, kind = self.r, self.r.random() if depth < 3 else 1

        def inner(in_loop):
            return self.block(depth + 1, in_loop, r.randint(1, 2))

        if kind < 0.1:
            return [self.fill("if {test}:"), *inner(in_loop), *(["else:", *inner(in_loop)] if r.random() < 0.5 else [])]
        if kind < 0.15:
            cases = ["case 0, _:", *inner(in_loop), self.fill("case 1 | 2, {N} if {test}:"), *inner(in_loop)]
            return [self.fill("match {number} % 3, {number}:"), *("    " + line for line in cases)]
        if kind < 0.35:
            head = self.fill(
                "for {N} in range({number} % 3):",
                "for {N} in range(3):",
                "for {N} in [2, 0, 1]:",
                "for {N}, t in ((1, 0.5), (0, 2)):",
            )
            return [head, *inner(True)]
        if kind < 0.42:
            changes = [
                self.fill("e.n += {number}", "e.step({number})", "e.v -= {array}", "e.n = {body}.n + (e is bodies[0])")
            ]
            head = self.fill("for e in bodies:", "for e in bodies[{N} % 2 :]:", "for e in table.values():")
            return [head, *("    " + line for line in changes)]
        if depth and r.random() < 0.15:
            return [self.fill("if {test}:"), "    " + r.choice(["break", "continue"] * 2 * in_loop + [self.result()])]
        return [self.simple()]

    def function(self):
        return HEAD + "\n".join([*self.block(0, False, self.r.randint(3, 5)), "    " + self.result(), ""])
