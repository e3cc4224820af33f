"""Matmul and the convolutions, stated as products for `gemm`, with a fused epilogue."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from ctypes import sizeof
from typing import NamedTuple

from pir.dialects.conv import ConvolutionOp
from pir.dialects.shape import broadcast_strides
from pir.dialects.sizes import is_, known
from pir.dialects.types import F32, F64, I64, DType, tensor_type
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor, channels_last
from pir.executor.compile.cpu.kernels.loops import (
    Stream,
    ceil_div,
    each_index,
    merge_loops,
    span,
    unravel,
    vector_lanes,
    widths,
)
from pir.executor.compile.cpu.kernels.moves import copied
from pir.executor.compile.cpu.kernels.nests import Epilogue, cost, finish_elements
from pir.executor.compile.cpu.llvm.code import PTR, Fields, Function, Int, Val
from pir.executor.compile.cpu.products import gemm
from pir.executor.compile.cpu.products.byte_tiles import factors_for
from pir.executor.compile.cpu.products.choices import filter_panels, phase_panels, phase_taps
from pir.executor.compile.cpu.products.panels import Scratch
from pir.executor.compile.cpu.products.strips import each_strip, padded_order
from pir.executor.compile.cpu.products.tiles import of_b, storage_of
from pir.executor.compile.cpu.target import target
from pir.executor.compile.nest import Nest
from pir.weights.layout import Layout

LONG_CHAIN, CHAIN_VECTORS = 6, 4
"""An epilogue whose arithmetic takes this many cycles for a vector works on this many vectors at a time."""


class Axis(NamedTuple):
    """One axis of a product: its size, and its stride in A, in B, and in each stream of the epilogue."""

    size: Int
    a: Int
    b: Int
    streams: Sequence[Int]


def _merged(axes: Sequence[Axis], streams: int) -> list[Axis]:
    strides = list(zip(*((axis.a, axis.b, *axis.streams) for axis in axes), strict=True))
    loops = merge_loops([axis.size for axis in axes], strides, range(len(axes)))
    return [axes[index]._replace(size=size) for size, index in loops] or [Axis(1, 0, 0, [0] * streams)]


def contract(
    e: Emitter,
    a: Tensor,
    b: Tensor,
    batch: Sequence[Axis],
    m: Sequence[Axis],
    k: Sequence[Axis],
    n: Axis,
    epilogue: Epilogue,
    packed: Tensor | None = None,
) -> None:
    """`packed` is `b` in panels, with the depth in the order of `k`, if it is a weight that has them.

    In a product of bytes, the last of `k` must be adjacent in `a`, with room to read on to a multiple of four.
    """
    storage, count = storage_of(a.dtype, b.dtype), len(epilogue.streams)
    batch, group, width = _merged(batch, count), storage.group, gemm.panel_width(storage.sums)
    k = _merged(k, 0) if group == 1 else [*(axis for axis in k[:-1] if not is_(axis.size, 1)), k[-1]]
    with Scratch(e) as scratch:
        if group > 1:
            if not packed:
                own = [axis for axis in batch if not is_(axis.b, 0)]
                b = b.view(0, [axis.size for axis in (*own, *k, n)], [axis.b for axis in (*own, *k, n)])
                packed = scratch.in_panels(b, len(own), width, group)
            k = _merged([*(x._replace(b=0) for x in k[:-1]), Axis(ceil_div(k[-1].size, group), group, 0, ())], 0)
        if packed:
            batch = _in_order(batch, ceil_div(n.size, width) * width * math.prod(axis.size for axis in k))
        product = product_cell(e)
        product.a, product.b = a.data, (packed or b).data
        of_b(product).is_packed, of_b(product).stride = packed is not None, n.b
        run_product(e, factors_for(storage), product, batch, m, k, n, epilogue)


def _in_order(batch: Sequence[Axis], step: Int) -> list[Axis]:
    """The axes of a batch whose different Bs follow each other, `step` apart."""
    axes = list(batch)
    for number, axis in reversed([*enumerate(batch)]):
        if not is_(axis.b, 0):
            axes[number] = axis._replace(b=step)
            step = step * axis.size
    return axes


def _packed(e: Emitter, weight: Tensor, layout: Layout | None) -> Tensor | None:
    return e.packed(weight, layout) if layout and layout in weight.layouts else None


def product_cell(e: Emitter) -> Fields:
    return e.cell("product", sizeof(gemm.Product)).record(gemm.Product)


class _Finishing(NamedTuple):
    """The arguments of an epilogue's kernel."""

    batch_sizes: Sequence[Val]
    row_sizes: Sequence[Val]
    streams: Sequence[Stream]
    lanes: Sequence[int]


def run_product(
    e: Emitter,
    factors: gemm.Factors,
    product: Fields,
    batch: Sequence[Axis],
    m: Sequence[Axis],
    k: Sequence[Axis],
    n: Axis,
    epilogue: Epilogue,
) -> None:
    """The caller has filled in the product's `a`, `b` and `of_b`."""
    f, count = e.f, len(epilogue.streams)
    batch, m = batch or _merged([], count), _merged(m, count)
    product.epilogue, product.arguments = outline_epilogue(e, epilogue, factors.sums, batch, m, n)
    product.batches, product.m, product.n, product.k = [math.prod(x.size for x in axes) for axes in (batch, m, [n], k)]
    product.m_axes = m_axes = gemm.write_axes(product.k_axes, [axis[:3] for axis in k])
    product.batch_axes = batch_axes = gemm.write_axes(m_axes, [axis[:3] for axis in m])
    gemm.write_axes(batch_axes, [axis[:3] for axis in batch])
    e.shared.parallel = e.is_due = True
    e.shared.routines[factors.name] = gemm.text(factors, target())
    e.fail_if(f.call(gemm.routine(factors), I64, e.context, product.address_of(), e.state.threads) == 0)


def outline_epilogue(
    e: Emitter, epilogue: Epilogue, dtype: DType, batch: Sequence[Axis], m: Sequence[Axis], n: Axis
) -> tuple[Val, Val]:
    """The function that finishes and stores a block of sums, and the first argument to call it with.

    The others are the batch, the first row and the number of rows, the same for the columns, the sums, and their pitch.
    """
    f, vector_loop = e.f, len(batch) + len(m)
    streams = [
        Stream(stream.data, stream.dtype, tuple(axis.streams[i] for axis in (*batch, *m, n))).general(vector_loop)
        for i, stream in enumerate(epilogue.streams)
    ]
    arguments = _Finishing(
        [f.value(axis.size) for axis in batch],
        [f.value(axis.size) for axis in m],
        streams,
        _epilogue_lanes(epilogue, n.size),
    )
    name, block = e.outline(
        ("epilogue", epilogue.nest.signature()),
        arguments,
        [I64] * 5 + [PTR, I64],
        functools.partial(_epilogue, epilogue.nest, dtype),
    )
    return f.symbol(name), block


def _epilogue_lanes(epilogue: Epilogue, columns: Int) -> list[int]:
    """A long chain of ops takes several vectors at a time, since a CPU looks too few instructions ahead to overlap them."""
    lanes = widths(columns, vector_lanes())  # each block starts at a multiple of the widest
    if cost(epilogue.nest, ()) < LONG_CHAIN:
        return lanes
    itemsize = max(4, *(tensor_type(op.results[0]).dtype.itemsize for op in epilogue.nest.ops))
    several = CHAIN_VECTORS * target().vector_bytes // itemsize
    if several <= vector_lanes() or (known(columns) and columns < several):
        return lanes
    return [several, *lanes]


def _epilogue(nest: Nest, dtype: DType, f: Function, arguments: _Finishing, block: Sequence[Val]) -> None:
    (batch_sizes, row_sizes, streams, lanes), (batch, row, rows, column, columns, sums, pitch) = arguments, block
    streams = [stream.moved(unravel(batch, batch_sizes)) for stream in streams]

    def finish(index: list[Int], flat: Int) -> None:
        line, totals = (
            [stream.moved(index) for stream in streams],
            sums.at((flat - row) * pitch - column, dtype.itemsize),
        )
        span(
            f,
            column,
            column + columns,
            lanes,
            lambda i, width: finish_elements(nest, line, i, f.load(totals.at(i, dtype.itemsize), dtype, width)),
        )

    each_index(f, row, row + rows, row_sizes, finish)


def matmul(e: Emitter, a: Tensor, b: Tensor, shape: Sequence[Int], epilogue: Epilogue) -> None:
    with _Scratch(e) as scratch:
        if storage_of(a.dtype, b.dtype).group > 1:
            a = scratch.in_fours(a, len(a.shape) - 1)
        lead = shape[:-2]
        in_a, in_b = (broadcast_strides(e, x.shape[:-2], x.strides[:-2], lead) for x in (a, b))
        outer = [Axis(size, in_a[i], in_b[i], epilogue.strides(i)) for i, size in enumerate(lead)]
        batch, rows = [x for x in outer if not is_(x.b, 0)], [x for x in outer if is_(x.b, 0)]  # one B: more rows
        rows.append(Axis(shape[-2], a.strides[-2], 0, epilogue.strides(-2)))
        depth = Axis(b.shape[-2], a.strides[-1], b.strides[-2], ())
        columns = Axis(shape[-1], 0, b.strides[-1], epilogue.strides(-1))
        is_plain = not lead and a.dtype == b.dtype and a.dtype in (F32, F64) and b.literal is None
        if is_plain and is_(columns.size, 1) and is_(a.strides[-2], 1):
            # `A.T @ x` is `x @ A`, whose vectors run along adjacent elements.
            a = a.view(0, a.shape, a.strides)
            contract(e, b, a, [], [_swapped(columns)], [_swapped(depth)], _swapped(rows[0]), epilogue)
        else:
            packed = e.packed(b, b.layouts[0]) if b.layouts else None
            contract(e, a, b, batch, rows, [depth], columns, epilogue, packed)


def _swapped(axis: Axis) -> Axis:
    return axis._replace(a=axis.b, b=axis.a)


class _Scratch(Scratch):
    def framed(self, x: Tensor, before: Sequence[Int], after: Sequence[Int]) -> Tensor:
        """An image with its padding."""
        if all(is_(width, 0) for width in (*before, *after)):
            return x
        sizes = [low + size + high for low, size, high in zip(before, x.shape[2:], after, strict=True)]
        return self.padded(x, (*x.shape[:2], *sizes), [0, 0, *before], padded_order(x))

    def in_fours(self, x: Tensor, axis: int, groups: int = 1) -> Tensor:
        """Bytes that are adjacent along `axis`, and of which each group can be read four at a time."""
        length = x.shape[axis] // groups
        if is_(x.strides[axis], 1) and is_(length % 4, 0):
            return x
        shape = [size + (-length & 3) if i == axis else size for i, size in enumerate(x.shape)]
        return self.padded(x, shape, order=(*(i for i in range(len(shape)) if i != axis), axis))

    def with_last(self, x: Tensor, axis: int) -> Tensor:
        """`x` with adjacent elements along `axis`, which becomes the vectors' axis."""
        if x.literal is not None or is_(x.strides[axis], 1) or is_(x.shape[axis], 1):
            return x
        return self.own(copied(self.e, x, None, (*(i for i in channels_last(len(x.shape)) if i != axis), axis)))


def conv(
    e: Emitter, op: ConvolutionOp, image: Tensor, filters: Tensor, shape: Sequence[Int], epilogue: Epilogue
) -> None:
    window = op.window(image, filters.shape[2:])

    def strip(x: Tensor, first: Int, count: Int) -> None:
        streams = [stream._replace(data=stream.moved([0, 0, first]).data) for stream in epilogue.streams]
        _unpadded_conv(e, op, x, filters, (*shape[:2], count, *shape[3:]), Epilogue(epilogue.nest, streams))

    each_strip(e, image, window, shape, strip)


def _unpadded_conv(
    e: Emitter, op: ConvolutionOp, x: Tensor, filters: Tensor, shape: Sequence[Int], epilogue: Epilogue
) -> None:
    window = op.window(x, filters.shape[2:])
    with _Scratch(e) as scratch:
        in_bytes = storage_of(x.dtype, filters.dtype).group > 1
        x, w = (scratch.in_fours(x, 1, op.groups), filters) if in_bytes else (x, scratch.with_last(filters, 0))
        channels, width = w.shape[1], w.shape[0] // op.groups
        groups = Axis(op.groups, channels * x.strides[1], width * w.strides[0], epilogue.strides(1, width))
        rows, taps = [Axis(shape[0], x.strides[0], 0, epilogue.strides(0))], []
        for i, (size, stride, dilation) in enumerate(
            zip(window.kernel, window.strides, window.dilations, strict=True), 2
        ):
            rows.append(Axis(shape[i], x.strides[i] * stride, 0, epilogue.strides(i)))
            taps.append(Axis(size, x.strides[i] * dilation, w.strides[i], ()))
        depth = Axis(channels, x.strides[1], w.strides[1], ())
        taps_first, packed = in_bytes or is_(x.strides[1], 1), None
        if w.layouts:
            taps_first = w.layouts[0] == filter_panels(op, w.excerpt, taps_first=True)
            packed = e.packed(w, w.layouts[0])
        depths = [*taps, depth] if taps_first else [depth, *taps]
        contract(e, x, w, [groups], rows, depths, Axis(width, 0, w.strides[0], epilogue.strides(1)), epilogue, packed)


def conv_filters(
    e: Emitter, op: ConvolutionOp, image: Tensor, features: Tensor, shape: Sequence[Int], epilogue: Epilogue
) -> None:
    window = op.window(image, shape[2:])
    with _Scratch(e) as scratch:
        x, g = scratch.framed(image, window.before, window.after), scratch.with_last(features, 1)
        channels, width = shape[1], shape[0] // op.groups
        groups = Axis(op.groups, channels * x.strides[1], width * g.strides[1], epilogue.strides(0, width))
        rows, depths = [], [Axis(g.shape[0], x.strides[0], g.strides[0], ())]
        for i, (size, stride, dilation) in enumerate(
            zip(window.kernel, window.strides, window.dilations, strict=True), 2
        ):
            rows.append(Axis(size, x.strides[i] * dilation, 0, epilogue.strides(i)))
            depths.append(Axis(g.shape[i], x.strides[i] * stride, g.strides[i], ()))
        rows.append(Axis(channels, x.strides[1], 0, epilogue.strides(1)))
        contract(e, x, g, [groups], rows, depths, Axis(width, 0, g.strides[1], epilogue.strides(0)), epilogue)


def conv_transpose(
    e: Emitter, op: ConvolutionOp, features: Tensor, filters: Tensor, shape: Sequence[Int], epilogue: Epilogue
) -> None:
    """Image positions that are a stride apart meet the same taps, so each such phase is a plain convolution."""
    window = op.window(features, filters.shape[2:])
    spatial = list(
        zip(window.kernel, window.strides, window.dilations, window.before, shape[2:], features.shape[2:], strict=True)
    )
    before = [max(0, -((pad - (size - 1) * dilation) // stride)) for size, stride, dilation, pad, _, _ in spatial]
    after = [e.max(0, (length - 1 + pad) // stride + 1 - count) for _, stride, _, pad, length, count in spatial]
    with _Scratch(e) as scratch:
        g, w = scratch.framed(features, before, after), scratch.with_last(filters, 1)
        channels, width = w.shape[1], w.shape[0] // op.groups
        groups = Axis(op.groups, width * g.strides[1], width * w.strides[0], epilogue.strides(1, channels))
        for phases in itertools.product(*map(range, window.strides)):
            rows, depths = [Axis(shape[0], g.strides[0], 0, epilogue.strides(0))], []
            g_offset: Int = 0
            w_offset: Int = 0
            for axis, (phase, stride) in enumerate(zip(phases, window.strides, strict=True)):
                (taps, start, move), i = phase_taps(window, axis, phase), axis + 2
                rows.append(
                    Axis((shape[i] - phase + stride - 1) // stride, g.strides[i], 0, epilogue.strides(i, stride))
                )
                depths.append(Axis(len(taps), move * g.strides[i], taps.step * w.strides[i], ()))
                g_offset, w_offset = (
                    g_offset + (start + before[axis]) * g.strides[i],
                    w_offset + taps.start * w.strides[i],
                )
            depths.append(Axis(width, g.strides[1], w.strides[0], ()))
            moved = Epilogue(epilogue.nest, [stream.moved([0, 0, *phases]) for stream in epilogue.streams])
            columns = Axis(channels, 0, w.strides[1], epilogue.strides(1))
            packed = _packed(e, w, phase_panels(op, w.excerpt, window, phases)) if w.layouts else None
            a, b = g.view(g_offset, g.shape, g.strides), w if packed else w.view(w_offset, w.shape, w.strides)
            contract(e, a, b, [groups], rows, depths, columns, moved, packed)
