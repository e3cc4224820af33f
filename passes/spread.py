"""Lets threads share the trips of a loop that has a `pir.lane`, if they are proved independent.

    %out = while (%i = %first, %a = %given) { ... scatter %a, %y, %i ... }
becomes
    function "lanes" (%first, %end, %grain, %a) { the same loop, from %first to %end }
    %out = spread %first, %end, %grain, %given {callee = "lanes"}

A reduction starts anew every `%grain` trips, and leaves its part in a row of a tensor. The rows are combined in order
afterwards. The grain depends on nothing but sizes, and so no result depends on the threads.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from xdsl.ir import BlockArgument

from pir.base.dtypes import finfo
from pir.dialects.array import ArrayOp
from pir.dialects.base import LiteralOp, Op, ViewOp, ops_of
from pir.dialects.building.builder import Builder
from pir.dialects.building.graph import sweep
from pir.dialects.building.value import Value
from pir.dialects.calls import CallOp, calls_under, free_key, functions_in
from pir.dialects.control import FunctionOp, WhileOp, is_control, terminator, walk
from pir.dialects.elementwise import AddOp, MulOp
from pir.dialects.index import GatherOp
from pir.dialects.linking import gather_functions
from pir.dialects.logic import XorOp
from pir.dialects.maps import BY_GRAINS, IN_ORDER, NOWHERE, LaneOp, MapNote, SpreadOp
from pir.dialects.overflow import OverflowsOp
from pir.dialects.program import Module
from pir.dialects.shape import DimOp
from pir.dialects.slicing import WriteOp
from pir.dialects.types import SIZE, tensor_type, type_of
from pir.passes.analysis.independence import (
    Chosen,
    Dependent,
    Flagged,
    Independence,
    Kept,
    Last,
    Owned,
    Reduced,
    independence,
)
from pir.passes.analysis.positions import Sum, counter_bounds, is_outside
from pir.passes.base import ProgramPass
from pir.passes.inline import pass_trainable_weights
from pir.passes.rewrite import erase, move_before, replace

LONG_TRIP = 20_000
"""The cycles that a trip counts as if only the run can tell them: enough to be worth a thread."""
GRAIN_CYCLES = 4000
"""The least work in one part of a reduction."""
MOST_PARTS, FEWEST_PARTS = 128, 4
LARGEST_FACTOR = 1 << 31
"""Positions are computed from numbers below this, so that none wraps around."""
PARTS_BYTES = 4 << 20
"""A reduction of arrays has fewer parts, so that they take about this much."""


@dataclass(frozen=True)
class SpreadLoopsPass(ProgramPass):
    """Lets threads share the trips of maps and of `prange` loops. With an `obstacle`, it only removes their marks."""

    name = "pir-spread-loops"
    obstacle: str = ""
    limit: int | None = None

    def run(self, module: Module) -> None:
        marks = [op for op in walk(module.body) if isinstance(op, LaneOp)]
        loops: dict[WhileOp, tuple[LaneOp, int]] = {}
        for mark in marks:
            counter = mark.x
            if isinstance(counter, BlockArgument) and isinstance(loop := counter.block.parent_op(), WhileOp):
                loops.setdefault(loop, (mark, counter.index))
            replace(mark, [counter])
        spread: list[Op] = []
        for loop in [op for op in walk(module.body) if op in loops] if loops else ():
            mark, index = loops[cast(WhileOp, loop)]
            try:
                spread.append(self._spread(module, cast(WhileOp, loop), mark, index, spread))
            except Dependent as reason:
                module.map_notes.append(MapNote(mark.kind, mark.place, IN_ORDER, (*mark.reasons, f"threads: {reason}")))
        if spread:
            gather_functions(module.body)
            pass_trainable_weights(module)
            sweep(module.body)

    def _spread(self, module: Module, loop: WhileOp, mark: LaneOp, counter: int, spread: Sequence[Op]) -> FunctionOp:
        if self.obstacle:
            raise Dependent(self.obstacle)
        may_gain_by_simd = mark.kind == "vmap" and any(isinstance(op, WhileOp) for op in walk(loop.body))
        if not may_gain_by_simd and any(function.is_ancestor(loop) for function in spread):
            raise Dependent("they share the loop around it")
        proof = independence(loop, counter, _called(module, loop))
        for op in walk(loop.body):
            if isinstance(op, LiteralOp):
                move_before(op, loop)
        b = Builder(module)
        with b.ahead_of(loop):
            return _Spreading(b, loop, proof, self.limit).replace(module, mark)


def _called(module: Module, loop: WhileOp) -> list[Op]:
    functions, ops = functions_in(module.body), list[Op]()
    pending = calls_under(loop.body)
    while pending:
        if (function := functions.pop(pending.pop().callee, None)) is not None:
            ops += walk(function.body)
            pending += calls_under(function.body)
    return ops


def _cycles(loop: WhileOp) -> int:
    """About how many one trip takes."""
    total = 1
    for op in walk(loop.body):
        if isinstance(op, WhileOp | CallOp | ArrayOp):
            return LONG_TRIP
        if op.results and not is_control(op) and not isinstance(op, ViewOp | LiteralOp):
            sizes = [tensor_type(x).size for x in op.operands[1:] if type_of(x) != SIZE]
            sizes += [tensor_type(x).size for x in (*op.operands[:1], *op.results) if not _is_only_touched(op)]
            total += max((LONG_TRIP if size is None else size for size in sizes), default=1)
    return min(total, LONG_TRIP)


def _is_only_touched(op: Op) -> bool:
    """Whether the op's time does not depend on the size of its first operand."""
    return isinstance(op, WriteOp | GatherOp | DimOp)


def _is_in_range(parts: Value) -> Value:
    """Whether no part of a product has overflowed or underflowed, which one may where the whole does not."""
    limits, sizes = finfo(parts.dtype), abs(parts)
    return ((sizes >= limits.smallest_normal) & (sizes <= limits.max)).all()


class _Stretch(NamedTuple):
    """Trip `i` touches nothing but the `scale` positions from `i * scale + offset` on, if it `lies_apart`."""

    scale: Value
    offset: Value
    lies_apart: Value


class _Spreading:
    def __init__(self, b: Builder, loop: WhileOp, proof: Independence, limit: int | None) -> None:
        self.b, self.loop, self.proof, self.limit, self.cycles = b, loop, proof, limit, _cycles(loop)
        self.runs, *self.initial = b.wrap(loop.operands)
        self.yielded = terminator(loop.body).operands[1:]
        roles = proof.roles
        self.passed = [index for index, role in roles.items() if isinstance(role, Kept | Owned)]
        """The loop values that go through the function."""
        self.constant = [i for i in roles if isinstance(roles[i], Last) and is_outside(self.yielded[i], loop)]
        self.parted = [index for index in roles if index not in (*self.passed, *self.constant)]
        """Those that have a value for each grain."""
        self.first = self.initial[proof.counter]
        self.end = b.where(self.runs, b.maximum(b.wrap([proof.limit])[0], self.first + 1), self.first)

    def replace(self, module: Module, mark: LaneOp) -> FunctionOp:
        b, roles = self.b, self.proof.roles
        products = [number for number, index in enumerate(self.parted) if self._is_float_product(index)]
        in_order = self.loop.clone() if products else None
        owned = {index: role for index, role in roles.items() if isinstance(role, Owned)}
        stretches = {index: self._stretch(index, role) for index, role in owned.items()}
        count, grain = self.end - self.first, self._grain()
        for stretch in stretches.values():
            grain = b.where(stretch.lies_apart, grain, b.maximum(count, 1))
        parts = (count + grain - 1) // grain
        rows = [b.zeros([parts, *b.dims(self.initial[index])], self.initial[index].dtype) for index in self.parted]
        given = [*(self.initial[index] for index in self.passed), *rows]
        types = [*(type_of(self.loop.results[index]) for index in self.passed), *(x.type for x in rows)]
        shifts: list[Value] = []
        for index in (*self.passed, *self.parted):
            shifts += stretches[index][:2] if index in stretches else [b.value(0)] * 2

        key = free_key(module.body, "lanes")
        body = b.region([SIZE] * 3 + types + [SIZE] * len(shifts), lambda *xs: self._range(xs[: 3 + len(types)]))
        b.insert(function := FunctionOp.make([], {"key": key}, b.place, [body], types))
        settings = {
            "callee": key,
            "axes": (*(owned[i].axis if i in owned else NOWHERE for i in self.passed), *[BY_GRAINS] * len(rows)),
            "cycles": self.cycles,
            "repeatable": not any(role.is_read for role in owned.values()),
            "kind": mark.kind,
            "reasons": mark.reasons,
        }
        operands = [x.ssa for x in (self.first, self.end, grain, *given, *shifts)]
        outputs = b.insert(SpreadOp.make(operands, settings, mark.place, types=types))

        results = {self.proof.counter: self.end} | dict(zip(self.passed, outputs, strict=False))
        results |= self._combined(parts, outputs[len(self.passed) :])
        for index in self.constant:
            last, first = b.wrap([self.yielded[index]]), [self.initial[index]]
            (results[index],) = b.branch(self.runs, lambda last=last: last, lambda first=first: first)  # type: ignore[misc]
        values = [b.narrowed(results[x.index], type_of(x)) for x in self.loop.results]
        if in_order is not None:
            are_in_range = [_is_in_range(outputs[len(self.passed) + number]) for number in products]
            values = b.branch(functools.reduce(operator.and_, are_in_range), lambda: values, lambda: b.insert(in_order))
        replace(self.loop, [b.narrowed(x, type_of(old)).ssa for x, old in zip(values, self.loop.results, strict=True)])
        return function

    def _is_float_product(self, index: int) -> bool:
        role = self.proof.roles[index]
        return isinstance(role, Reduced) and role.combiner is MulOp and self.initial[index].dtype.kind not in "biu"

    def _stretch(self, index: int, role: Owned) -> _Stretch:
        b, factors = self.b, list[Value]()

        def total(terms: Sum) -> Value:
            products = (math.prod(b.wrap(product), start=b.value(factor)) for product, factor in terms.items())
            factors.append(sum(products, b.value(0)))
            return factors[-1]

        scale, lows, highs = total(role.positions[0].scale), [], []
        for position in role.positions:
            low = high = total(position.offset)
            for counter, terms in position.inner.items():
                start, limit = b.wrap(counter_bounds(counter) or ())
                factors += start, limit
                step = total(terms)
                ends = step * start, step * b.maximum(limit - 1, start)
                low, high = low + b.minimum(*ends), high + b.maximum(*ends)
            lows.append(low)
            highs.append(high)
        low, high = functools.reduce(b.minimum, lows), functools.reduce(b.maximum, highs)
        begin, end = self.first * scale + low, self.end * scale + low
        holds = (scale > 0) & (high - low < scale) & (begin >= 0)  # a negative position counts from the end
        for x in (*factors, self.first, self.end, low, high):
            holds = holds & (x > -LARGEST_FACTOR) & (x < LARGEST_FACTOR)
        for fixed in b.wrap(role.fixed):
            fixed = b.where(fixed < 0, fixed + b.dim(self.initial[index], role.axis), fixed)
            holds = holds & ((fixed < begin) | (fixed >= end))
        return _Stretch(scale, low, holds)

    def _grain(self) -> Value:
        b, least = self.b, max(GRAIN_CYCLES // self.cycles, 1)
        if not self.parted:
            return b.value(least)
        nbytes = b.value(1)
        for index in self.parted:
            nbytes = nbytes + b.count(self.initial[index]) * self.initial[index].dtype.itemsize
        if self.limit is None:
            parts = b.clip(PARTS_BYTES // nbytes, FEWEST_PARTS, MOST_PARTS)
        else:
            parts = b.clip(min(PARTS_BYTES, self.limit // 16) // nbytes, 1, MOST_PARTS)
        return b.maximum((self.end - self.first + parts - 1) // parts, least)

    # The function

    def _range(self, parameters: Sequence[Value]) -> list[Value]:
        b, (first, end, grain, *given) = self.b, parameters
        if not self.parted:
            return self._trips(first, end, given)

        def one_grain(low: Value, *carried: Value) -> list[Value]:
            high, row = b.minimum(low + grain, end), (low - self.first) // grain
            passed, rows = carried[: len(self.passed)], carried[len(self.passed) :]
            results = self._trips(low, high, [*passed, *map(self._start, self.parted)])
            rows = tuple(b.update(x, row, part) for x, part in zip(rows, results[len(passed) :], strict=True))
            return [high < end, high, *results[: len(passed)], *rows]

        return b.loop(first < end, [first, *given], one_grain)[1:]

    def _start(self, index: int) -> Value:
        """What a part starts with. Where combining it twice does no harm, that is the loop's own first value."""
        role, first = self.proof.roles[index], self.initial[index]
        if not (isinstance(role, Reduced) and role.combiner in (AddOp, MulOp, XorOp)):
            return first
        neutral = np.array(1 if role.combiner is MulOp else -0.0).astype(first.dtype)
        return self.b.full(self.b.dims(first), neutral, first.dtype)

    def _trips(self, first: Value, end: Value, initial: Sequence[Value]) -> list[Value]:
        """Takes over the ops of the old loop."""
        old, indices = self.loop.body, [self.proof.counter, *self.passed, *self.parted]

        def trip(*carried: Value) -> list[Value]:
            for index, x in zip(indices, carried, strict=True):
                old.args[index].replace_all_uses_with(x.ssa)
            *ops, ending = ops_of(old)
            for op in ops:
                op.detach()
                self.b.insert(op)
            following = self.b.wrap([ending.operands[1 + index] for index in indices])
            erase(ending)
            return [following[0] < end, *following]

        return self.b.loop(first < end, [first, *initial], trip, [type_of(old.args[index]) for index in indices])[1:]

    # After it

    def _combined(self, parts: Value, rows: Sequence[Value]) -> dict[int, Value]:
        if not rows:
            return {}

        def trip(row: Value, *carried: Value) -> list[Any]:
            so_far = dict(zip(self.parted, carried, strict=True))
            own = {index: self.b.index(x, row) for index, x in zip(self.parted, rows, strict=True)}
            following = row + 1
            return [following < parts, following, *(self._joined(index, so_far, own) for index in self.parted)]

        first = [self.b.value(0), *(self.initial[index] for index in self.parted)]
        return dict(zip(self.parted, self.b.loop(parts > 0, first, trip)[1:], strict=True))

    def _joined(self, index: int, so_far: dict[int, Value], own: dict[int, Value]) -> Value:
        b, role, old, new = self.b, self.proof.roles[index], so_far[index], own[index]
        if isinstance(role, Reduced):
            if role.overflow is not None:
                new = b.check(new, ~b.emit(OverflowsOp, old, new, of="add"), role.overflow)
            return b.emit(role.combiner, old, new)
        if isinstance(role, Chosen):
            return b.where(b.emit(role.comparison, own[role.leader], so_far[role.leader]), new, old)
        return b.where(new != self.initial[index], new, old) if isinstance(role, Flagged) else new
