"""Random recursions whose arguments, results and closures may share memory: each is right, or is refused."""

import random
import runpy

import numpy as np
import pytest
from jit_support import agree

from pir.capture import Refusal

TEMPLATE = """
def outer(x, y, n):
    g, count, notes, kept = y * 2, 0, [], x + 1

    def f(a, b, k):
        nonlocal count, kept
        if k <= 0 or len(a) < 2 or len(b) < 2:
            return {base}
        r = {local}
{body}
        return {result}

    out = f({first}, n)
    {after}
    return out.sum(), {seen}
"""


def source(seed):
    choose = (generator := random.Random(seed)).choice

    def array():
        return choose(["a", "a", "b", "b", "r", "g", "kept"])

    def argument():
        return array() + choose(["", "", "", "[1:]", "[:-1]", "[::-1]", ".copy()"])

    def call():
        return f"{choose(['', 'r = '])}f({argument()}, {argument()}, k - {choose([1, 2])})"

    def statement():
        return choose(
            [
                f"{array()}[{choose([0, -1])}] += {array()}[0] + k",
                f"{array()}[:1] = count",
                f"count += int({array()}.sum()) % 3",
                f"notes.append({array()}[-1])",
                f"kept = {argument().replace('[1:]', '').replace('[:-1]', '')}",
                f"if count % 2: {call()}",
                f"for _ in range(k % 3): {call()}",
            ]
        )

    lines = [call(), *(statement() for _ in range(generator.randint(1, 4)))]
    generator.shuffle(lines)
    return TEMPLATE.format(
        base=choose(["a", "b", "a + 1", "a + 1", "g"]),
        local=choose(["a * 2", "b + 1", "a"]),
        body="\n".join(" " * 8 + line for line in lines),
        result=choose(["r", "r + 1", "a", "b * 2"]),
        first=choose(["x, y", "x + 1, y + 1", "x[1:], g", "x, x"]),
        after=choose(["pass", "pass", "out[0] += 1", "g[0] += 1"]),
        seen=choose(["count, notes", "count, g", "kept.sum(), g, notes"]),
    )


def is_taken(seed, folder, level):
    (path := folder / f"recursion{seed}.py").write_text(source(seed))
    try:
        agree(runpy.run_path(str(path))["outer"], (np.arange(5.0), np.arange(6.0) % 4, 3), opt_level=level)
    except Refusal as error:
        assert error.place.file == str(path)
        return False
    return True


@pytest.mark.parametrize(("level", "seeds"), [(0, range(10)), (2, range(10, 14))])
def test_random_recursions(level, seeds, tmp_path):
    assert sum(is_taken(seed, tmp_path, level) for seed in seeds) >= len(seeds) // 2
