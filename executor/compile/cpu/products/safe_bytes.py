"""Exact products of bytes with `vpmaddubsw`, whose sums of two products saturate at 16 bits.

Some weights of a column are *safe* together if the positive ones add up to at most 128, and the negative ones to at
least -128: then no unsigned bytes take their sum past 16 bits. A *step* is four terms of a panel, and a block's steps
are sorted into lists:

- *Doubles* are two steps whose pairs are safe together. They are added in 16 bits, and widened once.
- *Singles* are the other steps. Where a pair is not safe, its second weight is taken out.
- *Extras* are those weights, in a list for each of the panel's two vectors.

A sum is widened by `vpmaddwd` with ones. On a CPU with one integer multiplier, the doubles are widened by shifts instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pir.dialects.quantised import I8, U8
from pir.dialects.types import I32, I64
from pir.executor.abi import WORD
from pir.executor.compile.cpu.llvm.code import Function, Int, Val
from pir.executor.compile.cpu.products.byte_dots import I16, Tile, as_lanes, byte_pairs, in_turn, short_pairs
from pir.executor.compile.cpu.target import target

SAFE = 128
MOST_STEPS = 512
"""With more steps in a block, the 16-bit totals of `_add_doubles_by_shifts` could overflow."""

Halves = Sequence[Sequence[tuple[Val, Val]]]
"""A tile whose sums are each in two parts of 16 bits."""


class Steps(NamedTuple):
    """A list of weights, and for each entry where its terms are in a row of A."""

    weights: Val
    offsets: Val
    length: Int


class Sorted(NamedTuple):
    doubles: Steps
    """It counts both steps of each."""
    singles: Steps
    extras: Sequence[Steps]

    def multiplications(self, by_shifts: bool) -> Int:
        """How many instructions multiply, for one row."""
        doubles = self.doubles.length * (2 if by_shifts else 3)
        return doubles + 4 * self.singles.length + 2 * sum(x.length for x in self.extras)


def room_for(steps: Int) -> Int:
    """The bytes that `sort_steps` needs."""
    return steps * (6 * target().vector_bytes + 5 * WORD)


def _holds_anywhere(mask: Val) -> Val:
    f, bits = mask.f, f"i{mask.lanes}"
    return f.emit(f"icmp ne {bits} {f.raw(f'bitcast {mask} to {bits}')}, 0", mask.dtype)


def _largest_sum(first: Val, second: Val) -> Val:
    """For each pair of two vectors of weights: the sum of the positive ones or the negative ones, whichever is larger."""
    f, ones = first.f, first.f.constant(1, I8, first.lanes)
    above = [f.intrinsic("smax", x, f.constant(0, I8, x.lanes)) for x in (first, second)]
    below = [high - x for high, x in zip(above, (first, second), strict=True)]
    return f.intrinsic("smax", *(byte_pairs(f.intrinsic("uadd.sat", *side), ones) for side in (above, below)))


def _mended(weights: Val) -> tuple[Val, Val, Val]:
    """The weights in safe pairs, those that were taken out, and whether there are any."""
    f, pairs = weights.f, as_lanes(weights, I16)
    unsafe = f.intrinsic("smax", sums := byte_pairs(f.constant(1, U8, weights.lanes), weights), -sums) > SAFE
    extra = f.convert("sext", unsafe, I16) & pairs.masked(-256)
    return pairs - extra, extra, _holds_anywhere(unsafe)


def sort_steps(
    f: Function, room: Val, steps: Val, weights: Callable[[Int], Sequence[Val]], offset: Callable[[Int], Int]
) -> Sorted:
    """`weights` gives a step's two vectors of int8, and `offset` its place in a row of A.

    Nothing branches on the weights: an entry is always written at the end of its list, and counted if it belongs there.
    """
    size = target().vector_bytes
    words = [room.at(steps * (6 * size + n * WORD), 1) for n in range(5)]
    doubles, singles, *extras = (
        Steps(room.at(steps * start * size, 1), words[n], 0) for n, start in enumerate((0, 2, 4, 5))
    )
    others = words[4]

    def write(target: Steps, place: Int, step: Int, vectors: Sequence[Val]) -> None:
        target.offsets[place] = offset(step)
        for number, x in enumerate(vectors):
            f.store(target.weights.at((place * len(vectors) + number) * size, 1), x)

    def two(step: Val, count: Int) -> Int:
        first, second = weights(step), weights(step + 1)
        for number, vectors in enumerate((first, second)):
            write(doubles, count + number, step + number, vectors)
            others[step - count + number] = step + number
        unsafe = _holds_anywhere(f.intrinsic("smax", *map(_largest_sum, first, second)) > SAFE)
        return count + 2 - 2 * f.coerced(unsafe, I64)

    def one(place: Val, counts: Sequence[Int]) -> Sequence[Int]:
        step = others[place]
        parts = [_mended(x) for x in weights(step)]
        write(singles, place, step, [safe for safe, _, _ in parts])
        for target_, count, (_, extra, _) in zip(extras, counts, parts, strict=True):
            write(target_, count, step, [extra])
        return [count + f.coerced(found, I64) for count, (_, _, found) in zip(counts, parts, strict=True)]

    doubled = f.loop(0, steps - 1, two, 0, 2)
    with f.when(steps.masked(1) != 0):
        others[steps - 1 - doubled] = steps - 1
    none: Sequence[Int] = [0, 0]
    counts = f.loop(0, steps - doubled, one, none)
    return Sorted(
        doubles._replace(length=doubled),
        singles._replace(length=steps - doubled),
        [x._replace(length=count) for x, count in zip(extras, counts, strict=True)],
    )


def add_steps(f: Function, totals: Tile, rows: Sequence[Val], steps: Sorted, by_shifts: bool) -> Tile:
    """Adds all of a panel's lists to a tile, whose `rows` of A are unsigned."""
    if by_shifts:
        totals = _add_doubles_by_shifts(f, totals, rows, steps.doubles)
    else:
        totals = _add_list(f, totals, rows, steps.doubles, (0, 1), 2)
    totals = _add_list(f, totals, rows, steps.singles, (0, 1), 1)
    for vector, extras in enumerate(steps.extras):
        totals = _add_list(f, totals, rows, extras, (vector,), 1)
    return totals


def _add_list(
    f: Function, totals: Tile, rows: Sequence[Val], steps: Steps, vectors: Sequence[int], together: int
) -> Tile:
    size = target().vector_bytes
    ones = f.constant(1, I16, size // 2)

    def add(place: Int, state: tuple[Tile, Val]) -> tuple[Tile, Val]:
        (totals, line), new = state, []
        weights = [f.load(line.at(n * size, 1), I8, size) for n in range(together * len(vectors))]
        offsets = [steps.offsets.at(place)[n] for n in range(together)]
        for row, old in zip(rows, totals, strict=True):
            terms, sums = [f.splat(f.load(row.at(offset, 1), I32), size // 4) for offset in offsets], list(old)
            for n, vector in enumerate(vectors):
                first, *rest = map(byte_pairs, terms, weights[n :: len(vectors)])
                sums[vector] = in_turn(old[vector] + short_pairs(sum(rest, first), ones))
            new.append(sums)
        return new, line.at(len(weights) * size, 1)

    return f.loop(0, steps.length, add, (totals, steps.weights), together)[0]


def _add_doubles_by_shifts(f: Function, totals: Tile, rows: Sequence[Val], steps: Steps) -> Tile:
    """Keeps two totals of 16 bits: that of the sums' high bytes, and that of the whole sums, which wraps around.

    The total of the low bytes is below 2^16, so it follows from the two.
    """
    size = target().vector_bytes

    def shorts(number: int) -> Val:
        return f.constant(number, I16, size // 2)

    def add(place: Int, state: tuple[Halves, Val]) -> tuple[Halves, Val]:
        (halves, line), new = state, []
        offsets = [steps.offsets.at(place)[n] for n in range(2)]
        for row, old in zip(rows, halves, strict=True):
            terms, pairs = [f.splat(f.load(row.at(offset, 1), I32), size // 4) for offset in offsets], []
            for vector, (high, wrapped) in enumerate(old):
                weights = [f.load(line.at((2 * n + vector) * size, 1), I8, size) for n in range(2)]
                first, second = map(byte_pairs, terms, weights)
                both = first + second
                wrapped = in_turn(wrapped + both)
                pairs.append((in_turn(high + (both >> 8)), wrapped))
            new.append(pairs)
        return new, line.at(4 * size, 1)

    def whole(total: Val, high: Val, wrapped: Val) -> Val:
        """`vpmaddwd` takes signed numbers, so each of a lane's two low totals is 2^15 too small."""
        return total + short_pairs(high, shorts(256)) + short_pairs(wrapped - (high << 8), shorts(1)) + (1 << 16)

    start: Halves = [[(shorts(0), shorts(-(1 << 15)))] * 2] * len(rows)
    halves = f.loop(0, steps.length, add, (start, steps.weights), 2)[0]
    return [[whole(total, *x) for total, x in zip(*row, strict=True)] for row in zip(totals, halves, strict=True)]
