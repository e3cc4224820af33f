"""Attention for a few queries, as in decoding, where the time goes into reading the keys and values once.

Vectors lie along the head's size. A task takes a few heads of one group, at one position, through some blocks of the
keys, so that even one group gives every thread work. A second kernel merges the blocks.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from pir.dialects.sizes import is_, known
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.kernels.attention.problem import (
    BLOCK_KEYS,
    Problem,
    Sums,
    Vectors,
    chains,
    finite_top,
    larger,
    merged,
    merging,
    scratch,
    weight,
)
from pir.executor.compile.cpu.kernels.functions import Real
from pir.executor.compile.cpu.kernels.loops import Stream, ceil_div, each_index, unravel
from pir.executor.compile.cpu.llvm.code import Function, Int, Val
from pir.executor.compile.cpu.target import target

PART_KEYS = 256
"""About the most keys that a task takes. Past one block, the number of such parts is even."""
MOST_HEADS = 4
AHEAD = 16
"""How many keys early a key or a value is fetched."""
CACHE_LINE = 64


class Plan(NamedTuple):
    lanes: int
    heads: int
    """Those that a task takes together."""
    parts: Int
    blocks: Int
    records: Val
    """For each head, position and block: the largest score, the sum of the weights, and from the second vector on the
    weighted sum of the values. Before that sum is made, its place holds the scaled query."""

    def record(self, p: Problem, row: Int, block: Int) -> Val:
        return self.records.at((row * self.blocks + block) * _record_length(p, self.lanes), p.dtype.itemsize)


def _record_length(p: Problem, lanes: int) -> Int:
    return lanes + p.scale.f.max(p.size, p.value_size)


def _blocks_between(f: Function, first: Int, end: Int) -> tuple[Int, Int]:
    low = first // BLOCK_KEYS
    return low, f.select(first < end, ceil_div(end, BLOCK_KEYS), low)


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


def queries_as_heads(p: Problem) -> Problem:
    """A few queries of a single head share their keys as the heads of a group do, and can then read them together."""
    if not (is_(p.groups, 1) and is_(p.share, 1) and known(p.queries) and p.queries <= 2 * MOST_HEADS):
        return p

    def turned(x: Stream) -> Stream:
        return x.along([0, 2, 1, *range(3, len(x.strides))])

    q, out, first, end = map(turned, (p.q, p.out, p.first, p.end))
    mask = turned(p.mask) if p.mask else None
    return p._replace(q=q, out=out, first=first, end=end, mask=mask, share=p.queries, queries=1)


def launch(e: Emitter, p: Problem) -> None:
    f, lanes = e.f, _lanes(p)
    together = known(p.share) and is_(p.first.strides[1], 0) and is_(p.end.strides[1], 0)
    heads = max(n for n in range(1, MOST_HEADS + 1) if p.share % n == 0) if together else 1
    parts = f.select(p.keys <= BLOCK_KEYS, 1, 2 * ceil_div(p.keys, 2 * PART_KEYS))
    rows, blocks = p.batch * p.groups * p.share * p.queries, ceil_div(p.keys, BLOCK_KEYS)
    records = scratch(e, e.product([rows, blocks, _record_length(p, lanes), p.dtype.itemsize]))
    q, k, v = (x._replace(strides=(*x.strides[:3], 1)).general(3) for x in (p.q, p.k, p.v))
    general = p.general(f)._replace(q=q, k=k, v=v)
    # With its stride in the code, a vector of keys needs one register for its addresses and not one for each key.
    general = general._replace(k=general.k._replace(strides=(*general.k.strides[:2], p.k.strides[2], 1)))
    plan = Plan(lanes, heads, f.value(parts), f.value(blocks), records)

    def take_parts(f: Function, arguments: tuple[Problem, Plan], first: Val, end: Val) -> None:
        f.loop(first, end, _Part(f, *arguments).run)

    # One thread gets about 8 bytes in a cycle from beyond its own caches, which is where a layer's keys are by now.
    cycles = e.product([rows // heads, p.keys, (p.size + p.value_size) * p.k.dtype.itemsize // 8 + 1])
    e.launch("attention by rows", (general, plan), take_parts, rows // heads * parts, cycles)
    cycles = e.product([rows, blocks, 24 + p.value_size // lanes])
    arguments = plan, general._replace(q=None, k=None, v=None, mask=None)  # type: ignore[arg-type]
    e.launch("join attention", arguments, _join, rows, cycles)


class _Part:
    def __init__(self, f: Function, p: Problem, plan: Plan) -> None:
        self.f, self.p, self.plan, self.x = f, p, plan, Vectors(f, p.dtype, plan.lanes)
        pitch = BLOCK_KEYS + 2 * plan.lanes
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
        first, end = p.bounds(f, indices[0])
        low, high = _blocks_between(f, first, end)
        keys, values = (stream.moved([batch, group]) for stream in (p.k, p.v))

        def take(block: Int) -> None:
            records = [plan.record(p, row, block) for row in rows]
            vectors = [x.at(record, x.lanes) for record in records]
            start = f.max(block * BLOCK_KEYS, first)
            count = f.min((block + 1) * BLOCK_KEYS, end) - start

            def scale(i: Int) -> None:
                for index, query in zip(indices, vectors, strict=True):
                    x.store(query, i, x(p.q.moved(index).load(i, x.lanes)) * x(p.scale))

            def score(j: Int) -> None:
                """The last vector of keys moves back if it would pass the end of the tensor."""
                self.score(indices, vectors, keys, f.min(start + j, p.keys - x.lanes), start)

            f.loop(0, p.size, scale, step=x.lanes)
            f.loop(0, count, score, step=x.lanes)
            self.weigh(count, records)
            self.add_values(values._replace(data=values.moved([start]).data), count, vectors)

        f.loop(low + (high - low) * part // plan.parts, low + (high - low) * (part + 1) // plan.parts, take)

    def read(self, line: Stream, i: int, later: Int) -> Real:
        """A vector of a key or a value. It also starts to fetch the same from the one `later` elements on."""
        f, itemsize = self.f, line.dtype.itemsize
        if i * itemsize % CACHE_LINE == 0:
            f.prefetch(line.data.at(later, itemsize).at(i, itemsize))
        return self.x(line.load(i, self.x.lanes))

    def score(
        self, indices: Sequence[Sequence[Int]], queries: Sequence[Val], keys: Stream, key: Int, start: Int
    ) -> None:
        """The scores of one vector of keys, for each head.

        A vector is taken as segments of `width` lanes, each with the partial sums of one key. Accumulator `j` has the
        keys `j`, `j + width` and so on, so a transposition within the segments puts each key in its own lane.
        """
        f, p, x = self.f, self.p, self.x
        keys, width = keys._replace(data=keys.moved([key]).data), chains(p.dtype)

        def segments(keys: Stream, j: int) -> list[Real]:
            """Vector `s` has segment `s` of the next elements of each of an accumulator's keys."""
            lines = [self.read(keys.moved([i]), 0, AHEAD * keys.strides[0]) for i in range(j, x.lanes, width)]
            return x.transposed(lines, width)

        def partial_sums(first: int, count: int) -> Sums:
            def term(i: Int, totals: Sums) -> Sums:
                moved = keys._replace(data=keys.data.at(i, keys.dtype.itemsize))
                factors = [[x.repeated(query, i + s, width) for query in queries] for s in range(0, x.lanes, width)]
                results = []
                for j, row in enumerate(totals, first):
                    sums = [*map(x, row)]
                    for line, of_heads in zip(segments(moved, j), factors, strict=True):
                        sums = [line.times_plus(q, total) for q, total in zip(of_heads, sums, strict=True)]
                    results.append([total.value for total in sums])
                return results

            zeros: Sums = [x.filled(0, len(queries))] * count
            return f.loop(0, p.size, term, zeros, x.lanes)

        count = max(n for n in (1, 2, width) if n == 1 or n * len(queries) <= self.accumulators * 3 // 4)
        totals = [row for first in range(0, width, count) for row in partial_sums(first, count)]
        for index, scores, sums in zip(indices, self.scores, zip(*totals, strict=True), strict=True):
            score = p.capped(functools.reduce(operator.add, x.transposed([*map(x, sums)])))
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

        def raise_to_power(j: Int) -> None:
            for scores, shift in zip(self.scores, shifts, strict=True):
                x.store(scores, j, weight(x.load(scores, j) - shift))

        def add(j: Int, totals: Sequence[Val]) -> Sequence[Val]:
            return [(one(total) + one.load(scores, j)).value for total, scores in zip(totals, self.scores, strict=True)]

        one = Vectors(f, p.dtype, 1)
        f.loop(0, count, raise_to_power, step=x.lanes)
        for record, top, total in zip(records, tops, f.loop(0, count, add, one.filled(0, len(records))), strict=True):
            f.store(record, f.pack([top, total]))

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
        low, high = _blocks_between(f, *p.bounds(f, index))

        def weigh(block: Int, state: tuple[Val, Val]) -> tuple[Val, Val]:
            """The two factors take the place of the block's largest score and its sum."""
            record = plan.record(p, row, block)
            top, old, new = merging(one(state[0]), one.load(record, 0))
            total = merged(one(state[1]), old, one.load(record, 1), new)
            one.store(record, 0, old)
            one.store(record, 1, new)
            return top.value, total.value

        def column(i: Int) -> None:
            def term(block: Int, total: Val) -> Val:
                record = plan.record(p, row, block)
                return merged(x(total), x.repeated(record, 0), x.load(record, x.lanes + i), x.repeated(record, 1)).value

            result = normalised(x(f.loop(low, high, term, x(0).value)))
            p.out.moved(index).store(x.s.cast(result.value, p.out.dtype), i)

        nothing = one(-math.inf).value, one(0).value
        normalised = p.normaliser(x(f.loop(low, high, weigh, nothing)[1]))
        f.loop(0, p.value_size, column, step=x.lanes)

    each_index(f, first, end, [p.batch, p.groups * p.share, p.queries], join)
