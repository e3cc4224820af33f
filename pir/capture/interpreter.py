"""Runs a function's statements, and builds what depends on the data.

A `break`, a `continue` or a `return` sets the frame's state. Where the data decides whether it is reached, the state is
one of several, and what follows goes into a branch for the runs that have not left.
"""

from __future__ import annotations

import ast
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from pir.building.builder import Builder
from pir.capture import (
    arrays,
    blends,
    boundary,
    containers,
    destinations,
    imports,
    members,
    operators,
    origins,
    patterns,
    records,
    reflection,
    scopes,
    source,
    users,
)
from pir.capture.allowance import Allowance
from pir.capture.effects import errors
from pir.capture.expressions import OPERATORS, Expressions
from pir.capture.flow import Raised, Truth
from pir.capture.forms import cells_in
from pir.capture.frames import RUNNING, Frame, Function, Home
from pir.capture.guards import Read
from pir.capture.instances import Record
from pir.capture.objects import (
    DEAD,
    UNBOUND,
    Array,
    Cell,
    Consumer,
    Container,
    Dict,
    Effect,
    Either,
    Elements,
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
from pir.capture.outside import Route
from pir.capture.unrolling import MOST_ITEMS, MOST_TRIPS, SHORT, Copies, Loop, Unrolling
from pir.dialects.building.value import Value
from pir.dialects.control import walk
from pir.errors import NOWHERE

MOST_CALLS = 40
_JUMPS = (ast.Return, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom)


def _both(x: Truth, y: Truth) -> Truth:
    return y if x is True else x if x is False or y is True else False if y is False else x & y


def _is_at(owner: Container, key: Any, x: Array) -> bool:
    """Whether a list or a dict from outside has `x` there already, as after `weights["w"] += step`."""
    return owner.unread is not None and type(key) in (int, str) and owner.unread.item(key) is x


def _only_raises(statements: list[ast.stmt]) -> bool:
    return isinstance(statements[-1], ast.Raise) and not any(
        isinstance(n, _JUMPS) for n in scopes.own_nodes(statements)
    )


def _only_imports(node: ast.stmt) -> bool:
    """As in `import scipy` or `HAS_SCIPY = True`."""
    if isinstance(node, ast.Assign):
        return isinstance(node.value, ast.Constant) and all(isinstance(target, ast.Name) for target in node.targets)
    return isinstance(node, ast.Import | ast.ImportFrom)


def _refuse_errors_for_warnings(action: Any) -> None:
    if action not in ("ignore", "default", "always", "module", "once", None):
        raise Refusal("a program gives no warnings, so a jit function cannot turn them into errors")


class Interpreter(Expressions):
    def __init__(
        self, b: Builder, forced: frozenset[Loop], allowance: Allowance, changing: frozenset[Route] | None
    ) -> None:
        super().__init__(b, allowance, changing)
        self.unrolling = Unrolling(forced)
        self.returned_at = NOWHERE
        self._copies = 1
        self._catches_warnings = False
        self._refused_before_large = 0

    # Functions

    def function_of(self, function: FunctionType) -> Function:
        defaults, named = function.__defaults__, function.__kwdefaults__
        if not users.is_prelude(function):
            self.outside.exactly(Read.ATTRIBUTE, function, "__code__")
            self.outside.exactly(Read.ATTRIBUTE, function, "__globals__")
            defaults = self.outside.attribute(function, "__defaults__", "a default argument")
            named = self.outside.attribute(function, "__kwdefaults__", "a default argument")
            named = named and self.read(named)
        node, lines = source.definition(function)
        return Function(self.on_values, node, Home(function, lines), None, defaults or (), named or {})

    @contextmanager
    def entered(self, frame: Frame) -> Iterator[None]:
        outer, self.frame = getattr(self, "frame", frame), frame
        self.frames.append(frame)
        self.trail.append(self.place)
        try:
            if len(self.frames) > MOST_CALLS:
                raise Refusal(
                    f"calls nest more than {MOST_CALLS} deep; a recursion that the data ends cannot be a generator, "
                    "and must pass the same kinds of things, and the same strings and functions, in each call"
                )
            yield
        finally:
            self.frame = outer
            self.frames.pop()
            self.trail.pop()

    def run(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bound = function.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        scope = scopes.scope_of(function.node)

        def body(arguments: dict[str, Any], consumer: Consumer | None = None) -> Any:
            frame = Frame(function.home, function.parent, {*scope.local, *arguments})
            frame.globals, frame.shared, frame.live, frame.consumer = scope.globals, scope.shared, scope.live, consumer
            for name, x in arguments.items():
                frame.variables[name].content = Dict(x) if type(x) is dict else x
            frame.first = None if scope.first is None else frame.variables[scope.first]
            with self.entered(frame):
                self.block(scope.body)
                self.while_running(lambda: self.leave(None))
            if not self.frames:
                self._check_large_loops(frame.result.content)
            return frame.result.content

        if scope.yields:
            return Generator(functools.partial(body, bound.arguments))
        return self.recursion.call(function, bound.arguments, body)

    def on_values(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call from the builder's side: it takes values and gives values."""
        outer, self.checks, place = self.checks, Cell(True), self.place
        try:
            with self.sealed("a function that pir calls"):
                given, values = boundary.from_values((args, tuple(kwargs.values())))
                result = self.call(self.outside.pinned(function), *given, **dict(zip(kwargs, values, strict=True)))
                self.place = place
                return boundary.to_values(self, result, keeps_objects=True)
        finally:
            self.checks = outer

    def attribute_as_values(self, owner: Any, name: str) -> Any:
        """A guarded read, from the builder's side."""
        return arrays.lowered(self, self.outside.attribute(owner, name), self.outside.pinned)

    # Elements of lists

    def peek(self, cell: Cell) -> Any:
        if cell in self.origins and isinstance(cell.content, Lost):
            return origins.read_again(self, cell)
        return super().peek(cell)

    def write(self, cell: Cell, content: Any) -> None:
        origins.forget_order(self, cell)
        if cell in self.origins:
            return origins.write(self, cell, content, functools.partial(super().write, cell, content))
        super().write(cell, content)

    # The state of a frame

    def _is(self, state: str) -> Truth:
        now = self.frame.state.content
        return next((flag for flag, x in now.options if x == state), False) if isinstance(now, Either) else now == state

    def _rule_out(self, state: str) -> None:
        if isinstance(now := self.frame.state.content, Either):
            self._become(now.where(lambda x: x != state))

    def _become(self, state: Any) -> None:
        self.set(self.frame.state, state)
        if state == RUNNING:
            self.set(self.frame.result, DEAD)
        for name, variable in self.frame.variables.items() if state == "return" else ():
            if name not in self.frame.shared:
                self.set(variable, DEAD)

    def _resume(self, state: str) -> None:
        """The runs in `state` go on from here."""
        if (stopped := self._is(state)) is False:
            return
        now, running = self.frame.state.content, self._is(RUNNING)
        others = [x for x in now.options if x[1] not in (state, RUNNING)] if isinstance(now, Either) else []
        if not others:
            return self._become(RUNNING)
        self._become(Either(((stopped if running is False else stopped | running, RUNNING), *others)))  # type: ignore[arg-type]

    def while_running(self, run: Callable[[], None]) -> None:
        def then() -> None:
            self._become(RUNNING)
            run()

        self.branch(self._is(RUNNING), then, lambda: self._rule_out(RUNNING))

    def leave(self, result: Any) -> None:
        self.set(self.frame.result, result)
        self._become("return")

    # Statements

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for i, statement in enumerate(statements):
            if self.frame.state.content != RUNNING:
                self.while_running(functools.partial(self.block, statements[i:]))
                return self._forget(statements[-1])
            self.spend(1)
            self.visit(statement)
            self._forget(statement)

    def _forget(self, statement: ast.stmt) -> None:
        """Drops the variables that nothing reads after `statement`."""
        frame = self.frame
        for name in sorted(frame.variables.keys() - frame.live[statement] - frame.shared):
            if frame.variables[name].content is not DEAD:
                self.set(frame.variables[name], DEAD)

    def on_Pass(self, node: ast.stmt) -> None:
        pass

    on_Global = on_Nonlocal = on_Pass

    def on_Expr(self, node: ast.Expr) -> None:
        if isinstance(node.value, ast.Yield):
            self.hand_over(node.value.value and self.visit(node.value.value))
        elif isinstance(node.value, ast.YieldFrom):
            self.iterate(node, self.visit(node.value.value), self.hand_over)
        else:
            arrays.insist(self, self.visit(node.value))

    def hand_over(self, item: Any) -> None:
        """`yield item`. The generator ends here if its consumer has left its loop."""
        assert self.frame.consumer is not None
        self.branch(self.frame.consumer(item), lambda: None, lambda: self.leave(None))

    def on_FunctionDef(self, node: ast.FunctionDef) -> None:
        decorators = [self.visit(decorator) for decorator in node.decorator_list]
        function = self.define(node)
        for decorator in reversed(decorators):
            function = self.call(decorator, function)
        self._bind(node.name, function)

    def on_Return(self, node: ast.Return) -> None:
        self.leave(node.value and self.visit(node.value))
        if len(self.frames) == 1:
            self.returned_at = self.place

    def on_Break(self, node: ast.Break) -> None:
        self._become("break")

    def on_Continue(self, node: ast.Continue) -> None:
        self._become("continue")

    def on_If(self, node: ast.If) -> None:
        condition = self.test(node.test)
        if all(isinstance(statement, ast.Pass) for statement in (*node.body, *node.orelse)):
            arrays.insist(self, condition)
        self.branch(condition, lambda: self.block(node.body), lambda: self.block(node.orelse))

    def on_Match(self, node: ast.Match) -> None:
        subject = self.visit(node.subject)

        def first_of(cases: Sequence[ast.match_case]) -> None:
            if not cases:
                return
            case, matcher = cases[0], patterns.Matcher(self, cases[0].pattern)

            def accepted() -> Any:
                for name, capture in matcher.captures.items():
                    self._bind(name, capture.content)
                    self.set(capture, DEAD)
                return case.guard is None or as_object(self.test(case.guard))

            taken = as_truth(self.branch(matcher.matches(case.pattern, subject), accepted, lambda: False))
            self.branch(taken, lambda: self.block(case.body), lambda: first_of(cases[1:]))

        first_of(node.cases)

    def on_With(self, node: ast.With) -> None:
        """A program never warns, so settings that only silence warnings change nothing."""
        outer = self._catches_warnings
        try:
            for item in node.items:
                self._enter(item)
            self.block(node.body)
        finally:
            self._catches_warnings = outer

    def _enter(self, item: ast.withitem) -> None:
        call = item.context_expr
        manager = self.visit(call.func) if isinstance(call, ast.Call) and not item.optional_vars else None
        if not any(manager is known for known in (np.errstate, warnings.catch_warnings, nullcontext)):
            raise Refusal("a jit function cannot have `with`, but for np.errstate and warnings.catch_warnings")
        assert isinstance(call, ast.Call)
        _, settings = self._arguments(call)
        if manager is np.errstate and any(x not in ("ignore", "warn", None) for x in settings.values()):
            raise Refusal("in a jit function, np.errstate takes only 'ignore' and 'warn'")
        if manager is warnings.catch_warnings:
            _refuse_errors_for_warnings(settings.get("action", "ignore"))
            self._catches_warnings = True

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._catches_warnings and (function is warnings.simplefilter or function is warnings.filterwarnings):
            return _refuse_errors_for_warnings(args[0] if args else kwargs.get("action"))

        def of(function: Any) -> Any:
            rule = reflection.rule_for(self, function, args)
            return Expressions.call(self, function, *args, **kwargs) if rule is None else rule(self, *args, **kwargs)

        return self.each(of, function)

    def on_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        package = self.frame.home.function.__globals__.get("__package__")
        for name, x in imports.imported(self, node, package):
            self._bind(name, x)

    on_ImportFrom = on_Import

    def on_Try(self, node: ast.Try) -> None:
        """A run cannot go on after an error. So the handlers must raise too, or the errors come before the run."""
        if node.finalbody and any(isinstance(n, _JUMPS) for n in scopes.own_nodes([*node.body, *node.orelse])):
            raise Refusal("a jit function cannot leave a `try` that has a `finally` by a jump or a `yield`")
        if all(_only_raises(handler.body) for handler in node.handlers):
            self.block([*node.body, *node.orelse])
        elif all(map(_only_imports, node.body)) and not any(handler.name for handler in node.handlers):
            self._try_imports(node)
        else:
            raise Refusal(
                "a jit function cannot have a `try` whose handler goes on, but around imports: a run ends at an error; "
                "test for the case with `if`"
            )
        self.block(node.finalbody)

    def _try_imports(self, node: ast.Try) -> None:
        place = self.place
        try:
            self.block(node.body)
        except ImportError as error:
            for handler in node.handlers:
                if handler.type is None or isinstance(error, self.visit(handler.type)):
                    self.place = place
                    return self.block(handler.body)
            raise
        self.block(node.orelse)

    def on_Assert(self, node: ast.Assert) -> None:
        if not __debug__:
            return
        holds, message = self.test(node.test), node.msg
        if message is None or isinstance(message, ast.Constant):
            self.require(holds, f"AssertionError: {ast.unparse(node.test) if message is None else message.value!s}")
        else:
            self.branch(
                holds, lambda: None, lambda: errors.throw(self, self.call(AssertionError, self.message(message)))
            )

    def on_Raise(self, node: ast.Raise) -> None:
        if node.exc is None:
            raise Raised("RuntimeError: there is no active exception to raise again")
        self.each(functools.partial(errors.throw, self), self.exception(node.exc))

    # Assignment

    def _bind(self, name: str, x: Any) -> None:
        if (variable := self.frame.find(name)) is None:
            if isinstance(x, Array) and self.outside.name(self.frame.home.function, name) is x:
                return  # `weights += step` has changed the array itself
            raise Effect(f"a jit function cannot assign to {name!r}, which is outside it; return the new value")
        self.write(variable, x)

    def assign(self, target: ast.expr, x: Any) -> None:
        if isinstance(target, ast.Name):
            self._bind(target.id, x)
        elif isinstance(target, ast.Subscript):
            owner, key = self.visit(target.value), self.visit(target.slice)
            self.subscripted(lambda owner, key: self._store(owner, key, x), owner, key)
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack_into(target.elts, x)
        else:
            assert isinstance(target, ast.Attribute)
            self.each(lambda owner: self._set_attribute(owner, target.attr, x), self.visit(target.value))

    def _store(self, owner: Any, key: Any, x: Any) -> None:
        if (method := members.special(self, owner, "__setitem__")) is not None:
            self.call(method, owner, key, x)
        elif not (isinstance(owner, Container) and isinstance(x, Array) and _is_at(owner, key, x)):
            operators.store(self, owner, key, blends.beside(x, owner))

    def _set_attribute(self, owner: Any, name: str, x: Any) -> None:
        if isinstance(owner, Array):
            destinations.assign_attribute(self, owner, name, x)
        elif not (
            isinstance(owner, ModuleType | type) and isinstance(x, Array) and members.attribute(self, owner, name) is x
        ):
            records.assign(self, owner, name, x)

    def _unpack_into(self, targets: list[ast.expr], x: Any) -> None:
        star = next((i for i, target in enumerate(targets) if isinstance(target, ast.Starred)), None)

        def fitted(x: Any) -> tuple[Any, ...]:
            if star is not None:
                return self._around_star(x, star, len(targets) - star - 1)
            items = containers.unpacked(self, self.drained(x), len(targets))
            if len(items) != len(targets):
                raise ValueError(f"{len(items)} values cannot be unpacked into {len(targets)} names")
            return tuple(items)

        for target, item in zip(targets, fitted(x) if type(x) is tuple else self.each(fitted, x), strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    def _around_star(self, x: Any, before: int, after: int) -> tuple[Any, ...]:
        """So many first items, a list of those in between, and so many last ones."""
        items = List(Elements(x)) if is_tuple(x) else x if type(x) is List else self.call(list, x)
        message = f"ValueError: expected at least {before + after} values to unpack"
        self.require(containers.length(self, items) >= before + after, message)
        keys = [*range(before), slice(before, -after or None), *range(-after, 0)]
        return tuple(operators.load(self, items, key) for key in keys)

    def on_Assign(self, node: ast.Assign) -> None:
        x = self.visit(node.value)
        for target in node.targets:
            self.assign(target, x)
        if all(self._is_unread(target, node) for target in node.targets):
            arrays.insist(self, x)

    def _is_unread(self, target: ast.expr, statement: ast.stmt) -> bool:
        if isinstance(target, ast.Starred):
            return self._is_unread(target.value, statement)
        if isinstance(target, ast.Tuple | ast.List):
            return all(self._is_unread(part, statement) for part in target.elts)
        frame = self.frame
        if not isinstance(target, ast.Name) or target.id not in frame.variables:
            return False
        return target.id not in frame.live[statement] and target.id not in frame.shared

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, x := self.visit(node.value))
            if self._is_unread(node.target, node):
                arrays.insist(self, x)

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        op, target = OPERATORS[type(node.op)], node.target

        def updated(x: Any, other: Any) -> Any:
            if (method := members.special(self, x, members.name_of(op, "i"))) is not None:
                result = self.call(method, x, other)
                return self.each(lambda new: self.binary(op, x, other) if new is NotImplemented else new, result)
            if isinstance(x, Array):
                arrays.operate_in_place(self, op, x, other)
            elif isinstance(x, Container):
                return operators.update(self, op, x, other)
            elif isinstance(x, Cell) and not isinstance(x, Record):
                raise Refusal(f"this operator cannot change a {class_of(x).__name__} in a jit function")
            else:
                return self.binary(op, x, other)
            return x

        def with_value(x: Any) -> Any:
            return self.each(updated, *blends.operands_of(op, x, self.visit(node.value)))

        def in_item(owner: Any, key: Any) -> None:
            x = with_value(old := operators.load(self, owner, key))
            if not (x is old and isinstance(x, View) and x.base is owner):
                self._store(owner, key, x)

        def in_attribute(owner: Any, name: str) -> None:
            self._set_attribute(owner, name, with_value(members.attribute(self, owner, name)))

        if isinstance(target, ast.Subscript):
            self.subscripted(in_item, self.visit(target.value), self.visit(target.slice))
        elif isinstance(target, ast.Attribute):
            self.each(in_attribute, self.visit(target.value), target.attr)
        else:
            self.assign(target, with_value(self.visit(target)))

    def on_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                self.visit(target)
                self._bind(target.id, UNBOUND)
            elif isinstance(target, ast.Tuple | ast.List):
                self.on_Delete(ast.Delete(target.elts))
            elif isinstance(target, ast.Subscript):
                owner, key = self.visit(target.value), self.visit(target.slice)
                self.subscripted(functools.partial(containers.delete, self), owner, key)
            else:
                assert isinstance(target, ast.Attribute)
                self.call(delattr, self.visit(target.value), target.attr)

    # Loops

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

        self.iterate(node, self.visit(node.iter), trip)
        self._after(node.orelse)

    def _consume(self, items: Generator, body: Callable[[Any], None]) -> None:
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
        items.run(consumer)

    def iterate(self, node: ast.AST, items: Any, body: Callable[[Any], None]) -> None:
        """Runs `body` on each item, for the loop at `node`."""
        if isinstance(items, Either):
            return self.each(lambda items: self.iterate(node, items, body), items)
        if (method := members.special(self, items, "__iter__")) is not None and not isinstance(items, type | tuple):
            return self.iterate(node, self.call(method, items), body)
        if isinstance(items, Generator):
            return self._consume(items, body)
        loop, steps = Loop(node, self.place), containers.walk(self, items)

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
            copies.check_limits()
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


def _is_data(x: Any) -> bool:
    if isinstance(x, Either):
        return all(_is_data(option) for _, option in x.options)
    if is_tuple(x):
        return all(map(_is_data, x))
    return isinstance(x, Scalar | View) or is_number(x) or is_numpy_scalar(x)
