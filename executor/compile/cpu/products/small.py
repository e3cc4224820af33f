"""Products of small matrices in a loop, such as a filter's. Setting `gemm` up would take longer than they do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Operation

from pir.dialects.control import is_in_loop
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.kernels.loops import Stream
from pir.executor.compile.cpu.kernels.nests import Epilogue, finish_elements
from pir.executor.compile.cpu.kernels.scalar import times_plus
from pir.executor.compile.cpu.llvm.code import Function, Int, Val

SMALL = 8
"""The most rows, columns and terms. A row of the result is then one vector."""


def suits(op: Operation, a: Tensor, shape: Sequence[Int]) -> Int:
    """Outside a loop, the time saved would not pay for compiling one more kernel."""
    if len(shape) != 2 or not is_in_loop(op):
        return False
    return (shape[0] <= SMALL) & (shape[1] <= SMALL) & (a.shape[1] <= SMALL)


class _Small(NamedTuple):
    a: Stream
    b: Stream
    streams: Sequence[Stream]
    columns: Val
    depth: Val


def matmul(e: Emitter, a: Tensor, b: Tensor, shape: Sequence[Int], epilogue: Epilogue) -> None:
    dtype, size = a.dtype, a.dtype.itemsize

    def kernel(f: Function, arguments: _Small, first: Val, end: Val) -> None:
        a, b, streams, columns, depth = arguments
        factors, sums = (f.alloca(SMALL * SMALL * size) for _ in range(2))
        zeros = f.constant(0, dtype, SMALL)

        def pack(k: Val) -> None:
            f.store(line := factors.at(k * SMALL, size), zeros)
            f.loop(0, columns, lambda j: f.store(line.at(j, size), b.moved([k]).load(j)))

        def multiply(i: Val) -> None:
            def term(k: Val, total: Val) -> Val:
                line = f.load(factors.at(k * SMALL, size), dtype, SMALL)
                return times_plus(f.splat(a.moved([i]).load(k), SMALL), line, total)

            f.store(sums.at(i * SMALL, size), f.loop(0, depth, term, zeros))

        def finish(i: Val) -> None:
            line, totals = [stream.moved([i]) for stream in streams], sums.at(i * SMALL, size)
            f.loop(0, columns, lambda j: finish_elements(epilogue.nest, line, j, f.load(totals.at(j, size), dtype)))

        f.loop(0, depth, pack)
        f.loop(first, end, multiply)
        f.loop(first, end, finish)

    left, right = (Stream(x.data, dtype, x.strides).general(-1) for x in (a, b))
    streams = [stream.general(-1) for stream in epilogue.streams]
    arguments = _Small(left, right, streams, e.f.value(shape[1]), e.f.value(a.shape[1]))
    e.launch(("small product", epilogue.nest.signature()), arguments, kernel, shape[0], 4 * SMALL**2, parallel=False)
