"""Rounds activations to bytes, a span at a time, and notes beside them what a tile needs to know of their sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pir.dialects.quantised import I8, LEAST_TOP, U8
from pir.dialects.sizes import Spec
from pir.dialects.types import F32, I32
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.kernels.loops import Stream, each_index
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import Function, Int, Val
from pir.executor.compile.cpu.products.byte_dots import I16


class Rounding(NamedTuple):
    """The record of one span: its codes, its scale, and the `facts` of each run. Each of those takes four bytes."""

    span: int
    run: int
    order: tuple[int, ...]
    """Which term each code is. The pattern repeats along the span."""
    origin: int
    """The fact "origin" is this many times the sum of the run's codes."""
    centre: int = 0
    """The fact "centre" is two 16-bit numbers: minus this many times the sum of the first two codes of each step, and of
    the last two."""
    has_sums: bool = False
    """Whether there is the fact "sum": minus the sum of the codes, as a float."""
    in_shorts: bool = False
    """Whether the codes take 16 bits each, as (0, 2, 1, 3) of each step. Then "origin" is less by the products of its first
    two codes and of its last two."""

    @property
    def facts(self) -> list[str]:
        wanted = {"origin": self.origin or self.in_shorts, "centre": self.centre, "sum": self.has_sums}
        return [name for name, is_wanted in wanted.items() if is_wanted]

    @property
    def code_bytes(self) -> int:
        return 2 if self.in_shorts else 1

    @property
    def scale_at(self) -> int:
        return self.span * self.code_bytes

    def fact_at(self, run: int, name: str) -> int:
        return self.scale_at + 4 * (1 + run * len(self.facts) + self.facts.index(name))

    @property
    def size(self) -> int:
        return self.scale_at + 4 * (1 + self.span // self.run * len(self.facts))


def _folded(x: Val, lanes: int) -> Val:
    """The sums of lanes that are a multiple of `lanes` apart."""
    while x.lanes > lanes:
        x = x.f.part(x, 0, x.lanes // 2) + x.f.part(x, x.lanes // 2, x.lanes // 2)
    return x


def _round_span(f: Function, form: Rounding, line: Stream, record: Val) -> None:
    lanes = math.gcd(form.run, 32)
    s, one, period = Lanes(f, lanes), Lanes(f), len(form.order)
    order = [i - i % period + form.order[i % period] for i in range(lanes)]

    def fold(start: int, length: int, body: Callable[[Int, Sequence[Val]], Sequence[Val]], count: int) -> Sequence[Val]:
        state: Sequence[Val] = [s.constant(0, I32)] * count
        if length > 4 * lanes:
            return f.loop(start, start + length, body, state, lanes)
        for i in range(start, start + length, lanes):
            state = body(i, state)
        return state

    def higher(i: Int, top: Sequence[Val]) -> Sequence[Val]:
        """As integers, magnitudes keep their order, and a NaN is the highest. So it reaches the scale, as infinity does."""
        return [f.intrinsic("smax", top[0], f.convert("bitcast", line.load(i, lanes), I32).masked(0x7FFFFFFF))]

    def rounded(i: Int, state: Sequence[Val]) -> Sequence[Val]:
        (sums, products), whole = state, s.cast(s.op("round", s.op("mul", line.load(i, lanes), factor)), I32)
        if not form.in_shorts:
            f.store(record.at(i, 1), f.picked(s.cast(whole, I8), order))
            return sums + (f.picked(whole, order) if form.centre else whole), products
        shorts = f.picked(s.cast(whole, I16), order)
        f.store(record.at(i, 2), f.picked(shorts, [j - j % 4 + (0, 2, 1, 3)[j % 4] for j in range(lanes)]))
        return sums + whole, products + s.cast(shorts * f.picked(shorts, [j ^ 1 for j in range(lanes)]), I32)

    top, most = f.convert("bitcast", one.across("max", fold(0, form.span, higher, 1)[0]), F32), one.constant(127, F32)
    factor = f.select(one.op("gt", top, one.constant(LEAST_TOP, F32)), one.op("div", most, top), one.constant(0, F32))
    f.store(record.at(form.scale_at, 1), one.op("div", top, most))
    for run in range(form.span // form.run):
        sums, products = fold(run * form.run, form.run, rounded, 2)
        four = _folded(sums, 4)
        halves = f.picked(four, [0, 2]) + f.picked(four, [1, 3])
        total = one.across("add", halves)
        facts = {
            "origin": total * one.constant(form.origin, I32)
            - (one.across("add", products) >> 1),  # each is there twice
            "centre": Lanes(f, 2).cast(halves * f.constant(-form.centre, I32, 2), I16),
            "sum": one.cast(-total, F32),
        }
        for name in form.facts:
            f.store(record.at(form.fact_at(run, name), 1), facts[name])


def round_rows(e: Emitter, x: Tensor, spans: Int, few: Rounding, many: Rounding, is_many: Int) -> Tensor:
    """A new tensor with the records of each row of `x`, whose terms must be adjacent. `is_many` chooses their form."""
    lead = x.shape[:-1]
    is_many = False if few == many else is_many
    out = e.allocate(Spec((*lead, spans, e.f.select(is_many, many.size, few.size)), U8), None)
    sizes, count = [e.f.value(size) for size in (*lead, spans)], e.product([*lead, spans])
    source = Stream(x.data, F32, (*x.strides[:-1], few.span, 1)).general(len(sizes))

    def kernel(f: Function, arguments: tuple[Stream, Val, Sequence[Val], Int], first: Val, end: Val) -> None:
        source, records, sizes, is_many = arguments

        def in_form(form: Rounding) -> None:
            def one_span(index: list[Int], flat: Int) -> None:
                _round_span(f, form, source.moved(index), records.at(flat * form.size, 1))

            each_index(f, first, end, sizes, one_span)

        f.branch(is_many, lambda: in_form(many), lambda: in_form(few))

    e.launch(("round", few, many), (source, out.data, sizes, is_many), kernel, count, count * (few.span // 2 + 8))
    return out
