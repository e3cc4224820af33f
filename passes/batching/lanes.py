"""Builds a map's body for a batch of lanes.

A loop whose trips differ carries only the lanes that are still in it, and the list of which those are:

    while (%live, %z, %out) { %go, %next = the body for %z
                              if (not all %go) { %out[%live[~%go]] = %next[~%go];  %live, %next = %live[%go], %next[%go] } }

So an op sees no lane that would not have come to it. If it is about to fail for one, `replay` first runs all the lanes
one by one, which gives the error of the lowest that fails anywhere.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.mapping import isolate
from pir.dialects.building.value import Value
from pir.dialects.constant import ConstantOp, constant_of
from pir.dialects.control import IfOp, WhileOp, terminator
from pir.dialects.index import NonZeroOp
from pir.dialects.maps import MapOp
from pir.dialects.overrides import CustomGradientOp
from pir.dialects.python import RaiseOp
from pir.dialects.shape import CheckOp
from pir.dialects.types import I64, SIZE, ArrayType, TensorType, Type, type_of
from pir.passes.batching import costs, guards
from pir.passes.batching.forecast import Forecast, always_starts
from pir.passes.batching.rules import Batch, Operand, rule_for
from pir.passes.batching.terms import held
from pir.passes.batching.varying import is_array, sources

REPLAYED = "a lane has failed"


@dataclass
class Lanes:
    b: Builder
    forecast: Forecast
    replay: Callable[[], Value]
    """Builds a run of the lanes one by one, and gives true."""
    size: Any
    """How many lanes are here: an int or a value, and never 0."""
    values: dict[SSAValue, Value]
    has_all: bool = True
    """Whether every lane of the batch is here."""
    mask: Value | None = None
    """In a cheap branch, which runs for all lanes: those that take it."""

    @property
    def batch(self) -> Batch:
        return Batch(self.b, self.size)

    def varies(self, value: SSAValue) -> bool:
        return value in self.forecast.variation.varying

    def operand(self, value: SSAValue) -> Operand:
        return Operand(self.values[value], self.varies(value))

    def spread(self, value: SSAValue) -> Value:
        return self.batch.spread(self.operand(value))

    def type_for(self, value: SSAValue) -> Type:
        type_ = type_of(value)
        lead = [self.size if isinstance(self.size, int) else None] if self.varies(value) else []
        if isinstance(type_, TensorType):
            return TensorType(type_.dtype, [*lead, *self.forecast.static_shape(value)])
        if type_.empty or not lead:
            return type_
        return ArrayType(TensorType(type_.dtype, [*lead, *type_.element.shape]))

    def define(self, value: SSAValue, x: Value) -> None:
        self.values[value] = x if is_array(value) else self.b.narrowed(x, self.type_for(value))

    def passed(self, source: SSAValue, target: SSAValue) -> Value:
        """`source`, as the loop value or the result `target` must have it."""
        if is_array(target):
            return self.values[source]
        return self.b.narrowed(
            self.spread(source) if self.varies(target) else self.values[source], self.type_for(target)
        )

    def part(self, size: Any, values: dict[SSAValue, Value]) -> Lanes:
        """Some of these lanes. `values` has theirs, of all the varying values that they need."""
        return dataclasses.replace(self, size=size, values=self.values | values, has_all=False)

    def run(self, block: Block) -> None:
        variation = self.forecast.variation
        for op in variation.ops(block):
            with self.b.located(op.place):
                if isinstance(op, WhileOp):
                    found = self._uneven_loop(op) if variation.diverges(op) else self._loop(op)
                elif isinstance(op, IfOp):
                    found = self._uneven_branch(op) if variation.diverges(op) else self._branch(op)
                elif isinstance(op, MapOp) and variation.enters(op):
                    found = self._inner_map(op)
                elif isinstance(op, CustomGradientOp):
                    found = [self.passed(sources(x)[0], x) for x in self._needed(op.results)]
                else:
                    results = self._op(op)
                    found = [results[index] for index in variation.places(op.results)]
                for result, x in zip(self._needed(op.results), found, strict=True):
                    self.define(result, x)

    def _needed(self, values: Sequence[SSAValue]) -> list[SSAValue]:
        return [value for value in values if value in self.forecast.variation.needed]

    # Ops

    def _op(self, op: Op) -> list[Value]:
        b = self.b
        if isinstance(op, ConstantOp):
            return [b.constant(constant_of(op.result))]
        if isinstance(op, RaiseOp):
            return [b.check(b.constant(True), ~self.replay(), op.message)]
        operands = [self.operand(x) for x in op.operands]
        if isinstance(op, CheckOp) and (operands[1].varies or self.mask is not None):
            holds = operands[1].value != 0
            holds = holds if self.mask is None else holds | ~self.mask
            operands[1] = Operand(holds.all().astype(I64), False)
        is_plain = self.has_all and guards.fails_as_one_lane(op, [*map(self.varies, op.operands)], self.forecast)
        if guards.can_fail(op, self.forecast) and not is_plain:
            self._guard(op, operands)
        if isinstance(op, CheckOp):
            return self.batch.again(op, *(x.value for x in operands))
        if not self.forecast.variation.touches(op):
            return b.insert(op.clone({old: new.value.ssa for old, new in zip(op.operands, operands, strict=True)}))
        rule = rule_for(op, [x.varies for x in operands])
        return self._lane_by_lane(op, operands) if rule is None else rule(self.batch, op, *operands)

    def _guard(self, op: Op, operands: list[Operand]) -> None:
        """Makes the last operand wait for the test. It is no weight that is packed, and no tensor that is written."""
        b = self.b
        passes = guards.would_pass(b, op, operands, self.forecast)
        if passes is None:
            return
        (ready,) = b.branch(passes, lambda: [True], lambda: [self.replay()])
        if is_array(op.operands[-1]):  # a pop of the last element
            operands.append(Operand(b.constant(-1), False))
        index = len(operands) - 1
        if index == 1 and operands[0].varies and not operands[1].varies and operands[1].rank > 1:
            index = 0
        operands[index] = Operand(b.check(operands[index].value, ready, REPLAYED), operands[index].varies)

    def _lane_by_lane(self, op: Op, operands: Sequence[Operand]) -> list[Value]:
        b = self.b

        def lane(i: Value) -> list[Value]:
            return self.batch.again(op, *(x.value[i] if x.varies else x.value for x in operands))

        block = b.region([SIZE], lane)
        count = b.size_value(self.size).ssa
        settings = {"settled": f"batch: {op.name} has no rule for these operands, and runs lane by lane in the batch"}
        return b.insert(MapOp.make([count, *isolate(block)], settings, b.place, [block]))

    def _inner_map(self, op: MapOp) -> list[Value]:
        """Each pair of an outer and an inner lane is a lane."""
        b, count = self.b, held(self.forecast.numbers[op.operands[0]])
        size = self.size * count
        pairs = b.arange(size)
        inner = self.part(size, {op.body.args[0]: pairs % count})
        inner.has_all = self.has_all
        for argument, operand in zip(op.body.args[1:], op.operands[1:], strict=True):
            x = self.values[operand]
            inner.values[argument] = b.gather(x, [pairs // count]) if self.varies(operand) else x
        inner.run(op.body)
        outputs = [inner.spread(sources(result)[0]) for result in self._needed(op.results)]
        return [x.reshape(self.size, count, *b.dims(x)[1:]) for x in outputs]

    # Control flow that is the same for all lanes

    def _arm(self, op: IfOp, side: int) -> list[Value]:
        self.run(op.blocks[side])
        return [self.passed(sources(result)[side], result) for result in self._needed(op.results)]

    def _branch(self, op: IfOp) -> list[Value]:
        return self.b.branch(self.values[op.condition], lambda: self._arm(op, 0), lambda: self._arm(op, 1))

    def _trip(self, op: WhileOp, state: Sequence[Value]) -> list[Value]:
        carried = self._needed(op.body.args)
        self.values.update(zip(carried, state, strict=True))
        self.run(op.body)
        return [self.passed(sources(argument)[1], argument) for argument in carried]

    def _loop(self, op: WhileOp) -> list[Value]:
        carried, variation = self._needed(op.body.args), self.forecast.variation

        def trip(*state: Value) -> list[Value]:
            following = self._trip(op, state)
            return [self.values[terminator(op.body).operands[0]], *following]

        first = [self.passed(sources(argument)[0], argument) for argument in carried]
        results = self.b.loop(self.values[op.condition], first, trip, [*map(self.type_for, carried)])
        by_place = dict(zip(variation.places(op.body.args), results, strict=True))
        return [by_place[index] for index in variation.places(op.results)]

    # Control flow that differs

    def _truths(self, condition: SSAValue) -> Value:
        """A bool for each lane."""
        x = self.spread(condition)
        return x if x.rank == 1 else self.b.squeeze(x, range(1, x.rank))

    def _uneven_branch(self, op: IfOp) -> list[Value]:
        b, taken, results = self.b, self._truths(op.condition), self._needed(op.results)
        if costs.is_cheap(op, self.forecast):
            return self._selected(op, taken)
        merged = [result for result in results if self.varies(result)]
        count = taken.sum()
        sides = [(taken, count), (~taken, self.size - count)]
        positions = [b.emit(NonZeroOp, *side) for side in sides]
        first, second = (self._side(op, side, positions[side], merged) for side in (0, 1))

        def mixed() -> list[Value]:
            order = b.scatter(b.zeros([self.size], I64), [b.concat(positions)], b.arange(self.size))
            return [b.gather(b.concat(pair), [order]) for pair in zip(first, second, strict=True)]

        whole = b.branch(count == self.size, lambda: first, lambda: b.branch(count == 0, lambda: second, mixed))
        found = dict(zip(merged, whole, strict=True))
        return [found[result] if result in found else self.values[sources(result)[0]] for result in results]

    def _side(self, op: IfOp, side: int, positions: Value, merged: Sequence[SSAValue]) -> list[Value]:
        """What the lanes at `positions` get from one branch. It does not run if there are none."""
        b, block = self.b, op.blocks[side]
        size, captured = b.dim(positions, 0), self.forecast.variation.captured(block)

        def some() -> list[Value]:
            given = [self.values[value] for value in captured]
            if given:
                given = b.branch(size == self.size, lambda: given, lambda: [b.gather(x, [positions]) for x in given])
            lanes = self.part(size, dict(zip(captured, given, strict=True)))
            lanes.run(block)
            return [lanes.passed(sources(result)[side], result) for result in merged]

        return b.branch(size > 0, some, lambda: [self._blank(size, result) for result in merged])

    def _blank(self, size: Any, value: SSAValue) -> Value:
        """Zeros for `size` lanes, in the shape that the forecast has for `value`."""
        sizes = zip(self.forecast.static_shape(value), self.forecast.shapes[value], strict=True)
        return self.b.zeros([size, *(held(size) if n is None else n for n, size in sizes)], type_of(value).dtype)

    def _selected(self, op: IfOp, taken: Value) -> list[Value]:
        arms = []
        for side, mask in enumerate((taken, ~taken)):
            mask = mask if self.mask is None else mask & self.mask
            arms.append(dataclasses.replace(self, has_all=False, mask=mask)._arm(op, side))
        found = []
        for result, a, b in zip(self._needed(op.results), *arms, strict=True):
            found.append(self.b.where(Operand(taken, True).aligned(a.rank - 1), a, b) if self.varies(result) else a)
        return found

    def _uneven_loop(self, op: WhileOp) -> list[Value]:
        b, variation = self.b, self.forecast.variation
        carried, captured = self._needed(op.body.args), variation.captured(op.body)
        results = [result for result in self._needed(op.results) if self.varies(result)]
        moves = [True, *map(self.varies, carried), *[True] * len(captured)]

        def kept(state: Sequence[Value], truths: Value, count: Value) -> list[Value]:
            positions = b.emit(NonZeroOp, truths, count)
            return [b.gather(x, [positions]) if varies else x for x, varies in zip(state, moves, strict=True)]

        def trip(*values: Value) -> list[Value]:
            state, outs = values[: len(moves)], values[len(moves) :]
            live, given = state[0], state[1 + len(carried) :]
            size = b.dim(live, 0)
            lanes = self.part(size, dict(zip(captured, given, strict=True)))
            following = [live, *lanes._trip(op, state[1 : 1 + len(carried)]), *given]
            goes = lanes._truths(terminator(op.body).operands[0])
            count = goes.sum()

            def retired() -> list[Value]:
                done = b.emit(NonZeroOp, ~goes, size - count)
                homes, filled = b.gather(live, [done]), []
                for out, result in zip(outs, results, strict=True):
                    last, varies = lanes.operand(sources(result)[1])
                    filled.append(b.scatter(out, [homes], b.gather(last, [done]) if varies else last))
                return [*kept(following, goes, count), *filled]

            return [count > 0, *b.branch(count == size, lambda: [*following, *outs], retired)]

        first = [
            b.arange(self.size),
            *(self.passed(sources(x)[0], x) for x in carried),
            *(self.values[x] for x in captured),
        ]
        if self.varies(op.condition):
            truths = self._truths(op.condition)
            count = truths.sum()
            starts, first = count > 0, kept(first, truths, count)
        else:
            starts = self.values[op.condition]
        outs = [self._blank(self.size, x) if always_starts(op) else self.passed(sources(x)[0], x) for x in results]
        some = self.part(b.size_value(self.size), {})
        types = [TensorType(I64, [None]), *map(some.type_for, [*carried, *captured]), *map(self.type_for, results)]
        found = dict(zip(results, b.loop(starts, [*first, *outs], trip, types)[len(moves) :], strict=True))
        return [
            found[result] if result in found else self.values[sources(result)[0]] for result in self._needed(op.results)
        ]
