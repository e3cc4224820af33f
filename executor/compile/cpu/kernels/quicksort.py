"""A quicksort on whole vectors, as a routine that all programs share; and a stable order of keys, which is made of it.

A range is partitioned from one buffer into another, from both ends inward, and a short one is sorted in registers by
Batcher's bitonic network. The keys are of 32 or 64 bits. Floats among them hold no NaN, and one kind of zero.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from pir.dialects.reduce import extreme
from pir.dialects.types import I32, I64, DType
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.kernels.masks import true_bits
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import PTR, SHARED, Function, Int, Unit, Val, element_type
from pir.executor.compile.cpu.support import libc
from pir.executor.compile.cpu.target import compiling_for, target
from pir.executor.targets import CpuTarget

NETWORKS = (2, 4, 8, 16)
"""How many vectors each sorts."""
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def padding() -> int:
    """The bytes past the last key of a buffer that may be read, and written back as they were."""
    return NETWORKS[-1] // 2 * target().vector_bytes


def require(e: Emitter, dtype: DType) -> None:
    """Lets the program's kernels call `sort` on keys of this dtype, and with int64 `order` too."""
    e.shared.routines[f"sort_{dtype}"] = _text(dtype, target())


def sort(f: Function, dtype: DType, keys: Val, spare: Val, low: Int, high: Int, start: Int, stop: Int) -> None:
    """Puts the right keys, of those from `low` to `high`, at the positions from `start` to `stop`. Others may be lost."""
    f.call(f"pir_sort_{dtype}", None, keys, spare, keys, low, high, start, stop)


def order(f: Function, dtype: DType, keys: Val, words: Val, spare: Val, count: Val) -> Val:
    """Leaves in the low bits of `words` the positions that sort some integer keys. Gives the mask of those bits."""
    s, first = Lanes(f), f.load(keys, dtype)

    def look(i: Val, bounds: tuple[Val, Val]) -> tuple[Val, Val]:
        words[i], key = i, f.load(keys.at(i, dtype.itemsize), dtype)
        return f.min(bounds[0], key), f.max(bounds[1], key)

    lowest, highest = (s.cast(x, I64) for x in f.loop(0, count, look, (first, first)))
    width = count.bit_length()
    f.call(f"pir_order_{dtype}", None, keys, words, spare, 0, count, width, lowest, (highest - lowest).bit_length())
    return (1 << width) - 1


def _define_order(f: Function, dtype: DType) -> None:
    """A word has as many of its key's highest bits as fit above its position. Words that tie go on to the next bits."""
    keys, words, spare, low, high, width, lowest, bits = f.arguments
    taken = f.min(bits, 63 - width)
    left, mask, digit = bits - taken, (1 << width) - 1, (1 << taken) - 1

    def pack(i: Val) -> None:
        position = words[i] & mask
        key = Lanes(f).cast(f.load(keys.at(position, dtype.itemsize), dtype), I64)
        words[i] = ((key - lowest) >> left & digit) << width | position

    def ties(start: Val) -> Val:
        own = words[start] >> width
        stop = f.repeat(start + 1, lambda i: (i < high) & ((words[i] >> width) == own), lambda i: i + 1)
        with f.when(stop - start > 1):
            f.call(f.name, None, keys, words, spare, start, stop, width, lowest, left)
        return stop

    f.loop(low, high, pack)
    sort(f, I64, words, spare, low, high, low, high)
    with f.when(left > 0):
        f.repeat(low, lambda start: start < high, ties)


class _Network:
    """Each bit of an element's place in the order is a bit of its vector's number, or of its lane's.

    Elements are only compared across vectors, so a bit of the lane first changes places with one of the vector.
    """

    def __init__(self, vectors: Sequence[Val]) -> None:
        self.vectors, self.s = list(vectors), Lanes(vectors[0].f, vectors[0].lanes)
        outer, inner = len(vectors).bit_length() - 1, self.s.lanes.bit_length() - 1
        self.of_vector, self.of_lane = [*range(outer)], [*range(outer, outer + inner)]

    def sorted(self) -> list[Val]:
        inner, count = len(self.of_lane), len(self.of_vector) + len(self.of_lane)
        stages = [(top, bit) for top in range(count) for bit in range(top, -1, -1)]
        for number, (top, bit) in enumerate(stages):
            self._bring(bit, [*(later for _, later in stages[number:]), *range(count - 1, -1, -1)])
            if bit == top:
                self._reverse_upper_halves(top)
            for i, j in self._pairs(bit):
                a, b = self.vectors[i], self.vectors[j]
                self.vectors[i], self.vectors[j] = (self.s.f.select(self.s.op(x, a, b), a, b) for x in ("lt", "gt"))
        for bit in range(inner):
            if self.of_lane[bit] != bit:
                self._bring(bit, range(count - 1, -1, -1))
                self._exchange(bit, bit)
        places = [sum((i >> n & 1) << bit for n, bit in enumerate(self.of_vector)) for i in range(len(self.vectors))]
        return [self.vectors[places.index(place)] for place in sorted(places)]

    def _pairs(self, bit: int) -> list[tuple[int, int]]:
        step = 1 << self.of_vector.index(bit)
        return [(i, i + step) for i in range(len(self.vectors)) if not i & step]

    def _bring(self, bit: int, coming: Sequence[int]) -> None:
        """Makes `bit` one of the vector's, for the one that is needed last."""
        if bit in self.of_lane:
            self._exchange(max(self.of_vector, key=coming.index), self.of_lane.index(bit))

    def _exchange(self, bit: int, lane_bit: int) -> None:
        for i, j in self._pairs(bit):
            self.vectors[i], self.vectors[j] = self.s.exchanged(self.vectors[i], self.vectors[j], 1 << lane_bit)
        self.of_vector[self.of_vector.index(bit)], self.of_lane[lane_bit] = self.of_lane[lane_bit], bit

    def _reverse_upper_halves(self, top: int) -> None:
        across, within = (sum(1 << n for n, x in enumerate(bits) if x < top) for bits in (self.of_vector, self.of_lane))
        old = list(self.vectors)
        for _, j in self._pairs(top):
            x = old[j ^ across]
            self.vectors[j] = x.f.picked(x, [lane ^ within for lane in range(x.lanes)]) if within else x


def _lanes(dtype: DType) -> int:
    return target().vector_bytes // dtype.itemsize


def _lanes_below(f: Function, count: Val, dtype: DType) -> Val:
    width, lanes = I64 if dtype.itemsize == 8 else I32, _lanes(dtype)
    return f.pack([f.constant(i, width) for i in range(lanes)]) < Lanes(f, lanes).cast(count, width)


def _sort_few(f: Function, dtype: DType, source: Val, home: Val, count: Val) -> None:
    lanes, size = _lanes(dtype), dtype.itemsize

    def by_network(vectors: int) -> None:
        full = 0 if vectors == NETWORKS[0] else vectors // 2

        def unless_past(i: int, x: Val, other: Callable[[], Val]) -> Val:
            return x if i < full else f.select(_lanes_below(f, count - i * lanes, dtype), x, other())

        last = functools.partial(f.constant, extreme(dtype, True), dtype, lanes)
        given = [unless_past(i, f.load(source.at(i * lanes, size), dtype, lanes), last) for i in range(vectors)]
        for i, x in enumerate(_Network(given).sorted()):
            place = home.at(i * lanes, size)
            f.store(place, unless_past(i, x, functools.partial(f.load, place, dtype, lanes)))

    for vectors in NETWORKS:
        with f.when(count <= vectors * lanes):
            by_network(vectors)
            f.leave()


def _pivot(f: Function, dtype: DType, keys: Val, count: Val) -> Val:
    """The median of keys from all over the range. The address has a say in which, so that no input is always bad."""
    lanes = _lanes(dtype)
    step, chance = count // (2 * lanes), (f.coerced(keys, I64) + count) * f.value(_GOLDEN)
    places = [step * i + ((chance >> (55 - i)).masked(0xFF) * step >> 8) for i in range(2 * lanes)]
    samples = [f.load(keys.at(place, dtype.itemsize), dtype) for place in places]
    return f.part(_Network([f.pack(samples[:lanes]), f.pack(samples[lanes:])]).sorted()[1], 0, 1)


def _chosen_first(x: Val, chosen: Val) -> Val:
    """A vector of up to eight lanes, by a table of orders."""
    f, halves = x.f, x.dtype.itemsize // 4
    orders = [sorted(range(x.lanes), key=lambda lane: -(bits >> lane & 1)) for bits in range(1 << x.lanes)]
    table = f.data(bytes(halves * lane + half for lanes in orders for lane in lanes for half in range(halves)))
    count = x.lanes * halves
    picks = f.convert("zext", f.load(table.at(true_bits(chosen) * count, 1), np.dtype(np.uint8), count), I32)
    words = f.emit(f"bitcast {x} to {picks.type}", I32, count)
    name = "llvm.x86.avx2.permd" if count == 8 else "llvm.x86.avx512.permvar.si.512"
    return f.emit(f"bitcast {f.call(name, I32, words, picks, lanes=count)} to {x.type}", x.dtype, x.lanes)


def _deal(x: Val, goes_low: Val, goes_high: Val | None, low: Val, high: Val) -> tuple[Val, Val]:
    """Stores the lanes that go low from `low` on, and the others, or those named, below `high`. Gives the new ends.

    It may spoil a vector's length from each end inward.
    """
    f, s, size = x.f, Lanes(x.f, x.lanes), x.dtype.itemsize

    def count(mask: Val) -> Val:
        return s.cast(mask, I64) if x.lanes == 1 else f.intrinsic("ctpop", true_bits(mask))

    lows = count(goes_low)
    highs = x.lanes - lows if goes_high is None else count(goes_high)
    if x.lanes == 16:
        suffix = "v16" + {"float": "f32", "i32": "i32"}[element_type(x.dtype)]
        zeros, rest = s.constant(0, x.dtype), s.op("not", goes_low) if goes_high is None else goes_high
        name = f"llvm.x86.avx512.mask.compress.{suffix}"
        first, second = (f.call(name, x.dtype, x, zeros, mask, lanes=16) for mask in (goes_low, rest))
        f.store(low, first)
        filled = _lanes_below(f, highs, x.dtype)
        f.call(f"llvm.masked.store.{suffix}.p0", None, second, high.at(-highs, size), f.constant(size, I32), filled)
    else:
        dealt = x if x.lanes == 1 else _chosen_first(x, goes_low)
        f.store(low, dealt)
        f.store(high.at(-x.lanes, size), dealt if goes_high is None else _chosen_first(x, s.op("not", goes_high)))
    return low.at(lows, size), high.at(-highs, size)


def _partition(f: Function, source: Val, spare: Val, count: Val, comparison: str, pivot: Val) -> Val:
    """Gives how many keys went low. The odd ones go first, so the room between the ends is always whole vectors."""
    dtype, size = pivot.dtype, pivot.dtype.itemsize
    s = Lanes(f, _lanes(dtype) if "avx2" in target().features else 1)
    bound, ends, odd = f.splat(pivot, s.lanes), (spare, spare.at(count, size)), count % s.lanes
    if isinstance(odd, Val):
        x, is_odd = f.load(source, dtype, s.lanes), _lanes_below(f, odd, dtype)
        goes_low = s.op(comparison, x, bound)
        ends = _deal(x, goes_low & is_odd, s.op("not", goes_low) & is_odd, *ends)

    def deal(i: Val, ends: tuple[Val, Val]) -> tuple[Val, Val]:
        x = f.load(source.at(i, size), dtype, s.lanes)
        return _deal(x, s.op(comparison, x, bound), None, *ends)

    middle, _ = f.loop(odd, count, deal, ends, s.lanes)
    return (f.coerced(middle, I64) - f.coerced(spare, I64)) // size


Range = tuple[Val, Val, Val, Val]
"""The buffer that has its keys, the other one, and its ends."""


def _define_sort(f: Function, dtype: DType) -> None:
    """It calls itself for the shorter side, so its depth is the logarithm of the count."""
    source, spare, home, low, high, start, stop = f.arguments
    size = dtype.itemsize

    def is_long(current: Range) -> Val:
        *_, low, high = current
        f.leave_if((high <= start) | (low >= stop) | (low == high))
        return high - low > NETWORKS[-1] * _lanes(dtype)

    def divide(current: Range) -> Range:
        source, spare, low, high = current
        keys, room, count = source.at(low, size), spare.at(low, size), high - low
        pivot = _pivot(f, dtype, keys, count)
        middle = low + _partition(f, keys, room, count, "lt", pivot)

        def past_the_equal_ones() -> Range:
            equal = _partition(f, keys, room, count, "le", pivot)
            with f.when(spare != home):
                libc.memcpy(f, home.at(low, size), room, equal * size)
            return spare, source, low + equal, high

        def past_the_shorter_side() -> Range:
            is_low = middle - low < high - middle
            shorter = f.select(is_low, low, middle), f.select(is_low, middle, high)
            f.call(f.name, None, spare, source, home, *shorter, start, stop)
            return spare, source, f.select(is_low, middle, low), f.select(is_low, high, middle)

        return f.branch(middle == low, past_the_equal_ones, past_the_shorter_side)

    source, _, low, high = f.repeat((source, spare, low, high), is_long, divide)
    _sort_few(f, dtype, source.at(low, size), home.at(low, size), high - low)


@functools.cache
def _text(dtype: DType, chosen: CpuTarget) -> str:
    unit = Unit()
    with compiling_for(chosen):
        _define_sort(Function(unit, f"pir_sort_{dtype}", [PTR] * 3 + [I64] * 4), dtype)
        for keys in (I32, I64) if dtype == I64 else ():
            _define_order(Function(unit, f"pir_order_{keys}", [PTR] * 3 + [I64] * 5), keys)
    return SHARED + unit.text()
