"""Runs `for` and `while`, as loops of the program or as copies."""

from __future__ import annotations

import ast
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pir.capture import (
    containers,
    lists,
    members,
    operators,
    origins,
)
from pir.capture.blocks import Blocks
from pir.capture.flow import Truth
from pir.capture.forms import cells_in
from pir.capture.frames import RUNNING
from pir.capture.objects import (
    Cell,
    Either,
    Generator,
    Items,
    List,
    Lost,
    Refusal,
    Scalar,
    View,
    Walk,
    class_of,
    is_number,
    is_numpy_scalar,
    is_tuple,
)
from pir.capture.operators import as_object, as_truth
from pir.capture.tracer import Tracer
from pir.capture.unrolling import MOST_ITEMS, MOST_TRIPS, SHORT, Copies, Loop, Unrolling
from pir.dialects.building.value import Value
from pir.dialects.control import walk


def _both(x: Truth, y: Truth) -> Truth:
    return y if x is True else x if x is False or y is True else False if y is False else x & y


def _is_data(x: Any) -> bool:
    if isinstance(x, Either):
        return all(_is_data(option) for _, option in x.options)
    if is_tuple(x):
        return all(map(_is_data, x))
    return isinstance(x, Scalar | View) or is_number(x) or is_numpy_scalar(x)


def _over_slice(t: Tracer, home: List, key: slice) -> Walk:
    """For a loop over `home[key]`. It reads from `home` itself as long as no element moves, so that writes go there."""
    order, copy = origins.order_of(t, home), containers.load(t, home, key)
    bounds = [None if n is None else containers.index(t, n) for n in (key.start, key.stop, key.step)]
    where = containers.span(t, *map(lists.number, lists.sliced(t, bounds, containers.length(t, home))))

    def item(i: Any) -> Any:
        if isinstance(order.content, Lost):
            return containers.load(t, copy, i)
        return containers.load(t, home, where.item(i))

    return Walk(list, where.length, item, False)


class Loops(Blocks):
    unrolling: Unrolling
    _copies = 1
    """How often the unrolled loops around this code repeat it."""
    _refused_before_large = 0

    def _repeat(
        self, loop: Loop, trips: int | None, test: Callable[[], Truth], body: Callable[[], None], *counters: Cell
    ) -> None:
        """Builds a loop. `trips` is how many it would take to unroll it instead, where that could be done."""

        def trip() -> Truth:
            self._become(RUNNING)
            body()
            self._resume("continue")
            return test()

        def build() -> None:
            if (first := test()) is not False:
                self.loop(first, trip, counters)

        if trips is None or loop in self.unrolling.forced:
            return build()
        outer, self.could_unroll = self.could_unroll, True
        try:
            with self.unrolling.rolling(loop, trips):
                build()
        finally:
            self.could_unroll = outer

    def _check_large_loops(self, result: Any) -> None:
        """A loop that is one only to keep the program small must cost nothing else. A refusal has it unrolled."""
        if self.unrolling.large and len(self.refused) > self._refused_before_large:
            raise Refusal("a part of this function cannot be traced unless its loops are unrolled")
        if self.unrolling.has_grown_list and self.outside.changing is None:
            if any(isinstance(cell, List) and isinstance(cell.content, Items) for cell in cells_in(self, result)):
                raise Refusal("a program has an output for each item of this list, so its length must be known")

    def binary(self, op: Callable[..., Any], x: Any, y: Any) -> Any:
        ints = class_of(x) is int and class_of(y) is int and isinstance(y, Scalar)
        if ints and op in (operator.pow, operator.lshift) and self.unrolling.large.intersection(self.unrolling.open):
            raise Refusal("this power may be a float, or leave 64 bits, so it must be known before the run")
        return super().binary(op, x, y)

    def _after(self, otherwise: Sequence[ast.stmt]) -> None:
        def then() -> None:
            self._become(RUNNING)
            self.block(otherwise)

        def stopped() -> None:
            self._rule_out(RUNNING)
            self._resume("break")

        if otherwise:
            self.branch(self._is(RUNNING), then, stopped)
        else:
            self._resume("break")

    def on_While(self, node: ast.While) -> None:
        def test() -> Truth:
            return as_truth(self.branch(self._is(RUNNING), lambda: as_object(self.test(node.test)), lambda: False))

        loop, pending = Loop(node, self.place), [test()]
        for _ in range(MOST_TRIPS if loop in self.unrolling.forced else 0):
            if pending[0] is not True:
                break
            self.block(node.body)
            self._resume("continue")
            pending = [test()]
        trips = MOST_TRIPS if pending[0] is True else None
        self._repeat(loop, trips, lambda: pending.pop() if pending else test(), lambda: self.block(node.body))
        if isinstance(node.test, ast.Constant) and node.test.value:
            self._rule_out(RUNNING)
        self._after(node.orelse)

    def on_For(self, node: ast.For) -> None:
        def trip(item: Any) -> None:
            self.assign(node.target, item)
            self.block(node.body)

        self.iterate(node, self._iterable(node.iter), trip)
        self._after(node.orelse)

    def _iterable(self, node: ast.expr) -> Any:
        if not (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice)):
            return self.visit(node)
        owner, key = self.visit(node.value), self.visit(node.slice)
        if origins.has_cells(self, owner):
            return _over_slice(self, owner, key)
        return self.subscripted(functools.partial(operators.load, self), owner, key)

    def consume(self, items: Generator, body: Callable[[Any], None]) -> Any:
        """Gives what the generator returns."""
        frame, place = self.frame, self.place

        def consumer(item: Any) -> Truth:
            with self.entered(frame):
                self._become(RUNNING)
                inner, self.place = self.place, place
                body(item)
                self.place = inner
                self._resume("continue")
                return self._is(RUNNING)

        containers.use_up(self, items)
        return items.run(consumer)

    def iterate(self, node: ast.AST, items: Any, body: Callable[[Any], None]) -> None:
        """Runs `body` on each item, for the loop at `node`."""
        if isinstance(items, Either):
            return self.each(lambda items: self.iterate(node, items, body), items)
        if (method := members.special(self, items, "__iter__")) is not None and not isinstance(items, type | tuple):
            return self.iterate(node, self.call(method, items), body)
        if isinstance(items, Generator):
            self.consume(items, body)
            return None
        loop, steps = Loop(node, self.place), containers.walk(self, items)
        if origins.has_cells(self, items):
            nearby = [self.frame.filled, *(variable.content for variable in self.frame.variables.values())]
            steps = origins.visiting(self, items, steps, nearby)

        def trip(position: Any) -> None:
            self.spend(1)
            body(steps.item(position))

        done = self._unroll(loop, steps, trip)
        if self._is(RUNNING) is False:
            return None
        size, counter = steps.length(), Cell(done)
        if not isinstance(size, Value) and done >= size:
            return None

        def counted() -> None:
            position = counter.content
            self.set(counter, Scalar(position.value + 1, True))
            trip(position)

        def test() -> Truth:
            return _both(self._is(RUNNING), containers.index(self, counter.content) < steps.length())

        most = MOST_TRIPS if steps.uniform else MOST_ITEMS
        self._repeat(loop, None if isinstance(size, Value) or size > most else size, test, counted, counter)

    def _unroll(self, loop: Loop, steps: Walk, trip: Callable[[int], None]) -> int:
        """Traces the trips that are to be copies, and gives their number. The others are left to a loop."""
        copies, outer = Copies(loop, 0), self._copies
        may_roll = loop not in self.unrolling.forced
        for done in itertools.count():
            if self._is(RUNNING) is False or isinstance(size := steps.length(), Value) or done >= size:
                break
            if size > (MOST_TRIPS if steps.uniform else MOST_ITEMS):
                break
            if may_roll and size > 1 and steps.uniform and size * outer > SHORT:
                break
            if may_roll and size > 1 and loop in self.unrolling.large and self._can_roll(steps):
                break
            copies.size, before = size, self.steps_left
            self._copies = outer * size if steps.uniform else outer
            self.trail.append(done)
            try:
                with self.tentatively() as trial:
                    self.while_running(functools.partial(trip, done))
                    self._resume("continue")
                    copies.add(sum(1 for _ in walk(trial.block)), before - self.steps_left)
                    if may_roll and copies.are_large() and self._is(RUNNING) is not False:
                        may_roll = self._can_roll(steps)
                        trial.is_kept = not may_roll
            finally:
                self.trail.pop()
                self._copies = outer
            if not trial.is_kept:
                if not self.unrolling.large:
                    self._refused_before_large = len(self.refused)
                self.unrolling.large.add(loop)
                self.unrolling.has_grown_list |= any(isinstance(cell, List) for cell in trial.written)
                break
            copies.check_limits(self.steps_left)
        return done

    def _can_roll(self, steps: Walk) -> bool:
        """Whether one piece of code can fetch any of the items: they are numbers, or the rows of an array."""
        if steps.uniform:
            return True
        outer, self.could_unroll, place = self.could_unroll, True, self.place
        try:
            with self.tentatively() as trial:
                trial.is_kept = False
                return _is_data(steps.item(0)) and _is_data(steps.item(Scalar(self.value(0) + 0, True)))
        except Refusal:
            return False
        finally:
            self.could_unroll, self.place = outer, place
