"""Seeded random functions on lists, dicts, sets, deques and heaps, compared with plain Python."""

import importlib.util
import random

import numpy as np
import pytest
from jit_support import assert_same

import pir
from pir.capture import Refusal

# For each family: how its containers start, what a function returns, and its statements. {n} is a number, and {k} a key.
FAMILIES = {
    "lists": (
        ["a, b = [0, 1], x.tolist()", "a, b = [0] * len(x), []", "a = b = [1, 2, 3]"],
        "a, b",
        """a.append({n}); b.append({n} / 2); a.insert({n} - 3, {n}); if a: log.append(a.pop({n} % len(a)))
        a.reverse(); b.sort(key=lambda e: e % 3, reverse=bool({n} > 2)); a, b = b, a; b = a[{n} - 4 :: 2]; b = sorted(a)
        if a: a[{n} % len(a)] = {n}; del a[{n} : {n} + 2]; a[1 : {n}] = b[:2]; log.append(a.count({n})); a += b[-2:]
        if 2 in a: a.remove(2); log.append(int(a < b)); log.append(b[{n} - 1]); b.clear(); heapq.heappush(a, {n})
        if a: log.append(heapq.heappop(a)); heapq.heapify(b); bisect.insort(b, {n}); log.append(max(a, default=0))""",
    ),
    "rows": (
        ["t = [[1], [2, 3], []]; r = t[0]", "t = [[0] * 3 for _ in x]; r = [5]", "t = [[7]] * len(x); r = t[-1]"],
        "t, r",
        """t[{n} % len(t)].append({n}); r = t[{n} % len(t)]; r.append({n}); t.append([{n}, {n}]); t.append(r)
        t[{n} % len(t)] = [{n}] * ({n} % 4); t[0], t[-1] = t[-1], t[0]; if len(t) > 1: r = t.pop({n} % len(t))
        if r: r[-1] += 1; r = r[:]; t.sort(key=len); t.insert({n}, r + [1]); log.append(sum(map(len, t)))
        if t[0]: log.append(t[0].pop(0)); t[-1].reverse(); t = t[-4:]; log.append(t[0][{n} % 2]); r.insert(1, {n})""",
    ),
    "dicts": (
        ["d, g = {}, defaultdict(list)", "d, g = {(1, 1): 0, (2, 0): 1}, defaultdict(list, {0: [1]})"],
        "d, g",
        """d[{k}] = {n}; d[{k}] = d.get({k}, 0.5) + 1; log.append(d.pop({k}, -1)); log.append(d.setdefault({k}, {n}))
        if d: log.append(d.popitem()[1]); log.append(len(d)); log.append(sum(d.values())); g[{n}].append({n})
        d = {{k: e for k, e in d.items() if e != {n}}}; log.append(len(g.pop({n}, []))); g[{n} % 2] = [{n}]
        log.append(d[{k}]); d.update({{{k}: 1}}); d = d.copy(); if len(d) > 9: d.clear(); log.extend(g[{n}])""",
    ),
    "sets": (
        ["s, u = set(), {8, 0}", "s, u = set(x.tolist()), set()"],
        "list(s), list(u)",
        """s.add({n} * 8); s.add({n} * 37 - 50); u.add({n} / 2); s.discard({n} * 8); if s: log.append(s.pop())
        s |= u; s -= u; u = s & u; s ^= u; u = s.copy(); u = s - u; s.update(range({n}, 60, 7)); s.remove({n} * 8)
        log.extend(s); log.append(int(u <= s)); s &= u; s, u = u, s""",
    ),
    "deques": (
        ["q = deque()", "q = deque([1, 2], maxlen=len(x))"],
        "q",
        """q.append({n}); q.appendleft({n}); if q: log.append(q.pop()); if q: log.append(q.popleft()); q.rotate({n} - 2)
        q.extend([{n}, 1]); q.extendleft(range({n} % 3)); log.append(q[{n} % 2]); q.reverse(); q = q.copy()""",
    ),
}
NUMBERS = ["v", "v", "i", "int(v)", "(v + i)", "2", "len(log) % 7"]
CALLS = [np.random.default_rng(n).integers(0, 7, n) for n in (1, 4, 9, 14)]


class Blanks(dict):
    def __init__(self, rng):
        self.rng = rng

    def __missing__(self, name):
        number = f"({self.rng.choice(NUMBERS)})"
        return number if name == "n" else f"({number} % 4, {self['n']} % 2)"


def source_of(family, seed):
    rng = random.Random(f"{family} {seed}")
    starts, result, text = FAMILIES[family]
    statements = [part.strip() for line in text.splitlines() for part in line.split(";")]

    def block(count, depth):
        lines = []
        for _ in range(count):
            if depth and rng.random() < 0.3:
                head = rng.choice(["if {n} > 2:", "if {n} % 2:", "for _ in range({n} % 3):"])
                lines += [head.format_map(Blanks(rng)), *("    " + line for line in block(2, depth - 1))]
            else:
                lines.append(rng.choice(statements).format_map(Blanks(rng)))
        return lines

    body = [rng.choice(starts), "log, i, v = [], 0, x[0]", *block(1, 0), "for i, v in enumerate(x):"]
    body += [*("    " + line for line in block(4, 1)), *block(1, 0), f"return log, {result}"]
    head = "import bisect, heapq\nfrom collections import defaultdict, deque\n\n\ndef f(x):\n"
    return head + "".join(f"    {line}\n" for line in body)


def loaded(source, folder):
    (path := folder / "generated.py").write_text(source)
    spec = importlib.util.spec_from_file_location("generated", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.f


def compare(function, **options):
    """With `check_leaks`, a run that follows a failed one fails too if that has left anything behind."""
    compiled = pir.jit(function, threads=1, check_leaks=True, **options)
    for x in CALLS:
        try:
            expected = function(x)
        except LookupError as error:
            with pytest.raises(type(error)) as raised:
                compiled(x)
            assert (
                isinstance(raised.value, pir.PirError)
                and raised.value.place.line == error.__traceback__.tb_next.tb_lineno
            )
        else:
            assert_same(compiled(x), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_functions_agree_with_python(family, tmp_path):
    """A function may be refused for a write that only the run could follow, but not every function."""
    agreed = 0
    for seed in range(1 if family == "sets" else 3):
        (folder := tmp_path / str(seed)).mkdir()
        try:
            compare(loaded(source_of(family, seed), folder), opt_level=0)
            agreed += 1
        except Refusal as error:
            assert "may share its memory" in error.message or "twice" in error.message
    assert agreed
