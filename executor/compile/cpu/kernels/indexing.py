"""Kernels for gather and scatter, and for the ops that give positions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from ctypes import Structure, c_int64, sizeof
from typing import NamedTuple

from pir.dialects.index import IndexedOp, ScatterOp
from pir.dialects.types import I64
from pir.executor.abi import WORD
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.kernels.loops import Stream, each_index, merge_loops, nested, span, vector_lanes, widths
from pir.executor.compile.cpu.kernels.masks import each_true, true_bits
from pir.executor.compile.cpu.kernels.nests import stream_of
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import Function, Int, Val
from pir.weights.panels import Panels

MASK_LANES = 32
"""How many bools `nonzero` passes over at once."""


class _BadIndex(Structure):
    """What a kernel reports. The size is negative for as long as all indices are in range."""

    _fields_ = [("index", c_int64), ("size", c_int64)]


def bad_index_report(e: Emitter) -> Val:
    """Where a kernel's `checked_index` notes an index that is out of range, for `fail_on_bad_index`."""
    cell = e.cell("bad index", sizeof(_BadIndex))
    cell.record(_BadIndex).size = -1
    return cell


def checked_index(index: Val, size: Val, report: Val) -> Val:
    """The position from 0 up. If there is none, the kernel ends."""
    f, i = index.f, Lanes(index.f).cast(index, I64)
    with f.when((i < -size) | (i >= size), rare=True):
        bad = report.record(_BadIndex)
        bad.index, bad.size = i, size
        f.leave()
    return f.select(i < 0, i + size, i)


def fail_on_bad_index(e: Emitter, report: Val) -> None:
    bad = report.record(_BadIndex)
    e.fail_if(bad.size >= 0, "index {} is out of range for an axis of size {}", [bad.index, bad.size])


class _Indexed(NamedTuple):
    table: Stream
    other: Stream
    pointers: Sequence[Stream]
    limits: Sequence[tuple[Val, Val]]
    """The size and the stride of each indexed axis."""
    outer: Sequence[Val]
    inner: Sequence[Val]
    lanes: Sequence[int]
    report: Val


def gather_or_scatter(
    e: Emitter,
    op: IndexedOp,
    axis: int,
    x: Tensor,
    picked: Operand,
    indices: Sequence[Operand],
    shape: Sequence[Int],
    panels: Panels | None = None,
) -> None:
    """Moves elements between `x[:, ..., i, j, ...]` and `picked`, whose shape is `shape`.

    With `panels`, the rows of `x` are their columns, and its first stride is that within a panel.
    """
    f, stop = e.f, axis + len(indices)
    split = len(shape) - (len(x.shape) - stop)  # the axes before it find a position; those after it are copied
    lead = [*x.strides[:axis], *[0] * (split - axis)]
    table, other = Stream(x.data, x.dtype, (*lead, *x.strides[stop:])), stream_of(e, picked, shape)
    inner = merge_loops(shape, [table.strides, other.strides], range(split, len(shape)))
    loops = [*range(split), *(loop for _, loop in inner)]
    table, other = (s.along(loops).general(len(loops) - 1 if inner else -1) for s in (table, other))
    pointers = [stream_of(e, index, shape[:split]).general(-1) for index in indices]
    limits = [
        (f.value(size), f.value(stride)) for size, stride in zip(x.shape[axis:stop], x.strides[axis:stop], strict=True)
    ]
    lanes = widths(inner[-1][0], vector_lanes()) if inner else []
    mode = op.mode if isinstance(op, ScatterOp) else None
    width, pitch = (panels.width, math.prod(panels.shape[1:])) if panels else (0, 0)

    def kernel(f: Function, arguments: _Indexed, first: Val, end: Val) -> None:
        table, other, pointers, limits, outer, inner, lanes, report = arguments

        def move(here: Stream, there: Stream, i: Int, width: int) -> None:
            if mode is None:
                return there.store(f.splat(here.load(i, width), width), i)
            update = f.splat(there.load(i, width), width)
            here.store(update if mode == "set" else Lanes(f, width).op(mode, here.load(i, width), update), i)

        def position(index: list[Int], _: Int) -> None:
            offset: Int = 0
            for pointer, (size, stride) in zip(pointers, limits, strict=True):
                i = checked_index(pointer.moved(index).load(), size, report)
                offset = offset + (i // width * pitch + i % width * stride if panels else i * stride)
            here, there = table.moved(index), other.moved(index)
            here = here._replace(data=here.data.at(offset, here.dtype.itemsize))

            def line(at: list[Int], _: tuple[()]) -> tuple[()]:
                span(f, 0, inner[-1], lanes, lambda i, width: move(here.moved(at), there.moved(at), i, width))
                return ()

            if inner:
                nested(f, [(0, size) for size in inner[:-1]], line, ())
            else:
                move(here, there, 0, 1)

        each_index(f, first, end, outer, position)

    cell = bad_index_report(e)
    outer = [f.value(size) for size in shape[:split]]
    arguments = _Indexed(table, other, pointers, limits, outer, [f.value(size) for size, _ in inner], lanes, cell)
    cycles = math.prod(outer) * (8 + math.prod([size for size, _ in inner]) // 2)
    tasks: Int = math.prod(outer)
    tasks = e.unless_empty(shape, tasks, f.min(tasks, math.prod(outer[axis:])))  # the indices are still checked
    e.launch(
        ("indexed", mode, width, pitch), arguments, kernel, tasks, cycles, parallel=not mode
    )  # updates may collide
    fail_on_bad_index(e, cell)


class _Search(NamedTuple):
    source: Stream
    sizes: Sequence[Val]
    out: Val
    room: Val
    found: Val


def nonzero(e: Emitter, mask: Tensor, out: Tensor) -> None:
    loops = merge_loops(mask.shape, [mask.strides], range(len(mask.shape)))
    source = Stream(mask.data, mask.dtype, mask.strides).along([axis for _, axis in loops]).general(len(loops) - 1)

    def kernel(f: Function, arguments: _Search, first: Val, end: Val) -> None:
        source, (*outer, length), out, count, found = arguments

        def note(position: Int, at: Val) -> Val:
            with f.when(at < count):
                out[at] = position
            return at + 1

        def row(index: list[Int], number: Int) -> None:
            def look(i: Int, width: int) -> None:
                bits = true_bits(f.splat(source.moved(index).load(i, width), width))
                with f.when(bits != 0):
                    found[0] = each_true(bits, lambda lane, at: note(number * length + i + lane, at), found[0])

            span(f, 0, length, [MASK_LANES, 1], look)

        each_index(f, first, end, outer, row)

    found, total, count = e.cell("found", WORD), e.product(mask.shape), e.f.value(out.shape[0])
    found[0] = 0
    sizes = [size for size, _ in loops] or [1]
    arguments, rows = _Search(source, [*map(e.f.value, sizes)], out.data, count, found), math.prod(sizes[:-1])
    e.launch("nonzero", arguments, kernel, e.unless_empty(mask.shape, rows), total, parallel=False)
    e.fail_if(found[0] != count, "the count is {}, but {} elements are true", [count, found[0]])


def iota(e: Emitter, out: Tensor) -> None:
    def kernel(f: Function, data: Val, first: Val, end: Val) -> None:
        f.loop(first, end, lambda i: data.__setitem__(i, i))

    e.launch("iota", out.data, kernel, out.shape[0], out.shape[0])
