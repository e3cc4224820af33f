"""Trades a loop's tapes for snapshots of its state, from which the backward pass runs a stretch of trips again.

    %n, %tape = while { push }              %n, %snapshots = while { now and then, push the state }
    while %n times { pop }         becomes  while trips are left {
                                                pop a snapshot;  %tape = run from there { push };  undo those trips { pop }
                                            }

The pair of loops is recognised by its form alone, so a gradient program that was read from a file will do.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from pir.dialects.array import ArrayAppendOp, ArrayCreateOp, ArrayPopOp
from pir.dialects.base import ops_of
from pir.dialects.building.value import Value
from pir.dialects.control import WhileOp, block_of, terminator, walk
from pir.dialects.logic import GreaterOp
from pir.dialects.program import Module
from pir.dialects.types import SIZE, type_of
from pir.passes.analysis.cost import estimated_bytes
from pir.passes.autodiff import tapes
from pir.passes.autodiff.backward import Counting
from pir.passes.autodiff.flow import (
    advance,
    carry,
    counter_step,
    following,
    initial,
    is_zero,
    prune,
    reachable,
    sources,
)
from pir.passes.rewrite import forward


class Spacing(enum.Enum):
    """Neither needs to know the number of trips, n, beforehand."""

    GROWING = enum.auto()
    """Each stretch is longer than the last by a fixed amount. Memory is O(sqrt n), and each trip runs twice."""
    HALVING = enum.auto()
    """The backward pass halves what is left until it is one trip. Memory is O(log n), and time O(n log n)."""


def checkpoint(module: Module, spacing: Spacing) -> bool:
    """Gives whether there was a loop to change."""
    changed = False
    for loop in reversed([op for op in walk(module.body) if isinstance(op, WhileOp)]):
        if module.op.is_ancestor(loop) and (pair := _Pair.starting_at(loop)):
            _Checkpointer(Counting(module), pair).build(spacing)
            prune(module.body)
            changed = True
    return changed


@dataclass
class _Pair:
    """`undo` makes as many trips as `loop` made, and each pops from every tape the element that one of those pushed."""

    loop: WhileOp
    undo: WhileOp
    count: int
    """The loop value of `loop` that counts its trips."""
    tapes: dict[int, int]
    """For the place of each tape among the values of `loop`, its place among those of `undo`."""

    @staticmethod
    def starting_at(loop: WhileOp) -> _Pair | None:
        for count in loop.results:
            if type_of(count) == SIZE and is_zero(initial(loop, count.index)) and counter_step(loop, count.index) == 1:
                for use in count.uses:
                    if isinstance(undo := use.operation, WhileOp) and _counts_down(undo, use.index - 1):
                        places = {i: _place_of_tape(loop, i, undo) for i in range(len(loop.results))}
                        if found := {i: j for i, j in places.items() if j is not None}:
                            return _Pair(loop, undo, count.index, found)
        return None


def _counts_down(loop: WhileOp, index: int) -> bool:
    tests = (loop.operands[0], initial(loop, index)), (terminator(loop.body).operands[0], following(loop, index))
    return counter_step(loop, index) == -1 and all(
        isinstance(op := test.owner, GreaterOp) and op.operands[0] is left and is_zero(op.operands[1])
        for test, left in tests
    )


def _only_edit(loop: WhileOp, index: int) -> Operation | None:
    """The op that takes a loop value to the next trip, if nothing else in the body reads the old or the new one."""
    before, after = loop.body.args[index], following(loop, index)
    if not (before.has_one_use() and after.has_one_use() and isinstance(op := after.owner, Operation)):
        return None
    return op if op.operands and op.operands[0] is before and op.results[0] is after else None


def _place_of_tape(loop: WhileOp, index: int, undo: WhileOp) -> int | None:
    uses = list(loop.results[index].uses)
    if len(uses) != 1 or uses[0].operation is not undo or not isinstance(initial(loop, index).owner, ArrayCreateOp):
        return None
    place = uses[0].index - 1
    push, pop = _only_edit(loop, index), _only_edit(undo, place)
    is_stack = isinstance(push, ArrayAppendOp) and isinstance(pop, ArrayPopOp) and len(pop.operands) == 1
    return place if is_stack and not undo.results[place].uses else None


class _Checkpointer:
    def __init__(self, b: Counting, pair: _Pair) -> None:
        self.b, self.pair = b, pair
        loop = pair.loop
        self.ops = {each: ops_of(each.body)[:-1] for each in (loop, pair.undo)}
        """The bodies as they were, before any snapshots."""

        def inputs(value: SSAValue) -> Sequence[SSAValue]:
            if value.owner is loop.body:
                return [following(loop, loop.body.args.index(value))]
            return sources(value) if loop.is_ancestor(block_of(value) or loop) else ()

        needed = reachable([loop.body.args[i] for i in pair.tapes], inputs)
        others = [x.index for x in loop.body.args if x in needed and x.index not in (pair.count, *pair.tapes)]
        self.state = [pair.count, *others]
        """The loop values that a snapshot holds: the trip's number, and those from which the tapes are filled."""
        self.state_types = [type_of(loop.body.args[i]) for i in self.state]

    def build(self, spacing: Spacing) -> None:
        b, loop, undo = self.b, self.pair.loop, self.pair.undo
        kept = [i for i in range(len(undo.results)) if i not in self.pair.tapes.values()]
        with b.ahead_of(loop):
            snapshots = [array for type_ in self.state_types for array in tapes.empty_tape(b, type_)]
        if spacing is Spacing.GROWING:
            snapshots = self._snapshots_on_the_way(snapshots)

        def stretch(end: Value, *values: Value) -> list[Value]:
            rest, state = self._pop(values[len(kept) :])
            if spacing is Spacing.HALVING:
                rest, state = self._halve(end, rest, state)
            empty = [b.emit(ArrayCreateOp, type=loop.body.args[i].type) for i in self.pair.tapes]
            full = self._run(loop, end - state[0], [*self.state, *self.pair.tapes], [*state, *empty])[len(state) :]
            undone = self._run(undo, end - state[0], [*kept, *self.pair.tapes.values()], [*values[: len(kept)], *full])
            return [state[0] > 0, state[0], *undone[: len(kept)], *rest]

        with b.ahead_of(undo):
            if spacing is Spacing.HALVING:
                snapshots = self._push(snapshots, b.wrap([initial(loop, i) for i in self.state]))
            count, starts = b.of(loop.results[self.pair.count]), b.wrap([initial(undo, i) for i in kept])
            types = [SIZE, *(type_of(undo.results[i]) for i in kept), *(x.type for x in snapshots)]
            results = b.loop(count > 0, [count, *starts, *snapshots], stretch, types)
        for i, result in zip(kept, results[1:], strict=False):
            forward(undo.results[i], result.ssa)

    def _snapshots_on_the_way(self, empty: list[Value]) -> list[Value]:
        """Has the loop take the snapshots. The dearer one is beside a trip's tape, the faster the stretches grow."""
        b, loop = self.b, self.pair.loop
        state = [loop.body.args[i] for i in self.state]
        taped = [b.of(following(loop, i)).source(1).ssa for i in self.pair.tapes]
        sixteenths = max(1, min(16 * sum(map(estimated_bytes, state)) // (1 + sum(map(estimated_bytes, taped))), 2**20))
        with b.ahead_of(self.ops[loop][0]):
            due, length, *stacks = carry(loop, [b.constant(0), b.constant(16 + sixteenths), *empty])
            updated = b.branch(
                b.of(state[0]) == due,
                lambda: [due + length // 16, length + sixteenths, *self._push(stacks, b.wrap(state))],
                lambda: [due, length, *stacks],
            )
            return advance(loop, updated)[2:]

    def _halve(self, end: Value, stacks: list[Value], state: list[Value]) -> tuple[list[Value], list[Value]]:
        """Goes on from `state` to the last trip before `end`, and leaves a snapshot at each halfway point."""

        def half(*values: Value) -> list[Value]:
            stacks, state = self._push(values[size:], values[:size]), values[:size]
            later = self._run(self.pair.loop, (end - state[0]) // 2, self.state, state)
            return [end - later[0] > 1, *later, *stacks]

        size, types = len(state), [*self.state_types, *(x.type for x in stacks)]
        results = self.b.loop(end - state[0] > 1, [*state, *stacks], half, types)
        return results[size:], results[:size]

    def _run(self, loop: WhileOp, trips: Value, places: Sequence[int], values: Sequence[Value]) -> list[Value]:
        """Some trips of a copy of `loop`, on the loop values at `places`. What reads any other is dead, and pruned later."""

        def trip(_: Value, *current: Value) -> list[Value]:
            copies: dict[SSAValue, SSAValue] = {x: initial(loop, x.index) for x in loop.body.args}
            copies.update((loop.body.args[i], x.ssa) for i, x in zip(places, current, strict=True))
            for op in self.ops[loop]:
                self.b.insert(op.clone(copies))
            return self.b.wrap([copies.get(following(loop, i), following(loop, i)) for i in places])

        return self.b.repeat(trips, values, trip, [type_of(loop.body.args[i]) for i in places])

    def _split(self, stacks: Sequence[Value]) -> list[list[Value]]:
        arrays = iter(stacks)
        return [[next(arrays) for _ in tapes.array_types(type_)] for type_ in self.state_types]

    def _push(self, stacks: Sequence[Value], state: Sequence[Value]) -> list[Value]:
        return [y for tape, x in zip(self._split(stacks), state, strict=True) for y in tapes.push(self.b, tape, x)]

    def _pop(self, stacks: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        popped = [tapes.pop(self.b, tape) for tape in self._split(stacks)]
        return [array for rest, _ in popped for array in rest], [x for _, x in popped]
