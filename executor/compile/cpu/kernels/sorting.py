"""The kernels that sort, that find the first or the last few in order, and that suppress boxes.

For its position, each element becomes a signed integer key, so that one stable sort serves every dtype and both directions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pir.base.dtypes import kind_of
from pir.base.ownership import ALIGNMENT
from pir.dialects.reduce import wide_dtype
from pir.dialects.sorting import SortingOp
from pir.dialects.types import BOOL, F32, I32, I64, DType
from pir.executor.abi import WORD
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.kernels import quicksort
from pir.executor.compile.cpu.kernels.loops import Stream, each_index, fold_span, span, vector_lanes
from pir.executor.compile.cpu.kernels.masks import each_true, true_bits
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.kernels.scratch import launch_with_scratch, routine
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.support import libc

FEW = 128
"""Up to this many keys, comparing all pairs in vectors beats a quicksort."""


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
        key = _flipped(s.cast(x, dtype), x.dtype)
    return s.op("not", key) if descending else key


def _flipped(key: Val, dtype: DType) -> Val:
    """From the bits of an integer of `dtype` to a signed key in the same order, and back."""
    if kind_of(dtype) != "u" or dtype.itemsize != key.dtype.itemsize:
        return key
    s = Lanes(key.f, key.lanes)
    return s.op("xor", key, s.constant(np.iinfo(key.dtype).min, key.dtype))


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


def _by_words(f: Function, dtype: DType, items: _Items, spare: _Items, count: Val, is_last: Val) -> None:
    """Each of `spare` must have a word for each key. If `is_last`, positions count from 0, and keys are not needed again."""
    words = spare.positions
    mask = quicksort.order(f, dtype, items.keys, words, spare.keys, count)

    def move(i: Val) -> None:
        source = words[i] & mask
        spare.put(i, items.key(dtype, source), items.positions[source])

    def with_keys() -> None:
        f.loop(0, count, move)
        items.fill(dtype, spare, 0, count)

    f.branch(is_last, lambda: f.loop(0, count, lambda i: items.positions.__setitem__(i, words[i] & mask)), with_keys)


def _sort(dtype: DType, f: Function, parameters: Sequence[Val]) -> None:
    keys, positions, spare_keys, spare_positions, count, is_last = parameters
    items, spare = _Items(keys, positions), _Items(spare_keys, spare_positions)
    f.branch(
        count <= FEW,
        lambda: items.fill(dtype, _by_pairs(f, dtype, items, spare, count), 0, count),
        lambda: _by_words(f, dtype, items, spare, count, is_last != 0),
    )


def _rows(x: Tensor, out: Tensor, axis: int) -> tuple[Stream, Stream, list[Int]]:
    """Both with `axis` last, and the sizes of the other axes."""
    order = [*(i for i in range(len(x.shape)) if i != axis), axis]
    source, target = (Stream(y.data, y.dtype, y.strides).along(order).general(len(order) - 1) for y in (x, out))
    return source, target, [x.shape[i] for i in order[:-1]]


class _Selecting(NamedTuple):
    source: Stream
    target: Stream
    outer: Sequence[Val]
    length: Val
    start: Val
    wanted: Val
    room: Val


def sort(e: Emitter, axis: int, x: Tensor, out: Tensor, start: Int) -> None:
    """Fills `out` with the sorted elements from `start` on. Floats are their own keys."""
    is_float, lanes = kind_of(x.dtype) == "f", [vector_lanes(), 1]
    dtype = wide_dtype(x.dtype) if is_float else _key_dtype(x.dtype)
    size, (source, target, outer) = dtype.itemsize, _rows(x, out, axis)

    def kernel(f: Function, arguments: _Selecting, first: Val, end: Val, keys: Val) -> None:
        source, target, outer, length, start, count, room = arguments

        def row(index: list[Int], _: Int) -> None:
            line, result = source.moved(index), target.moved(index)

            def read(i: Int, width: int, changed: Val) -> Val:
                s, element = Lanes(f, width), f.splat(line.load(i, width), width)
                key = _plain(element := s.cast(element, dtype)) if is_float else _key(element, False)
                f.store(keys.at(i, size), key)
                return changed | s.op("xor", _bits(key), _bits(element)) if is_float else changed

            def write(i: Int, width: int) -> None:
                key = f.load(keys.at(start + i, size), dtype, width)
                result.store(Lanes(f, width).cast(key if is_float else _flipped(key, x.dtype), x.dtype), i)

            changes = fold_span(f, 0, length, lanes, read, [f.constant(0, _key_dtype(dtype), n) for n in lanes])
            quicksort.sort(f, dtype, keys, keys.at(room, 1), 0, length, start, start + count)
            if is_float:
                with f.when((Lanes(f).across("or", changes[0]) | changes[1]) != 0):
                    _restore(f, line, length, keys, dtype)
            span(f, 0, count, lanes, write)

        each_index(f, first, end, outer, row)

    quicksort.require(e, dtype)
    length, rows = x.shape[axis], e.unless_empty(out.shape, e.product(outer))
    room = (length * size + ALIGNMENT - 1 & -ALIGNMENT) + quicksort.padding()
    numbers = map(e.f.value, (length, start, out.shape[axis], room))
    arguments = _Selecting(source, target, [*map(e.f.value, outer)], *numbers)
    launch_with_scratch(e, "sort", arguments, kernel, rows, rows * (8 * length + 50), 2 * room)


def _bits(x: Val) -> Val:
    return x.f.convert("bitcast", x, _key_dtype(x.dtype))


def _plain(x: Val) -> Val:
    """With infinity for NaN, and 0 for -0."""
    s = Lanes(x.f, x.lanes)
    zero, infinity = s.constant(0, x.dtype), s.constant(np.inf, x.dtype)
    return x.f.select(s.op("eq", x, zero), zero, x.f.select(s.op("lt", x, infinity), x, infinity))


def _restore(f: Function, line: Stream, length: Val, keys: Val, dtype: DType) -> None:
    """Puts the row's own zeros and NaNs among its sorted keys, in the order in which they came."""
    s = Lanes(f)
    zero, start = s.constant(0, dtype), (f.value(0), f.value(0))

    def count(i: Val, places: tuple[Val, Val]) -> tuple[Val, Val]:
        x = s.cast(line.load(i), dtype)
        return places[0] + s.cast(s.op("lt", x, zero), I64), places[1] + s.cast(s.op("eq", x, x), I64)

    def put(i: Val, places: tuple[Val, Val]) -> tuple[Val, Val]:
        x = s.cast(line.load(i), dtype)
        is_zero, is_nan = s.op("eq", x, zero), s.op("ne", x, x)
        place = f.select(is_zero, places[0], f.select(is_nan, places[1], length))  # any other goes past the end
        f.store(keys.at(place, dtype.itemsize), x)
        return places[0] + s.cast(is_zero, I64), places[1] + s.cast(is_nan, I64)

    f.loop(0, length, put, f.loop(0, length, count, start))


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
    source, target, outer = _rows(x, out, op.axis)
    beyond = quicksort.padding() // WORD
    quicksort.require(e, I64)
    sort = routine(e, ("sort", dtype), [PTR] * 4 + [I64] * 2, functools.partial(_sort, dtype))

    def kernel(f: Function, arguments: _Sorting, first: Val, end: Val, memory: Val) -> None:
        source, target, outer, length, start, count, side, kept, capacity, room = arguments
        spare, from_end = _Items(memory, memory.at(room + beyond)), side != 0
        items = _Items(memory.at(3 * room + 2 * beyond), memory.at(2 * room + 2 * beyond))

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
                sort(f, *items, *spare, held, 0)
                return read, held

            span(f, 0, capacity, [lanes, 1], lambda i, n: items.put(i, key(i, n), _counting_from(f, i, n)))
            sort(f, *items, *spare, capacity, f.select(capacity == length, 1, 0))
            _, held = f.repeat((capacity, capacity), lambda state: state[0] < length, refill)
            wanted = items.positions.at(f.select(from_end, held - kept, start))
            f.loop(0, count, lambda i: result.store(wanted[i], i))

        each_index(f, first, end, outer, row)

    rows, numbers = e.unless_empty(out.shape, e.product(outer)), (length, start, count, f.select(from_end, 1, 0))
    arguments = _Sorting(source, target, [*map(f.value, outer)], *map(f.value, (*numbers, kept, capacity, room)))
    cycles, nbytes = rows * (length // 2 + 20 * capacity), (3 * room + 2 * beyond) * WORD + room * dtype.itemsize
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
