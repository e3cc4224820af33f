"""Pooling and depthwise convolution: each channel on its own, with vectors across the channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pir.dialects.conv import ConvolutionOp, ConvOp
from pir.dialects.pool import PoolOp
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import tensor_type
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
            origins = [
                o * stride - pad for o, stride, pad in zip(index[1:], window.strides, window.before, strict=True)
            ]
            taps = [
                (f.max(0, (step - 1 - origin) // step), f.min(count, (size - origin + step - 1) // step))
                for origin, size, count, step in zip(origins, sizes, window.kernel, window.dilations, strict=True)
            ]
            line = [stream.moved(index) for stream in streams]

            def vector(i: Int, width: int) -> None:
                s = Lanes(f, width)

                def tap(at: list[Int], total: Val) -> Val:
                    where = [origin + t * step for origin, t, step in zip(origins, at, window.dilations, strict=True)]
                    term = f.splat(image.moved([index[0], *where]).load(i, width), width)
                    if weights is None:
                        return s.op(combine, total, s.cast(term, total.dtype))
                    return f.intrinsic("fmuladd", term, f.splat(weights.moved(at).load(i, width), width), total)

                total = nested(f, taps, tap, s.constant(identity, wide_dtype(x.dtype)))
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
