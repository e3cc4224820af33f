"""Runs functions, and builds what depends on the data."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from pir.building.builder import Builder
from pir.capture import (
    arrays,
    boundary,
    origins,
    records,
    reflection,
    scopes,
    source,
    users,
)
from pir.capture.allowance import Allowance
from pir.capture.fanout import Fanout
from pir.capture.frames import Frame, Function, Home
from pir.capture.guards import Read
from pir.capture.inference import Inferring
from pir.capture.objects import (
    Cell,
    Consumer,
    Dict,
    Generator,
    Lost,
    Refusal,
)
from pir.capture.outside import Route
from pir.capture.unrolling import Loop, Unrolling
from pir.errors import PirError

MOST_CALLS = 40


class Interpreter(Inferring):
    def __init__(
        self, b: Builder, forced: frozenset[Loop], allowance: Allowance, changing: frozenset[Route] | None
    ) -> None:
        super().__init__(b, allowance, changing)
        self.unrolling = Unrolling(forced)
        self._fanout = Fanout(self)
        self.sites, self.unknown = {}, {}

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
            frame.returns = getattr(function.node, "returns", None)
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
        with self._fanout.calling(function.node, function.__name__):
            return self.recursion.call(function, bound.arguments, body)

    def on_values(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call from the builder's side: it takes values and gives values."""
        outer, self.checks, place = self.checks, Cell(True), self.place
        try:
            with self.sealed("a function that pir calls"):
                given, values = boundary.from_values(self, (args, tuple(kwargs.values())))
                result = self.call(self.outside.pinned(function), *given, **dict(zip(kwargs, values, strict=True)))
                self.place = place
                return boundary.to_values(self, result, keeps_objects=True)
        except PirError as error:
            error.at(self.place)  # the builder would give it the place of the call
            raise
        finally:
            self.checks = outer

    def attribute_as_values(self, owner: Any, name: str) -> Any:
        """A guarded read, from the builder's side."""
        return arrays.lowered(self, self.outside.attribute(owner, name), self.outside.pinned, keeps_weights=True)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def of(function: Any) -> Any:
            rule = reflection.rule_for(self, function, args)
            return Inferring.call(self, function, *args, **kwargs) if rule is None else rule(self, *args, **kwargs)

        return self.each(of, function)

    # Elements of lists

    def peek(self, cell: Cell) -> Any:
        if cell in self.origins and isinstance(cell.content, Lost):
            return origins.read_again(self, cell)
        return super().peek(cell)

    def write(self, cell: Cell, content: Any) -> None:
        origins.forget_order(self, cell)
        if cell in self.origins:
            return origins.write(self, cell, content, functools.partial(super().write, cell, content))
        is_current = cell in self.dicts_of and not isinstance(cell.content, Lost)
        super().write(cell, content)
        if is_current:
            records.follow_dict(self, self.dicts_of[cell], content)
