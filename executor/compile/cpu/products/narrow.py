"""A vector times a tall and narrow matrix in a loop, such as the gradient of a regression.

`gemm` would keep one running sum for it, and wait for each term. This keeps several, of alternate rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Operation

from pir.dialects.control import is_in_loop
from pir.dialects.sizes import is_
from pir.dialects.types import F32, F64
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.kernels.loops import Stream, widths
from pir.executor.compile.cpu.kernels.nests import Epilogue, finish_elements
from pir.executor.compile.cpu.kernels.scalar import Lanes, times_plus
from pir.executor.compile.cpu.llvm.code import Function, Int, Val
from pir.executor.compile.cpu.products.small import SMALL

NARROW = 15
"""The most elements of the result."""
TALL = 4096
"""The most terms of each. Past that, the work is worth sharing among threads."""
WAYS = 4


class Product(NamedTuple):
    """The matrix's strides are those of the terms and then of the result."""

    vector: Stream
    matrix: Stream
    streams: Sequence[Stream]
    depth: Val
    width: int


def product(e: Emitter, op: Operation, a: Tensor, b: Tensor, shape: Sequence[Int], ends: Epilogue) -> Product | None:
    """`x @ A` or `A.T @ x`, if the result's length is known and its elements are adjacent in the matrix."""
    if len(shape) != 2 or a.dtype not in (F32, F64) or b.dtype != a.dtype or b.literal is not None:
        return None
    left, right = Stream(a.data, a.dtype, a.strides[::-1]), Stream(b.data, b.dtype, b.strides)
    axis, vector, matrix = (1, left, right) if is_(shape[0], 1) else (0, right, left)
    width = shape[axis]
    if not (isinstance(width, int) and 1 < width <= NARROW and is_(shape[1 - axis], 1) and is_(matrix.strides[1], 1)):
        return None
    depth = a.shape[1]
    if not is_in_loop(op) or (isinstance(depth, int) and not SMALL < depth <= TALL):
        return None
    streams = [stream.along([axis]).general(-1) for stream in ends.streams]
    return Product(vector.along([0]).general(-1), matrix.general(1), streams, e.f.value(depth), width)


def multiply(e: Emitter, given: Product, epilogue: Epilogue) -> None:
    dtype, size = given.matrix.dtype, given.matrix.dtype.itemsize
    lanes = widths(given.width, 8)
    parts = [(sum(lanes[:i]), count) for i, count in enumerate(lanes)]

    def kernel(f: Function, arguments: Product, first: Val, end: Val) -> None:
        vector, matrix, streams, depth, width = arguments

        def term(k: Val, sums: list[Val]) -> list[Val]:
            factor, row = vector.load(k), matrix.moved([k])
            return [
                times_plus(f.splat(factor, count), row.load(start, count), total)
                for (start, count), total in zip(parts, sums, strict=True)
            ]

        def terms(k: Val, ways: list[list[Val]]) -> list[list[Val]]:
            return [term(k + way, sums) for way, sums in enumerate(ways)]

        zeros, whole = [f.constant(0, dtype, count) for count in lanes], depth.masked(-WAYS)
        sums, *others = f.loop(0, whole, terms, [zeros] * WAYS, WAYS)
        for other in others:
            sums = [Lanes(f, x.lanes).op("add", x, y) for x, y in zip(sums, other, strict=True)]
        totals = f.alloca(width * size)
        for (start, _), total in zip(parts, f.loop(whole, depth, term, sums), strict=True):
            f.store(totals.at(start, size), total)
        f.loop(0, width, lambda j: finish_elements(epilogue.nest, streams, j, f.load(totals.at(j, size), dtype)))

    e.launch(("narrow product", epilogue.nest.signature()), given, kernel, 1, given.depth * 2, parallel=False)
