"""Runs the statements that are neither loops nor assignments."""

from __future__ import annotations

import ast
import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import contextmanager, nullcontext
from types import FunctionType
from typing import Any

import numpy as np

from pir.capture import (
    arrays,
    imports,
    members,
    patterns,
    scopes,
)
from pir.capture.effects import errors
from pir.capture.flow import Raised
from pir.capture.objects import (
    DEAD,
    Array,
    Cell,
    Consumer,
    Generator,
    Refusal,
    View,
    tick,
)
from pir.capture.operators import as_object, as_truth, negated
from pir.capture.yields import Yields
from pir.errors import NOWHERE

_FROM_GENERATOR = contextmanager(lambda: iter(())).__code__
_JUMPS = (ast.Return, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom)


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


class Statements(Yields):
    returned_at = NOWHERE
    _catches_warnings = False
    _managed: tuple[Consumer, ...] = ()
    """The bodies of the open `with` statements, which always let their generators go on."""

    def on_Pass(self, node: ast.stmt) -> None:
        pass

    on_Global = on_Nonlocal = on_Pass

    def on_Expr(self, node: ast.Expr) -> None:
        begun = tick()
        x = self.visit(node.value)
        if not _is_written_back(node.value, x, begun):
            arrays.insist(self, x)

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
        """As with `finally`, a manager is not told of an error, since that ends the run."""
        self._within(node.items, node.body)

    def _within(self, items: Sequence[ast.withitem], statements: Sequence[ast.stmt]) -> None:
        if not items:
            return self.block(statements)
        call, target = items[0].context_expr, items[0].optional_vars

        def body(x: Any) -> None:
            if target is not None:
                self.assign(target, x)
            self._within(items[1:], statements)

        if not isinstance(call, ast.Call):
            self._refuse_pausing(statements)
            return self._with_object(self.visit(call), body)
        manager = self.visit(call.func)
        args, kwargs = self._arguments(call)
        if target is None and any(manager is known for known in (np.errstate, warnings.catch_warnings, nullcontext)):
            outer = self._catches_warnings
            try:
                self._silence(manager, kwargs)
                body(None)
            finally:
                self._catches_warnings = outer
            return
        self._refuse_pausing(statements)
        if type(manager) is FunctionType and manager.__code__ is _FROM_GENERATOR:
            self._with_generator(self.call(self.outside.attribute(manager, "__wrapped__"), *args, **kwargs), body)
        else:
            self._with_object(self.call(manager, *args, **kwargs), body)

    def _refuse_pausing(self, statements: Sequence[ast.stmt]) -> None:
        """Closing a stream runs none of its code, so a manager around its `yield` would never be left."""
        if self.frames[0].consumer is None or self.frame.consumer in self._managed:
            return
        if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in scopes.own_nodes(statements)):
            raise Refusal(
                "a jit generator cannot `yield` inside a `with`; put the `with` around the loop that reads it"
            )

    def _with_object(self, x: Any, body: Callable[[Any], None]) -> None:
        enter, leave = (members.special(self, x, name) for name in ("__enter__", "__exit__"))
        if enter is None or leave is None:
            raise Refusal("in a jit function, `with` takes np.errstate, warnings.catch_warnings and your own managers")
        body(self.call(enter, x))
        self.call(leave, x, None, None, None)

    def _with_generator(self, generator: Any, body: Callable[[Any], None]) -> None:
        """For `contextlib.contextmanager`."""
        if not isinstance(generator, Generator):
            raise TypeError("contextmanager takes a generator function")
        frame, place, is_fresh = self.frame, self.place, Cell(True)
        message = "RuntimeError: the generator of a context manager must yield once"

        def consumer(x: Any) -> bool:
            self.require(as_truth(is_fresh.content), message)
            self.set(is_fresh, False)
            with self.entered(frame):
                inner, self.place = self.place, place
                body(x)
                self.place = inner
            return True

        outer, self._managed = self._managed, (*self._managed, consumer)
        try:
            generator.run(consumer)
        finally:
            self._managed = outer
        self.require(negated(as_truth(is_fresh.content)), message)

    def _silence(self, manager: Any, settings: dict[str, Any]) -> None:
        """A program never warns, so settings that only silence warnings change nothing."""
        if manager is np.errstate and any(x not in ("ignore", "warn", None) for x in settings.values()):
            raise Refusal("in a jit function, np.errstate takes only 'ignore' and 'warn'")
        if manager is warnings.catch_warnings:
            _refuse_errors_for_warnings(settings.get("action", "ignore"))
            self._catches_warnings = True

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._catches_warnings and (function is warnings.simplefilter or function is warnings.filterwarnings):
            return _refuse_errors_for_warnings(args[0] if args else kwargs.get("action"))
        return super().call(function, *args, **kwargs)

    def on_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        package = self.frame.home.function.__globals__.get("__package__")
        for name, x in imports.imported(self, node, package):
            self._bind(name, x)

    on_ImportFrom = on_Import

    def on_Try(self, node: ast.Try) -> None:
        """A run cannot go on after an error. So the handlers must raise too, or the errors come before the run."""
        jumps = (ast.Return, ast.Break, ast.Continue) if self.frame.consumer in self._managed else _JUMPS
        if node.finalbody and any(isinstance(n, jumps) for n in scopes.own_nodes([*node.body, *node.orelse])):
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


def _is_written_back(node: ast.expr, x: Any, begun: int) -> bool:
    """Whether a call gives only an array that it was given to write, as `np.add(a, b, out=c)` does.

    Computing that for its own sake would cost all its elements, however few of them the call has touched.
    """
    if not isinstance(node, ast.Call) or not isinstance(x, Array) or x.root.born >= begun:
        return False
    return not isinstance(x, View) or any(keyword.arg == "out" for keyword in node.keywords)
