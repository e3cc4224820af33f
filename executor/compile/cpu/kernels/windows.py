"""Pooling and depthwise convolution: each channel on its own, with vectors across the channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pir.dialects.conv import ConvolutionOp, ConvOp
from pir.dialects.pool import ArgMaxPoolOp, PoolOp
from pir.dialects.reduce import wide_dtype
from pir.dialects.sizes import dense_strides
from pir.dialects.types import I32, tensor_type
from pir.dialects.window import Window
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor, channels_last
from pir.executor.compile.cpu.kernels.loops import Stream, each_index, nested, span, vector_lanes, widths
from pir.executor.compile.cpu.kernels.moves import copied
from pir.executor.compile.cpu.kernels.nests import Epilogue, finish_elements
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import Function, Int, Val


def is_depthwise(op: ConvolutionOp) -> bool:
    return op.groups > 1 and tensor_type(op.operands[1]).shape[:2] == (op.groups, 1)


def pool(e: Emitter, op: PoolOp, x: Tensor, shape: Sequence[Int], epilogue: Epilogue) -> None:
    _slide(e, op.window(x, op.kernel), op.COMBINE, op.identity(x.dtype), x, None, shape, epilogue)


def depthwise(e: Emitter, op: ConvOp, x: Tensor, filters: Tensor, shape: Sequence[Int], epilogue: Epilogue) -> None:
    filters = copied(e, filters, None, (*range(1, len(shape)), 0))
    _slide(e, op.window(x, filters.shape[2:]), "add", 0, x, filters, shape, epilogue)
    e.drop(filters)


class _Placed(NamedTuple):
    """A window at one position."""

    origins: Sequence[Int]
    dilations: Sequence[int]
    taps: Sequence[tuple[Int, Int]]
    """For each axis, the range of those that meet the image."""

    @staticmethod
    def at(f: Function, window: Window, index: Sequence[Int], sizes: Sequence[Val]) -> _Placed:
        origins = [o * stride - pad for o, stride, pad in zip(index, window.strides, window.before, strict=True)]
        taps = [
            (f.max(0, (step - 1 - origin) // step), f.min(count, (size - origin + step - 1) // step))
            for origin, size, count, step in zip(origins, sizes, window.kernel, window.dilations, strict=True)
        ]
        return _Placed(origins, window.dilations, taps)

    def under(self, tap: Sequence[Int]) -> list[Int]:
        return [origin + t * step for origin, t, step in zip(self.origins, tap, self.dilations, strict=True)]


class _Sliding(NamedTuple):
    image: Stream
    weights: Stream | None
    streams: Sequence[Stream]
    positions: Sequence[Val]
    sizes: Sequence[Val]
    channels: Val
    lanes: Sequence[int]


def _slide(
    e: Emitter,
    window: Window,
    combine: str,
    identity: float,
    x: Tensor,
    filters: Tensor | None,
    shape: Sequence[Int],
    epilogue: Epilogue,
) -> None:
    rank, value = len(shape), e.f.value
    order = channels_last(rank)
    image, *streams = (
        s.along(order).general(rank - 1) for s in (Stream(x.data, x.dtype, x.strides), *epilogue.streams)
    )
    weights = None
    if filters:
        weights = Stream(filters.data, x.dtype, (*filters.strides[2:], filters.strides[0])).general(rank - 2)
    positions = [value(shape[axis]) for axis in order[:-1]]
    lanes = widths(shape[1], 4 * vector_lanes() * 4 // max(4, x.dtype.itemsize))

    def kernel(f: Function, arguments: _Sliding, first: Val, end: Val) -> None:
        image, weights, streams, positions, sizes, channels, lanes = arguments

        def position(index: list[Int], _: Int) -> None:
            placed = _Placed.at(f, window, index[1:], sizes)
            line = [stream.moved(index) for stream in streams]

            def vector(i: Int, width: int) -> None:
                s = Lanes(f, width)

                def tap(at: list[Int], total: Val) -> Val:
                    term = f.splat(image.moved([index[0], *placed.under(at)]).load(i, width), width)
                    if weights is None:
                        return s.op(combine, total, s.cast(term, total.dtype))
                    return f.intrinsic("fmuladd", term, f.splat(weights.moved(at).load(i, width), width), total)

                total = nested(f, placed.taps, tap, s.constant(identity, wide_dtype(x.dtype)))
                finish_elements(epilogue.nest, line, i, s.cast(total, x.dtype))

            span(f, 0, channels, lanes, vector)

        each_index(f, first, end, positions, position)

    arguments = _Sliding(
        image, weights, streams, positions, [value(size) for size in x.shape[2:]], value(shape[1]), lanes
    )
    cycles = e.product(shape) // vector_lanes() * (2 * math.prod(window.kernel) + 4)
    e.launch(
        ("window", window, epilogue.nest.signature()),
        arguments,
        kernel,
        e.unless_empty(shape, math.prod(positions)),
        cycles,
    )


def argmax_pool(e: Emitter, op: ArgMaxPoolOp, x: Tensor, out: Tensor) -> None:
    rank, value, window = len(out.shape), e.f.value, op.window(x, op.kernel)
    order = channels_last(rank)
    image, result = (Stream(t.data, t.dtype, t.strides).along(order).general(rank - 1) for t in (x, out))
    positions = [value(out.shape[axis]) for axis in order[:-1]]

    def kernel(f: Function, arguments: _Sliding, first: Val, end: Val) -> None:
        image, _, (result,), positions, sizes, channels, lanes = arguments

        def position(index: list[Int], _: Int) -> None:
            placed = _Placed.at(f, window, index[1:], sizes)

            def vector(i: Int, width: int) -> None:
                s = Lanes(f, width)

                def tap(at: list[Int], state: tuple[Val, Val]) -> tuple[Val, Val]:
                    (best, found), where = state, placed.under(at)
                    term = f.splat(image.moved([index[0], *where]).load(i, width), width)
                    flat = sum(n * step for n, step in zip(where, dense_strides(sizes), strict=True))
                    beats = (s.op("gt", term, best) | s.op("ne", term, term)) & s.op("eq", best, best)
                    wins = beats | (found < 0)
                    return f.select(wins, term, best), f.select(wins, f.splat(f.coerced(flat, I32), width), found)

                _, found = nested(f, placed.taps, tap, (s.constant(0, x.dtype), s.constant(-1, I32)))
                result.moved(index).store(found, i)

            span(f, 0, channels, lanes, vector)

        each_index(f, first, end, positions, position)

    sizes, lanes = [value(size) for size in x.shape[2:]], widths(out.shape[1], vector_lanes())
    arguments = _Sliding(image, None, [result], positions, sizes, value(out.shape[1]), lanes)
    cycles = e.product(out.shape) // vector_lanes() * (4 * math.prod(window.kernel) + 4)
    e.launch(("argmax_pool", window), arguments, kernel, e.unless_empty(out.shape, math.prod(positions)), cycles)
