"""Runs `yield` and `yield from`, and adds the ops that hand an item to the caller and take its reply."""

from __future__ import annotations

import ast
import builtins
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from pir.base.items import flattened
from pir.capture import columns, containers, forms, reply_types
from pir.capture.assignments import Assignments
from pir.capture.frames import RUNNING, Frame
from pir.capture.objects import (
    NUMBERS,
    Array,
    Cell,
    Dict,
    Either,
    Elements,
    Generator,
    Items,
    List,
    Refusal,
    Scalar,
    Stateful,
    retuple,
)
from pir.capture.reply_types import Constant, Group, Number, Numbers, ReplyType, Site
from pir.dialects.building.value import Value
from pir.errors import Place


class Caller:
    """The consumer of the function's own items. `pack` makes values of an item, given the place that takes a reply."""

    def __init__(self, t: Yields, pack: Callable[[Any, Place | None], Any], splits: bool) -> None:
        self.t, self.pack, self.splits = t, pack, splits
        """Whether an item that may be None needs a send for each case, as in a program, where an item has one type."""

    def __call__(self, item: Any) -> bool:
        self.exchange(item, None, None)
        return True

    def exchange(self, item: Any, place: Place | None, example: Any) -> list[Value]:
        """Whether a reply was sent, and its values. Python's caller would see a later write to the item: there is none."""
        t = self.t
        is_none, other = _split(item) if self.splits else (None, item)
        values = self.pack(other, place)

        def send_as(values: Any) -> list[Value]:
            return flattened(t.b.send(values, example))[0]

        def send() -> list[Value]:
            if is_none is None:
                return send_as(values)
            return t.b.branch(is_none, lambda: send_as(None), lambda: send_as(values))

        def blank() -> list[Value]:
            return [] if example is None else [t.b.value(x) for x in (False, *flattened(example)[0])]

        checks = t.checks.content
        results = send() if checks is True else t.b.branch(t.value(checks), send, blank)  # after the checks so far
        handed = t.frozen(f"what line {t.place.line} has yielded", "yield a copy")
        handed.pair(
            alias for cell in forms.cells_in(t, item) if not isinstance(cell, Stateful) for alias in cell.aliases
        )
        return results


def _split(item: Any) -> tuple[Value | None, Any]:
    """The flag for an item that is None in some runs, and what it is in the others."""
    for flag, option in item.options if isinstance(item, Either) else ():
        if option is None:
            return flag, item.where(lambda other: other is not None)
    return None, item


class Yields(Assignments):
    sites: dict[Place, Site]
    """Those that the tracing has met."""

    def hand_over(self, item: Any) -> None:
        """`yield item`. The generator ends here if its consumer has left its loop."""
        assert self.frame.consumer is not None
        self.branch(self.frame.consumer(item), lambda: None, lambda: self.leave(None))

    def on_Yield(self, node: ast.Yield) -> Any:
        item = None if node.value is None else self.visit(node.value)
        statement, consumer = self._statement_of(node), self.frame.consumer
        if not isinstance(consumer, Caller) or self._ignores_its_value(statement):
            self.hand_over(item)
            self._require_running(statement)
            return None
        declared = self._declared(statement)
        options = self.needs.replies.get(self.place, declared)
        if options is None:
            return self.unknown_reply(item)
        if not options:
            self.hand_over(item)
            return None
        self.sites[self.place] = site = Site(self.place, options, declared)
        return self._reply(consumer, item, site)

    @abstractmethod
    def unknown_reply(self, item: Any) -> Any:
        """What stands for a reply whose type has to be inferred."""

    def on_YieldFrom(self, node: ast.YieldFrom) -> Any:
        def delegate(items: Any) -> Any:
            if isinstance(items, Generator) and isinstance(self.frame.consumer, Caller):
                containers.use_up(self, items)
                return items.run(self.frame.consumer)
            if isinstance(items, Generator):
                return self.consume(items, self.hand_over)
            return self.iterate(node, items, self.hand_over)

        statement = self._statement_of(node)
        if isinstance(statement, ast.Expr):  # what it returns need not pass through a branch

            def discard(items: Any) -> None:
                delegate(items)

            return self.each(discard, self.visit(node.value))
        result = self.each(delegate, self.visit(node.value))
        self._require_running(statement)
        return result

    def _statement_of(self, node: ast.expr) -> ast.stmt | None:
        """The one whose whole value `node` is."""
        return next((statement for statement in self.frame.live if getattr(statement, "value", None) is node), None)

    def _ignores_its_value(self, statement: ast.stmt | None) -> bool:
        targets = _targets_of(statement)
        if statement is None or targets is None:
            return False
        return all(isinstance(target, ast.Name) and self._is_unread(target, statement) for target in targets)

    def _require_running(self, statement: ast.stmt | None) -> None:
        """The rest of the statement is traced also for the runs in which the generator has ended, so it must do nothing."""
        if self._is(RUNNING) is True or isinstance(statement, ast.Return):
            return
        targets, own = _targets_of(statement), self.frame.variables.keys() - self.frame.shared
        if targets is None or not all(isinstance(target, ast.Name) and target.id in own for target in targets):
            raise Refusal(
                "the loop over this generator may stop here, so this `yield` cannot be inside an expression; "
                "assign it to a variable first"
            )

    def _declared(self, statement: ast.stmt | None) -> tuple[ReplyType, ...] | None:
        """By the variable's annotation, or else by that of this generator or of the nearest that delegates to it."""
        if isinstance(statement, ast.AnnAssign):
            found = reply_types.declared_by(statement.annotation, _names_of(self.frame), is_result=False)
            if found is not None:
                return found
        for frame in reversed(self.frames):
            if frame.consumer is self.frame.consumer and frame.returns is not None:
                found = reply_types.declared_by(frame.returns, _names_of(frame), is_result=True)
                if found is not None:
                    return found
        return None

    def _reply(self, caller: Caller, item: Any, site: Site) -> Either:
        examples = [reply_types.example_of(option) for option in site.options]
        is_sent, *values = caller.exchange(item, site.place, (0, *examples) if site.is_tagged else examples[0])
        flags = [is_sent]
        if site.is_tagged:
            tag = values.pop(0)
            flags = [is_sent & (tag == number) for number in range(len(site.options))]
        remaining = iter(values)
        options = [(flag, self._stand_in(option, remaining)) for flag, option in zip(flags, site.options, strict=True)]
        sent = self.frozen(f"what line {self.place.line} was sent")
        sent.pair(cell for _, option in options for cell in forms.cells_in(self, option))
        return self._one_of([(~is_sent, None), *options])

    def _one_of(self, options: list[tuple[Value, Any]]) -> Any:
        """The options of an `Either` differ in kind, so those that do not are merged by a branch."""
        if len({forms.kind_of(x) for _, x in options}) == len(options):
            return Either(tuple(options))
        (flag, first), *rest = options
        return self.branch(flag, lambda: first, lambda: self._one_of(rest) if rest[1:] else rest[0][1])

    def _stand_in(self, x: ReplyType, values: Iterator[Value]) -> Any:
        if isinstance(x, Constant):
            return x.value
        if isinstance(x, Group):
            parts = [self._stand_in(part, values) for part in x.parts]
            if x.cls is dict:
                return Dict(dict(zip(x.keys, parts, strict=True)))
            return List(Elements(parts)) if x.cls is list else retuple(x.cls, parts)
        value = next(values)
        if isinstance(x, Number):
            return Scalar(value, x.cls in NUMBERS)
        if not isinstance(x, Numbers):
            return Array(value)
        layout = ("number", x.cls) if x.cls in NUMBERS else ("scalar", value.dtype)
        column = columns.built(self, self.b.dim(value, 0), lambda i: [value[i]])
        return List(Items(layout, tuple(column), Cell(None)))


def _targets_of(statement: ast.stmt | None) -> list[ast.expr] | None:
    if isinstance(statement, ast.Expr):
        return []
    if isinstance(statement, ast.Assign):
        return statement.targets
    return [statement.target] if isinstance(statement, ast.AnnAssign) else None


def _names_of(frame: Frame) -> Callable[[str], Any]:
    function = frame.home.function

    def look_up(name: str) -> Any:
        for free, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if free == name:
                return cell.cell_contents
        return function.__globals__[name] if name in function.__globals__ else getattr(builtins, name)

    return look_up
