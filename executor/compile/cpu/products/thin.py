"""Convolutions to very few channels, as the last layer of a detector or a vocoder is.

A product's vectors lie along the result's channels, and would be nearly empty. Here they lie along the image's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pir.dialects.conv import ConvolutionOp, ConvTransposeOp
from pir.dialects.sizes import is_, known
from pir.dialects.window import Window
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor, channels_last
from pir.executor.compile.cpu.kernels.loops import (
    Stream,
    ceil_div,
    each_index,
    fold_span,
    nested,
    span,
    vector_lanes,
    widths,
)
from pir.executor.compile.cpu.kernels.moves import copied
from pir.executor.compile.cpu.kernels.nests import Epilogue, finish_elements
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import Function, Int, Val

RUN = 64
"""A task has this many neighbouring positions, which it finishes as vectors."""


def has_shapes(op: ConvolutionOp, channels: Int | None, outputs: Int | None) -> bool:
    lanes, dilated = vector_lanes(), max(op.dilations, default=1) > 1
    if op.groups > 1 or (isinstance(op, ConvTransposeOp) and dilated):
        return False
    return known(channels) and channels >= lanes and known(outputs) and 1 <= outputs <= lanes // 4


def suits(op: ConvolutionOp, x: Tensor, shape: Sequence[Int]) -> bool:
    return has_shapes(op, x.shape[1], shape[1]) and is_(x.strides[1], 1)


class _Taps(NamedTuple):
    """Along one axis, step `j` from `low` to `high` joins tap `tap + j * tap_step` and element `at + j * step`."""

    low: Int
    high: Int
    tap: Int
    tap_step: int
    at: Int
    step: int


def _taps(f: Function, window: Window, axis: int, transposed: bool, position: Int, size: Int) -> _Taps:
    count, stride, step, before = window.kernel[axis], window.strides[axis], window.dilations[axis], window.before[axis]
    if transposed:
        last, phase = (position + before) // stride, (position + before) % stride
        return _Taps(
            f.max(last + 1 - size, 0), f.min(last + 1, ceil_div(count - phase, stride)), phase, stride, last, -1
        )
    origin = position * stride - before
    return _Taps(f.max(ceil_div(-origin, step), 0), f.min(count, ceil_div(size - origin, step)), 0, 1, origin, step)


class _Thin(NamedTuple):
    image: Stream
    weights: Stream
    streams: Sequence[Stream]
    positions: Sequence[Val]
    sizes: Sequence[Val]


_Totals = Sequence[Sequence[Val]]
"""For each width of vector, the sum of each channel of the result."""


def convolve(
    e: Emitter, op: ConvolutionOp, x: Tensor, filters: Tensor, shape: Sequence[Int], epilogue: Epilogue
) -> None:
    rank, dtype, transposed = len(shape), x.dtype, isinstance(op, ConvTransposeOp)
    window, order = op.window(x, filters.shape[2:]), channels_last(rank)
    filters = copied(e, filters.transposed((1, 0, *range(2, rank))) if transposed else filters, None, order)
    image = Stream(x.data, dtype, x.strides).along(order).general(rank - 1)
    weights = Stream(filters.data, dtype, filters.strides).along(order)
    streams = [stream.along((1, 0, *range(2, rank))).general(rank - 1) for stream in epilogue.streams]
    outputs, depth, lanes = shape[1], x.shape[1], widths(x.shape[1], vector_lanes())
    assert known(outputs)

    def kernel(f: Function, arguments: _Thin, first: Val, end: Val) -> None:
        image, weights, streams, (*outer, length), sizes = arguments
        sums = Stream(f.alloca(outputs * RUN * dtype.itemsize), dtype, (RUN, 1))

        def dots(here: Stream, there: Stream, totals: _Totals) -> _Totals:
            def term(i: Int, width: int, totals: Sequence[Val]) -> Sequence[Val]:
                factor = here.load(i, width)
                factors = (Stream(there.data, dtype, (weights.strides[0], 1)).moved([n]) for n in range(outputs))
                return [
                    f.intrinsic("fmuladd", factor, w.load(i, width), total)
                    for w, total in zip(factors, totals, strict=True)
                ]

            return fold_span(f, 0, depth, lanes, term, totals)

        def run(index: list[Int], _: Int) -> None:
            batch, *above, block = index
            start, s = block * RUN, Lanes(f)
            stop = f.min(start + RUN, length)
            lead = [_taps(f, window, axis, transposed, at, sizes[axis]) for axis, at in enumerate(above)]

            def position(at: Int) -> None:
                taps = [*lead, _taps(f, window, len(lead), transposed, at, sizes[-1])]

                def tap(steps: list[Int], totals: _Totals) -> _Totals:
                    here = image.moved([batch, *(t.at + j * t.step for t, j in zip(taps, steps, strict=True))])
                    there = weights.moved([0, *(t.tap + j * t.tap_step for t, j in zip(taps, steps, strict=True))])
                    return dots(here, there, totals)

                zeros: _Totals = [[f.constant(0, dtype, width)] * outputs for width in lanes]
                for n, parts in enumerate(zip(*nested(f, [t[:2] for t in taps], tap, zeros), strict=True)):
                    total = functools.reduce(functools.partial(s.op, "add"), [s.across("add", part) for part in parts])
                    sums.moved([n]).store(total, at - start)

            def finish(n: Int) -> None:
                line, totals = [stream.moved([n, batch, *above]) for stream in streams], sums.moved([n])
                span(
                    f,
                    start,
                    stop,
                    [vector_lanes(), 1],
                    lambda i, width: finish_elements(epilogue.nest, line, i, totals.load(i - start, width)),
                )

            f.loop(start, stop, position)
            f.loop(0, outputs, finish)

        each_index(f, first, end, [*outer, ceil_div(length, RUN)], run)

    *outer, length = positions = [e.f.value(size) for size in (shape[0], *shape[2:])]
    arguments = _Thin(image, weights, streams, positions, [e.f.value(size) for size in x.shape[2:]])
    cycles = e.product(shape) * (math.prod(window.kernel) * depth // vector_lanes() + 16)
    tasks = e.unless_empty(shape, math.prod(outer) * ceil_div(length, RUN))
    e.launch(("thin", window, transposed, outputs, depth, epilogue.nest.signature()), arguments, kernel, tasks, cycles)
    e.drop(filters)
