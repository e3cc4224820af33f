"""The kernels that sort, that find the first or the last few in order, and that suppress boxes.

Each element becomes a signed integer key, so that one stable sort serves every dtype and both directions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pir.base.dtypes import kind_of
from pir.dialects.sorting import SortingOp
from pir.dialects.types import BOOL, F32, I32, I64, DType
from pir.executor.abi import WORD
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.kernels.indexing import each_true, true_bits
from pir.executor.compile.cpu.kernels.loops import Stream, each_index, span, vector_lanes
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.kernels.scratch import launch_with_scratch, routine
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.support import libc

FEW = 128
"""Up to this many keys, comparing all pairs in vectors beats the passes of a radix sort."""
DIGIT_BITS = 8


def _key_dtype(dtype: DType) -> DType:
    return I64 if dtype.itemsize == 8 else I32


def _key(x: Val, descending: bool) -> Val:
    f, s, dtype = x.f, Lanes(x.f, x.lanes), _key_dtype(x.dtype)
    highest = s.constant(np.iinfo(dtype).max, dtype)
    if kind_of(x.dtype) == "f":
        x = x if dtype == I64 else s.cast(x, F32)
        bits = f.convert("bitcast", x, dtype)
        magnitude = bits & highest  # so that the two zeros are equal
        key = f.select(s.op("ne", x, x), highest, f.select(bits < 0, -magnitude, magnitude))
    else:
        key = s.cast(x, dtype)
        if kind_of(x.dtype) == "u" and x.dtype.itemsize == dtype.itemsize:
            key = s.op("xor", key, s.op("not", highest))
    return s.op("not", key) if descending else key


def _counting_from(f: Function, first: Int, lanes: int, dtype: DType = I64) -> Val:
    steps = f.pack([f.constant(i, dtype) for i in range(lanes)])
    return Lanes(f, lanes).cast(f.value(first), dtype) + steps


class _Items(NamedTuple):
    """Keys, and the position that each came from. Both have room for a vector past their end."""

    keys: Val
    positions: Val

    def key(self, dtype: DType, i: Int, lanes: int = 1) -> Val:
        return self.keys.f.load(self.keys.at(i, dtype.itemsize), dtype, lanes)

    def put(self, i: Int, key: Val, position: Int) -> None:
        self.keys.f.store(self.keys.at(i, key.dtype.itemsize), key)
        self.positions[i] = position

    def fill(self, dtype: DType, source: _Items, first: Int, count: Int) -> None:
        for target, origin, size in zip(self, source, (dtype.itemsize, WORD), strict=True):
            libc.memmove(target.f, target, origin.at(first, size), count * size)


def _by_pairs(f: Function, dtype: DType, source: _Items, target: _Items, count: Val) -> _Items:
    """A key's place is the number of keys that go before it."""
    lanes = vector_lanes() * 4 // dtype.itemsize
    s, places = Lanes(f, lanes), f.alloca(lanes * dtype.itemsize)

    def block(first: Val) -> None:
        own, end, place = source.key(dtype, first, lanes), f.min(first + lanes, count), s.constant(0, dtype)
        numbers = _counting_from(f, first, lanes, dtype)

        def among(j: Val, key: Val) -> Val:
            return (key < own) | (f.value(key == own) & (s.cast(j, dtype) < numbers))

        def add(precedes: Callable[[Val, Val], Val], j: Val, place: Val) -> Val:
            return place + s.cast(precedes(j, f.splat(source.key(dtype, j), lanes)), dtype)

        parts: list[tuple[Int, Val, Callable[[Val, Val], Val]]] = [
            (0, first, lambda j, key: key <= own),
            (first, end, among),
            (end, count, lambda j, key: key < own),
        ]
        for start, stop, precedes in parts:
            counted: Callable[[Val, Val], Val] = functools.partial(add, precedes)
            place = f.loop(start, stop, counted, place)
        f.store(places, place)

        def move(i: Val) -> None:
            at = Lanes(f).cast(f.load(places.at(i - first, dtype.itemsize), dtype), I64)
            target.put(at, source.key(dtype, i), source.positions[i])

        f.loop(first, end, move)

    f.loop(0, count, block, step=lanes)
    return target


def _by_digits(f: Function, dtype: DType, items: _Items, spare: _Items, count: Val) -> _Items:
    """A radix sort, from the lowest digit up. It skips a digit that all keys share. Gives where the result is."""
    s, values = Lanes(f), 1 << DIGIT_BITS
    starts, first = f.alloca(values * WORD), items.key(dtype, 0)
    varying = f.loop(1, count, lambda i, bits: bits | s.op("xor", items.key(dtype, i), first), s.constant(0, dtype))

    def by_digit(shift: Int, source: _Items, target: _Items) -> tuple[_Items, _Items]:
        def advance(key: Val) -> Val:
            counter = starts.at((s.cast(key, I64) - int(np.iinfo(dtype).min)) >> shift & (values - 1))
            counter[0] = (old := counter[0]) + 1
            return old

        def accumulate(digit: Int, total: Int) -> Int:
            own, starts[digit] = starts[digit], total
            return total + own

        def move(i: Val) -> None:
            key = source.key(dtype, i)
            target.put(advance(key), key, source.positions[i])

        libc.memset(f, starts, 0, values * WORD)
        f.loop(0, count, lambda i: advance(source.key(dtype, i)))
        f.loop(0, values, accumulate, 0)
        f.loop(0, count, move)
        return target, source

    def step(shift: Int, pair: tuple[_Items, _Items]) -> tuple[_Items, _Items]:
        differ = (s.cast(varying, I64) >> shift & (values - 1)) != 0
        return f.branch(differ, lambda: by_digit(shift, *pair), lambda: pair)

    return f.loop(0, 8 * dtype.itemsize, step, (items, spare), DIGIT_BITS)[0]


def _sort(dtype: DType, f: Function, parameters: Sequence[Val]) -> None:
    keys, positions, spare_keys, spare_positions, count = parameters
    items, spare = _Items(keys, positions), _Items(spare_keys, spare_positions)
    result = f.branch(
        count <= FEW,
        lambda: _by_pairs(f, dtype, items, spare, count),
        lambda: _by_digits(f, dtype, items, spare, count),
    )
    with f.when(result.keys != keys):
        items.fill(dtype, result, 0, count)


class _Sorting(NamedTuple):
    source: Stream
    target: Stream
    outer: Sequence[Val]
    length: Val
    start: Val
    wanted: Val
    side: Val
    """1 if the kept keys are the last in order, and else 0."""
    kept: Val
    capacity: Val
    room: Val


def argsort(e: Emitter, op: SortingOp, x: Tensor, out: Tensor, start: Int) -> None:
    """Fills `out` with the sorting positions from `start` on.

    Only the `kept` keys from the nearer end of the order up to there matter. A row is read into a buffer of about twice
    that, which is sorted and cut down whenever it is full. From then on, a key enters only if it beats the worst of them.
    """
    f, dtype, lanes = e.f, _key_dtype(x.dtype), vector_lanes()
    length, count = x.shape[op.axis], out.shape[op.axis]
    from_end = length - start < start + count
    kept = f.select(from_end, length - start, start + count)
    capacity = f.select(2 * kept + 32 < length // 3, 2 * kept + 32, length)
    room = (capacity + 2 * lanes) & -lanes
    order = [*(axis for axis in range(len(x.shape)) if axis != op.axis), op.axis]
    source = Stream(x.data, x.dtype, x.strides).along(order).general(len(order) - 1)
    target = Stream(out.data, out.dtype, out.strides).along(order).general(-1)
    sort = routine(e, ("sort", dtype), [PTR] * 4 + [I64], functools.partial(_sort, dtype))

    def kernel(f: Function, arguments: _Sorting, first: Val, end: Val, memory: Val) -> None:
        source, target, outer, length, start, count, side, kept, capacity, room = arguments
        keys, from_end = memory.at(2 * room), side != 0
        items, spare = (_Items(keys.at(i * room, dtype.itemsize), memory.at(i * room)) for i in range(2))

        def row(index: list[Int], _: Int) -> None:
            line, result = source.moved(index), target.moved(index)

            def key(i: Int, width: int = 1) -> Val:
                return _key(f.splat(line.load(i, width), width), op.descending)

            def refill(state: tuple[Val, Val]) -> tuple[Val, Val]:
                read, held = state
                items.fill(dtype, items, f.select(from_end, held - kept, 0), kept)
                worst = items.key(dtype, f.select(from_end, 0, kept - 1))

                def enter(i: Val, held: Val) -> Val:
                    items.put(held, key(i), i)
                    return held + 1

                def scan(width: int, state: tuple[Val, Val]) -> tuple[Val, Val]:
                    bound, other_way = f.splat(worst, width), f.value(f.select(from_end, (1 << width) - 1, 0))

                    def look(state: tuple[Val, Val]) -> tuple[Val, Val]:
                        i, held = state  # of equal keys the later goes last, so it wins only from the end
                        wins = Lanes(f).op("xor", true_bits(key(i, width) < bound), other_way)
                        return i + width, each_true(wins, lambda lane, held: enter(i + lane, held), held)

                    return f.repeat(state, lambda state: (state[0] + width <= length) & (state[1] < capacity), look)

                read, held = scan(1, scan(lanes, (read, kept)))
                sort(f, *items, *spare, held)
                return read, held

            span(f, 0, capacity, [lanes, 1], lambda i, n: items.put(i, key(i, n), _counting_from(f, i, n)))
            sort(f, *items, *spare, capacity)
            _, held = f.repeat((capacity, capacity), lambda state: state[0] < length, refill)
            wanted = items.positions.at(f.select(from_end, held - kept, start))
            f.loop(0, count, lambda i: result.store(wanted[i], i))

        each_index(f, first, end, outer, row)

    outer = [x.shape[axis] for axis in order[:-1]]
    rows, numbers = e.unless_empty(out.shape, e.product(outer)), (length, start, count, f.select(from_end, 1, 0))
    arguments = _Sorting(source, target, [*map(f.value, outer)], *map(f.value, (*numbers, kept, capacity, room)))
    cycles, nbytes = rows * (length // 2 + 40 * capacity), 2 * room * (WORD + dtype.itemsize)
    launch_with_scratch(e, ("argsort", op.descending), arguments, kernel, rows, cycles, nbytes)


class _Boxes(NamedTuple):
    corners: Sequence[Stream]
    overlap: Val
    out: Val
    boxes: Val
    limit: Val
    room: Val


def suppress(e: Emitter, low: Tensor, high: Tensor, overlap: Val, limit: Int, out: Tensor) -> None:
    """Holds each box in turn against those kept so far, whose corners and areas lie in five rows. It stops at `limit`."""
    dtype, count = low.dtype, out.shape[0]
    size, lanes = dtype.itemsize, vector_lanes() * 4 // dtype.itemsize

    def kernel(f: Function, arguments: _Boxes, first: Val, end: Val, memory: Val) -> None:
        corners, overlap, out, count, limit, room = arguments
        one, s = Lanes(f), Lanes(f, lanes)
        rows = [memory.at(i * room, size) for i in range(5)]
        libc.memset(f, memory, 0xFF, 5 * room * size)  # NaNs, which overlap nothing
        start: tuple[Int, Int] = 0, 0

        def judge(state: tuple[Int, Int]) -> tuple[Int, Int]:
            i, found = state
            box = [corner.moved([i]).load(axis) for corner in corners for axis in range(2)]
            box.append(one.op("mul", *(one.op("sub", box[2 + axis], box[axis]) for axis in range(2))))

            def compare(state: tuple[Int, Int]) -> tuple[Int, Int]:
                kept = [f.load(row.at(state[0], size), dtype, lanes) for row in rows]
                sides = (
                    s.op("sub", s.op("min", box[2 + axis], kept[2 + axis]), s.op("max", box[axis], kept[axis]))
                    for axis in range(2)
                )
                shared = s.op("mul", *(s.op("max", side, s.constant(0, dtype)) for side in sides))
                share = s.op("div", shared, s.op("sub", s.op("add", box[4], kept[4]), shared))
                return state[0] + lanes, true_bits(s.op("gt", share, overlap))

            stays = f.repeat(start, lambda state: (state[0] < found) & (state[1] == 0), compare)[1] == 0
            with f.when(stays):
                for row, number in zip(rows, box, strict=True):
                    f.store(row.at(found, size), number)
                f.store(out.at(i, 1), f.constant(True, BOOL))
            return i + 1, found + f.select(stays, 1, 0)

        libc.memset(f, out, 0, count)
        f.repeat(start, lambda state: (state[0] < count) & (state[1] < limit), judge)

    most = e.f.max(0, e.f.min(limit, count))
    room = (most + lanes) & -lanes
    corners = [Stream(x.data, dtype, x.strides).general(-1) for x in (low, high)]
    arguments = _Boxes(corners, overlap, out.data, *map(e.f.value, (count, most, room)))
    launch_with_scratch(e, "suppress", arguments, kernel, 1, count * (20 + most // 2), 5 * room * size)
