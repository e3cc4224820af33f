"""Random functions for one lane of a map: `f(x, m, k, w, table)`, with a vector, a matrix and an int of its own."""

import random

import numpy as np

WIDTH, ROWS = 5, 3

VECTORS = [
    "np.tanh({v} @ w)",
    "np.tanh(w @ {v})",
    "np.sin({v} @ W + {v})",
    "({v} * {s})",
    "({v} - {v})",
    "np.where({v} > {s}, {v}, {s})",
    "{m}.sum(0)",
    "{m}.max(axis=0)",
    "{m}[{row}]",
    "table[{row}]",
    "w[:, {i}]",
    "{v}[::-1]",
    "np.cumsum({v})",
    "np.sort({v})",
    "{v}[np.argsort({v})[::-1] // 2]",
    "np.concatenate([{v}[:2], table[0, 2:]])",
    "np.roll({v}, 2)",
    "np.pad({v}[1:-1], 1)",
    "np.tanh({m}.T @ ({m} @ {v}))",
    "np.linalg.solve(W + 4 * np.eye(5), {v})",
    "np.fft.ifft(np.fft.fft({v}) * 0.5).real",
    "table[0]",
]
MATRICES = [
    "np.tanh({m} @ w)",
    "np.tanh(w @ {m}.T).T",
    "({m} + {v})",
    "({m} * {m}[:, {i}][:, None])",
    "np.outer({v}[:3], np.cos({v}))",
    "np.stack([{v}, {v}, {v}])",
    "{m}.T.reshape(3, 5)",
    "{m}[:, np.argsort({v})]",
    "table[np.argsort({v}[:3])]",
    "table",
]
SCALARS = ["np.tanh({v} @ {v})", "{v}.mean()", "{v}[{i}]", "{m}[{row}, {i}]", "w[{i}, {i}]", "abs({m}).max()", "0.25"]
POSITIONS = ["k % 5", "n % 5", "int({v}.argmax())", "np.searchsorted(np.arange(4.0), {s})", "1", "-2"]
STATEMENTS = [
    "a = {v}.copy()",
    "b = {v}.copy()",
    "c = {m}.copy()",
    "s = float({s})",
    "a[{i}] = {s}",
    "c[{row}] = {v}",
    "c[:, {i}] += {s}",
    "c[1:][{row} % 2, ::2] = {s}",
    "b[1:3] = {s}",
    "np.add.at(a, np.argsort({v}) // 2, {v}.copy())",
    "n += 1",
    "n = (n + k) % 7",
]
FAILING = [
    "assert {s} < 1.2",
    "s += a[k + n]",
    "n += 9 // (k - 4)",
    "if {s} > 1.5: raise ValueError(f'lane with {{k}}')",
]


class Writer:
    def __init__(self, seed, uneven, failing):
        self.random, self.uneven, self.failing = random.Random(seed), uneven, failing

    def filled(self, text, depth):
        for name in ("v", "m", "s", "i", "row"):
            while (hole := "{" + name + "}") in text:
                text = text.replace(hole, self.expression(name, depth - 1), 1)
        return text

    def expression(self, kind, depth):
        if kind == "row":
            return f"({self.expression('i', depth)} % 3)"
        leaves = {"v": ["a", "b", "x"], "m": ["c", "m"], "s": ["s"], "i": ["(k % 5)", "(n % 5)", "2"]}[kind]
        if depth <= 0:
            return self.random.choice(leaves)
        forms = {"v": VECTORS, "m": MATRICES, "s": SCALARS, "i": POSITIONS}[kind]
        return f"({self.filled(self.random.choice(forms), depth)})"

    def condition(self):
        uneven = ["{s} > 0.1", "k % 2 == 0", "{v}.sum() > 0"]
        return self.filled(self.random.choice(uneven if self.uneven else ["w[0, 0] > 0", "table[1, 1] > 0"]), 2)

    def block(self, depth, in_loop=False):
        lines = []
        for _ in range(self.random.randint(2, 3)):
            kind = self.random.choice(["plain", "plain", "if", "for", "while"] if depth else ["plain"])
            if kind == "plain":
                forms = FAILING if self.failing and self.random.random() < 0.4 else STATEMENTS
                lines.append(self.filled(self.random.choice(forms), 2).replace("{{", "{").replace("}}", "}"))
                if in_loop and self.random.random() < 0.2:
                    lines.append(f"if {self.condition()}: break")
            elif kind == "if":
                lines += [f"if {self.condition()}:", *self.indented(depth, in_loop)]
                if self.random.random() < 0.5:
                    lines += ["else:", *self.indented(depth, in_loop)]
            elif kind == "for":
                trips = self.random.choice(["k % 4", "n % 3 + 1", "len(table)"]) if self.uneven else "len(table)"
                lines += [f"for j{depth} in range({trips}):", f"    b[j{depth}] += s", *self.indented(depth, True)]
            else:
                lines += [f"t{depth} = 0", f"while t{depth} < len(table) and {self.condition()}:", f"    t{depth} += 1"]
                lines += [*self.indented(depth, True), f"n += t{depth}"]
        return lines

    def indented(self, depth, in_loop):
        return ["    " + line for line in self.block(depth - 1, in_loop)]


def source(seed, uneven, failing=False):
    lines = ["a, b, c, s, n = x.copy(), np.zeros_like(x), m.copy(), 0.5, 0", *Writer(seed, uneven, failing).block(2)]
    head = f"import numpy as np\nW = np.random.default_rng(0).normal(size=({WIDTH}, {WIDTH})) / 2\n"
    return head + "def f(x, m, k, w, table):\n" + "".join(f"    {line}\n" for line in [*lines, "return a, b, c, s, n"])


def arguments(seed, lanes):
    rng = np.random.default_rng([seed, lanes])
    own = rng.normal(size=(lanes, WIDTH)), rng.normal(size=(lanes, ROWS, WIDTH)), rng.integers(0, 6, lanes)
    return *own, rng.normal(size=(WIDTH, WIDTH)), rng.normal(size=(ROWS, WIDTH))
