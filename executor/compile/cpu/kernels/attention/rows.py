"""Attention for a few queries, as in decoding, where the time goes into reading the keys and values once.

Vectors lie along the head's size. A task takes a few heads of one group, at one position, through a part of the keys,
so that even one group gives every thread work. A second kernel joins the parts. How the keys are split depends only on
their number.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pir.dialects.sizes import is_, known
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.kernels.attention.problem import (
    Problem,
    Sums,
    Vectors,
    finite_top,
    larger,
    scratch,
    weight,
)
from pir.executor.compile.cpu.kernels.functions import Real
from pir.executor.compile.cpu.kernels.loops import Stream, ceil_div, each_index, unravel
from pir.executor.compile.cpu.llvm.code import Function, Int, Val
from pir.executor.compile.cpu.target import target

PART_KEYS = 256
"""The most keys in a part. From a quarter of this on, the number of parts is even."""
MOST_HEADS = 4
AHEAD = 16
"""How many keys early a key or a value is fetched."""
CACHE_LINE = 64


class Plan(NamedTuple):
    lanes: int
    heads: int
    """Those that a task takes together."""
    parts: Int
    records: Val
    """For each head, position and part: the weighted sum of the values, the largest score, and the sum of the weights."""

    def record(self, p: Problem, row: Int, part: Int) -> Val:
        return self.records.at((row * self.parts + part) * (p.value_size + self.lanes), p.dtype.itemsize)


def _lanes(p: Problem) -> int:
    """The widest vector that divides the static sizes."""
    return math.gcd(target().vector_bytes // p.dtype.itemsize, *filter(known, (p.size, p.value_size)))


def suits(p: Problem) -> Int:
    """The condition that this kernel can take the problem, and that a tile's lanes would mostly be idle."""
    if (lanes := _lanes(p)) * p.dtype.itemsize < 16:
        return False
    holds = (p.queries == 1) | (p.queries * p.share <= max(lanes // 2, 4))
    holds = holds & (p.keys >= lanes) & ((p.size | p.value_size) & (lanes - 1) == 0)
    for stream in (p.q, p.k, p.v):
        holds = holds & (stream.strides[3] == 1)
    return holds


def launch(e: Emitter, p: Problem) -> None:
    f, lanes = e.f, _lanes(p)
    together = known(p.share) and is_(p.first.strides[1], 0) and is_(p.end.strides[1], 0)
    heads = max(n for n in range(1, MOST_HEADS + 1) if p.share % n == 0) if together else 1
    parts = f.select(p.keys < PART_KEYS // 4, 1, 2 * ceil_div(p.keys, 2 * PART_KEYS))
    rows = p.batch * p.groups * p.share * p.queries
    records = scratch(e, e.product([rows, parts, p.value_size + lanes, p.dtype.itemsize]))
    q, k, v = (x._replace(strides=(*x.strides[:3], 1)).general(3) for x in (p.q, p.k, p.v))
    general = p.general(f)._replace(q=q, k=k, v=v)
    # With its stride in the code, a vector of keys needs one register for its addresses and not one for each key.
    general = general._replace(k=general.k._replace(strides=(*general.k.strides[:2], p.k.strides[2], 1)))
    plan = Plan(lanes, heads, f.value(parts), records)

    def take_parts(f: Function, arguments: tuple[Problem, Plan], first: Val, end: Val) -> None:
        f.loop(first, end, _Part(f, *arguments).run)

    # One thread gets about 8 bytes in a cycle from beyond its own caches, which is where a layer's keys are by now.
    cycles = e.product([rows // heads, p.keys, (p.size + p.value_size) * p.k.dtype.itemsize // 8 + 1])
    e.launch("attention by rows", (general, plan), take_parts, rows // heads * parts, cycles)
    cycles = e.product([rows, parts, 16 + p.value_size // lanes])
    arguments = plan, general._replace(q=None, k=None, v=None, first=None, end=None, mask=None)  # type: ignore[arg-type]
    e.launch("join attention", arguments, _join, rows, cycles)


class _Part:
    def __init__(self, f: Function, p: Problem, plan: Plan) -> None:
        self.f, self.p, self.plan, self.x = f, p, plan, Vectors(f, p.dtype, plan.lanes)
        pitch = PART_KEYS + 2 * plan.lanes
        memory = f.alloca(plan.heads * pitch * p.dtype.itemsize)
        self.scores = [self.x.at(memory, head * pitch + plan.lanes) for head in range(plan.heads)]
        """For each head, with a vector to spare on both sides."""
        self.accumulators = 16 if target().vector_registers == 32 else 12 if plan.heads < MOST_HEADS else 8

    def run(self, task: Val) -> None:
        f, p, plan, x = self.f, self.p, self.plan, self.x
        teams = p.share // plan.heads
        batch, group, team, position, part = unravel(task, [p.batch, p.groups, teams, p.queries, plan.parts])
        indices = [[batch, group * p.share + team * plan.heads + head, position] for head in range(plan.heads)]
        rows = [(batch * p.groups * p.share + head) * p.queries + position for _, head, _ in indices]
        records = [plan.record(p, row, part) for row in rows]
        first, end = p.bounds(f, indices[0])
        length = (ceil_div(end - first, plan.parts) + x.lanes - 1) & -x.lanes
        start = first + part * length
        count = f.max(f.min(length, end - start), 0)
        keys, values = (stream.moved([batch, group]) for stream in (p.k, p.v))
        # The last vector of keys moves back if it would pass the end of the tensor.
        f.loop(0, count, lambda j: self.score(indices, keys, f.min(start + j, p.keys - x.lanes), start), step=x.lanes)
        self.weigh(count, records)
        self.add_values(values._replace(data=values.moved([start]).data), count, records)

    def read(self, line: Stream, i: int, later: Int) -> Real:
        """A vector of a key or a value. It also starts to fetch the same from the one `later` elements on."""
        f, itemsize = self.f, line.dtype.itemsize
        if i * itemsize % CACHE_LINE == 0:
            f.prefetch(line.data.at(later, itemsize).at(i, itemsize))
        return self.x(line.load(i, self.x.lanes))

    def score(self, indices: Sequence[Sequence[Int]], keys: Stream, key: Int, start: Int) -> None:
        """The scores of one vector of keys, for each head."""
        p, x = self.p, self.x
        queries, keys = [p.q.moved(index) for index in indices], keys._replace(data=keys.moved([key]).data)

        def dots(first: int, count: int) -> list[Real]:
            """For each head, a vector in which every `count`th lane is a term of the same key's product."""
            if count == 1 or count * len(queries) <= self.accumulators * 3 // 4:
                return [fold(terms) for terms in products(first, count)]
            halves = zip(dots(first, count // 2), dots(first + count // 2, count // 2), strict=True)
            return [added(a, b, count // 2) for a, b in halves]

        def products(first: int, count: int) -> list[list[Real]]:
            def term(i: Int, totals: Sums) -> Sums:
                factors = [x(query.load(i, x.lanes)) * x(p.scale) for query in queries]
                moved = keys._replace(data=keys.data.at(i, keys.dtype.itemsize))
                lines = (self.read(moved.moved([first + j]), 0, AHEAD * keys.strides[0]) for j in range(count))
                return [
                    [line.times_plus(q, x(total)).value for q, total in zip(factors, row, strict=True)]
                    for line, row in zip(lines, totals, strict=True)
                ]

            zeros: Sums = [x.filled(0, len(queries))] * count
            totals = self.f.loop(0, p.size, term, zeros, x.lanes)
            return [[*map(x, terms)] for terms in zip(*totals, strict=True)]

        def added(a: Real, b: Real, distance: int) -> Real:
            even, odd = map(x, x.s.exchanged(a.value, b.value, distance))
            return even + odd

        def fold(terms: Sequence[Real]) -> Real:
            half = len(terms) // 2
            return added(fold(terms[:half]), fold(terms[half:]), half) if half else terms[0]

        for index, scores, total in zip(indices, self.scores, dots(0, x.lanes), strict=True):
            score = p.capped(total)
            if p.mask:
                score = p.masked(score, x(p.mask.moved(index).load(key, x.lanes)))
            x.store(scores, key - start, score)

    def weigh(self, count: Int, records: Sequence[Val]) -> None:
        f, p, x = self.f, self.p, self.x
        for scores in self.scores:
            x.store(scores, count, x(-math.inf))

        def raise_tops(j: Int, tops: Sequence[Val]) -> Sequence[Val]:
            return [larger(x(top), x.load(scores, j)).value for top, scores in zip(tops, self.scores, strict=True)]

        tops = [
            x.across("max", x(top)) for top in f.loop(0, count, raise_tops, x.filled(-math.inf, len(records)), x.lanes)
        ]
        shifts = [finite_top(x(top)) for top in tops]

        def raise_to_power(j: Int, totals: Sequence[Val]) -> Sequence[Val]:
            powers = [weight(x.load(scores, j) - shift) for scores, shift in zip(self.scores, shifts, strict=True)]
            for scores, power in zip(self.scores, powers, strict=True):
                x.store(scores, j, power)
            return [(x(total) + power).value for total, power in zip(totals, powers, strict=True)]

        totals = f.loop(0, count, raise_to_power, x.filled(0, len(records)), x.lanes)
        for record, top, total in zip(records, tops, totals, strict=True):
            f.store(x.at(record, p.value_size), f.pack([top, x.across("add", x(total))]))

    def add_values(self, values: Stream, count: Int, records: Sequence[Val]) -> None:
        f, p, x = self.f, self.p, self.x

        def columns(first: Int, vectors: int) -> None:
            moved = values._replace(data=values.data.at(first, values.dtype.itemsize))

            def term(j: Int, totals: Sums) -> Sums:
                weights, line = [x.repeated(scores, j) for scores in self.scores], moved.moved([j])
                numbers = (self.read(line, i * x.lanes, AHEAD * values.strides[0]) for i in range(vectors))
                return [
                    [number.times_plus(w, x(total)).value for w, total in zip(weights, row, strict=True)]
                    for number, row in zip(numbers, totals, strict=True)
                ]

            zeros: Sums = [x.filled(0, len(records))] * vectors
            totals = f.loop(0, count, term, zeros)
            for i, row in enumerate(totals):
                for record, total in zip(records, row, strict=True):
                    x.store(record, first + i * x.lanes, x(total))

        done: Int = 0
        for vectors in (n for n in (8, 4, 2, 1) if n * len(records) <= self.accumulators):
            end = p.value_size - (p.value_size - done) % (vectors * x.lanes)
            f.loop(done, end, functools.partial(columns, vectors=vectors), step=vectors * x.lanes)
            done = end


def _join(f: Function, arguments: tuple[Plan, Problem], first: Val, end: Val) -> None:
    plan, p = arguments
    x, one = Vectors(f, p.dtype, plan.lanes), Vectors(f, p.dtype, 1)

    def join(index: list[Int], row: Int) -> None:
        def field(part: Int, number: int) -> Val:
            return x.at(plan.record(p, row, part), p.value_size + number)

        def weigh(part: Int, total: Val) -> Val:
            one.store(field(part, 0), 0, factor := weight(one.load(field(part, 0)) - shift))
            return one.load(field(part, 1)).times_plus(factor, one(total)).value

        def column(i: Int) -> None:
            def term(part: Int, total: Val) -> Val:
                return x.load(plan.record(p, row, part), i).times_plus(x.repeated(field(part, 0)), x(total)).value

            result = normalised(x(f.loop(0, plan.parts, term, x(0).value)))
            p.out.moved(index).store(x.s.cast(result.value, p.out.dtype), i)

        top = f.loop(0, plan.parts, lambda i, top: larger(one(top), one.load(field(i, 0))).value, one(-math.inf).value)
        shift = finite_top(one(top))
        normalised = p.normaliser(x(f.loop(0, plan.parts, weigh, one(0).value)))
        f.loop(0, p.value_size, column, step=x.lanes)

    each_index(f, first, end, [p.batch, p.groups * p.share, p.queries], join)
