"""The product of two vectors in a loop, as inline code."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pir.dialects.sizes import is_, known
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.kernels.loops import Stream, fold_span, vector_lanes
from pir.executor.compile.cpu.kernels.nests import SHORT, Epilogue, finish_elements, short_widths
from pir.executor.compile.cpu.kernels.scalar import Lanes, times_plus
from pir.executor.compile.cpu.llvm.code import Int, Val

LONGEST = 1 << 16
"""The most elements where they are not adjacent, which the kernel for long products takes one at a time."""


def suits(e: Emitter, a: Tensor, b: Tensor, shape: Sequence[Int]) -> Int:
    if not (e.inlines and all(is_(size, 1) for size in shape)):
        return False
    depth, lie_apart = a.shape[-1], (a.strides[-1] != 1) | (b.strides[-2] != 1)
    return (depth <= SHORT) | (lie_apart & (depth <= LONGEST))


def multiply(e: Emitter, a: Tensor, b: Tensor, epilogue: Epilogue) -> None:
    f, s, depth = e.f, Lanes(e.f), a.shape[-1]
    row, column = Stream(a.data, a.dtype, a.strides[-1:]), Stream(b.data, b.dtype, b.strides[-2:-1])
    lanes = short_widths(depth, [a.dtype])

    def term(i: Int, width: int, total: Val) -> Val:
        return times_plus(f.splat(row.load(i, width), width), f.splat(column.load(i, width), width), total)

    with f.as_written():
        totals = fold_span(f, 0, depth, lanes, term, [f.constant(0, a.dtype, width) for width in lanes])
    total = functools.reduce(functools.partial(s.op, "add"), (s.across("add", part) for part in totals))
    finish_elements(epilogue.nest, epilogue.streams, 0, total)
    if known(depth):
        e.spend(depth // vector_lanes())
