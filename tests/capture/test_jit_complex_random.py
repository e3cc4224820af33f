"""Seeded random functions of complex numbers and arrays, with loops, branches and writes, against the plain function."""

import copy
import importlib.util
import random

import numpy as np
import pytest
from complex_support import normal

import pir


class Writer:
    """`p` is Python's complex and `s` NumPy's scalar; `u` and `v` are vectors and `m` a matrix. No statement grows them much."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def pick(self, *forms, depth=0):
        """Each capital letter in a form stands for an expression of its kind."""
        makers = {"S": self.scalar, "V": self.vector, "I": self.index, "C": self.condition}
        return "".join(makers[c](depth) if c in makers else c for c in self.rng.choice(forms))

    def index(self, depth):
        return self.pick("i", "-1", "0", "2", "(i + 1) % 4")

    def scalar(self, depth):
        if depth >= 2:
            return self.pick("p", "s", "0.5j", "x[I]", "u[I]", "m[I, I]", "m[I][I]", "u[I].imag")
        forms = "(S + S)", "(S * S)", "(S / (2 + abs(S) * 1j))", "S.conjugate()", "V.mean()", "(np.vdot(V, V) / 4)"
        return self.pick(*forms, "(S if C else S)", "complex(S.real, S.imag)", "S", "(S ** 2)", depth=depth + 1)

    def vector(self, depth):
        if depth >= 2:
            return self.pick("u", "v", "m[I]", "m[:, I]", "u[::-1]", "(1j * x)", "m.T[I]")
        forms = "(V - V)", "(V * S)", "(V * x)", "V.conj()", "(m @ V / 4)", "np.fft.ifft(V)", "np.roll(V, i)"
        return self.pick(*forms, "np.where(x > 0, V, S)", "np.exp(1j * V.real)", "V[order]", "V", depth=depth + 1)

    def condition(self, depth):
        return self.pick("abs(S) > 0.61", "S.real < 0.13", "i % 2", depth=2)

    def statements(self, count, indent):
        for _ in range(count):
            if len(indent) < 16 and self.rng.random() < 0.25:
                yield indent + self.pick("if C:", "for i in range(n):", "for i in range(2):")
                yield from self.statements(2, indent + "    ")
                continue
            names = "p = complex(squash(S))", "s = squash(S + 0j)", "v = squash(V)", "seen.append(complex(S))"
            elements = (
                "u[I] = squash(S)",
                "m[I, I] += squash(S) / 4",
                "m[I][I] = squash(S)",
                "v.imag[I] = squash(S).real",
            )
            parts = "m[I] = squash(V)", "m[:, I] = squash(V)", "u[1:] = u[:-1]", "v[x > 0] *= 1j", "u[order[:2]] = p"
            yield indent + self.pick(*names, *elements, *parts, "u.real = x", "m[1:3, ::2] = squash(S)")

    def source(self):
        head = [
            "import numpy as np",
            "def squash(z):",
            "    return z / (1 + abs(z))",
            "def f(p, s, u, m, x, order, n):",
        ]
        body = ["    i, v, seen = 1, np.zeros(4, complex), []", *self.statements(6, "    "), "    return p, s, v, seen"]
        return "\n".join([*head, *body, ""])


def check(seed, level, folder):
    source = Writer(seed).source()
    (path := folder / f"case{seed}.py").write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    theirs = (
        0.3 + 0.4j,
        normal(0)[()],
        normal(1, 4),
        normal(2, 4, 4),
        normal(3, 4).real.copy(),
        np.array([2, 0, 3, 1]),
        3,
    )
    ours = copy.deepcopy(theirs)
    got = *pir.jit(module.f, opt_level=level, check_leaks=True, threads=1)(*ours), *ours
    for actual, expected in zip(got, (*module.f(*theirs), *theirs), strict=True):
        assert type(actual) is type(expected), source
        np.testing.assert_allclose(actual, expected, 1e-10, 1e-10, err_msg=source)


@pytest.mark.parametrize(("seed", "level"), [*((seed, 0) for seed in range(6)), (10, 1), (11, 2)])
def test_random_functions(seed, level, tmp_path):
    check(seed, level, tmp_path)
