"""Convolutions and pooling. A convolution is one im2col kernel and one product, or one direct kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from pir.base.dtypes import kind_of
from pir.dialects.base import Ints
from pir.dialects.conv import ConvFiltersOp, ConvOp, ConvTransposeOp
from pir.dialects.pool import ArgMaxPoolOp, PoolOp
from pir.dialects.quantised import NarrowConvOp
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import I64
from pir.dialects.window import Window
from pir.errors import MemoryLimitError
from pir.executor.cuda.calls import CallList
from pir.executor.cuda.layout import ZERO, Layout, row_major
from pir.executor.cuda.matmul import SMALL_PRODUCT, Epilogue, matmul, sums_of, write_sum_of_products
from pir.executor.cuda.moves import copy, search
from pir.executor.cuda.scalars import Term
from pir.executor.cuda.source import Code
from pir.executor.runtime.memory import TOO_LARGE

COLUMN_BYTES = 64 << 20
"""The most scratch for the im2col matrix, unless a single row of features needs more."""
MOST_PIECES = 1 << 16


def _under(window: Window, image: Layout, loops: Sequence[int], outs: int, taps: int, row: int = 0) -> list[Layout]:
    """The image as the window sees it, and then the coordinate on each spatial axis.

    `loops` has the image's stride in each loop, with 0 for the loops over positions, which start at `outs`, and for
    those over taps, which start at `taps`. The positions on the first axis start at `row`.
    """
    strides, shift, coordinates = list(loops), 0, []
    for axis, stride in enumerate(image.strides[-len(window.kernel) :]):
        start = (0 if axis else row * window.strides[0]) - window.before[axis]
        steps = [0] * len(loops)
        steps[outs + axis], steps[taps + axis] = window.strides[axis], window.dilations[axis]
        coordinates.append(Layout.coordinate(start, steps))
        strides[outs + axis], strides[taps + axis] = steps[outs + axis] * stride, steps[taps + axis] * stride
        shift += start * stride
    return [image.stepping(strides, shift), *coordinates]


def pool(calls: CallList, op: PoolOp, out: Layout, x: Layout) -> None:
    window, rank = op.window(x, op.kernel), len(op.kernel)
    operands = [out, *_under(window, x, [*x.strides[:2], *[0] * 2 * rank], 2, 2 + rank)]
    calls.launch(_write_pool, (op.COMBINE, op.identity(x.dtype)), operands, out.shape, window.kernel, x.shape[2:])


def _write_pool(code: Code, combine: str, identity: float) -> None:
    total, value = code.running(combine, identity, code.dtype(0))
    with code.sweep([total]), code.block(f"if ({code.inside(2, code.signature.numbers)})"):
        code.accumulate(total, code.load(1).text)
    with code.once():
        code.store(0, value)


def argmax_pool(calls: CallList, op: ArgMaxPoolOp, out: Layout, x: Layout) -> None:
    window, rank = op.window(x, op.kernel), len(op.kernel)
    operands = [out, *_under(window, x, [*x.strides[:2], *[0] * 2 * rank], 2, 2 + rank)]
    positions = Layout(ZERO, 0, x.shape, row_major(x.shape, 1), I64, True)
    operands += _under(window, positions, [0] * (2 + 2 * rank), 2, 2 + rank)[:1]
    calls.launch(_write_argmax_pool, (), operands, out.shape, window.kernel, x.shape[2:])


def _write_argmax_pool(code: Code) -> None:
    rank, best = code.signature.numbers, search(code, "gt", code.dtype(1))
    with code.sweep([best]), code.block(f"if ({code.inside(2, rank)})"):
        code.accumulate(best, f"{{{code.load(1).text}, {code.at(2 + rank)}}}")
    with code.once():
        code.store(0, Term(f"{best.name}.index", I64))


def _pieces(shape: Ints, depth: int, itemsize: int, whole: bool = False) -> Iterator[tuple[int, int, int, int]]:
    """Parts of features whose columns fit: the first image, the number of them, the first row, the number of them."""
    batch, filters, height, *rest = shape
    rows = max(1, COLUMN_BYTES // (math.prod(rest) * (depth + filters) * itemsize), height * whole)
    images = max(1, rows // height)
    if -(-batch // images) * -(-height // rows) > MOST_PIECES:  # only a broadcast can be so large
        raise MemoryLimitError(TOO_LARGE.format(list(shape)))
    for image in range(0, batch, images):
        for row in range(0, height, rows):
            yield image, min(images, batch - image), row, min(rows, height - row)


def _columns(calls: CallList, window: Window, image: Layout, positions: Ints, row: int, groups: int) -> Layout:
    """The im2col matrices: [groups, channels * taps, images * positions]."""
    (batch, channels), rank = image.shape[:2], len(positions)
    columns = calls.scratch((channels, *window.kernel, batch, *positions), image.dtype)
    loops = [image.strides[1], *[0] * rank, image.strides[0], *[0] * rank]
    operands = [columns.bits(), *_under(window, image.bits(), loops, 2 + rank, 1, row)]
    calls.launch(_write_columns, (), operands, columns.shape, numbers=image.shape[2:])
    return columns.reshaped((groups, channels // groups * math.prod(window.kernel), batch * math.prod(positions)))


def _write_columns(code: Code) -> None:
    with code.block(f"if ({code.inside(2, code.signature.numbers)})"):
        code.store(0, code.load(1))
    with code.block("else"):
        code.store(0, code.constant(0, code.dtype(0)))


def _matrices(calls: CallList, x: Layout, groups: int, rows: int) -> Layout:
    """`x` as [groups, rows, the rest]: a copy, unless it is dense."""
    if not x.is_dense:
        x, strided = calls.scratch(x.shape, x.dtype), x
        copy(calls, x, strided)
    return x.reshaped((groups, rows, x.size // (groups * rows)))


def _channels_first(x: Layout) -> Layout:
    return x.transposed(1, 0, *range(2, len(x.shape)))


def conv(calls: CallList, op: ConvOp | NarrowConvOp, epilogue: Epilogue, image: Layout, filters: Layout) -> None:
    window, shape, groups = op.window(image, filters.shape[2:]), epilogue.operands[0].shape, op.groups
    depth, each = math.prod(filters.shape[1:]), shape[1] // groups
    integers = kind_of(image.dtype) != "f" and image.dtype == filters.dtype
    if integers or each < 4 or math.prod(shape) * depth <= 4 * SMALL_PRODUCT:
        _direct(
            calls, window, epilogue.each(lambda x: x.split(1, groups)), image.split(1, groups), filters.split(0, groups)
        )
        return
    weights, sums, top = _matrices(calls, filters, groups, each), sums_of(image.dtype, filters.dtype), calls.top
    for first, count, row, rows in _pieces(shape, groups * depth, sums.itemsize):
        positions = (rows, *shape[3:])
        columns = _columns(calls, window, image.part(0, first, count), positions, row, groups)
        product = calls.scratch((groups, each, columns.shape[2]), sums)
        matmul(calls, Epilogue.storing(product), weights, columns)
        parts = [x.part(0, first, count).part(2, row, rows) for x in epilogue.operands]
        epilogue._replace(operands=parts).finish(
            calls, _channels_first(product.reshaped((shape[1], count, *positions)))
        )
        calls.top = top


def _direct(calls: CallList, window: Window, epilogue: Epilogue, image: Layout, filters: Layout) -> None:
    """Loops over images, groups, filters and positions, and sums over channels and taps."""
    rank, (by_image, by_group, by_channel) = len(window.kernel), image.strides[:3]
    seen, *coordinates = _under(
        window, image, [by_image, by_group, 0, *[0] * rank, by_channel, *[0] * rank], 3, 4 + rank
    )
    weights = filters.stepping([0, *filters.strides[:2], *[0] * rank, *filters.strides[2:]])
    operands, outer = [*epilogue.operands, seen, weights, *coordinates], epilogue.operands[0].shape
    calls.launch(write_sum_of_products, (epilogue.write, rank), operands, outer, filters.shape[2:], image.shape[3:])


def conv_filters(calls: CallList, op: ConvFiltersOp, out: Layout, image: Layout, features: Layout) -> None:
    if not (out.size and features.size):
        calls.launch(_write_zero, (), [out.bits()], out.shape)
        return
    window, groups, each = op.window(image, op.kernel), op.groups, out.shape[0] // op.groups
    result = total = _matrices(calls, out, groups, each)
    pieces = list(_pieces(features.shape, groups * total.shape[2], image.dtype.itemsize))
    if len(pieces) > 1 and wide_dtype(out.dtype) != out.dtype:
        total = calls.scratch(result.shape, wide_dtype(out.dtype))
    top = calls.top
    for first, count, row, rows in pieces:
        part = features.part(0, first, count).part(2, row, rows)
        columns = _columns(calls, window, image.part(0, first, count), part.shape[2:], row, groups)
        epilogue = Epilogue(_add_to_total, [total, total]) if first or row else Epilogue.storing(total)
        matmul(calls, epilogue, _matrices(calls, _channels_first(part), groups, each), columns.transposed(0, 2, 1))
        calls.top = top
    Epilogue.storing(result).finish(calls, total)


def _write_zero(code: Code) -> None:
    code.store(0, code.constant(0, code.dtype(0)))


def _add_to_total(code: Code, product: Term) -> None:
    code.store(0, code.op("add", code.load(1), code.cast(product, code.dtype(1))))


def conv_transpose(
    calls: CallList, op: ConvTransposeOp, out: Layout, features: Layout, filters: Layout, *_: int
) -> None:
    """Makes the columns by a product. Each element of the image then sums the ones that im2col would copy it to."""
    if not (out.size and features.size):
        calls.launch(_write_zero, (), [out.bits()], out.shape)
        return
    window, groups, rank = op.window(out, filters.shape[2:]), op.groups, len(out.shape) - 2
    each = filters.shape[0] // groups
    weights, top = _matrices(calls, filters, groups, each).transposed(0, 2, 1), calls.top
    coordinates = []
    for axis in range(rank):
        steps = [0] * (2 + 2 * rank)
        steps[2 + axis], steps[2 + rank + axis] = 1, -window.dilations[axis]
        coordinates.append(Layout.coordinate(window.before[axis], steps))
    limits = [size * stride for size, stride in zip(features.shape[2:], window.strides, strict=True)]
    for first, count, _row, _rows in _pieces(features.shape, groups * weights.shape[1], out.dtype.itemsize, whole=True):
        part = _matrices(calls, _channels_first(features.part(0, first, count)), groups, each)
        columns = calls.scratch((out.shape[1], *window.kernel, count, *features.shape[2:]), out.dtype)
        matmul(calls, Epilogue.storing(columns.reshaped((groups, weights.shape[1], part.shape[2]))), weights, part)
        s, images = columns.strides, out.part(0, first, count)
        operands = [images, columns.stepping([s[1 + rank], s[0], *[0] * rank, *s[1 : 1 + rank]]), *coordinates]
        calls.launch(_write_uncolumns, window.strides, operands, images.shape, window.kernel, [*limits, *s[2 + rank :]])
        calls.top = top


def _write_uncolumns(code: Code, *strides: int) -> None:
    """A coordinate is a position of the features times the stride, if it is a multiple of that."""
    rank = len(strides)
    total, value = code.running("add", 0, code.dtype(0))
    with code.sweep([total]):
        hits = [f"{code.at(2 + axis)} % {stride} == 0" for axis, stride in enumerate(strides)]
        shifts = [f"{code.at(2 + axis)} / {stride} * {code.number(rank + axis)}" for axis, stride in enumerate(strides)]
        with code.block(f"if ({' && '.join([code.inside(2, rank), *hits])})"):
            code.accumulate(total, code.load(1, " + ".join(shifts)).text)
    with code.once():
        code.store(0, value)
