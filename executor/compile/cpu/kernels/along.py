"""Kernels that walk along one axis: running totals, and the positions of extremes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pir.dialects.reduce import ArgExtremeOp, wide_dtype
from pir.dialects.sizes import is_
from pir.dialects.types import I64
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.kernels.loops import Stream, ceil_div, each_index, span, vector_lanes
from pir.executor.compile.cpu.kernels.masks import true_bits
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import Function, Int, Val

STRIP = 1024
"""How many neighbours a task takes along together, where the axis is not the last."""


class _Walks(NamedTuple):
    """The streams' strides are for the `outer` axes, then the one that is walked, and last for any neighbours."""

    source: Stream
    target: Stream
    outer: Sequence[Val]
    length: Val
    neighbours: Val


Alone = Callable[[Stream, Stream, Val], None]
"""Walks a row of some length."""
Abreast = Callable[[Stream, Stream, Val, Val, Val], None]
"""Walks the neighbours from a start to a stop."""


def _launch(e: Emitter, key: str, axis: int, x: Tensor, target: Stream, alone: Alone, abreast: Abreast | None) -> None:
    f, last = e.f, len(x.shape) - 1
    if axis == last or not is_(x.strides[last], 1):
        abreast = None
    inner = [axis, last] if abreast else [axis]
    outer = [i for i in range(last + 1) if i not in inner]
    streams = [stream.along(outer + inner).general(last) for stream in (Stream(x.data, x.dtype, x.strides), target)]
    sizes = [x.shape[i] for i in outer]
    if abreast:
        sizes.append(ceil_div(x.shape[last], STRIP))

    def kernel(f: Function, arguments: _Walks, first: Val, end: Val) -> None:
        source, target, outer, length, neighbours = arguments

        def task(index: list[Int], _: Int) -> None:
            if abreast is None:
                return alone(source.moved(index), target.moved(index), length)
            start = f.value(index.pop() * STRIP)
            abreast(source.moved(index), target.moved(index), length, start, f.min(start + STRIP, neighbours))

        each_index(f, first, end, outer, task)

    arguments = _Walks(streams[0], streams[1], [*map(f.value, sizes)], f.value(x.shape[axis]), f.value(x.shape[last]))
    e.launch(
        (key, abreast is None), arguments, kernel, e.unless_empty(x.shape, math.prod(sizes)), 2 * e.product(x.shape)
    )


def scan(e: Emitter, combine: str, axis: int, x: Tensor, out: Tensor) -> None:
    """The running total by the scalar primitive `combine`. A sum of halves is kept in float32."""
    dtype = wide_dtype(x.dtype) if combine == "add" else x.dtype

    def alone(source: Stream, target: Stream, length: Val) -> None:
        s = Lanes(length.f)

        def step(i: Val, total: Val) -> Val:
            total = s.op(combine, total, s.cast(source.load(i), dtype))
            target.store(s.cast(total, x.dtype), i)
            return total

        target.store(first := source.load(0))
        s.f.loop(1, length, step, s.cast(first, dtype))

    def abreast(source: Stream, target: Stream, length: Val, start: Val, stop: Val) -> None:
        f, lanes = length.f, [vector_lanes(), 1]

        def step(i: Val) -> None:
            row, before, totals = source.moved([i]), target.moved([i - 1]), target.moved([i])

            def some(j: Int, width: int) -> None:
                totals.store(Lanes(f, width).op(combine, before.load(j, width), row.load(j, width)), j)

            span(f, start, stop, lanes, some)

        span(f, start, stop, lanes, lambda j, width: target.moved([0]).store(source.moved([0]).load(j, width), j))
        f.loop(1, length, step)

    target = Stream(out.data, out.dtype, out.strides)
    _launch(e, f"running {combine}", axis, x, target, alone, abreast if dtype == x.dtype else None)


def arg_extreme(e: Emitter, op: ArgExtremeOp, x: Tensor, out: Tensor) -> None:
    def wins(new: Val, best: Val) -> Val:
        s = Lanes(new.f, new.lanes)
        return s.op("not", s.op("le" if op.BEATS == "gt" else "ge", new, best)) & s.op("eq", best, best)

    def better(new: Val, i: Val, best: tuple[Val, Val]) -> tuple[Val, Val]:
        f, won = new.f, wins(new, best[0])
        return f.select(won, new, best[0]), f.select(won, f.splat(i, new.lanes), best[1])

    def alone(source: Stream, target: Stream, length: Val) -> None:
        """Few vectors hold a new best, and only those are searched."""
        f, best, start = length.f, (source.load(0), length.f.value(0)), length.f.value(0)
        for width in (4 * vector_lanes() // max(x.dtype.itemsize // 4, 1), 8) if is_(source.strides[-1], 1) else ():

            def look(i: Val, best: tuple[Val, Val], width: int = width) -> tuple[Val, Val]:
                s, new = Lanes(f, width), source.load(i, width)

                def search() -> tuple[Val, Val]:
                    found = s.across("max" if op.BEATS == "gt" else "min", new)
                    places = true_bits(s.op("eq", new, found) | s.op("ne", new, new))
                    return found, i + f.call("llvm.cttz.i64", I64, places, True)

                return f.branch(true_bits(wins(new, best[0])) != 0, search, lambda: best)

            stop = length - (length - start) % width
            best, start = f.loop(start, stop, look, best, width), stop
        target.store(f.loop(start, length, lambda i, best: better(source.load(i), i, best), best)[1])

    def abreast(source: Stream, target: Stream, length: Val, start: Val, stop: Val) -> None:
        f = length.f

        def some(j: Int, width: int) -> None:
            first = source.moved([0]).load(j, width), f.constant(0, I64, width)
            _, places = f.loop(1, length, lambda i, best: better(source.moved([i]).load(j, width), i, best), first)
            target.moved([0]).store(places, j)

        span(f, start, stop, [2 * vector_lanes(), 4, 1], some)

    target = Stream(out.data, out.dtype, (*out.strides[: op.axis], 0, *out.strides[op.axis :]))
    _launch(e, op.name, op.axis, x, target, alone, abreast)
