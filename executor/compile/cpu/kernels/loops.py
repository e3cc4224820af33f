"""Pieces of loop nests that all kernels use: walking an index space, and reading and writing through strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pir.dialects.sizes import is_, known
from pir.dialects.types import DType
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Tree, Val, same
from pir.executor.compile.cpu.target import target


class Stream(NamedTuple):
    """An operand of a kernel, with a stride for each of its loops. A `data` that is no pointer is the one element."""

    data: Val
    dtype: DType
    strides: tuple[Int, ...]

    @property
    def in_memory(self) -> bool:
        return self.data.dtype == PTR

    def moved(self, index: Sequence[Int]) -> Stream:
        """The stream of the inner loops, at a position of the first ones."""
        offset = sum(i * stride for i, stride in zip(index, self.strides, strict=False))
        data = self.data.at(offset, self.dtype.itemsize) if self.in_memory else self.data
        return Stream(data, self.dtype, self.strides[len(index) :])

    def along(self, loops: Sequence[int]) -> Stream:
        return Stream(self.data, self.dtype, tuple(self.strides[i] for i in loops))

    def load(self, i: Int = 0, lanes: int = 1) -> Val:
        """`lanes` elements of the last loop from `i` on; or one element, if all are the same."""
        if not self.in_memory:
            return self.data
        f, stride = self.data.f, self.strides[-1] if self.strides else 0
        first = self.data.at(i * stride, self.dtype.itemsize)

        def one() -> Val:
            return f.load(first, self.dtype)

        def adjacent() -> Val:
            return f.load(first, self.dtype, lanes)

        def spread() -> Val:
            return f.pack([f.load(address, self.dtype) for address in self._addresses(first, stride, lanes)])

        if lanes == 1 or is_(stride, 0):
            return one()
        if is_(stride, -1):
            return f.reversed(f.load(first.at(1 - lanes, self.dtype.itemsize), self.dtype, lanes))
        return f.branch(stride == 1, adjacent, lambda: f.branch(stride == 0, lambda: f.splat(one(), lanes), spread))

    def store(self, x: Val, i: Int = 0) -> None:
        f, stride = self.data.f, self.strides[-1] if self.strides else 0
        first = self.data.at(i * stride, self.dtype.itemsize)

        def spread() -> None:
            for lane, address in enumerate(self._addresses(first, stride, x.lanes)):
                f.store(address, f.part(x, lane, 1))

        f.branch(x.lanes == 1 or stride == 1, lambda: f.store(first, x), spread)

    def _addresses(self, first: Val, stride: Int, lanes: int) -> list[Val]:
        """Of elements that lie apart. A stride that only the run knows is hidden from LLVM, which would otherwise
        compute each lane's address at the start of every row, even where the elements prove to be adjacent.
        """
        if isinstance(stride, Val):
            hidden = f'call i64 asm sideeffect "", "=r,0"({stride}) nounwind memory(inaccessiblemem: readwrite)'
            stride = first.f.emit(hidden, stride.dtype)
        return [first.at(lane * stride, self.dtype.itemsize) for lane in range(lanes)]

    def general(self, vector_loop: int) -> Stream:
        """With the strides as arguments, so that one kernel serves many shapes. Zeros and the vectors' stay known."""
        f = self.data.f
        strides = (s if is_(s, 0) or i == vector_loop else f.value(s) for i, s in enumerate(self.strides))
        return Stream(self.data, self.dtype, tuple(strides))


def vector_lanes() -> int:
    """How many float32 values fill a register. Wider types take two registers."""
    return target().vector_bytes // 4


def merge_loops(
    sizes: Sequence[Int], strides: Sequence[Sequence[Int]], loops: Sequence[int], kinds: Sequence[bool] = ()
) -> list[tuple[Int, int]]:
    """Drops the `loops` of one trip, and joins neighbours of one kind that each of `strides` walks evenly.

    Gives the size of each loop that is left, and the original loop whose strides it has.
    """
    merged: list[tuple[Int, int]] = []
    for loop in loops:
        size = sizes[loop]
        if is_(size, 1):
            continue
        if merged and (not kinds or kinds[merged[-1][1]] == kinds[loop]):
            outer_size, outer = merged[-1]
            if all(same(steps[outer], steps[loop] * size) for steps in strides):
                merged[-1] = (outer_size * size, loop)
                continue
        merged.append((size, loop))
    return merged


def ceil_div(n: Int, step: Int) -> Int:
    return (n + step - 1) // step


def unravel(flat: Int, sizes: Sequence[Int]) -> list[Int]:
    index: list[Int] = []
    for size in reversed(sizes[1:]):
        index.insert(0, flat % size)
        flat = flat // size
    return [flat, *index] if sizes else []


def each_index(
    f: Function, first: Int, end: Int, sizes: Sequence[Int], body: Callable[[list[Int], Int], object]
) -> None:
    """Calls `body(index, flat)` for a range of the row-major positions in `sizes`. It divides once per row."""
    if len(sizes) <= 1:
        f.loop(first, end, lambda i: body([i] if sizes else [], i))
        return

    def row(flat: Int) -> Int:
        *outer, start = unravel(flat, sizes)
        stop = f.min(sizes[-1], start + end - flat)
        f.loop(start, stop, lambda i: body([*outer, i], flat - start + i))
        return flat - start + stop

    f.repeat(first, lambda flat: flat < end, row)


def nested(
    f: Function, ranges: Sequence[tuple[Int, Int]], body: Callable[[list[Int], Tree], Tree], state: Tree
) -> Tree:
    """One loop for each range, around `state = body(index, state)`."""

    def level(index: list[Int], state: Tree) -> Tree:
        if len(index) == len(ranges):
            return body(index, state)
        return f.loop(*ranges[len(index)], lambda i, state: level([*index, i], state), state)

    return level([], state)


def widths(length: Int, lanes: int) -> list[int]:
    """The vector widths that cover `length` elements: the widest for most, and the others for the rest."""
    if is_(length, 0):
        return [1]
    if known(length):
        rest = length % lanes
        narrower = [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]
        return [lanes, *narrower] if length >= lanes else narrower
    return list(dict.fromkeys([lanes, min(lanes, vector_lanes()), 1]))


def span(f: Function, start: Int, stop: Int, lanes: Sequence[int], body: Callable[[Int, int], object]) -> None:
    """Covers a range with vectors of each width in turn: `body(i, width)`."""
    fold_span(f, start, stop, lanes, lambda i, width, _: (body(i, width), ())[1], [()] * len(lanes))


def fold_span(
    f: Function,
    start: Int,
    stop: Int,
    lanes: Sequence[int],
    body: Callable[[Int, int, Tree], Tree],
    states: Sequence[Tree],
) -> Sequence[Tree]:
    """The same around `state = body(i, width, state)`, with a state for each width."""
    results = []
    for width, state in zip(lanes, states, strict=True):
        end = stop - (stop - start) % width if known(start) and known(stop) else stop - ((stop - start) & (width - 1))

        def step(i: Int, state: Tree, width: int = width) -> Tree:
            return body(i, width, state)

        results.append(f.loop(start, end, step, state, width))
        start = end
    return results
