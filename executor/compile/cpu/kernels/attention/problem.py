"""What both attention kernels are given, and the arithmetic that they share.

Both round in the same places, so a query's result has the same bits whichever kernel it goes to, and whatever other
queries or hidden keys come with it:

1. A score is the sum of `chains` partial sums, taken in order. Term `i` goes to partial sum `i % chains`.
2. The keys are cut at the multiples of `BLOCK_KEYS`. A block's weights are relative to its own largest score, and they
   and the weighted values are summed key by key. A hidden key adds zero.
3. The blocks are merged one after another, by `merging` and `merged`. A block of hidden keys changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pir.dialects.types import BOOL, F32, DType
from pir.executor.abi import Header
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.kernels import functions
from pir.executor.compile.cpu.kernels.functions import Real
from pir.executor.compile.cpu.kernels.loops import Stream
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import Function, Int, Val
from pir.executor.compile.cpu.support import pool

BLOCK_KEYS = 64
NEGLIGIBLE = {4: -104.0, 8: -746.0}
"""By item size: a score that is further below the largest has a weight that rounds to 0."""
_HEADROOM = 32
"""A weight is first made this many powers of two too large, so that its exponent is a normal one."""
_POWER_OF_TWO = (1, 0.693146978, 0.240222421, 0.0555073374, 0.00967151264, 0.00132647291)
"""`2 ** r` from -1/2 to 1/2, within 1e-7."""


Sums = Sequence[Sequence[Val]]
"""A tile of vectors that a loop keeps in registers."""


class Problem(NamedTuple):
    """Each stream has strides for the batch, the head and the position; all but the bounds have one more."""

    q: Stream
    k: Stream
    v: Stream
    out: Stream
    first: Stream
    end: Stream
    mask: Stream | None
    scale: Val
    batch: Int
    groups: Int
    share: Int
    """The heads in a group."""
    queries: Int
    keys: Int
    size: Int
    value_size: Int
    softcap: float
    fill: float
    cutoff: float
    guard: str

    @property
    def dtype(self) -> DType:
        """That of the arithmetic."""
        return self.scale.dtype

    def general(self, f: Function) -> Problem:
        """With the counts and the outer strides as arguments, so that one kernel serves many shapes."""
        q, k, v, out, first, end = (x.general(3) for x in (self.q, self.k, self.v, self.out, self.first, self.end))
        mask = self.mask.general(3) if self.mask else None
        batch, groups, queries, keys = map(f.value, (self.batch, self.groups, self.queries, self.keys))
        streams = self._replace(q=q, k=k, v=v, out=out, first=first, end=end, mask=mask)
        return streams._replace(batch=batch, groups=groups, queries=queries, keys=keys)

    def bounds(self, f: Function, index: Sequence[Int]) -> tuple[Int, Int]:
        """The keys that one query sees, as a range within those that there are."""
        first = f.min(f.max(self.first.moved(index).load(), 0), self.keys)
        return first, f.min(f.max(self.end.moved(index).load(), first), self.keys)

    def capped(self, scores: Real) -> Real:
        return functions.tanh(scores / self.softcap) * self.softcap if self.softcap else scores

    def masked(self, scores: Real, bias: Real) -> Real:
        """A key that a bool mask hides gets the fill, whatever its score."""
        assert self.mask
        if self.mask.dtype == BOOL:
            return scores.unless(bias < 0, self.fill)
        if self.cutoff > -math.inf:
            scores = scores.unless(bias < self.cutoff, 0)
        return scores + bias

    def normaliser(self, total: Real) -> Callable[[Real], Real]:
        """What turns a weighted sum of values into the result, given the sum of the weights."""
        inverse, sound = 1 / total, total > 0
        if self.guard == "empty":
            inverse = inverse.unless(total.equals(0), 0)

        def normalised(x: Real) -> Real:
            result = x.times_plus(inverse, 0)  # the sign of a zero would tell whether a hidden block was skipped
            return x.like(0).unless(sound, result) if self.guard == "nan" else result

        return normalised


class Vectors:
    """Arithmetic on vectors of one float type and width."""

    def __init__(self, f: Function, dtype: DType, lanes: int) -> None:
        self.f, self.dtype, self.lanes, self.s = f, dtype, lanes, Lanes(f, lanes)

    def __call__(self, x: Val | float) -> Real:
        """Any number or vector, in this type and width. A bool is an element of a mask: 0 if it is true, or -inf."""
        if not isinstance(x, Val):
            return Real(self.s, self.s.constant(x, self.dtype))
        if x.dtype == BOOL:
            return self(-math.inf).unless(Real(self.s, self.f.splat(x, self.lanes)), 0)
        return Real(self.s, self.f.splat(Lanes(self.f, x.lanes).cast(x, self.dtype), self.lanes))

    def filled(self, number: float, count: int) -> Sequence[Val]:
        """The first state of a loop."""
        return [self(number).value] * count

    def at(self, pointer: Val, i: Int) -> Val:
        return pointer.at(i, self.dtype.itemsize)

    def load(self, pointer: Val, i: Int = 0) -> Real:
        return self(self.f.load(self.at(pointer, i), self.dtype, self.lanes))

    def repeated(self, pointer: Val, i: Int = 0, width: int = 1) -> Real:
        """`width` elements, as often as they fit."""
        x = self.f.load(self.at(pointer, i), self.dtype, width)
        if width in (1, self.lanes):
            return self(x)
        return self(self.f.picked(x, [lane % width for lane in range(self.lanes)]))

    def store(self, pointer: Val, i: Int, x: Real) -> None:
        self.f.store(self.at(pointer, i), x.value)

    def across(self, primitive: str, x: Real) -> Val:
        return self.s.across(primitive, x.value)

    def transposed(self, rows: Sequence[Real], width: int = 1) -> list[Real]:
        return [*map(self, self.s.transposed([row.value for row in rows], width))]


def chains(dtype: DType) -> int:
    """How many partial sums a score has: as many as fill the 16 bytes within which shuffles are cheap."""
    return 16 // dtype.itemsize


def larger(top: Real, x: Real) -> Real:
    """One instruction, which passes over a NaN in `x`. The weight of that score is NaN all the same."""
    return top.unless(x > top, x)


def finite_top(top: Real) -> Real:
    """What to subtract from scores whose largest is `top`, so that hidden keys get 0 even if all are hidden."""
    return top.unless(top.equals(-math.inf), 0)


def merging(before: Real, block: Real) -> tuple[Real, Real, Real]:
    """From the largest score so far and that of a block: the new largest, and the two factors for `merged`."""
    top = larger(before, block)
    shift = finite_top(top)
    return top, weight(before - shift), weight(block - shift)


def merged(before: Real, old: Real, block: Real, new: Real) -> Real:
    """A sum over the blocks so far, with one more."""
    return before.times_plus(old, block * new)


def weight(x: Real) -> Real:
    """`exp(x)` where `x` is not positive, in half the instructions of the general one."""
    if x.value.dtype != F32:
        return functions.exp(x)
    # Adding this rounds to an integer, and leaves the exponent of its power in the low bits.
    magic = 1.5 * 2**23 + x.bias + _HEADROOM
    shifted = x.times_plus(1 / math.log(2), magic)
    rest = x.times_plus(1 / math.log(2), x.like(magic) - shifted)
    power = rest.polynomial(_POWER_OF_TWO) * x.from_bits(shifted.bits() << x.fraction_bits)
    return power.unless(x < NEGLIGIBLE[4], 0) * 2.0**-_HEADROOM


def scratch(e: Emitter, nbytes: Int) -> Val:
    """The block that products use too."""
    header = pool.scratch(e.f, e.context, nbytes)
    e.fail_if(header == 0)
    return header.record(Header).data
