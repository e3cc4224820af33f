"""Random functions that write to their arguments through every kind of view, against themselves as plain Python."""

import os
import random
import runpy

import numpy as np
import pytest
from jit_support import assert_same

import pir

MANY = 20 if os.environ.get("PIR_TEST_MODELS") else 1

# A field is filled anew each time: M is a matrix of 4 by 4, V a vector of 4, I an index, N a number and C a condition.
FORMS = {
    "M": [
        *["p", "q", "r"] * 6,
        "{M}.T",
        "{M}[::-1]",
        "np.fliplr({M})",
        "np.asarray({M})",
        "{M}[None].squeeze(0)",
        "{M}.copy()",
        "({M} + {V})",
        "({M} if {C} else {M})",
    ],
    "V": [
        *["u", "v"] * 3,
        "{M}[{I}]",
        "{M}[:, {I}]",
        "{M}.T[{I}]",
        "{V}[::-1]",
        "{V}[-4:][:9]",
        "{V}.copy()",
        "{M}.sum(0)",
        "a.ravel()[3:7]",
        "c.reshape(-1)[::5]",
        "{M}.flat[2:6]",
    ],
    "I": ["0", "2", "-1", "i", "n % 4", "({N} % 4)"],
    "N": ["1", "n", "i", "{V}[{I}]", "{M}[{I}, {I}]", "{M}.flat[{I}]", "{V}.max()"],
    "C": ["n > 1", "i % 2", "{N} % 3 == 0"],
    "S": [
        "p, q = q, p",
        "p, q, r = q, r, p",
        "u, v = v, {V}",
        "r = {M}",
        "u = {V}",
        "{M}[{I}, {I}] = {N}",
        "{M}[{I}][{I}] += {N}",
        "{M}[{I}] = {V} + 1",
        "{M}[1:, :2] -= {M}[:-1, 2:]",
        "{M}[...] = {M} + 0",
        "{M}[:] = {N}",
        "{M}[{M} % 2 == 0] = {N}",
        "{V}[{I}] = {N}",
        "p += {M}",
        "v *= {N}",
        "np.subtract({M}, {V}, out={M})",
        "np.add({V}, {N}, out={V}, where={V} % 2 == 0)",
        "np.add.at({V}, {V} % 4, {N})",
        "np.maximum.at({M}, ({V} % 4, {I}), {V} + 0)",
        "{M}.flat[{I} :: 3] = {V} + 0",
        "{V}.fill({N})",
        "{V}.sort()",
        "np.copyto({M}, {V} + 0)",
        "np.fill_diagonal({M}, {N})",
        "np.put({M}, {V} % 16, {N})",
    ],
}
HEADS = ["if {C}:", "for i in range(n):", "for u in {M}:"]


class Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)

    def filled(self, form):
        first, brace, rest = form.partition("{")
        if not brace:
            return first
        return first + self.filled(self.rng.choice(FORMS[rest[0]])) + self.filled(rest[2:])

    def block(self, depth, in_loop=False):
        lines = []
        for _ in range(self.rng.randint(2, 3)):
            if depth and self.rng.random() < 0.4:
                head = self.filled(self.rng.choice(HEADS))
                lines += [head, *(f"    {line}" for line in self.block(depth - 1, in_loop or head[:3] == "for"))]
            elif in_loop and self.rng.random() < 0.1:
                lines.append(self.filled("if {C}: break"))
            else:
                lines.append(self.filled("{S}"))
        return lines

    def source(self):
        start = ["c = np.arange(16).reshape(4, 4).copy()", "p, q, r, u, v, i = a, b, c, a[0], b[:, 1], 1"]
        lines = [*start, *self.block(2), self.filled("return c + 0, {M} + 0, {V} + 0, {N}")]
        return "import numpy as np\n\ndef f(a, b, n):\n" + "".join(f"    {line}\n" for line in lines)


PAIRS = [
    lambda m: (m[:16].reshape(4, 4), m[32:48].reshape(4, 4)),
    lambda m: (m[:16].reshape(4, 4), m[32:].reshape(4, 8)[::-1, 1::2]),
    lambda m: (m[:16].reshape(4, 4).T, m[32:48].reshape(4, 4)),
    lambda m: (m[:32].reshape(4, 8)[:, ::2], m[:32].reshape(4, 8)[:, 1::2]),
    lambda m: (m[:16].reshape(4, 4),) * 2,
]


def is_honoured(seed, folder, level):
    path = folder / f"f{seed}.py"
    path.write_text(Writer(seed).source())
    plain = runpy.run_path(str(path))["f"]
    compiled, pair = pir.jit(plain, opt_level=level, threads=1, check_leaks=True), PAIRS[seed % len(PAIRS)]
    try:
        for n in 3, 0, 2:
            ours, theirs = (np.random.default_rng(seed + n).integers(-9, 9, 64) for _ in range(2))
            expected = plain(*pair(theirs), n)
            try:
                got = compiled(*pair(ours), n)
            except pir.PirError as error:
                assert error.place.file == str(path) and "may share its memory" in error.message, error
                return False
            assert_same((got, ours), (expected, theirs))
    except Exception as error:
        error.add_note(f"seed {seed}:\n{path.read_text()}")
        raise
    return True


@pytest.mark.parametrize(("level", "count"), [(0, 25), (2, 5)])
def test_random_writes(tmp_path, level, count):
    honoured = [is_honoured(seed, tmp_path, level) for seed in range(1000 * level, 1000 * level + count * MANY)]
    assert sum(honoured) >= 0.7 * len(honoured), "refusing everything would keep the rule too"
