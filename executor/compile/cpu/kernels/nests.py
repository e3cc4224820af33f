"""Kernels for nests: fused elementwise ops and reductions, on vectors and on several threads."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from pir.dialects.constant import ConstantOp
from pir.dialects.math import FloatOp
from pir.dialects.reduce import ReduceOp, wide_dtype
from pir.dialects.shape import broadcast_strides
from pir.dialects.sizes import is_, known
from pir.dialects.types import BOOL, F32, F64, DType, tensor_type
from pir.executor.abi import WORD
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Operand, Order, Tensor, row_major
from pir.executor.compile.cpu.kernels.loops import (
    Stream,
    ceil_div,
    each_index,
    fold_span,
    merge_loops,
    nested,
    span,
    vector_lanes,
    widths,
)
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import Function, Int, Val
from pir.executor.compile.cpu.support.team import PARALLEL_CYCLES
from pir.executor.compile.nest import Nest

BLOCK = 1024
"""A long row is split among threads at multiples of this."""
SHORT = 2048
"""The most elements that inline code works on."""
SAME_SUMS = 64
"""From this length on, inline code adds in a kernel's order, so that a row's norm is the same alone and in a batch."""
SHARES, SHARE_CYCLES = 32, 256
"""The most partial results that a reduction of a whole tensor has, and the least work for one. Their number does not
depend on the threads, so neither does a sum."""
LONG_SUM = 512
"""A float32 sum of more terms than this in one lane is kept in float64."""
STRETCH = 512
"""`any` and `all` look whether they have their answer after this many elements."""
ROWS_AHEAD = 12
"""A walk down long columns fetches this far ahead. The CPU does not, where each row is on another page."""

Known = dict[SSAValue, Val]


class Epilogue(NamedTuple):
    """The nest that finishes the sums, and its inputs and then its outputs, with strides for the result's axes."""

    nest: Nest
    streams: Sequence[Stream]

    def strides(self, axis: int, scale: Int = 1) -> list[Int]:
        return [stream.strides[axis] * scale for stream in self.streams]


def stream_of(e: Emitter, x: Operand, domain: Sequence[Int]) -> Stream:
    """An operand, broadcast to `domain`."""
    if isinstance(x, Val):
        return Stream(x, x.dtype, (0,) * len(domain))
    return Stream(x.data, x.dtype, tuple(broadcast_strides(e, x.shape, x.strides, domain)))


def evaluate(
    nest: Nest, s: Lanes, values: Sequence[SSAValue], known: Known, streams: dict[SSAValue, Stream], i: Int = 0
) -> list[Val]:
    """Computes `values` at position `i` of the streams' last loop, and adds what it computes to `known`."""
    for value in nest.needs(values, known):
        known[value] = streams[value].load(i, s.lanes) if value in streams else nest.scalar(s, value, known)
    return [s.f.splat(known[value], s.lanes) for value in values]


def finish_elements(nest: Nest, streams: Sequence[Stream], i: Int, anchor: Val) -> None:
    """Computes and stores the outputs at `i`, given the elements of the matmul or window op that starts the nest."""
    assert nest.anchor is not None
    inputs = dict(zip(nest.inputs, streams, strict=False))
    values = evaluate(nest, Lanes(anchor.f, anchor.lanes), nest.outputs, {nest.anchor.result: anchor}, inputs, i)
    for stream, x in zip(streams[len(inputs) :], values, strict=True):
        stream.store(x, i)


def preferred_order(nest: Nest, inputs: Sequence[Operand], domain: Sequence[Int]) -> Order:
    """The order of the first input that spans the domain, so that layouts pass through elementwise ops."""
    for x in inputs:
        if isinstance(x, Tensor) and len(x.shape) == nest.rank:
            if all(
                is_(m, 1) or not (is_(n, 1) or is_(s, 0)) for n, s, m in zip(x.shape, x.strides, domain, strict=True)
            ):
                return x.likely_order()
    return row_major(nest.rank)


def cost(nest: Nest, streams: Sequence[Stream]) -> int:
    """About how many cycles a vector of elements takes."""
    arithmetic = sum(12 if isinstance(op, FloatOp) else 1 for op in nest.ops if not isinstance(op, ConstantOp))
    traffic = sum(2 * max(1, stream.dtype.itemsize // 4) for stream in streams if stream.in_memory)
    return max(1, nest.passes * (arithmetic // 2 + traffic))


class _Loops(NamedTuple):
    """A kernel's arguments. Each stream has strides for the kept loops, then for the reduced ones.

    Vectors lie along the last kept loop where `across` is set, and else along the last reduced one.
    """

    kept: tuple[Int, ...]
    reduced: tuple[Int, ...]
    inputs: tuple[Stream, ...]
    outputs: tuple[Stream, ...]
    across: bool
    lanes: tuple[int, ...]
    long_sums: bool
    shared: bool
    """Whether each task reduces a share of the first reduced loop, and stores its partial results."""
    shares: Int


def run_nest(
    e: Emitter, nest: Nest, domain: Sequence[Int], inputs: Sequence[Operand], outputs: Sequence[Tensor]
) -> None:
    """In a small loop, a short vector is worked on right there, since calling a kernel would take longer."""
    is_short: Int = False
    if e.inlines:
        is_plain, whole = _without_broadcasts(inputs, domain)
        streams = _streams(e, nest, domain, whole, outputs)
        kinds = [axis in nest.axes for axis in range(nest.rank)]
        loops = merge_loops(domain, [stream.strides for stream in streams], row_major(nest.rank), kinds)
        if len(loops) == 1 and kinds[loops[0][1]] == bool(nest.axes):
            is_short = is_plain & (loops[0][0] <= SHORT)

    def inline() -> None:
        ((length, axis),) = loops
        _inline(e, nest, length, [stream.along([axis]) for stream in streams])

    e.inline_or(is_short, inline, lambda: _launch(e, nest, domain, inputs, outputs))


def _without_broadcasts(inputs: Sequence[Operand], domain: Sequence[Int]) -> tuple[Int, list[Operand]]:
    """The condition that no size which only the run knows is stretched, and the inputs as they then are."""
    holds: Int = True
    whole: list[Operand] = []
    for x in inputs:
        if isinstance(x, Tensor):
            shape = [n if known(n) else m for n, m in zip(x.shape, domain[len(domain) - len(x.shape) :], strict=True)]
            for n, m in zip(x.shape, shape, strict=True):
                holds = holds & (n == m)
            x = dataclasses.replace(x, shape=tuple(shape))
        whole.append(x)
    return holds, whole


def short_widths(length: Int, dtypes: Sequence[DType]) -> list[int]:
    """The vector widths for inline code: one register, and then single elements."""
    return widths(length, vector_lanes() // (2 if any(dtype.itemsize > 4 for dtype in dtypes) else 1))


def _inline(e: Emitter, nest: Nest, length: Int, streams: Sequence[Stream]) -> None:
    f, count = e.f, len(nest.inputs)
    lanes = [1] if nest.in_order else short_widths(length, [stream.dtype for stream in streams])
    if nest.axes and not nest.in_order and known(length) and length >= SAME_SUMS:
        lanes = _lanes(nest, streams, length)
    kept, reduced = ((), (length,)) if nest.axes else ((length,), ())
    inputs, outputs = tuple(streams[:count]), tuple(streams[count:])
    kernel = _Kernel(f, nest, _Loops(kept, reduced, inputs, outputs, not nest.axes, tuple(lanes), False, False, 1))
    with f.on_vectors():
        if nest.axes:
            kernel.row(streams, [], 1, 0)
        else:
            kernel.stretch(streams, 0, length)
    if known(length):
        e.spend(length * cost(nest, streams) // vector_lanes())


def _streams(
    e: Emitter, nest: Nest, domain: Sequence[Int], inputs: Sequence[Operand], outputs: Sequence[Tensor]
) -> list[Stream]:
    streams = [stream_of(e, x, domain) for x in inputs]
    for value, x in zip(nest.outputs, outputs, strict=True):
        strides = [0 if is_(n, 1) else stride for n, stride in zip(x.shape, x.strides, strict=True)]
        streams.append(Stream(x.data, x.dtype, tuple(nest.aligned_output(value, strides, 0))))
    return streams


def _launch(
    e: Emitter, nest: Nest, domain: Sequence[Int], inputs: Sequence[Operand], outputs: Sequence[Tensor]
) -> None:
    f, streams = e.f, _streams(e, nest, domain, inputs, outputs)
    spanning = [x for value, x in zip(nest.outputs, outputs, strict=True) if value in nest.full_outputs]
    order = preferred_order(nest, [*spanning, *inputs], domain)
    loops = merge_loops(
        domain, [stream.strides for stream in streams], order, [axis in nest.axes for axis in range(nest.rank)]
    )
    kept, reduced = ([loop for loop in loops if (loop[1] in nest.axes) == side] for side in (False, True))
    across = not reduced or loops[-1][1] not in nest.axes
    streams = [stream.along([axis for _, axis in kept + reduced]) for stream in streams]
    if across and not kept:
        kept, streams = [(1, 0)], [stream._replace(strides=(0,)) for stream in streams]

    if len(reduced) > 1:  # the other axes of an empty tensor may be very long
        reduced = [(e.unless_empty(domain, size), axis) for size, axis in reduced[:1]] + reduced[1:]
    length, terms = (kept if across else reduced)[-1][0], math.prod([size for size, _ in reduced])
    lanes = [1] if nest.in_order and not across else _lanes(nest, streams, length)
    if across and reduced and not known(length) and len(nest.ops) <= 8:
        lanes = widths(length, 4 * vector_lanes())  # each row is on another page, so take several cache lines of it
    cycles = e.product(domain) // vector_lanes() * (each := cost(nest, streams)) + each
    direct = all(isinstance(value.owner, ReduceOp) for value in nest.row_outputs)
    divisible = not kept and nest.passes == 1 and direct and not nest.in_order
    shared = divisible and not (known(cycles) and cycles < PARALLEL_CYCLES)
    long_sums = not known(terms) or terms > LONG_SUM * (1 if across else lanes[0] * (SHARES if shared else 1))
    vector_loop = len(kept) - 1 if across else len(kept) + len(reduced) - 1
    streams = [stream.general(vector_loop) for stream in streams]
    sizes = [
        size if i == vector_loop and known(size) and size <= BLOCK else f.value(size)
        for i, (size, _) in enumerate(kept + reduced)
    ]

    partials, shares = {}, f.max(1, f.min(cycles // SHARE_CYCLES, SHARES)) if shared else 1
    if shared:
        for index, value in enumerate(nest.outputs, len(inputs)):
            if value in nest.row_outputs:
                cell, dtype = e.cell(("partials", index), SHARES * WORD), _total_dtype(_reduction(value), long_sums)
                partials[value] = streams[index], Stream(cell, dtype, (1,))
                streams[index] = partials[value][1]
    arguments = _Loops(
        tuple(sizes[: len(kept)]), tuple(sizes[len(kept) :]), tuple(streams[: len(inputs)]), tuple(streams[len(inputs) :]),
        across, tuple(lanes), long_sums, shared, shares,
    )  # fmt: skip
    tasks = shares if shared else math.prod([size for size, _ in kept[: -1 if across else None]])
    if across:
        tasks = tasks * ceil_div(length, _block(arguments))
    e.launch(
        nest.signature(), arguments, lambda f, loops, first, end: _Kernel(f, nest, loops).run(first, end), tasks, cycles
    )
    for value, (target, parts) in partials.items():
        _combine_shares(f, _reduction(value), parts, shares, target)


def _reduction(value: SSAValue) -> ReduceOp:
    assert isinstance(value.owner, ReduceOp)
    return value.owner


def _combine_shares(f: Function, op: ReduceOp, parts: Stream, count: Int, target: Stream) -> None:
    s = Lanes(f)
    total = f.loop(1, count, lambda i, total: s.op(op.COMBINE, total, parts.load(i)), parts.load(0))
    f.store(target.data, s.cast(total, target.dtype))


def _is_open(f: Function, reductions: Sequence[ReduceOp], totals: Sequence[Val]) -> Int:
    """Whether more elements could change one of these reductions of bools."""
    s = Lanes(f)
    is_open: Int = False
    for op, total in zip(reductions, totals, strict=True):
        is_open = is_open | (s.across(op.COMBINE, total) == f.constant(op.identity(BOOL), BOOL))
    return is_open


def _lanes(nest: Nest, streams: Sequence[Stream], length: Int) -> list[int]:
    """A reduction needs several registers of totals to hide the latency of its additions."""
    lanes, count = vector_lanes(), len(nest.ops)
    narrow = all(stream.dtype.itemsize <= 4 for stream in streams)
    if nest.axes and known(length):
        lanes *= (4 if count <= 8 else 2) if narrow else (2 if count <= 8 else 1)
    elif nest.axes and narrow and count <= 8:
        lanes *= 2
    return widths(length, lanes)


def _block(loops: _Loops) -> int:
    return max(loops.lanes, default=1) if loops.reduced else BLOCK


def _total_dtype(op: ReduceOp, long_sums: bool) -> DType:
    dtype = wide_dtype(tensor_type(op.result).dtype)
    return F64 if dtype == F32 and op.COMBINE == "add" and long_sums else dtype


class _Kernel:
    def __init__(self, f: Function, nest: Nest, loops: _Loops) -> None:
        self.f, self.nest, self.loops = f, nest, loops

    def run(self, first: Val, end: Val) -> None:
        f, loops = self.f, self.loops
        streams = [*loops.inputs, *loops.outputs]
        if not loops.across:
            sizes = [loops.shares] if loops.shared else loops.kept
            each_index(
                f, first, end, sizes, lambda index, task: self.row(streams, [] if loops.shared else index, 1, task)
            )
            return
        length, block = loops.kept[-1], _block(loops)

        def part(index: list[Int], _: Int) -> None:
            start = 0 if whole else index.pop() * block
            stop = length if whole else f.min(start + block, length)
            row = [stream.moved(index) for stream in streams]
            if loops.reduced or self.nest.axes:
                span(f, start, stop, loops.lanes, lambda i, lanes: self.row(row, [i], lanes, 0))
            else:
                self.stretch(row, start, stop)

        whole = known(length) and length <= block
        each_index(f, first, end, [*loops.kept[:-1], *([] if whole else [ceil_div(length, block)])], part)

    def stretch(self, streams: Sequence[Stream], start: Int, stop: Int) -> None:
        """A part of the last loop, where nothing is reduced."""
        known = self.invariants(streams)
        span(self.f, start, stop, self.loops.lanes, lambda i, n: self.elements(streams, i, n, dict(known), [], True))

    def invariants(self, streams: Sequence[Stream]) -> Known:
        """The inputs that stay the same along the last loop."""
        pairs = zip(self.nest.inputs, streams, strict=False)
        return {value: stream.load() for value, stream in pairs if is_(stream.strides[-1], 0)}

    def elements(
        self, streams: Sequence[Stream], i: Int, lanes: int, known: Known, terms: list[SSAValue], store: bool
    ) -> list[Val]:
        """Computes `terms` at `i`, and stores the outputs that span the domain."""
        nest, s = self.nest, Lanes(self.f, lanes)
        stored = nest.full_outputs if store else []
        values = evaluate(nest, s, [*terms, *stored], known, dict(zip(nest.inputs, streams, strict=False)), i)
        targets = dict(zip(nest.outputs, streams[len(nest.inputs) :], strict=True))
        for value, x in zip(stored, values[len(terms) :], strict=True):
            targets[value].store(x, i)
        return values[: len(terms)]

    def row(self, streams: Sequence[Stream], index: list[Int], lanes: int, task: Int) -> None:
        """All passes for one position of the kept loops, or for `lanes` adjacent ones."""
        f, nest, loops = self.f, self.nest, self.loops
        s = Lanes(f, lanes)
        # `beside` reads a row value; `inside` has strides for the reduced loops, and last the one for the vectors.
        beside = [Stream(x.moved(index).data, x.dtype, x.strides[:1] if loops.across else ()) for x in streams]
        inside = [
            x.moved(index)._replace(strides=x.moved(index).strides + y.strides)
            for x, y in zip(streams, beside, strict=True)
        ]
        ranges: list[tuple[Int, Int]] = [(0, size) for size in loops.reduced]
        if loops.shared:
            unit = loops.lanes[0] if len(ranges) == 1 else 1
            share = ceil_div(loops.reduced[0], loops.shares * unit) * unit
            ranges[0] = (f.min(task * share, loops.reduced[0]), f.min((task + 1) * share, loops.reduced[0]))
        row_inputs = dict(zip(nest.inputs, beside, strict=False))
        known: Known = {}
        totals: Known = {}
        for number, reductions in enumerate(nest.reductions):
            last = number == nest.passes - 1
            stored = nest.full_outputs if last else []
            needed = nest.needs([op.operands[0] for op in reductions] + stored, known)
            evaluate(nest, s, [value for value in needed if nest.is_row(value)], known, row_inputs)
            for op, total in zip(
                reductions, self.one_pass(inside, ranges, lanes, known, reductions, last), strict=True
            ):
                totals[op.result], known[op.result] = total, s.cast(total, tensor_type(op.result).dtype)
        results = evaluate(nest, s, nest.row_outputs, known, row_inputs)
        for value, x in zip(nest.row_outputs, results, strict=True):
            position = len(nest.inputs) + nest.outputs.index(value)
            if loops.shared:
                streams[position].store(totals[value], task)
            else:
                beside[position].store(x)

    def one_pass(
        self,
        streams: Sequence[Stream],
        ranges: list[tuple[Int, Int]],
        lanes: int,
        known: Known,
        reductions: list[ReduceOp],
        store: bool,
    ) -> Sequence[Val]:
        f, loops = self.f, self.loops
        dtypes = [_total_dtype(op, loops.long_sums) for op in reductions]

        def identities(lanes: int) -> Sequence[Val]:
            return [f.constant(op.identity(dtype), dtype, lanes) for op, dtype in zip(reductions, dtypes, strict=True)]

        def accumulate(streams: Sequence[Stream], i: Int, lanes: int, totals: Sequence[Val]) -> Sequence[Val]:
            s = Lanes(f, lanes)
            terms = self.elements(streams, i, lanes, dict(known), [op.operands[0] for op in reductions], store)
            return [s.op(op.COMBINE, t, s.cast(x, t.dtype)) for op, t, x in zip(reductions, totals, terms, strict=True)]

        def down(index: list[Int], totals: Sequence[Val]) -> Sequence[Val]:
            for x in streams if loops.long_sums and index and lanes > 1 else ():
                if x.in_memory and is_(x.strides[-1], 1) and not is_(x.strides[-2], 0):
                    f.prefetch(x.moved([*index[:-1], index[-1] + ROWS_AHEAD]).data, lanes * x.dtype.itemsize)
            return accumulate([x.moved(index) for x in streams], 0, lanes, totals)

        if loops.across:
            return nested(f, ranges, down, identities(lanes))

        is_short = isinstance(length := ranges[-1][1], int) and length <= STRETCH
        are_truths = bool(reductions) and all(dtype == BOOL for dtype in dtypes)
        may_end_early = are_truths and not is_short and not (store and self.nest.full_outputs)

        def along(index: list[Int], states: Sequence[Sequence[Val]]) -> Sequence[Sequence[Val]]:
            row = [stream.moved(index) for stream in streams]
            start, stop = ranges[-1]

            def fold(start: Int, stop: Int, states: Sequence[Sequence[Val]]) -> Sequence[Sequence[Val]]:
                return fold_span(f, start, stop, loops.lanes, functools.partial(accumulate, row), states)

            if not may_end_early:
                return fold(start, stop, states)

            def goes_on(state: tuple[Int, Sequence[Sequence[Val]]]) -> Int:
                return (state[0] < stop) & _is_open(f, reductions, state[1][0])

            def stretch(state: tuple[Int, Sequence[Sequence[Val]]]) -> tuple[Int, Sequence[Sequence[Val]]]:
                end = f.min(state[0] + STRETCH, stop)
                return end, fold(state[0], end, state[1])

            return f.repeat((start, states), goes_on, stretch)[1]

        states: Sequence[Sequence[Val]] = [identities(width) for width in loops.lanes]
        states = nested(f, ranges[:-1], along, states)
        s, results = Lanes(f), []
        for number, op in enumerate(reductions):
            parts = [s.across(op.COMBINE, state[number]) for state in states] or [identities(1)[number]]
            results.append(functools.reduce(functools.partial(s.op, op.COMBINE), parts))
        return results
