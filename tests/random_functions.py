"""Seeded random Python functions, rich in aliases, views, writes and early exits. All arithmetic is exact."""

import random

import numpy as np

ARRAYS, NUMBERS, LISTS = ["a", "b", "c"], ["i", "j", "k"], ["ns", "ms"]
HEAD = """import numpy as np

SHARED = np.array([5, 3, 8, 1])


def bump(v, n):
    v[n % len(v)] += 1
    return v


def pick(u, v, n):
    if n % 2:
        return u
    return v + 1


def evens(v):
    for n in v:
        if n % 2 == 0:
            yield int(n)


def f(x, y, n):
    a, b, c = x.copy(), y * 2, np.arange(len(x))
    i, j, k = n, 1, 0
    grid = x[:, None] + y
    ns, ms, rows = [n], [], [x + 1]
    box = {"v": x - y, "n": 0}
    log = [{"v": x * 3, "n": 1}]
"""
EVERYTHING = [*ARRAYS, *NUMBERS, *LISTS, "grid", "rows", "box", "log"]


def arguments(seed):
    """Three calls, with vectors of other lengths. In the last, both arguments are one array."""
    r = np.random.default_rng(seed)
    calls = [(r.integers(-9, 9, size), r.integers(-9, 9, size), int(r.integers(0, 6))) for size in (3, 4, 5)]
    return [*calls[:2], (calls[2][0], calls[2][0], calls[2][2])]


def source(seed, generator=False):
    return Writer(seed, generator).function()


class Writer:
    def __init__(self, seed, generator):
        self.r, self.generator, self.count = random.Random(seed), generator, 0

    def fill(self, *templates):
        """One of the templates, with a new random part for each field."""
        return self.r.choice(templates).format_map(self)

    def __getitem__(self, field):
        names = {"A": ARRAYS, "N": NUMBERS, "L": LISTS}
        return self.r.choice(names[field]) if field in names else getattr(self, field)()

    def at(self):
        return self.fill("0", "1", "-1", "{N} % 3", "{N} % len(x)")

    def number(self):
        if self.r.random() < 0.5:
            return self.fill("{N}", "{N}", str(self.r.randrange(-2, 7)))
        return self.fill(
            "({number} + {number})",
            "({number} * {number} % 11)",
            "({number} // 2)",
            "int({array}[{at}])",
            "{A}[{at}]",
            "len({L})",
            "sum({L})",
            "int({array}.sum())",
            "box['n']",
            "({number} if {test} else {number})",
            "({N} or {number})",
            "max({N}, {number})",
            "sum(evens({A}))",
        )

    def array(self):
        if self.r.random() < 0.4:
            return self["A"]
        return self.fill(
            "({array} + {number})",
            "({array} * {array} % 13)",
            "({A} - {A})",
            "{array}.copy()",
            "{array}[::-1]",
            "{A}[:]",
            "{A}.reshape(-1)",
            "np.asarray({A})",
            "np.where({A} > 0, {array}, {number})",
            "grid[{at}]",
            "grid[:, {at}]",
            "grid.T[{at}]",
            "rows[-1]",
            "box['v']",
            "pick({A}, {A}, {number})",
            "({array} if {test} else {array})",
            self.r.choice(["x", "y", "(x + y)", "(x - SHARED[1])"]),
        )

    def test(self):
        return self.fill(
            "{number} < {number}",
            "{number} % 2",
            "{A}[{at}] > 0",
            "({A} > {N}).any()",
            "not {L}",
            "({N} > 1 and {test})",
            "({test} or {N} == 2)",
            "{N} in {L}",
        )

    def simple(self):
        if self.generator and self.r.random() < 0.25:
            return self.fill("yield {number}", "yield {array} + 0, {N}", "yield {array}", "yield from evens({A} + 0)")
        if self.r.random() < 0.02:
            return self.fill("x[{at}] = {number}", "y += 1", "SHARED[0] += 1", "assert {test}", "{N} = ms[0]")
        return self.fill(
            "{A} = {array}",
            "{A} = {array}",
            "{N} = int({number})",
            "{N} += int({number})",
            "{A}, {A} = {array}, {array}",
            "{A}[{at}] = {number}",
            "{A}[{at}] += {number}",
            "{A}[1:] = {array}[:-1]",
            "{A}[{A} > 2] = {number}",
            "{A} += {array}",
            "{A} %= 7",
            "grid[{at}] = {array}",
            "grid[{at}][{at}] -= {number}",
            "bump({A}, {number})",
            "{L}.append({number})",
            "{L} = {L}",
            "{L} = [m + 1 for m in {L} if m % 3]",
            "{N} = ns.pop() if ns else 0",
            "rows.append({array})",
            "rows[0][{at}] = {number}",
            "box['v'] = {array}",
            "box['v'] *= -1",
            self.r.choice(["log.append(box)", "log.append(dict(box))", "box = log[-1]", "log[0]['n'] += 1"]),
            "box['n'] += int({number})",
        )

    def result(self):
        return "return " + ", ".join(self.r.sample(EVERYTHING, 4))

    def block(self, depth, in_loop, length):
        lines = [line for _ in range(length) for line in self.statement(depth, in_loop)]
        return ["    " + line for line in lines]

    def statement(self, depth, in_loop):
        r, kind = self.r, self.r.random() if depth < 2 else 1

        def inner(in_loop):
            return self.block(depth + 1, in_loop, r.randint(1, 3))

        if kind < 0.15:
            return [self.fill("if {test}:"), *inner(in_loop), *(["else:", *inner(in_loop)] if r.random() < 0.5 else [])]
        if kind < 0.33:
            self.count += 1
            t = f"t{self.count}"
            head = r.choice(
                [
                    [self.fill("for {N} in range({number} % 4):", "for {N} in range(2):", "for {A} in grid:")],
                    [self.fill("for {N} in evens({array}):", "for {N}, {A} in enumerate(rows[:3]):")],
                    [f"{t} = 0", self.fill(f"while {t} < 3 and {{test}}:", f"while {t} < n:"), f"    {t} += 1"],
                ]
            )
            return [*head, *inner(True), *(["else:", *inner(in_loop)] if r.random() < 0.15 else [])]
        if depth and r.random() < 0.2:
            return [self.fill("if {test}:"), "    " + r.choice(["break", "continue"] * 2 * in_loop + [self.result()])]
        return [self.simple()]

    def function(self):
        body = self.block(0, False, self.r.randint(3, 6))
        return HEAD + "\n".join([*body, *["    yield n"] * self.generator, "    " + self.result(), ""])
